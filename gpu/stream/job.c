/* The host's steps of a stream-ordered transfer. */
#include "gpu/stream/job.h"

#include <errno.h>
#include <limits.h>

#include "gpu/cuda/keys.h"
#include "gpu/stream/reaper.h"

static void *host_view(const struct stream_job *job)
{
	return job->scratch->mirror.ptr + STREAM_VIEW_OFF_BYTES;
}

static struct gnv_xts_key *host_key(const struct stream_job *job)
{
	return (struct gnv_xts_key *)(job->scratch->mirror.ptr + STREAM_KEY_OFF_BYTES);
}

/* Returns the length of the transfer. With none, there may be no lease. */
static ssize_t take_lease(struct stream_job *job, size_t n, off_t off)
{
	struct session *session = job->route.session;
	gnv_file *file = job->io.file;
	int err;

	if (off < 0 || n > SSIZE_MAX)
		return -EINVAL;
	if (!n)
		return 0;
	if (job->plan.writable) {
		err = file_attach_writable(file, off, n)
			      ?: session->ops->lease_reserve(session, &file->source, (uint64_t)off,
							     n, &job->lease);
		return err ?: (ssize_t)n;
	}
	err = session->ops->lease_take(session, &file->source, true, &job->lease);
	return err ?: (ssize_t)gnv_map_clamp(&job->lease->map, (uint64_t)off, n);
}

static bool is_within_buffer(const struct stream_job *job, off_t buf_off, size_t len_bytes)
{
	size_t whole_bytes = job->before_bytes + job->after_bytes;
	size_t start = job->before_bytes + (size_t)buf_off;

	if (start > whole_bytes || len_bytes > whole_bytes - start)
		return false;
	return !job->pageable ||
	       cuda_pageable_is_mapped(job->buf + buf_off, len_bytes, !job->plan.writable);
}

static ssize_t pack(struct stream_job *job, struct gnv_transfer *transfer)
{
	off_t off = *job->io.off, buf_off = job->io.buf_off ? *job->io.buf_off : 0;
	uint8_t *base = job->scratch->memory.ptr + STREAM_VIEW_OFF_BYTES;
	ssize_t count = take_lease(job, *job->io.n, off);
	struct view_plan *plan = &job->plan;
	int err;

	if (count <= 0)
		return count;
	if (!is_within_buffer(job, buf_off, (size_t)count))
		return -EFAULT;
	plan->off_bytes = (uint64_t)off;
	plan->len_bytes = (uint64_t)count;
	err = view_state_prepare(plan);
	if (err || STREAM_VIEW_OFF_BYTES + view_state_bytes(plan) > job->room_bytes)
		return err ?: -E2BIG;
	view_state_pack(plan, host_view(job), base);
	gpu_keys_expand(plan->channel->gpu, job->lease, host_key(job));
	*transfer = (struct gnv_transfer){ view_state_part(plan, base, VIEW_FILES),
					   job->buf + buf_off, (uint64_t)count, off };
	return count;
}

void stream_job_begin(void *arg)
{
	struct stream_job *job = arg;

	if (!stream_job_claim(job, STREAM_JOB_BUSY))
		return;
	job->result = pack(job, (struct gnv_transfer *)job->scratch->mirror.ptr);
	job->state = STREAM_JOB_WAITING;
}

void stream_job_end(void *arg)
{
	struct stream_job *job = arg;
	int err = 0;

	if (!stream_job_claim(job, STREAM_JOB_BUSY))
		return;
	if (job->result > 0)
		err = view_results_settle(&job->plan, host_view(job), job->io.file);
	if (job->result > 0 && !err && job->plan.writable)
		err = view_results_publish(&job->plan, host_view(job), job->io.file);
	lease_release(job->lease);
	job->lease = NULL;
	*job->io.result = err ?: job->result;
	stream_reaper_hand_over(job);
}

void stream_job_release(struct stream_job *job)
{
	struct view_route *route = &job->route;

	if (job->lease && job->launched) /* its kernel may have left commands out */
		channel_stop(route->channel);
	lease_release(job->lease);
	if (job->lease && job->plan.keys) { /* the steps that erase it may not have run */
		explicit_bzero(host_key(job), sizeof(struct gnv_xts_key));
		gpu_keys_erase(route->channel->gpu, job->plan.keys, 1);
	}
	if (job->scratch) {
		pthread_mutex_lock(&route->session->gpu_lock);
		gpu_scratch_put(route->channel->gpu, job->scratch);
		pthread_mutex_unlock(&route->session->gpu_lock);
	}
	buffers_release(&job->buffers);
	view_route_close(route);
	file_release(job->io.file);
}
