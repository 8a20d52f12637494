/* The memory of checksum pages. It comes in slabs, of a huge page where the budget allows: a fault
 * for each small page would cost more than reading it does. */
#include <stdlib.h>

#include "common/huge.h"
#include "fs/core/csum/page.h"

#define BUDGET_SHARE 4 /* one part in this many is the cache's own */
#define MAX_SHARES 3   /* and it grows to this many, while nobody else wants the memory */
#define MIN_SLABS 4    /* in a share */
#define PAGE_COST_BYTES (BLOCK_BYTES + sizeof(struct csum_page))

struct csum_slab {
	struct csum_slab *next; /* older */
	void *blocks;
	struct csum_page pages[];
};

static uint64_t slab_pages(const struct csums *csums)
{
	return MAX(MIN(csums->own_pages / MIN_SLABS, HUGE_PAGE_BYTES / BLOCK_BYTES), 1);
}

static bool may_hold(const struct csums *csums, uint64_t nmore)
{
	const struct budget *budget = &csums->vol->budget;
	uint64_t count = csums->npages + nmore;

	return count <= csums->own_pages ||
	       (count <= MAX_SHARES * csums->own_pages &&
		budget->used_bytes + nmore * PAGE_COST_BYTES <= budget->limit_bytes);
}

/* Its pages are taken in order, so that one request can fill many. */
static void add_slab(struct csums *csums)
{
	uint64_t count = slab_pages(csums);
	struct csum_slab *slab = calloc(1, sizeof(*slab) + count * sizeof(*slab->pages));
	char *blocks = slab ? huge_alloc(count * BLOCK_BYTES) : NULL;

	if (!blocks) {
		free(slab);
		return;
	}
	slab->next = csums->slabs;
	slab->blocks = blocks;
	csums->slabs = slab;
	for (uint64_t i = 0; i < count; i++) {
		slab->pages[i].entries = (uint32_t *)(blocks + i * BLOCK_BYTES);
		TAILQ_INSERT_TAIL(&csums->spare, &slab->pages[i], list);
	}
	csums->npages += count;
	csums->vol->budget.used_bytes += count * PAGE_COST_BYTES;
}

static bool slab_is_busy(const struct csums *csums, const struct csum_slab *slab)
{
	for (const struct csum_page *page = slab->pages; page < slab->pages + slab_pages(csums);
	     page++)
		if (page->read || page->dirty || page->writing)
			return true;
	return false;
}

static void free_slab(struct csum_slab **link)
{
	struct csum_slab *slab = *link;

	*link = slab->next;
	free(slab->blocks);
	free(slab);
}

static void repay(void *borrower)
{
	struct csums *csums = borrower;
	uint64_t count = slab_pages(csums);

	pthread_mutex_lock(&csums->lock);
	for (struct csum_slab **link = &csums->slabs; *link && !may_hold(csums, 0);) {
		if (slab_is_busy(csums, *link)) {
			link = &(*link)->next;
			continue;
		}
		for (struct csum_page *page = (*link)->pages; page < (*link)->pages + count;
		     page++) {
			if (page->cached)
				csum_page_drop(csums, page);
			TAILQ_REMOVE(&csums->spare, page, list);
		}
		free_slab(link);
		csums->npages -= count;
		csums->vol->budget.used_bytes -= count * PAGE_COST_BYTES;
	}
	csums->overdue = !may_hold(csums, 0);
	csums->nrefusals = 0;
	pthread_mutex_unlock(&csums->lock);
}

/* A tree that needs no more memory while half of our share is evicted may be holding nodes that
 * nobody wants. If it does want them, it gets the memory back. */
static void ask_for_room(struct csums *csums)
{
	uint64_t count = slab_pages(csums);

	if (csums->npages + count <= MAX_SHARES * csums->own_pages &&
	    ++csums->nrefusals > csums->own_pages / 2)
		csums->vol->budget.wanted_bytes = count * PAGE_COST_BYTES;
}

int csum_init(struct csums *csums, struct volume *vol)
{
	*csums = (struct csums){
		.vol = vol,
		.own_pages = vol->budget.limit_bytes / BUDGET_SHARE / PAGE_COST_BYTES,
		.write_lock = PTHREAD_MUTEX_INITIALIZER,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.loaded = PTHREAD_COND_INITIALIZER,
	};
	TAILQ_INIT(&csums->spare);
	TAILQ_INIT(&csums->clean);
	TAILQ_INIT(&csums->dirty);
	vol->budget.repay = repay;
	vol->budget.borrower = csums;
	return table_init(&csums->pages);
}

void csum_destroy(struct csums *csums)
{
	table_destroy(&csums->pages, NULL);
	while (csums->slabs)
		free_slab(&csums->slabs);
}

struct csum_page *csum_page_find(const struct csums *csums, uint64_t index)
{
	struct table_link *link = table_find(&csums->pages, index);

	return link ? container_of(link, struct csum_page, link) : NULL;
}

bool csum_pages_fit(const struct csums *csums, uint64_t npages)
{
	uint64_t wanted = csums->pages.count + npages, unit = slab_pages(csums);

	return wanted <= csums->npages ||
	       may_hold(csums, div_round_up(wanted - csums->npages, unit) * unit);
}

struct csum_page *csum_page_add(struct csums *csums, uint64_t index, struct csum_read *read)
{
	struct csum_page *page;

	if (TAILQ_EMPTY(&csums->spare) &&
	    (TAILQ_EMPTY(&csums->clean) || may_hold(csums, slab_pages(csums))))
		add_slab(csums);
	if (TAILQ_EMPTY(&csums->spare) && !TAILQ_EMPTY(&csums->clean)) {
		csum_page_drop(csums, TAILQ_FIRST(&csums->clean));
		ask_for_room(csums);
	}
	page = TAILQ_FIRST(&csums->spare);
	if (!page)
		return NULL;
	TAILQ_REMOVE(&csums->spare, page, list);
	page->read = read;
	page->cached = true;
	table_add(&csums->pages, &page->link, index);
	return page;
}

void csum_page_drop(struct csums *csums, struct csum_page *page)
{
	if (csum_page_is_clean(page))
		TAILQ_REMOVE(&csums->clean, page, list);
	if (page->cached)
		table_remove(&csums->pages, &page->link);
	page->cached = false;
	if (!page->read)
		TAILQ_INSERT_TAIL(&csums->spare, page, list);
}

void csum_evict(struct csums *csums, struct run run)
{
	pthread_mutex_lock(&csums->lock);
	for (uint64_t i = run.block / CSUMS_PER_PAGE; i * CSUMS_PER_PAGE < run_end(run); i++) {
		struct csum_page *page = csum_page_find(csums, i);

		if (page && csum_page_is_clean(page))
			csum_page_drop(csums, page);
	}
	pthread_mutex_unlock(&csums->lock);
}
