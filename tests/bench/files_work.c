/* files_work WORK WAY PATH SEED COUNT BYTES: one timed run on small files, or on one file.
 *
 * WAY is "library", "by-name", or a count of threads that use O_DIRECT. It compares every byte that
 * it reads, off the clock, and prints operations a second.
 *
 *   create, read   COUNT files of BYTES in the folder PATH
 *   overwrite      COUNT pieces of BYTES in the open file PATH, in order; then reads them back
 *   scatter        COUNT writes of a random block, in batches, to the first BYTES of the file PATH
 *   age            the same, to a file that it first fills
 *   pairs          COUNT writes of a random block of the file PATH, each followed by a read of it
 *   stat           COUNT stats of PATH that the kernel's cache may not answer; prints 1 / p99 */
#include <err.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/huge.h"
#include "common/perf_mark.h"
#include "gpunvme.h"
#include "tests/unit/unit.h"

#define BLOCK 4096
#define BATCH_FILES 256
#define MAX_THREADS 64

static const char *way, *path;
static uint64_t seed;
static size_t count, len_bytes;
static bool writing;
static char *memory; /* `len_bytes` for each of `count` */
static int folder;
static atomic_size_t next_file;

static void require(bool ok, const char *what)
{
	if (!ok)
		errx(1, "%s: %s; %m", what, gnv_last_error());
}

static double timed(void (*run)(void))
{
	uint64_t start_ns, took_ns;

	perf_mark(true);
	start_ns = now_ns();
	run();
	took_ns = now_ns() - start_ns;
	perf_mark(false);
	return (double)count * 1e9 / (double)took_ns;
}

static void prepare_memory(void)
{
	memory = memory ?: huge_alloc(round_up(count * len_bytes, HUGE_PAGE_BYTES));
	require(memory, "memory");
	if (writing)
		unit_pattern(memory, count * len_bytes, 0, seed);
	else
		memset(memory, 0, count * len_bytes);
}

static void compare(const char *got, size_t n, uint64_t off)
{
	char want[BLOCK];

	for (size_t at = 0; at < n; at += BLOCK) {
		unit_pattern(want, BLOCK, off + at, seed);
		require(!memcmp(got + at, want, BLOCK), "wrong bytes");
	}
}

static gnv_file *open_file(const char *name, int oflags)
{
	gnv_file *file;

	require(!gnv_open(name, oflags, 0, &file), name);
	return file;
}

static void move(gnv_file *file, int fd, size_t index, off_t off)
{
	char *buf = memory + index * len_bytes;
	ssize_t moved;

	if (file)
		moved = writing ? gnv_pwrite(file, buf, len_bytes, off)
				: gnv_pread(file, buf, len_bytes, off);
	else
		moved = writing ? pwrite(fd, buf, len_bytes, off) : pread(fd, buf, len_bytes, off);
	require(moved == (ssize_t)len_bytes, "a transfer");
}

static void *one_at_a_time(void *by_library)
{
	int oflags = writing ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY;

	for (size_t i; (i = next_file++) < count;) {
		gnv_file *file = NULL;
		char name[32];
		int fd = -1;

		snprintf(name, sizeof(name), "%zu", i);
		if (by_library)
			file = open_file(name, oflags);
		else
			fd = open(name, oflags | O_DIRECT, 0666);
		move(file, fd, i, 0);
		require(!(by_library ? gnv_close(file) : close(fd)), "close");
	}
	return NULL;
}

static void by_name(void)
{
	for (size_t first = 0, n; first < count; first += n) {
		struct gnv_object objects[BATCH_FILES];
		struct iovec iov[BATCH_FILES];
		char names[BATCH_FILES][32];

		n = MIN(count - first, BATCH_FILES);
		for (size_t i = 0; i < n; i++) {
			snprintf(names[i], sizeof(names[i]), "%zu", first + i);
			iov[i] = (struct iovec){ memory + (first + i) * len_bytes, len_bytes };
			objects[i] = (struct gnv_object){ names[i], &iov[i], .niov = 1 };
		}
		require(!(writing ? gnv_write_files : gnv_read_files)(folder, objects, n, 0),
			"a batch");
	}
}

/* What was written is durable before the clock stops. */
static void move_files(void)
{
	pthread_t threads[MAX_THREADS];
	long nthreads = MIN(strtol(way, NULL, 10), MAX_THREADS);

	if (!strcmp(way, "by-name"))
		by_name();
	else if (!nthreads)
		one_at_a_time("by the library");
	for (long i = 0; i < nthreads; i++)
		require(!pthread_create(&threads[i], NULL, one_at_a_time, NULL), "a thread");
	for (long i = 0; i < nthreads; i++)
		pthread_join(threads[i], NULL);
	if (writing) /* a commit or a journal has all that came before it */
		require(!fchmod(folder, 0755) && !fsync(folder), "fsync");
}

