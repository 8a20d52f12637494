/* A file's extents. Each is keyed by its last block, so one forward search finds the extent that
 * holds a block, or else the next. */
#include "fs/core/data/extent.h"
#include "fs/core/space/release.h"
#include "fs/core/txn.h"

static struct key key_of(uint64_t ino, const struct extent *extent)
{
	return (struct key){ ino, ITEM_EXTENT, extent_end(extent) - 1 };
}

struct extent extent_from_item(const struct item *item)
{
	const struct disk_extent *disk = item->value;

	return (struct extent){
		.file_block = item->key.offset + 1 - disk->nblocks,
		.block = disk->block,
		.nblocks = disk->nblocks,
		.unwritten = disk->flags & EXTENT_UNWRITTEN,
	};
}

static struct extent cut(struct extent extent, uint64_t first, uint64_t end)
{
	first = MAX(first, extent.file_block);
	end = MIN(end, extent_end(&extent));
	return (struct extent){ first, extent.block + first - extent.file_block, end - first,
				extent.unwritten };
}

/* The first whole extent that has blocks in [first, end). */
static int find(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct extent *out)
{
	struct item item;
	int err = first < end
			  ? btree_seek(&fs->tree, (struct key){ ino, ITEM_EXTENT, first }, &item)
			  : -ENOENT;

	if (err)
		return err;
	if (item.key.ino != ino || item.key.type != ITEM_EXTENT)
		return -ENOENT;
	*out = extent_from_item(&item);
	return out->file_block < end ? 0 : -ENOENT;
}

int extent_next(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct extent *out)
{
	int err = find(fs, ino, first, end, out);

	if (!err)
		*out = cut(*out, first, end);
	return err;
}

int extent_map(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct extent *out)
{
	int err = extent_next(fs, ino, first, end, out);

	if (err && err != -ENOENT)
		return err;
	if (err || out->file_block > first)
		*out = (struct extent){ .file_block = first,
					.nblocks = (err ? end : out->file_block) - first };
	return 0;
}

/* An error about the extent is left for whoever needs it. */
static int load_file_at(struct fs *fs, uint64_t ino, uint64_t file_block, struct inode *out)
{
	struct extent extent;
	int err = inode_load_file(fs, ino, out);

	if (!err)
		find(fs, ino, file_block, file_block + 1, &extent);
	return err;
}

int extent_fetch_file(struct fs *fs, uint64_t ino, uint64_t file_block, struct inode *out)
{
	return fetching(fs, load_file_at(fs, ino, file_block, out));
}

static int put(struct fs *fs, uint64_t ino, struct extent extent)
{
	struct disk_extent disk = { extent.block, extent.nblocks,
				    extent.unwritten ? EXTENT_UNWRITTEN : 0 };

	return txn_put(fs, key_of(ino, &extent), &disk, sizeof(disk));
}

/* Leaves of `old` only what lies outside `to`. */
static int carve(struct fs *fs, uint64_t ino, const struct extent *old, const struct extent *to)
{
	int err;

	if (extent_end(old) > extent_end(to))
		err = put(fs, ino, cut(*old, extent_end(to), UINT64_MAX));
	else
		err = txn_delete(fs, key_of(ino, old));
	if (!err && old->file_block < to->file_block)
		err = put(fs, ino, cut(*old, 0, to->file_block));
	return err;
}

static bool join(struct extent *into, struct extent left, struct extent right)
{
	if (extent_end(&left) != right.file_block || left.block + left.nblocks != right.block ||
	    left.unwritten != right.unwritten || left.nblocks + right.nblocks > UINT32_MAX)
		return false;
	*into = left;
	into->nblocks += right.nblocks;
	return true;
}

/* A neighbour that can't be read is just not joined. */
static int insert(struct fs *fs, uint64_t ino, struct extent extent)
{
	uint64_t first = extent.file_block, end = extent_end(&extent);
	struct extent other;
	int err = 0;

	if (first && !find(fs, ino, first - 1, first, &other) && join(&extent, other, extent))
		err = txn_delete(fs, key_of(ino, &other));
	if (!err && !find(fs, ino, end, end + 1, &other))
		join(&extent, extent, other); /* it takes over the key of `other` */
	return err ?: put(fs, ino, extent);
}

static int replace(struct fs *fs, struct inode *inode, const struct extent *old,
		   const struct extent *to)
{
	uint64_t old_block = old ? cut(*old, to->file_block, UINT64_MAX).block : 0;
	int err = old ? carve(fs, inode->ino, old, to) : 0;

	if (!err && old_block && old_block != to->block) {
		err = pin_note_freed(
			fs, inode->ino,
			(struct lease_extent){ to->file_block, old_block, to->nblocks });
		inode->disk.nblocks -= MIN(inode->disk.nblocks, to->nblocks);
		err = err ?: space_free(&fs->space, (struct run){ old_block, to->nblocks });
	}
	if (err || !to->block)
		return err;
	if (old_block != to->block) {
		space_use(&fs->space, (struct run){ to->block, to->nblocks });
		inode->disk.nblocks += to->nblocks;
	}
	return insert(fs, inode->ino, *to);
}

/* Extents overlap only in a hostile image, where carving one could overwrite another's key. */
static int check_alone(struct fs *fs, uint64_t ino, const struct extent *old,
		       const struct extent *to)
{
	struct extent first = *old;
	int err = 0;

	if (old->file_block < to->file_block)
		err = find(fs, ino, old->file_block, to->file_block, &first);
	if (!err && extent_end(&first) == extent_end(old) && extent_end(old) >= extent_end(to))
		return 0;
	return -EIO;
}

int extent_replace(struct fs *fs, struct inode *inode, const struct extent *to)
{
	struct extent old;
	int err = find(fs, inode->ino, to->file_block, to->file_block + 1, &old);

	fs->vol.data_generation = fs->tree.generation;
	if (err == -ENOENT)
		err = replace(fs, inode, NULL, to);
	else if (!err)
		err = check_alone(fs, inode->ino, &old, to) ?: replace(fs, inode, &old, to);
	if (err)
		fs->torn_ino = inode->ino; /* or a lost extent would read as zeros */
	return txn_check(fs, err);
}

int extent_remove_next(struct fs *fs, struct inode *inode, uint64_t *first, uint64_t end)
{
	struct extent extent;
	int err = extent_next(fs, inode->ino, *first, end, &extent);

	if (err)
		return err == -ENOENT ? 0 : err;
	extent.block = 0;
	extent.nblocks = MIN(extent.nblocks, GROUP_BLOCKS);
	*first = extent_end(&extent);
	return extent_replace(fs, inode, &extent) ?: 1;
}
