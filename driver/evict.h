/* Drops a buffer from every core's cache, once it has been read and before a device fills it again.
 * A virtual disk is a thread of the host, whose stores wait for each core that still has the line.
 * It changes no byte, and does nothing on bare metal, or on a CPU with no cheap way. */
#ifndef DRIVER_EVICT_H
#define DRIVER_EVICT_H

#include <stdbool.h>
#include <stddef.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#define EVICT_LINE_BYTES 64U
#define EVICT_CPUID_HYPERVISOR (1U << 31)

static inline bool evict_pays(void)
{
#ifdef __x86_64__
	static _Atomic int known; /* 1 or -1; asking traps to the hypervisor */
	unsigned basic = 0, extended = 0, other;

	if (!known) {
		__get_cpuid(1, &other, &other, &basic, &other);
		__get_cpuid_count(7, 0, &other, &extended, &other, &other);
		known = basic & EVICT_CPUID_HYPERVISOR && extended & bit_CLFLUSHOPT ? 1 : -1;
	}
	return known > 0;
#else
	return false;
#endif
}

/* Only if evict_pays(). */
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
	if (!evict_pays())
		return;
	for (size_t at = 0; at < len_bytes; at += EVICT_LINE_BYTES)
		evict_line((const char *)buf + at);
}

#endif
