/* Flipped bits, failing devices and hostile images. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/crypto/crc32c.h"
#include "fs/core/names/dir.h"
#include "fs/core/names/inode.h"
#include "tests/unit/fs_bed.h"

const char unit_name[] = "fs_faults";

#define ROOT FS_ROOT_INO

/* Scrubs to the end. Returns the state at the last damage, with the final totals. */
static struct fs_scrub scrub_all(struct bed *bed, struct fs_scrub scrub)
{
	struct fs_scrub last = scrub;

	while (!scrub.done) {
		int found = fs_scrub_step(bed->fs, &scrub);

		expect(found >= 0);
		if (found)
			last = scrub;
	}
	last.ninodes = scrub.ninodes;
	last.data_bytes = scrub.data_bytes;
	return last;
}

static ssize_t read_through_queue(struct bed *bed, struct fs_read read)
{
	struct block_queue *queue;
	ssize_t result = 0;

	read.done = bed_keep_result;
	read.ctx = &result;
	expect_ok(block_queue_create(&queue));
	fs_read_start(bed->fs, queue, &read);
	block_queue_destroy(queue);
	return result;
}

START_TEST(damaged_data_is_eio_and_names_its_file)
{
	keys_stay_plain();

	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = bed_file(bed, "mo\ndel", 6 * MIB, 1), other = bed_file(bed, "other", MIB, 1);
	char *block = bed_file_block(bed, ino, 1200), *buf = bed_buffer(6 * MIB);
	struct fs_scrub scrub;
	struct lease *lease;

	bed_remount(bed);
	expect_ok(lease_take(bed->fs, ino, 0, UINT64_MAX, NULL, NULL, &lease));
	if (_i) { /* the entry in the checksum table */
		uint64_t table = volume_table(&bed->fs->vol, 0) + TABLE_CSUMS;

		bed_block(bed, table)[(lease->extents[0].block + 1200) * 4] ^= 1;
	} else {
		block[4095] ^= 1;
	}
	expect_eq(fs_read(bed->fs, ino, buf, 6 * MIB, 0), -EIO);
	expect_text(bed->log, "/mo\\x0adel: checksum mismatch at offset 4915200");
	expect_eq(read_through_queue(bed, (struct fs_read){ ino, 4 * MIB, MIB, .buf = buf }), -EIO);
	expect_eq(lease_verify(bed->fs, lease, lease->extents, bed_file_block(bed, ino, 0)), -EIO);
	expect_eq(fs_write(bed->fs, ino, "x", 1, 1200 * BLOCK_BYTES), -EIO);
	bed_expect(bed, ino, 0, 1200 * BLOCK_BYTES, 1);
	scrub = scrub_all(bed, (struct fs_scrub){ 0 });
	expect(scrub.ndamaged == 1 && scrub.damaged_ino == ino && scrub.ninodes == 3);
	expect(scrub.damaged_off_bytes == 1200 * BLOCK_BYTES && scrub.data_bytes == 7 * MIB);
	expect_eq(scrub.damaged_len_bytes, BLOCK_BYTES);
	scrub = scrub_all(bed, (struct fs_scrub){ .ino = other, .last_ino = other });
	expect(!scrub.ndamaged && scrub.ninodes == 1 && scrub.data_bytes == MIB);
	bed_write(bed, ino, 1200 * BLOCK_BYTES, BLOCK_BYTES, 1);
	bed_expect(bed, ino, 0, 6 * MIB, 1);
	lease_put(bed->fs, lease);
	free(buf);
	bed_finish(bed);
}
END_TEST

START_TEST(a_good_block_in_the_wrong_file_is_caught)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t ino = bed_file(bed, "f", 2 * BLOCK_BYTES, 1);
	struct lease_extent run;
	struct lease *lease;

	expect_ok(lease_take(bed->fs, ino, 0, UINT64_MAX, NULL, NULL, &lease));
	run = (struct lease_extent){ 0, lease->extents[0].block + 1, 1 };
	expect_eq(lease_verify(bed->fs, lease, &run, bed_block(bed, run.block)), -EIO);
	lease_put(bed->fs, lease);
	bed_finish(bed);
}
END_TEST

