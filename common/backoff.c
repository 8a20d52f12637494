/* Notices when polling costs a thread its core. */
#include "common/backoff.h"

#include <sched.h>

#define SLICE_NS (750 * NS_PER_US) /* the least that Linux gives a thread that computes */
#define MIN_CROWDED_NS (4 * NS_PER_MS)
#define MAX_CROWDED_NS (256 * NS_PER_MS)

static _Thread_local uint64_t crowded_until_ns, crowded_for_ns;

bool backoff_may_poll(uint64_t since_ns)
{
	uint64_t time_ns = now_ns();

	return time_ns - since_ns < POLL_BEFORE_SLEEP_NS && time_ns >= crowded_until_ns;
}

uint32_t backoff_cpu(void)
{
	return (uint32_t)sched_getcpu() + 2; /* a failure, which is -1, must not become 0 */
}

/* One loss may be a passing job's, or a hypervisor's. So the pause starts short, and grows only
 * while losses follow each other sooner than it lasts. */
void backoff_yield(void)
{
	uint64_t before_ns = now_ns(), after_ns;

	sched_yield();
	after_ns = now_ns();
	if (after_ns - before_ns <= SLICE_NS)
		return;
	crowded_for_ns = before_ns < crowded_until_ns + crowded_for_ns
				 ? MIN(4 * crowded_for_ns, MAX_CROWDED_NS)
				 : MIN_CROWDED_NS;
	crowded_until_ns = after_ns + crowded_for_ns;
}
