/* The test double's virtual memory: reserved addresses, and the chunks that are mapped in them. */
#include <sys/mman.h>

#include "gpu/sim/driver.h"

namespace simt
{
constexpr size_t GRANULE_BYTES = 2 << 20;

struct Physical {
	int fd;
	size_t size;
	int device;
};

static auto &reservations = *new std::map<uintptr_t, size_t>;
static auto &physicals = *new std::map<CUmemGenericAllocationHandle, Physical>;

Range find_reservation(uintptr_t address)
{
	for (const auto &[start, size] : reservations) {
		if (Range{ start, size }.holds(address))
			return { start, size };
	}
	return {};
}

static bool has_chunk(Range range)
{
	for (size_t off = 0; off < range.size; off += GRANULE_BYTES) {
		if (find_memory(range.start + off))
			return true;
	}
	return false;
}

static bool is_whole_chunks(Range range)
{
	const Memory *first = find_memory(range.start);
	const Memory *last = find_memory(range.start + range.size - 1);

	return first && first->reservation.size && is_mapped(*first, range.start, range.size) &&
	       first->range.start == range.start && !last->range.holds(range.start + range.size);
}

static bool is_device_memory(const CUmemAllocationProp *prop)
{
	return prop && prop->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
	       prop->location.type == CU_MEM_LOCATION_TYPE_DEVICE && prop->location.id >= 0 &&
	       prop->location.id < driver().ndevices;
}
} // namespace simt

using namespace simt;

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
				       CUmemAllocationGranularity_flags)
{
	SIMT_ENTER(init);
	return is_device_memory(prop) ? put(granularity, GRANULE_BYTES) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr,
			     unsigned long long flags)
{
	SIMT_ENTER(init);
	if (!address || !size || size % GRANULE_BYTES || alignment & (alignment - 1) || flags)
		return CUDA_ERROR_INVALID_VALUE;
	size_t align = std::max(alignment, GRANULE_BYTES);
	char *area = (char *)mmap(nullptr, size + align, PROT_NONE,
				  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (area == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	size_t before = round_up((uintptr_t)area, align) - (uintptr_t)area;

	munmap(area, before);
	munmap(area + before + size, align - before);
	reservations[(uintptr_t)area + before] = size;
	return put(address, (uintptr_t)area + before);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
	SIMT_ENTER(init);
	Range found = find_reservation(address);

	if (!size || found.start != address || found.size != size || has_chunk(found))
		return CUDA_ERROR_INVALID_VALUE;
	munmap((void *)address, size);
	reservations.erase(address);
	return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
		     const CUmemAllocationProp *prop, unsigned long long flags)
{
	static CUmemGenericAllocationHandle last;

	SIMT_ENTER(init);
	if (!handle || !size || size % GRANULE_BYTES || !is_device_memory(prop) || flags)
		return CUDA_ERROR_INVALID_VALUE;
	int fd = size <= DEVICE_BYTES ? fresh_memfd(size) : -1;

	if (fd < 0)
		return CUDA_ERROR_OUT_OF_MEMORY;
	physicals[++last] = { fd, size, prop->location.id };
	return put(handle, last);
}

/* Its mappings keep the pages. */
CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	SIMT_ENTER(init);
	if (!physicals.count(handle))
		return CUDA_ERROR_INVALID_VALUE;
	close(physicals[handle].fd);
	physicals.erase(handle);
	return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
		  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
	SIMT_ENTER(init);
	Range range = { address, size }, reservation = find_reservation(address);
	auto found = physicals.find(handle);

	if (found == physicals.end() || size != found->second.size || offset || flags ||
	    address % GRANULE_BYTES || !reservation.holds(address, size) || has_chunk(range))
		return CUDA_ERROR_INVALID_VALUE;
	add_chunk(range, reservation, found->second.fd, found->second.device);
	return CUDA_SUCCESS;
}

/* A chunk can be reached as soon as it is mapped, so this only checks its arguments. */
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
			size_t count)
{
	SIMT_ENTER(init);
	return access && count && size && is_whole_chunks({ address, size })
		       ? CUDA_SUCCESS
		       : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
	SIMT_ENTER(init);
	if (!size || !is_whole_chunks({ address, size }))
		return CUDA_ERROR_INVALID_VALUE;
	for (uintptr_t at = address; at < address + size;) {
		const Memory &chunk = *find_memory(at);

		at += chunk.range.size;
		drop(chunk);
	}
	return CUDA_SUCCESS;
}
