/* Runs the FUSE session on as few threads as keep up with it.
 *
 * Waking a thread costs more than most requests do. So at most one idle worker, the listener,
 * watches /dev/fuse: it spins for a moment before it sleeps, unless that has not paid of late, and
 * serves what it gets itself. The others are parked until a worker sees a backlog or is about to
 * block, or until the supervisor finds that requests wait with nobody listening. The supervisor
 * ticks only while requests flow, so an idle daemon never wakes. */
#include "fs/fuse/workers.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/backoff.h"
#include "common/huge.h"
#include "fs/fuse/log.h"
#include "fs/fuse/request.h"

#define MAX_WORKERS 16
#define BACKLOG_REQUESTS 8 /* this many in a row, with no wait, call for another worker */
#define CROWD_REQUESTS 64  /* how long a second process is remembered */
#define LONG_WAITS 4       /* after this many in a row, the listener sleeps at once */
#define TICK_MS 1
#define STUCK_TICKS 10
#define STOP_NS (2 * NS_PER_S) /* how long a stop waits for the requests to run out */

/* A request is placed so that a write's data starts the buffer's second block. */
#define BUFFER_BYTES (BLOCK_BYTES + WORKERS_IO_BYTES)
#define WRITE_HEADER_BYTES (sizeof(struct fuse_in_header) + sizeof(struct fuse_write_in))

struct worker {
	struct workers *pool;
	pthread_t thread;
	sem_t unparked;
	struct block_queue *queue;
	char *buffer;
};

struct workers {
	struct fuse_session *session;
	int fuse_fd;
	int stop_fd;       /* readable once the workers are to end */
	int supervisor_fd; /* wakes the supervisor */
	unsigned ncpus;
	char *buffers; /* for every worker that there may be */

	atomic_bool gone;         /* the kernel has closed the connection */
	_Atomic uint64_t stop_ns; /* when to end even if requests still come; 0 until the stop */
	_Atomic uint64_t nrequests;
	atomic_uint nwaiting; /* workers that wait for others */
	unsigned nlong_waits; /* the listener's: the latest that spinning would not have bridged */
	_Atomic uint32_t last_pid;
	_Atomic uint64_t crowded_until; /* in nrequests */

	pthread_mutex_t lock; /* guards the rest */
	bool has_listener;
	bool help_is_coming;
	bool supervisor_sleeps; /* only while there is a listener */
	unsigned nworkers;
	unsigned nparked;
	struct worker *parked[MAX_WORKERS]; /* a stack, so that the warmest goes first */
	struct worker workers[MAX_WORKERS];
};

static _Thread_local struct worker *self;

static void *work(void *arg);

struct block_queue *workers_queue(void)
{
	return self->queue;
}

void *workers_scratch(void)
{
	return self->buffer + BLOCK_BYTES;
}

static struct fuse_in_header *request_of(const struct worker *worker)
{
	return (struct fuse_in_header *)(worker->buffer + BLOCK_BYTES - WRITE_HEADER_BYTES);
}

static int worker_init(struct worker *worker, struct workers *pool)
{
	int err;

	worker->pool = pool;
	worker->buffer = pool->buffers + (worker - pool->workers) * BUFFER_BYTES;
	err = block_queue_create(&worker->queue);
	if (!err)
		sem_init(&worker->unparked, 0, 0);
	return err;
}

static void worker_destroy(struct worker *worker)
{
	sem_destroy(&worker->unparked);
	block_queue_destroy(worker->queue);
}

/* Under the lock. Runs the next worker, which has been initialized, or destroys it. */
static int launch(struct workers *pool)
{
	struct worker *worker = &pool->workers[pool->nworkers];
	int err = -pthread_create(&worker->thread, NULL, work, worker);

	if (err)
		worker_destroy(worker);
	else
		pool->nworkers++;
	return err;
}

/* Sees that somebody listens, if fewer than `max_awake` workers are awake. */
static void call_for_help(struct workers *pool, unsigned max_awake)
{
	pthread_mutex_lock(&pool->lock);
	if (pool->has_listener || pool->help_is_coming || pool->stop_ns ||
	    pool->nworkers - pool->nparked >= MIN(max_awake, MAX_WORKERS))
		goto out;
	if (pool->nparked) {
		pool->help_is_coming = true;
		sem_post(&pool->parked[--pool->nparked]->unparked);
	} else if (worker_init(&pool->workers[pool->nworkers], pool) == 0) {
		pool->help_is_coming = launch(pool) == 0;
	}
out:
	pthread_mutex_unlock(&pool->lock);
}

bool workers_begin_wait(void)
{
	if (++self->pool->nwaiting > MAX_WORKERS / 2) {
		workers_end_wait();
		return false;
	}
	call_for_help(self->pool, MAX_WORKERS);
	return true;
}

void workers_end_wait(void)
{
	self->pool->nwaiting--;
}

static void report_for_work(struct workers *pool)
{
	pthread_mutex_lock(&pool->lock);
	pool->help_is_coming = false;
	pthread_mutex_unlock(&pool->lock);
}

