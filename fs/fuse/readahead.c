/* Keeps a window of chunks in flight in front of each sequential reader, and answers from them.
 *
 * A chunk is good for as long as its scan's lease has not gone stale. A change marks the lease
 * before it is acknowledged, so a read that is asked for afterwards never gets older bytes. */
#include "fs/fuse/readahead.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/util.h"
#include "fs/core/data/lease.h"

#define CHUNK_BYTES MIB /* no request is larger, so one touches at most two */
#define MAX_WINDOW_CHUNKS 8
#define FIRST_RUN_BYTES (256 * KIB) /* makes a reader sequential; setbacks double it */
#define MAX_SETBACKS 10
#define DISORDER_BYTES (4 * MIB) /* how far the kernel and our threads may reorder a scan */
#define ABANDONED_NS NS_PER_S    /* after which another scan may take a chunk that is unread */

struct chunk {
	struct fs_read read;
	const struct readahead_scan *scan; /* NULL once no new request may use it */
	unsigned nusers;                   /* its read in flight, and its waiters */
	bool ready;
	ssize_t result;
	uint64_t used_ns;
};

struct waiter {
	struct read_request request;
	struct chunk *chunks[2]; /* the second is NULL if the first holds it all */
	TAILQ_ENTRY(waiter) link;
};

TAILQ_HEAD(waiter_list, waiter);

struct readahead {
	struct fs *fs;
	struct reads *reads;
	size_t nchunks;

	pthread_mutex_t lock; /* guards the rest */
	size_t nscans;        /* that are reading ahead */
	struct waiter_list waiters;
	struct chunk chunks[];
};

static bool is_ready(const struct waiter *waiter)
{
	return waiter->chunks[0]->ready && (!waiter->chunks[1] || waiter->chunks[1]->ready);
}

/* The error may lie in blocks that this request does not need, so it gets a read of its own. */
static void answer_after_error(struct readahead *ahead, const struct read_request *request)
{
	void *buf = aligned_alloc(BLOCK_BYTES, round_up(request->len_bytes, BLOCK_BYTES));

	if (buf)
		reads_answer_now(ahead->reads, request, buf);
	else
		fuse_reply_err(request->req, ENOMEM);
	free(buf);
}

static void send_chunks(struct readahead *ahead, const struct waiter *waiter)
{
	size_t skip_bytes = waiter->request.off_bytes % CHUNK_BYTES;
	size_t left_bytes = waiter->request.len_bytes;
	struct iovec parts[2];
	int nparts = 0;

	for (int i = 0; i < 2 && waiter->chunks[i]; i++) {
		const struct chunk *chunk = waiter->chunks[i];
		size_t len_bytes;

		if (chunk->result < 0) {
			answer_after_error(ahead, &waiter->request);
			return;
		}
		len_bytes = MIN(left_bytes, MAX((size_t)chunk->result, skip_bytes) - skip_bytes);
		parts[nparts++] = (struct iovec){ (char *)chunk->read.buf + skip_bytes, len_bytes };
		if ((size_t)chunk->result < CHUNK_BYTES)
			break;
		left_bytes -= len_bytes;
		skip_bytes = 0;
	}
	fuse_reply_iov(waiter->request.req, parts, nparts);
}

static void answer(struct readahead *ahead, struct waiter *waiter)
{
	send_chunks(ahead, waiter);
	pthread_mutex_lock(&ahead->lock);
	for (int i = 0; i < 2 && waiter->chunks[i]; i++)
		waiter->chunks[i]->nusers--;
	pthread_mutex_unlock(&ahead->lock);
	free(waiter);
}

static void chunk_done(struct fs_read *read, ssize_t result)
{
	struct chunk *chunk = container_of(read, struct chunk, read);
	struct waiter_list ready = TAILQ_HEAD_INITIALIZER(ready);
	struct readahead *ahead = read->ctx;
	struct waiter *waiter, *next;

	pthread_mutex_lock(&ahead->lock);
	chunk->ready = true;
	chunk->result = result;
	chunk->nusers--;
	for (waiter = TAILQ_FIRST(&ahead->waiters); waiter; waiter = next) {
		next = TAILQ_NEXT(waiter, link);
		if (is_ready(waiter)) {
			TAILQ_REMOVE(&ahead->waiters, waiter, link);
			TAILQ_INSERT_TAIL(&ready, waiter, link);
		}
	}
	pthread_mutex_unlock(&ahead->lock);
	for (waiter = TAILQ_FIRST(&ready); waiter; waiter = next) {
		next = TAILQ_NEXT(waiter, link);
		answer(ahead, waiter);
	}
}

