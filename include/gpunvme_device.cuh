/* Reading files from CUDA kernels.
 *
 *	gnv_view view;
 *	gnv_view_get(file, NULL, &view);
 *	kernel<<<grid, block, 0, stream>>>(view, ...);
 *	int err = gnv_view_put(view, stream);
 *
 * Needs sm_70 or later. */
#ifndef GPUNVME_DEVICE_CUH
#define GPUNVME_DEVICE_CUH

#include "gpunvme.h"
#include "gpunvme/read.h"

/* Reads `n` bytes at `off` into `dst`, at any alignment, in global, shared or local memory.
 *
 * Any thread may call it, under any divergence; lanes that arrive together share a doorbell.
 * Returns the count, which is short only at the end of the file, or -EIO, -ETIMEDOUT or -EINVAL.
 * A timeout fails every later read of the view, and the controller may still write to a `dst` in a
 * gnv_mem_*() buffer until the view is put. gnv_view_put() reports the first error too, so a kernel
 * may ignore the result. */
GNV_INLINE ssize_t gnv_read(gnv_view view, void *dst, size_t n, off_t off)
{
	return gnv_view_read(view.state, dst, n, off);
}

#endif
