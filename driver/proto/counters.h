/* Sums of counters that others may be adding to. */
#ifndef DRIVER_PROTO_COUNTERS_H
#define DRIVER_PROTO_COUNTERS_H

#include "gpunvme.h"
#include "gpunvme/counters.h"

/* In these two the first argument may be NULL. */
static inline void counters_add(struct gnv_counters *counters, enum gnv_counter which,
				uint64_t count)
{
	if (counters && count)
		__atomic_fetch_add(&counters->count[which], count, __ATOMIC_RELAXED);
}

void counters_sum(struct gnv_counters *sum, const struct gnv_counters *more);

/* Takes an earlier reading away. A count that has fallen, as when its owner has gone, becomes 0. */
void counters_subtract(struct gnv_counters *counters, const struct gnv_counters *earlier);

struct gnv_stats counters_digest(const struct gnv_counters *counters);

#endif
