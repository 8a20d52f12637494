/* What is counted, by host threads and by kernels. struct gnv_stats says what each count means. */
#ifndef GPUNVME_COUNTERS_H
#define GPUNVME_COUNTERS_H

#include "arch.h"

enum gnv_counter {
	GNV_COMMANDS,
	GNV_BYTES_IN_PLACE,
	GNV_BYTES_STAGED,
	GNV_BYTES_WRITTEN,
	GNV_DOORBELLS,
	GNV_POLLS,
	GNV_IDLE_POLLS,
	GNV_COMPLETIONS,
	GNV_SLOT_WAITS,
	GNV_BANK_WAITS,
	GNV_ERRORS,
	GNV_RESETS,
	GNV_CACHE_HITS,
	GNV_CACHE_MISSES,
	GNV_NCOUNTERS,
};

/* Four to each doubling, from 1 us up; the last holds all from 30 s on. */
#define GNV_LATENCY_BUCKETS 96U
#define GNV_LATENCY_SHIFT 10

struct gnv_counters {
	unsigned long long count[GNV_NCOUNTERS];
	unsigned long long latency[GNV_LATENCY_BUCKETS]; /* commands */
};

GNV_INLINE uint32_t gnv_latency_bucket(uint64_t ns)
{
	uint64_t units = ns >> GNV_LATENCY_SHIFT;
	uint32_t doublings = 0;

	for (; units >= 8; units /= 2)
		doublings++;
	return (uint32_t)gnv_min(4 * doublings + units, GNV_LATENCY_BUCKETS - 1);
}

#endif
