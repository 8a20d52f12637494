/* Makes memory, and maps it for controllers and for GPUs. */
#include "gpu/memory/memory.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/units.h"
#include "common/util.h"
#include "gpu/error.h"

static int map(struct memory *memory, struct session *session, uint8_t *ptr, size_t len_bytes,
	       int fd)
{
	int err = session->ops->map(session, (uintptr_t)ptr, len_bytes, fd, memory->device.context,
				    &memory->iova);

	if (err)
		return err;
	memory->session = session;
	memory->dma_ptr = ptr;
	memory->dma_bytes = len_bytes;
	return 0;
}

static int share(struct memory *memory, size_t len_bytes, node_set nodes)
{
	int err = len_bytes < SIZE_MAX / 2
			  ? dma_create_bulk(&memory->shared, "gpunvme-dma",
					    round_up(len_bytes, (uint64_t)getpagesize()), nodes)
			  : -ENOMEM;

	if (err)
		return fail(
			err, "cannot allocate %s of shared memory: %s", units_size(len_bytes).text,
			err == -EFBIG ? "it counts as a file; raise `ulimit -f`" : strerror(-err));
	memory->ptr = memory->shared.ptr;
	memory->len_bytes = memory->shared.len_bytes;
	return 0;
}

static int finish_sharing(struct memory *memory, int err)
{
	dma_close_fd(&memory->shared);
	if (err)
		memory_destroy(memory);
	return err;
}

int memory_host_create(struct memory *memory, struct session *session, size_t len_bytes,
		       node_set nodes)
{
	return share(memory, len_bytes, nodes ?: session->hello.nodes)
		       ?: finish_sharing(memory, map(memory, session, memory->ptr,
						     memory->len_bytes, memory->shared.fd));
}

int memory_pinned_create(struct memory *memory, size_t len_bytes)
{
	uint8_t *address;
	int err = share(memory, len_bytes, cuda_nodes());

	if (err)
		return err;
	err = memory_kernel_address(memory, &address);
	return !err && len_bytes > MEMORY_TABLE_BYTES ? 0 : finish_sharing(memory, err);
}

int memory_device_create(struct memory *memory, size_t len_bytes, bool whole_pages)
{
	/* CUDA promises an alignment of 256 bytes, and no more. */
	size_t align = whole_pages ? GPU_PAGE_BYTES : 1;
	int err;

	if (len_bytes > SIZE_MAX / 2)
		return fail_errno(-ENOMEM, "cannot allocate device memory");
	len_bytes = round_up(len_bytes, align);
	err = CUDA(cuMemAlloc_v2, &memory->allocation, len_bytes + (whole_pages ? align : 0));
	if (err) {
		memory->allocation = 0;
		return err;
	}
	memory->ptr = (uint8_t *)(uintptr_t)round_up(memory->allocation, align);
	memory->len_bytes = len_bytes;
	memory->device = cuda_identify(memory->ptr, 0);
	if (memory->device.context)
		return 0;
	CUDA_RESULT(cuMemFree_v2, memory->allocation);
	*memory = (struct memory){ 0 };
	return fail(-EIO, "CUDA does not know the memory that it has just allocated");
}

static int note_chunks(struct memory *memory)
{
	struct cuda_memory found = cuda_identify(memory->ptr, 0);

	for (size_t off = found.room_bytes; found.context && off < memory->len_bytes;
	     off += found.room_bytes) {
		struct chunk *grown =
			reallocarray(memory->chunks, memory->nchunks + 1, sizeof(*grown));

		if (!grown)
			return fail_errno(-ENOMEM, "cannot keep another buffer");
		found = cuda_identify(memory->ptr + off, 0);
		memory->chunks = grown;
		memory->chunks[memory->nchunks++] = (struct chunk){ memory->ptr + off, found.id };
	}
	return found.context ? 0 : fail(-EIO, "CUDA no longer knows the buffer's memory");
}

int memory_borrow(struct memory *memory, void *ptr, size_t len_bytes)
{
	struct cuda_memory first = cuda_identify(ptr, len_bytes);
	struct cuda_memory last = cuda_identify((uint8_t *)ptr + len_bytes - 1, 0);

	if (first.context ? len_bytes > first.room_bytes
			  : first.unmapped || last.unmapped || last.context)
		return fail(-EFAULT, "the range is not within one allocation, or not all mapped");
	memory->ptr = ptr;
	memory->len_bytes = len_bytes;
	memory->device = first;
	return first.context ? note_chunks(memory) : 0;
}

int memory_device_map(struct memory *memory, struct session *session)
{
	uintptr_t start = round_up((uintptr_t)memory->ptr, GPU_PAGE_BYTES);
	uintptr_t end = round_down((uintptr_t)memory->ptr + memory->len_bytes, GPU_PAGE_BYTES);
	int fd, err;

	if (start >= end)
		return 0;
	if (!cuda_driver.cuMemGetHandleForAddressRange)
		return fail(-ENOTSUP, "the NVIDIA driver cannot export memory; upgrade it");
	err = CUDA(cuMemGetHandleForAddressRange, &fd, start, end - start, CUDA_HANDLE_DMA_BUF, 0);
	if (err)
		return fail(err, "%s; exporting needs the open kernel modules, and room in BAR1",
			    error_diag()->text);
	err = map(memory, session, (uint8_t *)start, end - start, fd);
	if (err)
		close(fd);
	else
		memory->dma_buf_fd = fd;
	return err;
}

bool memory_is_intact(const struct memory *memory)
{
	return !memory->device.context ||
	       memory_is_intact_at(memory, memory->ptr, memory->len_bytes,
				   cuda_identify(memory->ptr, 0).id);
}

bool memory_is_intact_at(const struct memory *memory, const void *ptr, size_t len_bytes,
			 unsigned long long id)
{
	const struct chunk *chunks = memory->chunks;
	const uint8_t *start = ptr;
	size_t i = 0;

	while (i < memory->nchunks && chunks[i].ptr <= start)
		i++;
	if (id != (i ? chunks[i - 1].id : memory->device.id))
		return false;
	for (; i < memory->nchunks && (size_t)(chunks[i].ptr - start) < len_bytes; i++)
		if (cuda_identify(chunks[i].ptr, 0).id != chunks[i].id)
			return false;
	return true;
}

int memory_kernel_address(struct memory *memory, uint8_t **address)
{
	cuda_address found;

	*address = memory->ptr;
	if (memory->device.context)
		return 0;
	/* What the program has pinned itself stays its own. */
	if (!memory->shared.ptr && !cuda_is_pageable(memory->ptr) &&
	    !cuda_driver.cuMemHostGetDevicePointer_v2(&found, memory->ptr, 0)) {
		*address = (uint8_t *)(uintptr_t)found;
		return 0;
	}
	return cuda_pin(&memory->pin, memory->ptr, memory->len_bytes, 0, address);
}

void memory_destroy(struct memory *memory)
{
	if (memory->iova)
		memory->session->ops->unmap(memory->session, memory->iova);
	if (memory->iova && memory->device.context)
		close(memory->dma_buf_fd);
	if (!cuda_unpin(&memory->pin, memory->ptr))
		dma_retire(&memory->shared);
	dma_release(&memory->shared);
	if (memory->allocation && memory_is_intact(memory) &&
	    !cuda_driver.cuCtxPushCurrent_v2(memory->device.context)) {
		CUDA_RESULT(cuMemFree_v2, memory->allocation);
		cuda_leave();
	}
	free(memory->chunks);
	*memory = (struct memory){ 0 };
}
