/* What the examples share: stopping at the first error, and finding the GPU. */
#ifndef EXAMPLES_EXAMPLE_CUH
#define EXAMPLES_EXAMPLE_CUH

#include <cstdio>
#include <cuda_runtime.h>
#include <err.h>

#include <gpunvme_device.cuh>

inline void check(cudaError_t result)
{
	if (result != cudaSuccess)
		errx(1, "CUDA: %s", cudaGetErrorString(result));
}

/* For gnv_*() calls, which return a count or -errno. */
inline size_t check(ssize_t result)
{
	if (result < 0)
		errx(1, "%s", gnv_last_error());
	return (size_t)result;
}

/* Says where kernels will run. Status 77 tells examples/run to use the simulator. */
inline void find_gpu()
{
	cudaDeviceProp gpu;

	if (cudaError_t result = cudaGetDeviceProperties(&gpu, 0))
		errx(77, "no usable GPU: %s", cudaGetErrorString(result));
	fprintf(stderr, "kernels run on %s\n", gpu.name);
}

#endif
