/* Reading from the controller: rounds in which the lanes of a warp fetch one piece each. */
#ifndef GPUNVME_FETCH_H
#define GPUNVME_FETCH_H

#include "command.h"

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

/* Submits a read of the first block of the port's member, to a place that nobody looks at. */
GNV_INLINE void gnv_fetch_flush(struct gnv_port *port, const struct gnv_file_state *file,
				uint32_t slot)
{
	uint32_t member = (uint32_t)(port - file->view->ports) / file->map.members->nqueues;
	struct gnv_piece label = { 0, 0, 0, 1, 0, member, GNV_PIECE_STAGED };
	struct gnv_sqe sqe =
		gnv_piece_command(&file->map, port->queue, &label, slot, port->flush_iova);

	gnv_group_submit(1U << gnv_lane(), port, &sqe);
}

/* On some GPUs a CQE does not make the SSD's earlier writes visible to a running kernel. The SSD's
 * fetch of any later SQE, from GPU memory, does. So this waits until more commands have completed
 * than had been submitted, and submits one itself only if the queue runs dry first.
 * Returns the status of that one, GNV_DONE if there was none, or 0 if the queue has failed. */
GNV_INLINE uint32_t gnv_fetch_await_flush(struct gnv_port *port, const struct gnv_file_state *file,
					  uint32_t slot)
{
	struct gnv_queue *q = port->queue;
	struct gnv_wait wait = gnv_wait_begin(q, GNV_LOST_LAPS * q->depth);
	uint32_t first = gnv_load_relaxed(&q->next_position), start_ticks = 0, status = 0;
	bool submitted = false;

	while (!status) {
		if (!submitted && (int32_t)(wait.head - first) > 0)
			return GNV_DONE;
		if (!submitted && wait.head == gnv_load_relaxed(&q->next_position)) {
			gnv_fetch_flush(port, file, slot);
			start_ticks = gnv_now_ticks();
			submitted = true;
		}
		if (gnv_wait_step(1U << gnv_lane(), port, &wait, 0) == GNV_SAW_FAILURE)
			return 0;
		status = submitted ? gnv_slot_status(q, slot) : 0;
	}
	gnv_count_latency(port, start_ticks, 1);
	return status;
}

/* Waits until each lane's read can be seen, and returns its fault, with the status. */
GNV_INLINE uint32_t gnv_fetch_wait(uint32_t group, struct gnv_port *port,
				   const struct gnv_file_state *file, uint32_t command,
				   uint32_t start_ticks)
{
	uint32_t slot = gnv_command_slot(command), flushed = GNV_DONE;
	uint32_t status = gnv_wait_for_commands(group, port, slot, start_ticks);

	if (status && port->flush_iova) {
		gnv_group_sync(group); /* the lanes' statuses before the look at next_position */
		if (!gnv_group_rank(group))
			flushed = gnv_fetch_await_flush(port, file, slot);
		flushed = gnv_group_broadcast(group, flushed);
	}
	if (!status || !flushed)
		return GNV_FAULT_TIMEOUT;
	status = status == GNV_DONE ? flushed : status;
	return status == GNV_DONE ? 0 : gnv_fault_with_status(GNV_FAULT_READ, status);
}

/* Hands each lane its part of a command that has ended with `fault`, and frees the commands.
 * A lane has none, has its own, or shares one that another `owns`. Returns the lane's fault,
 * or GNV_AGAIN. */
GNV_INLINE uint32_t gnv_fetch_deliver(uint32_t group, bool together, struct gnv_port *port,
				      uint32_t command, bool owns, uint32_t fault,
				      uint64_t first_crc, struct gnv_request *request)
{
	struct gnv_job job = gnv_command_job(port, fault ? 0 : command, request);

	fault = gnv_request_judge(request, port, fault);
	job.crcs = request->file->map.crcs ? request->file->map.crcs + first_crc : NULL;
	fault |= gnv_group_stage(group, together, GNV_STAGE_READ, job);
	gnv_request_advance(request, job.len_bytes);
	gnv_group_count_bytes(group, port, command, fault ? 0 : job.len_bytes);
	gnv_group_count(group, port, GNV_ERRORS, owns && fault == GNV_FAULT_READ);
	gnv_group_release(group, port, owns && fault != GNV_FAULT_TIMEOUT ? command : 0);
	return fault;
}

/* Of the lanes whose pieces start in the same block, picks one to fetch it: if it can, one whose
 * piece goes on into the next. Returns that lane's bit. What lanes share is staged. */
GNV_INLINE uint32_t gnv_fetch_owner(const struct gnv_round *round,
				    const struct gnv_request *request, struct gnv_piece *piece)
{
	uint64_t block = round->wants ? gnv_request_block(request) : UINT64_MAX;
	uint32_t sharers = gnv_group_match(round->group, block);
	uint32_t longer = sharers & gnv_group_ballot(round->group, piece->nblocks > 1);

	if (sharers & (sharers - 1))
		piece->kind = GNV_PIECE_STAGED;
	return round->wants ? gnv_lowest_bit(longer ? longer : sharers) : 1U << gnv_lane();
}

/* One round on one queue. A lane that gets no slot tries in the next. */
GNV_INLINE uint32_t gnv_fetch_round(const struct gnv_round *round, bool together,
				    struct gnv_request *request, struct gnv_piece *piece)
{
	uint32_t owner = gnv_fetch_owner(round, request, piece);
	bool owns = round->wants && owner == 1U << gnv_lane();
	uint32_t owners = gnv_group_ballot(round->group, owns);
	uint32_t slot = GNV_NONE, command = 0, fault = 0;

	if (owns && !gnv_wait_for_slots(owners, round->port, &slot))
		fault = GNV_FAULT_TIMEOUT;
	owners = gnv_group_ballot(round->group, slot != GNV_NONE);
	if (slot != GNV_NONE) {
		command = gnv_command_make(owners, round->port, slot, piece);
		gnv_command_submit(owners, round->port, command, GNV_OP_READ, request, piece);
		fault = gnv_fetch_wait(owners, round->port, request->file, command,
				       gnv_now_ticks());
	}
	command = gnv_group_read(round->group, owner, command);
	fault = gnv_group_read(round->group, owner, fault);
	fault = gnv_fetch_deliver(round->group, together, round->port, command, owns, fault,
				  piece->first_crc, request);
	return gnv_request_pause(request, fault);
}

/* Reads each lane's request, which lies within a file of the same view. Returns its fault. */
GNV_INLINE uint32_t gnv_fetch(uint32_t warp, bool together, struct gnv_request request)
{
	gnv_keep_in_memory(&request);
	for (uint32_t fault = 0;;) {
		struct gnv_piece piece = { 0, 0, 0, 0, 0, 0, GNV_PIECE_HOLE };
		struct gnv_round round = { NULL, 0, false };

		gnv_keep_in_memory(&piece);
		gnv_keep_in_memory(&round);
		fault = gnv_request_check(&request, fault);
		if (!gnv_round_form(&warp, together, gnv_fetch_plan(&request, &piece), &round))
			return fault;
		fault |= gnv_fetch_round(&round, together, &request, &piece);
	}
}

#endif
