/* File data: holes, limits, leases, and what waits for what. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/crypto/crc32c.h"
#include "fs/core/commit.h"
#include "fs/core/names/inode.h"
#include "fs/core/names/orphan.h"
#include "tests/unit/fs_bed.h"
#include "tests/unit/write_behind.h"

const char unit_name[] = "fs_data";

#define PUNCH (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE)

START_TEST(holes_take_no_blocks_and_can_be_sought)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = bed_file(bed, "f", MIB, 1);

	expect_ok(bed_truncate(bed, ino, 100));
	bed_write(bed, ino, 2 * MIB, 10, 1);
	expect_ok(fs_fallocate(bed->fs, ino, 0, MIB, 8 * KIB));
	bed_remount(bed);
	bed_expect(bed, ino, 0, 100, 1);
	bed_expect(bed, ino, 100, 2 * MIB - 100, BED_ZEROS);
	expect_eq(bed_stat(bed, ino).st_blocks, 4 * 8);
	expect_eq(fs_seek(bed->fs, ino, 7, SEEK_DATA), 7);
	expect_eq(fs_seek(bed->fs, ino, 7, SEEK_HOLE), BLOCK_BYTES);
	expect_eq(fs_seek(bed->fs, ino, BLOCK_BYTES, SEEK_DATA), 2 * MIB);
	expect_eq(fs_seek(bed->fs, ino, 2 * MIB, SEEK_HOLE), 2 * MIB + 10);
	expect_eq(fs_seek(bed->fs, ino, 2 * MIB + 10, SEEK_HOLE), -ENXIO);
	expect_ok(fs_fallocate(bed->fs, ino, PUNCH, BLOCK_BYTES, 3 * MIB));
	expect_eq(fs_seek(bed->fs, ino, BLOCK_BYTES, SEEK_DATA), -ENXIO);
	expect_eq(bed_stat(bed, ino).st_blocks, 8);
	expect_eq(fs_fallocate(bed->fs, ino, FALLOC_FL_PUNCH_HOLE, 0, 1), -EOPNOTSUPP);
	expect_eq(fs_fallocate(bed->fs, ino, FALLOC_FL_COLLAPSE_RANGE, 0, 4096), -EOPNOTSUPP);
	bed_finish(bed);
}
END_TEST

START_TEST(a_file_reaches_the_largest_offset_and_no_further)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t ino = bed_file(bed, "f", 0, 1);
	char byte;

	bed_write(bed, ino, INT64_MAX - 5000, 5000, 1);
	expect_eq(fs_write(bed->fs, ino, "xy", 2, INT64_MAX - 1), -EFBIG);
	expect_eq(fs_fallocate(bed->fs, ino, 0, INT64_MAX, 1), -EFBIG);
	expect_eq(fs_fallocate(bed->fs, ino, 0, 0, INT64_MAX), -ENOSPC);
	bed_remount(bed);
	bed_expect(bed, ino, INT64_MAX - 5000, 5000, 1);
	expect_eq(fs_read(bed->fs, ino, &byte, 1, UINT64_MAX), 0);
	expect_eq(fs_seek(bed->fs, ino, 0, SEEK_DATA), INT64_MAX - 2 * BLOCK_BYTES + 1);
	expect_eq(bed_stat(bed, ino).st_blocks, 2 * 8);
	bed_finish(bed);
}
END_TEST

START_TEST(fallocated_blocks_can_be_written_on_a_full_volume)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = bed_file(bed, "f", 0, 1);

	expect_ok(fs_fallocate(bed->fs, ino, 0, 0, 4 * MIB));
	bed_fill(bed, "filler");
	for (uint64_t off = 0; off < 2 * MIB; off += 2 * BLOCK_BYTES)
		bed_write(bed, ino, off, BLOCK_BYTES, 1);
	for (uint64_t off = BLOCK_BYTES; off < 2 * MIB; off += 2 * BLOCK_BYTES)
		bed_write(bed, ino, off, BLOCK_BYTES, 1);
	bed_write(bed, ino, 2 * MIB, 2 * MIB, 1);
	bed_remount(bed);
	bed_expect(bed, ino, 0, 4 * MIB, 1);
	expect_eq(bed_count_extents(bed, ino), 1);
	bed_finish(bed);
}
END_TEST

START_TEST(small_appends_are_buffered)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = bed_file(bed, "log", 0, 1), before = bed->mems[0]->nrequests[BLOCK_WRITE];

	for (uint64_t i = 0; i < 1000; i++)
		bed_write(bed, ino, i * 100, 100, 1);
	bed_expect(bed, ino, 0, 100000, 1);
	expect_eq(bed->mems[0]->nrequests[BLOCK_WRITE], before);
	expect_eq(bed_count_extents(bed, ino), 1);
	expect_eq(bed->mems[0]->nrequests[BLOCK_WRITE], before + 1);
	bed_finish(bed);
}
END_TEST

/* A crash in the middle of a long truncate leaves the flag and the orphan item. */
START_TEST(an_interrupted_truncate_finishes_before_the_file_grows)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = bed_file(bed, "f", MIB, 1);
	struct inode inode;

	fs_lock(bed->fs);
	while (bed->fs->orphan_cursor)
		orphan_work(bed->fs);
	expect_ok(inode_load(bed->fs, ino, &inode));
	inode.disk.size_bytes = BLOCK_BYTES;
	inode.disk.flags = INODE_TRUNCATING;
	expect_ok(orphan_add(bed->fs, ino) ?: inode_store(bed->fs, &inode) ?: commit_all(bed->fs));
	fs_unlock(bed->fs);
	if (_i) {
		bed_crash(bed);
		bed_open(bed);
		bed_settle(bed);
		expect_eq(bed_stat(bed, ino).st_blocks, 8);
	}
	bed_write(bed, ino, 2 * MIB, 1, 1);
	bed_expect(bed, ino, BLOCK_BYTES, MIB, BED_ZEROS);
	bed_finish(bed);
}
END_TEST

