/* Device labels, and putting a volume together from devices named in any order. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <uuid.h>

#include "common/crypto/crc32c.h"
#include "common/util.h"
#include "fs/core/volume/volume.h"

#define MAX_DEVICE_BLOCKS (MAX_VOLUME_BLOCKS << 8) /* a volume may use only a part of a device */

void seal_set(struct disk_seal *seal, const char *magic, size_t total_bytes)
{
	memcpy(seal->magic, magic, sizeof(seal->magic));
	seal->crc = crc32c(seal + 1, total_bytes - sizeof(*seal));
}

bool seal_holds(const struct disk_seal *seal, size_t total_bytes)
{
	return seal->crc == crc32c(seal + 1, total_bytes - sizeof(*seal));
}

static bool label_makes_sense(const struct disk_label *label)
{
	uint32_t stripe = label->stripe_blocks;

	return label->nmembers && label->nmembers <= FS_MAX_MEMBERS && stripe &&
	       !(stripe & (stripe - 1)) && stripe <= FS_MAX_STRIPE_BYTES / BLOCK_BYTES &&
	       label->meta_blocks <= MAX_VOLUME_BLOCKS && !label->name[FS_LABEL_MAX] &&
	       (!label->tail_block || label->tail_block - HEADER_BLOCKS <= MAX_DEVICE_BLOCKS) &&
	       (label->index < label->nmembers ||
		(label->index == LABEL_META_INDEX && label->meta_blocks));
}

static int read_copy(struct block_dev *dev, uint64_t block, struct disk_label *label)
{
	int err;

	if (block >= dev->size_bytes / BLOCK_BYTES)
		return -EMEDIUMTYPE;
	err = block_read(dev, label, BLOCK_BYTES, block * BLOCK_BYTES);
	if (err)
		return err;
	if (memcmp(label->seal.magic, LABEL_MAGIC, sizeof(label->seal.magic)) != 0)
		return -EMEDIUMTYPE;
	return seal_holds(&label->seal, BLOCK_BYTES) ? 0 : -EUCLEAN;
}

static int explain_no_label(const struct block_dev *dev, int err, struct diag *diag)
{
	if (err == -EMEDIUMTYPE)
		return diag_set(
			diag, err,
			"%s: not a gpunvme volume, or its first MiB is lost and its end has no copy; "
			"see --size in fsck.gpunvme, or make a new, empty one with mkfs.gpunvme",
			dev->name);
	if (err == -EUCLEAN)
		return diag_set(diag, err, "%s: both copies of its label are damaged", dev->name);
	return diag_set(diag, err, "%s: cannot read its label: %s", dev->name, strerror(-err));
}

uint64_t label_tail(const struct block_dev *dev, const struct disk_label *label)
{
	bool fits = label->tail_block + TAIL_BLOCKS <= dev->size_bytes / BLOCK_BYTES;

	return fits && !(label->flags & LABEL_TAIL_PENDING) ? label->tail_block : 0;
}

/* A label that does not name its own place is a file's data. */
static bool read_tail(struct block_dev *dev, struct disk_label *label)
{
	uint64_t nblocks = dev->size_bytes / BLOCK_BYTES, block = nblocks - TAIL_BLOCKS;

	return nblocks >= HEADER_BLOCKS + TAIL_BLOCKS && !read_copy(dev, block, label) &&
	       label_tail(dev, label) == block;
}

int label_explain_headless(const struct block_dev *dev, struct diag *diag)
{
	return diag_set(diag, -EUCLEAN,
			"%s: the labels in its first MiB are damaged or overwritten; "
			"fsck.gpunvme -y restores them from the device's end",
			dev->name);
}

int label_read(struct block_dev *dev, struct disk_label *out, struct diag *diag)
{
	_Alignas(BLOCK_BYTES) struct disk_label label;
	int ngood = 0, worst = -EMEDIUMTYPE;

	for (unsigned copy = 0; copy < HEADER_COPIES; copy++) {
		int err = read_copy(dev, (uint64_t)copy * HEADER_COPY_BLOCKS, &label);

		if (err) {
			worst = err == -EMEDIUMTYPE ? worst : err;
		} else if (!ngood || label.sequence > out->sequence) {
			*out = label;
			ngood = 1;
		} else if (memcmp(&label, out, sizeof(label)) == 0) {
			ngood++;
		}
	}
	if (!ngood && !read_tail(dev, &label))
		return explain_no_label(dev, worst, diag);
	if (!ngood)
		*out = label;
	if (out->version < OLDEST_VERSION || out->version > FORMAT_VERSION)
		return diag_set(
			diag, -EPROTONOSUPPORT,
			"%s: format version %u, but this program reads up to version %u; upgrade it",
			dev->name, out->version, FORMAT_VERSION);
	if (!label_makes_sense(out))
		return diag_set(diag, -EUCLEAN, "%s: its label has impossible values", dev->name);
	return ngood;
}

