/* Making a volume. */
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <uuid.h>

#include "common/units.h"
#include "fs/core/commit.h"
#include "fs/core/names/inode.h"
#include "fs/core/open.h"
#include "fs/core/volume/owner.h"

static uint64_t blocks_between_headers(const struct block_dev *dev)
{
	return MAX(last_tail_block(dev), HEADER_BLOCKS) - HEADER_BLOCKS;
}

uint64_t create_fit_members(const struct volume *vol, uint64_t limit_blocks)
{
	for (unsigned i = 0; i < vol->label.nmembers; i++)
		limit_blocks = MIN(limit_blocks, blocks_between_headers(vol->devs[i]));
	return round_down(limit_blocks, vol->label.nmembers > 1 ? vol->label.stripe_blocks : 1);
}

int create_count_groups(const struct volume *vol, uint64_t member_blocks, uint64_t *ngroups,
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
	vol->tails[vol->ndevs] = last_tail_block(dev);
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
	if (label_check_name(name, diag))
		return -EINVAL;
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
		.meta_blocks = options->meta ? blocks_between_headers(options->meta) : 0,
	};
	memcpy(vol->label.name, name, strlen(name));
	uuid_generate_random(vol->label.uuid);
	if (vol->key)
		key_fill_label(vol->key, &vol->label);
	return 0;
}

static int plan_record(struct volume *vol, struct diag *diag)
{
	uint64_t member_blocks = create_fit_members(vol, UINT64_MAX), ngroups, need_blocks;
	struct disk_record *record = vol->record;
	int err = create_count_groups(vol, member_blocks, &ngroups, diag);

	if (err)
		return err;
	if (!member_blocks)
		return diag_set(
			diag, -EINVAL,
			"a stripe of %s does not fit the smallest member; use a smaller one",
			units_size((uint64_t)vol->label.stripe_blocks * BLOCK_BYTES).text);
	need_blocks = ngroups * TABLE_BLOCKS + MIN_NODE_ROOM_BLOCKS;
	if (vol->label.meta_blocks && vol->label.meta_blocks < need_blocks)
		return diag_set(diag, -ENOSPC,
				"%s: is too small for this volume's metadata; it needs at least %s",
				volume_primary(vol)->name,
				units_size(round_up((HEADER_BLOCKS + need_blocks + TAIL_BLOCKS) *
							    BLOCK_BYTES,
						    MIB))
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
		.len_bytes = blocks_between_headers(dev) * BLOCK_BYTES,
	};
	int err = fs_erase_tails(dev) ?: block_write(dev, zeros, req.off_bytes, 0);

	err = err
		      ?: block_write(dev, zeros, (size_t)TAIL_BLOCKS * BLOCK_BYTES,
				     last_tail_block(dev) * BLOCK_BYTES);
	err = err ?: block_flush(dev);
	if (!err && discard)
		block_run(&req, 1);
	return err;
}

int create_cannot_write(const struct block_dev *dev, int err, struct diag *diag)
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
			create_cannot_write(vol->devs[i], err, diag);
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
	err = err ?: owner_create(&fs->vol);
	fs_unlock(fs);
	return err ? create_cannot_write(volume_primary(&fs->vol), err, diag) : 0;
}

/* They come last, so a format that is cut short leaves no volume. */
static int write_labels(struct volume *vol, struct diag *diag)
{
	for (unsigned i = 0; i < vol->ndevs; i++) {
		struct disk_label label = vol->label;
		int err;

		label.index = i < label.nmembers ? i : LABEL_META_INDEX;
		label.tail_block = vol->tails[i];
		if (vol->devs[i] != volume_primary(vol))
			label.key_wrap = (struct disk_key_wrap){ 0 };
		err = label_write(vol->devs[i], &label);
		if (err)
			return create_cannot_write(vol->devs[i], err, diag);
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
