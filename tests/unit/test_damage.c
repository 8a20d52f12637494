/* Seeded damage to every kind of block: what a mount then shows, and what a repair saves. */
#include <stdlib.h>
#include <string.h>

#include "tests/unit/fsck_bed.h"

const char unit_name[] = "damage";

#define FLIPS_PER_KIND 12
#define WRECKS_PER_SHAPE 30

/* A closed sample volume, with a note of what it held and where. */
struct victim {
	struct bed *bed;
	struct block_map *map;
	char *listing, *contents; /* with attributes, and without */
	unsigned nlines;
};

static struct victim make_victim(int shape)
{
	struct victim victim = { .bed = bed_sample(shape) };

	victim.map = bed_map(victim.bed);
	victim.listing = sample_list(victim.bed->fs, true);
	victim.contents = sample_list(victim.bed->fs, false);
	victim.nlines = expect_lines_from(victim.listing, victim.listing, NULL);
	bed_close(victim.bed);
	return victim;
}

static void free_victim(struct victim *victim)
{
	free(victim->contents);
	free(victim->listing);
	free(victim->map);
	bed_destroy(victim->bed);
}

/* Whatever is shown is right, and the rest is EIO. `whole` says that nothing is missing. */
static void expect_right_or_eio(const struct victim *victim, bool whole)
{
	char *listing = bed_list(victim->bed, true);
	unsigned nright = expect_lines_from(listing, victim->listing, SAMPLE_ERROR);

	expect_eq(nright == victim->nlines, whole);
	for (const char *at = listing; (at = strstr(at, SAMPLE_ERROR)); at++)
		expect(strncmp(at + strlen(SAMPLE_ERROR), "Input/output error\n", 19) == 0 ||
		       strstr(at, "the root directory is damaged"));
	free(listing);
}

static void expect_repair(struct bed *bed)
{
	const struct bed_report *report = bed_fsck(bed, BED_REPAIR);

	if (report->error || report->result.nleft != report->result.ndamaged_files)
		ck_abort_msg("the repair failed:\n%.3000s", report->text);
}

/* A mount may refuse the volume or fail a change, but must do no harm. */
static void try_writing(struct bed *bed)
{
	struct stat st;

	if (fs_open(bed->devs, bed->ndevs, &bed->options, &bed->fs, NULL))
		return;
	if (!fs_create(bed->fs, FS_ROOT_INO, NULL, &(struct fs_new){ .mode = S_IFREG }, &st))
		fs_write(bed->fs, st.st_ino, "scratch", 7, 0);
	fs_close(bed->fs);
	bed->fs = NULL;
}

static void flip_and_check(int shape, enum block_kind kind, uint64_t *rng, bool mount_first)
{
	static const char *const words[NKINDS] = {
		[KIND_LABEL] = "a copy of its label is damaged",
		[KIND_RECORD] = "one copy of its record",
		[KIND_SUMMARY] = "the summary of groups from 0 on is damaged",
		[KIND_BITMAP] = "its bitmap is damaged",
		[KIND_INNER_NODE] = "is damaged (wrong checksum)",
		[KIND_LEAF] = "is damaged (wrong checksum)",
		[KIND_CHECKSUMS] = ": checksum mismatch in ",
		[KIND_DATA] = ": checksum mismatch in 1 block,",
	};
	struct victim victim = make_victim(shape);
	size_t span = unit_random(rng) % victim.map->counts[kind];
	unsigned nspoilt = victim.bed->options.key ? 4 : 1; /* XTS spreads a flip over 16 bytes */
	size_t bit = unit_random(rng) % (victim.map->spans[kind][span].len_bytes * 8);
	const struct bed_report *report;

	victim.map->spans[kind][span].bytes[bit / 8] ^= 1 << bit % 8;
	expect_right_or_eio(&victim, kind < KIND_INNER_NODE);
	report = bed_fsck(victim.bed, BED_CHECK);
	/* A flip in the record's lists looks like a write that was cut short. */
	if (kind != KIND_RECORD || !strstr(report->text, "a copy of its commit record is damaged"))
		expect_text(report->text, words[kind]);
	if (mount_first)
		try_writing(victim.bed);
	if (!mount_first || kind > KIND_RECORD) /* a mount heals those from their copies */
		expect_repair(victim.bed);
	expect_right_or_eio(&victim, kind < KIND_CHECKSUMS);
	if (kind == KIND_CHECKSUMS) {
		report = bed_fsck(victim.bed, BED_RECOMPUTE);
		expect(report->result.nfound && report->result.nfound <= nspoilt &&
		       !report->result.nleft);
		expect_right_or_eio(&victim, true);
	}
	if (kind != KIND_DATA)
		expect_clean(victim.bed);
	free_victim(&victim);
}

