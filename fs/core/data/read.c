/* Reading file data. The blocks are mapped and pinned under the lock, and read and verified
 * outside it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/crypto/crc32c.h"
#include "fs/core/data/extent.h"
#include "fs/core/data/read.h"
#include "fs/core/names/dir.h"
#include "fs/core/space/release.h"
#include "fs/core/tree/fetch.h"

#define BOUNCE_BLOCKS 256
#define DIRECT_BLOCKS 4096

struct read_op {
	struct fs *fs;
	uint64_t ino;
	uint64_t first, nblocks;
	char *buf;
	struct lease_extent *runs; /* what is not in the write buffer; holes have block 0 */
	size_t nruns, capacity;
	uint32_t *crcs; /* one for each block of `buf` */
	struct pin pin;
	struct io_batch batch;

	/* For fs_read_start(). */
	struct fs_read *read;
	size_t len_bytes;
	size_t nwaiting;
};

static char *buf_at(const struct read_op *op, uint64_t file_block)
{
	return op->buf + (file_block - op->first) * BLOCK_BYTES;
}

static int add_run(struct read_op *op, struct lease_extent run)
{
	struct lease_extent *runs;

	if (!run.nblocks)
		return 0;
	runs = array_grow(op->runs, op->nruns, &op->capacity, sizeof(run));
	if (!runs)
		return -ENOMEM;
	op->runs = runs;
	runs[op->nruns++] = run;
	return 0;
}

/* Copies the blocks of `extent` that are in the write buffer, and lists the others. */
static int add_around_buffered(struct read_op *op, const struct extent *extent)
{
	struct lease_extent run = { extent->file_block, extent->block, 0 };
	int err = 0;

	for (uint64_t i = 0; i < extent->nblocks && !err; i++) {
		const void *data = write_buffer_find(&op->fs->write_buffer, extent->block + i);

		if (!data) {
			run.nblocks++;
			continue;
		}
		memcpy(buf_at(op, extent->file_block + i), data, BLOCK_BYTES);
		err = add_run(op, run);
		run = (struct lease_extent){ extent->file_block + i + 1, extent->block + i + 1, 0 };
	}
	return err ?: add_run(op, run);
}

/* With the lock held. Unless it fails, read_end() must follow. */
static int read_map(struct read_op *op, const struct inode *inode)
{
	struct fs *fs = op->fs;
	bool buffered = inode->disk.generation > fs->vol.record->generation &&
			!write_buffer_is_empty(&fs->write_buffer);
	uint64_t end = op->first + op->nblocks;
	struct extent extent;
	int err = 0;

	for (uint64_t at = op->first; at < end; at += extent.nblocks) {
		err = extent_map(fs, op->ino, at, end, &extent);
		if (!err && !extent_has_data(&extent))
			err = add_run(op, (struct lease_extent){ at, 0, extent.nblocks });
		else if (!err && buffered)
			err = add_around_buffered(op, &extent);
		else if (!err)
			err = add_run(op,
				      (struct lease_extent){ at, extent.block, extent.nblocks });
		if (err)
			break;
	}
	op->pin = (struct pin){ .range = { .first = op->first, .end = end },
				.extents = op->runs,
				.nextents = op->nruns };
	err = err ?: pin_take(fs, op->ino, &op->pin);
	if (err)
		free(op->runs);
	return err;
}

/* With no lock. Fills the holes, and gets the checksums and the requests ready. */
static int read_prepare(struct read_op *op)
{
	int err = 0;

	io_init(&op->batch, &op->fs->vol);
	op->crcs = malloc(op->nblocks * sizeof(*op->crcs));
	if (!op->crcs)
		return -ENOMEM;
	for (size_t i = 0; i < op->nruns && !err; i++) {
		const struct lease_extent *run = &op->runs[i];
		char *buf = buf_at(op, run->file_block);

		if (!run->block) {
			memset(buf, 0, run->nblocks * BLOCK_BYTES);
			continue;
		}
		io_add(&op->batch, BLOCK_READ, (struct run){ run->block, run->nblocks }, buf);
		err = csum_load(&op->fs->csums, op->ino, run,
				op->crcs + (run->file_block - op->first));
	}
	return err ?: op->batch.error;
}

