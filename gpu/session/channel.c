/* Lays a channel's queues out in memory, and has the controller make them. */
#include "gpu/session/channel.h"

#include <errno.h>
#include <stdlib.h>

#include "gpu/cuda/gpu.h"
#include "gpu/error.h"

/* Hands out the pages of one memory. With no memory yet, it measures. */
struct carver {
	uint8_t *ptr; /* as the channel's owner sees it */
	uint64_t iova;
	size_t used_bytes;
};

struct carvers {
	struct carver host, gpu;
};

static struct gnv_dma carve(struct carver *carver, size_t len_bytes)
{
	struct gnv_dma dma = { (uint8_t *)((uintptr_t)carver->ptr + carver->used_bytes),
			       carver->iova + carver->used_bytes };

	carver->used_bytes += round_up(len_bytes, GNV_PAGE_BYTES);
	return dma;
}

static void carve_queue(const struct channel *channel, uint32_t index, struct carvers *carvers,
			struct gnv_queue *q, struct proto_queue_spec *spec)
{
	const struct channel_shape *shape = &channel->shape;
	struct carver *commands = shape->sq_in_gpu ? &carvers->gpu : &carvers->host;
	struct carver *data = shape->data_in_gpu ? &carvers->gpu : &carvers->host;
	uint32_t member = index / shape->nqueues;
	size_t depth = MIN(shape->depth, channel->session->members[member].max_depth);
	struct gnv_dma sq = carve(commands, depth * sizeof(struct gnv_sqe));
	struct gnv_dma cq = carve(data, depth * sizeof(struct gnv_cqe));

	*spec = (struct proto_queue_spec){ sq.iova,         cq.iova, 0,
					   (uint32_t)depth, member,  channel->gpu != NULL };
	*q = (struct gnv_queue){
		.sq = (struct gnv_sqe *)sq.ptr,
		.cq = (struct gnv_cqe *)cq.ptr,
		.buffer_blocks = shape->buffer_blocks,
		.depth = (uint32_t)depth,
	};
	q->prp_lists = carve(commands, depth * GNV_PRP_ENTRIES * sizeof(uint64_t));
	q->staging = carve(data, depth * GNV_SLOT_BLOCKS * GNV_BLOCK_BYTES);
	q->buffers = carve(data, (size_t)shape->nbuffers * shape->buffer_blocks * GNV_BLOCK_BYTES);
	if (!shape->rings_ssd) {
		struct gnv_dma signals = carve(&carvers->host, sizeof(struct signals));

		spec->signals_iova = signals.iova;
		q->sq_doorbell =
			(uint32_t *)((uintptr_t)signals.ptr + offsetof(struct signals, sq_tail));
		q->cq_doorbell =
			(uint32_t *)((uintptr_t)signals.ptr + offsetof(struct signals, cq_head));
	}
	gnv_queue_init(q, shape->nbuffers);
}

static int make_gpu_memory(struct channel *channel, size_t len_bytes)
{
	struct memory *memory = &channel->gpu_memory;
	int err = memory_device_create(memory, len_bytes, true);

	if (!err)
		err = gpu_zero(channel->gpu, memory->ptr, memory->len_bytes);
	return err ? err : memory_device_map(memory, channel->session);
}

static int make_memory(struct channel *channel, uint32_t nqueues, struct carvers *carvers)
{
	struct carvers sizes = { .gpu.used_bytes = GNV_PAGE_BYTES }; /* the flush's block */
	struct proto_queue_spec spec;
	int err = 0;

	for (uint32_t i = 0; i < nqueues; i++)
		carve_queue(channel, i, &sizes, channel->queues, &spec);
	*carvers = (struct carvers){ .gpu.used_bytes = GNV_PAGE_BYTES };
	if (sizes.host.used_bytes) {
		/* A last huge page that is only partly there would be made of small ones. */
		size_t unit = sizes.host.used_bytes > HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 1;

		err = memory_host_create(&channel->host_memory, channel->session,
					 round_up(sizes.host.used_bytes, unit),
					 channel->gpu ? cuda_nodes() : 0);
		carvers->host.ptr = channel->host_memory.ptr;
		carvers->host.iova = channel->host_memory.iova;
		if (!err && channel->gpu)
			err = memory_kernel_address(&channel->host_memory, &carvers->host.ptr);
	}
	if (!err && channel->shape.data_in_gpu) {
		err = make_gpu_memory(channel, sizes.gpu.used_bytes);
		carvers->gpu.ptr = channel->gpu_memory.ptr;
		carvers->gpu.iova = channel->gpu_memory.iova;
		channel->flush_iova = channel->shape.sq_in_gpu ? carvers->gpu.iova : 0;
	}
	return err;
}

static int find_doorbells(const struct channel *channel, uint32_t member, uint8_t **base)
{
	struct doorbells *doorbells = &channel->session->doorbells[member];
	int err = 0;

	*base = doorbells->region.ptr;
	if (channel->gpu)
		err = cuda_pin(&doorbells->pin, *base, doorbells->region.len_bytes,
			       CUDA_REGISTER_IOMEMORY, base);
	if (err)
		return fail(
			-EPERM,
			"the GPU may not map the SSD's doorbells (%s); run with CAP_SYS_ADMIN, or load "
			"the nvidia module with NVreg_RegistryDwords=PeerMappingOverride=1",
			error_diag()->text);
	return 0;
}

