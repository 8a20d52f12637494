/* A client that scripts can steer. It opens FILE, prints its path and the reason, and then answers
 * each line of its input with one line:
 *
 *   read OFF N [shared|device]  gnv_pread():                       RESULT CRC32C MESSAGE
 *   write OFF N [shared|device] gnv_pwrite() of Ws, if GNV_TEST_OFLAGS lets it: RESULT MESSAGE
 *   fsync                       gnv_fsync():                       RESULT
 *   close                       gnv_close(), which keeps the buffers:  RESULT
 *   ranges N LEN                N adjacent ranges:                 RESULT RESULT...
 *   batch N LEN [OFF]           the same in a batch:               RESULT RESULT... MESSAGE
 *   crowd N LEN                 the same, by a thread for each:    RESULT...
 *   view [DEPTH]                gnv_view_get():                    RESULT PATH REASON
 *   kernel OFF N                gnv_read() of 4 KiB rows:          FIRST-ERROR CRC32C
 *   tickets OFF N               the same by gnv_read_async() and gnv_await()
 *   gather OFF N                gnv_view_gather() of 4 KiB rows:   RESULT CRC32C
 *   leak N                      gnv_read_async() of N blocks, never awaited:  0
 *   writable OFF N              gnv_view_get_writable():           RESULT PATH REASON
 *   store OFF N                 gnv_write() of Ws:                 RESULT
 *   rewrite OFF N               says "looping", and until it is killed, fills the range with one
 *                               byte after another, each through a write view
 *   stream OFF N                gnv_stream_read(), to its end:     RESULT CRC32C
 *   stream_write OFF N          gnv_stream_write() of Ws, to its end: RESULT MESSAGE
 *   scatter COUNT N [write|rewrite]  gnv_stream_scatter() of FILE0, FILE1...: 8 segments of N bytes
 *                               each, with a gap of 77 in the middle. It writes Ws, or loops as
 *                               `rewrite` does:                    RESULT... CRC32C-OF-THE-LAST
 *   put                         gnv_view_put():                    RESULT MESSAGE
 *   loop host|kernel            says "looping", and reads the whole file until it is killed or
 *                               has more input; compares with ORIGINAL:  ROUNDS-RIGHT ROUNDS-WRONG
 *
 * It leaves everything open when its input ends, which must be harmless. */
#include <fstream>
#include <iostream>
#include <isa-l/crc.h>
#include <iterator>
#include <numeric>
#include <poll.h>
#include <sstream>
#include <thread>

#include "tests/lib/common.cuh"

extern "C" {
#include "common/crypto/crc32c.h"
}

constexpr size_t ROOM = 8 * MIB;

static __global__ void read_rows(gnv_view view, uint8_t *out, size_t off, size_t n, unsigned *error)
{
	size_t at = ((size_t)blockIdx.x * blockDim.x + threadIdx.x) * BLOCK;
	ssize_t result =
		at < n ? gnv_read(view, out + at, n - at < BLOCK ? n - at : BLOCK, off + at) : 0;

	if (result < 0)
		atomicCAS(error, 0U, (unsigned)-result);
}

static __global__ void await_rows(gnv_view view, uint8_t *out, size_t off, size_t n,
				  unsigned *error)
{
	size_t at = ((size_t)blockIdx.x * blockDim.x + threadIdx.x) * BLOCK;
	gnv_ticket ticket = gnv_read_async(view, out + at, at < n ? gnv_min(n - at, BLOCK) : 0,
					   (off_t)(off + at));
	ssize_t result = gnv_await(&ticket);

	if (result < 0)
		atomicCAS(error, 0U, (unsigned)-result);
}

static __global__ void start_rows(gnv_view view, uint8_t *out)
{
	gnv_read_async(view, out + threadIdx.x * BLOCK, BLOCK, (off_t)(threadIdx.x * BLOCK));
}

static __global__ void write_range(gnv_view view, const uint8_t *src, size_t off, size_t n,
				   ssize_t *result)
{
	*result = gnv_write_warp(view, src, n, (off_t)off);
}