static void expect_lease(struct bed *bed, const struct lease *lease, uint64_t nblocks,
			 uint64_t salt)
{
	char want[BLOCK_BYTES];

	for (const struct lease_extent *extent = lease->extents;
	     extent < lease->extents + lease->nextents; extent++) {
		for (uint64_t i = 0; i < extent->nblocks; i++, nblocks--) {
			struct lease_extent run = { extent->file_block + i, extent->block + i, 1 };
			uint64_t off_bytes = run.file_block * BLOCK_BYTES;
			uint32_t crc;

			memset(want, 0, sizeof(want));
			unit_pattern(want, MIN(BLOCK_BYTES, lease->size_bytes - off_bytes),
				     off_bytes, salt);
			if (bed->options.key) {
				struct cipher *cipher =
					key_cipher(bed->options.key, lease->ino, CIPHER_ENCRYPT);

				expect_ok(cipher_run(cipher, run.file_block, want, want, 1));
				cipher_put(cipher);
			}
			expect_ok(memcmp(bed_block(bed, run.block), want, BLOCK_BYTES));
			expect_ok(lease_verify(bed->fs, lease, &run, want));
			expect_ok(lease_checksums(bed->fs, lease, &run, &crc));
			expect_eq(crc, crc32c(want, BLOCK_BYTES));
		}
	}
	expect_eq(nblocks, 0);
}

