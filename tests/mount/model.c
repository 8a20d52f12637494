/* Runs seeded random operations on a few files, and compares every result with a copy in memory.
 *
 * usage: model DIR SEED NOPERATIONS [REMOUNT_EVERY]
 *
 * For a remount it closes its files, prints "remount", and waits for a line on standard input. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/unit/unit.h"

#define BLOCK 4096
#define MAX_FILE_BYTES (6 * MIB)
#define NFILES 4

struct file {
	char path[PATH_MAX];
	int fd;
	int direct_fd; /* O_DIRECT, so that reads reach the daemon */
	size_t limit_bytes;
	size_t size_bytes;
	char *bytes; /* zeros past the size */
};

struct model {
	struct file files[NFILES];
	uint64_t seed, random, step;
	char *buf;

	/* The operation in progress. */
	const char *name;
	struct file *file;
	size_t off, len;
};

__attribute__((format(printf, 2, 3), noreturn)) static void die(const struct model *model,
								const char *format, ...)
{
	va_list args;

	fprintf(stderr,
		"seed %" PRIu64 ", step %" PRIu64 ": %s of %zu bytes at %zu in %s: ", model->seed,
		model->step, model->name, model->len, model->off, model->file->path);
	va_start(args, format);
	vfprintf(stderr, format, args);
	va_end(args);
	fputc('\n', stderr);
	exit(EXIT_FAILURE);
}

static void expect(const struct model *model, const char *call, int64_t got, int64_t wanted)
{
	if (got != wanted)
		die(model, "%s gave %" PRId64 ", not %" PRId64 " (%s)", call, got, wanted,
		    got < 0 ? strerror(errno) : "no error");
}

static void compare(const struct model *model, const char *got, size_t off, size_t len)
{
	const char *wanted = model->file->bytes + off;

	if (memcmp(got, wanted, len) == 0)
		return;
	for (size_t i = 0;; i++)
		if (got[i] != wanted[i])
			die(model, "byte %zu is %#hhx, not %#hhx", off + i, got[i], wanted[i]);
}

static size_t pick(struct model *model, size_t bound)
{
	return unit_random(&model->random) % bound;
}

static size_t bytes_before_end(const struct file *file, size_t off, size_t len)
{
	return off < file->size_bytes ? MIN(len, file->size_bytes - off) : 0;
}

static void extend(struct file *file, size_t end)
{
	file->size_bytes = MAX(file->size_bytes, end);
}

static void read_through(struct model *model, int fd, size_t off, size_t len)
{
	size_t count = bytes_before_end(model->file, off, len);

	expect(model, "pread", pread(fd, model->buf, len, (off_t)off), (int64_t)count);
	compare(model, model->buf, off, count);
}

static void write_through(struct model *model, int fd)
{
	char *data = model->file->bytes + model->off;

	unit_pattern(data, model->len, model->off, model->step);
	expect(model, "pwrite", pwrite(fd, data, model->len, (off_t)model->off),
	       (int64_t)model->len);
	extend(model->file, model->off + model->len);
}

static void op_read(struct model *model)
{
	read_through(model, model->file->fd, model->off, model->len);
}

static void op_read_direct(struct model *model)
{
	read_through(model, model->file->direct_fd, model->off, model->len);
}

/* Long enough to start the daemon's read-ahead, which later changes must then spoil. */
static void op_scan(struct model *model)
{
	size_t step = 64 * KIB + model->len % (256 * KIB);
	size_t end = MIN(model->off + 2 * MIB, model->file->size_bytes);

	for (size_t off = model->off; off < end; off += step)
		read_through(model, model->file->direct_fd, off, step);
}

static void op_write(struct model *model)
{
	write_through(model, model->file->fd);
}

static void op_write_direct(struct model *model)
{
	write_through(model, model->file->direct_fd);
}

static void op_append(struct model *model)
{
	model->off = MIN(model->file->size_bytes, model->file->limit_bytes - model->len);
	write_through(model, model->file->fd);
}

