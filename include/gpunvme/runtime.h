/* Lends the library the program's CUDA runtime, while this file's object is loaded. That is how
 * gnv_view_put(), from any source file, learns of a launch that the runtime refused. */
#ifndef GPUNVME_RUNTIME_H
#define GPUNVME_RUNTIME_H

#include "abi.h"

#ifndef __CUDA_ARCH__

/* An object that has only kernels need not be linked with the library. */
#pragma weak gnv_runtime_add
#pragma weak gnv_runtime_remove

static int gnv_runtime_peek(const char **text)
{
	cudaError_t error = cudaPeekAtLastError();

	if (error)
		*text = cudaGetErrorString(error);
	return (int)error;
}

static struct gnv_runtime gnv_this_runtime = { gnv_runtime_peek, nullptr };

__attribute__((constructor)) static void gnv_runtime_load(void)
{
	if (gnv_runtime_add)
		gnv_runtime_add(&gnv_this_runtime);
}

__attribute__((destructor)) static void gnv_runtime_unload(void)
{
	if (gnv_runtime_remove)
		gnv_runtime_remove(&gnv_this_runtime);
}

#endif
#endif
