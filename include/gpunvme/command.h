/* One lane's command, from its slot to the slot's release. */
#ifndef GPUNVME_COMMAND_H
#define GPUNVME_COMMAND_H

#include "stage.h"
#include "wait.h"

/* All that a lane keeps of its piece while it waits, in one register. 0 is no command. */
#define GNV_COMMAND_SLOT 0x3ffU
#define GNV_COMMAND_BUFFER_SHIFT 10 /* 6 bits: the shared buffer plus 1, or 0 */
#define GNV_COMMAND_IN_PLACE (1U << 16)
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

/* Finds the piece its memory, and trims it to fit. Every lane of the group has a slot. */
GNV_INLINE uint32_t gnv_command_make(uint32_t group, struct gnv_port *port, uint32_t slot,
				     struct gnv_piece *piece)
{
	uint32_t nblocks = piece->nblocks, buffer = gnv_piece_stage(port->queue, piece);

	gnv_group_count(group, port, GNV_BANK_WAITS,
			buffer == GNV_NONE && piece->nblocks < nblocks);
	return slot | (buffer + 1) << GNV_COMMAND_BUFFER_SHIFT |
	       (piece->kind == GNV_PIECE_IN_PLACE ? GNV_COMMAND_IN_PLACE : 0) |
	       piece->nblocks << GNV_COMMAND_BLOCKS_SHIFT;
}

GNV_INLINE void gnv_command_submit(uint32_t group, struct gnv_port *port, uint32_t command,
				   uint8_t opcode, const struct gnv_request *request,
				   const struct gnv_piece *piece)
{
	uint64_t len_bytes = GNV_BLOCK_BYTES;
	uint64_t iova = command & GNV_COMMAND_IN_PLACE ? gnv_request_iova(request, &len_bytes)
						       : gnv_command_staging(port, command).iova;
	struct gnv_sqe sqe = gnv_piece_command(&request->file->map, port->queue, piece,
					       gnv_command_slot(command), iova);

	sqe.opcode = opcode;
	gnv_group_submit(group, port, &sqe);
}

/* The front of the request that the command covers: nothing, for no command. */
GNV_INLINE struct gnv_job gnv_command_job(const struct gnv_port *port, uint32_t command,
					  const struct gnv_request *request)
{
	struct gnv_job job = { request->file, request->buf,       request->buf,
			       NULL,          request->off_bytes, 0 };

	if (command)
		job.len_bytes = gnv_request_front(request, gnv_command_blocks(command));
	if (command && !(command & GNV_COMMAND_IN_PLACE))
		job.blocks = gnv_command_staging(port, command).ptr;
	return job;
}

/* Counts the bytes that the group's lanes have moved, and returns them in the leader. */
GNV_INLINE uint32_t gnv_group_count_bytes(uint32_t group, struct gnv_port *port, uint32_t command,
					  uint32_t len_bytes)
{
	uint32_t all = gnv_group_sum(group, len_bytes);
	uint32_t in_place = gnv_group_sum(group, command & GNV_COMMAND_IN_PLACE ? len_bytes : 0);

	if (gnv_group_rank(group))
		return 0;
	gnv_count(port, GNV_BYTES_IN_PLACE, in_place);
	gnv_count(port, GNV_BYTES_STAGED, all - in_place);
	return all;
}

/* Frees what the lanes' commands held, which have completed. A lane may pass 0. */
GNV_INLINE void gnv_group_release(uint32_t group, struct gnv_port *port, uint32_t command)
{
	uint32_t nslots = gnv_popcount(gnv_group_ballot(group, command != 0));
	uint32_t word = gnv_command_slot(command) / 32;
	uint32_t neighbours = gnv_group_match(group, word);
	uint32_t bits = gnv_group_sum(neighbours, command ? 1U << command % 32 : 0);

	if (gnv_command_buffer(command) != GNV_NONE)
		gnv_buffer_put(port->queue, gnv_command_buffer(command));
	gnv_group_sync(group); /* the lanes' use of their slots before one frees them */
	if (bits && !gnv_group_rank(neighbours))
		gnv_slots_free(port->queue, word, bits);
	gnv_group_sync(group); /* all of the group's slots come back at once, for a whole warp */
	if (nslots && !gnv_group_rank(group))
		gnv_slots_announce(port->queue, nslots);
}

#endif
