/* Write leases, in the file system alone. */
#include <stdlib.h>

#include "tests/unit/fs_bed.h"
#include "tests/unit/lease_holder.h"

static struct holder holder, other;

static char *patterned(size_t len_bytes, uint64_t salt)
{
	char *bytes = bed_buffer(len_bytes);

	unit_pattern(bytes, len_bytes, 0, salt);
	return bytes;
}

START_TEST(nothing_changes_until_a_lease_is_published)
{
	struct bed *bed = bed_create((struct bed_shape){ 32 * MIB, 3, 64 * KIB, 0, 0, NULL });
	uint64_t ino = bed_file(bed, "f", MIB, 1), nfree;
	char *fresh = patterned(2 * MIB, 2);

	bed_settle(bed);
	nfree = bed_free_blocks(bed);
	for (int publishing = 0; publishing < 2; publishing++) {
		expect_eq(bed_free_blocks(bed), nfree);
		expect_ok(holder_take(&holder, bed->fs, ino, 5000, MIB));
		expect_ok(holder_write_all(&holder, fresh));
		expect_ok(fs_sync(bed->fs));
		expect_eq(bed_stat(bed, ino).st_size, MIB);
		bed_expect(bed, ino, 0, MIB, 1);
		if (publishing)
			expect_ok(holder_publish(&holder));
		else
			write_lease_put(bed->fs, holder.lease);
	}
	bed_remount(bed);
	expect_eq(bed_stat(bed, ino).st_size, MIB + 5000);
	bed_expect(bed, ino, 0, 5000, 1);
	bed_expect(bed, ino, 5000, MIB, 2);
	free(fresh);
	bed_finish(bed);
}
END_TEST

START_TEST(blocks_that_were_not_written_keep_the_files_bytes_and_show_no_others)
{
	struct bed *bed = bed_simple(64 * MIB);
	const uint64_t nblocks = 6000, old_blocks = 4001;
	char *fresh = patterned(nblocks * BLOCK_BYTES, 2);
	uint64_t ino = bed_file(bed, "f", old_blocks * BLOCK_BYTES, 1);

	expect_ok(holder_take(&holder, bed->fs, ino, 0, nblocks * BLOCK_BYTES + 9));
	for (uint64_t i = 0; i < nblocks; i += 2)
		expect_ok(holder_write_block(&holder, fresh, i));
	expect_ok(holder_publish(&holder));
	bed_remount(bed);
	expect_eq(bed_stat(bed, ino).st_size, (nblocks - 1) * BLOCK_BYTES);
	for (uint64_t i = 0; i < nblocks - 1; i++)
		bed_expect(bed, ino, i * BLOCK_BYTES, BLOCK_BYTES,
			   i % 2 == 0       ? 2
			   : i < old_blocks ? 1
					    : BED_ZEROS);
	free(fresh);
	bed_finish(bed);
}
END_TEST

START_TEST(a_lease_takes_effect_as_a_write_would_when_it_is_published)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = bed_file(bed, "f", MIB, 1);
	char *first = patterned(MIB, 2), *second = patterned(MIB, 3);

	expect_ok(holder_take(&holder, bed->fs, ino, 10000, 100000));
	expect_ok(holder_take(&other, bed->fs, ino, 100000, 100000));
	expect_ok(holder_write_all(&holder, first) ?: holder_write_all(&other, second));
	expect_ok(bed_truncate(bed, ino, 9000));
	bed_write(bed, ino, 150000, 100000, 4);
	expect_ok(holder_publish(&other) ?: holder_publish(&holder));
	bed_remount(bed);
	expect_eq(bed_stat(bed, ino).st_size, 250000);
	bed_expect(bed, ino, 0, 9000, 1);
	bed_expect(bed, ino, 9000, 1000, BED_ZEROS);
	bed_expect(bed, ino, 10000, 100000, 2);
	bed_expect(bed, ino, 110000, 90000, 3);
	bed_expect(bed, ino, 200000, 50000, 4);
	free(first);
	free(second);
	bed_finish(bed);
}
END_TEST

