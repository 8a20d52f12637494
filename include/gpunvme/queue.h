/* One NVMe queue pair, shared by any number of threads on one side of the bus.
 *
 * A command's life: reserve and grab a slot, take a position, write the SQE, mark it ready,
 * publish; then reap until the slot's status appears, and free the slot. No step waits for the
 * controller; how to wait is the caller's business.
 *
 * A queue of depth N has N - 1 slots. So when the positions come round to an entry of the ring, a
 * later command than that entry's last has completed, the controller has fetched the old entry, and
 * nobody needs the SQ's head. */
#ifndef GPUNVME_QUEUE_H
#define GPUNVME_QUEUE_H

#include "arch.h"
#include "nvme.h"

#define GNV_MAX_DEPTH 1024U
#define GNV_MAX_BUFFERS 32U
#define GNV_SLOT_BLOCKS 2U   /* a slot's own staging: any read up to a block long fits */
#define GNV_PRP_ENTRIES 128U /* a slot's PRP list, and so the most blocks in a command */
#define GNV_REAP_BATCH 64U
#define GNV_LOST_LAPS 16U /* a command that so many queue-fulls have overtaken is lost */
#define GNV_NONE 0xffffffffU
#define GNV_DONE 0x80000000U /* in the completion table, beside the NVMe status */

/* Memory by its two names: this side's, and the controller's. */
struct gnv_dma {
	uint8_t *ptr;
	uint64_t iova;
};

/* Lives in the owning side's memory, since atomics do not work across PCIe. The controller sees
 * only what the pointers lead to. Counters run freely and wrap at 2^32. */
struct gnv_queue { /* NOLINT(clang-analyzer-optin.performance.Padding): a line for each lock */
	struct gnv_sqe *sq;
	struct gnv_cqe *cq;
	uint32_t *sq_doorbell;
	uint32_t *cq_doorbell;
	struct gnv_dma prp_lists; /* GNV_PRP_ENTRIES for each slot */
	struct gnv_dma staging;   /* GNV_SLOT_BLOCKS for each slot */
	struct gnv_dma buffers;   /* larger staging, which the slots share */
	uint32_t buffer_blocks;
	uint32_t depth; /* a power of two */

	__attribute__((aligned(128))) uint32_t nfree; /* signed; slots that nobody has reserved */
	uint32_t next_position;
	uint32_t free_buffers; /* a bit for each */
	uint32_t failed;       /* a command may never complete: nothing here can be trusted again */
	uint32_t async_room;   /* signed; how many more slots asynchronous reads may hold */
	uint32_t async_buffers; /* and how many more buffers */

	__attribute__((aligned(128))) uint32_t tail_lock;
	uint32_t tail;          /* tail_lock */
	uint32_t nsq_doorbells; /* tail_lock */

	__attribute__((aligned(128))) uint32_t head_lock;
	uint32_t head;          /* head_lock */
	uint32_t ncq_doorbells; /* head_lock */

	__attribute__((aligned(128))) uint32_t free_slots[GNV_MAX_DEPTH / 32];
	uint32_t ready[GNV_MAX_DEPTH];  /* by ring position: the length of the run from there */
	uint32_t status[GNV_MAX_DEPTH]; /* by slot, which is the CID: 0, or GNV_DONE | status */
};

/* Finishes a zeroed queue whose pointers and depth are set. Its CQ must be zeroed too. */
GNV_HOST_INLINE void gnv_queue_init(struct gnv_queue *q, uint32_t nbuffers)
{
	q->nfree = q->depth - 1;
	/* Asynchronous reads may never be awaited, so they leave what a round waits for. */
	q->async_room = q->depth / 2 - 1;
	q->async_buffers = nbuffers / 2;
	for (uint32_t slot = 0; slot < q->nfree; slot++)
		q->free_slots[slot / 32] |= 1U << slot % 32;
	q->free_buffers = (uint32_t)((UINT64_C(1) << nbuffers) - 1);
}

/* Takes up to `want` from a signed count, or none unless `least` (1 or more) seem to be there. */
GNV_INLINE uint32_t gnv_count_take(uint32_t *count, uint32_t want, uint32_t least)
{
	int32_t had = (int32_t)gnv_load_relaxed(count);
	uint32_t got;

	if (had < (int32_t)least)
		return 0;
	/* Take, then give back the excess: a compare-and-swap loop collapses under 1,000 warps. */
	had = (int32_t)gnv_atomic_add(count, 0U - want);
	got = had <= 0 ? 0 : (uint32_t)gnv_min((uint32_t)had, want);
	if (got < want)
		gnv_atomic_add(count, want - got);
	return got;
}