START_TEST(a_lease_survives_overwrite_truncate_removal_and_refill)
{
	struct bed *bed = bed_create((struct bed_shape){
		.member_bytes = 16 * MIB, .nmembers = 1 + 2 * _i, .stripe_bytes = 16 * KIB });
	uint64_t nfree = bed_free_blocks(bed), ino = bed_file(bed, "f", 2 * MIB + 10, 1);
	struct lease *whole, *part;

	expect_ok(lease_take(bed->fs, ino, 0, UINT64_MAX, NULL, NULL, &whole));
	expect_ok(lease_take(bed->fs, ino, MIB - 1, 2, NULL, NULL, &part));
	bed_write(bed, ino, 2 * MIB, 5, 2);
	bed_write(bed, ino, 0, MIB, 2);
	expect_ok(bed_truncate(bed, ino, 100));
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "f"));
	bed_settle(bed);
	expect_eq(bed_free_blocks(bed), nfree - 513 - 1);
	bed_fill(bed, "filler");
	expect_eq(whole->size_bytes, 2 * MIB + 10);
	expect_lease(bed, whole, 513, 1);
	lease_put(bed->fs, whole);
	expect_eq(bed_free_blocks(bed), 511);
	bed_fill(bed, "more");
	expect_lease(bed, part, 2, 1);
	lease_put(bed->fs, part);
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "filler"));
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "more"));
	bed_settle(bed);
	expect_eq(bed_free_blocks(bed), nfree);
	bed_finish(bed);
}
END_TEST

/* A lease's end and a commit may come in either order. */
START_TEST(scattered_blocks_are_free_after_their_last_lease_and_their_commit)
{
	const uint64_t nblocks = 2000;
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = bed_file(bed, "f", nblocks * BLOCK_BYTES, 1), nfree;
	struct lease *whole, *half;

	expect_ok(lease_take(bed->fs, ino, 0, UINT64_MAX, NULL, NULL, &whole));
	expect_ok(lease_take(bed->fs, ino, 0, nblocks / 2 * BLOCK_BYTES, NULL, NULL, &half));
	for (uint64_t block = 0; block < nblocks; block += 2)
		bed_write(bed, ino, block * BLOCK_BYTES, BLOCK_BYTES, 2);
	if (_i)
		bed_settle(bed);
	lease_put(bed->fs, whole);
	bed_settle(bed);
	bed_fill(bed, "filler");
	expect_lease(bed, half, nblocks / 2, 1);
	bed_settle(bed);
	nfree = bed_free_blocks(bed);
	lease_put(bed->fs, half);
	expect_eq(bed_free_blocks(bed), nfree + nblocks / 4);
	bed_finish(bed);
}
END_TEST

START_TEST(a_lease_has_only_written_blocks_in_its_range)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t ino = bed_file(bed, "f", 2 * BLOCK_BYTES, 1);
	struct lease *lease;

	expect_ok(fs_fallocate(bed->fs, ino, 0, 0, MIB));
	bed_write(bed, ino, 10 * BLOCK_BYTES, 3 * BLOCK_BYTES, 1);
	expect_ok(lease_take(bed->fs, ino, BLOCK_BYTES, 10 * BLOCK_BYTES + 1, NULL, NULL, &lease));
	expect(lease->nextents == 2 && lease->extents[0].file_block == 1);
	expect_lease(bed, lease, 3, 1);
	lease_put(bed->fs, lease);
	expect_ok(lease_take(bed->fs, ino, UINT64_MAX, UINT64_MAX, NULL, NULL, &lease));
	expect_eq(lease->nextents, 0);
	lease_put(bed->fs, lease);
	expect_eq(lease_take(bed->fs, FS_ROOT_INO, 0, 1, NULL, NULL, &lease), -EISDIR);
	bed_finish(bed);
}
END_TEST

static void count_call(void *ctx)
{
	++*(int *)ctx;
}

