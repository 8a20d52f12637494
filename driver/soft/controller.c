/* The software controller's queues and its thread. */
#include "driver/soft/controller.h"

#include <errno.h>
#include <nvme/types.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/thread.h"
#include "common/waker.h"
#include "driver/proto/signals.h"
#include "driver/soft/command.h"
#include "driver/soft/ring.h"
#include "gpunvme/queue.h"

#define MAX_LOAD 4096               /* no more is fetched above this */
#define FETCH_BATCH 16              /* from one queue in one round, so that none starves the rest */
#define MAX_DEVICE_BYTES (16 * MIB) /* in flight; it bounds the bounce buffers */
/* Verified in one round. The devices get no new work meanwhile, and would run dry. */
#define END_BATCH_BLOCKS 32

struct soft_queue {
	struct ring_sq sq;
	struct ring_cq cq;
	struct signals *signals;
	struct soft_rings rings;
	LIST_ENTRY(soft_queue) link; /* while it is not stopped */
	uint16_t id;
	bool stopped;
	unsigned nrunning;
	unsigned nunposted; /* running, or waiting for room in the CQ */
	STAILQ_HEAD(, soft_command) ended;
};

struct soft_controller {
	pthread_t thread;
	bool has_thread;
	atomic_uint ncallers; /* who want the lock, which the thread holds while it works */
	atomic_bool polling;

	pthread_mutex_t lock; /* guards the rest */
	pthread_cond_t command_ended;
	struct soft_engine engine;
	struct soft_queue *queues[SOFT_MAX_QUEUES + 1];
	LIST_HEAD(, soft_queue) live;
	uint32_t lowest_free_nsid;
	bool asleep;
	bool stopping;
};

static void enter(struct soft_controller *ctl)
{
	ctl->ncallers++;
	pthread_mutex_lock(&ctl->lock);
}

static void leave(struct soft_controller *ctl)
{
	ctl->ncallers--;
	pthread_mutex_unlock(&ctl->lock);
}

static void drain(struct soft_controller *ctl, const unsigned *ncommands)
{
	while (*ncommands)
		pthread_cond_wait(&ctl->command_ended, &ctl->lock);
}

static bool can_fetch(const struct soft_controller *ctl, const struct soft_queue *queue)
{
	return ring_sq_pending(&queue->sq) && queue->nunposted < queue->sq.depth &&
	       ctl->engine.load < MAX_LOAD && ctl->engine.device_bytes < MAX_DEVICE_BYTES;
}

static bool can_post(const struct soft_queue *queue)
{
	return !STAILQ_EMPTY(&queue->ended) && !ring_cq_full(&queue->cq);
}

static bool fetch(struct soft_controller *ctl, struct soft_queue *queue)
{
	unsigned count = 0;

	for (; count < FETCH_BATCH && can_fetch(ctl, queue); count++) {
		struct soft_command *command = malloc(sizeof(*command));
		struct gnv_sqe sqe;

		if (!command || !ring_sq_fetch(&queue->sq, &sqe)) {
			free(command);
			break;
		}
		command->queue = queue;
		queue->nunposted++;
		if (soft_command_start(&ctl->engine, command, &sqe))
			STAILQ_INSERT_TAIL(&queue->ended, command, link);
		else
			queue->nrunning++;
	}
	return count;
}

/* Only a lack of memory may pass. What a device reports, its own driver has retried already. */
static uint16_t with_retry_hint(uint16_t status)
{
	return status && status != NVME_SC_INTERNAL ? status | GNV_STATUS_DNR : status;
}

static bool post(struct soft_queue *queue)
{
	uint32_t cid_bits = 0;

	while (can_post(queue)) {
		struct soft_command *command = STAILQ_FIRST(&queue->ended);
		struct gnv_cqe cqe = {
			.sq_head = (uint16_t)queue->sq.head,
			.sq_id = queue->id,
			.outcome = ring_outcome(command->cid, with_retry_hint(command->status)),
		};

		ring_cq_post(&queue->cq, &cqe);
		cid_bits |= signals_cid_bit(command->cid);
		STAILQ_REMOVE_HEAD(&queue->ended, link);
		queue->nunposted--;
		free(command);
	}
	if (cid_bits)
		signals_posted(queue->signals, cid_bits);
	return cid_bits;
}

