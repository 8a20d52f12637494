/* One timed run of POSIX calls on any file system, for rows_mount.py. It prints bytes or operations
 * a second. The bytes are made before the timing, and compared after it.
 *
 *   mount_work WORK PATH COUNT SEED
 *
 * COUNT is in the work's own units. "check-file" and "check-files" read back what a work wrote. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/perf_mark.h"
#include "common/util.h"
#include "tests/unit/unit.h"

#define BLOCK (4 * KIB)
#define DEPTH 64
#define READ_SALT 0 /* the seed with which the file that is read was written */

struct job {
	const char *path;
	uint64_t count;
	uint64_t seed;
	char *buf;
	uint64_t *offsets; /* of each block that a random read put in `buf` */
};

static int open_or_exit(int dir, const char *path, int oflags)
{
	int fd = openat(dir, path, oflags, 0600);

	if (fd < 0)
		err(1, "%s", path);
	return fd;
}

static void expect(const struct job *job, ssize_t result, size_t want)
{
	if (result < 0)
		err(1, "%s", job->path);
	if ((size_t)result != want)
		errx(1, "%s: moved %zd bytes of %zu", job->path, result, want);
}

/* Every work takes its units from `buf`, or puts them there, one after another. */
static void write_units(const struct job *job, size_t unit_bytes, bool sync_each)
{
	int fd = open_or_exit(AT_FDCWD, job->path,
			      O_WRONLY | O_CREAT | O_EXCL | (sync_each ? O_APPEND : 0));

	for (uint64_t i = 0; i < job->count; i++) {
		expect(job, write(fd, job->buf + i * unit_bytes, unit_bytes), unit_bytes);
		if (sync_each || i + 1 == job->count)
			expect(job, fsync(fd), 0);
	}
	close(fd);
}

static void write_in_order(struct job *job)
{
	write_units(job, MIB, false);
}

static void append(struct job *job)
{
	write_units(job, BLOCK, true);
}

static void read_units(const struct job *job, size_t unit_bytes)
{
	int fd = open_or_exit(AT_FDCWD, job->path, O_RDONLY);

	for (uint64_t i = 0; i < job->count; i++)
		expect(job, read(fd, job->buf + i * unit_bytes, unit_bytes), unit_bytes);
	close(fd);
}

static void read_in_order(struct job *job)
{
	read_units(job, MIB);
}

static void read_back(struct job *job)
{
	read_units(job, BLOCK);
}

static int open_for_random(struct job *job)
{
	int fd = open_or_exit(AT_FDCWD, job->path, O_RDONLY | O_DIRECT);
	uint64_t nblocks = (uint64_t)lseek(fd, 0, SEEK_END) / BLOCK, state = job->seed;

	job->offsets = malloc(job->count * sizeof(*job->offsets));
	if (!job->offsets || !nblocks)
		errx(1, "%s: the file is empty, or memory is short", job->path);
	for (uint64_t i = 0; i < job->count; i++)
		job->offsets[i] = unit_random(&state) % nblocks * BLOCK;
	return fd;
}

static void read_one_by_one(struct job *job)
{
	int fd = open_for_random(job);

	for (uint64_t i = 0; i < job->count; i++)
		expect(job, pread(fd, job->buf + i * BLOCK, BLOCK, (off_t)job->offsets[i]), BLOCK);
	close(fd);
}

static void read_deep(struct job *job)
{
	int fd = open_for_random(job);
	uint64_t nsent = 0, ndone = 0;
	struct io_uring_cqe *cqe;
	struct io_uring ring;

	errno = -io_uring_queue_init(DEPTH, &ring, 0);
	if (errno)
		err(1, "io_uring");
	while (ndone < job->count) {
		for (; nsent < MIN(job->count, ndone + DEPTH); nsent++)
			io_uring_prep_read(io_uring_get_sqe(&ring), fd, job->buf + nsent * BLOCK,
					   BLOCK, job->offsets[nsent]);
		io_uring_submit_and_wait(&ring, 1);
		for (; !io_uring_peek_cqe(&ring, &cqe); ndone++) {
			errno = -cqe->res;
			expect(job, cqe->res, BLOCK);
			io_uring_cqe_seen(&ring, cqe);
		}
	}
	io_uring_queue_exit(&ring);
	close(fd);
}