static void through_mapping(struct model *model, bool store)
{
	struct file *file = model->file;
	size_t len = bytes_before_end(file, model->off, model->len);
	size_t skip = model->off % (size_t)getpagesize();
	char *map;

	if (!len)
		return;
	map = mmap(NULL, skip + len, PROT_READ | PROT_WRITE, MAP_SHARED, file->fd,
		   (off_t)(model->off - skip));
	if (map == MAP_FAILED)
		die(model, "mmap: %s", strerror(errno));
	if (store) {
		unit_pattern(file->bytes + model->off, len, model->off, model->step);
		memcpy(map + skip, file->bytes + model->off, len);
	} else {
		/* To the block's end: what lies past the end of the file must be zeros. */
		compare(model, map + skip, model->off, round_up(skip + len, BLOCK) - skip);
	}
	expect(model, "munmap", munmap(map, skip + len), 0);
}

static void op_map_read(struct model *model)
{
	through_mapping(model, false);
}

static void op_map_write(struct model *model)
{
	through_mapping(model, true);
}

static void op_truncate(struct model *model)
{
	struct file *file = model->file;

	expect(model, "ftruncate", ftruncate(file->fd, (off_t)model->off), 0);
	memset(file->bytes + model->off, 0, bytes_before_end(file, model->off, SIZE_MAX));
	file->size_bytes = model->off;
}

static void op_fallocate(struct model *model)
{
	static const int modes[] = {
		0,
		FALLOC_FL_KEEP_SIZE,
		FALLOC_FL_ZERO_RANGE,
		FALLOC_FL_ZERO_RANGE | FALLOC_FL_KEEP_SIZE,
		FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
		FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
	};
	int mode = modes[pick(model, ARRAY_SIZE(modes))];

	expect(model, "fallocate",
	       fallocate(model->file->fd, mode, (off_t)model->off, (off_t)model->len), 0);
	if (mode & (FALLOC_FL_ZERO_RANGE | FALLOC_FL_PUNCH_HOLE))
		memset(model->file->bytes + model->off, 0, model->len);
	if (!(mode & FALLOC_FL_KEEP_SIZE))
		extend(model->file, model->off + model->len);
}

static void op_copy(struct model *model)
{
	size_t index = (size_t)(model->file - model->files);
	const struct file *source = &model->files[(index + 1 + pick(model, NFILES - 1)) % NFILES];
	off_t from = (off_t)pick(model, source->size_bytes + 1), to = (off_t)model->off;
	size_t count = bytes_before_end(source, (size_t)from, model->len);

	memcpy(model->file->bytes + to, source->bytes + from, count);
	expect(model, "copy_file_range",
	       copy_file_range(source->fd, &from, model->file->fd, &to, model->len, 0),
	       (int64_t)count);
	if (count)
		extend(model->file, model->off + count);
}

/* Where the holes are is the file system's choice, but what it skips must be zeros. */
static void op_seek(struct model *model)
{
	off_t data = lseek(model->file->fd, (off_t)model->off, SEEK_DATA);
	size_t hole_bytes = bytes_before_end(model->file, model->off, SIZE_MAX);

	if (data < 0)
		expect(model, "errno of lseek", errno, ENXIO);
	else if ((size_t)data - model->off < hole_bytes)
		hole_bytes = (size_t)data - model->off;
	else
		die(model, "SEEK_DATA gave %jd", (intmax_t)data);
	memset(model->buf, 0, hole_bytes);
	compare(model, model->buf, model->off, hole_bytes);
}

static void op_drop_cache(struct model *model)
{
	expect(model, "posix_fadvise", posix_fadvise(model->file->fd, 0, 0, POSIX_FADV_DONTNEED),
	       0);
}

static void op_fsync(struct model *model)
{
	expect(model, "fsync", fsync(model->file->fd), 0);
}

