/* The gnv_batch_*() calls: a pool of threads that make host calls for every batch in turn. */
#include <errno.h>
#include <stdlib.h>

#include "common/thread.h"
#include "common/util.h"
#include "gpu/error.h"
#include "gpu/exit_hook.h"
#include "gpu/host/calls.h"

#define MAX_WORKERS 16U

/* A run is what a worker takes at once: one write, or reads of one file. Their events come
 * together, so it is just long enough to keep a call's window full. */
#define RUN_ENTRIES 256U
#define RUN_BYTES (8 * MIB)
#define RUN_LOOKAHEAD 1024U

#define EXIT_WAIT_NS (10 * NS_PER_S) /* a worker may be waiting for a kernel that never ends */

/* Holds a reference on its file until it has a result. */
struct entry {
	struct gnv_io io;
	uint64_t submitted_ns;
	ssize_t result;
	TAILQ_ENTRY(entry) link;
};

TAILQ_HEAD(entries, entry);

/* The pool's lock guards all but the generation. */
struct gnv_batch {
	unsigned generation;
	struct entries waiting, ended;
	size_t nunfinished; /* waiting, or running */
	size_t nended;
	pthread_cond_t progress;
	int err;
	struct diag why;
	TAILQ_ENTRY(gnv_batch) link; /* in the pool, while it has entries waiting */
};

/* No other lock is taken under this one. */
static struct pool {
	pthread_mutex_t lock;
	pthread_cond_t work, quiet;
	TAILQ_HEAD(, gnv_batch) batches;
	unsigned nworkers, nrunning;
	unsigned generation; /* moves in the child of a fork */
} pool;

static void pool_reset(void)
{
	pool = (struct pool){ PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
			      PTHREAD_COND_INITIALIZER, TAILQ_HEAD_INITIALIZER(pool.batches),
			      .generation = pool.generation + 1 };
}

static void pool_init(void)
{
	pool_reset();
	pthread_atfork(NULL, NULL, pool_reset);
}

/* Returns false once the deadline has passed. */
static bool pool_wait(pthread_cond_t *condition, uint64_t deadline_ns)
{
	struct timespec deadline = timespec_from_ns(deadline_ns);

	return !pthread_cond_clockwait(condition, &pool.lock, CLOCK_MONOTONIC, &deadline);
}

static void release_files(struct entries *entries)
{
	struct entry *entry;

	TAILQ_FOREACH(entry, entries, link)
		file_release(entry->io.file);
}

static void free_entries(struct entries *entries)
{
	for (struct entry *entry = TAILQ_FIRST(entries), *next; entry; entry = next) {
		next = TAILQ_NEXT(entry, link);
		free(entry);
	}
}

/* Turns entries into events. `err` is their first failure, which this thread's message explains.
 * Needs the lock, and drops it meanwhile: closing a file can take long. */
static void end_entries(gnv_batch *batch, struct entries *entries, int err)
{
	struct entry *entry;

	if (err && (!batch->err || batch->err == -ECANCELED)) {
		batch->err = err;
		batch->why = *error_diag();
	}
	pthread_mutex_unlock(&pool.lock);
	release_files(entries);
	pthread_mutex_lock(&pool.lock);
	TAILQ_FOREACH(entry, entries, link) {
		batch->nunfinished--;
		batch->nended++;
	}
	TAILQ_CONCAT(&batch->ended, entries, link);
	pthread_cond_broadcast(&batch->progress);
}

/* Needs the lock, and drops it meanwhile. */
static void cancel_waiting(gnv_batch *batch)
{
	struct entries canceled = TAILQ_HEAD_INITIALIZER(canceled);
	struct entry *entry;

	if (TAILQ_EMPTY(&batch->waiting))
		return;
	TAILQ_REMOVE(&pool.batches, batch, link);
	TAILQ_CONCAT(&canceled, &batch->waiting, link);
	TAILQ_FOREACH(entry, &canceled, link)
		entry->result = -ECANCELED;
	end_entries(batch, &canceled, fail(-ECANCELED, "the batch was canceled"));
}

static void pool_drain(void *unused)
{
	uint64_t deadline_ns = now_ns() + EXIT_WAIT_NS;

	(void)unused;
	pthread_mutex_lock(&pool.lock);
	do {
		while (!TAILQ_EMPTY(&pool.batches))
			cancel_waiting(TAILQ_FIRST(&pool.batches));
	} while (pool.nrunning && pool_wait(&pool.quiet, deadline_ns));
	pthread_mutex_unlock(&pool.lock);
}

