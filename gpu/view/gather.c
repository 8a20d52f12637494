/* gnv_view_gather(): checks a gather, and launches the library's kernel for it. */
#include <errno.h>

#include "gpu/error.h"
#include "gpu/rows.h"
#include "gpu/view/view.h"

#define BLOCK_THREADS 128U
#define MAX_BLOCKS 256U        /* more lanes would only wait for slots */
#define PART_BYTES (128 * KIB) /* a longer row is shared among lanes */

static int launch(gnv_view view, struct gnv_rows *rows, cuda_stream stream)
{
	struct gpu *gpu = view.owner->route.channel->gpu;
	uint32_t nparts = (uint32_t)MIN(div_round_up(rows->row_bytes, PART_BYTES), UINT16_MAX);
	uint64_t nblocks = div_round_up(rows->nindices * nparts, BLOCK_THREADS);
	void *args[] = { &view.state, rows, &nparts };
	int err = cuda_check_reach(rows->indices, rows->nindices * rows->index_bytes, false,
				   "the indices")
			  ?: cuda_check_reach(rows->dst, rows->nindices * rows->row_bytes, true,
					      "the destination");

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
