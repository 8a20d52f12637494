/* Takes, sends and finishes a host call's commands. */
#include "gpu/host/call.h"

#include "gpu/cuda/gpu.h"
#include "gpu/error.h"

int host_begin(struct host_call *call, const struct host_job *job)
{
	int err;

	memset(call, 0, offsetof(struct host_call, members));
	err = channel_enter_host(job->lease->session, &call->channel);
	if (err)
		return err;
	call->job = *job;
	call->map = job->lease->map;
	call->map.members = call->members;
	channel_members(call->channel, job->lease->nsid, call->members);
	return 0;
}

void host_end(struct host_call *call)
{
	channel_leave_host(call->channel);
}

/* Adds to the same word of the file's counters, the lease's and the queue's. */
static void add_to_word(const struct host_call *call, const struct gnv_queue *q, size_t off_bytes,
			uint64_t count)
{
	struct gnv_counters *all[] = { call->job.counters, call->job.lease->counters,
				       call->channel->handles[q - call->channel->queues].counters };

	for (size_t i = 0; i < ARRAY_SIZE(all) && count; i++)
		if (all[i])
			__atomic_fetch_add((unsigned long long *)((char *)all[i] + off_bytes),
					   count, __ATOMIC_RELAXED);
}

void host_count(const struct host_call *call, const struct gnv_queue *q, enum gnv_counter which,
		uint64_t count)
{
	add_to_word(call, q, offsetof(struct gnv_counters, count[which]), count);
}

/* Calls share the slots and the buffers evenly, so that none can keep another waiting for long. */
static bool has_slot_share(const struct host_call *call, const struct gnv_queue *q, unsigned ncalls)
{
	return !call->ncommands ||
	       call->ncommands * ncalls < (q->depth - 1) * call->channel->nqueues;
}

static bool has_buffer_share(const struct host_call *call, const struct gnv_queue *q,
			     unsigned ncalls)
{
	const struct channel *channel = call->channel;

	return !call->ncommands ||
	       (gnv_load_relaxed(&q->free_buffers) &&
		call->nbuffers * ncalls < channel->shape.nbuffers * channel->nqueues);
}

static struct host_command *stand_in_line(struct host_call *call, const struct gnv_queue *q,
					  enum gnv_counter what_for)
{
	host_count(call, q, what_for, !call->in_line);
	call->in_line = true;
	return NULL;
}

struct host_command *host_take(struct host_call *call, const struct gnv_piece *piece)
{
	unsigned ncalls = atomic_load_explicit(&call->channel->nusers, memory_order_relaxed);
	struct gnv_queue *q = call->members[piece->member].queues;
	struct host_command *command = &call->commands[call->ncommands];
	uint32_t word = 0, bit;

	if (call->ncommands == HOST_WINDOW)
		return NULL;
	if (piece->kind == GNV_PIECE_STAGED && piece->nblocks > GNV_SLOT_BLOCKS &&
	    !has_buffer_share(call, q, ncalls))
		return stand_in_line(call, q, GNV_BANK_WAITS);
	if (!has_slot_share(call, q, ncalls) || !gnv_slots_reserve(q, 1, 1))
		return stand_in_line(call, q, GNV_SLOT_WAITS);
	bit = gnv_slots_grab(q, &word, 1);
	*command = (struct host_command){ .piece = *piece,
					  .queue = q,
					  .slot = word * 32 + gnv_bit_index(bit) };
	command->buffer = gnv_piece_stage(q, &command->piece);
	call->nbuffers += command->buffer != GNV_NONE;
	call->ncommands++;
	call->in_line = false;
	return command;
}

static void write_entry(const struct host_call *call, const struct host_command *command,
			uint32_t position)
{
	struct gnv_queue *q = command->queue;
	uint64_t iova = command->piece.kind == GNV_PIECE_STAGED
				? gnv_staging(q, command->slot, command->buffer).iova
				: command->iova;
	struct gnv_sqe sqe = gnv_piece_command(&call->map, q, &command->piece, command->slot, iova);

	sqe.opcode = call->opcode;
	gnv_sq_write(q, position, &sqe);
}

