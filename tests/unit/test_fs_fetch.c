/* A call that waits for a tree node keeps no other waiting, and never uses a stale one. */
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/fs_bed.h"

const char unit_name[] = "fs_fetch";

#define NFILES 1500
#define FILE_BYTES 5000
#define NEW_MODE (S_IFREG | 0600)

/* Its inodes are in a leaf that is not cached. */
struct cold {
	struct bed *bed;
	uint64_t dir, file, link;
	void (*call)(const struct cold *cold);
};

static void look_up(const struct cold *cold)
{
	struct stat st;

	expect_ok(fs_lookup(cold->bed->fs, cold->dir, "file", &st));
	expect_eq(st.st_mode, NEW_MODE);
}

static void get_attributes(const struct cold *cold)
{
	expect_eq(bed_stat(cold->bed, cold->file).st_mode, NEW_MODE);
}

static bool count_entry(void *ctx, const struct fs_dirent *entry)
{
	*(unsigned *)ctx += entry->held;
	return true;
}

static void list(const struct cold *cold)
{
	unsigned count = 0;

	expect_ok(fs_readdir(cold->bed->fs, cold->dir, 0, FS_READDIR_PLUS, count_entry, &count));
	expect_eq(count, 2);
}

static void read_file(const struct cold *cold)
{
	bed_expect(cold->bed, cold->file, 0, FILE_BYTES, 2);
}

static void expect_whole(struct fs_read *read, ssize_t result)
{
	expect_eq(result, read->len_bytes);
}

static void read_through_queue(const struct cold *cold)
{
	struct fs_read read = { cold->file, 0, FILE_BYTES, bed_buffer(FILE_BYTES),
				.done = expect_whole };
	struct block_queue *queue;

	expect_ok(block_queue_create(&queue));
	fs_read_start(cold->bed->fs, queue, &read);
	block_queue_destroy(queue);
	free(read.buf);
}

static void take_lease(const struct cold *cold)
{
	expect_eq(bed_count_extents(cold->bed, cold->file), 1);
}

static void seek(const struct cold *cold)
{
	expect_eq(fs_seek(cold->bed->fs, cold->file, 0, SEEK_HOLE), FILE_BYTES);
}

static void read_link(const struct cold *cold)
{
	char target[FS_SYMLINK_MAX + 1];

	expect_eq(fs_readlink(cold->bed->fs, cold->link, target), 4);
}

static void get_xattr(const struct cold *cold)
{
	expect_eq(fs_getxattr(cold->bed->fs, cold->file, "user.a", NULL, 0), -ENODATA);
}

static void write_file(const struct cold *cold)
{
	bed_write(cold->bed, cold->file, 10, 10, 2);
}

static void create(const struct cold *cold)
{
	bed_make(cold->bed, cold->dir, "new", S_IFREG);
}

static void rename_file(const struct cold *cold)
{
	expect_ok(fs_rename(cold->bed->fs, cold->dir, "file", cold->dir, "link", 0));
}

static void scrub(const struct cold *cold)
{
	struct fs_scrub state = { .ino = cold->file, .last_ino = cold->file };

	while (!state.done)
		expect_ok(fs_scrub_step(cold->bed->fs, &state));
	expect_eq(state.data_bytes, round_up(FILE_BYTES, BLOCK_BYTES));
}

static void (*const calls[])(const struct cold *) = {
	look_up,   get_attributes, list,       read_file, read_through_queue, take_lease, seek,
	read_link, get_xattr,      write_file, create,    rename_file,        scrub,
};

static struct cold make_cold(void)
{
	struct cold cold = { .bed = bed_simple(32 * MIB) };
	struct fs_new link = { .mode = S_IFLNK, .target = "file" };
	struct bed *bed = cold.bed;
	struct stat st;

	for (uint64_t i = 0; i < NFILES; i++) {
		bed_make(bed, FS_ROOT_INO, bed_name(i), S_IFREG);
		if (i != NFILES / 2)
			continue;
		cold.dir = bed_make(bed, FS_ROOT_INO, "dir", S_IFDIR);
		cold.file = bed_make(bed, cold.dir, "file", S_IFREG | 0644);
		bed_write(bed, cold.file, 0, FILE_BYTES - 1, 1);
		expect_ok(fs_create(bed->fs, cold.dir, "link", &link, &st));
		cold.link = st.st_ino;
	}
	bed_remount(bed);
	bed_settle(bed);
	return cold;
}

