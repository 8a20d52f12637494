/* Makes a GPU's channels by the best path that works, and shares them among its views. */
#include <errno.h>

#include "gpu/cuda/gpu.h"
#include "gpu/error.h"
#include "gpu/session/probe.h"
#include "gpu/view/tickets.h"

#define DEFAULT_QUEUES 4U
#define DEFAULT_DEPTH 256U
#define BUFFER_BLOCKS 32U
#define ALL_BUFFERS 64U /* over a channel's queues */

void gpu_drop_idle_channels(struct gpu *gpu)
{
	struct channel *channel, *next;

	for (channel = LIST_FIRST(&gpu->channels); channel; channel = next) {
		next = LIST_NEXT(channel, link);
		if (!channel->nusers) {
			LIST_REMOVE(channel, link);
			channel_destroy(channel);
		}
	}
}

static int make_channel(struct gpu *gpu, uint32_t nqueues, uint32_t depth, struct channel **out)
{
	uint32_t nall = nqueues * gpu->session->hello.nmembers;
	struct channel_shape shape = {
		.nqueues = nqueues,
		.depth = depth,
		.nbuffers = MIN(MIN(depth - 1, GNV_MAX_BUFFERS), div_round_up(ALL_BUFFERS, nall)),
		.buffer_blocks = BUFFER_BLOCKS,
		.rings_ssd = gpu->path == PATH_DIRECT,
		.data_in_gpu = gpu->peer_dma,
		.sq_in_gpu = gpu->peer_dma && !gpu->ordered,
	};
	int err = channel_create(gpu->session, gpu, &shape, out);

	if (err && err != -EBUSY && err != -EPERM && shape.data_in_gpu) { /* BAR1 may be full */
		shape.data_in_gpu = shape.sq_in_gpu = false;
		err = channel_create(gpu->session, gpu, &shape, out);
	}
	if (err || !gpu->session->hello.is_ssd)
		return err;
	err = probe_kernel(*out);
	if (err)
		channel_destroy(*out);
	return err;
}

/* A route that CUDA forbids, or that fails its probe, is not tried again. A lack may pass. */
static int make_best_channel(struct gpu *gpu, uint32_t nqueues, uint32_t depth,
			     struct channel **out)
{
	if (!gpu->session->hello.is_ssd)
		return make_channel(gpu, nqueues, depth, out);
	while (gpu->path < PATH_PROXY) {
		int err = make_channel(gpu, nqueues, depth, out);

		if (err == -EBUSY && nqueues > 1) {
			nqueues /= 2;
			continue;
		}
		if (err != -EPERM && err != -ENOTSUP)
			return err;
		gpu->reason = *error_diag();
		gpu->path++;
	}
	return fail(-ENOTSUP, "%s", gpu->reason.text);
}

/* Kernels note a timeout in the queue itself. The host hears of a stream call's as that call ends,
 * but of a view's only when it is put. So it must look, at the cost of a copy for each queue. */
static bool has_unheard_failure(const struct channel *channel)
{
	uint32_t failed = 0;

	if (!channel->nusers || !channel->gpu->nviews)
		return false;
	for (uint32_t i = 0; i < channel->nqueues && !failed; i++)
		if (gpu_download(channel->gpu, &failed, &gpu_queue(channel, i)->failed,
				 sizeof(failed)))
			return true;
	return failed;
}

static bool can_share(struct channel *channel, const struct gnv_view_options *options)
{
	if (memcmp(&channel->options, options, sizeof(*options)) != 0 ||
	    !channel_is_usable(channel) || has_unheard_failure(channel))
		return false;
	return channel->nusers || !view_tickets_reclaim(channel);
}

int gpu_enter_channel(struct gpu *gpu, struct gnv_view_options options, struct channel **out)
{
	struct channel *channel;
	int err;

	options.size = sizeof(options);
	options.cache_bytes = 0;
	options.nqueues = options.nqueues ?: MAX(DEFAULT_QUEUES / gpu->session->hello.nmembers, 1);
	options.queue_depth = options.queue_depth ?: DEFAULT_DEPTH;
	LIST_FOREACH(channel, &gpu->channels, link)
		if (can_share(channel, &options))
			break;
	if (!channel) {
		gpu_drop_idle_channels(gpu);
		err = make_best_channel(gpu, options.nqueues, options.queue_depth, &channel);
		if (err)
			return err;
		channel->options = options;
		LIST_INSERT_HEAD(&gpu->channels, channel, link);
	}
	channel->nusers++;
	if (!channel->shape.rings_ssd)
		session_count_polling(gpu->session, 1);
	*out = channel;
	return 0;
}

void gpu_leave_channel(struct channel *channel)
{
	if (!channel->shape.rings_ssd)
		session_count_polling(channel->session, -1);
	if (--channel->nusers || channel_is_usable(channel))
		return;
	LIST_REMOVE(channel, link);
	channel_destroy(channel);
}
