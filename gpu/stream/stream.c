/* The stream-ordered calls: they check a transfer, make what it needs, and enqueue its steps. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "common/crypto/secret.h"
#include "gpu/error.h"
#include "gpu/sized.h"
#include "gpu/stream/job.h"
#include "gpu/stream/reaper.h"

#define BLOCK_THREADS 64U
#define THREAD_BYTES (8 * KIB)
#define MAX_BLOCKS 32U        /* twice as many threads as the default queues have slots */
#define LATE_BYTES (32 * MIB) /* what a length that is read late may always grow to */
#define LATE_MARGIN_BYTES (128 * MIB)

static int check(const struct gnv_stream_io *io)
{
	if (io->direction != GNV_READ && io->direction != GNV_WRITE)
		return fail(-EINVAL, "the direction is neither GNV_READ nor GNV_WRITE");
	if (!io->n || !io->off || !io->result)
		return fail(-EFAULT, "the length, the offset or the place for the result is NULL");
	if (!io->buf)
		return fail(-EFAULT, "the buffer is NULL");
	if (io->direction == GNV_READ)
		return file_attach_readable(io->file);
	return file_attach_writable(io->file, 0, 0) ?: view_route_check(io->file);
}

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

/* A length or an offset that is read late may lead anywhere in the allocation. */
static struct cuda_allocation locate(const struct stream_job *job)
{
	return cuda_locate(job->io.buf, *job->io.n, job->io.n == &job->n ? 0 : LATE_MARGIN_BYTES);
}

static int locate_buffer(struct stream_job *job)
{
	struct cuda_allocation found = locate(job);
	void *pinned;

	if ((!found.address || found.pageable) && !gnv_mem_device_pointer(job->io.buf, &pinned))
		found = locate(job);
	if (!found.address)
		return fail(
			-EINVAL,
			"kernels cannot reach the buffer; use device, managed or pinned memory");
	job->buf = found.address;
	job->before_bytes = found.before_bytes;
	job->after_bytes = found.after_bytes;
	job->pageable = found.pageable;
	if (found.pageable)
		return 0;
	return buffers_collect(job->route.channel, (uint8_t *)job->io.buf - found.before_bytes,
			       found.before_bytes + found.after_bytes, &job->buffers);
}

static int make_scratch(struct stream_job *job, size_t most_bytes)
{
	struct channel *channel = job->route.channel;
	int err;

	job->room_bytes =
		STREAM_VIEW_OFF_BYTES + view_state_bound(channel, job->buffers.count, most_bytes);
	pthread_mutex_lock(&job->route.session->gpu_lock);
	err = gpu_load_kernels(channel->gpu)
		      ?: gpu_scratch_take(channel->gpu, job->room_bytes, &job->scratch);
	pthread_mutex_unlock(&job->route.session->gpu_lock);
	if (!err && !job->scratch->mirror.ptr)
		err = memory_pinned_create(&job->scratch->mirror, job->scratch->memory.len_bytes);
	if (err)
		return err;
	*(struct gnv_transfer *)job->scratch->mirror.ptr = (struct gnv_transfer){ 0 };
	if (!channel->session->hello.sends_keys)
		return 0;
	job->plan.keys = (struct gnv_xts_key *)(job->scratch->memory.ptr + STREAM_KEY_OFF_BYTES);
	return secret_protect(job->scratch->mirror.ptr, GNV_PAGE_BYTES)
		       ? secret_explain(error_diag())
		       : 0;
}

/* Gives the most that the job may come to move. */
static ssize_t prepare(struct stream_job *job)
{
	const struct gnv_view_options options = { .timeout_ms = job->io.file->settings.timeout_ms };
	size_t most_bytes = job->io.n == &job->n ? job->n : MAX(*job->io.n, LATE_BYTES);
	int err = view_route_open(&job->route, job->io.file, &options);

	err = err ?: locate_buffer(job);
	if (err)
		return err;
	job->plan = (struct view_plan){
		.channel = job->route.channel,
		.leases = &job->lease,
		.nleases = 1,
		.writable = job->io.direction == GNV_WRITE,
		.regions = job->buffers.regions,
		.nregions = job->buffers.count,
		.timeout_ms = options.timeout_ms,
	};
	most_bytes = MIN(most_bytes, job->before_bytes + job->after_bytes);
	return make_scratch(job, most_bytes) ?: stream_reaper_start() ?: (ssize_t)most_bytes;
}

