/* Writing file data: through the write buffer, or for large aligned writes straight to disk. */
#include <string.h>

#include "fs/core/data/data_write.h"
#include "fs/core/data/read.h"
#include "fs/core/space/backing.h"
#include "fs/core/space/placement.h"

#define BUFFER_STEP_BLOCKS 256
#define MIN_LOAN_BLOCKS 8 /* fewer are copied under the lock */
#define MIN_DIRECT_BLOCKS 64
#define MAX_DIRECT_BLOCKS 4096
#define MAX_DIRECT_PIECES 256

static int begin_piece(struct fs *fs, const struct extent *piece, enum txn_kind kind)
{
	return piece->unwritten ? txn_begin(fs, TXN_ADJUST, 0) : txn_begin(fs, kind, 1);
}

/* Turns what a range maps to now into where it is to be written. */
static int place_piece(struct file_op *op, const struct inode *inode, enum txn_kind kind,
		       struct extent *piece)
{
	uint64_t in_group = GROUP_BLOCKS - piece->block % GROUP_BLOCKS;
	struct run run = { piece->block, MIN(piece->nblocks, in_group) };

	if (!piece->unwritten)
		return placement_claim(op, inode, kind, piece);
	/* fallocate backed it, but a copy of the image has a hole there. */
	piece->nblocks = backing_take(op->fs, run, 0);
	return piece->nblocks ? 0 : -ENOSPC;
}

static int map_written(struct fs *fs, struct inode *inode, struct extent piece)
{
	piece.unwritten = false;
	return extent_replace(fs, inode, &piece);
}

/* Whom to tell that all of a write has taken effect. */
struct receipt {
	fs_answer_fn *answer; /* NULL once it has been told, or for nobody */
	void *ctx;
	size_t len_bytes;
};

/* Whole blocks to be written, and how far into the last of them the file is to reach. */
struct source {
	const char *data;
	uint64_t first, end;
	uint64_t end_bytes;
	bool partial;            /* only some of its one block is new */
	struct receipt *receipt; /* if these blocks end the write */
};

static int note_piece(struct fs *fs, struct inode *inode, const struct source *src,
		      const struct extent *piece)
{
	return file_changed(fs, inode, piece->file_block, extent_end(piece),
			    MIN(src->end_bytes, extent_end(piece) * BLOCK_BYTES));
}

static int buffer_piece(struct file_op *op, struct inode *inode, const char *data,
			enum txn_kind kind, struct extent *piece, struct write_buffer_loan *loan)
{
	struct write_buffer *buffer = &op->fs->write_buffer;
	void *held =
		extent_has_data(piece) ? write_buffer_find_mutable(buffer, piece->block) : NULL;
	struct lease_extent run;
	int err;

	if (held) {
		memcpy(held, data, BLOCK_BYTES);
		piece->nblocks = 1;
		return 0;
	}
	piece->nblocks = MIN(piece->nblocks, MIN(write_buffer_room(buffer), BUFFER_STEP_BLOCKS));
	err = place_piece(op, inode, kind, piece);
	if (err)
		return err;
	run = extent_run(piece);
	if (run.nblocks < MIN_LOAN_BLOCKS)
		write_buffer_add(buffer, op->ino, &run, data);
	else
		*loan = write_buffer_borrow(buffer, op->ino, &run, data);
	return map_written(op->fs, inode, *piece);
}

/* May wait. The writer prepares its next bytes while these are copied. `receipt` may be NULL. */
static void end_loan(struct fs *fs, const struct write_buffer_loan *loan, struct receipt *receipt)
{
	fs_unlock(fs);
	if (receipt && receipt->answer) {
		receipt->answer(receipt->ctx, (ssize_t)receipt->len_bytes);
		receipt->answer = NULL;
	}
	write_buffer_copy(loan);
	fs_lock(fs);
	write_buffer_repay(&fs->write_buffer, loan);
}

