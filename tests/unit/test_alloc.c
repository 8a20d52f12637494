/* The allocator against a byte for each block, and what files get from it. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "tests/unit/fs_bed.h"

const char unit_name[] = "alloc";

#define MAX_RUNS 400

enum {
	FREE,
	TAKEN,
	PENDING
};

/* The nodes are on a metadata device, so the members' blocks are all the test's. */
struct model {
	struct bed *bed;
	struct space *space;
	struct run zone;
	uint64_t rng;
	uint64_t counts[3];
	uint8_t *states;
	struct run used[MAX_RUNS];
	unsigned nused;
};

static void change(struct model *model, struct run run, uint8_t from, uint8_t to)
{
	uint8_t *states = model->states + (run.block - model->zone.block);

	expect(run.block >= model->zone.block && run_end(run) <= run_end(model->zone));
	expect(states[0] == from && memcmp(states, states + 1, run.nblocks - 1) == 0);
	memset(states, to, run.nblocks);
	model->counts[from] -= run.nblocks;
	model->counts[to] += run.nblocks;
}

static bool has_free_run(const struct model *model, uint64_t want)
{
	uint64_t length = 0;

	for (uint64_t i = 0; i < model->zone.nblocks && length < want; i++)
		length = model->states[i] != FREE ? 0 : i % GROUP_BLOCKS ? length + 1 : 1;
	return length == want;
}

static void claim(struct model *model)
{
	uint64_t want =
		1 + unit_random(&model->rng) % (UINT64_C(1) << unit_random(&model->rng) % 18);
	uint64_t goal = unit_random(&model->rng) % model->zone.nblocks;
	struct run run;

	if (goal % 4 == 0) {
		int found = space_claim_at(model->space, model->zone.block + goal, want, &run);

		expect_eq(found, model->states[goal] == FREE);
		if (!found)
			return;
		expect_eq(run.block, model->zone.block + goal);
	} else {
		int err =
			space_claim(model->space, goal % 2 ? SPACE_SMALL : SPACE_LARGE, want, &run);

		expect_eq(err, model->counts[FREE] ? 0 : -ENOSPC);
		if (err)
			return;
		if (run.nblocks < want && goal % 8 == 1)
			expect(!has_free_run(model, run.nblocks + 1));
	}
	expect(run.nblocks && run.nblocks <= want);
	change(model, run, FREE, TAKEN);
	if (unit_random(&model->rng) % 8 == 0) {
		space_unclaim(model->space, run);
		change(model, run, TAKEN, FREE);
		return;
	}
	space_use(model->space, run);
	model->used[model->nused++] = run;
}

static void free_some(struct model *model)
{
	struct run *run = &model->used[unit_random(&model->rng) % model->nused];
	uint64_t limit = 1 + unit_random(&model->rng) % 40000;
	struct run part = { run->block, MIN(run->nblocks, limit) };

	expect_ok(space_free(model->space, part));
	expect_eq(space_free(model->space, part), -EIO);
	change(model, part, TAKEN, PENDING);
	run->block += part.nblocks;
	run->nblocks -= part.nblocks;
	if (!run->nblocks)
		*run = model->used[--model->nused];
}

static void commit(struct model *model, bool reopen)
{
	struct bed *bed = model->bed;
	uint8_t *at = model->states, *end = at + model->zone.nblocks;

	fs_unlock(bed->fs);
	expect_ok(fs_setattr(bed->fs, FS_ROOT_INO, &(struct stat){ 0 }, 0, NULL));
	bed_settle(bed);
	while ((at = memchr(at, PENDING, end - at)))
		for (; at < end && *at == PENDING; at++)
			*at = FREE;
	model->counts[FREE] += model->counts[PENDING];
	model->counts[PENDING] = 0;
	if (reopen) {
		bed_close(bed);
		bed_open(bed);
		model->space = &bed->fs->space;
	}
	fs_lock(bed->fs);
}

