/* Transfers in the order of a CUDA stream. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "gpu/cuda_api.h"
#include "gpu/cufile/dropin.h"

#define STREAM_FLAGS                                                                               \
	(DROPIN_FIXED_BUF_OFF | DROPIN_FIXED_OFF | DROPIN_FIXED_SIZE | DROPIN_PAGE_ALIGNED)

/* All NULL where there is no NVIDIA driver. */
static struct {
	int (*get_context)(cuda_context *context);
	int (*describe)(unsigned count, int *attributes, void **values, cuda_address address);
	int (*synchronize)(cuda_stream stream);
	int (*call_host)(cuda_stream stream, void (*function)(void *), void *arg);
} cuda;

struct registration {
	cuda_stream stream;
	unsigned flags;
	LIST_ENTRY(registration) link;
};

DROPIN_LOCK(lock, (void)0)
static LIST_HEAD(, registration) registrations;

static void load_cuda(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);

	if (!library)
		return;
	*(void **)&cuda.get_context = dlsym(library, "cuCtxGetCurrent");
	*(void **)&cuda.describe = dlsym(library, "cuPointerGetAttributes");
	*(void **)&cuda.synchronize = dlsym(library, "cuStreamSynchronize");
	*(void **)&cuda.call_host = dlsym(library, "cuLaunchHostFunc");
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

static struct dropin_status refuse_for_cuda(const char *call, int cuda_result)
{
	dropin_log("%s: CUDA error %d", call, cuda_result);
	errno = EIO;
	return (struct dropin_status){ DROPIN_CUDA_FAILED, cuda_result };
}

/* The call waits for the stream, as cudaMemcpyAsync() may. With no context,
 * the default stream has nothing to wait for. */
static struct dropin_status run_now(const char *call, const void *name,
				    const struct gnv_stream_io *io, cuda_stream stream)
{
	cuda_context context = NULL;
	int err = 0;

	if (cuda.call_host && (stream || (!cuda.get_context(&context) && context)))
		err = cuda.synchronize(stream);
	if (err)
		return refuse_for_cuda(call, err);
	*io->result = transfer(io->direction, name, io->buf, *io->n, *io->off, *io->buf_off);
	return DROPIN_OK;
}

static struct dropin_status start(const char *call, const void *name, struct gnv_stream_io *io,
				  cuda_stream stream)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct dropin_status status;
	struct handle *handle;

	if (!io->buf || !io->n || !io->off || !io->buf_off || !io->result)
		return dropin_refuse(call, DROPIN_BAD_VALUE, EINVAL, "a NULL argument");
	handle = handle_get(name, io->buf);
	if (!handle)
		return dropin_refuse(call, DROPIN_NO_HANDLE, EBADF, "no such handle");
	io->file = handle_file(handle);
	pthread_once(&once, load_cuda);
	status = run_now(call, name, io, stream);
	handle_put(handle);
	return status;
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