/* Checks a batch of the commands whose I/O is over. Returns whether there was one. */
static bool end_commands(struct soft_controller *ctl)
{
	struct soft_command *command;
	unsigned nblocks = 0;

	while (nblocks < END_BATCH_BLOCKS && (command = soft_command_next_ended(&ctl->engine))) {
		nblocks += command->nblocks;
		command->queue->nrunning--;
		STAILQ_INSERT_TAIL(&command->queue->ended, command, link);
	}
	if (nblocks && ctl->ncallers)
		pthread_cond_broadcast(&ctl->command_ended);
	return nblocks;
}

static bool step(struct soft_controller *ctl)
{
	struct soft_engine *engine = &ctl->engine;
	struct soft_queue *queue;
	bool busy = false;

	engine->time_ns = now_ns();
	LIST_FOREACH(queue, &ctl->live, link)
		busy |= fetch(ctl, queue);
	soft_engine_poll(engine, false);
	busy |= end_commands(ctl);
	LIST_FOREACH(queue, &ctl->live, link)
		busy |= post(queue);
	return busy;
}

bool soft_step(struct soft_controller *ctl)
{
	bool busy;

	pthread_mutex_lock(&ctl->lock);
	busy = step(ctl);
	pthread_mutex_unlock(&ctl->lock);
	return busy;
}

/* Returns whether there is work that a submitter may not wake us for. */
static bool set_asleep(struct soft_controller *ctl, bool asleep)
{
	struct soft_queue *queue;
	bool work = false;

	ctl->asleep = asleep;
	LIST_FOREACH(queue, &ctl->live, link) {
		signals_set_asleep(queue->signals, asleep);
		work |= can_fetch(ctl, queue) || can_post(queue);
	}
	return work;
}

static void sleep_until_woken(struct soft_controller *ctl)
{
	if (!set_asleep(ctl, true)) {
		pthread_mutex_unlock(&ctl->lock);
		soft_engine_poll(&ctl->engine, true);
		pthread_mutex_lock(&ctl->lock);
	}
	set_asleep(ctl, false);
}

/* Lets callers have the lock, and a submitter on this core have the core. */
static void give_way(struct soft_controller *ctl, bool nap)
{
	pthread_mutex_unlock(&ctl->lock);
	if (nap)
		sleep_ns(SIGNALS_NAP_NS);
	else
		sched_yield();
	pthread_mutex_lock(&ctl->lock);
}

static void *serve(void *arg)
{
	struct soft_controller *ctl = arg;
	uint64_t busy_ns = 0;

	pthread_mutex_lock(&ctl->lock);
	while (!ctl->stopping) {
		enum signals_rest rest;

		if (step(ctl)) {
			busy_ns = ctl->engine.time_ns;
			if (ctl->ncallers)
				give_way(ctl, true);
			continue;
		}
		rest = signals_rest(now_ns() - busy_ns, ctl->polling);
		if (rest == SIGNALS_SLEEP)
			sleep_until_woken(ctl);
		else
			give_way(ctl, rest == SIGNALS_NAP || ctl->ncallers);
	}
	pthread_mutex_unlock(&ctl->lock);
	block_queue_drain(ctl->engine.io); /* a prefetch may outlast its command */
	return NULL;
}

int soft_create(unsigned flags, struct soft_controller **out)
{
	struct soft_controller *ctl = calloc(1, sizeof(*ctl));
	int err;

	if (!ctl)
		return -ENOMEM;
	pthread_mutex_init(&ctl->lock, NULL);
	pthread_cond_init(&ctl->command_ended, NULL);
	STAILQ_INIT(&ctl->engine.ended);
	STAILQ_INIT(&ctl->engine.waiting);
	ctl->lowest_free_nsid = 1;
	ctl->engine.namespaces = calloc(SOFT_MAX_NSID + 1, sizeof(*ctl->engine.namespaces));
	err = ctl->engine.namespaces ? block_queue_create(&ctl->engine.io) : -ENOMEM;
	if (!err)
		err = waker_share(block_queue_waker(ctl->engine.io));
	if (!err && flags & SOFT_OWN_PROCESS)
		err = soft_iommu_add(&ctl->engine.iommu, GNV_PAGE_BYTES, (void *)GNV_PAGE_BYTES,
				     UINT64_C(1) << 63);
	if (!err && !(flags & SOFT_NO_THREAD)) {
		err = thread_start(&ctl->thread, "gnv-ctl", serve, ctl);
		ctl->has_thread = !err;
	}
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
	if (ctl->has_thread) {
		enter(ctl);
		ctl->stopping = true;
		leave(ctl);
		block_queue_wake(ctl->engine.io);
		pthread_join(ctl->thread, NULL);
	}
	block_queue_destroy(ctl->engine.io);
	soft_iommu_clear(&ctl->engine.iommu);
	arena_destroy(&ctl->engine.arena);
	free(ctl->engine.namespaces);
	pthread_cond_destroy(&ctl->command_ended);
	pthread_mutex_destroy(&ctl->lock);
	free(ctl);
}