void read_report_mismatch(struct fs *fs, uint64_t ino, uint64_t file_block, uint64_t block)
{
	char path[512];

	fs_lock(fs);
	path_quick(fs, ino, path, sizeof(path));
	fs_unlock(fs);
	volume_log(&fs->vol,
		   "%s: checksum mismatch at offset %" PRIu64 " (volume block %" PRIu64 ")", path,
		   file_block * BLOCK_BYTES, block);
}

/* Counts every damaged block from `first` on. Those are still as the device gave them. */
static void note_damage(struct read_op *op, uint64_t first)
{
	for (const struct lease_extent *run = op->runs; run < op->runs + op->nruns; run++)
		for (uint64_t i = 0, at = run->file_block; run->block && i < run->nblocks;
		     i++, at++)
			if (at >= first &&
			    !crc32c_matching(buf_at(op, at), op->crcs + (at - op->first), 1))
				damage_note(&op->fs->vol.damage, op->ino, run->block + i);
}

/* With no lock. */
static int read_verify(struct read_op *op, struct run *damage)
{
	for (size_t i = 0; i < op->nruns; i++) {
		const struct lease_extent *run = &op->runs[i];
		const uint32_t *crcs = op->crcs + (run->file_block - op->first);
		char *buf = buf_at(op, run->file_block);
		uint64_t bad, end;

		if (!run->block)
			continue;
		bad = key_open_blocks(op->fs->vol.key, op->ino, run->file_block, buf, buf,
				      run->nblocks, crcs);
		end = bad + 1;
		if (bad == run->nblocks)
			continue;
		while (end < run->nblocks &&
		       !crc32c_matching(buf + end * BLOCK_BYTES, crcs + end, 1))
			end++;
		note_damage(op, run->file_block + bad);
		if (damage)
			*damage = (struct run){ run->file_block + bad, end - bad };
		read_report_mismatch(op->fs, op->ino, run->file_block + bad, run->block + bad);
		return -EIO;
	}
	return 0;
}

/* With the lock held. */
static void read_end(struct read_op *op)
{
	pin_drop(op->fs, &op->pin);
	io_free(&op->batch);
	free(op->crcs);
	free(op->runs);
}

int read_blocks(struct fs *fs, const struct inode *inode, uint64_t first, uint64_t nblocks,
		void *buf, struct run *damage)
{
	struct read_op op = {
		.fs = fs, .ino = inode->ino, .first = first, .nblocks = nblocks, .buf = buf
	};
	int err = read_map(&op, inode);

	if (damage)
		*damage = (struct run){ first, nblocks };
	if (err)
		return err;
	fs_unlock(fs);
	err = read_prepare(&op) ?: io_run(&op.batch) ?: read_verify(&op, damage);
	fs_lock(fs);
	read_end(&op);
	return err;
}

static size_t clip_to_size(const struct inode *inode, size_t len_bytes, uint64_t off_bytes)
{
	return MIN(len_bytes, inode->disk.size_bytes - MIN(off_bytes, inode->disk.size_bytes));
}

/* Reads what one batch of requests can. Returns how much, or 0 at the end of the file. */
static ssize_t read_some(struct fs *fs, uint64_t ino, char *buf, size_t len_bytes,
			 uint64_t off_bytes)
{
	size_t skip = off_bytes % BLOCK_BYTES, nblocks;
	bool congruent = (uintptr_t)buf % BLOCK_BYTES == skip;
	struct inode inode;
	char *bounce;
	int err = extent_fetch_file(fs, ino, off_bytes / BLOCK_BYTES, &inode);

	if (err)
		return err;
	len_bytes = clip_to_size(&inode, len_bytes, off_bytes);
	if (!len_bytes)
		return 0;
	nblocks = MIN(len_bytes / BLOCK_BYTES, DIRECT_BLOCKS);
	if (congruent && !skip && nblocks)
		return read_blocks(fs, &inode, off_bytes / BLOCK_BYTES, nblocks, buf, NULL)
			       ?: (ssize_t)(nblocks * BLOCK_BYTES);
	nblocks = div_round_up(skip + len_bytes, BLOCK_BYTES);
	if (nblocks > BOUNCE_BLOCKS)
		nblocks = congruent ? 1 : BOUNCE_BLOCKS;
	len_bytes = MIN(len_bytes, nblocks * BLOCK_BYTES - skip);
	bounce = aligned_alloc(BLOCK_BYTES, nblocks * BLOCK_BYTES);
	if (!bounce)
		return -ENOMEM;
	err = read_blocks(fs, &inode, off_bytes / BLOCK_BYTES, nblocks, bounce, NULL);
	fs_unlock(fs);
	if (!err)
		memcpy(buf, bounce + skip, len_bytes);
	free(bounce);
	fs_lock(fs);
	return err ?: (ssize_t)len_bytes;
}

