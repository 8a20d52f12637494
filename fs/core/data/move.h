/* Moving a file's blocks to other blocks of the volume, as they are. */
#ifndef FS_CORE_DATA_MOVE_H
#define FS_CORE_DATA_MOVE_H

#include "fs/core/data/file_op.h"

#define MOVE_BLOCKS 1024
#define MOVE_PIECES 256

struct move {
	struct {
		struct extent from; /* has data, and lies within one extent */
		uint64_t to;        /* the first of as many claimed blocks */
	} pieces[MOVE_PIECES];
	size_t npieces;
	uint64_t nblocks; /* in them; at most MOVE_BLOCKS */

	uint64_t nmoved;
	uint64_t ndamaged;
};

/* May wait. `op` covers the pieces. Each claimed block becomes the file's, or is freed. A block
 * that can't be read, or fails its checksum, stays where it is. */
int move_run(struct file_op *op, struct move *move);

#endif
