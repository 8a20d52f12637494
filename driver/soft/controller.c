/* The software controller's queues, memory and namespaces. */
#include "driver/soft/controller.h"

#include <errno.h>
#include <nvme/types.h>
#include <stdlib.h>

#include "driver/proto/signals.h"
#include "driver/soft/ring.h"
#include "driver/soft/state.h"
#include "gpunvme/queue.h"

#define FETCH_BATCH 16 /* from one queue in one round, so that none starves the rest */
#define DEAL_BLOCKS 32 /* small commands go to one engine together, and share a system call */

struct soft_queue {
	struct ring_sq sq;
	struct ring_cq cq;
	struct signals *signals;
	struct soft_rings rings;
	TAILQ_ENTRY(soft_queue) link; /* while it is not stopped */
	uint16_t id;
	bool stopped;
	unsigned nrunning;
	unsigned nunposted; /* running, or waiting for room in the CQ */
	struct soft_commands ended;
};

static void drain(struct soft_controller *ctl, const unsigned *ncommands)
{
	while (*ncommands)
		pthread_cond_wait(&ctl->command_ended, &ctl->lock);
}

static bool can_fetch(const struct soft_queue *queue)
{
	return ring_sq_pending(&queue->sq) && queue->nunposted < queue->sq.depth;
}

static bool can_post(const struct soft_queue *queue)
{
	return !STAILQ_EMPTY(&queue->ended) && !ring_cq_full(&queue->cq);
}

static bool fetch(struct soft_controller *ctl, struct soft_queue *queue)
{
	struct soft_engine *engine = NULL;
	unsigned count = 0, ndealt = 0;

	for (; count < FETCH_BATCH && can_fetch(queue); count++) {
		struct soft_command *command;
		struct gnv_sqe sqe;

		if (!engine || ndealt >= DEAL_BLOCKS) {
			engine = soft_engine_choose(ctl);
			ndealt = 0;
		}
		command = engine ? malloc(sizeof(*command)) : NULL;
		if (!command || !ring_sq_fetch(&queue->sq, &sqe)) {
			free(command);
			break;
		}
		command->queue = queue;
		queue->nunposted++;
		if (!soft_command_accept(&ctl->targets, command, &sqe)) {
			STAILQ_INSERT_TAIL(&queue->ended, command, link);
			continue;
		}
		queue->nrunning++;
		ndealt += command->nblocks;
		soft_engine_deal(engine, command);
	}
	return count;
}

/* A queue that takes the last of the room goes to the back, or it would starve the rest. */
bool soft_queues_fetch(struct soft_controller *ctl)
{
	struct soft_queue *queue;
	bool busy = false;

	TAILQ_FOREACH(queue, &ctl->live, link) {
		if (!fetch(ctl, queue))
			continue;
		busy = true;
		if (soft_engine_choose(ctl))
			continue;
		TAILQ_REMOVE(&ctl->live, queue, link);
		TAILQ_INSERT_TAIL(&ctl->live, queue, link);
		break;
	}
	return busy;
}

/* Only a lack of memory may pass. What a device reports, its own driver has retried already. */
static uint16_t with_retry_hint(uint16_t status)
{
	return status && status != NVME_SC_INTERNAL ? status | GNV_STATUS_DNR : status;
}

static bool post(struct soft_queue *queue)
{
	bool any = false;

	for (; can_post(queue); any = true) {
		struct soft_command *command = STAILQ_FIRST(&queue->ended);
		struct gnv_cqe cqe = {
			.sq_head = (uint16_t)queue->sq.head,
			.sq_id = queue->id,
			.outcome = ring_outcome(command->cid, with_retry_hint(command->status)),
		};

		ring_cq_post(&queue->cq, &cqe);
		STAILQ_REMOVE_HEAD(&queue->ended, link);
		queue->nunposted--;
		free(command);
	}
	if (any)
		signals_posted(queue->signals);
	return any;
}