/* Takes a request if one is waiting. */
static bool receive(struct worker *worker)
{
	struct workers *pool = worker->pool;
	ssize_t len =
		read(pool->fuse_fd, request_of(worker), WRITE_HEADER_BYTES + WORKERS_IO_BYTES);

	/* umount waits for the answer to DESTROY, or for us to close /dev/fuse. We do that only
	 * once the devices are closed. */
	if (len > 0 && request_of(worker)->opcode != FUSE_DESTROY)
		return true;
	if (len < 0 && (errno == EAGAIN || errno == EINTR || errno == ENOENT))
		return false;
	if (len < 0 && errno != ENODEV && errno != ECONNABORTED)
		log_line(LOG_ERR, "cannot read /dev/fuse: %m");
	pool->gone = true;
	eventfd_write(pool->supervisor_fd, 1);
	return false;
}

/* Whether several threads use the mount. With only one, nobody would profit from a listener. */
static bool note_caller(struct workers *pool, uint32_t pid)
{
	uint64_t now = ++pool->nrequests;

	if (pid && atomic_exchange(&pool->last_pid, pid) != pid)
		pool->crowded_until = now + CROWD_REQUESTS;
	return now < pool->crowded_until;
}

static void serve(struct worker *worker)
{
	struct fuse_in_header *request = request_of(worker);
	struct fuse_buf buf = { .mem = request };
	bool crowded = note_caller(worker->pool, request->pid);

	if (request_is_slow(request)) {
		if (crowded)
			call_for_help(worker->pool, MAX_WORKERS);
		block_queue_drain(worker->queue);
	}
	request_recast(request);
	buf.size = request->len;
	fuse_session_process_buf(worker->pool->session, &buf);
}

/* Starts the reads that requests have added, and answers some that have ended. Each answer may
 * bring a new request, which the device should have before the rest are answered. */
static bool tend_reads(struct worker *worker)
{
	return block_queue_in_flight(worker->queue) &&
	       block_queue_poll_some(worker->queue, BACKLOG_REQUESTS);
}

static bool is_ending(const struct workers *pool)
{
	return pool->gone || pool->stop_ns;
}

static bool spin_for_request(struct worker *worker)
{
	uint64_t since_ns = now_ns();

	while (!is_ending(worker->pool)) {
		if (tend_reads(worker))
			since_ns = now_ns();
		else if (!backoff_may_poll(since_ns))
			break;
		else
			backoff_yield(); /* the caller may need this core to send its request */
		if (receive(worker))
			return true;
	}
	return false;
}

static bool sleep_for_request(struct worker *worker)
{
	struct workers *pool = worker->pool;
	struct pollfd fds[] = { { pool->fuse_fd, POLLIN, 0 }, { pool->stop_fd, POLLIN, 0 } };

	while (!is_ending(pool)) {
		poll(fds, ARRAY_SIZE(fds), -1);
		if (receive(worker))
			return true;
	}
	return false;
}

/* Returns true with a request, or false if the worker's reads keep it from sleeping here. */
static bool listen_for_request(struct worker *worker)
{
	struct workers *pool = worker->pool;
	bool spins = pool->nlong_waits < LONG_WAITS || block_queue_in_flight(worker->queue);
	uint64_t since_ns = now_ns();
	bool received = spins && spin_for_request(worker), was_long = false;

	if (!received && !block_queue_in_flight(worker->queue)) {
		received = sleep_for_request(worker);
		was_long = now_ns() - since_ns > POLL_BEFORE_SLEEP_NS;
	}
	pool->nlong_waits = was_long ? MIN(pool->nlong_waits + 1, LONG_WAITS) : 0;

	pthread_mutex_lock(&pool->lock);
	pool->has_listener = false;
	if (pool->supervisor_sleeps)
		eventfd_write(pool->supervisor_fd, 1);
	pool->supervisor_sleeps = false;
	pthread_mutex_unlock(&pool->lock);
	if (!received && !is_ending(pool))
		call_for_help(pool, MAX_WORKERS);
	return received;
}

/* Waits as the listener, for a read, or parked. Returns true with a request. */
static bool idle(struct worker *worker)
{
	struct workers *pool = worker->pool;
	bool listens, parks;

	pthread_mutex_lock(&pool->lock);
	listens = !pool->has_listener;
	parks = !listens && !block_queue_in_flight(worker->queue) && !pool->stop_ns;
	pool->has_listener = true;
	if (parks)
		pool->parked[pool->nparked++] = worker;
	pthread_mutex_unlock(&pool->lock);

	if (listens && listen_for_request(worker))
		return true;
	if (parks) {
		TEMP_FAILURE_RETRY(sem_wait(&worker->unparked));
		report_for_work(pool);
	} else if (block_queue_in_flight(worker->queue)) {
		block_queue_poll(worker->queue, true);
	}
	return false;
}

