/* races FOLDER NAME ROUNDS: one race between the library and POSIX calls, as tight as it can be.
 * Prints how many times it went wrong. coherence.c mixes them all. */
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util.h"
#include "gpunvme.h"

#define WRITE_BYTES (128 * KIB)
#define FILE_BYTES (2 * MIB)

static char path[4096];
static int fd;
static gnv_file *file;
static uint8_t data[FILE_BYTES], got[FILE_BYTES]; /* no byte of `data` is 0 */
static atomic_uint nwrong;
static atomic_bool stopping;
static struct {
	pthread_t thread;
	void (*step)(void);
} loops[3];
static unsigned nloops;

static void must(bool ok, const char *what)
{
	if (!ok)
		errx(2, "%s failed: %s; %s", what, strerror(errno), gnv_last_error());
}

/* A thread that wakes preempts another, so races happen on one core too. */
static void nap(void)
{
	sleep_ns(NS_PER_US);
}

static void *repeat(void *step)
{
	while (!stopping)
		(*(void (**)(void))step)();
	return NULL;
}

static void start_loop(void (*step)(void))
{
	loops[nloops].step = step;
	must(!pthread_create(&loops[nloops].thread, NULL, repeat, &loops[nloops].step), "a thread");
	nloops++;
}

static void stop_loops(void)
{
	stopping = true;
	while (nloops)
		pthread_join(loops[--nloops].thread, NULL);
	stopping = false;
}

static void write_by_library(const uint8_t *buf, size_t n, off_t off)
{
	must(gnv_pwrite(file, buf, n, off) == (ssize_t)n, "gnv_pwrite");
}

static void expect(const uint8_t *buf, size_t n, off_t off)
{
	nwrong += pread(fd, got, n, off) != (ssize_t)n || memcmp(got, buf, n) != 0;
}

static void write_and_read_back(void)
{
	static unsigned count;
	const uint8_t *buf = data + count++ % 1000;

	must(pwrite(fd, buf, 64, 0) == 64, "pwrite");
	expect(buf, 64, 0);
}

static void read_beside(void)
{
	must(pread(fd, &(char){ 0 }, 1, 1000) >= 0, "pread");
	nap();
}

static void neighbours(unsigned nrounds)
{
	start_loop(write_and_read_back);
	start_loop(read_beside);
	for (unsigned i = 0; i < nrounds; i++)
		write_by_library(data, WRITE_BYTES, 2048);
}

/* Returns whether it met a zero. */
static bool read_the_end(void)
{
	uint8_t buf[3 * 4096];
	ssize_t count = pread(fd, buf, sizeof(buf), MAX(lseek(fd, 0, SEEK_END) - 100, 0));

	nap();
	return count > 0 && memchr(buf, 0, (size_t)count);
}

static void follow(void)
{
	struct stat st;

	fstat(fd, &st);
	read_the_end();
}

static void batch(unsigned nrounds)
{
	start_loop(follow);
	for (unsigned i = 0; i < nrounds; i++) {
		gnv_batch *entries;

		must(!ftruncate(fd, 0) && !gnv_batch_create(&entries), "a new batch");
		for (size_t off = 0, n; off < FILE_BYTES; off += n) {
			n = 100 + (size_t)lrand48() % (lrand48() % 2 ? 100000 : 3000);
			n = MIN(n, FILE_BYTES - off);
			must(!gnv_batch_submit(entries,
					       &(struct gnv_io){ file, data + off, n, (off_t)off,
								 NULL, GNV_WRITE, 0 },
					       1),
			     "gnv_batch_submit");
		}
		must(!gnv_batch_finish(entries), "gnv_batch_finish");
		expect(data, FILE_BYTES, 0);
	}
}

static void follow_without_zeros(void)
{
	nwrong += read_the_end();
}

static void appends(unsigned nrounds)
{
	for (unsigned i = 0; i < nrounds; i++) {
		must(!ftruncate(fd, 0), "ftruncate");
		start_loop(follow_without_zeros);
		for (size_t off = 0; off + 70000 <= FILE_BYTES; off += 70000)
			write_by_library(data + off, 70000, (off_t)off);
		stop_loops();
		expect(data, FILE_BYTES / 70000 * 70000, 0);
	}
}

static void grow_a_little(void)
{
	must(!fallocate(fd, 0, 0, MIN(lseek(fd, 0, SEEK_END) + 1, 4000)), "fallocate");
	nap();
}

static void allocation(unsigned nrounds)
{
	start_loop(grow_a_little);
	start_loop(read_beside);
	for (unsigned i = 0; i < nrounds; i++) {
		must(!ftruncate(fd, 1500), "ftruncate");
		write_by_library(data + i % 1000, WRITE_BYTES, 0);
		expect(data + i % 1000, 4096, 0);
	}
}

static volatile sig_atomic_t grows_by_writing;

/* Lets the daemon finish what it was asked, caches the old last page, and grows the file. */
static void interrupt(int signal)
{
	int saved = errno;

	(void)signal;
	sleep_ns(2 * NS_PER_MS);
	nwrong += pread(fd, &(char){ 0 }, 1, 1000) != 1;
	nwrong += grows_by_writing ? pwrite(fd, data + WRITE_BYTES, 100, WRITE_BYTES) != 100
				   : fallocate(fd, 0, 0, WRITE_BYTES + 100) != 0;
	errno = saved;
}