GNV_INLINE uint32_t gnv_slots_reserve(struct gnv_queue *q, uint32_t want, uint32_t least)
{
	return gnv_count_take(&q->nfree, want, least);
}

/* The same for asynchronous reads. Give each back to async_room, after gnv_slots_announce(). */
GNV_INLINE uint32_t gnv_slots_reserve_async(struct gnv_queue *q, uint32_t want)
{
	uint32_t room = gnv_count_take(&q->async_room, want, 1);
	uint32_t got = room ? gnv_slots_reserve(q, room, 1) : 0;

	if (got < room)
		gnv_atomic_add(&q->async_room, room - got);
	return got;
}

/* Turns reservations into slots: between 1 and `most` of them, as bits of free_slots[*word].
 * The search starts at *word, which may be any number. */
GNV_INLINE uint32_t gnv_slots_grab(struct gnv_queue *q, uint32_t *word, uint32_t most)
{
	uint32_t last_word = (q->depth - 1) / 32;

	for (;; ++*word) {
		uint32_t seen, rest, got;

		*word &= last_word;
		seen = gnv_load_relaxed(&q->free_slots[*word]);
		rest = gnv_popcount(seen) > most ? seen : 0;
		for (uint32_t i = 0; i < most && rest; i++)
			rest &= rest - 1;
		got = seen & ~rest;
		if (got)
			got &= gnv_atomic_and(&q->free_slots[*word], ~got);
		if (got) {
			/* The bits before the slots' memory; pairs with gnv_slots_free(). */
			gnv_fence_acq_rel();
			return got;
		}
	}
}

/* Frees slots whose commands have completed, as bits of free_slots[word]. Count them with
 * gnv_slots_announce() afterwards. */
GNV_INLINE void gnv_slots_free(struct gnv_queue *q, uint32_t word, uint32_t bits)
{
	/* The reads of their staging before the bits; pairs with gnv_slots_grab(). */
	gnv_fence_acq_rel();
	gnv_atomic_or(&q->free_slots[word], bits);
}

GNV_INLINE void gnv_slot_free(struct gnv_queue *q, uint32_t slot)
{
	gnv_slots_free(q, slot / 32, 1U << slot % 32);
}

GNV_INLINE void gnv_slots_announce(struct gnv_queue *q, uint32_t nslots)
{
	gnv_atomic_add(&q->nfree, nslots);
}

/* Takes one of the shared buffers, or returns GNV_NONE. */
GNV_INLINE uint32_t gnv_buffer_take(struct gnv_queue *q)
{
	uint32_t seen = gnv_load_relaxed(&q->free_buffers);

	while (seen) {
		/* Each lane starts at its own bit, so a warp's lanes seldom collide. */
		uint32_t above = seen >> gnv_lane() << gnv_lane();
		uint32_t bit = gnv_lowest_bit(above ? above : seen);

		seen = gnv_atomic_and(&q->free_buffers, ~bit);
		if (seen & bit) {
			/* The bit before the buffer; pairs with gnv_buffer_put(). */
			gnv_fence_acq_rel();
			return gnv_bit_index(bit);
		}
	}
	return GNV_NONE;
}

/* The same for an asynchronous read. Give it back to async_buffers, after gnv_buffer_put(). */
GNV_INLINE uint32_t gnv_buffer_take_async(struct gnv_queue *q)
{
	uint32_t buffer;

	if (!gnv_count_take(&q->async_buffers, 1, 1))
		return GNV_NONE;
	buffer = gnv_buffer_take(q);
	if (buffer == GNV_NONE)
		gnv_atomic_add(&q->async_buffers, 1);
	return buffer;
}

GNV_INLINE void gnv_buffer_put(struct gnv_queue *q, uint32_t buffer)
{
	/* The reads of the buffer before the bit; pairs with gnv_buffer_take(). */
	gnv_fence_acq_rel();
	gnv_atomic_or(&q->free_buffers, 1U << buffer);
}

/* The shared buffer's memory, or with GNV_NONE the slot's own. */
GNV_INLINE struct gnv_dma gnv_staging(const struct gnv_queue *q, uint32_t slot, uint32_t buffer)
{
	bool own = buffer == GNV_NONE;
	struct gnv_dma dma = own ? q->staging : q->buffers;
	uint32_t off_bytes =
		(own ? slot * GNV_SLOT_BLOCKS : buffer * q->buffer_blocks) * GNV_BLOCK_BYTES;

	dma.ptr += off_bytes;
	dma.iova += off_bytes;
	return dma;
}