/* Makes the session and its queues, which a program does once. */
static void warm_up(void)
{
	static char bytes[MIB];
	gnv_file *file = open_file("warm", O_RDWR | O_CREAT);

	require(!strcmp(gnv_path_name(file), "proxy"), "the path");
	require(gnv_pwrite(file, bytes, MIB, 0) == MIB && !gnv_fsync(file) && !gnv_close(file),
		"warm");
}

static double time_files(void)
{
	double rate;

	folder = open(path, O_RDONLY | O_DIRECTORY);
	require(folder >= 0 && !fchdir(folder), path);
	if (!strtol(way, NULL, 10))
		warm_up();
	prepare_memory();
	rate = timed(move_files);
	if (!writing)
		compare(memory, count * len_bytes, 0);
	return rate;
}

static gnv_file *the_file;
static int the_fd = -1;

static void move_pieces(void)
{
	for (size_t i = 0; i < count; i++)
		move(the_file, the_fd, i, (off_t)(i * len_bytes));
	require(!(the_file ? gnv_fsync(the_file) : fsync(the_fd)), "fsync");
}

static double time_overwrites(void)
{
	double rate;

	if (strtol(way, NULL, 10))
		the_fd = open(path, O_RDWR | O_DIRECT);
	else
		the_file = open_file(path, O_RDWR);
	prepare_memory();
	rate = timed(move_pieces);
	writing = false;
	prepare_memory();
	move_pieces();
	compare(memory, count * len_bytes, 0);
	return rate;
}

static off_t pick_block(uint64_t *state, uint64_t size_bytes)
{
	return (off_t)(unit_random(state) % MAX(size_bytes / BLOCK, 1) * BLOCK);
}

static char filler[64 * MIB];

static void scatter(void)
{
	uint64_t state = seed;

	for (size_t first = 0, n; first < count; first += n) {
		struct gnv_io ios[BATCH_FILES];
		gnv_batch *batch;

		n = MIN(count - first, ARRAY_SIZE(ios));
		for (size_t i = 0; i < n; i++)
			ios[i] = (struct gnv_io){ the_file, filler, BLOCK,
						  pick_block(&state, len_bytes),
						  .direction = GNV_WRITE };
		require(!gnv_batch_create(&batch) && !gnv_batch_submit(batch, ios, n) &&
				!gnv_batch_finish(batch),
			path);
	}
	require(!gnv_fsync(the_file), "fsync");
}

static double time_scatter(void)
{
	the_file = open_file(path, O_RDWR);
	return timed(scatter);
}

static double age(void)
{
	the_file = open_file(path, O_RDWR | O_CREAT | O_TRUNC);
	for (size_t at = 0; at < len_bytes; at += sizeof(filler))
		require(gnv_pwrite(the_file, filler, MIN(sizeof(filler), len_bytes - at),
				   (off_t)at) > 0,
			path);
	return timed(scatter);
}

static void write_and_read(void)
{
	uint64_t state = seed, size_bytes = (uint64_t)gnv_size(the_file);

	for (size_t i = 0; i < count; i++) {
		off_t off = pick_block(&state, size_bytes);

		writing = true;
		move(the_file, -1, i, off);
		memset(memory + i * len_bytes, 0, len_bytes);
		writing = false;
		move(the_file, -1, i, off);
	}
}

static double time_pairs(void)
{
	double rate;

	the_file = open_file(path, O_RDWR);
	require(gnv_pread(the_file, &rate, 1, 0) == 1, path);
	prepare_memory();
	rate = timed(write_and_read);
	compare(memory, count * len_bytes, 0);
	return rate;
}

static int by_value(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) -
	       (*(const uint64_t *)a < *(const uint64_t *)b);
}

static double time_stats(void)
{
	uint64_t *took_ns = calloc(count, sizeof(*took_ns)), p99_ns;
	struct statx st;

	require(took_ns, "memory");
	for (size_t i = 0; i < count; i++, sleep_ns(500 * NS_PER_US)) {
		uint64_t start_ns = now_ns();

		require(!statx(AT_FDCWD, path, AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &st), path);
		took_ns[i] = now_ns() - start_ns;
	}
	qsort(took_ns, count, sizeof(*took_ns), by_value);
	p99_ns = took_ns[count * 99 / 100];
	free(took_ns);
	return 1e9 / (double)p99_ns;
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		double (*run)(void);
	} works[] = { { "create", time_files },
		      { "read", time_files },
		      { "overwrite", time_overwrites },
		      { "scatter", time_scatter },
		      { "age", age },
		      { "pairs", time_pairs },
		      { "stat", time_stats } };

	for (size_t i = 0; argc == 7 && i < ARRAY_SIZE(works); i++) {
		if (strcmp(argv[1], works[i].name) != 0)
			continue;
		writing = strcmp(argv[1], "read");
		way = argv[2];
		path = argv[3];
		seed = strtoull(argv[4], NULL, 0);
		count = strtoull(argv[5], NULL, 0);
		len_bytes = strtoull(argv[6], NULL, 0);
		printf("%f\n", works[i].run());
		return 0;
	}
	errx(2, "usage: files_work WORK WAY PATH SEED COUNT BYTES");
}
