/* The test double's memory: what is allocated or registered, and hiding it from the CPU. */
#include <algorithm>
#include <sys/mman.h>

#include "gpu/sim/driver.h"

namespace simt
{
constexpr size_t ARENA_BYTES = 4 * DEVICE_BYTES;
constexpr size_t SMALL_ALIGN = 256, LARGE_ALIGN = 2 << 20;
constexpr size_t POISON_BYTES = 1 << 20;
constexpr int POISON = 0xa5;

static auto &memories = *new std::map<uintptr_t, Memory>; /* by range.start */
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

void hide(Range pages)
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
	drop_exports(memory.id);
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