static void *work(void *arg)
{
	struct worker *worker = arg;
	struct workers *pool = worker->pool;
	unsigned backlog = 0;

	self = worker;
	pthread_setname_np(pthread_self(), "gpunvme-fuse");
	report_for_work(pool);
	while (!pool->stop_ns || now_ns() < pool->stop_ns) {
		if (receive(worker)) {
			bool ends_batch = ++backlog % BACKLOG_REQUESTS == 0;
			bool may_wait = !ends_batch && request_is_small_read(request_of(worker));

			if (ends_batch)
				call_for_help(pool, pool->ncpus);
			serve(worker);
			if (!may_wait)
				tend_reads(worker);
			continue;
		}
		if (is_ending(pool))
			break;
		backlog = 0;
		tend_reads(worker);
		if (idle(worker)) {
			serve(worker);
			tend_reads(worker);
		}
	}
	block_queue_drain(worker->queue);
	return NULL;
}

/* One tick. Returns whether another is needed. */
static bool check_on_workers(struct workers *pool, unsigned quiet_ticks)
{
	struct pollfd waiting = { pool->fuse_fd, POLLIN, 0 };
	bool has_listener, sleeps;

	pthread_mutex_lock(&pool->lock);
	has_listener = pool->has_listener;
	sleeps = pool->supervisor_sleeps = has_listener && quiet_ticks;
	pthread_mutex_unlock(&pool->lock);
	if (!has_listener && (quiet_ticks >= STUCK_TICKS || poll(&waiting, 1, 0) > 0))
		call_for_help(pool, MAX_WORKERS);
	return !sleeps;
}

bool workers_supervise(struct workers *pool, int stop_fd)
{
	struct pollfd fds[] = { { stop_fd, POLLIN, 0 }, { pool->supervisor_fd, POLLIN, 0 } };
	uint64_t nrequests = 0;
	unsigned quiet_ticks = 0;
	bool ticking = true;

	while (!pool->gone) {
		eventfd_t count;

		if (poll(fds, ARRAY_SIZE(fds), ticking ? TICK_MS : -1) < 0)
			continue;
		if (fds[0].revents)
			return true;
		if (fds[1].revents)
			eventfd_read(pool->supervisor_fd, &count);
		quiet_ticks = ticking && nrequests == pool->nrequests ? quiet_ticks + 1 : 0;
		nrequests = pool->nrequests;
		ticking = check_on_workers(pool, quiet_ticks);
	}
	return false;
}

static void pool_free(struct workers *pool)
{
	close_if_open(pool->stop_fd);
	close_if_open(pool->supervisor_fd);
	pthread_mutex_destroy(&pool->lock);
	free(pool->buffers);
	free(pool);
}

static int start_first_worker(struct workers *pool)
{
	struct worker *first = &pool->workers[0];
	int err = worker_init(first, pool);

	if (err)
		return err;
	if (sleep_for_request(first))
		serve(first);
	if (pool->gone || fuse_session_exited(pool->session)) {
		worker_destroy(first);
		return -EPROTO;
	}
	pthread_mutex_lock(&pool->lock);
	err = launch(pool);
	pthread_mutex_unlock(&pool->lock);
	return err;
}

int workers_start(struct fuse_session *session, struct workers **out, struct diag *diag)
{
	struct workers *pool = calloc(1, sizeof(*pool));
	cpu_set_t cpus;
	int err;

	if (!pool)
		return diag_set(diag, -ENOMEM, "out of memory");
	pool->session = session;
	pool->fuse_fd = fuse_session_fd(session);
	pool->ncpus = sched_getaffinity(0, sizeof(cpus), &cpus) ? MAX_WORKERS : CPU_COUNT(&cpus);
	pool->stop_fd = eventfd(0, EFD_CLOEXEC);
	pool->supervisor_fd = eventfd(0, EFD_CLOEXEC);
	pthread_mutex_init(&pool->lock, NULL);
	pool->buffers = huge_alloc(MAX_WORKERS * BUFFER_BYTES);
	if (!pool->buffers)
		err = -ENOMEM;
	else if (pool->stop_fd < 0 || pool->supervisor_fd < 0 ||
		 fcntl(pool->fuse_fd, F_SETFL, O_NONBLOCK) < 0)
		err = -errno;
	else
		err = start_first_worker(pool);
	if (err) {
		pool_free(pool);
		return diag_set(diag, err, "cannot start serving: %s", strerror(-err));
	}
	*out = pool;
	return 0;
}

void workers_stop(struct workers *pool)
{
	pthread_mutex_lock(&pool->lock);
	pool->stop_ns = now_ns() + STOP_NS;
	while (pool->nparked)
		sem_post(&pool->parked[--pool->nparked]->unparked);
	pthread_mutex_unlock(&pool->lock);
	eventfd_write(pool->stop_fd, 1);
	for (unsigned i = 0; i < pool->nworkers; i++) {
		pthread_join(pool->workers[i].thread, NULL);
		worker_destroy(&pool->workers[i]);
	}
	pool_free(pool);
}
