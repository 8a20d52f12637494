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
	struct gnv_round round = { NULL, 0, 0 };
	uint32_t slot, nslots = 0, buffer = GNV_NONE;
	struct gnv_port *port;

	gnv_keep_in_memory(ticket);
	port = gnv_fetch_plan(request, &piece);
	if (port && (gnv_load_relaxed(&port->queue->failed) ||
		     gnv_load_relaxed(&request->file->view->timed_out) ||
		     (GNV_WITH_CACHE &&
		      gnv_cache_has(&request->file->view->cache, gnv_request_block(request)))))
		port = NULL;
	if (!gnv_round_form(&warp, false, port, &round) || !port) /* `!port` is for clang-tidy */
		return;
	if (gnv_leads(round.peers))
		nslots = gnv_slots_reserve_async(port->queue, gnv_popcount(round.peers));
	nslots = gnv_round_read(&round, round.peers, nslots);
	slot = gnv_round_deal(&round, gnv_group_rank(round.peers) < nslots);
	if (slot != GNV_NONE) {
		if (gnv_piece_wants_buffer(&piece)) {
			buffer = gnv_buffer_take_async(port->queue);
			gnv_count(port, GNV_BANK_WAITS, buffer == GNV_NONE);
		}
		gnv_atomic_or(&port->unawaited[slot / 32], 1U << slot % 32);
		ticket->port = port;
		ticket->first_crc = piece.first_crc;
		ticket->command = gnv_command_make(port->queue, slot, buffer, &piece);
	}
	gnv_command_submit(&round, ticket->command, GNV_OP_READ, request->file->map.crcs, request,
			   &piece);
	ticket->start_ticks = gnv_now_ticks();
}

/* Waits for and delivers the ticket's command, if it has one. Returns its fault. */
GNV_INLINE uint32_t gnv_ticket_collect(uint32_t warp, const struct gnv_ticket *ticket,
				       struct gnv_request *request)
{
	uint32_t slot = gnv_command_slot(ticket->command), fault, freed;
	struct gnv_round round = { NULL, 0, 0 };

	gnv_keep_in_memory(&round);
	if (!gnv_round_form(&warp, false, ticket->port, &round) || !round.port)
		return 0;
	/* This thread will see the command out, or else fail the view, which stops the queue. */
	gnv_atomic_and(&round.port->unawaited[slot / 32], ~(1U << slot % 32));
	fault = gnv_fetch_finish(&round, false, 1U << gnv_lane(), ticket->command, 0,
				 ticket->start_ticks, ticket->first_crc, request);
	freed = gnv_round_vote(&round, fault != GNV_FAULT_TIMEOUT);
	if (gnv_leads(freed))
		gnv_atomic_add(&round.port->queue->async_room, gnv_popcount(freed));
	if (fault != GNV_FAULT_TIMEOUT && gnv_command_buffer(ticket->command) != GNV_NONE)
		gnv_atomic_add(&round.port->queue->async_buffers, 1);
	return gnv_request_pause(request, fault);
}

GNV_INLINE int64_t gnv_ticket_finish(uint32_t warp, struct gnv_ticket *ticket)
{
	struct gnv_request rest = ticket->request;
	int64_t result = ticket->result;
	uint32_t fault;

	warp = gnv_group_ballot(warp, rest.file != NULL);
	if (!rest.file)
		return result;
	gnv_keep_in_memory(&rest);
	gnv_keep_in_memory(&result);
	fault = gnv_request_check(&rest, gnv_ticket_collect(warp, ticket, &rest));
	fault |= gnv_read_request(warp, false, &rest);
	ticket->result = fault ? gnv_view_fail(rest.file->view, fault) : result;
	ticket->request.file = NULL;
	return ticket->result;
}

#endif
