/* Checking and repairing a volume that is not in use. See docs/internals/filesystem.md.
 *
 * What a repair does about:
 * - a bad copy of a header: rewrites it, unless the device has another file system's signature;
 * - bitmaps, counts, parents and orphans: rebuilds them from the tree;
 * - one flipped bit in a node: locates it by the CRC, and corrects it;
 * - a destroyed inner node: seeks its leaves among used blocks that nothing accounts for. That
 *   fails where the bitmap is damaged too, and finds only the first part of a scattered leaf;
 * - a damaged leaf: keeps the extents that their data's checksums vouch for, and the names that
 *   their hashes and inodes do;
 * - a block with two owners: leaves it to the file whose checksum it has;
 * - a name of nothing, a directory's second name, or an invalid ACL: removes it;
 * - a loop of directories: moves one to lost+found. */
#ifndef MKFS_FSCK_FSCK_H
#define MKFS_FSCK_FSCK_H

#include "fs/core/fs.h"

struct fsck_options {
	bool repair;
	bool data;                /* also read all file data, and compare it with its checksums */
	bool recompute_checksums; /* with both of those: take data that does not match as right */
	bool take_over;           /* with a repair: see owner_options */
	bool accept_members;      /* go on with devices that are older copies, or from a clone */
	const struct fs_key *key; /* for an encrypted volume */

	/* Either may be NULL. A line is a problem, a remark or a repair, and is escaped. */
	void (*say)(void *ctx, const char *line);
	void (*progress)(void *ctx, const char *stage, uint64_t done, uint64_t total);
	void *ctx;
};

struct fsck_result {
	uint64_t nfound;         /* problems */
	uint64_t nleft;          /* those that are still there */
	uint64_t ndamaged_files; /* those of them that are file data, which no repair brings back */
	uint64_t ninodes;
	uint64_t used_bytes;
	uint64_t verified_bytes;
};

/* Returns 0 if it ran to the end, whatever it found. -EUCLEAN means that the volume is too damaged
 * to be checked or repaired. It writes only if options->repair is set. A repair that is cut short
 * can be run again. */
int fsck_run(struct block_dev *const *devs, size_t ndevs, const struct fsck_options *options,
	     struct fsck_result *result, struct diag *diag);

#endif
