/* What the headers guard against: stale members, a lost first MiB, and reused inode numbers. */
#include <stdlib.h>
#include <string.h>

#include "common/crypto/secret.h"
#include "fs/core/open.h"
#include "tests/unit/fsck_bed.h"

const char unit_name[] = "headers";

#define DEVICE_BYTES (16 * MIB)
#define TAIL_BYTES ((size_t)TAIL_BLOCKS * BLOCK_BYTES)

static const struct bed_shape shapes[] = {
	{ DEVICE_BYTES, 3, .stripe_bytes = 64 * KIB },
	{ DEVICE_BYTES, 2, 64 * KIB, .meta_bytes = DEVICE_BYTES },
	{ DEVICE_BYTES, .nmembers = 1 },
};

static char *copy_of(const struct memdev *mem)
{
	return memcpy(bed_buffer(DEVICE_BYTES), mem->bytes, DEVICE_BYTES);
}

static void put_back(struct memdev *mem, char *copy)
{
	memcpy(mem->bytes, copy, DEVICE_BYTES);
	free(copy);
}

static void expect_mismatch(struct bed *bed, const struct memdev *odd)
{
	uint64_t nchanges = bed_nchanges(bed);
	struct diag diag, words;

	diag_format(&words, "%s: does not match", odd->name);
	for (int read_only = 0; read_only < 2; read_only++) {
		bed->options.read_only = read_only;
		expect_eq(fs_open(bed->devs, bed->ndevs, &bed->options, &bed->fs, &diag), -ESTALE);
		expect_text(diag.text, words.text);
	}
	bed->options.read_only = false;
	expect_eq(bed_fsck(bed, BED_REPAIR)->error, -ESTALE);
	expect_eq(bed_nchanges(bed), nchanges);
}

/* The copy is of a mounted volume, and lacks one commit: a write, or just a removal. */
START_TEST(an_older_copy_of_any_device_is_refused_by_name)
{
	struct bed *bed = bed_create(shapes[_i / 3 % 2]);
	struct memdev *mem = bed->mems[_i % 3];
	char *old, *good;

	bed_file(bed, "f", MIB, 1);
	bed_settle(bed);
	old = copy_of(mem);
	if (_i < 6)
		bed_file(bed, "g", 1, 2);
	else
		expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "f"));
	bed_close(bed);
	good = copy_of(mem);
	put_back(mem, old);
	expect_mismatch(bed, mem);
	put_back(mem, good);
	expect_clean(bed);
	bed_finish(bed);
}
END_TEST

/* Both sides have made the same number of commits. */
START_TEST(a_member_of_a_clone_is_refused_by_name_unless_fsck_is_told_to_accept_it)
{
	struct bed *bed = bed_create(shapes[_i]);
	struct fsck_options options = { .repair = true,
					.accept_members = true,
					.key = bed->options.key };
	struct fsck_result result;
	char *start[3], *theirs;

	bed_close(bed);
	for (unsigned i = 0; i < 3; i++)
		start[i] = copy_of(bed->mems[i]);
	bed_open(bed);
	bed_file(bed, "f", MIB, 1);
	bed_close(bed);
	theirs = copy_of(bed->mems[1]);
	for (unsigned i = 0; i < 3; i++)
		put_back(bed->mems[i], start[i]);
	bed_open(bed);
	bed_file(bed, "f", MIB, 2);
	bed_close(bed);
	put_back(bed->mems[1], theirs);
	expect_mismatch(bed, bed->mems[1]);
	expect_ok(fsck_run(bed->devs, bed->ndevs, &options, &result, NULL));
	expect(result.nfound && !result.nleft);
	bed_open(bed);
	bed_destroy(bed);
}
END_TEST

static void expect_repair_after_wiping(struct bed *bed)
{
	char *before = bed_list(bed, true), *after;
	const struct bed_report *report;
	struct diag diag;

	for (unsigned i = 0; i < bed->ndevs; i++)
		memset(bed->mems[i]->bytes, 0, MIB);
	expect_eq(fs_open(bed->devs, bed->ndevs, &bed->options, &bed->fs, &diag), -EUCLEAN);
	expect_text(diag.text, "fsck.gpunvme -y restores");
	report = bed_fsck(bed, BED_REPAIR);
	expect(!report->error && report->result.nfound && !report->result.nleft);
	expect_clean(bed);
	after = bed_list(bed, true);
	expect_ok(strcmp(before, after));
	free(before);
	free(after);
}