START_TEST(a_flipped_bit_is_eio_or_healed_and_in_metadata_is_repaired_with_no_loss)
{
	uint64_t rng = _i;

	for (int i = 0; i < FLIPS_PER_KIND; i++)
		flip_and_check(i % 2, _i, &rng, i % 4 >= 2);
}
END_TEST

START_TEST(a_flip_in_a_records_fields_is_not_taken_for_a_torn_write)
{
	struct victim victim = make_victim(0);
	char *copy = victim.map->spans[KIND_RECORD][_i].bytes;

	for (size_t byte = 0; byte < offsetof(struct disk_record, reserved1); byte++) {
		copy[byte] ^= 1 << byte % 8;
		expect_text(bed_fsck(victim.bed, BED_CHECK)->text, "commit record is damaged");
		copy[byte] ^= 1 << byte % 8;
	}
	free_victim(&victim);
}
END_TEST

START_TEST(damaged_files_are_named_and_checksums_recomputed_only_on_request)
{
	struct victim victim = make_victim(_i);
	char *page = victim.map->spans[KIND_CHECKSUMS][0].bytes;
	const struct bed_report *report;

	memset(page - (uintptr_t)page % BLOCK_BYTES, 0x5a, BLOCK_BYTES);
	report = bed_fsck(victim.bed, BED_REPAIR);
	expect_text(report->text, "/link: checksum mismatch in 10 blocks, the first at offset 0\n");
	expect_text(report->text, "/dir/sub/other: checksum mismatch in 10 blocks");
	expect(report->result.ndamaged_files > 2 && report->result.nleft == report->result.nfound);
	expect_right_or_eio(&victim, false);
	expect_text(bed_fsck(victim.bed, BED_RECOMPUTE)->text, "offset 0; recomputed");
	expect_right_or_eio(&victim, true);
	expect_clean(victim.bed);
	free_victim(&victim);
}
END_TEST

static void wreck(struct victim *victim, enum block_kind kind, uint64_t *rng)
{
	char *block = victim->map->spans[kind][unit_random(rng) % victim->map->counts[kind]].bytes;
	size_t len_bytes = (size_t)8 << unit_random(rng) % 4 * 3; /* up to the whole block */
	char *start = block + unit_random(rng) % (BLOCK_BYTES / len_bytes) * len_bytes;

	if (unit_random(rng) % 2)
		memset(start, 0, len_bytes);
	else
		unit_pattern(start, len_bytes, 0, unit_random(rng));
}

/* Returns how many paths are as they were. Any other is in lost+found, and all can be read. */
static unsigned expect_saved(const struct victim *victim)
{
	char *contents = bed_list(victim->bed, false);
	unsigned nkept = expect_lines_from(contents, victim->contents, "/lost+found");

	expect(!strstr(contents, SAMPLE_ERROR));
	expect_clean(victim->bed);
	free(contents);
	return nkept;
}

START_TEST(after_heavy_damage_a_repair_leaves_a_clean_volume_and_no_wrong_file)
{
	uint64_t rng = 100 + _i, nkept = 0, nlines = 0;

	for (int i = 0; i < WRECKS_PER_SHAPE; i++) {
		struct victim victim = make_victim(_i);

		for (int j = 0; j <= i % 3; j++)
			wreck(&victim, KIND_LEAF, &rng);
		if (i % 2)
			wreck(&victim, KIND_SUMMARY + unit_random(&rng) % 3, &rng);
		expect_repair(victim.bed);
		nkept += expect_saved(&victim);
		nlines += victim.nlines;
		bed_open(victim.bed);
		bed_file(victim.bed, "new", MIB, 1);
		bed_close(victim.bed);
		bed_audit(victim.bed);
		free_victim(&victim);
	}
	ck_assert_uint_gt(nkept, nlines / 2);
}
END_TEST

