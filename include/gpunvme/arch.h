/* The thin layer under the queue pair: atomics, fences and warp votes.
 *
 * Everything in this folder is internal. It is installed because gnv_read() is compiled into the
 * caller's kernels. nvcc compiles it for GPU threads, and the C compiler for host threads.
 *
 * A group is a mask of the lanes of one warp that act together; every one of them must make each
 * gnv_group_*() call. A host thread is a group of one. The lowest lane is the leader. */
#ifndef GPUNVME_ARCH_H
#define GPUNVME_ARCH_H

#include "libc.h"

#if defined(__CUDACC__) || defined(GNV_ARCH_PRIMITIVES)
#include "arch_cuda.h"
#else
#include "arch_host.h"
#endif

/* Before a loop that would take more registers if it were unrolled. */
#ifdef __CUDA_ARCH__
#define GNV_ROLLED _Pragma("unroll 1")
#else
#define GNV_ROLLED
#endif

GNV_INLINE uint64_t gnv_min(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

GNV_INLINE uint32_t gnv_lowest_bit(uint32_t bits)
{
	return bits & (0U - bits);
}

/* `bit` has exactly one bit set. */
GNV_INLINE uint32_t gnv_bit_index(uint32_t bit)
{
	return gnv_popcount(bit - 1);
}

/* Counted from 0, and from the lowest. */
GNV_INLINE uint32_t gnv_nth_bit(uint32_t bits, uint32_t nth)
{
	GNV_ROLLED
	for (; nth; nth--)
		bits &= bits - 1;
	return gnv_lowest_bit(bits);
}

GNV_INLINE uint32_t gnv_group_rank(uint32_t group)
{
	return gnv_popcount(group & ((1U << gnv_lane()) - 1));
}

GNV_INLINE bool gnv_try_lock(uint32_t *lock)
{
	if (gnv_load_relaxed(lock) || gnv_atomic_exchange(lock, 1))
		return false;
	gnv_fence_acq_rel(); /* the lock before what it guards; pairs with gnv_unlock() */
	return true;
}

GNV_INLINE void gnv_unlock(uint32_t *lock)
{
	gnv_store_release(lock, 0);
}

#endif
