/* The checksum table. It is updated in place: a live block's entry never changes, so a torn write
 * of a page can hurt only entries that nothing refers to yet. That holds under XTS too, where
 * every 16 bytes are encrypted by themselves, and always alike at one place. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "common/util.h"
#include "fs/core/csum/page.h"

#define WRITE_PAGES 64

static void mark_dirty(struct csums *csums, struct csum_page *page)
{
	if (page->dirty)
		return;
	if (csum_page_is_clean(page))
		TAILQ_REMOVE(&csums->clean, page, list);
	page->dirty = true;
	TAILQ_INSERT_TAIL(&csums->dirty, page, list);
	csums->ndirty++;
}

static struct run rest_of(const struct lease_extent *run, uint64_t done)
{
	return (struct run){ run->block + done, run->nblocks - done };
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
		err = csum_page_get(csums, rest_of(run, done), &page);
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
		err = csum_page_get(csums, rest_of(run, done), &page);
		for (uint64_t i = done; !err && i < done + count; i++)
			page->entries[(run->block + i) % CSUMS_PER_PAGE] =
				crcs[i] ^ csum_mix(ino, run->file_block + i);
		if (!err)
			mark_dirty(csums, page);
		crowded = csums->ndirty > csums->own_pages / 2 || csums->overdue;
		csums->overdue = false;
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

static struct run page_run(const struct csums *csums, const struct csum_page *page)
{
	return (struct run){ volume_csum_block(csums->vol, page->link.key * CSUMS_PER_PAGE), 1 };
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
		io_add(batch, BLOCK_WRITE, page_run(csums, page), buf + i * BLOCK_BYTES);
	}
	pthread_mutex_unlock(&csums->lock);
	for (uint64_t i = 0; i < npages && !batch->error; i++)
		batch->error = volume_crypt(csums->vol, CIPHER_ENCRYPT, page_run(csums, pages[i]),
					    buf + i * BLOCK_BYTES);
	err = io_run(batch);
	pthread_mutex_lock(&csums->lock);
	for (uint64_t i = 0; i < npages && !err; i++) {
		pages[i]->writing = false;
		if (csum_page_is_clean(pages[i]))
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
