/* Notices when polling costs a thread its core. */
#include "common/backoff.h"

#include <sched.h>

#define SLICE_NS (750 * NS_PER_US) /* the least that Linux gives a thread that computes */
#define CROWDED_NS (250 * NS_PER_MS)

static _Thread_local uint64_t crowded_until_ns;

bool backoff_may_poll(uint64_t since_ns)
{
	uint64_t time_ns = now_ns();

	return time_ns - since_ns < POLL_BEFORE_SLEEP_NS && time_ns >= crowded_until_ns;
}

void backoff_yield(void)
{
	uint64_t before_ns = now_ns(), after_ns;

	sched_yield();
	after_ns = now_ns();
	if (after_ns - before_ns > SLICE_NS)
		crowded_until_ns = after_ns + CROWDED_NS;
}
