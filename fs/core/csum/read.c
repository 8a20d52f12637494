/* Reading checksum pages: when they are needed, and before. */
#include <errno.h>
#include <stdlib.h>

#include "common/util.h"
#include "fs/core/csum/page.h"

#define AHEAD_PAGES 32U
#define MAX_PAGES (GROUP_BLOCKS / CSUMS_PER_PAGE) /* no more are adjacent */

/* Adjacent pages on their way in. */
struct csum_read {
	struct csums *csums;
	/* NULL if a thread is waiting for it. Otherwise it ends when the queue is next polled,
	 * which may be never, so whoever needs one of its pages drops it and reads it again. */
	struct block_queue *queue;
	struct io_batch batch;
	size_t nwaiting; /* of the batch's requests, on the queue */
	struct run run;
	struct csum_page *pages[];
};

static uint64_t last_index(struct run run)
{
	return (run_end(run) - 1) / CSUMS_PER_PAGE;
}

static bool continues_a_read(const struct csums *csums, uint64_t index)
{
	for (uint64_t i = 0; i < MIN(csums->nreads, CSUM_RECENT_READS); i++)
		if (csums->read_ends[i] == index)
			return true;
	return false;
}

/* Chooses the missing pages to read with page `index`, when those up to `last` are needed. A longer
 * read costs little more. So while they evict nothing it takes those on both sides, about as many
 * as have been read so far; and after that those ahead of a reader that seems sequential. */
static struct run plan_read(const struct csums *csums, uint64_t index, uint64_t last)
{
	uint64_t window = AHEAD_PAGES, first = index, end = index + 1, start;
	bool may_guess = !csums->read_failed, is_free = may_guess && csum_pages_fit(csums, window);

	while (is_free && window < MIN(MAX_PAGES, csums->pages.count) &&
	       csum_pages_fit(csums, 2 * window))
		window *= 2;
	start = round_down(index, window);
	if (is_free || (may_guess && continues_a_read(csums, index)))
		last = UINT64_MAX;
	while (is_free && first > start && !csum_page_find(csums, first - 1))
		first--;
	while (end <= last && end < start + window && !csum_page_find(csums, end))
		end++;
	return (struct run){ first, end - first };
}

/* Adds the pages, and gets the requests ready. Unless it gives NULL, end_read() must follow. */
static struct csum_read *begin_read(struct csums *csums, struct block_queue *queue, uint64_t index,
				    uint64_t last)
{
	struct run plan = plan_read(csums, index, last);
	struct csum_read *read = malloc(sizeof(*read) + plan.nblocks * sizeof(*read->pages));
	uint64_t count = 0;

	if (!read)
		return NULL;
	*read = (struct csum_read){ .csums = csums, .queue = queue };
	while (count < plan.nblocks &&
	       (read->pages[count] = csum_page_add(csums, plan.block + count, read)))
		count++;
	read->run =
		(struct run){ volume_csum_block(csums->vol, plan.block * CSUMS_PER_PAGE), count };
	io_init(&read->batch, csums->vol);
	for (uint64_t i = 0; i < count; i++)
		io_add(&read->batch, BLOCK_READ, (struct run){ read->run.block + i, 1 },
		       read->pages[i]->entries);
	if (count < plan.nblocks)
		read->batch.error = -ENOMEM;
	read->nwaiting = read->batch.error ? 0 : read->batch.count;
	csums->read_ends[csums->nreads++ % CSUM_RECENT_READS] = plan.block + count;
	csums->nprefetching += queue ? count : 0;
	return read;
}

/* Takes the outcome of the I/O. Called without the lock, and returns with it. */
static int end_read(struct csum_read *read, int err)
{
	struct csums *csums = read->csums;

	for (uint64_t i = 0; i < read->run.nblocks && !err; i++)
		err = volume_crypt(csums->vol, CIPHER_DECRYPT,
				   (struct run){ read->run.block + i, 1 }, read->pages[i]->entries);
	pthread_mutex_lock(&csums->lock);
	for (uint64_t i = 0; i < read->run.nblocks; i++) {
		struct csum_page *page = read->pages[i];

		if (err)
			csum_page_drop(csums, page);
		page->read = NULL;
		if (page->cached)
			TAILQ_INSERT_TAIL(&csums->clean, page, list);
		else
			csum_page_drop(csums, page);
	}
	csums->read_failed |= err && err != -ENOMEM;
	csums->nprefetching -= read->queue ? read->run.nblocks : 0;
	pthread_cond_broadcast(&csums->loaded);
	free(read);
	return err;
}

static int read_now(struct csums *csums, uint64_t index, uint64_t last)
{
	bool only_needed = csums->read_failed;
	struct csum_read *read = begin_read(csums, NULL, index, last);
	int err;

	if (!read)
		return -ENOMEM;
	pthread_mutex_unlock(&csums->lock);
	err = end_read(read, io_run(&read->batch));
	/* The failure may be in a page that nobody needs, so the caller is to try again. */
	return csums->read_failed && !only_needed ? 0 : err;
}

int csum_page_get(struct csums *csums, struct run run, struct csum_page **out)
{
	uint64_t index = run.block / CSUMS_PER_PAGE;
	struct csum_page *page;

	while (!(page = csum_page_find(csums, index)) || page->read) {
		int err = 0;

		if (!page)
			err = read_now(csums, index, last_index(run));
		else if (page->read->queue)
			csum_page_drop(csums, page);
		else
			pthread_cond_wait(&csums->loaded, &csums->lock);
		if (err)
			return err;
	}
	if (csum_page_is_clean(page)) {
		TAILQ_REMOVE(&csums->clean, page, list);
		TAILQ_INSERT_TAIL(&csums->clean, page, list);
	}
	*out = page;
	return 0;
}

static void end_prefetch(struct csum_read *read)
{
	struct csums *csums = read->csums;

	end_read(read, io_result(&read->batch));
	pthread_mutex_unlock(&csums->lock);
}

static void prefetch_done(struct block_req *req)
{
	struct csum_read *read = req->ctx;

	if (!--read->nwaiting)
		end_prefetch(read);
}

void csum_prefetch(struct csums *csums, struct block_queue *queue, struct run run)
{
	for (uint64_t index = run.block / CSUMS_PER_PAGE; index <= last_index(run); index++) {
		struct csum_read *read = NULL;

		pthread_mutex_lock(&csums->lock);
		if (!csum_page_find(csums, index) && csums->nprefetching < csums->own_pages / 2)
			read = begin_read(csums, queue, index, last_index(run));
		pthread_mutex_unlock(&csums->lock);
		if (read && read->nwaiting)
			io_start(&read->batch, queue, prefetch_done, read);
		else if (read)
			end_prefetch(read);
	}
}

bool csum_is_coming(struct csums *csums, const struct block_queue *queue, struct run run)
{
	bool coming = false;

	pthread_mutex_lock(&csums->lock);
	for (uint64_t index = run.block / CSUMS_PER_PAGE;
	     index <= last_index(run) && csums->nprefetching && !coming; index++) {
		const struct csum_page *page = csum_page_find(csums, index);

		coming = page && page->read && page->read->queue == queue;
	}
	pthread_mutex_unlock(&csums->lock);
	return coming;
}