static int open_numbered(int dir, uint64_t number, int oflags)
{
	char name[32];

	snprintf(name, sizeof(name), "file%llu", (unsigned long long)number);
	return open_or_exit(dir, name, oflags);
}

/* syncfs() makes all of ext4 durable. FUSE does not pass it on, but its fsync() does as much. */
static void create_files(struct job *job)
{
	int dir = open_or_exit(AT_FDCWD, job->path, O_RDONLY | O_DIRECTORY);

	for (uint64_t i = 0; i < job->count; i++) {
		int fd = open_numbered(dir, i, O_WRONLY | O_CREAT | O_EXCL);

		expect(job, write(fd, job->buf + i * BLOCK, BLOCK), BLOCK);
		if (i + 1 == job->count)
			expect(job, syncfs(fd) ?: fsync(fd), 0);
		close(fd);
	}
	close(dir);
}

static void read_files(struct job *job)
{
	int dir = open_or_exit(AT_FDCWD, job->path, O_RDONLY | O_DIRECTORY);

	for (uint64_t i = 0; i < job->count; i++) {
		int fd = open_numbered(dir, i, O_RDONLY);

		expect(job, read(fd, job->buf + i * BLOCK, BLOCK), BLOCK);
		close(fd);
	}
	close(dir);
}

static const struct work {
	const char *name;
	void (*run)(struct job *job);
	size_t unit_bytes; /* works in MiB give bytes a second, and the others units */
	enum {
		WRITES,
		READS,
		READS_BACK
	} kind;
} works[] = {
	{ "write", write_in_order, MIB, WRITES },
	{ "append", append, BLOCK, WRITES },
	{ "create", create_files, BLOCK, WRITES },
	{ "read", read_in_order, MIB, READS },
	{ "random", read_one_by_one, BLOCK, READS },
	{ "random-deep", read_deep, BLOCK, READS },
	{ "check-file", read_back, BLOCK, READS_BACK },
	{ "check-files", read_files, BLOCK, READS_BACK },
};

static void verify(const struct job *job, size_t len_bytes, uint64_t salt)
{
	char want[BLOCK];

	for (size_t at = 0; at < len_bytes; at += BLOCK) {
		uint64_t off_bytes = job->offsets ? job->offsets[at / BLOCK] : at;

		unit_pattern(want, BLOCK, off_bytes, salt);
		if (memcmp(job->buf + at, want, BLOCK) != 0)
			errx(1, "%s: wrong bytes at %llu", job->path,
			     (unsigned long long)off_bytes);
	}
}

static double run(const struct work *work, struct job *job)
{
	size_t len_bytes = job->count * work->unit_bytes;
	uint64_t elapsed_ns;

	job->buf = aligned_alloc(2 * MIB, round_up(len_bytes, 2 * MIB));
	if (!job->buf)
		err(1, "memory");
	madvise(job->buf, len_bytes, MADV_HUGEPAGE);
	if (work->kind == WRITES)
		unit_pattern(job->buf, len_bytes, 0, job->seed);
	else
		memset(job->buf, 1, len_bytes);
	perf_mark(true);
	elapsed_ns = now_ns();
	work->run(job);
	elapsed_ns = now_ns() - elapsed_ns;
	perf_mark(false);
	if (work->kind != WRITES)
		verify(job, len_bytes, work->kind == READS ? READ_SALT : job->seed);
	free(job->offsets);
	free(job->buf);
	return (double)(work->unit_bytes == MIB ? len_bytes : job->count) * 1e9 /
	       (double)elapsed_ns;
}

int main(int argc, char **argv)
{
	for (size_t i = 0; argc == 5 && i < ARRAY_SIZE(works); i++) {
		struct job job = { .path = argv[2],
				   .count = strtoull(argv[3], NULL, 10),
				   .seed = strtoull(argv[4], NULL, 10) };

		if (strcmp(argv[1], works[i].name) == 0)
			return printf("%.1f\n", run(&works[i], &job)) < 0;
	}
	errx(2, "usage: mount_work WORK PATH COUNT SEED");
}
