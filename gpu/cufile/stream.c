/* Transfers in the order of a CUDA stream. */
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "gpu/cufile/cuda.h"
#include "gpu/cufile/dropin.h"

#define STREAM_FLAGS                                                                               \
	(DROPIN_FIXED_BUF_OFF | DROPIN_FIXED_OFF | DROPIN_FIXED_SIZE | DROPIN_PAGE_ALIGNED)

struct registration {
	cuda_stream stream;
	unsigned flags;
	LIST_ENTRY(registration) link;
};

DROPIN_LOCK(lock)
static LIST_HEAD(, registration) registrations;

/* Lives until the stream has passed it. */
struct operation {
	struct gnv_stream_io io;
	struct stats_transfer counted;
	ssize_t *callers_result;
	ssize_t result;
	size_t fixed_n;
	off_t fixed_off, fixed_buf_off;
};

/* Whether this thread has a context. */
static bool cuda_is_current(void)
{
	cuda_context context = NULL;

	return cuda.init && !cuda.get_context(&context) && context;
}

/* CUDA's error if using the stream would spoil a capture, or else 0. */
static int check_capture(cuda_stream stream)
{
	int captured = 0, result = cuda.init ? cuda.is_capturing(stream, &captured) : 0;

	if (result)
		return result == CUDA_CAPTURE_BLOCKS_LEGACY ? result : 0;
	return captured ? CUDA_CAPTURE_FIRST_ERROR : 0;
}

/* Returns CUDA's result. It spoils no capture on another stream. */
static int wait_for(cuda_stream stream)
{
	int mode = CUDA_CAPTURE_RELAXED, err = cuda.exchange_capture_mode(&mode);

	if (err)
		return err;
	err = cuda.synchronize(stream);
	cuda.exchange_capture_mode(&mode);
	return err;
}

/* Makes a stream's context current, and returns whether leave() must undo that. If the stream is
 * no good, the call that uses it will say so. */
static bool enter(cuda_stream stream)
{
	cuda_context context;

	return cuda.init && !cuda.stream_context(stream, &context) && !cuda.push_context(context);
}

static void leave(bool entered)
{
	cuda_context context;

	if (entered)
		cuda.pop_context(&context);
}

/* A volume's first transfer loads kernels, which waits for every stream. Have an empty one now,
 * before the program holds a stream up. A failure will come again, where it can be reported. */
static void prepare_volumes(cuda_stream stream)
{
	bool entered = enter(stream);
	struct handle *handle;

	while (cuda_is_current() && (handle = handle_get_unprepared())) {
		gnv_file *file = handle_file(handle);
		ssize_t result;
		void *page;

		if (!gnv_mem_alloc(file, 1, GNV_MEMORY_HOST, &page) &&
		    (!gnv_stream_read(file, page, 0, 0, &result, CUDA_THREAD_STREAM) ||
		     !gnv_stream_write(file, page, 0, 0, &result, CUDA_THREAD_STREAM)))
			wait_for(CUDA_THREAD_STREAM);
		gnv_mem_free(page);
		handle_put(handle);
	}
	leave(entered);
}

/* Needs the lock. */
static struct registration *find(cuda_stream stream)
{
	struct registration *registration;

	LIST_FOREACH(registration, &registrations, link)
		if (registration->stream == stream)
			break;
	return registration;
}

struct dropin_status cuFileStreamRegister(cuda_stream stream, unsigned flags)
{
	struct registration *registration;

	if (flags & ~STREAM_FLAGS)
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL, "unknown flags");
	dropin_load_cuda();
	prepare_volumes(stream);
	lock_take();
	registration = find(stream);
	if (!registration && (registration = malloc(sizeof(*registration))))
		LIST_INSERT_HEAD(&registrations, registration, link);
	if (registration) {
		registration->stream = stream;
		registration->flags = flags;
	}
	lock_drop();
	return registration ? DROPIN_OK
			    : dropin_refuse(__func__, DROPIN_INTERNAL, ENOMEM, "out of memory");
}

struct dropin_status cuFileStreamDeregister(cuda_stream stream)
{
	struct registration *registration;

	lock_take();
	registration = find(stream);
	if (registration)
		LIST_REMOVE(registration, link);
	lock_drop();
	free(registration);
	return DROPIN_OK;
}

