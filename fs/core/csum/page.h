/* A cached page of the checksum table. Everything here needs csums->lock. */
#ifndef FS_CORE_CSUM_PAGE_H
#define FS_CORE_CSUM_PAGE_H

#include "fs/core/csum/csum.h"

struct csum_read;

/* One that is being read, or is writing and not dirty again, is on no list. */
struct csum_page {
	struct table_link link; /* keyed by block / CSUMS_PER_PAGE */
	TAILQ_ENTRY(csum_page) list;
	struct csum_read *read; /* that is filling it, or NULL */
	bool cached;            /* it is in the table */
	bool dirty, writing;
	uint32_t *entries; /* a block that a device can fill */
};

static inline bool csum_page_is_clean(const struct csum_page *page)
{
	return page->cached && !page->read && !page->dirty && !page->writing;
}

/* ---- cache.c ---- */

struct csum_page *csum_page_find(const struct csums *csums, uint64_t index);

/* Whether so many more would evict none. */
bool csum_pages_fit(const struct csums *csums, uint64_t npages);

/* Adds a page for `read` to fill. NULL when out of memory. */
struct csum_page *csum_page_add(struct csums *csums, uint64_t index, struct csum_read *read);

/* Takes a page out of the table, if it is there. One that is being read is freed only by a second
 * call, after its read has let go of it. */
void csum_page_drop(struct csums *csums, struct csum_page *page);

/* ---- read.c ---- */

/* Finds the page that has the entry of `run`'s first block. It may drop the lock meanwhile. */
int csum_page_get(struct csums *csums, struct run run, struct csum_page **out);

#endif
