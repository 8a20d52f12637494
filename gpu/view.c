/* Views: what the host holds while kernels read a snapshot. */
#include <errno.h>
#include <stdlib.h>

#include "gpu/buffers.h"
#include "gpu/error.h"
#include "gpu/file.h"
#include "gpu/sized.h"
#include "gpu/stats.h"
#include "gpu/view_state.h"

#define MAX_QUEUES 16U

struct gnv_view_owner {
	gnv_file *file;
	cuda_context context;
	struct session *session; /* the file's, or a slower one that this GPU can use */
	enum path path;
	struct diag reason;
	struct channel *channel;
	struct lease *lease;
	struct buffer_set buffers;
	struct gpu_scratch *scratch;
};

static int read_options(const struct gnv_view_options *given, struct gnv_view_options *options)
{
	uint32_t depth;
	int err = sized_copy_in(options, sizeof(*options), given);

	if (err)
		return err;
	depth = options->queue_depth;
	if (options->nqueues > MAX_QUEUES)
		return fail(-EINVAL, "nqueues is %u; the most is %u", options->nqueues, MAX_QUEUES);
	if (depth == 1 || depth > GNV_MAX_DEPTH || depth & (depth - 1))
		return fail(-EINVAL, "queue_depth is %u; use a power of two from 2 to %u", depth,
			    GNV_MAX_DEPTH);
	return 0;
}

static int enter_channel(struct gnv_view_owner *owner, const struct gnv_view_options *options)
{
	struct session *session = owner->session;
	struct gpu *gpu;
	int err;

	pthread_mutex_lock(&session->gpu_lock);
	err = gpu_get(session, owner->context, &gpu);
	if (!err)
		err = gpu_enter_channel(gpu, *options, &owner->channel);
	if (!err) {
		owner->path = session->path;
		if (session->path == PATH_DIRECT && !owner->channel->shape.rings_ssd) {
			owner->path = PATH_RELAY;
			owner->reason = gpu->reason;
		}
		if (session->hello.is_ssd && !gpu->peer_dma)
			diag_format(&owner->reason, "%s; but data is staged in host memory: %s",
				    owner->reason.text, gpu->why_no_peer_dma.text);
	}
	pthread_mutex_unlock(&session->gpu_lock);
	return err;
}

/* Where the GPU can have none of the SSDs' queues, it has the daemon's software controller. */
static int choose_path(struct gnv_view_owner *owner, const struct gnv_view_options *options)
{
	gnv_file *file = owner->file;
	struct settings settings = file->settings;
	struct source source = file->source;
	struct session *slower;
	int err;

	owner->reason = file->reason;
	err = enter_channel(owner, options);
	if (err && owner->session->hello.is_ssd) {
		struct diag unused;

		owner->reason = *error_diag();
		settings.best_path = PATH_PROXY;
		source.shared_flags = true;
		err = session_acquire(&source, &settings, &slower, &unused);
		if (err)
			return err;
		session_release(owner->session);
		owner->session = slower;
		err = enter_channel(owner, options);
	}
	return err ? err : file_check_path(file, owner->path, owner->reason.text);
}

static int take_snapshot(struct gnv_view_owner *owner, uint32_t timeout_ms)
{
	struct session *session = owner->session;
	int err = session->ops->lease_take(session, &owner->file->source, true, &owner->lease);

	if (!err && owner->lease->load_crcs)
		err = owner->lease->load_crcs(owner->lease, 0, owner->lease->ncrcs);
	if (!err)
		err = buffers_collect(owner->channel, &owner->buffers);
	if (err)
		return err;
	pthread_mutex_lock(&session->gpu_lock);
	err = view_state_upload(owner->channel, owner->lease, owner->buffers.regions,
				owner->buffers.count, timeout_ms, &owner->scratch);
	pthread_mutex_unlock(&session->gpu_lock);
	return err;
}

/* No command of the view may be out. */
static void owner_destroy(struct gnv_view_owner *owner)
{
	if (owner->channel) {
		pthread_mutex_lock(&owner->session->gpu_lock);
		gpu_scratch_put(owner->channel->gpu, owner->scratch);
		gpu_leave_channel(owner->channel);
		pthread_mutex_unlock(&owner->session->gpu_lock);
	}
	buffers_release(&owner->buffers);
	lease_release(owner->lease);
	session_release(owner->session);
	file_release(owner->file);
	free(owner);
}

int gnv_view_get(gnv_file *file, const struct gnv_view_options *options, gnv_view *out)
{
	struct gnv_view_options chosen;
	struct gnv_view_owner *owner;
	cuda_context context;
	int err;

	if (!out)
		return fail(-EINVAL, "no place for the view");
	*out = (gnv_view){ 0 };
	err = file_attach_readable(file) ?: read_options(options, &chosen) ?: cuda_current(&context);
	if (err)
		return err;
	owner = calloc(1, sizeof(*owner));
	if (!owner)
		return fail_errno(-ENOMEM, "cannot make a view");
	owner->file = file;
	owner->context = context;
	owner->session = file->session;
	file->nrefs++;
	session_hold(owner->session);
	chosen.timeout_ms = chosen.timeout_ms ?: file->settings.timeout_ms;
	err = choose_path(owner, &chosen);
	if (!err)
		err = take_snapshot(owner, chosen.timeout_ms);
	if (err) {
		owner_destroy(owner);
		return err;
	}
	*out = (gnv_view){ owner->lease->map.size_bytes,
			   (struct gnv_view_state *)owner->scratch->memory.ptr, owner };
	return 0;
}

/* Waits for the view's kernels, and reads what they left. */
static int finish_kernels(struct gnv_view_owner *owner, cuda_stream stream,
			  struct gnv_view_state *state)
{
	int err;

	if (!memory_is_intact(&owner->scratch->memory))
		return fail(-EIO, "the view's CUDA context has failed or been reset");
	err = cuda_enter(owner->context);
	if (err)
		return err;
	err = CUDA(cuStreamSynchronize, stream);
	if (!err)
		err = gpu_download(owner->channel->gpu, state, owner->scratch->memory.ptr,
				   sizeof(*state));
	cuda_leave();
	return err;
}

static int describe_error(const struct gnv_view_owner *owner, int err)
{
	if (err == -ETIMEDOUT)
		return fail(err, "a kernel's read timed out: %s",
			    channel_was_reset(owner->channel) ? "the SSD was reset; take a new view"
							      : "the controller stopped answering");
	if (err == -EIO)
		return fail(err, "a kernel's read met a media error or a wrong checksum");
	return err ? fail(err, "a kernel read at a negative offset") : 0;
}

int gnv_view_put(gnv_view view, struct CUstream_st *stream)
{
	struct gnv_view_owner *owner = view.owner;
	struct gnv_view_state state = { 0 };
	int err;

	if (!owner || owner->session->generation != session_generation())
		return fail(-EINVAL, "not a view that this process has taken");
	err = finish_kernels(owner, stream, &state);
	/* Commands may still be out, to the lease's blocks and the buffers. */
	if (err || state.timed_out)
		channel_stop(owner->channel);
	if (!err) {
		struct gnv_counters counters = { .count = { state.ncommands, state.bytes_in_place,
							    state.bytes_staged } };

		stats_add_queue(owner->file, owner->lease, owner->channel, 0, &counters);
		err = describe_error(owner, -(int)state.error);
	}
	owner_destroy(owner);
	return err;
}

const char *gnv_view_path_name(gnv_view view)
{
	return view.owner ? path_name(view.owner->path) : "none";
}

const char *gnv_view_path_reason(gnv_view view)
{
	return view.owner ? view.owner->reason.text : "the view was not taken";
}
