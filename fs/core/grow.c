/* Extending a volume over members that have grown. */
#include <string.h>

#include "fs/core/commit.h"
#include "fs/core/open.h"
#include "fs/core/txn.h"
#include "fs/core/volume/owner.h"

/* New tables go at the top of the metadata device, where nodes reach last. If they don't fit there,
 * they go at the start of the new space. */
static uint64_t place_tables(struct fs *fs, uint64_t nblocks)
{
	const struct volume *vol = &fs->vol;
	uint64_t top = vol->meta_blocks;

	for (unsigned i = 1; i < vol->nareas; i++)
		top = MIN(top, vol->areas[i].block);
	if (top > nblocks && fs->space.meta->nfree >= nblocks + MIN_NODE_ROOM_BLOCKS &&
	    upgrade_is_free(&fs->space, (struct run){ top - nblocks, nblocks }))
		return top - nblocks;
	return vol->end_block;
}

/* Growth is one commit record: groups that were never written need no bitmap and no summary.
 * Returns 1 once it has put that in fs->next_record, or 0 if there is nothing to gain. */
static int plan_record(struct fs *fs, struct diag *diag)
{
	struct volume *vol = &fs->vol;
	struct disk_record *record = fs->next_record;
	uint64_t nmembers = vol->label.nmembers,
		 member_blocks = create_fit_members(vol, UINT64_MAX);
	uint64_t ngroups, table_blocks;
	int err = create_count_groups(vol, member_blocks, &ngroups, diag);

	if (err || member_blocks <= vol->record->member_blocks)
		return err;
	memcpy(record, vol->record, record_bytes(vol->record));
	table_blocks = (ngroups - vol->ngroups) * TABLE_BLOCKS;
	if ((member_blocks - record->member_blocks) * nmembers <= table_blocks) {
		/* The new group would cost more than the growth brings. */
		ngroups = vol->ngroups;
		member_blocks = create_fit_members(
			vol, (ngroups * GROUP_BLOCKS - vol->layout.first_block) / nmembers);
	}
	if (member_blocks == record->member_blocks)
		return 0;
	if (ngroups > vol->ngroups && record->nareas == MAX_AREAS)
		return diag_set(
			diag, -ENOSPC,
			"%s: has grown %u times, which is the limit; copy it to a new volume",
			volume_primary(vol)->name, MAX_AREAS - 1);
	if (ngroups > vol->ngroups)
		record->areas[record->nareas++] =
			(struct disk_area){ place_tables(fs, table_blocks),
					    ngroups - vol->ngroups };
	memset(&record->summaries[record->nsummaries], 0,
	       RECORD_BLOCKS * BLOCK_BYTES - sizeof(*record) -
		       record->nsummaries * sizeof(record->summaries[0]));
	record->nsummaries = div_round_up(ngroups, GROUPS_PER_SUMMARY);
	record->member_blocks = member_blocks;
	/* The commit then stamps the members, so a copy of one from before is refused by name. */
	vol->data_generation = fs->tree.generation;
	return 1;
}

/* The upgrade moves the tails out of the way first. */
static int grow_closed(struct fs *fs, struct diag *diag)
{
	int err = fs_prepare_writes(fs, diag) ?: upgrade_volume(fs, true, false, diag);

	err = err ?: plan_record(fs, diag);
	if (err <= 0)
		return err;
	fs->next_record->generation++;
	err = record_store(&fs->vol, fs->next_record);
	return err ? create_cannot_write(volume_primary(&fs->vol), err, diag) : 0;
}

static bool has_work(const struct volume *vol)
{
	for (unsigned i = 0; i < vol->ndevs && vol->label.version == FORMAT_VERSION; i++)
		if (vol->tails[i] != last_tail_block(vol->devs[i]))
			return true;
	return create_fit_members(vol, UINT64_MAX) > vol->record->member_blocks;
}

int fs_grow(struct block_dev *const *devs, size_t ndevs, const struct fs_key *key,
	    struct fs_info *info, struct diag *diag)
{
	struct fs_options options = { .cache_bytes = FS_MIN_CACHE_BYTES, .key = key };
	struct fs *fs;
	int err = fs_assemble(devs, ndevs, &options, &fs, diag);

	if (err)
		return err;
	if (has_work(&fs->vol))
		err = grow_closed(fs, diag);
	owner_release(fs->vol.owner);
	fs_free(fs);
	if (err || !info)
		return err;
	err = fs_assemble(devs, ndevs, &options, &fs, diag);
	if (err)
		return err;
	fs_get_info(fs, info);
	fs_free(fs);
	return 0;
}

/* A tail that fails halfway might be left valid on the device, and no longer be kept up to date. So
 * no commit may follow. */
static int move_tail(struct fs *fs, unsigned index, struct diag *diag)
{
	struct volume *vol = &fs->vol;
	struct block_dev *dev = vol->devs[index];
	uint64_t block = last_tail_block(dev);
	int err;

	if (block == vol->tails[index] || block < header_used_blocks(vol, index))
		return 0;
	err = block_reserve(dev, block * BLOCK_BYTES, (uint64_t)TAIL_BLOCKS * BLOCK_BYTES)
		      ?: txn_check(fs, header_move_tail(vol, index, block));
	return err ? create_cannot_write(dev, err, diag) : 0;
}

/* The new blocks may be written before the record is durable, like any others that are free. */
static int commit_growth(struct fs *fs, struct diag *diag)
{
	const struct disk_record *record = fs->next_record;
	struct volume *vol = &fs->vol;
	uint64_t nblocks =
		(record->member_blocks - vol->record->member_blocks) * vol->label.nmembers;
	struct run added = { vol->end_block, nblocks }, tables = { 0 };
	int err;

	if (space_make_room(&fs->space, div_round_up(run_end(added), GROUP_BLOCKS)))
		return diag_set(diag, -ENOMEM, "out of memory");
	volume_extend(vol, record);
	if (record->nareas > vol->record->nareas)
		tables = vol->areas[vol->nareas - 1];
	space_extend(&fs->space, added, tables);
	err = commit_next_record(fs);
	return err ? create_cannot_write(volume_primary(vol), err, diag) : 0;
}

int fs_grow_open(struct fs *fs, struct diag *diag)
{
	int err;

	fs_lock(fs);
	err = fs_hold_headers(fs, diag);
	for (unsigned i = 0; i < fs->vol.ndevs && !err; i++)
		err = block_notice_growth(fs->vol.devs[i], diag) ?: move_tail(fs, i, diag);
	err = err ?: plan_record(fs, diag);
	if (err > 0)
		err = commit_growth(fs, diag);
	fs_unlock(fs);
	return err;
}
