/* The CUDA driver, loaded at run time. Failures are -errno, with a message for gnv_last_error(). */
#ifndef GPU_CUDA_CUDA_H
#define GPU_CUDA_CUDA_H

#include <stdbool.h>
#include <stdint.h>

#include "gpu/cuda/api.h"

struct cuda_driver {
#define CUDA_MEMBER(symbol, parameters) int(*symbol) parameters; /* NOLINT(bugprone-macro-*) */
	CUDA_FUNCTIONS(CUDA_MEMBER)
	CUDA_OPTIONAL_FUNCTIONS(CUDA_MEMBER)
};

/* Filled in once cuda_current() has succeeded, or cuda_identify() has found device memory. */
extern struct cuda_driver cuda_driver;

int cuda_check(int result, const char *call);
#define CUDA(symbol, ...) cuda_check(cuda_driver.symbol(__VA_ARGS__), #symbol)

/* This thread's context. If it has none, device 0's becomes current, as with the runtime. */
int cuda_current(cuda_context *context);

int cuda_enter(cuda_context context);
void cuda_leave(void);

struct cuda_memory {
	cuda_context context; /* NULL for memory that the CPU should write */
	bool managed;
	bool unreachable;      /* by the CPU, and CUDA will not say what it is */
	unsigned long long id; /* never the same for two allocations */
	size_t room_bytes;     /* from the pointer to the end of its allocation */
};

struct cuda_memory cuda_identify(const void *ptr);

struct cuda_allocation {
	uint8_t *address;    /* of a pointer, for kernels of the current context; or NULL */
	size_t before_bytes; /* of its allocation, on each side of it */
	size_t after_bytes;
};

struct cuda_allocation cuda_locate(const void *ptr);

/* A range of host memory or registers that GPUs may have been given. */
struct cuda_pin {
	cuda_context _Atomic context; /* that registered it, or NULL */
};

/* Registers the range if it is not, and gives its address in the current context. */
int cuda_pin(struct cuda_pin *pin, void *ptr, size_t len_bytes, unsigned flags, uint8_t **address);
void cuda_unpin(struct cuda_pin *pin, void *ptr);

#endif
