/* Makes a GPU's channels by the best path that works, and shares them among its views. */
#include <errno.h>

#include "gpu/cuda/gpu.h"
#include "gpu/error.h"
#include "gpu/session/probe.h"
#include "gpu/view/tickets.h"

/* An SSD of 3M IOPS and 14 GB/s at 80 us needs 240 commands or 1.1 MB in flight. These leave room
 * for the time that warps take to copy. */
#define MEMBER_SLOTS 1024U
#define MEMBER_BUFFERS_BYTES (16 * MIB)
#define SOFT_BUFFERS_BYTES (8 * MIB)
/* For all the members' slots, and as much again for their buffers. With many members the GPU's link
 * is the limit, and this is several times what that needs. */
#define BUDGET_BYTES (64 * MIB)

#define SLOT_BYTES ((uint64_t)GNV_SLOT_BLOCKS * GNV_BLOCK_BYTES)
#define BUFFER_BLOCKS 64U
#define LEAST_QUEUES 4U        /* in all */
#define LEAST_MEMBER_QUEUES 2U /* so that two warps can ring, or reap, at once */
#define MOST_MEMBER_QUEUES 8U
#define GIVEN_QUEUES_DEPTH 256U /* where the options give only the number of queues */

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

static uint32_t member_slots(const struct session *session)
{
	uint32_t nslots = MEMBER_SLOTS;

	while (nslots * SLOT_BYTES * session->hello.nmembers > BUDGET_BYTES)
		nslots /= 2;
	return nslots;
}

/* The longest queue, and the longest command, that any member allows. */
static struct proto_member best_limits(const struct session *session)
{
	struct proto_member best = { 0 };

	for (uint32_t i = 0; i < session->hello.nmembers; i++) {
		best.max_depth = MAX(best.max_depth, session->members[i].max_depth);
		best.max_blocks = MAX(best.max_blocks, session->members[i].max_blocks);
	}
	if (session->hello.nmembers > 1)
		best.max_blocks = MIN(best.max_blocks, UINT32_C(1) << session->hello.stripe_shift);
	return best;
}

static uint32_t default_nqueues(const struct session *session)
{
	uint32_t least = MAX(LEAST_QUEUES / session->hello.nmembers, LEAST_MEMBER_QUEUES);

	return MIN(MAX(member_slots(session) / best_limits(session).max_depth, least),
		   MOST_MEMBER_QUEUES);
}

static struct channel_shape shape_of(const struct gpu *gpu, const struct gnv_view_options *options,
				     uint32_t nqueues)
{
	const struct session *session = gpu->session;
	const struct proto_member limits = best_limits(session);
	uint32_t depth = options->nqueues ? GIVEN_QUEUES_DEPTH : member_slots(session) / nqueues;
	uint64_t buffers_bytes = session->hello.is_ssd ? MEMBER_BUFFERS_BYTES : SOFT_BUFFERS_BYTES;
	struct channel_shape shape = {
		.nqueues = nqueues,
		.depth = MIN(options->queue_depth ?: depth, limits.max_depth),
		.buffer_blocks = MIN(BUFFER_BLOCKS, limits.max_blocks),
		.rings_ssd = gpu->path == PATH_DIRECT,
		.data_in_gpu = gpu->peer_dma,
		.sq_in_gpu = gpu->peer_dma && !gpu->ordered,
	};
	uint64_t nbuffers = MIN(buffers_bytes, BUDGET_BYTES / session->hello.nmembers) / nqueues /
			    shape.buffer_blocks / GNV_BLOCK_BYTES;

	shape.nbuffers = (uint32_t)MIN(MAX(nbuffers, 1), MIN(shape.depth - 1, GNV_MAX_BUFFERS));
	return shape;
}

static int make_channel(struct gpu *gpu, struct channel_shape shape, struct channel **out)
{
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

/* A route that CUDA forbids, or that fails its probe, is not tried again. A shortage of queues or
 * memory may pass, and so is not remembered. */
static int make_best_channel(struct gpu *gpu, const struct gnv_view_options *options,
			     struct channel **out)
{
	uint32_t nqueues = options->nqueues ?: default_nqueues(gpu->session);

	if (!gpu->session->hello.is_ssd)
		return make_channel(gpu, shape_of(gpu, options, nqueues), out);
	while (gpu->path < PATH_PROXY) {
		int err = make_channel(gpu, shape_of(gpu, options, nqueues), out);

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

static bool can_share(struct channel *channel, const struct gnv_view_options *options)
{
	if (memcmp(&channel->options, options, sizeof(*options)) != 0 ||
	    !channel_is_usable(channel))
		return false;
	return channel->nusers || !view_tickets_reclaim(channel);
}

int gpu_enter_channel(struct gpu *gpu, struct gnv_view_options options, struct channel **out)
{
	struct channel *channel;
	int err;

	options.size = sizeof(options);
	options.cache_bytes = 0;
	LIST_FOREACH(channel, &gpu->channels, link)
		if (can_share(channel, &options))
			break;
	if (!channel) {
		if (gpu->session->ops->ping(gpu->session) == -ETIMEDOUT)
			return -ETIMEDOUT; /* deleting a queue has no timeout */
		gpu_drop_idle_channels(gpu);
		err = make_best_channel(gpu, &options, &channel);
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
