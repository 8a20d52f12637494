/* Reading back what a view's kernels have done, and ending the view. */
#include <errno.h>
#include <stdlib.h>

#include "gpu/error.h"
#include "gpu/session/leases.h"
#include "gpu/stats.h"
#include "gpu/view/tickets.h"
#include "gpu/view/view.h"

/* Copies the start of the view's image into memory that the caller frees. */
static int download(const struct gnv_view_owner *owner, size_t len_bytes, void **image)
{
	*image = aligned_alloc(VIEW_ALIGN_BYTES, len_bytes);
	if (!*image)
		return fail_errno(-ENOMEM, "cannot read the view's state");
	return gpu_download(owner->route.channel->gpu, *image, owner->state->memory.ptr, len_bytes);
}

/* Waits for the view's kernels and commands, and returns the first error. Whatever happens, no
 * command is out afterwards; but -EBUSY means that a capture is in the way, and nothing is done. */
static int finish(struct gnv_view_owner *owner, cuda_stream stream, void **image)
{
	int drained = 0, err = view_enter(owner);

	if (!err) {
		err = cuda_wait(stream, now_ns() + owner->plan.timeout_ms * NS_PER_MS);
		err = err ?: download(owner, view_results_bytes(&owner->plan), image);
		drained = err ? 0 : view_tickets_drain(&owner->plan, *image);
		cuda_leave();
	}
	if (!err)
		return view_results_settle(&owner->plan, *image, owner->files[0]) ?: drained;
	if (err != -EBUSY || *image)
		channel_stop(owner->route.channel);
	return err;
}

static int publish_writes(const struct gnv_view_owner *owner, const void *image)
{
	struct lease_write write = {
		.source = &owner->files[0]->source,
		.lease = owner->leases[0],
		.writes = view_results_writes(&owner->plan, image, owner->plan.files),
	};

	return view_results_explain(leases_publish(owner->route.session, &write, 1));
}

static int end(gnv_view view, cuda_stream stream, bool publish)
{
	struct gnv_view_owner *owner = view.owner;
	void *image = NULL;
	int err = view_check(view);

	if (err)
		return err;
	err = finish(owner, stream, &image);
	if (err == -EBUSY && !image) /* the graph's kernels may yet use the view */
		return fail(err, "%s; the view is still held", error_diag()->text);
	if (!err && publish)
		err = launch_watch_check(&owner->launches, view_results_use(&owner->plan, image));
	if (!err && publish && owner->plan.writable && owner->leases[0] != &owner->nothing)
		err = publish_writes(owner, image);
	free(image);
	view_destroy(owner);
	return err;
}

int gnv_view_put(gnv_view view, struct CUstream_st *stream)
{
	return end(view, stream, true);
}

int gnv_view_discard(gnv_view view, struct CUstream_st *stream)
{
	return end(view, stream, false);
}

int view_rest(gnv_view view, cuda_stream stream)
{
	void *image = NULL;
	int err = finish(view.owner, stream, &image);

	free(image);
	for (size_t i = 0; i < view.owner->nfiles; i++) {
		lease_release(view.owner->leases[i]);
		view.owner->leases[i] = NULL;
	}
	return err;
}

int gnv_view_get_stats(gnv_view view, struct gnv_stats *stats)
{
	struct gnv_counters sum = { 0 };
	void *image;
	int err = view_check(view) ?: view_enter(view.owner);

	if (err)
		return err;
	err = download(view.owner, view.owner->plan.starts[VIEW_WRITES], &image);
	cuda_leave();
	if (!err)
		view_results_sum(&view.owner->plan, image, &sum);
	free(image);
	return err ?: stats_export(&sum, stats);
}
