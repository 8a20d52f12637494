/* What the library's tests share. They make their files under $TMPDIR, and expect to read them by
 * the path that GNV_TEST_PATH names (`local` by default), and kernels by GNV_TEST_VIEW_PATH. */
#ifndef TESTS_LIB_COMMON_CUH
#define TESTS_LIB_COMMON_CUH

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda_runtime.h>
#include <dirent.h>
#include <filesystem>
#include <fstream>
#include <string>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

#include "common/util.h"
#include "gpunvme_device.cuh"
#include "tests/unit/unit.h"
#ifdef GNV_SIMULATED
#include "simt.h"
#endif

#define CUDA_OK(call) ck_assert_int_eq(call, cudaSuccess)
#define GNV_OK(call)                                                                               \
	do {                                                                                       \
		long result_ = (call);                                                             \
		ck_assert_msg(result_ == 0, "%s gave %ld: %s", #call, result_, gnv_last_error());  \
	} while (0)

using Bytes = std::vector<uint8_t>;

constexpr uint8_t GUARD = 0xa5;
constexpr size_t BLOCK = GNV_BLOCK_BYTES;

inline std::string setting(const char *name, const std::string &otherwise)
{
	const char *value = getenv(name);

	return value ? value : otherwise;
}

inline std::string expected_path()
{
	return setting("GNV_TEST_PATH", "local");
}

inline std::string expected_view_path()
{
	return setting("GNV_TEST_VIEW_PATH", expected_path());
}

inline bool on_volume()
{
	return expected_path() != "local";
}

inline bool on_ssd()
{
	return expected_path() == "direct" || expected_path() == "relay";
}

/* Then what is written is always staged, since the caller's own bytes must stay as they are. */
inline bool library_encrypts()
{
	return on_ssd() && !setting("GPUNVME_TEST_ENCRYPTED", "").empty();
}

inline bool has_peer_dma()
{
	return on_ssd() && getenv("GNV_SIMT_BAR");
}

/* Sizes and counts shrink by GNV_TEST_SHRINK, where the machine is emulated. */
inline size_t scaled(size_t count)
{
	return count / std::stoul(setting("GNV_TEST_SHRINK", "1"));
}

inline Bytes pattern(size_t len_bytes, uint64_t salt, uint64_t off_bytes = 0)
{
	Bytes bytes(len_bytes);

	unit_pattern(bytes.data(), len_bytes, off_bytes, salt);
	return bytes;
}

inline void write_at(int fd, const Bytes &bytes, size_t off_bytes)
{
	ck_assert_int_eq(pwrite(fd, bytes.data(), bytes.size(), (off_t)off_bytes), bytes.size());
}

/* Makes a sparse file of many extents, written in a shuffled order, and gives its contents. */
inline Bytes make_ragged_file(const char *path, size_t size_bytes, uint64_t seed)
{
	int fd = open(path, O_RDWR | O_CREAT | O_TRUNC, 0600);
	Bytes contents(size_bytes);

	ck_assert_int_eq(ftruncate(fd, (off_t)size_bytes), 0);
	for (size_t i = 0; i < size_bytes / (8 * BLOCK); i++) {
		size_t off = unit_random(&seed) % size_bytes;
		Bytes run = pattern(
			std::min<size_t>(unit_random(&seed) % (12 * BLOCK), size_bytes - off), i,
			off);

		write_at(fd, run, off);
		std::copy(run.begin(), run.end(), contents.begin() + (ptrdiff_t)off);
	}
	close(fd);
	return contents;
}

inline gnv_file *open_file(const char *path, int oflags = O_RDONLY, unsigned flags = 0)
{
	const std::string expected = expected_path();
	gnv_file *file;

	GNV_OK(gnv_open(path, oflags, flags, &file));
	ck_assert_msg(gnv_path_name(file) == expected, "the path is %s, not %s: %s",
		      gnv_path_name(file), expected.c_str(), gnv_path_reason(file));
	return file;
}

inline gnv_stats stats_of(gnv_file *file)
{
	gnv_stats stats = {};

	stats.size = sizeof(stats);
	GNV_OK(gnv_get_stats(file, &stats));
	return stats;
}

inline gnv_volume_stats volume_stats(gnv_file *file)
{
	gnv_volume_stats stats = {};

	stats.size = sizeof(stats);
	GNV_OK(gnv_get_volume_stats(file, &stats));
	return stats;
}

inline void expect_bytes(const uint8_t *got, const uint8_t *want, size_t len_bytes)
{
	if (!len_bytes || !memcmp(got, want, len_bytes))
		return;
	size_t at = std::mismatch(got, got + len_bytes, want).first - got;

	ck_abort_msg("byte %zu of %zu is %#x, not %#x", at, len_bytes, got[at], want[at]);
}

inline void expect_bytes(const Bytes &got, const Bytes &want)
{
	ck_assert_uint_eq(got.size(), want.size());
	expect_bytes(got.data(), want.data(), want.size());
}

/* From any kind of memory. */
inline Bytes fetch(const void *ptr, size_t len_bytes)
{
	Bytes bytes(len_bytes);

	CUDA_OK(cudaMemcpy(bytes.data(), ptr, len_bytes, cudaMemcpyDefault));
	return bytes;
}

inline Bytes read_bytes(gnv_file *file, size_t n, off_t off)
{
	Bytes bytes(n);
	ssize_t got = gnv_pread(file, bytes.data(), n, off);

	ck_assert_msg(got >= 0, "gnv_pread gave %zd: %s", got, gnv_last_error());
	bytes.resize((size_t)got);
	return bytes;
}

/* Gives another thread or process time to do what it has been told to. */
template <class Condition> void eventually(const char *what, Condition condition)
{
	for (int i = 0; !condition(); i++) {
		ck_assert_msg(i < 60000, "never happened: %s", what);
		usleep(1000);
	}
}

inline size_t count_threads(const std::string &wanted)
{
	size_t count = 0;

	for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
		std::string name;

		std::ifstream(task.path() / "comm") >> name;
		count += name == wanted;
	}
	return count;
}

