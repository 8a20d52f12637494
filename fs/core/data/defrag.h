/* Making a file contiguous while it is in use. Its bytes, holes, times and checksums stay as they
 * are. Each move is copy-on-write, like any write, so a crash leaves the old blocks or the new. */
#ifndef FS_CORE_DATA_DEFRAG_H
#define FS_CORE_DATA_DEFRAG_H

#include <stdint.h>

struct fs;

/* Where one pass over a file stands. Start from zeros. The caller keeps it, and any values are
 * safe: they only choose among free blocks. Positions are blocks of the file. */
struct defrag {
	uint64_t at;
	uint64_t end; /* the file's, when the pass began */
	uint64_t nmoved;
	uint64_t ndamaged; /* blocks that were left where they are, since they can't be read */

	uint64_t plan_end; /* up to here, a block is to go to its number plus `shift` */
	uint64_t shift;
	uint64_t cramped_end; /* up to here, no free run is longer than `reach` */
	uint64_t reach;
	uint64_t nkept_free; /* half of what was free when the pass began */
};

/* Moves a few megabytes. Returns 1 while there is more to do, and then 0. -ENOSPC if going on would
 * take more than half of the free space, as when views keep the old blocks. Thread-safe. */
int defrag_step(struct fs *fs, uint64_t ino, struct defrag *pass);

#endif