/* Neighbours for one queue share their atomics and their fence, as a warp's commands do. */
static void submit_run(struct host_call *call, struct host_command *run, unsigned count,
		       uint64_t time_ns)
{
	uint32_t position = gnv_sq_take_positions(run->queue, count);

	for (unsigned i = 0; i < count; i++) {
		write_entry(call, &run[i], position + i);
		run[i].sent_ns = time_ns;
	}
	gnv_sq_mark_ready(run->queue, position, count);
	host_count(call, run->queue, GNV_COMMANDS, count);
}

void host_send(struct host_call *call, unsigned first, uint8_t opcode)
{
	uint64_t time_ns = now_ns();

	call->opcode = opcode;
	for (unsigned count; first < call->ncommands; first += count) {
		struct host_command *run = &call->commands[first];

		for (count = 1; first + count < call->ncommands && run[count].queue == run->queue;)
			count++;
		submit_run(call, run, count, time_ns);
	}
	host_publish(call);
}

bool host_has_ended(struct host_call *call, struct host_command *command)
{
	uint32_t status = gnv_slot_status(command->queue, command->slot), delay_ms;

	if (!status || status == GNV_DONE)
		return status;
	delay_ms = gnv_retry_delay_ms(status,
				      call->channel->session->members[command->piece.member].crdt,
				      call->job.timeout_ms, &command->retries);
	if (delay_ms == GNV_NO_RETRY)
		return true;
	gnv_store_relaxed(&command->queue->status[command->slot], 0); /* as if it were still out */
	command->resend_ns = now_ns() + delay_ms * NS_PER_MS;
	call->nresends++;
	return false;
}

/* Sends the retries that are due, and returns whether there was one. */
static bool resend(struct host_call *call)
{
	unsigned before = call->nresends;

	for (unsigned i = 0; call->nresends && i < call->ncommands; i++) {
		struct host_command *command = &call->commands[i];

		if (!command->resend_ns || now_ns() < command->resend_ns)
			continue;
		submit_run(call, command, 1, now_ns());
		command->resend_ns = 0;
		call->nresends--;
	}
	if (call->nresends == before)
		return false;
	host_publish(call);
	return true;
}

void host_finish(struct host_call *call, const struct host_command *command, int err,
		 uint64_t time_ns)
{
	const struct gnv_piece *piece = &command->piece;
	struct gnv_queue *q = command->queue;

	if (command->sent_ns) {
		add_to_word(call, q,
			    offsetof(struct gnv_counters,
				     latency[gnv_latency_bucket(time_ns - command->sent_ns)]),
			    1);
		if (err)
			host_count(call, q, GNV_ERRORS, 1);
		else
			host_count(call, q,
				   piece->kind == GNV_PIECE_STAGED ? GNV_BYTES_STAGED
								   : GNV_BYTES_IN_PLACE,
				   piece->len_bytes);
	}
	if (command->buffer != GNV_NONE) {
		gnv_buffer_put(q, command->buffer);
		call->nbuffers--;
	}
	gnv_slot_free(q, command->slot);
	gnv_slots_announce(q, 1);
}

int host_launch_checksums(struct host_call *call, const struct host_command *command)
{
	struct memory *staging = &call->channel->host_memory;
	uint8_t *crcs;
	void *args[] = { (void *)&command->ptr, &command->gpu->crc_table.ptr, &crcs };
	int err = memory_kernel_address(staging, &crcs);

	if (err)
		return err;
	crcs += host_staging(command) - staging->ptr;
	return CUDA(cuLaunchKernel, command->gpu->checksum_kernel, 1, 1, 1, command->piece.nblocks,
		    1, 1, 0, call->visit->stream, args, NULL);
}

static int give_up(struct host_call *call, int err)
{
	call->channel->failed = true;
	for (unsigned i = 0; i < call->ncommands; i++)
		host_count(call, call->commands[i].queue, GNV_ERRORS, 1);
	host_count(call, call->channel->queues, GNV_RESETS, channel_was_reset(call->channel));
	return err;
}

int host_run(struct host_call *call, const struct host_steps *steps)
{
	struct host_wait wait = { 0 };

	while (steps->issue(call) || call->ncommands) {
		unsigned nresends = call->nresends;
		int err;

		host_reap(call);
		/* A failure that will be retried is an answer too, and so starts the wait anew. */
		if (steps->collect(call) || call->nresends > nresends || resend(call)) {
			wait = (struct host_wait){ 0 };
			continue;
		}
		err = host_wait(call, &wait);
		if (err)
			return give_up(call, err);
	}
	return 0;
}
