/* Memory that a controller reads and writes, and that two processes can share. */
#ifndef DRIVER_DMA_H
#define DRIVER_DMA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/nodes.h"

struct dma_region {
	uint8_t *ptr;
	size_t len_bytes;
	int fd; /* -1 once it is no longer needed for sharing */
};

/* Makes zeroed shared memory that cannot shrink, and that fork() does not copy. `name` shows in
 * /proc/PID/maps. */
int dma_create(struct dma_region *region, const char *name, size_t len_bytes);

/* The same on huge pages near `nodes`, which are committed now. */
int dma_create_bulk(struct dma_region *region, const char *name, size_t len_bytes, node_set nodes);

/* Maps what another process made. Refuses memory that could shrink under us, since touching it
 * would then be SIGBUS. `fd` stays the caller's. */
int dma_attach(struct dma_region *region, int fd, size_t len_bytes, bool writable);

/* Maps a device's memory: a BAR, or a dma-buf. `fd` stays the caller's. */
int dma_attach_device(struct dma_region *region, int fd, uint64_t off_bytes, size_t len_bytes);

/* For a large table of which little is ever touched: huge pages would waste memory. */
void dma_keep_sparse(const struct dma_region *region);

void dma_close_fd(struct dma_region *region);

/* A zeroed or already released region is allowed. */
void dma_release(struct dma_region *region);

/* Drops its pages, and keeps its addresses from ever being reused. dma_release() must follow. */
void dma_retire(struct dma_region *region);

#endif