struct Client {
	gnv_file *file = nullptr;
	std::string path;
	gnv_view view = {};
	Bytes got = Bytes(ROOM), original;
	void *buffers[2] = {};
	unsigned *error = nullptr;
	ssize_t *stored = nullptr;

	uint8_t *buffer(gnv_memory memory)
	{
		if (!buffers[memory] && gnv_mem_alloc(file, ROOM, memory, &buffers[memory])) {
			std::cerr << "client: " << gnv_last_error() << '\n';
			exit(1);
		}
		return (uint8_t *)buffers[memory];
	}

	uint8_t *buffer(const std::string &memory)
	{
		if (memory.empty())
			return got.data();
		return buffer(memory == "shared" ? GNV_MEMORY_HOST : GNV_MEMORY_DEVICE);
	}

	ssize_t write(size_t off, size_t n, const std::string &memory)
	{
		cudaMemcpy(buffer(memory), Bytes(n, 'W').data(), n, cudaMemcpyDefault);
		return gnv_pwrite(file, buffer(memory), n, (off_t)off);
	}

	ssize_t read(size_t off, size_t n, const std::string &memory)
	{
		uint8_t *buf = buffer(memory);
		ssize_t result = gnv_pread(file, buf, n, (off_t)off);

		if (result > 0 && memory == "device")
			cudaMemcpy(got.data(), buf, result, cudaMemcpyDefault);
		else if (result > 0)
			memmove(got.data(), buf, result);
		return result;
	}

	ssize_t stream(size_t off, size_t n)
	{
		ssize_t result = 0;
		int err = gnv_stream_read(file, buffer(GNV_MEMORY_DEVICE), n, (off_t)off, &result,
					  NULL);

		cudaMemcpy(got.data(), buffer(GNV_MEMORY_DEVICE), n, cudaMemcpyDefault);
		return err ? err : result;
	}

	ssize_t stream_write(size_t off, size_t n)
	{
		ssize_t result = 0;

		cudaMemset(buffer(GNV_MEMORY_DEVICE), 'W', n);
		int err = gnv_stream_write(file, buffer(GNV_MEMORY_DEVICE), n, (off_t)off, &result,
					   NULL);

		cudaDeviceSynchronize();
		return err ? err : result;
	}

	void scatter(uint32_t nfiles, size_t n, const std::string &how)
	{
		uint8_t *buf = buffer(GNV_MEMORY_DEVICE);
		std::vector<gnv_file *> files(nfiles);
		std::vector<ssize_t> results(nfiles);
		std::vector<gnv_segment> segments;

		for (uint32_t i = 0; i < 8 * nfiles; i++)
			segments.push_back({ i / 8, 0, (off_t)(i % 8 * n + i % 8 / 4 * 77), n,
					     buf + (8 * nfiles - 1 - i) * n });
		for (uint32_t i = 0; i < nfiles; i++)
			if (gnv_open((path + std::to_string(i)).c_str(), O_RDWR, 0, &files[i]))
				exit(1);
		const gnv_scatter_list list = { sizeof(list),    how.empty() ? GNV_READ : GNV_WRITE,
						files.data(),    nfiles,
						segments.data(), segments.size(),
						results.data() };

		for (int byte = 'W'; byte == 'W' || how == "rewrite"; byte++) {
			cudaMemset(buf, byte, segments.size() * n);
			if (gnv_stream_scatter(&list, NULL) || cudaDeviceSynchronize())
				exit(1);
			if (byte == 'W' && how == "rewrite")
				std::cout << "looping" << std::endl;
		}
		for (size_t i = 0; i < 8; i++)
			cudaMemcpy(&got[i * n], buf + (7 - i) * n, n, cudaMemcpyDefault);
		for (uint32_t i = 0; i < nfiles; i++) {
			std::cout << results[i] << ' ';
			gnv_close(files[i]);
		}
		std::cout << crc32c(got.data(), 8 * n);
	}

