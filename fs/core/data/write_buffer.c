/* The write buffer: two batches of blocks, of which one fills while the other drains. */
#include <stdlib.h>
#include <string.h>

#include "common/huge.h"
#include "fs/core/data/data_write.h"
#include "fs/core/txn.h"

#define BUDGET_SHARE 32 /* each batch gets one part in this many */
#define MAX_BATCH_BYTES (8 * MIB)

int write_buffer_init(struct fs *fs)
{
	struct write_buffer *buffer = &fs->write_buffer;

	buffer->capacity =
		MIN(fs->vol.budget.limit_bytes / BUDGET_SHARE, MAX_BATCH_BYTES) / BLOCK_BYTES;
	for (size_t i = 0; i < ARRAY_SIZE(buffer->batches); i++) {
		struct write_buffer_batch *batch = &buffer->batches[i];

		batch->data = huge_alloc(buffer->capacity * BLOCK_BYTES);
		batch->slots = calloc(buffer->capacity, sizeof(*batch->slots));
		if (!batch->data || !batch->slots || table_init(&batch->index))
			return -ENOMEM;
		fs->vol.budget.used_bytes +=
			buffer->capacity * (BLOCK_BYTES + sizeof(*batch->slots));
	}
	if (fs->vol.key) /* the batch that drains has an encrypted copy */
		fs->vol.budget.used_bytes += buffer->capacity * BLOCK_BYTES;
	return 0;
}

void write_buffer_destroy(struct write_buffer *buffer)
{
	for (size_t i = 0; i < ARRAY_SIZE(buffer->batches); i++) {
		table_destroy(&buffer->batches[i].index, NULL);
		free(buffer->batches[i].slots);
		free(buffer->batches[i].data);
	}
}

bool write_buffer_is_empty(const struct write_buffer *buffer)
{
	return !buffer->batches[0].count && !buffer->batches[1].count;
}

size_t write_buffer_room(const struct write_buffer *buffer)
{
	return buffer->capacity - buffer->batches[buffer->filling % 2].count;
}

bool write_buffer_takes(const struct write_buffer *buffer, uint64_t nblocks)
{
	bool other_is_empty = buffer->ndrained == buffer->filling;

	return nblocks <= write_buffer_room(buffer) + other_is_empty * buffer->capacity;
}

static void seal_if_full(struct write_buffer *buffer)
{
	if (write_buffer_room(buffer) || buffer->ndrained < buffer->filling)
		return;
	buffer->filling++;
	pthread_cond_signal(&buffer->sealed);
}

int write_buffer_make_room(struct fs *fs)
{
	int err = 0;

	while (!err && !write_buffer_room(&fs->write_buffer))
		err = write_buffer_drain(fs, fs->write_buffer.filling);
	return err;
}

struct write_buffer_loan write_buffer_borrow(struct write_buffer *buffer, uint64_t ino,
					     const struct lease_extent *run, const void *data)
{
	struct write_buffer_batch *batch = &buffer->batches[buffer->filling % 2];
	struct write_buffer_loan loan = { batch, batch->count, run->nblocks, data };

	for (uint64_t i = 0; i < run->nblocks; i++) {
		struct write_buffer_slot *slot = &batch->slots[batch->count++];

		slot->ino = ino;
		slot->file_block = run->file_block + i;
		slot->data = loan.data + i * BLOCK_BYTES;
		table_add(&batch->index, &slot->link, run->block + i);
	}
	batch->nloans++;
	seal_if_full(buffer);
	return loan;
}

void write_buffer_copy(const struct write_buffer_loan *loan)
{
	memcpy(loan->batch->data + loan->first * BLOCK_BYTES, loan->data,
	       loan->count * BLOCK_BYTES);
}

void write_buffer_repay(struct write_buffer *buffer, const struct write_buffer_loan *loan)
{
	struct write_buffer_batch *batch = loan->batch;

	for (size_t slot = loan->first; slot < loan->first + loan->count; slot++)
		batch->slots[slot].data = batch->data + slot * BLOCK_BYTES;
	if (!--batch->nloans && buffer->draining)
		pthread_cond_broadcast(&buffer->drained);
}

