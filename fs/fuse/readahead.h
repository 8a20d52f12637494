/* Reading ahead of sequential readers, further than the kernel does, in bounded memory. */
#ifndef FS_FUSE_READAHEAD_H
#define FS_FUSE_READAHEAD_H

#include <pthread.h>
#include <stdatomic.h>

#include "fs/fuse/reads.h"

struct readahead;
struct lease;

/* What is known about the reader of one open file. */
struct readahead_scan {
	atomic_bool stale; /* the file has changed since `watch` was taken */

	pthread_mutex_t lock; /* guards the rest; taken before the lock of struct readahead */
	uint64_t next_bytes;  /* where a sequential reader goes on */
	uint64_t run_bytes;   /* how much it has read in sequence */
	unsigned nsetbacks;   /* how often a change to the file has wasted what was read ahead */
	struct lease *watch;  /* of no blocks, to hear of changes; NULL unless reading ahead */
	uint64_t next_chunk;  /* the first that has not been started */
};

/* `memory` is aligned to a block, and outlives the result. Returns NULL when out of memory. */
struct readahead *readahead_create(struct fs *fs, struct reads *reads, void *memory,
				   size_t memory_bytes);
void readahead_destroy(struct readahead *ahead);

void readahead_open(struct readahead_scan *scan);

/* Waits for nothing: reads in flight finish by themselves. */
void readahead_close(struct readahead *ahead, struct readahead_scan *scan);

/* Learns from a READ, and starts reads on `queue`, which the calling thread drives. Returns true if
 * it has answered the request or will. */
bool readahead_serve(struct readahead *ahead, struct readahead_scan *scan,
		     struct block_queue *queue, const struct read_request *request);

#endif
