/* The one pass that bytes take between a caller's buffer and the memory that a command names. */
#ifndef GPUNVME_STAGE_H
#define GPUNVME_STAGE_H

#include "cipher.h"
#include "request.h"

#define GNV_WIDE_BYTES 256U /* below this, 32 copies at once beat 32 shared ones in turn */

enum gnv_stage {
	GNV_STAGE_READ,
	GNV_STAGE_WRITE,
	GNV_STAGE_CACHED,
};

/* Bytes of a file, and the whole blocks that hold them. */
struct gnv_job {
	const struct gnv_file_state *file;
	uint8_t *buf;
	uint8_t *blocks;      /* the same as `buf` if the command is in place */
	const uint32_t *crcs; /* what a read's blocks must have, or NULL */
	uint64_t off_bytes;
	uint32_t len_bytes;
	uint32_t first_crc; /* a copy of crcs[0], or 0 */
};

GNV_INLINE bool gnv_stage_cipher(bool wide, enum gnv_cipher_mode mode, struct gnv_job job,
				 const uint32_t *crcs)
{
	const struct gnv_cipher_job cipher = { &job.file->key,   job.buf,       job.blocks,
					       (uint32_t *)crcs, job.off_bytes, job.len_bytes };

	gnv_keep_in_memory(&cipher);
	return gnv_cipher_pass(wide, mode, &cipher);
}

/* Every block that is read from a controller comes through here. Returns a fault. */
GNV_INLINE uint32_t gnv_stage_read(bool wide, struct gnv_job job)
{
	if (GNV_WITH_CIPHER && job.file->key)
		return gnv_stage_cipher(wide, GNV_CIPHER_CHECK, job, job.crcs) ? 0 : GNV_FAULT_READ;
	gnv_keep_in_memory(&job);
	for (uint32_t at = 0;; at += GNV_BLOCK_BYTES) {
		const uint32_t *table = job.crcs ? job.file->view->crc_table : NULL;
		uint32_t skip = (uint32_t)(job.off_bytes % GNV_BLOCK_BYTES), to, crc;

		if (at >= skip + job.len_bytes)
			return 0;
		to = job.buf == job.blocks
			     ? 0
			     : (uint32_t)gnv_min(skip + job.len_bytes - at, GNV_BLOCK_BYTES);
		/* Before the pass, which then hides a load from host memory. */
		crc = table && at ? job.crcs[at / GNV_BLOCK_BYTES] : job.first_crc;
		if (gnv_block_pass(wide, table, (uintptr_t)job.buf - skip + at, job.blocks + at,
				   at ? 0 : skip, to) != crc)
			return GNV_FAULT_READ;
	}
}

/* Every block that is written to a controller comes through here, with its lock held. */
GNV_INLINE void gnv_stage_write(bool wide, struct gnv_job job)
{
	const struct gnv_writes *writes = job.file->writes;
	const uint32_t *table = writes->crcs ? job.file->view->crc_table : NULL;
	uint64_t index = job.off_bytes / GNV_BLOCK_BYTES - writes->span.first_block;
	uint32_t to = job.buf == job.blocks ? 0 : GNV_BLOCK_BYTES;

	if (GNV_WITH_CIPHER && job.file->key) { /* an encrypted write is always staged */
		gnv_stage_cipher(wide, GNV_CIPHER_ENCRYPT, job, writes->crcs + index);
		return;
	}
	for (uint32_t at = 0; at < job.len_bytes; at += GNV_BLOCK_BYTES, index++) {
		uint32_t crc = gnv_block_pass(wide, table, (uintptr_t)job.blocks + at, job.buf + at,
					      0, to);

		if (table && !(wide && gnv_lane()))
			writes->crcs[index] = crc;
	}
}

/* A cached block has been through gnv_stage_read() already. */
GNV_INLINE void gnv_stage_cached(bool wide, struct gnv_job job)
{
	uint32_t from = (uint32_t)(job.off_bytes % GNV_BLOCK_BYTES);

	gnv_block_pass(wide, NULL, (uintptr_t)job.buf - from, job.blocks, from,
		       from + job.len_bytes);
}

/* The job of the lowest lane of `from`, for a whole warp. */
GNV_INLINE struct gnv_job gnv_job_borrow(uint32_t from, struct gnv_job job)
{
	const uint32_t warp = GNV_FULL_WARP;

	job.file = (struct gnv_file_state *)gnv_group_read_64(warp, from, (uintptr_t)job.file);
	job.buf = (uint8_t *)gnv_group_read_64(warp, from, (uintptr_t)job.buf);
	job.blocks = (uint8_t *)gnv_group_read_64(warp, from, (uintptr_t)job.blocks);
	job.crcs = (uint32_t *)gnv_group_read_64(warp, from, (uintptr_t)job.crcs);
	job.off_bytes = gnv_group_read_64(warp, from, job.off_bytes);
	job.len_bytes = gnv_group_read(warp, from, job.len_bytes);
	job.first_crc = gnv_group_read(warp, from, job.first_crc);
	return job;
}

/* Runs each lane's job, if its length is not 0, and returns that job's fault. */
GNV_INLINE uint32_t gnv_group_stage(uint32_t group, bool together, enum gnv_stage stage,
				    struct gnv_job own)
{
	bool wide = together && group == GNV_FULL_WARP &&
		    gnv_group_ballot(group, own.len_bytes >= GNV_WIDE_BYTES);
	uint32_t left = wide ? gnv_group_ballot(group, own.len_bytes != 0) : own.len_bytes != 0;
	uint32_t own_fault = 0;

	if (together)
		gnv_keep_in_memory(&own);
	gnv_group_sync(group); /* one lane's claim on the blocks before another's accesses */
	for (; left; left &= left - 1) {
		struct gnv_job job = wide ? gnv_job_borrow(left, own) : own;
		uint32_t fault = 0;

		if (stage == GNV_STAGE_READ)
			fault = gnv_stage_read(wide, job);
		else if (stage == GNV_STAGE_WRITE)
			gnv_stage_write(wide, job);
		else
			gnv_stage_cached(wide, job);
		if (!wide || gnv_lowest_bit(left) == 1U << gnv_lane())
			own_fault = fault;
	}
	if (stage == GNV_STAGE_WRITE)
		gnv_fence_system(); /* each lane's data before the doorbell; pairs with the fetch */
	gnv_group_sync(group);      /* and those accesses before the claim is given up */
	return own_fault;
}

#endif
