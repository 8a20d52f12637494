/* The bitmaps, their summary and the commit record's counts, against what the tree uses. */
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "mkfs/fsck/checker.h"

struct map {
	_Alignas(BLOCK_BYTES) struct disk_group page[GROUPS_PER_SUMMARY];
	uint64_t found[BITMAP_WORDS]; /* on disk */
	uint64_t wanted[BITMAP_WORDS];
	char written[BITMAP_BYTES];
	struct checker *ck;
	struct volume *vol;
};

static struct map *map_alloc(struct checker *ck)
{
	struct map *map = aligned_alloc(BLOCK_BYTES, sizeof(*map));

	if (map) {
		map->ck = ck;
		map->vol = &ck->fs->vol;
	}
	return map;
}

/* The first of the two slots. */
static struct run bitmap_slots(const struct map *map, uint64_t group)
{
	return (struct run){ volume_table(map->vol, group) + TABLE_BITMAPS, BITMAP_BLOCKS };
}

static struct run summary_slots(const struct map *map, uint64_t page)
{
	uint64_t table = volume_table(map->vol, page * GROUPS_PER_SUMMARY);

	return (struct run){ table + TABLE_SUMMARIES, 1 };
}

/* Leaves zeros if it is damaged. */
static bool read_slot(struct map *map, struct run run, struct disk_slot slot, void *buf)
{
	size_t len_bytes = run.nblocks * BLOCK_BYTES;

	run.block += slot.slot == 2 ? run.nblocks : 0;
	if ((slot.slot == 1 || slot.slot == 2) && !volume_io(map->vol, BLOCK_READ, run, buf) &&
	    crc32c(buf, len_bytes) == slot.crc && !volume_crypt(map->vol, CIPHER_DECRYPT, run, buf))
		return true;
	memset(buf, 0, len_bytes);
	return !slot.slot;
}

/* Writes to the slot that the last commit does not use. */
static int write_slot(struct map *map, struct run run, struct disk_slot *slot, const void *buf)
{
	size_t len_bytes = run.nblocks * BLOCK_BYTES;
	int err;

	slot->slot = slot->slot == 1 ? 2 : 1;
	run.block += slot->slot == 2 ? run.nblocks : 0;
	memcpy(map->written, buf, len_bytes);
	err = volume_crypt(map->vol, CIPHER_ENCRYPT, run, map->written);
	slot->crc = crc32c(map->written, len_bytes);
	return err ?: volume_io(map->vol, BLOCK_WRITE, run, map->written);
}

static bool is_blank(const struct disk_group *entry)
{
	return !entry->bitmap.slot && !entry->nused && !entry->longest_free;
}

static uint32_t longest_free(const uint64_t *words)
{
	return bits_find_clear(words, 0, GROUP_BLOCKS, GROUP_BLOCKS).nblocks;
}

static bool describes(const struct disk_group *entry, const uint64_t *words)
{
	return entry->nused == bits_count(words, GROUP_BLOCKS) &&
	       entry->longest_free == (entry->bitmap.slot ? longest_free(words) : 0);
}

static void report_difference(struct map *map, uint64_t group, const uint64_t *set,
			      const uint64_t *clear, const char *what)
{
	uint64_t count = 0, first = 0;

	for (uint64_t i = BITMAP_WORDS; i--;) {
		uint64_t bits = set[i] & ~clear[i];

		if (!bits)
			continue;
		count += __builtin_popcountll(bits);
		first = group * GROUP_BLOCKS + i * 64 + __builtin_ctzll(bits);
	}
	if (count)
		problem(map->ck, "group %" PRIu64 ": blocks %s: %" PRIu64 ", from block %" PRIu64,
			group, what, count, first);
}

static void check_group(struct map *map, uint64_t group, const struct disk_group *entry)
{
	struct checker *ck = map->ck;

	if (group >= map->vol->ngroups) {
		if (!is_blank(entry))
			problem(ck, "group %" PRIu64 ": is in the summary, but not in the volume",
				group);
		return;
	}
	if (is_blank(entry) && !ck->used.groups[group].count)
		return;
	if (!read_slot(map, bitmap_slots(map, group), entry->bitmap, map->found)) {
		problem(ck, "group %" PRIu64 ": its bitmap is damaged", group);
		return;
	}
	block_set_bitmap(&ck->used, group, map->wanted);
	report_difference(map, group, map->wanted, map->found, "in use but marked free");
	if (!ck->ndamaged_nodes) /* what those refer to is unknown */
		report_difference(map, group, map->found, map->wanted,
				  "marked used but not in use");
	if (!describes(entry, map->found))
		problem(ck, "group %" PRIu64 ": its summary does not match its bitmap", group);
}

static void check_page(struct map *map, uint64_t page)
{
	uint64_t first = page * GROUPS_PER_SUMMARY;

	if (!read_slot(map, summary_slots(map, page), map->vol->record->summaries[page],
		       map->page)) {
		problem(map->ck, "the summary of groups from %" PRIu64 " on is damaged", first);
		return;
	}
	for (uint64_t i = 0; i < GROUPS_PER_SUMMARY; i++)
		check_group(map, first + i, &map->page[i]);
}

