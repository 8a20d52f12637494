/* Timed work on one file. Making the bytes, and comparing them, is not timed. */
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/perf_mark.h"
#include "gpu/write_whole.h"
#include "tools/bench.h"

#define SINGLE_READS 8192U

static uint64_t mix(uint64_t value)
{
	value = (value + 1) * UINT64_C(0x9e3779b97f4a7c15);
	value = (value ^ value >> 32) * UINT64_C(0xd6e8feb86659fd93);
	return value ^ value >> 32;
}

bool bench_is_pattern(const void *bytes, size_t len_bytes, uint64_t off_bytes)
{
	const uint64_t *words = bytes;
	uint64_t difference = 0;

	for (size_t i = 0; i < len_bytes / 8; i++)
		difference |= words[i] ^ mix(off_bytes / 8 + i);
	return !difference;
}

/* To within a tick of the kernel's clock; 0 if it will not say. */
static uint64_t busy_ns(void)
{
	FILE *stat = fopen("/proc/stat", "re");
	char line[256] = "", *at = line + strlen("cpu");
	uint64_t ticks = 0;

	if (!stat)
		return 0;
	for (int field = fgets(line, sizeof(line), stat) ? 0 : 7; field < 7; field++) {
		uint64_t value = strtoull(at, &at, 10);

		ticks += field == 3 || field == 4 ? 0 : value; /* idle, and waiting for I/O */
	}
	fclose(stat);
	return ticks * (NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK));
}

static uint64_t own_cpu_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
	return (uint64_t)time.tv_sec * NS_PER_S + (uint64_t)time.tv_nsec;
}

static void start(struct bench_clock *clock)
{
	perf_mark(true);
	clock->all_cpu_ns -= busy_ns();
	clock->own_cpu_ns -= own_cpu_ns();
	clock->wall_ns -= now_ns();
}

static void stop(struct bench_clock *clock)
{
	clock->wall_ns += now_ns();
	clock->own_cpu_ns += own_cpu_ns();
	clock->all_cpu_ns += busy_ns();
	perf_mark(false);
}

static int tally(struct bench_run *run, const struct gnv_range *range)
{
	if (range->result < 0)
		return (int)range->result;
	run->nbytes += range->n;
	run->noperations++;
	if ((size_t)range->result != range->n)
		return -EBADMSG;
	return !run->compare || bench_is_pattern(range->buf, range->n, (uint64_t)range->off)
		       ? 0
		       : -EBADMSG;
}

/* The whole file, a memory's worth to a call. */
static int bulk(struct bench_run *run, bool writing)
{
	int err = 0;

	for (uint64_t off = 0; off < run->size_bytes && !err; off += run->memory_bytes) {
		struct gnv_range range = { run->memory,
					   MIN(run->memory_bytes, run->size_bytes - off),
					   (off_t)off, 0 };

		for (size_t i = 0; writing && i < range.n / 8; i++)
			((uint64_t *)run->memory)[i] = mix(off / 8 + i);
		start(&run->clock);
		range.result = writing ? write_whole(run->file, range.buf, range.n, range.off)
				       : gnv_pread(run->file, range.buf, range.n, range.off);
		stop(&run->clock);
		err = tally(run, &range);
	}
	return err;
}

static int bulk_write(struct bench_run *run)
{
	int err = bulk(run, true);

	start(&run->clock);
	err = err ?: gnv_fsync(run->file);
	stop(&run->clock);
	return err;
}

static int bulk_read(struct bench_run *run)
{
	return bulk(run, false);
}

static uint64_t random_below(const struct bench_run *run, size_t draw, uint64_t limit)
{
	return mix(mix(run->seed) + draw) % limit;
}

/* Threads that each make an equal share of the reads, one at a time. */
struct crowd {
	struct bench_run *run;
	struct gnv_range *ranges;
	size_t count;
	pthread_rwlock_t gate; /* holds them back until all exist */
	atomic_uint nstarted;
	atomic_uint nrunning;
	atomic_flag failed;
	sem_t done;
};

