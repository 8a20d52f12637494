/* How a round gets slots and buffers, on all of its queues at once.
 *
 * It waits only while it holds none, and goes on as soon as any lane has all that it needs. The
 * other lanes hold nothing, and ask again in the next round. So whoever holds a slot or a buffer
 * waits only for controllers. */
#ifndef GPUNVME_GRANT_H
#define GPUNVME_GRANT_H

#include "command.h"

#define GNV_NAP_SLOT_NS 32768U /* the longest between looks, where thousands of warps may wait */

/* Beside the count of slots that a queue has granted. */
#define GNV_GRANT_SLOTS 0xffU
#define GNV_GRANT_FAILED 0x100U
#define GNV_GRANT_NO_BUFFERS 0x200U /* so the slots are for lanes that can do without */

GNV_INLINE bool gnv_piece_wants_buffer(const struct gnv_piece *piece)
{
	return piece->kind == GNV_PIECE_STAGED && piece->nblocks > GNV_SLOT_BLOCKS;
}

/* Buffers are few. A piece that would use little of one is faster a slot's worth at a time. */
GNV_INLINE bool gnv_piece_needs_buffer(const struct gnv_queue *q, const struct gnv_piece *piece)
{
	return gnv_piece_wants_buffer(piece) && piece->nblocks >= q->buffer_blocks / 4;
}

/* A queue grants fewer slots than a round wants, but not crumbs: each grant costs a doorbell. */
GNV_INLINE uint32_t gnv_least_grant(const struct gnv_queue *q, uint32_t want)
{
	return (uint32_t)gnv_min(want, q->depth / 2);
}

/* One queue's grant to `nlanes`, of which `nlarge` need a buffer too. With `counts`, a shortage
 * goes into the statistics. */
GNV_INLINE uint32_t gnv_grant_try(struct gnv_port *port, uint32_t nlanes, uint32_t nlarge,
				  bool counts)
{
	struct gnv_queue *q = port->queue;
	bool no_buffers = nlarge && !gnv_load_relaxed(&q->free_buffers);
	uint32_t want = no_buffers ? nlanes - nlarge : nlanes, got;

	if (gnv_load_relaxed(&q->failed))
		return GNV_GRANT_FAILED;
	got = want ? gnv_slots_reserve(q, want, gnv_least_grant(q, want)) : 0;
	gnv_count(port, GNV_SLOT_WAITS, counts && got < want);
	gnv_count(port, GNV_BANK_WAITS, counts && no_buffers);
	return got | (no_buffers ? GNV_GRANT_NO_BUFFERS : 0);
}

/* A lane for each queue tries until any of them has slots, or has failed. Those who hold the slots
 * do the reaping, and may be waiting for another queue. So progress on any renews the deadline. */
GNV_INLINE uint32_t gnv_grant_wait(uint32_t leaders, const struct gnv_view_state *view,
				   struct gnv_port *port, uint32_t nlanes, uint32_t nlarge)
{
	for (struct gnv_wait wait = gnv_wait_begin(NULL);; gnv_wait_nap(&wait, GNV_NAP_SLOT_NS)) {
		uint32_t grant = gnv_grant_try(port, nlanes, nlarge, !wait.nnaps);

		if (gnv_group_ballot(leaders, grant & (GNV_GRANT_SLOTS | GNV_GRANT_FAILED)))
			return grant;
		gnv_wait_watch(&wait, port, view->ports, view->nports, UINT32_MAX);
	}
}

/* Gives a slot to each lane for which one is `reserved`. The others get GNV_NONE. */
GNV_INLINE uint32_t gnv_round_deal(const struct gnv_round *round, bool reserved)
{
	uint32_t word = gnv_warp_number(), slot = GNV_NONE, lanes;

	while ((lanes = gnv_group_ballot(round->group, reserved && slot == GNV_NONE))) {
		uint32_t bits = 0;

		lanes &= round->peers;
		if (gnv_leads(lanes))
			bits = gnv_slots_grab(round->port->queue, &word, gnv_popcount(lanes));
		bits = gnv_round_read(round, lanes, bits);
		word = gnv_round_read(round, lanes, word);
		if (lanes >> gnv_lane() & 1 && gnv_group_rank(lanes) < gnv_popcount(bits))
			slot = word * 32 + gnv_bit_index(gnv_nth_bit(bits, gnv_group_rank(lanes)));
	}
	gnv_group_sync(round->group); /* the leaders' grabs before the lanes' use of the slots */
	return slot;
}

/* Returns a command for the piece of a lane that `asks`, or 0 if it is to ask again. If its queue
 * has failed, it sets *fault too. */
GNV_INLINE uint32_t gnv_round_grant(const struct gnv_round *round, bool asks,
				    const struct gnv_view_state *view, struct gnv_piece *piece,
				    uint32_t *fault)
{
	bool is_large = asks && gnv_piece_needs_buffer(round->port->queue, piece), reserved;
	uint32_t lanes = gnv_round_vote(round, asks), large = gnv_round_vote(round, is_large);
	uint32_t leaders = gnv_group_ballot(round->group, gnv_leads(lanes));
	uint32_t grant = 0, buffer = GNV_NONE, slot;

	if (gnv_leads(lanes))
		grant = gnv_grant_wait(leaders, view, round->port, gnv_popcount(lanes),
				       gnv_popcount(large));
	grant = gnv_round_read(round, lanes, grant);
	if (asks && grant & GNV_GRANT_FAILED)
		*fault = GNV_FAULT_TIMEOUT;
	if (grant & GNV_GRANT_NO_BUFFERS)
		lanes &= ~large;
	reserved = asks && lanes >> gnv_lane() & 1 &&
		   gnv_group_rank(lanes) < (grant & GNV_GRANT_SLOTS);
	if (reserved && gnv_piece_wants_buffer(piece)) {
		buffer = gnv_buffer_take(round->port->queue);
		gnv_count(round->port, GNV_BANK_WAITS, buffer == GNV_NONE);
	}
	if (reserved && is_large && buffer == GNV_NONE) {
		gnv_slots_announce(round->port->queue, 1);
		reserved = false;
	}
	slot = gnv_round_deal(round, reserved);
	return reserved ? gnv_command_make(round->port->queue, slot, buffer, piece) : 0;
}

#endif
