/* The test double's streams and events. A stream that has work has a thread, which runs it. */
#include <csignal>
#include <deque>
#include <set>
#include <thread>

#include "gpu/sim/driver.h"

namespace simt
{
using Clock = std::chrono::steady_clock;
using Stream = std::shared_ptr<CUstream_st>;

constexpr auto LATE_BY = std::chrono::milliseconds(2);
constexpr auto LINGER = std::chrono::milliseconds(100); /* an idle stream keeps its thread */

/* A point in a stream: reached when that many tasks have finished. */
struct Mark {
	Stream stream;
	uint64_t ntasks;

	bool reached() const;
};

struct Task {
	Work work;
	std::vector<Mark> after;
	Clock::time_point enqueued;
};
} // namespace simt

struct CUstream_st {
	CUcontext context;
	bool blocking; /* ordered with the legacy stream */
	std::deque<simt::Task> tasks;
	uint64_t nenqueued = 0, nfinished = 0;
	bool has_thread = false;

	CUstream_st(CUcontext c, bool b) : context(c), blocking(b)
	{
	}
};

struct CUevent_st {
	CUcontext context;
	bool timed;
	simt::Mark mark;
	std::shared_ptr<uint64_t> reached_ns;
};

namespace simt
{
static auto &created = *new std::map<CUstream, Stream>;
static auto &busy = *new std::set<Stream>; /* with unfinished tasks, even if destroyed */
static auto &events = *new std::map<CUevent, std::unique_ptr<CUevent_st>>;
static Stream *const legacy = new Stream[MAX_DEVICES];
static unsigned nwaiters;
static bool copies_held;

bool Mark::reached() const
{
	return !stream || stream->nfinished >= ntasks;
}

static Mark end_of(const Stream &stream)
{
	return { stream, stream->nenqueued };
}

static void wait_for(const std::vector<Mark> &marks)
{
	for (const Mark &mark : marks)
		driver().changed.wait(driver().lock, [&] { return mark.reached(); });
}

/* A caller's wait, for which late work hurries. The marks are a copy, as the lock is dropped. */
static CUresult finish(CUcontext context, const std::vector<Mark> &marks)
{
	nwaiters++;
	driver().changed.notify_all();
	wait_for(marks);
	nwaiters--;
	return context->fault;
}

static void run_task(CUcontext context, const Task &task)
{
	Driver &d = driver();

	wait_for(task.after);
	if (task.work.late)
		d.changed.wait_until(d.lock, task.enqueued + LATE_BY, [] { return nwaiters > 0; });
	d.changed.wait(d.lock, [&] { return !task.work.late || !copies_held; });
	if (!task.work.run || context->fault)
		return;
	if (task.work.on_device)
		reveal_device_memory(true);
	d.lock.unlock();
	CUresult fault = task.work.run();
	d.lock.lock();
	if (task.work.on_device)
		reveal_device_memory(false);
	if (fault)
		context->fault = fault;
}

static void serve(const Stream &stream)
{
	Driver &d = driver();
	std::lock_guard<std::mutex> hold(d.lock);

	on_stream_thread = true;
	pthread_setname_np(pthread_self(), "simt-stream");
	while (d.changed.wait_for(d.lock, LINGER, [&] { return !stream->tasks.empty(); })) {
		run_task(stream->context, stream->tasks.front());
		stream->tasks.pop_front();
		stream->nfinished++;
		if (stream->tasks.empty())
			busy.erase(stream);
		d.changed.notify_all();
	}
	stream->has_thread = false;
}

/* The program's signals go to its own threads. */
static void start_thread(const Stream &stream)
{
	sigset_t blocked, before;

	sigfillset(&blocked);
	for (int fault : { SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT })
		sigdelset(&blocked, fault);
	pthread_sigmask(SIG_SETMASK, &blocked, &before);
	std::thread(serve, stream).detach();
	pthread_sigmask(SIG_SETMASK, &before, nullptr);
	stream->has_thread = true;
}

static CUresult find_stream(CUstream handle, Stream *stream)
{
	static thread_local Stream per_thread[MAX_DEVICES];
	CUcontext context = current_context();

	if (handle && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
		auto found = created.find(handle);

		return found == created.end() ? CUDA_ERROR_INVALID_HANDLE
					      : put(stream, found->second);
	}
	if (!context)
		return CUDA_ERROR_INVALID_CONTEXT;
	Stream &implicit = (handle == CU_STREAM_PER_THREAD ? per_thread : legacy)[context->device];

	if (!implicit)
		implicit = std::make_shared<CUstream_st>(context, true);
	return put(stream, implicit);
}

/* What new work waits for: the legacy stream and the blocking streams wait for each other. */
static std::vector<Mark> predecessors(const Stream &stream)
{
	const Stream &hub = legacy[stream->context->device];
	std::vector<Mark> marks;

	for (const Stream &other : busy) {
		if (other->context == stream->context && other->blocking && stream->blocking &&
		    (stream == hub || other == hub))
			marks.push_back(end_of(other));
	}
	return marks;
}

static Mark push(const Stream &stream, Work work, const Mark &after = {})
{
	Task task = { std::move(work), predecessors(stream), Clock::now() };

	task.after.push_back(after);
	stream->tasks.push_back(std::move(task));
	stream->nenqueued++;
	busy.insert(stream);
	if (!stream->has_thread)
		start_thread(stream);
	driver().changed.notify_all();
	return end_of(stream);
}

/* What a query or a wait on the stream covers. */
static std::vector<Mark> outstanding(const Stream &stream)
{
	return stream == legacy[stream->context->device] ? predecessors(stream)
							 : std::vector<Mark>{ end_of(stream) };
}

static CUresult query(CUcontext context, const std::vector<Mark> &marks)
{
	for (const Mark &mark : marks) {
		if (!mark.reached())
			return CUDA_ERROR_NOT_READY;
	}
	return context->fault;
}

#define FIND_STREAM(stream, handle)                                                                \
	simt::Stream stream;                                                                       \
	if (CUresult error = simt::find_stream(handle, &(stream)))                                 \
	return error

static StreamFacts facts_of(const Stream &stream)
{
	return { stream.get(), stream->context, stream->blocking,
		 stream == legacy[stream->context->device] };
}

/* The caller goes on only if the stream is not being captured. */
#define USE_STREAM(stream, handle, waits)                                                          \
	FIND_STREAM(stream, handle);                                                               \
	bool captured;                                                                             \
	if (CUresult error = simt::capture_use(facts_of(stream), waits, &captured);                \
	    error || captured)                                                                     \
	return error

CUresult stream_facts(CUstream handle, StreamFacts *facts)
{
	FIND_STREAM(stream, handle);
	return put(facts, facts_of(stream));
}

CUresult enqueue(CUstream handle, Work work, bool wait)
{
	FIND_STREAM(stream, handle);
	bool captured;

	if (CUresult error = capture_use(facts_of(stream), wait, &captured))
		return error;
	if (captured) {
		capture_keep(facts_of(stream), std::move(work));
		return CUDA_SUCCESS;
	}
	Mark end = push(stream, std::move(work));

	return wait ? finish(stream->context, { end }) : CUDA_SUCCESS;
}

CUresult stream_context(CUstream handle, CUcontext *context)
{
	FIND_STREAM(stream, handle);
	return put(context, stream->context);
}

CUresult synchronize(CUcontext context)
{
	std::vector<Mark> marks;

	for (const Stream &stream : busy) {
		if (stream->context == context)
			marks.push_back(end_of(stream));
	}
	return finish(context, marks);
}

void drop_streams(CUcontext context)
{
	driver().counters.streams -= erase_owned(created, context);
	driver().counters.events -= erase_owned(events, context);
}
} // namespace simt

