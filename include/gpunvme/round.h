/* A round: lanes of one warp that each have at most one command, on any queues.
 *
 * Every lane of a round makes every call that takes one, whether or not it has a command. A vote is
 * then one instruction for all the queues, and each queue's lanes mask out their own part of it. */
#ifndef GPUNVME_ROUND_H
#define GPUNVME_ROUND_H

#include "view.h"

struct gnv_round {
	struct gnv_port *port; /* this lane's; NULL if it is only there to help */
	uint32_t group;
	uint32_t peers; /* the lanes that have the same port */
};

/* Forms the next round from each lane's port, which is NULL once it is done. Returns false when
 * this lane may leave. With `together`, that is when all may. */
GNV_INLINE bool gnv_round_form(uint32_t *warp, bool together, struct gnv_port *port,
			       struct gnv_round *round)
{
	uint32_t busy = gnv_group_ballot(*warp, port != NULL);

	if (together ? !busy : !port)
		return false;
	if (!together)
		*warp = busy;
	*round = { port, *warp, gnv_group_match(*warp, (uintptr_t)port) };
	return true;
}

/* Whether this lane is the lowest of `lanes`, which may be none. */
GNV_INLINE bool gnv_leads(uint32_t lanes)
{
	return gnv_lowest_bit(lanes) == 1U << gnv_lane();
}

/* The lanes on this lane's queue that vote. */
GNV_INLINE uint32_t gnv_round_vote(const struct gnv_round *round, bool vote)
{
	return gnv_group_ballot(round->group, vote) & round->peers;
}

/* The value of the lowest of `lanes`; or with none, this lane's own. */
GNV_INLINE uint32_t gnv_round_read(const struct gnv_round *round, uint32_t lanes, uint32_t value)
{
	return gnv_group_read(round->group, lanes ? lanes : 1U << gnv_lane(), value);
}

GNV_INLINE void gnv_count(struct gnv_port *port, enum gnv_counter which, uint32_t count)
{
	if (port && count)
		gnv_counter_add(&port->counters.count[which], count);
}

/* Counts the lanes that vote, with one atomic for each queue. */
GNV_INLINE void gnv_round_count(const struct gnv_round *round, enum gnv_counter which, bool vote)
{
	uint32_t voters = gnv_round_vote(round, vote);

	if (gnv_leads(voters))
		gnv_count(round->port, which, gnv_popcount(voters));
}

/* The clock for latencies. It wraps after 73 minutes. */
GNV_INLINE uint32_t gnv_now_ticks(void)
{
	return (uint32_t)(gnv_now_ns() >> GNV_LATENCY_SHIFT);
}

GNV_INLINE void gnv_count_latency(struct gnv_port *port, uint32_t start_ticks, uint32_t count)
{
	uint64_t ns = (uint64_t)(gnv_now_ticks() - start_ticks) << GNV_LATENCY_SHIFT;

	gnv_counter_add(&port->counters.latency[gnv_latency_bucket(ns)], count);
}

#endif
