/* The host's two steps of a stream call. They make no CUDA call. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "gpu/cuda/keys.h"
#include "gpu/stream/job.h"
#include "gpu/stream/reaper.h"

/* A `buf_off` that leads out of the allocation leaves the segment no room. */
static int read_late_arguments(struct stream_job *job)
{
	size_t buf_off = job->extras.late.buf_off ? (size_t)*job->extras.late.buf_off : 0;
	struct gnv_segment *segment = job->segments;
	struct stream_room *room = job->rooms;
	size_t whole_bytes = room->before_bytes + room->after_bytes;

	segment->n = *job->extras.late.n;
	segment->off = *job->extras.late.off;
	segment->buf = (void *)((uintptr_t)segment->buf + buf_off);
	room->after_bytes = whole_bytes - MIN(room->before_bytes + buf_off, whole_bytes);
	return segment->off < 0 || segment->n > SSIZE_MAX ? -EINVAL : 0;
}

/* A file keeps its first error. */
static void fail_file(struct stream_file *file, int err)
{
	if (err && file->result >= 0)
		file->result = err;
}

/* A file's last segment goes the furthest. */
static void check_writes(struct stream_job *job)
{
	for (size_t i = 0; i < job->nsegments; i++) {
		const struct gnv_segment *segment = &job->segments[i];
		struct stream_file *file = &job->files[segment->file];

		if (i + 1 == job->nsegments || segment[1].file != segment->file)
			fail_file(file, file_attach_writable(file->file, segment->off, segment->n));
	}
}

static void take_leases(struct stream_job *job)
{
	for (size_t i = 0; i < job->nsegments; i++) {
		const struct gnv_segment *segment = &job->segments[i];
		const struct stream_file *file = &job->files[segment->file];

		if (file->result < 0 || !segment->n)
			continue;
		if (!i || !stream_segment_continues(segment)) {
			job->firsts[job->nwants] = i;
			job->wants[job->nwants++] =
				(struct lease_want){ .source = &file->file->source,
						     .off_bytes = (uint64_t)segment->off };
		}
		job->wants[job->nwants - 1].len_bytes += segment->n;
	}
	if (job->writes)
		leases_take(job->route.session, LEASE_WRITE, job->wants, job->nwants);
	else
		leases_enter(job->route.session, job->wants, job->nwants);
}

void stream_job_put_leases(struct stream_job *job)
{
	if (!job->writes)
		leases_leave(job->wants, job->nwants);
	for (size_t i = 0; job->writes && i < job->nwants; i++)
		lease_release(job->wants[i].lease);
	job->nwants = 0;
}

/* Whether a run's segments, from the `i`th on, have room for its `len_bytes`. */
static bool run_fits(const struct stream_job *job, size_t i, uint64_t len_bytes)
{
	for (; len_bytes; i++) {
		size_t n = MIN(job->segments[i].n, len_bytes);

		if (n > job->rooms[i].after_bytes ||
		    (job->rooms[i].pageable &&
		     !cuda_pageable_is_mapped(job->segments[i].buf, n, !job->writes)))
			return false;
		len_bytes -= n;
	}
	return true;
}

static uint64_t count_run(const struct lease_want *want)
{
	return gnv_map_clamp(&want->lease->map, want->off_bytes, want->len_bytes);
}

/* Gives each file the result that it will have if all goes well, and the plan its runs. */
static void plan_runs(struct stream_job *job)
{
	struct view_plan *plan = &job->plan;

	for (size_t i = 0; i < job->nwants; i++) {
		struct stream_file *file = &job->files[job->segments[job->firsts[i]].file];
		const struct lease_want *want = &job->wants[i];

		fail_file(file, want->err);
		if (file->result >= 0 && !run_fits(job, job->firsts[i], count_run(want)))
			file->result = -EFAULT;
		if (file->result >= 0)
			file->result += (ssize_t)count_run(want);
	}
	for (size_t i = 0; i < job->nwants; i++) {
		uint32_t file = job->segments[job->firsts[i]].file;
		const struct lease_want *want = &job->wants[i];

		if (job->files[file].result <= 0 || !count_run(want))
			continue;
		job->firsts[plan->nfiles] = job->firsts[i];
		plan->files[plan->nfiles++] = (struct view_file){
			.lease = want->lease,
			.off_bytes = want->off_bytes,
			.end_bytes = want->off_bytes + count_run(want),
			.key = file,
		};
	}
}

static int lay_out(struct stream_job *job)
{
	const struct view_plan *plan = &job->plan, *bound = &job->bound;
	int err = view_state_lay_out(&job->plan);

	if (!err && (view_state_bytes(plan) > view_state_bytes(bound) ||
		     view_results_bytes(plan) > view_results_bytes(bound) ||
		     view_far_bytes(plan) > view_far_bytes(bound)))
		return -E2BIG;
	return err;
}