	int gather(size_t off, size_t n)
	{
		gnv_rows rows = { sizeof(rows), 0, nullptr,    n / BLOCK, buffer(GNV_MEMORY_DEVICE),
				  BLOCK,        0, (off_t)off, 0 };
		int64_t *indices;

		cudaMallocManaged(&indices, rows.nindices * sizeof(*indices));
		std::iota(indices, indices + rows.nindices, 0);
		rows.indices = indices;
		int err = gnv_view_gather(view, &rows, NULL);

		cudaMemcpy(got.data(), rows.dst, n, cudaMemcpyDefault);
		cudaFree(indices);
		return err;
	}

	int take_view(uint32_t depth)
	{
		const gnv_view_options options = { sizeof(options), 1, depth, 0, 0 };

		buffer(GNV_MEMORY_DEVICE);
		return gnv_view_get(file, &options, &view);
	}

	int kernel(size_t off, size_t n, decltype(read_rows) *rows = read_rows)
	{
		if (!error)
			cudaMallocManaged(&error, sizeof(*error));
		*error = 0;
		rows<<<(unsigned)(n / BLOCK / 64 + 1), 64>>>(view, buffer(GNV_MEMORY_DEVICE), off,
							     n, error);
		cudaMemcpy(got.data(), buffer(GNV_MEMORY_DEVICE), n, cudaMemcpyDefault);
		return -(int)*error;
	}

	int take_write_view(size_t off, size_t n)
	{
		const gnv_view_options options = { sizeof(options), 1, 16, 0, 0 };

		buffer(GNV_MEMORY_DEVICE);
		return gnv_view_get_writable(file, (off_t)off, n, &options, &view);
	}

	ssize_t store(size_t off, size_t n, int byte)
	{
		if (!stored)
			cudaMallocManaged(&stored, sizeof(*stored));
		cudaMemset(buffer(GNV_MEMORY_DEVICE), byte, n);
		write_range<<<1, 32>>>(view, buffer(GNV_MEMORY_DEVICE), off, n, stored);
		cudaDeviceSynchronize();
		return *stored;
	}

	void rewrite(size_t off, size_t n)
	{
		for (int byte = 1;; byte++) {
			if (take_write_view(off, n) || store(off, n, byte) < 0 ||
			    gnv_view_put(view, NULL))
				exit(1);
			if (byte == 1)
				std::cout << "looping" << std::endl;
		}
	}

	void loop(bool by_kernel)
	{
		const size_t n = original.size();
		pollfd input = { STDIN_FILENO, POLLIN, 0 };
		size_t counts[2] = {};

		if (by_kernel && take_view(0))
			exit(1);
		do {
			memset(got.data(), 0, n);
			bool read_all =
				by_kernel ? !kernel(0, n) : read(0, n, "shared") == (ssize_t)n;

			counts[!read_all || memcmp(got.data(), original.data(), n) != 0]++;
			if (counts[0] + counts[1] == 1)
				std::cout << "looping" << std::endl;
		} while (!poll(&input, 1, 0));
		std::cout << counts[0] << ' ' << counts[1];
	}

	void ranges(size_t count, size_t len)
	{
		std::vector<gnv_range> list;

		for (size_t i = 0; i < count; i++)
			list.push_back({ &got[i * len], len, (off_t)(i * len), 0 });
		std::cout << gnv_pread_ranges(file, list.data(), count);
		for (const gnv_range &range : list)
			std::cout << ' ' << range.result;
	}

	void batch(size_t count, size_t len, size_t off)
	{
		std::vector<gnv_event> events(count);
		std::vector<ssize_t> results(count);
		std::vector<gnv_io> ios;
		gnv_batch *started;

		for (size_t i = 0; i < count; i++)
			ios.push_back({ file, &got[i * len], len, (off_t)(off + i * len),
					&results[i], GNV_READ, 0 });
		if (gnv_batch_create(&started) || gnv_batch_submit(started, ios.data(), count) ||
		    gnv_batch_wait(started, events.data(), count, count, -1) != (ssize_t)count)
			exit(1);
		for (const gnv_event &event : events)
			*(ssize_t *)event.cookie = event.result;
		const int err = gnv_batch_finish(started);

		std::cout << err;
		for (ssize_t result : results)
			std::cout << ' ' << result;
		std::cout << ' ' << (err ? gnv_last_error() : "");
	}

