/* A software controller's IOMMU: which addresses commands may name, and where they lead.
 * The caller does the locking. */
#ifndef DRIVER_SOFT_IOMMU_H
#define DRIVER_SOFT_IOMMU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct soft_region {
	uint64_t iova;
	uint64_t len_bytes;
	uint8_t *ptr;
	unsigned ncommands; /* in flight to it */
	unsigned nqueues;   /* that have a ring in it */
};

/* Zeroed, it is empty. */
struct soft_iommu {
	struct soft_region **regions; /* sorted by iova */
	size_t nregions;
};

struct soft_queue_spec;

/* The regions that hold a queue pair's rings. Zeroed, there are none. */
struct soft_rings {
	struct soft_region *sq, *cq, *signals;
};

/* Whole pages only. Returns -EINVAL, or -EEXIST for an overlap. */
int soft_iommu_add(struct soft_iommu *iommu, uint64_t iova, void *ptr, uint64_t len_bytes);

/* Takes a region out. It is then the caller's to free(). */
void soft_iommu_remove(struct soft_iommu *iommu, struct soft_region *region);

/* The region that holds all of a range, or NULL. */
struct soft_region *soft_iommu_find(const struct soft_iommu *iommu, uint64_t iova,
				    uint64_t len_bytes);

/* The memory behind a range, or NULL. */
void *soft_iommu_translate(const struct soft_iommu *iommu, uint64_t iova, uint64_t len_bytes);

/* Counts a queue in the regions of its rings. False, and `out` is zeroed, if one is not mapped. */
bool soft_iommu_pin_rings(const struct soft_iommu *iommu, const struct soft_queue_spec *spec,
			  struct soft_rings *out);

/* Leaves them zeroed. */
void soft_iommu_unpin_rings(struct soft_rings *rings);

void soft_iommu_clear(struct soft_iommu *iommu);

static inline uint8_t *soft_region_ptr(const struct soft_region *region, uint64_t iova)
{
	return (uint8_t *)((uintptr_t)region->ptr + (iova - region->iova));
}

#endif