bool soft_queues_post(struct soft_controller *ctl)
{
	struct soft_queue *queue;
	bool busy = false;

	TAILQ_FOREACH(queue, &ctl->live, link)
		busy |= post(queue);
	return busy;
}

void soft_queues_retire(struct soft_controller *ctl, struct soft_command *command)
{
	soft_command_retire(&ctl->targets, command);
	command->queue->nrunning--;
	STAILQ_INSERT_TAIL(&command->queue->ended, command, link);
	pthread_cond_broadcast(&ctl->command_ended);
}

bool soft_queues_set_asleep(struct soft_controller *ctl, bool asleep)
{
	bool work = false, has_room = soft_engine_choose(ctl);
	struct soft_queue *queue;

	ctl->asleep = asleep;
	TAILQ_FOREACH(queue, &ctl->live, link) {
		signals_set_asleep(queue->signals, asleep);
		work |= (has_room && can_fetch(queue)) || can_post(queue);
	}
	return work;
}

int soft_create(unsigned flags, struct soft_controller **out)
{
	struct soft_controller *ctl = calloc(1, sizeof(*ctl));
	int err;

	if (!ctl)
		return -ENOMEM;
	pthread_mutex_init(&ctl->lock, NULL);
	pthread_cond_init(&ctl->command_ended, NULL);
	TAILQ_INIT(&ctl->live);
	ctl->targets.namespaces = calloc(SOFT_MAX_NSID + 1, sizeof(*ctl->targets.namespaces));
	err = soft_engines_start(ctl, !(flags & SOFT_NO_THREAD));
	if (!err && !ctl->targets.namespaces)
		err = -ENOMEM;
	if (!err && flags & SOFT_OWN_PROCESS)
		err = soft_map(ctl, GNV_PAGE_BYTES, (void *)GNV_PAGE_BYTES, UINT64_C(1) << 63);
	if (err)
		soft_destroy(ctl);
	else
		*out = ctl;
	return err;
}

void soft_destroy(struct soft_controller *ctl)
{
	if (!ctl)
		return;
	for (uint32_t id = 1; id <= SOFT_MAX_QUEUES; id++)
		if (ctl->queues[id])
			soft_queue_delete(ctl, id);
	soft_engines_stop(ctl);
	soft_iommu_clear(&ctl->targets.iommu);
	free(ctl->targets.namespaces);
	pthread_cond_destroy(&ctl->command_ended);
	pthread_mutex_destroy(&ctl->lock);
	free(ctl);
}

int soft_map(struct soft_controller *ctl, uint64_t iova, void *ptr, uint64_t len_bytes)
{
	int err;

	pthread_mutex_lock(&ctl->lock);
	err = soft_iommu_add(&ctl->targets.iommu, iova, ptr, len_bytes);
	pthread_mutex_unlock(&ctl->lock);
	return err;
}

int soft_unmap(struct soft_controller *ctl, uint64_t iova)
{
	struct soft_region *region;
	int err = 0;

	pthread_mutex_lock(&ctl->lock);
	region = soft_iommu_find(&ctl->targets.iommu, iova, 1);
	if (!region || region->iova != iova) {
		err = -EINVAL;
	} else if (region->nqueues) {
		err = -EBUSY;
	} else {
		soft_iommu_remove(&ctl->targets.iommu, region);
		drain(ctl, &region->ncommands);
		free(region);
	}
	pthread_mutex_unlock(&ctl->lock);
	return err;
}

