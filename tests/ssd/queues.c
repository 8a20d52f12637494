/* The emulated SSD's queues: when commands are fetched, run and completed, and when not. */
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "common/util.h"
#include "tests/ssd/emulator.h"

/* Whatever was stored there while the queue did not exist is forgotten. */
static uint32_t *new_doorbell(struct emulator *ssd, uint32_t index)
{
	uint64_t off_bytes =
		NVME_DOORBELLS_OFF_BYTES + index * (UINT64_C(4) << ssd->control->dstrd);
	uint32_t *doorbell = (uint32_t *)(ssd->bus.bar + off_bytes);

	gnv_store_relaxed(doorbell, 0);
	return doorbell;
}

void emulator_add_cq(struct emulator *ssd, uint16_t id, uint64_t iova, uint32_t depth,
		     bool interrupts)
{
	ssd->cqs[id] = (struct emulator_cq){
		.ring = { .doorbell = new_doorbell(ssd, 2U * id + 1), .depth = depth },
		.iova = iova,
		.interrupts = interrupts,
	};
}

void emulator_add_sq(struct emulator *ssd, uint16_t id, uint64_t iova, uint32_t depth,
		     uint16_t cq_id)
{
	ssd->sqs[id] = (struct emulator_sq){
		.ring = { .doorbell = new_doorbell(ssd, 2U * id), .depth = depth },
		.iova = iova,
		.cq_id = cq_id,
	};
	ssd->control->client_queues += id > 1;
}

static void forget(struct emulator *ssd, struct emulator_commands *list,
		   struct emulator_command *command)
{
	ssd->control->commands_held -= !command->has_run;
	TAILQ_REMOVE(list, command, link);
	free(command->spans);
	free(command);
}

static void forget_all(struct emulator *ssd, struct emulator_commands *list, uint16_t sq_id)
{
	struct emulator_command *command, *next;

	for (command = TAILQ_FIRST(list); command; command = next) {
		next = TAILQ_NEXT(command, link);
		if (command->sq_id == sq_id)
			forget(ssd, list, command);
	}
}

void emulator_remove_sq(struct emulator *ssd, uint16_t id)
{
	forget_all(ssd, &ssd->commands, id);
	forget_all(ssd, &ssd->timed, id);
	ssd->control->client_queues -= id > 1 && ssd->sqs[id].ring.depth;
	ssd->sqs[id].ring.depth = 0;
}

bool emulator_is_faulty(const struct emulator *ssd, uint16_t sq_id)
{
	return ssd->control->faulty_queues >> MIN(sq_id, 2) & 1;
}

uint64_t emulator_count_down(_Atomic uint64_t *counter)
{
	uint64_t was = *counter;

	while (was && !atomic_compare_exchange_weak(counter, &was, was - 1))
		continue;
	return was;
}

/* A ring is looked up at each use, as an IOMMU would. One that is out of reach is fatal. */
static void *reach_ring(struct emulator *ssd, uint64_t iova, uint64_t len_bytes)
{
	void *entries = soft_iommu_translate(&emulator_machine.iommu, iova, len_bytes);

	if (!entries) {
		ssd->control->dma_faults++;
		ssd->control->fatal = 1;
	}
	return entries;
}

struct emulator_command *emulator_fetch(struct emulator *ssd, uint16_t id,
					struct emulator_commands *list)
{
	struct emulator_sq *sq = &ssd->sqs[id];
	struct ssd_control *control = ssd->control;
	struct emulator_command *command;

	if (!sq->ring.depth || !ring_sq_pending(&sq->ring) ||
	    (emulator_is_faulty(ssd, id) && control->drop_doorbells) || control->fatal ||
	    control->pulled)
		return NULL;
	sq->ring.entries = reach_ring(ssd, sq->iova, sq->ring.depth * sizeof(struct gnv_sqe));
	command = sq->ring.entries ? calloc(1, sizeof(*command)) : NULL;
	if (!command || !ring_sq_fetch(&sq->ring, &command->sqe)) {
		free(command);
		return NULL;
	}
	command->sq_id = id;
	command->fetched_ns = now_ns();
	if (id && !(emulator_is_faulty(ssd, id) && control->late_prp))
		command->status = emulator_prepare_io(ssd, command);
	TAILQ_INSERT_TAIL(list, command, link);
	control->commands[id]++;
	control->commands_held++;
	return command;
}