struct readahead *readahead_create(struct fs *fs, struct reads *reads, void *memory,
				   size_t memory_bytes)
{
	size_t nchunks = memory_bytes / CHUNK_BYTES;
	struct readahead *ahead = calloc(1, sizeof(*ahead) + nchunks * sizeof(struct chunk));

	if (!ahead)
		return NULL;
	ahead->fs = fs;
	ahead->reads = reads;
	ahead->nchunks = nchunks;
	pthread_mutex_init(&ahead->lock, NULL);
	TAILQ_INIT(&ahead->waiters);
	for (size_t i = 0; i < nchunks; i++)
		ahead->chunks[i].read = (struct fs_read){
			.buf = (char *)memory + i * CHUNK_BYTES,
			.len_bytes = CHUNK_BYTES,
			.done = chunk_done,
			.ctx = ahead,
		};
	return ahead;
}

void readahead_destroy(struct readahead *ahead)
{
	pthread_mutex_destroy(&ahead->lock);
	free(ahead);
}

/* Under the lock. Gives up the scan's chunks that end by `end_bytes`. */
static void drop_chunks(struct readahead *ahead, const struct readahead_scan *scan,
			uint64_t end_bytes)
{
	for (struct chunk *chunk = ahead->chunks; chunk < ahead->chunks + ahead->nchunks; chunk++)
		if (chunk->scan == scan && chunk->read.off_bytes + CHUNK_BYTES <= end_bytes)
			chunk->scan = NULL;
}

/* Under the lock. */
static struct chunk *find_chunk(struct readahead *ahead, const struct readahead_scan *scan,
				uint64_t index)
{
	for (struct chunk *chunk = ahead->chunks; chunk < ahead->chunks + ahead->nchunks; chunk++)
		if (chunk->scan == scan && chunk->read.off_bytes == index * CHUNK_BYTES)
			return chunk;
	return NULL;
}

/* Under the lock. */
static struct chunk *find_spare_chunk(struct readahead *ahead, uint64_t time_ns)
{
	struct chunk *abandoned = NULL;

	for (struct chunk *chunk = ahead->chunks; chunk < ahead->chunks + ahead->nchunks; chunk++) {
		if (chunk->nusers)
			continue;
		if (!chunk->scan)
			return chunk;
		if (chunk->used_ns + ABANDONED_NS < time_ns)
			abandoned = chunk;
	}
	return abandoned;
}

static void mark_stale(void *ctx)
{
	struct readahead_scan *scan = ctx;

	scan->stale = true;
}

static void start_scan(struct readahead *ahead, struct readahead_scan *scan, uint64_t ino)
{
	scan->stale = false;
	scan->next_chunk = 0;
	if (lease_take(ahead->fs, ino, 0, 0, mark_stale, scan, &scan->watch) < 0) {
		scan->watch = NULL;
		return;
	}
	pthread_mutex_lock(&ahead->lock);
	ahead->nscans++;
	pthread_mutex_unlock(&ahead->lock);
}

static void stop_scan(struct readahead *ahead, struct readahead_scan *scan)
{
	scan->run_bytes = 0;
	if (!scan->watch)
		return;
	lease_put(ahead->fs, scan->watch);
	scan->watch = NULL;
	pthread_mutex_lock(&ahead->lock);
	ahead->nscans--;
	drop_chunks(ahead, scan, UINT64_MAX);
	pthread_mutex_unlock(&ahead->lock);
}

void readahead_open(struct readahead_scan *scan)
{
	*scan = (struct readahead_scan){ .lock = PTHREAD_MUTEX_INITIALIZER };
}

void readahead_close(struct readahead *ahead, struct readahead_scan *scan)
{
	/* The reader may have had its answer, and closed, before readahead_serve() returned. */
	pthread_mutex_lock(&scan->lock);
	stop_scan(ahead, scan);
	pthread_mutex_unlock(&scan->lock);
	pthread_mutex_destroy(&scan->lock);
}

