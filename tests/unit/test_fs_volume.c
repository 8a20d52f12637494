/* Formatting, opening and growing volumes, and what each refuses. */
#include <string.h>
#include <unistd.h>

#include "tests/unit/fs_bed.h"

const char unit_name[] = "fs_volume";

static const struct bed_shape striped = {
	.member_bytes = 16 * MIB, .nmembers = 4, .stripe_bytes = 64 * KIB, .meta_bytes = 16 * MIB
};

static void expect_refusal(struct bed *bed, struct block_dev *const *devs, size_t ndevs,
			   const char *words)
{
	uint64_t before = bed_nchanges(bed);
	struct diag diag = { "" };
	struct fs *fs;

	ck_assert_int_lt(fs_open(devs, ndevs, &bed->options, &fs, &diag), 0);
	expect_text(diag.text, words);
	expect_eq(bed_nchanges(bed), before);
}

START_TEST(members_open_in_any_order_and_share_the_data)
{
	struct bed_shape shape = striped;
	struct block_dev *devs[FS_MAX_DEVICES];
	uint64_t ino, before;
	struct bed *bed;

	shape.nmembers = _i ? FS_MAX_MEMBERS : 4;
	bed = bed_create(shape);
	ino = bed_file(bed, "f", 8 * MIB, 1);
	bed_close(bed);
	for (unsigned i = 0; i < bed->ndevs; i++)
		devs[i] = bed->devs[(2 * i + 3) % bed->ndevs];
	expect_ok(fs_open(devs, bed->ndevs, &bed->options, &bed->fs, NULL));
	expect_eq(bed_count_extents(bed, ino), 1);
	for (unsigned i = 0; i < bed->ndevs; i++)
		bed->mems[i]->nrequests[BLOCK_READ] = 0;
	bed_expect(bed, ino, 0, 8 * MIB, 1);
	for (unsigned i = 0; i < shape.nmembers; i++)
		ck_assert_uint_ge(bed->mems[i]->nrequests[BLOCK_READ], 128 / shape.nmembers);

	before = bed_nchanges(bed) - memdev_nchanges(bed->mems[shape.nmembers]);
	bed_make(bed, FS_ROOT_INO, "only metadata", S_IFDIR);
	expect_ok(fs_sync(bed->fs));
	expect_eq(bed_nchanges(bed) - memdev_nchanges(bed->mems[shape.nmembers]), before);
	bed_finish(bed);
}
END_TEST

START_TEST(a_missing_doubled_foreign_or_short_member_is_named)
{
	struct bed *bed = bed_create(striped), *other = bed_create(striped);
	struct memdev *blank = memdev_create("blank", 16 * MIB, 0);
	struct block_dev **m = bed->devs;

	bed_close(bed);
	strcpy(other->mems[0]->name, "stranger");
	expect_refusal(bed, (struct block_dev *[]){ m[0], m[2], m[3], m[4] }, 4,
		       "member 2 of 4 is missing");
	expect_refusal(bed, m, 4, "the metadata device is missing");
	expect_refusal(bed, (struct block_dev *[]){ m[0], m[2], m[2], m[3], m[4] }, 5,
		       "m2 and m2 are both member 3 of 4");
	expect_refusal(bed, (struct block_dev *[]){ other->devs[0], m[1], m[2], m[3], m[4] }, 5,
		       "stranger: belongs to a different volume");
	expect_refusal(bed, (struct block_dev *[]){ m[0], &blank->dev }, 2,
		       "blank: not a gpunvme volume");
	m[3]->size_bytes -= MIB;
	expect_refusal(bed, m, 5, "m3: is 1 MiB shorter");
	m[3]->size_bytes += MIB;
	bed->options.cache_bytes = KIB;
	expect_refusal(bed, m, 5, "a cache of 1 KiB is too small");
	expect_eq(fs_probe(&blank->dev, NULL), -EMEDIUMTYPE);
	block_close(&blank->dev);
	bed_destroy(other);
	bed_finish(bed);
}
END_TEST

START_TEST(unknown_features_are_refused_by_name)
{
	struct bed *bed = bed_simple(16 * MIB);
	struct disk_label label = bed->fs->vol.label;

	bed_close(bed);
	label.compat = 1 << 9;
	expect_ok(label_write(bed->devs[0], &label));
	bed_open(bed);
	bed_close(bed);
	label.ro_compat = 1 << 5;
	expect_ok(label_write(bed->devs[0], &label));
	expect_refusal(bed, bed->devs, 1, "'ro_compat bit 5'");
	bed->options.read_only = true;
	bed_open(bed);
	bed_close(bed);
	label.incompat = UINT64_C(1) << 63;
	expect_ok(label_write(bed->devs[0], &label));
	expect_refusal(bed, bed->devs, 1, "'incompat bit 63'");
	label.incompat = INCOMPAT_LOG;
	expect_ok(label_write(bed->devs[0], &label));
	expect_refusal(bed, bed->devs, 1, "'log'");
	label.version = 3;
	expect_ok(label_write(bed->devs[0], &label));
	expect_refusal(bed, bed->devs, 1, "format version 3");
	bed_destroy(bed);
}
END_TEST

