/* How a group of GPU lanes waits on a queue.
 *
 * There is no service kernel: every wait rings and reaps for everyone. Only the leader polls; the
 * other lanes sleep in a shuffle until there are slots to deal or CQEs to read. */
#ifndef GPUNVME_WAIT_H
#define GPUNVME_WAIT_H

#include "view.h"

#define GNV_TIMEOUT_PARTS 16U
#define GNV_NAP_MIN_NS 128U
#define GNV_NAP_COMMAND_NS 2048U /* the longest between polls, with a command out */
#define GNV_NAP_SLOT_NS 32768U   /* and in line for a slot, where thousands of warps may be */

/* What the leader saw; anything lower is a count of slots. */
#define GNV_SAW_HEAD_MOVE 0x100U
#define GNV_SAW_CQES 0x101U
#define GNV_SAW_FAILURE 0x102U

GNV_INLINE void gnv_count(struct gnv_port *port, enum gnv_counter which, uint32_t count)
{
	if (count)
		atomicAdd(&port->counters.count[which], (unsigned long long)count);
}

/* Counts the lanes that vote, with one atomic. */
GNV_INLINE void gnv_group_count(uint32_t group, struct gnv_port *port, enum gnv_counter which,
				bool vote)
{
	uint32_t count = gnv_popcount(gnv_group_ballot(group, vote));

	if (!gnv_group_rank(group))
		gnv_count(port, which, count);
}

/* The clock for latencies. It wraps after 73 minutes. */
GNV_INLINE uint32_t gnv_now_ticks(void)
{
	return (uint32_t)(gnv_now_ns() >> GNV_LATENCY_SHIFT);
}

GNV_INLINE void gnv_count_latency(struct gnv_port *port, uint32_t start_ticks, uint32_t count)
{
	uint64_t ns = (uint64_t)(gnv_now_ticks() - start_ticks) << GNV_LATENCY_SHIFT;

	atomicAdd(&port->counters.latency[gnv_latency_bucket(ns)], (unsigned long long)count);
}

/* The leader's own. The deadline measures time in which the queue completed nothing. */
struct gnv_wait {
	uint64_t deadline_ns; /* of the present part of the timeout */
	uint32_t head;
	uint32_t credit; /* completions that may still renew the deadline */
	uint32_t parts;  /* how many have passed; and above that byte, the pulse at the last one's
			    end */
};

GNV_INLINE struct gnv_wait gnv_wait_begin(struct gnv_queue *q, uint32_t credit)
{
	struct gnv_wait wait = { 0, gnv_load_acquire(&q->head), credit, 0 };

	return wait;
}

/* The clock runs on while a kernel is paused, by a debugger for one. So the timeout passes in
 * parts, each of which starts when the last is seen to be over: a pause costs only one. A kernel
 * runs on, though, when its process is stopped along with a controller in it. Hence the pulse. */
GNV_INLINE bool gnv_wait_again(struct gnv_wait *wait, const struct gnv_port *port)
{
	uint32_t pulse = port->pulse ? gnv_load_acquire_system(port->pulse) << 8 : 0;
	uint32_t nparts = wait->parts & 0xff;

	nparts += !port->pulse || pulse != wait->parts - nparts;
	wait->parts = pulse | nparts;
	wait->deadline_ns = gnv_now_ns() + port->timeout_ns / GNV_TIMEOUT_PARTS;
	return nparts <= GNV_TIMEOUT_PARTS;
}

GNV_INLINE uint32_t gnv_nap_ns(uint32_t nnaps, uint32_t most_ns)
{
	return (uint32_t)gnv_min(GNV_NAP_MIN_NS << gnv_min(nnaps, 16), most_ns);
}

/* A group takes fewer slots than it wants, but not crumbs: each grant costs a doorbell. */
GNV_INLINE uint32_t gnv_least_grant(const struct gnv_queue *q, uint32_t want)
{
	return (uint32_t)gnv_min(want, q->depth / 2);
}

/* Returns how far the head has moved since the last look, and fails the queue at the deadline. */
GNV_INLINE uint32_t gnv_wait_watch(struct gnv_port *port, struct gnv_wait *wait)
{
	uint32_t moved = gnv_load_acquire(&port->queue->head) - wait->head;

	wait->head += moved;
	if (!wait->deadline_ns || (moved && moved <= wait->credit))
		*wait = { gnv_now_ns() + port->timeout_ns / GNV_TIMEOUT_PARTS, wait->head,
			  wait->credit, 0 };
	else if (gnv_now_ns() > wait->deadline_ns && !gnv_wait_again(wait, port))
		gnv_store_relaxed(&port->queue->failed, 1);
	return moved;
}

/* Polls until it has reserved slots (if `want`), the head has moved (if not), it holds head_lock
 * with CQEs to reap, or the queue has failed. */
