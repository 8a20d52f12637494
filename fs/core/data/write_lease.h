/* Write leases: fresh blocks, which their holder writes and then makes part of a file at once.
 *
 * A write lease locks nothing, so a stuck holder keeps nobody waiting. It takes effect when it is
 * published, as a write at that moment would. All these calls are thread-safe. */
#ifndef FS_CORE_DATA_WRITE_LEASE_H
#define FS_CORE_DATA_WRITE_LEASE_H

#include <stdbool.h>

#include "fs/core/data/lease.h"

#define WRITE_LEASE_MAX_RUNS (1U << 20) /* of written blocks, or of blocks that they replace */

/* The holder writes only the whole blocks of its range: see struct gnv_span. */
struct write_lease_result {
	const uint32_t *written; /* a bit for each whole block */
	const uint32_t *crcs;    /* the plain crc32c() of each, as it is on disk */
	const void *head;        /* the ragged edges' bytes; NULL to leave one as it is */
	const void *tail;
};

/* What was written through a lease; or, with no lease, bytes in memory. */
struct write_piece {
	struct lease *lease;
	struct write_lease_result result;
	const void *data;
	uint64_t off_bytes, len_bytes; /* of the lease too */
};

/* The lease has a block for each one that the range touches, and its size is the range's end.
 * Those blocks hold other files' old bytes, so their holder must not read them. */
int write_lease_take(struct fs *fs, uint64_t ino, uint64_t off_bytes, uint64_t len_bytes,
		     struct lease **out);

enum {
	WRITE_DROP_SET_IDS = 1 << 0, /* as write(2) does for an ordinary user */
	WRITE_BEHIND = 1 << 1,       /* as fs_write_behind() */
};

/* Writes pieces that ascend and do not overlap, in one step: a reader or a commit sees all or none,
 * and after a failure the file is as it was. A lease is published at most once, when its holder's
 * writes have completed. -E2BIG past WRITE_LEASE_MAX_RUNS. */
int write_publish(struct fs *fs, uint64_t ino, const struct write_piece *pieces, size_t count,
		  unsigned flags);

/* For publish.c: each of the lease's blocks is the file's now, or free. */
void write_lease_spend(struct lease *lease);

/* Frees the blocks that were not published. No write to them may be in flight. */
void write_lease_put(struct fs *fs, struct lease *lease);

#endif
