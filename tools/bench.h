/* The pieces of work that `gpunvme bench` times. */
#ifndef TOOLS_BENCH_H
#define TOOLS_BENCH_H

#include <stdbool.h>

#include "common/diag.h"
#include "common/util.h"
#include "gpunvme.h"

#define BENCH_BLOCK_BYTES (4 * KIB)
#define BENCH_ROW_BYTES 400U
#define BENCH_MAX_THREADS 65536U

/* Time that is spent inside the library's calls. */
struct bench_clock {
	uint64_t wall_ns;
	uint64_t own_cpu_ns;
	uint64_t all_cpu_ns; /* the whole machine's, so the daemon's too */
};

struct bench_run {
	gnv_file *file;
	uint64_t size_bytes; /* at least a block */
	uint8_t *memory;
	uint64_t memory_bytes;
	uint64_t seed;
	unsigned nthreads; /* that share the single reads */
	bool compare;      /* the file holds what the write puts there */

	struct bench_clock clock;
	uint64_t nbytes;
	uint64_t noperations;
	struct diag why; /* of a failure that was not this thread's call */
};

struct bench_work {
	const char *name;
	bool writes;
	/* -EBADMSG for wrong bytes; any other error is the library's. */
	int (*run)(struct bench_run *run);
};

extern const struct bench_work bench_works[];
extern const size_t bench_nworks;

/* Whether the bytes, at a multiple of 8, are those that the write puts there. */
bool bench_is_pattern(const void *bytes, size_t len_bytes, uint64_t off_bytes);

#endif
