/* The checksum table. It is updated in place: a live block's entry never changes, so a torn write
 * of a page can hurt only entries that nothing refers to yet. That holds under XTS too, where
 * every 16 bytes are encrypted by themselves, and always alike at one place. */
#include "fs/core/csum.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "driver/crc32c.h"
#include "driver/util.h"

#define BUDGET_SHARE 4 /* the cache gets at most one part in this many */
#define PAGES_PER_GROUP (GROUP_BLOCKS / CSUMS_PER_PAGE)
#define READ_PAGES 32
#define WRITE_PAGES 64

/* A page that is loading, or is writing and not dirty again, is on neither list. */
struct csum_page {
	struct table_link link; /* keyed by block / CSUMS_PER_PAGE */
	TAILQ_ENTRY(csum_page) list;
	bool loading, dirty, writing;
	uint32_t entries[CSUMS_PER_PAGE];
};

int csum_init(struct csums *csums, struct volume *vol)
{
	*csums = (struct csums){
		.vol = vol,
		.max_pages = vol->budget.limit_bytes / BUDGET_SHARE / sizeof(struct csum_page),
		.write_lock = PTHREAD_MUTEX_INITIALIZER,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.loaded = PTHREAD_COND_INITIALIZER,
	};
	TAILQ_INIT(&csums->clean);
	TAILQ_INIT(&csums->dirty);
	return table_init(&csums->pages);
}

static void free_page(struct table_link *link)
{
	free(container_of(link, struct csum_page, link));
}

void csum_destroy(struct csums *csums)
{
	table_destroy(&csums->pages, free_page);
}

static struct csum_page *find_page(const struct csums *csums, uint64_t index)
{
	struct table_link *link = table_find(&csums->pages, index);

	return link ? container_of(link, struct csum_page, link) : NULL;
}

static bool is_clean(const struct csum_page *page)
{
	return !page->loading && !page->dirty && !page->writing;
}

static struct run page_run(const struct csums *csums, uint64_t index, uint64_t npages)
{
	uint64_t table = volume_table(csums->vol, index / PAGES_PER_GROUP);

	return (struct run){ table + TABLE_CSUMS + index % PAGES_PER_GROUP, npages };
}

static void drop_page(struct csums *csums, struct csum_page *page)
{
	table_remove(&csums->pages, &page->link);
	csums->vol->budget.used_bytes -= sizeof(*page);
	free(page);
}

static struct csum_page *add_page(struct csums *csums, uint64_t index)
{
	struct csum_page *page = TAILQ_FIRST(&csums->clean);

	if (page && csums->pages.count >= csums->max_pages) {
		TAILQ_REMOVE(&csums->clean, page, list);
		table_remove(&csums->pages, &page->link);
	} else {
		page = malloc(sizeof(*page));
		if (!page)
			return NULL;
		csums->vol->budget.used_bytes += sizeof(*page);
	}
	page->loading = true;
	page->dirty = page->writing = false;
	table_add(&csums->pages, &page->link, index);
	return page;
}

/* Reads page `index`, which is not cached, and with it the missing pages up to `last`. */
static int read_pages(struct csums *csums, uint64_t index, uint64_t last)
{
	uint64_t want = MIN(last + 1 - index, PAGES_PER_GROUP - index % PAGES_PER_GROUP);
	struct csum_page *pages[READ_PAGES];
	uint64_t npages = 0;
	char *buf;
	int err;

	while (npages < MIN(want, READ_PAGES) && !find_page(csums, index + npages) &&
	       (pages[npages] = add_page(csums, index + npages)))
		npages++;
	if (!npages)
		return -ENOMEM;
	pthread_mutex_unlock(&csums->lock);
	buf = aligned_alloc(BLOCK_BYTES, npages * BLOCK_BYTES);
	err = buf ? volume_io(csums->vol, BLOCK_READ, page_run(csums, index, npages), buf)
		  : -ENOMEM;
	err = err ?: volume_crypt(csums->vol, CIPHER_DECRYPT, page_run(csums, index, npages), buf);
	pthread_mutex_lock(&csums->lock);
	for (uint64_t i = 0; i < npages; i++) {
		if (err) {
			drop_page(csums, pages[i]);
			continue;
		}
		memcpy(pages[i]->entries, buf + i * BLOCK_BYTES, BLOCK_BYTES);
		pages[i]->loading = false;
		TAILQ_INSERT_TAIL(&csums->clean, pages[i], list);
	}
	pthread_cond_broadcast(&csums->loaded);
	free(buf);
	return err;
}

