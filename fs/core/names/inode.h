/* Loading and storing inodes. */
#ifndef FS_CORE_NAMES_INODE_H
#define FS_CORE_NAMES_INODE_H

#include "fs/core/state.h"

/* A copy of an inode item. The tree is the only cache of attributes. */
struct inode {
	uint64_t ino;
	struct disk_inode disk;
};

static inline struct key inode_key(uint64_t ino)
{
	return (struct key){ ino, ITEM_INODE, 0 };
}

struct disk_time inode_now(void);

/* inode_read() also finds an orphan that is being reclaimed. */
int inode_read(struct fs *fs, uint64_t ino, struct inode *out);
int inode_load(struct fs *fs, uint64_t ino, struct inode *out);
int inode_load_file(struct fs *fs, uint64_t ino, struct inode *out);
int inode_store(struct fs *fs, struct inode *inode);

/* Sets mtime and ctime, and stores. */
int inode_touch(struct fs *fs, struct inode *inode);
void inode_drop_set_ids(struct disk_inode *disk);
void inode_stat(const struct inode *inode, struct stat *st);

#endif