/* The program may reuse, as soon as the call returns, what it has declared fixed. */
static void copy_fixed_arguments(struct operation *op, cuda_stream stream)
{
	const struct registration *registration;
	unsigned flags;

	lock_take();
	registration = find(stream);
	flags = registration ? registration->flags : 0;
	lock_drop();
	if (flags & DROPIN_FIXED_SIZE) {
		op->fixed_n = *op->io.n;
		op->io.n = &op->fixed_n;
	}
	if (flags & DROPIN_FIXED_OFF) {
		op->fixed_off = *op->io.off;
		op->io.off = &op->fixed_off;
	}
	if (flags & DROPIN_FIXED_BUF_OFF) {
		op->fixed_buf_off = *op->io.buf_off;
		op->io.buf_off = &op->fixed_buf_off;
	}
}

/* The stream is waiting for it, so it must not call CUDA. */
static void report(void *arg)
{
	struct operation *op = arg;
	bool cut_short = op->io.direction == GNV_WRITE && (size_t)op->result < *op->io.n;

	if (op->result < 0)
		dropin_log("a transfer on a stream failed: %s", strerror((int)-op->result));
	stats_end(&op->counted, *op->io.off, cut_short ? -1 : op->result);
	*op->callers_result = op->result < 0 || cut_short ? -1 : op->result;
	free(op);
}

static struct dropin_status refuse_for_cuda(const char *call, int cuda_result)
{
	dropin_log("%s: CUDA error %d", call, cuda_result);
	errno = EIO;
	return (struct dropin_status){ DROPIN_CUDA_FAILED, cuda_result };
}

/* Returns false if the library's kernels cannot do it. */
static bool enqueue(const char *call, const struct gnv_stream_io *io, const struct handle *handle,
		    cuda_stream stream)
{
	struct operation *op = calloc(1, sizeof(*op));

	if (!op)
		return false;
	op->io = *io;
	op->counted = stats_begin(STATS_PLAIN, io->direction, handle, io->buf);
	op->callers_result = io->result;
	op->io.result = &op->result;
	copy_fixed_arguments(op, stream);
	if (!gnv_stream_enqueue_then(&op->io, report, op, stream))
		return true;
	dropin_log("%s waits for the stream: %s", call, gnv_last_error());
	free(op);
	return false;
}

/* Waits for the stream, as cudaMemcpyAsync() may for pageable memory. With no context, the default
 * stream has nothing to wait for. */
static struct dropin_status run_now(const char *call, const void *name,
				    const struct gnv_stream_io *io, cuda_stream stream)
{
	ssize_t result;
	int err = 0;

	if (cuda.init && (stream || cuda_is_current()))
		err = wait_for(stream);
	if (err)
		return refuse_for_cuda(call, err);
	result = transfer(io->direction, name, io->buf, *io->n, *io->off, *io->buf_off);
	*io->result = result < 0 ? -1 : result;
	return DROPIN_OK;
}

static struct dropin_status start(const char *call, const void *name, struct gnv_stream_io *io,
				  cuda_stream stream)
{
	struct handle *handle;
	bool enqueued;
	int err;

	if (!io->buf || !io->n || !io->off || !io->buf_off || !io->result)
		return dropin_refuse(call, DROPIN_BAD_VALUE, EINVAL, "a NULL argument");
	handle = handle_get(name, io->buf);
	if (!handle)
		return dropin_refuse(call, DROPIN_NO_HANDLE, EBADF, "no such handle");
	io->file = handle_file(handle);
	dropin_load_cuda();
	err = check_capture(stream);
	enqueued = !err && dropin_memory_type(io->buf, &(int){ 0 }) &&
		   enqueue(call, io, handle, stream);
	handle_put(handle);
	if (err)
		return refuse_for_cuda(call, err);
	return enqueued ? DROPIN_OK : run_now(call, name, io, stream);
}

struct dropin_status cuFileReadAsync(void *name, void *base, size_t *n, off_t *off, off_t *buf_off,
				     ssize_t *result, cuda_stream stream)
{
	struct gnv_stream_io io = { sizeof(io), GNV_READ, NULL, base, n, off, buf_off, result };

	return start(__func__, name, &io, stream);
}

struct dropin_status cuFileWriteAsync(void *name, void *base, size_t *n, off_t *off, off_t *buf_off,
				      ssize_t *result, cuda_stream stream)
{
	struct gnv_stream_io io = { sizeof(io), GNV_WRITE, NULL, base, n, off, buf_off, result };

	return start(__func__, name, &io, stream);
}
