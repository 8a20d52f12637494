/* Reading from the controllers: rounds in which the lanes of a warp fetch one piece each. */
#ifndef GPUNVME_FETCH_H
#define GPUNVME_FETCH_H

#include "grant.h"

/* How long a round on a busy queue hopes for another's command, before it submits a flush. */
#define GNV_FLUSH_PATIENCE_TICKS 8U

/* Fills holes up to the next piece that needs a command. Returns its port, or NULL at the end. */
GNV_INLINE struct gnv_port *gnv_fetch_plan(struct gnv_request *request, struct gnv_piece *piece)
{
	while (request->len_bytes) {
		struct gnv_port *port = gnv_request_plan(request, piece);

		if (port)
			return port;
		gnv_zero(request->buf, piece->len_bytes);
		gnv_request_advance(request, piece->len_bytes);
	}
	return NULL;
}

/* Submits a read of the first sector of the port's member, to a place that nobody looks at. */
GNV_INLINE void gnv_fetch_flush(struct gnv_port *port, const struct gnv_file_state *file,
				uint32_t slot)
{
	uint32_t member = (uint32_t)(port - file->view->ports) / file->map.members->nqueues;
	const struct gnv_round alone = { port, 1U << gnv_lane(), 1U << gnv_lane() };
	struct gnv_piece label = { 0, 0, 0, 1, 0, member, GNV_PIECE_STAGED };
	struct gnv_sqe sqe =
		gnv_sectors_command(&file->map, port->queue, &label, slot, port->flush_iova, 0, 1);

	gnv_round_submit(&alone, true, &sqe);
}

/* Confirms what a poll has seen. */
GNV_INLINE bool gnv_fetch_is_flushed(const struct gnv_queue *q, uint32_t position)
{
	/* The head before its CQE; pairs with gnv_cq_reap(). */
	bool flushed = gnv_sq_was_fetched(q, gnv_load_acquire(&q->head), position);

	gnv_fence_acq_rel(); /* that CQE before the data */
	return flushed;
}

/* On some GPUs a CQE does not make the SSD's earlier writes visible to a running kernel. The SSD's
 * fetch of any later SQE, from GPU memory, does. So a lane that `waits` does so until some CQE on
 * its queue reports such a fetch. If nobody submits, it does, in its own command's slot, and marks
 * that command. Returns false if the queue has failed. */
GNV_INLINE bool gnv_fetch_await_flush(const struct gnv_round *round, bool waits,
				      const struct gnv_file_state *file, uint32_t *command)
{
	struct gnv_queue *q = waits ? round->port->queue : NULL;
	struct gnv_wait wait = gnv_wait_begin(waits ? round->port : NULL);
	uint32_t first = waits ? gnv_load_relaxed(&q->next_position) : 0;
	uint32_t start_ticks = gnv_now_ticks(), waiting;
	bool failed = false;

	gnv_keep_in_memory(&wait);
	while ((waiting = gnv_group_ballot(round->group, waits))) {
		uint32_t head;

		failed |= gnv_wait_step(round, waiting, &wait);
		waits = waits && !failed;
		if (!waits)
			continue;
		head = gnv_load_relaxed(&q->head);
		if (gnv_sq_was_fetched(q, head, first)) {
			waits = !gnv_fetch_is_flushed(q, first);
		} else if (gnv_load_relaxed(&q->next_position) == first &&
			   (head == first ||
			    gnv_now_ticks() - start_ticks >= GNV_FLUSH_PATIENCE_TICKS)) {
			gnv_fetch_flush(round->port, file, gnv_command_slot(*command));
			*command |= GNV_COMMAND_FLUSHES;
		}
	}
	gnv_wait_end(round, &wait);
	return !failed;
}

/* Waits until each lane's read can be seen, and returns its fault, with the status. A lane may
 * pass no command. */
GNV_INLINE uint32_t gnv_fetch_wait(const struct gnv_round *round, const struct gnv_file_state *file,
				   uint32_t *command, uint32_t start_ticks)
{
	uint32_t status =
		gnv_round_wait(round, *command != 0, gnv_command_slot(*command), start_ticks);
	uint32_t unseen = gnv_group_ballot(round->group, status && round->port->flush_iova);

	if (unseen) {
		bool flushed;

		unseen &= round->peers;
		gnv_group_sync(round->group); /* the statuses before the look at next_position */
		flushed = gnv_fetch_await_flush(round, gnv_leads(unseen), file, command);
		status = gnv_round_read(round, unseen, flushed) ? status : 0;
	}
	if (!*command || status == GNV_DONE)
		return 0;
	return status ? gnv_fault_with_status(GNV_FAULT_READ, status) : (uint32_t)GNV_FAULT_TIMEOUT;
}

