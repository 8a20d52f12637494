/* A volume on in-memory devices, and shorthand for tests of it. Every helper asserts success. */
#ifndef TESTS_UNIT_FS_BED_H
#define TESTS_UNIT_FS_BED_H

#include "fs/core/state.h"
#include "tests/unit/fs_memdev.h"
#include "tests/unit/keys.h"
#include "tests/unit/unit.h"

/* Check's own assertions make a system call even when they hold, which is too slow for loops. */
#define expect_eq(got, want)                                                                       \
	do {                                                                                       \
		int64_t got_ = (int64_t)(got), want_ = (int64_t)(want);                            \
		if (got_ != want_)                                                                 \
			ck_abort_msg("%s is %lld, not %lld", #got, (long long)got_,                \
				     (long long)want_);                                            \
	} while (0)
#define expect_ok(call) expect_eq(call, 0)
#define expect(condition) expect_eq(!!(condition), 1)

void expect_text(const char *text, const char *words);

struct bed_shape {
	uint64_t member_bytes;
	unsigned nmembers; /* 0 for 1 */
	uint64_t stripe_bytes;
	uint64_t meta_bytes;      /* 0 for no metadata device */
	uint64_t cache_bytes;     /* 0 for the smallest */
	const struct fs_key *key; /* NULL for keys_for_volume() */
};

struct bed {
	struct fs *fs;
	struct fs_options options; /* with a timer so slow that it never fires */
	unsigned ndevs;
	struct memdev *mems[FS_MAX_DEVICES]; /* "m0", "m1", ..., then "meta" */
	struct block_dev *devs[FS_MAX_DEVICES];
	char log[4096]; /* the first lines */
};

/* Formats and opens. Each device has room to grow by 4 GiB. */
struct bed *bed_create(struct bed_shape shape);
struct bed *bed_simple(uint64_t size_bytes);

/* bed_finish() closes the volume if it is open, audits it, and destroys it. */
void bed_finish(struct bed *bed);
void bed_destroy(struct bed *bed);

void bed_open(struct bed *bed);
void bed_close(struct bed *bed);

/* Closes, audits and opens. */
void bed_remount(struct bed *bed);

/* Frees the volume with no commit, and undoes what the devices that keep undo had not flushed. */
void bed_crash(struct bed *bed);

/* Commits, and finishes all reclaiming and discarding. */
void bed_settle(struct bed *bed);

/* Checks every invariant of the closed volume's last commit. */
void bed_audit(struct bed *bed);

/* These leave no reference. */
uint64_t bed_make(struct bed *bed, uint64_t dir, const char *name, mode_t mode);
uint64_t bed_file(struct bed *bed, const char *name, uint64_t size_bytes, uint64_t salt);
uint64_t bed_find(struct bed *bed, uint64_t dir, const char *name); /* 0 if there is none */

struct stat bed_stat(struct bed *bed, uint64_t ino);
uint64_t bed_free_blocks(struct bed *bed);
uint64_t bed_count_extents(struct bed *bed, uint64_t ino);
uint64_t bed_nchanges(const struct bed *bed); /* memdev_nchanges() of all its devices */
int bed_truncate(struct bed *bed, uint64_t ino, uint64_t size_bytes);

/* Write and compare unit_pattern(). The salt BED_ZEROS stands for zeros. */
#define BED_ZEROS 0
void bed_write(struct bed *bed, uint64_t ino, uint64_t off_bytes, size_t len_bytes, uint64_t salt);
void bed_expect(struct bed *bed, uint64_t ino, uint64_t off_bytes, size_t len_bytes, uint64_t salt);

/* A `done` for a read whose `ctx` points to an ssize_t. */
void bed_keep_result(struct fs_read *read, ssize_t result);

/* Appends to a new file until the volume is full. */
uint64_t bed_fill(struct bed *bed, const char *name);

/* Where a volume block's bytes are, and where a file's are. The volume is open. */
char *bed_block(struct bed *bed, uint64_t block);
char *bed_file_block(struct bed *bed, uint64_t ino, uint64_t file_block);

/* Where a copy of a device's header is, while the tail is at its end. */
char *bed_header(const struct memdev *mem, unsigned copy);

/* Aligned, and never NULL. */
char *bed_buffer(size_t len_bytes);

/* "name-N", until the thread's next call. */
const char *bed_name(uint64_t number);

#endif
