/* Making a volume, and extending one over members that have grown. */
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <uuid.h>

#include "driver/units.h"
#include "fs/core/core.h"

#define MIN_NODE_ROOM_BLOCKS 2048 /* on a metadata device, beyond its tables */

static uint64_t blocks_past_header(const struct block_dev *dev)
{
	return dev->size_bytes / BLOCK_BYTES - HEADER_BLOCKS;
}

/* A volume's members are all the same size, and that is whole stripes. */
static uint64_t fit_members(const struct volume *vol, uint64_t limit_blocks)
{
	for (unsigned i = 0; i < vol->label.nmembers; i++)
		limit_blocks = MIN(limit_blocks, blocks_past_header(vol->devs[i]));
	return round_down(limit_blocks, vol->label.nmembers > 1 ? vol->label.stripe_blocks : 1);
}

static int count_groups(const struct volume *vol, uint64_t member_blocks, uint64_t *ngroups,
			struct diag *diag)
{
	*ngroups = div_round_up(vol->label.meta_blocks, GROUP_BLOCKS) +
		   div_round_up(member_blocks * vol->label.nmembers, GROUP_BLOCKS);
	if (*ngroups <= MAX_GROUPS)
		return 0;
	return diag_set(diag, -EFBIG, "%s: the volume would be larger than the limit, %s",
			vol->devs[0]->name, units_size(FS_MAX_VOLUME_BYTES).text);
}

static int add_device(struct volume *vol, struct block_dev *dev, struct diag *diag)
{
	for (unsigned i = 0; i < vol->ndevs; i++)
		if (vol->devs[i] == dev)
			return diag_set(diag, -EINVAL, "%s: is listed twice", dev->name);
	if (!dev->writable)
		return diag_set(diag, -EROFS, "%s: is not open for writing", dev->name);
	if (dev->size_bytes < FS_MIN_DEVICE_BYTES)
		return diag_set(diag, -ENOSPC, "%s: %s is too small; a device needs at least %s",
				dev->name, units_size(dev->size_bytes).text,
				units_size(FS_MIN_DEVICE_BYTES).text);
	vol->devs[vol->ndevs++] = dev;
	return 0;
}

static int plan_label(struct volume *vol, struct block_dev *const *members, size_t nmembers,
		      const struct fs_format_options *options, struct diag *diag)
{
	uint64_t stripe_bytes = options->stripe_bytes ?: FS_DEFAULT_STRIPE_BYTES;
	const char *name = options->label ?: "";
	int err = 0;

	if (!nmembers || nmembers > FS_MAX_MEMBERS)
		return diag_set(diag, -EINVAL, "%zu members given; a volume has 1 to %d", nmembers,
				FS_MAX_MEMBERS);
	if (strlen(name) > FS_LABEL_MAX)
		return diag_set(diag, -EINVAL, "the label is %zu bytes long; the limit is %d",
				strlen(name), FS_LABEL_MAX);
	if ((stripe_bytes & (stripe_bytes - 1)) || stripe_bytes < FS_MIN_STRIPE_BYTES ||
	    stripe_bytes > FS_MAX_STRIPE_BYTES)
		return diag_set(diag, -EINVAL, "a stripe of %s is not a power of two from %s to %s",
				units_size(stripe_bytes).text, units_size(FS_MIN_STRIPE_BYTES).text,
				units_size(FS_MAX_STRIPE_BYTES).text);
	for (size_t i = 0; i < nmembers && !err; i++)
		err = add_device(vol, members[i], diag);
	if (!err && options->meta)
		err = add_device(vol, options->meta, diag);
	if (err)
		return err;
	vol->label = (struct disk_label){
		.version = FORMAT_VERSION,
		.sequence = 1,
		.nmembers = nmembers,
		.stripe_blocks = stripe_bytes / BLOCK_BYTES,
		.meta_blocks = options->meta ? blocks_past_header(options->meta) : 0,
	};
	memcpy(vol->label.name, name, strlen(name));
	uuid_generate_random(vol->label.uuid);
	if (vol->key)
		key_fill_label(vol->key, &vol->label);
	return 0;
}

