/* Work that outlasts a call: reclaiming unlinked inodes, and finishing truncates. */
#ifndef FS_CORE_NAMES_ORPHAN_H
#define FS_CORE_NAMES_ORPHAN_H

#include "fs/core/names/inode.h"

static inline struct key orphan_key(uint64_t ino)
{
	return (struct key){ 0, ITEM_ORPHAN, ino };
}

int orphan_add(struct fs *fs, uint64_t ino);
int orphan_remove(struct fs *fs, uint64_t ino);

/* For an inode with no name and no user: reclaims a little now, and the worker does the rest. */
void orphan_release(struct fs *fs, uint64_t ino);

/* May wait. Does one batch; call it while fs->orphan_cursor is not 0. */
void orphan_work(struct fs *fs);

/* One step of a pending truncate. Returns 1 if there is more to do. */
int truncate_step(struct fs *fs, struct inode *inode);

#endif