static bool must_wait(struct emulator *ssd, const struct emulator_command *command)
{
	const struct ssd_control *control = ssd->control;
	uint64_t coin;

	if (!emulator_is_faulty(ssd, command->sq_id))
		return false;
	if (control->stall || now_ns() - command->fetched_ns < control->delay_us * NS_PER_US)
		return true;
	/* Each round passes over about half of the commands, so later ones overtake them. */
	coin = (control->reorder + ssd->nshuffles++) * UINT64_C(0x9e3779b97f4a7c15);
	return control->reorder && (coin ^ coin >> 29) * UINT64_C(0xbf58476d1ce4e5b9) >> 63;
}

/* Whatever fails here would fail again, so it has DNR. */
static uint16_t execute(struct emulator *ssd, struct emulator_command *command)
{
	uint16_t status = command->status;

	if (!status)
		status = command->sq_id ? emulator_run_io(ssd, command)
					: emulator_run_admin(ssd, command);
	if (status == NVME_SC_DATA_XFER_ERROR)
		ssd->control->dma_faults++;
	else if (status && status != NVME_SC_INTERNAL && status < STATUS_MEDIA(0))
		ssd->control->invalid_commands++;
	return status ? status | NVME_SC_DNR : 0;
}

static void run(struct emulator *ssd, struct emulator_command *command)
{
	struct ssd_control *control = ssd->control;

	if (emulator_is_faulty(ssd, command->sq_id) && emulator_count_down(&control->refusals))
		command->status =
			(uint16_t)control->refusal_status & ~(control->acre ? 0 : NVME_SC_CRD);
	else
		command->status = execute(ssd, command);
	control->commands_held--;
	command->has_run = true;
}

static bool post(struct emulator *ssd, const struct emulator_command *command)
{
	const struct emulator_sq *sq = &ssd->sqs[command->sq_id];
	struct emulator_cq *cq = &ssd->cqs[sq->cq_id];
	struct gnv_cqe cqe = {
		.result = command->result,
		.sq_head = (uint16_t)sq->ring.head,
		.sq_id = command->sq_id,
		.outcome = ring_outcome(command->sqe.cid, command->status),
	};

	if (emulator_is_faulty(ssd, command->sq_id) &&
	    emulator_count_down(&ssd->control->drop_completions))
		return true;
	if (ring_cq_full(&cq->ring))
		return false;
	cq->ring.entries = reach_ring(ssd, cq->iova, cq->ring.depth * sizeof(cqe));
	if (!cq->ring.entries)
		return true;
	ring_cq_post(&cq->ring, &cqe);
	if (cq->interrupts && ssd->bus.irq_fd >= 0)
		eventfd_write(ssd->bus.irq_fd, 1);
	return true;
}

bool emulator_complete(struct emulator *ssd, struct emulator_commands *list,
		       struct emulator_command *command)
{
	if (!command->has_run)
		run(ssd, command);
	if (!post(ssd, command))
		return false;
	forget(ssd, list, command);
	return true;
}

bool emulator_step(struct emulator *ssd)
{
	struct emulator_command *command, *next;
	uint32_t last_id = ssd->nqueues;
	bool moved = false;

	if (!emulator_is_running(ssd))
		return false;
	if (emulator_clock_is_running())
		last_id = FIRST_CLIENT_QUEUE - 1;
	else
		TAILQ_CONCAT(&ssd->commands, &ssd->timed, link);
	for (uint32_t id = 0; id <= last_id; id++)
		for (uint32_t i = 0; i < ssd->sqs[id].ring.depth &&
				     emulator_fetch(ssd, (uint16_t)id, &ssd->commands);
		     i++)
			moved = true;
	for (command = TAILQ_FIRST(&ssd->commands); command; command = next) {
		if (!command->has_run && !must_wait(ssd, command))
			run(ssd, command);
		next = TAILQ_NEXT(command, link); /* only now, since a deletion removes others */
		if (command->has_run && emulator_complete(ssd, &ssd->commands, command))
			moved = true;
	}
	return moved;
}