/* Each of these two writes the first blocks of `src`, and returns how many. */
static ssize_t write_to_buffer(struct file_op *op, const struct source *src, enum txn_kind kind)
{
	struct write_buffer_loan loan = { 0 };
	struct fs *fs = op->fs;
	struct extent piece;
	struct inode inode;
	int err = extent_map(fs, op->ino, src->first, src->end, &piece);

	if (err)
		return err;
	/* Ragged writes reach a fallocated block twice. The copy frees as much as it takes. */
	if (kind == TXN_GROW && src->partial && extent_has_data(&piece) && !txn_ready(fs, kind, 1))
		kind = TXN_ADJUST;
	do
		err = write_buffer_make_room(fs) ?: begin_piece(fs, &piece, kind);
	while (!err && !write_buffer_room(&fs->write_buffer));
	err = err ?: inode_load(fs, op->ino, &inode);
	err = err ?: buffer_piece(op, &inode, src->data, kind, &piece, &loan);
	err = err ?: note_piece(fs, &inode, src, &piece);
	if (loan.batch)
		end_loan(fs, &loan, !err && extent_end(&piece) == src->end ? src->receipt : NULL);
	return err ?: (ssize_t)piece.nblocks;
}

/* Finds places for as many pieces as it can. Fails only if it found none. */
static ssize_t plan_direct(struct file_op *op, const struct source *src, struct extent *pieces)
{
	uint64_t at = src->first, end = MIN(src->end, at + MAX_DIRECT_BLOCKS);
	ssize_t count;

	for (count = 0; at < end && count < MAX_DIRECT_PIECES; count++) {
		struct extent *piece = &pieces[count];
		struct inode inode;
		int err = extent_map(op->fs, op->ino, at, end, piece);

		err = err ?: begin_piece(op->fs, piece, TXN_GROW);
		err = err ?: inode_load(op->fs, op->ino, &inode);
		err = err ?: place_piece(op, &inode, TXN_GROW, piece);
		if (err)
			return count ?: err;
		at += piece->nblocks;
	}
	return count;
}

/* No lock is held. */
static int send_direct(struct file_op *op, const char *data, const struct extent *pieces,
		       size_t count)
{
	struct data_write write;
	uint64_t nblocks = 0;

	for (size_t i = 0; i < count; i++)
		nblocks += pieces[i].nblocks;
	data_write_init(&write, op->fs, nblocks);
	for (size_t i = 0; i < count; data += pieces[i++].nblocks * BLOCK_BYTES)
		data_write_add(&write, op->ino, extent_run(&pieces[i]), data);
	return data_write_run(&write);
}

static ssize_t write_direct(struct file_op *op, const struct source *src)
{
	struct extent pieces[MAX_DIRECT_PIECES];
	struct fs *fs = op->fs;
	ssize_t count = plan_direct(op, src, pieces), done = 0;
	int err;

	if (count <= 0)
		return count;
	fs_unlock(fs);
	err = send_direct(op, src->data, pieces, count);
	fs_lock(fs);
	for (const struct extent *piece = pieces; piece < pieces + count; piece++) {
		struct inode inode;

		err = err ?: txn_begin(fs, TXN_ADJUST, 0) ?: inode_load(fs, op->ino, &inode);
		if (err && !piece->unwritten)
			space_unclaim(&fs->space, (struct run){ piece->block, piece->nblocks });
		err = err ?: map_written(fs, &inode, *piece) ?: note_piece(fs, &inode, src, piece);
		done += err ? 0 : piece->nblocks;
	}
	return done ?: err;
}

/* Gives one block of the file with some of its bytes changed: to `data`, or to zeros. */
static int merge_part(struct file_op *op, const char *data, size_t len_bytes, uint64_t off_bytes,
		      char *block)
{
	uint64_t first = off_bytes / BLOCK_BYTES;
	struct inode inode;
	int err = inode_load(op->fs, op->ino, &inode);

	if (err)
		return err;
	if (first * BLOCK_BYTES < inode.disk.size_bytes)
		err = read_blocks(op->fs, &inode, first, 1, block, NULL);
	else
		memset(block, 0, BLOCK_BYTES);
	if (data)
		memcpy(block + off_bytes % BLOCK_BYTES, data, len_bytes);
	else
		memset(block + off_bytes % BLOCK_BYTES, 0, len_bytes);
	return err;
}

