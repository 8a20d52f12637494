/* Finishes, from the host, what tickets left in a GPU's queues. It needs no kernel. */
#include "gpu/view/tickets.h"

#include <errno.h>

#include "common/backoff.h"
#include "gpu/session/watchdog.h"

#define NWORDS (GNV_MAX_DEPTH / 32)

static int copy_cq(struct channel *channel, const struct gnv_queue *q, struct gnv_cqe *copy)
{
	const struct gnv_cqe *cq;
	uint8_t *base;
	int err;

	if (channel->shape.data_in_gpu)
		return gpu_download(channel->gpu, copy, q->cq, q->depth * sizeof(*copy));
	err = memory_kernel_address(&channel->host_memory, &base);
	if (err)
		return err;
	cq = (const struct gnv_cqe *)(channel->host_memory.ptr + ((uint8_t *)q->cq - base));
	for (uint32_t i = 0; i < q->depth; i++)
		copy[i].outcome = gnv_load_acquire_system(&cq[i].outcome);
	return 0;
}

static void clear_slot(uint32_t *slots, uint32_t slot)
{
	if (slot < GNV_MAX_DEPTH)
		slots[slot / 32] &= ~(1U << slot % 32);
}

/* Clears the slots whose CQEs wait in the CQ. While a kernel reaps, the head may still be short of
 * an earlier command's CQE for the same slot. So the head is read after the lock is seen free. */
static int look_at_cq(struct channel *channel, uint32_t index, uint32_t *slots)
{
	const struct gnv_queue *there = gpu_queue(channel, index);
	struct gnv_queue q = channel->queues[index];
	struct gnv_cqe cq[GNV_MAX_DEPTH];
	uint32_t outcome;
	int err = gpu_download(channel->gpu, &q.head_lock, &there->head_lock, sizeof(q.head_lock));

	if (err || q.head_lock)
		return err;
	err = gpu_download(channel->gpu, &q.head, &there->head, sizeof(q.head))
		      ?: copy_cq(channel, &q, cq);
	q.cq = cq;
	for (uint32_t i = 0; !err && i < q.depth && gnv_cq_peek(&q, q.head + i, &outcome); i++)
		clear_slot(slots, outcome & GNV_CQE_CID_MASK);
	return err;
}

/* Clears the slots whose CQEs some kernel has reaped. */
static int look_at_table(struct channel *channel, uint32_t index, uint32_t *slots)
{
	uint32_t status[GNV_MAX_DEPTH];
	int err = gpu_download(channel->gpu, status, gpu_queue(channel, index)->status,
			       sizeof(status));

	for (uint32_t slot = 0; !err && slot < GNV_MAX_DEPTH; slot++)
		if (status[slot])
			clear_slot(slots, slot);
	return err;
}

static uint32_t count_slots(const uint32_t *slots)
{
	uint32_t count = 0;

	for (uint32_t i = 0; i < NWORDS; i++)
		count += gnv_popcount(slots[i]);
	return count;
}

static int drain_queue(struct channel *channel, uint32_t index, const struct gnv_port *port,
		       uint32_t timeout_ms)
{
	uint64_t since_ns = now_ns();
	struct watchdog dog = { 0 };
	bool progressed = false;
	uint32_t slots[NWORDS], nout;

	memcpy(slots, port->unawaited, sizeof(slots));
	while ((nout = count_slots(slots))) {
		bool overdue = watchdog_check(&dog, channel, progressed, timeout_ms);
		int err = look_at_cq(channel, index, slots) ?: look_at_table(channel, index, slots);

		channel->leaked = true;
		if (err)
			return err;
		progressed = count_slots(slots) < nout;
		if (!progressed && overdue)
			return fail(-ETIMEDOUT, "a read that no kernel awaited was never answered");
		if (!progressed)
			backoff(since_ns);
	}
	return 0;
}

int view_tickets_drain(const struct view_plan *plan, const void *image)
{
	const struct gnv_port *ports = view_state_part(plan, image, VIEW_PORTS);
	const struct gnv_view_state *state = image;
	int err = 0;

	/* After a timeout the channel is about to be stopped anyway. */
	for (uint32_t i = 0; i < view_count_ports(plan) && !state->timed_out && !err; i++)
		err = drain_queue(plan->channel, view_port_queue(plan, i), &ports[i],
				  plan->timeout_ms);
	if (err)
		channel_stop(plan->channel);
	return err;
}

/* Every command has completed, so the queue is as new but for its place in the rings. */
static int reclaim_queue(struct channel *channel, uint32_t index)
{
	struct gnv_queue *there = gpu_queue(channel, index), q = channel->queues[index];
	int err = gpu_download(channel->gpu, &q.tail, &there->tail, sizeof(q.tail));
	uint32_t old_head;

	err = err ?: gpu_download(channel->gpu, &old_head, &there->head, sizeof(old_head));
	if (err)
		return err;
	q.head = q.next_position = q.tail;
	if (q.head != old_head)
		gnv_store_doorbell(channel->handles[index].cq_doorbell, q.head & (q.depth - 1));
	return gpu_upload(channel->gpu, there, &q, sizeof(q));
}

int view_tickets_reclaim(struct channel *channel)
{
	int err = 0;

	for (uint32_t i = 0; channel->leaked && i < channel->nqueues && !err; i++)
		err = reclaim_queue(channel, i);
	if (!err)
		channel->leaked = false;
	return err;
}
