/* The threads that do the host's steps of small stream calls, when their kernels ask. */
#ifndef GPU_STREAM_POLLER_H
#define GPU_STREAM_POLLER_H

struct stream_job;

/* Before the job's kernel is launched. */
int stream_poller_watch(struct stream_job *job);

/* Returns once neither those threads nor the kernel will touch the job's mailbox again. The job has
 * ended or is lost, and need not have been watched. */
void stream_poller_forget(struct stream_job *job);

#endif
