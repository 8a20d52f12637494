/* Reading and verifying file data. */
#ifndef FS_CORE_DATA_READ_H
#define FS_CORE_DATA_READ_H

#include "fs/core/names/inode.h"

/* May wait. Reads and verifies whole blocks into an aligned buffer. On -EIO, `damage`, if it is not
 * NULL, gets the first run of file blocks that failed. */
int read_blocks(struct fs *fs, const struct inode *inode, uint64_t first, uint64_t nblocks,
		void *buf, struct run *damage);

/* Logs a checksum mismatch. No lock is held. */
void read_report_mismatch(struct fs *fs, uint64_t ino, uint64_t file_block, uint64_t block);

#endif