static int plan_record(struct volume *vol, struct diag *diag)
{
	uint64_t member_blocks = fit_members(vol, UINT64_MAX), ngroups, need_blocks;
	struct disk_record *record = vol->record;
	int err = count_groups(vol, member_blocks, &ngroups, diag);

	if (err)
		return err;
	if (!member_blocks)
		return diag_set(
			diag, -EINVAL,
			"a stripe of %s does not fit the smallest member; use a smaller one",
			units_size((uint64_t)vol->label.stripe_blocks * BLOCK_BYTES).text);
	need_blocks = ngroups * TABLE_BLOCKS + MIN_NODE_ROOM_BLOCKS;
	if (vol->label.meta_blocks && vol->label.meta_blocks < need_blocks)
		return diag_set(
			diag, -ENOSPC,
			"%s: is too small for this volume's metadata; it needs at least %s",
			volume_primary(vol)->name,
			units_size(round_up((HEADER_BLOCKS + need_blocks) * BLOCK_BYTES, MIB))
				.text);
	memcpy(record->uuid, vol->label.uuid, sizeof(record->uuid));
	record->nsummaries = div_round_up(ngroups, GROUPS_PER_SUMMARY);
	record->member_blocks = member_blocks;
	record->next_ino = FS_ROOT_INO + 1;
	record->ninodes = 1;
	record->areas[record->nareas++] = (struct disk_area){ 0, ngroups };
	if (getrandom(record->hash_seed, sizeof(record->hash_seed), 0) < 0)
		return diag_set(diag, -errno, "cannot get random bytes: %m");
	return 0;
}

static int wipe_device(struct block_dev *dev, const void *zeros, bool discard)
{
	struct block_req req = {
		.dev = dev,
		.op = BLOCK_DISCARD,
		.off_bytes = (uint64_t)HEADER_BLOCKS * BLOCK_BYTES,
		.len_bytes = blocks_past_header(dev) * BLOCK_BYTES,
	};
	int err = block_write(dev, zeros, req.off_bytes, 0) ?: block_flush(dev);

	if (!err && discard)
		block_run(&req, 1);
	return err;
}

static int cannot_write(const struct block_dev *dev, int err, struct diag *diag)
{
	return diag_set(diag, err, "%s: cannot write to it: %s", dev->name, strerror(-err));
}

static int wipe_devices(struct volume *vol, bool discard, struct diag *diag)
{
	size_t header_bytes = (size_t)HEADER_BLOCKS * BLOCK_BYTES;
	void *zeros = aligned_alloc(BLOCK_BYTES, header_bytes);
	int err = 0;

	if (!zeros)
		return diag_set(diag, -ENOMEM, "out of memory");
	memset(zeros, 0, header_bytes);
	for (unsigned i = 0; i < vol->ndevs && !err; i++) {
		err = wipe_device(vol->devs[i], zeros, discard);
		if (err)
			cannot_write(vol->devs[i], err, diag);
	}
	free(zeros);
	return err;
}

static int commit_root(struct fs *fs, const struct fs_format_options *options, struct diag *diag)
{
	struct inode root = {
		.ino = FS_ROOT_INO,
		.disk = { .parent = FS_ROOT_INO,
			  .atime = inode_now(),
			  .mode = S_IFDIR | 0755,
			  .uid = options->root_uid,
			  .gid = options->root_gid,
			  .nlink = 2 },
	};
	int err = volume_set_geometry(&fs->vol, fs->vol.record) ?: fs_init_parts(fs);

	fs_lock(fs);
	err = err ?: space_load(&fs->space) ?: btree_create(&fs->tree);
	err = err ?: inode_touch(fs, &root) ?: commit_all(fs);
	fs_unlock(fs);
	return err ? cannot_write(volume_primary(&fs->vol), err, diag) : 0;
}