static int add_queue(struct soft_controller *ctl, struct soft_queue *queue,
		     const struct soft_queue_spec *spec)
{
	const struct soft_rings *rings = &queue->rings;

	for (queue->id = 1; ctl->queues[queue->id]; queue->id++)
		if (queue->id == SOFT_MAX_QUEUES)
			return -EBUSY;
	if (!spec->signals_iova || !soft_iommu_pin_rings(&ctl->targets.iommu, spec, &queue->rings))
		return -EFAULT;
	queue->signals = (void *)soft_region_ptr(rings->signals, spec->signals_iova);
	queue->sq.entries = (void *)soft_region_ptr(rings->sq, spec->sq_iova);
	queue->cq.entries = (void *)soft_region_ptr(rings->cq, spec->cq_iova);
	queue->sq.doorbell = &queue->signals->sq_tail;
	queue->cq.doorbell = &queue->signals->cq_head;
	queue->sq.depth = queue->cq.depth = spec->depth;
	STAILQ_INIT(&queue->ended);
	signals_set_asleep(queue->signals, ctl->asleep);
	ctl->queues[queue->id] = queue;
	TAILQ_INSERT_HEAD(&ctl->live, queue, link);
	return queue->id;
}

int soft_queue_create(struct soft_controller *ctl, const struct soft_queue_spec *spec)
{
	struct soft_queue *queue;
	int id;

	if (spec->depth < 2 || spec->depth > GNV_MAX_DEPTH ||
	    (spec->sq_iova | spec->cq_iova) % GNV_PAGE_BYTES ||
	    spec->signals_iova % alignof(struct signals))
		return -EINVAL;
	queue = calloc(1, sizeof(*queue));
	if (!queue)
		return -ENOMEM;
	pthread_mutex_lock(&ctl->lock);
	id = add_queue(ctl, queue, spec);
	pthread_mutex_unlock(&ctl->lock);
	if (id < 0)
		free(queue);
	return id;
}

/* Needs the lock. */
static struct soft_queue *stop_queue(struct soft_controller *ctl, uint32_t id)
{
	struct soft_queue *queue;

	while ((queue = id <= SOFT_MAX_QUEUES ? ctl->queues[id] : NULL)) {
		if (!queue->stopped)
			TAILQ_REMOVE(&ctl->live, queue, link);
		queue->stopped = true;
		if (!queue->nrunning)
			break;
		pthread_cond_wait(&ctl->command_ended, &ctl->lock);
	}
	return queue;
}

int soft_queue_stop(struct soft_controller *ctl, uint32_t id)
{
	int err;

	pthread_mutex_lock(&ctl->lock);
	err = stop_queue(ctl, id) ? 0 : -EINVAL;
	pthread_mutex_unlock(&ctl->lock);
	return err;
}

int soft_queue_delete(struct soft_controller *ctl, uint32_t id)
{
	struct soft_command *command;
	struct soft_queue *queue;

	pthread_mutex_lock(&ctl->lock);
	queue = stop_queue(ctl, id);
	if (queue) {
		ctl->queues[id] = NULL;
		soft_iommu_unpin_rings(&queue->rings);
	}
	pthread_mutex_unlock(&ctl->lock);
	if (!queue)
		return -EINVAL;
	while ((command = STAILQ_FIRST(&queue->ended))) {
		STAILQ_REMOVE_HEAD(&queue->ended, link);
		free(command);
	}
	free(queue);
	return 0;
}

int soft_attach(struct soft_controller *ctl, struct soft_namespace *ns)
{
	uint32_t nsid = 0;

	ns->ncommands = 0;
	pthread_mutex_lock(&ctl->lock);
	if (ctl->nfree_nsids)
		nsid = ctl->free_nsids[--ctl->nfree_nsids];
	else if (ctl->highest_nsid < SOFT_MAX_NSID)
		nsid = ++ctl->highest_nsid;
	if (nsid)
		ctl->targets.namespaces[nsid] = ns;
	pthread_mutex_unlock(&ctl->lock);
	return nsid ? (int)nsid : -EMFILE;
}

void soft_detach(struct soft_controller *ctl, uint32_t nsid)
{
	struct soft_namespace *ns;

	pthread_mutex_lock(&ctl->lock);
	ns = ctl->targets.namespaces[nsid];
	ctl->targets.namespaces[nsid] = NULL;
	ctl->free_nsids[ctl->nfree_nsids++] = nsid;
	drain(ctl, &ns->ncommands);
	pthread_mutex_unlock(&ctl->lock);
}
