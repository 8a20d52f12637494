/* Loads libcuda, and wraps the calls that take more than one step. */
#include "gpu/cuda/cuda.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>

#include "common/backoff.h"
#include "gpu/cuda/pointer.h"
#include "gpu/error.h"

#define LIBCUDA "libcuda.so.1"

struct cuda_driver cuda_driver;

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static struct diag load_failure;
static atomic_bool loaded;

static void load(void)
{
	void *library = dlopen(LIBCUDA, RTLD_NOW | RTLD_LOCAL);

	if (!library) {
		diag_format(&load_failure, "no NVIDIA driver: %s", dlerror());
		return;
	}
#define LOOK_UP(symbol, parameters) *(void **)&cuda_driver.symbol = dlsym(library, #symbol);
#define REQUIRE(symbol, parameters)                                                                \
	if (!cuda_driver.symbol)                                                                   \
		diag_format(&load_failure, "the NVIDIA driver lacks " #symbol "; upgrade it");
	CUDA_FUNCTIONS(LOOK_UP)
	CUDA_OPTIONAL_FUNCTIONS(LOOK_UP)
	CUDA_FUNCTIONS(REQUIRE)
	loaded = !*load_failure.text;
}

int cuda_check(int result, const char *call)
{
	const char *text = NULL;
	int err = -EIO;

	if (!result)
		return 0;
	if (result == CUDA_OUT_OF_MEMORY || result == CUDA_INVALID_VALUE)
		err = result == CUDA_OUT_OF_MEMORY ? -ENOMEM : -EINVAL;
	if (cuda_is_capture_error(result))
		err = -EBUSY;
	cuda_driver.cuGetErrorString(result, &text);
	return fail(err, "%s: %s (CUDA error %d)", call, text ? text : "unknown error", result);
}

/* Keeps one reference for good, as the runtime does: the program may go on using what we made
 * current. It retains each time all the same, as a context that has been reset may need. */
int cuda_primary_context(int ordinal, cuda_context *context)
{
	static _Atomic uint64_t kept; /* a bit for each device */
	uint64_t bit = ordinal >= 0 && ordinal < 64 ? UINT64_C(1) << ordinal : 0;
	int device, err = CUDA(cuDeviceGet, &device, ordinal);

	err = err ?: CUDA(cuDevicePrimaryCtxRetain, context, device);
	if (!err && atomic_fetch_or(&kept, bit) & bit)
		CUDA_RESULT(cuDevicePrimaryCtxRelease_v2, device);
	return err;
}

static int start_driver(void)
{
	pthread_once(&load_once, load);
	if (!loaded)
		return fail(-ENODEV, "%s", load_failure.text);
	if (CUDA(cuInit, 0))
		return fail(-ENODEV, "no usable GPU: %s", error_diag()->text);
	return 0;
}

/* After cudaDeviceReset() the primary context is still current, but refuses every call until it is
 * retained again. The runtime does that at its next call, which may come after ours. */
static int revive(cuda_context *context)
{
	unsigned version;
	int device, result = cuda_driver.cuCtxGetApiVersion(*context, &version);

	if (result != CUDA_INVALID_CONTEXT && result != CUDA_CONTEXT_DESTROYED)
		return 0;
	return CUDA(cuCtxGetDevice, &device)
		       ?: CUDA(cuDevicePrimaryCtxRetain, context, device)
		       ?: CUDA(cuCtxSetCurrent, *context);
}

int cuda_current(cuda_context *context)
{
	int err = start_driver() ?: CUDA(cuCtxGetCurrent, context);

	if (err || *context)
		return err ?: revive(context);
	err = cuda_primary_context(0, context);
	return err ? err : CUDA(cuCtxSetCurrent, *context);
}

int cuda_stream_context(cuda_stream stream, cuda_context *context)
{
	if (!stream || stream == CUDA_LEGACY_STREAM || stream == CUDA_THREAD_STREAM)
		return cuda_current(context);
	return start_driver() ?: CUDA(cuStreamGetCtx, stream, context);
}

int cuda_enter(cuda_context context)
{
	return CUDA(cuCtxPushCurrent_v2, context);
}

void cuda_leave(void)
{
	cuda_context context;

	cuda_driver.cuCtxPopCurrent_v2(&context);
}

node_set cuda_nodes(void)
{
	int device, node;

	if (cuda_driver.cuCtxGetDevice(&device) ||
	    cuda_driver.cuDeviceGetAttribute(&node, CUDA_NEAREST_NODE, device))
		return 0;
	return nodes_only(node);
}

int cuda_await_usable(cuda_stream stream, uint64_t deadline_ns)
{
	uint64_t since_ns = now_ns();
	int result, captured = 0;

	while ((result = cuda_driver.cuStreamIsCapturing(stream, &captured)) ==
	       CUDA_CAPTURE_BLOCKS_LEGACY) {
		if (now_ns() >= deadline_ns)
			return fail(-EBUSY,
				    "the default stream is unusable while a blocking stream is "
				    "captured; end the capture, or use cudaStreamNonBlocking");
		backoff(since_ns);
	}
	if (!result && captured)
		return fail(-EBUSY, "the stream is being captured; end the capture first");
	return cuda_check(result, "cuStreamIsCapturing");
}

int cuda_wait(cuda_stream stream, uint64_t deadline_ns)
{
	return cuda_await_usable(stream, deadline_ns) ?: CUDA(cuStreamSynchronize, stream);
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *nloads)
{
	(void)size;
	*(unsigned long long *)nloads = info->dlpi_adds;
	return 1;
}

/* glibc does not free dl_iterate_phdr()'s lock in the child of a fork, so none may happen in it. */
static pthread_mutex_t count_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_count(void)
{
	pthread_mutex_lock(&count_lock);
}

static void unlock_count(void)
{
	pthread_mutex_unlock(&count_lock);
}

static void watch_forks(void)
{
	pthread_atfork(lock_count, unlock_count, unlock_count);
}

bool cuda_in_use(void)
{
	static pthread_once_t fork_once = PTHREAD_ONCE_INIT;
	static atomic_ullong nloads_without;
	unsigned long long nloads = 0;
	void *library;

	if (loaded)
		return true;
	/* Asking for the driver searches the disk, so ask only after a library was loaded. */
	pthread_once(&fork_once, watch_forks);
	lock_count();
	dl_iterate_phdr(count_loads, &nloads);
	unlock_count();
	if (nloads == nloads_without)
		return false;
	library = dlopen(LIBCUDA, RTLD_LAZY | RTLD_NOLOAD);
	if (library) {
		pthread_once(&load_once, load);
		dlclose(library);
	}
	if (!loaded)
		nloads_without = nloads;
	return loaded;
}

/* Ask each time: a registration ends with its context, as in cudaDeviceReset(). */
static bool is_pinned(const struct cuda_pin *pin, void *ptr, cuda_address *address)
{
	return pin->context && !cuda_is_pageable(ptr) &&
	       !cuda_driver.cuMemHostGetDevicePointer_v2(address, ptr, 0);
}

static int pin_anew(struct cuda_pin *pin, void *ptr, size_t len_bytes, unsigned flags,
		    cuda_address *address)
{
	cuda_context context;
	int result, err = CUDA(cuCtxGetCurrent, &context);

	if (err)
		return err;
	flags |= CUDA_REGISTER_PORTABLE | CUDA_REGISTER_DEVICEMAP;
	result = CUDA_RESULT(cuMemHostRegister_v2, ptr, len_bytes, flags);
	/* Not ours, so earlier memory at this address left it; it leads to the old pages. */
	if (result == CUDA_ALREADY_REGISTERED && !pin->context &&
	    !CUDA_RESULT(cuMemHostUnregister, ptr))
		result = CUDA_RESULT(cuMemHostRegister_v2, ptr, len_bytes, flags);
	if (result)
		return cuda_check(result, "cuMemHostRegister");
	pin->context = context;
	return CUDA(cuMemHostGetDevicePointer_v2, address, ptr, 0);
}

int cuda_pin(struct cuda_pin *pin, void *ptr, size_t len_bytes, unsigned flags, uint8_t **address)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	cuda_address found = 0;
	int err = 0;

	if (!is_pinned(pin, ptr, &found)) {
		pthread_mutex_lock(&lock);
		if (!is_pinned(pin, ptr, &found))
			err = pin_anew(pin, ptr, len_bytes, flags, &found);
		pthread_mutex_unlock(&lock);
	}
	*address = (uint8_t *)(uintptr_t)found;
	return err;
}

/* It asks first whether the range is still pinned: if not, its context may be gone too. */
bool cuda_unpin(struct cuda_pin *pin, void *ptr)
{
	int result;

	if (!pin->context || cuda_is_pageable(ptr))
		return true;
	if (cuda_driver.cuCtxPushCurrent_v2(pin->context))
		return false;
	result = CUDA_RESULT(cuMemHostUnregister, ptr);
	cuda_leave();
	pin->context = NULL;
	return !result;
}
