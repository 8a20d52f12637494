/* Write leases. Their blocks are claimed, so no commit knows of them until they are published. */
#include "fs/core/data/write_lease.h"

#include <stdlib.h>

#include "fs/core/space/placement.h"
#include "fs/core/space/release.h"

struct write_lease {
	struct lease lease;
	struct pin pin;               /* of the inode alone */
	struct lease_extent *extents; /* a claim each */
	size_t capacity;
	bool spent; /* each block is the file's now, or free */
};

static struct write_lease *held_of(struct lease *lease)
{
	return container_of(lease, struct write_lease, lease);
}

static int claim_next(struct file_op *op, struct write_lease *held, struct extent *piece)
{
	struct lease_extent *extents =
		array_grow(held->extents, held->lease.nextents, &held->capacity, sizeof(*extents));
	struct inode inode;
	int err;

	if (!extents)
		return -ENOMEM;
	held->lease.extents = held->extents = extents;
	if (held->lease.nextents == WRITE_LEASE_MAX_RUNS)
		return -E2BIG;
	err = txn_begin(op->fs, TXN_GROW, 1) ?: inode_load(op->fs, op->ino, &inode);
	err = err ?: placement_claim(op, &inode, TXN_GROW, piece);
	if (!err)
		extents[held->lease.nextents++] = extent_run(piece);
	return err;
}

static void unclaim_all(struct fs *fs, const struct write_lease *held)
{
	for (uint64_t i = 0; i < held->lease.nextents; i++)
		release_claim(fs, (struct run){ held->extents[i].block, held->extents[i].nblocks });
}

static int take(struct fs *fs, struct write_lease *held)
{
	struct extent piece;
	struct file_op op;
	int err = file_begin(fs, held->lease.ino, held->lease.first_block, held->lease.end_block,
			     &op);

	if (err)
		return err;
	err = txn_begin(fs, TXN_GROW, op.end - op.first); /* refuses at once what can't fit */
	for (uint64_t at = op.first; !err && at < op.end; at += piece.nblocks) {
		piece = (struct extent){ .file_block = at, .nblocks = op.end - at };
		err = claim_next(&op, held, &piece);
	}
	err = err ?: pin_take(fs, op.ino, &held->pin);
	if (err)
		unclaim_all(fs, held);
	file_end(&op);
	return err;
}

static void free_lease(struct write_lease *held)
{
	free(held->extents);
	free(held);
}

int write_lease_take(struct fs *fs, uint64_t ino, uint64_t off_bytes, uint64_t len_bytes,
		     struct lease **out)
{
	struct write_lease *held;
	int err;

	if (!len_bytes)
		return -EINVAL;
	if (!file_can_hold(off_bytes, len_bytes))
		return -EFBIG;
	held = malloc(sizeof(*held));
	if (!held)
		return -ENOMEM;
	*held = (struct write_lease){ .lease = {
					      .ino = ino,
					      .size_bytes = off_bytes + len_bytes,
					      .first_block = off_bytes / BLOCK_BYTES,
					      .end_block = div_round_up(off_bytes + len_bytes,
									BLOCK_BYTES),
				      } };
	fs_lock(fs);
	err = take(fs, held);
	fs_unlock(fs);
	if (err)
		free_lease(held);
	else
		*out = &held->lease;
	return err;
}

void write_lease_spend(struct lease *lease)
{
	held_of(lease)->spent = true;
}

void write_lease_put(struct fs *fs, struct lease *lease)
{
	struct write_lease *held = held_of(lease);

	fs_lock(fs);
	if (!held->spent)
		unclaim_all(fs, held);
	pin_drop(fs, &held->pin);
	fs_unlock(fs);
	free_lease(held);
}
