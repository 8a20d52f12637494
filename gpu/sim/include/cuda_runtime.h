/* The part of the CUDA runtime API that the test double has. Like nvcc, simtcc.py includes this
 * file before every source. It leaves cuda.h out, as the real one does. */
#ifndef SIMT_CUDA_RUNTIME_H
#define SIMT_CUDA_RUNTIME_H

#include "simt_device.h"
#include "simt_launch.h"

typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
typedef void (*cudaHostFn_t)(void *arg);

#define cudaStreamLegacy ((cudaStream_t)0x1)
#define cudaStreamPerThread ((cudaStream_t)0x2)
#define CUDART_CB

/* Any other error has the driver's number. */
enum cudaError_t : int {
	cudaSuccess = 0,
	cudaErrorInvalidValue = 1,
	cudaErrorMemoryAllocation = 2,
	cudaErrorInvalidConfiguration = 9,
	cudaErrorInsufficientDriver = 35,
	cudaErrorNoDevice = 100,
	cudaErrorInvalidDevice = 101,
	cudaErrorInvalidResourceHandle = 400,
	cudaErrorNotReady = 600,
	cudaErrorLaunchOutOfResources = 701,
	cudaErrorLaunchFailure = 719,
};

enum cudaMemcpyKind {
	cudaMemcpyHostToHost = 0,
	cudaMemcpyHostToDevice = 1,
	cudaMemcpyDeviceToHost = 2,
	cudaMemcpyDeviceToDevice = 3,
	cudaMemcpyDefault = 4,
};

enum {
	cudaStreamDefault = 0,
	cudaStreamNonBlocking = 1,
	cudaEventDefault = 0,
	cudaEventBlockingSync = 1,
	cudaEventDisableTiming = 2,
	cudaMemAttachGlobal = 1,
	cudaHostAllocDefault = 0,
	cudaHostAllocPortable = 1,
	cudaHostAllocMapped = 2,
	cudaHostRegisterDefault = 0,
	cudaHostRegisterPortable = 1,
	cudaHostRegisterMapped = 2,
};

struct cudaDeviceProp {
	char name[256];
	size_t totalGlobalMem;
	int major, minor, multiProcessorCount, maxThreadsPerBlock, maxThreadsPerMultiProcessor,
		warpSize;
};

extern "C" {
cudaError_t cudaGetLastError(void);
cudaError_t cudaPeekAtLastError(void);
const char *cudaGetErrorName(cudaError_t error);
const char *cudaGetErrorString(cudaError_t error);

cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaGetDevice(int *device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device);
cudaError_t cudaDeviceSynchronize(void);
cudaError_t cudaDeviceReset(void);

cudaError_t cudaMalloc(void **address, size_t size);
cudaError_t cudaMallocManaged(void **address, size_t size, unsigned flags = cudaMemAttachGlobal);
cudaError_t cudaMallocHost(void **host, size_t size);
cudaError_t cudaHostAlloc(void **host, size_t size, unsigned flags);
cudaError_t cudaFree(void *address);
cudaError_t cudaFreeHost(void *host);
cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);
cudaError_t cudaHostRegister(void *host, size_t size, unsigned flags);
cudaError_t cudaHostUnregister(void *host);
cudaError_t cudaHostGetDevicePointer(void **address, void *host, unsigned flags);
cudaError_t cudaMemcpy(void *dst, const void *src, size_t size, cudaMemcpyKind kind);
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t size, cudaMemcpyKind kind,
			    cudaStream_t stream = nullptr);
cudaError_t cudaMemset(void *dst, int value, size_t size);
cudaError_t cudaMemsetAsync(void *dst, int value, size_t size, cudaStream_t stream = nullptr);

cudaError_t cudaStreamCreate(cudaStream_t *stream);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags = 0);
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *arg);

cudaError_t cudaEventCreate(cudaEvent_t *event);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream = nullptr);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end);

#ifdef __CUDA__
/* Clang parses <<<...>>> as a call to this. */
cudaError_t cudaConfigureCall(dim3 grid, dim3 block, size_t shared = 0,
			      cudaStream_t stream = nullptr);
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0,
				     cudaStream_t stream = nullptr);
#endif
}

/* A __device__ or __constant__ variable is an ordinary global here. */
template <class T>
cudaError_t cudaMemcpyToSymbol(T &symbol, const void *src, size_t size, size_t off = 0,
			       cudaMemcpyKind = cudaMemcpyDefault)
{
	if (off > sizeof(T) || size > sizeof(T) - off)
		return cudaErrorInvalidValue;
	return cudaMemcpy((char *)&symbol + off, src, size, cudaMemcpyDefault);
}

template <class T>
cudaError_t cudaMemcpyFromSymbol(void *dst, const T &symbol, size_t size, size_t off = 0,
				 cudaMemcpyKind = cudaMemcpyDefault)
{
	if (off > sizeof(T) || size > sizeof(T) - off)
		return cudaErrorInvalidValue;
	return cudaMemcpy(dst, (const char *)&symbol + off, size, cudaMemcpyDefault);
}

template <class T> cudaError_t cudaMalloc(T **address, size_t size)
{
	return cudaMalloc((void **)address, size);
}

template <class T>
cudaError_t cudaMallocManaged(T **address, size_t size, unsigned flags = cudaMemAttachGlobal)
{
	return cudaMallocManaged((void **)address, size, flags);
}

template <class T> cudaError_t cudaMallocHost(T **host, size_t size)
{
	return cudaMallocHost((void **)host, size);
}

template <class T> cudaError_t cudaHostAlloc(T **host, size_t size, unsigned flags)
{
	return cudaHostAlloc((void **)host, size, flags);
}

template <class T> cudaError_t cudaHostGetDevicePointer(T **address, void *host, unsigned flags)
{
	return cudaHostGetDevicePointer((void **)address, host, flags);
}

#endif
