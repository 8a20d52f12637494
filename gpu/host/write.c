/* Turns a write lease's blocks into write commands. */
#include "gpu/host/write.h"

#include <inttypes.h>
#include <nvme/types.h>

#include "common/crypto/crc32c.h"
#include "gpu/error.h"
#include "gpu/host/cipher.h"

#define BATCH_BYTES MIB        /* staged between two doorbells, so that the device stays busy */
#define LARGE_BYTES (64 * KIB) /* a buffer that is worth a command of its own */

struct writer {
	struct feed *feed;
	uint32_t *crcs;
	uint64_t off_bytes; /* of the next block to send */
	uint64_t end_bytes;
	int err; /* the first */
	cuda_context pinned_for;
	bool kernels_reach_staging;
	struct host_call call;
};

/* Copies to pinned memory are the fast kind, but any memory will do for them. */
static bool can_go_in_place(struct writer *writer)
{
	cuda_context context = writer->feed->target.context;
	uint8_t *address;

	if (writer->call.job.lease->key)
		return false;
	if (context && context != writer->pinned_for) {
		writer->pinned_for = context;
		writer->kernels_reach_staging =
			!memory_kernel_address(&writer->call.channel->host_memory, &address);
	}
	return !context || writer->kernels_reach_staging;
}

/* A block that starts in one buffer and ends in another is staged, with any small ones after it. */
static struct gnv_piece plan(struct writer *writer, const uint8_t *ptr, uint64_t len_bytes,
			     uint64_t *iova)
{
	uint64_t left_bytes = writer->end_bytes - writer->off_bytes;
	struct feed *feed = writer->feed;

	*iova = can_go_in_place(writer)
			? gnv_region_iova(&feed->target.region, 1, (uintptr_t)ptr, &len_bytes)
			: 0;
	len_bytes = round_down(MIN(len_bytes, left_bytes), GNV_BLOCK_BYTES);
	if (writer->call.job.lease->key && len_bytes >= MIN(LARGE_BYTES, left_bytes)) {
		len_bytes = MIN(len_bytes, BATCH_BYTES); /* encrypted straight from this buffer */
	} else if (!*iova || !len_bytes) {
		*iova = 0;
		len_bytes =
			round_up(feed_count_small(feed, LARGE_BYTES, MIN(left_bytes, BATCH_BYTES)),
				 GNV_BLOCK_BYTES);
	}
	return gnv_piece_plan(&writer->call.map, writer->off_bytes, len_bytes, *iova);
}

static bool summed_by_gpu(const struct host_command *command)
{
	return command->on_device && command->piece.kind == GNV_PIECE_IN_PLACE;
}

/* The cipher does the staging, if all the command's bytes are among the `len_bytes` at its `ptr`.
 * If not, they are copied first, and `ptr` becomes the staging. seal_prepared() does the rest. */
static int stage_encrypted(struct writer *writer, struct host_command *command, uint64_t len_bytes)
{
	struct host_call *call = &writer->call;
	uint64_t count = command->piece.len_bytes;

	if (len_bytes < count || (command->on_device && !host_cipher_reaches(call))) {
		command->ptr = host_staging(command);
		return feed_copy(writer->feed, command->ptr, count);
	}
	feed_skip(writer->feed, count);
	if (!command->on_device)
		return 0;
	command->by_kernel = writer->feed->pending = true;
	return host_cipher_launch(call, command, CIPHER_ENCRYPT, true);
}

/* Takes a command for the next piece, and starts on its bytes. -EAGAIN if it must wait. */
static int prepare(struct writer *writer)
{
	struct feed *feed = writer->feed;
	struct host_command *command;
	struct gnv_piece piece;
	uint64_t len_bytes, iova;
	uint8_t *ptr;
	int err = feed_peek(feed, &ptr, &len_bytes);

	if (err)
		return err;
	piece = plan(writer, ptr, len_bytes, &iova);
	command = host_take(&writer->call, &piece);
	if (!command)
		return -EAGAIN;
	command->off_bytes = writer->off_bytes;
	command->ptr = ptr;
	command->iova = iova;
	command->on_device = feed->target.context;
	command->gpu = feed->target.gpu;
	writer->off_bytes += command->piece.len_bytes;
	if (writer->call.job.lease->key)
		return stage_encrypted(writer, command, len_bytes);
	if (piece.kind == GNV_PIECE_STAGED)
		return feed_copy(feed, host_staging(command), command->piece.len_bytes);
	feed_skip(feed, command->piece.len_bytes);
	if (!writer->crcs || !summed_by_gpu(command))
		return 0;
	feed->pending = true;
	return host_launch_checksums(&writer->call, command);
}

static void note_checksums(uint32_t *crcs, const struct host_command *command)
{
	const struct gnv_piece *piece = &command->piece;
	const uint8_t *data =
		piece->kind == GNV_PIECE_STAGED ? host_staging(command) : command->ptr;

	if (summed_by_gpu(command)) {
		memcpy(crcs, host_staging(command), piece->nblocks * sizeof(*crcs));
		return;
	}
	for (uint32_t i = 0; i < piece->nblocks; i++)
		crcs[i] = crc32c_block(data, i, piece->nblocks);
}

