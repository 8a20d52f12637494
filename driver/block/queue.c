/* Asynchronous requests: io_uring for descriptors, and a mailbox for every other back end. */
#include <errno.h>
#include <liburing.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/waker.h"
#include "driver/block/file.h"

#define RING_ENTRIES 512
#define BARE_POLL_MS 1

struct req_list {
	struct block_req *first, **last;
};

struct block_queue {
	struct io_uring ring;
	bool has_uring;
	bool wake_armed;
	struct waker waker;
	unsigned nin_flight;
	unsigned nin_ring;       /* below RING_ENTRIES, which leaves one entry for the wake-up */
	struct req_list backlog; /* waiting for room in the ring */
	struct block_workers *workers;

	pthread_mutex_t lock; /* guards changes to the two below */
	struct block_req *_Atomic mailbox;
	bool sleeping;
};

static void list_append(struct req_list *list, struct block_req *req)
{
	req->next = NULL;
	*(list->first ? list->last : &list->first) = req;
	list->last = &req->next;
}

static bool ring_init(struct io_uring *ring)
{
#ifdef IORING_SETUP_COOP_TASKRUN
	/* Completions are picked up at the next poll, without interrupting this thread. */
	if (!io_uring_queue_init(RING_ENTRIES, ring,
				 IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG))
		return true;
#endif
	return !io_uring_queue_init(RING_ENTRIES, ring, 0);
}

int block_queue_create_bare(struct block_queue **out)
{
	struct block_queue *queue = calloc(1, sizeof(*queue));

	if (queue)
		queue->workers = block_workers_create();
	if (!queue || !queue->workers) {
		free(queue);
		return -ENOMEM;
	}
	queue->waker = (struct waker){ -1, -1, -1 };
	pthread_mutex_init(&queue->lock, NULL);
	*out = queue;
	return 0;
}

int block_queue_create(struct block_queue **out)
{
	struct block_queue *queue;
	int err = block_queue_create_bare(&queue);

	if (err)
		return err;
	err = waker_init(&queue->waker);
	if (err) {
		block_queue_destroy(queue);
		return err;
	}
	queue->has_uring = ring_init(&queue->ring);
	*out = queue;
	return 0;
}

void block_queue_drain(struct block_queue *queue)
{
	while (queue->nin_flight)
		block_queue_poll(queue, true);
}

void block_queue_destroy(struct block_queue *queue)
{
	if (!queue)
		return;
	block_queue_drain(queue);
	block_workers_destroy(queue->workers);
	if (queue->has_uring)
		io_uring_queue_exit(&queue->ring);
	waker_destroy(&queue->waker);
	pthread_mutex_destroy(&queue->lock);
	free(queue);
}

static void ring_prepare(struct block_queue *queue, struct block_req *req)
{
	struct io_uring_sqe *sqe = io_uring_get_sqe(&queue->ring);
	int fd = req->dev->fd;

	if (req->op == BLOCK_FLUSH)
		io_uring_prep_fsync(sqe, fd, IORING_FSYNC_DATASYNC);
	else
		io_uring_prep_rw(req->op == BLOCK_READ ? IORING_OP_READ : IORING_OP_WRITE, sqe, fd,
				 (char *)req->buf + req->moved_bytes, block_file_next_bytes(req),
				 req->off_bytes + req->moved_bytes);
	io_uring_sqe_set_data(sqe, req);
	queue->nin_ring++;
}

static void ring_refill(struct block_queue *queue)
{
	while (queue->backlog.first && queue->nin_ring < RING_ENTRIES - 1) {
		struct block_req *req = queue->backlog.first;

		queue->backlog.first = req->next;
		ring_prepare(queue, req);
	}
}

void block_queue_add(struct block_queue *queue, struct block_req *req)
{
	struct block_dev *dev = req->dev;

	req->queue = queue;
	req->moved_bytes = 0;
	queue->nin_flight++;
	if ((req->op == BLOCK_WRITE || req->op == BLOCK_DISCARD) && !dev->writable)
		block_complete(req, -EROFS);
	else if (!block_is_descriptor(dev))
		dev->ops->submit(dev, req);
	else if (!queue->has_uring || req->op == BLOCK_DISCARD)
		block_workers_submit(queue->workers, req);
	else
		list_append(&queue->backlog, req);
}

