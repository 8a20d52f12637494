/* Read leases. Each is a pin that lasts. */
#include "fs/core/data/lease.h"

#include <stdlib.h>

#include "common/crypto/crc32c.h"
#include "fs/core/data/extent.h"
#include "fs/core/data/read.h"
#include "fs/core/space/release.h"
#include "fs/core/tree/fetch.h"
#include "fs/core/volume/owner.h"

#define VERIFY_BLOCKS 256

struct held_lease {
	struct lease lease;
	struct pin pin;
	struct lease_extent *extents;
	size_t capacity;
};

static int add_extent(struct held_lease *held, const struct extent *extent)
{
	struct lease_extent *extents =
		array_grow(held->extents, held->lease.nextents, &held->capacity, sizeof(*extents));

	if (!extents)
		return -ENOMEM;
	held->lease.extents = held->extents = extents;
	extents[held->lease.nextents++] = extent_run(extent);
	return 0;
}

static int snapshot(struct fs *fs, struct held_lease *held, uint64_t off_bytes, uint64_t len_bytes,
		    struct inode *inode)
{
	uint64_t size_bytes, at = off_bytes / BLOCK_BYTES, end;
	struct extent extent;
	int err = inode_load_file(fs, held->lease.ino, inode);

	if (err)
		return err;
	held->lease.size_bytes = size_bytes = inode->disk.size_bytes;
	held->lease.nextents = 0;
	if (off_bytes >= size_bytes || !len_bytes)
		return 0;
	end = div_round_up(off_bytes + MIN(len_bytes, size_bytes - off_bytes), BLOCK_BYTES);
	while (!err && !(err = extent_next(fs, held->lease.ino, at, end, &extent))) {
		at = extent_end(&extent);
		if (!extent.unwritten)
			err = add_extent(held, &extent);
	}
	return err == -ENOENT ? 0 : err;
}

/* The snapshot comes before the drain, so a busy writer can't keep it waiting. */
static int take(struct fs *fs, struct held_lease *held, uint64_t off_bytes, uint64_t len_bytes)
{
	struct inode inode;
	int err = fetching(fs, snapshot(fs, held, off_bytes, len_bytes, &inode));

	held->pin.extents = held->extents;
	held->pin.nextents = held->lease.nextents;
	err = err ?: pin_take(fs, inode.ino, &held->pin);
	if (err || inode.disk.generation <= fs->vol.record->generation)
		return err;
	err = write_buffer_drain(fs, write_buffer_freeze(&fs->write_buffer));
	if (err)
		pin_drop(fs, &held->pin);
	return err;
}

static void free_lease(struct held_lease *held)
{
	free(held->extents);
	free(held);
}

int lease_take(struct fs *fs, uint64_t ino, uint64_t off_bytes, uint64_t len_bytes,
	       lease_stale_fn *stale, void *ctx, struct lease **out)
{
	struct held_lease *held = malloc(sizeof(*held));
	int err;

	if (!held)
		return -ENOMEM;
	*held = (struct held_lease){ .lease.ino = ino, .pin = { .stale = stale, .ctx = ctx } };
	fs_lock(fs);
	err = take(fs, held, off_bytes, len_bytes);
	fs_unlock(fs);
	if (err)
		free_lease(held);
	else
		*out = &held->lease;
	return err;
}

void lease_put(struct fs *fs, struct lease *lease)
{
	struct held_lease *held = container_of(lease, struct held_lease, lease);

	fs_lock(fs);
	pin_drop(fs, &held->pin);
	fs_unlock(fs);
	free_lease(held);
}

/* Checksum pages have come in with no lookup in the tree, which is what evicts nodes. */
static void keep_budget(struct fs *fs)
{
	const struct budget *budget = &fs->vol.budget;

	if (budget->used_bytes + budget->wanted_bytes <= budget->limit_bytes ||
	    pthread_mutex_trylock(&fs->lock))
		return;
	btree_trim(&fs->tree);
	fs_unlock(fs);
}

int lease_checksums(struct fs *fs, const struct lease *lease, const struct lease_extent *run,
		    uint32_t *crcs)
{
	int err = csum_load(&fs->csums, lease->ino, run, crcs);

	keep_budget(fs);
	return err;
}

void lease_prefetch(struct fs *fs, struct block_queue *queue, uint64_t block, uint64_t nblocks)
{
	csum_prefetch(&fs->csums, queue, (struct run){ block, nblocks });
}

bool lease_checksums_are_coming(struct fs *fs, const struct block_queue *queue, uint64_t block,
				uint64_t nblocks)
{
	return csum_is_coming(&fs->csums, queue, (struct run){ block, nblocks });
}

int lease_verify(struct fs *fs, const struct lease *lease, const struct lease_extent *run,
		 const void *buf)
{
	uint32_t crcs[VERIFY_BLOCKS];

	for (uint64_t done = 0; done < run->nblocks; done += VERIFY_BLOCKS) {
		struct lease_extent part = { run->file_block + done, run->block + done,
					     MIN(run->nblocks - done, VERIFY_BLOCKS) };
		int err = lease_checksums(fs, lease, &part, crcs);
		uint64_t ngood;

		if (err)
			return err;
		ngood = crc32c_matching((const char *)buf + done * BLOCK_BYTES, crcs, part.nblocks);
		if (ngood < part.nblocks) {
			read_report_mismatch(fs, lease->ino, part.file_block + ngood,
					     part.block + ngood);
			return -EIO;
		}
	}
	return 0;
}

const struct lease_layout *lease_layout(const struct fs *fs)
{
	return &fs->vol.layout;
}

int lease_may_write(struct fs *fs)
{
	return owner_check(fs->vol.owner);
}

const struct fs_key *lease_key(const struct fs *fs)
{
	return fs->vol.key;
}
