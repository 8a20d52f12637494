/* arch.h for GPU threads. */
#ifndef GPUNVME_ARCH_CUDA_H
#define GPUNVME_ARCH_CUDA_H

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "gpunvme needs sm_70 or later, where the lanes of a warp can wait for one another"
#endif

#define GNV_INLINE static __device__ __forceinline__

/* A simulator supplies its own few functions in place of the assembly. */
#ifdef GNV_ARCH_PRIMITIVES
#include GNV_ARCH_PRIMITIVES
#else
#include "arch_ptx.h"
#endif

GNV_INLINE uint32_t gnv_atomic_add(uint32_t *word, uint32_t value)
{
	return atomicAdd(word, value);
}

GNV_INLINE uint32_t gnv_atomic_and(uint32_t *word, uint32_t value)
{
	return atomicAnd(word, value);
}

GNV_INLINE uint32_t gnv_atomic_or(uint32_t *word, uint32_t value)
{
	return atomicOr(word, value);
}

GNV_INLINE uint32_t gnv_atomic_exchange(uint32_t *word, uint32_t value)
{
	return atomicExch(word, value);
}

GNV_INLINE void gnv_fence(void)
{
	__threadfence();
}

GNV_INLINE void gnv_fence_system(void)
{
	__threadfence_system();
}

GNV_INLINE uint32_t gnv_popcount(uint32_t bits)
{
	return (uint32_t)__popc(bits);
}

GNV_INLINE uint32_t gnv_thread_in_block(void)
{
	return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

GNV_INLINE uint32_t gnv_lane(void)
{
	return gnv_thread_in_block() % 32;
}

/* The same for a warp's lanes, and different for its neighbours. */
GNV_INLINE uint32_t gnv_warp_number(void)
{
	return blockIdx.x + blockIdx.y + blockIdx.z + gnv_thread_in_block() / 32;
}

GNV_INLINE uint32_t gnv_group_ballot(uint32_t group, bool vote)
{
	return __ballot_sync(group, vote);
}

/* The leader's value. It orders no memory. */
GNV_INLINE uint32_t gnv_group_broadcast(uint32_t group, uint32_t value)
{
	return __shfl_sync(group, value, __ffs((int)group) - 1);
}

/* Orders every lane's earlier accesses before every lane's later ones. */
GNV_INLINE void gnv_group_sync(uint32_t group)
{
	__syncwarp(group);
}

#endif