static struct disk_child *child_of_root(struct bed *bed, unsigned slot)
{
	return node_value((void *)bed_block(bed, bed->fs->vol.record->root.blocks[0]), slot);
}

static bool count_by_hold(void *ctx, const struct fs_dirent *entry)
{
	((uint64_t *)ctx)[entry->held]++;
	return true;
}

START_TEST(a_damaged_leaf_costs_only_its_own_items)
{
	keys_stay_plain();

	struct bed *bed = bed_simple(32 * MIB);
	uint64_t dir = bed_make(bed, ROOT, "d", S_IFDIR), nlost = 0, nlisted[2] = { 0 };
	struct fs_scrub scrub;
	struct disk_node *root;

	for (uint64_t i = 0; i < 1000; i++)
		bed_make(bed, dir, bed_name(i), S_IFREG);
	expect_ok(fs_sync(bed->fs));
	root = (void *)bed_block(bed, bed->fs->vol.record->root.blocks[0]);
	bed_block(bed, child_of_root(bed, root->nitems - 3)->blocks[3])[100] ^= 1;
	scrub = scrub_all(bed, (struct fs_scrub){ 0 }); /* the good copy is still cached */
	expect(scrub.ndamaged == 1 && scrub.damaged_ino == node_key(root, root->nitems - 3).ino);
	bed_close(bed);
	bed_open(bed);
	for (uint64_t i = 0; i < 1000; i++) {
		int err = fs_lookup(bed->fs, dir, bed_name(i), NULL);

		expect(!err || err == -EIO);
		nlost += err != 0;
	}
	expect(nlost && nlost <= NODE_CAPACITY / sizeof(struct disk_inode));
	expect_text(bed->log, "is damaged (wrong checksum)");
	expect_ok(fs_readdir(bed->fs, dir, 0, FS_READDIR_PLUS, count_by_hold, nlisted));
	expect_eq(nlisted[true], 1000 - nlost);
	expect_eq(nlisted[false], 2 + nlost);
	expect_eq(scrub_all(bed, (struct fs_scrub){ 0 }).ninodes, 1002 - nlost);
	bed_file(bed, "still writable", 1, 1);
	bed_close(bed);
	bed_destroy(bed);
}
END_TEST

START_TEST(a_damaged_label_or_record_is_healed_from_its_copy)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t ino = bed_file(bed, "f", 5000, 1), block = 0;
	struct diag diag = { "" };
	char *copies[2];

	bed_remount(bed);
	if (_i)
		block = record_block(bed->fs->vol.record->generation, 0);
	for (uint64_t i = 0; i < 2; i++)
		copies[i] = bed->mems[0]->bytes + (i * HEADER_COPY_BLOCKS + block) * BLOCK_BYTES;
	for (int i = 0; i < 2; i++) {
		bed_close(bed);
		copies[i][50] ^= 1;
		bed_open(bed);
		bed_expect(bed, ino, 0, 5000, 1);
		expect_ok(memcmp(copies[0], copies[1], BLOCK_BYTES));
	}
	expect_text(bed->log, "has been rewritten");
	copies[1][0] ^= 1;
	expect_eq(scrub_all(bed, (struct fs_scrub){ 0 }).ndamaged, 1);
	expect_eq(scrub_all(bed, (struct fs_scrub){ 0 }).ndamaged, 0);
	bed_close(bed);
	for (int i = 0; i < 2 && !_i; i++)
		copies[i][50] ^= 1;
	expect_eq(fs_probe(bed->devs[0], &diag), _i ? 0 : -EUCLEAN);
	bed_destroy(bed);
}
END_TEST

