/* Turns a call's ranges into read commands. */
#include "gpu/host/read.h"

#include "gpu/host/cipher.h"

struct reader {
	const struct host_read *read;

	/* What is left of the range that is being issued, and the one after it. */
	struct gnv_range *range;
	struct target target;
	uint64_t done_bytes;
	uint64_t left_bytes;
	size_t next;

	struct visit visit;
	bool kernels_reach_staging;
	struct host_call call;
};

static void start_range(struct reader *reader, struct gnv_range *range)
{
	const struct host_read *read = reader->read;

	reader->done_bytes = 0;
	reader->left_bytes = gnv_map_clamp(&reader->call.map, (uint64_t)range->off, range->n);
	range->result = 0;
	if (!reader->left_bytes)
		return;
	reader->target = read->target ? *read->target
				      : buffers_identify(read->job.lease->session, range->buf,
							 reader->left_bytes);
	range->result =
		target_check(&reader->target, reader->left_bytes) ?: (ssize_t)reader->left_bytes;
}

/* Moves on to the next range that has bytes to read. Returns false if there is none. */
static bool find_work(struct reader *reader)
{
	const struct host_read *read = reader->read;

	while (!reader->left_bytes || reader->range->result < 0) {
		reader->left_bytes = 0;
		if (reader->next == read->nranges)
			return false;
		reader->range = &read->ranges[reader->next++];
		if (reader->range->result == HOST_READ_PENDING)
			start_range(reader, reader->range);
	}
	return true;
}

static int enter_context(struct reader *reader, cuda_context context)
{
	uint8_t *address;
	int err = visit_begin(&reader->visit, context, reader->read->order);

	if (err)
		return err;
	/* Copies from pinned memory are the fast kind, but any memory will do for them. */
	reader->kernels_reach_staging =
		!memory_kernel_address(&reader->call.channel->host_memory, &address);
	if (reader->call.job.lease->key) /* the CPU can decrypt only what is staged */
		reader->kernels_reach_staging &= host_cipher_runs_in(&reader->call, context);
	return 0;
}

static int fill_hole(struct reader *reader, uint8_t *dst, uint64_t len_bytes)
{
	if (!reader->target.context) {
		memset(dst, 0, len_bytes);
		return 0;
	}
	return CUDA(cuMemsetD8Async, (uintptr_t)dst, 0, len_bytes, reader->visit.stream)
		       ?: CUDA(cuStreamSynchronize, reader->visit.stream);
}

/* Returns -EAGAIN if the piece must wait its turn. May shorten it. */
static int prepare(struct reader *reader, struct gnv_piece *piece, uint8_t *dst, uint64_t iova)
{
	struct lease *lease = reader->call.job.lease;
	int err = lease->load_crcs ? lease->load_crcs(lease, piece->first_crc, piece->nblocks) : 0;
	struct host_command *command = err ? NULL : host_take(&reader->call, piece);

	if (!command)
		return err ?: -EAGAIN;
	command->range = reader->range;
	command->off_bytes = (uint64_t)reader->range->off + reader->done_bytes;
	command->ptr = dst;
	command->iova = iova;
	command->on_device = reader->target.context;
	command->gpu = reader->target.gpu;
	*piece = command->piece;
	return 0;
}

/* Starts the front of the present range. Returns 0, -EAGAIN if it must wait, or its failure. */
static int issue_piece(struct reader *reader)
{
	const struct target *target = &reader->target;
	uint8_t *dst = (uint8_t *)reader->range->buf + reader->done_bytes;
	uint64_t len_bytes = reader->left_bytes, iova = 0;
	struct gnv_piece piece;
	int err = 0;

	if (target->context && target->context != reader->visit.context)
		err = reader->call.ncommands ? -EAGAIN : enter_context(reader, target->context);
	if (err)
		return err;
	if (!target->context || reader->kernels_reach_staging)
		iova = gnv_region_iova(&target->region, 1, (uintptr_t)dst, &len_bytes);
	piece = gnv_piece_plan(&reader->call.map, (uint64_t)reader->range->off + reader->done_bytes,
			       len_bytes, iova);
	err = piece.kind == GNV_PIECE_HOLE ? fill_hole(reader, dst, piece.len_bytes)
					   : prepare(reader, &piece, dst, iova);
	if (err)
		return err;
	reader->done_bytes += piece.len_bytes;
	reader->left_bytes -= piece.len_bytes;
	return 0;
}

static bool issue(struct host_call *call)
{
	struct reader *reader = container_of(call, struct reader, call);
	unsigned before = call->ncommands;

	while (call->ncommands < HOST_WINDOW && find_work(reader)) {
		int err = issue_piece(reader);

		if (err == -EAGAIN)
			break;
		if (err)
			range_fail(reader->range, err);
	}
	if (call->ncommands > before)
		host_send(call, before, GNV_OP_READ);
	return find_work(reader);
}

static void fail_pending(const struct host_read *read, size_t first, int err)
{
	for (size_t i = first; i < read->nranges; i++)
		if (read->ranges[i].result == HOST_READ_PENDING)
			read->ranges[i].result = err;
}

/* The slots and their staging stay taken until the channel is deleted. The caller's memory cannot
 * be held like that, so a command that names it must be made harmless now. */
static void abandon(struct reader *reader, int err)
{
	struct host_call *call = &reader->call;
	bool names_callers_memory = false;

	for (unsigned i = 0; i < call->ncommands; i++) {
		names_callers_memory |= call->commands[i].piece.kind == GNV_PIECE_IN_PLACE;
		range_fail(call->commands[i].range, err);
	}
	if (reader->left_bytes)
		range_fail(reader->range, err);
	fail_pending(reader->read, reader->next, err);
	if (names_callers_memory)
		channel_stop(call->channel);
}

static void read_with(struct host_read *read, struct host_key key)
{
	static const struct host_steps steps = { issue, host_deliver };
	struct reader reader;
	int err = host_begin(&reader.call, &read->job);

	if (err) {
		fail_pending(read, 0, err);
		return;
	}
	memset(&reader, 0, offsetof(struct reader, call));
	reader.read = read;
	reader.call.key = key;
	reader.call.visit = &reader.visit;
	err = host_run(&reader.call, &steps);
	if (err)
		abandon(&reader, err);
	visit_end(&reader.visit);
	host_end(&reader.call);
}

void host_read(struct host_read *read)
{
	struct host_key key = { 0 };

	for (size_t i = 0; read->job.lease->key && i < read->nranges; i++)
		if (read->ranges[i].n &&
		    host_cipher_load(read->job.lease, read->ranges[i].buf, &key))
			break;
	read_with(read, key);
	host_cipher_drop(&key);
}