/* Points `sqe` at up to GNV_PRP_ENTRIES pages' worth of bytes, from a dword-aligned address. */
GNV_INLINE void gnv_sqe_set_data(struct gnv_queue *q, struct gnv_sqe *sqe, uint64_t iova,
				 uint32_t len_bytes)
{
	uint32_t list_off = sqe->cid * GNV_PRP_ENTRIES * (uint32_t)sizeof(uint64_t);
	uint64_t *list = (uint64_t *)(q->prp_lists.ptr + list_off);
	uint64_t second = (iova | (GNV_PAGE_BYTES - 1)) + 1;
	uint64_t end = iova + len_bytes;

	sqe->prp1 = iova;
	if (end <= second + GNV_PAGE_BYTES) {
		sqe->prp2 = end > second ? second : 0;
		return;
	}
	sqe->prp2 = q->prp_lists.iova + list_off;
	GNV_ROLLED
	for (uint64_t page = second; page < end; page += GNV_PAGE_BYTES)
		*list++ = page;
}

/* Takes ring positions for `count` commands whose slots are held, and returns the first. */
GNV_INLINE uint32_t gnv_sq_take_positions(struct gnv_queue *q, uint32_t count)
{
	uint32_t first = gnv_atomic_add(&q->next_position, count);

	/* The slots of earlier positions, and so the fetch of the old entries, before the new ones;
	 * pairs with the fence in their gnv_slots_grab(). */
	gnv_fence_acq_rel();
	/* None beyond these: a software controller's core reads ahead, and would take them back. */
	for (uint32_t i = 0; i < count; i++)
		gnv_prefetch_for_store(&q->sq[(first + i) & (q->depth - 1)]);
	return first;
}

GNV_INLINE void gnv_sq_write(struct gnv_queue *q, uint32_t position, const struct gnv_sqe *sqe)
{
	gnv_store_relaxed(&q->status[sqe->cid], 0);
	q->sq[position & (q->depth - 1)] = *sqe;
}

/* Says that the entries of one gnv_sq_take_positions() are all written. */
GNV_INLINE void gnv_sq_mark_ready(struct gnv_queue *q, uint32_t first_position, uint32_t count)
{
	/* The entries before the mark; pairs with gnv_sq_claim_ready(). */
	gnv_store_release(&q->ready[first_position & (q->depth - 1)], count);
	gnv_fence(); /* the mark before the look at the lock; pairs with gnv_sq_publish() */
}

GNV_INLINE bool gnv_sq_has_ready(struct gnv_queue *q)
{
	return gnv_load_relaxed(&q->ready[gnv_load_relaxed(&q->tail) & (q->depth - 1)]) != 0;
}

/* Moves the tail over every run that is ready, and returns how far. Needs tail_lock. */
GNV_INLINE uint32_t gnv_sq_claim_ready(struct gnv_queue *q)
{
	uint32_t old = gnv_load_relaxed(&q->tail), tail = old, count;

	while ((count = gnv_load_acquire(&q->ready[tail & (q->depth - 1)])) != 0) {
		gnv_store_relaxed(&q->ready[tail & (q->depth - 1)], 0);
		tail += count;
	}
	gnv_store_relaxed(&q->tail, tail);
	return tail - old;
}

/* Hands the controller every entry that is ready, with one doorbell, and returns how often it
 * rang. Losing the lock is safe: its holder looks again after it unlocks. */
GNV_INLINE uint32_t gnv_sq_publish(struct gnv_queue *q)
{
	uint32_t nrung = 0;

	while (gnv_sq_has_ready(q) && gnv_try_lock(&q->tail_lock)) {
		if (gnv_sq_claim_ready(q)) {
			/* The entries and their data before the doorbell; pairs with the fetch. */
			gnv_fence_system();
			gnv_store_doorbell(q->sq_doorbell, q->tail & (q->depth - 1));
			gnv_store_relaxed(&q->nsq_doorbells, q->nsq_doorbells + 1);
			nrung++;
		}
		gnv_unlock(&q->tail_lock);
		gnv_fence(); /* the unlock before the look; pairs with gnv_sq_mark_ready() */
	}
	return nrung;
}

GNV_INLINE const uint32_t *gnv_cq_outcome(const struct gnv_queue *q, uint32_t position)
{
	return &q->cq[position & (q->depth - 1)].outcome;
}

GNV_INLINE bool gnv_cq_is_new(const struct gnv_queue *q, uint32_t position, uint32_t outcome)
{
	return (outcome & GNV_CQE_PHASE) == (position & q->depth ? 0 : GNV_CQE_PHASE);
}

