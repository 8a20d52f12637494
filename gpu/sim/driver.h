/* The state of the CUDA test double. One lock, Driver::lock, guards all of it. */
#ifndef GPU_SIM_DRIVER_H
#define GPU_SIM_DRIVER_H

#include <condition_variable>
#include <cuda.h>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <sys/mman.h>
#include <vector>

#include "gpu/sim/support.h"
#include "simt.h"
#include "simt_launch.h"

struct CUctx_st {
	int device;
	unsigned retains;
	CUresult fault;       /* a kernel's, which every later call returns */
	bool dormant = false; /* reset, and not retained since */

	bool is_active() const
	{
		return retains && !dormant;
	}
};

namespace simt
{
constexpr int MAX_DEVICES = 2;
constexpr size_t DEVICE_BYTES = 16ull << 30;
constexpr unsigned MAX_BLOCK_THREADS = 1024;
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;

struct Driver {
	std::mutex lock;
	std::condition_variable_any changed; /* some stream got work, or finished some */
	int ndevices = 0;                    /* 0 until cuInit() succeeds */
	CUctx_st contexts[MAX_DEVICES] = { { 0, 0, CUDA_SUCCESS }, { 1, 0, CUDA_SUCCESS } };
	simt_options options = {};
	uint64_t launches_since_options = 0;
	simt_counters counters = {};
	uint64_t failing_call = 0;
	CUresult failure = CUDA_SUCCESS;
};

/* Never destroyed, like all the state here: streams may outlive main(). */
Driver &driver();

enum class Needs {
	nothing,
	init,
	context
};

/* Makes the checks that every call starts with. The lock is held. */
CUresult admit(const char *name, Needs needs);
/* On a stream's thread, a CUDA call aborts. */
extern thread_local bool on_stream_thread;

#define SIMT_ENTER(needs)                                                                          \
	std::lock_guard<std::mutex> hold(simt::driver().lock);                                     \
	if (CUresult refusal = simt::admit(__func__, simt::Needs::needs))                          \
	return refusal

#define ENTER_DEVICE(device)                                                                       \
	SIMT_ENTER(init);                                                                          \
	if ((device) < 0 || (device) >= simt::driver().ndevices)                                   \
	return CUDA_ERROR_INVALID_DEVICE

template <class T, class Value> CUresult put(T *out, Value value)
{
	if (!out)
		return CUDA_ERROR_INVALID_VALUE;
	*out = value;
	return CUDA_SUCCESS;
}

/* Erases a context's entries from a map of handles, and returns how many there were. */
template <class Map> size_t erase_owned(Map &handles, CUcontext context)
{
	size_t before = handles.size();

	for (auto it = handles.begin(); it != handles.end();)
		it = it->second->context == context ? handles.erase(it) : std::next(it);
	return before - handles.size();
}

/* context.cc */
CUcontext current_context();

/* device.cc. Returns -1 for a number that names no attribute. */
int device_attribute(int attribute, int device);

/* memory.cc */
enum class Kind {
	device,
	managed,
	pinned,
	registered
};

struct Memory {
	Kind kind;
	CUcontext context;
	Range range;
	uintptr_t device_start; /* differs from range.start only for registered memory */
	Range mapping;          /* the pages that the double mapped for it, if any */
	uint64_t id;
	bool pooled = false;    /* so it names no context, though it ends with its own */
	Range reservation = {}; /* if it is a chunk, which names no context and ends with none */

	uintptr_t on_device(uintptr_t address) const
	{
		return range.holds(address) ? address - range.start + device_start : address;
	}
};

/* By host or device address. */
const Memory *find_memory(uintptr_t address);
/* Whether a range of device addresses is in `first`, or in it and the chunks that adjoin it. */
bool is_mapped(const Memory &first, uintptr_t address, size_t size);
void add_chunk(Range range, Range reservation, int fd, int device);
void drop(const Memory &memory);
std::vector<Range> host_only_ranges();
void drop_memory(CUcontext context);
/* Makes device memory fault when the CPU touches it, unless it is revealed. */
void hide(Range pages);
/* Lets the calling thread reach device memory, or ends that. The lock is held. */
void reveal_device_memory(bool reveal);

/* export.cc */
int fresh_memfd(size_t size);
void drop_exports(uint64_t memory_id);

/* reserve.cc. Empty if the address is in none. */
Range find_reservation(uintptr_t address);

/* stream.cc. Waiting drops the lock for a while. */
struct Work {
	std::function<CUresult()> run; /* without the lock */
	bool on_device = true;
	bool late = false; /* starts only after a while, or when somebody waits */
};

struct StreamFacts {
	const void *identity;
	CUcontext context;
	bool blocking, legacy;
};

CUresult stream_facts(CUstream stream, StreamFacts *facts);
CUresult enqueue(CUstream stream, Work work, bool wait = false);
CUresult stream_context(CUstream stream, CUcontext *context);
CUresult synchronize(CUcontext context);
void drop_streams(CUcontext context);

/* capture.cc. Both spoil the captures that the call conflicts with. */
CUresult admit_beside_captures(const char *name);
/* For a call that gives the stream work, or `waits` for it. Captured work must not run. */
CUresult capture_use(const StreamFacts &stream, bool waits, bool *captured);
/* Adds it to the stream's graph instead. */
void capture_keep(const StreamFacts &stream, Work work);

/* module.cc */
bool valid_config(const Config &config);
CUresult launch_call(const char *name, const Config &config,
		     const std::shared_ptr<const Call> &call);
void drop_modules(CUcontext context);
} // namespace simt

#endif
