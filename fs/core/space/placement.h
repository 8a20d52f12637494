/* Choosing where a file's next blocks go. */
#ifndef FS_CORE_SPACE_PLACEMENT_H
#define FS_CORE_SPACE_PLACEMENT_H

#include "fs/core/data/file_op.h"

/* Claims blocks to replace `piece`, and may shorten it. `op` is to write the rest of its range. */
int placement_claim(const struct file_op *op, const struct inode *inode, enum txn_kind kind,
		    struct extent *piece);
void placement_end(struct fs *fs, uint64_t ino);
void placement_drop_windows(struct fs *fs);

/* Keeps a claimed run for moving the file's blocks to, and frees the one that it kept before. Like
 * any window, it counts as free, and goes when space is short. An empty run keeps nothing. */
void placement_set_aside(struct fs *fs, uint64_t ino, struct run run);

#endif
