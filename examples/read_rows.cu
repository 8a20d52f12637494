/* Reads a file from inside a kernel. Each thread fetches one row, by its byte offset, and the
 * host then compares the result with what stdio reads. It stands alone, to be copied. */
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda_runtime.h>
#include <vector>

#include <gpunvme_device.cuh>

__global__ void read_rows(gnv_view view, char *out, size_t row_bytes, size_t first, size_t n)
{
	size_t at = ((size_t)blockIdx.x * blockDim.x + threadIdx.x) * row_bytes;

	if (at < n)
		gnv_read(view, out + at, n - at < row_bytes ? n - at : row_bytes, first + at);
}

static void require(bool ok, const char *what, const char *why)
{
	if (!ok) {
		fprintf(stderr, "read_rows: %s: %s\n", what, why);
		exit(1);
	}
}

static void require(cudaError_t err, const char *what)
{
	require(err == cudaSuccess, what, cudaGetErrorString(err));
}

static void require_gnv(int result, const char *what)
{
	require(result >= 0, what, gnv_last_error());
}

int main(int argc, char **argv)
{
	const size_t row_bytes = argc == 3 ? strtoul(argv[2], NULL, 10) : 1536;
	std::chrono::duration<double> elapsed{};
	gnv_stats stats = {};
	cudaDeviceProp gpu;
	gnv_file *file;
	gnv_view view;
	char *out;

	require(argc >= 2 && argc <= 3 && row_bytes && row_bytes <= 1 << 20, "usage",
		"read_rows FILE [ROW_BYTES, up to 1048576]");
	if (cudaError_t err = cudaGetDeviceProperties(&gpu, 0)) {
		fprintf(stderr, "read_rows: no usable GPU: %s\n", cudaGetErrorString(err));
		return 77;
	}
	require_gnv(gnv_open(argv[1], O_RDONLY, 0, &file), "gnv_open");
	/* The file goes through a window of whole rows, so it may be larger than GPU memory. */
	const size_t window = (8 << 20) / row_bytes * row_bytes;
	/* cudaMalloc() would do, but on the direct path the SSD fills this memory itself. */
	require_gnv(gnv_mem_alloc(file, window, GNV_MEMORY_DEVICE, (void **)&out), "gnv_mem_alloc");
	require_gnv(gnv_view_get(file, NULL, &view), "gnv_view_get");
	printf("kernel on %s, path %s\n", gpu.name, gnv_view_path_name(view));

	std::vector<char> got(window), want(window);
	FILE *plain = fopen(argv[1], "rb");
	require(plain, argv[1], "cannot open it");
	for (size_t first = 0; first < view.size; first += window) {
		const size_t n = std::min<size_t>(window, view.size - first);
		const unsigned nblocks = (unsigned)((n - 1) / row_bytes / 256 + 1);
		const auto start = std::chrono::steady_clock::now();

		read_rows<<<nblocks, 256>>>(view, out, row_bytes, first, n);
		require(cudaGetLastError(), "launch");
		require(cudaDeviceSynchronize(), "kernel");
		elapsed += std::chrono::steady_clock::now() - start;
		require(cudaMemcpy(got.data(), out, n, cudaMemcpyDeviceToHost), "cudaMemcpy");
		if (fread(want.data(), 1, n, plain) != n ||
		    memcmp(got.data(), want.data(), n) != 0) {
			require_gnv(gnv_view_put(view, NULL), "gnv_read");
			require(false, argv[1], "the kernel and stdio read different bytes");
		}
	}
	fclose(plain);
	require_gnv(gnv_view_put(view, NULL), "gnv_read");

	stats.size = sizeof(stats);
	gnv_get_stats(file, &stats);
	printf("%zu rows of %zu bytes match, at %.1f MB/s on %s; %zu bytes in place, %zu staged\n",
	       (size_t)(view.size + row_bytes - 1) / row_bytes, row_bytes,
	       view.size ? view.size / elapsed.count() / 1e6 : 0, gpu.name,
	       (size_t)stats.bytes_in_place, (size_t)stats.bytes_staged);
	gnv_mem_free(out);
	gnv_close(file);
}
