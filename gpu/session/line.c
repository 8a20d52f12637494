/* Sleepers and lines, on POSIX semaphores. */
#include "gpu/session/line.h"

#include <errno.h>

#include "common/util.h"

void sleeper_list(struct sleepers *list, struct sleeper *sleeper)
{
	/* As if shared. Linux 6.17 hashes a process's private futexes into 4 lists for each core,
	 * and every wake walks one. */
	sem_init(&sleeper->bell, 1, 0);
	sleeper->listed = true;
	sleeper->served = false;
	TAILQ_INSERT_TAIL(list, sleeper, link);
}

void sleeper_unlist(struct sleepers *list, struct sleeper *sleeper, struct sleepers *due)
{
	sleeper->listed = false;
	TAILQ_REMOVE(list, sleeper, link);
	TAILQ_INSERT_TAIL(due, sleeper, link);
}

void sleepers_wake(struct sleepers *due)
{
	for (struct sleeper *sleeper = TAILQ_FIRST(due), *next; sleeper; sleeper = next) {
		next = TAILQ_NEXT(sleeper, link); /* once woken, it may be gone */
		sem_post(&sleeper->bell);
	}
}

bool sleeper_sleep(struct sleeper *sleeper, uint64_t until_ns)
{
	struct timespec until = timespec_from_ns(until_ns);

	return !TEMP_FAILURE_RETRY(sem_clockwait(&sleeper->bell, CLOCK_MONOTONIC, &until));
}

void line_init(struct line *line, unsigned nfree)
{
	*line = (struct line){ .nfree = (int)nfree, .lock = PTHREAD_MUTEX_INITIALIZER };
	TAILQ_INIT(&line->waiting);
}

bool line_join(struct line *line, struct sleeper *sleeper)
{
	bool must_sleep;

	pthread_mutex_lock(&line->lock);
	sleeper->served = !line->closed && line->nfree-- > 0;
	must_sleep = !line->closed && !sleeper->served;
	if (must_sleep)
		sleeper_list(&line->waiting, sleeper);
	pthread_mutex_unlock(&line->lock);
	return must_sleep;
}

/* Needs the lock. */
static void dismiss(struct line *line, struct sleeper *sleeper, struct sleepers *due)
{
	sleeper_unlist(&line->waiting, sleeper, due);
	line->nfree++;
}

void line_leave(struct line *line, struct sleeper *sleeper)
{
	struct sleepers due = TAILQ_HEAD_INITIALIZER(due);

	pthread_mutex_lock(&line->lock);
	if (sleeper->listed)
		dismiss(line, sleeper, &due);
	pthread_mutex_unlock(&line->lock);
	if (TAILQ_EMPTY(&due))
		sleeper_sleep(sleeper, UINT64_MAX);
	if (sleeper->served)
		line_give(line);
}

void line_give(struct line *line)
{
	struct sleepers due = TAILQ_HEAD_INITIALIZER(due);
	int nfree = atomic_load_explicit(&line->nfree, memory_order_relaxed);
	struct sleeper *first;

	while (nfree >= 0)
		if (atomic_compare_exchange_weak(&line->nfree, &nfree, nfree + 1))
			return;
	pthread_mutex_lock(&line->lock);
	first = TAILQ_FIRST(&line->waiting);
	if (first) {
		first->served = true;
		dismiss(line, first, &due);
	} else {
		line->nfree++;
	}
	pthread_mutex_unlock(&line->lock);
	sleepers_wake(&due);
}

void line_close(struct line *line)
{
	struct sleepers due = TAILQ_HEAD_INITIALIZER(due);

	pthread_mutex_lock(&line->lock);
	line->closed = true;
	while (!TAILQ_EMPTY(&line->waiting))
		dismiss(line, TAILQ_FIRST(&line->waiting), &due);
	pthread_mutex_unlock(&line->lock);
	sleepers_wake(&due);
}
