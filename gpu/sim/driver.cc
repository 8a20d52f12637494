/* The test double as a whole: its start, the checks that begin each call, and its errors' words. */
#include <atomic>
#include <pthread.h>
#include <sys/prctl.h>

#include "gpu/sim/driver.h"

namespace simt
{
constexpr int DRIVER_VERSION = 13030;
constexpr const char *NO_CUDA_THREAD_PREFIXES[] = { "gnv-ctl", "gnv-stream-poll" };

thread_local bool on_stream_thread;
static std::atomic<bool> exiting, forked;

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
	return context->is_active() ? context->fault : CUDA_ERROR_CONTEXT_IS_DESTROYED;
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
