/* Writing runs of file data to the devices. No lock is held. */
#ifndef FS_CORE_DATA_DATA_WRITE_H
#define FS_CORE_DATA_DATA_WRITE_H

#include "fs/core/state.h"

/* Runs of file data that are to be written together. It must not be copied. */
struct data_write {
	struct fs *fs;
	struct io_batch batch;
	char *encrypted;  /* what goes to the devices, if the volume has a key */
	uint64_t nblocks; /* so far */
};

/* `nblocks` is the most that will be added. data_write_run() must follow, and gives any error. */
void data_write_init(struct data_write *write, struct fs *fs, uint64_t nblocks);

/* Stores the checksums of blocks that nothing can be reading. `data` is not changed. */
void data_write_add(struct data_write *write, uint64_t ino, struct lease_extent run,
		    const void *data);
int data_write_run(struct data_write *write);

#endif
