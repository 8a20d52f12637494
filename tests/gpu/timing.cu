/* timing FOLDER [MIB [LIBCUFILE]]: times each way to move a file to and from GPU memory, or else
 * that cuFile library, and checks the bytes. Its rows include the server model's.
 * Every read starts with the page cache dropped, and every write ends with an fsync. */
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <functional>
#include <memory>
#include <string>
#include <unistd.h>
#include <vector>

#include "common/util.h"
#include "examples/example.cuh"
#include "gpu/cufile/api.h"

constexpr size_t CHUNK_BYTES = 16 * MIB; /* of the baseline's pinned buffer */
constexpr size_t TILE_BYTES = MIB, ROW_BYTES = 4096, SECTOR_BYTES = 512;
constexpr size_t STREAM_BYTES = 16 * MIB, SPARSE_BYTES = 10 * TIB;
constexpr size_t PAGE_BYTES = 64 * KIB, NSMALL_CALLS = 64;
constexpr int NTRIES = 3;

static __global__ void move_tiles(gnv_view view, char *buf, bool write)
{
	const size_t off = blockIdx.x * TILE_BYTES;

	if (write)
		gnv_write_block(view, buf + off, TILE_BYTES, off);
	else
		gnv_read_block(view, buf + off, TILE_BYTES, off);
}

/* Each row once, in a scattered order: the multiplier is a prime larger than their count. */
static __host__ __device__ size_t scatter(size_t index, size_t nrows)
{
	return index * 2654435761U % nrows;
}

enum class By {
	thread,
	warp,
	library
};

/* Reads the rows from `first` on in that order, and gives the first thread's time. */
template <By by>
static __global__ void read_rows(gnv_view view, char *buf, size_t row_bytes, size_t first,
				 long long *cycles)
{
	const size_t index = first + (size_t)blockIdx.x * blockDim.x + threadIdx.x;
	const size_t off = scatter(index, view.size / row_bytes) * row_bytes;
	const long long start = clock64();

	if (by == By::warp)
		gnv_gather_warp(view, buf + index * row_bytes, row_bytes, off);
	else
		gnv_read(view, buf + index * row_bytes, row_bytes, off);
	if (cycles && index == first)
		*cycles = clock64() - start;
}

static void require(bool ok, const char *what)
{
	if (!ok)
		err(1, "%s", what);
}

struct Bench {
	size_t size;
	std::vector<uint64_t> contents, seen;
	std::string path;
	int fd, direct_fd;
	gnv_file *file = nullptr;
	char *buf = nullptr, *pinned = nullptr;
	char *spare = nullptr; /* no controller can reach it; swap it with `buf` for staged rows */
	double baselines[2] = {};

	Bench(const std::string &folder, size_t size_bytes)
	    : size(size_bytes), contents(size / 8), seen(size / 8), path(folder + "/timing.XXXXXX"),
	      fd(mkstemp(path.data())), direct_fd(open(path.c_str(), O_RDWR | O_DIRECT))
	{
		require(fd >= 0, path.c_str());
		if (direct_fd < 0)
			direct_fd = fd;
		for (size_t i = 0; i < contents.size(); i++)
			contents[i] = (i + 1) * UINT64_C(0x9e3779b97f4a7c15);
		require(pwrite(fd, contents.data(), size, 0) == (ssize_t)size && !fsync(fd),
			"write");
		check(gnv_fdopen(fd, 0, &file));
		check(gnv_mem_alloc(file, size, GNV_MEMORY_DEVICE, (void **)&buf));
		check(cudaMalloc(&spare, size));
		check(cudaMallocHost(&pinned, CHUNK_BYTES));
	}

	void prepare(bool write)
	{
		if (write) {
			check(cudaMemcpy(buf, contents.data(), size, cudaMemcpyHostToDevice));
			require(!ftruncate(fd, 0) && !fsync(fd), "truncate");
		} else {
			check(cudaMemset(buf, 0, size));
		}
		posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
		check(cudaDeviceSynchronize());
	}

	/* Of the first `nrows` rows in scatter()'s order. All in order is one row of `size`. */
	void verify(const char *name, bool write, size_t row_bytes, size_t nrows)
	{
		if (write)
			require(pread(fd, seen.data(), size, 0) == (ssize_t)size, "pread");
		else
			check(cudaMemcpy(seen.data(), buf, size, cudaMemcpyDeviceToHost));
		for (size_t i = 0; i < nrows; i++)
			if (memcmp(&seen[i * row_bytes / 8],
				   &contents[scatter(i, size / row_bytes) * row_bytes / 8],
				   row_bytes) != 0)
				errx(1, "%s: the bytes are wrong", name);
	}