static void *run_call(void *arg)
{
	const struct cold *cold = arg;

	cold->call(cold);
	return NULL;
}

START_TEST(the_volume_works_while_a_node_is_read_and_its_blocks_are_reused)
{
	struct cold cold = make_cold();
	struct bed *bed = cold.bed;
	struct memdev *mem = bed->mems[0];
	pthread_t thread;

	cold.call = calls[_i];
	memdev_stall(mem, BLOCK_READ, true);
	expect_ok(pthread_create(&thread, NULL, run_call, &cold));
	memdev_await_stalled(mem);
	pthread_mutex_lock(&mem->lock);
	mem->stalls[BLOCK_READ] = false; /* with no signal, so only later reads go through */
	pthread_mutex_unlock(&mem->lock);

	expect_ok(bed_truncate(bed, cold.file, 0));
	bed_write(bed, cold.file, 0, FILE_BYTES, 2);
	for (int i = 0; i < 3; i++) {
		expect_ok(fs_setattr(bed->fs, cold.file, &(struct stat){ .st_mode = NEW_MODE },
				     FS_SET_MODE, NULL));
		bed_settle(bed);
	}
	bed_fill(bed, "filler");
	expect_ok(fs_unlink(bed->fs, FS_ROOT_INO, "filler"));

	memdev_stall(mem, BLOCK_READ, false);
	expect_ok(pthread_join(thread, NULL));
	ck_assert_str_eq(bed->log, "");
	bed_finish(bed);
}
END_TEST

START_TEST(a_lookup_that_needs_more_nodes_than_the_cache_keeps_still_ends)
{
	struct bed *bed = bed_simple(128 * MIB);
	uint64_t ino = bed_file(bed, "f", 0, 1), count = 20000;

	for (uint64_t i = 0; i < count; i++)
		bed_write(bed, ino, 2 * i * BLOCK_BYTES, 1, 1);
	bed_remount(bed);
	fs_lock(bed->fs);
	bed->fs->vol.budget.limit_bytes = 0;
	fs_unlock(bed->fs);
	expect_eq(bed_count_extents(bed, ino), count);
	bed_destroy(bed);
}
END_TEST

static struct fs *watched;
static void (*plain_submit)(struct block_dev *dev, struct block_req *req);

/* It never returns if its caller has the lock. */
static void submit_unlocked(struct block_dev *dev, struct block_req *req)
{
	fs_lock(watched);
	fs_unlock(watched);
	plain_submit(dev, req);
}

START_TEST(a_seek_or_fallocate_over_many_extents_reads_no_node_under_the_lock)
{
	struct bed *bed = bed_simple(128 * MIB);
	uint64_t ino = bed_file(bed, "f", 0, 1), end_bytes = UINT64_C(40000) * BLOCK_BYTES;
	const struct block_ops *plain = bed->devs[0]->ops;
	struct block_ops ops = { .submit = submit_unlocked };

	for (uint64_t at = 0; at < end_bytes; at += 2 * BLOCK_BYTES)
		expect_ok(fs_fallocate(bed->fs, ino, 0, at, 1));
	bed_write(bed, ino, end_bytes, 1, 1);
	bed_remount(bed);
	bed_settle(bed);
	watched = bed->fs;
	plain_submit = plain->submit;
	bed->devs[0]->ops = &ops;
	if (_i)
		expect_eq(fs_fallocate(bed->fs, ino, 0, 0, end_bytes), -ENOSPC);
	else
		expect_eq(fs_seek(bed->fs, ino, 0, SEEK_DATA), end_bytes);
	bed->devs[0]->ops = plain;
	bed_destroy(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, the_volume_works_while_a_node_is_read_and_its_blocks_are_reused,
			    0, ARRAY_SIZE(calls));
	tcase_add_test(tests, a_lookup_that_needs_more_nodes_than_the_cache_keeps_still_ends);
	tcase_add_loop_test(
		tests, a_seek_or_fallocate_over_many_extents_reads_no_node_under_the_lock, 0, 2);
}