START_TEST(a_damaged_free_space_map_stops_writes_and_not_reads)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t ino = bed_file(bed, "f", 5000, 1), before;
	struct diag diag = { "" };
	char *table;

	bed_remount(bed);
	table = bed_block(bed, volume_table(&bed->fs->vol, 0));
	for (size_t slot = 0; slot < 2; slot++)
		table[(_i ? TABLE_SUMMARIES + slot : slot * BITMAP_BLOCKS) * BLOCK_BYTES + 500] ^=
			1;
	expect_eq(scrub_all(bed, (struct fs_scrub){ 0 }).ndamaged, 1);
	if (_i)
		bed_close(bed);
	before = memdev_nchanges(bed->mems[0]);
	if (_i) {
		expect_eq(fs_open(bed->devs, 1, &bed->options, &bed->fs, &diag), -EUCLEAN);
		expect_text(diag.text, "free-space map is damaged");
		bed->options.read_only = true;
		bed_open(bed);
	} else {
		expect_eq(fs_write(bed->fs, ino, "x", 1, 0), -EIO);
	}
	expect_eq(fs_write(bed->fs, ino, "x", 1, 0), -EROFS);
	bed_expect(bed, ino, 0, 5000, 1);
	expect_eq(memdev_nchanges(bed->mems[0]), before);
	bed_destroy(bed);
}
END_TEST

START_TEST(a_scrub_blames_no_bitmap_for_a_damaged_summary)
{
	struct bed *bed = bed_simple(4 * GIB);
	char *pages = bed_block(bed, volume_table(&bed->fs->vol, 0) + TABLE_SUMMARIES);

	bed_close(bed);
	unit_pattern(pages, 2 * BLOCK_BYTES, 0, 1);
	bed->options.read_only = true;
	bed_open(bed);
	expect_eq(scrub_all(bed, (struct fs_scrub){ 0 }).ndamaged, 1);
	bed_destroy(bed);
}
END_TEST

/* Damages the second page of the summary, or with _i the first and a bitmap under the second. */
START_TEST(a_read_only_scrub_counts_a_damaged_summary_page_once_and_goes_on)
{
	struct bed *bed = bed_simple(300 * GIB);
	char *first = bed_block(bed, volume_table(&bed->fs->vol, 0));
	char *second = bed_block(bed, volume_table(&bed->fs->vol, GROUPS_PER_SUMMARY));

	expect_ok(fs_fallocate(bed->fs, bed_make(bed, ROOT, "f", S_IFREG), 0, 0, 270 * GIB));
	bed_close(bed);
	for (size_t slot = 0; slot < 2; slot++) {
		(_i ? first : second)[(TABLE_SUMMARIES + slot) * BLOCK_BYTES] ^= 1;
		if (_i)
			second[(TABLE_BITMAPS + slot * BITMAP_BLOCKS) * BLOCK_BYTES] ^= 1;
	}
	bed->options.read_only = true;
	bed_open(bed);
	for (int round = 0; round < 2; round++)
		expect_eq(scrub_all(bed, (struct fs_scrub){ 0 }).ndamaged, 1 + _i);
	bed_destroy(bed);
}
END_TEST

/* Fails request `nth` of a commit on one device. Returns false if the commit had fewer. */
static bool fail_commit_at(struct bed_shape shape, unsigned dev, int64_t nth, bool cut_power)
{
	struct bed *bed = bed_create(shape);
	uint64_t ino = bed_file(bed, "f", 100000, 1), gone = bed_file(bed, "gone", 200000, 1);
	bool struck, took;
	int err;

	bed_settle(bed);
	for (unsigned i = 0; i < bed->ndevs; i++)
		bed->mems[i]->keeps_undo = cut_power;
	bed_write(bed, ino, 0, 100000, 2);
	expect_ok(fs_unlink(bed->fs, ROOT, "gone"));
	bed->mems[dev]->fail_countdown = nth;
	err = fs_fsync(bed->fs, ino);
	struck = bed->mems[dev]->fail_countdown <= 0;
	/* A stamp is confirmed when the commit is already durable. */
	expect_eq(err, struck && !strstr(bed->log, "cannot confirm its stamp") ? -EIO : 0);
	bed->mems[dev]->fail_countdown = 0;
	bed_expect(bed, ino, 0, 100000, 2);
	if (err) {
		expect_text(bed->log, "the volume is now read-only");
		expect_eq(fs_write(bed->fs, ino, "x", 1, 0), -EROFS);
		expect_eq(fs_sync(bed->fs), -EIO);
	}
	bed_crash(bed);
	bed_audit(bed);
	bed_open(bed);
	took = !bed_find(bed, ROOT, "gone"); /* a record that was reported lost may have landed */
	expect(err ? !took || !cut_power : took);
	bed_expect(bed, ino, 0, 100000, took ? 2 : 1);
	if (!took)
		bed_expect(bed, gone, 0, 200000, 1);
	bed_finish(bed);
	return struck;
}

