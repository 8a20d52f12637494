/* The runtime API, as a thin layer over the test double's driver API. */
#include "cuda_runtime.h"
#include "gpu/sim/driver.h"

static thread_local cudaError_t last_error;

static cudaError_t note(int result)
{
	if (result && result != cudaErrorNotReady)
		last_error = (cudaError_t)result;
	return (cudaError_t)result;
}

/* The runtime retains each primary context once, and keeps it. */
static CUresult use_device(int device)
{
	static std::mutex lock;
	static CUcontext retained[simt::MAX_DEVICES];
	std::lock_guard<std::mutex> hold(lock);
	CUresult error = cuInit(0);

	if (!error)
		error = cuDeviceGet(&device, device);
	if (!error && !retained[device])
		error = cuDevicePrimaryCtxRetain(&retained[device], device);
	return error ? error : cuCtxSetCurrent(retained[device]);
}

/* Calls the driver in the thread's context, which is device 0's if it has none. */
template <class Function, class... Args> static cudaError_t call(Function function, Args... args)
{
	CUresult error = simt::current_context() ? CUDA_SUCCESS : use_device(0);

	return note(error ? error : function(args...));
}

static CUresult copy(void *dst, const void *src, size_t size, cudaMemcpyKind kind, CUstream stream,
		     bool async)
{
	auto to = (CUdeviceptr)dst, from = (CUdeviceptr)src;

	switch (kind) {
	case cudaMemcpyHostToDevice:
		return async ? cuMemcpyHtoDAsync(to, src, size, stream)
			     : cuMemcpyHtoD(to, src, size);
	case cudaMemcpyDeviceToHost:
		return async ? cuMemcpyDtoHAsync(dst, from, size, stream)
			     : cuMemcpyDtoH(dst, from, size);
	case cudaMemcpyDeviceToDevice:
		return async ? cuMemcpyDtoDAsync(to, from, size, stream)
			     : cuMemcpyDtoD(to, from, size);
	default:
		return async ? cuMemcpyAsync(to, from, size, stream) : cuMemcpy(to, from, size);
	}
}

/* Unlike the driver, the runtime answers a request for no bytes with NULL. */
template <class Function, class... Flags>
static cudaError_t allocate(Function function, void **out, size_t size, Flags... flags)
{
	CUdeviceptr address = 0;
	cudaError_t error = size ? call(function, &address, size, flags...) : cudaSuccess;

	return error ? error : note(simt::put(out, (void *)address));
}

void simt::launch(const char *name, const Config &config, Call *kernel)
{
	std::shared_ptr<const Call> owner(kernel);

	if (valid_config(config))
		call(launch_call, name, config, owner);
	else
		note(cudaErrorInvalidConfiguration);
}