static bool on_meta_device(const struct volume *vol, uint64_t group)
{
	return group * GROUP_BLOCKS < vol->layout.first_block;
}

static void check_count(struct checker *ck, const char *what, uint64_t recorded, uint64_t found)
{
	if (recorded != found)
		problem(ck, "the commit record counts %" PRIu64 " %s, but there are %" PRIu64,
			recorded, what, found);
}

static void check_counts(struct checker *ck)
{
	const struct volume *vol = &ck->fs->vol;
	uint64_t nmeta = 0;

	if (ck->last_ino >= vol->record->next_ino)
		problem(ck, "the next inode number is %" PRIu64 ", but %" PRIu64 " is in use",
			vol->record->next_ino, ck->last_ino);
	if (ck->ndamaged_nodes)
		return;
	for (uint64_t group = 0; on_meta_device(vol, group); group++)
		nmeta += ck->used.groups[group].count;
	check_count(ck, "inodes", vol->record->ninodes, ck->ninodes);
	check_count(ck, "used blocks on the metadata device", vol->record->nused_meta, nmeta);
	check_count(ck, "used blocks", vol->record->nused_data, ck->used.count - nmeta);
}

int check_space(struct checker *ck)
{
	uint64_t nbefore = ck->nproblems, npages = ck->fs->vol.record->nsummaries;
	struct map *map = map_alloc(ck);

	if (!map)
		return -ENOMEM;
	for (uint64_t page = 0; page < npages; page++) {
		checker_progress(ck, "checking free space", page, npages);
		check_page(map, page);
	}
	free(map);
	check_counts(ck);
	ck->space_wrong = ck->nproblems != nbefore;
	return 0;
}

/* What a damaged node refers to is known only from the bitmap, and is kept for the salvage. */
static void keep_unaccounted(struct map *map, uint64_t group)
{
	for (uint64_t bit = 0;
	     (bit = bits_find(map->found, bit, GROUP_BLOCKS, true)) < GROUP_BLOCKS; bit++)
		if (volume_holds(map->vol, (struct run){ group * GROUP_BLOCKS + bit, 1 },
				 on_meta_device(map->vol, group)))
			bits_fill(map->wanted, bit, 1, true);
}

/* Returns 1 if the entry has changed. */
static int rebuild_group(struct map *map, uint64_t group, struct disk_group *entry)
{
	struct run slots;
	bool sound;

	if (group >= map->vol->ngroups) {
		sound = is_blank(entry);
		*entry = (struct disk_group){ 0 };
		return !sound;
	}
	if (is_blank(entry) && !map->ck->used.groups[group].count)
		return 0;
	slots = bitmap_slots(map, group);
	sound = read_slot(map, slots, entry->bitmap, map->found);
	block_set_bitmap(&map->ck->used, group, map->wanted);
	if (map->ck->ndamaged_nodes && memcmp(map->found, map->wanted, BITMAP_BYTES) != 0)
		keep_unaccounted(map, group);
	if (sound && memcmp(map->found, map->wanted, BITMAP_BYTES) == 0 &&
	    describes(entry, map->wanted))
		return 0;
	entry->nused = bits_count(map->wanted, GROUP_BLOCKS);
	entry->longest_free = longest_free(map->wanted);
	return write_slot(map, slots, &entry->bitmap, map->wanted) ?: 1;
}

static int rebuild_page(struct map *map, uint64_t page, struct disk_record *record)
{
	struct run slots = summary_slots(map, page);
	bool changed = !read_slot(map, slots, record->summaries[page], map->page);

	for (uint64_t i = 0; i < GROUPS_PER_SUMMARY; i++) {
		uint64_t group = page * GROUPS_PER_SUMMARY + i;
		int result = rebuild_group(map, group, &map->page[i]);

		if (result < 0)
			return result;
		changed |= result;
		if (on_meta_device(map->vol, group))
			record->nused_meta += map->page[i].nused;
		else
			record->nused_data += map->page[i].nused;
	}
	return changed ? write_slot(map, slots, &record->summaries[page], map->page) : 0;
}

int rebuild_space(struct checker *ck)
{
	struct volume *vol = &ck->fs->vol;
	struct disk_record *record = ck->fs->next_record;
	struct map *map = map_alloc(ck);
	int err = map ? 0 : -ENOMEM;

	memcpy(record, vol->record, record_bytes(vol->record));
	record->generation++;
	record->next_ino = MAX(record->next_ino, ck->last_ino + 1);
	record->ninodes = ck->ninodes;
	record->nused_meta = record->nused_data = 0;
	for (uint64_t page = 0; page < record->nsummaries && !err; page++)
		err = rebuild_page(map, page, record);
	free(map);
	return err ?: record_store(vol, record);
}
