/* Bringing a volume's headers up to date when it is opened for writing.
 *
 * A power cut may come anywhere. The labels get the new version first, so that an older program
 * refuses all that follows; and what is left undone is seen, and done, by the next writer. */
#include <string.h>

#include "fs/core/open.h"
#include "fs/core/txn.h"

bool upgrade_is_free(struct space *space, struct run run)
{
	for (uint64_t at = run.block; at < run_end(run); at = round_up(at + 1, GROUP_BLOCKS)) {
		uint64_t end = MIN(run_end(run) - round_down(at, GROUP_BLOCKS), GROUP_BLOCKS);
		struct bitmap *bitmap;

		if (space_bitmap(space, at / GROUP_BLOCKS, &bitmap) ||
		    bits_find(bitmap->busy, at % GROUP_BLOCKS, end, true) != end)
			return false;
	}
	return true;
}

static uint64_t stripe_of(const struct volume *vol, unsigned index)
{
	return index < vol->label.nmembers && vol->label.nmembers > 1 ? vol->label.stripe_blocks
								      : 1;
}

/* A block device that is larger than the volume needs may have been formatted in part, with --size,
 * and the rest of it is not ours to write. Returns 0 for no tail. */
static uint64_t choose_tail(const struct volume *vol, unsigned index,
			    const struct disk_label *label, bool use_ends)
{
	const struct block_dev *dev = vol->devs[index];
	uint64_t last = last_tail_block(dev), used = header_used_blocks(vol, index);

	if (!use_ends && label->tail_block >= used && label->tail_block <= last)
		return label->tail_block;
	if (last <= HEADER_BLOCKS)
		return 0;
	return use_ends || dev->is_file || last < used + stripe_of(vol, index) ? last : 0;
}

static int relabel(struct volume *vol, unsigned index, bool use_ends, uint64_t *tail)
{
	struct disk_label label;
	int ngood = label_read(vol->devs[index], &label, NULL), err = MIN(ngood, 0);

	if (!err && label.version != FORMAT_VERSION) {
		label.version = FORMAT_VERSION;
		err = header_relabel(vol, index, &label);
	}
	if (err)
		return err;
	*tail = choose_tail(vol, index, &label, use_ends);
	if (label.tail_block &&
	    (label.tail_block != *tail || *tail < header_used_blocks(vol, index)))
		err = header_move_tail(vol, index, 0);
	return err;
}

static uint64_t blocks_below(const struct volume *vol, unsigned index, uint64_t tail,
			     uint64_t nblocks)
{
	return tail ? MIN(nblocks, round_down(tail - HEADER_BLOCKS, stripe_of(vol, index)))
		    : nblocks;
}

/* Version 1 has its address space where the tails go. Those blocks are given up if they are free,
 * and can be spared. The number of groups never changes. */
static void trim_members(struct fs *fs, const uint64_t *tails, struct disk_record *record)
{
	const struct volume *vol = &fs->vol;
	uint64_t nblocks = record->member_blocks;
	struct run cut;

	for (unsigned i = 0; i < vol->label.nmembers; i++)
		nblocks = blocks_below(vol, i, tails[i], nblocks);
	cut.block = vol->layout.first_block + nblocks * vol->label.nmembers;
	cut.nblocks = vol->end_block - cut.block;
	if (cut.nblocks && div_round_up(cut.block, GROUP_BLOCKS) == vol->ngroups &&
	    txn_data_room(fs, TXN_GROW) >= cut.nblocks && upgrade_is_free(&fs->space, cut))
		record->member_blocks = nblocks;
}

static void trim_meta(struct fs *fs, const uint64_t *tails, struct disk_record *record)
{
	const struct volume *vol = &fs->vol;
	unsigned index = vol->label.nmembers;
	struct run cut = { blocks_below(vol, index, tails[index], vol->meta_blocks), 0 };

	cut.nblocks = vol->meta_blocks - cut.block;
	if (cut.nblocks && fs->space.meta->nfree >= cut.nblocks + MIN_NODE_ROOM_BLOCKS / 2 &&
	    upgrade_is_free(&fs->space, cut))
		record->meta_spare_blocks += cut.nblocks;
}