START_TEST(an_error_at_any_step_of_a_commit_leaves_a_whole_volume)
{
	struct bed_shape shape = { 16 * MIB, 2, 32 * KIB, .meta_bytes = _i / 2 * 16 * MIB };
	int64_t nfailed = 0;

	for (unsigned dev = 0; dev < 2U + _i / 2; dev++)
		for (int64_t nth = 1; fail_commit_at(shape, dev, nth, _i % 2); nth++)
			nfailed++;
	ck_assert_int_ge(nfailed, 10);
}
END_TEST

START_TEST(a_failed_direct_write_changes_nothing)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t ino = bed_file(bed, "f", MIB, 1), nfree;
	char *buf = memset(bed_buffer(MIB), 0, MIB);

	bed_settle(bed);
	nfree = bed_free_blocks(bed);
	bed->mems[0]->fail_countdown = 1;
	expect_eq(fs_write(bed->fs, ino, buf, MIB, 0), -EIO);
	expect_eq(bed_free_blocks(bed), nfree);
	bed_expect(bed, ino, 0, MIB, 1);
	bed_write(bed, ino, 0, MIB, 2);
	free(buf);
	bed_finish(bed);
}
END_TEST

#define NHOSTILE_FILES 120

static bool take_any(void *ctx, const struct fs_dirent *entry)
{
	expect(strlen(entry->name) <= FS_NAME_MAX && !strchr(entry->name, '/'));
	++*(uint64_t *)ctx;
	return true;
}

/* The results don't matter, only that there are results. Returns how many entries were listed. */
static uint64_t use_everything(struct fs *fs, char *buf)
{
	uint64_t nlisted = 0;

	for (struct fs_scrub scrub = { 0 }; !scrub.done;)
		expect(fs_scrub_step(fs, &scrub) >= 0);
	for (uint64_t ino = ROOT; ino < NHOSTILE_FILES + 2; ino++) {
		fs_readdir(fs, ino, 0, ino % 2 ? 0 : FS_READDIR_PLUS, take_any, &nlisted);
		fs_inode_path(fs, ino, buf, 100);
		fs_readlink(fs, ino, buf);
		fs_listxattr(fs, ino, buf, 100);
		fs_getxattr(fs, ino, "user.a", buf, 65536);
		fs_read(fs, ino, buf, 65536, 1);
		fs_seek(fs, ino, 0, SEEK_HOLE);
		fs_write(fs, ino, buf, 9000, 100);
		fs_fallocate(fs, ino, FALLOC_FL_ZERO_RANGE, 5000, 20000);
		fs_rename(fs, ROOT, bed_name(ino), ino + 4, "moved", 0);
		fs_create(fs, ino, "new", &(struct fs_new){ .mode = S_IFDIR }, NULL);
		fs_setattr(fs, ino, &(struct stat){ .st_size = 10 }, FS_SET_SIZE, NULL);
		fs_unlink(fs, ROOT, bed_name(ino));
	}
	return nlisted;
}

