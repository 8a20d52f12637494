/* Takes, sends and finishes a host call's commands. */
#include "gpu/host/call.h"

#include <stdlib.h>

#include "gpu/error.h"

/* So short a piece is split among slots, which have staging of their own, if no buffer is free. */
#define SPLIT_BLOCKS (4 * GNV_SLOT_BLOCKS)
#define SPARE_SLOT_EVERY 64U

int host_begin(struct host_call *call, const struct host_terms *terms, const struct host_keys *keys,
	       uint8_t opcode)
{
	size_t window_bytes = terms->depth * sizeof(*call->commands);
	void *memory =
		malloc(window_bytes + terms->session->hello.nmembers * sizeof(struct gnv_counters));
	int err;

	if (!memory)
		return fail_errno(-ENOMEM, "cannot keep track of commands");
	memset(call, 0, offsetof(struct host_call, tally));
	err = host_channel_enter(terms->session, &call->host);
	if (err) {
		free(memory);
		return err;
	}
	call->terms = terms;
	call->keys = keys;
	call->opcode = opcode;
	call->channel = call->host->channel;
	call->commands = memory;
	tally_begin(&call->tally, call->channel, (void *)((char *)memory + window_bytes));
	return 0;
}

void host_end(struct host_call *call)
{
	tally_settle(&call->tally);
	visit_end(&call->visit);
	host_channel_leave(call->host);
	free(call->commands);
}

void host_turn_to(struct host_call *call, struct host_segment *segment, size_t skip_bytes,
		  size_t len_bytes)
{
	call->segment = segment;
	call->map = segment->lease->map;
	call->map.members = call->host->members;
	call->off_bytes = segment->off_bytes + skip_bytes;
	feed_open(&call->feed, call->terms, segment, skip_bytes + len_bytes);
	feed_skip(&call->feed, skip_bytes);
}

int host_visit(struct host_call *call)
{
	int err = visit_begin(&call->visit, call->feed.target.context, call->terms->order);

	call->context = call->visit.context;
	call->passes = NULL;
	/* Copies through pinned memory are the fast kind, but any memory will do for them. */
	if (err || memory_kernel_address(&call->channel->host_memory, &call->shared))
		call->shared = NULL;
	return err;
}

bool host_has_kernels(struct host_call *call)
{
	struct gpu *gpu = call->feed.target.gpu;

	if (call->segment->lease->key)
		gpu = call->shared && host_keys_are_in(call->keys, call->visit.context)
			      ? call->keys->gpu
			      : NULL;
	if (!gpu || (!call->passes && visit_passes(&call->visit, &call->passes)))
		return false;
	call->passes->gpu = gpu;
	return true;
}

/* Calls share the slots and the buffers evenly. Each queue has `each`. */
static bool is_within_share(const struct host_call *call, unsigned nheld, unsigned each)
{
	return nheld * atomic_load_explicit(&call->host->ncalls, memory_order_relaxed) <
	       each * call->channel->nqueues;
}

/* Only a call with no command in flight queues, so no two wait for each other. A call may still be
 * held up with all that it has, by a busy GPU. So the last few slots are for calls that have none,
 * and a call that has waited long for a buffer does without. */
static bool take_slot(struct host_call *call, struct line *line, const struct gnv_queue *q)
{
	if (is_within_share(call, call->ncommands, q->depth - 1) &&
	    line_try(line, call->ncommands ? q->depth / SPARE_SLOT_EVERY : 0))
		return true;
	if (call->may_queue)
		call->err = host_wait_in_line(call, line, true);
	return call->may_queue && !call->err;
}

static bool take_buffer(struct host_call *call, struct line *line)
{
	if (is_within_share(call, call->nbuffers, call->channel->shape.nbuffers) &&
	    line_try(line, 0)) {
		call->does_without = false;
		return true;
	}
	if (!call->may_queue || call->does_without)
		return false;
	call->does_without = host_wait_in_line(call, line, false);
	return !call->does_without;
}

