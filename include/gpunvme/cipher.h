/* The one pass over the blocks of an encrypted file. Checksums are those of the ciphertext. */
#ifndef GPUNVME_CIPHER_H
#define GPUNVME_CIPHER_H

#include "bytes.h"
#include "xts.h"

enum gnv_cipher_mode {
	GNV_CIPHER_CHECK,   /* decrypt, and stop at a block that does not have its checksum */
	GNV_CIPHER_DECRYPT, /* these two store the checksums */
	GNV_CIPHER_ENCRYPT,
};

/* Loads the unit at `at` in the job's blocks, adds it to `crc`, and stores what is wanted of it. */
GNV_INLINE uint32_t gnv_cipher_unit(bool wide, bool encrypt, const struct gnv_cipher_job *job,
				    uint32_t at, uint4 tweak, uint32_t crc)
{
	int32_t in_buf = (int32_t)(at - (uint32_t)(job->off_bytes % GNV_BLOCK_BYTES));
	bool wanted = (uint32_t)(in_buf + 15) < job->len_bytes + 15; /* some of its bytes */
	uint4 value;

	if (!wanted && !job->crcs)
		return crc;
	value = gnv_unit_load((encrypt ? job->buf : job->blocks) + at);
	if (job->crcs && !encrypt)
		crc = gnv_unit_crc(wide, gnv_xts_crc_table(*job->key), crc, value);
	if (!wanted)
		return crc;
	value = gnv_xts_unit(*job->key, encrypt, tweak, value);
	asm volatile("" : "+r"(in_buf)); /* see gnv_cipher_pass() */
	if (job->crcs && encrypt)
		crc = gnv_unit_crc(wide, gnv_xts_crc_table(*job->key), crc, value);
	gnv_unit_store((encrypt ? job->blocks : job->buf) + in_buf, value, -in_buf,
		       (int32_t)job->len_bytes - in_buf);
	return crc;
}

/* Returns false if a block was wrong. `wide` is as in bytes.h.
 *
 * This is where a kernel needs the most registers. So one loop does all the blocks, the key and the
 * tables are loaded anew at each use, and empty asm statements stop the compiler from keeping more
 * than an offset across the AES rounds. */
GNV_INLINE bool gnv_cipher_pass(bool wide, enum gnv_cipher_mode mode,
				const struct gnv_cipher_job *job)
{
	uint32_t step = wide ? GNV_ROW_BYTES : GNV_UNIT_BYTES, crc = 0;
	uint4 tweak = make_uint4(0, 0, 0, 0);

	GNV_ROLLED
	for (uint32_t at = wide ? gnv_lane() * GNV_UNIT_BYTES : 0;; at += step) {
		asm volatile("" : "+r"(at));
		if (at % GNV_BLOCK_BYTES < step) {
			if (at - at % GNV_BLOCK_BYTES >=
			    (uint32_t)(job->off_bytes % GNV_BLOCK_BYTES) + job->len_bytes)
				return true;
			tweak = gnv_xts_tweak(*job->key, job->off_bytes / GNV_BLOCK_BYTES +
								 at / GNV_BLOCK_BYTES);
			tweak = gnv_xts_advance(tweak, at % step / GNV_UNIT_BYTES);
		}
		crc = gnv_cipher_unit(wide, mode == GNV_CIPHER_ENCRYPT, job, at, tweak, crc);
		tweak = gnv_xts_advance(tweak, step / GNV_UNIT_BYTES);
		if (!job->crcs || (at + step) % GNV_BLOCK_BYTES >= step)
			continue;
		crc = gnv_crc_finish(wide, gnv_xts_crc_table(*job->key), crc);
		if (mode == GNV_CIPHER_CHECK && crc != job->crcs[at / GNV_BLOCK_BYTES])
			return false;
		if (mode != GNV_CIPHER_CHECK && at % step == 0)
			job->crcs[at / GNV_BLOCK_BYTES] = crc;
		crc = 0;
	}
}

#endif
