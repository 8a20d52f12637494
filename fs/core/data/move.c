/* Copies blocks with the checksums that they have. The cipher's tweak is a block's place in its
 * file, so ciphertext moves as it is too. */
#include "fs/core/data/move.h"

#include <stdlib.h>

#include "common/crypto/crc32c.h"
#include "fs/core/data/read.h"
#include "fs/core/space/release.h"

/* The pieces' blocks, one after another. */
struct cargo {
	char *data;
	uint32_t crcs[MOVE_BLOCKS];
	bool sound[MOVE_BLOCKS];
};

static struct extent part_of(const struct extent *extent, uint64_t skip, uint64_t nblocks)
{
	return (struct extent){ extent->file_block + skip, extent->block + skip, nblocks, false };
}

static int add_read(struct file_op *op, struct io_batch *batch, struct extent from,
		    struct cargo *cargo, uint64_t index)
{
	struct lease_extent run = extent_run(&from);

	io_add(batch, BLOCK_READ, (struct run){ run.block, run.nblocks },
	       cargo->data + index * BLOCK_BYTES);
	return csum_load(&op->fs->csums, op->ino, &run, cargo->crcs + index);
}

/* With `is_read` false, the batch has failed, and each block is tried by itself. */
static int check_block(struct file_op *op, struct extent block, bool is_read, struct cargo *cargo,
		       uint64_t index)
{
	struct fs *fs = op->fs;
	struct io_batch batch;
	int err = 0;

	if (!is_read) {
		io_init(&batch, &fs->vol);
		batch.error = add_read(op, &batch, block, cargo, index) ?: batch.error;
		err = io_run(&batch);
	}
	cargo->sound[index] =
		!err && crc32c_matching(cargo->data + index * BLOCK_BYTES, cargo->crcs + index, 1);
	if (!err && !cargo->sound[index]) {
		damage_note(&fs->vol.damage, op->ino, block.block);
		if (!index || cargo->sound[index - 1])
			read_report_mismatch(fs, op->ino, block.file_block, block.block);
	}
	return err == -EIO ? 0 : err;
}

/* No lock is held, here or in store(). */
static int load(struct file_op *op, struct move *move, struct cargo *cargo)
{
	struct io_batch batch;
	uint64_t index = 0;
	bool is_read;
	int err = 0;

	io_init(&batch, &op->fs->vol);
	for (size_t i = 0; i < move->npieces; index += move->pieces[i++].from.nblocks)
		batch.error =
			add_read(op, &batch, move->pieces[i].from, cargo, index) ?: batch.error;
	is_read = !io_run(&batch);
	index = 0;
	for (size_t i = 0; i < move->npieces; i++) {
		const struct extent *from = &move->pieces[i].from;

		for (uint64_t skip = 0; skip < from->nblocks && !err; skip++) {
			err = check_block(op, part_of(from, skip, 1), is_read, cargo, index);
			move->ndamaged += !cargo->sound[index++];
		}
	}
	return err;
}

/* A walk over the pieces' new places, cut where sound blocks meet damaged ones. */
struct walk {
	size_t piece;
	uint64_t skip;  /* of that piece */
	uint64_t index; /* of `to`, in the cargo */
	struct extent to;
};

static bool walk_on(const struct move *move, const struct cargo *cargo, struct walk *walk)
{
	struct extent whole;
	uint64_t count = 1;

	walk->index += walk->to.nblocks;
	walk->skip += walk->to.nblocks;
	if (walk->index == move->nblocks)
		return false;
	if (walk->skip == move->pieces[walk->piece].from.nblocks) {
		walk->piece++;
		walk->skip = 0;
	}
	whole = move->pieces[walk->piece].from;
	whole.block = move->pieces[walk->piece].to;
	while (walk->skip + count < whole.nblocks &&
	       cargo->sound[walk->index + count] == cargo->sound[walk->index])
		count++;
	walk->to = part_of(&whole, walk->skip, count);
	return true;
}

static int store(struct file_op *op, const struct move *move, const struct cargo *cargo)
{
	struct io_batch batch;

	io_init(&batch, &op->fs->vol);
	for (struct walk walk = { 0 }; !batch.error && walk_on(move, cargo, &walk);) {
		struct lease_extent run = extent_run(&walk.to);

		if (!cargo->sound[walk.index])
			continue;
		batch.error = csum_store(&op->fs->csums, op->ino, &run, cargo->crcs + walk.index);
		io_add(&batch, BLOCK_WRITE, (struct run){ run.block, run.nblocks },
		       cargo->data + walk.index * BLOCK_BYTES);
	}
	return io_run(&batch);
}

/* Host calls' leases are recalled, or they would keep the old blocks from being freed. */
static int map_part(struct file_op *op, const struct extent *to)
{
	struct fs *fs = op->fs;
	struct inode inode;
	int err = txn_begin_fetching(fs, TXN_ADJUST, inode_load(fs, op->ino, &inode));

	if (err) {
		release_claim(fs, (struct run){ to->block, to->nblocks });
		return err;
	}
	pin_note_changed(fs, op->ino, to->file_block, extent_end(to));
	return extent_replace(fs, &inode, to) ?: inode_store(fs, &inode);
}

int move_run(struct file_op *op, struct move *move)
{
	struct cargo cargo = { aligned_alloc(BLOCK_BYTES, move->nblocks * BLOCK_BYTES),
			       { 0 },
			       { 0 } };
	struct fs *fs = op->fs;
	int err = cargo.data ? 0 : -ENOMEM;

	err = err ?: write_buffer_drain(fs, write_buffer_freeze(&fs->write_buffer));
	fs_unlock(fs);
	err = err ?: load(op, move, &cargo) ?: store(op, move, &cargo);
	free(cargo.data);
	fs_lock(fs);
	for (struct walk walk = { 0 }; walk_on(move, &cargo, &walk);) {
		if (err || !cargo.sound[walk.index]) {
			release_claim(fs, (struct run){ walk.to.block, walk.to.nblocks });
			continue;
		}
		fs_give_way(fs, walk.piece + 1);
		err = map_part(op, &walk.to);
		move->nmoved += err ? 0 : walk.to.nblocks;
	}
	return err;
}