static void complete_run(const struct stream_job *job, const struct view_file *run)
{
	struct gnv_xts_key *keys = stream_job_host(job, STREAM_KEYS);

	fail_file(&job->files[run->key],
		  view_state_fetch(&job->plan, stream_job_host(job, STREAM_VIEW), run));
	if (run == job->plan.files || run[-1].key != run->key)
		gpu_keys_expand(job->plan.channel->gpu, run->lease, keys + run->key);
}

static struct transfer_range range_of(const struct stream_job *job, enum stream_part first,
				      enum stream_part last, size_t last_bytes)
{
	size_t origin = job->starts[STREAM_TRANSFER];

	return (struct transfer_range){ job->starts[first] - origin,
					job->starts[last] + last_bytes - origin };
}

static int pack(struct stream_job *job)
{
	struct transfer *transfer = stream_job_host(job, STREAM_TRANSFER);
	const struct view_plan *plan = &job->plan;
	int err = lay_out(job);

	if (err)
		return err;
	view_state_pack(plan, stream_job_host(job, STREAM_VIEW),
			stream_job_device(job, STREAM_VIEW));
	job->packed = true;
	for (size_t i = 0; i < plan->nfiles; i++)
		complete_run(job, &plan->files[i]);
	memset(stream_job_host(job, STREAM_ERRORS), 0, job->nfiles * sizeof(*transfer->errors));
	stream_pieces_pack(job, transfer);
	transfer->writes = job->writes;
	transfer->seams = stream_job_device(job, STREAM_REST);
	transfer->errors = stream_job_device(job, STREAM_ERRORS);
	transfer->in = range_of(job, STREAM_TRANSFER, STREAM_VIEW, view_state_bytes(plan));
	transfer->keys = range_of(job, STREAM_KEYS, STREAM_SEGMENTS, 0);
	transfer->out = range_of(job, STREAM_ERRORS, STREAM_VIEW, view_results_bytes(plan));
	return 0;
}

void stream_job_begin(void *arg)
{
	struct stream_job *job = arg;
	int err;

	if (!stream_job_claim(job, STREAM_JOB_BUSY))
		return;
	if (job->extras.late.n)
		job->files->result = read_late_arguments(job);
	if (job->writes)
		check_writes(job);
	take_leases(job);
	plan_runs(job);
	err = job->plan.nfiles ? pack(job) : 0;
	for (size_t i = 0; i < job->plan.nfiles; i++)
		fail_file(&job->files[job->plan.files[i].key], err);
	job->state = STREAM_JOB_WAITING;
}

/* A reset may lose what the SSD had only cached, so it also fails writes that had completed. */
static void settle(struct stream_job *job)
{
	const uint32_t *errors = stream_job_host(job, STREAM_ERRORS);
	bool lost;

	view_results_settle(&job->plan, stream_job_host(job, STREAM_VIEW),
			    job->files[job->plan.files->key].file);
	lost = job->writes && channel_was_reset(job->plan.channel);
	for (size_t i = 0; i < job->nfiles; i++)
		if (job->files[i].result > 0 && (errors[i] || lost))
			job->files[i].result = errors[i] ? -(ssize_t)errors[i] : -ETIMEDOUT;
	explicit_bzero(stream_job_host(job, STREAM_KEYS),
		       job->starts[STREAM_SEGMENTS] - job->starts[STREAM_KEYS]);
	job->packed = false;
}

/* The runs of a file are neighbours, and so one step. */
static void publish(struct stream_job *job)
{
	const struct view_file *run, *end = job->plan.files + job->plan.nfiles;
	struct lease_write *writes = calloc(job->plan.nfiles, sizeof(*writes));
	size_t count = 0;

	for (run = job->plan.files; run < end; run++) {
		struct stream_file *file = &job->files[run->key];

		fail_file(file, writes ? 0 : -ENOMEM);
		if (writes && file->result > 0)
			writes[count++] = (struct lease_write){
				.source = &file->file->source,
				.lease = run->lease,
				.writes = view_results_writes(
					&job->plan, stream_job_host(job, STREAM_VIEW), run),
			};
	}
	leases_publish(job->route.session, writes, count);
	run = job->plan.files;
	for (size_t i = 0; i < count; i++, run++) {
		while (run->lease != writes[i].lease)
			run++;
		fail_file(&job->files[run->key], view_results_explain(writes[i].err));
	}
	free(writes);
}

void stream_job_end(void *arg)
{
	struct stream_job *job = arg;

	if (!stream_job_claim(job, STREAM_JOB_BUSY))
		return;
	if (job->packed)
		settle(job);
	if (job->writes && job->plan.nfiles)
		publish(job);
	stream_job_put_leases(job);
	for (size_t i = 0; i < job->nfiles; i++)
		job->results[i] = job->files[i].result;
	if (job->extras.then)
		job->extras.then(job->extras.arg);
	stream_reaper_hand_over(job);
}