START_TEST(every_devices_first_mib_is_restored_from_its_end_also_after_growth)
{
	struct bed *bed = bed_create(shapes[_i]);

	expect_ok(sample_populate(bed->fs, 10));
	bed_close(bed);
	expect_repair_after_wiping(bed);
	for (unsigned i = 0; i < bed->ndevs; i++)
		bed->devs[i]->size_bytes += (i + 1) * MIB;
	expect_ok(fs_grow(bed->devs, bed->ndevs, bed->options.key, NULL, NULL));
	bed_open(bed);
	bed_fill(bed, "filler");
	bed_close(bed);
	expect_repair_after_wiping(bed);
	bed_finish(bed);
}
END_TEST

/* As release 0.1.0 left it: the address space goes to the device's end. */
static void make_version_1(struct bed *bed)
{
	for (unsigned i = 0; i < bed->ndevs; i++) {
		struct disk_label label;

		bed->devs[i]->size_bytes -= TAIL_BYTES;
		expect(label_read(bed->devs[i], &label, NULL) > 0);
		label.version = 1;
		label.tail_block = 0;
		expect_ok(label_write(bed->devs[i], &label));
		memset(bed->mems[i]->bytes + BLOCK_BYTES, 0, 2 * BLOCK_BYTES);
	}
}

START_TEST(a_full_version_1_volume_keeps_its_last_blocks_and_gets_its_tail_once_they_are_free)
{
	struct bed *bed = bed_create((struct bed_shape){ 32 * MIB, .meta_bytes = _i * 32 * MIB });
	uint64_t ino = bed_file(bed, "f", 0, 1), size_bytes = 0;
	uint64_t last = bed->fs->vol.end_block - TAIL_BLOCKS;
	struct fs_device_info info;

	fs_lock(bed->fs);
	bed->fs->space.rotors[SPACE_SMALL] = last;
	fs_unlock(bed->fs);
	bed_file(bed, "last", 5000, 2);
	for (; bed_free_blocks(bed) > 16; size_bytes += 16 * BLOCK_BYTES)
		bed_write(bed, ino, size_bytes, 16 * BLOCK_BYTES, 1);
	expect(!upgrade_is_free(&bed->fs->space, (struct run){ last, TAIL_BLOCKS }));
	bed_close(bed);
	make_version_1(bed);
	bed_open(bed);
	expect_text(bed->log, "m0: has no copy of its header at its end");
	expect_ok(fs_identify(bed->devs[0], &info, NULL));
	expect(info.version == FORMAT_VERSION && !info.has_tail);
	bed_expect(bed, ino, 0, size_bytes, 1);
	bed_expect(bed, bed_find(bed, FS_ROOT_INO, "last"), 0, 5000, 2);
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "last"));
	expect_ok(bed_truncate(bed, ino, 0));
	bed_remount(bed);
	bed_fill(bed, "filler");
	bed_close(bed);
	expect_repair_after_wiping(bed);
	bed_finish(bed);
}
END_TEST

START_TEST(the_part_of_a_block_device_past_a_version_1_volume_is_not_written)
{
	struct bed *bed = bed_simple(DEVICE_BYTES);
	char *rest = bed->mems[0]->bytes + DEVICE_BYTES - TAIL_BYTES;

	bed_close(bed);
	make_version_1(bed);
	bed->devs[0]->size_bytes += MIB;
	memset(rest, 'x', MIB);
	bed_open(bed);
	bed_fill(bed, "filler");
	bed_close(bed);
	expect_eq(strspn(rest, "x"), MIB);
	bed_finish(bed);
}
END_TEST

static void (*plain_submit)(struct block_dev *dev, struct block_req *req);

