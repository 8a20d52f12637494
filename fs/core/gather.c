/* The write buffer: two batches of blocks, of which one fills while the other drains. */
#include <stdlib.h>
#include <string.h>

#include "driver/huge.h"
#include "fs/core/core.h"

#define BUDGET_SHARE 32 /* each batch gets one part in this many */
#define MAX_BATCH_BYTES (8 * MIB)

int gather_init(struct fs *fs)
{
	struct gather *gather = &fs->gather;

	gather->capacity =
		MIN(fs->vol.budget.limit_bytes / BUDGET_SHARE, MAX_BATCH_BYTES) / BLOCK_BYTES;
	for (size_t i = 0; i < ARRAY_SIZE(gather->batches); i++) {
		struct gather_batch *batch = &gather->batches[i];

		batch->data = huge_alloc(gather->capacity * BLOCK_BYTES);
		batch->slots = calloc(gather->capacity, sizeof(*batch->slots));
		if (!batch->data || !batch->slots || table_init(&batch->index))
			return -ENOMEM;
		fs->vol.budget.used_bytes +=
			gather->capacity * (BLOCK_BYTES + sizeof(*batch->slots));
	}
	if (fs->vol.key) /* the batch that drains has an encrypted copy */
		fs->vol.budget.used_bytes += gather->capacity * BLOCK_BYTES;
	return 0;
}

void gather_destroy(struct gather *gather)
{
	for (size_t i = 0; i < ARRAY_SIZE(gather->batches); i++) {
		table_destroy(&gather->batches[i].index, NULL);
		free(gather->batches[i].slots);
		free(gather->batches[i].data);
	}
}

bool gather_is_empty(const struct gather *gather)
{
	return !gather->batches[0].count && !gather->batches[1].count;
}

size_t gather_room(const struct gather *gather)
{
	return gather->capacity - gather->batches[gather->filling % 2].count;
}

bool gather_takes(const struct gather *gather, uint64_t nblocks)
{
	bool other_is_empty = gather->ndrained == gather->filling;

	return nblocks <= gather_room(gather) + other_is_empty * gather->capacity;
}

static void seal_if_full(struct gather *gather)
{
	if (gather_room(gather) || gather->ndrained < gather->filling)
		return;
	gather->filling++;
	pthread_cond_signal(&gather->sealed);
}

int gather_make_room(struct fs *fs)
{
	int err = 0;

	while (!err && !gather_room(&fs->gather))
		err = gather_drain(fs, fs->gather.filling);
	return err;
}

void gather_add(struct gather *gather, uint64_t ino, const struct lease_extent *run,
		const void *data)
{
	struct gather_batch *batch = &gather->batches[gather->filling % 2];

	memcpy(batch->data + batch->count * BLOCK_BYTES, data, run->nblocks * BLOCK_BYTES);
	for (uint64_t i = 0; i < run->nblocks; i++) {
		struct gather_slot *slot = &batch->slots[batch->count++];

		slot->ino = ino;
		slot->file_block = run->file_block + i;
		table_add(&batch->index, &slot->link, run->block + i);
	}
	seal_if_full(gather);
}

static void *find_from(const struct gather_batch *batch, uint64_t block, size_t first_slot)
{
	struct table_link *link = batch->count ? table_find(&batch->index, block) : NULL;
	size_t slot;

	if (!link)
		return NULL;
	slot = container_of(link, struct gather_slot, link) - batch->slots;
	return slot >= first_slot ? batch->data + slot * BLOCK_BYTES : NULL;
}

/* A block is in one batch at most: it is reused only after a commit, which drains. */
const void *gather_find(const struct gather *gather, uint64_t block)
{
	return find_from(&gather->batches[0], block, 0) ?: find_from(&gather->batches[1], block, 0);
}

void *gather_find_mutable(struct gather *gather, uint64_t block)
{
	struct gather_batch *batch = &gather->batches[gather->filling % 2];

	return find_from(batch, block, batch->nfrozen);
}

uint64_t gather_freeze(struct gather *gather)
{
	struct gather_batch *batch = &gather->batches[gather->filling % 2];

	batch->nfrozen = batch->count;
	return gather->filling + (batch->count != 0);
}

/* The slots from `first` on that are adjacent both in one file and on disk. */
static struct lease_extent slot_run(const struct gather_batch *batch, size_t first)
{
	const struct gather_slot *slot = &batch->slots[first];
	struct lease_extent run = { slot->file_block, slot->link.key, 1 };

	while (first + run.nblocks < batch->count && slot[run.nblocks].ino == slot->ino &&
	       slot[run.nblocks].file_block == run.file_block + run.nblocks &&
	       slot[run.nblocks].link.key == run.block + run.nblocks)
		run.nblocks++;
	return run;
}

static int write_batch(struct fs *fs, const struct gather_batch *batch)
{
	struct data_write write;

	data_write_init(&write, fs, batch->count);
	for (size_t slot = 0; slot < batch->count;) {
		struct lease_extent run = slot_run(batch, slot);

		data_write_add(&write, batch->slots[slot].ino, run,
			       batch->data + slot * BLOCK_BYTES);
		slot += run.nblocks;
	}
	return data_write_run(&write);
}

static void drain_oldest(struct fs *fs)
{
	struct gather *gather = &fs->gather;
	struct gather_batch *batch = &gather->batches[gather->ndrained % 2];
	int err;

	if (gather->ndrained == gather->filling)
		gather->filling++;
	gather->draining = true;
	fs_unlock(fs);
	err = write_batch(fs, batch);
	fs_lock(fs);
	gather->draining = false;
	gather->failed = txn_check(fs, err) != 0;
	if (!err) {
		table_clear(&batch->index, NULL);
		batch->count = batch->nfrozen = 0;
		gather->ndrained++;
		seal_if_full(gather);
	}
	pthread_cond_broadcast(&gather->drained);
}

int gather_drain(struct fs *fs, uint64_t mark)
{
	struct gather *gather = &fs->gather;

	while (gather->ndrained < mark) {
		if (gather->failed)
			return -EIO;
		if (gather->draining)
			pthread_cond_wait(&gather->drained, &fs->lock);
		else
			drain_oldest(fs);
	}
	return 0;
}

void *gather_worker(void *arg)
{
	struct fs *fs = arg;
	struct gather *gather = &fs->gather;

	fs_lock(fs);
	while (!fs->stopping) {
		if (gather->ndrained < gather->filling && !gather->draining && !gather->failed)
			drain_oldest(fs);
		else
			pthread_cond_wait(&gather->sealed, &fs->lock);
	}
	fs_unlock(fs);
	return NULL;
}
