/* A sorted table of address ranges. */
#include "driver/soft/iommu.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "driver/proto/signals.h"
#include "driver/soft/controller.h"
#include "gpunvme/nvme.h"

/* The index of the first region that ends after `iova`. */
static size_t search(const struct soft_iommu *iommu, uint64_t iova)
{
	size_t low = 0, high = iommu->nregions;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (iommu->regions[middle]->iova + iommu->regions[middle]->len_bytes <= iova)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

int soft_iommu_add(struct soft_iommu *iommu, uint64_t iova, void *ptr, uint64_t len_bytes)
{
	size_t at = search(iommu, iova);
	struct soft_region **regions, *region;

	if (!iova || iova + len_bytes <= iova || (iova | len_bytes) % GNV_PAGE_BYTES)
		return -EINVAL;
	if (at < iommu->nregions && iommu->regions[at]->iova < iova + len_bytes)
		return -EEXIST;
	regions = reallocarray(iommu->regions, iommu->nregions + 1, sizeof(*regions));
	if (!regions)
		return -ENOMEM;
	iommu->regions = regions;
	region = malloc(sizeof(*region));
	if (!region)
		return -ENOMEM;
	*region = (struct soft_region){ .iova = iova, .len_bytes = len_bytes, .ptr = ptr };
	memmove(&regions[at + 1], &regions[at], (iommu->nregions++ - at) * sizeof(*regions));
	regions[at] = region;
	return 0;
}

void soft_iommu_remove(struct soft_iommu *iommu, struct soft_region *region)
{
	size_t at = search(iommu, region->iova);

	memmove(&iommu->regions[at], &iommu->regions[at + 1],
		(--iommu->nregions - at) * sizeof(*iommu->regions));
}

struct soft_region *soft_iommu_find(const struct soft_iommu *iommu, uint64_t iova,
				    uint64_t len_bytes)
{
	size_t at = search(iommu, iova);
	struct soft_region *region = at < iommu->nregions ? iommu->regions[at] : NULL;

	if (!region || region->iova > iova || len_bytes > region->iova + region->len_bytes - iova)
		return NULL;
	return region;
}

void *soft_iommu_translate(const struct soft_iommu *iommu, uint64_t iova, uint64_t len_bytes)
{
	const struct soft_region *region = soft_iommu_find(iommu, iova, len_bytes);

	return region ? soft_region_ptr(region, iova) : NULL;
}

static void count_queue(const struct soft_rings *rings, int change)
{
	struct soft_region *regions[] = { rings->sq, rings->cq, rings->signals };

	for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
		if (regions[i])
			regions[i]->nqueues += change;
}

bool soft_iommu_pin_rings(const struct soft_iommu *iommu, const struct soft_queue_spec *spec,
			  struct soft_rings *out)
{
	struct soft_rings rings = {
		soft_iommu_find(iommu, spec->sq_iova, spec->depth * sizeof(struct gnv_sqe)),
		soft_iommu_find(iommu, spec->cq_iova, spec->depth * sizeof(struct gnv_cqe)),
		soft_iommu_find(iommu, spec->signals_iova, sizeof(struct signals)),
	};
	bool found = rings.sq && rings.cq && (rings.signals || !spec->signals_iova);

	*out = found ? rings : (struct soft_rings){ 0 };
	count_queue(out, 1);
	return found;
}

void soft_iommu_unpin_rings(struct soft_rings *rings)
{
	count_queue(rings, -1);
	*rings = (struct soft_rings){ 0 };
}

void soft_iommu_clear(struct soft_iommu *iommu)
{
	while (iommu->nregions)
		free(iommu->regions[--iommu->nregions]);
	free(iommu->regions);
	iommu->regions = NULL;
}