GNV_INLINE uint32_t gnv_wait_poll(struct gnv_port *port, struct gnv_wait *wait, uint32_t want)
{
	struct gnv_queue *q = port->queue;
	uint32_t saw, nidle = 0;

	for (;; nidle++) {
		uint32_t moved;

		saw = GNV_SAW_FAILURE;
		if (gnv_load_relaxed(&q->failed))
			break;
		saw = want ? gnv_slots_reserve(q, want, gnv_least_grant(q, want)) : 0;
		if (saw)
			break;
		gnv_count(port, GNV_SLOT_WAITS, want && !wait->deadline_ns);
		gnv_count(port, GNV_DOORBELLS, gnv_sq_publish(q));
		moved = gnv_wait_watch(port, wait);
		if (moved && !want) {
			wait->credit -= (uint32_t)gnv_min(moved, wait->credit);
			saw = GNV_SAW_HEAD_MOVE;
			break;
		}
		saw = GNV_SAW_CQES;
		if (gnv_cq_lock(q))
			break;
		__nanosleep(gnv_nap_ns(nidle, want ? GNV_NAP_SLOT_NS : GNV_NAP_COMMAND_NS));
	}
	gnv_count(port, GNV_IDLE_POLLS, nidle);
	gnv_count(port, GNV_POLLS, nidle + (saw == GNV_SAW_CQES));
	return saw;
}

GNV_INLINE uint32_t gnv_wait_step(uint32_t group, struct gnv_port *port, struct gnv_wait *wait,
				  uint32_t want)
{
	uint32_t saw = gnv_group_rank(group) ? 0 : gnv_wait_poll(port, wait, want);

	saw = gnv_group_broadcast(group, saw);
	if (saw == GNV_SAW_CQES) {
		uint32_t nreaped = gnv_cq_reap(group, port->queue);

		if (!gnv_group_rank(group))
			gnv_count(port, GNV_COMPLETIONS, nreaped);
	}
	return saw;
}

/* Deals `count` reserved slots to the group's lowest lanes. The others get GNV_NONE. */
GNV_INLINE uint32_t gnv_slots_deal(uint32_t group, struct gnv_queue *q, uint32_t count)
{
	uint32_t rank = gnv_group_rank(group), word = gnv_warp_number(), slot = GNV_NONE;

	for (uint32_t ndealt = 0; ndealt < count;) {
		uint32_t bits = rank ? 0 : gnv_slots_grab(q, &word, count - ndealt);

		bits = gnv_group_broadcast(group, bits);
		word = gnv_group_broadcast(group, word);
		if (rank >= ndealt && rank - ndealt < gnv_popcount(bits)) {
			uint32_t mine = bits;

			for (uint32_t i = ndealt; i < rank; i++)
				mine &= mine - 1;
			slot = word * 32 + gnv_bit_index(gnv_lowest_bit(mine));
		}
		ndealt += gnv_popcount(bits);
	}
	gnv_group_sync(group); /* the leader's grabs before the lanes' use of the slots */
	return slot;
}

/* Waits, holding no slot, until at least one lane has one. False if the queue has failed. */
GNV_INLINE bool gnv_wait_for_slots(uint32_t group, struct gnv_port *port, uint32_t *slot)
{
	struct gnv_wait wait = gnv_wait_begin(port->queue, UINT32_MAX);
	uint32_t saw;

	do
		saw = gnv_wait_step(group, port, &wait, gnv_popcount(group));
	while (saw == GNV_SAW_CQES);
	if (saw == GNV_SAW_FAILURE)
		return false;
	*slot = gnv_slots_deal(group, port->queue, saw);
	return true;
}

/* Submits a command for each lane, with one doorbell. */
GNV_INLINE void gnv_group_submit(uint32_t group, struct gnv_port *port, const struct gnv_sqe *sqe)
{
	struct gnv_queue *q = port->queue;
	uint32_t rank = gnv_group_rank(group), count = gnv_popcount(group);
	uint32_t first = gnv_group_broadcast(group, rank ? 0 : gnv_sq_take_positions(q, count));

	gnv_group_sync(group); /* the positions before the entries */
	gnv_sq_write(q, first + rank, sqe);
	gnv_group_sync(group); /* the entries before the mark */
	if (rank)
		return;
	gnv_sq_mark_ready(q, first, count);
	gnv_count(port, GNV_DOORBELLS, gnv_sq_publish(q));
	gnv_count(port, GNV_COMMANDS, count);
}

/* Waits for every lane's command, and returns this lane's status; or 0 in every lane, if the
 * queue has failed. The slots are then lost: a timeout frees nothing. The leader's `start_ticks`
 * is when the commands were submitted. */
GNV_INLINE uint32_t gnv_wait_for_commands(uint32_t group, struct gnv_port *port, uint32_t slot,
					  uint32_t start_ticks)
{
	struct gnv_wait wait = gnv_wait_begin(port->queue, GNV_LOST_LAPS * port->queue->depth);

	for (uint32_t nout = gnv_popcount(group);;) {
		uint32_t status, ndone;

		gnv_group_sync(group); /* the leader's sight of the head before the lanes' looks */
		status = gnv_slot_status(port->queue, slot);
		ndone = nout - gnv_popcount(gnv_group_ballot(group, !status));
		if (ndone && !gnv_group_rank(group))
			gnv_count_latency(port, start_ticks, ndone);
		nout -= ndone;
		if (!nout)
			return status;
		if (gnv_wait_step(group, port, &wait, 0) == GNV_SAW_FAILURE) {
			gnv_count(port, GNV_ERRORS, gnv_group_rank(group) ? 0 : nout);
			return 0;
		}
	}
}

#endif
