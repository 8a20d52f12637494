/* One stream-ordered transfer, which is five steps on the caller's stream:
 *
 *   host:   read the arguments, take the lease, pack a view     stream_job_begin()
 *   copy:   the view to the GPU
 *   kernel: drive the queues
 *   copy:   its results back
 *   host:   publish a write, let the lease go, give the result  stream_job_end()
 *
 * The host's steps may not call CUDA. So all else is made beforehand, and freed by a thread. */
#ifndef GPU_STREAM_JOB_H
#define GPU_STREAM_JOB_H

#include "gpu/memory/buffers.h"
#include "gpu/view/route.h"
#include "gpu/view/state.h"

/* The scratch memory has a struct gnv_transfer, room for the file's key, and the view. The key is
 * zeroed after the kernel, so the copy of the results erases the host's too. */
#define STREAM_KEY_OFF_BYTES GNV_AES_ALIGN_BYTES
#define STREAM_VIEW_OFF_BYTES (STREAM_KEY_OFF_BYTES + sizeof(struct gnv_xts_key))

enum stream_job_state {
	STREAM_JOB_WAITING, /* for the stream to reach a host step */
	STREAM_JOB_BUSY,    /* in one */
	STREAM_JOB_LOST,    /* the stream will not get there */
};

struct stream_job {
	struct gnv_stream_io io;
	size_t n; /* what `io` points to, if the caller gave values */
	off_t off;
	uint8_t *buf;        /* as kernels know it */
	size_t before_bytes; /* of its allocation, on each side of it */
	size_t after_bytes;
	bool pageable;

	struct view_route route;
	struct buffer_set buffers;
	struct gpu_scratch *scratch; /* with a mirror */
	size_t room_bytes;
	bool launched; /* its kernel is on the stream */

	struct lease *lease;
	struct view_plan plan;
	ssize_t result;

	_Atomic enum stream_job_state state;
	/* The reaper frees a job once the enqueuing call and the stream are both done with it. */
	bool enqueued;
	bool ended;
	LIST_ENTRY(stream_job) link;
};

/* Moves a job that is waiting to another state, and returns whether it was waiting. */
static inline bool stream_job_claim(struct stream_job *job, enum stream_job_state state)
{
	enum stream_job_state waiting = STREAM_JOB_WAITING;

	return atomic_compare_exchange_strong(&job->state, &waiting, state);
}

/* The host's two steps, whose argument is the job. */
void stream_job_begin(void *arg);
void stream_job_end(void *arg);

/* Lets go of all that a job holds, but for the struct. It may call CUDA. */
void stream_job_release(struct stream_job *job);

#endif
