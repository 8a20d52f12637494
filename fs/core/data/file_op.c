/* What every change to a file's data does: locks its range of blocks, and tells of the change. */
#include "fs/core/data/file_op.h"
#include "fs/core/space/release.h"

/* Ranges are granted in order of arrival, so a truncate is not starved by writes. */
static bool must_wait(const struct file_op *op)
{
	for (const struct file_op *other = op->live->ops; other != op; other = other->next)
		if (other->first < op->end && op->first < other->end &&
		    !(op->shared && other->shared))
			return true;
	return false;
}

static struct file_op **find_link(struct live *live, const struct file_op *op)
{
	struct file_op **link = &live->ops;

	while (*link != op)
		link = &(*link)->next;
	return link;
}

static int lock_range(struct file_op *op)
{
	int err = live_take(op->fs, op->ino, &op->live);

	if (err)
		return err;
	*find_link(op->live, NULL) = op;
	while (must_wait(op))
		pthread_cond_wait(&op->fs->range_unlocked, &op->fs->lock);
	return 0;
}

int file_begin(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct file_op *op)
{
	struct inode inode;
	int err = extent_fetch_file(fs, ino, first, &inode);

	*op = (struct file_op){ .fs = fs, .ino = ino, .first = first, .end = end };
	if (!err && (fs->options.read_only || fs->failed))
		err = -EROFS;
	err = err ?: lock_range(op);
	if (err)
		return err;
	err = file_finish_truncate(fs, ino);
	if (err)
		file_end(op);
	return err;
}

int file_freeze(struct fs *fs, uint64_t ino, struct file_op *op)
{
	*op = (struct file_op){ fs, ino, 0, UINT64_MAX, .shared = true };
	return lock_range(op);
}

void file_end(struct file_op *op)
{
	*find_link(op->live, op) = op->next;
	if (op->next)
		pthread_cond_broadcast(&op->fs->range_unlocked);
	live_drop(op->fs, op->live);
}

int file_changed(struct fs *fs, struct inode *inode, uint64_t first, uint64_t end,
		 uint64_t end_bytes)
{
	pin_note_changed(fs, inode->ino, first, end);
	if (end_bytes > inode->disk.size_bytes) {
		pin_note_changed(fs, inode->ino, div_round_up(inode->disk.size_bytes, BLOCK_BYTES),
				 UINT64_MAX);
		inode->disk.size_bytes = end_bytes;
	}
	return inode_touch(fs, inode);
}
