/* Checking and repairing a volume that is not in use. See docs/internals/filesystem.md. */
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