/* Says whether the CQE at `position` has arrived. The acquire orders it before its data. */
GNV_INLINE bool gnv_cq_peek(const struct gnv_queue *q, uint32_t position, uint32_t *outcome)
{
	*outcome = gnv_load_acquire_system(gnv_cq_outcome(q, position));
	return gnv_cq_is_new(q, position, *outcome);
}

/* A look with no lock, for a CQ on this side of the bus. */
GNV_INLINE bool gnv_cq_has_entries(const struct gnv_queue *q)
{
	uint32_t outcome;

	return gnv_cq_peek(q, gnv_load_acquire(&q->head), &outcome);
}

/* Takes head_lock if it is free and there seems to be something to reap. The CQ may be across the
 * bus, so only the lock's holder looks at it. A look that finds nothing orders nothing. */
GNV_INLINE bool gnv_cq_lock(struct gnv_queue *q)
{
	uint32_t head;

	if (gnv_load_relaxed(&q->head_lock) || gnv_atomic_exchange(&q->head_lock, 1))
		return false;
	head = gnv_load_relaxed(&q->head);
	if (!gnv_cq_is_new(q, head, gnv_load_relaxed_system(gnv_cq_outcome(q, head)))) {
		/* A plain store would hide the last reaper's release from the next. */
		gnv_atomic_exchange(&q->head_lock, 0);
		return false;
	}
	gnv_fence_acq_rel(); /* the lock before the head; pairs with gnv_cq_reap() */
	return true;
}

GNV_INLINE void gnv_cq_record(struct gnv_queue *q, uint32_t outcome)
{
	uint32_t slot = outcome & GNV_CQE_CID_MASK;

	if (slot >= q->depth - 1)
		gnv_store_relaxed(&q->failed, 1);
	else /* the data before the status; pairs with gnv_slot_status() */
		gnv_store_release(&q->status[slot], GNV_DONE | outcome >> GNV_CQE_STATUS_SHIFT);
}

/* Moves a batch of CQEs, anyone's, into the completion table, a lane for each; rings once; and
 * drops the lock that one of the group got from gnv_cq_lock(). Returns how many it moved. */
GNV_INLINE uint32_t gnv_cq_reap(uint32_t group, struct gnv_queue *q)
{
	uint32_t rank = gnv_group_rank(group), head, nreaped = 0, missing;

	gnv_group_sync(group); /* the lock before the lanes' loads */
	head = gnv_load_relaxed(&q->head);
	do {
		uint32_t outcome, count;

		missing = gnv_group_ballot(group, !gnv_cq_peek(q, head + nreaped + rank, &outcome));
		count = gnv_popcount(group & (gnv_lowest_bit(missing) - 1));
		if (rank < count)
			gnv_cq_record(q, outcome);
		nreaped += count;
	} while (!missing && nreaped < GNV_REAP_BATCH);
	gnv_group_sync(group); /* the lanes' loads and statuses before the doorbell and the head */
	if (rank)
		return nreaped;
	gnv_store_doorbell(q->cq_doorbell, (head + nreaped) & (q->depth - 1));
	gnv_store_relaxed(&q->ncq_doorbells, q->ncq_doorbells + 1);
	gnv_store_release(&q->head, head + nreaped); /* who sees it move sees the statuses */
	gnv_unlock(&q->head_lock);
	return nreaped;
}

/* Whether the last CQE before `head` shows that the controller has fetched the entry at `position`.
 * By then it had fetched from none to depth - 2 entries more than it had completed, which gives its
 * 16-bit SQ head a lap. One that is past all that was submitted is not believed. */
GNV_INLINE bool gnv_sq_was_fetched(const struct gnv_queue *q, uint32_t head, uint32_t position)
{
	const uint32_t *word = gnv_cq_outcome(q, head - 1) - 1; /* sq_head, and above it sq_id */
	uint32_t ahead = (gnv_load_relaxed_system(word) - head) & (q->depth - 1);

	if (ahead > gnv_load_relaxed(&q->next_position) - head)
		ahead = 0;
	return (int32_t)(head + ahead - position) > 0;
}

/* For a poll. Only gnv_slot_status() orders the command's data. */
GNV_INLINE bool gnv_slot_seems_done(const struct gnv_queue *q, uint32_t slot)
{
	return gnv_load_relaxed(&q->status[slot]) != 0;
}

/* 0 while the command is out; then GNV_DONE, with all 15 bits of the NVMe status. */
GNV_INLINE uint32_t gnv_slot_status(const struct gnv_queue *q, uint32_t slot)
{
	return gnv_load_acquire(&q->status[slot]);
}

#endif
