/* The last pass: every block of file data against its checksum. */
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "fs/core/data/extent.h"
#include "fs/core/volume/owner.h"
#include "mkfs/fsck/checker.h"

#define BATCH_BLOCKS 2048 /* read at once, from as many files as it takes */

struct piece {
	uint64_t ino, size_bytes;
	struct lease_extent run;
};

/* The damage to one file, which gets one line. */
struct damage {
	uint64_t ino, first, nblocks;
	bool unreadable;
};

struct pass {
	_Alignas(BLOCK_BYTES) char buf[BATCH_BLOCKS][BLOCK_BYTES];
	struct checker *ck;
	struct inode inode; /* the last one that went by */
	struct damage damage;
	struct piece pieces[BATCH_BLOCKS];
	size_t npieces, nblocks;
};

static bool matches(struct checker *ck, uint64_t ino, struct lease_extent block, const void *data)
{
	uint32_t crc;

	return !csum_load(&ck->fs->csums, ino, &block, &crc) && crc == crc32c(data, BLOCK_BYTES);
}

bool data_block_matches(struct checker *ck, uint64_t ino, uint64_t file_block, uint64_t block)
{
	_Alignas(BLOCK_BYTES) char data[BLOCK_BYTES] = "";

	return !volume_io(&ck->fs->vol, BLOCK_READ, (struct run){ block, 1 }, data) &&
	       matches(ck, ino, (struct lease_extent){ file_block, block, 1 }, data);
}

static bool is_recomputing(const struct checker *ck)
{
	return ck->options->repair && ck->options->recompute_checksums;
}

static void report_damage(struct pass *pass)
{
	const struct damage *damage = &pass->damage;
	struct checker *ck = pass->ck;
	bool mended = is_recomputing(ck) && !damage->unreadable;
	struct path_text path;

	if (!damage->nblocks)
		return;
	ck->ndamaged_files += !mended;
	ck->nrecomputed_files += mended;
	remark(ck, "%s: %s in %" PRIu64 " block%s, the first at offset %" PRIu64 "%s",
	       fs_inode_path(ck->fs, damage->ino, path.text, sizeof(path.text)),
	       damage->unreadable ? "unreadable or damaged data" : "checksum mismatch",
	       damage->nblocks, damage->nblocks == 1 ? "" : "s", damage->first * BLOCK_BYTES,
	       mended ? "; recomputed" : "");
}

static void note_damage(struct pass *pass, uint64_t ino, uint64_t file_block, bool unreadable)
{
	if (pass->damage.ino != ino) {
		report_damage(pass);
		pass->damage = (struct damage){ .ino = ino, .first = file_block };
	}
	pass->damage.nblocks++;
	pass->damage.unreadable |= unreadable;
}

/* A page that the device can't read is written anew; its other entries then fail in their turn. */
static int recompute(struct checker *ck, uint64_t ino, struct lease_extent block, const void *data)
{
	_Alignas(BLOCK_BYTES) static const char blank[BLOCK_BYTES];
	struct volume *vol = &ck->fs->vol;
	struct run page = { volume_csum_block(vol, block.block), 1 };
	int err = owner_claim(ck->owner, &ck->detail);

	if (err)
		return err;
	err = csum_record(&ck->fs->csums, ino, &block, data);
	if (err != -EIO)
		return err;
	return volume_io(vol, BLOCK_WRITE, page, blank)
		       ?: csum_record(&ck->fs->csums, ino, &block, data);
}

static int decrypt_block(struct checker *ck, uint64_t ino, uint64_t file_block, char *data)
{
	return key_open_blocks(ck->options->key, ino, file_block, data, data, 1, NULL) ? 0 : -EIO;
}

/* The bytes past the size would show if the file grew. They are kept, by growing it now. */
static void check_tail(struct checker *ck, const struct piece *piece, const char *data)
{
	size_t used_bytes = piece->size_bytes % BLOCK_BYTES;
	const char *tail = data + used_bytes;
	struct inode inode;

	if (!used_bytes || (!*tail && memcmp(tail, tail + 1, BLOCK_BYTES - used_bytes - 1) == 0))
		return;
	inode_problem(ck, piece->ino, "its last block has data past its size");
	if (!plan_stage(ck, STAGE_ITEMS))
		return;
	checker_fail(ck, inode_read(ck->fs, piece->ino, &inode));
	inode.disk.size_bytes = MIN(round_up(piece->size_bytes, BLOCK_BYTES), FS_FILE_BYTES_MAX);
	inode.disk.nblocks = NBLOCKS_IN_DOUBT;
	plan_put(ck, STAGE_ITEMS, inode_key(piece->ino), &inode.disk, sizeof(inode.disk));
}