START_TEST(a_lease_hears_once_of_a_change_of_contents)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t ino = bed_file(bed, "f", MIB, 1);
	struct lease *lease, *returned;
	int ncalls = 0;

	expect_ok(lease_take(bed->fs, ino, 0, MIB, count_call, &ncalls, &returned));
	expect_ok(lease_take(bed->fs, ino, 0, MIB, count_call, &ncalls, &lease));
	lease_put(bed->fs, returned);
	expect_ok(fs_setattr(bed->fs, ino, &(struct stat){ 0 }, FS_SET_MODE, NULL));
	expect_ok(fs_fallocate(bed->fs, ino, FALLOC_FL_KEEP_SIZE, 0, 2 * MIB));
	bed_file(bed, "other", 1, 1);
	expect_eq(ncalls, 0);
	if (_i < 2)
		bed_write(bed, ino, BLOCK_BYTES, _i ? MIB : 1, 2);
	else if (_i < 4)
		expect_ok(bed_truncate(bed, ino, _i == 2 ? BLOCK_BYTES : 3 * MIB));
	else
		expect_ok(fs_fallocate(bed->fs, ino, _i == 4 ? PUNCH : 0, 0, 2 * MIB));
	expect_eq(ncalls, 1);
	bed_write(bed, ino, 0, 1, 3);
	expect_eq(ncalls, 1);
	lease_put(bed->fs, lease);
	bed_finish(bed);
}
END_TEST

static void *sync_volume(void *arg)
{
	struct bed *bed = arg;

	expect_ok(fs_sync(bed->fs));
	return NULL;
}

static void *write_directly(void *arg)
{
	bed_file(arg, "direct", MIB, 1);
	return NULL;
}

/* A lock held across the stalled request would hang this test. */
START_TEST(the_volume_works_while_a_write_or_a_commit_is_stalled)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = bed_file(bed, "f", 10000, 1);
	enum block_op op = _i == 2 ? BLOCK_FLUSH : BLOCK_WRITE;
	struct lease *lease;
	pthread_t thread;

	expect_ok(lease_take(bed->fs, ino, 0, UINT64_MAX, NULL, NULL, &lease));
	memdev_stall(bed->mems[0], op, true);
	expect_ok(pthread_create(&thread, NULL, _i ? sync_volume : write_directly, bed));
	memdev_await_stalled(bed->mems[0]);
	bed_expect(bed, ino, 0, 10000, 1);
	expect_lease(bed, lease, 3, 1);
	bed_expect(bed, bed_file(bed, "g", 5000, 2), 0, 5000, 2);
	memdev_stall(bed->mems[0], op, false);
	expect_ok(pthread_join(thread, NULL));
	lease_put(bed->fs, lease);
	if (_i) {
		bed_crash(bed);
		bed_open(bed);
		expect_eq(bed_find(bed, FS_ROOT_INO, "g"), 0);
		bed_expect(bed, ino, 0, 10000, 1);
	}
	bed_finish(bed);
}
END_TEST

START_TEST(waiters_share_a_commit_and_a_clean_file_needs_none)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t clean = bed_file(bed, "clean", 1, 1), before;
	pthread_t threads[8];

	expect_ok(fs_sync(bed->fs));
	bed_file(bed, "dirty", 1, 1);
	before = memdev_nchanges(bed->mems[0]);
	expect_ok(fs_fsync(bed->fs, clean));
	expect_eq(memdev_nchanges(bed->mems[0]), before);
	before = bed->mems[0]->nrequests[BLOCK_FLUSH];
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		expect_ok(pthread_create(&threads[i], NULL, sync_volume, bed));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		expect_ok(pthread_join(threads[i], NULL));
	expect_eq(bed->mems[0]->nrequests[BLOCK_FLUSH], before + 2);
	bed_finish(bed);
}
END_TEST

static uint64_t cpu_ns(pthread_t thread)
{
	struct timespec time;
	clockid_t clock;

	expect_ok(pthread_getcpuclockid(thread, &clock));
	expect_ok(clock_gettime(clock, &time));
	return time.tv_sec * NS_PER_S + time.tv_nsec;
}