void write_buffer_add(struct write_buffer *buffer, uint64_t ino, const struct lease_extent *run,
		      const void *data)
{
	struct write_buffer_loan loan = write_buffer_borrow(buffer, ino, run, data);

	write_buffer_copy(&loan);
	write_buffer_repay(buffer, &loan);
}

static const struct write_buffer_slot *find_in(const struct write_buffer_batch *batch,
					       uint64_t block)
{
	struct table_link *link = batch->count ? table_find(&batch->index, block) : NULL;

	return link ? container_of(link, struct write_buffer_slot, link) : NULL;
}

/* A block is in one batch at most: it is reused only after a commit, which drains. */
const void *write_buffer_find(const struct write_buffer *buffer, uint64_t block)
{
	const struct write_buffer_slot *slot =
		find_in(&buffer->batches[0], block) ?: find_in(&buffer->batches[1], block);

	return slot ? slot->data : NULL;
}

/* The caller has the block's range locked, so it is not on loan. */
void *write_buffer_find_mutable(struct write_buffer *buffer, uint64_t block)
{
	struct write_buffer_batch *batch = &buffer->batches[buffer->filling % 2];
	const struct write_buffer_slot *slot = find_in(batch, block);

	if (!slot || slot < batch->slots + batch->nfrozen)
		return NULL;
	return batch->data + (slot - batch->slots) * BLOCK_BYTES;
}

uint64_t write_buffer_freeze(struct write_buffer *buffer)
{
	struct write_buffer_batch *batch = &buffer->batches[buffer->filling % 2];

	batch->nfrozen = batch->count;
	return buffer->filling + (batch->count != 0);
}

/* The slots from `first` on that are adjacent both in one file and on disk. */
static struct lease_extent slot_run(const struct write_buffer_batch *batch, size_t first)
{
	const struct write_buffer_slot *slot = &batch->slots[first];
	struct lease_extent run = { slot->file_block, slot->link.key, 1 };

	while (first + run.nblocks < batch->count && slot[run.nblocks].ino == slot->ino &&
	       slot[run.nblocks].file_block == run.file_block + run.nblocks &&
	       slot[run.nblocks].link.key == run.block + run.nblocks)
		run.nblocks++;
	return run;
}

static int write_batch(struct fs *fs, const struct write_buffer_batch *batch)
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
	struct write_buffer *buffer = &fs->write_buffer;
	struct write_buffer_batch *batch = &buffer->batches[buffer->ndrained % 2];
	int err;

	if (buffer->ndrained == buffer->filling)
		buffer->filling++;
	buffer->draining = true;
	while (batch->nloans)
		pthread_cond_wait(&buffer->drained, &fs->lock);
	fs_unlock(fs);
	err = write_batch(fs, batch);
	fs_lock(fs);
	buffer->draining = false;
	buffer->failed = txn_check(fs, err) != 0;
	if (!err) {
		table_clear(&batch->index, NULL);
		batch->count = batch->nfrozen = 0;
		buffer->ndrained++;
		seal_if_full(buffer);
	}
	pthread_cond_broadcast(&buffer->drained);
}

int write_buffer_drain(struct fs *fs, uint64_t mark)
{
	struct write_buffer *buffer = &fs->write_buffer;

	while (buffer->ndrained < mark) {
		if (buffer->failed)
			return -EIO;
		if (buffer->draining)
			pthread_cond_wait(&buffer->drained, &fs->lock);
		else
			drain_oldest(fs);
	}
	return 0;
}

void *write_buffer_worker(void *arg)
{
	struct fs *fs = arg;
	struct write_buffer *buffer = &fs->write_buffer;

	fs_lock(fs);
	while (!fs->stopping) {
		if (buffer->ndrained < buffer->filling && !buffer->draining && !buffer->failed)
			drain_oldest(fs);
		else
			pthread_cond_wait(&buffer->sealed, &fs->lock);
	}
	fs_unlock(fs);
	return NULL;
}
