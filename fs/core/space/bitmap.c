/* The free-space bitmaps and their summary: loading, caching, and writing at a commit. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "common/util.h"
#include "fs/core/space/space.h"

#define BUDGET_SHARE 16 /* bitmaps that could be dropped get one part in this many */

/* The part of `run` in `group`, counted from the group's start. */
static struct run clip(struct run run, uint64_t group)
{
	uint64_t base = group * GROUP_BLOCKS;
	uint64_t start = MAX(run.block, base), end = MIN(run_end(run), base + GROUP_BLOCKS);

	return start < end ? (struct run){ start - base, end - start } : (struct run){ 0, 0 };
}

static uint64_t usable_blocks(struct space *space, uint64_t group)
{
	const struct volume *vol = space->vol;
	uint64_t nblocks = clip(space_zone(space, group * GROUP_BLOCKS)->range, group).nblocks;

	for (unsigned i = 0; i < vol->nareas; i++)
		nblocks -= clip(vol->areas[i], group).nblocks;
	return nblocks;
}

int space_init(struct space *space, struct volume *vol)
{
	*space = (struct space){ .vol = vol };
	TAILQ_INIT(&space->loaded);
	space->data = &space->zones[0];
	space->meta = &space->zones[vol->label.meta_blocks != 0];
	space->meta->range = volume_zone(vol, true);
	space->meta->nused = vol->record->nused_meta;
	space->data->range = volume_zone(vol, false);
	space->data->nused = vol->record->nused_data;
	for (size_t i = 0; i < ARRAY_SIZE(space->zones); i++)
		space->zones[i].nusable = space->zones[i].range.nblocks;
	for (unsigned i = 0; i < vol->nareas; i++)
		space_zone(space, vol->areas[i].block)->nusable -= vol->areas[i].nblocks;
	for (size_t i = 0; i < ARRAY_SIZE(space->zones); i++) {
		struct zone *zone = &space->zones[i];

		if (zone->nused > zone->nusable)
			return -EIO;
		zone->nfree = zone->nusable - zone->nused;
	}
	space_rewind(space);
	return 0;
}

static struct run bitmap_run(const struct space *space, uint64_t group, uint32_t slot)
{
	uint64_t first = volume_table(space->vol, group) + TABLE_BITMAPS;

	return (struct run){ first + (slot == 2 ? BITMAP_BLOCKS : 0), BITMAP_BLOCKS };
}

static struct run summary_run(const struct space *space, uint64_t page, uint32_t slot)
{
	uint64_t first = volume_table(space->vol, page * GROUPS_PER_SUMMARY) + TABLE_SUMMARIES;

	return (struct run){ first + (slot == 2), 1 };
}

/* Leaves zeros if it fails: a scrub goes on, and must not follow what a damaged summary says. */
static int read_slot(struct space *space, struct disk_slot slot, struct run run, void *buf)
{
	size_t len_bytes = run.nblocks * BLOCK_BYTES;
	int err = slot.slot ? volume_io(space->vol, BLOCK_READ, run, buf) : 0;

	if (slot.slot && !err) {
		if (slot.slot <= 2 && crc32c(buf, len_bytes) == slot.crc)
			return volume_crypt(space->vol, CIPHER_DECRYPT, run, buf);
		damage_note(&space->vol->damage, 0, run.block);
		volume_log(space->vol, "the free-space map at block %" PRIu64 " is damaged",
			   run.block);
		err = -EIO;
	}
	memset(buf, 0, len_bytes);
	return err;
}

int space_read_summary(struct space *space, uint64_t page, struct disk_group *out)
{
	struct disk_slot slot = space->vol->record->summaries[page];

	return read_slot(space, slot, summary_run(space, page, slot.slot), out);
}

int space_read_bitmap(struct space *space, uint64_t group, uint64_t *words)
{
	struct disk_slot slot = space->summary[group].bitmap;

	return read_slot(space, slot, bitmap_run(space, group, slot.slot), words);
}

int space_count_groups(struct space *space)
{
	uint64_t nused[ARRAY_SIZE(space->zones)] = { 0 };

	for (uint64_t i = 0; i < space->vol->ngroups; i++) {
		const struct disk_group *disk = &space->summary[i];
		struct group *group = &space->groups[i];
		uint64_t nusable = usable_blocks(space, i);

		if (disk->nused > nusable)
			return -EIO;
		group->nfree = nusable - disk->nused;
		group->longest = disk->nused ? MIN(disk->longest_free, group->nfree) : group->nfree;
		nused[space_zone(space, i * GROUP_BLOCKS) - space->zones] += disk->nused;
	}
	return nused[0] == space->zones[0].nused && nused[1] == space->zones[1].nused ? 0 : -EIO;
}

