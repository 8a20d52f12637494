/* Pins, and the release of freed blocks once no pin covers them. */
#ifndef FS_CORE_SPACE_RELEASE_H
#define FS_CORE_SPACE_RELEASE_H

#include "fs/core/names/hold.h"

/* Keeps an inode, and some of its blocks, from being reused: a read in flight, or a lease. */
struct pin {
	struct interval range; /* the blocks of the file that it is about; may be empty */
	const struct lease_extent *extents; /* sorted; one whose block is 0 is a hole */
	size_t nextents;
	lease_stale_fn *stale;
	void *ctx;

	struct live *live;
	struct kept *kept, *last_kept; /* those of its blocks that have been freed */
};

/* The caller has set the fields up to `ctx`, and zeroed the rest. */
int pin_take(struct fs *fs, uint64_t ino, struct pin *pin);
void pin_drop(struct fs *fs, struct pin *pin);

/* After an error the freeing must never be committed. */
int pin_note_freed(struct fs *fs, uint64_t ino, struct lease_extent freed);

/* Blocks [first, end) of the file have changed. A new size changes all from the smaller one on. */
void pin_note_changed(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end);

/* Takes the runs that a commit, now durable, has freed. */
void release_runs(struct fs *fs, struct run_list *runs);

/* May wait. Finishes the release of what dropped pins had kept. */
void release_unpinned(struct fs *fs);
void release_destroy(struct fs *fs);

/* As space_unclaim(), for blocks that an image may have taken from its host. */
void release_claim(struct fs *fs, struct run run);

/* May wait. Does one batch of what is left to do, and returns false if there was nothing. */
bool release_work(struct fs *fs);

#endif