/* Takes the batch's oldest entry, and the reads that can share its call. Needs the lock. */
static void take_run(gnv_batch *batch, struct entries *run)
{
	struct entry *entry = TAILQ_FIRST(&batch->waiting), *next;
	const struct gnv_io first = entry->io;
	size_t nentries = 0, nbytes = 0;

	for (unsigned nseen = 0; entry && nseen < RUN_LOOKAHEAD; nseen++, entry = next) {
		next = TAILQ_NEXT(entry, link);
		if (entry->io.file != first.file || entry->io.direction != first.direction)
			continue;
		TAILQ_REMOVE(&batch->waiting, entry, link);
		TAILQ_INSERT_TAIL(run, entry, link);
		nbytes += MIN(entry->io.n, RUN_BYTES);
		if (first.direction == GNV_WRITE || ++nentries == RUN_ENTRIES ||
		    nbytes >= RUN_BYTES)
			break;
	}
	TAILQ_REMOVE(&pool.batches, batch, link);
	if (!TAILQ_EMPTY(&batch->waiting))
		TAILQ_INSERT_TAIL(&pool.batches, batch, link);
}

static int read_run(struct entries *run)
{
	struct gnv_range ranges[RUN_ENTRIES], *range = ranges;
	bool errors_differ = false;
	uint64_t since_ns = 0;
	struct entry *entry;
	int err;

	TAILQ_FOREACH(entry, run, link) {
		*range++ = (struct gnv_range){ entry->io.buf, entry->io.n, entry->io.off, 0 };
		since_ns = MAX(since_ns, entry->submitted_ns);
	}
	err = host_pread_ranges(TAILQ_FIRST(run)->io.file, ranges, (size_t)(range - ranges),
				since_ns);
	range = ranges;
	TAILQ_FOREACH(entry, run, link) {
		entry->result = range++->result;
		errors_differ |= entry->result < 0 && entry->result != err;
	}
	/* The message is of whichever failed last. */
	return errors_differ ? fail(err, "%s; and among other failures: %s", strerror(-err),
				    error_diag()->text)
			     : err;
}

/* An entry is never short. Going on after a short write brings out the error that cut it. */
static int write_entry(struct entry *entry)
{
	const struct gnv_io *io = &entry->io;
	size_t done = 0;

	do {
		struct iovec rest = { (char *)io->buf + done, io->n - done };

		entry->result = host_pwritev(io->file, &rest, 1, io->off + (off_t)done,
					     entry->submitted_ns);
		if (entry->result < 0)
			return (int)entry->result;
		done += (size_t)entry->result;
	} while (done < io->n);
	entry->result = (ssize_t)done;
	return 0;
}

static void *work(void *unused);

/* Gets one more worker going, which does the same in its turn. Needs the lock. Fails only if there
 * is no worker at all. */
static int call_worker(void)
{
	int err;

	if (pool.nrunning < pool.nworkers) {
		pthread_cond_signal(&pool.work);
		return 0;
	}
	if (pool.nworkers == MAX_WORKERS)
		return 0;
	err = thread_start_detached("gnv-batch", work, NULL);
	if (err)
		return pool.nworkers ? 0 : fail_errno(err, "cannot start a thread for the batch");
	pool.nworkers++;
	return 0;
}

static void *work(void *unused)
{
	pthread_mutex_lock(&pool.lock);
	for (;;) {
		struct entries run = TAILQ_HEAD_INITIALIZER(run);
		gnv_batch *batch;
		int err;

		while (!(batch = TAILQ_FIRST(&pool.batches)))
			pthread_cond_wait(&pool.work, &pool.lock);
		take_run(batch, &run);
		pool.nrunning++;
		if (!TAILQ_EMPTY(&pool.batches))
			call_worker();
		pthread_mutex_unlock(&pool.lock);
		err = TAILQ_FIRST(&run)->io.direction == GNV_WRITE ? write_entry(TAILQ_FIRST(&run))
								   : read_run(&run);
		pthread_mutex_lock(&pool.lock);
		end_entries(batch, &run, err);
		if (!--pool.nrunning)
			pthread_cond_broadcast(&pool.quiet);
	}
	return unused;
}

static int check_batch(const gnv_batch *batch)
{
	if (!batch)
		return fail(-EBADF, "the batch is NULL");
	if (batch->generation != pool.generation)
		return fail(-EBADF, "the batch belongs to the parent process; create another");
	return 0;
}