void block_complete(struct block_req *req, int result)
{
	struct block_queue *queue = req->queue;

	req->result = result;
	if (!result)
		req->moved_bytes = req->len_bytes;
	/* The owner empties the mailbox under this lock, so the queue outlives the wake-up. */
	pthread_mutex_lock(&queue->lock);
	req->next = queue->mailbox;
	queue->mailbox = req;
	if (queue->sleeping) {
		queue->sleeping = false;
		block_queue_wake(queue);
	}
	pthread_mutex_unlock(&queue->lock);
}

static void finish(struct block_queue *queue, struct block_req *req)
{
	queue->nin_flight--;
	req->done(req);
}

static unsigned mailbox_reap(struct block_queue *queue)
{
	struct block_req *newest, *oldest = NULL, *next;
	unsigned count = 0;

	if (!atomic_load_explicit(&queue->mailbox, memory_order_relaxed))
		return 0;
	pthread_mutex_lock(&queue->lock);
	newest = atomic_exchange(&queue->mailbox, NULL);
	pthread_mutex_unlock(&queue->lock);
	for (; newest; newest = next) {
		next = newest->next;
		newest->next = oldest;
		oldest = newest;
	}
	for (; oldest; oldest = next, count++) {
		next = oldest->next;
		finish(queue, oldest);
	}
	return count;
}

static void take_wake(struct block_queue *queue)
{
	waker_take(&queue->waker);
	queue->wake_armed = false;
}

static unsigned ring_reap(struct block_queue *queue, unsigned most)
{
	struct io_uring_cqe *cqe;
	unsigned count = 0;

	while (count < most && !io_uring_peek_cqe(&queue->ring, &cqe)) {
		struct block_req *req = io_uring_cqe_get_data(cqe);
		int res = cqe->res;

		io_uring_cqe_seen(&queue->ring, cqe);
		if (!req) {
			/* Left for the next wait to take: this poll may not have been one. */
			queue->wake_armed = false;
			continue;
		}
		queue->nin_ring--;
		req->result = req->op == BLOCK_FLUSH ? res : block_file_advance(req, res);
		if (req->result > 0) {
			list_append(&queue->backlog, req);
			continue;
		}
		finish(queue, req);
		count++;
	}
	return count;
}

/* Returns whether the mailbox is empty. */
static bool set_sleeping(struct block_queue *queue, bool sleeping)
{
	bool empty;

	pthread_mutex_lock(&queue->lock);
	empty = !queue->mailbox;
	queue->sleeping = sleeping;
	pthread_mutex_unlock(&queue->lock);
	return empty;
}

static void ring_sleep(struct block_queue *queue)
{
	struct io_uring_cqe *cqe;
	unsigned head;

	if (!queue->wake_armed) {
		struct io_uring_sqe *sqe = io_uring_get_sqe(&queue->ring);

		io_uring_prep_poll_add(sqe, queue->waker.poll_fd, POLLIN);
		io_uring_sqe_set_data(sqe, NULL);
		queue->wake_armed = true;
	}
	/* Entries that the kernel had no memory for stay in the ring, and go with the next call. */
	io_uring_submit_and_wait(&queue->ring, 1);
	io_uring_for_each_cqe(&queue->ring, head, cqe)
	{
		if (!io_uring_cqe_get_data(cqe))
			take_wake(queue);
	}
}

static void plain_sleep(struct block_queue *queue)
{
	struct pollfd wake = { .fd = queue->waker.poll_fd, .events = POLLIN };

	if (poll(&wake, 1, wake.fd < 0 ? BARE_POLL_MS : -1) > 0)
		take_wake(queue);
}

unsigned block_queue_poll_some(struct block_queue *queue, unsigned most)
{
	if (!queue->has_uring)
		return mailbox_reap(queue);
	ring_refill(queue);
	if (io_uring_sq_ready(&queue->ring))
		io_uring_submit(&queue->ring);
	return ring_reap(queue, most) + mailbox_reap(queue);
}

unsigned block_queue_poll(struct block_queue *queue, bool wait)
{
	if (wait) {
		ring_refill(queue);
		if (set_sleeping(queue, true))
			(queue->has_uring ? ring_sleep : plain_sleep)(queue);
		set_sleeping(queue, false);
	}
	return block_queue_poll_some(queue, UINT_MAX);
}

unsigned block_queue_in_flight(const struct block_queue *queue)
{
	return queue->nin_flight;
}

bool block_queue_has_uring(const struct block_queue *queue)
{
	return queue->has_uring;
}

void block_queue_wake(struct block_queue *queue)
{
	waker_wake(&queue->waker);
}

struct waker *block_queue_waker(struct block_queue *queue)
{
	return &queue->waker;
}