START_TEST(the_timer_commits_and_then_sleeps)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino, before;

	bed->options.commit_ms = 1;
	bed_remount(bed);
	fs_lock(bed->fs);
	before = bed->fs->vol.record->generation;
	fs_unlock(bed->fs);
	ino = bed_make(bed, FS_ROOT_INO, "d", S_IFDIR);
	fs_lock(bed->fs);
	while (bed->fs->vol.record->generation == before)
		pthread_cond_wait(&bed->fs->progress, &bed->fs->lock);
	fs_unlock(bed->fs);
	do { /* ends only when the worker has not run at all for fifty periods */
		before = cpu_ns(bed->fs->threads[0]);
		sleep_ns(50 * NS_PER_MS);
	} while (cpu_ns(bed->fs->threads[0]) != before);
	bed_crash(bed);
	bed_open(bed);
	expect_eq(bed_find(bed, FS_ROOT_INO, "d"), ino);
	bed_finish(bed);
}
END_TEST

START_TEST(ragged_writes_fill_a_fallocated_file_on_a_full_volume)
{
	struct bed *bed = bed_create((struct bed_shape){ 32 * MIB, .meta_bytes = 16 * MIB * _i });
	uint64_t ino = bed_file(bed, "f", 0, 1), len_bytes = 10001, count = 600;

	expect_ok(fs_fallocate(bed->fs, ino, 0, 0, count * len_bytes));
	bed_fill(bed, "filler");
	for (uint64_t i = 0; i < count; i++) {
		bed_write(bed, ino, i * len_bytes, len_bytes, 1);
		if (i % 4 == 0)
			expect_ok(fs_sync(bed->fs));
	}
	expect_eq(fs_write(bed->fs, ino, "x", 1, 16 * MIB), -ENOSPC);
	bed_remount(bed);
	bed_expect(bed, ino, 0, count * len_bytes, 1);
	bed_finish(bed);
}
END_TEST

START_TEST(a_write_behind_waits_for_the_device_only_if_it_does_not_fit)
{
	struct bed *bed = bed_create((struct bed_shape){ 32 * MIB, .cache_bytes = 64 * MIB });
	uint64_t ino = bed_file(bed, "f", 0, 1);
	char *buf = bed_buffer(8 * MIB);

	unit_pattern(buf, 8 * MIB, 0, 1);
	bed->mems[0]->fail_countdown = 1;
	expect_eq(write_behind(bed->fs, ino, buf, 8 * MIB, 0), -EIO);
	memdev_stall(bed->mems[0], BLOCK_WRITE, true);
	expect_eq(write_behind(bed->fs, ino, buf, 3 * MIB, 0), 3 * MIB);
	memset(buf, 0, 3 * MIB);
	bed_expect(bed, ino, 0, 3 * MIB, 1);
	memdev_stall(bed->mems[0], BLOCK_WRITE, false);
	bed_remount(bed);
	bed_expect(bed, ino, 0, 3 * MIB, 1);
	free(buf);
	bed_finish(bed);
}
END_TEST

struct answered {
	struct bed *bed;
	uint64_t ino;
	pthread_t syncer;
	atomic_bool synced;
};

static void *sync_and_tell(void *arg)
{
	struct answered *write = arg;

	expect_ok(fs_sync(write->bed->fs));
	write->synced = true;
	return NULL;
}

/* What the writer may do next. */
static void read_and_sync(void *arg, ssize_t result)
{
	struct answered *write = arg;

	expect_eq(result, MIB);
	expect_eq(bed_stat(write->bed, write->ino).st_size, MIB);
	bed_expect(write->bed, write->ino, 0, MIB, 2);
	pthread_create(&write->syncer, NULL, sync_and_tell, write);
	sleep_ns(50 * NS_PER_MS);
	expect(!write->synced);
}