int gnv_batch_create(gnv_batch **out)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	gnv_batch *batch;

	if (!out)
		return fail(-EINVAL, "no place for the batch");
	*out = batch = calloc(1, sizeof(*batch));
	if (!batch)
		return fail_errno(-ENOMEM, "cannot make a batch");
	pthread_once(&once, pool_init);
	batch->generation = pool.generation;
	TAILQ_INIT(&batch->waiting);
	TAILQ_INIT(&batch->ended);
	pthread_cond_init(&batch->progress, NULL);
	return 0;
}

static int copy_entries(const struct gnv_io *ios, size_t nios, struct entries *entries)
{
	uint64_t time_ns = now_ns();

	if (!ios)
		return fail(-EFAULT, "the list of entries is NULL");
	for (size_t i = 0; i < nios; i++) {
		struct entry *entry;

		if (!ios[i].file)
			return fail(-EBADF, "entry %zu: the file handle is NULL", i);
		if (ios[i].direction > GNV_WRITE || ios[i].reserved)
			return fail(-EINVAL,
				    "entry %zu: an unknown direction, or `reserved` is not 0", i);
		entry = malloc(sizeof(*entry));
		if (!entry)
			return fail_errno(-ENOMEM, "cannot keep the batch's entries");
		entry->io = ios[i];
		entry->submitted_ns = time_ns;
		entry->io.file->nrefs++;
		TAILQ_INSERT_TAIL(entries, entry, link);
	}
	return 0;
}

static int enqueue(gnv_batch *batch, struct entries *entries, size_t nentries)
{
	int err;

	exit_hook_arm(pool_drain);
	pthread_mutex_lock(&pool.lock);
	err = call_worker();
	if (!err) {
		if (TAILQ_EMPTY(&batch->waiting))
			TAILQ_INSERT_TAIL(&pool.batches, batch, link);
		TAILQ_CONCAT(&batch->waiting, entries, link);
		batch->nunfinished += nentries;
	}
	pthread_mutex_unlock(&pool.lock);
	return err;
}

int gnv_batch_submit(gnv_batch *batch, const struct gnv_io *ios, size_t nios)
{
	struct entries entries = TAILQ_HEAD_INITIALIZER(entries);
	int err = check_batch(batch);

	if (err || !nios)
		return err;
	err = copy_entries(ios, nios, &entries) ?: enqueue(batch, &entries, nios);
	release_files(&entries);
	free_entries(&entries);
	return err;
}

ssize_t gnv_batch_wait(gnv_batch *batch, struct gnv_event *events, size_t least, size_t most,
		       int64_t timeout_ns)
{
	uint64_t deadline_ns = timeout_ns < 0 ? INT64_MAX : now_ns() + (uint64_t)timeout_ns;
	struct entry *entry, *next;
	size_t ntaken = 0;
	int err = check_batch(batch);

	if (err)
		return err;
	if (least > most)
		return fail(-EINVAL, "waiting for %zu events, with room for %zu", least, most);
	if (!events && most)
		return fail(-EFAULT, "the list of events is NULL");
	pthread_mutex_lock(&pool.lock);
	while (batch->nended < least && batch->nunfinished)
		if (!pool_wait(&batch->progress, deadline_ns))
			break;
	for (entry = TAILQ_FIRST(&batch->ended); entry && ntaken < most; entry = next) {
		next = TAILQ_NEXT(entry, link);
		events[ntaken++] = (struct gnv_event){ entry->io.cookie, entry->result };
		TAILQ_REMOVE(&batch->ended, entry, link);
		free(entry);
	}
	batch->nended -= ntaken;
	pthread_mutex_unlock(&pool.lock);
	return (ssize_t)ntaken;
}

int gnv_batch_cancel(gnv_batch *batch)
{
	int err = check_batch(batch);

	if (err)
		return err;
	pthread_mutex_lock(&pool.lock);
	cancel_waiting(batch);
	pthread_mutex_unlock(&pool.lock);
	return 0;
}

int gnv_batch_finish(gnv_batch *batch)
{
	int err = batch ? check_batch(batch) : 0;

	if (err || !batch)
		return err;
	pthread_mutex_lock(&pool.lock);
	while (batch->nunfinished)
		pthread_cond_wait(&batch->progress, &pool.lock);
	pthread_mutex_unlock(&pool.lock);
	if (batch->err) {
		err = batch->err;
		*error_diag() = batch->why;
	}
	free_entries(&batch->ended);
	pthread_cond_destroy(&batch->progress);
	free(batch);
	return err;
}