static uint64_t copy_block(const struct disk_label *label, unsigned copy)
{
	return copy == TAIL_COPY ? label->tail_block : (uint64_t)copy * HEADER_COPY_BLOCKS;
}

enum label_state label_state(struct block_dev *dev, const struct disk_label *label)
{
	_Alignas(BLOCK_BYTES) struct disk_label found;
	enum label_state state = LABEL_SOUND;

	for (unsigned copy = 0; copy < HEADER_COPIES + (label_tail(dev, label) != 0); copy++) {
		if (read_copy(dev, copy_block(label, copy), &found))
			return LABEL_DAMAGED;
		if (memcmp(&found, label, sizeof(found)) == 0)
			continue;
		if (found.sequence >= label->sequence)
			return LABEL_DAMAGED;
		state = LABEL_HALF_CHANGED;
	}
	return state;
}

/* A tail that is pending or cut short is written too, or an old key would outlive its change. */
int label_write(struct block_dev *dev, struct disk_label *label)
{
	bool has_tail = label->tail_block && label->tail_block < dev->size_bytes / BLOCK_BYTES;
	_Alignas(BLOCK_BYTES) struct disk_label buf;
	int err = 0;

	seal_set(&label->seal, LABEL_MAGIC, BLOCK_BYTES);
	for (unsigned copy = 0; copy < HEADER_COPIES + has_tail && !err; copy++) {
		uint64_t block = copy_block(label, copy);

		/* A copy that is already right may be the only good one. */
		if (!read_copy(dev, block, &buf) && memcmp(&buf, label, sizeof(buf)) == 0)
			continue;
		buf = *label;
		err = block_write(dev, &buf, BLOCK_BYTES, block * BLOCK_BYTES) ?: block_flush(dev);
	}
	return err;
}

int fs_erase_tails(struct block_dev *dev)
{
	_Alignas(BLOCK_BYTES) struct disk_label label = { 0 };
	uint64_t places[2];
	int err = 0;

	label_read(dev, &label, NULL); /* even one that is too new, or makes no sense */
	places[0] = label.tail_block;
	places[1] = dev->size_bytes / BLOCK_BYTES - TAIL_BLOCKS;
	for (size_t i = 0; i < ARRAY_SIZE(places) && !err; i++) {
		if (places[i] < HEADER_BLOCKS || read_copy(dev, places[i], &label) == -EMEDIUMTYPE)
			continue;
		memset(&label, 0, sizeof(label));
		err = block_write(dev, &label, BLOCK_BYTES, places[i] * BLOCK_BYTES)
			      ?: block_flush(dev);
	}
	return err;
}

int label_check_name(const char *name, struct diag *diag)
{
	if (strlen(name) <= FS_LABEL_MAX)
		return 0;
	return diag_set(diag, -EINVAL, "the label is %zu bytes long; the limit is %d", strlen(name),
			FS_LABEL_MAX);
}

void label_describe(const struct disk_label *label, struct fs_info *info)
{
	*info = (struct fs_info){
		.nmembers = label->nmembers,
		.has_meta = label->meta_blocks != 0,
		.encrypted = label_is_encrypted(label),
		.stripe_bytes = (uint64_t)label->stripe_blocks * BLOCK_BYTES,
	};
	memcpy(info->uuid, label->uuid, sizeof(info->uuid));
	memcpy(info->label, label->name, sizeof(info->label));
}

int fs_probe(struct block_dev *dev, struct diag *diag)
{
	struct disk_label label = { 0 };
	int ngood = label_read(dev, &label, diag);

	return ngood ? MIN(ngood, 0) : label_explain_headless(dev, diag);
}

bool fs_has_label(struct block_dev *dev)
{
	struct disk_label label;

	return label_read(dev, &label, NULL) >= 0;
}

static int check_features(const char *name, const struct disk_label *label, bool writable,
			  struct diag *diag)
{
	uint64_t incompat = label->incompat & ~INCOMPAT_SUPPORTED;
	uint64_t ro_compat = label->ro_compat & ~RO_COMPAT_SUPPORTED;

	if (incompat & INCOMPAT_LOG)
		return diag_set(diag, -EOPNOTSUPP,
				"%s: uses the feature 'log', which this program lacks; upgrade it",
				name);
	if (incompat)
		return diag_set(
			diag, -EOPNOTSUPP,
			"%s: uses the unknown feature 'incompat bit %d'; upgrade this program",
			name, __builtin_ctzll(incompat));
	if (ro_compat && writable)
		return diag_set(
			diag, -EOPNOTSUPP,
			"%s: uses the unknown feature 'ro_compat bit %d'; open it read-only, "
			"or upgrade this program",
			name, __builtin_ctzll(ro_compat));
	return 0;
}

