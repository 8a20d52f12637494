/* Makes what a stream call's steps need, and lets it go again. */
#include <errno.h>
#include <stdlib.h>

#include "common/crypto/secret.h"
#include "gpu/cuda/keys.h"
#include "gpu/error.h"
#include "gpu/stream/job.h"
#include "gpu/stream/poller.h"

#define SMALL_BYTES MIB
#define SMALL_SEGMENTS 256U
#define SMALL_WARPS 8U
#define BLOCK_WARPS 4U
#define MAX_BLOCKS 64U
#define MAX_SEAMS 2048U       /* in flight */
#define LATE_BYTES (32 * MIB) /* what a length that is read late may always grow to */
#define LATE_MARGIN_BYTES (128 * MIB)

/* The most that a job may come to. */
struct extremes {
	struct view_counts counts;
	uint64_t len_bytes;
	uint64_t npieces;
	bool has_seams;
};

/* A length or an offset that is read late may lead anywhere in the allocation. */
static struct cuda_allocation locate(const struct stream_job *job,
				     const struct gnv_segment *segment)
{
	size_t margin_bytes = job->extras.late.n ? LATE_MARGIN_BYTES : 0;
	struct cuda_allocation found = cuda_locate(segment->buf, segment->n, margin_bytes);
	void *pinned;

	if ((!found.address || found.pageable) && !gnv_mem_device_pointer(segment->buf, &pinned))
		found = cuda_locate(segment->buf, segment->n, margin_bytes);
	return found;
}

static int by_address(const void *left, const void *right)
{
	uintptr_t a = (uintptr_t)(*(struct gnv_segment *const *)left)->buf;
	uintptr_t b = (uintptr_t)(*(struct gnv_segment *const *)right)->buf;

	return (a > b) - (a < b);
}

/* The segments are in order of address, so CUDA is asked once for each allocation. */
static int locate_in_order(struct stream_job *job, struct gnv_segment **order)
{
	uintptr_t asked = 0, low = UINTPTR_MAX, high = 0;
	struct cuda_allocation found = { 0 };

	for (size_t i = 0; i < job->nsegments; i++) {
		struct gnv_segment *segment = order[i];
		size_t into = (uintptr_t)segment->buf - asked;

		if (found.pageable || into >= found.after_bytes ||
		    segment->n > found.after_bytes - into) {
			found = locate(job, segment);
			asked = (uintptr_t)segment->buf;
			into = 0;
		}
		if (!found.address)
			return fail(-EINVAL,
				    "kernels cannot reach the buffer at %p; use device, managed or "
				    "pinned memory",
				    segment->buf);
		segment->buf = found.address + into;
		job->rooms[segment - job->segments] =
			(struct stream_room){ found.before_bytes + into, found.after_bytes - into,
					      found.pageable };
		if (!found.pageable) {
			low = MIN(low, asked - found.before_bytes);
			high = MAX(high, asked + found.after_bytes);
		}
	}
	return high ? buffers_collect(job->route.channel, (void *)low, high - low, &job->buffers)
		    : 0;
}

static int locate_segments(struct stream_job *job)
{
	struct gnv_segment **order = calloc(job->nsegments + 1, sizeof(*order));
	int err;

	job->rooms = calloc(job->nsegments + 1, sizeof(*job->rooms));
	if (!order || !job->rooms) {
		free(order);
		return fail_errno(-ENOMEM, "cannot enqueue a transfer");
	}
	for (size_t i = 0; i < job->nsegments; i++)
		order[i] = &job->segments[i];
	qsort(order, job->nsegments, sizeof(*order), by_address);
	err = locate_in_order(job, order);
	free(order);
	return err;
}

static struct extremes measure(const struct stream_job *job)
{
	struct extremes most = { .npieces = job->nsegments };
	uint64_t run_bytes = 0, run_off = 0;

	for (size_t i = 0; i < job->nsegments; i++) {
		const struct gnv_segment *segment = &job->segments[i];
		const struct stream_room *room = &job->rooms[i];
		bool goes_on = i + 1 < job->nsegments && stream_segment_continues(segment + 1);
		uint64_t len_bytes = MIN(segment->n, room->after_bytes);

		if (job->extras.late.n)
			len_bytes = MIN(MAX(segment->n, LATE_BYTES),
					room->before_bytes + room->after_bytes);
		run_off = run_bytes ? run_off : (uint64_t)segment->off;
		run_bytes += len_bytes;
		most.len_bytes += len_bytes;
		if (goes_on && segment[1].off % GNV_BLOCK_BYTES) {
			most.has_seams = true;
			most.npieces++;
		}
		if (goes_on)
			continue;
		view_counts_allow(&most.counts, run_bytes,
				  job->extras.late.n || (run_off | run_bytes) % GNV_BLOCK_BYTES);
		run_bytes = 0;
	}
	return most;
}

/* Returns how many lanes may have a seam at once. A length of 0 that is read late is no guide. */
static uint64_t size_grid(struct stream_job *job, const struct extremes *most)
{
	uint64_t part_bytes = (uint64_t)job->route.channel->shape.buffer_blocks * GNV_BLOCK_BYTES;
	uint64_t nparts = most->len_bytes / part_bytes + most->npieces;
	uint64_t len_bytes = job->extras.late.n ? job->segments->n ?: LATE_BYTES : most->len_bytes;
	uint32_t nwarps;

	job->small = len_bytes <= SMALL_BYTES && job->nsegments <= SMALL_SEGMENTS;
	job->block_warps = job->small ? (uint32_t)MIN(nparts + 1, SMALL_WARPS) : BLOCK_WARPS;
	job->nblocks = job->small ? 1 : (uint32_t)MIN(nparts / BLOCK_WARPS + 1, MAX_BLOCKS);
	nwarps = job->nblocks * job->block_warps;
	job->most_lanes = most->has_seams ? MIN(MAX_SEAMS / nwarps, 32) : 32;
	return most->has_seams ? nwarps * job->most_lanes : 0;
}