ssize_t fs_read(struct fs *fs, uint64_t ino, void *buf, size_t len_bytes, uint64_t off_bytes)
{
	size_t done = 0;
	ssize_t got;

	fs_lock(fs);
	do {
		got = read_some(fs, ino, (char *)buf + done, len_bytes - done, off_bytes + done);
		done += MAX(got, 0);
	} while (got > 0 && done < len_bytes);
	fs_unlock(fs);
	return got < 0 ? got : (ssize_t)done;
}

static void finish_async(struct read_op *op, int err)
{
	struct fs_read *read = op->read;
	ssize_t result = err ?: io_result(&op->batch) ?: read_verify(op, NULL);

	if (!result)
		result = op->len_bytes;
	fs_lock(op->fs);
	read_end(op);
	fs_unlock(op->fs);
	free(op);
	read->done(read, result);
}

static void request_done(struct block_req *req)
{
	struct read_op *op = req->ctx;

	if (!--op->nwaiting)
		finish_async(op, 0);
}

/* At the end of the file, it maps nothing and leaves op->len_bytes 0. */
static int map_async(struct fs *fs, struct fs_read *read, struct read_op *op)
{
	struct inode inode;
	size_t len_bytes;
	int err = inode_load_file(fs, read->ino, &inode);

	if (err)
		return err;
	len_bytes = clip_to_size(&inode, read->len_bytes, read->off_bytes);
	*op = (struct read_op){
		.fs = fs,
		.ino = read->ino,
		.first = read->off_bytes / BLOCK_BYTES,
		.nblocks = fs_read_span(read->off_bytes, len_bytes) / BLOCK_BYTES,
		.buf = read->buf,
		.read = read,
		.len_bytes = len_bytes,
	};
	return len_bytes ? read_map(op, &inode) : 0;
}

void fs_read_start(struct fs *fs, struct block_queue *queue, struct fs_read *read)
{
	struct read_op *op = malloc(sizeof(*op));
	int err;

	fs_lock(fs);
	err = op ? fetching(fs, map_async(fs, read, op)) : -ENOMEM;
	fs_unlock(fs);
	if (err || !op->len_bytes) {
		free(op);
		read->done(read, err);
		return;
	}
	err = read_prepare(op);
	op->nwaiting = op->batch.count;
	if (err || !op->nwaiting)
		finish_async(op, err);
	else
		io_start(&op->batch, queue, request_done, op);
}

/* Searches on from block *at, and advances that. -EINPROGRESS if its turn has ended first. */
static int64_t seek(struct fs *fs, uint64_t ino, int64_t off_bytes, bool for_data, uint64_t *at)
{
	struct extent extent;
	struct inode inode;
	uint64_t end;
	int err = inode_load_file(fs, ino, &inode);

	if (err)
		return err;
	if (off_bytes < 0 || (uint64_t)off_bytes >= inode.disk.size_bytes)
		return -ENXIO;
	end = div_round_up(inode.disk.size_bytes, BLOCK_BYTES);
	for (unsigned left = FS_LOOKUPS_PER_TURN; *at < end; *at += extent.nblocks, left--) {
		err = left ? extent_map(fs, ino, *at, end, &extent) : -EINPROGRESS;
		if (err)
			return err;
		if (extent_has_data(&extent) == for_data)
			return MAX(off_bytes, (int64_t)(*at * BLOCK_BYTES));
	}
	return for_data ? -ENXIO : (int64_t)inode.disk.size_bytes;
}

int64_t fs_seek(struct fs *fs, uint64_t ino, int64_t off_bytes, int whence)
{
	uint64_t at = (uint64_t)off_bytes / BLOCK_BYTES;
	int64_t result;

	if (whence != SEEK_DATA && whence != SEEK_HOLE)
		return -EINVAL;
	fs_lock(fs);
	while ((result = fetching(fs, seek(fs, ino, off_bytes, whence == SEEK_DATA, &at))) ==
	       -EINPROGRESS)
		fs_give_way(fs, FS_LOOKUPS_PER_TURN);
	fs_unlock(fs);
	return result;
}