START_TEST(random_claims_and_frees_agree_with_a_model)
{
	struct bed *bed = bed_create((struct bed_shape){ .member_bytes = (_i ? 2200 : 5500) * MIB,
							 .meta_bytes = 64 * MIB });
	struct model model = { .bed = bed, .space = &bed->fs->space, .rng = _i };

	model.zone = model.space->data->range;
	model.counts[FREE] = model.zone.nblocks;
	model.states = calloc(model.zone.nblocks, 1);
	ck_assert_ptr_nonnull(model.states);
	fs_lock(bed->fs);
	for (int step = 1; step <= 4000; step++) {
		if (unit_random(&model.rng) % MAX_RUNS >= model.nused)
			claim(&model);
		else
			free_some(&model);
		if (step % 100 == 0)
			commit(&model, step % 500 == 0);
		expect_eq(model.space->data->nfree, model.counts[FREE]);
		expect_eq(model.space->data->nused, model.counts[TAKEN]);
		expect_eq(model.space->data->npending, model.counts[PENDING]);
	}
	while (model.nused)
		free_some(&model);
	commit(&model, false);
	fs_unlock(bed->fs);
	free(model.states);
	bed_finish(bed);
}
END_TEST

/* Taking turns from one thread is the worst interleaving that there is. */
static void write_side_by_side(uint64_t volume_bytes, uint64_t file_bytes, size_t write_bytes)
{
	struct bed *bed = bed_create(
		(struct bed_shape){ .member_bytes = volume_bytes, .cache_bytes = 64 * MIB });
	char *buf = memset(bed_buffer(write_bytes), 1, write_bytes);
	uint64_t inos[8];

	bed->mems[0]->ignored_buf = buf;
	for (size_t i = 0; i < ARRAY_SIZE(inos); i++)
		inos[i] = bed_file(bed, bed_name(i), 0, 1);
	for (uint64_t off = 0; off < file_bytes; off += write_bytes) {
		for (size_t i = 0; i < ARRAY_SIZE(inos); i++)
			expect_eq(fs_write(bed->fs, inos[i], buf, write_bytes, off), write_bytes);
		if (off % (file_bytes / 8) == 0)
			expect_ok(fs_sync(bed->fs));
	}
	for (size_t i = 0; i < ARRAY_SIZE(inos); i++)
		ck_assert_uint_le(bed_count_extents(bed, inos[i]), 16);
	bed_finish(bed);
	free(buf);
}

START_TEST(eight_writers_get_at_most_sixteen_extents_each)
{
	write_side_by_side(10 * GIB, GIB, MIB);
	write_side_by_side(GIB, 8 * MIB, BLOCK_BYTES);
}
END_TEST

START_TEST(small_files_are_packed_and_a_lone_writer_gets_one_extent)
{
	struct bed *bed = bed_simple(GIB);
	uint64_t big = bed_file(bed, "big", 0, 1), first = bed_file(bed, "first", 10000, 1),
		 last = 0;

	for (uint64_t i = 1; i <= 40; i++) {
		bed_write(bed, big, (i - 1) * MIB, MIB, 1);
		last = bed_file(bed, bed_name(i), 10000, 1);
	}
	ck_assert_uint_eq(bed_count_extents(bed, big), 1);
	ck_assert_int_eq(bed_file_block(bed, last, 0) - bed_file_block(bed, first, 0),
			 40 * 3 * BLOCK_BYTES);
	bed_finish(bed);
}
END_TEST

START_TEST(a_full_volume_refuses_deletes_and_gives_all_back)
{
	static const struct bed_shape shapes[] = {
		{ .member_bytes = 16 * MIB },
		{ .member_bytes = 24 * MIB, .nmembers = 3, .stripe_bytes = 64 * KIB },
		{ .member_bytes = 32 * MIB, .meta_bytes = 16 * MIB },
	};
	char target[FS_SYMLINK_MAX + 1] = "";
	struct fs_new link = { .mode = S_IFLNK, .target = memset(target, 'x', 4000) };
	struct bed *bed = bed_create(shapes[_i]);
	uint64_t nfree = bed_free_blocks(bed), ino = bed_fill(bed, "big"), count = 0;
	struct stat st;
	int err;

	ck_assert_uint_eq(bed_free_blocks(bed), 0);
	ck_assert_uint_ge(bed_stat(bed, ino).st_size / BLOCK_BYTES, nfree - 2 * NODE_BLOCKS);
	for (; !(err = fs_create(bed->fs, FS_ROOT_INO, bed_name(count), &link, &st)); count++)
		fs_forget(bed->fs, st.st_ino, 1);
	ck_assert_int_eq(err, -ENOSPC);
	bed_remount(bed);
	expect_ok(fs_rename(bed->fs, FS_ROOT_INO, "big", FS_ROOT_INO, "moved", 0));
	for (int i = 0; i < 200; i++)
		expect_ok(bed_truncate(bed, ino, bed_stat(bed, ino).st_size - 1));
	while (count)
		expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, bed_name(--count)));
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "moved"));
	ck_assert_uint_eq(bed_free_blocks(bed), nfree);
	bed_file(bed, "again", (nfree - 2 * NODE_BLOCKS) * BLOCK_BYTES, 1);
	bed_finish(bed);
}
END_TEST

