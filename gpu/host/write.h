/* Writes by a host thread, through the same queue protocol as a kernel's. */
#ifndef GPU_HOST_WRITE_H
#define GPU_HOST_WRITE_H

#include "gpu/host/call.h"
#include "gpu/host/feed.h"

/* Writes every whole block of a write lease from `feed`, and gives their checksums unless `crcs` is
 * NULL. -ECONNRESET is worth another try. When it returns, no DMA of it can follow. */
int host_write(const struct host_job *job, struct feed *feed, uint32_t *crcs);

#endif
