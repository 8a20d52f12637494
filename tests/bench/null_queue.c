/* The queue protocol against a controller that does nothing, on a core each. It prints commands a
 * second. The submitter plans each command, and sends 32 with a doorbell, as a warp does. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "driver/proto/signals.h"
#include "driver/soft/ring.h"
#include "gpunvme/map.h"

#define DEPTH 256U
#define WINDOW 224U
#define BATCH 32U
#define NCOMMANDS 20000000U

static struct gnv_queue queue;
static struct signals signals;
static alignas(GNV_PAGE_BYTES) struct gnv_sqe sq[DEPTH];
static alignas(GNV_PAGE_BYTES) struct gnv_cqe cq[DEPTH];
static alignas(64) uint64_t lba_sum;

/* To the core of that rank among those that the process may use. */
static void pin(const cpu_set_t *allowed, int rank)
{
	cpu_set_t one;
	int cpu = 0;

	while (!CPU_ISSET(cpu, allowed) || rank--)
		cpu++;
	CPU_ZERO(&one);
	CPU_SET(cpu, &one);
	sched_setaffinity(0, sizeof(one), &one);
}

static void *serve(void *allowed)
{
	struct ring_sq from = { sq, &signals.sq_tail, DEPTH, 0 };
	struct ring_cq to = { cq, &signals.cq_head, DEPTH, 0, false };
	uint64_t sum = 0;

	pin(allowed, 1);
	for (uint32_t nserved = 0; nserved < NCOMMANDS;) {
		struct gnv_sqe sqe;

		if (ring_cq_full(&to) || !ring_sq_fetch(&from, &sqe))
			continue;
		sum += sqe.cdw10;
		ring_cq_post(&to, &(struct gnv_cqe){ .sq_head = (uint16_t)from.head,
						     .outcome = ring_outcome(sqe.cid, 0) });
		nserved++;
	}
	lba_sum = sum;
	return NULL;
}

static void submit(const struct gnv_map *map, uint32_t first, uint32_t *slots)
{
	uint32_t word = 0, position;

	if (gnv_slots_reserve(&queue, BATCH, BATCH) != BATCH)
		abort();
	for (uint32_t ndealt = 0; ndealt < BATCH;)
		for (uint32_t bits = gnv_slots_grab(&queue, &word, BATCH - ndealt); bits;
		     bits &= bits - 1)
			slots[ndealt++] = word * 32 + gnv_bit_index(gnv_lowest_bit(bits));
	position = gnv_sq_take_positions(&queue, BATCH);
	for (uint32_t i = 0; i < BATCH; i++) {
		struct gnv_piece piece =
			gnv_piece_plan(map, (uint64_t)(first + i) * GNV_BLOCK_BYTES,
				       GNV_BLOCK_BYTES, GNV_PAGE_BYTES);
		struct gnv_sqe sqe =
			gnv_piece_command(map, &queue, &piece, slots[i], GNV_PAGE_BYTES);

		gnv_sq_write(&queue, position + i, &sqe);
	}
	gnv_sq_mark_ready(&queue, position, BATCH);
	gnv_sq_publish(&queue);
}

static void finish(const uint32_t *slots)
{
	for (uint32_t i = 0; i < BATCH; i++) {
		while (gnv_slot_status(&queue, slots[i]) != GNV_DONE)
			if (gnv_cq_has_entries(&queue) && gnv_cq_lock(&queue))
				gnv_cq_reap(GNV_SOLO, &queue);
		gnv_slot_free(&queue, slots[i]);
	}
	gnv_slots_announce(&queue, BATCH);
}

int main(void)
{
	const struct gnv_extent extent = { .nblocks = NCOMMANDS };
	const struct gnv_member member = { &queue, 1, 1, 0, GNV_PRP_ENTRIES };
	const struct gnv_map map = {
		.extents = &extent, .nextents = 1, .members = &member, .nmembers = 1, .dma_align = 4
	};
	uint32_t slots[WINDOW];
	uint64_t elapsed_ns;
	cpu_set_t allowed;
	pthread_t thread;

	queue = (struct gnv_queue){ .sq = sq,
				    .cq = cq,
				    .sq_doorbell = &signals.sq_tail,
				    .cq_doorbell = &signals.cq_head,
				    .depth = DEPTH };
	gnv_queue_init(&queue, 0);
	if (sched_getaffinity(0, sizeof(allowed), &allowed) || CPU_COUNT(&allowed) < 2 ||
	    pthread_create(&thread, NULL, serve, &allowed)) {
		fputs("null_queue: needs two cores\n", stderr);
		return 1;
	}
	pin(&allowed, 0);
	elapsed_ns = -now_ns();
	for (uint32_t at = 0; at < NCOMMANDS + WINDOW; at += BATCH) {
		if (at >= WINDOW)
			finish(slots + at % WINDOW);
		if (at < NCOMMANDS)
			submit(&map, at, slots + at % WINDOW);
	}
	elapsed_ns += now_ns();
	pthread_join(thread, NULL);
	if (lba_sum != (uint64_t)NCOMMANDS * (NCOMMANDS - 1) / 2) {
		fputs("null_queue: a command was lost or doubled\n", stderr);
		return 1;
	}
	printf("%.0f\n", NCOMMANDS * 1e9 / (double)elapsed_ns);
	return 0;
}
