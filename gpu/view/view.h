/* What the host holds for a view. */
#ifndef GPU_VIEW_VIEW_H
#define GPU_VIEW_VIEW_H

#include "gpu/memory/buffers.h"
#include "gpu/view/launches.h"
#include "gpu/view/route.h"
#include "gpu/view/state.h"

struct gnv_view_owner {
	gnv_file **files;
	size_t nfiles;
	struct lease **leases; /* for each file, once they have all been taken */
	struct lease nothing;  /* stands in for the write lease of an empty range */
	struct view_route route;
	struct buffer_set buffers;
	struct view_plan plan;
	struct gpu_scratch *state;
	struct gpu_scratch *far_tables;
	struct gpu_scratch *cache_lines;
	struct gpu_scratch *keys;
	SLIST_HEAD(, gpu_scratch) outgrown;
	struct launch_watch launches;
};

/* -EINVAL unless this process took the view. */
int view_check(gnv_view view);

/* Makes the view's context current, until cuda_leave(). */
int view_enter(const struct gnv_view_owner *owner);

/* The next two are for a table's view, which lasts, and is renewed when its files change. A kernel
 * may be waiting for them, and freeing memory waits for every kernel, perhaps with the gpu_lock
 * held. So unless the view fails, they free nothing, and take that lock only to grow it. Such a
 * view fills no buffer in place, since it would keep that buffer from being freed. */

/* Gives the files' latest contents to a view that is zeroed or at rest. A failure zeroes it. */
int view_renew(gnv_file *const *files, size_t nfiles, gnv_view *view);

/* Like gnv_view_discard(), but it keeps its queues and memory, until view_destroy(). */
int view_rest(gnv_view view, cuda_stream stream);

/* No command of the view may be out. */
void view_destroy(struct gnv_view_owner *owner);

#endif