static bool same_volume(const struct disk_label *a, const struct disk_label *b)
{
	return memcmp(a->uuid, b->uuid, sizeof(a->uuid)) == 0 && a->nmembers == b->nmembers &&
	       a->stripe_blocks == b->stripe_blocks && a->meta_blocks == b->meta_blocks &&
	       label_is_encrypted(a) == label_is_encrypted(b);
}

/* The volume that most of the devices belong to is the one that was meant. */
static size_t find_majority(const struct disk_label *labels, size_t count)
{
	size_t best = 0, best_votes = 0;

	for (size_t i = 0; i < count; i++) {
		size_t votes = 0;

		for (size_t j = 0; j < count; j++)
			votes += same_volume(&labels[i], &labels[j]);
		if (votes > best_votes) {
			best = i;
			best_votes = votes;
		}
	}
	return best;
}

static int place_device(struct volume *vol, struct block_dev *dev, const struct disk_label *label,
			struct diag *diag)
{
	bool is_meta = label->index == LABEL_META_INDEX;
	unsigned index = is_meta ? label->nmembers : label->index;
	struct block_dev **place = &vol->devs[index];

	if (*place && is_meta)
		return diag_set(diag, -EINVAL,
				"%s and %s are both the metadata device; list it once",
				(*place)->name, dev->name);
	if (*place)
		return diag_set(diag, -EINVAL, "%s and %s are both member %u of %u; list it once",
				(*place)->name, dev->name, label->index + 1, label->nmembers);
	*place = dev;
	vol->tails[index] = label_tail(dev, label);
	if (label->meta_blocks ? is_meta : label->index == 0)
		vol->label = *label;
	return 0;
}

static int place_devices(struct volume *vol, struct block_dev *const *devs,
			 const struct disk_label *labels, size_t ndevs, struct diag *diag)
{
	size_t chosen = find_majority(labels, ndevs);
	const struct disk_label *label = &labels[chosen];
	const char *name = devs[chosen]->name;
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(label->uuid, uuid);
	vol->ndevs = label->nmembers + (label->meta_blocks != 0);
	memset(vol->devs, 0, sizeof(vol->devs));
	for (size_t i = 0; i < ndevs; i++) {
		int err;

		if (!same_volume(&labels[i], label))
			return diag_set(diag, -EINVAL,
					"%s: belongs to a different volume than %s; leave it out",
					devs[i]->name, name);
		err = place_device(vol, devs[i], &labels[i], diag);
		if (err)
			return err;
	}
	for (unsigned i = 0; i < label->nmembers; i++)
		if (!vol->devs[i])
			return diag_set(
				diag, -ENXIO,
				"%s: member %u of %u is missing; list all %u devices with the UUID %s, which `gpunvme info` shows",
				name, i + 1, label->nmembers, vol->ndevs, uuid);
	if (!vol->devs[vol->ndevs - 1])
		return diag_set(
			diag, -ENXIO,
			"%s: the metadata device is missing; list all %u devices with the UUID %s, which `gpunvme info` shows",
			name, vol->ndevs, uuid);
	return 0;
}

int label_match(struct volume *vol, struct block_dev *const *devs, size_t ndevs, bool writable,
		struct diag *diag)
{
	struct disk_label *labels;
	int err = 0;

	if (!ndevs || ndevs > FS_MAX_DEVICES)
		return diag_set(diag, -EINVAL, "%zu devices given; a volume has 1 to %d", ndevs,
				FS_MAX_DEVICES);
	labels = calloc(ndevs, sizeof(*labels));
	if (!labels)
		return diag_set(diag, -ENOMEM, "out of memory");
	for (size_t i = 0; i < ndevs && !err; i++) {
		int ngood = label_read(devs[i], &labels[i], diag);

		err = ngood < 0 ? ngood : check_features(devs[i]->name, &labels[i], writable, diag);
		if (!ngood)
			vol->headless = devs[i];
		if (!err && devs[i]->size_bytes / BLOCK_BYTES < HEADER_BLOCKS)
			err = diag_set(diag, -EUCLEAN,
				       "%s: is shorter than its header; copy it again",
				       devs[i]->name);
		if (!err && writable && !devs[i]->writable)
			err = diag_set(diag, -EROFS, "%s: is not open for writing", devs[i]->name);
	}
	if (!err)
		err = place_devices(vol, devs, labels, ndevs, diag);
	free(labels);
	return err;
}