/* What is open, in the process's descriptor table and in the one that the library keeps apart. */
inline std::vector<std::filesystem::path> open_descriptors()
{
	std::vector<std::filesystem::path> tables = { "/proc/self/fd" }, targets;
	std::error_code gone;

	for (const auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
		std::string name;

		std::ifstream(task.path() / "comm") >> name;
		if (name == "gnv-annex" && tables.size() == 1)
			tables.push_back(task.path() / "fd");
	}
	for (const auto &table : tables)
		for (const auto &entry : std::filesystem::directory_iterator(table))
			targets.push_back(std::filesystem::read_symlink(entry, gone));
	return targets;
}

/* A controller that was busy has extra threads for a while, each with descriptors of its own. */
inline size_t count_descriptors()
{
	eventually("the extra threads end", [] { return count_threads("gnv-ctl") <= 1; });
	return open_descriptors().size();
}

inline void expect_child_passed(pid_t child)
{
	int status;

	ck_assert_int_eq(waitpid(child, &status, 0), child);
	ck_assert_int_eq(status, 0);
}

enum Kind {
	PLAIN,
	SHARED,
	PINNED,
	MANAGED,
	DEVICE,
	DEVICE_BUFFER,
	REGISTERED,
	NKINDS
};

inline uint8_t *allocate(gnv_file *file, int kind, size_t len_bytes)
{
	void *ptr = NULL;

	if (kind == PLAIN)
		ptr = aligned_alloc(BLOCK, len_bytes);
	else if (kind == PINNED)
		CUDA_OK(cudaMallocHost(&ptr, len_bytes));
	else if (kind == MANAGED)
		CUDA_OK(cudaMallocManaged(&ptr, len_bytes));
	else if (kind == DEVICE || kind == REGISTERED)
		CUDA_OK(cudaMalloc(&ptr, len_bytes));
	else
		GNV_OK(gnv_mem_alloc(file, len_bytes,
				     kind == SHARED ? GNV_MEMORY_HOST : GNV_MEMORY_DEVICE, &ptr));
	if (kind == REGISTERED)
		GNV_OK(gnv_mem_register(file, ptr, len_bytes));
	return (uint8_t *)ptr;
}

inline void expect_refusal(long result, int err, const char *words)
{
	ck_assert_int_eq(result, err);
	ck_assert_msg(strstr(gnv_last_error(), words), "no '%s' in '%s'", words, gnv_last_error());
}

/* For one thread. These two are templates so that a program need not use them. */
template <class Byte> __global__ void fill_slowly(Byte *buf, size_t n)
{
	for (int i = 0; i < 100; i++)
		__nanosleep(500000);
	memset(buf, GUARD, n);
}

template <class = void> __global__ void crash()
{
	__trap();
}

inline cudaStream_t make_stream(unsigned flags = cudaStreamNonBlocking)
{
	cudaStream_t stream;

	CUDA_OK(cudaStreamCreateWithFlags(&stream, flags));
	return stream;
}

/* Holds a stream up until it is opened. */
struct Gate {
	std::atomic<bool> open{ false };

	explicit Gate(cudaStream_t stream)
	{
		CUDA_OK(cudaLaunchHostFunc(
			stream,
			[](void *gate) {
				while (!((Gate *)gate)->open)
					usleep(100);
			},
			this));
	}
};

#endif