using namespace simt;

#define ENTER_EVENT(event)                                                                         \
	SIMT_ENTER(init);                                                                          \
	if (!events.count(event))                                                                  \
	return CUDA_ERROR_INVALID_HANDLE

void simt_hold_copies(bool hold)
{
	std::lock_guard<std::mutex> locked(driver().lock);

	copies_held = hold;
	driver().changed.notify_all();
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags)
{
	SIMT_ENTER(context);
	if (!handle || flags > CU_STREAM_NON_BLOCKING)
		return CUDA_ERROR_INVALID_VALUE;
	auto stream = std::make_shared<CUstream_st>(current_context(), flags == CU_STREAM_DEFAULT);

	created[stream.get()] = stream;
	driver().counters.streams++;
	return put(handle, stream.get());
}

CUresult cuStreamDestroy_v2(CUstream handle)
{
	SIMT_ENTER(init);
	if (!created.erase(handle))
		return CUDA_ERROR_INVALID_HANDLE;
	driver().counters.streams--;
	return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context)
{
	SIMT_ENTER(init);
	return stream_context(handle, context);
}

CUresult cuStreamQuery(CUstream handle)
{
	SIMT_ENTER(init);
	USE_STREAM(stream, handle, true);
	return query(stream->context, outstanding(stream));
}

CUresult cuStreamSynchronize(CUstream handle)
{
	SIMT_ENTER(init);
	USE_STREAM(stream, handle, true);
	return finish(stream->context, outstanding(stream));
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags)
{
	ENTER_EVENT(event);
	USE_STREAM(stream, handle, false);
	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	push(stream, {}, event->mark);
	return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *arg)
{
	SIMT_ENTER(context);
	auto run = [=] {
		function(arg);
		return CUDA_SUCCESS;
	};

	driver().counters.host_functions++;
	return function ? enqueue(handle, { run, false }) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
	SIMT_ENTER(context);
	if (!event || flags > (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING))
		return CUDA_ERROR_INVALID_VALUE;
	*event = new CUevent_st{ current_context(), !(flags & CU_EVENT_DISABLE_TIMING), {}, {} };
	events[*event].reset(*event);
	driver().counters.events++;
	return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event)
{
	ENTER_EVENT(event);
	events.erase(event);
	driver().counters.events--;
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle)
{
	ENTER_EVENT(event);
	USE_STREAM(stream, handle, false);
	if (event->context != stream->context)
		return CUDA_ERROR_INVALID_HANDLE;
	event->reached_ns = std::make_shared<uint64_t>();
	auto run = [reached_ns = event->reached_ns] {
		*reached_ns = wall_ns();
		return CUDA_SUCCESS;
	};

	event->mark = push(stream, { run, false });
	return stream->context->fault;
}

CUresult cuEventQuery(CUevent event)
{
	ENTER_EVENT(event);
	return query(event->context, { event->mark });
}

CUresult cuEventSynchronize(CUevent event)
{
	ENTER_EVENT(event);
	return finish(event->context, { event->mark });
}

CUresult cuEventElapsedTime_v2(float *ms, CUevent start, CUevent end)
{
	ENTER_EVENT(start);
	if (!events.count(end) || !start->timed || !end->timed || !start->reached_ns ||
	    !end->reached_ns)
		return CUDA_ERROR_INVALID_HANDLE;
	if (CUresult error = query(end->context, { start->mark, end->mark }))
		return error;
	return put(ms, (int64_t)(*end->reached_ns - *start->reached_ns) / 1e6);
}
