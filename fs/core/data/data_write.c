/* File data on its way to the devices: encrypted if the volume is, and checksummed. */
#include <stdlib.h>

#include "fs/core/data/data_write.h"

#define STEP_BLOCKS 256

void data_write_init(struct data_write *write, struct fs *fs, uint64_t nblocks)
{
	*write = (struct data_write){ .fs = fs };
	io_init(&write->batch, &fs->vol);
	if (!fs->vol.key)
		return;
	write->encrypted = aligned_alloc(BLOCK_BYTES, nblocks * BLOCK_BYTES);
	if (!write->encrypted)
		write->batch.error = -ENOMEM;
}

static int encrypt(struct fs *fs, uint64_t ino, struct lease_extent run, char *dst, const char *src)
{
	int err = 0;

	for (uint64_t done = 0; done < run.nblocks && !err; done += STEP_BLOCKS) {
		struct lease_extent part = { run.file_block + done, run.block + done,
					     MIN(run.nblocks - done, STEP_BLOCKS) };
		struct cipher *cipher = key_cipher(fs->vol.key, ino, CIPHER_ENCRYPT);
		uint32_t crcs[STEP_BLOCKS];

		err = cipher_seal(cipher, part.file_block, dst + done * BLOCK_BYTES,
				  src + done * BLOCK_BYTES, part.nblocks, crcs);
		cipher_put(cipher);
		err = err ?: csum_store(&fs->csums, ino, &part, crcs);
	}
	return err;
}

void data_write_add(struct data_write *write, uint64_t ino, struct lease_extent run,
		    const void *data)
{
	struct io_batch *batch = &write->batch;

	if (batch->error)
		return;
	if (write->encrypted) {
		char *dst = write->encrypted + write->nblocks * BLOCK_BYTES;

		batch->error = encrypt(write->fs, ino, run, dst, data);
		data = dst;
	} else {
		batch->error = csum_record(&write->fs->csums, ino, &run, data);
	}
	write->nblocks += run.nblocks;
	io_add(batch, BLOCK_WRITE, (struct run){ run.block, run.nblocks }, data);
}

int data_write_run(struct data_write *write)
{
	int err = io_run(&write->batch);

	free(write->encrypted);
	return err;
}
