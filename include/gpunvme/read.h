/* A GPU thread's read: rounds in which the lanes of a warp fetch one piece each. */
#ifndef GPUNVME_READ_H
#define GPUNVME_READ_H

#include <errno.h>

#include "bytes.h"
#include "view.h"
#include "wait.h"

/* What is left of one thread's request. */
struct gnv_request {
	uint8_t *dst;
	uint64_t off_bytes;
	uint64_t len_bytes;
};

GNV_INLINE void gnv_request_advance(struct gnv_request *request, uint64_t len_bytes)
{
	request->dst += len_bytes;
	request->off_bytes += len_bytes;
	request->len_bytes -= len_bytes;
}

/* As gnv_region_iova(), for the destination. Less than a block never goes in place. */
GNV_INLINE uint64_t gnv_request_iova(const struct gnv_view_state *view,
				     const struct gnv_request *request, uint64_t *len_bytes)
{
	if (*len_bytes < GNV_BLOCK_BYTES)
		return 0;
	return gnv_region_iova(view->regions, view->nregions, (uintptr_t)request->dst, len_bytes);
}

/* Fills holes up to the next piece that needs a command. Returns its queue, or NULL at the end. */
GNV_INLINE struct gnv_queue *gnv_request_next(const struct gnv_view_state *view,
					      struct gnv_request *request, struct gnv_piece *piece)
{
	while (request->len_bytes) {
		uint64_t len_bytes = request->len_bytes;
		uint64_t iova = gnv_request_iova(view, request, &len_bytes);

		*piece = gnv_piece_plan(&view->map, request->off_bytes, len_bytes, iova);
		if (piece->kind != GNV_PIECE_HOLE) {
			const struct gnv_member *member = &view->map.members[piece->member];

			return &member->queues[gnv_warp_number() % member->nqueues];
		}
		gnv_zero(request->dst, piece->len_bytes);
		gnv_request_advance(request, piece->len_bytes);
	}
	return NULL;
}

/* Runs a command for each lane, and returns its status; or 0 in every lane, on a timeout.
 *
 * On some GPUs a CQE does not make the SSD's earlier writes visible to a running kernel. There the
 * leader follows with one more read: the SSD's fetch of that SQE, from GPU memory, flushes them. */
GNV_INLINE uint32_t gnv_group_execute(const struct gnv_view_state *view, uint32_t group,
				      struct gnv_queue *q, const struct gnv_piece *piece,
				      uint32_t slot, uint64_t iova)
{
	struct gnv_sqe sqe = gnv_piece_command(&view->map, q, piece, slot, iova);
	uint32_t status, flushed = 0;

	gnv_group_submit(group, q, &sqe);
	status = gnv_wait_for_commands(group, q, slot, view->timeout_ns);
	if (!status || !view->flush_iova)
		return status;
	if (!gnv_group_rank(group)) {
		struct gnv_piece label = { 0, 0, 0, 1, 0, piece->member, GNV_PIECE_STAGED };

		sqe = gnv_piece_command(&view->map, q, &label, slot, view->flush_iova);
		gnv_group_submit(1U << gnv_lane(), q, &sqe);
		flushed = gnv_wait_for_commands(1U << gnv_lane(), q, slot, view->timeout_ns);
	}
	flushed = gnv_group_broadcast(group, flushed);
	gnv_group_sync(group); /* the flush before the lanes' reads of their data */
	return flushed ? status | flushed : 0;
}

/* Checks a fetched piece, and copies it out if it was staged. */
GNV_INLINE int gnv_piece_deliver(struct gnv_view_state *view, const struct gnv_piece *piece,
				 const uint8_t *data, uint8_t *dst)
{
	bool staged = piece->kind == GNV_PIECE_STAGED;

	for (uint32_t i = 0; view->map.crcs && i < piece->nblocks; i++)
		if (gnv_crc_block(view->crc_table, data + i * GNV_BLOCK_BYTES) !=
		    view->map.crcs[piece->first_crc + i])
			return -EIO;
	if (staged)
		gnv_copy(dst, data + piece->skip_bytes, (uint32_t)piece->len_bytes);
	atomicAdd(staged ? &view->bytes_staged : &view->bytes_in_place,
		  (unsigned long long)piece->len_bytes);
	return 0;
}

/* One round for the lanes that want the same queue. A lane that gets no slot tries in the next. */
GNV_INLINE int gnv_group_round(struct gnv_view_state *view, uint32_t group, struct gnv_queue *q,
			       struct gnv_request *request, struct gnv_piece *piece)
{
	uint32_t slot = GNV_NONE, buffer, status;
	struct gnv_dma data;
	int err;

	if (!gnv_wait_for_slots(group, q, view->timeout_ns, &slot))
		return -ETIMEDOUT;
	group = gnv_group_ballot(group, slot != GNV_NONE);
	if (slot == GNV_NONE)
		return 0;
	buffer = gnv_piece_stage(q, piece);
	data = gnv_staging(q, slot, buffer);
	if (piece->kind == GNV_PIECE_IN_PLACE) {
		data.ptr = request->dst;
		data.iova = gnv_request_iova(view, request, &piece->len_bytes);
	}
	atomicAdd(&view->ncommands, 1ULL);
	status = gnv_group_execute(view, group, q, piece, slot, data.iova);
	if (!status)
		return -ETIMEDOUT;
	err = status == GNV_DONE ? gnv_piece_deliver(view, piece, data.ptr, request->dst) : -EIO;
	gnv_request_advance(request, piece->len_bytes);
	if (buffer != GNV_NONE)
		gnv_buffer_put(q, buffer);
	gnv_slot_free(q, slot);
	gnv_group_sync(group); /* all of the group's slots come back at once, for a whole warp */
	if (!gnv_group_rank(group))
		gnv_slots_announce(q, gnv_popcount(group));
	return err;
}

GNV_INLINE int gnv_view_fail(struct gnv_view_state *view, int err)
{
	atomicCAS(&view->error, 0U, (uint32_t)-err);
	if (err == -ETIMEDOUT)
		gnv_store_relaxed(&view->timed_out, 1);
	return err;
}

GNV_INLINE int64_t gnv_view_read(struct gnv_view_state *view, void *dst, uint64_t len_bytes,
				 int64_t off_bytes)
{
	uint32_t warp = __activemask();
	uint64_t total = gnv_map_clamp(&view->map, (uint64_t)off_bytes, len_bytes);
	struct gnv_request request = { (uint8_t *)dst, (uint64_t)off_bytes, total };
	int err = off_bytes < 0 ? -EINVAL : 0;

	/* The wide stores may alias anything of the caller's, and the SSD may overwrite it. */
	asm volatile("" ::: "memory");
	for (;;) {
		struct gnv_piece piece = { 0, 0, 0, 0, 0, 0, GNV_PIECE_HOLE };
		struct gnv_queue *q = NULL;

		if (!err && request.len_bytes && gnv_load_relaxed(&view->timed_out))
			err = -ETIMEDOUT;
		if (!err)
			q = gnv_request_next(view, &request, &piece);
		warp = gnv_group_ballot(warp, q != NULL);
		if (!q)
			break;
		/* Views that share a queue share its flush_iova too, so groups agree on it. */
		err = gnv_group_round(view, __match_any_sync(warp, (unsigned long long)q), q,
				      &request, &piece);
	}
	asm volatile("" ::: "memory");
	return err ? gnv_view_fail(view, err) : (int64_t)total;
}

#endif
