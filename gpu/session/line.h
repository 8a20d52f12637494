/* Threads that sleep until another wakes them by name, and lines in which they wait their turn. */
#ifndef GPU_SESSION_LINE_H
#define GPU_SESSION_LINE_H

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

/* Whoever takes another thread's sleeper off a list must wake it, and that thread must wait for
 * this. So the waking needs no lock. */
struct sleeper {
	sem_t bell;
	bool listed; /* these two are guarded by the list's lock */
	bool served; /* it has what it waited for */
	TAILQ_ENTRY(sleeper) link;
};

TAILQ_HEAD(sleepers, sleeper);

/* Both need the list's lock. `due` is the calling thread's own, for sleepers_wake(). */
void sleeper_list(struct sleepers *list, struct sleeper *sleeper);
void sleeper_unlist(struct sleepers *list, struct sleeper *sleeper, struct sleepers *due);

void sleepers_wake(struct sleepers *due);

/* Returns whether it was woken by then. UINT64_MAX is no limit. */
bool sleeper_sleep(struct sleeper *sleeper, uint64_t until_ns);

/* A count of things, such as a queue's slots. One that is given back goes straight to the thread
 * that has waited longest, so no other can take it first. */
struct line {
	atomic_int nfree; /* below 0, so many are waiting, and it changes only under the lock */
	pthread_mutex_t lock;
	struct sleepers waiting;
	bool closed;
};

void line_init(struct line *line, unsigned nfree);

/* Takes one, if that leaves `nspare`. */
static inline bool line_try(struct line *line, unsigned nspare)
{
	int nfree = atomic_load_explicit(&line->nfree, memory_order_relaxed);

	while (nfree > (int)nspare)
		if (atomic_compare_exchange_weak(&line->nfree, &nfree, nfree - 1))
			return true;
	return false;
}

/* Returns whether the thread must sleep. If not, or once it is woken, `served` has the outcome. */
bool line_join(struct line *line, struct sleeper *sleeper);

/* For a thread that has not been woken, and gives up. It is left with nothing. */
void line_leave(struct line *line, struct sleeper *sleeper);

void line_give(struct line *line);

/* Wakes all who wait, unserved, and turns later ones away. */
void line_close(struct line *line);

#endif
