/* Defragmenting, in the file system alone. */
#include <fcntl.h>
#include <string.h>

#include "fs/core/data/defrag.h"
#include "tests/unit/fs_bed.h"

#define NBLOCKS 3000
#define FILE_BYTES ((uint64_t)NBLOCKS * BLOCK_BYTES)

static uint8_t salts[NBLOCKS]; /* of each block of the aged file */

static void overwrite(struct bed *bed, uint64_t ino, uint64_t block, uint8_t salt)
{
	salts[block] = salt;
	bed_write(bed, ino, block * BLOCK_BYTES, BLOCK_BYTES, salt);
}

/* With a commit between rounds, later overwrites may take the gaps that earlier ones left. */
static uint64_t aged_file(struct bed *bed, unsigned nrounds, unsigned nwrites)
{
	uint64_t ino = bed_file(bed, "aged", FILE_BYTES, 1), seed = 1;

	memset(salts, 1, sizeof(salts));
	for (unsigned round = 0; round < nrounds; round++) {
		bed_settle(bed);
		for (unsigned i = 0; i < nwrites; i++)
			overwrite(bed, ino, unit_random(&seed) % NBLOCKS, (uint8_t)(2 + round));
	}
	bed_settle(bed);
	expect(bed_count_extents(bed, ino) > nwrites);
	return ino;
}

/* Another file takes every gap, and then one free run of `free_bytes` is left. */
static uint64_t hemmed_in_file(struct bed *bed, uint64_t free_bytes)
{
	uint64_t spare = bed_file(bed, "spare", free_bytes, 9), ino = aged_file(bed, 1, 1500);

	bed_fill(bed, "filler");
	expect_ok(bed_truncate(bed, spare, 0));
	bed_settle(bed);
	return ino;
}

static void expect_contents(struct bed *bed, uint64_t ino)
{
	for (uint64_t block = 0; block < NBLOCKS; block++)
		bed_expect(bed, ino, block * BLOCK_BYTES, BLOCK_BYTES, salts[block]);
}

static struct defrag run_pass(struct bed *bed, uint64_t ino)
{
	uint64_t nextents = bed_count_extents(bed, ino);
	struct defrag pass = { 0 };
	int result;

	while ((result = defrag_step(bed->fs, ino, &pass)) > 0)
		continue;
	expect_ok(result);
	expect(pass.ndamaged || bed_count_extents(bed, ino) <= nextents);
	return pass;
}

START_TEST(strays_go_back_to_their_gaps_and_nothing_else_changes)
{
	struct bed *bed = bed_create((struct bed_shape){ 24 * MIB, 3, 64 * KIB, 0, 0, NULL });
	uint64_t ino = aged_file(bed, 1, 300), nfree = bed_free_blocks(bed), nstrays = 0;
	struct stat before = bed_stat(bed, ino), after;

	for (uint64_t block = 0; block < NBLOCKS; block++)
		nstrays += salts[block] != 1;
	expect_eq(run_pass(bed, ino).nmoved, nstrays);
	expect_eq(bed_count_extents(bed, ino), 1);
	expect_eq(run_pass(bed, ino).nmoved, 0);
	bed_remount(bed);
	after = bed_stat(bed, ino);
	expect_ok(memcmp(&before, &after, sizeof(before)));
	expect(bed_free_blocks(bed) >= nfree);
	expect_contents(bed, ino);
	bed_finish(bed);
}
END_TEST

START_TEST(a_copy_keeps_its_run_from_other_writers_and_takes_buffered_blocks)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = hemmed_in_file(bed, 2 * FILE_BYTES), nsteps = 0;
	struct defrag pass = { 0 };

	overwrite(bed, ino, NBLOCKS - 7, 77);
	while (defrag_step(bed->fs, ino, &pass) > 0) {
		expect_ok(fs_sync(bed->fs));
		bed_file(bed, bed_name(nsteps++), 300 * BLOCK_BYTES, 5);
	}
	expect(nsteps > 2);
	expect_eq(pass.nmoved, NBLOCKS);
	expect_eq(bed_count_extents(bed, ino), 1);
	bed_remount(bed);
	expect_contents(bed, ino);
	bed_finish(bed);
}
END_TEST

START_TEST(holes_and_unwritten_blocks_stay)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = aged_file(bed, 3, 300);
	blkcnt_t nsectors;

	expect_ok(fs_fallocate(bed->fs, ino, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, MIB,
			       2 * MIB));
	expect_ok(fs_fallocate(bed->fs, ino, 0, 2 * MIB, MIB / 2));
	memset(salts + MIB / BLOCK_BYTES, BED_ZEROS, 2 * MIB / BLOCK_BYTES);
	nsectors = bed_stat(bed, ino).st_blocks;
	run_pass(bed, ino);
	expect_eq(bed_stat(bed, ino).st_blocks, nsectors);
	expect_eq(fs_seek(bed->fs, ino, 0, SEEK_HOLE), MIB);
	expect_eq(fs_seek(bed->fs, ino, MIB, SEEK_DATA), 3 * MIB);
	expect_eq(bed_count_extents(bed, ino), 2);
	expect_contents(bed, ino);
	bed_finish(bed);
}
END_TEST