/* A signal holds an extending write up at any of its steps, while the file grows in another way. */
static void interrupt_writes(unsigned nrounds)
{
	uint64_t took_ns = NS_PER_MS;

	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = interrupt }, NULL);
	for (unsigned i = 0; i < nrounds; i++) {
		uint64_t start_ns;

		must(!ftruncate(fd, 0) && pwrite(fd, data, 1500, 0) == 1500, "starting again");
		start_ns = now_ns();
		if (i % 8)
			ualarm(1 + (useconds_t)((uint64_t)lrand48() % took_ns / NS_PER_US), 0);
		write_by_library(data, WRITE_BYTES, 0);
		ualarm(0, 0);
		if (i % 8 == 0)
			took_ns = MIN(now_ns() - start_ns, NS_PER_S / 2);
		expect(data, WRITE_BYTES, 0);
	}
}

static void interrupt_by_writes(unsigned nrounds)
{
	grows_by_writing = true;
	interrupt_writes(nrounds);
}

static void grow_and_cut(void)
{
	must(!ftruncate(fd, 4000) && !ftruncate(fd, 3000), "ftruncate");
}

/* The bytes that are read stay, but the rest of their block comes and goes. */
static void cuts(unsigned nrounds)
{
	write_by_library(data, 3000, 0);
	start_loop(grow_and_cut);
	for (unsigned i = 0; i < nrounds; i++)
		nwrong += gnv_pread(file, got, 100, 0) != 100 || memcmp(got, data, 100) != 0;
}

static void store_beside(void)
{
	static volatile uint8_t *map;

	map = map ?: mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	must(map != MAP_FAILED, "mmap");
	read_beside();
	map[1000]++;
}

static void stores(unsigned nrounds)
{
	write_by_library(data, FILE_BYTES, 0);
	start_loop(store_beside);
	for (unsigned i = 0; i < nrounds; i++) {
		write_by_library(data + i % 1000, WRITE_BYTES, 2048);
		expect(data + i % 1000, WRITE_BYTES, 2048);
	}
}

static void store_in_a_new_hole(void)
{
	static volatile uint8_t *map;

	map = map ?: mmap(NULL, WRITE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	must(map != MAP_FAILED && !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 4096,
					     WRITE_BYTES - 4096),
	     "punching");
	for (size_t off = 4096; off < WRITE_BYTES; off += 4096) {
		nap();
		map[off] = 1;
	}
}

/* ext4 fails a read by O_DIRECT that meets a block which a store has only just reserved. */
static void holes(unsigned nrounds)
{
	write_by_library(data, WRITE_BYTES, 0);
	start_loop(store_in_a_new_hole);
	for (unsigned i = 0; i < nrounds; i++)
		nwrong += gnv_pread(file, got, WRITE_BYTES, 0) != WRITE_BYTES ||
			  memcmp(got, data, 4096) != 0;
}

/* Two processes share a handle, and a range. */
static void twins(unsigned nrounds)
{
	pid_t child = fork();
	int status = 0;

	for (unsigned i = 0; i < nrounds; i++) {
		write_by_library(data + !child, WRITE_BYTES, 100);
		must(gnv_pread(file, got, WRITE_BYTES, 100) == WRITE_BYTES, "gnv_pread");
		nwrong += memcmp(got, data, WRITE_BYTES) != 0 &&
			  memcmp(got, data + 1, WRITE_BYTES) != 0;
	}
	if (!child)
		_exit(nwrong > 0);
	waitpid(child, &status, 0);
	nwrong += status != 0;
}

static void set_lock(short type)
{
	must(!fcntl(fd, F_SETLK, &(struct flock){ .l_type = type }), "F_SETLK");
}

