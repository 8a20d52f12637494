/* arch.h for host threads. */
#ifndef GPUNVME_ARCH_HOST_H
#define GPUNVME_ARCH_HOST_H

#define GNV_INLINE static inline

GNV_INLINE uint32_t gnv_load_relaxed(const uint32_t *word)
{
	return __atomic_load_n(word, __ATOMIC_RELAXED);
}

GNV_INLINE uint32_t gnv_load_relaxed_system(const uint32_t *word)
{
	return gnv_load_relaxed(word);
}

GNV_INLINE uint32_t gnv_load_acquire(const uint32_t *word)
{
	return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

GNV_INLINE uint32_t gnv_load_acquire_system(const uint32_t *word)
{
	uint32_t value = gnv_load_acquire(word);

#ifdef __aarch64__
	__asm__ volatile("dmb oshld" ::: "memory"); /* a device is outside the inner domain */
#endif
	return value;
}

GNV_INLINE void gnv_store_relaxed(uint32_t *word, uint32_t value)
{
	__atomic_store_n(word, value, __ATOMIC_RELAXED);
}

GNV_INLINE void gnv_store_release(uint32_t *word, uint32_t value)
{
	__atomic_store_n(word, value, __ATOMIC_RELEASE);
}

GNV_INLINE void gnv_store_doorbell(uint32_t *doorbell, uint32_t value)
{
	__atomic_store_n((volatile uint32_t *)doorbell, value, __ATOMIC_RELEASE);
}

/* Callers count on no order from these four. They have it anyway, for ThreadSanitizer's sake. */
GNV_INLINE uint32_t gnv_atomic_add(uint32_t *word, uint32_t value)
{
	return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL);
}

GNV_INLINE uint32_t gnv_atomic_and(uint32_t *word, uint32_t value)
{
	return __atomic_fetch_and(word, value, __ATOMIC_ACQ_REL);
}

GNV_INLINE uint32_t gnv_atomic_or(uint32_t *word, uint32_t value)
{
	return __atomic_fetch_or(word, value, __ATOMIC_ACQ_REL);
}

GNV_INLINE uint32_t gnv_atomic_exchange(uint32_t *word, uint32_t value)
{
	return __atomic_exchange_n(word, value, __ATOMIC_ACQ_REL);
}

/* A full fence among the threads that own a queue. */
GNV_INLINE void gnv_fence(void)
{
#ifdef __SANITIZE_THREAD__
	uint32_t word = 0;

	__atomic_fetch_add(&word, 0, __ATOMIC_SEQ_CST);
#else
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

/* Enough around an atomic that hands something over, but not between a store and a load. */
GNV_INLINE void gnv_fence_acq_rel(void)
{
#ifndef __SANITIZE_THREAD__
	__atomic_thread_fence(__ATOMIC_ACQ_REL);
#endif
}

/* Orders earlier stores before a doorbell, as a device sees them. */
GNV_INLINE void gnv_fence_system(void)
{
#if defined(__x86_64__)
	__asm__ volatile("" ::: "memory");
#elif defined(__aarch64__)
	__asm__ volatile("dmb oshst" ::: "memory");
#else
	gnv_fence();
#endif
}

/* Starts to fetch a line that another core or a device read last. */
GNV_INLINE void gnv_prefetch_for_store(const void *line)
{
#ifdef __x86_64__
	__asm__("prefetchw %0" ::"m"(*(const char *)line)); /* gcc emits it only with -mprfchw */
#else
	__builtin_prefetch(line, 1);
#endif
}

GNV_INLINE uint32_t gnv_popcount(uint32_t bits)
{
	return (uint32_t)__builtin_popcount(bits);
}

#define GNV_SOLO 1U /* a host thread's group */

GNV_INLINE uint32_t gnv_lane(void)
{
	return 0;
}

GNV_INLINE uint32_t gnv_group_ballot(uint32_t group, bool vote)
{
	return vote ? group : 0;
}

GNV_INLINE void gnv_group_sync(uint32_t group)
{
	(void)group;
}

#endif
