/* Commit records: two slots that alternate, with two copies of each. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/units.h"
#include "common/util.h"
#include "fs/core/volume/volume.h"

#define RECORD_BYTES ((size_t)RECORD_BLOCKS * BLOCK_BYTES)
#define MAX_SUMMARIES (MAX_GROUPS / GROUPS_PER_SUMMARY)

_Static_assert(sizeof(struct disk_record) + MAX_SUMMARIES * sizeof(struct disk_slot) <=
		       RECORD_BYTES,
	       "the largest record fits its slot");
_Static_assert(FS_MAX_VOLUME_BYTES == MAX_VOLUME_BLOCKS * BLOCK_BYTES, "the limits agree");

struct disk_record *record_alloc(void)
{
	void *record = aligned_alloc(BLOCK_BYTES, RECORD_BYTES);

	return record ? memset(record, 0, RECORD_BYTES) : NULL;
}

size_t record_bytes(const struct disk_record *record)
{
	return round_up(sizeof(*record) + record->nsummaries * sizeof(struct disk_slot),
			BLOCK_BYTES);
}

static uint64_t record_off_bytes(uint64_t generation, unsigned copy)
{
	return record_block(generation, copy) * BLOCK_BYTES;
}

/* XTS treats every 16 bytes by themselves, so the first can simply be put back. */
static int crypt_block(struct cipher *cipher, uint64_t generation, size_t index, char *block)
{
	uint64_t tweak = RECORD_TWEAK + record_block(generation, 0) + index;
	char clear[RECORD_CLEAR_BYTES];
	int err;

	memcpy(clear, block, sizeof(clear));
	err = cipher_run(cipher, tweak, block, block, 1);
	if (!index)
		memcpy(block, clear, sizeof(clear));
	return err;
}

/* A sector that was never written stays blank, so a torn record looks as it does unencrypted. */
int record_decrypt(const struct volume *vol, uint64_t generation, struct disk_record *record,
		   size_t len_bytes)
{
	static const char blank[SECTOR_BYTES];
	struct cipher *cipher;
	int err = 0;

	if (!vol->key)
		return 0;
	cipher = key_cipher(vol->key, 0, CIPHER_DECRYPT);
	for (size_t index = 0; index < len_bytes / BLOCK_BYTES && !err; index++) {
		char(*sectors)[SECTOR_BYTES] = (void *)((char *)record + index * BLOCK_BYTES);
		bool was_blank[BLOCK_BYTES / SECTOR_BYTES];

		for (size_t i = 0; i < ARRAY_SIZE(was_blank); i++)
			was_blank[i] = memcmp(sectors[i], blank, SECTOR_BYTES) == 0;
		err = crypt_block(cipher, generation, index, (char *)sectors);
		for (size_t i = 0; i < ARRAY_SIZE(was_blank); i++)
			if (was_blank[i])
				memset(sectors[i], 0, SECTOR_BYTES);
	}
	cipher_put(cipher);
	return err;
}

/* Copies `record` to `out`, as it is to be on disk. */
static int encode(const struct volume *vol, const struct disk_record *record,
		  struct disk_record *out)
{
	struct cipher *cipher = vol->key ? key_cipher(vol->key, 0, CIPHER_ENCRYPT) : NULL;
	size_t len_bytes = record_bytes(record);
	int err = 0;

	memcpy(out, record, len_bytes);
	for (size_t index = 0; cipher && index < len_bytes / BLOCK_BYTES && !err; index++)
		err = crypt_block(cipher, record->generation, index,
				  (char *)out + index * BLOCK_BYTES);
	if (cipher)
		cipher_put(cipher);
	seal_set(&out->seal, RECORD_MAGIC, len_bytes);
	return err;
}

/* On -EUCLEAN, the first block has still been decrypted. */
static int read_copy(struct volume *vol, uint64_t slot, unsigned copy, struct disk_record *record)
{
	int err =
		block_read(volume_primary(vol), record, RECORD_BYTES, record_off_bytes(slot, copy));
	bool sealed;

	if (err)
		return err;
	sealed = memcmp(record->seal.magic, RECORD_MAGIC, sizeof(record->seal.magic)) == 0 &&
		 record->nsummaries <= MAX_SUMMARIES &&
		 seal_holds(&record->seal, record_bytes(record));
	err = record_decrypt(vol, slot, record, sealed ? record_bytes(record) : BLOCK_BYTES);
	if (err)
		return err;
	if (!sealed || memcmp(record->uuid, vol->label.uuid, sizeof(record->uuid)) != 0 ||
	    record->generation % 2 != slot % 2)
		return -EUCLEAN;
	return 0;
}

/* A slot that can't be read at all may hold the newest commit, and the one before it is not safe
 * to use: its blocks may have been reused. */
static int read_slot(struct volume *vol, unsigned slot, struct disk_record *scratch)
{
	unsigned nreadable = 0;
	int err = 0;

	for (unsigned copy = 0; copy < HEADER_COPIES; copy++) {
		err = read_copy(vol, slot, copy, scratch);
		nreadable += !err || err == -EUCLEAN;
		if (!err && scratch->generation > vol->record->generation)
			memcpy(vol->record, scratch, RECORD_BYTES);
	}
	return nreadable ? 0 : err;
}

static int check_size(const struct block_dev *dev, uint64_t nblocks, struct diag *diag)
{
	uint64_t need_bytes = (HEADER_BLOCKS + nblocks) * BLOCK_BYTES;

	if (dev->size_bytes >= need_bytes)
		return 0;
	return diag_set(diag, -EUCLEAN, "%s: is %s shorter than the %s that the volume has on it",
			dev->name, units_size(need_bytes - dev->size_bytes).text,
			units_size(need_bytes).text);
}