static void expect_lock(void)
{
	struct flock lock = { .l_type = F_WRLCK };

	nwrong += fcntl(fd, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK;
	set_lock(F_UNLCK);
}

static void read_by_library(void)
{
	must(gnv_pread(file, &(char){ 0 }, 1, FILE_BYTES) == 0, "gnv_pread");
}

static void locks(unsigned nrounds)
{
	start_loop(read_by_library);
	start_loop(read_by_library);
	for (unsigned i = 0; i < nrounds; i++) {
		nap();
		set_lock(F_WRLCK);
		nap();
		expect_lock();
	}
}

/* A lock is taken after gnv_close(), while a batch still holds the file. */
static void late_close(unsigned nrounds)
{
	struct gnv_io ios[200];
	gnv_batch *entries;

	for (unsigned i = 0; i < nrounds; i++) {
		must(!gnv_batch_create(&entries), "gnv_batch_create");
		for (size_t j = 0; j < ARRAY_SIZE(ios); j++)
			ios[j] = (struct gnv_io){ file, data + i + j * 5000, 5000, (off_t)j * 5000,
						  NULL, GNV_WRITE,           0 };
		must(!gnv_batch_submit(entries, ios, ARRAY_SIZE(ios)), "gnv_batch_submit");
		gnv_close(file);
		set_lock(F_WRLCK);
		must(!gnv_batch_finish(entries) && !gnv_open(path, O_RDWR, 0, &file), "reopening");
		expect_lock();
		expect(data + i, ARRAY_SIZE(ios) * 5000, 0);
	}
}

/* Each child uses, and closes, a handle from gnv_fdopen(). It has either lost the descriptor, or as
 * another user may not open the file. */
static void inherited(unsigned nrounds)
{
	int lent = dup(fd), status = 0;

	must(!gnv_fdopen(lent, 0, &file), "gnv_fdopen");
	for (unsigned i = 0; i < nrounds; i++) {
		if (!fork()) {
			must(!(i % 2 && !getuid() ? setuid(65534) : close(lent)), "setting up");
			set_lock(F_WRLCK);
			write_by_library(data + i, WRITE_BYTES, 10);
			gnv_close(file);
			expect_lock();
			_exit(nwrong > 0);
		}
		wait(&status);
		nwrong += status != 0;
		expect(data + i, WRITE_BYTES, 10);
	}
}

#define NPLACES 5000 /* more than one request has room for */

/* Three of them are stamped, each in a lease of its own. */
static off_t place(size_t index)
{
	return (off_t)(index / 2000 * GIB + index % 2000 * 8);
}

static void stamp_places(void)
{
	static uint64_t number;
	struct gnv_segment segments[3];
	ssize_t result;

	number++;
	for (size_t i = 0; i < 3; i++)
		segments[i] =
			(struct gnv_segment){ 0, 0, place(i * 2000), sizeof(number), &number };
	must(!gnv_scatter(&(struct gnv_scatter_list){ sizeof(struct gnv_scatter_list), GNV_WRITE,
						      &file, 1, segments, 3, &result }),
	     "gnv_scatter");
}

/* One call reads one version, though it needs several leases and they keep going stale. */
static void versions(unsigned nrounds)
{
	static struct gnv_range ranges[NPLACES];
	static uint64_t numbers[NPLACES];

	stamp_places();
	start_loop(stamp_places);
	for (unsigned round = 0; round < nrounds; round++) {
		size_t count = round % 100 ? 3 : NPLACES, step = count == 3 ? 2000 : 1;

		for (size_t i = 0; i < count; i++)
			ranges[i] = (struct gnv_range){ &numbers[i * step], 8, place(i * step), 0 };
		must(!gnv_pread_ranges(file, ranges, count), "gnv_pread_ranges");
		nwrong += !numbers[0] || numbers[0] != numbers[2000] || numbers[0] != numbers[4000];
	}
}

static uint64_t count_leases(void)
{
	struct gnv_volume_stats stats = { .size = sizeof(stats) };

	must(!gnv_get_volume_stats(file, &stats), "gnv_get_volume_stats");
	return stats.leases;
}

static void read_places(gnv_file *by)
{
	for (size_t i = 0; i < 3; i++)
		must(gnv_pread(by, got, 8, place(i * 2000)) == 8, "gnv_pread");
}

/* No race: handles share leases, and a write takes only the one that it touches. */
static void sharing(unsigned nrounds)
{
	gnv_file *other;

	stamp_places();
	must(!gnv_open(path, O_RDONLY, 0, &other), path);
	for (unsigned round = 0; round < nrounds; round++) {
		uint64_t until_ns = now_ns() + 30 * NS_PER_S;

		read_places(file);
		read_places(other);
		nwrong += count_leases() != 3;
		must(pwrite(fd, data, 8, place(round % 3 * 2000)) == 8, "pwrite");
		while (count_leases() > 2 && now_ns() < until_ns)
			nap();
		nwrong += count_leases() != 2;
	}
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(unsigned nrounds);
	} races[] = {
		{ "neighbours", neighbours },
		{ "batch", batch },
		{ "appends", appends },
		{ "allocation", allocation },
		{ "twins", twins },
		{ "versions", versions },
		{ "sharing", sharing },
		{ "locks", locks },
		{ "late_close", late_close },
		{ "inherited", inherited },
		{ "cuts", cuts },
		{ "stores", stores },
		{ "holes", holes },
		{ "late_allocation", interrupt_writes },
		{ "late_append", interrupt_by_writes },
	};

	for (size_t i = 0; i < sizeof(data); i++)
		data[i] = (uint8_t)(1 + lrand48() % 255);
	for (size_t i = 0; argc == 4 && i < ARRAY_SIZE(races); i++) {
		if (strcmp(argv[2], races[i].name) != 0)
			continue;
		snprintf(path, sizeof(path), "%s/%s", argv[1], argv[2]);
		fd = open(path, O_RDWR | O_CREAT | O_TRUNC, 0600);
		must(fd >= 0 && !gnv_open(path, O_RDWR, 0, &file), path);
		races[i].run((unsigned)strtoul(argv[3], NULL, 0));
		stop_loops();
		printf("%s: %u wrong\n", gnv_path_name(file), nwrong);
		return nwrong > 0;
	}
	errx(2, "usage: races FOLDER NAME ROUNDS");
}
