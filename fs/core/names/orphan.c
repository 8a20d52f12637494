/* Orphans: inodes that have lost their last name, and truncates that are not finished. Both are
 * listed in the tree and worked off in small steps, so a crash only interrupts them. */
#include <inttypes.h>

#include "fs/core/names/orphan.h"
#include "fs/core/space/placement.h"

#define BATCH_STEPS 64

int orphan_add(struct fs *fs, uint64_t ino)
{
	return txn_put(fs, orphan_key(ino), NULL, 0);
}

int orphan_remove(struct fs *fs, uint64_t ino)
{
	struct item item;

	if (btree_find(&fs->tree, orphan_key(ino), &item) == -ENOENT)
		return 0;
	return txn_delete(fs, orphan_key(ino));
}

int truncate_step(struct fs *fs, struct inode *inode)
{
	uint64_t first = div_round_up(inode->disk.size_bytes, BLOCK_BYTES);
	int more = extent_remove_next(fs, inode, &first, MAX_FILE_BLOCKS);

	if (!more) {
		inode->disk.flags &= ~INODE_TRUNCATING;
		if (inode->disk.nlink)
			more = orphan_remove(fs, inode->ino);
	}
	return more < 0 ? more : inode_store(fs, inode) ?: more;
}

/* Removes one of a dead inode's items, its own last. Returns 1 if there is more to do. */
static int reclaim_step(struct fs *fs, struct inode *inode)
{
	struct key own = inode_key(inode->ino);
	uint64_t first = 0;
	struct item item;
	int err = btree_seek(&fs->tree, key_next(own), &item);

	if (err == -ENOENT || (!err && item.key.ino != inode->ino)) {
		fs->ninodes--;
		return txn_delete(fs, own) ?: orphan_remove(fs, inode->ino);
	}
	if (err)
		return err;
	if (item.key.type != ITEM_EXTENT)
		return txn_delete(fs, item.key) ?: 1;
	err = extent_remove_next(fs, inode, &first, MAX_FILE_BLOCKS);
	return err < 0 ? err : inode_store(fs, inode) ?: 1;
}

static int orphan_step(struct fs *fs, uint64_t ino)
{
	struct inode inode;
	int err = inode_read(fs, ino, &inode);

	if (err)
		return err == -ENOENT ? orphan_remove(fs, ino) : err;
	if (!inode.disk.nlink)
		return hold_count(fs, ino) ? 0 : reclaim_step(fs, &inode);
	if (inode.disk.flags & INODE_TRUNCATING)
		return truncate_step(fs, &inode);
	return orphan_remove(fs, ino);
}

/* Takes the steps that need no waiting. Returns whether it is worth coming back. */
static bool orphan_batch(struct fs *fs, uint64_t ino)
{
	int more = 1;

	for (int i = 0; i < BATCH_STEPS && more > 0 && txn_ready(fs, TXN_SHRINK, 0); i++)
		more = orphan_step(fs, ino);
	if (more < 0)
		volume_log(&fs->vol, "cannot free the space of inode %" PRIu64 "; run fsck.gpunvme",
			   ino);
	return more > 0;
}

void orphan_release(struct fs *fs, uint64_t ino)
{
	placement_end(fs, ino);
	if (!orphan_batch(fs, ino))
		return;
	fs->orphan_cursor = fs->orphan_cursor ? MIN(fs->orphan_cursor, ino) : ino;
	pthread_cond_signal(&fs->wake);
}

static bool find_next(struct fs *fs, struct item *item)
{
	return fs->orphan_cursor && !btree_seek(&fs->tree, orphan_key(fs->orphan_cursor), item) &&
	       !item->key.ino;
}

/* It looks first, since beginning a step takes room from an image's host. */
void orphan_work(struct fs *fs)
{
	struct item item;

	if (!find_next(fs, &item) || txn_begin(fs, TXN_SHRINK, 0) || !find_next(fs, &item))
		fs->orphan_cursor = 0;
	else
		fs->orphan_cursor = item.key.offset + !orphan_batch(fs, item.key.offset);
}
