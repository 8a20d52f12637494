/* Changing which blocks a file has, with no new data: truncate and fallocate. */
#include <fcntl.h>

#include "fs/core/names/orphan.h"
#include "fs/core/space/placement.h"
#include "fs/core/space/release.h"

static int begin_step(struct fs *fs, uint64_t ino, enum txn_kind kind, uint64_t ndata,
		      struct inode *inode)
{
	return txn_begin(fs, kind, ndata) ?: inode_load(fs, ino, inode);
}

int file_finish_truncate(struct fs *fs, uint64_t ino)
{
	struct inode inode;
	int err = inode_load(fs, ino, &inode);

	while (!err && (inode.disk.flags & INODE_TRUNCATING)) {
		err = begin_step(fs, ino, TXN_SHRINK, 0, &inode);
		if (!err && (inode.disk.flags & INODE_TRUNCATING))
			err = truncate_step(fs, &inode);
		err = MIN(err, 0);
	}
	return err;
}

/* The zeroed tail, the new size and the note of what is left to do are all one step. */
static int set_size(struct file_op *op, uint64_t size_bytes)
{
	uint64_t end = div_round_up(size_bytes, BLOCK_BYTES), tail_bytes = 0;
	struct fs *fs = op->fs;
	struct extent extent;
	struct inode inode;
	int err = inode_load(fs, op->ino, &inode), beyond;

	if (err)
		return err;
	beyond = size_bytes > inode.disk.size_bytes
			 ? -ENOENT
			 : extent_next(fs, op->ino, end, MAX_FILE_BLOCKS, &extent);
	if (beyond && beyond != -ENOENT)
		return beyond;
	if (size_bytes < inode.disk.size_bytes)
		tail_bytes = end * BLOCK_BYTES - size_bytes;
	err = file_zero_part(op, size_bytes, tail_bytes, TXN_SHRINK);
	err = err ?: inode_load(fs, op->ino, &inode);
	if (err)
		return err;
	if (size_bytes != inode.disk.size_bytes)
		pin_note_changed(fs, op->ino, MIN(size_bytes, inode.disk.size_bytes) / BLOCK_BYTES,
				 UINT64_MAX);
	inode.disk.size_bytes = size_bytes;
	if (!beyond) {
		inode.disk.flags |= INODE_TRUNCATING;
		placement_end(fs, op->ino);
		err = orphan_add(fs, op->ino);
	}
	return err ?: inode_touch(fs, &inode);
}

int file_truncate(struct fs *fs, uint64_t ino, uint64_t size_bytes)
{
	struct file_op op;
	int err = file_begin(fs, ino, size_bytes / BLOCK_BYTES, UINT64_MAX, &op);

	if (err)
		return err;
	err = set_size(&op, size_bytes) ?: file_finish_truncate(fs, ino);
	file_end(&op);
	return err;
}

/* Only a hole within one extent adds an item, and a large one frees more than that can cost. */
static enum txn_kind removal_kind(struct file_op *op, uint64_t first, uint64_t end)
{
	struct fs *fs = op->fs;
	struct extent around;

	if (fs->space.meta == fs->space.data && end - first >= 2 * btree_path_blocks(&fs->tree))
		return TXN_SHRINK;
	if (!first || extent_next(fs, op->ino, first - 1, end + 1, &around))
		return TXN_SHRINK;
	return around.nblocks == end - first + 2 ? TXN_PUNCH : TXN_SHRINK;
}

static int remove_blocks(struct file_op *op, uint64_t first, uint64_t end)
{
	struct inode inode;
	int more = first < end;

	while (more > 0) {
		uint64_t from = first;

		more = begin_step(op->fs, op->ino, removal_kind(op, first, end), 0, &inode);
		more = more ?: extent_remove_next(op->fs, &inode, &first, end);
		if (more > 0)
			more = file_changed(op->fs, &inode, from, first, 0) ?: 1;
	}
	return more;
}

