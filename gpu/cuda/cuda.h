/* The CUDA driver, loaded at run time. Failures are -errno, with a message for gnv_last_error(). */
#ifndef GPU_CUDA_CUDA_H
#define GPU_CUDA_CUDA_H

#include <stdbool.h>
#include <stdint.h>

#include "common/nodes.h"
#include "gpu/cuda/api.h"

struct cuda_driver {
#define CUDA_MEMBER(symbol, parameters) int(*symbol) parameters; /* NOLINT(bugprone-macro-*) */
	CUDA_FUNCTIONS(CUDA_MEMBER)
	CUDA_OPTIONAL_FUNCTIONS(CUDA_MEMBER)
};

/* Filled in once cuda_current() has succeeded, or cuda_in_use() has returned true. */
extern struct cuda_driver cuda_driver;

/* Whether any pointer can be device memory: the program has loaded the driver. */
bool cuda_in_use(void);

/* While any thread captures a graph in global mode, a call that allocates, frees or waits would
 * fail, and spoil the graph. None of ours belongs in it, so each is made with the thread exempt.
 * Only calls that just ask a question, or switch contexts, may use cuda_driver directly. */
#define CUDA_RESULT(symbol, ...)                                                                   \
	({                                                                                         \
		int mode_ = CUDA_CAPTURE_RELAXED;                                                  \
		bool exempt_ = !cuda_driver.cuThreadExchangeStreamCaptureMode(&mode_);             \
		int result_ = cuda_driver.symbol(__VA_ARGS__);                                     \
		if (exempt_)                                                                       \
			cuda_driver.cuThreadExchangeStreamCaptureMode(&mode_);                     \
		result_;                                                                           \
	})
#define CUDA(symbol, ...) cuda_check(CUDA_RESULT(symbol, __VA_ARGS__), #symbol)

/* A capture's errors are -EBUSY. The context outlives them. */
int cuda_check(int result, const char *call);

static inline bool cuda_is_capture_error(int result)
{
	return result >= CUDA_CAPTURE_FIRST_ERROR && result <= CUDA_CAPTURE_LAST_ERROR;
}

/* This thread's context. If it has none, device 0's becomes current, as with the runtime. */
int cuda_current(cuda_context *context);
int cuda_primary_context(int ordinal, cuda_context *context);

/* A default stream's context is cuda_current(). */
int cuda_stream_context(cuda_stream stream, cuda_context *context);

int cuda_enter(cuda_context context);
void cuda_leave(void);

/* Where the current context's GPU is attached. Drivers before CUDA 12.2 don't say. */
node_set cuda_nodes(void);

/* -EBUSY if a stream of the program's is being captured. The legacy stream is unusable while a
 * blocking one is, and that capture has until the deadline to end. */
int cuda_await_usable(cuda_stream stream, uint64_t deadline_ns);

/* The same, and then waits for the stream's work. So it spoils no capture. */
int cuda_wait(cuda_stream stream, uint64_t deadline_ns);

/* A range of host memory or registers that GPUs may have been given. */
struct cuda_pin {
	cuda_context _Atomic context; /* that registered it, or NULL */
};

/* Registers the range if it is not, and gives its address in the current context. */
int cuda_pin(struct cuda_pin *pin, void *ptr, size_t len_bytes, unsigned flags, uint8_t **address);

/* False if CUDA still has the range. Its addresses must then never be reused, or the next memory
 * there would pass for pinned, and lead to the old pages. */
bool cuda_unpin(struct cuda_pin *pin, void *ptr);

#endif