static void populate(struct bed *bed)
{
	for (uint64_t ino = 2; ino < NHOSTILE_FILES + 2; ino++) {
		struct fs_new what = { ino % 4   ? S_IFREG
				       : ino % 8 ? S_IFDIR
						 : S_IFLNK,
				       .target = "t" };

		expect_ok(fs_create(bed->fs, ROOT, bed_name(ino), &what, NULL));
		expect_ok(fs_setxattr(bed->fs, ino, "user.a", "value", 5, 0));
		for (uint64_t i = 0; i < 2 && S_ISREG(what.mode); i++)
			bed_write(bed, ino, i * 3 * BLOCK_BYTES, 5000, 1);
	}
}

/* Where the metadata of a two-level tree is, on the one member. */
struct image {
	char *blocks;
	struct disk_record *records[TAIL_COPY + 1];
};

static void scramble(void *bytes, size_t len_bytes, uint64_t *rng)
{
	uint8_t *byte = (uint8_t *)bytes + unit_random(rng) % len_bytes;
	uint64_t dice = unit_random(rng);

	*byte = dice % 4 == 0 ? dice >> 8 : dice % 4 == 1 ? 0 : *byte + (dice >> 8) % 9 - 4;
}

/* Changes a few bytes of a leaf, the root or the record, and makes every CRC right again. */
static void mutate(const struct image *image, uint64_t *rng)
{
	struct disk_record *record = image->records[0];
	struct disk_node *root = (void *)(image->blocks + record->root.blocks[0] * BLOCK_BYTES);
	struct disk_child *child = node_value(root, unit_random(rng) % root->nitems);
	char *leaf = image->blocks + child->blocks[0] * BLOCK_BYTES;
	uint64_t where = unit_random(rng) % 10;

	for (uint64_t i = 0; i < where && where < 8; i++)
		scramble(leaf, NODE_BYTES, rng);
	child->crc = crc32c(leaf, NODE_BYTES);
	if (where == 0)
		scramble(root, sizeof(*root) + root->nitems * sizeof(struct disk_item), rng);
	if (where == 8)
		scramble(child, sizeof(*child), rng);
	record->root.crc = crc32c(root, NODE_BYTES);
	if (where == 9)
		scramble(unit_random(rng) % 4 ? (void *)record->uuid : record->areas, 132, rng);
	seal_set(&record->seal, RECORD_MAGIC, BLOCK_BYTES);
	memcpy(image->records[1], record, BLOCK_BYTES);
	memcpy(image->records[TAIL_COPY], record, BLOCK_BYTES);
}

START_TEST(a_hostile_image_gets_errors_and_nothing_worse)
{
	keys_stay_plain();

	struct bed *bed = bed_simple(16 * MIB);
	char *bytes = bed->mems[0]->bytes, *saved = bed_buffer(6 * MIB), *buf = bed_buffer(65536);
	struct image image = { .blocks = bed_block(bed, 0) };
	uint64_t rng = 1, nopened = 0, nrefused = 0, nlisted = 0;

	memset(buf, 0, 65536);
	populate(bed);
	expect_ok(fs_sync(bed->fs));
	expect_eq(bed->fs->tree.root_level, 1);
	for (unsigned i = 0; i <= TAIL_COPY; i++)
		image.records[i] =
			(void *)(bytes +
				 record_place(&bed->fs->vol, bed->fs->vol.record->generation, i) *
					 BLOCK_BYTES);
	bed_close(bed);
	memcpy(saved, bytes, 6 * MIB);
	for (int round = 0; round < 200; round++) {
		struct fs *fs;

		memcpy(bytes, saved, 6 * MIB);
		memcpy(bed_header(bed->mems[0], TAIL_COPY), saved,
		       (size_t)TAIL_BLOCKS * BLOCK_BYTES);
		mutate(&image, &rng);
		if (fs_open(bed->devs, 1, &bed->options, &fs, NULL)) {
			nrefused++;
			continue;
		}
		nopened++;
		nlisted += use_everything(fs, buf);
		fs_close(fs);
	}
	expect(nopened > 50 && nrefused > 5 && nlisted > nopened * NHOSTILE_FILES / 2);
	free(buf);
	free(saved);
	bed_destroy(bed);
}
END_TEST

