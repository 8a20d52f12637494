/* Gathered writes: blocks that have their place in a file and on disk, but are still in memory.
 * Between gather_init() and gather_destroy(), all but gather_worker() need fs->lock held. */
#ifndef FS_CORE_GATHER_H
#define FS_CORE_GATHER_H

#include <pthread.h>
#include <stdbool.h>

#include "fs/core/lease.h"
#include "fs/core/table.h"

struct gather_slot {
	struct table_link link; /* keyed by block */
	uint64_t ino;
	uint64_t file_block;
};

struct gather_batch {
	char *data;
	struct gather_slot *slots;
	struct table index;
	size_t count;
	size_t nfrozen; /* slots that a commit or a lease has seen, and that may not change */
};

/* Batches are numbered. One fills while the one before it drains. */
struct gather {
	struct gather_batch batches[2];
	size_t capacity; /* of each */
	uint64_t filling;
	uint64_t ndrained;
	bool draining;
	bool failed; /* the batch stays, so that reads still see it */
	pthread_cond_t sealed, drained;
};

int gather_init(struct fs *fs);
void gather_destroy(struct gather *gather);

bool gather_is_empty(const struct gather *gather);
size_t gather_room(const struct gather *gather);

/* Whether that many blocks can be added with no wait. */
bool gather_takes(const struct gather *gather, uint64_t nblocks);

/* May wait, until there is room. */
int gather_make_room(struct fs *fs);
void gather_add(struct gather *gather, uint64_t ino, const struct lease_extent *run,
		const void *data);

/* The block's bytes, or NULL. gather_find_mutable() finds only what may still be changed. */
const void *gather_find(const struct gather *gather, uint64_t block);
void *gather_find_mutable(struct gather *gather, uint64_t block);

/* Fixes what has been gathered so far, and returns a mark for gather_drain(). */
uint64_t gather_freeze(struct gather *gather);

/* May wait, until all before the mark is written and has its checksums in the table. */
int gather_drain(struct fs *fs, uint64_t mark);

/* The thread that drains full batches. */
void *gather_worker(void *arg);

#endif
