/* The test double's dma-bufs: device memory moves into a file that stands for the GPU's BAR. */
#include <fcntl.h>
#include <sstream>
#include <string>
#include <sys/stat.h>

#include "gpu/sim/driver.h"

namespace simt
{
static auto &bars = *new std::map<std::string, uint64_t>; /* the memory that each file holds */

void drop_exports(uint64_t memory_id)
{
	for (auto &[path, id] : bars)
		if (id == memory_id)
			id = 0;
}

/* The first file of a list with commas that holds nothing, or "". */
static std::string free_bar(const char *list)
{
	std::istringstream paths(list);

	for (std::string path; std::getline(paths, path, ',');)
		if (!bars[path])
			return path;
	return "";
}

int fresh_memfd(size_t size)
{
	int fd = memfd_create("bar", MFD_CLOEXEC);

	if (fd >= 0 && ftruncate(fd, (off_t)size))
		die("cannot size a memfd for device memory: %s", strerror(errno));
	return fd;
}

/* A BAR can only be mapped, and takes plain loads and stores. */
static CUresult move_to_file(Range pages, int fd)
{
	struct stat st;

	if (fstat(fd, &st) || (size_t)st.st_size < pages.size)
		return CUDA_ERROR_OUT_OF_MEMORY;
	void *file = mmap(nullptr, pages.size, READ_WRITE, MAP_SHARED, fd, 0);

	if (file == MAP_FAILED)
		return CUDA_ERROR_OPERATING_SYSTEM;
	reveal_device_memory(true);
	for (size_t i = 0; i < pages.size / sizeof(uint64_t); i++)
		static_cast<volatile uint64_t *>(file)[i] = ((const uint64_t *)pages.start)[i];
	reveal_device_memory(false);
	munmap(file, pages.size);
	if (mmap((void *)pages.start, pages.size, READ_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) ==
	    MAP_FAILED)
		die("cannot map GNV_SIMT_BAR over device memory: %s", strerror(errno));
	hide(pages);
	return CUDA_SUCCESS;
}
} // namespace simt

using namespace simt;

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t size,
				       CUmemRangeHandleType type, unsigned long long flags)
{
	SIMT_ENTER(context);
	const Memory *memory = find_memory(address);
	const char *bar = getenv("GNV_SIMT_BAR");

	if (!bar ||
	    !device_attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, current_context()->device))
		return CUDA_ERROR_NOT_SUPPORTED;
	if (!handle || type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || flags > 1 || !size ||
	    (address | size) % page_bytes())
		return CUDA_ERROR_INVALID_VALUE;
	if (!memory || memory->kind != Kind::device || !is_mapped(*memory, address, size))
		return CUDA_ERROR_INVALID_VALUE;
	const std::string path = free_bar(bar);

	if (path.empty())
		return CUDA_ERROR_OUT_OF_MEMORY;
	int fd = path == "memfd" ? fresh_memfd(size) : open(path.c_str(), O_RDWR | O_CLOEXEC);

	if (fd < 0)
		return CUDA_ERROR_OPERATING_SYSTEM;
	if (CUresult error = move_to_file({ address, size }, fd)) {
		close(fd);
		return error;
	}
	bars[path] = path == "memfd" ? 0 : memory->id;
	return put((int *)handle, fd);
}
