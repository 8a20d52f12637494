/* A kernel in a shared object of its own, for the test of GNV_SIMT_KERNELS. */
extern "C" __global__ void sum_thread_indices(unsigned *sum)
{
	atomicAdd(sum, threadIdx.x);
}
