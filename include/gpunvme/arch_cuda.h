/* arch.h for GPU threads. */
#ifndef GPUNVME_ARCH_CUDA_H
#define GPUNVME_ARCH_CUDA_H

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "gpunvme needs sm_70 or later, where the lanes of a warp can wait for one another"
#endif

#define GNV_INLINE static __device__ __forceinline__
#define GNV_FULL_WARP 0xffffffffU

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

/* A GPU thread does not wait for its stores. */
GNV_INLINE void gnv_prefetch_for_store(const void *)
{
}

GNV_INLINE uint32_t gnv_popcount(uint32_t bits)
{
	return (uint32_t)__popc(bits);
}

GNV_INLINE uint32_t gnv_thread_in_block(void)
{
	return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

GNV_INLINE uint32_t gnv_threads_in_block(void)
{
	return blockDim.x * blockDim.y * blockDim.z;
}

/* Every lane of this warp. A block's last warp may have fewer than 32. */
GNV_INLINE uint32_t gnv_whole_warp(void)
{
	uint32_t nlanes = gnv_threads_in_block() - gnv_thread_in_block() / 32 * 32;

	return nlanes < 32 ? (1U << nlanes) - 1 : GNV_FULL_WARP;
}

/* The same for a warp's lanes, and different for its neighbours. */
GNV_INLINE uint32_t gnv_warp_number(void)
{
	uint32_t thread = gnv_thread_in_block();

	asm volatile("" : "+r"(thread)); /* or the result holds a register throughout a call */
	return blockIdx.x + blockIdx.y + blockIdx.z + thread / 32;
}

/* One of `count`, the same for a warp's lanes. Blocks at any stride spread over them all: where
 * blocks take tiles of a striped file, those that come to one member are a power of two apart. */
GNV_INLINE uint32_t gnv_warp_pick(uint32_t count)
{
	uint32_t block = blockIdx.x + blockIdx.y + blockIdx.z;

	return (__umulhi(block * 0x9e3779b9U, count) + gnv_warp_number() - block) % count;
}

GNV_INLINE uint32_t gnv_group_ballot(uint32_t group, bool vote)
{
	return __ballot_sync(group, vote);
}

/* The lanes that pass the same value as this one. */
GNV_INLINE uint32_t gnv_group_match(uint32_t group, uint64_t value)
{
	return __match_any_sync(group, (unsigned long long)value);
}

/* The value of the lowest lane of `from`. No shuffle orders memory. */
GNV_INLINE uint32_t gnv_group_read(uint32_t group, uint32_t from, uint32_t value)
{
	return __shfl_sync(group, value, __ffs((int)from) - 1);
}

GNV_INLINE uint64_t gnv_group_read_64(uint32_t group, uint32_t from, uint64_t value)
{
	return __shfl_sync(group, (unsigned long long)value, __ffs((int)from) - 1);
}

/* Before sm_80 there is no instruction for these two. */
GNV_INLINE uint32_t gnv_group_sum(uint32_t group, uint32_t value)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
	uint32_t sum = 0;

	for (uint32_t left = group; left; left &= left - 1)
		sum += gnv_group_read(group, left, value);
	return sum;
#else
	return __reduce_add_sync(group, value);
#endif
}

GNV_INLINE uint32_t gnv_warp_xor(uint32_t value)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
	for (int distance = 1; distance < 32; distance *= 2)
		value ^= __shfl_xor_sync(GNV_FULL_WARP, value, distance);
	return value;
#else
	return __reduce_xor_sync(GNV_FULL_WARP, value);
#endif
}

/* Orders every lane's earlier accesses before every lane's later ones. */
GNV_INLINE void gnv_group_sync(uint32_t group)
{
	__syncwarp(group);
}

#endif