/* Frees what the lanes' reads held. A flush may still be out, behind long commands, so the buffers
 * do not wait for it. Its status does not matter. Returns false if it was lost. */
GNV_INLINE bool gnv_fetch_release(const struct gnv_round *round, uint32_t command,
				  uint32_t start_ticks)
{
	bool flushes = command & GNV_COMMAND_FLUSHES, lost = false;

	if (gnv_group_ballot(round->group, flushes)) {
		command = gnv_command_put_buffer(round->port, command);
		lost = !gnv_round_wait(round, flushes, gnv_command_slot(command), start_ticks) &&
		       flushes;
	}
	gnv_round_release(round, lost ? 0 : command);
	return !lost;
}

/* Waits for the commands, hands each lane its part of one, and frees them. `owner` is the bit of
 * the lane whose command and fault this lane takes: its own, unless it shares another's block.
 * Returns the lane's fault, or GNV_AGAIN. */
GNV_INLINE uint32_t gnv_fetch_finish(const struct gnv_round *round, bool together, uint32_t owner,
				     uint32_t own_command, uint32_t fault, uint32_t start_ticks,
				     uint64_t first_crc, struct gnv_request *request)
{
	/* The table may be in host memory, so this load takes its time while the command is out. */
	uint32_t crc =
		round->port && request->file->map.crcs ? request->file->map.crcs[first_crc] : 0;
	uint32_t command;
	struct gnv_job job;

	fault |= gnv_fetch_wait(round, request->file, &own_command, start_ticks);
	fault = gnv_group_read(round->group, owner, fault);
	command = gnv_group_read(round->group, owner, own_command);
	job = gnv_command_job(round->port, fault ? 0 : command, request);
	fault = gnv_request_judge(request, round->port, fault);
	job.crcs = request->file->map.crcs ? request->file->map.crcs + first_crc : NULL;
	job.first_crc = crc;
	fault |= gnv_group_stage(round->group, together, GNV_STAGE_READ, job);
	gnv_request_advance(request, job.len_bytes);
	gnv_round_count_bytes(round, command, fault ? 0 : job.len_bytes);
	gnv_round_count(round, GNV_ERRORS, own_command && fault == GNV_FAULT_READ);
	if (!gnv_fetch_release(round, fault == GNV_FAULT_TIMEOUT ? 0 : own_command, start_ticks))
		return GNV_FAULT_TIMEOUT;
	return fault;
}

/* Of the lanes whose pieces start in the same block, picks one to fetch it: if it can, one whose
 * piece goes on into the next. Returns that lane's bit. What lanes share is staged. */
GNV_INLINE uint32_t gnv_fetch_owner(const struct gnv_round *round,
				    const struct gnv_request *request, struct gnv_piece *piece,
				    bool *shared)
{
	uint64_t block = round->port ? gnv_request_block(request) : UINT64_MAX;
	uint32_t sharers = gnv_group_match(round->group, block);
	uint32_t longer = sharers & gnv_group_ballot(round->group, piece->nblocks > 1);

	*shared = sharers & (sharers - 1);
	if (*shared)
		piece->kind = GNV_PIECE_STAGED;
	return round->port ? gnv_lowest_bit(longer ? longer : sharers) : 1U << gnv_lane();
}

GNV_INLINE uint32_t gnv_fetch_round(const struct gnv_round *round, bool together,
				    struct gnv_request *request, struct gnv_piece *piece)
{
	bool shared;
	uint32_t owner = gnv_fetch_owner(round, request, piece, &shared), fault = 0;
	uint32_t command = gnv_round_grant(round, round->port && gnv_leads(owner),
					   request->file->view, piece, &fault);

	gnv_command_submit(round, command, GNV_OP_READ, shared || request->file->map.crcs, request,
			   piece);
	fault = gnv_fetch_finish(round, together, owner, command, fault, gnv_now_ticks(),
				 piece->first_crc, request);
	return gnv_request_pause(request, fault);
}

/* Reads each lane's request, which lies within a file of the same view. Returns its fault. */
GNV_INLINE uint32_t gnv_fetch(uint32_t warp, bool together, struct gnv_request request)
{
	gnv_keep_in_memory(&request);
	for (uint32_t fault = 0;;) {
		struct gnv_piece piece = { 0, 0, 0, 0, 0, 0, GNV_PIECE_HOLE };
		struct gnv_round round = { NULL, 0, 0 };

		gnv_keep_in_memory(&piece);
		gnv_keep_in_memory(&round);
		fault = gnv_request_check(&request, fault);
		if (!gnv_round_form(&warp, together, gnv_fetch_plan(&request, &piece), &round))
			return fault;
		fault |= gnv_fetch_round(&round, together, &request, &piece);
	}
}

#endif
