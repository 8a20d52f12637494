/* An open volume: its address space, its log and the cipher of its metadata. */
#include "fs/core/volume/volume.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/util.h"
#include "gpunvme/map.h"

unsigned volume_primary_index(const struct volume *vol)
{
	return vol->label.meta_blocks ? vol->label.nmembers : 0;
}

struct block_dev *volume_primary(const struct volume *vol)
{
	return vol->devs[volume_primary_index(vol)];
}

struct run volume_zone(const struct volume *vol, bool meta)
{
	uint64_t end_block = __atomic_load_n(&vol->end_block, __ATOMIC_RELAXED);

	if (meta && vol->label.meta_blocks)
		return (struct run){ 0, vol->meta_blocks };
	return (struct run){ vol->layout.first_block, end_block - vol->layout.first_block };
}

bool volume_holds(const struct volume *vol, struct run run, bool meta)
{
	struct run zone = volume_zone(vol, meta);
	unsigned nareas = __atomic_load_n(&vol->nareas, __ATOMIC_ACQUIRE);

	if (!run.nblocks || run.block < zone.block || run.block >= run_end(zone) ||
	    run.nblocks > run_end(zone) - run.block)
		return false;
	for (unsigned i = 0; i < nareas; i++)
		if (run.block < run_end(vol->areas[i]) && vol->areas[i].block < run_end(run))
			return false;
	return true;
}

/* The first area is at block 0, so that 0 never names a node or file data. */
static int set_areas(struct volume *vol, const struct disk_record *record)
{
	uint64_t ngroups = 0;

	if (!record->nareas || record->nareas > MAX_AREAS || record->areas[0].block)
		return -EUCLEAN;
	for (vol->nareas = 0; vol->nareas < record->nareas; vol->nareas++) {
		struct disk_area area = record->areas[vol->nareas];
		struct run run = { area.block, area.ngroups * TABLE_BLOCKS };

		if (area.ngroups > MAX_GROUPS ||
		    !(volume_holds(vol, run, true) || volume_holds(vol, run, false)))
			return -EUCLEAN;
		vol->areas[vol->nareas] = run;
		ngroups += area.ngroups;
	}
	return ngroups == vol->ngroups ? 0 : -EUCLEAN;
}

int volume_set_geometry(struct volume *vol, const struct disk_record *record)
{
	const struct disk_label *label = &vol->label;
	const struct lease_layout layout = {
		.first_block = round_up(label->meta_blocks, GROUP_BLOCKS),
		.member_first_block = HEADER_BLOCKS,
		.stripe_blocks = label->stripe_blocks,
		.nmembers = label->nmembers,
		.members = vol->devs,
	};

	if (!record->member_blocks || record->member_blocks > MAX_VOLUME_BLOCKS ||
	    (label->nmembers > 1 && record->member_blocks % label->stripe_blocks) ||
	    record->meta_spare_blocks >= MAX(label->meta_blocks, 1))
		return -EUCLEAN;
	vol->meta_blocks = label->meta_blocks - record->meta_spare_blocks;
	/* A migration comes here again, when other threads are already reading the layout. */
	if (memcmp(&vol->layout, &layout, sizeof(layout)) != 0)
		vol->layout = layout;
	vol->end_block = vol->layout.first_block + record->member_blocks * label->nmembers;
	vol->ngroups = div_round_up(vol->end_block, GROUP_BLOCKS);
	if (vol->ngroups > MAX_GROUPS ||
	    record->nsummaries != div_round_up(vol->ngroups, GROUPS_PER_SUMMARY))
		return -EUCLEAN;
	return set_areas(vol, record);
}

void volume_extend(struct volume *vol, const struct disk_record *record)
{
	uint64_t end_block = vol->layout.first_block + record->member_blocks * vol->label.nmembers;
	struct disk_area last = record->areas[record->nareas - 1];

	if (record->nareas > vol->nareas)
		vol->areas[vol->nareas] = (struct run){ last.block, last.ngroups * TABLE_BLOCKS };
	/* The area before the count; pairs with volume_holds(). */
	__atomic_store_n(&vol->nareas, record->nareas, __ATOMIC_RELEASE);
	__atomic_store_n(&vol->end_block, end_block, __ATOMIC_RELAXED);
	vol->ngroups = div_round_up(end_block, GROUP_BLOCKS);
}

uint64_t volume_table(const struct volume *vol, uint64_t group)
{
	const struct run *area = vol->areas;
	uint64_t skip = group * TABLE_BLOCKS;

	for (; skip >= area->nblocks; area++)
		skip -= area->nblocks;
	return area->block + skip;
}

uint64_t volume_csum_block(const struct volume *vol, uint64_t block)
{
	return volume_table(vol, block / GROUP_BLOCKS) + TABLE_CSUMS +
	       block % GROUP_BLOCKS / CSUMS_PER_PAGE;
}

uint64_t lease_locate(const struct lease_layout *layout, uint64_t block, struct block_dev **dev,
		      uint64_t *off_bytes)
{
	const struct gnv_map map = { .nmembers = layout->nmembers,
				     .stripe_shift = __builtin_ctz(layout->stripe_blocks),
				     .member_first_block = layout->member_first_block };
	struct gnv_piece place;
	uint64_t adjacent = gnv_map_locate(&map, block - layout->first_block, &place);

	*dev = layout->members[place.member];
	*off_bytes = place.block * BLOCK_BYTES;
	return MIN(adjacent, MAX_VOLUME_BLOCKS - block);
}

void volume_log(const struct volume *vol, const char *format, ...)
{
	struct diag raw, line;
	va_list args;

	if (!vol->log)
		return;
	va_start(args, format);
	vsnprintf(raw.text, sizeof(raw.text), format, args);
	va_end(args);
	vol->log(vol->log_ctx, diag_escape(line.text, sizeof(line.text), raw.text));
}

int volume_crypt(const struct volume *vol, enum cipher_direction direction, struct run run,
		 void *buf)
{
	struct cipher *cipher;
	int err;

	if (!vol->key)
		return 0;
	cipher = key_cipher(vol->key, 0, direction);
	err = cipher_run(cipher, run.block, buf, buf, run.nblocks);
	cipher_put(cipher);
	return err;
}
