/* How a thread waits for something that has no way to wake it. */
#ifndef COMMON_BACKOFF_H
#define COMMON_BACKOFF_H

#include <sched.h>

#include "common/util.h"

/* A nap in proportion to the wait so far adds little to it, however fast the device is. */
static inline void backoff_nap(uint64_t waited_ns)
{
	sleep_ns(MIN(waited_ns / 8 + 1, NS_PER_MS));
}

/* The pause between two looks, in a wait that began at `since_ns`. */
static inline void backoff(uint64_t since_ns)
{
	uint64_t waited_ns = now_ns() - since_ns;

	if (waited_ns < POLL_BEFORE_SLEEP_NS)
		sched_yield();
	else
		backoff_nap(waited_ns);
}

#endif