static void lay_out(struct stream_job *job, const struct extremes *most)
{
	bool has_keys = job->route.session->hello.sends_keys;
	const size_t len_bytes[STREAM_REST] = {
		[STREAM_MAILBOX] = sizeof(struct transfer_mailbox),
		[STREAM_TRANSFER] = sizeof(struct transfer),
		[STREAM_KEYS] = has_keys ? job->nfiles * sizeof(struct gnv_xts_key) : 0,
		[STREAM_SEGMENTS] = job->nsegments * sizeof(struct transfer_segment),
		[STREAM_PIECES] = most->npieces * sizeof(struct transfer_piece),
		[STREAM_ERRORS] = job->nfiles * sizeof(uint32_t),
		[STREAM_VIEW] = view_state_bytes(&job->bound),
	};

	for (int i = 0; i < STREAM_REST; i++)
		job->starts[i + 1] = job->starts[i] + round_up(len_bytes[i], GNV_AES_ALIGN_BYTES);
}

static int take_memory(struct stream_job *job, uint64_t nseams)
{
	struct gpu *gpu = job->route.channel->gpu;
	size_t shared_bytes = job->starts[STREAM_REST];
	int err;

	pthread_mutex_lock(&job->route.session->gpu_lock);
	err = gpu_load_kernels(gpu);
	err = err ?: gpu_scratch_take(gpu, shared_bytes + nseams * GNV_BLOCK_BYTES, &job->device);
	err = err ?: gpu_pinned_take(gpu, shared_bytes + view_far_bytes(&job->bound), &job->mirror);
	pthread_mutex_unlock(&job->route.session->gpu_lock);
	return err;
}

/* Until its first step has more to say, the kernel is told to do nothing. */
static int fill_in(struct stream_job *job)
{
	struct transfer *transfer = stream_job_host(job, STREAM_TRANSFER);
	size_t nruns = job->bound.all.nfiles;

	memset(job->mirror->memory.ptr, 0, job->starts[STREAM_KEYS]);
	transfer->in.end_bytes = round_up(sizeof(*transfer), TRANSFER_COPY_BYTES);
	job->plan = job->bound;
	job->plan.far = job->mirror;
	job->plan.far_off_bytes = job->starts[STREAM_REST];
	job->plan.files = calloc(nruns + 1, sizeof(*job->plan.files));
	job->wants = calloc(nruns + 1, sizeof(*job->wants));
	job->firsts = calloc(nruns + 1, sizeof(*job->firsts));
	if (!job->plan.files || !job->wants || !job->firsts)
		return fail_errno(-ENOMEM, "cannot enqueue a transfer");
	if (!job->route.session->hello.sends_keys)
		return 0;
	job->plan.keys = stream_job_device(job, STREAM_KEYS);
	return secret_protect(job->mirror->memory.ptr, job->starts[STREAM_SEGMENTS])
		       ? secret_explain(error_diag())
		       : 0;
}

int stream_job_prepare(struct stream_job *job)
{
	static atomic_uint nsmall;
	gnv_file *first = job->files->file;
	const struct gnv_view_options options = { .timeout_ms = first->settings.timeout_ms };
	struct extremes most;
	uint64_t nseams;
	int err = view_route_open(&job->route, first, &options);

	for (size_t i = 1; i < job->nfiles && !err; i++)
		err = file_check_path(job->files[i].file, job->route.path, job->route.reason.text);
	err = err ?: locate_segments(job);
	if (err)
		return err;
	most = measure(job);
	nseams = size_grid(job, &most);
	job->bound = (struct view_plan){
		.channel = job->route.channel,
		.lone_queue = job->small ? nsmall++ % INT32_MAX + 1 : 0,
		.writable = job->writes,
		.regions = job->buffers.regions,
		.nregions = job->buffers.count,
		.timeout_ms = options.timeout_ms,
	};
	view_state_bound(&job->bound, &most.counts);
	lay_out(job, &most);
	return take_memory(job, nseams) ?: fill_in(job);
}

void stream_job_release(struct stream_job *job)
{
	struct view_route *route = &job->route;

	stream_poller_forget(job);
	if (job->packed && job->launched) /* its kernel may have left commands out */
		channel_stop(route->channel);
	stream_job_put_leases(job);
	if (job->packed && job->plan.keys) { /* the steps that erase them may not have run */
		explicit_bzero(stream_job_host(job, STREAM_KEYS),
			       job->nfiles * sizeof(*job->plan.keys));
		gpu_keys_erase(route->channel->gpu, job->plan.keys, job->nfiles);
	}
	if (job->device) {
		pthread_mutex_lock(&route->session->gpu_lock);
		gpu_scratch_put(route->channel->gpu, job->device);
		gpu_scratch_put(route->channel->gpu, job->mirror);
		pthread_mutex_unlock(&route->session->gpu_lock);
	}
	buffers_release(&job->buffers);
	view_route_close(route);
	for (size_t i = 0; i < job->nfiles; i++)
		file_release(job->files[i].file);
	free(job->plan.files);
	free(job->wants);
	free(job->firsts);
	free(job->rooms);
	free(job->segments);
	free(job->files);
}