static void *read_share(void *arg)
{
	struct crowd *crowd = arg;
	struct bench_run *run = crowd->run;
	size_t first = crowd->nstarted++;

	pthread_rwlock_rdlock(&crowd->gate);
	for (size_t i = first; i < crowd->count; i += run->nthreads) {
		struct gnv_range *range = &crowd->ranges[i];

		range->result = gnv_pread(run->file, range->buf, range->n, range->off);
		if (range->result < 0 && !atomic_flag_test_and_set(&crowd->failed))
			diag_format(&run->why, "%s", gnv_last_error());
	}
	if (!--crowd->nrunning)
		sem_post(&crowd->done);
	pthread_rwlock_unlock(&crowd->gate);
	return NULL;
}

/* Starting the threads is not timed. */
static int read_singly(struct bench_run *run, struct gnv_range *ranges, size_t count)
{
	struct crowd crowd = { run, ranges, count, PTHREAD_RWLOCK_INITIALIZER,
			       .nrunning = run->nthreads };
	pthread_t *threads = calloc(run->nthreads, sizeof(*threads));
	int err = threads ? 0 : ENOMEM;
	unsigned nmade = 0;

	sem_init(&crowd.done, 0, 0);
	pthread_rwlock_wrlock(&crowd.gate);
	while (nmade < run->nthreads && !err)
		if (!(err = pthread_create(&threads[nmade], NULL, read_share, &crowd)))
			nmade++;
	if (err)
		crowd.count = 0;
	start(&run->clock);
	pthread_rwlock_unlock(&crowd.gate);
	if (!err)
		TEMP_FAILURE_RETRY(sem_wait(&crowd.done));
	stop(&run->clock);
	while (nmade)
		pthread_join(threads[--nmade], NULL);
	free(threads);
	return err ? diag_set(&run->why, -err, "cannot start %u threads: %s", run->nthreads,
			      strerror(err))
		   : 0;
}

static int random_blocks(struct bench_run *run, size_t count, bool together)
{
	struct gnv_range *ranges = calloc(count, sizeof(*ranges));
	int err = 0;

	if (!ranges)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		ranges[i] = (struct gnv_range){
			run->memory + i * BENCH_BLOCK_BYTES, BENCH_BLOCK_BYTES,
			(off_t)(random_below(run, i, run->size_bytes / BENCH_BLOCK_BYTES) *
				BENCH_BLOCK_BYTES),
			0
		};
	if (together) {
		start(&run->clock);
		gnv_pread_ranges(run->file, ranges, count);
		stop(&run->clock);
	} else {
		err = read_singly(run, ranges, count);
	}
	for (size_t i = 0; i < count && !err; i++)
		err = tally(run, &ranges[i]);
	free(ranges);
	return err;
}

static int random_deep(struct bench_run *run)
{
	return random_blocks(run, run->memory_bytes / BENCH_BLOCK_BYTES, true);
}

static int random_single(struct bench_run *run)
{
	return random_blocks(
		run,
		MIN(run->memory_bytes / BENCH_BLOCK_BYTES, (uint64_t)SINGLE_READS * run->nthreads),
		false);
}

/* A row for every 16 blocks at most, so that few share a command. */
static int gather(struct bench_run *run)
{
	size_t count = MIN(div_round_up(run->size_bytes, 16 * BENCH_BLOCK_BYTES),
			   run->memory_bytes / BENCH_BLOCK_BYTES);
	int64_t *indices = calloc(count, sizeof(*indices));
	const struct gnv_rows rows = { sizeof(rows), .indices = indices, .nindices = count,
				       .dst = run->memory, .row_bytes = BENCH_ROW_BYTES };
	int err;

	if (!indices)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		indices[i] = (int64_t)random_below(run, i, run->size_bytes / BENCH_ROW_BYTES);
	start(&run->clock);
	err = gnv_gather(run->file, &rows);
	stop(&run->clock);
	for (size_t i = 0; i < count && !err; i++)
		err = tally(run,
			    &(struct gnv_range){ run->memory + i * BENCH_ROW_BYTES, BENCH_ROW_BYTES,
						 indices[i] * BENCH_ROW_BYTES, BENCH_ROW_BYTES });
	free(indices);
	return err;
}

const struct bench_work bench_works[] = {
	{ "bulk-write", true, bulk_write },  { "bulk-read", false, bulk_read },
	{ "random-64", false, random_deep }, { "random-1", false, random_single },
	{ "gather", false, gather },
};
const size_t bench_nworks = ARRAY_SIZE(bench_works);