	/* The first way in each direction is the baseline. */
	void time(const char *name, bool write, const std::function<void()> &move,
		  size_t row_bytes = 0)
	{
		double best = 0;

		row_bytes = row_bytes ? row_bytes : size;
		for (int i = 0; i < NTRIES; i++) {
			prepare(write);
			const uint64_t start_ns = now_ns();

			move();
			require(!write || !fsync(fd), "fsync");
			best = std::max(best, 1e3 * (double)size / (double)(now_ns() - start_ns));
			verify(name, write, row_bytes, size / row_bytes);
		}
		if (!baselines[write])
			baselines[write] = best;
		printf("%-36s %8.0f MB/s %6.2f\n", name, best, best / baselines[write]);
	}

	void by_posix(bool write) const
	{
		for (size_t off = 0; off < size; off += CHUNK_BYTES) {
			const ssize_t n = (ssize_t)std::min(CHUNK_BYTES, size - off);

			if (write) {
				check(cudaMemcpy(pinned, buf + off, n, cudaMemcpyDeviceToHost));
				require(pwrite(direct_fd, pinned, n, (off_t)off) == n, "pwrite");
			} else {
				require(pread(direct_fd, pinned, n, (off_t)off) == n, "pread");
				check(cudaMemcpy(buf + off, pinned, n, cudaMemcpyHostToDevice));
			}
		}
	}

	void by_host_call(bool write) const
	{
		check(write ? gnv_pwrite(file, buf, size, 0) : gnv_pread(file, buf, size, 0));
	}

	void by_stream(bool write, size_t n) const
	{
		ssize_t result = 0;

		check(write ? gnv_stream_write(file, buf, n, 0, &result, NULL)
			    : gnv_stream_read(file, buf, n, 0, &result, NULL));
		check(cudaDeviceSynchronize());
		if (result < 0)
			errx(1, "on a stream: %s", strerror((int)-result));
	}

	void by_kernel(bool write) const
	{
		gnv_view view;

		check(write ? gnv_view_get_writable(file, 0, size, NULL, &view)
			    : gnv_view_get(file, NULL, &view));
		move_tiles<<<(unsigned)(size / TILE_BYTES), 256>>>(view, buf, write);
		check(cudaGetLastError());
		check(gnv_view_put(view, NULL));
	}
};

