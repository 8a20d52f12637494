/* The part of the CUDA driver API that the library uses, declared here so that it builds with no
 * toolkit. A test compiles this file against the real cuda.h. */
#ifndef GPU_CUDA_API_H
#define GPU_CUDA_API_H

#include <stddef.h>

typedef struct CUctx_st *cuda_context;
typedef struct CUstream_st *cuda_stream;
typedef struct CUmod_st *cuda_module;
typedef struct CUfunc_st *cuda_function;
typedef unsigned long long cuda_address;

/* X(our name, NVIDIA's, value) */
#define CUDA_CONSTANTS(X)                                                                          \
	X(CUDA_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY, 2)                                         \
	X(CUDA_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE, 1)                                         \
	X(CUDA_INVALID_CONTEXT, CUDA_ERROR_INVALID_CONTEXT, 201)                                   \
	X(CUDA_CONTEXT_DESTROYED, CUDA_ERROR_CONTEXT_IS_DESTROYED, 709)                            \
	X(CUDA_NOT_READY, CUDA_ERROR_NOT_READY, 600)                                               \
	X(CUDA_ALREADY_REGISTERED, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712)                 \
	X(CUDA_CAPTURE_FIRST_ERROR, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)                    \
	X(CUDA_CAPTURE_BLOCKS_LEGACY, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                     \
	X(CUDA_CAPTURE_LAST_ERROR, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, 908)                    \
	X(CUDA_CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                 \
	X(CUDA_POINTER_CONTEXT, CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                   \
	X(CUDA_POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                           \
	X(CUDA_POINTER_ADDRESS, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3)                            \
	X(CUDA_POINTER_BUFFER_ID, CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                               \
	X(CUDA_POINTER_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                             \
	X(CUDA_POINTER_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                             \
	X(CUDA_POINTER_RANGE_START, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                     \
	X(CUDA_POINTER_RANGE_SIZE, CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                            \
	X(CUDA_POINTER_MAPPED, CU_POINTER_ATTRIBUTE_MAPPED, 13)                                    \
	X(CUDA_POINTER_CHUNK_SIZE, CU_POINTER_ATTRIBUTE_MAPPING_SIZE, 18)                          \
	X(CUDA_POINTER_CHUNK_START, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, 19)                    \
	X(CUDA_TYPE_DEVICE, CU_MEMORYTYPE_DEVICE, 2)                                               \
	X(CUDA_REGISTER_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE, 1)                                  \
	X(CUDA_REGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_DEVICEMAP, 2)                                \
	X(CUDA_REGISTER_IOMEMORY, CU_MEMHOSTREGISTER_IOMEMORY, 4)                                  \
	X(CUDA_NON_BLOCKING, CU_STREAM_NON_BLOCKING, 1)                                            \
	X(CUDA_HANDLE_DMA_BUF, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)                             \
	X(CUDA_PAGEABLE_ACCESS, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, 88)                    \
	X(CUDA_NEAREST_NODE, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, 134)                                \
	X(CUDA_WRITES_ORDERING, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118)          \
	X(CUDA_ORDERED_FOR_OWNER, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100)

#define CUDA_ENUMERATOR(ours, theirs, value) ours = (value),
enum {
	CUDA_CONSTANTS(CUDA_ENUMERATOR)
};

#define CUDA_LEGACY_STREAM ((cuda_stream)1)
#define CUDA_THREAD_STREAM ((cuda_stream)2)

/* X(symbol, parameters). Each returns a CUresult, and enumerations are passed as int. */
#define CUDA_FUNCTIONS(X)                                                                          \
	X(cuInit, (unsigned))                                                                      \
	X(cuGetErrorString, (int, const char **))                                                  \
	X(cuDeviceGet, (int *, int))                                                               \
	X(cuDeviceGetAttribute, (int *, int, int))                                                 \
	X(cuDevicePrimaryCtxRetain, (cuda_context *, int))                                         \
	X(cuDevicePrimaryCtxRelease_v2, (int))                                                     \
	X(cuCtxGetCurrent, (cuda_context *))                                                       \
	X(cuCtxSetCurrent, (cuda_context))                                                         \
	X(cuCtxGetApiVersion, (cuda_context, unsigned *))                                          \
	X(cuCtxGetDevice, (int *))                                                                 \
	X(cuCtxPushCurrent_v2, (cuda_context))                                                     \
	X(cuCtxPopCurrent_v2, (cuda_context *))                                                    \
	X(cuPointerGetAttributes, (unsigned, int *, void **, cuda_address))                        \
	X(cuMemAlloc_v2, (cuda_address *, size_t))                                                 \
	X(cuMemFree_v2, (cuda_address))                                                            \
	X(cuMemHostRegister_v2, (void *, size_t, unsigned))                                        \
	X(cuMemHostUnregister, (void *))                                                           \
	X(cuMemHostGetDevicePointer_v2, (cuda_address *, void *, unsigned))                        \
	X(cuMemcpyHtoDAsync_v2, (cuda_address, const void *, size_t, cuda_stream))                 \
	X(cuMemcpyDtoHAsync_v2, (void *, cuda_address, size_t, cuda_stream))                       \
	X(cuMemsetD8Async, (cuda_address, unsigned char, size_t, cuda_stream))                     \
	X(cuStreamCreate, (cuda_stream *, unsigned))                                               \
	X(cuStreamDestroy_v2, (cuda_stream))                                                       \
	X(cuStreamGetCtx, (cuda_stream, cuda_context *))                                           \
	X(cuThreadExchangeStreamCaptureMode, (int *))                                              \
	X(cuStreamIsCapturing, (cuda_stream, int *))                                               \
	X(cuStreamQuery, (cuda_stream))                                                            \
	X(cuStreamSynchronize, (cuda_stream))                                                      \
	X(cuLaunchHostFunc, (cuda_stream, void (*)(void *), void *))                               \
	X(cuModuleLoadData, (cuda_module *, const void *))                                         \
	X(cuModuleUnload, (cuda_module))                                                           \
	X(cuModuleGetFunction, (cuda_function *, cuda_module, const char *))                       \
	X(cuLaunchKernel, (cuda_function, unsigned, unsigned, unsigned, unsigned, unsigned,        \
			   unsigned, unsigned, cuda_stream, void **, void **))

/* Missing from drivers before 11.7. */
#define CUDA_OPTIONAL_FUNCTIONS(X)                                                                 \
	X(cuMemGetHandleForAddressRange, (void *, cuda_address, size_t, int, unsigned long long))

#endif