START_TEST(a_write_that_is_answered_before_its_copy_is_seen_and_a_commit_waits_for_it)
{
	struct bed *bed = bed_create((struct bed_shape){ 32 * MIB, .cache_bytes = 64 * MIB });
	struct answered write = { .bed = bed, .ino = bed_file(bed, "f", 0, 1) };
	char *buf = bed_buffer(MIB);

	bed->mems[0]->keeps_undo = true;
	unit_pattern(buf, MIB, 0, 2);
	fs_write_behind(bed->fs, write.ino, buf, MIB, 0, read_and_sync, &write);
	memset(buf, 0, MIB);
	bed_expect(bed, write.ino, 0, MIB, 2);
	pthread_join(write.syncer, NULL);
	bed_crash(bed);
	bed_open(bed);
	bed_expect(bed, write.ino, 0, MIB, 2);
	free(buf);
	bed_finish(bed);
}
END_TEST

START_TEST(checksums_are_read_ahead_but_not_past_a_bad_sector)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = bed_file(bed, "f", 32 * MIB, 1), last_page;

	bed_remount(bed);
	last_page = TABLE_CSUMS + bed->fs->vol.end_block / CSUMS_PER_PAGE;
	bed->mems[0]->unreadable = _i ? bed_block(bed, last_page) : NULL;
	bed->mems[0]->nrequests[BLOCK_READ] = 0;
	for (uint64_t i = 0; i < 8; i++)
		bed_expect(bed, ino, i * 4 * MIB, BLOCK_BYTES, 1);
	expect_eq(bed->mems[0]->nrequests[BLOCK_READ], _i ? 8 + 1 + 8 : 8 + 1);
	bed->mems[0]->unreadable = NULL;
	bed_finish(bed);
}
END_TEST

/* The data, a checksum page, a leaf, one block of a bitmap, a summary page and three records. */
START_TEST(a_synced_append_writes_eleven_blocks)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = bed_file(bed, "f", 0, 1);

	for (uint64_t i = 0; i < 3; i++) {
		bed->mems[0]->written_bytes = 0;
		bed_write(bed, ino, i * BLOCK_BYTES, BLOCK_BYTES, 1);
		expect_ok(fs_fsync(bed->fs, ino));
	}
	expect_eq(bed->mems[0]->written_bytes, 11 * BLOCK_BYTES);
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_synced_append_writes_eleven_blocks);
	tcase_add_test(tests, a_write_behind_waits_for_the_device_only_if_it_does_not_fit);
	tcase_add_test(tests,
		       a_write_that_is_answered_before_its_copy_is_seen_and_a_commit_waits_for_it);
	tcase_add_loop_test(tests, checksums_are_read_ahead_but_not_past_a_bad_sector, 0, 2);
	tcase_add_test(tests, holes_take_no_blocks_and_can_be_sought);
	tcase_add_test(tests, a_file_reaches_the_largest_offset_and_no_further);
	tcase_add_test(tests, fallocated_blocks_can_be_written_on_a_full_volume);
	tcase_add_test(tests, small_appends_are_buffered);
	tcase_add_loop_test(tests, an_interrupted_truncate_finishes_before_the_file_grows, 0, 2);
	tcase_add_loop_test(tests, a_lease_survives_overwrite_truncate_removal_and_refill, 0, 2);
	tcase_add_loop_test(
		tests, scattered_blocks_are_free_after_their_last_lease_and_their_commit, 0, 2);
	tcase_add_test(tests, a_lease_has_only_written_blocks_in_its_range);
	tcase_add_loop_test(tests, a_lease_hears_once_of_a_change_of_contents, 0, 6);
	tcase_add_loop_test(tests, the_volume_works_while_a_write_or_a_commit_is_stalled, 0, 3);
	tcase_add_test(tests, waiters_share_a_commit_and_a_clean_file_needs_none);
	tcase_add_test(tests, the_timer_commits_and_then_sleeps);
	tcase_add_loop_test(tests, ragged_writes_fill_a_fallocated_file_on_a_full_volume, 0, 2);
}
