/* The table of data checksums, and its cache. Thread-safe, and needs no other lock.
 *
 * Each call takes a run of one file's blocks, and CRCs that are the plain crc32c() of each. */
#ifndef FS_CORE_CSUM_CSUM_H
#define FS_CORE_CSUM_CSUM_H

#include <pthread.h>
#include <sys/queue.h>

#include "fs/core/table.h"
#include "fs/core/volume/volume.h"

#define CSUM_RECENT_READS 8 /* a miss where one of them ended is taken for a scan's */

TAILQ_HEAD(csum_list, csum_page);

struct csums {
	struct volume *vol;
	uint64_t own_pages; /* its share of the budget; it may borrow more */
	/* Held across writes, so that a page has one in flight at most. */
	pthread_mutex_t write_lock;

	pthread_mutex_t lock; /* guards the rest; never held across I/O */
	pthread_cond_t loaded;
	struct csum_slab *slabs;
	uint64_t npages; /* in them */
	struct table pages;
	struct csum_list spare;
	struct csum_list clean; /* least recently used first */
	struct csum_list dirty; /* oldest first */
	uint64_t ndirty;
	uint64_t nprefetching;
	uint64_t nreads;
	uint64_t read_ends[CSUM_RECENT_READS]; /* the page after each of the latest reads */
	uint64_t nrefusals; /* pages evicted for want of budget, since the tree last needed more */
	bool overdue;       /* it could not repay; writing the dirty pages may let it */
	int write_error;
	bool read_failed; /* from then on, only the pages that are asked for are read */
};

int csum_init(struct csums *csums, struct volume *vol);
void csum_destroy(struct csums *csums);

int csum_load(struct csums *csums, uint64_t ino, const struct lease_extent *run, uint32_t *crcs);

/* Starts reading, on `queue`, the pages that a load of `run` would miss. It is only advice: a load
 * that comes before they do reads them itself. The queue must be drained before csum_destroy(). */
void csum_prefetch(struct csums *csums, struct block_queue *queue, struct run run);

/* Whether one of those pages is still on its way, on that queue. */
bool csum_is_coming(struct csums *csums, const struct block_queue *queue, struct run run);

/* Only for blocks that nothing can be reading. csum_record() computes the CRCs from `data`. */
int csum_store(struct csums *csums, uint64_t ino, const struct lease_extent *run,
	       const uint32_t *crcs);
int csum_record(struct csums *csums, uint64_t ino, const struct lease_extent *run,
		const void *data);

/* Writes every entry stored so far. Once it has failed, it always does. */
int csum_write_back(struct csums *csums);

/* The same, and runs `batch` in one round trip with it. */
int csum_write_back_with(struct csums *csums, struct io_batch *batch);

/* Drops the clean pages that cover `run`, so that the next load comes from disk. */
void csum_evict(struct csums *csums, struct run run);

#endif
