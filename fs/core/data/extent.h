/* The map from a file's blocks to the volume's. */
#ifndef FS_CORE_DATA_EXTENT_H
#define FS_CORE_DATA_EXTENT_H

#include "fs/core/names/inode.h"

struct extent {
	uint64_t file_block;
	uint64_t block; /* 0 for a hole */
	uint64_t nblocks;
	bool unwritten;
};

static inline bool extent_has_data(const struct extent *extent)
{
	return extent->block && !extent->unwritten;
}

static inline uint64_t extent_end(const struct extent *extent)
{
	return extent->file_block + extent->nblocks;
}

static inline struct lease_extent extent_run(const struct extent *extent)
{
	return (struct lease_extent){ extent->file_block, extent->block, extent->nblocks };
}

struct extent extent_from_item(const struct item *item);

/* The first extent that has blocks in [first, end), cut to that range; or -ENOENT. */
int extent_next(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct extent *out);

/* The extent or hole at `first`, cut to the same range. */
int extent_map(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct extent *out);

/* May wait. As inode_load_file(), and brings the extent at `file_block` into the cache. */
int extent_fetch_file(struct fs *fs, uint64_t ino, uint64_t file_block, struct inode *out);

/* Maps a range that lies within one extent or hole to blocks that are claimed, to the ones that it
 * has already, or to nothing. Updates inode->disk.nblocks; the caller stores the inode. */
int extent_replace(struct fs *fs, struct inode *inode, const struct extent *to);

/* Removes up to one group's worth of the first extent in [*first, end), and moves *first past it.
 * Returns 1, or 0 if there was none. The caller stores the inode. */
int extent_remove_next(struct fs *fs, struct inode *inode, uint64_t *first, uint64_t end);

#endif