int space_load_summary(struct space *space)
{
	uint64_t npages = space->vol->record->nsummaries;
	int err = 0;

	space->groups = space->groups ?: calloc(space->vol->ngroups, sizeof(*space->groups));
	space->summary = space->groups ? aligned_alloc(BLOCK_BYTES, npages * BLOCK_BYTES) : NULL;
	if (!space->summary)
		return -ENOMEM;
	for (uint64_t page = 0; page < npages; page++)
		err = space_read_summary(space, page, &space->summary[page * GROUPS_PER_SUMMARY])
			      ?: err;
	return err;
}

int space_load(struct space *space)
{
	return space_load_summary(space) ?: space_count_groups(space);
}

int space_make_room(struct space *space, uint64_t ngroups)
{
	uint64_t nold = space->vol->ngroups;
	size_t summary_bytes = round_up(ngroups, GROUPS_PER_SUMMARY) * sizeof(*space->summary);
	struct disk_group *summary = aligned_alloc(BLOCK_BYTES, summary_bytes);
	struct group *groups =
		summary ? reallocarray(space->groups, ngroups, sizeof(*groups)) : NULL;

	if (!groups) {
		free(summary);
		return -ENOMEM;
	}
	memset(groups + nold, 0, (ngroups - nold) * sizeof(*groups));
	memset(summary, 0, summary_bytes);
	memcpy(summary, space->summary, nold * sizeof(*summary));
	free(space->summary);
	space->summary = summary;
	space->groups = groups;
	return 0;
}

/* Turns blocks from outside the zone into free ones, or free ones into tables. */
static void set_usable(struct space *space, struct run run, bool usable)
{
	struct zone *zone = space_zone(space, run.block);
	int64_t sign = usable ? 1 : -1;

	zone->nusable += sign * run.nblocks;
	zone->nfree += sign * run.nblocks;
	for (uint64_t i = run.block / GROUP_BLOCKS; run.nblocks && i * GROUP_BLOCKS < run_end(run);
	     i++) {
		struct group *group = &space->groups[i];
		struct run bits = clip(run, i);

		group->nfree += sign * bits.nblocks;
		group->longest = group->nfree;
		if (!group->bitmap)
			continue;
		bits_fill(group->bitmap->busy, bits.block, bits.nblocks, !usable);
		/* An image had only the part of this chunk that was in the zone. */
		bits_fill(group->bitmap->backed, bits.block / BACKING_CHUNK_BLOCKS, 1, false);
	}
}

void space_extend(struct space *space, struct run added, struct run tables)
{
	space->data->range.nblocks += added.nblocks;
	set_usable(space, added, true);
	set_usable(space, tables, false);
}

static void unload(struct space *space, struct bitmap *bitmap)
{
	TAILQ_REMOVE(&space->loaded, bitmap, link);
	space->groups[bitmap->group].bitmap = NULL;
	space->nloaded--;
	space->vol->budget.used_bytes -= sizeof(*bitmap);
	free(bitmap);
}

static void trim(struct space *space)
{
	uint64_t limit = space->vol->budget.limit_bytes / BUDGET_SHARE / sizeof(struct bitmap);
	struct bitmap *bitmap = TAILQ_FIRST(&space->loaded);

	while (bitmap && space->nloaded >= limit + space->ndirty) {
		struct bitmap *next = TAILQ_NEXT(bitmap, link);

		if (!bitmap->dirty && !bitmap->frozen && !bitmap->nheld)
			unload(space, bitmap);
		bitmap = next;
	}
}

void space_destroy(struct space *space)
{
	for (struct bitmap *bitmap = TAILQ_FIRST(&space->loaded), *next; bitmap; bitmap = next) {
		next = TAILQ_NEXT(bitmap, link);
		unload(space, bitmap);
	}
	for (size_t i = 0; i < ARRAY_SIZE(space->zones); i++)
		run_list_free(&space->zones[i].spares);
	run_list_free(&space->freed);
	free(space->snapshots);
	free(space->summary);
	free(space->groups);
}

/* Returns whether the bitmap agrees with the summary, and uses only blocks that may be used. */
static bool fill_bitmap(struct space *space, struct bitmap *bitmap, const uint64_t *words)
{
	const struct volume *vol = space->vol;
	uint64_t group = bitmap->group, overlap = 0;
	struct run inside = clip(space_zone(space, group * GROUP_BLOCKS)->range, group);

	bits_fill(bitmap->busy, run_end(inside), GROUP_BLOCKS - run_end(inside), true);
	for (unsigned i = 0; i < vol->nareas; i++) {
		struct run tables = clip(vol->areas[i], group);

		bits_fill(bitmap->busy, tables.block, tables.nblocks, true);
	}
	for (uint64_t i = 0; i < BITMAP_WORDS; i++) {
		overlap |= bitmap->busy[i] & words[i];
		bitmap->busy[i] |= words[i];
		bitmap->used[i] = words[i];
	}
	bitmap->nused = bits_count(words, GROUP_BLOCKS);
	return !overlap && bitmap->nused == space->summary[group].nused;
}

