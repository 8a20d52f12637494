/* The calls of CUDA's driver that libcufile.so makes itself. */
#ifndef GPU_CUFILE_CUDA_H
#define GPU_CUFILE_CUDA_H

#include "gpu/cuda/api.h"

/* All NULL before dropin_load_cuda(), and where there is no NVIDIA driver. */
extern struct dropin_cuda {
	int (*init)(unsigned flags);
	int (*count_devices)(int *count);
	int (*device_uuid)(char uuid[16], int device);
	int (*device_address)(char *text, int room_bytes, int device);
	int (*get_context)(cuda_context *context);
	int (*stream_context)(cuda_stream stream, cuda_context *context);
	int (*push_context)(cuda_context context);
	int (*pop_context)(cuda_context *context);
	int (*describe)(unsigned count, int *attributes, void **values, cuda_address address);
	int (*is_capturing)(cuda_stream stream, int *status);
	int (*exchange_capture_mode)(int *mode);
	int (*synchronize)(cuda_stream stream);
} cuda;

void dropin_load_cuda(void);

/* CUDA's memory type of `ptr`, or 0 if it does not know it. *gpu is set for device memory. */
unsigned dropin_memory_type(const void *ptr, int *gpu);

#endif
