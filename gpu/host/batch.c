/* The gnv_batch_*() calls. */
#include "gpu/host/batch.h"

#include <stdlib.h>

#include "common/thread.h"
#include "gpu/exit_hook.h"

#define EXIT_WAIT_NS (10 * NS_PER_S) /* a track may be waiting for a kernel that never ends */

static pthread_mutex_t batches_lock = PTHREAD_MUTEX_INITIALIZER; /* before any batch's */
static LIST_HEAD(, gnv_batch) batches;
static unsigned generation; /* moves in the child of a fork */

static void in_child(void)
{
	batches_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	LIST_INIT(&batches);
	generation++;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

/* Needs the lock. Waits for so many events, or for less. Returns false after the deadline. */
static bool await_progress(gnv_batch *batch, size_t nevents, uint64_t deadline_ns)
{
	struct timespec deadline = timespec_from_ns(deadline_ns);

	batch->nawaited = MIN(batch->nawaited, nevents);
	return !pthread_cond_clockwait(&batch->progress, &batch->lock, CLOCK_MONOTONIC, &deadline);
}

static void free_entries(struct entries *entries)
{
	for (struct entry *entry = TAILQ_FIRST(entries), *next; entry; entry = next) {
		next = TAILQ_NEXT(entry, link);
		free(entry);
	}
}

void batch_note_failure(gnv_batch *batch, int err)
{
	pthread_mutex_lock(&batch->lock);
	if (!batch->err || batch->err == -ECANCELED) {
		batch->err = err;
		batch->why = *error_diag();
	}
	pthread_mutex_unlock(&batch->lock);
}

void batch_end_entries(gnv_batch *batch, struct entries *entries)
{
	struct entry *entry;
	size_t count = 0;

	TAILQ_FOREACH(entry, entries, link) {
		file_release(entry->segment.file);
		count++;
	}
	pthread_mutex_lock(&batch->lock);
	TAILQ_CONCAT(&batch->ended, entries, link);
	batch->nunfinished -= count;
	batch->nended += count;
	if (batch->nended >= batch->nawaited || !batch->nunfinished) {
		batch->nawaited = SIZE_MAX;
		pthread_cond_broadcast(&batch->progress);
	}
	pthread_mutex_unlock(&batch->lock);
}

void batch_end_waiting(struct track *track, int err)
{
	struct entries entries = TAILQ_HEAD_INITIALIZER(entries);
	struct entry *entry;

	pthread_mutex_lock(&track->batch->lock);
	TAILQ_CONCAT(&entries, &track->waiting, link);
	track->has_waiting = false;
	pthread_mutex_unlock(&track->batch->lock);
	if (TAILQ_EMPTY(&entries))
		return;
	TAILQ_FOREACH(entry, &entries, link)
		entry->segment.result = err;
	batch_note_failure(track->batch,
			   err == -ECANCELED ? fail(err, "the batch was canceled") : err);
	batch_end_entries(track->batch, &entries);
}

/* Tracks are only ever added, at the front, so the rest of the list needs no lock. */
static struct track *first_track(gnv_batch *batch)
{
	struct track *track;

	pthread_mutex_lock(&batch->lock);
	track = SLIST_FIRST(&batch->tracks);
	pthread_mutex_unlock(&batch->lock);
	return track;
}

static void cancel(gnv_batch *batch)
{
	for (struct track *track = first_track(batch); track; track = SLIST_NEXT(track, link))
		batch_end_waiting(track, -ECANCELED);
}

static void stop_all(void *unused)
{
	uint64_t deadline_ns = now_ns() + EXIT_WAIT_NS;
	struct track *track;
	gnv_batch *batch;

	(void)unused;
	pthread_mutex_lock(&batches_lock);
	LIST_FOREACH(batch, &batches, link)
		cancel(batch);
	LIST_FOREACH(batch, &batches, link) {
		pthread_mutex_lock(&batch->lock);
		SLIST_FOREACH(track, &batch->tracks, link)
			while (track->busy && await_progress(batch, 0, deadline_ns))
				continue;
		pthread_mutex_unlock(&batch->lock);
	}
	pthread_mutex_unlock(&batches_lock);
}

static int check_batch(const gnv_batch *batch)
{
	if (!batch)
		return fail(-EBADF, "the batch is NULL");
	if (batch->generation != generation)
		return fail(-EBADF, "the batch belongs to the parent process; create another");
	return 0;
}

int gnv_batch_create(gnv_batch **out)
{
	gnv_batch *batch;

	if (!out)
		return fail(-EINVAL, "no place for the batch");
	*out = batch = calloc(1, sizeof(*batch));
	if (!batch)
		return fail_errno(-ENOMEM, "cannot make a batch");
	batch->generation = generation;
	batch->nawaited = SIZE_MAX;
	TAILQ_INIT(&batch->ended);
	pthread_mutex_init(&batch->lock, NULL);
	pthread_cond_init(&batch->progress, NULL);
	pthread_mutex_lock(&batches_lock);
	LIST_INSERT_HEAD(&batches, batch, link);
	pthread_mutex_unlock(&batches_lock);
	return 0;
}

/* Returns HOST_PENDING and sets the key, or else the entry's result. */
static int check_entry(const struct gnv_io *io, bool host_only, struct track_key *key)
{
	struct target target = { 0 };
	int err = io->direction == GNV_WRITE ? file_attach_writable(io->file, io->off, io->n)
					     : file_attach_readable(io->file);

	err = err ?: host_check_range(io->buf, io->n, io->off);
	if (err != HOST_PENDING || !io->n)
		return err == HOST_PENDING ? 0 : err;
	if (!host_only)
		target = buffers_identify(io->file->session, io->buf, 0);
	*key = (struct track_key){ io->file->session, target.context, io->direction == GNV_WRITE,
				   target.context && !(io->file->flags & GNV_UNORDERED) };
	return target_check(&target, 0) ?: HOST_PENDING;
}

static int check_list(const struct gnv_io *ios, size_t nios)
{
	if (!ios)
		return fail(-EFAULT, "the list of entries is NULL");
	for (size_t i = 0; i < nios; i++) {
		if (!ios[i].file)
			return fail(-EBADF, "entry %zu: the file handle is NULL", i);
		if (ios[i].direction > GNV_WRITE || ios[i].reserved)
			return fail(-EINVAL,
				    "entry %zu: an unknown direction, or `reserved` is not 0", i);
	}
	return 0;
}

/* Needs the lock. */
static struct track *find_track(gnv_batch *batch, const struct track_key *key)
{
	struct track *track;

	SLIST_FOREACH(track, &batch->tracks, link)
		if (track->key.session == key->session && track->key.context == key->context &&
		    track->key.writes == key->writes && track->key.ordered == key->ordered)
			break;
	return track;
}

/* Needs the lock. */
static int add_track(gnv_batch *batch, const struct track_key *key)
{
	struct track *track = calloc(1, sizeof(*track));
	int err = -ENOMEM;

	if (track) {
		track->batch = batch;
		track->key = *key;
		TAILQ_INIT(&track->waiting);
		pthread_cond_init(&track->work, NULL);
		err = thread_start(&track->thread, "gnv-batch", track_run, track);
	}
	if (err) {
		free(track);
		return fail_errno(err, "cannot start a thread for the batch");
	}
	SLIST_INSERT_HEAD(&batch->tracks, track, link);
	return 0;
}

/* Takes all the entries or none. Those that have their results already stay in the list. */
static int enqueue(gnv_batch *batch, struct entries *entries)
{
	struct entry *entry, *next;
	int err = 0;

	pthread_mutex_lock(&batch->lock);
	TAILQ_FOREACH(entry, entries, link)
		if (!err && entry->segment.result == HOST_PENDING &&
		    !find_track(batch, &entry->key))
			err = add_track(batch, &entry->key);
	for (entry = err ? NULL : TAILQ_FIRST(entries); entry; entry = next) {
		struct track *track = find_track(batch, &entry->key);

		next = TAILQ_NEXT(entry, link);
		entry->segment.file->nrefs++;
		batch->nunfinished++;
		if (entry->segment.result != HOST_PENDING)
			continue;
		TAILQ_REMOVE(entries, entry, link);
		TAILQ_INSERT_TAIL(&track->waiting, entry, link);
		track->newest_ns = MAX(track->newest_ns, entry->submitted_ns);
		if (!track->has_waiting) {
			track->has_waiting = true;
			pthread_cond_signal(&track->work);
		}
	}
	pthread_mutex_unlock(&batch->lock);
	return err;
}

/* The first entry that fails its checks is left in *bad, with its message in `why`. */
static int copy_entries(const struct gnv_io *ios, size_t nios, struct entries *entries, int *bad,
			struct diag *why)
{
	bool host_only = !cuda_in_use();
	uint64_t time_ns = now_ns();

	for (const struct gnv_io *io = ios; io < ios + nios; io++) {
		struct entry *entry = malloc(sizeof(*entry));
		int result;

		if (!entry)
			return fail_errno(-ENOMEM, "cannot keep the batch's entries");
		*entry = (struct entry){ .segment = { .file = io->file,
						      .off_bytes = (uint64_t)io->off,
						      .len_bytes = io->n,
						      .buf = io->buf },
					 .cookie = io->cookie,
					 .submitted_ns = time_ns };
		entry->segment.result = result = check_entry(io, host_only, &entry->key);
		if (result && result != HOST_PENDING && !*bad) {
			*bad = result;
			*why = *error_diag();
		}
		TAILQ_INSERT_TAIL(entries, entry, link);
	}
	return 0;
}

int gnv_batch_submit(gnv_batch *batch, const struct gnv_io *ios, size_t nios)
{
	struct entries entries = TAILQ_HEAD_INITIALIZER(entries);
	int bad = 0, err = check_batch(batch);
	struct diag why;

	if (err || !nios)
		return err;
	exit_hook_arm(stop_all);
	err = check_list(ios, nios) ?: copy_entries(ios, nios, &entries, &bad, &why);
	err = err ?: enqueue(batch, &entries);
	if (err) {
		free_entries(&entries);
		return err;
	}
	if (bad)
		batch_note_failure(batch, fail(bad, "%s", why.text));
	if (!TAILQ_EMPTY(&entries))
		batch_end_entries(batch, &entries);
	return 0;
}

ssize_t gnv_batch_wait(gnv_batch *batch, struct gnv_event *events, size_t least, size_t most,
		       int64_t timeout_ns)
{
	uint64_t deadline_ns = timeout_ns < 0 ? INT64_MAX : now_ns() + (uint64_t)timeout_ns;
	struct entries taken = TAILQ_HEAD_INITIALIZER(taken);
	struct entry *entry;
	size_t ntaken = 0;
	int err = check_batch(batch);

	if (err)
		return err;
	if (least > most)
		return fail(-EINVAL, "waiting for %zu events, with room for %zu", least, most);
	if (!events && most)
		return fail(-EFAULT, "the list of events is NULL");
	pthread_mutex_lock(&batch->lock);
	if (least < batch->nended + batch->nunfinished)
		batch->eager = true;
	while (batch->nended < least && batch->nunfinished)
		if (!await_progress(batch, least, deadline_ns))
			break;
	while (ntaken < most && (entry = TAILQ_FIRST(&batch->ended))) {
		events[ntaken++] = (struct gnv_event){ entry->cookie, entry->segment.result };
		TAILQ_REMOVE(&batch->ended, entry, link);
		TAILQ_INSERT_TAIL(&taken, entry, link);
	}
	batch->nended -= ntaken;
	pthread_mutex_unlock(&batch->lock);
	free_entries(&taken);
	return (ssize_t)ntaken;
}

int gnv_batch_cancel(gnv_batch *batch)
{
	int err = check_batch(batch);

	if (!err)
		cancel(batch);
	return err;
}

int gnv_batch_finish(gnv_batch *batch)
{
	int err = batch ? check_batch(batch) : 0;
	struct track *track;

	if (err || !batch)
		return err;
	pthread_mutex_lock(&batch->lock);
	while (batch->nunfinished)
		await_progress(batch, SIZE_MAX, INT64_MAX);
	batch->finishing = true;
	SLIST_FOREACH(track, &batch->tracks, link)
		pthread_cond_signal(&track->work);
	pthread_mutex_unlock(&batch->lock);
	SLIST_FOREACH(track, &batch->tracks, link)
		pthread_join(track->thread, NULL);
	pthread_mutex_lock(&batches_lock);
	LIST_REMOVE(batch, link);
	pthread_mutex_unlock(&batches_lock);
	while ((track = SLIST_FIRST(&batch->tracks))) {
		SLIST_REMOVE_HEAD(&batch->tracks, link);
		free(track);
	}
	err = batch->err;
	if (err)
		*error_diag() = batch->why;
	free_entries(&batch->ended);
	free(batch);
	return err;
}