cudaError_t cudaGetLastError(void)
{
	return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError(void)
{
	return last_error;
}

/* Most have the driver's name. */
const char *cudaGetErrorName(cudaError_t error)
{
	const char *name;

	if (error == cudaErrorInvalidConfiguration)
		return "cudaErrorInvalidConfiguration";
	return cuGetErrorName((CUresult)error, &name) ? "cudaErrorUnknown" : name;
}

const char *cudaGetErrorString(cudaError_t error)
{
	const char *text;

	if (error == cudaErrorInvalidConfiguration)
		return "invalid launch configuration";
	return cuGetErrorString((CUresult)error, &text) ? "unknown error" : text;
}

cudaError_t cudaGetDeviceCount(int *count)
{
	CUresult error = cuInit(0);

	simt::put(count, 0);
	return note(error ? error : cuDeviceGetCount(count));
}

cudaError_t cudaSetDevice(int device)
{
	return note(use_device(device));
}

/* Ends all that the context holds, which is its last release. Whoever retained it keeps it. */
cudaError_t cudaDeviceReset(void)
{
	CUdevice device = 0;
	CUcontext context;
	unsigned nretains = 0;

	if (cudaError_t error = call(cuCtxGetDevice, &device))
		return error;
	while (cuDevicePrimaryCtxRelease(device) == CUDA_SUCCESS)
		nretains++;
	while (nretains--)
		cuDevicePrimaryCtxRetain(&context, device);
	return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *p, int device)
{
	CUresult error = p ? cuInit(0) : CUDA_ERROR_INVALID_VALUE;

	if (!error)
		error = cuDeviceGetName(p->name, sizeof(p->name), device);
	if (error)
		return note(error);
	auto get = [=](int attribute) { return simt::device_attribute(attribute, device); };

	p->totalGlobalMem = simt::DEVICE_BYTES;
	p->major = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
	p->minor = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
	p->multiProcessorCount = get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
	p->maxThreadsPerBlock = get(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
	p->maxThreadsPerMultiProcessor = get(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
	p->warpSize = warpSize;
	return cudaSuccess;
}

/* clang-format off */
cudaError_t cudaGetDevice(int *device) { return call(cuCtxGetDevice, device); }
cudaError_t cudaDeviceSynchronize(void) { return call(cuCtxSynchronize); }

cudaError_t cudaMalloc(void **address, size_t size) { return allocate(cuMemAlloc, address, size); }
cudaError_t cudaMallocManaged(void **address, size_t size, unsigned flags)
{ return allocate(cuMemAllocManaged, address, size, flags); }
cudaError_t cudaMallocHost(void **host, size_t size) { return cudaHostAlloc(host, size, 0); }
cudaError_t cudaHostAlloc(void **host, size_t size, unsigned flags)
{ return size ? call(cuMemHostAlloc, host, size, flags) : note(simt::put(host, nullptr)); }
cudaError_t cudaFree(void *address) { return call(cuMemFree, (CUdeviceptr)address); }
cudaError_t cudaFreeHost(void *host) { return call(cuMemFreeHost, host); }
cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{ return call(cuMemGetInfo, free_bytes, total_bytes); }
cudaError_t cudaHostRegister(void *host, size_t size, unsigned flags)
{ return call(cuMemHostRegister, host, size, flags); }
cudaError_t cudaHostUnregister(void *host) { return call(cuMemHostUnregister, host); }
cudaError_t cudaHostGetDevicePointer(void **address, void *host, unsigned flags)
{ return call(cuMemHostGetDevicePointer, (CUdeviceptr *)address, host, flags); }
cudaError_t cudaMemcpy(void *dst, const void *src, size_t size, cudaMemcpyKind kind)
{ return call(copy, dst, src, size, kind, nullptr, false); }
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t size, cudaMemcpyKind kind,
	cudaStream_t stream)
{ return call(copy, dst, src, size, kind, stream, true); }
cudaError_t cudaMemset(void *dst, int value, size_t size)
{ return call(cuMemsetD8, (CUdeviceptr)dst, value, size); }
cudaError_t cudaMemsetAsync(void *dst, int value, size_t size, cudaStream_t stream)
{ return call(cuMemsetD8Async, (CUdeviceptr)dst, value, size, stream); }

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return call(cuStreamCreate, stream, 0); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{ return call(cuStreamCreate, stream, flags); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return call(cuStreamDestroy, stream); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return call(cuStreamQuery, stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return call(cuStreamSynchronize, stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{ return call(cuStreamWaitEvent, stream, event, flags); }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *arg)
{ return call(cuLaunchHostFunc, stream, function, arg); }

cudaError_t cudaEventCreate(cudaEvent_t *event) { return call(cuEventCreate, event, 0); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{ return call(cuEventCreate, event, flags); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return call(cuEventDestroy, event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{ return call(cuEventRecord, event, stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return call(cuEventQuery, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return call(cuEventSynchronize, event); }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
{ return call(cuEventElapsedTime, ms, start, end); }
/* clang-format on */
