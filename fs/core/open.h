/* Making a struct fs, for a volume that exists or a new one. No lock is held. */
#ifndef FS_CORE_OPEN_H
#define FS_CORE_OPEN_H

#include "fs/core/state.h"

struct fs *fs_alloc(const struct fs_options *options);

/* Sets up the caches, once fs->vol has its devices, label, record and geometry. */
int fs_init_parts(struct fs *fs);

/* Both of those, for a volume on `devs`. It reads labels and records only, and starts no thread. */
int fs_assemble(struct block_dev *const *devs, size_t ndevs, const struct fs_options *options,
		struct fs **out, struct diag *diag);

/* What must come before the first allocation: loads the summary, claims the volume, and flushes
 * every device. */
int fs_prepare_writes(struct fs *fs, struct diag *diag);

/* Needs the lock, and may wait. Unless the volume is read-only, the caller may then rewrite the
 * headers until it drops the lock. */
int fs_hold_headers(struct fs *fs, struct diag *diag);

/* Frees all, and commits nothing. */
void fs_free(struct fs *fs);

#define MIN_NODE_ROOM_BLOCKS 2048 /* on a metadata device, beyond its tables */

/* After fs_prepare_writes(), and before any change: heals the headers, brings them to this format
 * version, and gives a tail to each device that has room. With `use_ends`, all of each device is
 * the volume's to use. */
int upgrade_volume(struct fs *fs, bool use_ends, bool skip_inodes, struct diag *diag);

/* Whether no block of `run` is used, held, or in a table. */
bool upgrade_is_free(struct space *space, struct run run);

/* Where a tail starts that is at the end of the device. */
static inline uint64_t last_tail_block(const struct block_dev *dev)
{
	return dev->size_bytes / BLOCK_BYTES - TAIL_BLOCKS;
}

/* The size that all members are to have, in whole stripes, and at most `limit_blocks`. It leaves
 * room for their tails. */
uint64_t create_fit_members(const struct volume *vol, uint64_t limit_blocks);

/* -EFBIG if members of that size would make the volume too large. */
int create_count_groups(const struct volume *vol, uint64_t member_blocks, uint64_t *ngroups,
			struct diag *diag);
int create_cannot_write(const struct block_dev *dev, int err, struct diag *diag);

#endif
