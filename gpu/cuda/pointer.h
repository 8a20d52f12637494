/* What CUDA knows of an address. An allocation may be made of chunks, mapped side by side in one
 * reservation, as with PyTorch's expandable_segments. It ends where they do. */
#ifndef GPU_CUDA_POINTER_H
#define GPU_CUDA_POINTER_H

#include "gpu/cuda/cuda.h"

struct cuda_memory {
	cuda_context context; /* NULL for memory that the CPU should write */
	bool managed;
	bool unreachable;      /* by the CPU, and CUDA will not say what it is */
	bool unmapped;         /* reserved, with no chunk there */
	unsigned long long id; /* never the same for two allocations, or for two chunks */
	size_t room_bytes;     /* from the pointer to the end of its allocation, or of a chunk */
};

/* Follows chunks until there is room for `len_bytes`, if there can be. */
struct cuda_memory cuda_identify(const void *ptr, size_t len_bytes);

struct cuda_allocation {
	uint8_t *address;    /* of a pointer, for kernels of the current context; or NULL */
	size_t before_bytes; /* of its allocation, on each side of it */
	size_t after_bytes;
	bool pageable; /* then it has no known bounds; see cuda_pageable_is_mapped() */
};

/* Follows chunks for `len_bytes`. A caller that may go further gives a margin: a side that has no
 * gap within it is taken to reach the reservation's end, since each chunk costs a query. */
struct cuda_allocation cuda_locate(const void *ptr, size_t len_bytes, size_t margin_bytes);

/* Whether it is plain host memory. With HMM, or on Grace, that has a device address too. */
bool cuda_is_pageable(const void *ptr);

/* Whether a kernel could use the range without ending its context. It makes no CUDA call. */
bool cuda_pageable_is_mapped(const void *ptr, size_t len_bytes, bool written);

/* Checks memory for a gather. A kernel that touches plain host memory would end the whole context,
 * on most systems. One that runs past an allocation would end it too, or spoil the next. */
int cuda_check_reach(const void *ptr, size_t len_bytes, bool written, const char *what);

#endif