START_TEST(a_cycle_of_directories_is_eio)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t a = bed_make(bed, ROOT, "a", S_IFDIR), b = bed_make(bed, a, "b", S_IFDIR);
	struct inode inode;
	struct entry entry;
	char path[100];

	bed_make(bed, ROOT, "other", S_IFDIR);
	fs_lock(bed->fs);
	expect_ok(inode_load(bed->fs, b, &inode) ?: dir_find(bed->fs, &inode, "a", &entry));
	expect_ok(inode_load(bed->fs, a, &inode) ?: dir_set(bed->fs, &entry, &inode));
	fs_unlock(bed->fs);
	expect_eq(fs_lookup(bed->fs, ROOT, "a", NULL), -EIO);
	expect_eq(fs_rename(bed->fs, ROOT, "other", b, "x", 0), -EIO);
	expect_eq(strlen(fs_inode_path(bed->fs, b, path, sizeof(path))), sizeof(path) - 1);
	bed_destroy(bed);
}
END_TEST

START_TEST(damage_met_while_closing_loses_no_write)
{
	struct bed *bed = bed_create((struct bed_shape){ 16 * MIB, .meta_bytes = 16 * MIB });
	uint64_t dir;
	char *table;

	bed_file(bed, "open", 5000, 1);
	bed_remount(bed);
	table = bed_block(bed, volume_table(&bed->fs->vol, 1));
	for (size_t slot = 0; slot < 2; slot++)
		table[slot * BITMAP_BYTES + 500] ^= 1;
	expect_ok(fs_lookup(bed->fs, ROOT, "open", NULL));
	expect_ok(fs_unlink(bed->fs, ROOT, "open"));
	dir = bed_make(bed, ROOT, "new", S_IFDIR);
	expect_eq(fs_close(bed->fs), -EIO);
	bed->options.read_only = true;
	bed_open(bed);
	expect_eq(bed_find(bed, ROOT, "new"), dir);
	bed_destroy(bed);
}
END_TEST

START_TEST(falling_back_to_an_older_commit_is_logged)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t block;

	bed_file(bed, "f", 5000, 1);
	bed_remount(bed);
	block = record_block(bed->fs->vol.record->generation, 0);
	bed_close(bed);
	for (unsigned i = 0; i <= TAIL_COPY; i++)
		bed_header(bed->mems[0], i)[block * BLOCK_BYTES + 50] ^= 1;
	bed->options.read_only = _i;
	bed_open(bed);
	expect_eq(bed_find(bed, ROOT, "f"), 0);
	expect_text(bed->log, "commit 2 is unfinished or damaged");
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, damaged_data_is_eio_and_names_its_file, 0, 2);
	tcase_add_test(tests, a_good_block_in_the_wrong_file_is_caught);
	tcase_add_test(tests, a_damaged_leaf_costs_only_its_own_items);
	tcase_add_loop_test(tests, a_damaged_label_or_record_is_healed_from_its_copy, 0, 2);
	tcase_add_loop_test(tests, a_damaged_free_space_map_stops_writes_and_not_reads, 0, 2);
	tcase_add_test(tests, a_scrub_blames_no_bitmap_for_a_damaged_summary);
	tcase_add_loop_test(tests, a_read_only_scrub_counts_a_damaged_summary_page_once_and_goes_on,
			    0, 2);
	tcase_add_loop_test(tests, an_error_at_any_step_of_a_commit_leaves_a_whole_volume, 0, 4);
	tcase_add_test(tests, a_failed_direct_write_changes_nothing);
	tcase_add_test(tests, a_hostile_image_gets_errors_and_nothing_worse);
	tcase_add_test(tests, a_cycle_of_directories_is_eio);
	tcase_add_test(tests, damage_met_while_closing_loses_no_write);
	tcase_add_loop_test(tests, falling_back_to_an_older_commit_is_logged, 0, 2);
}