START_TEST(a_lease_outlives_its_files_name_and_gives_all_back)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t nfree = bed_free_blocks(bed), ino = bed_file(bed, "f", MIB, 1);
	char *fresh = patterned(2 * MIB, 2);

	expect_ok(fs_fallocate(bed->fs, ino, 0, MIB, 2 * MIB));
	expect_ok(holder_take(&holder, bed->fs, ino, 1, 2 * MIB - 2));
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "f"));
	bed_settle(bed);
	expect_ok(holder_write_all(&holder, fresh));
	expect_ok(
		write_publish(bed->fs, ino, (struct write_piece[]){ holder_piece(&holder) }, 1, 0));
	bed_expect(bed, ino, 1, 2 * MIB - 2, 2);
	bed_expect(bed, ino, 2 * MIB - 1, MIB, BED_ZEROS);
	write_lease_put(bed->fs, holder.lease);
	bed_settle(bed);
	expect_eq(bed_free_blocks(bed), nfree);
	free(fresh);
	bed_finish(bed);
}
END_TEST

START_TEST(a_lease_that_was_granted_is_published_on_a_full_volume)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = bed_file(bed, "f", MIB, 1);
	char *fresh = patterned(MIB, 2);

	expect_eq(holder_take(&holder, bed->fs, ino, 0, 32 * MIB), -ENOSPC);
	expect_eq(holder_take(&holder, bed->fs, ino, FS_FILE_BYTES_MAX, 1), -EFBIG);
	expect_eq(holder_take(&holder, bed->fs, ino, 0, 0), -EINVAL);
	expect_eq(holder_take(&holder, bed->fs, FS_ROOT_INO, 0, 1), -EISDIR);
	expect_ok(holder_take(&holder, bed->fs, ino, 7, MIB - 7));
	bed_fill(bed, "filler");
	expect_ok(holder_write_all(&holder, fresh) ?: holder_publish(&holder));
	bed_expect(bed, ino, 7, MIB - 7, 2);
	free(fresh);
	bed_finish(bed);
}
END_TEST

START_TEST(a_failed_edge_publishes_nothing)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = bed_file(bed, "f", MIB, 1);
	char *fresh = patterned(MIB, 2);

	bed_settle(bed);
	expect_ok(holder_take(&holder, bed->fs, ino, 7, MIB - 14));
	expect_ok(holder_write_all(&holder, fresh));
	bed->mems[0]->fail_countdown = 1 + _i;
	expect_eq(holder_publish(&holder), -EIO);
	bed_expect(bed, ino, 0, MIB, 1);
	free(fresh);
	bed_finish(bed);
}
END_TEST

START_TEST(an_ordinary_users_write_drops_the_set_id_bits)
{
	static const mode_t before[] = { 06755, 06745, 06755 }, after[] = { 0755, 02745, 06755 };
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = bed_make(bed, FS_ROOT_INO, "f", S_IFREG | before[_i]);

	expect_ok(holder_take(&holder, bed->fs, ino, 0, 1));
	expect_ok(holder_write_all(&holder, "x"));
	holder.flags = _i < 2 ? WRITE_DROP_SET_IDS : 0;
	expect_ok(holder_publish(&holder));
	expect_eq(bed_stat(bed, ino).st_mode, S_IFREG | after[_i]);
	bed_finish(bed);
}
END_TEST

const char unit_name[] = "write leases";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, nothing_changes_until_a_lease_is_published);
	tcase_add_test(tests, blocks_that_were_not_written_keep_the_files_bytes_and_show_no_others);
	tcase_add_test(tests, a_lease_takes_effect_as_a_write_would_when_it_is_published);
	tcase_add_test(tests, a_lease_outlives_its_files_name_and_gives_all_back);
	tcase_add_test(tests, a_lease_that_was_granted_is_published_on_a_full_volume);
	tcase_add_loop_test(tests, a_failed_edge_publishes_nothing, 0, 2);
	tcase_add_loop_test(tests, an_ordinary_users_write_drops_the_set_id_bits, 0, 3);
}