START_TEST(format_refuses_bad_arguments_and_writes_nothing)
{
	static const struct {
		uint64_t member_bytes, stripe_bytes;
		bool meta;
		const char *label, *words;
	} cases[] = {
		{ 16 * MIB - 1, .words = "is too small" },
		{ 16 * MIB, 12 * KIB, .words = "not a power of two" },
		{ 16 * MIB, 16 * MIB, .words = "does not fit the smallest member" },
		{ 513 * TIB, .words = "larger than the limit" },
		{ 100 * GIB, .meta = true, .words = "too small for this volume's metadata" },
		{ 16 * MIB, .words = "64 bytes long",
		  .label = "0123456789012345678901234567890123456789012345678901234567890123" },
	};
	struct fs_format_options options = { .label = cases[_i].label,
					     .stripe_bytes = cases[_i].stripe_bytes };
	struct bed *bed = bed_create(striped);
	struct diag diag = { "" };
	uint64_t before;

	bed_close(bed);
	before = bed_nchanges(bed);
	options.meta = cases[_i].meta ? bed->devs[4] : NULL;
	bed->devs[0]->size_bytes = bed->devs[1]->size_bytes = cases[_i].member_bytes;
	ck_assert_int_lt(fs_format(bed->devs, 2, &options, NULL, &diag), 0);
	expect_text(diag.text, cases[_i].words);
	expect_eq(bed_nchanges(bed), before);
	bed_destroy(bed);
}
END_TEST

START_TEST(a_read_only_volume_is_never_written)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t ino = bed_file(bed, "f", 5000, 1), nfree;
	struct fs_new what = { .mode = S_IFREG };

	expect_ok(fs_create(bed->fs, FS_ROOT_INO, NULL, &what, NULL)); /* leaves an orphan */
	bed_settle(bed);
	nfree = bed_free_blocks(bed);
	bed_crash(bed);
	bed->mems[0]->bytes[20] ^= 1;   /* and a label to heal */
	bed->devs[0]->writable = false; /* any write now fails the test */
	expect_refusal(bed, bed->devs, 1, "not open for writing");
	bed->options.read_only = true;
	bed_open(bed);
	bed_expect(bed, ino, 0, 5000, 1);
	expect_eq(bed_free_blocks(bed), nfree);
	expect_eq(fs_write(bed->fs, ino, "x", 1, 0), -EROFS);
	expect_eq(bed_truncate(bed, ino, 0), -EROFS);
	expect_eq(fs_fallocate(bed->fs, ino, 0, 0, 1), -EROFS);
	expect_eq(fs_create(bed->fs, FS_ROOT_INO, "g", &what, NULL), -EROFS);
	expect_eq(fs_unlink(bed->fs, FS_ROOT_INO, "f"), -EROFS);
	expect_eq(fs_setxattr(bed->fs, ino, "user.a", "", 0, 0), -EROFS);
	expect_ok(fs_fsync(bed->fs, ino));
	for (struct fs_scrub scrub = { 0 }; !scrub.done;)
		ck_assert_int_ge(fs_scrub_step(bed->fs, &scrub), 0);
	bed_finish(bed);
}
END_TEST

START_TEST(a_sparse_8_tib_image_takes_little_space_and_little_reading)
{
	const char *names[] = { unit_pattern_file("vol.img", 0, 0), unit_path("./vol.img") };
	struct fs_format_options options = { .label = "big" };
	struct fs_devices devices;
	struct diag diag = { "" };
	struct fs_info info;
	struct bed bed = { 0 };
	struct stat st;

	expect_ok(truncate(names[0], 8 * TIB));
	expect_eq(fs_devices_open(names, 2, BLOCK_OPEN_WRITE, &devices, &diag), -EINVAL);
	expect_text(diag.text, "are the same device");
	expect_ok(fs_devices_open(names, 1, BLOCK_OPEN_WRITE, &devices, NULL));
	expect_ok(fs_format(devices.devs, 1, &options, &info, NULL));
	ck_assert_str_eq(info.label, "big");
	ck_assert_uint_gt(info.size_bytes, 8 * TIB / 1000 * 998);
	bed.devs[bed.ndevs++] = devices.devs[0];
	bed_open(&bed);
	ck_assert_uint_eq(bed.fs->space.nloaded, 0);
	bed_file(&bed, "f", MIB + 1, 1);
	bed_close(&bed);
	bed_open(&bed);
	bed_expect(&bed, bed_find(&bed, FS_ROOT_INO, "f"), 0, MIB + 1, 1);
	bed_close(&bed);
	fs_devices_close(&devices);
	expect_ok(stat(names[0], &st));
	ck_assert_uint_lt(st.st_blocks * 512, 4 * MIB);
}
END_TEST

