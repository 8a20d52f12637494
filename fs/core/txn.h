/* Steps: changes that a commit sees whole or not at all. */
#ifndef FS_CORE_TXN_H
#define FS_CORE_TXN_H

#include "fs/core/tree/fetch.h"

struct inode;

/* How far into the reserve a step may reach. */
enum txn_kind {
	TXN_GROW,
	TXN_ADJUST, /* it may add an item or two, but should work on a full volume */
	TXN_PUNCH,  /* the same, and it must work after those have used their share up */
	TXN_SHRINK,
};

/* May wait. After it, and until the lock is dropped, there is room for one step: changes to a few
 * leaves, and `ndata` data blocks. A commit sees all of a step or none. */
int txn_begin(struct fs *fs, enum txn_kind kind, uint64_t ndata);

/* The same, for a TXN_ADJUST step that may also touch `nitems` extents, which are neighbours but
 * for `njumps` moves to another leaf. */
int txn_begin_wide(struct fs *fs, uint64_t nitems, uint64_t njumps);

/* A wide step calls this after each change to its file, with their count, and the second at its
 * end. It drops the lock now and then, but only for readers of other inodes: steps, commits and
 * trims wait until the end, and so does a fetching() that loads this one. */
int txn_give_way(struct fs *fs, struct inode *inode, uint64_t nchanges);
void txn_end_wide(struct fs *fs);

/* Whether txn_begin() would succeed at once. */
bool txn_ready(struct fs *fs, enum txn_kind kind, uint64_t ndata);
uint64_t txn_data_room(struct fs *fs, enum txn_kind kind);

/* How much of that room is spare blocks: at least one, after a txn_begin() for data on an image. */
uint64_t txn_spare_room(struct fs *fs, enum txn_kind kind);

/* May wait. Begins a step with no data, and does its first `lookups` as fetching() would. */
#define txn_begin_fetching(fs, kind, lookups)                                                      \
	__extension__({                                                                            \
		int err_;                                                                          \
		do                                                                                 \
			err_ = txn_begin(fs, kind, 0) ?: fetching(fs, lookups);                    \
		while (!err_ && !txn_ready(fs, kind, 0));                                          \
		err_;                                                                              \
	})

/* Before closing: releases what was set aside for steps to come, so that an image shrinks. */
void txn_give_back(struct fs *fs);

/* If `err` is not 0, a step can't be finished or a commit has failed: stops all later commits, and
 * returns -EIO. txn_put() and txn_delete() do that themselves. */
int txn_check(struct fs *fs, int err);
int txn_put(struct fs *fs, struct key key, const void *value, size_t len_bytes);
int txn_delete(struct fs *fs, struct key key);

#endif
