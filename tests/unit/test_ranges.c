/* Leases of ranges, and writes of many pieces, in the file system alone. */
#include <fcntl.h>
#include <stdlib.h>

#include "fs/core/intervals.h"
#include "fs/core/state.h"
#include "tests/unit/fs_bed.h"
#include "tests/unit/lease_holder.h"

#define FILE_BYTES (6 * MIB)
#define NHELD 24
#define MAX_PIECES 700

static struct bed *bed;
static uint64_t ino, seed;

static uint64_t pick(uint64_t count)
{
	return unit_random(&seed) % count;
}

static void count_interval(struct interval *interval, void *sum)
{
	*(uint64_t *)sum += (uintptr_t)interval;
}

START_TEST(a_set_of_intervals_finds_what_a_search_of_them_all_does)
{
	static struct interval all[300];
	bool is_in[ARRAY_SIZE(all)] = { false };
	struct interval *set = NULL;

	for (int round = 0; round < 5000; round++) {
		uint64_t index = pick(ARRAY_SIZE(all)), first = pick(500),
			 end = first + 1 + pick(20);
		uint64_t got = 0, want = 0;

		if (is_in[index]) {
			intervals_remove(&set, &all[index]);
		} else {
			all[index].first = pick(500);
			all[index].end = pick(30) ? all[index].first + 1 + pick(40) : UINT64_MAX;
			intervals_add(&set, &all[index]);
		}
		is_in[index] = !is_in[index];
		intervals_visit(set, first, end, count_interval, &got);
		for (size_t i = 0; i < ARRAY_SIZE(all); i++)
			want += is_in[i] && all[i].first < end && first < all[i].end
					? (uintptr_t)&all[i]
					: 0;
		expect_eq(got, want);
	}
}
END_TEST

/* What the file should hold, and a lease with a copy of that from when it was taken. */
static char model[FILE_BYTES], source[FILE_BYTES];
static uint64_t model_bytes;
static struct held {
	struct lease *lease;
	bool stale, touched;
	char *bytes;
	uint64_t len_bytes;
} held[NHELD];

static void note_stale(void *ctx)
{
	((struct held *)ctx)->stale = true;
}

static void touch(uint64_t off_bytes, uint64_t end_bytes)
{
	for (struct held *one = held; one < held + NHELD; one++)
		one->touched |= one->lease && off_bytes / BLOCK_BYTES < one->lease->end_block &&
				one->lease->first_block < div_round_up(end_bytes, BLOCK_BYTES);
}

static void model_write(uint64_t off_bytes, uint64_t len_bytes)
{
	memcpy(model + off_bytes, source + off_bytes, len_bytes);
	touch(off_bytes, off_bytes + len_bytes);
	if (off_bytes + len_bytes > model_bytes) {
		model_bytes = off_bytes + len_bytes;
		touch(FILE_BYTES * 2, UINT64_MAX);
	}
}

/* Mostly small pieces that are far apart, and now and then leases and neighbours. */
static void publish_some(void)
{
	static struct write_piece pieces[MAX_PIECES];
	static struct holder holders[3];
	size_t count = 0, nleases = 0, most = pick(6) ? 1 + pick(6) : MAX_PIECES;
	uint64_t at = pick(most == MAX_PIECES ? BLOCK_BYTES : FILE_BYTES - MIB), salt = pick(1000);

	for (; count < most && at < FILE_BYTES - 64 * KIB; count++) {
		uint64_t len_bytes = 1 + pick(pick(8) ? 300 : 40000);

		unit_pattern(source + at, len_bytes, at, salt);
		pieces[count] = (struct write_piece){ .data = source + at,
						      .off_bytes = at,
						      .len_bytes = len_bytes };
		if (nleases < ARRAY_SIZE(holders) && !pick(3)) {
			expect_ok(holder_take(&holders[nleases], bed->fs, ino, at, len_bytes));
			expect_ok(holder_write_all(&holders[nleases], source));
			pieces[count] = holder_piece(&holders[nleases++]);
		}
		model_write(at, len_bytes);
		at += len_bytes + (pick(3) ? pick(16000) : 0);
	}
	expect_ok(write_publish(bed->fs, ino, pieces, count, pick(2) ? WRITE_BEHIND : 0));
	while (nleases)
		write_lease_put(bed->fs, holders[--nleases].lease);
}

static void cut(void)
{
	uint64_t size_bytes = FILE_BYTES - 1 - pick(MIB);

	expect_ok(bed_truncate(bed, ino, size_bytes));
	touch(size_bytes < model_bytes ? size_bytes : round_up(model_bytes, BLOCK_BYTES),
	      UINT64_MAX);
	memset(model + size_bytes, 0, FILE_BYTES - size_bytes);
	model_bytes = size_bytes;
}

