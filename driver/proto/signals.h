/* What stands in for registers and interrupts when a thread, not an SSD, watches a queue pair's
 * doorbells. It lives in shared memory, and each word has one writing side. */
#ifndef DRIVER_PROTO_SIGNALS_H
#define DRIVER_PROTO_SIGNALS_H

#include <limits.h>
#include <linux/futex.h>
#include <stdalign.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/util.h"
#include "gpunvme/arch.h"

struct signals {
	/* The submitter's. */
	alignas(64) uint32_t sq_tail;
	alignas(64) uint32_t cq_head;
	alignas(64) uint32_t nsleepers;

	/* The watcher's. */
	alignas(64) uint32_t asleep;    /* add to its eventfd after ringing */
	alignas(64) uint32_t npostings; /* a futex; moves after each batch of CQEs */
	alignas(64) uint32_t pulse;     /* on `local`: see gpu/session/pulse.h */
};

#define SIGNALS_NAP_NS (20 * NS_PER_US)

/* The submitter, after ringing: must it wake the watcher? */
static inline bool signals_watcher_asleep(const struct signals *signals)
{
	gnv_fence(); /* the doorbell before the flag; pairs with signals_set_asleep() */
	return gnv_load_relaxed(&signals->asleep);
}

/* The watcher sets this, looks at the doorbells once more, and only then sleeps. */
static inline void signals_set_asleep(struct signals *signals, bool asleep)
{
	gnv_store_relaxed(&signals->asleep, asleep);
	gnv_fence(); /* the flag before the doorbells; pairs with signals_watcher_asleep() */
}

/* The watcher, after posting CQEs. */
static inline void signals_posted(struct signals *signals)
{
	__atomic_fetch_add(&signals->npostings, 1, __ATOMIC_SEQ_CST);
	if (__atomic_load_n(&signals->nsleepers, __ATOMIC_SEQ_CST))
		syscall(SYS_futex, &signals->npostings, FUTEX_WAKE, INT_MAX);
}

/* The submitter sleeps until a CQE is posted, unless npostings is no longer `seen`, which
 * it read before its last look at the CQ. */
static inline void signals_sleep(struct signals *signals, uint32_t seen, uint64_t until_ns)
{
	struct timespec until = timespec_from_ns(until_ns);

	__atomic_fetch_add(&signals->nsleepers, 1, __ATOMIC_SEQ_CST);
	syscall(SYS_futex, &signals->npostings, FUTEX_WAIT_BITSET, seen, &until, NULL,
		FUTEX_BITSET_MATCH_ANY);
	__atomic_fetch_sub(&signals->nsleepers, 1, __ATOMIC_SEQ_CST);
}

#endif
