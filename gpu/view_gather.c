/* gnv_view_gather(): checks a gather, and launches the library's kernel for it. */
#include <errno.h>

#include "gpu/error.h"
#include "gpu/rows.h"
#include "gpu/view.h"

#define BLOCK_THREADS 128U
#define MAX_BLOCKS 256U       /* more lanes would only wait for slots */
#define PART_BYTES (32 * KIB) /* a longer row is shared among lanes */

/* A kernel that touches plain host memory would end the whole context, on most systems. */
static int check_reach(const void *ptr, const char *what)
{
	int attribute = CUDA_POINTER_MEMORY_TYPE, device, pageable = 0;
	unsigned type = 0;
	void *value = &type;
	int err = CUDA(cuPointerGetAttributes, 1, &attribute, &value, (uintptr_t)ptr);

	if (err || type)
		return err;
	err = CUDA(cuCtxGetDevice, &device)
		      ?: CUDA(cuDeviceGetAttribute, &pageable, CUDA_PAGEABLE_ACCESS, device);
	if (err || pageable)
		return err;
	return fail(-EFAULT, "the GPU cannot reach %s; use device memory, or gnv_gather()", what);
}

static int launch(gnv_view view, struct gnv_rows *rows, cuda_stream stream)
{
	struct gpu *gpu = view.owner->route.channel->gpu;
	uint32_t nparts = (uint32_t)MIN(div_round_up(rows->row_bytes, PART_BYTES), UINT16_MAX);
	uint64_t nblocks = div_round_up(rows->nindices * nparts, BLOCK_THREADS);
	void *args[] = { &view.state, rows, &nparts };
	int err = check_reach(rows->indices, "the indices")
			  ?: check_reach(rows->dst, "the destination");

	if (err)
		return err;
	pthread_mutex_lock(&gpu->session->gpu_lock);
	err = gpu_load_kernels(gpu);
	pthread_mutex_unlock(&gpu->session->gpu_lock);
	return err
		       ?: CUDA(cuLaunchKernel, gpu->gather_kernel,
			       (unsigned)MIN(nblocks, MAX_BLOCKS), 1, 1, BLOCK_THREADS, 1, 1, 0,
			       stream, args, NULL);
}

int gnv_view_gather(gnv_view view, const struct gnv_rows *rows, struct CUstream_st *stream)
{
	struct gnv_rows checked;
	int err = view_check(view);

	if (err)
		return err;
	if (view.owner->plan.writable)
		return fail(-EBADF, "a write view cannot be read; take one with gnv_view_get()");
	err = rows_check(rows, view.size, &checked);
	if (err || !checked.nindices)
		return err;
	err = view_enter(view.owner);
	if (err)
		return err;
	err = launch(view, &checked, stream);
	cuda_leave();
	return err;
}
