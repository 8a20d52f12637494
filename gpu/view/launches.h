/* Finds out whether CUDA refused a launch while a view was held. */
#ifndef GPU_VIEW_LAUNCHES_H
#define GPU_VIEW_LAUNCHES_H

#include <pthread.h>

#include "gpu/view/state.h"

/* What was pending in CUDA's runtime when the view was taken. Each thread has its own error. */
struct launch_watch {
	pthread_t thread;
	int error;
};

void launch_watch_start(struct launch_watch *watch);

/* -EIO if this thread's pending error may be that of a launch meant for the view. The more that
 * kernels have done with the view, the surer that must be. The error stays pending. */
int launch_watch_check(const struct launch_watch *watch, enum view_use use);

#endif
