/* The test double's entry checks, settings, errors, devices and contexts. */
#include <atomic>
#include <pthread.h>
#include <string>
#include <sys/prctl.h>

#include "gpu/sim/driver.h"

namespace simt
{
constexpr int DRIVER_VERSION = 13030;
constexpr int ATTRIBUTE_DMA_BUF_MMAP = 152; /* newer than CUDA 13.0's header */
constexpr const char *NO_CUDA_THREAD_PREFIXES[] = { "gnv-ctl", "gnv-stream-poll" };

thread_local bool on_stream_thread;
static std::atomic<bool> exiting, forked;

/* Plain data, so that calls from other thread-local destructors still find it. */
static thread_local struct {
	CUcontext entries[64];
	unsigned depth;
} stack;

/* exit() destroys its thread's thread-local objects before it runs any atexit() handler. */
struct ExitWatch {
	bool on_main_thread = gettid() == getpid();

	~ExitWatch()
	{
		if (on_main_thread)
			exiting = true;
	}
};

Driver &driver()
{
	static Driver *const instance = [] {
		auto *d = new Driver;

		d->options.seed = env_number("GNV_SIMT_SEED", 1);
		d->options.divergence = env_number("GNV_SIMT_DIVERGENCE", 0, 100);
		d->options.resident_blocks = env_number("GNV_SIMT_RESIDENT_BLOCKS", 32, UINT32_MAX);
		d->failing_call = env_number("GNV_SIMT_FAIL_CALL", 0);
		d->failure = (CUresult)env_number("GNV_SIMT_FAIL_ERROR", CUDA_ERROR_UNKNOWN,
						  CUDA_ERROR_UNKNOWN);
		return d;
	}();

	return *instance;
}

__attribute__((constructor)) static void watch_for_exit()
{
	static thread_local ExitWatch watch;
}

CUcontext current_context()
{
	return stack.depth ? stack.entries[stack.depth - 1] : nullptr;
}

static bool is_active(CUcontext context)
{
	return context->retains && !context->dormant;
}

static void check_caller(const char *name)
{
	char thread[16] = "";

	if (exiting)
		die("%s called after main() returned", name);
	if (on_stream_thread)
		die("%s called from a host function, a kernel or a hook", name);
	prctl(PR_GET_NAME, thread);
	for (const char *prefix : NO_CUDA_THREAD_PREFIXES)
		if (!strncmp(thread, prefix, strlen(prefix)))
			die("%s called from thread %s, which kernels wait for", name, thread);
	watch_for_exit();
}

CUresult admit(const char *name, Needs needs)
{
	Driver &d = driver();
	CUcontext context = current_context();

	check_caller(name);
	if (++d.counters.calls == d.failing_call)
		return d.failure;
	if (needs == Needs::nothing)
		return CUDA_SUCCESS;
	if (!d.ndevices || forked)
		return CUDA_ERROR_NOT_INITIALIZED;
	if (CUresult conflict = admit_beside_captures(name))
		return conflict;
	if (needs == Needs::init)
		return CUDA_SUCCESS;
	if (!context)
		return CUDA_ERROR_INVALID_CONTEXT;
	return is_active(context) ? context->fault : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

/* Returns -1 for a number that names no attribute. */
int device_attribute(int attribute, int device)
{
	std::string variable = "GNV_SIMT_ATTRIBUTE_" + std::to_string(attribute);
	const char *bar = getenv("GNV_SIMT_BAR");

	if (getenv(variable.c_str()))
		return env_number(variable.c_str(), 0, INT32_MAX);
	switch (attribute) {
	case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
		return MAX_BLOCK_THREADS;
	case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
		return MAX_SHARED_BYTES;
	case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
		return warpSize;
	case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
		return 4;
	case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
		return MAX_RESIDENT_THREADS / 4;
	case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
		return 8;
	case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
		return 0xf0 + device;
	case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
	case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
	case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
	case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
	case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
		return 1;
	case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
	case ATTRIBUTE_DMA_BUF_MMAP:
		return bar && *bar;
	default:
		return attribute > 0 && attribute < ATTRIBUTE_DMA_BUF_MMAP ? 0 : -1;
	}
}

static bool is_device(CUdevice device)
{
	return device >= 0 && device < driver().ndevices;
}

static CUresult push_context(CUcontext context)
{
	if (context != &driver().contexts[0] && context != &driver().contexts[1])
		return CUDA_ERROR_INVALID_CONTEXT;
	if (stack.depth == std::size(stack.entries))
		die("%u contexts pushed and not popped", stack.depth);
	stack.entries[stack.depth++] = context;
	return CUDA_SUCCESS;
}

static void empty_context(CUcontext context)
{
	drop_streams(context);
	drop_modules(context);
	drop_memory(context);
	context->fault = CUDA_SUCCESS;
}

static CUresult describe(CUresult error, const char **out, bool by_name)
{
#define ERROR(code, text)                                                                          \
	{                                                                                          \
		code, #code, text                                                                  \
	}
	static const struct {
		CUresult code;
		const char *name, *text;
	} errors[] = {
		ERROR(CUDA_SUCCESS, "no error"),
		ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
		ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
		ERROR(CUDA_ERROR_NOT_INITIALIZED, "not initialized"),
		ERROR(CUDA_ERROR_NO_DEVICE, "no CUDA device"),
		ERROR(CUDA_ERROR_INVALID_DEVICE, "no such device"),
		ERROR(CUDA_ERROR_INVALID_CONTEXT, "invalid context"),
		ERROR(CUDA_ERROR_OPERATING_SYSTEM, "a system call failed"),
		ERROR(CUDA_ERROR_INVALID_HANDLE, "invalid handle"),
		ERROR(CUDA_ERROR_ILLEGAL_STATE, "illegal state"),
		ERROR(CUDA_ERROR_NOT_FOUND, "no such symbol"),
		ERROR(CUDA_ERROR_NOT_READY, "not ready"),
		ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal memory access"),
		ERROR(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
		      "too many resources requested for launch"),
		ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context is destroyed"),
		ERROR(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "memory is already registered"),
		ERROR(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "memory is not registered"),
		ERROR(CUDA_ERROR_LAUNCH_FAILED, "a kernel failed"),
		ERROR(CUDA_ERROR_NOT_PERMITTED, "operation not permitted"),
		ERROR(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
		ERROR(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not permitted during a capture"),
		ERROR(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
		      "an earlier error spoiled the capture"),
		ERROR(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "a blocking stream is being captured"),
		ERROR(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture"),
		ERROR(CUDA_ERROR_UNKNOWN, "unknown error"),
	};

	for (const auto &entry : errors) {
		if (entry.code == error)
			return put(out, by_name ? entry.name : entry.text);
	}
	put(out, nullptr);
	return CUDA_ERROR_INVALID_VALUE;
}
} // namespace simt

using namespace simt;

#define ENTER_DEVICE(device)                                                                       \
	SIMT_ENTER(init);                                                                          \
	if (!is_device(device))                                                                    \
	return CUDA_ERROR_INVALID_DEVICE

simt_options simt_get_options(void)
{
	std::lock_guard<std::mutex> hold(driver().lock);

	return driver().options;
}

void simt_set_options(const simt_options *options)
{
	std::lock_guard<std::mutex> hold(driver().lock);

	driver().options = *options;
	driver().launches_since_options = 0;
}

simt_counters simt_get_counters(void)
{
	std::lock_guard<std::mutex> hold(driver().lock);

	return driver().counters;
}

void simt_fail_call(uint64_t nth, int error)
{
	std::lock_guard<std::mutex> hold(driver().lock);

	driver().failing_call = driver().counters.calls + nth;
	driver().failure = (CUresult)error;
}

CUresult cuInit(unsigned flags)
{
	SIMT_ENTER(nothing);
	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (forked)
		return CUDA_ERROR_NOT_INITIALIZED;
	if (driver().ndevices)
		return CUDA_SUCCESS;
	driver().ndevices = env_number("GNV_SIMT_DEVICES", 1, MAX_DEVICES);
	if (!driver().ndevices)
		return CUDA_ERROR_NO_DEVICE;
	atexit([] { exiting = true; });
	pthread_atfork([] { driver().lock.lock(); }, [] { driver().lock.unlock(); },
		       [] {
			       driver().lock.unlock();
			       forked = true;
		       });
	return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
	SIMT_ENTER(nothing);
	return put(version, env_number("GNV_SIMT_DRIVER_VERSION", DRIVER_VERSION, INT32_MAX));
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
	check_caller(__func__);
	return describe(error, name, true);
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
	check_caller(__func__);
	return describe(error, text, false);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	ENTER_DEVICE(ordinal);
	return put(device, ordinal);
}

CUresult cuDeviceGetCount(int *count)
{
	SIMT_ENTER(init);
	return put(count, driver().ndevices);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
	ENTER_DEVICE(device);
	if (!name || size <= 0)
		return CUDA_ERROR_INVALID_VALUE;
	snprintf(name, size, "SIMT simulator");
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
	ENTER_DEVICE(device);
	if (!uuid)
		return CUDA_ERROR_INVALID_VALUE;
	memset((void *)uuid, 'a' + device, 16);
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device)
{
	ENTER_DEVICE(device);
	if (!id || size <= 0)
		return CUDA_ERROR_INVALID_VALUE;
	snprintf(id, size, "0000:%02X:00.0",
		 device_attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device));
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
	ENTER_DEVICE(device);
	int found = device_attribute(attribute, device);

	return found < 0 ? CUDA_ERROR_INVALID_VALUE : put(value, found);
}

CUresult cuDeviceTotalMem_v2(size_t *size, CUdevice device)
{
	ENTER_DEVICE(device);
	return put(size, DEVICE_BYTES);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	ENTER_DEVICE(device);
	if (context) {
		driver().contexts[device].retains++;
		driver().contexts[device].dormant = false;
		driver().counters.retains++;
	}
	return put(context, &driver().contexts[device]);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
	ENTER_DEVICE(device);
	CUcontext context = &driver().contexts[device];

	if (context->retains == 1)
		synchronize(context);
	if (!context->retains)
		return CUDA_ERROR_INVALID_CONTEXT;
	driver().counters.retains--;
	if (--context->retains == 0)
		empty_context(context);
	return CUDA_SUCCESS;
}

/* The context stays current wherever it was, but is of no use until it is retained again. */
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
	ENTER_DEVICE(device);
	CUcontext context = &driver().contexts[device];

	synchronize(context);
	empty_context(context);
	context->dormant = true;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
	ENTER_DEVICE(device);
	if (CUresult error = put(flags, 0))
		return error;
	return put(active, is_active(&driver().contexts[device]));
}

/* There are only primary contexts. KvikIO looks these three up, and does not call them. */
extern "C" CUresult cuCtxCreate_v2(CUcontext *, unsigned, CUdevice)
{
	SIMT_ENTER(init);
	return CUDA_ERROR_NOT_SUPPORTED;
}

extern "C" CUresult cuCtxCreate_v4(CUcontext *, void *, unsigned, CUdevice)
{
	SIMT_ENTER(init);
	return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuCtxDestroy_v2(CUcontext)
{
	SIMT_ENTER(init);
	return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
	SIMT_ENTER(init);
	return put(context, current_context());
}

CUresult cuCtxSetCurrent(CUcontext context)
{
	SIMT_ENTER(init);
	unsigned depth = stack.depth;

	stack.depth -= depth != 0;
	CUresult error = context ? push_context(context) : CUDA_SUCCESS;
	if (error)
		stack.depth = depth;
	return error;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
	SIMT_ENTER(init);
	return push_context(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
	SIMT_ENTER(init);
	if (!stack.depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	put(context, current_context());
	stack.depth--;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
	SIMT_ENTER(init);
	CUcontext context = current_context();

	if (!context)
		return CUDA_ERROR_INVALID_CONTEXT;
	if (!context->retains)
		return CUDA_ERROR_CONTEXT_IS_DESTROYED;
	return context->fault ? context->fault : put(device, context->device);
}

CUresult cuCtxGetApiVersion(CUcontext context, unsigned *version)
{
	SIMT_ENTER(init);
	context = context ?: current_context();
	return context && is_active(context) ? put(version, 3020) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSynchronize(void)
{
	SIMT_ENTER(context);
	return synchronize(current_context());
}
