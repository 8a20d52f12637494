/* The count of damaged blocks. */
#include "fs/core/volume/damage.h"

#include "fs/core/state.h"

void damage_note_for_client(struct damage_tally *damage, uint64_t block)
{
	if (atomic_exchange(&damage->seen_by_any[block % DAMAGE_ENTRIES], block + 1) != block + 1)
		damage->total++;
}

uint64_t damage_total(struct fs *fs)
{
	return fs->vol.damage.total;
}

void damage_note(struct damage_tally *damage, uint64_t ino, uint64_t block)
{
	size_t at = block % DAMAGE_ENTRIES;

	damage_note_for_client(damage, block);
	if (atomic_exchange(&damage->seen[at].block, block + 1) != block + 1)
		damage->count++;
	damage->seen[at].ino = ino;
}

uint64_t damage_count(struct fs *fs, uint64_t ino)
{
	const struct damage_tally *damage = &fs->vol.damage;
	uint64_t count = 0;

	if (!ino || !damage->count)
		return damage->count;
	for (size_t at = 0; at < DAMAGE_ENTRIES; at++)
		count += damage->seen[at].ino == ino;
	return count;
}
