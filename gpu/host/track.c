/* A track's thread. It takes its entries in rounds, whose leases come in one message. Rounds of
 * reads follow each other through one window, which does not drain between them. */
#include <stdlib.h>

#include "gpu/host/batch.h"
#include "gpu/host/reader.h"

/* A round has started, and so can't be canceled. */
#define ROUND_ENTRIES 2048U
#define READ_ROUND_BYTES (16 * MIB)
#define WRITE_ROUND_BYTES (64 * MIB)

struct runner {
	struct track *track;
	struct host_terms terms;
	struct host_supply supply;
	struct entries ready; /* taken, and for reads with their leases entered */
	struct entries ended;
};

static bool is_covered(const struct runner *runner, const struct entry *entry)
{
	return !runner->track->key.ordered || entry->submitted_ns <= runner->terms.order.since_ns;
}

/* Moves entries to `ready`, which is empty, and returns how many. It leaves those that must first
 * wait for the default stream. */
static size_t take_round(struct runner *runner)
{
	struct track *track = runner->track;
	uint64_t room_bytes = track->key.writes ? WRITE_ROUND_BYTES : READ_ROUND_BYTES;
	struct entry *entry;
	size_t count = 0;

	pthread_mutex_lock(&track->batch->lock);
	while ((entry = TAILQ_FIRST(&track->waiting)) && is_covered(runner, entry) &&
	       count < ROUND_ENTRIES && (!count || entry->segment.len_bytes <= room_bytes)) {
		TAILQ_REMOVE(&track->waiting, entry, link);
		TAILQ_INSERT_TAIL(&runner->ready, entry, link);
		room_bytes -= MIN(room_bytes, entry->segment.len_bytes);
		count++;
	}
	track->has_waiting = entry;
	pthread_mutex_unlock(&track->batch->lock);
	runner->supply.alarm = entry && !count ? NULL : &track->has_waiting;
	return count;
}

/* Of an entry with that result; 0 if it is final. */
static unsigned most_tries(ssize_t result)
{
	return result == -ECONNRESET ? HOST_MAX_TRIES : result == -ESTALE ? HOST_SHRINK_TRIES : 0;
}

static void end_entry(struct runner *runner, struct entry *entry, ssize_t result)
{
	entry->segment.result = result;
	if (result < 0 && !most_tries(result))
		batch_note_failure(runner->track->batch, (int)result);
	TAILQ_REMOVE(&runner->ready, entry, link);
	TAILQ_INSERT_TAIL(&runner->ended, entry, link);
}

static void end_ready(struct runner *runner, int err)
{
	while (!TAILQ_EMPTY(&runner->ready))
		end_entry(runner, TAILQ_FIRST(&runner->ready), err);
}

/* Whether it is no one entry's fault, so that each of the others would wait for it in its turn. */
static bool is_hopeless(ssize_t err)
{
	return err == -ETIMEDOUT || err == -ENOTCONN;
}

static void enter_leases(struct runner *runner, size_t count)
{
	struct lease_want *wants = reallocarray(NULL, count, sizeof(*wants)), *want = wants;
	struct entry *entry, *next;
	int err;

	if (!wants) {
		end_ready(runner, fail_errno(-ENOMEM, "cannot hold the list"));
		return;
	}
	TAILQ_FOREACH(entry, &runner->ready, link)
		*want++ = segment_want(&entry->segment);
	err = leases_enter(runner->terms.session, wants, count);
	if (is_hopeless(err))
		batch_end_waiting(runner->track, err);
	for (entry = TAILQ_FIRST(&runner->ready), want = wants; entry; entry = next, want++) {
		next = TAILQ_NEXT(entry, link);
		entry->want = *want;
		entry->segment.lease = want->err ? NULL : want->lease;
		if (want->err)
			end_entry(runner, entry, want->err);
	}
	free(wants);
}

static struct host_segment *next_read(struct host_supply *supply)
{
	struct runner *runner = container_of(supply, struct runner, supply);
	struct entry *entry;
	size_t count;

	while (TAILQ_EMPTY(&runner->ready) && runner->track->has_waiting &&
	       (count = take_round(runner)))
		enter_leases(runner, count);
	entry = TAILQ_FIRST(&runner->ready);
	if (entry)
		TAILQ_REMOVE(&runner->ready, entry, link);
	return entry ? &entry->segment : NULL;
}

static void read_failed(struct host_supply *supply, int err)
{
	if (!most_tries(err))
		batch_note_failure(container_of(supply, struct runner, supply)->track->batch, err);
}

static void read_ended(struct host_supply *supply, struct host_segment *segment)
{
	struct entry *entry = container_of(segment, struct entry, segment);

	TAILQ_INSERT_TAIL(&container_of(supply, struct runner, supply)->ended, entry, link);
}

static void try_again(struct track *track, struct entry *entry)
{
	entry->segment.result = HOST_PENDING;
	pthread_mutex_lock(&track->batch->lock);
	TAILQ_INSERT_HEAD(&track->waiting, entry, link);
	track->has_waiting = true;
	pthread_mutex_unlock(&track->batch->lock);
}

/* Leaves the leases of the entries that have ended, and makes events of them. */
static void settle(struct host_supply *supply)
{
	struct runner *runner = container_of(supply, struct runner, supply);
	gnv_batch *batch = runner->track->batch;

	for (struct entry *entry = TAILQ_FIRST(&runner->ended), *next; entry; entry = next) {
		unsigned most = most_tries(entry->segment.result);

		next = TAILQ_NEXT(entry, link);
		if (entry->segment.lease)
			leases_leave(&entry->want, 1);
		entry->segment.lease = NULL;
		if (++entry->ntries < most) {
			TAILQ_REMOVE(&runner->ended, entry, link);
			try_again(runner->track, entry);
		} else if (most) {
			entry->segment.result = -EIO;
			batch_note_failure(batch, -EIO);
		}
	}
	batch_end_entries(batch, &runner->ended);
}

