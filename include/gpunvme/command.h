/* One lane's command, from its slot to the slot's release. */
#ifndef GPUNVME_COMMAND_H
#define GPUNVME_COMMAND_H

#include "stage.h"
#include "wait.h"

/* All that a lane keeps of its piece while it waits, in one register. 0 is no command. */
#define GNV_COMMAND_SLOT 0x3ffU
#define GNV_COMMAND_BUFFER_SHIFT 10 /* 6 bits: the shared buffer plus 1, or 0 */
#define GNV_COMMAND_IN_PLACE (1U << 16)
#define GNV_COMMAND_FLUSHES (1U << 17) /* it is over, and its slot has a flush out */
#define GNV_COMMAND_BLOCKS_SHIFT 24

GNV_INLINE uint32_t gnv_command_slot(uint32_t command)
{
	return command & GNV_COMMAND_SLOT;
}

GNV_INLINE uint32_t gnv_command_buffer(uint32_t command)
{
	return (command >> GNV_COMMAND_BUFFER_SHIFT & 0x3f) - 1;
}

GNV_INLINE uint32_t gnv_command_blocks(uint32_t command)
{
	return command >> GNV_COMMAND_BLOCKS_SHIFT;
}

GNV_INLINE struct gnv_dma gnv_command_staging(const struct gnv_port *port, uint32_t command)
{
	return gnv_staging(port->queue, gnv_command_slot(command), gnv_command_buffer(command));
}

/* Trims the piece to the memory that it has been given. */
GNV_INLINE uint32_t gnv_command_make(const struct gnv_queue *q, uint32_t slot, uint32_t buffer,
				     struct gnv_piece *piece)
{
	if (piece->kind == GNV_PIECE_STAGED)
		gnv_piece_trim(piece, buffer == GNV_NONE ? GNV_SLOT_BLOCKS : q->buffer_blocks);
	return slot | (buffer + 1) << GNV_COMMAND_BUFFER_SHIFT |
	       (piece->kind == GNV_PIECE_IN_PLACE ? GNV_COMMAND_IN_PLACE : 0) |
	       piece->nblocks << GNV_COMMAND_BLOCKS_SHIFT;
}

/* A lane may pass no command. Blocks that are to be checked, or that lanes share, are moved
 * `whole`; of others, only the sectors that hold the request's bytes. */
GNV_INLINE void gnv_command_submit(const struct gnv_round *round, uint32_t command, uint8_t opcode,
				   bool whole, const struct gnv_request *request,
				   const struct gnv_piece *piece)
{
	struct gnv_sqe sqe = {};

	if (command) {
		uint64_t len_bytes = GNV_BLOCK_BYTES;
		uint64_t iova = command & GNV_COMMAND_IN_PLACE
					? gnv_request_iova(request, &len_bytes)
					: gnv_command_staging(round->port, command).iova;
		uint32_t from = whole ? 0 : piece->skip_bytes;
		/* As in gnv_command_job(): piece->len_bytes may stop short, at a region's end. */
		uint32_t to = whole ? piece->nblocks * GNV_BLOCK_BYTES
				    : from + gnv_request_front(request, piece->nblocks);

		sqe = gnv_sectors_command(&request->file->map, round->port->queue, piece,
					  gnv_command_slot(command), iova, from, to);
		sqe.opcode = opcode;
	}
	gnv_round_submit(round, command != 0, &sqe);
}

/* The front of the request that the command covers: nothing, for no command. */
GNV_INLINE struct gnv_job gnv_command_job(const struct gnv_port *port, uint32_t command,
					  const struct gnv_request *request)
{
	struct gnv_job job = {
		request->file, request->buf, request->buf, NULL, request->off_bytes, 0, 0
	};

	if (command)
		job.len_bytes = gnv_request_front(request, gnv_command_blocks(command));
	if (command && !(command & GNV_COMMAND_IN_PLACE))
		job.blocks = gnv_command_staging(port, command).ptr;
	return job;
}

/* Counts the bytes that the lanes have moved. Returns each queue's in one of its lanes. */
GNV_INLINE uint32_t gnv_round_count_bytes(const struct gnv_round *round, uint32_t command,
					  uint32_t len_bytes)
{
	uint32_t all = gnv_group_sum(round->peers, len_bytes);
	uint32_t in_place =
		gnv_group_sum(round->peers, command & GNV_COMMAND_IN_PLACE ? len_bytes : 0);

	if (!gnv_leads(round->peers))
		return 0;
	gnv_count(round->port, GNV_BYTES_IN_PLACE, in_place);
	gnv_count(round->port, GNV_BYTES_STAGED, all - in_place);
	return all;
}

/* Returns the command without its buffer. */
GNV_INLINE uint32_t gnv_command_put_buffer(const struct gnv_port *port, uint32_t command)
{
	if (gnv_command_buffer(command) != GNV_NONE)
		gnv_buffer_put(port->queue, gnv_command_buffer(command));
	return command & ~(0x3fU << GNV_COMMAND_BUFFER_SHIFT);
}

/* Frees what the lanes' commands held, which have completed. A lane may pass 0. */
GNV_INLINE void gnv_round_release(const struct gnv_round *round, uint32_t command)
{
	uint32_t lanes = gnv_round_vote(round, command != 0), word = gnv_command_slot(command) / 32;
	uint32_t neighbours = gnv_group_match(round->group, word) & round->peers;
	uint32_t bits = gnv_group_sum(neighbours, command ? 1U << command % 32 : 0);

	gnv_command_put_buffer(round->port, command);
	gnv_group_sync(round->group); /* the lanes' use of their slots before one frees them */
	if (bits && gnv_leads(neighbours))
		gnv_slots_free(round->port->queue, word, bits);
	gnv_group_sync(round->group); /* a queue's slots come back at once, for a whole warp */
	if (gnv_leads(lanes))
		gnv_slots_announce(round->port->queue, gnv_popcount(lanes));
}

#endif
