/* One timed run of library reads, for bench.py. It prints the path and the bytes a second.
 *
 *   pread write FILE BYTES           makes the file
 *   pread bulk|random FILE plain|buffer [SEED]
 *
 * The destination is on huge pages. Every byte is compared afterwards, outside the timing. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver/util.h"
#include "gpunvme.h"
#include "tests/unit/unit.h"

#define BLOCK (4 * KIB)
#define DESTINATION_BYTES (256 * MIB)
#define NRANGES (DESTINATION_BYTES / BLOCK)
#define SALT 1

static void require(int ok, const char *what)
{
	if (!ok) {
		fprintf(stderr, "pread: %s (%s)\n", what, gnv_last_error());
		exit(1);
	}
}

static void write_file(const char *path, uint64_t size_bytes)
{
	static char chunk[MIB];
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);

	for (uint64_t off = 0; off < size_bytes; off += MIB) {
		unit_pattern(chunk, MIB, off, SALT);
		require(write(fd, chunk, MIB) == MIB, "cannot write the file");
	}
	require(!fsync(fd) && !posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED),
		"cannot sync the file");
	close(fd);
}

static void verify(const struct gnv_range *range)
{
	char want[BLOCK];

	require(range->result == (ssize_t)range->n, "a read failed");
	for (size_t at = 0; at < range->n; at += BLOCK) {
		unit_pattern(want, BLOCK, (uint64_t)range->off + at, SALT);
		require(!memcmp((char *)range->buf + at, want, BLOCK), "wrong bytes");
	}
}

/* The whole file, a destination's worth to a call. */
static double bulk(gnv_file *file, char *buf)
{
	uint64_t size_bytes = (uint64_t)gnv_size(file), elapsed_ns = 0;

	for (uint64_t off = 0; off < size_bytes; off += DESTINATION_BYTES) {
		struct gnv_range range = { buf, MIN(DESTINATION_BYTES, size_bytes - off),
					   (off_t)off, 0 };

		elapsed_ns -= now_ns();
		range.result = gnv_pread(file, buf, range.n, range.off);
		elapsed_ns += now_ns();
		verify(&range);
	}
	return (double)size_bytes * 1e9 / (double)elapsed_ns;
}

/* One call, which keeps 64 commands in flight. */
static double random_blocks(gnv_file *file, char *buf, uint64_t seed)
{
	static struct gnv_range ranges[NRANGES];
	uint64_t nblocks = (uint64_t)gnv_size(file) / BLOCK, elapsed_ns;

	for (size_t i = 0; i < NRANGES; i++)
		ranges[i] = (struct gnv_range){ buf + i * BLOCK, BLOCK,
						(off_t)(unit_random(&seed) % nblocks * BLOCK), 0 };
	elapsed_ns = -now_ns();
	gnv_pread_ranges(file, ranges, NRANGES);
	elapsed_ns += now_ns();
	for (size_t i = 0; i < NRANGES; i++)
		verify(&ranges[i]);
	return (double)DESTINATION_BYTES * 1e9 / (double)elapsed_ns;
}

int main(int argc, char **argv)
{
	gnv_file *file;
	void *buf;

	require(argc >= 4, "usage: see the top of tests/bench/pread.c");
	if (!strcmp(argv[1], "write")) {
		write_file(argv[2], strtoull(argv[3], NULL, 10));
		return 0;
	}
	require(!gnv_open(argv[2], O_RDONLY, 0, &file), "cannot open the file");
	if (!strcmp(argv[3], "buffer")) {
		require(!gnv_mem_alloc(file, DESTINATION_BYTES, GNV_MEMORY_HOST, &buf),
			"no buffer");
	} else {
		require(!posix_memalign(&buf, 2 * MIB, DESTINATION_BYTES), "no memory");
		madvise(buf, DESTINATION_BYTES, MADV_HUGEPAGE);
	}
	memset(buf, 0, DESTINATION_BYTES);
	require(gnv_pread(file, buf, 1, 0) == 1,
		"cannot read"); /* makes the queue, as fio's set-up does */
	printf("%s %.0f\n", gnv_path_name(file),
	       !strcmp(argv[1], "bulk")
		       ? bulk(file, buf)
		       : random_blocks(file, buf, argc > 4 ? strtoull(argv[4], NULL, 10) : 0));
	return gnv_close(file);
}