/* Zeroing leaves the size. */
static int write_part(struct file_op *op, const char *data, size_t len_bytes, uint64_t off_bytes,
		      enum txn_kind kind)
{
	_Alignas(BLOCK_BYTES) char block[BLOCK_BYTES];
	uint64_t first = off_bytes / BLOCK_BYTES;
	struct source src = {
		block, first, first + 1, data ? off_bytes + len_bytes : 0, true, NULL
	};
	ssize_t err = merge_part(op, data, len_bytes, off_bytes, block)
			      ?: write_to_buffer(op, &src, kind);

	return MIN(err, 0);
}

int file_zero_part(struct file_op *op, uint64_t off_bytes, size_t len_bytes, enum txn_kind kind)
{
	uint64_t block = off_bytes / BLOCK_BYTES;
	struct extent extent = { 0 };
	int err = len_bytes ? extent_map(op->fs, op->ino, block, block + 1, &extent) : 0;

	if (err)
		return err;
	if (!extent_has_data(&extent))
		return txn_begin(op->fs, kind, 0);
	return write_part(op, NULL, len_bytes, off_bytes, kind);
}

static ssize_t write_some(struct file_op *op, const char *data, size_t len_bytes,
			  uint64_t off_bytes, bool behind, struct receipt *receipt)
{
	uint64_t first = off_bytes / BLOCK_BYTES, nblocks = len_bytes / BLOCK_BYTES;
	struct source src = { data,
			      first,
			      first + nblocks,
			      off_bytes + len_bytes,
			      false,
			      len_bytes % BLOCK_BYTES ? NULL : receipt };
	ssize_t done;

	if (off_bytes % BLOCK_BYTES || !nblocks) {
		len_bytes = MIN(len_bytes, BLOCK_BYTES - off_bytes % BLOCK_BYTES);
		return write_part(op, data, len_bytes, off_bytes, TXN_GROW) ?: (ssize_t)len_bytes;
	}
	if (!behind && nblocks >= MIN_DIRECT_BLOCKS && (uintptr_t)data % BLOCK_BYTES == 0)
		done = write_direct(op, &src);
	else
		done = write_to_buffer(op, &src, TXN_GROW);
	return done < 0 ? done : done * BLOCK_BYTES;
}

/* With a receipt, it is a write behind. */
__attribute__((nonnull(1, 3))) static ssize_t write_all(struct fs *fs, uint64_t ino,
							const void *buf, size_t len_bytes,
							uint64_t off_bytes, struct receipt *receipt)
{
	struct file_op op;
	size_t done = 0;
	ssize_t result;

	if (!file_can_hold(off_bytes, len_bytes))
		return -EFBIG;
	fs_lock(fs);
	result = file_begin(fs, ino, off_bytes / BLOCK_BYTES,
			    div_round_up(off_bytes + len_bytes, BLOCK_BYTES), &op);
	if (!result) {
		bool behind =
			receipt && write_buffer_takes(&fs->write_buffer, len_bytes / BLOCK_BYTES);

		while (done < len_bytes && result >= 0) {
			result = write_some(&op, (const char *)buf + done, len_bytes - done,
					    off_bytes + done, behind, receipt);
			done += MAX(result, 0);
		}
		file_end(&op);
	}
	fs_unlock(fs);
	return done ? (ssize_t)done : result;
}

ssize_t fs_write(struct fs *fs, uint64_t ino, const void *buf, size_t len_bytes, uint64_t off_bytes)
{
	return write_all(fs, ino, buf, len_bytes, off_bytes, NULL);
}

void fs_write_behind(struct fs *fs, uint64_t ino, const void *buf, size_t len_bytes,
		     uint64_t off_bytes, fs_answer_fn *answer, void *ctx)
{
	struct receipt receipt = { answer, ctx, len_bytes };
	ssize_t result = write_all(fs, ino, buf, len_bytes, off_bytes, &receipt);

	if (receipt.answer)
		answer(ctx, result);
}
