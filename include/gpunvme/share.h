/* How threads share one large range.
 *
 * It is cut into parts that one command each can cover, and these are dealt out in turn: first to
 * the warps, then to their lanes. So the parts in flight are neighbours, on different members. */
#ifndef GPUNVME_SHARE_H
#define GPUNVME_SHARE_H

#include "request.h"

/* What a warp takes at a time. It checks and copies its parts one after another, so more would
 * only keep buffers from other warps. */
#define GNV_WARP_BYTES (2U << 20)

/* Who makes a call. From GNV_BY_WARP on they pass the same arguments, and share the range. */
enum gnv_callers {
	GNV_BY_THREAD,
	GNV_BY_LANES, /* all of a warp, each with a range of its own */
	GNV_BY_WARP,
	GNV_BY_BLOCK,
};

struct gnv_share {
	uint64_t left_bytes; /* of the range, after this lane's present part */
	uint32_t part_bytes;
	uint32_t nparts; /* that are dealt out at a time */
};

/* The most that one command could cover of a request that is not empty. */
GNV_INLINE uint32_t gnv_share_most_blocks(const struct gnv_request *request)
{
	const struct gnv_map *map = &request->file->map;
	uint64_t len_bytes = request->len_bytes, iova = gnv_request_iova(request, &len_bytes);
	uint32_t nblocks = iova && !((iova - request->off_bytes) & (map->dma_align - 1))
				   ? map->members->max_blocks
				   : request->file->view->ports->queue->buffer_blocks;

	if (gnv_view_has_cache(request->file->view))
		return 1;
	return map->nmembers > 1 ? (uint32_t)gnv_min(nblocks, UINT64_C(1) << map->stripe_shift)
				 : nblocks;
}

/* Sets the length of a part, and returns how far into one the request starts. Parts are aligned on
 * the volume, as its stripes are. In a fragmented range they are about as short as its extents. */
GNV_INLINE uint32_t gnv_share_cut(const struct gnv_request *request, struct gnv_share *share)
{
	const struct gnv_map *map = &request->file->map;
	uint64_t block = request->off_bytes / GNV_BLOCK_BYTES;
	uint64_t span = (request->off_bytes + request->len_bytes - 1) / GNV_BLOCK_BYTES - block;
	const struct gnv_extent *first = gnv_map_find(map, block);
	uint32_t nblocks = gnv_share_most_blocks(request);

	if (first) {
		const struct gnv_extent *last = gnv_map_find(map, block + span);
		uint64_t nbreaks =
			(uint64_t)((last ? last : &map->extents[map->nextents - 1]) - first);

		while (nblocks > 1 && nblocks * nbreaks > span)
			nblocks /= 2;
		block += first->block - first->file_block;
	}
	share->part_bytes = nblocks * GNV_BLOCK_BYTES;
	return ((uint32_t)block & (nblocks - 1)) * GNV_BLOCK_BYTES +
	       (uint32_t)(request->off_bytes % GNV_BLOCK_BYTES);
}

/* Makes a request that is done the next `most_bytes` of the range after `gap_bytes`, or nothing. */
GNV_INLINE void gnv_share_take(struct gnv_share *share, uint64_t gap_bytes, uint32_t most_bytes,
			       struct gnv_request *request)
{
	gap_bytes = gnv_min(gap_bytes, share->left_bytes);
	request->buf += gap_bytes;
	request->off_bytes += gap_bytes;
	request->len_bytes = gnv_min(share->left_bytes - gap_bytes, most_bytes);
	share->left_bytes -= gap_bytes + request->len_bytes;
}

/* Cuts a request down to this thread's first part, and fills in a zeroed share. A block's last warp
 * gets none if it lacks lanes, since it could not share its copies. */
GNV_INLINE void gnv_share_first(enum gnv_callers callers, struct gnv_share *share,
				struct gnv_request *request)
{
	uint32_t nthreads =
		callers == GNV_BY_BLOCK ? gnv_threads_in_block() : gnv_popcount(gnv_whole_warp());
	uint32_t warp = callers == GNV_BY_BLOCK ? gnv_thread_in_block() / 32 : 0;
	uint32_t nwarps = nthreads < 32 ? 1 : nthreads / 32, skip, nlanes, part;

	if (!request->len_bytes)
		return;
	skip = gnv_share_cut(request, share);
	nlanes = (uint32_t)gnv_min(gnv_min(nthreads, 32), GNV_WARP_BYTES / share->part_bytes);
	share->left_bytes = warp < nwarps && gnv_lane() < nlanes ? request->len_bytes : 0;
	share->nparts = nlanes * nwarps;
	part = gnv_lane() * nwarps + warp;
	gnv_share_take(share, part ? (uint64_t)part * share->part_bytes - skip : 0,
		       part ? share->part_bytes : share->part_bytes - skip, request);
}

GNV_INLINE void gnv_share_next(struct gnv_share *share, struct gnv_request *request)
{
	gnv_share_take(share, (uint64_t)(share->nparts - 1) * share->part_bytes, share->part_bytes,
		       request);
}

#endif
