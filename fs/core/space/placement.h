/* Choosing where a file's next blocks go. */
#ifndef FS_CORE_SPACE_PLACEMENT_H
#define FS_CORE_SPACE_PLACEMENT_H

#include "fs/core/data/file_op.h"

/* Claims blocks to replace `piece`, and may shorten it. `op` is to write the rest of its range. */
int placement_claim(const struct file_op *op, const struct inode *inode, enum txn_kind kind,
		    struct extent *piece);
void placement_end(struct fs *fs, uint64_t ino);
void placement_drop_windows(struct fs *fs);

#endif