static void verify_block(struct pass *pass, const struct piece *piece, uint64_t index, char *data,
			 bool read_again)
{
	struct lease_extent block = { piece->run.file_block + index, piece->run.block + index, 1 };
	struct checker *ck = pass->ck;

	if (read_again &&
	    volume_io(&ck->fs->vol, BLOCK_READ, (struct run){ block.block, 1 }, data)) {
		note_damage(pass, piece->ino, block.file_block, true);
		return;
	}
	if (!matches(ck, piece->ino, block, data)) {
		note_damage(pass, piece->ino, block.file_block, false);
		if (!is_recomputing(ck))
			return;
		checker_fail(ck, recompute(ck, piece->ino, block, data));
	}
	if (block.file_block != piece->size_bytes / BLOCK_BYTES)
		return;
	checker_fail(ck, decrypt_block(ck, piece->ino, block.file_block, data));
	check_tail(ck, piece, data);
}

static void verify_batch(struct pass *pass)
{
	struct checker *ck = pass->ck;
	struct io_batch batch;
	size_t at = 0;
	bool failed;

	io_init(&batch, &ck->fs->vol);
	for (size_t i = 0; i < pass->npieces; at += pass->pieces[i++].run.nblocks) {
		const struct lease_extent *run = &pass->pieces[i].run;

		io_add(&batch, BLOCK_READ, (struct run){ run->block, run->nblocks }, pass->buf[at]);
	}
	failed = io_run(&batch) != 0;
	at = 0;
	for (size_t i = 0; i < pass->npieces; i++)
		for (uint64_t j = 0; j < pass->pieces[i].run.nblocks && !ck->error; j++)
			verify_block(pass, &pass->pieces[i], j, pass->buf[at++], failed);
	ck->verified_bytes += pass->nblocks * BLOCK_BYTES;
	pass->npieces = pass->nblocks = 0;
	checker_progress(ck, "checking data", ck->verified_bytes, ck->data_bytes);
}

static void take_item(void *ctx, const struct item *item)
{
	struct pass *pass = ctx;
	struct extent extent;

	if (item->key.type == ITEM_INODE) {
		pass->inode.ino = item->key.ino;
		memcpy(&pass->inode.disk, item->value, sizeof(pass->inode.disk));
	}
	if (item->key.type != ITEM_EXTENT)
		return;
	extent = extent_from_item(item);
	for (uint64_t done = 0; !extent.unwritten && done < extent.nblocks && !pass->ck->error;) {
		uint64_t nblocks = MIN(extent.nblocks - done, BATCH_BLOCKS - pass->nblocks);

		pass->pieces[pass->npieces++] = (struct piece){
			.ino = item->key.ino,
			.size_bytes =
				pass->inode.ino == item->key.ino ? pass->inode.disk.size_bytes : 0,
			.run = { extent.file_block + done, extent.block + done, nblocks },
		};
		pass->nblocks += nblocks;
		done += nblocks;
		if (pass->nblocks == BATCH_BLOCKS)
			verify_batch(pass);
	}
}

int check_data(struct checker *ck)
{
	struct pass *pass = aligned_alloc(BLOCK_BYTES, sizeof(*pass));
	int err;

	if (!pass)
		return -ENOMEM;
	pass->ck = ck;
	pass->inode.ino = pass->npieces = pass->nblocks = 0;
	pass->damage = (struct damage){ 0 };
	err = checker_each_item(ck, take_item, pass);
	if (!err) {
		verify_batch(pass);
		report_damage(pass);
	}
	free(pass);
	err = err ?: ck->error;
	if (err || !is_recomputing(ck))
		return err;
	return csum_write_back(&ck->fs->csums) ?: volume_flush(&ck->fs->vol, false);
}
