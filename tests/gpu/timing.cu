/* timing FOLDER [MIB [LIBCUFILE]]: times each way to move a file to and from GPU memory, or else
 * that cuFile library, and checks the bytes.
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
constexpr size_t TILE_BYTES = MIB, ROW_BYTES = 4096;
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
static __global__ void read_rows(gnv_view view, char *buf)
{
	const size_t index = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
	const size_t off = index * 2654435761U % (view.size / ROW_BYTES) * ROW_BYTES;

	gnv_gather_warp(view, buf + off, ROW_BYTES, off);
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

	void verify(const char *name, bool write)
	{
		if (!write)
			check(cudaMemcpy(seen.data(), buf, size, cudaMemcpyDeviceToHost));
		if ((write && pread(fd, seen.data(), size, 0) != (ssize_t)size) || seen != contents)
			errx(1, "%s: the bytes are wrong", name);
	}

	/* The first way in each direction is the baseline. */
	void time(const char *name, bool write, const std::function<void()> &move)
	{
		double best = 0;

		for (int i = 0; i < NTRIES; i++) {
			prepare(write);
			const uint64_t start_ns = now_ns();

			move();
			require(!write || !fsync(fd), "fsync");
			best = std::max(best, 1e3 * (double)size / (double)(now_ns() - start_ns));
			verify(name, write);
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

	void by_stream(bool write) const
	{
		ssize_t result = 0;

		check(write ? gnv_stream_write(file, buf, size, 0, &result, NULL)
			    : gnv_stream_read(file, buf, size, 0, &result, NULL));
		check(cudaDeviceSynchronize());
		if (result < 0)
			errx(1, "on a stream: %s", strerror((int)-result));
	}

	void by_kernel(bool write, bool in_rows = false) const
	{
		gnv_view view;

		check(write ? gnv_view_get_writable(file, 0, size, NULL, &view)
			    : gnv_view_get(file, NULL, &view));
		if (in_rows)
			read_rows<<<(unsigned)(size / ROW_BYTES / 256), 256>>>(view, buf);
		else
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

static void time_library(Bench &bench, bool write)
{
	bench.time(write ? "gnv_pwrite" : "gnv_pread", write, [&] { bench.by_host_call(write); });
	bench.time(write ? "gnv_stream_write" : "gnv_stream_read", write,
		   [&] { bench.by_stream(write); });
	bench.time(write ? "gnv_write_block, 1 MiB each" : "gnv_read_block, 1 MiB each", write,
		   [&] { bench.by_kernel(write); });
	if (!write)
		bench.time("gnv_gather_warp, 4 KiB scattered", false,
			   [&] { bench.by_kernel(false, true); });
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
