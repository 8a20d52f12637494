/* Drops a buffer from every core's cache, once it has been read and before a device fills it again.
 * A virtual disk is a thread of the host, whose stores wait for each core that still has the line.
 * It changes no byte, and does nothing on a CPU with no cheap way. */
#ifndef DRIVER_EVICT_H
#define DRIVER_EVICT_H

#include <stdbool.h>
#include <stddef.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#define EVICT_LINE_BYTES 64U

static inline bool evict_is_cheap(void)
{
#ifdef __x86_64__
	static _Atomic int known; /* 1 or -1; asking traps to the hypervisor */
	unsigned features = 0, other;

	if (!known) {
		__get_cpuid_count(7, 0, &other, &features, &other, &other);
		known = features & bit_CLFLUSHOPT ? 1 : -1;
	}
	return known > 0;
#else
	return false;
#endif
}

/* Only if evict_is_cheap(). */
static inline void evict_line(const void *line)
{
#ifdef __x86_64__
	__asm__ volatile("clflushopt %0" ::"m"(*(const char *)line));
#else
	(void)line;
#endif
}

static inline void evict(const void *buf, size_t len_bytes)
{
	if (!evict_is_cheap())
		return;
	for (size_t at = 0; at < len_bytes; at += EVICT_LINE_BYTES)
		evict_line((const char *)buf + at);
}

#endif
