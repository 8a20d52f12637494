/* A view's state as one image: how it is packed for the GPU, and what kernels leave in it.
 * Only view_state_upload() calls CUDA, or needs a lock. */
#ifndef GPU_VIEW_STATE_H
#define GPU_VIEW_STATE_H

#include "gpu/cuda/gpu.h"
#include "gpu/session/lease.h"
#include "gpunvme/view.h"

#define VIEW_ALIGN_BYTES 128U /* of an image, on both sides */

/* In the image's order. */
enum view_part {
	VIEW_STATE,
	VIEW_PORTS,
	VIEW_WRITES,
	VIEW_WRITTEN,
	VIEW_WRITE_CRCS,
	VIEW_EDGES,
	VIEW_FILES,
	VIEW_MEMBERS,
	VIEW_EXTENTS,
	VIEW_READ_CRCS,
	VIEW_REGIONS,
	VIEW_LOCKED,
	VIEW_CACHE_SETS,
	VIEW_NPARTS,
};

struct view_plan {
	struct channel *channel;
	struct lease *const *leases; /* one, if it is writable */
	size_t nleases;
	bool writable;
	/* If len_bytes is not 0, kernels read nothing else, so no more of the map is packed. */
	uint64_t off_bytes;
	uint64_t len_bytes;
	const struct gnv_region *regions;
	uint32_t nregions;
	uint32_t timeout_ms;
	struct gnv_cache cache; /* but for its sets, which are in the image */
	/* In device memory, one for each lease; or NULL if they have none. */
	struct gnv_xts_key *keys;

	size_t starts[VIEW_NPARTS + 1]; /* from view_state_prepare() */
};

/* Fetches the checksums that the image needs, and lays it out. */
int view_state_prepare(struct view_plan *plan);

/* The most that an image of one lease and no cache can take, for a range of `len_bytes`. */
size_t view_state_bound(const struct channel *channel, uint32_t nregions, uint64_t len_bytes);

static inline size_t view_state_bytes(const struct view_plan *plan)
{
	return plan->starts[VIEW_NPARTS];
}

/* How much of the image's start the view_results_*() calls look at. */
static inline size_t view_results_bytes(const struct view_plan *plan)
{
	return plan->starts[VIEW_FILES];
}

static inline void *view_state_part(const struct view_plan *plan, const void *image,
				    enum view_part part)
{
	return (uint8_t *)image + plan->starts[part];
}

/* Writes all of an image that kernels are to find at `base`. They are given its VIEW_FILES. */
void view_state_pack(const struct view_plan *plan, void *image, uint8_t *base);

/* Packs a prepared plan into new scratch memory. Needs the channel's context current, and the
 * session's gpu_lock. */
int view_state_upload(const struct view_plan *plan, struct gpu_scratch **out);

/* From results.c. Each takes the image as kernels have left it. */

/* Sums its counters. It looks at nothing from VIEW_WRITTEN on. */
void view_results_sum(const struct view_plan *plan, const void *image, struct gnv_counters *sum);

/* Ends a view whose tickets have all completed. After a timeout it stops the channel. It credits
 * the file with the counters, and returns the first error of any thread. */
int view_results_settle(const struct view_plan *plan, const void *image, gnv_file *file);

enum view_use {
	VIEW_UNUSED,
	VIEW_USED,
	VIEW_FILLED, /* a write view, every byte of whose range has been written */
};

enum view_use view_results_use(const struct view_plan *plan, const void *image);

/* For a write view that has settled with no error. */
int view_results_publish(const struct view_plan *plan, const void *image, const gnv_file *file);

#endif
