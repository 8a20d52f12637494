/* A range of bytes to be written, as its whole blocks and its two ragged edges. */
#ifndef GPUNVME_SPAN_H
#define GPUNVME_SPAN_H

#include "nvme.h"

/* The head ends at a block's start, or else it is the whole range. The tail starts at one. */
struct gnv_span {
	uint64_t off_bytes;
	uint64_t end_bytes;
	uint64_t first_block; /* the first whole one */
	uint64_t nblocks;
	uint32_t head_bytes;
	uint32_t tail_bytes;
};

GNV_HOST_INLINE struct gnv_span gnv_span_of(uint64_t off_bytes, uint64_t len_bytes)
{
	uint64_t to_block = (0 - off_bytes) % GNV_BLOCK_BYTES;
	uint64_t head = len_bytes < to_block ? len_bytes : to_block;
	struct gnv_span span = {
		off_bytes,
		off_bytes + len_bytes,
		(off_bytes + to_block) / GNV_BLOCK_BYTES,
		(len_bytes - head) / GNV_BLOCK_BYTES,
		(uint32_t)head,
		(uint32_t)((len_bytes - head) % GNV_BLOCK_BYTES),
	};

	return span;
}

#endif