/* Does what is left of the cipher, which gives the checksums too. */
static int seal_prepared(struct writer *writer, unsigned first)
{
	struct host_call *call = &writer->call;
	int err = 0;

	for (struct host_command *command = call->commands + first;
	     command < call->commands + call->ncommands && !err; command++) {
		uint32_t *crcs = writer->crcs + command->piece.first_crc;

		if (command->by_kernel)
			memcpy(crcs, host_cipher_checksums(command),
			       command->piece.nblocks * sizeof(*crcs));
		else
			err = host_cipher_seal(call, command, command->ptr, crcs);
	}
	return err;
}

static void send_prepared(struct writer *writer, unsigned first)
{
	struct host_call *call = &writer->call;

	for (struct host_command *command = call->commands + first;
	     command < call->commands + call->ncommands; command++)
		if (writer->crcs && !call->job.lease->key)
			note_checksums(writer->crcs + command->piece.first_crc, command);
	host_send(call, first, GNV_OP_WRITE);
}

static bool has_work(const struct writer *writer)
{
	return !writer->err && writer->off_bytes < writer->end_bytes;
}

/* Returns whether it could go on. */
static bool issue_batch(struct writer *writer)
{
	struct host_call *call = &writer->call;
	uint64_t stop_bytes = MIN(writer->end_bytes, writer->off_bytes + BATCH_BYTES);
	unsigned first = call->ncommands;
	int finished, err = 0;

	while (!err && writer->off_bytes < stop_bytes)
		err = prepare(writer);
	finished = feed_finish(writer->feed);
	writer->err = err && err != -EAGAIN ? err : finished;
	if (!writer->err && call->job.lease->key)
		writer->err = seal_prepared(writer, first);
	while (writer->err && call->ncommands > first)
		host_finish(call, &call->commands[--call->ncommands], writer->err, 0);
	if (call->ncommands > first)
		send_prepared(writer, first);
	return !err;
}

static bool issue(struct host_call *call)
{
	struct writer *writer = container_of(call, struct writer, call);

	while (has_work(writer) && issue_batch(writer))
		continue;
	return has_work(writer);
}

static int explain(const struct host_call *call, const struct host_command *command,
		   uint32_t status)
{
	if (status == NVME_SC_CAP_EXCEEDED)
		return fail(-ENOSPC, "the file system that holds the file or its volume is full");
	if (status == NVME_SC_DATA_XFER_ERROR && call->channel->session->path == PATH_LOCAL)
		return fail(-EFAULT, "the buffer is not memory that can be read");
	return fail(-EIO,
		    "the write of %" PRIu64 " bytes at %" PRIu64 " failed with NVMe status %#x",
		    command->piece.len_bytes, command->off_bytes, status);
}

static bool collect(struct host_call *call)
{
	struct writer *writer = container_of(call, struct writer, call);
	unsigned nkept = 0, before = call->ncommands;

	for (unsigned i = 0; i < before; i++) {
		struct host_command *command = &call->commands[i];
		uint32_t status;

		if (!host_has_ended(call, command)) {
			call->commands[nkept++] = *command;
			continue;
		}
		status = gnv_slot_status(command->queue, command->slot) & GNV_STATUS_MASK;
		if (status && !writer->err)
			writer->err = explain(call, command, status);
		host_count(call, command->queue, GNV_BYTES_WRITTEN,
			   status ? 0 : command->piece.len_bytes);
		host_finish(call, command, status ? -EIO : 0, now_ns());
	}
	call->ncommands = nkept;
	return nkept < before;
}

static int write_with(const struct host_job *job, struct feed *feed, uint32_t *crcs,
		      struct host_key key)
{
	static const struct host_steps steps = { issue, collect };
	const struct gnv_span *span = &job->lease->span;
	struct writer writer;
	int err = host_begin(&writer.call, job);

	if (err)
		return err;
	memset(&writer, 0, offsetof(struct writer, call));
	writer.call.key = key;
	writer.call.visit = &feed->visit;
	writer.feed = feed;
	writer.crcs = crcs;
	writer.off_bytes = span->first_block * GNV_BLOCK_BYTES;
	writer.end_bytes = writer.off_bytes + span->nblocks * GNV_BLOCK_BYTES;
	err = host_run(&writer.call, &steps);
	if (err) /* or a late write could land in blocks that are another file's by then */
		channel_stop(writer.call.channel);
	host_end(&writer.call);
	return err ?: writer.err;
}

int host_write(const struct host_job *job, struct feed *feed, uint32_t *crcs)
{
	struct host_key key = { 0 };
	int err;

	for (const struct iovec *iov = feed->iov; job->lease->key && iov < feed->end; iov++)
		if (iov->iov_len && host_cipher_load(job->lease, iov->iov_base, &key))
			break;
	err = write_with(job, feed, crcs, key);
	host_cipher_drop(&key);
	return err;
}
