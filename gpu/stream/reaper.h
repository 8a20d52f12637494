/* The thread that frees stream-ordered transfers, once they end or their context fails. */
#ifndef GPU_STREAM_REAPER_H
#define GPU_STREAM_REAPER_H

#include <stdbool.h>

struct stream_job;

/* Starts the thread, if it has not been. */
int stream_reaper_start(void);

/* Takes the job from the call that has enqueued all its steps, or has failed and waited for those
 * that it did. Returns whether the job is whole after all: under CUDA_LAUNCH_BLOCKING a launch may
 * report another stream's fault when its own kernel has had both steps done. */
bool stream_reaper_adopt(struct stream_job *job, bool whole);

/* The job's last step is done with it. It makes no CUDA call, and waits for none. */
void stream_reaper_hand_over(struct stream_job *job);

/* Returns once the jobs that are done have been freed, and nothing is kept for the next. */
void stream_reaper_catch_up(void);

#endif
