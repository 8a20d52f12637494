/* Changes to a file's data: their range lock, and the steps that several of them share. */
#ifndef FS_CORE_DATA_FILE_OP_H
#define FS_CORE_DATA_FILE_OP_H

#include "fs/core/data/extent.h"
#include "fs/core/names/hold.h"
#include "fs/core/txn.h"

/* A change to a file's data, which holds the inode and a range of its blocks. */
struct file_op {
	struct fs *fs;
	uint64_t ino;
	uint64_t first, end;
	bool shared;
	struct live *live;
	struct file_op *next;
};

static inline bool file_can_hold(uint64_t off_bytes, uint64_t len_bytes)
{
	return off_bytes <= FS_FILE_BYTES_MAX && len_bytes <= FS_FILE_BYTES_MAX - off_bytes;
}

/* May wait. Locks blocks [first, end) of a regular file, and finishes any pending truncate. */
int file_begin(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end, struct file_op *op);

/* May wait. Only keeps changes out of a file, beside others who do the same. */
int file_freeze(struct fs *fs, uint64_t ino, struct file_op *op);

void file_end(struct file_op *op);

/* Notes a change to blocks [first, end): raises the size to `end_bytes`, tells leases, and stores.
 */
int file_changed(struct fs *fs, struct inode *inode, uint64_t first, uint64_t end,
		 uint64_t end_bytes);

/* May wait. Zeros bytes within one block, if it has data. Leaves a step open either way. */
int file_zero_part(struct file_op *op, uint64_t off_bytes, size_t len_bytes, enum txn_kind kind);

/* Both may wait. */
int file_truncate(struct fs *fs, uint64_t ino, uint64_t size_bytes);
int file_finish_truncate(struct fs *fs, uint64_t ino);

#endif
