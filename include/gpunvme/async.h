/* Reads that are started in one call and finished in another. */
#ifndef GPUNVME_ASYNC_H
#define GPUNVME_ASYNC_H

#include "read.h"

/* Private. Zeroed, it stands for a read of nothing. */
struct gnv_ticket {
	struct gnv_request request; /* what is left; its file is NULL once that is nothing */
	int64_t result;
	struct gnv_port *port; /* of the command for the request's front, if there is one */
	uint64_t first_crc;
	uint32_t command;
	uint32_t start_ticks;
};

/* Submits a command for the front of each lane's request, if a slot is free at once. It fills no
 * line of the cache: other threads would wait for that until the ticket was awaited. */
GNV_INLINE void gnv_ticket_start(uint32_t warp, struct gnv_ticket *ticket)
{
	struct gnv_request *request = &ticket->request;
	struct gnv_piece piece = { 0, 0, 0, 0, 0, 0, GNV_PIECE_HOLE };
	struct gnv_port *port = gnv_fetch_plan(request, &piece);
	struct gnv_round round = { NULL, 0, false };
	uint32_t slot, nslots = 0;

	if (port && (gnv_load_relaxed(&port->queue->failed) ||
		     gnv_load_relaxed(&request->file->view->timed_out) ||
		     gnv_cache_has(&request->file->view->cache, gnv_request_block(request))))
		port = NULL;
	if (!gnv_round_form(&warp, false, port, &round) || !port) /* the second for clang-tidy */
		return;
	if (!gnv_group_rank(round.group))
		nslots = gnv_slots_reserve_async(port->queue, gnv_popcount(round.group));
	slot = gnv_slots_deal(round.group, port->queue, gnv_group_broadcast(round.group, nslots));
	round.group = gnv_group_ballot(round.group, slot != GNV_NONE);
	if (slot == GNV_NONE)
		return;
	gnv_atomic_or(&port->unawaited[slot / 32], 1U << slot % 32);
	ticket->port = port;
	ticket->first_crc = piece.first_crc;
	ticket->command = gnv_command_make(round.group, port, slot, &piece);
	gnv_command_submit(round.group, port, ticket->command, GNV_OP_READ, request, &piece);
	ticket->start_ticks = gnv_now_ticks();
}

/* Waits for and delivers the ticket's command, if it has one. Returns its fault. */
GNV_INLINE uint32_t gnv_ticket_collect(uint32_t warp, struct gnv_ticket *ticket)
{
	uint32_t slot = gnv_command_slot(ticket->command), fault;
	struct gnv_port *port = ticket->port;
	struct gnv_round round = { NULL, 0, false };

	if (!gnv_round_form(&warp, false, port, &round) || !port)
		return 0;
	fault = gnv_fetch_wait(round.group, port, ticket->request.file, ticket->command,
			       ticket->start_ticks);
	gnv_atomic_and(&port->unawaited[slot / 32], ~(1U << slot % 32));
	fault = gnv_fetch_deliver(round.group, false, port, ticket->command, true, fault,
				  ticket->first_crc, &ticket->request);
	if (fault != GNV_FAULT_TIMEOUT && !gnv_group_rank(round.group))
		gnv_atomic_add(&port->queue->async_room, gnv_popcount(round.group));
	return gnv_request_pause(&ticket->request, fault);
}

GNV_INLINE int64_t gnv_ticket_finish(uint32_t warp, struct gnv_ticket *ticket)
{
	const struct gnv_file_state *file = ticket->request.file;
	uint32_t fault;

	warp = gnv_group_ballot(warp, file != NULL);
	if (!file)
		return ticket->result;
	fault = gnv_request_check(&ticket->request, gnv_ticket_collect(warp, ticket));
	fault |= gnv_read_request(warp, false, ticket->request);
	if (fault)
		ticket->result = gnv_view_fail(file->view, fault);
	ticket->request.file = NULL;
	return ticket->result;
}

#endif
