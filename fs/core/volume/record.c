/* Commit records: two slots that alternate, in each copy of the header. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "fs/core/volume/owner.h"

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

uint64_t record_place(const struct volume *vol, uint64_t generation, unsigned copy)
{
	return header_start(vol, volume_primary_index(vol), copy) + record_block(generation, 0);
}

static unsigned count_copies(const struct volume *vol)
{
	return header_copies(vol, volume_primary_index(vol));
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

/* Copies `record` to `out`, as it is to be in that slot. */
static int encode(const struct volume *vol, const struct disk_record *record, uint64_t slot,
		  struct disk_record *out)
{
	struct cipher *cipher = vol->key ? key_cipher(vol->key, 0, CIPHER_ENCRYPT) : NULL;
	size_t len_bytes = record_bytes(record);
	int err = 0;

	memcpy(out, record, len_bytes);
	for (size_t index = 0; cipher && index < len_bytes / BLOCK_BYTES && !err; index++)
		err = crypt_block(cipher, slot, index, (char *)out + index * BLOCK_BYTES);
	if (cipher)
		cipher_put(cipher);
	seal_set(&out->seal, RECORD_MAGIC, len_bytes);
	return err;
}

/* On -EUCLEAN, the first block has still been decrypted. */
static int read_copy(struct volume *vol, uint64_t slot, unsigned copy, struct disk_record *record)
{
	uint64_t off_bytes = record_place(vol, slot, copy) * BLOCK_BYTES;
	struct block_dev *dev = volume_primary(vol);
	int err = block_read(dev, record, BLOCK_BYTES, off_bytes);
	bool sealed = !err && record->nsummaries <= MAX_SUMMARIES &&
		      memcmp(record->seal.magic, RECORD_MAGIC, sizeof(record->seal.magic)) == 0;

	if (sealed && record_bytes(record) > BLOCK_BYTES)
		err = block_read(dev, (char *)record + BLOCK_BYTES,
				 record_bytes(record) - BLOCK_BYTES, off_bytes + BLOCK_BYTES);
	if (err)
		return err;
	sealed = sealed && seal_holds(&record->seal, record_bytes(record));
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

	for (unsigned copy = 0; copy < count_copies(vol); copy++) {
		err = read_copy(vol, slot, copy, scratch);
		nreadable += !err || err == -EUCLEAN;
		if (!err && scratch->generation > vol->record->generation)
			memcpy(vol->record, scratch, record_bytes(scratch));
	}
	return nreadable ? 0 : err;
}

/* A member from before the volume grew has its tail among the blocks. */
static int check_tails(const struct volume *vol, struct diag *diag)
{
	for (unsigned i = 0; i < vol->ndevs; i++)
		if (vol->tails[i] && vol->tails[i] < header_used_blocks(vol, i))
			return stamp_match(vol, i, diag)
				       ?: diag_set(diag, -EUCLEAN,
						   "%s: its commit record has impossible values",
						   volume_primary(vol)->name);
	return 0;
}

static int check_record(struct volume *vol, struct diag *diag)
{
	const struct disk_record *record = vol->record;
	const char *name = volume_primary(vol)->name;

	if (!record->generation)
		return diag_set(diag, -EUCLEAN, "%s: every copy of its commit record is damaged",
				name);
	if (volume_set_geometry(vol, record) || record->generation >= MAX_COUNTER ||
	    record->next_ino >= MAX_COUNTER || record->next_ino <= FS_ROOT_INO ||
	    record->root_level >= MAX_HEIGHT || record->root.generation > record->generation ||
	    record->mark.generation > record->generation)
		return diag_set(diag, -EUCLEAN, "%s: its commit record has impossible values",
				name);
	return check_tails(vol, diag);
}

int record_load(struct volume *vol, struct diag *diag)
{
	struct disk_record *scratch;
	int err = key_check(vol->key, volume_primary(vol), &vol->label, diag);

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
	struct block_req reqs[HEADER_COPIES + 1];
	int err;

	for (unsigned copy = 0; copy < count_copies(vol); copy++)
		reqs[copy] = (struct block_req){
			.dev = volume_primary(vol),
			.op = BLOCK_WRITE,
			.off_bytes = record_place(vol, record->generation, copy) * BLOCK_BYTES,
			.len_bytes = record_bytes(record),
			.buf = encoded,
		};
	err = owner_check(vol->owner) ?: block_run(reqs, count_copies(vol));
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
	int err = encoded ? stamp_propose(vol, record) : -ENOMEM;

	err = err ?: encode(vol, record, record->generation, encoded);
	if (!err) {
		record->seal = encoded->seal;
		/* All that the record refers to, before the record. */
		err = volume_flush(vol, false) ?: write_copies(vol, record, encoded);
	}
	if (!err)
		stamp_confirm(vol, record);
	free(encoded);
	return err;
}

/* Writes vol->record to a slot, which need not be its own. */
static int rewrite(struct volume *vol, uint64_t slot, unsigned copy, size_t len_bytes,
		   struct disk_record *scratch)
{
	struct block_dev *dev = volume_primary(vol);
	int err = owner_check(vol->owner) ?: encode(vol, vol->record, slot, scratch);

	return err ?: block_write(dev, scratch, len_bytes, record_place(vol, slot, copy) * BLOCK_BYTES)
			      ?: block_flush(dev);
}

/* An interrupted commit may have left part of its record. If the next is torn too, its sectors
 * could complete that one, whose blocks it has reused. None in the wrong slot is valid. A slot that
 * has been wiped is filled likewise, or fsck would take a torn write to it for damage. */
static void check_next_slot(struct volume *vol, unsigned copy, bool heal,
			    struct disk_record *scratch)
{
	uint64_t next = vol->record->generation + 1;

	if (read_copy(vol, next, copy, scratch) != -EUCLEAN)
		return;
	if (scratch->generation == next)
		volume_log(vol,
			   "%s: a copy of the record of commit %" PRIu64
			   " is unfinished or damaged; the volume is as the commit before left it",
			   volume_primary(vol)->name, next);
	else if (next <= 2 || memcmp(scratch->uuid, vol->label.uuid, sizeof(scratch->uuid)) == 0)
		return;
	if (heal)
		rewrite(vol, next, copy, BLOCK_BYTES, scratch);
}

int record_check(struct volume *vol, bool heal)
{
	const struct disk_record *record = vol->record;
	struct disk_record *scratch = record_alloc();
	int ndamaged = 0;

	if (!scratch)
		return -ENOMEM;
	for (unsigned copy = 0; copy < count_copies(vol); copy++) {
		check_next_slot(vol, copy, heal, scratch);
		if (!read_copy(vol, record->generation, copy, scratch) &&
		    memcmp(scratch, record, record_bytes(record)) == 0)
			continue;
		header_report(vol, volume_primary(vol), "commit record",
			      heal && !rewrite(vol, record->generation, copy, record_bytes(record),
					       scratch));
		ndamaged++;
	}
	free(scratch);
	return ndamaged;
}