	void crowd(size_t count, size_t each)
	{
		std::vector<ssize_t> results(count);
		std::vector<std::thread> threads;

		for (size_t i = 0; i < count; i++)
			threads.emplace_back([&, i] {
				results[i] =
					gnv_pread(file, &got[i * each], each, (off_t)(i * each));
			});
		for (size_t i = 0; i < count; i++) {
			threads[i].join();
			std::cout << results[i] << ' ';
		}
	}

	void answer(const std::string &line)
	{
		std::istringstream words(line);
		std::string verb, word;
		size_t first = 0, second = 0;
		ssize_t result;

		words >> verb;
		if (verb != "loop")
			words >> first >> second;
		words >> word;
		if (verb == "read") {
			result = read(first, second, word);
			std::cout << result << ' '
				  << crc32c(got.data(), std::max<ssize_t>(result, 0)) << ' '
				  << (result < 0 ? gnv_last_error() : "");
		} else if (verb == "write") {
			result = write(first, second, word);
			std::cout << result << ' ' << (result < 0 ? gnv_last_error() : "");
		} else if (verb == "fsync") {
			std::cout << gnv_fsync(file);
		} else if (verb == "close") {
			std::cout << gnv_close(file);
		} else if (verb == "ranges") {
			ranges(first, second);
		} else if (verb == "crowd") {
			crowd(first, second);
		} else if (verb == "batch") {
			batch(first, second, strtoul(word.c_str(), nullptr, 10));
		} else if (verb == "view" || verb == "writable") {
			result = verb == "view" ? take_view(first) : take_write_view(first, second);
			std::cout << result << ' ' << (result ? "none" : gnv_view_path_name(view))
				  << ' '
				  << (result ? gnv_last_error() : gnv_view_path_reason(view));
		} else if (verb == "kernel" || verb == "tickets") {
			result = kernel(first, second, verb == "kernel" ? read_rows : await_rows);
			std::cout << result << ' ' << crc32c(got.data(), second);
		} else if (verb == "gather") {
			result = gather(first, second);
			std::cout << result << ' ' << crc32c(got.data(), second);
		} else if (verb == "leak") {
			start_rows<<<1, (unsigned)first>>>(view, buffer(GNV_MEMORY_DEVICE));
			std::cout << cudaDeviceSynchronize();
		} else if (verb == "store") {
			std::cout << store(first, second, 'W');
		} else if (verb == "rewrite") {
			rewrite(first, second);
		} else if (verb == "stream") {
			result = stream(first, second);
			std::cout << result << ' ' << crc32c(got.data(), second);
		} else if (verb == "stream_write") {
			result = stream_write(first, second);
			std::cout << result << ' ' << (result < 0 ? gnv_last_error() : "");
		} else if (verb == "scatter") {
			scatter((uint32_t)first, second, word);
		} else if (verb == "put") {
			result = gnv_view_put(view, NULL);
			std::cout << result << ' ' << (result ? gnv_last_error() : "");
		} else if (verb == "loop") {
			loop(word == "kernel");
		}
		std::cout << std::endl;
	}
};

int main(int argc, char **argv)
{
	Client client;

	if (argc < 2 || gnv_open(argv[1], std::stoi(setting("GNV_TEST_OFLAGS", "0")),
				 std::stoul(setting("GNV_TEST_FLAGS", "0")), &client.file)) {
		std::cerr << "client: "
			  << (argc < 2 ? "usage: client FILE [ORIGINAL]" : gnv_last_error())
			  << '\n';
		return 1;
	}
	client.path = argv[1];
	if (argc > 2) {
		std::ifstream in(argv[2], std::ios::binary | std::ios::ate);

		client.original.resize(in.tellg());
		in.seekg(0).read((char *)client.original.data(),
				 (std::streamsize)client.original.size());
	}
	std::cout << gnv_path_name(client.file) << ' ' << gnv_path_reason(client.file) << std::endl;
	for (std::string line; std::getline(std::cin, line);)
		client.answer(line);
}
