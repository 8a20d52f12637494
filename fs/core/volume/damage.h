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
	_Atomic uint64_t total;
	_Atomic uint64_t count; /* of those that the daemon has met in reads of its own */
	_Atomic uint64_t seen_by_any[DAMAGE_ENTRIES]; /* a block, plus 1 */
	struct {
		_Atomic uint64_t block; /* plus 1 */
		_Atomic uint64_t ino;
	} seen[DAMAGE_ENTRIES];
};

/* None needs a lock. An `ino` of 0 notes metadata, and counts the whole volume. */
void damage_note(struct damage_tally *damage, uint64_t ino, uint64_t block);
uint64_t damage_count(struct fs *fs, uint64_t ino);

/* A block that was read for a client is among that client's errors, so only the total has it. */
void damage_note_for_client(struct damage_tally *damage, uint64_t block);
uint64_t damage_total(struct fs *fs);

#endif
