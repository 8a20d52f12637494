/* Files' keys in GPU memory. Their only way there is through locked and pinned memory of ours,
 * since CUDA would copy from any other by way of buffers that we cannot erase. */
#ifndef GPU_CUDA_KEYS_H
#define GPU_CUDA_KEYS_H

#include "gpu/cuda/gpu.h"
#include "gpu/session/lease.h"
#include "gpunvme/xts.h"

/* For gpu.c, on a session whose leases have keys. Only the first needs the context current. */
int gpu_keys_prepare(struct gpu *gpu);
void gpu_keys_destroy(struct gpu *gpu);

/* Makes a lease's key ready for this GPU's kernels. It calls no CUDA function. */
void gpu_keys_expand(const struct gpu *gpu, const struct lease *lease, struct gnv_xts_key *out);

/* Puts each lease's key in scratch memory. Needs the context current, and the gpu_lock. */
int gpu_keys_load(struct gpu *gpu, struct lease *const *leases, size_t nleases,
		  struct gpu_scratch **out);

static inline struct gnv_xts_key *gpu_keys_at(const struct gpu_scratch *keys)
{
	return keys ? (struct gnv_xts_key *)keys->memory.ptr : NULL;
}

/* Zeros keys that no kernel is using. It needs no lock or context. */
void gpu_keys_erase(struct gpu *gpu, struct gnv_xts_key *keys, size_t nkeys);

/* Erases what was loaded, which may be NULL, and gives the memory back. Needs the gpu_lock. */
void gpu_keys_drop(struct gpu *gpu, struct gpu_scratch *keys, size_t nkeys);

#endif
