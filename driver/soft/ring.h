/* The controller's end of a submission ring and of a completion ring. The submitter can write
 * anything to the rings and doorbells at any time, and harms only itself. */
#ifndef DRIVER_SOFT_RING_H
#define DRIVER_SOFT_RING_H

#include "gpunvme/arch.h"
#include "gpunvme/nvme.h"

struct ring_sq {
	const struct gnv_sqe *entries;
	const uint32_t *doorbell;
	uint32_t depth;
	uint32_t head;
};

struct ring_cq {
	struct gnv_cqe *entries;
	const uint32_t *doorbell;
	uint32_t depth;
	uint32_t tail;
	bool odd_lap;
};

/* How many commands wait to be fetched. */
static inline uint32_t ring_sq_pending(const struct ring_sq *sq)
{
	/* The doorbell before the entries; pairs with the fence in gnv_sq_publish(). */
	uint32_t tail = gnv_load_acquire(sq->doorbell);

	if (tail >= sq->depth)
		return 0;
	return tail >= sq->head ? tail - sq->head : tail + sq->depth - sq->head;
}

/* Copies the next command out, so that what is checked is what runs. */
static inline bool ring_sq_fetch(struct ring_sq *sq, struct gnv_sqe *sqe)
{
	if (!ring_sq_pending(sq))
		return false;
	*sqe = sq->entries[sq->head];
	__asm__ volatile("" : "+m"(*sqe)); /* no field may be read again from the ring */
	sq->head = sq->head + 1 == sq->depth ? 0 : sq->head + 1;
	return true;
}

static inline bool ring_cq_full(const struct ring_cq *cq)
{
	return (cq->tail + 1 == cq->depth ? 0 : cq->tail + 1) == gnv_load_acquire(cq->doorbell);
}

/* Posts to a ring that is not full. `cqe->outcome` has the CID and the status, but no phase. */
static inline void ring_cq_post(struct ring_cq *cq, const struct gnv_cqe *cqe)
{
	struct gnv_cqe *entry = &cq->entries[cq->tail];

	entry->result = cqe->result;
	entry->sq_head = cqe->sq_head;
	entry->sq_id = cqe->sq_id;
	/* The data before the phase; pairs with gnv_cq_peek(). */
	gnv_store_release(&entry->outcome, cqe->outcome | (cq->odd_lap ? 0 : GNV_CQE_PHASE));
	if (++cq->tail == cq->depth) {
		cq->tail = 0;
		cq->odd_lap = !cq->odd_lap;
	}
}

static inline uint32_t ring_outcome(uint16_t cid, uint16_t status)
{
	return cid | (uint32_t)status << GNV_CQE_STATUS_SHIFT;
}

#endif