/* With 0 a block has a wrong bit, and with 1 the device cannot read it. */
START_TEST(a_damaged_block_stays_damaged_and_the_rest_moves)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = hemmed_in_file(bed, 2 * FILE_BYTES);
	char *place = bed_file_block(bed, ino, 1234), byte;

	if (_i)
		bed->mems[0]->unreadable = place;
	else
		place[100] ^= 1;
	expect_eq(run_pass(bed, ino).ndamaged, 1);
	expect_eq(bed_count_extents(bed, ino), 3);
	expect_eq(fs_read(bed->fs, ino, &byte, 1, UINT64_C(1234) * BLOCK_BYTES), -EIO);
	bed->mems[0]->unreadable = NULL;
	place[100] = (char)(place[100] ^ !_i);
	expect_eq(run_pass(bed, ino).nmoved, 1);
	expect_eq(bed_count_extents(bed, ino), 1);
	expect_contents(bed, ino);
	bed_finish(bed);
}
END_TEST

/* With 0 the file's own strays are in its gaps, and with 1 another file is. */
START_TEST(a_volume_with_no_room_for_a_copy_gets_what_its_space_allows)
{
	struct bed *bed = bed_simple(_i ? 64 * MIB : 20 * MIB);
	uint64_t ino = _i ? hemmed_in_file(bed, FILE_BYTES / 3) : aged_file(bed, 12, 200);
	uint64_t nextents = bed_count_extents(bed, ino), nfree = bed_free_blocks(bed);

	expect(nfree < NBLOCKS / 2);
	for (int i = 0; run_pass(bed, ino).nmoved; i++)
		expect(i < 32);
	expect(bed_count_extents(bed, ino) <= (_i ? nextents / 4 : 8));
	bed_remount(bed);
	expect(bed_free_blocks(bed) >= nfree);
	expect_contents(bed, ino);
	bed_finish(bed);
}
END_TEST

/* The survey of so many extents takes a whole step, and each finds blocks that await a commit. */
START_TEST(a_pass_with_little_room_ends_beside_a_writer)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t spare = bed_file(bed, "spare", FILE_BYTES / 3, 9), ino = aged_file(bed, 1, 2100);
	struct defrag pass = { 0 };
	int result = 1;

	bed_fill(bed, "filler");
	expect_ok(bed_truncate(bed, spare, 0));
	for (int i = 0; i < 200 && result > 0; i++) {
		expect_ok(fs_setattr(bed->fs, spare, &(struct stat){ 0 }, 0, NULL));
		result = defrag_step(bed->fs, ino, &pass);
	}
	expect_ok(result);
	expect(pass.nmoved);
	expect_contents(bed, ino);
	bed_finish(bed);
}
END_TEST

static void note_stale(void *stale)
{
	*(bool *)stale = true;
}

START_TEST(a_snapshot_keeps_its_blocks_and_half_the_free_space_stays_free)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = hemmed_in_file(bed, FILE_BYTES + MIB), nfree = bed_free_blocks(bed);
	struct defrag pass = { 0 };
	struct lease *lease;
	bool stale = false;
	int result;

	expect_ok(lease_take(bed->fs, ino, 0, UINT64_MAX, note_stale, &stale, &lease));
	while ((result = defrag_step(bed->fs, ino, &pass)) > 0)
		continue;
	expect_eq(result, -ENOSPC);
	expect(stale && pass.nmoved);
	bed_settle(bed);
	expect(bed_free_blocks(bed) > nfree / 3);
	bed_fill(bed, "more");
	for (uint64_t i = 0; i < lease->nextents; i++)
		expect_ok(lease_verify(bed->fs, lease, &lease->extents[i],
				       bed_block(bed, lease->extents[i].block)));
	lease_put(bed->fs, lease);
	expect_contents(bed, ino);
	bed_finish(bed);
}
END_TEST

START_TEST(any_state_is_safe_beside_writes)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = aged_file(bed, 2, 200), seed = 7;

	for (int i = 0; i < 300; i++) {
		struct defrag pass;
		uint64_t words[sizeof(pass) / 8];
		int result;

		for (uint64_t *word = words; word < words + ARRAY_SIZE(words); word++) {
			uint64_t pick = unit_random(&seed);

			*word = pick % 8 == 0 ? pick : pick % 8 == 1 ? -(pick >> 52) : pick >> 52;
		}
		memcpy(&pass, words, sizeof(pass));
		result = defrag_step(bed->fs, ino, &pass);
		expect(result >= 0 || result == -ENOSPC);
		overwrite(bed, ino, unit_random(&seed) % NBLOCKS, (uint8_t)(i % 100 + 1));
	}
	bed_remount(bed);
	expect_contents(bed, ino);
	bed_finish(bed);
}
END_TEST

const char unit_name[] = "defragmenting";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, strays_go_back_to_their_gaps_and_nothing_else_changes);
	tcase_add_test(tests, a_copy_keeps_its_run_from_other_writers_and_takes_buffered_blocks);
	tcase_add_test(tests, holes_and_unwritten_blocks_stay);
	tcase_add_loop_test(tests, a_damaged_block_stays_damaged_and_the_rest_moves, 0, 2);
	tcase_add_loop_test(tests, a_volume_with_no_room_for_a_copy_gets_what_its_space_allows, 0,
			    2);
	tcase_add_test(tests, a_pass_with_little_room_ends_beside_a_writer);
	tcase_add_test(tests, a_snapshot_keeps_its_blocks_and_half_the_free_space_stays_free);
	tcase_add_test(tests, any_state_is_safe_beside_writes);
}