/* A miss stalls its caller behind all the data in flight, and a longer read costs little more. So
 * it reads on, unless that would evict pages for what looks like a random access. */
static int read_ahead(struct csums *csums, uint64_t index, uint64_t last)
{
	bool has_room = csums->pages.count + READ_PAGES <= csums->max_pages / 2;

	if (csums->read_failed || !(has_room || find_page(csums, index - 1)))
		return read_pages(csums, index, last);
	if (read_pages(csums, index, index + READ_PAGES - 1))
		csums->read_failed = true; /* perhaps in a page that nobody needs: try again */
	return 0;
}

/* Finds the page for block `done` of `run`. Called and returns with the lock held. */
static int get_page(struct csums *csums, const struct lease_extent *run, uint64_t done,
		    struct csum_page **out)
{
	uint64_t index = (run->block + done) / CSUMS_PER_PAGE;
	struct csum_page *page;

	while (!(page = find_page(csums, index)) || page->loading) {
		int err = 0;

		if (page)
			pthread_cond_wait(&csums->loaded, &csums->lock);
		else
			err = read_ahead(csums, index,
					 (run->block + run->nblocks - 1) / CSUMS_PER_PAGE);
		if (err)
			return err;
	}
	if (is_clean(page)) {
		TAILQ_REMOVE(&csums->clean, page, list);
		TAILQ_INSERT_TAIL(&csums->clean, page, list);
	}
	*out = page;
	return 0;
}

static void mark_dirty(struct csums *csums, struct csum_page *page)
{
	if (page->dirty)
		return;
	if (is_clean(page))
		TAILQ_REMOVE(&csums->clean, page, list);
	page->dirty = true;
	TAILQ_INSERT_TAIL(&csums->dirty, page, list);
	csums->ndirty++;
}

static uint64_t blocks_in_page(const struct lease_extent *run, uint64_t done)
{
	return MIN(run->nblocks - done, CSUMS_PER_PAGE - (run->block + done) % CSUMS_PER_PAGE);
}

int csum_load(struct csums *csums, uint64_t ino, const struct lease_extent *run, uint32_t *crcs)
{
	for (uint64_t done = 0, count; done < run->nblocks; done += count) {
		struct csum_page *page;
		int err;

		count = blocks_in_page(run, done);
		pthread_mutex_lock(&csums->lock);
		err = get_page(csums, run, done, &page);
		if (!err)
			memcpy(crcs + done, &page->entries[(run->block + done) % CSUMS_PER_PAGE],
			       count * sizeof(*crcs));
		pthread_mutex_unlock(&csums->lock);
		if (err)
			return err;
		for (uint64_t i = done; i < done + count; i++)
			crcs[i] ^= csum_mix(ino, run->file_block + i);
	}
	return 0;
}

int csum_store(struct csums *csums, uint64_t ino, const struct lease_extent *run,
	       const uint32_t *crcs)
{
	int err = 0;

	for (uint64_t done = 0, count; done < run->nblocks && !err; done += count) {
		struct csum_page *page;
		bool crowded;

		count = blocks_in_page(run, done);
		pthread_mutex_lock(&csums->lock);
		err = get_page(csums, run, done, &page);
		for (uint64_t i = done; !err && i < done + count; i++)
			page->entries[(run->block + i) % CSUMS_PER_PAGE] =
				crcs[i] ^ csum_mix(ino, run->file_block + i);
		if (!err)
			mark_dirty(csums, page);
		crowded = csums->ndirty > csums->max_pages / 2;
		pthread_mutex_unlock(&csums->lock);
		if (!err && crowded)
			err = csum_write_back(csums);
	}
	return err;
}

