/* Writing: rounds in which the lanes of a warp write a run of whole blocks each.
 *
 * A block is locked from before its checksum is taken until its command has completed, so the last
 * command and the last checksum are the same writer's. Nobody waits for a lock while holding a lock
 * or a slot: a lane that finds its block taken sits the round out. */
#ifndef GPUNVME_WRITE_H
#define GPUNVME_WRITE_H

#include "grant.h"

GNV_INLINE uint32_t gnv_write_check(const struct gnv_file_state *file, uint64_t len_bytes,
				    int64_t off_bytes)
{
	uint64_t from = (uint64_t)off_bytes, to = from + len_bytes;
	const struct gnv_span *span;

	if (file->write_fault || !len_bytes)
		return file->write_fault;
	span = &file->writes->span;
	if (from < span->off_bytes || from > span->end_bytes || len_bytes > span->end_bytes - from)
		return GNV_FAULT_OUTSIDE;
	if ((from % GNV_BLOCK_BYTES && from != span->off_bytes) ||
	    (to % GNV_BLOCK_BYTES && to != span->end_bytes))
		return GNV_FAULT_RAGGED;
	return gnv_cipher_fault(file);
}

/* Makes a request, or an empty one and a fault. */
GNV_INLINE uint32_t gnv_write_begin(const struct gnv_file_state *file, const void *src,
				    uint64_t len_bytes, int64_t off_bytes,
				    struct gnv_request *request)
{
	uint32_t fault = gnv_write_check(file, len_bytes, off_bytes);

	*request = { file, (uint8_t *)src, (uint64_t)off_bytes, fault ? 0 : len_bytes, 0 };
	return fault;
}

/* Keeps an edge for the host, which merges it with the bytes beside it. */
GNV_INLINE void gnv_write_edge(const struct gnv_file_state *file, enum gnv_edge edge,
			       const uint8_t *src, uint32_t len_bytes)
{
	if (!len_bytes)
		return;
	for (uint32_t i = 0; i < len_bytes; i++)
		file->writes->edges[edge * GNV_BLOCK_BYTES + i] = src[i];
	gnv_store_relaxed(&file->writes->edges_written[edge], 1);
	gnv_count(file->view->ports, GNV_BYTES_STAGED, len_bytes);
	gnv_count(file->view->ports, GNV_BYTES_WRITTEN, len_bytes);
}

/* Keeps the ragged edges for the host, and cuts the request down to its whole blocks. */
GNV_INLINE void gnv_write_edges(struct gnv_request *request)
{
	uint32_t head = request->off_bytes % GNV_BLOCK_BYTES ? gnv_request_front(request, 1) : 0;
	uint32_t tail = (uint32_t)((request->len_bytes - head) % GNV_BLOCK_BYTES);

	gnv_write_edge(request->file, GNV_EDGE_HEAD, request->buf, head);
	gnv_request_advance(request, head);
	request->len_bytes -= tail;
	gnv_write_edge(request->file, GNV_EDGE_TAIL, request->buf + request->len_bytes, tail);
}

/* The bits of `nblocks` from `index` on, as far as they are in one word. */
GNV_INLINE uint32_t gnv_block_bits(uint64_t index, uint32_t nblocks)
{
	return (uint32_t)(((UINT64_C(1) << gnv_min(nblocks, 32)) - 1) << index % 32);
}

/* Locks the blocks from `index` up to the first that is taken. Returns how many that is. */
GNV_INLINE uint32_t gnv_blocks_lock(const struct gnv_writes *writes, uint64_t index,
				    uint32_t nblocks)
{
	uint32_t nlocked = 0, taken;

	do {
		uint32_t *word = &writes->locked[(index + nlocked) / 32];
		uint32_t want = gnv_block_bits(index + nlocked, nblocks - nlocked), kept;

		taken = gnv_atomic_or(word, want) & want;
		kept = want & (gnv_lowest_bit(taken) - 1);
		if (want & ~taken & ~kept)
			gnv_atomic_and(word, ~(want & ~taken & ~kept));
		nlocked += gnv_popcount(kept);
	} while (!taken && nlocked < nblocks);
	/* The bits before the checksums and the command; pairs with the unlock. */
	gnv_fence_acq_rel();
	return nlocked;
}

