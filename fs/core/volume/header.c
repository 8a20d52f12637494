/* The copies of the header, as a whole: healing them, and adding, moving and erasing tails. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/units.h"
#include "common/util.h"
#include "fs/core/volume/owner.h"

#define TAIL_BYTES ((size_t)TAIL_BLOCKS * BLOCK_BYTES)

_Static_assert(3 * RECORD_BLOCKS <= TAIL_BLOCKS, "the tail holds both slots");

void header_report(const struct volume *vol, const struct block_dev *dev, const char *what,
		   bool healed)
{
	volume_log(vol, "%s: a copy of its %s %s", dev->name, what,
		   healed ? "was damaged, and has been rewritten" : "is damaged");
}

/* Returns 1 if a copy is damaged. */
static int check_label(struct volume *vol, struct block_dev *dev, bool heal)
{
	struct disk_label label;
	bool found = label_read(dev, &label, NULL) >= 0;
	enum label_state state = found ? label_state(dev, &label) : LABEL_DAMAGED;
	bool healed;

	if (found && strcmp(label.name, vol->label.name) != 0) {
		memcpy(label.name, vol->label.name, sizeof(label.name));
		label.sequence++;
		state = MAX(state, LABEL_HALF_CHANGED);
	}
	if (state == LABEL_SOUND)
		return 0;
	healed = heal && found && !owner_check(vol->owner) && !block_flush(dev) &&
		 !label_write(dev, &label);
	if (state == LABEL_DAMAGED)
		header_report(vol, dev, "label", healed);
	else
		volume_log(vol, "%s: a change of key, label or size was interrupted; %s", dev->name,
			   healed ? "it has now been finished"
				  : "a copy of the label has the old one until a writable mount");
	return state == LABEL_DAMAGED;
}

int header_check(struct volume *vol, bool heal)
{
	int ndamaged = record_check(vol, heal);

	for (unsigned i = 0; i < vol->ndevs && ndamaged >= 0; i++)
		ndamaged += stamp_check(vol, i, heal) + check_label(vol, vol->devs[i], heal);
	return ndamaged;
}

int header_relabel(struct volume *vol, unsigned index, struct disk_label *label)
{
	struct block_dev *dev = vol->devs[index];
	int err;

	label->sequence++;
	err = owner_check(vol->owner) ?: label_write(dev, label);
	vol->tails[index] = label_tail(dev, label);
	if (dev == volume_primary(vol)) /* reads in flight use the rest of it */
		vol->label.version = label->version;
	return err;
}

static int rename_device(struct volume *vol, unsigned index, const char *name)
{
	struct disk_label label;
	int ngood = label_read(vol->devs[index], &label, NULL);

	if (ngood < 0)
		return ngood;
	strncpy(label.name, name, FS_LABEL_MAX);
	/* A copy that an interrupted change wrote may be the only whole one, and not yet durable.
	 */
	return block_flush(vol->devs[index]) ?: header_relabel(vol, index, &label);
}

int header_rename(struct volume *vol, const char *name)
{
	unsigned primary = volume_primary_index(vol);
	int err = rename_device(vol, primary, name);

	if (!err)
		strncpy(vol->label.name, name, FS_LABEL_MAX);
	for (unsigned i = 0; i < vol->ndevs && !err; i++)
		err = i == primary ? 0 : rename_device(vol, i, name);
	return err;
}

/* The label points to the tail until it is gone, so that a change of key can always find it. */
static int erase_tail(struct volume *vol, unsigned index, struct disk_label *label, char *buf)
{
	struct block_dev *dev = vol->devs[index];
	uint64_t block = label->tail_block;
	int err;

	label->flags |= LABEL_TAIL_PENDING;
	err = header_relabel(vol, index, label);
	memset(buf, 0, BLOCK_BYTES);
	if (!err && block < dev->size_bytes / BLOCK_BYTES)
		err = block_write(dev, buf, BLOCK_BYTES, block * BLOCK_BYTES) ?: block_flush(dev);
	label->flags &= ~LABEL_TAIL_PENDING;
	label->tail_block = 0;
	return err ?: header_relabel(vol, index, label);
}

/* A record's cipher goes by its slot alone, so the first copy's bytes serve as they are. */
static int write_tail(struct volume *vol, unsigned index, struct disk_label *label, uint64_t block,
		      char *buf)
{
	size_t skip_bytes = (size_t)STAMP_BLOCK * BLOCK_BYTES;
	struct block_dev *dev = vol->devs[index];
	int err = block_read(dev, buf, TAIL_BYTES - skip_bytes, skip_bytes);

	label->flags |= LABEL_TAIL_PENDING;
	label->tail_block = block;
	err = err ?: header_relabel(vol, index, label);
	err = err
		      ?: block_write(dev, buf, TAIL_BYTES - skip_bytes,
				     block * BLOCK_BYTES + skip_bytes);
	err = err ?: block_flush(dev);
	label->flags &= ~LABEL_TAIL_PENDING;
	return err ?: header_relabel(vol, index, label);
}

int header_move_tail(struct volume *vol, unsigned index, uint64_t block)
{
	struct disk_label label;
	char *buf = aligned_alloc(BLOCK_BYTES, TAIL_BYTES);
	int ngood = buf ? label_read(vol->devs[index], &label, NULL) : -ENOMEM, err = MIN(ngood, 0);

	if (!err && label.tail_block && label.tail_block != block)
		err = erase_tail(vol, index, &label, buf);
	if (!err && block && vol->tails[index] != block)
		err = write_tail(vol, index, &label, block, buf);
	free(buf);
	return err;
}

uint64_t header_used_blocks(const struct volume *vol, unsigned index)
{
	return HEADER_BLOCKS +
	       (index < vol->label.nmembers ? vol->record->member_blocks : vol->meta_blocks);
}

int header_check_size(const struct volume *vol, unsigned index, bool with_tail,
		      uint64_t *size_bytes, struct diag *diag)
{
	uint64_t used_bytes = header_used_blocks(vol, index) * BLOCK_BYTES;
	struct block_dev *dev = vol->devs[index];
	struct disk_label label;

	*size_bytes = used_bytes;
	if (vol->tails[index])
		*size_bytes = (vol->tails[index] + TAIL_BLOCKS) * BLOCK_BYTES;
	else if (label_read(dev, &label, NULL) >= 0 && label.tail_block)
		*size_bytes = MAX(used_bytes, (label.tail_block + TAIL_BLOCKS) * BLOCK_BYTES);
	if (dev->size_bytes >= (with_tail ? *size_bytes : used_bytes))
		return 0;
	return diag_set(diag, -EUCLEAN, "%s: is %s shorter than the %s that the volume has on it",
			dev->name, units_size(*size_bytes - dev->size_bytes).text,
			units_size(*size_bytes).text);
}