/* Its blocks hold what the file did, whatever has been written and committed since. */
static void check_and_put(struct held *one)
{
	static const char zeros[BLOCK_BYTES];
	const struct lease *lease = one->lease;
	const struct lease_extent *extent = lease->extents, *end = extent + lease->nextents;

	for (uint64_t at = 0; at < one->len_bytes; at += BLOCK_BYTES) {
		uint64_t block = lease->first_block + at / BLOCK_BYTES;
		const char *bytes = zeros;

		while (extent < end && extent->file_block + extent->nblocks <= block)
			extent++;
		if (extent < end && extent->file_block <= block)
			bytes = bed_block(bed, extent->block + block - extent->file_block);
		expect_ok(memcmp(bytes, one->bytes + at, BLOCK_BYTES));
	}
	lease_put(bed->fs, one->lease);
	free(one->bytes);
	*one = (struct held){ 0 };
}

static void take(struct held *one)
{
	struct lease_wish wish = { pick(FILE_BYTES),     1 + pick(30000), 0,
				   pick(2) * FILE_BYTES, note_stale,      .ctx = one };
	uint64_t first_bytes;

	expect_ok(lease_take_many(bed->fs, ino, &wish, 1, 0));
	one->lease = wish.lease;
	first_bytes = one->lease->first_block * BLOCK_BYTES;
	expect(first_bytes <= wish.off_bytes || wish.off_bytes >= model_bytes);
	expect(one->lease->end_block >= div_round_up(wish.off_bytes + wish.len_bytes, BLOCK_BYTES));
	expect(one->lease->nextents <= 140);
	expect_eq(one->lease->size_bytes, model_bytes);
	one->len_bytes =
		MIN(one->lease->end_block, FILE_BYTES / BLOCK_BYTES) * BLOCK_BYTES - first_bytes;
	one->bytes = memcpy(malloc(one->len_bytes + 1), model + first_bytes, one->len_bytes);
}

START_TEST(a_lease_goes_stale_just_when_its_range_changes_and_keeps_its_blocks)
{
	seed = (uint64_t)_i;
	bed = bed_simple(96 * MIB);
	ino = bed_file(bed, "f", 0, 1);
	for (int round = 0; round < 500; round++) {
		struct held *one = &held[pick(NHELD)];

		if (one->lease)
			check_and_put(one);
		take(one);
		if (pick(20))
			publish_some();
		else
			cut();
		if (!pick(4))
			bed_settle(bed);
		for (one = held; one < held + NHELD; one++)
			expect_eq(one->stale, one->touched);
	}
	for (struct held *one = held; one < held + NHELD; one++)
		check_and_put(one);
	bed_remount(bed);
	expect_eq(fs_read(bed->fs, ino, source, FILE_BYTES, 0), model_bytes);
	expect_ok(memcmp(source, model, model_bytes));
	bed_finish(bed);
}
END_TEST

START_TEST(pieces_that_overlap_or_do_not_fit_change_nothing)
{
	struct write_piece pieces[] = { { .data = source, .off_bytes = 10, .len_bytes = 10 },
					{ .data = source, .off_bytes = 19, .len_bytes = MIB } };

	bed = bed_simple(32 * MIB);
	ino = bed_file(bed, "f", MIB, 1);
	expect_eq(write_publish(bed->fs, ino, pieces, 2, 0), -EINVAL);
	pieces[1].off_bytes++;
	bed_fill(bed, "filler");
	expect_eq(write_publish(bed->fs, ino, pieces, 2, 0), -ENOSPC);
	bed_expect(bed, ino, 0, MIB, 1);
	bed_finish(bed);
}
END_TEST

#define STAMPED_BLOCKS 4000
static atomic_bool stopping;

/* Gives the first and the last block the same number, in one step. */
static void *stamp_ends(void *unused)
{
	for (uint64_t number = 1; !stopping; number++) {
		const struct write_piece pieces[] = {
			{ .data = &number, .len_bytes = sizeof(number) },
			{ .data = &number,
			  .off_bytes = STAMPED_BLOCKS * BLOCK_BYTES,
			  .len_bytes = sizeof(number) },
		};

		expect_ok(write_publish(bed->fs, ino, pieces, 2, WRITE_BEHIND));
		sleep_ns(20 * NS_PER_US);
	}
	return unused;
}

