/* The work of one warp of gnv_kernel_blocks(), as the host lists it. */
#ifndef GPU_CUDA_BLOCK_JOB_H
#define GPU_CUDA_BLOCK_JOB_H

#include "gpunvme/xts.h"

struct gnv_block_job {
	const struct gnv_xts_key *key; /* NULL if only the checksum is wanted */
	uint8_t *buf; /* these four as in struct gnv_cipher_job, within one block */
	uint8_t *block;
	uint64_t off_bytes;
	uint32_t len_bytes;
	uint32_t crc; /* out: of `block` */
};

#endif
