/* A kernel for each device call, as people write them: in a loop, with values that live across the
 * call, and with no __launch_bounds__. test_sass.py reads their machine code. */
#include <gpunvme_device.cuh>

#define THREAD ((size_t)blockIdx.x * blockDim.x + threadIdx.x)
#define NTHREADS ((size_t)gridDim.x * blockDim.x)

constexpr size_t TILE = 4096;

extern "C" __global__ void read_rows(gnv_view view, const long *ids, size_t count, size_t row_bytes,
				     char *out, int *nfailed)
{
	for (size_t i = THREAD; i < count; i += NTHREADS)
		if (gnv_read(view, out + i * row_bytes, row_bytes, ids[i] * row_bytes) < 0)
			atomicAdd(nfailed, 1);
}

extern "C" __global__ void gather_rows(gnv_view view, const long *ids, size_t count,
				       size_t row_bytes, char *out)
{
	for (size_t i = THREAD; i - threadIdx.x % 32 < count; i += NTHREADS)
		gnv_gather_warp(view, out + i * row_bytes, i < count ? row_bytes : 0,
				i < count ? ids[i] * row_bytes : 0);
}

extern "C" __global__ void sum_tiles(gnv_view view, float *sum, float *squares)
{
	__shared__ float tile[TILE];
	float mine = 0, my_squares = 0;

	for (size_t off = blockIdx.x * sizeof(tile); off < view.size;
	     off += gridDim.x * sizeof(tile)) {
		ssize_t got = gnv_read_block(view, tile, sizeof(tile), off);

		for (ssize_t i = threadIdx.x; i < got / 4; i += blockDim.x) {
			mine += tile[i];
			my_squares += tile[i] * tile[i];
		}
	}
	atomicAdd(sum, mine);
	atomicAdd(squares, my_squares);
}

extern "C" __global__ void read_parts(gnv_view view, char *out, size_t part_bytes, ssize_t *results)
{
	size_t warp = THREAD / 32;

	results[warp] = gnv_read_warp(view, out + warp * part_bytes, part_bytes, warp * part_bytes);
}

extern "C" __global__ void sum_ahead(gnv_view view, float *room, size_t nsteps, float *sums)
{
	float sum = 0;

	for (size_t step = 0; step < nsteps; step++) {
		float *next = room + (2 * THREAD + step % 2) * 64,
		      *last = room + (2 * THREAD + !(step % 2)) * 64;
		gnv_ticket ticket =
			gnv_read_async(view, next, 256, (step * NTHREADS + THREAD) * 256);

		for (int i = 0; step && i < 64; i++)
			sum += last[i];
		if (gnv_await(&ticket) < 0)
			break;
	}
	sums[THREAD] = sum;
}

extern "C" __global__ void write_pages(gnv_view view, const char *src, size_t npages)
{
	for (size_t i = THREAD; i < npages; i += NTHREADS)
		gnv_write(view, src + i * 4096, 4096, i * 4096);
}

extern "C" __global__ void write_tiles(gnv_view view, const float *weights, float scale,
				       size_t count)
{
	__shared__ float tile[TILE];

	for (size_t first = blockIdx.x * TILE; first < count; first += gridDim.x * TILE) {
		size_t n = count - first < TILE ? count - first : TILE;

		for (size_t i = threadIdx.x; i < n; i += blockDim.x)
			tile[i] = scale * weights[first + i];
		gnv_write_block(view, tile, n * sizeof(float), first * sizeof(float));
	}
}

extern "C" __global__ void write_parts(gnv_view view, const char *src, size_t part_bytes,
				       ssize_t *results)
{
	size_t warp = THREAD / 32;

	results[warp] =
		gnv_write_warp(view, src + warp * part_bytes, part_bytes, warp * part_bytes);
}
