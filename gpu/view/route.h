/* The way by which one CUDA context's kernels reach a file. */
#ifndef GPU_VIEW_ROUTE_H
#define GPU_VIEW_ROUTE_H

#include "gpu/cuda/gpu.h"
#include "gpu/file.h"

/* Zeroed, it is closed. */
struct view_route {
	cuda_context context;
	struct session *session; /* the file's, or a slower one that this GPU can use */
	struct channel *channel;
	enum path path;
	struct diag reason;
};

/* Checks that attached files can share a route. A view promises a snapshot, and a stream write one
 * step, and on a volume only the daemon can keep those promises. So with `promised`, a file that is
 * cut off from its daemon gives -ENOTCONN and the cause. */
int view_route_check(gnv_file *const *files, size_t nfiles, bool promised);

/* Adds a file's index to the thread's message, if there are several. Returns `err`. */
int view_route_name_file(size_t nfiles, size_t index, int err);

/* Enters queues for the current context, by the best path that works. The file is attached.
 * Close the route even if this fails. */
int view_route_open(struct view_route *route, gnv_file *file,
		    const struct gnv_view_options *options);

/* No command of its user's may be out. */
void view_route_close(struct view_route *route);

#endif
