/* Reads by a host thread, through the same queue protocol as a kernel's. */
#ifndef GPU_HOST_READ_H
#define GPU_HOST_READ_H

#include "gpu/host/call.h"

#define HOST_READ_PENDING (-EINPROGRESS)

struct host_read {
	struct host_job job;
	struct gnv_range *ranges;
	size_t nranges;
	const struct target *target; /* of every range, or NULL to look each up */
	struct order order;
};

/* Reads the ranges whose result is HOST_READ_PENDING, and sets their results. Two are worth another
 * try: -ECONNRESET, after a reset of the SSD, and -ESTALE, when a local file has shrunk.
 * When it returns, no DMA to the ranges can follow. */
void host_read(struct host_read *read);

/* The first failure stands. */
static inline void range_fail(struct gnv_range *range, int err)
{
	if (range->result >= 0)
		range->result = err;
}

/* From deliver.c: the `collect` step of a read. */
bool host_deliver(struct host_call *call);

#endif
