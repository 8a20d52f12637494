/* gpunvme bench: its options, its file and its report. */
#include "tools/bench.h"

#include <errno.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/huge.h"
#include "common/units.h"
#include "tools/commands.h"
#include "tools/json.h"
#include "tools/nameless.h"

struct bench {
	const char *path;
	const struct bench_work *only;
	uint64_t size_bytes;
	uint64_t memory_bytes;
	uint64_t seed;
	uint64_t nthreads;
	bool buffer;
	bool as_json;

	int fd;
	bool ours;              /* we made the file, so may write it */
	bool created;           /* at `path` itself */
	struct bench_run start; /* what each run starts from */
	json_t *rows;
};

static int parse_work(struct bench *bench)
{
	for (size_t i = 0; i < bench_nworks; i++)
		if (!strcmp(optarg, bench_works[i].name))
			bench->only = &bench_works[i];
	if (bench->only)
		return 0;
	return command_fail(
		EXIT_USAGE,
		"bench: --only: '%s' is not bulk-write, bulk-read, random-64, random-1 or gather",
		optarg);
}

static int parse_size(const char *option, uint64_t *out)
{
	struct diag diag;

	if (units_parse_size(option, optarg, out, &diag))
		return command_fail(EXIT_USAGE, "%s", diag.text);
	if (*out < BENCH_BLOCK_BYTES)
		return command_fail(EXIT_USAGE, "bench: %s: the least is 4K", option);
	*out = round_down(*out, BENCH_BLOCK_BYTES);
	return 0;
}

static int take_option(int option, void *ctx)
{
	struct bench *bench = ctx;
	char *end;

	bench->buffer |= option == 'b';
	bench->as_json |= option == 'j';
	if (option == 's')
		return parse_size("--size", &bench->size_bytes);
	if (option == 'm')
		return parse_size("--memory", &bench->memory_bytes);
	if (option == 'r' && (bench->seed = strtoull(optarg, &end, 10), *end || end == optarg))
		return command_fail(EXIT_USAGE, "bench: --seed: '%s' is not a whole number",
				    optarg);
	if (option == 't' && (bench->nthreads = strtoull(optarg, &end, 10),
			      *end || !bench->nthreads || bench->nthreads > BENCH_MAX_THREADS))
		return command_fail(EXIT_USAGE,
				    "bench: --threads: '%s' is not a whole number from 1 to %u",
				    optarg, BENCH_MAX_THREADS);
	return option == 'o' ? parse_work(bench) : 0;
}

