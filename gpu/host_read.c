/* Keeps a window of commands in flight over a call's ranges. */
#include "gpu/error.h"
#include "gpu/host_reader.h"

/* Moves on to the next range that has bytes to read. Returns false if there is none. */
static bool find_work(struct host_reader *reader)
{
	struct host_read *call = reader->call;

	while (!reader->left_bytes || reader->range->result < 0) {
		struct gnv_range *range;

		reader->left_bytes = 0;
		if (reader->next == call->nranges)
			return false;
		range = reader->range = &call->ranges[reader->next++];
		if (range->result != HOST_READ_PENDING)
			continue;
		reader->done_bytes = 0;
		reader->left_bytes = gnv_map_clamp(&reader->map, (uint64_t)range->off, range->n);
		range->result = (ssize_t)reader->left_bytes;
		if (reader->left_bytes)
			reader->target =
				call->target ? *call->target
					     : buffers_identify(call->lease->session, range->buf);
	}
	return true;
}

static void leave_context(struct host_reader *reader)
{
	if (reader->context)
		cuda_leave();
	reader->context = NULL;
}

static int enter_context(struct host_reader *reader, cuda_context context)
{
	int err;

	leave_context(reader);
	err = cuda_enter(context);
	if (err)
		return err;
	reader->context = context;
	/* Copies from pinned memory are the fast kind, but any memory will do for them. */
	if (memory_kernel_address(&reader->channel->host_memory, &reader->staging_for_kernels))
		reader->staging_for_kernels = NULL;
	/* An earlier fill must not overtake us. The legacy stream waits for every blocking one. */
	return reader->call->target ? 0 : CUDA(cuStreamSynchronize, CUDA_LEGACY_STREAM);
}

static int fill_hole(struct host_reader *reader, uint8_t *dst, uint64_t len_bytes)
{
	if (!reader->target.context) {
		memset(dst, 0, len_bytes);
		return 0;
	}
	return CUDA(cuMemsetD8Async, (uintptr_t)dst, 0, len_bytes, CUDA_THREAD_STREAM)
		       ?: CUDA(cuStreamSynchronize, CUDA_THREAD_STREAM);
}

/* Calls share the slots and the buffers evenly, so that none can keep another waiting for long. */
static bool within_share(const struct host_reader *reader, const struct gnv_queue *q,
			 const struct gnv_piece *piece)
{
	const struct channel *channel = reader->channel;
	unsigned ncalls = atomic_load_explicit(&channel->nusers, memory_order_relaxed);

	if (!reader->ncommands)
		return true;
	if (reader->ncommands == HOST_WINDOW ||
	    reader->ncommands * ncalls >= (q->depth - 1) * channel->nqueues)
		return false;
	return piece->kind != GNV_PIECE_STAGED || piece->nblocks <= GNV_SLOT_BLOCKS ||
	       (gnv_load_relaxed(&q->free_buffers) &&
		reader->nbuffers * ncalls < channel->shape.nbuffers * channel->nqueues);
}

/* Returns false if the piece must wait its turn. May shorten it. */
static bool submit(struct host_reader *reader, struct gnv_piece *piece, uint8_t *dst, uint64_t iova)
{
	struct gnv_queue *q = reader->members[piece->member].queues;
	uint32_t word = 0, bit, slot, buffer, ticket;
	struct gnv_sqe sqe;

	if (!within_share(reader, q, piece) || !gnv_slots_reserve(q, 1, 1))
		return false;
	bit = gnv_slots_grab(q, &word, 1);
	slot = word * 32 + gnv_bit_index(bit);
	buffer = gnv_piece_stage(q, piece);
	if (piece->kind == GNV_PIECE_STAGED)
		iova = gnv_staging(q, slot, buffer).iova;
	sqe = gnv_piece_command(&reader->map, q, piece, slot, iova);
	ticket = gnv_sq_take_tickets(q, 1);
	gnv_sq_write(q, ticket, &sqe);
	gnv_sq_mark_ready(q, ticket, 1);

	reader->commands[reader->ncommands++] = (struct host_command){
		reader->range,      dst, *piece, q, slot, buffer, reader->target.context,
		reader->target.gpu,
	};
	reader->nbuffers += buffer != GNV_NONE;
	stats_add(reader->call->counters, GNV_COMMANDS, 1);
	return true;
}