static void wipe_root(struct victim *victim)
{
	for (size_t i = 0; i < victim->map->counts[KIND_INNER_NODE]; i++)
		memset(victim->map->spans[KIND_INNER_NODE][i].bytes, 0, BLOCK_BYTES);
}

START_TEST(the_leaves_under_a_destroyed_root_are_found_and_their_old_versions_are_not)
{
	struct bed *bed = bed_sample(_i);
	struct victim victim = { .bed = bed };

	expect_ok(fs_unlink(bed->fs, SAMPLE_SUB, "other"));
	bed_write(bed, SAMPLE_FILE, 0, 5000, 1);
	bed_settle(bed);
	victim.map = bed_map(bed);
	victim.listing = sample_list(bed->fs, true);
	victim.nlines = expect_lines_from(victim.listing, victim.listing, NULL);
	bed_close(bed);
	wipe_root(&victim);
	expect_right_or_eio(&victim, false);
	expect_repair(bed);
	expect_right_or_eio(&victim, true);
	expect_clean(bed);
	free_victim(&victim);
}
END_TEST

START_TEST(new_nodes_spare_the_leaves_that_a_damaged_bitmap_no_longer_protects)
{
	struct victim victim = make_victim(_i);

	victim.map->spans[KIND_INNER_NODE][0].bytes[40] ^= 1;
	victim.map->spans[KIND_LEAF][0].bytes[40] ^= 1;
	victim.map->spans[KIND_SUMMARY][0].bytes[40] ^= 1;
	expect_repair(victim.bed);
	expect_right_or_eio(&victim, true);
	expect_clean(victim.bed);
	free_victim(&victim);
}
END_TEST

/* Returns false if the repair needed fewer than `nth` writes and flushes. */
static bool interrupt_repair(int64_t nth, bool cut_power)
{
	struct victim victim = make_victim(0);
	struct memdev *mem = victim.bed->mems[0];
	size_t last_leaf = victim.map->counts[KIND_LEAF] - NODE_BLOCKS;
	bool interrupted;

	wipe_root(&victim);
	memset(victim.map->spans[KIND_LEAF][last_leaf + 3].bytes, 0, BLOCK_BYTES);
	victim.map->spans[KIND_LABEL][0].bytes[100] ^= 1;
	mem->keeps_undo = cut_power;
	mem->fail_countdown = nth;
	bed_fsck(victim.bed, BED_REPAIR);
	interrupted = mem->fail_countdown <= 0;
	mem->fail_countdown = 0;
	memdev_cut_power(mem);
	expect_repair(victim.bed);
	expect(expect_saved(&victim) > victim.nlines / 2);
	free_victim(&victim);
	return interrupted;
}

START_TEST(a_repair_that_is_cut_short_at_any_step_can_be_run_again)
{
	int64_t nth = 1;

	while (interrupt_repair(nth, _i))
		nth++;
	ck_assert_int_gt(nth, 30);
}
END_TEST

START_TEST(a_full_volume_can_be_repaired)
{
	struct bed *bed = bed_sample(_i);
	struct victim victim = { .bed = bed };

	bed_fill(bed, "ballast");
	bed_settle(bed);
	victim.map = bed_map(bed);
	victim.contents = sample_list(bed->fs, false);
	bed_close(bed);
	wipe_root(&victim);
	memset(victim.map->spans[KIND_LEAF][2 * NODE_BLOCKS + 3].bytes, 0, BLOCK_BYTES);
	expect_repair(bed);
	expect(expect_saved(&victim) > 0);
	free_victim(&victim);
}
END_TEST

START_TEST(a_volume_with_no_sound_label_or_record_is_refused_and_not_written)
{
	struct victim victim = make_victim(0);
	struct memdev *mem = victim.bed->mems[0];
	uint64_t nchanges = memdev_nchanges(mem);
	const struct bed_report *report;

	for (unsigned copy = 0; copy <= TAIL_COPY; copy++)
		for (uint64_t slot = _i; slot <= 2 * (uint64_t)_i; slot++)
			bed_header(mem, copy)[slot * RECORD_BLOCKS * BLOCK_BYTES + 100] ^= 1;
	report = bed_fsck(victim.bed, BED_REPAIR);
	expect_eq(report->error, -EUCLEAN);
	expect_text(report->text,
		    _i ? "every copy of its commit record" : "both copies of its label");
	expect_eq(memdev_nchanges(mem), nchanges);
	free_victim(&victim);
}
END_TEST