/* Starts or stops reading ahead, as the request suggests. Returns whether it is on. */
static bool follow(struct readahead *ahead, struct readahead_scan *scan,
		   const struct read_request *request)
{
	uint64_t slack_bytes = scan->watch ? DISORDER_BYTES : 0;
	uint64_t end_bytes = request->off_bytes + request->len_bytes;

	if (request->off_bytes > scan->next_bytes + slack_bytes ||
	    request->off_bytes + slack_bytes < scan->next_bytes) {
		stop_scan(ahead, scan);
		scan->next_bytes = end_bytes;
		return false;
	}
	if (scan->watch && scan->stale) {
		stop_scan(ahead, scan);
		scan->nsetbacks = MIN(scan->nsetbacks + 1, MAX_SETBACKS);
	}
	if (!scan->watch && scan->run_bytes >= FIRST_RUN_BYTES << scan->nsetbacks)
		start_scan(ahead, scan, request->ino);
	scan->run_bytes += request->len_bytes;
	scan->next_bytes = MAX(scan->next_bytes, end_bytes);
	return scan->watch;
}

/* Under both locks. Claims chunks up to the window's end, and returns how many. The window is no
 * longer than the run so far, which bounds the waste if the reader stops. */
static size_t claim_window(struct readahead *ahead, struct readahead_scan *scan,
			   const struct read_request *request, struct chunk **claimed)
{
	uint64_t first = request->off_bytes / CHUNK_BYTES, time_ns = now_ns();
	uint64_t share = MAX(MIN(ahead->nchunks / ahead->nscans, MAX_WINDOW_CHUNKS), 2);
	uint64_t end = MIN(first + MIN(scan->run_bytes / CHUNK_BYTES + 2, share),
			   div_round_up(scan->watch->size_bytes, CHUNK_BYTES));
	size_t nclaimed = 0;

	drop_chunks(ahead, scan, request->off_bytes);
	/* A chunk that the reader is already inside would be read in part for nothing. */
	scan->next_chunk = MAX(scan->next_chunk, div_round_up(request->off_bytes, CHUNK_BYTES));
	while (scan->next_chunk < end) {
		struct chunk *chunk = find_spare_chunk(ahead, time_ns);

		if (!chunk)
			break;
		chunk->scan = scan;
		chunk->nusers = 1;
		chunk->ready = false;
		chunk->used_ns = time_ns;
		chunk->read.ino = request->ino;
		chunk->read.off_bytes = scan->next_chunk++ * CHUNK_BYTES;
		claimed[nclaimed++] = chunk;
	}
	return nclaimed;
}

/* Under the lock. Holds the chunks that the request needs, if the scan has them all. */
static struct waiter *make_waiter(struct readahead *ahead, const struct readahead_scan *scan,
				  const struct read_request *request)
{
	uint64_t first = request->off_bytes / CHUNK_BYTES;
	bool straddles = request->off_bytes % CHUNK_BYTES + request->len_bytes > CHUNK_BYTES;
	struct chunk *head = find_chunk(ahead, scan, first);
	struct chunk *tail = straddles ? find_chunk(ahead, scan, first + 1) : NULL;
	struct waiter *waiter = head && (tail || !straddles) ? malloc(sizeof(*waiter)) : NULL;

	if (!waiter)
		return NULL;
	*waiter = (struct waiter){ .request = *request, .chunks = { head, tail } };
	for (int i = 0; i < 2 && waiter->chunks[i]; i++) {
		waiter->chunks[i]->nusers++;
		waiter->chunks[i]->used_ns = now_ns();
	}
	return waiter;
}

bool readahead_serve(struct readahead *ahead, struct readahead_scan *scan,
		     struct block_queue *queue, const struct read_request *request)
{
	struct chunk *claimed[MAX_WINDOW_CHUNKS];
	struct waiter *waiter = NULL;
	size_t nclaimed = 0;
	bool taken = false;

	if (request->len_bytes == 0 || request->len_bytes > CHUNK_BYTES)
		return false;
	pthread_mutex_lock(&scan->lock);
	if (follow(ahead, scan, request)) {
		pthread_mutex_lock(&ahead->lock);
		nclaimed = claim_window(ahead, scan, request, claimed);
		waiter = make_waiter(ahead, scan, request);
		taken = waiter;
		if (waiter && !is_ready(waiter)) {
			TAILQ_INSERT_TAIL(&ahead->waiters, waiter, link);
			waiter = NULL;
		}
		pthread_mutex_unlock(&ahead->lock);
	}
	pthread_mutex_unlock(&scan->lock);

	for (size_t i = 0; i < nclaimed; i++)
		fs_read_start(ahead->fs, queue, &claimed[i]->read);
	if (waiter)
		answer(ahead, waiter);
	return taken;
}