/* Fails if a label says that the tail is whole while a power cut could still take part of it. */
static void submit_in_order(struct block_dev *dev, struct block_req *req)
{
	static bool unflushed, written;
	const struct disk_label *label = req->buf;

	if (req->op == BLOCK_FLUSH)
		unflushed = false;
	if (req->op == BLOCK_WRITE && req->off_bytes > dev->size_bytes - TAIL_BYTES)
		unflushed = written = true;
	if (req->op == BLOCK_WRITE && !req->off_bytes &&
	    label_tail(dev, label) == last_tail_block(dev))
		expect(written && !unflushed);
	plain_submit(dev, req);
}

START_TEST(a_tail_is_durable_before_a_label_calls_it_whole)
{
	struct bed *bed = bed_simple(DEVICE_BYTES);
	struct block_ops ops = *bed->devs[0]->ops;

	bed_close(bed);
	plain_submit = ops.submit;
	ops.submit = submit_in_order;
	bed->devs[0]->ops = &ops;
	bed->devs[0]->size_bytes += MIB;
	expect_ok(fs_grow(bed->devs, 1, bed->options.key, NULL, NULL));
	expect_eq(memcmp(bed_header(bed->mems[0], TAIL_COPY), LABEL_MAGIC, 8), 0);
	bed_finish(bed);
}
END_TEST

/* A scrub leaves the damaged page in memory as zeros, which would mean that all is free. */
START_TEST(a_damaged_summary_keeps_a_volume_read_only_even_after_a_scrub)
{
	struct bed *bed = bed_simple(DEVICE_BYTES);
	uint64_t ino = bed_file(bed, "f", MIB, 1), nchanges;
	char *pages = bed_block(bed, volume_table(&bed->fs->vol, 0) + TABLE_SUMMARIES);
	struct fs_scrub scrub = { 0 };
	struct diag diag;

	bed_close(bed);
	memset(pages, 'x', 2 * BLOCK_BYTES);
	bed->options.read_only = true;
	bed_open(bed);
	while (_i && !scrub.done)
		expect(fs_scrub_step(bed->fs, &scrub) >= 0);
	nchanges = bed_nchanges(bed);
	expect_eq(fs_allow_writes(bed->fs, &diag), -EUCLEAN);
	expect_text(diag.text, "free-space map is damaged");
	expect_eq(fs_allow_writes(bed->fs, &diag), -EROFS);
	expect_eq(bed_truncate(bed, ino, 0), -EROFS);
	bed_expect(bed, ino, 0, MIB, 1);
	bed_close(bed);
	expect_eq(bed_nchanges(bed), nchanges);
	bed_destroy(bed);
}
END_TEST

static bool holds_wrap(const struct memdev *mem, const struct disk_label *label)
{
	return memmem(mem->bytes, 2 * DEVICE_BYTES, label->key_wrap.key, VOLUME_KEY_BYTES);
}

START_TEST(no_old_wrap_survives_growth_and_a_change_of_key_or_a_smaller_format)
{
	struct fs_key *key = keys_create(FS_CIPHER_AES_256_XTS, "old");
	struct bed *bed = bed_create((struct bed_shape){ DEVICE_BYTES, .key = key });
	struct disk_label label = bed->fs->vol.label;
	struct user_key *user = keys_passphrase("new");

	bed_close(bed);
	bed->devs[0]->size_bytes += MIB;
	expect_ok(fs_grow(bed->devs, 1, key, NULL, NULL));
	expect(holds_wrap(bed->mems[0], &label));
	expect_ok(key_rewrap(bed->devs, 1, key, user, KEYS_CHEAP, NULL));
	expect(!holds_wrap(bed->mems[0], &label));

	expect(label_read(bed->devs[0], &label, NULL) > 0);
	bed->devs[0]->size_bytes += MIB;
	expect_ok(fs_format(bed->devs, 1, &(struct fs_format_options){ .no_discard = true }, NULL,
			    NULL));
	expect(!holds_wrap(bed->mems[0], &label));
	bed_destroy(bed);
	secret_free(user);
	key_free(key);
}
END_TEST

