/* Taking an image's blocks from the file system that holds it, before a change is acknowledged.
 *
 * An image is sparse, so a write to it can fail for want of room, and a buffered write or a commit
 * has nobody left to tell. So file data is backed as it is placed, with its checksums and its
 * bitmap. A step can't fail halfway, so its nodes come from spare blocks that were backed before it
 * began. */
#ifndef FS_CORE_SPACE_BACKING_H
#define FS_CORE_SPACE_BACKING_H

#include "fs/core/state.h"

/* Whether there is anything to do. If not, each call here succeeds. */
bool backing_is_needed(const struct fs *fs);

/* Backs `run`, which is claimed or used and within one group, and if it can the `nahead` blocks
 * after it. Returns how many of the run's first blocks the host had room for. */
uint64_t backing_take(struct fs *fs, struct run run, uint64_t nahead);

/* After a discard of held blocks. */
void backing_forget(struct fs *fs, struct run run);

/* Adds spare blocks until the zone has `want`, or the volume or its host is full. */
int backing_add_spares(struct fs *fs, struct zone *zone, uint64_t want);

/* Releases the zone's spare blocks, but for the first `nkept`. */
void backing_drop_spares(struct fs *fs, struct zone *zone, uint64_t nkept);

/* Whether the images take much more room than the volume uses, as after a crash in a long write. */
bool backing_has_excess(struct fs *fs);

#endif
