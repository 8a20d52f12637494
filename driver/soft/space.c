/* A sorted table of address ranges. */
#include "driver/soft/space.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "driver/proto/signals.h"
#include "driver/soft/controller.h"
#include "gpunvme/nvme.h"

/* The index of the first region that ends after `iova`. */
static size_t search(const struct space *space, uint64_t iova)
{
	size_t low = 0, high = space->nregions;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (space->regions[middle]->iova + space->regions[middle]->len_bytes <= iova)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

int space_add(struct space *space, uint64_t iova, void *ptr, uint64_t len_bytes)
{
	size_t at = search(space, iova);
	struct space_region **regions, *region;

	if (!iova || iova + len_bytes <= iova || (iova | len_bytes) % GNV_PAGE_BYTES)
		return -EINVAL;
	if (at < space->nregions && space->regions[at]->iova < iova + len_bytes)
		return -EEXIST;
	regions = reallocarray(space->regions, space->nregions + 1, sizeof(*regions));
	if (!regions)
		return -ENOMEM;
	space->regions = regions;
	region = malloc(sizeof(*region));
	if (!region)
		return -ENOMEM;
	*region = (struct space_region){ .iova = iova, .len_bytes = len_bytes, .ptr = ptr };
	memmove(&regions[at + 1], &regions[at], (space->nregions++ - at) * sizeof(*regions));
	regions[at] = region;
	return 0;
}

void space_remove(struct space *space, struct space_region *region)
{
	size_t at = search(space, region->iova);

	memmove(&space->regions[at], &space->regions[at + 1],
		(--space->nregions - at) * sizeof(*space->regions));
}

struct space_region *space_find(const struct space *space, uint64_t iova, uint64_t len_bytes)
{
	size_t at = search(space, iova);
	struct space_region *region = at < space->nregions ? space->regions[at] : NULL;

	if (!region || region->iova > iova || len_bytes > region->iova + region->len_bytes - iova)
		return NULL;
	return region;
}

void *space_translate(const struct space *space, uint64_t iova, uint64_t len_bytes)
{
	const struct space_region *region = space_find(space, iova, len_bytes);

	return region ? space_region_ptr(region, iova) : NULL;
}

static void count_queue(const struct space_rings *rings, int change)
{
	struct space_region *regions[] = { rings->sq, rings->cq, rings->signals };

	for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
		if (regions[i])
			regions[i]->nqueues += change;
}

bool space_pin_rings(const struct space *space, const struct soft_queue_spec *spec,
		     struct space_rings *out)
{
	struct space_rings rings = {
		space_find(space, spec->sq_iova, spec->depth * sizeof(struct gnv_sqe)),
		space_find(space, spec->cq_iova, spec->depth * sizeof(struct gnv_cqe)),
		space_find(space, spec->signals_iova, sizeof(struct signals)),
	};
	bool found = rings.sq && rings.cq && (rings.signals || !spec->signals_iova);

	*out = found ? rings : (struct space_rings){ 0 };
	count_queue(out, 1);
	return found;
}

void space_unpin_rings(struct space_rings *rings)
{
	count_queue(rings, -1);
	*rings = (struct space_rings){ 0 };
}

void space_clear(struct space *space)
{
	while (space->nregions)
		free(space->regions[--space->nregions]);
	free(space->regions);
	space->regions = NULL;
}
