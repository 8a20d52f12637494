/* Hostile images. Nothing may crash, hang or leak. Beyond that, a volume that fsck calls clean must
 * work and stay clean, and so must one that it has repaired. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/core/names/acl.h"
#include "mkfs/fsck/fsck.h"
#include "tests/fuzz/image.h"
#include "tests/unit/sample.h"

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t len_bytes);

static struct diag last_line;

static void keep_line(void *ctx, const char *line)
{
	(void)ctx;
	diag_format(&last_line, "%s", line);
	if (getenv("FUZZ_VERBOSE"))
		puts(line);
}

static void require(bool condition, const char *what)
{
	if (condition)
		return;
	fprintf(stderr, "fuzz_image: %s (%s)\n", what, last_line.text);
	abort();
}

/* Returns how many problems are left, not counting damaged file data unless `data`, or -errno. */
static int64_t run_fsck(struct rig *rig, bool repair, bool data)
{
	struct fsck_options options = { .repair = repair, .data = true, .say = keep_line };
	struct fsck_result result;
	int err = fsck_run(rig->devs, rig->ndevs, &options, &result, &last_line);

	return err ?: (int64_t)(result.nleft - (data ? 0 : result.ndamaged_files));
}

static void read_all(struct fs *fs, bool sound)
{
	struct fs_scrub scrub = { 0 };
	char *listing = sample_list(fs, true), path[100];

	require(!sound || !strstr(listing, SAMPLE_ERROR "Input/output error\n"),
		"a clean volume can't be read");
	free(listing);
	while (!scrub.done)
		require(fs_scrub_step(fs, &scrub) >= 0, "a scrub failed");
	require(!sound || !scrub.ndamaged, "a clean volume fails a scrub");
	for (uint64_t ino = FS_ROOT_INO; ino <= SAMPLE_MANY; ino++) {
		struct lease *lease;

		fs_inode_path(fs, ino, path, sizeof(path));
		if (!lease_take(fs, ino, 0, UINT64_MAX, NULL, NULL, &lease))
			lease_put(fs, lease);
	}
}

/* The image decides which of these can succeed. */
static void change_all(struct fs *fs)
{
	_Alignas(BLOCK_BYTES) static const char data[64 * BLOCK_BYTES] = "data";

	fs_write(fs, SAMPLE_FILE, data, 9000, 100);
	fs_write(fs, SAMPLE_SPARSE, data, sizeof(data), MIB);
	fs_fallocate(fs, SAMPLE_SPARSE, FALLOC_FL_ZERO_RANGE, 50, 20000);
	fs_setattr(fs, SAMPLE_SPARSE, &(struct stat){ .st_size = MIB + 1 }, FS_SET_SIZE, NULL);
	fs_setxattr(fs, SAMPLE_XATTRS, "user.long", data, 5000, 0);
	fs_removexattr(fs, SAMPLE_DIR, "user.short");
	sample_set_acl(fs, SAMPLE_XATTRS, ACL_ACCESS_NAME, 0640, 1000);
	sample_set_acl(fs, SAMPLE_MANY, ACL_DEFAULT_NAME, 0750, 1000);
	fs_create(fs, SAMPLE_MANY, "new", &(struct fs_new){ .mode = S_IFDIR }, NULL);
	fs_link(fs, SAMPLE_FILE, SAMPLE_MANY, "linked", NULL);
	fs_rename(fs, SAMPLE_DIR, "sub", SAMPLE_MANY, "moved", 0);
	fs_rename(fs, FS_ROOT_INO, "fifo", FS_ROOT_INO, "symlink", 0);
	fs_sync(fs);
	fs_unlink(fs, SAMPLE_SUB, "other");
	fs_unlink(fs, FS_ROOT_INO, "xattrs");
	fs_rmdir(fs, SAMPLE_MANY, "moved");
}

static void use(struct rig *rig, bool sound)
{
	struct fs_options options = { .cache_bytes = FS_MIN_CACHE_BYTES };
	struct fs *fs;
	int err = fs_open(rig->devs, rig->ndevs, &options, &fs, &last_line);

	require(!sound || !err || err == -EOPNOTSUPP, "a clean volume does not open");
	options.read_only = true;
	if (err && fs_open(rig->devs, rig->ndevs, &options, &fs, NULL))
		return;
	read_all(fs, sound);
	change_all(fs);
	err = fs_close(fs);
	require(!sound || !err, "a clean volume does not commit");
	require(!sound || !run_fsck(rig, false, true), "a clean volume did not stay so");
}

static void repair(struct rig *rig)
{
	int64_t left = run_fsck(rig, true, false);

	if (left == -EOPNOTSUPP || left == -EUCLEAN)
		return;
	require(!left, "the repair failed");
	left = run_fsck(rig, false, true);
	require(!left || !run_fsck(rig, false, false), "a repaired volume is not clean");
	use(rig, !left);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t len_bytes)
{
	struct rig *rig = image_from_input(input, len_bytes);
	int64_t nproblems = run_fsck(rig, false, true);

	use(rig, !nproblems);
	rig_destroy(rig);
	if (nproblems > 0) {
		rig = image_from_input(input, len_bytes);
		repair(rig);
		rig_destroy(rig);
	}
	return 0;
}
