/* How a round submits its commands, and waits for them on all of its queues at once.
 *
 * There is no service kernel: every wait reaps for everyone. An acquire or a fence empties the SM's
 * L1 cache, so a poll that finds nothing has neither. */
#ifndef GPUNVME_WAIT_H
#define GPUNVME_WAIT_H

#include "round.h"

#define GNV_TIMEOUT_PARTS 16U
#define GNV_NAP_MIN_NS 128U
#define GNV_NAP_COMMAND_NS 2048U /* the longest between polls, with a command out */

/* The deadline measures time in which the queues that it watches completed nothing. */
struct gnv_wait {
	uint64_t deadline_ns; /* of the present part of the timeout; 0 before the first */
	uint32_t first_heads; /* the sum of the queues' heads, when the wait began */
	uint32_t heads;       /* and at the last part's end */
	uint32_t parts; /* how many have passed; above that byte, the pulse at the last one's end */
	uint32_t nnaps;
	uint32_t nidle; /* polls of this lane's queue that found nothing */
};

/* For a wait for commands. A lane that has none passes NULL. */
GNV_INLINE struct gnv_wait gnv_wait_begin(const struct gnv_port *port)
{
	uint32_t head = port ? gnv_load_relaxed(&port->queue->head) : 0;

	return { 0, head, head, 0, 0, 0 };
}

GNV_INLINE void gnv_wait_end(const struct gnv_round *round, const struct gnv_wait *wait)
{
	if (!gnv_leads(round->peers))
		return;
	gnv_count(round->port, GNV_IDLE_POLLS, wait->nidle);
	gnv_count(round->port, GNV_POLLS, wait->nidle);
}

/* Fails the port's queue at the deadline. The first `credit` completions on the `watched` ports
 * renew that.
 *
 * The clock runs on while a kernel is paused, by a debugger for one. So the timeout passes in
 * parts, each of which starts when the last is seen to be over: a pause costs only one. A kernel
 * runs on, though, when its process is stopped along with a controller in it. Hence the pulse. */
GNV_INLINE void gnv_wait_watch(struct gnv_wait *wait, const struct gnv_port *port,
			       const struct gnv_port *watched, uint32_t nwatched, uint32_t credit)
{
	uint32_t heads = 0, nparts = wait->parts & 0xff, pulse;

	if (gnv_now_ns() <= wait->deadline_ns)
		return;
	if (wait->deadline_ns) {
		GNV_ROLLED
		for (uint32_t i = 0; i < nwatched; i++)
			heads += gnv_load_relaxed(&watched[i].queue->head);
		pulse = port->pulse ? gnv_load_relaxed_system(port->pulse) << 8 : 0;
		nparts += !port->pulse || pulse != wait->parts - nparts;
		if (heads != wait->heads && heads - wait->first_heads <= credit)
			nparts = 0;
		if (nparts >= GNV_TIMEOUT_PARTS)
			gnv_store_relaxed(&port->queue->failed, 1);
		wait->heads = heads;
		wait->parts = pulse | nparts;
	}
	wait->deadline_ns = gnv_now_ns() + port->timeout_ns / GNV_TIMEOUT_PARTS;
}

GNV_INLINE void gnv_wait_nap(struct gnv_wait *wait, uint32_t most_ns)
{
	__nanosleep((uint32_t)gnv_min(GNV_NAP_MIN_NS << gnv_min(wait->nnaps++, 16), most_ns));
}

/* Each of `lockers` holds its queue's head_lock. The round's other lanes spread over them, so that
 * a queue on which the round has one command is still reaped many entries at a time. */
GNV_INLINE void gnv_round_reap(const struct gnv_round *round, uint32_t lockers)
{
	uint32_t locker = 1U << gnv_lane(), team, nreaped;
	struct gnv_port *port;

	if (!(lockers & locker)) {
		uint32_t nth = gnv_group_rank(round->group & ~lockers) % gnv_popcount(lockers);

		locker = gnv_nth_bit(lockers, nth);
	}
	port = (struct gnv_port *)gnv_group_read_64(round->group, locker, (uintptr_t)round->port);
	team = gnv_group_match(round->group, locker);
	nreaped = gnv_cq_reap(team, port->queue);
	if (!gnv_leads(team))
		return;
	gnv_count(port, GNV_COMPLETIONS, nreaped);
	gnv_count(port, GNV_POLLS, 1);
}

/* Polls once each queue on which one of `waiting` has a command, and then reaps or naps. Returns
 * true in the lowest of those lanes on a queue that has failed. */
GNV_INLINE bool gnv_wait_step(const struct gnv_round *round, uint32_t waiting,
			      struct gnv_wait *wait)
{
	bool failed = false, locked = false;
	uint32_t lockers;

	if (gnv_leads(waiting & round->peers)) {
		struct gnv_queue *q = round->port->queue;

		failed = gnv_load_relaxed(&q->failed);
		gnv_wait_watch(wait, round->port, round->port, 1, GNV_LOST_LAPS * q->depth);
		locked = !failed && gnv_cq_lock(q);
	}
	lockers = gnv_group_ballot(round->group, locked);
	wait->nidle += waiting & round->peers && !(lockers & round->peers);
	if (lockers)
		gnv_round_reap(round, lockers);
	else
		gnv_wait_nap(wait, GNV_NAP_COMMAND_NS);
	return failed;
}

/* Submits the command of each lane that `has` one, with one doorbell for each queue. */
GNV_INLINE void gnv_round_submit(const struct gnv_round *round, bool has, const struct gnv_sqe *sqe)
{
	uint32_t lanes = gnv_round_vote(round, has), first = 0;

	if (gnv_leads(lanes))
		first = gnv_sq_take_positions(round->port->queue, gnv_popcount(lanes));
	first = gnv_round_read(round, lanes, first);
	gnv_group_sync(round->group); /* the positions before the entries */
	if (has)
		gnv_sq_write(round->port->queue, first + gnv_group_rank(lanes), sqe);
	gnv_group_sync(round->group); /* the entries before the mark */
	if (!gnv_leads(lanes))
		return;
	gnv_sq_mark_ready(round->port->queue, first, gnv_popcount(lanes));
	gnv_count(round->port, GNV_DOORBELLS, gnv_sq_publish(round->port->queue));
	gnv_count(round->port, GNV_COMMANDS, gnv_popcount(lanes));
}

/* Waits until the command of each lane that `has` one is over, and returns this lane's status. That
 * is 0 if its queue has failed, and the slot is then lost: a timeout frees nothing. */
GNV_INLINE uint32_t gnv_round_wait(const struct gnv_round *round, bool has, uint32_t slot,
				   uint32_t start_ticks)
{
	struct gnv_wait wait = gnv_wait_begin(has ? round->port : NULL);
	uint32_t waiting = gnv_group_ballot(round->group, has);

	while (waiting) {
		bool failed = gnv_wait_step(round, waiting, &wait);
		bool waits = waiting >> gnv_lane() & 1 && !failed &&
			     !gnv_slot_seems_done(round->port->queue, slot);
		uint32_t ended = waiting & round->peers;

		waiting = gnv_group_ballot(round->group, waits);
		ended &= ~waiting;
		if (gnv_leads(ended)) /* a lane whose queue has failed is always the lowest */
			gnv_count_latency(round->port, start_ticks, gnv_popcount(ended) - failed);
		gnv_count(round->port, GNV_ERRORS, failed);
		has = has && !failed;
	}
	gnv_wait_end(round, &wait);
	return has ? gnv_slot_status(round->port->queue, slot) : 0;
}

#endif