static void grow_to(struct bed *bed, unsigned nmembers, uint64_t member_bytes)
{
	uint64_t usable_bytes = nmembers * (member_bytes - MIB);
	struct fs_info info;

	bed_close(bed);
	for (unsigned i = 0; i < nmembers; i++)
		bed->devs[i]->size_bytes = member_bytes + (i ? MIB : 0);
	expect_ok(fs_grow(bed->devs, bed->ndevs, bed->options.key, &info, NULL));
	ck_assert_uint_le(info.size_bytes, usable_bytes);
	ck_assert_uint_ge(info.size_bytes, usable_bytes - usable_bytes / 100 - 4 * MIB);
	bed_audit(bed);
	bed_open(bed);
}

START_TEST(a_volume_grows_with_its_members)
{
	struct bed_shape shape = _i ? striped : (struct bed_shape){ 16 * MIB, .nmembers = 1 };
	uint64_t old, fresh, size_bytes, before;
	struct bed *bed;

	shape.meta_bytes *= _i; /* the new tables fit on only the larger of these */
	bed = bed_create(shape);
	old = bed_file(bed, "old", MIB, 1);
	bed_fill(bed, "filler");
	grow_to(bed, shape.nmembers, 40 * MIB);
	bed_fill(bed, "more");
	grow_to(bed, shape.nmembers, GIB + MIB + 64 * KIB);
	grow_to(bed, shape.nmembers, 3 * GIB);
	expect_eq(bed->fs->vol.areas[bed->fs->vol.nareas - 1].block <
			  bed->fs->vol.layout.first_block,
		  _i == 2);
	fresh = bed_file(bed, "fresh", 0, 1);
	size_bytes = (bed_free_blocks(bed) - 16) * BLOCK_BYTES;
	expect_ok(fs_fallocate(bed->fs, fresh, 0, 0, size_bytes));
	for (uint64_t off = 0; off + MIB < size_bytes; off += 200 * MIB)
		bed_write(bed, fresh, off, 64 * KIB, 2);
	bed_close(bed);
	before = bed->mems[bed->ndevs - 1]->nrequests[BLOCK_WRITE];
	expect_ok(fs_grow(bed->devs, bed->ndevs, bed->options.key, NULL, NULL));
	expect_eq(bed->mems[bed->ndevs - 1]->nrequests[BLOCK_WRITE], before);
	bed_open(bed);
	bed_expect(bed, old, 0, MIB, 1);
	for (uint64_t off = 0; off + MIB < size_bytes; off += 200 * MIB)
		bed_expect(bed, fresh, off, 64 * KIB, 2);
	bed_finish(bed);
}
END_TEST

START_TEST(a_member_from_before_growth_is_named)
{
	struct bed *bed = bed_create(striped);
	struct memdev *old = memdev_create("old", 16 * MIB, 0);
	struct block_dev **m = bed->devs;

	bed_close(bed);
	memcpy(old->bytes, bed->mems[1]->bytes, 16 * MIB);
	for (unsigned i = 0; i < striped.nmembers; i++)
		m[i]->size_bytes += MIB;
	expect_ok(fs_grow(m, bed->ndevs, bed->options.key, NULL, NULL));
	expect_refusal(bed, (struct block_dev *[]){ m[0], &old->dev, m[2], m[3], m[4] }, 5,
		       "old: does not match meta");
	block_close(&old->dev);
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, members_open_in_any_order_and_share_the_data, 0, 2);
	tcase_add_test(tests, a_missing_doubled_foreign_or_short_member_is_named);
	tcase_add_test(tests, unknown_features_are_refused_by_name);
	tcase_add_loop_test(tests, format_refuses_bad_arguments_and_writes_nothing, 0, 6);
	tcase_add_test(tests, a_read_only_volume_is_never_written);
	tcase_add_test(tests, a_sparse_8_tib_image_takes_little_space_and_little_reading);
	tcase_add_loop_test(tests, a_volume_grows_with_its_members, 0, 3);
	tcase_add_test(tests, a_member_from_before_growth_is_named);
}
