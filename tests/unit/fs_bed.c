/* Making, opening and filling the test volume. */
#include "tests/unit/fs_bed.h"
#include "fs/core/commit.h"
#include "fs/core/names/orphan.h"
#include "fs/core/open.h"
#include "fs/core/space/release.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void expect_text(const char *text, const char *words)
{
	if (!strstr(text, words))
		ck_abort_msg("'%s' is not in:\n%.3000s", words, text);
}

static void keep_line(void *ctx, const char *line)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	struct bed *bed = ctx;
	size_t used;

	pthread_mutex_lock(&lock);
	used = strlen(bed->log);
	snprintf(bed->log + used, sizeof(bed->log) - used, "%s\n", line);
	pthread_mutex_unlock(&lock);
}

static struct block_dev *add_device(struct bed *bed, const char *name, uint64_t size_bytes)
{
	struct memdev *mem = memdev_create(name, size_bytes, size_bytes + 4 * GIB);

	bed->mems[bed->ndevs] = mem;
	return bed->devs[bed->ndevs++] = &mem->dev;
}

struct bed *bed_create(struct bed_shape shape)
{
	struct fs_format_options options = { .stripe_bytes = shape.stripe_bytes,
					     .key = shape.key ?: keys_for_volume() };
	struct bed *bed = calloc(1, sizeof(*bed));
	unsigned nmembers = MAX(shape.nmembers, 1);
	struct diag diag = { "" };

	ck_assert_ptr_nonnull(bed);
	bed->options = (struct fs_options){
		.cache_bytes = shape.cache_bytes ?: FS_MIN_CACHE_BYTES,
		.commit_ms = UINT32_MAX,
		.key = options.key,
		.log = keep_line,
		.log_ctx = bed,
	};
	for (unsigned i = 0; i < nmembers; i++) {
		char name[16];

		snprintf(name, sizeof(name), "m%u", i);
		add_device(bed, name, shape.member_bytes);
	}
	if (shape.meta_bytes)
		options.meta = add_device(bed, "meta", shape.meta_bytes);
	ck_assert_msg(!fs_format(bed->devs, nmembers, &options, NULL, &diag), "%s", diag.text);
	bed_open(bed);
	return bed;
}

struct bed *bed_simple(uint64_t size_bytes)
{
	return bed_create((struct bed_shape){ .member_bytes = size_bytes });
}

void bed_destroy(struct bed *bed)
{
	if (bed->fs)
		fs_free(bed->fs);
	while (bed->ndevs)
		block_close(bed->devs[--bed->ndevs]);
	free(bed);
}

void bed_finish(struct bed *bed)
{
	if (bed->fs)
		bed_close(bed);
	bed_audit(bed);
	bed_destroy(bed);
}

void bed_open(struct bed *bed)
{
	struct diag diag = { "" };

	if (fs_open(bed->devs, bed->ndevs, &bed->options, &bed->fs, &diag))
		ck_abort_msg("%s\n%s", diag.text, bed->log);
}

void bed_close(struct bed *bed)
{
	if (fs_close(bed->fs))
		ck_abort_msg("the volume did not close:\n%s", bed->log);
	bed->fs = NULL;
}

void bed_remount(struct bed *bed)
{
	bed_close(bed);
	bed_audit(bed);
	bed_open(bed);
}

void bed_crash(struct bed *bed)
{
	fs_free(bed->fs);
	bed->fs = NULL;
	for (unsigned i = 0; i < bed->ndevs; i++)
		memdev_cut_power(bed->mems[i]);
}

void bed_settle(struct bed *bed)
{
	struct fs *fs = bed->fs;

	fs_lock(fs);
	while (fs->orphan_cursor)
		orphan_work(fs);
	expect_ok(commit_all(fs));
	while (release_work(fs))
		;
	while (fs->ndiscarding)
		pthread_cond_wait(&fs->progress, &fs->lock);
	fs_unlock(fs);
}

uint64_t bed_make(struct bed *bed, uint64_t dir, const char *name, mode_t mode)
{
	struct stat st;

	expect_ok(fs_create(bed->fs, dir, name, &(struct fs_new){ .mode = mode }, &st));
	fs_forget(bed->fs, st.st_ino, 1);
	return st.st_ino;
}

uint64_t bed_file(struct bed *bed, const char *name, uint64_t size_bytes, uint64_t salt)
{
	uint64_t ino = bed_make(bed, FS_ROOT_INO, name, S_IFREG | 0644);

	bed_write(bed, ino, 0, size_bytes, salt);
	return ino;
}