/* A device with one block that can't be read until it has been written. */
struct worn {
	struct block_dev dev;
	struct block_dev *inner;
	uint64_t bad_off_bytes;
};

static void worn_submit(struct block_dev *dev, struct block_req *req)
{
	struct worn *worn = container_of(dev, struct worn, dev);
	bool hits = worn->bad_off_bytes - req->off_bytes < req->len_bytes;

	if (hits && req->op == BLOCK_WRITE)
		worn->bad_off_bytes = UINT64_MAX;
	if (hits && req->op == BLOCK_READ)
		block_complete(req, -EIO);
	else
		worn->inner->ops->submit(worn->inner, req);
}

START_TEST(an_unreadable_block_of_any_kind_costs_only_what_it_held)
{
	static const struct block_ops ops = { .submit = worn_submit };
	struct victim victim = make_victim(0);
	struct bed *bed = victim.bed;
	char *bytes = victim.map->spans[_i][_i == KIND_LEAF ? 2 * NODE_BLOCKS + 2 : 0].bytes;
	struct worn worn = { *bed->devs[0], bed->devs[0],
			     round_down(bytes - bed->mems[0]->bytes, BLOCK_BYTES) };
	const struct bed_report *report;

	worn.dev.ops = &ops;
	bed->devs[0] = &worn.dev;
	expect_right_or_eio(&victim, _i < KIND_INNER_NODE);
	expect(bed_fsck(bed, BED_CHECK)->result.nfound);
	report = bed_fsck(bed, BED_RECOMPUTE);
	expect(!report->error && report->result.nleft == (_i == KIND_DATA));
	if (_i == KIND_DATA)
		expect_text(report->text, "/link: unreadable or damaged data in 1 block");
	else
		expect(expect_saved(&victim) >= (_i == KIND_LEAF ? 1 : victim.nlines));
	bed->devs[0] = worn.inner;
	free_victim(&victim);
}
END_TEST

/* Long values make a tree of three levels from few items. */
START_TEST(a_destroyed_node_in_the_middle_of_a_tall_tree_loses_nothing)
{
	keys_stay_plain();

	struct bed *bed = bed_simple(64 * MIB);
	struct victim victim = { .bed = bed };
	char *value = bed_buffer(FS_XATTR_VALUE_MAX);
	struct disk_node *root;
	char *middle;

	for (uint64_t i = 0; i < 100; i++) {
		unit_pattern(value, FS_XATTR_VALUE_MAX, 0, i);
		expect_ok(fs_setxattr(bed->fs, bed_file(bed, bed_name(i), 100, 1), "user.a", value,
				      FS_XATTR_VALUE_MAX, 0));
	}
	bed_settle(bed);
	expect_eq(bed->fs->tree.root_level, 2);
	root = (void *)bed_block(bed, bed->fs->tree.root.blocks[0]);
	middle = bed_block(bed, ((struct disk_child *)node_value(root, _i))->blocks[0]);
	victim.listing = sample_list(bed->fs, true);
	victim.nlines = 100;
	bed_close(bed);
	memset(middle, 0, BLOCK_BYTES);
	expect_repair(bed);
	expect_right_or_eio(&victim, true);
	bed_audit(bed);
	free(value);
	free_victim(&victim);
}
END_TEST

/* Commits a new mode, and then leaves only one sector of the record, as a power cut could. */
static void commit_one_sector(struct bed *bed, mode_t mode, size_t off_bytes)
{
	static char before[HEADER_BLOCKS * BLOCK_BYTES];
	static char tail[TAIL_BLOCKS * BLOCK_BYTES];
	char *header = bed->mems[0]->bytes;

	bed_open(bed);
	off_bytes += record_block(bed->fs->vol.record->generation + 1, 0) * BLOCK_BYTES;
	memcpy(before, header, sizeof(before));
	memcpy(tail, bed_header(bed->mems[0], TAIL_COPY), sizeof(tail));
	expect_ok(fs_setattr(bed->fs, SAMPLE_FILE, &(struct stat){ .st_mode = mode }, FS_SET_MODE,
			     NULL));
	bed_close(bed);
	memcpy(before, header,
	       (size_t)STAMP_BLOCK * BLOCK_BYTES); /* or the next mount would commit */
	memcpy(before + off_bytes, header + off_bytes, SECTOR_BYTES);
	memcpy(header, before, sizeof(before));
	memcpy(bed_header(bed->mems[0], TAIL_COPY), tail, sizeof(tail));
}

