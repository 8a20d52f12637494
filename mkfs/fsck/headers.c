/* The copies of each label, and of the newest commit record. */
#include <stdlib.h>
#include <string.h>

#include "mkfs/fsck/checker.h"

static void check_label(struct checker *ck, struct block_dev *dev)
{
	struct disk_label label;

	if (label_read(dev, &label, NULL) == HEADER_COPIES)
		return;
	ck->headers_wrong = true;
	if (!label_is_half_changed(dev))
		problem(ck, "%s: a copy of its label is damaged", dev->name);
	else if (!ck->quiet)
		remark(ck,
		       "%s: a change of key was interrupted after one copy of the label; "
		       "the next mount writes the other",
		       dev->name);
}

static bool same(const void *a, const void *b, size_t start, size_t end)
{
	return memcmp((const char *)a + start, (const char *)b + start, end - start) == 0;
}

/* A power cut may leave any of a copy's sectors as they were. Either the first is then blank or
 * another record's, or it is right and only the lists of areas and summaries differ. */
static bool is_unfinished(const struct disk_record *copy, const struct disk_record *record)
{
	static const char blank[SECTOR_BYTES];
	size_t areas_end = (const char *)&record->areas[record->nareas] - (const char *)record;
	size_t end = sizeof(*record) + record->nsummaries * sizeof(record->summaries[0]);

	if (same(copy, record, 0, SECTOR_BYTES))
		return same(copy, record, areas_end, sizeof(*record)) &&
		       same(copy, record, end, record_bytes(record));
	if (same(copy, blank, 0, SECTOR_BYTES))
		return record->generation <= 2;
	return same(copy->uuid, record->uuid, 0, sizeof(copy->uuid)) &&
	       copy->generation <= record->generation && copy->seal.crc != record->seal.crc &&
	       !same(copy, record, sizeof(copy->seal), SECTOR_BYTES);
}

static void check_record_copy(struct checker *ck, unsigned index, struct disk_record *copy)
{
	const struct disk_record *record = ck->fs->vol.record;
	struct block_dev *dev = volume_primary(&ck->fs->vol);
	uint64_t block = record_block(record->generation, index);
	int err = block_read(dev, copy, record_bytes(record), block * BLOCK_BYTES);

	err = err ?: record_decrypt(&ck->fs->vol, record->generation, copy, record_bytes(record));
	if (!err && same(copy, record, 0, record_bytes(record)))
		return;
	ck->headers_wrong = true;
	if (err || !is_unfinished(copy, record))
		problem(ck, "%s: a copy of its commit record is damaged", dev->name);
	else if (!ck->quiet)
		remark(ck,
		       "%s: the last commit was interrupted after one copy of its record; "
		       "the next mount writes the other",
		       dev->name);
}

int check_headers(struct checker *ck)
{
	struct disk_record *copy = record_alloc();

	if (!copy)
		return -ENOMEM;
	for (unsigned i = 0; i < ck->fs->vol.ndevs; i++)
		check_label(ck, ck->fs->vol.devs[i]);
	for (unsigned i = 0; i < HEADER_COPIES; i++)
		check_record_copy(ck, i, copy);
	free(copy);
	return 0;
}