/* The whole blocks go first, since they make room for the copies of the ragged ends. */
static int punch(struct file_op *op, uint64_t off_bytes, uint64_t end_bytes)
{
	uint64_t head_end = MIN(round_up(off_bytes, BLOCK_BYTES), end_bytes);
	uint64_t tail_start = MAX(round_down(end_bytes, BLOCK_BYTES), head_end);
	int err = remove_blocks(op, head_end / BLOCK_BYTES, tail_start / BLOCK_BYTES);

	if (!err && off_bytes < head_end)
		err = file_zero_part(op, off_bytes, head_end - off_bytes, TXN_PUNCH);
	if (!err && tail_start < end_bytes)
		err = file_zero_part(op, tail_start, end_bytes - tail_start, TXN_PUNCH);
	return err;
}

/* May wait. The extent or hole at `at`, for a walk of all of the locked range. */
static int map_next(struct file_op *op, uint64_t at, uint64_t *nlookups, struct extent *out)
{
	fs_give_way(op->fs, ++*nlookups);
	return fetching(op->fs, extent_map(op->fs, op->ino, at, op->end, out));
}

/* Refuses a range that can't fit before it takes any of it. */
static int check_room(struct file_op *op)
{
	struct extent extent;
	uint64_t nholes = 0;

	for (uint64_t at = op->first, nlookups = 0; at < op->end; at += extent.nblocks) {
		int err = map_next(op, at, &nlookups, &extent);

		if (err)
			return err;
		nholes += extent.block ? 0 : extent.nblocks;
	}
	return nholes ? txn_begin(op->fs, TXN_GROW, nholes) : 0;
}

/* Takes the first part of a hole, and shortens `hole` to that. */
static int fill_hole(struct file_op *op, struct extent *hole)
{
	struct inode inode;
	int err = begin_step(op->fs, op->ino, TXN_GROW, 1, &inode);

	err = err ?: placement_claim(op, &inode, TXN_GROW, hole);
	hole->unwritten = true;
	return err ?: extent_replace(op->fs, &inode, hole) ?: inode_store(op->fs, &inode);
}

static int fill_holes(struct file_op *op)
{
	struct extent extent;

	for (uint64_t at = op->first, nlookups = 0; at < op->end; at += extent.nblocks) {
		int err = map_next(op, at, &nlookups, &extent);

		if (!err && !extent.block)
			err = fill_hole(op, &extent);
		if (err)
			return err;
	}
	return 0;
}

static int allocate(struct file_op *op, int mode, uint64_t off_bytes, uint64_t end_bytes)
{
	bool keeps_blocks = !(mode & FALLOC_FL_PUNCH_HOLE);
	struct inode inode;
	int err = keeps_blocks ? check_room(op) : 0;

	if (!err && (mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE)))
		err = punch(op, off_bytes, end_bytes);
	if (!err && keeps_blocks)
		err = fill_holes(op);
	err = err ?: begin_step(op->fs, op->ino, TXN_SHRINK, 0, &inode);
	if (err)
		return err;
	if (!(mode & FALLOC_FL_KEEP_SIZE) && end_bytes > inode.disk.size_bytes)
		return file_changed(op->fs, &inode, 0, 0, end_bytes);
	return inode_touch(op->fs, &inode);
}

int fs_fallocate(struct fs *fs, uint64_t ino, int mode, uint64_t off_bytes, uint64_t len_bytes)
{
	struct file_op op;
	int err;

	if ((mode & ~(FALLOC_FL_KEEP_SIZE | FALLOC_FL_ZERO_RANGE)) &&
	    mode != (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE))
		return -EOPNOTSUPP;
	if (!len_bytes)
		return -EINVAL;
	if (!file_can_hold(off_bytes, len_bytes))
		return -EFBIG;
	fs_lock(fs);
	err = file_begin(fs, ino, off_bytes / BLOCK_BYTES,
			 div_round_up(off_bytes + len_bytes, BLOCK_BYTES), &op);
	if (!err) {
		err = allocate(&op, mode, off_bytes, off_bytes + len_bytes);
		file_end(&op);
	}
	fs_unlock(fs);
	return err;
}
