/* Forwards doorbells. */
#include "driver/relay.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/backoff.h"
#include "common/thread.h"
#include "common/waker.h"

struct relay {
	pthread_t thread;
	struct waker waker;
	atomic_bool polling;
	atomic_bool stopping;

	pthread_mutex_t lock; /* guards the rest */
	LIST_HEAD(, relay_queue) queues;
	bool asleep;
};

static bool forward(const uint32_t *from, volatile uint32_t *to, uint32_t *last, uint32_t depth)
{
	uint32_t value = gnv_load_acquire_system(from);

	if (value == *last || value >= depth)
		return false;
	gnv_fence_system(); /* the submitter's entries before the doorbell; pairs with the fetch */
	gnv_store_doorbell((uint32_t *)to, value);
	*last = value;
	return true;
}

/* Says whether we are about to sleep, then looks at every doorbell. Returns whether one moved. */
static bool sweep(struct relay *relay, bool asleep)
{
	struct relay_queue *queue;
	bool moved = false;

	pthread_mutex_lock(&relay->lock);
	LIST_FOREACH(queue, &relay->queues, link) {
		struct signals *signals = queue->signals;

		if (asleep != relay->asleep)
			signals_set_asleep(signals, asleep);
		moved |= forward(&signals->cq_head, queue->cq_doorbell, &queue->cq_head,
				 queue->depth);
		moved |= forward(&signals->sq_tail, queue->sq_doorbell, &queue->sq_tail,
				 queue->depth);
	}
	relay->asleep = asleep;
	pthread_mutex_unlock(&relay->lock);
	return moved;
}

static void *run(void *arg)
{
	struct relay *relay = arg;
	struct pollfd wake = { .fd = relay->waker.poll_fd, .events = POLLIN };
	uint64_t busy_ns = 0;

	while (!relay->stopping) {
		bool polls = backoff_may_poll(busy_ns);
		bool sleeps = !polls && !relay->polling; /* a GPU wakes nobody */

		if (sweep(relay, sleeps))
			busy_ns = now_ns();
		else if (polls)
			backoff_yield();
		else if (!sleeps)
			sleep_ns(SIGNALS_NAP_NS);
		else if (poll(&wake, 1, -1) > 0)
			waker_take(&relay->waker);
	}
	return NULL;
}

int relay_create(struct relay **out)
{
	struct relay *relay = calloc(1, sizeof(*relay));
	int err;

	if (!relay)
		return -ENOMEM;
	pthread_mutex_init(&relay->lock, NULL);
	err = waker_init(&relay->waker) ?: waker_share(&relay->waker);
	if (!err)
		err = thread_start(&relay->thread, "gnv-relay", run, relay);
	if (!err) {
		*out = relay;
		return 0;
	}
	waker_destroy(&relay->waker);
	free(relay);
	return err;
}

void relay_destroy(struct relay *relay)
{
	if (!relay)
		return;
	relay->stopping = true;
	waker_wake(&relay->waker);
	pthread_join(relay->thread, NULL);
	waker_destroy(&relay->waker);
	pthread_mutex_destroy(&relay->lock);
	free(relay);
}

void relay_add(struct relay *relay, struct relay_queue *queue)
{
	pthread_mutex_lock(&relay->lock);
	signals_set_asleep(queue->signals, relay->asleep);
	LIST_INSERT_HEAD(&relay->queues, queue, link);
	pthread_mutex_unlock(&relay->lock);
}

void relay_remove(struct relay *relay, struct relay_queue *queue)
{
	pthread_mutex_lock(&relay->lock);
	LIST_REMOVE(queue, link);
	pthread_mutex_unlock(&relay->lock);
}

void relay_set_polling(struct relay *relay, bool polling)
{
	relay->polling = polling;
	waker_wake(&relay->waker);
}

int relay_wake_fd(const struct relay *relay)
{
	return relay->waker.shared_fd;
}