/* Starts the front of the present range. Returns 0, -EAGAIN if it must wait, or its failure. */
static int issue_piece(struct host_reader *reader)
{
	const struct target *target = &reader->target;
	struct lease *lease = reader->call->lease;
	uint8_t *dst = (uint8_t *)reader->range->buf + reader->done_bytes;
	uint64_t len_bytes = reader->left_bytes, iova = 0;
	struct gnv_piece piece;
	int err = 0;

	if (target->unreachable)
		return fail(-EIO,
			    "the buffer is not host memory, and CUDA has failed in this process");
	if (target->context && target->context != reader->context)
		err = reader->ncommands ? -EAGAIN : enter_context(reader, target->context);
	if (err)
		return err;
	if (!target->context || reader->staging_for_kernels)
		iova = gnv_region_iova(&target->region, 1, (uintptr_t)dst, &len_bytes);
	piece = gnv_piece_plan(&reader->map, (uint64_t)reader->range->off + reader->done_bytes,
			       len_bytes, iova);
	if (piece.kind == GNV_PIECE_HOLE) {
		err = fill_hole(reader, dst, piece.len_bytes);
	} else {
		err = lease->load_crcs ? lease->load_crcs(lease, piece.first_crc, piece.nblocks)
				       : 0;
		if (!err && !submit(reader, &piece, dst, iova))
			return -EAGAIN;
	}
	reader->done_bytes += piece.len_bytes;
	reader->left_bytes -= piece.len_bytes;
	return err;
}

static void issue(struct host_reader *reader)
{
	unsigned before = reader->ncommands;

	while (reader->ncommands < HOST_WINDOW && find_work(reader)) {
		int err = issue_piece(reader);

		if (err == -EAGAIN)
			break;
		if (err)
			range_fail(reader->range, err);
	}
	if (reader->ncommands > before)
		host_publish(reader);
}

static void fail_pending(struct host_read *call, size_t first, int err)
{
	for (size_t i = first; i < call->nranges; i++)
		if (call->ranges[i].result == HOST_READ_PENDING)
			call->ranges[i].result = err;
}

/* The slots and their staging stay taken until the channel is deleted. The caller's memory cannot
 * be held like that, so a command that names it must be made harmless now. */
static void give_up(struct host_reader *reader, int err)
{
	bool names_callers_memory = false;

	reader->channel->failed = true;
	for (unsigned i = 0; i < reader->ncommands; i++) {
		names_callers_memory |= reader->commands[i].piece.kind == GNV_PIECE_IN_PLACE;
		range_fail(reader->commands[i].range, err);
	}
	if (reader->left_bytes)
		range_fail(reader->range, err);
	fail_pending(reader->call, reader->next, err);
	if (names_callers_memory)
		channel_stop(reader->channel);
}

static void run(struct host_reader *reader)
{
	struct host_wait wait = { 0 };

	for (issue(reader); reader->ncommands || find_work(reader); issue(reader)) {
		int err;

		host_reap(reader);
		if (host_deliver(reader)) {
			wait = (struct host_wait){ 0 };
			continue;
		}
		err = host_wait(reader, &wait);
		if (err) {
			give_up(reader, err);
			return;
		}
	}
}

void host_read(struct host_read *call)
{
	struct host_reader reader;
	int err;

	memset(&reader, 0, offsetof(struct host_reader, members));
	err = channel_enter_host(call->lease->session, &reader.channel);
	if (err) {
		fail_pending(call, 0, err);
		return;
	}
	reader.call = call;
	reader.map = call->lease->map;
	reader.map.members = reader.members;
	channel_members(reader.channel, call->lease->nsid, reader.members);
	run(&reader);
	leave_context(&reader);
	channel_leave_host(reader.channel);
}
