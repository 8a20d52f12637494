/* A view's state as one image: how it is packed for the GPU, and what kernels leave in it.
 * Only view_state_upload() calls CUDA, and nothing here needs a lock.
 *
 * A table of extents or checksums that is too large for the image is far: it stays in pinned host
 * memory, where kernels reach it across the bus. */
#ifndef GPU_VIEW_STATE_H
#define GPU_VIEW_STATE_H

#include "gpu/cuda/gpu.h"
#include "gpu/session/lease.h"
#include "gpunvme/view.h"

#define VIEW_ALIGN_BYTES 128U                  /* of an image, on both sides */
#define VIEW_EDGES_BYTES (2 * GNV_BLOCK_BYTES) /* of a file that has any */

/* In the image's order. */
enum view_part {
	VIEW_STATE,
	VIEW_PORTS,
	VIEW_WRITES,
	VIEW_WRITTEN,
	VIEW_EDGES,
	VIEW_WRITE_CRCS,
	VIEW_FILES,
	VIEW_MEMBERS,
	VIEW_EXTENTS, /* if they are far, their index */
	VIEW_READ_CRCS,
	VIEW_REGIONS,
	VIEW_LOCKED,
	VIEW_CACHE_SETS,
	VIEW_NPARTS,
};

/* Entries in an image's tables. */
struct view_counts {
	uint64_t nfiles;
	uint64_t nblocks;
	uint64_t nextents;
	uint64_t ncrcs;
	uint64_t nwords;  /* of each bitmap of a write view */
	uint64_t nragged; /* files that have edges to write */
};

/* What kernels take for one file: a range of a lease. Several may share a lease. */
struct view_file {
	struct lease *lease;
	uint64_t off_bytes;
	uint64_t end_bytes; /* may be past the lease's size */
	uint32_t key;       /* which of the plan's */

	struct view_counts before; /* from view_state_lay_out(): those of the earlier files */
};

struct view_plan {
	struct channel *channel;
	/* If not 0, it uses only one queue of each member, and this number picks which. */
	uint32_t lone_queue;
	struct view_file *files;
	size_t nfiles;
	bool writable;
	const struct gnv_region *regions;
	uint32_t nregions;
	uint32_t timeout_ms;
	struct gnv_cache cache;   /* but for its sets, which are in the image */
	struct gnv_xts_key *keys; /* in device memory; NULL if the leases have none */

	/* From view_state_lay_out(). */
	struct view_counts all;
	size_t starts[VIEW_NPARTS + 1];
	size_t far_extents_bytes; /* 0 for a table that is in the image */
	size_t far_crcs_bytes;

	/* Room for the far tables, before packing. */
	struct gpu_scratch *far;
	size_t far_off_bytes;
};

/* Counts the blocks that the files' ranges touch. */
uint64_t view_state_count_blocks(const struct view_plan *plan);

int view_state_lay_out(struct view_plan *plan);

/* Adds the most that a range of `len_bytes` can need. */
void view_counts_allow(struct view_counts *most, uint64_t len_bytes, bool ragged);

/* Lays out a plan that has no files yet. No part of an image of `most` or fewer can be larger. */
void view_state_bound(struct view_plan *plan, const struct view_counts *most);

static inline size_t view_state_bytes(const struct view_plan *plan)
{
	return plan->starts[VIEW_NPARTS];
}

static inline size_t view_far_bytes(const struct view_plan *plan)
{
	return plan->far_extents_bytes + plan->far_crcs_bytes;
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

static inline uint32_t view_count_ports(const struct view_plan *plan)
{
	return plan->lone_queue ? plan->channel->session->hello.nmembers : plan->channel->nqueues;
}

/* Which of the channel's queues a port uses. */
static inline uint32_t view_port_queue(const struct view_plan *plan, uint32_t port)
{
	uint32_t nqueues = plan->channel->shape.nqueues;

	return plan->lone_queue ? port * nqueues + plan->lone_queue % nqueues : port;
}

static inline struct gnv_span view_file_span(const struct view_file *file)
{
	return gnv_span_of(file->off_bytes, file->end_bytes - file->off_bytes);
}

/* A file's checksums, as the host reaches them. */
uint32_t *view_state_crcs(const struct view_plan *plan, const void *image,
			  const struct view_file *file);

/* Writes an image that kernels are to find at `base`. They are given its VIEW_FILES. */
void view_state_pack(const struct view_plan *plan, void *image, uint8_t *base);

/* Completes a packed image for one file, with its checksums from the daemon. */
int view_state_fetch(const struct view_plan *plan, void *image, const struct view_file *file);

/* Does both, into device memory. Needs the channel's context current. */
int view_state_upload(const struct view_plan *plan, uint8_t *base);

/* From results.c. Each takes the image as kernels have left it. */

/* Sums its counters. It looks at nothing from VIEW_WRITES on. */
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

/* What has been written to one file of a write view. It points into the image. */
struct lease_writes view_results_writes(const struct view_plan *plan, const void *image,
					const struct view_file *file);

/* Gives the error of a publish its meaning for kernels. */
int view_results_explain(int err);

#endif
