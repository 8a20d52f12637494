/* The test double's memory: allocation, registration, hiding from the CPU, and export. */
#include <algorithm>
#include <fcntl.h>
#include <sstream>
#include <string>
#include <sys/mman.h>
#include <sys/stat.h>

#include "gpu/sim/driver.h"

namespace simt
{
constexpr size_t ARENA_BYTES = 4 * DEVICE_BYTES;
constexpr size_t SMALL_ALIGN = 256, LARGE_ALIGN = 2 << 20;
constexpr size_t POISON_BYTES = 1 << 20;
constexpr int POISON = 0xa5;
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;

static auto &memories = *new std::map<uintptr_t, Memory>; /* by range.start */
static auto &bars = *new std::map<std::string, uint64_t>; /* the memory that each file holds */
static uint64_t last_id;
static unsigned nrevealed; /* threads that can reach device memory */

/* Threads start with no access to any key but 0. Without keys, this is -1. */
static int device_key()
{
	static const int key = portable() ? -1 : pkey_alloc(0, PKEY_DISABLE_ACCESS);

	return key;
}

static bool hides()
{
	static const bool value = env_number("GNV_SIMT_HIDE", 1, 1);

	return value;
}

static void hide(Range pages)
{
	void *start = (void *)pages.start;

	if (!hides())
		return;
	if (device_key() >= 0 ? pkey_mprotect(start, pages.size, READ_WRITE, device_key())
			      : mprotect(start, pages.size, nrevealed ? READ_WRITE : PROT_NONE))
		die("cannot protect device memory: %s", strerror(errno));
}

void reveal_device_memory(bool reveal)
{
	if (device_key() >= 0) {
		pkey_set(device_key(), reveal ? 0 : PKEY_DISABLE_ACCESS);
		return;
	}
	if (reveal ? nrevealed++ : --nrevealed)
		return;
	for (const auto &entry : memories) {
		if (entry.second.kind == Kind::device)
			hide(entry.second.mapping);
	}
}

static void *map_fresh(uintptr_t at, size_t size, int protection)
{
	return mmap((void *)at, size, protection,
		    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

static Range arena()
{
	static void *const start = map_fresh(0, ARENA_BYTES, PROT_NONE);

	if (start == MAP_FAILED)
		die("cannot reserve %zu GiB of addresses", ARENA_BYTES >> 30);
	return { (uintptr_t)start, ARENA_BYTES };
}

/* First fit, so freed addresses come back at once. An unmapped page follows each allocation. */
static uintptr_t find_room(size_t size, size_t align)
{
	uintptr_t at = round_up(arena().start, align);

	for (const auto &[start, memory] : memories) {
		if (!arena().holds(start))
			continue;
		if (at + size + page_bytes() <= memory.mapping.start)
			break;
		at = round_up(memory.mapping.start + memory.mapping.size + page_bytes(), align);
	}
	return arena().holds(at, size) ? at : 0;
}

static uint64_t &live_count(Kind kind)
{
	return kind == Kind::registered ? driver().counters.registrations
					: driver().counters.allocations;
}

static void add(Kind kind, Range range, uintptr_t device_start, Range mapping)
{
	memories[range.start] = {
		kind, current_context(), range, device_start, mapping, ++last_id
	};
	live_count(kind)++;
}

template <class Pointer> static CUresult allocate(Kind kind, Pointer *out, size_t size)
{
	if (!out || !size)
		return CUDA_ERROR_INVALID_VALUE;
	if (size > DEVICE_BYTES)
		return CUDA_ERROR_OUT_OF_MEMORY;
	bool large = size >= LARGE_ALIGN / 2;
	size_t mapped = round_up(size, page_bytes());
	uintptr_t at = find_room(mapped, large ? LARGE_ALIGN : page_bytes());

	if (!at || map_fresh(at, mapped, READ_WRITE) == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	/* A small buffer has only the alignment that CUDA promises, and ends at the guard page. */
	uintptr_t start =
		large || kind == Kind::pinned ? at : at + mapped - round_up(size, SMALL_ALIGN);

	memset((void *)start, POISON, std::min(size, POISON_BYTES));
	if (kind == Kind::device)
		hide({ at, mapped });
	add(kind, { start, size }, start, { at, mapped });
	return put(out, (Pointer)start);
}

void add_chunk(Range range, Range reservation, int fd, int device)
{
	if (mmap((void *)range.start, range.size, READ_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) ==
	    MAP_FAILED)
		die("cannot map a chunk of device memory: %s", strerror(errno));
	hide(range);
	add(Kind::device, range, range.start, range);
	memories[range.start].context = &driver().contexts[device];
	memories[range.start].reservation = reservation;
}

void drop(const Memory &memory)
{
	uintptr_t start = memory.range.start;

	if (memory.kind != Kind::registered)
		map_fresh(memory.mapping.start, memory.mapping.size, PROT_NONE);
	else if (memory.mapping.size)
		munmap((void *)memory.mapping.start, memory.mapping.size);
	for (auto &[path, id] : bars)
		if (id == memory.id)
			id = 0;
	live_count(memory.kind)--;
	memories.erase(start);
}

void drop_memory(CUcontext context)
{
	for (auto next = memories.begin(); next != memories.end();) {
		const Memory &memory = next++->second;

		if (memory.context == context && !memory.reservation.size)
			drop(memory);
	}
}

/* As in the real driver, releasing memory first waits for all work in its context. */
static CUresult release(uintptr_t start, Kind kind, CUresult if_unknown)
{
	auto found = memories.find(start);

	if (found != memories.end()) {
		synchronize(found->second.context);
		found = memories.find(start);
	}
	if (found == memories.end() || found->second.reservation.size)
		return if_unknown;
	if ((found->second.kind == Kind::managed ? Kind::device : found->second.kind) != kind)
		return if_unknown;
	drop(found->second);
	return CUDA_SUCCESS;
}

const Memory *find_memory(uintptr_t address)
{
	for (const auto &[start, memory] : memories) {
		if (memory.range.holds(address) ||
		    address - memory.device_start < memory.range.size)
			return &memory;
	}
	return nullptr;
}

bool is_mapped(const Memory &first, uintptr_t address, size_t size)
{
	if (!first.reservation.size)
		return Range{ first.device_start, first.range.size }.holds(address, size);
	if (!first.reservation.holds(address, size))
		return false;
	for (const Memory *chunk = &first; chunk;
	     chunk = find_memory(chunk->range.start + chunk->range.size)) {
		if (chunk->range.holds(address + size - 1))
			return true;
	}
	return false;
}

std::vector<Range> host_only_ranges()
{
	std::vector<Range> ranges;

	for (const auto &[start, memory] : memories) {
		if (memory.device_start != start)
			ranges.push_back(memory.range);
	}
	return ranges;
}

/* A second mapping of the same pages. Only a part of one shared mapping can have one. */
static Range map_again(Range pages)
{
	char *start = (char *)pages.start;

	/* Growing in place fails with EFAULT if the range spans several mappings. */
	if (mremap(start, pages.size, pages.size + page_bytes(), 0) != MAP_FAILED)
		munmap(start + pages.size, page_bytes());
	else if (errno == EFAULT)
		return {};
	void *again = mremap(start, 0, pages.size, MREMAP_MAYMOVE);

	return again == MAP_FAILED ? Range{} : Range{ (uintptr_t)again, pages.size };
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

/* 0 if kernels of the current context can't reach it. There is no peer access. */
static uintptr_t kernel_address(const Memory *memory, uintptr_t address)
{
	CUcontext context = current_context();

	if (memory && memory->kind == Kind::device && context && memory->context != context)
		return 0;
	if (memory)
		return memory->on_device(address);
	return context && !find_reservation(address).size &&
			       device_attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS,
						context->device)
		       ? address
		       : 0;
}

/* Memory that CUDA doesn't know gets null values. The range of a reserved address is its whole
 * reservation, mapped or not, and its mapping is its chunk. */
static CUresult pointer_attribute(void *value, CUpointer_attribute attribute, const Memory *known,
				  uintptr_t address)
{
	const Memory memory = known ? *known : Memory{};
	bool on_host = memory.kind == Kind::pinned || memory.kind == Kind::registered;
	uintptr_t offset = known ? memory.on_device(address) - memory.device_start : 0;
	Range reservation = find_reservation(address);
	Range mapping = { known ? address - offset : 0, memory.range.size };
	Range range = reservation.size ? reservation : mapping;

	switch (attribute) {
	case CU_POINTER_ATTRIBUTE_CONTEXT:
		return put((CUcontext *)value,
			   memory.pooled || reservation.size ? nullptr : memory.context);
	case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
		return put((unsigned *)value, !known    ? 0
					      : on_host ? CU_MEMORYTYPE_HOST
							: CU_MEMORYTYPE_DEVICE);
	case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
		return put((CUdeviceptr *)value, kernel_address(known, address));
	case CU_POINTER_ATTRIBUTE_HOST_POINTER:
		return put((void **)value, memory.kind == Kind::device
						   ? nullptr
						   : (void *)(memory.range.start + offset));
	case CU_POINTER_ATTRIBUTE_BUFFER_ID:
		return put((unsigned long long *)value, memory.id);
	case CU_POINTER_ATTRIBUTE_IS_MANAGED:
		return put((unsigned *)value, memory.kind == Kind::managed);
	case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
		return put((int *)value, known ? memory.context->device : CU_DEVICE_INVALID);
	case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
		return put((CUdeviceptr *)value, range.start);
	case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
		return put((size_t *)value, range.size);
	case CU_POINTER_ATTRIBUTE_MAPPED:
		return put((unsigned *)value, known != nullptr);
	case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
		return put((CUdeviceptr *)value, mapping.start);
	case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
		return put((size_t *)value, mapping.size);
	default:
		return CUDA_ERROR_INVALID_VALUE;
	}
}
} // namespace simt

using namespace simt;

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
	SIMT_ENTER(context);
	return allocate(Kind::device, address, size);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream)
{
	SIMT_ENTER(context);
	CUresult error = allocate(Kind::device, address, size);

	if (!error)
		memories[*address].pooled = true;
	return error;
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags)
{
	SIMT_ENTER(context);
	if (flags != CU_MEM_ATTACH_GLOBAL && flags != CU_MEM_ATTACH_HOST)
		return CUDA_ERROR_INVALID_VALUE;
	return allocate(Kind::managed, address, size);
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
	SIMT_ENTER(context);
	return address ? release(address, Kind::device, CUDA_ERROR_INVALID_VALUE) : CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
	SIMT_ENTER(context);
	size_t used_bytes = 0;

	for (const auto &[start, memory] : memories) {
		if (memory.kind == Kind::device && memory.context == current_context())
			used_bytes += memory.range.size;
	}
	put(free_bytes, DEVICE_BYTES - std::min(used_bytes, DEVICE_BYTES));
	put(total_bytes, DEVICE_BYTES);
	return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **host, size_t size, unsigned flags)
{
	SIMT_ENTER(context);
	if (flags >= 2 * CU_MEMHOSTALLOC_WRITECOMBINED)
		return CUDA_ERROR_INVALID_VALUE;
	return allocate(Kind::pinned, host, size);
}

CUresult cuMemFreeHost(void *host)
{
	SIMT_ENTER(context);
	return host ? release((uintptr_t)host, Kind::pinned, CUDA_ERROR_INVALID_VALUE)
		    : CUDA_SUCCESS;
}

CUresult cuMemHostRegister_v2(void *host, size_t size, unsigned flags)
{
	SIMT_ENTER(context);
	Range range = { (uintptr_t)host, size };
	size_t offset = range.start % page_bytes();
	Range pages = { range.start - offset, round_up(offset + size, page_bytes()) };

	if (!host || !size || pages.size < size || flags >= 2 * CU_MEMHOSTREGISTER_READ_ONLY)
		return CUDA_ERROR_INVALID_VALUE;
	if (arena().holds(range.start) || find_reservation(range.start).size ||
	    msync((void *)pages.start, pages.size, MS_ASYNC))
		return CUDA_ERROR_INVALID_VALUE;
	if ((flags & CU_MEMHOSTREGISTER_IOMEMORY) && env_number("GNV_SIMT_REFUSE_IOMEMORY", 0, 1))
		return CUDA_ERROR_NOT_PERMITTED;
	for (const auto &[start, memory] : memories) {
		if (range.holds(start) || memory.range.holds(range.start))
			return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
	}
	Range again = map_again(pages);

	add(Kind::registered, range, again.size ? again.start + offset : range.start, again);
	return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *host)
{
	SIMT_ENTER(context);
	return release((uintptr_t)host, Kind::registered, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *host, unsigned flags)
{
	SIMT_ENTER(context);
	const Memory *memory = find_memory((uintptr_t)host);
	uintptr_t found = kernel_address(memory, (uintptr_t)host);

	if (flags || !found ||
	    (memory && (memory->kind == Kind::device || !memory->range.holds((uintptr_t)host))))
		return CUDA_ERROR_INVALID_VALUE;
	return put(address, found);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
	SIMT_ENTER(context);
	const Memory *memory = find_memory(address);

	if (!memory)
		return CUDA_ERROR_NOT_FOUND;
	put(base, memory->device_start);
	put(size, memory->range.size);
	return CUDA_SUCCESS;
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

int simt::fresh_memfd(size_t size)
{
	int fd = memfd_create("bar", MFD_CLOEXEC);

	if (fd >= 0 && ftruncate(fd, (off_t)size))
		die("cannot size a memfd for device memory: %s", strerror(errno));
	return fd;
}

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

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
	SIMT_ENTER(init);
	const Memory *memory = find_memory(address);

	if (!memory ||
	    (memory->kind == Kind::device && attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER))
		return CUDA_ERROR_INVALID_VALUE;
	return pointer_attribute(value, attribute, memory, address);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
				CUdeviceptr address)
{
	SIMT_ENTER(init);
	const Memory *memory = find_memory(address);

	if (!count || !attributes || !values)
		return CUDA_ERROR_INVALID_VALUE;
	for (unsigned i = 0; i < count; i++) {
		if (CUresult error = pointer_attribute(values[i], attributes[i], memory, address))
			return error;
	}
	return CUDA_SUCCESS;
}
