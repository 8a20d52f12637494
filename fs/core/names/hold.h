/* Holds. An inode with no name lives while it has one. */
#ifndef FS_CORE_NAMES_HOLD_H
#define FS_CORE_NAMES_HOLD_H

#include "fs/core/intervals.h"
#include "fs/core/state.h"

/* A file with operations or pins. It exists only while it has some, and holds its inode once. */
struct live {
	struct table_link link; /* keyed by inode number */
	uint32_t nusers;        /* file operations and pins */
	struct file_op *ops;    /* oldest first */
	struct interval *pins;
	uint64_t nchanges; /* of its contents or its extents */
};

int hold_take(struct fs *fs, uint64_t ino);
uint32_t hold_count(const struct fs *fs, uint64_t ino);

/* Those of them that are for fs_forget() to drop. */
uint32_t hold_count_references(struct fs *fs, uint64_t ino);

/* Both are for an inode with holds. Dropping an unlinked one's last changes the tree. */
void hold_set_unlinked(struct fs *fs, uint64_t ino, bool unlinked);
void hold_drop(struct fs *fs, uint64_t ino, uint32_t count);

/* Lists the inodes with holds, for free(). NULL if there is no memory. */
uint64_t *hold_list(const struct fs *fs, size_t *count);

/* For table_clear(). */
void hold_free_group(struct table_link *link);

struct live *live_find(struct fs *fs, uint64_t ino);

/* Finds or makes one, and counts a user. Dropping the last drops its hold. */
int live_take(struct fs *fs, uint64_t ino, struct live **out);
void live_drop(struct fs *fs, struct live *live);

#endif
