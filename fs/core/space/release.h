/* Pins, and the release of freed blocks once no pin covers them. */
#ifndef FS_CORE_SPACE_RELEASE_H
#define FS_CORE_SPACE_RELEASE_H

#include "fs/core/names/hold.h"

/* Keeps an inode, and some of its blocks, from being reused: a read in flight, or a lease. */
struct pin {
	const struct lease_extent *extents; /* one whose block is 0 is a hole */
	size_t nextents;
	lease_stale_fn *stale;
	void *ctx;

	struct live *live;
	LIST_ENTRY(pin) link;
	LIST_ENTRY(pin) suspect_link;
	bool suspect; /* the inode has freed blocks since it was taken */
};

/* The caller has set the pin's `extents`, `nextents`, `stale` and `ctx`. */
int pin_take(struct fs *fs, uint64_t ino, struct pin *pin);
void pin_drop(struct fs *fs, struct pin *pin);
void pin_note_freed(struct fs *fs, uint64_t ino);
void pin_note_changed(struct fs *fs, uint64_t ino);

/* Takes the runs that a commit, now durable, has freed. */
void release_runs(struct fs *fs, struct run_list *runs);
void release_unpinned(struct fs *fs);

/* As space_unclaim(), for blocks that an image may have taken from its host. */
void release_claim(struct fs *fs, struct run run);

/* May wait. Does one batch of what is left to do, and returns false if there was nothing. */
bool release_work(struct fs *fs);

#endif
