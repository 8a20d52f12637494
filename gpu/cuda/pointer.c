/* Asks CUDA what memory an address is in, and how far that goes. */
#include "gpu/cuda/pointer.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/util.h"
#include "gpu/error.h"

#define UNBOUNDED_BYTES (SIZE_MAX / 4)

struct span {
	cuda_address start;
	size_t len_bytes;
};

/* Zeroed beforehand: the driver leaves out what doesn't apply, and some values are narrower. */
struct facts {
	cuda_context context;
	unsigned type, managed;
	uint64_t mapped;
	int ordinal;
	unsigned long long id;
	struct span range; /* for a chunk, its whole reservation */
};

static bool holds(struct span span, cuda_address at)
{
	return at - span.start < span.len_bytes;
}

static cuda_address end_of(struct span span)
{
	return span.start + span.len_bytes;
}

/* This fails before cuInit(), in a forked child, and perhaps after a kernel's fault. */
static bool ask(const void *ptr, struct facts *facts)
{
	int names[] = { CUDA_POINTER_CONTEXT,     CUDA_POINTER_MEMORY_TYPE, CUDA_POINTER_IS_MANAGED,
			CUDA_POINTER_MAPPED,      CUDA_POINTER_DEVICE,      CUDA_POINTER_BUFFER_ID,
			CUDA_POINTER_RANGE_START, CUDA_POINTER_RANGE_SIZE };
	void *values[] = { &facts->context,     &facts->type,           &facts->managed,
			   &facts->mapped,      &facts->ordinal,        &facts->id,
			   &facts->range.start, &facts->range.len_bytes };

	*facts = (struct facts){ 0 };
	return !cuda_driver.cuPointerGetAttributes(ARRAY_SIZE(names), names, values,
						   (uintptr_t)ptr);
}

static bool is_pageable(const struct facts *facts)
{
	return !facts->context && !facts->id && !facts->range.len_bytes;
}

/* Has Linux read the address as a signal mask. The call always fails, since its first argument is
 * invalid, but with EFAULT only if that read does. */
static bool cpu_can_read(const void *ptr)
{
	syscall(SYS_rt_sigprocmask, -1, round_down((uintptr_t)ptr, 8), NULL, 8);
	return errno != EFAULT;
}

static bool is_unmapped(const struct facts *facts, const void *ptr)
{
	return !facts->context && facts->range.len_bytes && !facts->mapped && !cpu_can_read(ptr);
}

static bool find_chunk(cuda_address at, struct span *chunk)
{
	int names[] = { CUDA_POINTER_MAPPED, CUDA_POINTER_CHUNK_START, CUDA_POINTER_CHUNK_SIZE };
	uint64_t mapped = 0;
	void *values[] = { &mapped, &chunk->start, &chunk->len_bytes };

	*chunk = (struct span){ 0 };
	return !cuda_driver.cuPointerGetAttributes(ARRAY_SIZE(names), names, values, at) &&
	       mapped && holds(*chunk, at);
}

/* The part of the range that is mapped around `at`, which it holds; see cuda_locate(). Memory that
 * has a context is all mapped. A pool's chunks may be larger than the range. */
static struct span mapped_around(const struct facts *facts, cuda_address at, size_t len_bytes,
				 size_t margin_bytes)
{
	struct span chunk, range = facts->range;
	size_t after_bytes = MIN(len_bytes, range.len_bytes) + margin_bytes;
	cuda_address start, end;

	if (facts->context || !find_chunk(at, &chunk))
		return range;
	start = chunk.start;
	end = end_of(chunk);
	while (at - start < margin_bytes && start > range.start && find_chunk(start - 1, &chunk))
		start = chunk.start;
	while (end - at < after_bytes && end < end_of(range) && find_chunk(end, &chunk))
		end = end_of(chunk);
	if (start < range.start || (margin_bytes && at - start >= margin_bytes))
		start = range.start;
	if (end > end_of(range) || (margin_bytes && end - at >= after_bytes))
		end = end_of(range);
	return (struct span){ start, end - start };
}

