/* The simulator's replacement for gpunvme/arch_ptx.h, named by GNV_ARCH_PRIMITIVES.
 * The accesses are real atomics, because other threads and processes share these words. */
#ifndef SIMT_ARCH_H
#define SIMT_ARCH_H

#include "simt.h"
#include "simt_device.h"

static inline uint32_t gnv_load_relaxed(const uint32_t *word)
{
	return __atomic_load_n(simt::access(word), __ATOMIC_RELAXED);
}

static inline uint64_t gnv_load_relaxed_64(const uint64_t *word)
{
	return __atomic_load_n(simt::access(word), __ATOMIC_RELAXED);
}

static inline uint32_t gnv_load_relaxed_system(const uint32_t *word)
{
	return gnv_load_relaxed(word);
}

static inline uint32_t gnv_load_acquire(const uint32_t *word)
{
	return __atomic_load_n(simt::access(word), __ATOMIC_ACQUIRE);
}

static inline uint32_t gnv_load_acquire_system(const uint32_t *word)
{
	return gnv_load_acquire(word);
}

static inline void gnv_store_relaxed(uint32_t *word, uint32_t value)
{
	__atomic_store_n(simt::access(word), value, __ATOMIC_RELAXED);
}

static inline void gnv_store_relaxed_64(uint64_t *word, uint64_t value)
{
	__atomic_store_n(simt::access(word), value, __ATOMIC_RELAXED);
}

static inline void gnv_store_release(uint32_t *word, uint32_t value)
{
	__atomic_store_n(simt::access(word), value, __ATOMIC_RELEASE);
}

/* One plain store, never a locked instruction: the word may be a real device's register. */
static inline void gnv_store_doorbell(uint32_t *word, uint32_t value)
{
	gnv_store_release(word, value);
	simt::note_progress();
}

static inline void gnv_counter_add(unsigned long long *counter, uint64_t value)
{
	atomicAdd(counter, (unsigned long long)value);
}

static inline void gnv_fence_acq_rel(void)
{
	simt::note_fence(false);
	__atomic_thread_fence(__ATOMIC_ACQ_REL);
}

static inline uint64_t gnv_now_ns(void)
{
	simt::switch_point();
	return simt_now_ns();
}

static inline uint32_t gnv_lane(void)
{
	return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % 32;
}

#endif