/* NVIDIA's library or ours. It gets a process to itself, since it may hang or crash. */
struct Cufile {
#define CUFILE_MEMBER(result, symbol, parameters)                                                  \
	result(*symbol) parameters = (result(*) parameters)find(#symbol); /* NOLINT(bugprone-*) */
	void *library;
	DROPIN_FUNCTIONS(CUFILE_MEMBER)
	void *handle = nullptr;
	std::string owner = find("gnv_version") ? "gpunvme's " : "NVIDIA's ";

	void *find(const char *symbol) const
	{
		return dlsym(library, symbol);
	}

	static void *load(const char *path)
	{
		void *loaded = dlopen(path, RTLD_NOW);

		if (!loaded)
			errx(1, "%s", dlerror());
		return loaded;
	}

	Cufile(const char *path, const Bench &bench) : library(load(path))
	{
		dropin_descriptor descriptor = {};
		int code;

		descriptor.type = DROPIN_TYPE_FD;
		descriptor.fd = bench.direct_fd;
		if ((code = cuFileHandleRegister(&handle, &descriptor).code))
			errx(1, "%scuFile refuses the file with error %d", owner.c_str(), code);
		if ((code = cuFileBufRegister(bench.buf, bench.size, 0).code))
			printf("cuFile's buffer is not registered: error %d\n", code);
	}

	void time(Bench &bench, bool write) const
	{
		const std::string name = owner + (write ? "cuFileWrite" : "cuFileRead");

		bench.time(name.c_str(), write, [&] {
			const ssize_t n = write ? cuFileWrite(handle, bench.buf, bench.size, 0, 0)
						: cuFileRead(handle, bench.buf, bench.size, 0, 0);

			if (n != (ssize_t)bench.size)
				err(1, "%s gave %zd", name.c_str(), n);
		});
	}
};

static void time_bulk(Bench &bench, bool write, const std::string &how)
{
	const auto time = [&](const std::string &name, const std::function<void()> &move) {
		bench.time((name + how).c_str(), write, move);
	};

	time(write ? "gnv_pwrite" : "gnv_pread", [&] { bench.by_host_call(write); });
	time(write ? "gnv_stream_write" : "gnv_stream_read",
	     [&] { bench.by_stream(write, bench.size); });
	time(write ? "gnv_write_block, 1 MiB each" : "gnv_read_block, 1 MiB each",
	     [&] { bench.by_kernel(write); });
}

/* Rows of less than a block are read with no checksums. */
static void time_rows(Bench &bench, const char *name, By by, size_t row_bytes)
{
	const size_t nrows = bench.size / row_bytes;
	const unsigned nblocks = (unsigned)(nrows / 256);
	std::vector<uint64_t> order(nrows);
	gnv_rows rows = {};
	gnv_file *file;
	void *indices;

	for (size_t i = 0; i < nrows; i++)
		order[i] = scatter(i, nrows);
	check(cudaMalloc(&indices, 8 * nrows));
	check(cudaMemcpy(indices, order.data(), 8 * nrows, cudaMemcpyHostToDevice));
	rows.size = sizeof(rows);
	rows.indices = indices;
	rows.nindices = nrows;
	rows.dst = bench.buf;
	rows.row_bytes = row_bytes;
	check(gnv_fdopen(bench.fd, row_bytes < ROW_BYTES ? GNV_NO_VERIFY : 0, &file));
	const auto move = [&] {
		gnv_view view;

		check(gnv_view_get(file, NULL, &view));
		if (by == By::library)
			check(gnv_view_gather(view, &rows, NULL));
		else if (by == By::warp)
			read_rows<By::warp><<<nblocks, 256>>>(view, bench.buf, row_bytes, 0, NULL);
		else
			read_rows<By::thread>
				<<<nblocks, 256>>>(view, bench.buf, row_bytes, 0, NULL);
		check(cudaGetLastError());
		check(gnv_view_put(view, NULL));
	};

	bench.time(name, false, move, row_bytes);
	check(gnv_close(file));
	check(cudaFree(indices));
}

static void time_scatter(Bench &bench, bool write)
{
	const size_t npages = bench.size / PAGE_BYTES;
	std::vector<gnv_segment> segments;
	ssize_t result;

	for (size_t i = 0; i < npages; i++) {
		const size_t here = i * PAGE_BYTES, there = scatter(i, npages) * PAGE_BYTES;

		segments.push_back({ 0, 0, (off_t)(write ? here : there), PAGE_BYTES,
				     bench.buf + (write ? there : here) });
	}
	const gnv_scatter_list list = { sizeof(list),    (uint32_t)(write ? GNV_WRITE : GNV_READ),
					&bench.file,     1,
					segments.data(), npages,
					&result };
	const auto move = [&] {
		check(gnv_stream_scatter(&list, NULL));
		check(cudaDeviceSynchronize());
	};

	bench.time(write ? "scatter write, 64 KiB pages" : "scatter read, 64 KiB pages", write,
		   move, PAGE_BYTES);
}

static void time_library(Bench &bench, bool write)
{
	time_bulk(bench, write, "");
	std::swap(bench.buf, bench.spare);
	time_bulk(bench, write, ", staged");
	time_scatter(bench, write);
	if (!write) {
		time_rows(bench, "gnv_read, 4 KiB scattered", By::thread, ROW_BYTES);
		time_rows(bench, "gnv_gather_warp, 4 KiB scattered", By::warp, ROW_BYTES);
		time_rows(bench, "gnv_view_gather, 4 KiB scattered", By::library, ROW_BYTES);
		time_rows(bench, "gnv_read, 512 B unverified", By::thread, SECTOR_BYTES);
		time_rows(bench, "gnv_view_gather, 512 B unverified", By::library, SECTOR_BYTES);
	}
	std::swap(bench.buf, bench.spare);
}

/* A figure that is no rate. */
static void amount(const char *name, double value, const char *unit)
{
	printf("%-36s = %.2f %s\n", name, value, unit);
}

/* A latency is the time that one lane takes for one row. No row is read twice. */
static void measure_one_warp(Bench &bench)
{
	long long *cycles;
	size_t nread = 0;
	gnv_view view;

	bench.prepare(false);
	check(cudaMallocManaged(&cycles, sizeof(*cycles)));
	check(gnv_view_get(bench.file, NULL, &view));
	const auto least_cycles = [&](unsigned nlanes) {
		long long least = INT64_MAX;

		for (int i = 0; i < NTRIES; i++, nread += nlanes) {
			read_rows<By::warp>
				<<<1, nlanes>>>(view, bench.buf, ROW_BYTES, nread, cycles);
			check(cudaDeviceSynchronize());
			least = std::min(least, *cycles);
		}
		return (double)least;
	};
	const double all = least_cycles(32), one = least_cycles(1);

	check(gnv_view_put(view, NULL));
	bench.verify("one warp", false, ROW_BYTES, nread);
	amount("one warp's 32 rows", all / one, "latencies");
	check(cudaFree(cycles));
}

static void measure_mean_command(Bench &bench)
{
	const size_t len_bytes = std::min(STREAM_BYTES, bench.size);
	gnv_stats before = {}, after = {};

	before.size = after.size = sizeof(gnv_stats);
	std::swap(bench.buf, bench.spare);
	bench.prepare(false);
	check(gnv_get_stats(bench.file, &before));
	bench.by_stream(false, len_bytes);
	check(gnv_get_stats(bench.file, &after));
	bench.verify("the mean command", false, len_bytes, 1);
	std::swap(bench.buf, bench.spare);
	amount("mean command of a stream read",
	       (double)len_bytes / KIB / (double)(after.commands - before.commands), "KiB");
}

/* They are enqueued together, and run one after another. The first tries make their memory. */
static void measure_small_calls(Bench &bench)
{
	const size_t nrows = bench.size / ROW_BYTES;
	uint64_t least_ns = UINT64_MAX;
	ssize_t result;

	for (int i = 0; i < NTRIES; i++) {
		bench.prepare(false);
		const uint64_t start_ns = now_ns();

		for (size_t row = 0; row < NSMALL_CALLS; row++)
			check(gnv_stream_read(bench.file, bench.buf + row * ROW_BYTES, ROW_BYTES,
					      (off_t)(scatter(row, nrows) * ROW_BYTES), &result,
					      NULL));
		check(cudaDeviceSynchronize());
		least_ns = std::min(least_ns, now_ns() - start_ns);
		bench.verify("small stream reads", false, ROW_BYTES, NSMALL_CALLS);
	}
	amount("a stream read of 4 KiB", (double)least_ns / NSMALL_CALLS / NS_PER_US, "us");
}

static double free_device_kib()
{
	size_t free_bytes, total_bytes;

	check(cudaMemGetInfo(&free_bytes, &total_bytes));
	return (double)free_bytes / KIB;
}

static void measure_view(const char *name, const std::function<int(gnv_view *)> &take)
{
	const double before_kib = free_device_kib();
	const uint64_t start_ns = now_ns();
	gnv_view view;

	check(take(&view));
	amount(name, (double)(now_ns() - start_ns) / NS_PER_US, "us");
	amount(name, before_kib - free_device_kib(), "KiB of device memory");
	check(gnv_view_put(view, NULL));
}

/* It must come first, since the library keeps the memory of views that were put. */
static void measure_views(const Bench &bench)
{
	std::string path = bench.path + ".XXXXXX";
	const int fd = mkstemp(path.data());
	gnv_file *other;

	require(fd >= 0 && !unlink(path.c_str()) && pwrite(fd, "x", 1, 0) == 1, path.c_str());
	check(gnv_fdopen(fd, 0, &other));
	const auto of_other = [&](gnv_view *view) { return gnv_view_get(other, NULL, view); };

	measure_view("a first view, with its queues", of_other);
	if (pwrite(fd, "x", 1, SPARSE_BYTES - 1) == 1)
		measure_view("a view of a sparse 10 TiB", of_other);
	else
		printf("skipped a view of a sparse 10 TiB: %s\n", strerror(errno));
	measure_view("a view of 1 MiB of the file", [&](gnv_view *view) {
		return gnv_view_get_range(bench.file, 0, MIB, NULL, view);
	});
	measure_view("a view of the file",
		     [&](gnv_view *view) { return gnv_view_get(bench.file, NULL, view); });
	check(gnv_close(other));
	close(fd);
}

int main(int argc, char **argv)
{
	const size_t size_mib = argc >= 3 ? strtoul(argv[2], NULL, 10) : 512;
	std::unique_ptr<Cufile> cufile;

	if (argc < 2 || argc > 4 || !size_mib || size_mib > 2000)
		errx(2, "usage: timing FOLDER [MIB, up to 2000 [LIBCUFILE]]");
	setlinebuf(stdout);
	find_gpu();
#ifdef GNV_SIMULATED
	printf("simulated: these figures say nothing about a GPU\n");
#endif
	Bench bench(argv[1], size_mib * MIB);

	if (argc == 4)
		cufile = std::make_unique<Cufile>(argv[3], bench);
	require(!unlink(bench.path.c_str()), bench.path.c_str());
	printf("%zu MiB on the %s path; the best of %d, and its ratio to %s POSIX calls\n",
	       size_mib, gnv_path_name(bench.file), NTRIES,
	       bench.direct_fd == bench.fd ? "buffered" : "O_DIRECT");
	if (!cufile) {
		measure_views(bench);
		measure_one_warp(bench);
		measure_mean_command(bench);
		measure_small_calls(bench);
	}
	for (const bool write : { false, true }) {
		bench.time(write ? "cudaMemcpy + pwrite" : "pread + cudaMemcpy", write,
			   [&] { bench.by_posix(write); });
		if (cufile)
			cufile->time(bench, write);
		else
			time_library(bench, write);
	}
	printf("all bytes were verified\n");
}
