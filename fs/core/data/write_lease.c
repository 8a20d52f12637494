/* Write leases. Their blocks are claimed, so no commit knows of them until they are published. */
#include "fs/core/data/write_lease.h"

#include <stdlib.h>

#include "fs/core/space/placement.h"
#include "fs/core/space/release.h"
#include "gpunvme/span.h"

#define ITEMS_PER_PIECE 3 /* itself, and the two ends of an extent that it splits */

struct write_lease {
	struct lease lease;
	struct gnv_span span;
	struct pin pin;               /* of the inode alone */
	struct lease_extent *extents; /* a claim each */
	size_t capacity;
	bool spent; /* each block is the file's now, or free */
};

/* A lease's claims, cut where written blocks meet unwritten ones, and around each edge. */
struct parts {
	struct extent *list;
	size_t count;
	size_t capacity;
};

static struct write_lease *held_of(struct lease *lease)
{
	return container_of(lease, struct write_lease, lease);
}

static int lock_range(struct fs *fs, const struct write_lease *held, struct file_op *op)
{
	return file_begin(fs, held->lease.ino, held->span.off_bytes / BLOCK_BYTES,
			  div_round_up(held->span.end_bytes, BLOCK_BYTES), op);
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
	int err = lock_range(fs, held, &op);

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
	*held = (struct write_lease){
		.lease = { .ino = ino, .size_bytes = off_bytes + len_bytes },
		.span = gnv_span_of(off_bytes, len_bytes),
	};
	fs_lock(fs);
	err = take(fs, held);
	fs_unlock(fs);
	if (err)
		free_lease(held);
	else
		*out = &held->lease;
	return err;
}

static bool is_edge(const struct gnv_span *span, uint64_t file_block)
{
	return file_block - span->first_block >= span->nblocks;
}

static bool is_written(const struct gnv_span *span, const struct write_lease_result *result,
		       uint64_t file_block)
{
	uint64_t index = file_block - span->first_block;

	if (is_edge(span, file_block))
		return file_block < span->first_block ? result->head : result->tail;
	return result->written[index / 32] >> index % 32 & 1;
}

static int add_parts(const struct gnv_span *span, const struct write_lease_result *result,
		     struct lease_extent claim, struct parts *parts)
{
	while (claim.nblocks) {
		struct extent part = { claim.file_block, claim.block, 1,
				       !is_written(span, result, claim.file_block) };
		struct extent *list;

		while (part.nblocks < claim.nblocks && !is_edge(span, part.file_block) &&
		       !is_edge(span, extent_end(&part)) &&
		       is_written(span, result, extent_end(&part)) != part.unwritten)
			part.nblocks++;
		if (parts->count > UINT64_C(2) * WRITE_LEASE_MAX_RUNS)
			return -E2BIG;
		list = array_grow(parts->list, parts->count, &parts->capacity, sizeof(*list));
		if (!list)
			return -ENOMEM;
		parts->list = list;
		list[parts->count++] = part;
		claim = (struct lease_extent){ extent_end(&part), part.block + part.nblocks,
					       claim.nblocks - part.nblocks };
	}
	return 0;
}

/* Does for the whole blocks what the volume does after writes of its own. No lock is held. */
static int record_blocks(struct fs *fs, const struct write_lease *held, const struct parts *parts,
			 const uint32_t *crcs)
{
	int err = 0;

	for (size_t i = 0; i < parts->count && !err; i++) {
		struct lease_extent run = extent_run(&parts->list[i]);

		if (!parts->list[i].unwritten && !is_edge(&held->span, run.file_block))
			err = csum_store(&fs->csums, held->lease.ino, &run,
					 crcs + (run.file_block - held->span.first_block));
	}
	for (uint32_t i = 0; i < fs->vol.layout.nmembers; i++)
		fs->vol.unflushed[i] = true;
	return err;
}