/* A commit of the record alone, after which the open volume starts from it. */
static int commit_record(struct fs *fs)
{
	struct disk_record *record = fs->next_record, *old = fs->vol.record;
	bool trimmed = record->member_blocks != old->member_blocks ||
		       record->meta_spare_blocks != old->meta_spare_blocks;
	int err;

	record->generation++;
	err = record_store(&fs->vol, record);
	if (err)
		return err;
	fs->vol.record = record;
	fs->next_record = old;
	fs->tree.generation = record->generation + 1;
	fs->next_ino = record->next_ino;
	if (!trimmed)
		return 0;
	space_destroy(&fs->space);
	err = volume_set_geometry(&fs->vol, record);
	return space_init(&fs->space, &fs->vol) ?: err ?: space_load(&fs->space);
}

static int update_record(struct fs *fs, const uint64_t *tails, bool skip_inodes)
{
	const struct volume *vol = &fs->vol;
	struct disk_record *record = fs->next_record;

	memcpy(record, vol->record, record_bytes(vol->record));
	if (skip_inodes)
		record->next_ino = MIN(record->next_ino + INODE_LEAD, MAX_COUNTER - 1);
	if (!fs->started) { /* reads use the geometry with no lock */
		trim_members(fs, tails, record);
		if (vol->label.meta_blocks)
			trim_meta(fs, tails, record);
	}
	if (memcmp(record, vol->record, sizeof(*record)) == 0 &&
	    (record->mark.tag || !stamp_is_due(vol)))
		return 0;
	return commit_record(fs);
}

static int add_tail(struct volume *vol, unsigned index, uint64_t tail)
{
	const char *why =
		tail ? "the volume needs those blocks; a mount adds one if they come free, or grow "
		       "it and run resize.gpunvme"
		     : "the volume ends before it does; resize.gpunvme adds one, but takes the "
		       "whole device";

	if (tail >= header_used_blocks(vol, index)) {
		int err = tail == vol->tails[index] ? 0 : header_move_tail(vol, index, tail);

		if (err != -ENOSPC)
			return err;
		why = "its host is full; a mount adds one once there is room";
	}
	volume_log(vol, "%s: has no copy of its header at its end, since %s",
		   vol->devs[index]->name, why);
	return 0;
}

/* A copy of an image has holes where its headers had zeros, and a commit must not need room there.
 */
static void reserve_headers(const struct volume *vol, unsigned index)
{
	for (unsigned copy = 0; copy < header_copies(vol, index); copy++)
		block_reserve(vol->devs[index], header_start(vol, index, copy) * BLOCK_BYTES,
			      (uint64_t)TAIL_BLOCKS * BLOCK_BYTES);
}

int upgrade_volume(struct fs *fs, bool use_ends, bool skip_inodes, struct diag *diag)
{
	struct volume *vol = &fs->vol;
	uint64_t tails[FS_MAX_DEVICES] = { 0 };
	unsigned i;
	int err = 0;

	for (i = 0; i < vol->ndevs && fs->options.back_images; i++)
		reserve_headers(vol, i);
	header_check(vol, true);
	for (i = 0; i < vol->ndevs && !err; i++)
		err = relabel(vol, i, use_ends, &tails[i]);
	if (err)
		return create_cannot_write(vol->devs[i - 1], err, diag);
	err = update_record(fs, tails, skip_inodes);
	if (err)
		return create_cannot_write(volume_primary(vol), err, diag);
	for (i = 0; i < vol->ndevs && !err; i++)
		err = add_tail(vol, i, tails[i]);
	return err ? create_cannot_write(vol->devs[i - 1], err, diag) : 0;
}
