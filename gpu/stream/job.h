/* One stream call: a list of segments of files. It is five steps on the caller's stream:
 *
 *   host:   take the leases, pack a view and the kernel's work    stream_job_begin()
 *   copy:   those to the GPU
 *   kernel: drive the queues
 *   copy:   its results back
 *   host:   publish writes, let the leases go, give the results   stream_job_end()
 *
 * For a large job the host's steps are host functions. A small job is one launch: its kernel makes
 * the copies, and asks the poller for the host's steps.
 *
 * The host's steps may not call CUDA. So all else is made beforehand, and freed by the reaper. */
#ifndef GPU_STREAM_JOB_H
#define GPU_STREAM_JOB_H

#include "gpu/cuda/transfer.h"
#include "gpu/memory/buffers.h"
#include "gpu/session/leases.h"
#include "gpu/view/route.h"
#include "gpu/view/state.h"

enum stream_job_state {
	STREAM_JOB_WAITING, /* for the stream to reach a host step */
	STREAM_JOB_BUSY,    /* in one */
	STREAM_JOB_LOST,    /* the stream will not get there */
};

/* What CUDA knows of a segment's memory. */
struct stream_room {
	size_t before_bytes; /* of its allocation, on each side of its start */
	size_t after_bytes;
	bool pageable;
};

/* What only gnv_stream_enqueue_then() gives. */
struct stream_extras {
	struct gnv_stream_io late; /* with an `n`, the first step reads the one segment from here */
	void (*then)(void *arg);
	void *arg;
};

struct stream_file {
	gnv_file *file;
	ssize_t result; /* so far */
};

/* What the job's device memory and its mirror both start with, in this order. The device memory
 * goes on with the seams' blocks, and the mirror with the view's far tables. */
enum stream_part {
	STREAM_MAILBOX,
	STREAM_TRANSFER,
	STREAM_KEYS,
	STREAM_SEGMENTS,
	STREAM_PIECES,
	STREAM_ERRORS,
	STREAM_VIEW,
	STREAM_REST,
};

struct stream_job { /* NOLINT(clang-analyzer-optin.performance.Padding): in order of use */
	/* The call's arguments. */
	bool writes;
	struct stream_file *files;
	size_t nfiles;
	struct gnv_segment *segments; /* by file and offset; once located, as kernels know them */
	size_t nsegments;
	ssize_t *results;
	struct stream_extras extras;

	/* From stream_job_prepare(). */
	struct view_route route;
	struct stream_room *rooms;
	struct buffer_set buffers;
	struct gpu_scratch *device;
	struct gpu_scratch *mirror;
	size_t starts[STREAM_REST + 1];
	struct view_plan bound; /* the largest that its view can be */
	bool small;
	uint32_t nblocks; /* of its grid */
	uint32_t block_warps;
	uint32_t most_lanes; /* that take a part, in each warp */

	/* From its launch and its first step. */
	bool launched;            /* its kernel is on the stream */
	struct lease_want *wants; /* for each run of adjacent segments */
	size_t nwants;
	/* Its files are the runs that move. A run's `key` is also the index of its file. */
	struct view_plan plan;
	size_t *firsts; /* the first segment of each want, and later of each of those runs */
	bool packed;    /* and its kernel's results have not been seen */

	_Atomic enum stream_job_state state;
	/* The reaper's lock guards these. It frees a job once both flags are set. */
	bool enqueued; /* the call that enqueued it is done with it */
	bool ended;    /* and the stream is */
	LIST_ENTRY(stream_job) link;
	/* The poller's lock guards these. */
	bool polled;
	bool in_step;
	TAILQ_ENTRY(stream_job) poller_link;
};

static inline void *stream_job_host(const struct stream_job *job, enum stream_part part)
{
	return job->mirror->memory.ptr + job->starts[part];
}

static inline void *stream_job_device(const struct stream_job *job, enum stream_part part)
{
	return job->device->memory.ptr + job->starts[part];
}

/* Whether a segment, which is not its list's first, goes on where the one before it ends. */
static inline bool stream_segment_continues(const struct gnv_segment *segment)
{
	return segment[-1].file == segment->file &&
	       (uint64_t)segment[-1].off + segment[-1].n == (uint64_t)segment->off;
}

/* Moves a job that is waiting to another state, and returns whether it was waiting. */
static inline bool stream_job_claim(struct stream_job *job, enum stream_job_state state)
{
	enum stream_job_state waiting = STREAM_JOB_WAITING;

	return atomic_compare_exchange_strong(&job->state, &waiting, state);
}

/* From prepare.c. Makes all that a job's steps need. Needs the stream's context current. */
int stream_job_prepare(struct stream_job *job);

/* Lets go of all that a job holds, but for the struct. It may call CUDA. */
void stream_job_release(struct stream_job *job);

/* From steps.c. The host's two steps, whose argument is the job. */
void stream_job_begin(void *arg);
void stream_job_end(void *arg);

/* Gives back the leases that the first step took. None of their commands may be out. */
void stream_job_put_leases(struct stream_job *job);

/* From pieces.c. Cuts up for the kernel the packed runs of the files that have not failed. */
void stream_pieces_pack(const struct stream_job *job, struct transfer *transfer);

#endif
