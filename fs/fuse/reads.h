/* Answers one READ from the completion of its I/O, in a bounded set of buffers. */
#ifndef FS_FUSE_READS_H
#define FS_FUSE_READS_H

#include "fs/core/fs.h"
#include "fs/fuse/libfuse.h"

struct reads;

struct read_request {
	fuse_req_t req;
	uint64_t ino;
	uint64_t off_bytes;
	size_t len_bytes;
};

/* `memory` is aligned to a block, and outlives the result. Returns NULL when out of memory. */
struct reads *reads_create(struct fs *fs, void *memory, size_t memory_bytes);
void reads_destroy(struct reads *reads);

/* Starts the read on `queue`, which the calling thread drives. False if no buffer is free. */
bool reads_start(struct reads *reads, struct block_queue *queue,
		 const struct read_request *request);

/* Reads into `buf`, and answers before it returns. */
void reads_answer_now(struct reads *reads, const struct read_request *request, void *buf);

#endif
