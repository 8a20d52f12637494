/* A software controller's IOMMU: which addresses commands may name, and where they lead.
 * The caller does the locking. */
#ifndef DRIVER_SOFT_SPACE_H
#define DRIVER_SOFT_SPACE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct space_region {
	uint64_t iova;
	uint64_t len_bytes;
	uint8_t *ptr;
	unsigned ncommands; /* in flight to it */
	unsigned nqueues;   /* that have a ring in it */
};

/* Zeroed, it is empty. */
struct space {
	struct space_region **regions; /* sorted by iova */
	size_t nregions;
};

struct soft_queue_spec;

/* The regions that hold a queue pair's rings. Zeroed, there are none. */
struct space_rings {
	struct space_region *sq, *cq, *signals;
};

/* Whole pages only. Returns -EINVAL, or -EEXIST for an overlap. */
int space_add(struct space *space, uint64_t iova, void *ptr, uint64_t len_bytes);

/* Takes a region out. It is then the caller's to free(). */
void space_remove(struct space *space, struct space_region *region);

/* The region that holds all of a range, or NULL. */
struct space_region *space_find(const struct space *space, uint64_t iova, uint64_t len_bytes);

/* The memory behind a range, or NULL. */
void *space_translate(const struct space *space, uint64_t iova, uint64_t len_bytes);

/* Counts a queue in the regions of its rings. False, and `out` is zeroed, if one is not mapped. */
bool space_pin_rings(const struct space *space, const struct soft_queue_spec *spec,
		     struct space_rings *out);

/* Leaves them zeroed. */
void space_unpin_rings(struct space_rings *rings);

void space_clear(struct space *space);

static inline uint8_t *space_region_ptr(const struct space_region *region, uint64_t iova)
{
	return (uint8_t *)((uintptr_t)region->ptr + (iova - region->iova));
}

#endif
