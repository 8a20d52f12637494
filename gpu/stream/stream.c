/* The stream calls: they check their arguments, make a job of them, and enqueue its steps. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "gpu/error.h"
#include "gpu/segments.h"
#include "gpu/sized.h"
#include "gpu/stream/job.h"
#include "gpu/stream/poller.h"
#include "gpu/stream/reaper.h"

/* A graph would run the steps again, or never. This comes before any set-up, since allocating or
 * waiting during a capture spoils it. */
static int check_stream(cuda_stream stream)
{
	int capturing = 0, err = CUDA(cuStreamIsCapturing, stream, &capturing);

	if (!err && capturing)
		return fail(-ENOTSUP,
			    "the stream is being captured; launch kernels on a view instead");
	return err;
}

static int launch(struct stream_job *job, cuda_stream stream)
{
	void *transfer = stream_job_device(job, STREAM_TRANSFER), *mirror = NULL, *mailbox = NULL;
	void *args[] = { &transfer, &mirror, &mailbox };
	int err;

	if (job->small) {
		mirror = job->mirror->address + job->starts[STREAM_TRANSFER];
		mailbox = job->mirror->address + job->starts[STREAM_MAILBOX];
	}
	err = CUDA(cuLaunchKernel, job->plan.channel->gpu->transfer_kernel, job->nblocks, 1, 1,
		   job->block_warps * 32, 1, 1, 0, stream, args, NULL);
	job->launched = !err;
	return err;
}

/* What the kernel will need is not known yet, so the copies take all that it may. */
static int enqueue_large(struct stream_job *job, cuda_stream stream)
{
	const size_t *starts = job->starts;
	int err = CUDA(cuLaunchHostFunc, stream, stream_job_begin, job);

	if (!err)
		err = CUDA(cuMemcpyHtoDAsync_v2, (uintptr_t)stream_job_device(job, STREAM_TRANSFER),
			   stream_job_host(job, STREAM_TRANSFER),
			   starts[STREAM_REST] - starts[STREAM_TRANSFER], stream);
	err = err ?: launch(job, stream);
	if (!err && job->plan.keys)
		err = CUDA(cuMemsetD8Async, (uintptr_t)job->plan.keys, 0,
			   starts[STREAM_SEGMENTS] - starts[STREAM_KEYS], stream);
	if (!err)
		err = CUDA(cuMemcpyDtoHAsync_v2, stream_job_host(job, STREAM_ERRORS),
			   (uintptr_t)stream_job_device(job, STREAM_ERRORS),
			   starts[STREAM_VIEW] - starts[STREAM_ERRORS] +
				   view_results_bytes(&job->bound),
			   stream);
	err = err ?: CUDA(cuLaunchHostFunc, stream, stream_job_end, job);
	if (err)
		CUDA_RESULT(cuStreamSynchronize, stream);
	return err;
}

/* Takes over a job that has only its arguments. */
static int start(struct stream_job *job, cuda_stream stream)
{
	cuda_context context;
	int err = cuda_stream_context(stream, &context) ?: cuda_enter(context);
	bool entered = !err;

	err = err ?: check_stream(stream) ?: stream_job_prepare(job) ?: stream_reaper_start();
	if (err) {
		stream_job_release(job);
		free(job);
	} else {
		err = job->small ? stream_poller_watch(job) ?: launch(job, stream)
				 : enqueue_large(job, stream);
		if (stream_reaper_adopt(job, !err))
			err = 0;
	}
	if (entered)
		cuda_leave();
	return err;
}

/* Takes over the segments of a list that has a file. `extras` may be NULL. */
static int start_list(const struct segments *given, const struct stream_extras *extras,
		      cuda_stream stream)
{
	const struct gnv_scatter_list *list = &given->list;
	struct stream_file *files = calloc(list->nfiles, sizeof(*files));
	struct stream_job *job = malloc(sizeof(*job));
	bool writes = list->direction == GNV_WRITE;
	int err = view_route_check(list->files, list->nfiles, writes);

	if (err || !files || !job || !given->sorted) {
		free(given->sorted);
		free(files);
		free(job);
		return err ?: fail_errno(-ENOMEM, "cannot enqueue a transfer");
	}
	*job = (struct stream_job){
		.writes = writes,
		.files = files,
		.nfiles = list->nfiles,
		.segments = given->sorted,
		.nsegments = given->count,
		.results = list->results,
		.extras = extras ? *extras : (struct stream_extras){ .then = NULL },
	};
	for (size_t i = 0; i < list->nfiles; i++) {
		files[i].file = list->files[i];
		files[i].file->nrefs++;
	}
	return start(job, stream);
}

int gnv_stream_scatter(const struct gnv_scatter_list *list, struct CUstream_st *stream)
{
	struct segments checked;
	int err = segments_check(list, &checked);

	if (err)
		return err;
	if (checked.list.nfiles)
		return start_list(&checked, NULL, stream);
	free(checked.sorted);
	return 0;
}

/* A list of one segment. */
static int start_one(const struct gnv_stream_io *io, const struct stream_extras *extras,
		     cuda_stream stream)
{
	struct segments one = {
		.list = { .direction = io->direction,
			  .files = &io->file,
			  .nfiles = 1,
			  .results = io->result },
		.count = 1,
	};
	int err;

	if (io->direction != GNV_READ && io->direction != GNV_WRITE)
		return fail(-EINVAL, "the direction is neither GNV_READ nor GNV_WRITE");
	if (!io->n || !io->off || !io->result)
		return fail(-EFAULT, "the length, the offset or the place for the result is NULL");
	if (!io->buf)
		return fail(-EFAULT, "the buffer is NULL");
	err = io->direction == GNV_READ ? file_attach_readable(io->file)
					: file_attach_writable(io->file, 0, 0);
	if (err)
		return err;
	one.sorted = malloc(sizeof(*one.sorted));
	if (one.sorted)
		*one.sorted = (struct gnv_segment){ .off = extras ? 0 : *io->off,
						    .n = *io->n,
						    .buf = io->buf };
	return start_list(&one, extras, stream);
}

int gnv_stream_enqueue_then(const struct gnv_stream_io *io, void (*then)(void *arg), void *arg,
			    struct CUstream_st *stream)
{
	struct stream_extras extras = { .then = then, .arg = arg };

	return sized_copy_in(&extras.late, sizeof(extras.late), io)
		       ?: start_one(&extras.late, &extras, stream);
}

int gnv_stream_enqueue(const struct gnv_stream_io *io, struct CUstream_st *stream)
{
	return gnv_stream_enqueue_then(io, NULL, NULL, stream);
}

static int start_now(enum gnv_direction direction, gnv_file *file, void *buf, size_t n, off_t off,
		     ssize_t *result, cuda_stream stream)
{
	const struct gnv_stream_io io = {
		sizeof(io), direction, file, buf, &n, &off, NULL, result
	};

	if (off < 0 || n > SSIZE_MAX)
		return fail(-EINVAL, "the offset is negative, or the length above SSIZE_MAX");
	return start_one(&io, NULL, stream);
}

int gnv_stream_read(gnv_file *file, void *buf, size_t n, off_t off, ssize_t *result,
		    struct CUstream_st *stream)
{
	return start_now(GNV_READ, file, buf, n, off, result, stream);
}

int gnv_stream_write(gnv_file *file, const void *buf, size_t n, off_t off, ssize_t *result,
		     struct CUstream_st *stream)
{
	return start_now(GNV_WRITE, file, (void *)buf, n, off, result, stream);
}
