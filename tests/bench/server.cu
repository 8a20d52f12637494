/* server WORK FILE ARGS...: one measurement of the server model, through the library's public
 * calls, with every byte checked. rows_model.py runs it on a volume of emulated SSDs, and has the
 * method. It prints numbers, which each work's comment names. */
#include <algorithm>
#include <cstring>
#include <future>
#include <map>
#include <simt.h>
#include <string>
#include <sys/mman.h>
#include <vector>

#include "examples/example.cuh"
#include "tests/ssd/clock.h"

constexpr unsigned SMS = 132, BLOCKS_PER_SM = 32; /* an H100's */
constexpr unsigned THREADS_PER_SM = 1024;         /* at 64 registers each */
constexpr unsigned ROW_BLOCK_THREADS = 256;
constexpr size_t TILE_BYTES = MIB, LARGEST_COMMAND_BYTES = 512 * KIB;
constexpr size_t POISONED_BYTES = MIB; /* of the simulator's new memory; the rest is zero */
constexpr uint64_t TICK_NS = NS_PER_US;
constexpr size_t KV_LAYERS = 32;
constexpr int VIEW_TRIES = 5;

using Args = std::vector<std::string>;

/* The word at each offset of every file. It is never 0. */
static uint64_t word_at(uint64_t off_bytes)
{
	return (off_bytes / 8 + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

static std::vector<uint64_t> contents(uint64_t off_bytes, size_t len_bytes)
{
	std::vector<uint64_t> words(len_bytes / 8);

	for (size_t i = 0; i < words.size(); i++)
		words[i] = word_at(off_bytes + 8 * i);
	return words;
}

static __host__ __device__ uint64_t scatter(uint64_t i, uint64_t count)
{
	i = (i + 1) * UINT64_C(0x9e3779b97f4a7c15);
	i = (i ^ i >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	return ((i ^ i >> 27) * UINT64_C(0x94d049bb133111eb) >> 24) % count;
}

static __global__ void read_rows(gnv_view view, char *dst, size_t row_bytes, size_t nrows)
{
	for (size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x; i < nrows;
	     i += (size_t)gridDim.x * blockDim.x)
		gnv_read(view, dst + i * row_bytes, row_bytes,
			 (off_t)(scatter(i, view.size / row_bytes) * row_bytes));
}

static __global__ void gather_rows(gnv_view view, char *dst, size_t row_bytes)
{
	gnv_gather_warp(view, dst + threadIdx.x * row_bytes, row_bytes,
			(off_t)(scatter(threadIdx.x, view.size / row_bytes) * row_bytes));
}

static __global__ void move_tiles(gnv_view view, char *buf, size_t first_off, bool write)
{
	const size_t off = blockIdx.x * TILE_BYTES;

	if (write)
		gnv_write_block(view, buf + off, TILE_BYTES, (off_t)(first_off + off));
	else
		gnv_read_block(view, buf + off, TILE_BYTES, (off_t)(first_off + off));
}

static unsigned threads_per_sm()
{
	const char *text = getenv("GPUNVME_MODEL_THREADS_PER_SM");
	const unsigned long count = text ? strtoul(text, nullptr, 10) : THREADS_PER_SM;

	if (!count || count > THREADS_PER_SM || count % 64)
		errx(2, "GPUNVME_MODEL_THREADS_PER_SM must be a multiple of 64, up to 1024");
	return (unsigned)count;
}

/* Gives the kernels that follow an H100's threads, and their time to the SSDs. */
struct Model {
	ssd_clock *clock;
	uint64_t first_ns = 0, last_ns = 0, next_tick_ns = 0;

	Model()
	{
		const char *folder = getenv("GPUNVME_TEST_SSDS");
		const std::string path = std::string(folder ? folder : "") + "/" SSD_CLOCK_FILE;
		simt_options options = simt_get_options();

		clock = (ssd_clock *)mmap(nullptr, sizeof(*clock), PROT_READ | PROT_WRITE,
					  MAP_SHARED, open(path.c_str(), O_RDWR), 0);
		if (clock == MAP_FAILED)
			errx(1, "cannot map %s", path.c_str());
		clock->nfetched = clock->ncompleted = clock->most_out = clock->nflushes = 0;
		options.resident_blocks = SMS * BLOCKS_PER_SM;
		options.resident_threads = SMS * threads_per_sm();
		options.virtual_clock = options.exact_time = true;
		options.hook = [](void *model) { static_cast<Model *>(model)->step(); };
		options.end_hook = [](void *model) { static_cast<Model *>(model)->end(); };
		options.hook_arg = this;
		simt_set_options(&options);
	}

	virtual ~Model()
	{
		simt_options options = {};

		options.resident_blocks = 1;
		simt_set_options(&options);
	}

	void step()
	{
		const uint64_t ns = simt_now_ns();

		if (ns < next_tick_ns)
			return;
		first_ns = first_ns ?: ns;
		next_tick_ns = round_down(ns, TICK_NS) + TICK_NS;
		ssd_clock_advance(clock, ns);
		ticked(ns);
	}

	virtual void ticked(uint64_t)
	{
	}

	virtual void end()
	{
		last_ns = simt_now_ns();
		next_tick_ns = 0;
		ssd_clock_stop(clock);
	}

	double elapsed_s() const
	{
		if (!clock->ncompleted)
			errx(1, "no kernel's command reached the modelled SSDs");
		return (double)(last_ns - first_ns) / NS_PER_S;
	}
};

/* Measures random reads in their steady state, and then freezes the kernel: to let each of its
 * threads finish a read would cost ten times as much. A lap is as many commands as were ever out at
 * once. The window opens after a lap and 4 latencies, and lasts for 2 laps and 12 latencies. */
struct Window : Model {
	struct Mark {
		uint64_t ns, ncommands;
		double nrows;
	};

	const char *dst;
	size_t row_bytes, nrows, file_rows;
	Mark opened = {};
	std::promise<double> rate;

	Window(const char *buf, size_t bytes, size_t count, size_t file_bytes)
	    : dst(buf), row_bytes(bytes), nrows(count), file_rows(file_bytes / bytes)
	{
	}

	/* Every word is right, or still 0. Pages that were never touched are not faulted in. */
	double count_rows() const
	{
		const size_t page_bytes = getpagesize();
		std::vector<unsigned char> touched(nrows * row_bytes / page_bytes + 1);
		uint64_t nwords = 0;

		if (mincore((void *)dst, nrows * row_bytes, touched.data()))
			err(1, "mincore");
		for (size_t i = 0; i < nrows; i++) {
			const auto *row = (const uint64_t *)(dst + i * row_bytes);
			const uint64_t off_bytes = scatter(i, file_rows) * row_bytes;

			if (!(touched[i * row_bytes / page_bytes] & 1))
				continue;
			for (size_t k = 0; k < row_bytes / 8; k++) {
				if (row[k] && row[k] != word_at(off_bytes + 8 * k))
					errx(1, "row %zu has the wrong bytes", i);
				nwords += row[k] != 0;
			}
		}
		return (double)nwords * 8 / (double)row_bytes;
	}

	/* Rows arrive in bursts, and a command may bring none, so the lesser count holds. */
	void ticked(uint64_t ns) override
	{
		const uint64_t ncommands = clock->ncompleted - clock->nflushes - opened.ncommands;

		if (!opened.ns) {
			if (ns - first_ns >= 4 * MODEL_LATENCY_NS && ncommands >= clock->most_out)
				opened = { ns, ncommands, count_rows() };
			return;
		}
		if (ns - opened.ns < 12 * MODEL_LATENCY_NS || ncommands < 2 * clock->most_out)
			return;
		rate.set_value(std::min((double)ncommands, count_rows() - opened.nrows) * NS_PER_S /
			       (double)(ns - opened.ns));
		for (;;)
			pause();
	}

	void end() override
	{
		Model::end();
		rate.set_value(count_rows() / elapsed_s());
	}
};

static gnv_file *open_file(const std::string &name, int oflags = O_RDONLY, unsigned flags = 0)
{
	const char *path = getenv("GPUNVME_PATH");
	gnv_file *file;

	check(gnv_open(name.c_str(), oflags, flags, &file));
	if (strcmp(gnv_path_name(file), path ? path : "direct") != 0)
		errx(1, "the path is %s: %s", gnv_path_name(file), gnv_path_reason(file));
	return file;
}

static char *device_memory(gnv_file *file, size_t len_bytes, bool in_place = false)
{
	char *buf;

	if (in_place)
		check(gnv_mem_alloc(file, len_bytes, GNV_MEMORY_DEVICE, (void **)&buf));
	else
		check(cudaMalloc(&buf, len_bytes));
	check(cudaMemset(buf, 0, std::min(len_bytes, POISONED_BYTES)));
	return buf;
}

static void expect_contents(const char *buf, uint64_t off_bytes, size_t len_bytes)
{
	std::vector<uint64_t> seen;

	for (size_t at = 0; at < len_bytes; at += MIB) {
		seen.resize(std::min(MIB, len_bytes - at) / 8);
		check(cudaMemcpy(seen.data(), buf + at, 8 * seen.size(), cudaMemcpyDeviceToHost));
		if (seen != contents(off_bytes + at, 8 * seen.size()))
			errx(1, "the bytes read at %zu are wrong", (size_t)off_bytes + at);
	}
}

static void expect_written(gnv_file *file, size_t off_bytes, size_t len_bytes)
{
	std::vector<uint64_t> seen;

	for (size_t at = off_bytes, n; at < off_bytes + len_bytes; at += n) {
		n = std::min(MIB, off_bytes + len_bytes - at);
		seen.resize(n / 8);
		if (check(gnv_pread(file, seen.data(), n, (off_t)at)) != n ||
		    seen != contents(at, n))
			errx(1, "the bytes written at %zu are wrong", at);
	}
}

static gnv_stats stats_of(const gnv_file *file)
{
	gnv_stats stats = {};

	stats.size = sizeof(stats);
	check(gnv_get_stats(file, &stats));
	return stats;
}

/* Makes the queues, whose probe is a kernel, before anything is measured. */
static void warm_up(gnv_file *file)
{
	gnv_view view;

	check(gnv_view_get(file, NULL, &view));
	if (strcmp(gnv_view_path_name(view), gnv_path_name(file)) != 0)
		errx(1, "a view is on %s: %s", gnv_view_path_name(view),
		     gnv_view_path_reason(view));
	check(gnv_view_put(view, NULL));
}

static gnv_rows random_rows(gnv_view view, char *dst, size_t row_bytes, size_t nrows)
{
	std::vector<uint64_t> indices(nrows);
	gnv_rows rows = {};
	void *on_device;

	for (size_t i = 0; i < nrows; i++)
		indices[i] = scatter(i, view.size / row_bytes);
	check(cudaMalloc(&on_device, 8 * nrows));
	check(cudaMemcpy(on_device, indices.data(), 8 * nrows, cudaMemcpyHostToDevice));
	rows.size = sizeof(rows);
	rows.indices = on_device;
	rows.nindices = nrows;
	rows.dst = dst;
	rows.row_bytes = row_bytes;
	return rows;
}

/* FILE NSSDS read|gather ROW_BYTES: rows a second, the limit, and the most commands out. */
static void random_reads(const Args &args)
{
	const size_t row_bytes = std::stoul(args.at(3)), nrows = 4 * SMS * THREADS_PER_SM;
	gnv_file *file = open_file(args[0], O_RDONLY, row_bytes < 4 * KIB ? GNV_NO_VERIFY : 0);
	char *dst = device_memory(file, nrows * row_bytes);
	gnv_stats stats = {};
	gnv_view view;

	check(gnv_view_get(file, NULL, &view));
	const gnv_rows rows = random_rows(view, dst, row_bytes, nrows);
	Window window(dst, row_bytes, nrows, view.size);

	if (args[2] == "gather")
		check(gnv_view_gather(view, &rows, NULL));
	else
		read_rows<<<SMS * threads_per_sm() / ROW_BLOCK_THREADS, ROW_BLOCK_THREADS>>>(
			view, dst, row_bytes, nrows);
	check(cudaGetLastError());
	const double rate = window.rate.get_future().get();

	ssd_clock_stop(window.clock);
	stats.size = sizeof(stats);
	check(gnv_view_get_stats(view, &stats));
	if (stats.errors)
		errx(1, "%ju commands failed, or had a wrong checksum", (uintmax_t)stats.errors);
	printf("%f %f %ju\n", rate, model_limit(std::stoul(args[1]), row_bytes),
	       (uintmax_t)window.clock->most_out);
	fflush(stdout);
	_exit(0);
}

static void on_a_stream(gnv_file *file, char *buf, size_t len_bytes, bool write)
{
	ssize_t result = 0;

	check(write ? gnv_stream_write(file, buf, len_bytes, 0, &result, NULL)
		    : gnv_stream_read(file, buf, len_bytes, 0, &result, NULL));
	check(cudaDeviceSynchronize());
	if (result != (ssize_t)len_bytes)
		errx(1, "a stream call gave %zd", result);
}

static void by_blocks(gnv_file *file, char *buf, size_t len_bytes, bool write)
{
	gnv_view view;

	check(write ? gnv_view_get_writable(file, 0, len_bytes, NULL, &view)
		    : gnv_view_get(file, NULL, &view));
	move_tiles<<<len_bytes / TILE_BYTES, threads_per_sm()>>>(view, buf, 0, write);
	check(gnv_view_put(view, NULL));
}

static void print_bulk_rate(const Model &model, size_t len_bytes, const std::string &nssds)
{
	printf("%f %f %ju\n", (double)len_bytes / model.elapsed_s(),
	       model_limit(std::stoul(nssds), LARGEST_COMMAND_BYTES) * LARGEST_COMMAND_BYTES,
	       (uintmax_t)model.clock->most_out);
}

/* FILE NSSDS read|write blocks|stream staged|in-place: bytes a second over a whole transfer of as
 * much as FILE has, the limit, and the most commands out. */
static void bulk(const Args &args)
{
	const bool in_place = args.at(4) == "in-place", write = args[2] == "write";
	gnv_file *source = open_file(args[0]);
	gnv_file *file = write ? open_file("written", O_RDWR | O_CREAT | O_TRUNC) : source;
	const size_t len_bytes = check(gnv_size(source));
	char *buf = device_memory(file, len_bytes, in_place);

	for (size_t at = 0; write && at < len_bytes; at += MIB)
		check(cudaMemcpy(buf + at, contents(at, MIB).data(), MIB, cudaMemcpyHostToDevice));
	warm_up(source);
	const Model model;

	(args[3] == "stream" ? on_a_stream : by_blocks)(file, buf, len_bytes, write);
	if ((stats_of(file).bytes_in_place > len_bytes / 2) != in_place)
		errx(1, "the transfer was not %s", args[4].c_str());
	if (write)
		expect_written(file, 0, len_bytes);
	else
		expect_contents(buf, 0, len_bytes);
	print_bulk_rate(model, len_bytes, args[1]);
}

/* FILE NSSDS read|write PAGE_BYTES: as bulk(), for one staged scatter list of KV blocks. Each is a
 * file with a page from every layer's tensor, at the offsets that those bytes have in FILE. */
static void pages(const Args &args)
{
	const size_t page_bytes = std::stoul(args.at(3)), block_bytes = KV_LAYERS * page_bytes;
	const bool write = args[2] == "write";
	gnv_file *source = open_file(args[0]);
	const size_t nfiles = check(gnv_size(source)) / block_bytes;
	char *buf = device_memory(source, nfiles * block_bytes);
	std::vector<ssize_t> results(nfiles);
	std::vector<gnv_segment> segments;
	std::vector<gnv_file *> files;

	for (uint32_t i = 0; i < nfiles; i++) {
		files.push_back(
			write ? open_file("block" + std::to_string(i), O_RDWR | O_CREAT | O_TRUNC)
			      : open_file(args[0]));
		for (size_t layer = 0; layer < KV_LAYERS; layer++)
			segments.push_back({ i, 0, (off_t)(i * block_bytes + layer * page_bytes),
					     page_bytes, buf + (layer * nfiles + i) * page_bytes });
	}
	for (size_t i = 0; write && i < segments.size(); i++)
		check(cudaMemcpy(segments[i].buf, contents(segments[i].off, page_bytes).data(),
				 page_bytes, cudaMemcpyHostToDevice));
	const gnv_scatter_list list = { sizeof(list),    write ? GNV_WRITE : GNV_READ,
					files.data(),    nfiles,
					segments.data(), segments.size(),
					results.data() };

	warm_up(source);
	const Model model;

	check(gnv_stream_scatter(&list, NULL));
	check(cudaDeviceSynchronize());
	if (results != std::vector<ssize_t>(nfiles, (ssize_t)block_bytes))
		errx(1, "a file of the list failed");
	for (size_t i = 0; write && i < nfiles; i++)
		expect_written(files[i], i * block_bytes, block_bytes);
	for (size_t i = 0; !write && i < segments.size(); i++)
		expect_contents((char *)segments[i].buf, segments[i].off, page_bytes);
	print_bulk_rate(model, nfiles * block_bytes, args[1]);
}

/* FILE read|warp|gather NROWS: how many latencies one warp takes for that many rows of 4 KiB. */
static void one_warp(const Args &args)
{
	const size_t nrows = std::stoul(args.at(2)), row_bytes = 4 * KIB;
	gnv_file *file = open_file(args[0]);
	char *dst = device_memory(file, nrows * row_bytes);
	gnv_view view;

	check(gnv_view_get(file, NULL, &view));
	const gnv_rows rows = random_rows(view, dst, row_bytes, nrows);
	const Model model;

	if (args[1] == "gather")
		check(gnv_view_gather(view, &rows, NULL));
	else if (args[1] == "warp")
		gather_rows<<<1, nrows>>>(view, dst, row_bytes);
	else
		read_rows<<<1, nrows>>>(view, dst, row_bytes, nrows);
	check(gnv_view_put(view, NULL));
	for (size_t i = 0; i < nrows; i++)
		expect_contents(dst + i * row_bytes, scatter(i, view.size / row_bytes) * row_bytes,
				row_bytes);
	printf("%f\n", model.elapsed_s() * NS_PER_S / MODEL_LATENCY_NS);
}

/* FILE BYTES: the mean bytes in a command of a staged stream read. Other paths than `direct` have a
 * real thread between the kernel and the SSDs, so they run in real time. */
static void mean_command(const Args &args)
{
	const size_t len_bytes = std::stoul(args.at(1));
	gnv_file *file = open_file(args[0]);
	char *buf = device_memory(file, len_bytes);
	std::unique_ptr<Model> model;

	warm_up(file);
	if (!strcmp(gnv_path_name(file), "direct"))
		model = std::make_unique<Model>();
	on_a_stream(file, buf, len_bytes, false);
	expect_contents(buf, 0, len_bytes);
	printf("%f\n", (double)len_bytes / (double)stats_of(file).commands);
}

/* FILE staged|in-place: the launches for a host call that reads all of it into device memory. */
static void launches(const Args &args)
{
	gnv_file *file = open_file(args[0]);
	const size_t len_bytes = check(gnv_size(file));
	char *buf = device_memory(file, len_bytes, args.at(1) == "in-place");

	check(gnv_pread(file, buf, 4 * KIB, 0));
	const uint64_t before = simt_get_counters().launches;

	check(gnv_pread(file, buf, len_bytes, 0));
	printf("%ju\n", (uintmax_t)(simt_get_counters().launches - before));
	expect_contents(buf, 0, len_bytes);
}

static size_t free_device_bytes()
{
	size_t free_bytes, total_bytes;

	check(cudaMemGetInfo(&free_bytes, &total_bytes));
	return free_bytes;
}

/* FILE OTHER whole|range: the device memory that a view of FILE, or of its last MiB, adds to that
 * of a view of OTHER; the latter, with the queues; and the least real time that taking it took. */
static void view_cost(const Args &args)
{
	gnv_file *other = open_file(args.at(1));
	char *buf = device_memory(other, MIB);
	const size_t without_bytes = free_device_bytes();
	size_t view_bytes = 0, least_ns = SIZE_MAX;
	gnv_view held, view;

	check(gnv_view_get(other, NULL, &held));
	const size_t before_bytes = free_device_bytes();

	for (int i = 0; i < (args.at(2) == "range" ? VIEW_TRIES : 1); i++) {
		gnv_file *file = open_file(args[0]);
		const size_t off_bytes = check(gnv_size(file)) - MIB;
		const uint64_t start_ns = now_ns();

		check(args[2] == "range"
			      ? gnv_view_get_range(file, (off_t)off_bytes, MIB, NULL, &view)
			      : gnv_view_get(file, NULL, &view));
		least_ns = std::min(least_ns, now_ns() - start_ns);
		check(cudaMemset(buf, 0, MIB));
		move_tiles<<<1, 32>>>(view, buf, off_bytes, false);
		expect_contents(buf, off_bytes, MIB);
		view_bytes = std::max(view_bytes, before_bytes - free_device_bytes());
		check(gnv_view_put(view, NULL));
		check(gnv_close(file));
	}
	check(gnv_view_put(held, NULL));
	printf("%zu %zu %zu\n", view_bytes, without_bytes - before_bytes, least_ns);
}

/* FILE words|zeros BYTES OFFSET...: writes that much at each offset. */
static void fill(const Args &args)
{
	const size_t len_bytes = std::stoul(args.at(2)), chunk_bytes = 16 * MIB;
	gnv_file *file = open_file(args[0], O_RDWR | O_CREAT);
	uint64_t *buf;

	check(gnv_mem_alloc(file, chunk_bytes, GNV_MEMORY_HOST, (void **)&buf));
	memset(buf, 0, chunk_bytes);
	for (size_t i = 3; i < args.size(); i++) {
		for (size_t at = 0; at < len_bytes; at += chunk_bytes) {
			const size_t off = std::stoul(args[i]) + at;
			const size_t n = std::min(chunk_bytes, len_bytes - at);

			for (size_t k = args[1] == "words" ? 0 : n / 8; k < n / 8; k++)
				buf[k] = word_at(off + 8 * k);
			if (check(gnv_pwrite(file, buf, n, (off_t)off)) != n)
				errx(1, "the volume is full");
		}
	}
	check(gnv_fsync(file));
}

int main(int argc, char **argv)
{
	const std::map<std::string, void (*)(const Args &)> works = {
		{ "random", random_reads }, { "bulk", bulk },         { "warp", one_warp },
		{ "mean", mean_command },   { "launches", launches }, { "view", view_cost },
		{ "fill", fill },           { "pages", pages },
	};

	if (argc < 4 || !works.count(argv[1]))
		errx(2, "usage: server WORK FILE ARGS...; see tests/bench/rows_model.py");
	setenv("GNV_SIMT_HIDE", "0", 1);
	setenv("GNV_SIMT_BAR", "memfd", 1);
	setenv("GNV_SIMT_ATTRIBUTE_16", std::to_string(SMS).c_str(), 1);
	setenv("GNV_SIMT_ATTRIBUTE_39", "2048", 1); /* threads on an SM, with few registers */
	setenv("GNV_SIMT_ATTRIBUTE_75", "9", 1);    /* the compute capability */
	works.at(argv[1])(Args(argv + 2, argv + argc));
}
