/* Keeping counts, and summing them up for the program. */
#ifndef GPU_STATS_H
#define GPU_STATS_H

#include "driver/proto/counters.h"

struct channel;
struct lease;

/* Credits a file, and its lease for the daemon to see, with what kernels did on one of a channel's
 * queues. It makes no CUDA call. */
void stats_add_queue(gnv_file *file, struct lease *lease, struct channel *channel, uint32_t queue,
		     const struct gnv_counters *counters);

/* Fills a caller's struct. */
int stats_export(const struct gnv_counters *counters, struct gnv_stats *out);

#endif