static int write_edges(struct file_op *op, const struct gnv_span *span, const struct parts *parts,
		       const struct write_lease_result *result)
{
	int err = 0;

	if (span->head_bytes && result->head)
		err = file_write_merged(op, result->head, span->head_bytes, span->off_bytes,
					&parts->list[0]);
	if (!err && span->tail_bytes && result->tail)
		err = file_write_merged(op, result->tail, span->tail_bytes,
					span->end_bytes - span->tail_bytes,
					&parts->list[parts->count - 1]);
	return err;
}

/* May wait. Counts the items that the step may touch. That also brings them into the cache, and
 * finds a damaged node while the step can still be refused. */
static int64_t count_items(struct file_op *op, const struct parts *parts)
{
	uint64_t at = op->first, nold = 0;
	struct extent old;
	int err;

	while (!(err = fetching(op->fs, extent_next(op->fs, op->ino, at, op->end, &old)))) {
		if (++nold > WRITE_LEASE_MAX_RUNS)
			return -E2BIG;
		at = extent_end(&old);
	}
	return err == -ENOENT ? (int64_t)(ITEMS_PER_PIECE * (nold + parts->count)) : err;
}

static int map_part(struct fs *fs, struct inode *inode, struct extent part)
{
	while (part.nblocks) {
		struct extent piece;
		int err = extent_map(fs, inode->ino, part.file_block, extent_end(&part), &piece);

		piece = (struct extent){ part.file_block, part.block, err ? 0 : piece.nblocks,
					 false };
		err = err ?: extent_replace(fs, inode, &piece);
		if (err)
			return err;
		part.file_block += piece.nblocks;
		part.block += piece.nblocks;
		part.nblocks -= piece.nblocks;
	}
	return 0;
}

/* The one step. It keeps the lock, and once it has begun a failure stops all commits. */
static int map_parts(struct fs *fs, struct write_lease *held, const struct parts *parts,
		     bool drop_set_ids)
{
	uint64_t end_bytes = 0;
	struct inode inode;
	int err = inode_load(fs, held->lease.ino, &inode);

	if (err)
		return err;
	held->spent = true;
	for (const struct extent *part = parts->list; part < parts->list + parts->count && !err;
	     part++) {
		if (part->unwritten) {
			release_claim(fs, (struct run){ part->block, part->nblocks });
			continue;
		}
		err = map_part(fs, &inode, *part);
		end_bytes = MIN(extent_end(part) * BLOCK_BYTES, held->span.end_bytes);
	}
	if (err) {
		fs->torn_ino = inode.ino;
		return txn_check(fs, err);
	}
	if (drop_set_ids)
		inode_drop_set_ids(&inode.disk);
	return end_bytes ? file_changed(fs, &inode, end_bytes) : 0;
}

static int publish(struct fs *fs, struct write_lease *held, const struct parts *parts,
		   const struct write_lease_result *result)
{
	struct file_op op;
	int64_t nitems;
	int err = lock_range(fs, held, &op);

	if (err)
		return err;
	nitems = write_edges(&op, &held->span, parts, result) ?: count_items(&op, parts);
	err = nitems < 0 ? (int)nitems : txn_begin_wide(fs, (uint64_t)nitems);
	err = err ?: map_parts(fs, held, parts, result->drop_set_ids);
	file_end(&op);
	return err;
}

int write_lease_publish(struct fs *fs, struct lease *lease, const struct write_lease_result *result)
{
	struct write_lease *held = held_of(lease);
	struct parts parts = { 0 };
	int err = 0;

	for (uint64_t i = 0; i < lease->nextents && !err; i++)
		err = add_parts(&held->span, result, lease->extents[i], &parts);
	err = err ?: record_blocks(fs, held, &parts, result->crcs);
	if (!err && parts.count) {
		fs_lock(fs);
		err = publish(fs, held, &parts, result);
		fs_unlock(fs);
	}
	free(parts.list);
	return err;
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