static int make_queue(struct channel *channel, struct carvers *carvers)
{
	struct channel_queue *handle = &channel->handles[channel->nqueues];
	struct gnv_queue *q = &channel->queues[channel->nqueues];
	const struct memory *host = &channel->host_memory;
	struct proto_queue_spec spec;
	struct proto_queue made;
	uint8_t *doorbells = NULL;
	int err = 0;

	carve_queue(channel, channel->nqueues, carvers, q, &spec);
	if (channel->shape.rings_ssd)
		err = find_doorbells(channel, spec.member, &doorbells);
	if (!err)
		err = channel->session->ops->queue_create(channel->session, &spec, &made);
	if (err)
		return err;
	channel->nqueues++;
	handle->id = made.id;
	if (channel->session->queue_counters)
		handle->counters = &channel->session->queue_counters[made.id % PROTO_MAX_QUEUES];
	if (doorbells) {
		q->sq_doorbell = (uint32_t *)(doorbells + made.sq_doorbell_off_bytes);
		q->cq_doorbell = (uint32_t *)(doorbells + made.cq_doorbell_off_bytes);
		handle->cq_doorbell =
			(uint32_t *)(channel->session->doorbells[spec.member].region.ptr +
				     made.cq_doorbell_off_bytes);
	} else {
		handle->signals = (struct signals *)(host->ptr + (spec.signals_iova - host->iova));
		handle->cq_doorbell = &handle->signals->cq_head;
	}
	return 0;
}

static int make_alarm(struct channel *channel)
{
	uint8_t *address = NULL;
	int err = memory_pinned_create(&channel->alarm, sizeof(*channel->alarm_address));

	err = err ?: memory_kernel_address(&channel->alarm, &address);
	channel->alarm_address = (uint32_t *)address;
	return err;
}

static int build(struct channel *channel)
{
	uint32_t nqueues = channel->shape.nqueues * channel->session->hello.nmembers;
	size_t queues_bytes = nqueues * sizeof(*channel->queues);
	struct carvers carvers;
	int err;

	channel->handles = calloc(nqueues, sizeof(*channel->handles));
	channel->queues = aligned_alloc(alignof(struct gnv_queue), queues_bytes);
	if (!channel->handles || !channel->queues)
		return fail_errno(-ENOMEM, "cannot make queues");
	err = make_memory(channel, nqueues, &carvers);
	while (!err && channel->nqueues < nqueues)
		err = make_queue(channel, &carvers);
	if (err || !channel->gpu)
		return err;
	err = make_alarm(channel)
		      ?: memory_device_create(&channel->gpu_queues, queues_bytes, false);
	return err ? err
		   : gpu_upload(channel->gpu, channel->gpu_queues.ptr, channel->queues,
				queues_bytes);
}

int channel_create(struct session *session, struct gpu *gpu, const struct channel_shape *shape,
		   struct channel **out)
{
	struct channel *channel = calloc(1, sizeof(*channel));
	int err;

	if (!channel)
		return fail_errno(-ENOMEM, "cannot make queues");
	channel->session = session;
	channel->gpu = gpu;
	channel->shape = *shape;
	channel->nresets = session->nresets ? gnv_load_acquire(session->nresets) : 0;
	err = build(channel);
	if (err)
		channel_destroy(channel);
	else
		*out = channel;
	return err;
}

void channel_destroy(struct channel *channel)
{
	if (!channel)
		return;
	for (uint32_t i = 0; i < channel->nqueues; i++)
		channel->session->ops->queue_delete(channel->session, channel->handles[i].id);
	memory_destroy(&channel->host_memory);
	memory_destroy(&channel->gpu_memory);
	memory_destroy(&channel->gpu_queues);
	memory_destroy(&channel->alarm);
	free(channel->handles);
	free(channel->queues);
	free(channel);
}

void channel_stop(struct channel *channel)
{
	channel->failed = true;
	for (uint32_t i = 0; i < channel->nqueues; i++)
		channel->session->ops->queue_stop(channel->session, channel->handles[i].id);
}

void channel_abandon(struct channel *channel)
{
	channel->failed = true;
	for (uint32_t i = 0; i < channel->nqueues; i++)
		channel->session->ops->queue_abandon(channel->session, channel->handles[i].id);
}

const uint32_t *channel_pulse(const struct channel *channel, uint32_t index)
{
	if (channel->session->path != PATH_LOCAL)
		return NULL;
	return &container_of(channel->queues[index].sq_doorbell, struct signals, sq_tail)->pulse;
}

bool channel_was_reset(const struct channel *channel)
{
	const uint32_t *nresets = channel->session->nresets;

	return nresets && gnv_load_acquire(nresets) != channel->nresets;
}

bool channel_is_usable(const struct channel *channel)
{
	const uint32_t *alarm = (const uint32_t *)channel->alarm.ptr;

	return !channel->failed && !(alarm && gnv_load_relaxed(alarm)) &&
	       !channel_was_reset(channel);
}

void channel_members(const struct channel *channel, uint32_t nsid, struct gnv_member *members)
{
	const struct session *session = channel->session;
	struct gnv_queue *queues = channel->gpu ? gpu_queue(channel, 0) : channel->queues;

	for (uint32_t i = 0; i < session->hello.nmembers; i++)
		members[i] = (struct gnv_member){
			.queues = queues + (size_t)i * channel->shape.nqueues,
			.nqueues = channel->shape.nqueues,
			.nsid = session->hello.is_ssd ? session->members[i].nsid : nsid,
			.lba_shift = session->members[i].lba_shift,
			.max_blocks = session->members[i].max_blocks,
		};
}
