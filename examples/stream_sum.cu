/* stream_sum FILE: adds up a file of float32, of any size, in one kernel and 16 MiB of GPU memory.
 * Each block of threads has two tiles: it sums one while the other is being read. */
#include <numeric>

#include "example.cuh"

constexpr unsigned NBLOCKS = 16, NTHREADS = 64;
constexpr size_t SHARE_BYTES = 8192; /* a thread's part of a tile: always one command */
constexpr size_t TILE_BYTES = NTHREADS * SHARE_BYTES;

__device__ gnv_ticket fetch(gnv_view view, char *tile, size_t off)
{
	size_t mine = threadIdx.x * SHARE_BYTES;

	/* Past the end of the file, this reads nothing. */
	return gnv_read_async(view, tile + mine, SHARE_BYTES, off + mine);
}

__global__ void sum(gnv_view view, char *tiles, double *sums)
{
	const size_t stride = gridDim.x * TILE_BYTES;
	char *front = tiles + TILE_BYTES * 2 * blockIdx.x, *back = front + TILE_BYTES;
	gnv_ticket ticket = fetch(view, front, blockIdx.x * TILE_BYTES);
	double total = 0;

	for (size_t off = blockIdx.x * TILE_BYTES; off < view.size; off += stride) {
		const size_t n = view.size - off < TILE_BYTES ? view.size - off : TILE_BYTES;
		char *tile = front;

		gnv_await(&ticket); /* gnv_view_put() reports any error */
		__syncthreads(); /* the front tile is whole, and everyone has left the back one */
		ticket = fetch(view, back, off + stride);
		for (size_t i = threadIdx.x; i < n / sizeof(float); i += NTHREADS)
			total += ((const float *)tile)[i];
		front = back;
		back = tile;
	}
	gnv_await(&ticket);
	sums[blockIdx.x * NTHREADS + threadIdx.x] = total;
}

int main(int argc, char **argv)
{
	gnv_file *file;
	gnv_view view;
	double *sums;
	void *tiles;

	if (argc != 2)
		errx(2, "usage: stream_sum FILE");
	find_gpu();
	check(gnv_open(argv[1], O_RDONLY, 0, &file));
	/* cudaMalloc() would do, but on the direct path the SSD fills this memory itself. */
	check(gnv_mem_alloc(file, TILE_BYTES * 2 * NBLOCKS, GNV_MEMORY_DEVICE, &tiles));
	check(cudaMallocManaged(&sums, sizeof(*sums) * NBLOCKS * NTHREADS));
	check(gnv_view_get(file, NULL, &view));
	if (view.size % sizeof(float))
		errx(1, "%s: not a whole number of float32", argv[1]);

	sum<<<NBLOCKS, NTHREADS>>>(view, (char *)tiles, sums);
	check(cudaGetLastError());
	check(gnv_view_put(view, NULL));
	printf("%.17g\n", std::accumulate(sums, sums + NBLOCKS * NTHREADS, 0.0));

	check(cudaFree(sums));
	gnv_mem_free(tiles);
	gnv_close(file);
}