/* Both commits use the same blocks, so their lists of summaries are the same. */
START_TEST(two_torn_records_do_not_add_up_to_one)
{
	struct victim victim = make_victim(0);

	commit_one_sector(victim.bed, 0600, 0);
	commit_one_sector(victim.bed, 0700, offsetof(struct disk_record, summaries));
	expect_right_or_eio(&victim, true);
	expect_clean(victim.bed);
	free_victim(&victim);
}
END_TEST

START_TEST(a_sound_volume_is_clean_and_is_not_written)
{
	struct bed *bed = bed_sample(_i);
	const struct bed_report *report;
	uint64_t nchanges;

	expect_ok(sample_leave_orphans(bed->fs));
	bed_drop(bed);
	nchanges = memdev_nchanges(bed->mems[bed->ndevs - 1]);
	expect_clean(bed);
	report = bed_fsck(bed, BED_RECOMPUTE);
	expect(!report->error && !report->result.nfound);
	expect_eq(report->result.ninodes, BED_NSMALL_FILES + 16);
	expect_eq(report->result.verified_bytes, (BED_NSMALL_FILES + 46) * BLOCK_BYTES);
	expect_eq(memdev_nchanges(bed->mems[bed->ndevs - 1]), nchanges);
	bed_destroy(bed);
}
END_TEST

/* Its extents span whole groups, and its summary takes two pages. */
START_TEST(a_large_volume_is_checked_and_its_map_rebuilt)
{
	struct bed *bed = bed_simple(300 * GIB);
	uint64_t ino = bed_make(bed, FS_ROOT_INO, "large", S_IFREG);
	char *page;

	expect_ok(fs_fallocate(bed->fs, ino, 0, 0, 270 * GIB));
	bed_settle(bed);
	page = bed_block(bed, volume_table(&bed->fs->vol, GROUPS_PER_SUMMARY) + TABLE_SUMMARIES +
				      bed->fs->vol.record->summaries[1].slot - 1);
	bed_close(bed);
	expect_clean(bed);
	*page ^= 1;
	expect_text(bed_fsck(bed, BED_REPAIR)->text,
		    "the summary of groups from 256 on is damaged");
	expect_clean(bed);
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, a_sound_volume_is_clean_and_is_not_written, 0, 2);
	tcase_add_test(tests, a_large_volume_is_checked_and_its_map_rebuilt);
	tcase_add_loop_test(tests, an_unreadable_block_of_any_kind_costs_only_what_it_held, 0,
			    NKINDS);
	tcase_add_loop_test(tests, a_destroyed_node_in_the_middle_of_a_tall_tree_loses_nothing, 0,
			    2);
	tcase_add_loop_test(
		tests, new_nodes_spare_the_leaves_that_a_damaged_bitmap_no_longer_protects, 0, 2);
	tcase_add_test(tests, two_torn_records_do_not_add_up_to_one);
	tcase_add_loop_test(tests,
			    a_flipped_bit_is_eio_or_healed_and_in_metadata_is_repaired_with_no_loss,
			    0, NKINDS);
	tcase_add_loop_test(tests, a_flip_in_a_records_fields_is_not_taken_for_a_torn_write, 0, 3);
	tcase_add_loop_test(tests, damaged_files_are_named_and_checksums_recomputed_only_on_request,
			    0, 2);
	tcase_add_loop_test(
		tests, after_heavy_damage_a_repair_leaves_a_clean_volume_and_no_wrong_file, 0, 2);
	tcase_add_loop_test(
		tests, the_leaves_under_a_destroyed_root_are_found_and_their_old_versions_are_not,
		0, 2);
	tcase_add_loop_test(tests, a_repair_that_is_cut_short_at_any_step_can_be_run_again, 0, 2);
	tcase_add_loop_test(tests, a_full_volume_can_be_repaired, 0, 2);
	tcase_add_loop_test(
		tests, a_volume_with_no_sound_label_or_record_is_refused_and_not_written, 0, 2);
}
