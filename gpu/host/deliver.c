/* Checks the commands that have completed, and gets their bytes to the caller. */
#include <inttypes.h>
#include <nvme/types.h>

#include "gpu/error.h"
#include "gpu/host/cipher.h"
#include "gpu/host/read.h"
#include "gpu/host/uncached_copy.h"

/* What is copied between two refills of the window, so that the device stays busy meanwhile. */
#define BATCH_BYTES MIB
#define BATCH_COPIES 8U
#define UNCACHED_BYTES (8 * MIB) /* a read this long would not stay in the cache anyway */

static int bad_checksum(const struct host_command *command)
{
	return fail(-EIO,
		    "wrong checksum within the %" PRIu64 " bytes at %" PRIu64
		    "; check the volume with `fsck.gpunvme --data`",
		    command->piece.len_bytes, command->off_bytes);
}

static int check_status(const struct host_call *call, const struct host_command *command)
{
	uint32_t status = gnv_slot_status(command->queue, command->slot) & GNV_STATUS_MASK;

	if (!status)
		return 0;
	if (status == (NVME_SCT_MEDIA << 8 | NVME_SC_GUARD_CHECK))
		return bad_checksum(command);
	if (status == NVME_SC_LBA_RANGE && call->channel->session->path == PATH_LOCAL)
		return fail(-ESTALE, "the file is shorter than its size says");
	if (status == NVME_SC_DATA_XFER_ERROR && call->channel->session->path == PATH_LOCAL)
		return fail(-EFAULT, "the buffer is not memory that can be written");
	return fail(-EIO,
		    "the read of %" PRIu64 " bytes at %" PRIu64 " failed with NVMe status %#x",
		    command->piece.len_bytes, command->off_bytes, status);
}

static bool checked_by_gpu(const struct host_call *call, const struct host_command *command)
{
	return call->map.crcs &&
	       (command->by_kernel ||
		(command->on_device && command->piece.kind == GNV_PIECE_IN_PLACE));
}

static void copy_to_host(const struct host_command *command, const uint8_t *staging)
{
	const struct gnv_piece *piece = &command->piece;

	if (command->range->n >= UNCACHED_BYTES)
		uncached_copy(command->ptr, staging + piece->skip_bytes, piece->len_bytes);
	else
		memcpy(command->ptr, staging + piece->skip_bytes, piece->len_bytes);
}

/* Does all that the CPU can, and enqueues the rest. */
static int begin_delivery(struct host_call *call, struct host_command *command)
{
	const struct gnv_piece *piece = &command->piece;
	bool staged = piece->kind == GNV_PIECE_STAGED;
	uint8_t *data = staged ? host_staging(command) : command->ptr;
	int err = check_status(call, command);

	if (err)
		return err;
	if (call->job.lease->key && command->on_device) {
		command->by_kernel = host_cipher_reaches(call);
		if (command->by_kernel)
			return host_cipher_launch(call, command, CIPHER_DECRYPT, call->map.crcs);
		if (!staged)
			return fail(-EIO, "the GPU can no longer reach the buffer, to decrypt it");
	}
	if (checked_by_gpu(call, command))
		return host_launch_checksums(call, command);
	if (!host_cipher_open(call, command, data))
		return bad_checksum(command);
	if (staged && !command->on_device)
		copy_to_host(command, data);
	else if (staged)
		err = CUDA(cuMemcpyHtoDAsync_v2, (uintptr_t)command->ptr, data + piece->skip_bytes,
			   piece->len_bytes, call->visit->stream);
	return err == -EINVAL ? fail(-EFAULT, "the read runs past the end of the device buffer")
			      : err;
}

static void end_delivery(struct host_call *call, const struct host_command *command, int err,
			 uint64_t time_ns)
{
	const struct gnv_piece *piece = &command->piece;

	if (!err && checked_by_gpu(call, command) &&
	    memcmp(command->by_kernel ? (void *)host_cipher_checksums(command)
				      : host_staging(command),
		   call->map.crcs + piece->first_crc, piece->nblocks * sizeof(uint32_t)) != 0)
		err = bad_checksum(command);
	if (err)
		range_fail(command->range, err);
	host_finish(call, command, err, time_ns);
}

bool host_deliver(struct host_call *call)
{
	struct host_command enqueued[HOST_WINDOW];
	unsigned nenqueued = 0, nkept = 0, ncopies = 0, before = call->ncommands;
	uint64_t staged_bytes = 0, time_ns = 0;
	int err;

	for (unsigned i = 0; i < before; i++) {
		struct host_command *command = &call->commands[i];

		if (staged_bytes >= BATCH_BYTES || ncopies == BATCH_COPIES ||
		    !host_has_ended(call, command)) {
			if (nkept++ != i)
				call->commands[nkept - 1] = *command;
			continue;
		}
		if (command->piece.kind == GNV_PIECE_STAGED) {
			staged_bytes += command->piece.len_bytes;
			ncopies += !command->on_device; /* copies to a GPU share one wait */
		}
		time_ns = time_ns ?: now_ns();
		err = begin_delivery(call, command);
		if (err || !command->on_device)
			end_delivery(call, command, err, time_ns);
		else
			enqueued[nenqueued++] = *command;
	}
	call->ncommands = nkept;
	err = nenqueued ? CUDA(cuStreamSynchronize, call->visit->stream) : 0;
	for (unsigned i = 0; i < nenqueued; i++)
		end_delivery(call, &enqueued[i], err, time_ns);
	return nkept < before;
}