/* Unlocks `nlocked` blocks, and notes that the first `nwritten` of them have been written. */
GNV_INLINE void gnv_blocks_unlock(const struct gnv_writes *writes, uint64_t index, uint32_t nlocked,
				  uint32_t nwritten)
{
	/* The checksums and the completion before the bits; pairs with the lock. */
	gnv_fence_acq_rel();
	GNV_ROLLED
	for (uint32_t n = 0, bits; n < nlocked; n += gnv_popcount(bits)) {
		bits = gnv_block_bits(index + n, nlocked - n);
		if (n < nwritten)
			gnv_atomic_or(&writes->written[(index + n) / 32],
				      gnv_block_bits(index + n, nwritten - n));
		gnv_atomic_and(&writes->locked[(index + n) / 32], ~bits);
	}
}

/* Runs each lane's command, if it has one, whose blocks are staged. Returns its fault, or
 * GNV_AGAIN. */
GNV_INLINE uint32_t gnv_write_execute(const struct gnv_round *round, uint32_t command,
				      struct gnv_request *request, const struct gnv_piece *piece)
{
	uint32_t status, fault = 0, len_bytes = gnv_command_blocks(command) * GNV_BLOCK_BYTES;

	gnv_command_submit(round, command, GNV_OP_WRITE, true, request, piece);
	status = gnv_round_wait(round, command != 0, gnv_command_slot(command), gnv_now_ticks());
	if (command && !status) {
		fault = GNV_FAULT_TIMEOUT;
	} else if (command && status != GNV_DONE) {
		fault = (status & GNV_STATUS_MASK) == GNV_STATUS_NO_SPACE ? GNV_FAULT_NO_SPACE
									  : GNV_FAULT_WRITE;
		fault = gnv_request_judge(request, round->port,
					  gnv_fault_with_status(fault, status));
	}
	gnv_count(round->port, GNV_BYTES_WRITTEN,
		  gnv_round_count_bytes(round, command, fault ? 0 : len_bytes));
	gnv_round_count(round, GNV_ERRORS, status && fault && !(fault & GNV_AGAIN));
	gnv_round_release(round, status ? command : 0);
	return fault;
}

GNV_INLINE uint64_t gnv_write_index(const struct gnv_request *request)
{
	return request->off_bytes / GNV_BLOCK_BYTES - request->file->writes->span.first_block;
}

/* A lane that gets no lock, no slot or no buffer tries in the next round. */
GNV_INLINE uint32_t gnv_write_round(const struct gnv_round *round, bool together,
				    struct gnv_request *request, struct gnv_piece *piece)
{
	uint32_t nlocked = 0, fault = 0, command, nwritten;

	if (round->port)
		nlocked = gnv_blocks_lock(request->file->writes, gnv_write_index(request),
					  piece->nblocks);
	if (!gnv_group_ballot(round->group, nlocked != 0))
		__nanosleep(GNV_NAP_COMMAND_NS);
	gnv_piece_trim(piece, nlocked);
	command = gnv_round_grant(round, nlocked != 0, request->file->view, piece, &fault);
	gnv_group_stage(round->group, together, GNV_STAGE_WRITE,
			gnv_command_job(round->port, command, request));
	fault |= gnv_write_execute(round, command, request, piece);
	nwritten = fault ? 0 : gnv_command_blocks(command);
	if (nlocked)
		gnv_blocks_unlock(request->file->writes, gnv_write_index(request), nlocked,
				  nwritten);
	gnv_request_advance(request, (uint64_t)nwritten * GNV_BLOCK_BYTES);
	return gnv_request_pause(request, fault);
}

/* Writes each lane's request, and returns its fault. It is left empty, after its whole blocks. */
GNV_INLINE uint32_t gnv_write_request(uint32_t warp, bool together, struct gnv_request *request)
{
	uint32_t fault = gnv_request_check(request, 0);

	gnv_keep_in_memory(request);
	gnv_write_edges(request);
	for (;;) {
		struct gnv_piece piece = { 0, 0, 0, 0, 0, 0, GNV_PIECE_HOLE };
		struct gnv_port *port;
		struct gnv_round round = { NULL, 0, 0 };

		gnv_keep_in_memory(&piece);
		gnv_keep_in_memory(&round);
		fault = gnv_request_check(request, fault);
		port = request->len_bytes ? gnv_request_plan(request, &piece) : NULL;
		if (request->len_bytes && !port)
			fault = GNV_FAULT_WRITE; /* the lease has no place for the block */
		if (!gnv_round_form(&warp, together, port, &round))
			return fault;
		fault |= gnv_write_round(&round, together, request, &piece);
	}
}

#endif
