/* Keeping counts, and summing them up for the program. */
#ifndef GPU_STATS_H
#define GPU_STATS_H

#include "gpunvme.h"
#include "gpunvme/counters.h"

struct channel;

static inline void stats_add(struct gnv_counters *counters, enum gnv_counter which, uint64_t count)
{
	if (counters)
		__atomic_fetch_add(&counters->count[which], count, __ATOMIC_RELAXED);
}

void stats_sum(struct gnv_counters *sum, const struct gnv_counters *more);

/* Credits a file with what kernels did on one of a channel's queues. It makes no CUDA call. */
void stats_add_queue(gnv_file *file, struct channel *channel, uint32_t queue,
		     const struct gnv_counters *counters);

/* Fills a caller's struct. */
int stats_export(const struct gnv_counters *counters, struct gnv_stats *out);

#endif