static void stream_reads(struct runner *runner)
{
	int err = host_read_from(&runner->terms, &(struct host_keys){ 0 }, &runner->supply);

	if (err)
		end_ready(runner, err);
	if (err && err != -ECONNRESET)
		batch_end_waiting(runner->track, err);
}

/* An entry is never short. Going on after a short write brings out the error that cut it. */
static ssize_t write_whole(const struct host_terms *terms, const struct host_segment *segment)
{
	struct host_segment rest = *segment;

	while (rest.len_bytes) {
		ssize_t count = host_write_alone(terms, &rest);

		if (count < 0)
			return count;
		rest.off_bytes += (size_t)count;
		rest.skip_bytes += (size_t)count;
		rest.len_bytes -= (size_t)count;
	}
	return (ssize_t)segment->len_bytes;
}

static int by_place(const void *left, const void *right)
{
	const struct host_segment *a = &(*(struct entry *const *)left)->segment;
	const struct host_segment *b = &(*(struct entry *const *)right)->segment;

	if (a->file != b->file)
		return (uintptr_t)a->file < (uintptr_t)b->file ? -1 : 1;
	return (a->off_bytes > b->off_bytes) - (a->off_bytes < b->off_bytes);
}

/* A file's writes are one step, which fails whole. So after a failure each is tried alone. */
static int move_sorted(struct runner *runner, struct entry **entries, struct host_segment *segments,
		       size_t count)
{
	bool writes = runner->track->key.writes;
	int hopeless = 0;

	for (size_t i = 0; i < count; i++)
		segments[i] = entries[i]->segment;
	if (!writes)
		host_read_files(&runner->terms, segments, count);
	else if (count > 1)
		host_write_files(&runner->terms, segments, count);
	for (size_t i = 0; i < count; i++) {
		ssize_t result = segments[i].result;

		if (writes && result < 0 && !is_hopeless(result))
			result = hopeless ?: write_whole(&runner->terms, &entries[i]->segment);
		hopeless = is_hopeless(result) ? (int)result : hopeless;
		end_entry(runner, entries[i], result);
	}
	return hopeless;
}

/* For writes, and for reads whose keys a GPU must be given first. */
static void move_round(struct runner *runner)
{
	size_t count = take_round(runner), i = 0;
	struct host_segment *segments = reallocarray(NULL, count + 1, sizeof(*segments));
	struct entry **entries = reallocarray(NULL, count + 1, sizeof(*entries)), *entry;
	int err = 0;

	if (segments && entries) {
		TAILQ_FOREACH(entry, &runner->ready, link)
			entries[i++] = entry;
		qsort(entries, i, sizeof(*entries), by_place);
		err = i ? move_sorted(runner, entries, segments, i) : 0;
	} else {
		end_ready(runner, fail_errno(-ENOMEM, "cannot hold the list"));
	}
	if (err)
		batch_end_waiting(runner->track, err);
	free(segments);
	free(entries);
}

/* Waits for the default stream while the entries can still be canceled. If that fails here, it
 * fails again for each of them. Returns the GPU's nodes. */
static node_set await_device(const struct runner *runner)
{
	struct visit visit = { 0 };
	node_set nodes;

	if (visit_begin(&visit, runner->track->key.context, runner->terms.order))
		return 0;
	nodes = cuda_nodes();
	visit_end(&visit);
	return nodes;
}

/* `file` is that of the last entry, with a reference that keeps the session for this run. */
static void run(struct track *track, gnv_file *file, uint64_t since_ns, bool *placed)
{
	struct session *session = file->session;
	struct runner runner = {
		.track = track,
		.terms = host_terms_of(file, since_ns, HOST_LIST_DEPTH),
		.supply = { next_read, &track->has_waiting, &track->batch->eager, read_failed,
			    read_ended, settle },
		.ready = TAILQ_HEAD_INITIALIZER(runner.ready),
		.ended = TAILQ_HEAD_INITIALIZER(runner.ended),
	};
	node_set nodes;

	session_hold(session);
	file_release(file);
	runner.terms.host_only = !track->key.context;
	nodes = track->key.context ? await_device(&runner) : 0;
	if (!*placed)
		nodes_place_thread(pthread_self(), nodes ?: session->hello.nodes);
	*placed = true;
	if (track->key.writes || (track->key.context && session->hello.sends_keys))
		move_round(&runner);
	else
		stream_reads(&runner);
	settle(&runner.supply);
	session_release(session);
}

void *track_run(void *arg)
{
	struct track *track = arg;
	gnv_batch *batch = track->batch;
	bool placed = false;

	pthread_mutex_lock(&batch->lock);
	while (!batch->finishing) {
		struct entry *last = TAILQ_LAST(&track->waiting, entries);
		gnv_file *file = last ? last->segment.file : NULL;
		uint64_t since_ns = track->newest_ns;

		track->busy = last;
		if (!last) {
			if (!batch->nawaited) /* exit() is waiting */
				pthread_cond_broadcast(&batch->progress);
			pthread_cond_wait(&track->work, &batch->lock);
			continue;
		}
		file->nrefs++;
		pthread_mutex_unlock(&batch->lock);
		run(track, file, since_ns, &placed);
		pthread_mutex_lock(&batch->lock);
	}
	track->busy = false;
	pthread_cond_broadcast(&batch->progress);
	pthread_mutex_unlock(&batch->lock);
	return NULL;
}
