/* Counts the blocks that have failed their checksums since the volume was opened.
 *
 * One failed read(2) meets its block several times: in the daemon's read-ahead, in the kernel's,
 * and page by page. So a block is remembered, and counts again only if another has taken its entry.
 */
#ifndef FS_CORE_VOLUME_DAMAGE_H
#define FS_CORE_VOLUME_DAMAGE_H

#include <stdatomic.h>
#include <stdint.h>

#define DAMAGE_ENTRIES 4096

struct fs;

struct damage_tally {
	_Atomic uint64_t count;
	struct {
		_Atomic uint64_t block; /* plus 1 */
		_Atomic uint64_t ino;
	} seen[DAMAGE_ENTRIES];
};

/* Neither needs a lock. An `ino` of 0 notes metadata, and counts the whole volume. */
void damage_note(struct damage_tally *damage, uint64_t ino, uint64_t block);
uint64_t damage_count(struct fs *fs, uint64_t ino);

#endif
