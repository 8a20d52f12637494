/* How a thread waits for something that has no way to wake it. */
#ifndef COMMON_BACKOFF_H
#define COMMON_BACKOFF_H

#include <stdbool.h>

#include "common/util.h"

/* A poll yields the core, which the other side may need. But a thread that computes takes a whole
 * time slice from each yield, whereas it would give way to a sleeper that wakes. So a thread that
 * has lost its core like that polls no more for a while. */
bool backoff_may_poll(uint64_t since_ns);
void backoff_yield(void);

/* Names this thread's CPU; 0 is left to mean "unknown". A yield does not hand a CPU to a thread
 * that has had more than its share, so a thread that knows where its peer runs does not poll there.
 */
uint32_t backoff_cpu(void);

/* A nap in proportion to the wait so far adds little to it, however fast the device is. */
static inline void backoff_nap(uint64_t waited_ns)
{
	sleep_ns(MIN(waited_ns / 8 + 1, NS_PER_MS));
}

/* The pause between two looks, in a wait that began at `since_ns`. */
static inline void backoff(uint64_t since_ns)
{
	if (backoff_may_poll(since_ns))
		backoff_yield();
	else
		backoff_nap(now_ns() - since_ns);
}

#endif
