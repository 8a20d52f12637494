/* Names in directories, and the paths that they form. */
#ifndef FS_CORE_NAMES_DIR_H
#define FS_CORE_NAMES_DIR_H

#include "fs/core/names/inode.h"

static inline uint64_t dirent_ino(const struct item *item)
{
	return ((const struct disk_dirent *)item->value)->ino;
}

/* The first of the NAME_SLOTS offsets that a name may have. `type` is ITEM_DIRENT or ITEM_XATTR. */
uint64_t name_hash(const struct fs *fs, uint16_t type, const char *name, size_t len_bytes);

/* Finds a name's item. With -ENOENT, out->key is a free place for it, or has offset 0. */
int name_find(struct fs *fs, uint64_t ino, uint16_t type, const char *name, struct item *out);

/* A name in a directory, whether or not it exists. */
struct entry {
	const char *name;
	struct key key;
	bool exists;
	struct inode inode;
};

/* -ENOTDIR for other kinds. */
int dir_load(struct fs *fs, uint64_t ino, struct inode *out);
int dir_find(struct fs *fs, const struct inode *dir, const char *name, struct entry *out);

/* 0 if the entry's name could be added to `dir`. */
int dir_check_free(const struct inode *dir, const struct entry *entry);

/* 0, or -ENOTEMPTY. */
int dir_check_empty(struct fs *fs, uint64_t ino);

/* Points the entry at `inode`, and stores that with a new ctime. The caller stores `dir`. */
int dir_set(struct fs *fs, const struct entry *entry, struct inode *inode);

/* For an inode that has just lost a name in `dir`. The caller stores `dir`, and then, last, calls
 * namei_settle(). */
int namei_drop_link(struct fs *fs, struct inode *dir, struct inode *inode);
void namei_settle(struct fs *fs, const struct inode *inode);

/* As fs_inode_path(), but gives up on a file whose newest name is gone. */
char *path_quick(struct fs *fs, uint64_t ino, char *out, size_t out_bytes);

#endif