int soft_map(struct soft_controller *ctl, uint64_t iova, void *ptr, uint64_t len_bytes)
{
	int err;

	enter(ctl);
	err = soft_iommu_add(&ctl->engine.iommu, iova, ptr, len_bytes);
	leave(ctl);
	return err;
}

int soft_unmap(struct soft_controller *ctl, uint64_t iova)
{
	struct soft_region *region;
	int err = 0;

	enter(ctl);
	region = soft_iommu_find(&ctl->engine.iommu, iova, 1);
	if (!region || region->iova != iova) {
		err = -EINVAL;
	} else if (region->nqueues) {
		err = -EBUSY;
	} else {
		soft_iommu_remove(&ctl->engine.iommu, region);
		drain(ctl, &region->ncommands);
		free(region);
	}
	leave(ctl);
	return err;
}

static int add_queue(struct soft_controller *ctl, struct soft_queue *queue,
		     const struct soft_queue_spec *spec)
{
	const struct soft_rings *rings = &queue->rings;

	for (queue->id = 1; ctl->queues[queue->id]; queue->id++)
		if (queue->id == SOFT_MAX_QUEUES)
			return -EBUSY;
	if (!spec->signals_iova || !soft_iommu_pin_rings(&ctl->engine.iommu, spec, &queue->rings))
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
	LIST_INSERT_HEAD(&ctl->live, queue, link);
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
	enter(ctl);
	id = add_queue(ctl, queue, spec);
	leave(ctl);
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
			LIST_REMOVE(queue, link);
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

	enter(ctl);
	err = stop_queue(ctl, id) ? 0 : -EINVAL;
	leave(ctl);
	return err;
}

int soft_queue_delete(struct soft_controller *ctl, uint32_t id)
{
	struct soft_command *command;
	struct soft_queue *queue;

	enter(ctl);
	queue = stop_queue(ctl, id);
	if (queue) {
		ctl->queues[id] = NULL;
		soft_iommu_unpin_rings(&queue->rings);
	}
	leave(ctl);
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
	uint32_t nsid;

	ns->ncommands = 0;
	enter(ctl);
	for (nsid = ctl->lowest_free_nsid; nsid <= SOFT_MAX_NSID && ctl->engine.namespaces[nsid];)
		nsid++;
	if (nsid <= SOFT_MAX_NSID)
		ctl->engine.namespaces[nsid] = ns;
	ctl->lowest_free_nsid = nsid;
	leave(ctl);
	return nsid <= SOFT_MAX_NSID ? (int)nsid : -EMFILE;
}

void soft_detach(struct soft_controller *ctl, uint32_t nsid)
{
	struct soft_namespace *ns;

	enter(ctl);
	ns = ctl->engine.namespaces[nsid];
	ctl->engine.namespaces[nsid] = NULL;
	ctl->lowest_free_nsid = MIN(ctl->lowest_free_nsid, nsid);
	drain(ctl, &ns->ncommands);
	leave(ctl);
}

void soft_set_polling(struct soft_controller *ctl, bool polling)
{
	ctl->polling = polling;
	if (polling)
		block_queue_wake(ctl->engine.io);
}

int soft_wake_fd(const struct soft_controller *ctl)
{
	return block_queue_waker(ctl->engine.io)->shared_fd;
}

bool soft_has_uring(const struct soft_controller *ctl)
{
	return block_queue_has_uring(ctl->engine.io);
}