START_TEST(nodes_fit_where_no_two_free_blocks_touch)
{
	struct bed *bed = bed_simple(32 * MIB);
	struct space *space = &bed->fs->space;
	struct run run;

	fs_lock(bed->fs);
	for (uint64_t block = 1; block < bed->fs->vol.end_block; block += 2)
		ck_assert_int_ge(space_claim_at(space, block, 1, &run), 0);
	fs_unlock(bed->fs);
	for (uint64_t i = 0; i < 500; i++)
		bed_file(bed, bed_name(i), 3 * BLOCK_BYTES, i + 1);
	bed_remount(bed);
	ck_assert_uint_gt(bed->fs->tree.root.blocks[1], bed->fs->tree.root.blocks[0] + 1);
	for (uint64_t i = 0; i < 500; i++)
		bed_expect(bed, bed_find(bed, FS_ROOT_INO, bed_name(i)), 0, 3 * BLOCK_BYTES, i + 1);
	bed_finish(bed);
}
END_TEST

START_TEST(freed_space_is_discarded_after_its_commit_unless_that_is_off)
{
	struct bed *bed = bed_create((struct bed_shape){
		.member_bytes = 32 * MIB, .nmembers = 3, .stripe_bytes = 8 * KIB });
	uint64_t size_bytes = 1001 * BLOCK_BYTES, before, after, discarded = 0;

	bed->options.no_discard = _i;
	before = bed_file(bed, "before", size_bytes, 1);
	bed_file(bed, "gone", size_bytes, 2);
	after = bed_file(bed, "after", size_bytes, 3);
	bed_remount(bed);
	for (unsigned i = 0; i < bed->ndevs; i++)
		bed->mems[i]->discarded_bytes = 0;
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "gone"));
	ck_assert_uint_eq(bed->mems[0]->discarded_bytes, 0);
	bed_settle(bed);
	for (unsigned i = 0; i < bed->ndevs; i++)
		discarded += bed->mems[i]->discarded_bytes;
	ck_assert_uint_eq(discarded, _i ? 0 : size_bytes);
	bed_expect(bed, before, 0, size_bytes, 1);
	bed_expect(bed, after, 0, size_bytes, 3);
	bed_finish(bed);
}
END_TEST

START_TEST(a_huge_file_keeps_few_bitmaps_in_memory)
{
	struct bed *bed = bed_simple(300 * GIB);
	uint64_t nfree = bed_free_blocks(bed), ino = bed_file(bed, "huge", 0, 1);
	const struct budget *budget = &bed->fs->vol.budget;

	expect_ok(fs_fallocate(bed->fs, ino, 0, 0, 280 * GIB));
	ck_assert_uint_le(budget->used_bytes, budget->limit_bytes);
	bed_remount(bed);
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "huge"));
	bed_settle(bed);
	ck_assert_uint_eq(bed_free_blocks(bed), nfree);
	bed_finish(bed);
}
END_TEST

static void *forget_when_awaited(void *arg)
{
	struct fs *fs = arg;

	/* The step that needs the space takes the windows back first. */
	for (bool awaited = false; !awaited; sched_yield()) {
		fs_lock(fs);
		awaited = !fs->nwindow_blocks;
		fs_unlock(fs);
	}
	fs_forget(fs, FS_ROOT_INO + 1, 1);
	return NULL;
}