struct cuda_memory cuda_identify(const void *ptr, size_t len_bytes)
{
	struct cuda_memory memory, host = { 0 };
	cuda_address at = (uintptr_t)ptr;
	struct facts facts;

	if (!cuda_in_use())
		return host;
	if (!ask(ptr, &facts))
		return (struct cuda_memory){ .unreachable = !cpu_can_read(ptr) };
	if (is_unmapped(&facts, ptr))
		return (struct cuda_memory){ .unmapped = true };
	if (is_pageable(&facts) || (facts.type != CUDA_TYPE_DEVICE && !facts.managed))
		return host;
	memory = (struct cuda_memory){
		.context = facts.context,
		.managed = facts.managed,
		.id = facts.id,
		.room_bytes = SIZE_MAX,
	};
	if (holds(facts.range, at))
		memory.room_bytes = end_of(mapped_around(&facts, at, len_bytes, 0)) - at;
	/* Memory from a pool, or from cuMemMap(), belongs to a device but to no context. */
	if (!memory.context && cuda_primary_context(facts.ordinal, &memory.context))
		return (struct cuda_memory){ .unreachable = true };
	return memory;
}

static struct cuda_allocation unbounded(cuda_address address, bool pageable)
{
	return (struct cuda_allocation){ (uint8_t *)(uintptr_t)address, pageable ? address : 0,
					 UNBOUNDED_BYTES, pageable };
}

static bool kernels_reach_pageable_memory(void)
{
	int device, reach = 0;

	return !cuda_driver.cuCtxGetDevice(&device) &&
	       !cuda_driver.cuDeviceGetAttribute(&reach, CUDA_PAGEABLE_ACCESS, device) && reach;
}

struct cuda_allocation cuda_locate(const void *ptr, size_t len_bytes, size_t margin_bytes)
{
	cuda_address address = 0, at = (uintptr_t)ptr;
	struct cuda_allocation none = { 0 };
	int name = CUDA_POINTER_ADDRESS;
	void *value = &address;
	struct facts facts;
	struct span span;

	if (!ask(ptr, &facts) || is_unmapped(&facts, ptr))
		return none;
	if (is_pageable(&facts))
		return kernels_reach_pageable_memory() ? unbounded(at, true) : none;
	if (cuda_driver.cuPointerGetAttributes(1, &name, &value, at) || !address)
		return none;
	/* Registered host memory may have two addresses, and its range is given by either. */
	if (!holds(facts.range, at))
		at = address;
	if (!holds(facts.range, at))
		return unbounded(address, false);
	span = mapped_around(&facts, at, len_bytes, margin_bytes);
	return (struct cuda_allocation){ (uint8_t *)(uintptr_t)address, at - span.start,
					 end_of(span) - at, false };
}

bool cuda_is_pageable(const void *ptr)
{
	struct facts facts;

	return ask(ptr, &facts) && is_pageable(&facts);
}

/* It also spares the GPU a page fault for each page that was not present. */
bool cuda_pageable_is_mapped(const void *ptr, size_t len_bytes, bool written)
{
	uintptr_t start = round_down((uintptr_t)ptr, (uintptr_t)getpagesize());

	return !madvise((void *)start, (uintptr_t)ptr - start + len_bytes,
			written ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
}

int cuda_check_reach(const void *ptr, size_t len_bytes, bool written, const char *what)
{
	struct cuda_allocation found = cuda_locate(ptr, len_bytes, 0);

	if (!found.address)
		return fail(-EFAULT, "the GPU cannot reach %s; use device memory, or a host call",
			    what);
	if (len_bytes > found.after_bytes ||
	    (found.pageable && !cuda_pageable_is_mapped(ptr, len_bytes, written)))
		return fail(-EFAULT, "the gather runs past the end of %s", what);
	return 0;
}
