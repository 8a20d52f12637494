/* The test double's stream captures: which calls spoil one, and the graphs that they make. */
#include <set>
#include <string_view>
#include <thread>

#include "gpu/sim/driver.h"

/* One stream's work, in order. */
struct CUgraph_st {
	std::vector<simt::Work> work;
};

struct CUgraphExec_st : CUgraph_st {
};

namespace simt
{
struct Capture {
	StreamFacts stream;
	CUstreamCaptureMode mode;
	std::thread::id thread;
	bool spoiled;
	CUgraph_st graph = {};
};

static auto &captures = *new std::map<const void *, Capture>; /* by StreamFacts::identity */
static thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

/* Spoils the captures that `conflicts` picks, and returns `error` if there was one. */
template <class Conflicts> static CUresult spoil(CUresult error, Conflicts conflicts)
{
	CUresult result = CUDA_SUCCESS;

	for (auto &[identity, capture] : captures) {
		if (conflicts(capture)) {
			capture.spoiled = true;
			result = error;
		}
	}
	return result;
}

static bool binds_this_thread(const Capture &capture)
{
	if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
		return false;
	if (capture.thread == std::this_thread::get_id())
		return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
	return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
	       capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

/* NVIDIA lists no "potentially unsafe" calls, so this takes all that allocate, free or wait. */
CUresult admit_beside_captures(const char *name)
{
	static const auto &unsafe = *new std::set<std::string_view>{
		"cuEventQuery",        "cuEventSynchronize",
		"cuMemAllocManaged",   "cuMemAlloc_v2",
		"cuMemFreeHost",       "cuMemFree_v2",
		"cuMemHostAlloc",      "cuMemHostRegister_v2",
		"cuMemHostUnregister", "cuModuleLoadData",
		"cuModuleUnload",      "cuStreamQuery",
		"cuStreamSynchronize", "cuMemGetHandleForAddressRange",
	};

	if (captures.empty())
		return CUDA_SUCCESS;
	if (!strcmp(name, "cuCtxSynchronize"))
		return spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](const Capture &capture) {
			return capture.stream.context == current_context();
		});
	return unsafe.count(name) ? spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, binds_this_thread)
				  : CUDA_SUCCESS;
}

static bool depends_on(const StreamFacts &stream, const Capture &capture)
{
	return stream.legacy && capture.stream.blocking && capture.stream.context == stream.context;
}

CUresult capture_use(const StreamFacts &stream, bool waits, bool *captured)
{
	auto found = captures.find(stream.identity);

	*captured = found != captures.end();
	if (!*captured)
		return spoil(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
			     [&](const Capture &capture) { return depends_on(stream, capture); });
	if (found->second.spoiled)
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	found->second.spoiled = waits;
	return waits ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

void capture_keep(const StreamFacts &stream, Work work)
{
	captures.at(stream.identity).graph.work.push_back(std::move(work));
}
} // namespace simt

using namespace simt;

#define ENTER_STREAM(stream, handle)                                                               \
	SIMT_ENTER(init);                                                                          \
	StreamFacts stream;                                                                        \
	if (CUresult error = stream_facts(handle, &(stream)))                                      \
	return error

/* It only sets a variable of the thread's, so it is not counted, and can't be made to fail. */
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	if (!mode || *mode > CU_STREAM_CAPTURE_MODE_RELAXED)
		return CUDA_ERROR_INVALID_VALUE;
	std::swap(*mode, thread_mode);
	return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode)
{
	ENTER_STREAM(stream, handle);
	if (stream.legacy)
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	if (captures.count(stream.identity))
		return CUDA_ERROR_ILLEGAL_STATE;
	captures[stream.identity] = { stream, mode, std::this_thread::get_id(), false };
	return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
	ENTER_STREAM(stream, handle);
	if (!captures.count(stream.identity))
		return CUDA_ERROR_ILLEGAL_STATE;
	const Capture capture = captures[stream.identity];

	captures.erase(stream.identity);
	if (CUresult error = put(graph, nullptr))
		return error;
	if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
	    capture.thread != std::this_thread::get_id())
		return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
	return capture.spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
			       : put(graph, new CUgraph_st(capture.graph));
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
	ENTER_STREAM(stream, handle);
	for (const auto &[identity, capture] : captures) {
		if (depends_on(stream, capture))
			return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
		if (identity == stream.identity)
			return put(status, capture.spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
							   : CU_STREAM_CAPTURE_STATUS_ACTIVE);
	}
	return put(status, CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuGraphDestroy(CUgraph graph)
{
	SIMT_ENTER(init);
	if (!graph)
		return CUDA_ERROR_INVALID_VALUE;
	delete graph;
	return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *exec, CUgraph graph, unsigned long long flags)
{
	SIMT_ENTER(context);
	if (!exec || !graph || flags)
		return CUDA_ERROR_INVALID_VALUE;
	return put(exec, new CUgraphExec_st{ *graph });
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream)
{
	SIMT_ENTER(context);
	if (!exec)
		return CUDA_ERROR_INVALID_VALUE;
	for (const Work &work : exec->work) {
		if (CUresult error = enqueue(stream, work))
			return error;
	}
	return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec exec)
{
	SIMT_ENTER(init);
	if (!exec)
		return CUDA_ERROR_INVALID_VALUE;
	delete exec;
	return CUDA_SUCCESS;
}
