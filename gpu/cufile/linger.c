/* On `direct` and `relay`, libgpunvme gives a volume's queues back with its last file, and making
 * them again is slow. Some clients register a handle for each read. So a page from gnv_mem_alloc()
 * holds the queues for a moment: unlike a file, it keeps neither the mount nor any blocks busy. */
#include <stdlib.h>
#include <sys/queue.h>

#include "common/thread.h"
#include "common/util.h"
#include "gpu/cufile/dropin.h"
#include "gpu/exit_hook.h"

/* Less than a new daemon waits for the clients of the last one to let go of an SSD. */
#define LINGER_NS NS_PER_S

struct anchor {
	dev_t volume;
	void *page;
	uint64_t until_ns;
	TAILQ_ENTRY(anchor) link;
};

/* The lock is held across gnv_mem_*(), so that exit can wait for the thread's. */
static struct lingering {
	pthread_mutex_t lock;
	/* The soonest to end comes first. The thread runs while there are any. */
	TAILQ_HEAD(, anchor) anchors;
	bool exiting;
} state;

static void reset(void)
{
	state = (struct lingering){ PTHREAD_MUTEX_INITIALIZER,
				    TAILQ_HEAD_INITIALIZER(state.anchors), false };
}

__attribute__((constructor)) static void watch_forks(void)
{
	reset();
	pthread_atfork(NULL, NULL, reset);
}

static void at_exit(void *unused)
{
	(void)unused;
	pthread_mutex_lock(&state.lock);
	state.exiting = true;
	pthread_mutex_unlock(&state.lock);
}

static void *expire(void *unused)
{
	struct anchor *anchor;

	pthread_mutex_lock(&state.lock);
	while (!state.exiting && (anchor = TAILQ_FIRST(&state.anchors))) {
		uint64_t time_ns = now_ns(), until_ns = anchor->until_ns;

		if (time_ns < until_ns) {
			pthread_mutex_unlock(&state.lock);
			sleep_ns(until_ns - time_ns);
			pthread_mutex_lock(&state.lock);
			continue;
		}
		TAILQ_REMOVE(&state.anchors, anchor, link);
		gnv_mem_free(anchor->page);
		free(anchor);
	}
	pthread_mutex_unlock(&state.lock);
	return unused;
}

/* Needs the lock. A failure costs only speed. */
static struct anchor *make_anchor(gnv_file *file, dev_t volume)
{
	struct anchor *anchor = calloc(1, sizeof(*anchor));

	if (!anchor || gnv_mem_alloc(file, 1, GNV_MEMORY_HOST, &anchor->page))
		goto fail;
	anchor->volume = volume;
	if (!TAILQ_EMPTY(&state.anchors) || !thread_start_detached("gnv-linger", expire, NULL))
		return anchor;
	gnv_mem_free(anchor->page);
fail:
	free(anchor);
	return NULL;
}

void linger(gnv_file *file, dev_t volume)
{
	struct anchor *anchor;

	exit_hook_arm(at_exit);
	pthread_mutex_lock(&state.lock);
	TAILQ_FOREACH(anchor, &state.anchors, link)
		if (anchor->volume == volume)
			break;
	if (anchor)
		TAILQ_REMOVE(&state.anchors, anchor, link);
	else
		anchor = make_anchor(file, volume);
	if (anchor) {
		anchor->until_ns = now_ns() + LINGER_NS;
		TAILQ_INSERT_TAIL(&state.anchors, anchor, link);
	}
	pthread_mutex_unlock(&state.lock);
}
