/* Buffered writes: blocks that have their place in a file and on disk, but are still in memory.
 * Between write_buffer_init() and write_buffer_destroy(), all but write_buffer_worker() need
 * fs->lock held. */
#ifndef FS_CORE_DATA_WRITE_BUFFER_H
#define FS_CORE_DATA_WRITE_BUFFER_H

#include <pthread.h>
#include <stdbool.h>

#include "fs/core/data/lease.h"
#include "fs/core/table.h"

struct write_buffer_slot {
	struct table_link link; /* keyed by block */
	uint64_t ino;
	uint64_t file_block;
	const char *data; /* in the batch, or for the time of a loan in its writer's memory */
};

struct write_buffer_batch {
	char *data;
	struct write_buffer_slot *slots;
	struct table index;
	size_t count;
	size_t nfrozen;  /* slots that a commit or a lease has seen, and that may not change */
	unsigned nloans; /* it does not drain while it has any */
};

/* Blocks that count as buffered while they are still in their writer's memory. So the writer can be
 * answered before the copy, and the copy needs no lock. */
struct write_buffer_loan {
	struct write_buffer_batch *batch; /* NULL if there is no loan */
	size_t first, count;              /* slots */
	const char *data;
};

/* Batches are numbered. One fills while the one before it drains. */
struct write_buffer {
	struct write_buffer_batch batches[2];
	size_t capacity; /* of each */
	uint64_t filling;
	uint64_t ndrained;
	bool draining;
	bool failed; /* the batch stays, so that reads still see it */
	pthread_cond_t sealed;
	pthread_cond_t drained; /* or the batch that drains has had its last loan repaid */
};

int write_buffer_init(struct fs *fs);
void write_buffer_destroy(struct write_buffer *buffer);

bool write_buffer_is_empty(const struct write_buffer *buffer);
size_t write_buffer_room(const struct write_buffer *buffer);

/* Whether that many blocks can be added with no wait. */
bool write_buffer_takes(const struct write_buffer *buffer, uint64_t nblocks);

/* May wait, until there is room. */
int write_buffer_make_room(struct fs *fs);
void write_buffer_add(struct write_buffer *buffer, uint64_t ino, const struct lease_extent *run,
		      const void *data);

/* The same, but it copies nothing. The caller keeps the blocks' range locked, and calls
 * write_buffer_copy() with no lock, and then write_buffer_repay(), before it waits for anything. */
struct write_buffer_loan write_buffer_borrow(struct write_buffer *buffer, uint64_t ino,
					     const struct lease_extent *run, const void *data);
void write_buffer_copy(const struct write_buffer_loan *loan);
void write_buffer_repay(struct write_buffer *buffer, const struct write_buffer_loan *loan);

/* The block's bytes, or NULL. write_buffer_find_mutable() finds only what may still be changed. */
const void *write_buffer_find(const struct write_buffer *buffer, uint64_t block);
void *write_buffer_find_mutable(struct write_buffer *buffer, uint64_t block);

/* Fixes what has been buffered so far, and returns a mark for write_buffer_drain(). */
uint64_t write_buffer_freeze(struct write_buffer *buffer);

/* May wait, until all before the mark is written and has its checksums in the table. */
int write_buffer_drain(struct fs *fs, uint64_t mark);

/* The thread that drains full batches. */
void *write_buffer_worker(void *arg);

#endif
