/* Free space. The caller serialises every call.
 *
 * A block is free, held or used. The bitmaps on disk record only the used ones, which are those
 * that the tree refers to. A held block is on its way in (claimed) or on its way out (pending). */
#ifndef FS_CORE_SPACE_SPACE_H
#define FS_CORE_SPACE_SPACE_H

#include <sys/queue.h>

#include "fs/core/volume/volume.h"

/* Each kind is allocated from its own part of the volume, while there is room there. */
enum space_kind {
	SPACE_NODE,
	SPACE_SMALL,
	SPACE_LARGE,
	SPACE_KINDS,
};

struct zone {
	struct run range;
	uint64_t nusable; /* all but the tables */
	uint64_t nused;
	uint64_t nfree;
	uint64_t npending;      /* will be free after a commit and a discard */
	struct run_list spares; /* held, but counted in `nfree`; see backing.h */
	uint64_t nspare;
};

#define BITMAP_WORDS (GROUP_BLOCKS / 64)
#define BACKING_CHUNK_BLOCKS 64

struct bitmap {
	TAILQ_ENTRY(bitmap) link; /* in space->loaded */
	uint64_t group;
	uint64_t nused;
	uint64_t nheld;
	bool dirty;
	bool frozen;
	uint8_t in_slot[2]; /* a bit for each block of `used` that the slot is known to have */
	bool table_backed;
	/* Chunks that an image is known to have. */
	uint64_t backed[BITMAP_WORDS / BACKING_CHUNK_BLOCKS];
	uint64_t used[BITMAP_WORDS];
	uint64_t busy[BITMAP_WORDS]; /* used, held, a table, or outside the zone */
};

struct group {
	struct bitmap *bitmap; /* NULL unless it is loaded */
	uint32_t nfree;
	uint32_t longest; /* no free run is longer */
};

struct space {
	struct volume *vol;
	struct zone zones[2];
	struct zone *meta, *data; /* the same zone, without a metadata device */
	struct group *groups;
	struct disk_group *summary; /* as of the last freeze */
	uint64_t rotors[SPACE_KINDS];
	struct run_list freed; /* since the last freeze; each run is within one group */

	TAILQ_HEAD(, bitmap) loaded; /* least recently used first */
	uint64_t nloaded;
	uint64_t ndirty;
	char *snapshots; /* of the frozen bitmaps and their summary pages */
	uint64_t snapshot_bytes;
	uint64_t nfrozen;
};

/* ---- bitmap.c ---- */

/* Sets the zones' counts from vol->record, with no I/O. That is all that a reader needs. */
int space_init(struct space *space, struct volume *vol);

/* Reads the summary, which allocating and freeing need. -EIO if it is damaged. */
int space_load(struct space *space);
void space_destroy(struct space *space);

/* The two halves of space_load(). The first leaves a damaged page as zeros, and reads the rest. The
 * second gives -EIO if the summary does not add up. */
int space_load_summary(struct space *space);
int space_count_groups(struct space *space);

/* Growing while in use. The first makes room for `ngroups`, and changes nothing else. The second
 * follows volume_extend(): `added` is the new blocks, and `tables` the new area, which is free or
 * among them. */
int space_make_room(struct space *space, uint64_t ngroups);
void space_extend(struct space *space, struct run added, struct run tables);

/* Read and verify from disk, into aligned buffers, what the last freeze left. -EIO if damaged. */
int space_read_summary(struct space *space, uint64_t page, struct disk_group *out);
int space_read_bitmap(struct space *space, uint64_t group, uint64_t *words);

/* The result lasts until the next call, or for as long as it is dirty or has held blocks. */
int space_bitmap(struct space *space, uint64_t group, struct bitmap **out);

/* Adds the changed bitmaps and summary pages to `batch`, and notes them in `record`. Their buffers
 * last until space_thaw(). The caller takes space->freed. */
int space_freeze(struct space *space, struct disk_record *record, struct io_batch *batch);
void space_thaw(struct space *space);

/* ---- space.c ---- */

struct zone *space_zone(struct space *space, uint64_t block);

/* Sends each kind's search back to the start of its part. */
void space_rewind(struct space *space);

/* Free to held: claims 1 to `want` adjacent blocks of one group. They are the first run that is
 * long enough, or else the longest. */
int space_claim_fresh(struct space *space, enum space_kind kind, uint64_t want, struct run *out);

/* The same, but a node takes the zone's spare blocks first, and data takes them last. */
int space_claim(struct space *space, enum space_kind kind, uint64_t want, struct run *out);

/* Held to spare, and back. The zone must have a spare block to take. */
int space_add_spare(struct zone *zone, struct run run);
struct run space_take_spare(struct zone *zone, uint64_t want);

/* Claims the first free run in `range` that has `min_blocks`, and returns 1; or returns 0. `range`
 * is within one group. */
int space_claim_within(struct space *space, struct run range, uint64_t min_blocks, struct run *out);

/* The same for data blocks that start at `goal`. Returns 1, or 0 if that block is not free. */
int space_claim_at(struct space *space, uint64_t goal, uint64_t want, struct run *out);

/* Whether `run` is all free data blocks, of one group. Not if its bitmap can't be read. */
bool space_is_free(struct space *space, struct run run);

/* Held to free, and held to used, for a part of one claim or one freed run. */
void space_unclaim(struct space *space, struct run run);
void space_use(struct space *space, struct run run);

/* Used to held, pending in space->freed. -EIO if a block is not in use. */
int space_free(struct space *space, struct run run);

/* Used to free, for blocks that no commit has seen. */
int space_free_now(struct space *space, struct run run);

#endif