START_TEST(a_long_snapshot_lets_a_writer_in_and_still_shows_one_version)
{
	pthread_t writer;

	bed = bed_simple(128 * MIB);
	ino = bed_file(bed, "f", 0, 1);
	for (uint64_t block = 0; block <= STAMPED_BLOCKS; block += 2)
		expect_eq(fs_write(bed->fs, ino, source, 8, block * BLOCK_BYTES), 8);
	expect_ok(pthread_create(&writer, NULL, stamp_ends, NULL));
	for (int round = 0; round < 100; round++) {
		struct lease *lease;

		expect_ok(lease_take(bed->fs, ino, 0, UINT64_MAX, NULL, NULL, &lease));
		expect_eq(lease->nextents, STAMPED_BLOCKS / 2 + 1);
		expect_ok(memcmp(bed_block(bed, lease->extents[0].block),
				 bed_block(bed, lease->extents[STAMPED_BLOCKS / 2].block), 8));
		lease_put(bed->fs, lease);
	}
	stopping = true;
	expect_ok(pthread_join(writer, NULL));
	bed_finish(bed);
}
END_TEST

#define WIDE_PIECES 600

static uint64_t other_ino;
static pthread_t watchers[4];
static atomic_bool saw_step;

static bool is_stepping(void)
{
	bool stepping;

	fs_lock(bed->fs);
	stepping = bed->fs->wide_ino;
	fs_unlock(bed->fs);
	return stepping;
}

static uint64_t number_in(uint64_t piece)
{
	uint64_t number;

	expect_eq(fs_read(bed->fs, ino, &number, sizeof(number), 2 * piece * BLOCK_BYTES), 8);
	return number;
}

/* Each waits for the lock before the step's first turn, and so acts in the middle of it. */
static void *watch_step(void *arg)
{
	uintptr_t role = (uintptr_t)arg;
	struct stat st;

	if (is_stepping())
		saw_step = true;
	if (role == 0) {
		expect_eq(number_in(0), 2);
		expect_eq(number_in(WIDE_PIECES - 1), 2);
	} else if (role == 1) {
		expect_ok(fs_sync(bed->fs));
	} else if (role == 2) {
		expect_eq(fs_write(bed->fs, other_ino, source, 8, 0), 8);
	} else {
		expect_ok(fs_getattr(bed->fs, other_ino, &st));
	}
	return NULL;
}

/* Runs within the step, at its first change. */
static void start_watchers(void *unused)
{
	(void)unused;
	for (uintptr_t i = 0; i < ARRAY_SIZE(watchers); i++)
		expect_ok(pthread_create(&watchers[i], NULL, watch_step, (void *)i));
	while (bed->fs->nwaiting < ARRAY_SIZE(watchers))
		sleep_ns(100 * NS_PER_US);
}

static void publish_number(uint64_t number)
{
	static struct write_piece pieces[WIDE_PIECES];

	for (uint64_t i = 0; i < WIDE_PIECES; i++)
		pieces[i] = (struct write_piece){ .data = &number,
						  .off_bytes = 2 * i * BLOCK_BYTES,
						  .len_bytes = sizeof(number) };
	expect_ok(write_publish(bed->fs, ino, pieces, WIDE_PIECES, 0));
}

START_TEST(a_wide_publish_shares_the_lock_and_is_still_read_and_committed_whole)
{
	struct lease *watch;

	bed = bed_simple(64 * MIB);
	ino = bed_file(bed, "f", 0, 1);
	other_ino = bed_file(bed, "other", 8, 1);
	publish_number(1);
	bed_settle(bed);
	expect_ok(lease_take(bed->fs, ino, 0, 0, start_watchers, NULL, &watch));
	publish_number(2);
	for (size_t i = 0; i < ARRAY_SIZE(watchers); i++)
		expect_ok(pthread_join(watchers[i], NULL));
	expect(saw_step);
	lease_put(bed->fs, watch);
	bed_crash(bed);
	bed_open(bed);
	for (uint64_t i = 0; i < WIDE_PIECES; i++)
		expect_eq(number_in(i), 2);
	bed_finish(bed);
}
END_TEST

const char unit_name[] = "ranges";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_set_of_intervals_finds_what_a_search_of_them_all_does);
	tcase_add_loop_test(
		tests, a_lease_goes_stale_just_when_its_range_changes_and_keeps_its_blocks, 0, 2);
	tcase_add_test(tests, pieces_that_overlap_or_do_not_fit_change_nothing);
	tcase_add_test(tests, a_long_snapshot_lets_a_writer_in_and_still_shows_one_version);
	tcase_add_test(tests, a_wide_publish_shares_the_lock_and_is_still_read_and_committed_whole);
}
