/* Finds CUDA's driver, if there is one. */
#include "gpu/cufile/cuda.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>

struct dropin_cuda cuda;

static void load_cuda(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);

	if (!library)
		return;
	*(void **)&cuda.init = dlsym(library, "cuInit");
	*(void **)&cuda.count_devices = dlsym(library, "cuDeviceGetCount");
	*(void **)&cuda.device_uuid = dlsym(library, "cuDeviceGetUuid_v2");
	*(void **)&cuda.device_address = dlsym(library, "cuDeviceGetPCIBusId");
	*(void **)&cuda.get_context = dlsym(library, "cuCtxGetCurrent");
	*(void **)&cuda.stream_context = dlsym(library, "cuStreamGetCtx");
	*(void **)&cuda.push_context = dlsym(library, "cuCtxPushCurrent_v2");
	*(void **)&cuda.pop_context = dlsym(library, "cuCtxPopCurrent_v2");
	*(void **)&cuda.is_capturing = dlsym(library, "cuStreamIsCapturing");
	*(void **)&cuda.exchange_capture_mode = dlsym(library, "cuThreadExchangeStreamCaptureMode");
	*(void **)&cuda.describe = dlsym(library, "cuPointerGetAttributes");
	*(void **)&cuda.synchronize = dlsym(library, "cuStreamSynchronize");
}

void dropin_load_cuda(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, load_cuda);
}

unsigned dropin_memory_type(const void *ptr, int *gpu)
{
	int ordinal = -1, attributes[] = { CUDA_POINTER_MEMORY_TYPE, CUDA_POINTER_DEVICE };
	unsigned type = 0;
	void *values[] = { &type, &ordinal };

	dropin_load_cuda();
	if (!cuda.describe || cuda.describe(2, attributes, values, (uintptr_t)ptr))
		return 0;
	if (type == CUDA_TYPE_DEVICE)
		*gpu = ordinal;
	return type;
}