/* They come last, so a format that is cut short leaves no volume. */
static int write_labels(struct volume *vol, struct diag *diag)
{
	for (unsigned i = 0; i < vol->ndevs; i++) {
		struct disk_label label = vol->label;
		int err;

		label.index = i < label.nmembers ? i : LABEL_META_INDEX;
		if (vol->devs[i] != volume_primary(vol))
			label.key_wrap = (struct disk_key_wrap){ 0 };
		err = label_write(vol->devs[i], &label);
		if (err)
			return cannot_write(vol->devs[i], err, diag);
	}
	return 0;
}

int fs_format(struct block_dev *const *members, size_t nmembers,
	      const struct fs_format_options *options, struct fs_info *info, struct diag *diag)
{
	struct fs *fs = fs_alloc(
		&(struct fs_options){ .cache_bytes = FS_MIN_CACHE_BYTES, .key = options->key });
	int err;

	if (!fs)
		return diag_set(diag, -ENOMEM, "out of memory");
	fs->vol.record = record_alloc();
	err = fs->vol.record ? 0 : diag_set(diag, -ENOMEM, "out of memory");
	err = err ?: plan_label(&fs->vol, members, nmembers, options, diag);
	err = err ?: plan_record(&fs->vol, diag);
	err = err ?: wipe_devices(&fs->vol, !options->no_discard, diag);
	err = err ?: commit_root(fs, options, diag) ?: write_labels(&fs->vol, diag);
	if (!err && info)
		fs_get_info(fs, info);
	fs_free(fs);
	return err;
}

static bool is_free(struct space *space, struct run run)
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

/* New tables go at the top of the metadata device, where nodes reach last. If they don't fit there,
 * they go at the start of the new space. */
static uint64_t place_tables(struct fs *fs, uint64_t nblocks)
{
	const struct volume *vol = &fs->vol;
	uint64_t top = vol->label.meta_blocks;

	for (unsigned i = 1; i < vol->nareas; i++)
		top = MIN(top, vol->areas[i].block);
	if (top > nblocks && fs->space.meta->nfree >= nblocks + MIN_NODE_ROOM_BLOCKS &&
	    is_free(&fs->space, (struct run){ top - nblocks, nblocks }))
		return top - nblocks;
	return vol->end_block;
}

/* Growth is one commit record: groups that were never written need no bitmap and no summary. */
static int grow(struct fs *fs, struct diag *diag)
{
	struct volume *vol = &fs->vol;
	struct disk_record *record = fs->next_record;
	uint64_t nmembers = vol->label.nmembers, member_blocks = fit_members(vol, UINT64_MAX);
	uint64_t ngroups, table_blocks;
	int err = count_groups(vol, member_blocks, &ngroups, diag);

	if (err)
		return err;
	memcpy(record, vol->record, record_bytes(vol->record));
	table_blocks = (ngroups - vol->ngroups) * TABLE_BLOCKS;
	if ((member_blocks - record->member_blocks) * nmembers <= table_blocks) {
		/* The new group would cost more than the growth brings. */
		ngroups = vol->ngroups;
		member_blocks = fit_members(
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
	record->generation++;
	err = record_store(vol, record);
	return err ? cannot_write(volume_primary(vol), err, diag) : 0;
}

int fs_grow(struct block_dev *const *devs, size_t ndevs, const struct fs_key *key,
	    struct fs_info *info, struct diag *diag)
{
	struct fs_options options = { .cache_bytes = FS_MIN_CACHE_BYTES, .key = key };
	struct fs *fs;
	int err = fs_assemble(devs, ndevs, &options, &fs, diag);

	if (err)
		return err;
	err = fs_prepare_writes(fs, diag) ?: grow(fs, diag);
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
