/* Stamps, which tie each device to the history that the commit record is of.
 *
 * A commit that changes what the members hold draws a new mark. Until its record is durable, a
 * stamp accepts the old mark too, so that every power cut leaves devices that match. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/random.h>

#include "common/util.h"
#include "fs/core/volume/owner.h"

union stamp_block {
	_Alignas(BLOCK_BYTES) char bytes[BLOCK_BYTES];
	struct disk_stamp stamp;
};

static uint64_t stamp_off_bytes(const struct volume *vol, unsigned index, unsigned copy)
{
	return (header_start(vol, index, copy) + STAMP_BLOCK) * BLOCK_BYTES;
}

static bool is_confirmed(const struct disk_stamp *stamp)
{
	return stamp->other_tag == stamp->mark.tag;
}

static void fill(union stamp_block *block, struct disk_mark mark, uint64_t other_tag)
{
	memset(block, 0, sizeof(*block));
	block->stamp.mark = mark;
	block->stamp.other_tag = other_tag;
	seal_set(&block->stamp.seal, STAMP_MAGIC, sizeof(block->stamp));
}

/* A blank one is sound, and stands for no mark. */
static int read_copy(const struct volume *vol, unsigned index, unsigned copy,
		     struct disk_stamp *out)
{
	static const struct disk_stamp blank;
	union stamp_block block;
	int err = block_read(vol->devs[index], &block, BLOCK_BYTES,
			     stamp_off_bytes(vol, index, copy));

	if (err)
		return err;
	*out = block.stamp;
	if (memcmp(out, &blank, sizeof(blank)) == 0)
		return 0;
	return memcmp(out->seal.magic, STAMP_MAGIC, sizeof(out->seal.magic)) == 0 &&
			       seal_holds(&out->seal, sizeof(*out))
		       ? 0
		       : -EUCLEAN;
}

/* Writes the first `ncopies` on every device that has stamps. */
static int write_all(struct volume *vol, union stamp_block *block, unsigned ncopies)
{
	struct block_req reqs[FS_MAX_MEMBERS * (HEADER_COPIES + 1)];
	size_t count = 0;
	int err;

	for (unsigned i = 0; i < vol->ndevs; i++)
		for (unsigned copy = 0;
		     i != volume_primary_index(vol) && copy < MIN(ncopies, header_copies(vol, i));
		     copy++)
			reqs[count++] = (struct block_req){
				.dev = vol->devs[i],
				.op = BLOCK_WRITE,
				.off_bytes = stamp_off_bytes(vol, i, copy),
				.len_bytes = BLOCK_BYTES,
				.buf = block,
			};
	err = owner_check(vol->owner) ?: block_run(reqs, count);
	for (size_t i = 0; i < count; i++)
		if (reqs[i].result)
			volume_log(vol, "%s: cannot %s its stamp: %s", reqs[i].dev->name,
				   is_confirmed(&block->stamp) ? "confirm" : "write",
				   strerror(-reqs[i].result));
	return err;
}

/* Without a metadata device the members hold the tree, so every commit changes them. */
bool stamp_is_due(const struct volume *vol)
{
	const struct disk_mark *mark = &vol->record->mark;

	return vol->ndevs > 1 && vol->label.version > OLDEST_VERSION &&
	       (!vol->label.meta_blocks || !mark->tag || vol->data_generation > mark->generation);
}

int stamp_propose(struct volume *vol, struct disk_record *record)
{
	union stamp_block block;
	uint64_t tag;
	int err;

	if (!stamp_is_due(vol))
		return 0;
	if (getrandom(&tag, sizeof(tag), 0) < 0)
		return -errno;
	record->mark = (struct disk_mark){ record->generation, tag | 1 };
	fill(&block, record->mark, vol->record->mark.tag);
	err = write_all(vol, &block, HEADER_COPIES + 1);
	for (unsigned i = 0; i < vol->ndevs; i++)
		vol->unflushed[i] = true;
	return err;
}

/* It needs no flush, and may fail: the volume is sound without it. */
void stamp_confirm(struct volume *vol, const struct disk_record *record)
{
	union stamp_block block;

	if (record->mark.tag == vol->record->mark.tag)
		return;
	fill(&block, record->mark, record->mark.tag);
	write_all(vol, &block, 1);
}

static struct disk_stamp read_newest(const struct volume *vol, unsigned index)
{
	struct disk_stamp newest = { 0 }, stamp;

	for (unsigned copy = 0; copy < header_copies(vol, index); copy++)
		if (!read_copy(vol, index, copy, &stamp) &&
		    2 * stamp.mark.generation + is_confirmed(&stamp) >
			    2 * newest.mark.generation + is_confirmed(&newest))
			newest = stamp;
	return newest;
}

/* If every other device has the same stamp, it is the one with the records that is out of place. */
static bool all_agree(const struct volume *vol, uint64_t tag)
{
	for (unsigned i = 0; i < vol->ndevs; i++)
		if (i != volume_primary_index(vol) && read_newest(vol, i).mark.tag != tag)
			return false;
	return true;
}

int stamp_match(const struct volume *vol, unsigned index, struct diag *diag)
{
	struct {
		const char *name;
		uint64_t generation;
	} sides[2] = { { vol->devs[index]->name, 0 },
		       { volume_primary(vol)->name, vol->record->mark.generation } };
	uint64_t tag = vol->record->mark.tag;
	struct disk_stamp stamp;
	bool odd;

	if (index == volume_primary_index(vol))
		return 0;
	stamp = read_newest(vol, index);
	if (stamp.mark.tag == tag || stamp.other_tag == tag)
		return 0;
	sides[0].generation = stamp.mark.generation;
	odd = vol->ndevs > 2 ? all_agree(vol, stamp.mark.tag)
			     : sides[0].generation > sides[1].generation;
	return diag_set(
		diag, -ESTALE,
		"%s: does not match %s: one is an older copy, or is from a clone (their last "
		"commits are %" PRIu64 " and %" PRIu64 "); put the right device back",
		sides[odd].name, sides[!odd].name, sides[odd].generation, sides[!odd].generation);
}

int stamp_check(struct volume *vol, unsigned index, bool heal)
{
	struct disk_mark mark = vol->record->mark;
	struct block_dev *dev = vol->devs[index];
	union stamp_block block;
	int ndamaged = 0;

	if (index == volume_primary_index(vol))
		return 0;
	fill(&block, mark, mark.tag);
	for (unsigned copy = 0; copy < header_copies(vol, index); copy++) {
		struct disk_stamp stamp;
		bool damaged = read_copy(vol, index, copy, &stamp), healed;

		if (!damaged && stamp.mark.tag == mark.tag && (copy || is_confirmed(&stamp)))
			continue;
		healed =
			heal && !owner_check(vol->owner) &&
			!block_write(dev, &block, BLOCK_BYTES, stamp_off_bytes(vol, index, copy)) &&
			!block_flush(dev);
		if (damaged)
			header_report(vol, dev, "stamp", healed);
		ndamaged += damaged;
	}
	return ndamaged;
}
