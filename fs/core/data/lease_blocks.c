/* What a lease's holder needs to move its blocks: their checksums, their place and their key. */
#include "common/crypto/crc32c.h"
#include "fs/core/data/lease.h"
#include "fs/core/data/read.h"
#include "fs/core/state.h"
#include "fs/core/volume/owner.h"

#define VERIFY_BLOCKS 256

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
		const char *data = (const char *)buf + done * BLOCK_BYTES;
		int err = lease_checksums(fs, lease, &part, crcs);
		uint64_t ngood;

		if (err)
			return err;
		ngood = crc32c_matching(data, crcs, part.nblocks);
		for (uint64_t i = ngood; i < part.nblocks; i++)
			if (!crc32c_matching(data + i * BLOCK_BYTES, crcs + i, 1))
				damage_note_for_client(&fs->vol.damage, part.block + i);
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