static int load(struct space *space, uint64_t group)
{
	struct bitmap *bitmap = calloc(1, sizeof(*bitmap));
	uint64_t *words = aligned_alloc(BLOCK_BYTES, BITMAP_BYTES);
	int err = bitmap && words ? space_read_bitmap(space, group, words) : -ENOMEM;

	if (!err) {
		bitmap->group = group;
		if (!fill_bitmap(space, bitmap, words)) {
			volume_log(space->vol, "the bitmap of group %" PRIu64 " is wrong", group);
			err = -EIO;
		}
	}
	free(words);
	if (err) {
		free(bitmap);
		return err;
	}
	trim(space);
	space->groups[group].bitmap = bitmap;
	space->nloaded++;
	space->vol->budget.used_bytes += sizeof(*bitmap);
	return 0;
}

int space_bitmap(struct space *space, uint64_t group, struct bitmap **out)
{
	struct bitmap *bitmap = space->groups[group].bitmap;

	if (bitmap) {
		TAILQ_REMOVE(&space->loaded, bitmap, link);
	} else {
		int err = load(space, group);

		if (err)
			return err;
		bitmap = space->groups[group].bitmap;
	}
	TAILQ_INSERT_TAIL(&space->loaded, bitmap, link);
	*out = bitmap;
	return 0;
}

/* Moves to the slot that the last durable commit does not use. */
static uint32_t other_slot(struct disk_slot old)
{
	return old.slot == 1 ? 2 : 1;
}

/* Adds the write of a copy of `buf` to the batch, but for the blocks with a bit in `skipped`, and
 * returns the CRC of it all. */
static uint32_t add_snapshot(struct space *space, struct run run, const void *buf, unsigned skipped,
			     struct io_batch *batch)
{
	char *snapshot = space->snapshots + space->snapshot_bytes;
	size_t len_bytes = run.nblocks * BLOCK_BYTES;

	memcpy(snapshot, buf, len_bytes);
	space->snapshot_bytes += len_bytes;
	space->vol->budget.used_bytes += len_bytes;
	batch->error = batch->error ?: volume_crypt(space->vol, CIPHER_ENCRYPT, run, snapshot);
	for (uint64_t i = 0; i < run.nblocks; i++)
		if (!(skipped >> i & 1))
			io_add(batch, BLOCK_WRITE, (struct run){ run.block + i, 1 },
			       snapshot + i * BLOCK_BYTES);
	return crc32c(snapshot, len_bytes);
}

static void freeze_bitmap(struct space *space, struct bitmap *bitmap, struct io_batch *batch)
{
	struct disk_group *disk = &space->summary[bitmap->group];

	space->nfrozen++;
	disk->bitmap.slot = other_slot(disk->bitmap);
	disk->bitmap.crc =
		add_snapshot(space, bitmap_run(space, bitmap->group, disk->bitmap.slot),
			     bitmap->used, bitmap->in_slot[disk->bitmap.slot - 1], batch);
	bitmap->in_slot[disk->bitmap.slot - 1] = UINT8_MAX; /* or else no commit follows */
	disk->nused = bitmap->nused;
	disk->longest_free = bits_find_clear(bitmap->used, 0, GROUP_BLOCKS, GROUP_BLOCKS).nblocks;
	bitmap->dirty = false;
	bitmap->frozen = true;
}

int space_freeze(struct space *space, struct disk_record *record, struct io_batch *batch)
{
	uint64_t changed[MAX_GROUPS / GROUPS_PER_SUMMARY / 64] = { 0 };
	uint64_t npages = record->nsummaries;
	struct bitmap *bitmap;

	space->snapshots =
		aligned_alloc(BLOCK_BYTES, MAX(space->ndirty, 1) * (BITMAP_BYTES + BLOCK_BYTES));
	if (!space->snapshots)
		return -ENOMEM;
	TAILQ_FOREACH(bitmap, &space->loaded, link) {
		if (!bitmap->dirty)
			continue;
		freeze_bitmap(space, bitmap, batch);
		bits_fill(changed, bitmap->group / GROUPS_PER_SUMMARY, 1, true);
	}
	space->ndirty = 0;
	for (uint64_t page = 0; (page = bits_find(changed, page, npages, true)) < npages; page++) {
		const void *buf = &space->summary[page * GROUPS_PER_SUMMARY];
		struct disk_slot *slot = &record->summaries[page];

		slot->slot = other_slot(*slot);
		slot->crc =
			add_snapshot(space, summary_run(space, page, slot->slot), buf, 0, batch);
	}
	record->nused_data = space->zones[0].nused;
	record->nused_meta = space->zones[1].nused;
	return 0;
}

void space_thaw(struct space *space)
{
	struct bitmap *bitmap;

	TAILQ_FOREACH(bitmap, &space->loaded, link)
		bitmap->frozen = false;
	space->vol->budget.used_bytes -= space->snapshot_bytes;
	space->nfrozen = space->snapshot_bytes = 0;
	free(space->snapshots);
	space->snapshots = NULL;
	trim(space);
}