static int check_record(struct volume *vol, struct diag *diag)
{
	const struct disk_record *record = vol->record;
	const char *name = volume_primary(vol)->name;
	int err = 0;

	if (!record->generation)
		return diag_set(diag, -EUCLEAN, "%s: every copy of its commit record is damaged",
				name);
	if (volume_set_geometry(vol, record) || record->generation >= MAX_COUNTER ||
	    record->next_ino >= MAX_COUNTER || record->next_ino <= FS_ROOT_INO ||
	    record->root_level >= MAX_HEIGHT || record->root.generation > record->generation)
		return diag_set(diag, -EUCLEAN, "%s: its commit record has impossible values",
				name);
	for (unsigned i = 0; i < vol->label.nmembers && !err; i++)
		err = check_size(vol->devs[i], record->member_blocks, diag);
	return err;
}

int record_load(struct volume *vol, struct diag *diag)
{
	struct disk_record *scratch;
	int err = key_check(vol->key, volume_primary(vol), &vol->label, diag)
			  ?: check_size(volume_primary(vol), vol->label.meta_blocks, diag);

	if (err)
		return err;
	scratch = record_alloc();
	vol->record = record_alloc();
	err = scratch && vol->record ? 0 : -ENOMEM;
	for (unsigned slot = 0; slot < 2 && !err; slot++)
		err = read_slot(vol, slot, scratch);
	free(scratch);
	if (err)
		return diag_set(diag, err, "%s: cannot read its commit record: %s",
				volume_primary(vol)->name, strerror(-err));
	return check_record(vol, diag);
}

static int write_copies(struct volume *vol, const struct disk_record *record, void *encoded)
{
	struct block_req reqs[HEADER_COPIES];
	int err;

	for (unsigned copy = 0; copy < HEADER_COPIES; copy++)
		reqs[copy] = (struct block_req){
			.dev = volume_primary(vol),
			.op = BLOCK_WRITE,
			.off_bytes = record_off_bytes(record->generation, copy),
			.len_bytes = record_bytes(record),
			.buf = encoded,
		};
	err = block_run(reqs, HEADER_COPIES);
	if (!err) /* the record, before anyone is told, and before freed blocks are reused */
		err = block_flush(volume_primary(vol));
	if (err)
		volume_log(vol, "%s: cannot write the commit record: %s", volume_primary(vol)->name,
			   strerror(-err));
	return err;
}

int record_store(struct volume *vol, struct disk_record *record)
{
	struct disk_record *encoded = aligned_alloc(BLOCK_BYTES, record_bytes(record));
	int err = encoded ? encode(vol, record, encoded) : -ENOMEM;

	if (!err) {
		record->seal = encoded->seal;
		/* All that the record refers to, before the record. */
		err = volume_flush(vol, false) ?: write_copies(vol, record, encoded);
	}
	free(encoded);
	return err;
}

static void report_copy(struct volume *vol, const struct block_dev *dev, const char *what,
			bool healed)
{
	volume_log(vol, "%s: a copy of its %s %s", dev->name, what,
		   healed ? "was damaged, and has been rewritten" : "is damaged");
}

static int check_labels(struct volume *vol, bool heal)
{
	struct disk_label label;
	int ndamaged = 0;

	for (unsigned i = 0; i < vol->ndevs; i++) {
		int ngood = label_read(vol->devs[i], &label, NULL);

		if (ngood == HEADER_COPIES)
			continue;
		if (ngood > 0 && label_is_half_changed(vol->devs[i])) {
			bool done = heal && !block_flush(vol->devs[i]) &&
				    !label_write(vol->devs[i], &label);

			volume_log(
				vol, "%s: a change of key was interrupted; %s", vol->devs[i]->name,
				done ? "it has now been finished"
				     : "a copy of the label has the old one until a writable mount");
			continue;
		}
		report_copy(vol, vol->devs[i], "label",
			    heal && ngood > 0 && !label_write(vol->devs[i], &label));
		ndamaged++;
	}
	return ndamaged;
}

/* An interrupted commit may have left part of its record. If the next is torn too, its sectors
 * could complete that one, whose blocks it has reused. None in the wrong slot is valid. */
static void check_torn_copy(struct volume *vol, unsigned copy, bool heal,
			    struct disk_record *scratch)
{
	uint64_t next = vol->record->generation + 1;
	struct block_dev *dev = volume_primary(vol);

	if (read_copy(vol, next, copy, scratch) != -EUCLEAN || scratch->generation != next)
		return;
	volume_log(vol,
		   "%s: a copy of the record of commit %" PRIu64
		   " is unfinished or damaged; the volume is as the commit before left it",
		   dev->name, next);
	if (heal && !encode(vol, vol->record, scratch) &&
	    !block_write(dev, scratch, BLOCK_BYTES, record_off_bytes(next, copy)))
		block_flush(dev);
}

int header_check(struct volume *vol, bool heal)
{
	const struct disk_record *record = vol->record;
	struct disk_record *scratch = record_alloc();
	struct block_dev *dev = volume_primary(vol);
	int ndamaged;

	if (!scratch)
		return -ENOMEM;
	ndamaged = check_labels(vol, heal);
	for (unsigned copy = 0; copy < HEADER_COPIES; copy++) {
		uint64_t off_bytes = record_off_bytes(record->generation, copy);

		check_torn_copy(vol, copy, heal, scratch);
		if (!read_copy(vol, record->generation, copy, scratch) &&
		    memcmp(scratch, record, record_bytes(record)) == 0)
			continue;
		report_copy(vol, dev, "commit record",
			    heal && !encode(vol, record, scratch) &&
				    !block_write(dev, scratch, record_bytes(record), off_bytes) &&
				    !block_flush(dev));
		ndamaged++;
	}
	free(scratch);
	return ndamaged;
}
