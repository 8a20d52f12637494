/* An open file system's state. Not for use outside fs/core, but for fsck and tests.
 *
 * Lock order: fs->lock, csums.write_lock, csums.lock, the owner's. A range lock is waited for with
 * fs->lock dropped, and comes before them all. A function of the parts is called, and returns, with
 * fs->lock held, unless it says otherwise. Those marked "may wait" drop it meanwhile, and so spoil
 * any struct inode or struct item that the caller has.
 *
 * These slow operations keep fs->lock: reading a bitmap, a node that a change first needs halfway,
 * or more than 32 nodes in one lookup; a scrub's reads of headers; the search for a damaged file's
 * name; and fallocate() on an image. */
#ifndef FS_CORE_STATE_H
#define FS_CORE_STATE_H

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "common/util.h"
#include "fs/core/csum/csum.h"
#include "fs/core/data/write_buffer.h"
#include "fs/core/tree/btree.h"

/* A file that is being written, and the blocks that are set aside for it. */
struct placement {
	uint64_t ino; /* 0 if the entry is free */
	uint64_t last_used;
	uint64_t ntaken;
	struct run window; /* claimed; when it is empty, its block is where the next should start */
};

#define MAX_PLACEMENTS 256

struct fs {
	/* Constant once open, or with locks of their own. */
	struct fs_options options;
	struct volume vol;
	struct csums csums;
	uint8_t hash_seed[16];
	pthread_t threads[2];
	unsigned nthreads;

	pthread_mutex_t invalidate_lock; /* guards these two and their calls; comes before `lock` */
	fs_invalidate_fn *invalidate;
	void *invalidate_ctx;

	atomic_uint nwaiting;  /* in fs_lock() */
	atomic_uint nadmitted; /* from there */

	/* Guards the rest. The only I/O under it is a few metadata reads, and that on the headers.
	 */
	pthread_mutex_t lock;
	pthread_cond_t wake;     /* the worker has something to do */
	pthread_cond_t progress; /* a commit, wide step, discard or unlinked inode has ended */
	pthread_cond_t range_unlocked;
	bool started;
	bool stays_read_only; /* fs_allow_writes() has failed partway */
	bool stopping;
	bool failed;
	uint64_t torn_ino; /* an inode that a failure left half changed */

	struct space space;
	struct btree tree;
	struct write_buffer write_buffer;
	struct table holds;
	uint64_t nunlinked; /* inodes that only their holds keep alive */
	struct table lives;
	uint64_t next_ino;
	uint64_t ninodes;

	uint64_t nsteps;
	uint64_t wide_ino;   /* the file of a wide step that is under way; or 0. See txn.h */
	struct fetch *fetch; /* while fetching() evaluates its lookups */
	bool committing;
	uint64_t commit_due_ns; /* 0 while nothing has changed */
	uint64_t quiet_due_ns;  /* likewise; each change puts it off */
	struct disk_record *next_record;

	struct interval *kept;    /* freed blocks under pins */
	struct kept *unpinned;    /* those of them whose pins have been dropped */
	struct run_list discards; /* freed and committed, and waiting for a discard */
	unsigned ndiscarding;
	struct run untrimmed; /* where free blocks are still to be discarded, in the background */

	uint64_t ntables_backed; /* groups; see backing.h */
	bool host_was_full;

	uint64_t orphan_cursor; /* the first orphan that may need work, or 0 */

	struct placement placements[MAX_PLACEMENTS];
	uint64_t placement_clock;
	uint64_t nwindow_blocks;
};

static inline void fs_lock(struct fs *fs)
{
	if (!pthread_mutex_trylock(&fs->lock))
		return;
	fs->nwaiting++;
	pthread_mutex_lock(&fs->lock);
	fs->nwaiting--;
	fs->nadmitted++;
}

static inline void fs_unlock(struct fs *fs)
{
	pthread_mutex_unlock(&fs->lock);
}

/* May wait. */
static inline void fs_await_wide_step(struct fs *fs)
{
	while (fs->wide_ino)
		pthread_cond_wait(&fs->progress, &fs->lock);
}

/* May wait. The mutex is not fair, so this stays away until a waiter, if there is one, has had it.
 */
static inline void fs_yield(struct fs *fs)
{
	unsigned nadmitted = fs->nadmitted;

	fs_unlock(fs);
	do
		sched_yield();
	while (fs->nwaiting && fs->nadmitted == nadmitted);
	fs_lock(fs);
}

#define FS_LOOKUPS_PER_TURN 64

/* May wait. A long walk of the tree calls it after each lookup, with their count. */
static inline void fs_give_way(struct fs *fs, uint64_t nlookups)
{
	if (nlookups % FS_LOOKUPS_PER_TURN == 0 && fs->nwaiting)
		fs_yield(fs);
}

#endif