static const struct {
	const char *name;
	void (*run)(struct model *model);
	unsigned percent;
} operations[] = {
	{ "read", op_read, 12 },
	{ "direct read", op_read_direct, 12 },
	{ "scan", op_scan, 2 },
	{ "write", op_write, 18 },
	{ "direct write", op_write_direct, 8 },
	{ "append", op_append, 8 },
	{ "mapped read", op_map_read, 7 },
	{ "mapped write", op_map_write, 8 },
	{ "truncate", op_truncate, 4 },
	{ "fallocate", op_fallocate, 9 },
	{ "copy", op_copy, 4 },
	{ "seek", op_seek, 3 },
	{ "drop cache", op_drop_cache, 4 },
	{ "fsync", op_fsync, 1 },
};

/* Mostly short, sometimes long, and a quarter in whole blocks. */
static void pick_range(struct model *model)
{
	size_t limit = model->file->limit_bytes;
	size_t scale = pick(model, 50) ? (size_t)64 << pick(model, 12) : 2 * MIB;

	model->off = pick(model, limit);
	model->len = 1 + pick(model, scale);
	if (pick(model, 4) == 0) {
		model->off = round_down(model->off, BLOCK);
		model->len = round_up(model->len, BLOCK);
	}
	model->len = MIN(model->len, limit - model->off);
}

static void check_size(const struct model *model)
{
	struct stat st;

	expect(model, "fstat", fstat(model->file->fd, &st), 0);
	expect(model, "st_size", st.st_size, (int64_t)model->file->size_bytes);
}

static void step(struct model *model)
{
	size_t roll = pick(model, 100), i = 0;

	while (roll >= operations[i].percent)
		roll -= operations[i++].percent;
	model->name = operations[i].name;
	model->file = &model->files[pick(model, NFILES)];
	pick_range(model);
	operations[i].run(model);
	check_size(model);
}

static void check_files(struct model *model)
{
	model->name = "a full check";
	for (model->file = model->files; model->file < model->files + NFILES; model->file++) {
		check_size(model);
		read_through(model, model->file->direct_fd, 0, MAX_FILE_BYTES);
		read_through(model, model->file->fd, 0, MAX_FILE_BYTES);
	}
}

static void open_files(struct model *model, int flags)
{
	model->name = "open";
	for (model->file = model->files; model->file < model->files + NFILES; model->file++) {
		model->file->fd = open(model->file->path, O_RDWR | flags, 0644);
		model->file->direct_fd = open(model->file->path, O_RDWR | O_DIRECT);
		if (model->file->fd < 0 || model->file->direct_fd < 0)
			die(model, "%s", strerror(errno));
	}
}

static void remount(struct model *model)
{
	for (size_t i = 0; i < NFILES; i++) {
		close(model->files[i].fd);
		close(model->files[i].direct_fd);
	}
	puts("remount");
	fflush(stdout);
	if (getchar() != '\n')
		die(model, "the remount was not confirmed");
	open_files(model, 0);
	check_files(model);
}

int main(int argc, char **argv)
{
	static const size_t limits[NFILES] = { 20 * KIB, 256 * KIB, MIB, MAX_FILE_BYTES };
	static _Alignas(BLOCK) char bytes[NFILES + 1][MAX_FILE_BYTES];
	static struct model model = { .buf = bytes[NFILES] };
	uint64_t nsteps, remount_every;

	if (argc < 4 || argc > 5) {
		fputs("usage: model DIR SEED NOPERATIONS [REMOUNT_EVERY]\n", stderr);
		return 2;
	}
	model.random = model.seed = strtoull(argv[2], NULL, 0);
	nsteps = strtoull(argv[3], NULL, 0);
	remount_every = argc == 5 ? strtoull(argv[4], NULL, 0) : 0;
	for (size_t i = 0; i < NFILES; i++) {
		snprintf(model.files[i].path, PATH_MAX, "%s/model-%" PRIu64 "-%zu", argv[1],
			 model.seed, i);
		model.files[i].limit_bytes = limits[i];
		model.files[i].bytes = bytes[i];
	}
	open_files(&model, O_CREAT | O_TRUNC);
	for (model.step = 1; model.step <= nsteps; model.step++) {
		step(&model);
		if (remount_every && model.step % remount_every == 0)
			remount(&model);
	}
	check_files(&model);
	printf("%" PRIu64 " operations agree\n", nsteps);
	return 0;
}