static struct host_command *hold_up(struct host_call *call, uint32_t member,
				    enum gnv_counter what_for)
{
	tally_add(&call->tally, member, what_for, !call->held_up);
	call->held_up = true;
	return NULL;
}

struct host_command *host_take(struct host_call *call, const struct gnv_piece *piece, uint64_t iova)
{
	struct host_queue *lines = &call->host->queues[piece->member];
	struct gnv_queue *q = &call->channel->queues[piece->member];
	struct host_command *command = &call->commands[call->ncommands];
	bool wants_buffer = piece->kind == GNV_PIECE_STAGED && piece->nblocks > GNV_SLOT_BLOCKS;
	uint32_t word = 0, bit;
	bool has_buffer;

	if (call->ncommands == call->terms->depth || call->err)
		return NULL;
	has_buffer = wants_buffer && take_buffer(call, &lines->buffers);
	if (wants_buffer && !has_buffer && piece->nblocks > SPLIT_BLOCKS && !call->does_without)
		return hold_up(call, piece->member, GNV_BANK_WAITS);
	if (!take_slot(call, &lines->slots, q)) {
		if (has_buffer)
			line_give(&lines->buffers);
		return hold_up(call, piece->member, GNV_SLOT_WAITS);
	}
	bit = gnv_slots_grab(q, &word, 1);
	*command = (struct host_command){
		.piece = *piece,
		.segment = call->segment,
		.queue = q,
		.slot = word * 32 + gnv_bit_index(bit),
		.buffer = has_buffer ? gnv_buffer_take(q) : GNV_NONE,
		.off_bytes = call->off_bytes,
		.ptr = call->feed.ptr,
		.iova = iova,
		.on_device = call->feed.target.context,
	};
	if (wants_buffer)
		gnv_piece_trim(&command->piece, has_buffer ? q->buffer_blocks : GNV_SLOT_BLOCKS);
	call->off_bytes += command->piece.len_bytes;
	call->nblocks += command->piece.nblocks;
	call->nbuffers += has_buffer;
	call->ncommands++;
	call->held_up = call->may_queue = false;
	return command;
}

static void write_entry(const struct host_call *call, const struct host_command *command,
			uint32_t position)
{
	struct gnv_queue *q = command->queue;
	uint64_t iova = command->piece.kind == GNV_PIECE_STAGED
				? gnv_staging(q, command->slot, command->buffer).iova
				: command->iova;
	/* Of the map it needs only the members, which every segment's has alike. */
	struct gnv_sqe sqe = gnv_piece_command(&call->map, q, &command->piece, command->slot, iova);

	sqe.opcode = call->opcode;
	if (!call->terms->session->hello.is_ssd)
		sqe.nsid = command->segment->lease->nsid;
	gnv_sq_write(q, position, &sqe);
}

/* Neighbours for one queue share their atomics and their fence, as a warp's commands do. Returns
 * the member's bit. */
static uint64_t submit_run(struct host_call *call, struct host_command *run, unsigned count,
			   uint64_t time_ns)
{
	uint32_t position = gnv_sq_take_positions(run->queue, count);

	for (unsigned i = 0; i < count; i++) {
		write_entry(call, &run[i], position + i);
		run[i].sent_ns = time_ns;
	}
	gnv_sq_mark_ready(run->queue, position, count);
	return UINT64_C(1) << run->piece.member;
}

void host_send(struct host_call *call, unsigned first)
{
	uint64_t time_ns, members = 0;

	if (first == call->ncommands)
		return;
	time_ns = now_ns();
	for (unsigned count; first < call->ncommands; first += count) {
		struct host_command *run = &call->commands[first];

		for (count = 1; first + count < call->ncommands && run[count].queue == run->queue;)
			count++;
		members |= submit_run(call, run, count, time_ns);
	}
	call->members |= members;
	host_publish(call, members);
}

