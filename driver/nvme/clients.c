/* The queue pairs and doorbells that clients get. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util.h"
#include "driver/nvme/ctrl.h"

static struct nvme_client_queue *client_of(const struct ssd_queue *queue)
{
	return container_of(queue, struct nvme_client_queue, queue);
}

/* Where in the BAR the clients' mapping starts. With pages above 4 KiB it has the registers. */
static uint64_t window_off(void)
{
	return round_down(NVME_DOORBELLS_OFF_BYTES, (uint64_t)getpagesize());
}

/* IDs go round, so that each rests as long as it can. Needs `lock`. */
static bool take_id(struct ssd *ssd, struct nvme_client_queue *client)
{
	uint64_t off_bytes;
	uint32_t id;

	if (ssd->status.queues_held == ssd->id.facts.nqueues)
		return false;
	do {
		id = NVME_FIRST_CLIENT_QID + ssd->next_client;
		ssd->next_client = (ssd->next_client + 1) % ssd->id.facts.nqueues;
	} while (ssd->clients[id]);
	ssd->clients[id] = client;
	ssd->status.queues_held++;
	off_bytes = nvme_doorbell_off(ssd, id);
	client->queue = (struct ssd_queue){
		.ssd = ssd,
		.id = (uint16_t)id,
		.sq_doorbell = (uint32_t *)(ssd->bus->bar + off_bytes),
		.cq_doorbell = (uint32_t *)(ssd->bus->bar + off_bytes + ssd->doorbell_stride_bytes),
		.sq_doorbell_off_bytes = (uint32_t)(off_bytes - window_off()),
		.cq_doorbell_off_bytes =
			(uint32_t)(off_bytes - window_off()) + ssd->doorbell_stride_bytes,
	};
	return true;
}

/* Needs both locks. */
static void set_live(struct ssd *ssd, struct nvme_client_queue *client, bool live)
{
	ssd->status.queues_live += (uint32_t)(live - client->live);
	__atomic_store_n(&client->live, live, __ATOMIC_RELEASE);
}

void nvme_clients_kill(struct ssd *ssd)
{
	for (size_t id = 0; id < ARRAY_SIZE(ssd->clients); id++)
		if (ssd->clients[id])
			set_live(ssd, ssd->clients[id], false);
}

static int create_on_controller(struct ssd *ssd, struct nvme_client_queue *client, uint32_t depth,
				uint64_t sq_iova, uint64_t cq_iova)
{
	int result = -ENODEV;

	pthread_mutex_lock(&ssd->admin_lock);
	if (!ssd->status.lost)
		result = nvme_admin_create_pair(ssd, client->queue.id, depth, sq_iova, cq_iova);
	if (result < 0 && nvme_ctrl_reset(ssd, false))
		result = -ENODEV;
	pthread_mutex_lock(&ssd->lock);
	set_live(ssd, client, !result);
	pthread_mutex_unlock(&ssd->lock);
	pthread_mutex_unlock(&ssd->admin_lock);
	return result;
}

int ssd_queue_create(struct ssd *ssd, uint32_t depth, uint64_t sq_iova, uint64_t cq_iova,
		     struct ssd_queue **out, struct diag *diag)
{
	const struct ssd_facts *facts = &ssd->id.facts;
	struct nvme_client_queue *client;
	int result;
	bool taken;

	if (depth < 2 || depth > facts->max_depth || !sq_iova || !cq_iova ||
	    (sq_iova | cq_iova) % GNV_PAGE_BYTES)
		return diag_set(diag, -EINVAL,
				"%s: a queue has 2 to %u entries, and rings that start on a page",
				ssd->name, facts->max_depth);
	client = calloc(1, sizeof(*client));
	if (!client)
		return diag_set(diag, -ENOMEM, "%s: out of memory", ssd->name);
	pthread_mutex_lock(&ssd->lock);
	taken = take_id(ssd, client);
	pthread_mutex_unlock(&ssd->lock);
	if (!taken) {
		free(client);
		return diag_set(
			diag, -EBUSY,
			"%s: no queue is free: the SSD grants %u, of which the daemon keeps "
			"one; end another client",
			ssd->name, facts->nqueues + 1);
	}
	result = create_on_controller(ssd, client, depth, sq_iova, cq_iova);
	if (!result) {
		*out = &client->queue;
		return 0;
	}
	ssd_queue_release(&client->queue);
	if (result == -ENODEV)
		return diag_set(diag, result, "%s: the SSD was pulled, or did not survive a reset",
				ssd->name);
	nvme_explain(ssd, result, "make a queue", diag);
	return -EIO;
}

bool ssd_queue_is_live(const struct ssd_queue *queue)
{
	return __atomic_load_n(&client_of(queue)->live, __ATOMIC_ACQUIRE);
}

void ssd_queue_delete(struct ssd_queue *queue)
{
	struct ssd *ssd = queue->ssd;

	if (!ssd_queue_is_live(queue))
		return;
	pthread_mutex_lock(&ssd->admin_lock);
	if (ssd_queue_is_live(queue) && nvme_admin_delete_pair(ssd, queue->id))
		nvme_ctrl_reset(ssd, false);
	pthread_mutex_lock(&ssd->lock);
	set_live(ssd, client_of(queue), false);
	pthread_mutex_unlock(&ssd->lock);
	pthread_mutex_unlock(&ssd->admin_lock);
}

void ssd_queue_release(struct ssd_queue *queue)
{
	struct ssd *ssd = queue->ssd;

	ssd_queue_delete(queue);
	pthread_mutex_lock(&ssd->lock);
	ssd->clients[queue->id] = NULL;
	ssd->status.queues_held--;
	pthread_mutex_unlock(&ssd->lock);
	free(client_of(queue));
}

int ssd_doorbells(struct ssd *ssd, struct ssd_doorbells *out, struct diag *diag)
{
	uint64_t end = nvme_doorbell_off(ssd, NVME_FIRST_CLIENT_QID + ssd->id.facts.nqueues);

	*out = (struct ssd_doorbells){
		.off_bytes = window_off(),
		.len_bytes = round_up(end, (uint64_t)getpagesize()) - window_off(),
	};
	return ssd->bus->ops->share(ssd->bus, out, diag);
}

int ssd_lock_fd(const struct ssd *ssd)
{
	return ssd->bus->lock.client_fd;
}