uint64_t bed_find(struct bed *bed, uint64_t dir, const char *name)
{
	struct stat st;
	int err = fs_lookup(bed->fs, dir, name, &st);

	if (err == -ENOENT)
		return 0;
	expect_ok(err);
	fs_forget(bed->fs, st.st_ino, 1);
	return st.st_ino;
}

struct stat bed_stat(struct bed *bed, uint64_t ino)
{
	struct stat st;

	expect_ok(fs_getattr(bed->fs, ino, &st));
	return st;
}

uint64_t bed_free_blocks(struct bed *bed)
{
	struct statvfs st;

	expect_ok(fs_statfs(bed->fs, &st));
	return st.f_bavail;
}

uint64_t bed_count_extents(struct bed *bed, uint64_t ino)
{
	struct lease *lease;
	uint64_t count;

	expect_ok(lease_take(bed->fs, ino, 0, UINT64_MAX, NULL, NULL, &lease));
	count = lease->nextents;
	lease_put(bed->fs, lease);
	return count;
}

uint64_t bed_nchanges(const struct bed *bed)
{
	uint64_t count = 0;

	for (unsigned i = 0; i < bed->ndevs; i++)
		count += memdev_nchanges(bed->mems[i]);
	return count;
}

int bed_truncate(struct bed *bed, uint64_t ino, uint64_t size_bytes)
{
	return fs_setattr(bed->fs, ino, &(struct stat){ .st_size = size_bytes }, FS_SET_SIZE, NULL);
}

char *bed_buffer(size_t len_bytes)
{
	char *buf = aligned_alloc(BLOCK_BYTES, round_up(len_bytes + 1, BLOCK_BYTES));

	if (!buf)
		abort();
	return buf;
}

static char *pattern(size_t len_bytes, uint64_t off_bytes, uint64_t salt)
{
	char *buf = bed_buffer(len_bytes);

	if (salt == BED_ZEROS)
		memset(buf, 0, len_bytes);
	else
		unit_pattern(buf, len_bytes, off_bytes, salt);
	return buf;
}

void bed_write(struct bed *bed, uint64_t ino, uint64_t off_bytes, size_t len_bytes, uint64_t salt)
{
	char *buf = pattern(len_bytes, off_bytes, salt);

	expect_eq(fs_write(bed->fs, ino, buf, len_bytes, off_bytes), len_bytes);
	free(buf);
}

void bed_expect(struct bed *bed, uint64_t ino, uint64_t off_bytes, size_t len_bytes, uint64_t salt)
{
	char *want = pattern(len_bytes, off_bytes, salt), *got = bed_buffer(len_bytes);

	expect_eq(fs_read(bed->fs, ino, got, len_bytes, off_bytes), len_bytes);
	expect_ok(memcmp(got, want, len_bytes));
	free(got);
	free(want);
}

void bed_keep_result(struct fs_read *read, ssize_t result)
{
	*(ssize_t *)read->ctx = result;
}

uint64_t bed_fill(struct bed *bed, const char *name)
{
	uint64_t ino = bed_make(bed, FS_ROOT_INO, name, S_IFREG | 0644), off_bytes = 0;
	char *buf = pattern(MIB, 0, 999);
	ssize_t result;

	while ((result = fs_write(bed->fs, ino, buf, MIB, off_bytes)) > 0)
		off_bytes += result;
	expect_eq(result, -ENOSPC);
	free(buf);
	return ino;
}

char *bed_block(struct bed *bed, uint64_t block)
{
	const struct lease_layout *layout = lease_layout(bed->fs);
	struct block_dev *dev = bed->devs[bed->ndevs - 1];
	uint64_t off_bytes = (HEADER_BLOCKS + block) * BLOCK_BYTES;

	if (block >= layout->first_block)
		lease_locate(layout, block, &dev, &off_bytes);
	return container_of(dev, struct memdev, dev)->bytes + off_bytes;
}

char *bed_file_block(struct bed *bed, uint64_t ino, uint64_t file_block)
{
	struct lease *lease;
	char *bytes;

	expect_ok(lease_take(bed->fs, ino, file_block * BLOCK_BYTES, 1, NULL, NULL, &lease));
	expect_eq(lease->nextents, 1);
	bytes = bed_block(bed, lease->extents[0].block);
	lease_put(bed->fs, lease);
	return bytes;
}

char *bed_header(const struct memdev *mem, unsigned copy)
{
	return mem->bytes + (copy == TAIL_COPY ? last_tail_block(&mem->dev)
					       : (uint64_t)copy * HEADER_COPY_BLOCKS) *
				    BLOCK_BYTES;
}

const char *bed_name(uint64_t number)
{
	static _Thread_local char name[32];

	snprintf(name, sizeof(name), "name-%" PRIu64, number);
	return name;
}