int csum_record(struct csums *csums, uint64_t ino, const struct lease_extent *run, const void *data)
{
	uint32_t crcs[CSUMS_PER_PAGE];
	int err = 0;

	for (uint64_t done = 0, count; done < run->nblocks && !err; done += count) {
		struct lease_extent part = { run->file_block + done, run->block + done, 0 };

		part.nblocks = count = blocks_in_page(run, done);
		for (uint64_t i = 0; i < count; i++)
			crcs[i] = crc32c_block(data, done + i, run->nblocks);
		err = csum_store(csums, ino, &part, crcs);
	}
	return err;
}

/* Writes copies of the oldest dirty pages. Those that fail stay cached for good, for readers. */
static int write_pages(struct csums *csums, uint64_t npages, char *buf, struct io_batch *batch)
{
	struct csum_page *pages[WRITE_PAGES];
	int err;

	for (uint64_t i = 0; i < npages; i++) {
		struct csum_page *page = pages[i] = TAILQ_FIRST(&csums->dirty);

		TAILQ_REMOVE(&csums->dirty, page, list);
		csums->ndirty--;
		page->dirty = false;
		page->writing = true;
		memcpy(buf + i * BLOCK_BYTES, page->entries, BLOCK_BYTES);
		io_add(batch, BLOCK_WRITE, page_run(csums, page->link.key, 1),
		       buf + i * BLOCK_BYTES);
	}
	pthread_mutex_unlock(&csums->lock);
	for (uint64_t i = 0; i < npages && !batch->error; i++)
		batch->error =
			volume_crypt(csums->vol, CIPHER_ENCRYPT,
				     page_run(csums, pages[i]->link.key, 1), buf + i * BLOCK_BYTES);
	err = io_run(batch);
	pthread_mutex_lock(&csums->lock);
	for (uint64_t i = 0; i < npages && !err; i++) {
		pages[i]->writing = false;
		if (is_clean(pages[i]))
			TAILQ_INSERT_TAIL(&csums->clean, pages[i], list);
	}
	return err;
}

int csum_write_back_with(struct csums *csums, struct io_batch *batch)
{
	char *buf = aligned_alloc(BLOCK_BYTES, WRITE_PAGES * BLOCK_BYTES);
	int err;

	if (!buf)
		return -ENOMEM;
	pthread_mutex_lock(&csums->write_lock);
	pthread_mutex_lock(&csums->lock);
	for (uint64_t left = csums->ndirty; left && !csums->write_error;) {
		uint64_t npages = MIN(left, WRITE_PAGES);

		csums->write_error = write_pages(csums, npages, buf, batch);
		left -= npages;
	}
	err = csums->write_error;
	pthread_mutex_unlock(&csums->lock);
	pthread_mutex_unlock(&csums->write_lock);
	free(buf);
	return err ?: io_run(batch);
}

int csum_write_back(struct csums *csums)
{
	struct io_batch none;

	io_init(&none, csums->vol);
	return csum_write_back_with(csums, &none);
}

void csum_evict(struct csums *csums, struct run run)
{
	pthread_mutex_lock(&csums->lock);
	for (uint64_t i = run.block / CSUMS_PER_PAGE; i * CSUMS_PER_PAGE < run_end(run); i++) {
		struct csum_page *page = find_page(csums, i);

		if (page && is_clean(page)) {
			TAILQ_REMOVE(&csums->clean, page, list);
			drop_page(csums, page);
		}
	}
	pthread_mutex_unlock(&csums->lock);
}
