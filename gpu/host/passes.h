/* What a GPU must do to blocks in its memory, which the CPU cannot see: take their checksums, and
 * run the cipher. The blocks of many commands are listed, and done in one launch. */
#ifndef GPU_HOST_PASSES_H
#define GPU_HOST_PASSES_H

#include "gpu/cuda/block_job.h"
#include "gpu/cuda/gpu.h"

#define PASSES_BLOCKS 4096U /* a list is full with so many: 16 MiB */

/* The blocks of one command. */
struct pass {
	struct host_segment *segment;
	uint32_t member;
	uint32_t nblocks;
	uint64_t off_bytes; /* in the file */
	uint64_t len_bytes;
	const uint32_t *expected; /* checksums, or NULL */
	uint32_t *sums;           /* a place for them, or NULL */
	bool differs;             /* from what was expected, once it has run */
};

/* Whoever has run the list empties it, by zeroing both counts. */
struct passes {
	struct gpu *gpu;
	unsigned count;
	unsigned nblocks;
	struct memory blocks; /* pinned: a gnv_block_job for each */
	struct pass list[PASSES_BLOCKS];
};

/* Both need the context current. */
int passes_create(struct passes **out);

/* Launches the list, and waits for it. With a key it encrypts if `writing`, and else decrypts. */
int passes_run(struct passes *passes, cuda_stream stream, bool writing);

void passes_destroy(struct passes *passes);

static inline bool passes_are_full(const struct passes *passes)
{
	return passes->nblocks >= PASSES_BLOCKS;
}

/* `buf` has the pass's bytes, and `blocks` the whole blocks that hold them, as an SSD has them.
 * Both are a kernel's addresses. They are the same unless there is a key. */
void passes_add(struct passes *passes, const struct pass *pass, const struct gnv_xts_key *key,
		uint8_t *buf, uint8_t *blocks);

#endif
