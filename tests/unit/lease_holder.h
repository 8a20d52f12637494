/* The holder of a write lease, which writes to the volume's devices itself. */
#ifndef TESTS_UNIT_LEASE_HOLDER_H
#define TESTS_UNIT_LEASE_HOLDER_H

#include <string.h>

#include "common/crypto/crc32c.h"
#include "fs/core/data/write_lease.h"
#include "fs/core/state.h"
#include "gpunvme/span.h"

#define HOLDER_MAX_BLOCKS 16384

struct holder {
	struct fs *fs;
	struct lease *lease;
	struct gnv_span span;
	struct write_lease_result result;
	unsigned flags; /* for publishing */
	uint32_t written[HOLDER_MAX_BLOCKS / 32];
	uint32_t crcs[HOLDER_MAX_BLOCKS];
};

static inline int holder_take(struct holder *holder, struct fs *fs, uint64_t ino,
			      uint64_t off_bytes, uint64_t len_bytes)
{
	holder->fs = fs;
	holder->flags = 0;
	holder->span = gnv_span_of(off_bytes, len_bytes);
	holder->result =
		(struct write_lease_result){ .written = holder->written, .crcs = holder->crcs };
	memset(holder->written, 0, sizeof(holder->written));
	return write_lease_take(fs, ino, off_bytes, len_bytes, &holder->lease);
}

/* Writes one of the whole blocks. `file` is the file's new contents, from its start. */
static inline int holder_write_block(struct holder *holder, const char *file, uint64_t file_block)
{
	const struct lease_extent *extent = holder->lease->extents;
	uint64_t index = file_block - holder->span.first_block, off_bytes;
	_Alignas(BLOCK_BYTES) char block[BLOCK_BYTES];
	struct block_dev *dev;

	while (extent->file_block + extent->nblocks <= file_block)
		extent++;
	lease_locate(lease_layout(holder->fs), extent->block + file_block - extent->file_block,
		     &dev, &off_bytes);
	memcpy(block, file + file_block * BLOCK_BYTES, BLOCK_BYTES);
	if (lease_key(holder->fs)) {
		struct cipher *cipher =
			key_cipher(lease_key(holder->fs), holder->lease->ino, CIPHER_ENCRYPT);

		cipher_run(cipher, file_block, block, block, 1);
		cipher_put(cipher);
	}
	holder->crcs[index] = crc32c(block, BLOCK_BYTES);
	holder->written[index / 32] |= 1U << index % 32;
	return block_write(dev, block, BLOCK_BYTES, off_bytes);
}

/* The edges stay in `file` until the lease is published. */
static inline int holder_write_all(struct holder *holder, const char *file)
{
	const struct gnv_span *span = &holder->span;
	int err = 0;

	for (uint64_t i = 0; i < span->nblocks && !err; i++)
		err = holder_write_block(holder, file, span->first_block + i);
	holder->result.head = file + span->off_bytes;
	holder->result.tail = file + span->end_bytes - span->tail_bytes;
	return err;
}

static inline struct write_piece holder_piece(const struct holder *holder)
{
	const struct gnv_span *span = &holder->span;

	return (struct write_piece){ holder->lease, holder->result, NULL, span->off_bytes,
				     span->end_bytes - span->off_bytes };
}

/* Puts the lease, whatever happens. */
static inline int holder_publish(struct holder *holder)
{
	const struct write_piece piece = holder_piece(holder);
	int err = write_publish(holder->fs, holder->lease->ino, &piece, 1, holder->flags);

	write_lease_put(holder->fs, holder->lease);
	return err;
}

#endif