START_TEST(what_is_left_of_a_device_that_was_cut_short_can_be_read)
{
	struct bed *bed = bed_simple(DEVICE_BYTES);
	uint64_t kept = bed_file(bed, "kept", 5000, 1), cut = bed_fill(bed, "cut");
	char *buf = bed_buffer(DEVICE_BYTES);
	struct diag diag;

	bed_close(bed);
	bed->devs[0]->size_bytes -= 4 * MIB;
	expect_eq(fs_open(bed->devs, 1, &bed->options, &bed->fs, &diag), -EUCLEAN);
	expect_text(diag.text, "m0: is 4 MiB shorter");
	bed->options.read_only = true;
	bed_open(bed);
	bed_expect(bed, kept, 0, 5000, 1);
	bed_expect(bed, cut, 0, MIB, 999);
	expect_eq(fs_read(bed->fs, cut, buf, DEVICE_BYTES, 0), -EIO);
	bed_close(bed);
	expect_eq(bed_fsck(bed, BED_CHECK)->result.ndamaged_files, 1);
	free(buf);
	bed_destroy(bed);
}
END_TEST

/* Between the crash and the mount come nothing, a second crash, a resize, or a lost header; or the
 * mount begins read-only. */
START_TEST(an_inode_number_that_a_crash_lost_is_not_given_out_again)
{
	struct bed *bed = bed_simple(DEVICE_BYTES);
	uint64_t ino = bed_file(bed, "first", 0, 1);

	bed_remount(bed);
	expect_eq(bed_file(bed, "lost", 0, 1), ++ino);
	bed_crash(bed);
	if (_i == 1) {
		bed_open(bed);
		ino = bed_file(bed, "lost", 0, 1);
		bed_crash(bed);
	} else if (_i == 2) {
		bed->devs[0]->size_bytes += MIB;
		expect_ok(fs_grow(bed->devs, 1, bed->options.key, NULL, NULL));
	} else if (_i == 3) {
		expect_repair_after_wiping(bed);
	}
	bed->options.read_only = _i == 4;
	bed_open(bed);
	expect_ok(fs_allow_writes(bed->fs, NULL));
	expect_eq(bed_find(bed, FS_ROOT_INO, "lost"), 0);
	expect(bed_file(bed, "next", 0, 1) > ino);
	bed_finish(bed);
}
END_TEST

START_TEST(inode_numbers_never_run_further_ahead_of_the_commit_than_a_mount_skips)
{
	struct bed *bed = bed_simple(DEVICE_BYTES);
	uint64_t ino = 0;

	fs_lock(bed->fs);
	bed->fs->next_ino += INODE_LEAD - 2;
	fs_unlock(bed->fs);
	for (uint64_t i = 0; i < 5; i++)
		ino = bed_file(bed, bed_name(i), 0, 1);
	bed_crash(bed);
	bed_open(bed);
	expect(bed_file(bed, "next", 0, 1) > ino);
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, an_older_copy_of_any_device_is_refused_by_name, 0, 12);
	tcase_add_loop_test(tests,
			    a_member_of_a_clone_is_refused_by_name_unless_fsck_is_told_to_accept_it,
			    0, 2);
	tcase_add_loop_test(
		tests, every_devices_first_mib_is_restored_from_its_end_also_after_growth, 0, 3);
	tcase_add_loop_test(
		tests,
		a_full_version_1_volume_keeps_its_last_blocks_and_gets_its_tail_once_they_are_free,
		0, 2);
	tcase_add_test(tests, the_part_of_a_block_device_past_a_version_1_volume_is_not_written);
	tcase_add_test(tests, a_tail_is_durable_before_a_label_calls_it_whole);
	tcase_add_loop_test(tests, a_damaged_summary_keeps_a_volume_read_only_even_after_a_scrub, 0,
			    2);
	tcase_add_test(tests, no_old_wrap_survives_growth_and_a_change_of_key_or_a_smaller_format);
	tcase_add_test(tests, what_is_left_of_a_device_that_was_cut_short_can_be_read);
	tcase_add_loop_test(tests, an_inode_number_that_a_crash_lost_is_not_given_out_again, 0, 5);
	tcase_add_test(tests,
		       inode_numbers_never_run_further_ahead_of_the_commit_than_a_mount_skips);
}
