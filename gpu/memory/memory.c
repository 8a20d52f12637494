/* Makes memory, and maps it for controllers and for GPUs. */
#include "gpu/memory/memory.h"

#include <errno.h>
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

static int share(struct memory *memory, size_t len_bytes)
{
	int err = len_bytes < SIZE_MAX / 2
			  ? dma_create(&memory->shared, "gpunvme-dma",
				       round_up(len_bytes, (uint64_t)getpagesize()), true)
			  : -ENOMEM;

	if (err)
		return fail(err, "cannot allocate %s of shared memory: %s",
			    units_size(len_bytes).text, strerror(-err));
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

int memory_host_create(struct memory *memory, struct session *session, size_t len_bytes)
{
	return share(memory, len_bytes)
		       ?: finish_sharing(memory, map(memory, session, memory->ptr,
						     memory->len_bytes, memory->shared.fd));
}

int memory_pinned_create(struct memory *memory, size_t len_bytes)
{
	uint8_t *address;

	return share(memory, len_bytes)
		       ?: finish_sharing(memory, memory_kernel_address(memory, &address));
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
	memory->device = cuda_identify(memory->ptr);
	if (memory->device.context)
		return 0;
	cuda_driver.cuMemFree_v2(memory->allocation);
	*memory = (struct memory){ 0 };
	return fail(-EIO, "CUDA does not know the memory that it has just allocated");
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
	return !memory->device.context || cuda_identify(memory->ptr).id == memory->device.id;
}

int memory_kernel_address(struct memory *memory, uint8_t **address)
{
	cuda_address found;

	*address = memory->ptr;
	if (memory->device.context)
		return 0;
	/* What the program has pinned itself stays its own. */
	if (!memory->shared.ptr &&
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
	cuda_unpin(&memory->pin, memory->ptr);
	dma_release(&memory->shared);
	if (memory->allocation && memory_is_intact(memory) &&
	    !cuda_driver.cuCtxPushCurrent_v2(memory->device.context)) {
		cuda_driver.cuMemFree_v2(memory->allocation);
		cuda_leave();
	}
	*memory = (struct memory){ 0 };
}
