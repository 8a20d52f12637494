/* Reads by a host thread, through the same queue protocol as a kernel's. */
#ifndef GPU_HOST_READ_H
#define GPU_HOST_READ_H

#include <errno.h>

#include "gpu/buffers.h"
#include "gpu/lease.h"
#include "gpu/stats.h"

#define HOST_READ_PENDING (-EINPROGRESS)

struct host_read {
	struct lease *lease; /* entered */
	struct gnv_range *ranges;
	size_t nranges;
	uint32_t timeout_ms;
	const struct target *target;   /* of every range, or NULL to look each up */
	struct gnv_counters *counters; /* added to; may be NULL */
};

/* Reads the ranges whose result is HOST_READ_PENDING, and sets their results. Two are worth another
 * try: -ECONNRESET, after a reset of the SSD, and -ESTALE, when a local file has shrunk.
 * When it returns, no DMA to the ranges can follow. */
void host_read(struct host_read *call);

#endif