START_TEST(enospc_waits_for_the_last_reference_to_a_removed_file)
{
	struct bed *bed = bed_simple(32 * MIB);
	pthread_t thread;
	uint64_t ino;

	bed_file(bed, "old", 20 * MIB, 1);
	bed->options.forget_wait_ms = _i ? UINT32_MAX : 1;
	bed_remount(bed);
	ino = bed_file(bed, "new", 0, 1);
	for (uint64_t i = 0; i < 2; i++)
		bed_write(bed, ino, i * MIB / 2, MIB / 2, 1);
	expect(bed->fs->nwindow_blocks);
	expect_ok(fs_lookup(bed->fs, FS_ROOT_INO, "old", NULL));
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "old"));
	if (_i) {
		expect_ok(pthread_create(&thread, NULL, forget_when_awaited, bed->fs));
		expect_ok(fs_fallocate(bed->fs, ino, 0, 0, 20 * MIB));
		expect_ok(pthread_join(thread, NULL));
	}
	expect_eq(fs_fallocate(bed->fs, ino, 0, 0, 40 * MIB), -ENOSPC);
	bed_finish(bed);
}
END_TEST

/* Takes what statfs hides too, by splitting a fallocated file into many extents. */
static void use_up_the_reserve(struct bed *bed)
{
	uint64_t ino = bed_file(bed, "split", 0, 1), off_bytes = 0;
	char target[FS_SYMLINK_MAX + 1] = "";
	struct fs_new link = { .mode = S_IFLNK, .target = memset(target, 'x', 4000) };
	ssize_t result;

	expect_ok(fs_fallocate(bed->fs, ino, 0, 0, (bed_free_blocks(bed) - 64) * BLOCK_BYTES));
	for (uint64_t i = 0; !fs_create(bed->fs, FS_ROOT_INO, bed_name(i), &link, NULL); i++)
		;
	while ((result = fs_write(bed->fs, ino, target, BLOCK_BYTES, off_bytes)) > 0)
		off_bytes += 2 * BLOCK_BYTES;
	expect_eq(result, -ENOSPC);
	expect(off_bytes < (uint64_t)bed_stat(bed, ino).st_size);
}

START_TEST(holes_can_be_punched_when_the_reserve_is_used_up)
{
	static const uint64_t holes[][2] = {
		{ 20001, 20011 }, { 8192, 12288 }, { 0, 4096 }, { 100001, 600000 }
	};
	struct bed *bed = bed_create((struct bed_shape){ 200 * MIB, .meta_bytes = _i * 16 * MIB });
	uint64_t ino = bed_file(bed, "f", MIB, 1);

	use_up_the_reserve(bed);
	for (size_t i = 0; i < ARRAY_SIZE(holes); i++) {
		uint64_t off_bytes = holes[i][0], len_bytes = holes[i][1] - off_bytes;

		expect_ok(fs_fallocate(bed->fs, ino, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
				       off_bytes, len_bytes));
		bed_expect(bed, ino, off_bytes, len_bytes, BED_ZEROS);
		bed_expect(bed, ino, off_bytes + len_bytes, BLOCK_BYTES, 1);
	}
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "split"));
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, holes_can_be_punched_when_the_reserve_is_used_up, 0, 2);
	tcase_add_loop_test(tests, random_claims_and_frees_agree_with_a_model, 0, 2);
	tcase_add_test(tests, eight_writers_get_at_most_sixteen_extents_each);
	tcase_add_test(tests, small_files_are_packed_and_a_lone_writer_gets_one_extent);
	tcase_add_loop_test(tests, a_full_volume_refuses_deletes_and_gives_all_back, 0, 3);
	tcase_add_test(tests, nodes_fit_where_no_two_free_blocks_touch);
	tcase_add_loop_test(tests, freed_space_is_discarded_after_its_commit_unless_that_is_off, 0,
			    2);
	tcase_add_test(tests, a_huge_file_keeps_few_bitmaps_in_memory);
	tcase_add_loop_test(tests, enospc_waits_for_the_last_reference_to_a_removed_file, 0, 2);
}