static int enqueue_steps(struct stream_job *job, size_t most_bytes, cuda_stream stream)
{
	uint64_t nblocks = MIN(most_bytes / (BLOCK_THREADS * THREAD_BYTES) + 1, MAX_BLOCKS);
	cuda_address device = (uintptr_t)job->scratch->memory.ptr;
	uint8_t *mirror = job->scratch->mirror.ptr;
	void *args[] = { &device };
	size_t results_bytes =
		job->plan.writable
			? job->room_bytes
			: STREAM_VIEW_OFF_BYTES + view_state_bound(job->plan.channel, 0, 0);
	int err = CUDA(cuLaunchHostFunc, stream, stream_job_begin, job);

	err = err ?: CUDA(cuMemcpyHtoDAsync_v2, device, mirror, job->room_bytes, stream);
	err = err
		      ?: CUDA(cuLaunchKernel, job->plan.channel->gpu->transfer_kernel,
			      (unsigned)nblocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream, args, NULL);
	job->launched = !err;
	if (!err && job->plan.keys)
		err = CUDA(cuMemsetD8Async, (uintptr_t)job->plan.keys, 0, sizeof(*job->plan.keys),
			   stream);
	err = err ?: CUDA(cuMemcpyDtoHAsync_v2, mirror, device, results_bytes, stream);
	return err ?: CUDA(cuLaunchHostFunc, stream, stream_job_end, job);
}

/* Takes over a job that has only its arguments. Needs the stream's context current. */
static int start_in_context(struct stream_job *job, cuda_stream stream)
{
	ssize_t most_bytes;
	int err = check_stream(stream);

	if (err) {
		free(job);
		return err;
	}
	job->io.file->nrefs++;
	most_bytes = prepare(job);
	if (most_bytes < 0) {
		stream_job_release(job);
		free(job);
		return (int)most_bytes;
	}
	err = enqueue_steps(job, (size_t)most_bytes, stream);
	if (err)
		CUDA_RESULT(cuStreamSynchronize, stream);
	stream_reaper_adopt(job, !err);
	return err;
}

/* The job may be NULL. */
static int start(struct stream_job *job, cuda_stream stream)
{
	cuda_context context;
	int err;

	if (!job)
		return fail_errno(-ENOMEM, "cannot enqueue a transfer");
	err = check(&job->io) ?: cuda_stream_context(stream, &context) ?: cuda_enter(context);
	if (err) {
		free(job);
		return err;
	}
	err = start_in_context(job, stream);
	cuda_leave();
	return err;
}

int gnv_stream_enqueue(const struct gnv_stream_io *io, struct CUstream_st *stream)
{
	struct gnv_stream_io ours;
	struct stream_job *job;
	int err = sized_copy_in(&ours, sizeof(ours), io);

	if (err)
		return err;
	job = calloc(1, sizeof(*job));
	if (job)
		job->io = ours;
	return start(job, stream);
}

static int start_now(enum gnv_direction direction, gnv_file *file, void *buf, size_t n, off_t off,
		     ssize_t *result, cuda_stream stream)
{
	struct stream_job *job;

	if (off < 0 || n > SSIZE_MAX)
		return fail(-EINVAL, "the offset is negative, or the length above SSIZE_MAX");
	job = calloc(1, sizeof(*job));
	if (job) {
		job->n = n;
		job->off = off;
		job->io = (struct gnv_stream_io){ sizeof(job->io), direction, file, buf,
						  &job->n,         &job->off, NULL, result };
	}
	return start(job, stream);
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
