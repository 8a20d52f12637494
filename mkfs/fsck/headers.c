/* Each device's size, and the copies of its label, its stamp and the newest commit record. */
#include <stdlib.h>
#include <string.h>

#include "mkfs/fsck/checker.h"

static void check_label(struct checker *ck, struct block_dev *dev)
{
	struct disk_label label;
	int ngood = label_read(dev, &label, NULL);
	enum label_state state = ngood > 0 ? label_state(dev, &label) : LABEL_DAMAGED;

	ck->headers_wrong |= state != LABEL_SOUND;
	if (!ngood)
		problem(ck, "%s: the labels in its first MiB are lost; its end has a copy",
			dev->name);
	else if (state == LABEL_DAMAGED)
		problem(ck, "%s: a copy of its label is damaged", dev->name);
	else if (state == LABEL_HALF_CHANGED && !ck->quiet)
		remark(ck,
		       "%s: a change of key, label or size was interrupted between the label's "
		       "copies; the next mount writes the others",
		       dev->name);
}

static void check_device(struct checker *ck, unsigned index)
{
	struct volume *vol = &ck->fs->vol;
	uint64_t nbefore = ck->nproblems, size_bytes;
	struct diag why;

	if (header_check_size(vol, index, true, &size_bytes, &why)) {
		problem(ck, "%s", why.text);
		ck->cut_short = true;
	}
	check_label(ck, vol->devs[index]);
	if (stamp_match(vol, index, &why))
		problem(ck, "%s", why.text);
	else if (stamp_check(vol, index, false))
		problem(ck, "%s: a copy of its stamp is damaged", vol->devs[index]->name);
	ck->headers_wrong |= ck->nproblems != nbefore;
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
	uint64_t block = record_place(&ck->fs->vol, record->generation, index);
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
		       "the next mount writes the others",
		       dev->name);
}

int check_headers(struct checker *ck)
{
	const struct volume *vol = &ck->fs->vol;
	struct disk_record *copy = record_alloc();

	if (!copy)
		return -ENOMEM;
	for (unsigned i = 0; i < vol->ndevs; i++)
		check_device(ck, i);
	for (unsigned i = 0; i < header_copies(vol, volume_primary_index(vol)); i++)
		check_record_copy(ck, i, copy);
	free(copy);
	return 0;
}