/* If it leaves the path NULL, the command is over, with the status returned. */
static int parse(int argc, char **argv, struct bench *bench)
{
	static const struct option options[] = {
		{ "size", required_argument, NULL, 's' },
		{ "memory", required_argument, NULL, 'm' },
		{ "only", required_argument, NULL, 'o' },
		{ "seed", required_argument, NULL, 'r' },
		{ "threads", required_argument, NULL, 't' },
		{ "buffer", no_argument, NULL, 'b' },
		{ "json", no_argument, NULL, 'j' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	static const struct command_syntax syntax = { options, "folder or file", take_option };

	return command_parse(argc, argv, &syntax, bench, &bench->path);
}

static int open_target(struct bench *bench)
{
	struct stat st;
	bool exists = !stat(bench->path, &st);

	bench->ours = !exists || S_ISDIR(st.st_mode);
	if (!bench->ours && bench->only && bench->only->writes)
		return command_fail(EXIT_FAILURE,
				    "%s: exists, so it is only read; name a folder or a new file",
				    bench->path);
	if (!bench->ours)
		bench->fd = open(bench->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	else
		bench->fd = exists ? nameless_open(bench->path)
				   : open(bench->path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
	if (bench->fd < 0)
		return command_fail(EXIT_FAILURE, "%s: %m", bench->path);
	bench->created = !exists;
	if (!bench->ours)
		bench->size_bytes = round_down((uint64_t)st.st_size, BENCH_BLOCK_BYTES);
	bench->memory_bytes = MIN(bench->memory_bytes, bench->size_bytes);
	return 0;
}

static int check_size(const struct bench *bench)
{
	struct statvfs fs;

	if (!bench->size_bytes)
		return command_fail(EXIT_FAILURE, "%s: it is less than 4 KiB long", bench->path);
	if (bench->memory_bytes > ram_bytes() / 2)
		return command_fail(EXIT_FAILURE, "bench: --memory: the most is half of the RAM");
	if (bench->ours && !fstatvfs(bench->fd, &fs) && fs.f_blocks &&
	    bench->size_bytes / fs.f_frsize > fs.f_bavail)
		return command_fail(EXIT_FAILURE, "%s: only %s is free; use a smaller --size",
				    bench->path, units_size(fs.f_bavail * fs.f_frsize).text);
	return 0;
}

/* Setting the queue up, and the memory's page faults, are not timed. */
static int prepare(struct bench *bench, gnv_file *file)
{
	struct bench_run *start = &bench->start;
	void *memory = NULL;

	*start = (struct bench_run){ .size_bytes = bench->size_bytes,
				     .memory_bytes = bench->memory_bytes,
				     .seed = bench->seed,
				     .nthreads = (unsigned)bench->nthreads };
	if (bench->buffer && gnv_mem_alloc(file, start->memory_bytes, GNV_MEMORY_HOST, &memory))
		return command_fail(EXIT_FAILURE, "%s", gnv_last_error());
	if (!memory && !(memory = huge_alloc(start->memory_bytes)))
		return command_fail(EXIT_FAILURE, "out of memory");
	start->memory = memset(memory, 0, start->memory_bytes);
	if (gnv_pread(file, memory, BENCH_BLOCK_BYTES, 0) < 0)
		return command_fail(EXIT_FAILURE, "%s: %s", bench->path, gnv_last_error());
	start->compare = bench->ours || bench_is_pattern(memory, BENCH_BLOCK_BYTES, 0);
	return 0;
}

static void report(struct bench *bench, const char *name, const struct bench_run *run,
		   const struct gnv_stats *stats)
{
	double wall_ns = (double)run->clock.wall_ns, seconds = wall_ns / (double)NS_PER_S;
	double bytes = (double)run->nbytes / seconds;
	double operations = (double)run->noperations / seconds;
	double own = (double)run->clock.own_cpu_ns / wall_ns;
	double all = (double)run->clock.all_cpu_ns / wall_ns;

	if (bench->as_json)
		json_array_append_new(
			bench->rows, json_pack("{ss sI sI sf sf sI sI sf sf}", "work", name,
					       "bytes", (json_int_t)run->nbytes, "operations",
					       (json_int_t)run->noperations, "bytes_per_second",
					       bytes, "operations_per_second", operations,
					       "latency_p50_ns", (json_int_t)stats->latency_p50_ns,
					       "latency_p99_ns", (json_int_t)stats->latency_p99_ns,
					       "process_cpu_cores", own, "machine_cpu_cores", all));
	else
		printf("%-10s %9.1f %10.0f %8.0f %8.0f %8.2f %8.2f\n", name, bytes / 1e6,
		       operations, (double)stats->latency_p50_ns / 1e3,
		       (double)stats->latency_p99_ns / 1e3, own, all);
	fflush(stdout);
}

/* Each has a handle of its own, and so its own latencies. */
static int run_work(struct bench *bench, const struct bench_work *work)
{
	struct gnv_stats stats = { .size = sizeof(stats) };
	struct bench_run run = bench->start;
	int err = gnv_fdopen(bench->fd, 0, &run.file);

	err = err ?: work->run(&run) ?: gnv_get_stats(run.file, &stats);
	if (err)
		command_fail(0, "%s: %s: %s", bench->path, work->name,
			     err == -EBADMSG
				     ? "wrong bytes were read; did something change the file?"
			     : *run.why.text  ? run.why.text
			     : err == -ENOMEM ? "out of memory"
					      : gnv_last_error());
	else if (!bench->only || bench->only == work)
		report(bench, work->name, &run, &stats);
	gnv_close(run.file);
	return err ? EXIT_FAILURE : 0;
}

static int run_works(struct bench *bench, gnv_file *file)
{
	json_t *whole =
		json_pack("{ss so sI sb}", "path", gnv_path_name(file), "reason",
			  json_text(gnv_path_reason(file)), "size", (json_int_t)bench->size_bytes,
			  "bytes_compared", bench->start.compare);
	int status = 0;

	if (!bench->as_json) {
		json_print(whole, false);
		puts("\nWORK            MB/S      OPS/S   P50 US   P99 US  OWN CPU  ALL CPU");
	}
	bench->rows = json_array();
	json_object_set_new(whole, "rows", bench->rows);
	for (const struct bench_work *work = bench_works;
	     work < bench_works + bench_nworks && !status; work++)
		if (work->writes ? bench->ours : !bench->only || bench->only == work)
			status = run_work(bench, work);
	if (bench->as_json && !status)
		json_print(whole, true);
	json_decref(whole);
	return status;
}

int command_bench(int argc, char **argv)
{
	struct bench bench = {
		.size_bytes = GIB, .memory_bytes = 256 * MIB, .nthreads = 1, .fd = -1
	};
	gnv_file *file = NULL;
	int status = parse(argc, argv, &bench);

	if (!bench.path)
		return status;
	status = open_target(&bench);
	if (!status && gnv_fdopen(bench.fd, 0, &file))
		status = command_fail(EXIT_FAILURE, "%s: %s", bench.path, gnv_last_error());
	status = status ?: check_size(&bench) ?: prepare(&bench, file) ?: run_works(&bench, file);
	if (status && bench.created)
		unlink(bench.path);
	if (bench.buffer)
		gnv_mem_free(bench.start.memory);
	else
		free(bench.start.memory);
	gnv_close(file);
	close_if_open(bench.fd);
	return status;
}