bool host_has_ended(struct host_call *call, struct host_command *command)
{
	uint32_t status = gnv_slot_status(command->queue, command->slot), delay_ms;

	if (!status || status == GNV_DONE)
		return status;
	delay_ms = gnv_retry_delay_ms(status,
				      call->terms->session->members[command->piece.member].crdt,
				      call->terms->timeout_ms, &command->retries);
	if (delay_ms == GNV_NO_RETRY)
		return true;
	gnv_store_relaxed(&command->queue->status[command->slot], 0); /* as if it were still out */
	tally_turn_to(&call->tally, command->segment);
	tally_add(&call->tally, command->piece.member, GNV_COMMANDS, 1);
	command->resend_ns = now_ns() + delay_ms * NS_PER_MS;
	call->nresends++;
	return false;
}

/* Sends the retries that are due, and returns whether there was one. */
static bool resend(struct host_call *call)
{
	uint64_t members = 0;

	for (unsigned i = 0; call->nresends && i < call->ncommands; i++) {
		struct host_command *command = &call->commands[i];

		if (!command->resend_ns || now_ns() < command->resend_ns)
			continue;
		members |= submit_run(call, command, 1, now_ns());
		command->resend_ns = 0;
		call->nresends--;
	}
	if (members)
		host_publish(call, members);
	return members;
}

void host_finish(struct host_call *call, const struct host_command *command, uint64_t time_ns)
{
	const struct gnv_piece *piece = &command->piece;
	struct host_queue *lines = &call->host->queues[piece->member];
	uint64_t len_bytes = command->err ? 0 : piece->len_bytes;
	struct tally *tally = &call->tally;

	if (command->sent_ns) {
		tally_command(tally, command->segment, piece->member, command->sent_ns, time_ns);
		tally_add(tally, piece->member, GNV_ERRORS, command->err != 0);
		tally_add(tally, piece->member,
			  piece->kind == GNV_PIECE_STAGED ? GNV_BYTES_STAGED : GNV_BYTES_IN_PLACE,
			  len_bytes);
		if (call->opcode == GNV_OP_WRITE)
			tally_add(tally, piece->member, GNV_BYTES_WRITTEN, len_bytes);
	}
	call->nblocks -= piece->nblocks;
	gnv_slot_free(command->queue, command->slot);
	line_give(&lines->slots);
	if (command->buffer != GNV_NONE) {
		gnv_buffer_put(command->queue, command->buffer);
		line_give(&lines->buffers);
		call->nbuffers--;
	}
}

static void give_up(struct host_call *call)
{
	host_fail_channel(call);
	if (call->segment)
		tally_turn_to(&call->tally, call->segment);
	for (unsigned i = 0; i < call->ncommands; i++) {
		const struct host_command *command = &call->commands[i];

		tally_turn_to(&call->tally, command->segment);
		tally_add(&call->tally, command->piece.member, GNV_COMMANDS, 1);
		tally_add(&call->tally, command->piece.member, GNV_ERRORS, 1);
	}
	tally_add(&call->tally, 0, GNV_RESETS, channel_was_reset(call->channel));
}

int host_run(struct host_call *call, const struct host_steps *steps)
{
	struct host_wait wait = { 0 };

	while (!call->err) {
		bool more = steps->issue(call);
		unsigned nresends = call->nresends;

		call->may_queue = false;
		if (call->err)
			break;
		if (call->ncommands)
			host_reap(call, call->members);
		/* A failure that will be retried is an answer too, and so starts the wait anew. */
		if (steps->collect(call) || call->nresends > nresends || resend(call))
			wait = (struct host_wait){ 0 };
		else if (call->ncommands)
			call->err = host_wait(call, &wait);
		else if (more)
			call->may_queue = true;
		else
			return 0;
	}
	give_up(call);
	return call->err;
}
