/* The queue pairs that the driver keeps for itself. */
#include <errno.h>
#include <string.h>

#include "common/backoff.h"
#include "driver/nvme/ctrl.h"

uint64_t nvme_doorbell_off(const struct ssd *ssd, uint32_t qid)
{
	return NVME_DOORBELLS_OFF_BYTES + 2 * (uint64_t)qid * ssd->doorbell_stride_bytes;
}

static struct gnv_dma carve(const struct nvme_dma *memory, uint64_t *used_bytes, uint64_t len_bytes)
{
	struct gnv_dma part = { (uint8_t *)memory->addr + *used_bytes, memory->iova + *used_bytes };

	*used_bytes += len_bytes;
	return part;
}

int nvme_ring_alloc(struct ssd *ssd, struct nvme_ring *ring, uint16_t qid, uint32_t depth,
		    uint32_t nbuffers, uint32_t buffer_blocks, struct diag *diag)
{
	uint64_t nslots = qid == NVME_ADMIN_QID ? 1 : depth - 1; /* admin commands go one by one */
	uint64_t rings_bytes = 2 * GNV_PAGE_BYTES;
	uint64_t buffers_bytes = (uint64_t)nbuffers * buffer_blocks * BLOCK_BYTES;
	uint64_t staging_bytes = nslots * GNV_SLOT_BLOCKS * BLOCK_BYTES;
	uint64_t lists_bytes = nslots * GNV_PRP_ENTRIES * sizeof(uint64_t);
	char *doorbell = ssd->bus->bar + nvme_doorbell_off(ssd, qid);
	struct gnv_queue *q = &ring->q;
	uint64_t used_bytes = 0;
	struct gnv_dma sq, cq;
	int err = nvme_dma_alloc(ssd, rings_bytes + buffers_bytes + staging_bytes + lists_bytes,
				 &ring->memory, diag);

	if (err)
		return err;
	sq = carve(&ring->memory, &used_bytes, GNV_PAGE_BYTES);
	cq = carve(&ring->memory, &used_bytes, GNV_PAGE_BYTES);
	q->buffers = carve(&ring->memory, &used_bytes, buffers_bytes);
	q->staging = carve(&ring->memory, &used_bytes, staging_bytes);
	q->prp_lists = carve(&ring->memory, &used_bytes, lists_bytes);
	ring->sq_iova = sq.iova;
	ring->cq_iova = cq.iova;
	q->sq = (struct gnv_sqe *)sq.ptr;
	q->cq = (struct gnv_cqe *)cq.ptr;
	q->sq_doorbell = (uint32_t *)doorbell;
	q->cq_doorbell = (uint32_t *)(doorbell + ssd->doorbell_stride_bytes);
	q->buffer_blocks = buffer_blocks;
	q->depth = depth;
	gnv_queue_init(q, nbuffers);
	return 0;
}

void nvme_ring_rewind(struct nvme_ring *ring)
{
	struct gnv_queue *q = &ring->q;

	memset(q->sq, 0, q->depth * sizeof(*q->sq));
	memset(q->cq, 0, q->depth * sizeof(*q->cq));
	memset(q->ready, 0, sizeof(q->ready));
	q->next_position = q->tail = q->head = q->failed = 0;
}

void nvme_ring_post(struct nvme_ring *ring, const struct gnv_sqe *sqe)
{
	uint32_t position = gnv_sq_take_positions(&ring->q, 1);

	gnv_sq_write(&ring->q, position, sqe);
	gnv_sq_mark_ready(&ring->q, position, 1);
}

void nvme_ring_reap(struct nvme_ring *ring)
{
	if (gnv_cq_lock(&ring->q))
		gnv_cq_reap(GNV_SOLO, &ring->q);
}

/* A namespace may become ready well after its controller, so it gets that time as well. */
bool nvme_should_retry(const struct ssd *ssd, uint32_t status, uint32_t *retries,
		       uint64_t *delay_ns)
{
	uint64_t patience_ms = (ssd->bus->timeout_ns + ssd->ready_timeout_ns) / NS_PER_MS;
	uint32_t delay_ms =
		gnv_retry_delay_ms(status, ssd->id.facts.crdt, (uint32_t)patience_ms, retries);

	*delay_ns = delay_ms * NS_PER_MS;
	return delay_ms != GNV_NO_RETRY;
}

/* Returns what gnv_slot_status() does, or -errno. */
static int64_t run_once(struct ssd *ssd, struct nvme_ring *ring, const struct gnv_sqe *sqe)
{
	uint64_t since_ns = now_ns();

	nvme_ring_post(ring, sqe);
	gnv_sq_publish(&ring->q);
	for (;; backoff(since_ns)) {
		/* Before the last look, in case we were paused. */
		bool late = now_ns() - since_ns > ssd->bus->timeout_ns;
		uint32_t status;
		int err;

		nvme_ring_reap(ring);
		status = gnv_slot_status(&ring->q, 0);
		if (status)
			return status;
		err = nvme_ctrl_health(ssd);
		if (err)
			return err;
		if (late)
			break;
	}
	pthread_mutex_lock(&ssd->lock);
	ssd->status.timeouts++;
	pthread_mutex_unlock(&ssd->lock);
	return -ETIMEDOUT;
}

int nvme_ring_run(struct ssd *ssd, struct nvme_ring *ring, const struct gnv_sqe *sqe)
{
	uint32_t retries = 0;

	for (uint64_t delay_ns;; sleep_ns(delay_ns)) {
		int64_t status = run_once(ssd, ring, sqe);

		if (status < 0)
			return (int)status;
		if (!nvme_should_retry(ssd, (uint32_t)status, &retries, &delay_ns))
			return (int)(status & GNV_STATUS_MASK);
	}
}
