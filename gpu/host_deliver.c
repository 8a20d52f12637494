/* Checks the commands that have completed, and gets their bytes to the caller. */
#include <inttypes.h>
#include <nvme/types.h>

#include "driver/crc32c.h"
#include "gpu/error.h"
#include "gpu/gpu.h"
#include "gpu/host_reader.h"
#include "gpu/stream_copy.h"

/* Staged bytes between two refills of the window, so that the device stays busy while we copy. */
#define BATCH_BYTES MIB
#define STREAM_BYTES (8 * MIB) /* a read this long would not stay in the cache anyway */

static uint64_t file_offset(const struct host_command *command)
{
	return (uint64_t)command->range->off +
	       (uint64_t)(command->dst - (uint8_t *)command->range->buf);
}

static int bad_checksum(const struct host_command *command)
{
	return fail(-EIO,
		    "wrong checksum within the %" PRIu64 " bytes at %" PRIu64
		    "; check the volume with `fsck.gpunvme --data`",
		    command->piece.len_bytes, file_offset(command));
}

static int check_status(const struct host_reader *reader, const struct host_command *command)
{
	uint32_t status = gnv_slot_status(command->queue, command->slot) & GNV_STATUS_MASK;

	if (!status)
		return 0;
	if (status == (NVME_SCT_MEDIA << 8 | NVME_SC_GUARD_CHECK))
		return bad_checksum(command);
	if (status == NVME_SC_LBA_RANGE && reader->channel->session->path == PATH_LOCAL)
		return fail(-ESTALE, "the file is shorter than its size says");
	if (status == NVME_SC_DATA_XFER_ERROR && reader->channel->session->path == PATH_LOCAL)
		return fail(-EFAULT, "the buffer is not memory that can be written");
	return fail(-EIO,
		    "the read of %" PRIu64 " bytes at %" PRIu64 " failed with NVMe status %#x",
		    command->piece.len_bytes, file_offset(command), status);
}

static uint8_t *staging(const struct host_command *command)
{
	return gnv_staging(command->queue, command->slot, command->buffer).ptr;
}

static bool checked_by_gpu(const struct host_reader *reader, const struct host_command *command)
{
	return reader->map.crcs && command->to_device && command->piece.kind == GNV_PIECE_IN_PLACE;
}

/* The checksums go to the slot's staging, which a command in place does not use. */
static int launch_checksums(const struct host_reader *reader, const struct host_command *command)
{
	uint8_t *crcs =
		reader->staging_for_kernels + (staging(command) - reader->channel->host_memory.ptr);
	void *args[] = { (void *)&command->dst, &command->gpu->crc_table.ptr, &crcs };

	return CUDA(cuLaunchKernel, command->gpu->checksum_kernel, 1, 1, 1, command->piece.nblocks,
		    1, 1, 0, CUDA_THREAD_STREAM, args, NULL);
}

/* Does all that the CPU can, and enqueues the rest. */
static int begin_delivery(const struct host_reader *reader, const struct host_command *command)
{
	const struct gnv_piece *piece = &command->piece;
	bool staged = piece->kind == GNV_PIECE_STAGED;
	const uint8_t *data = staged ? staging(command) : command->dst;
	int err = check_status(reader, command);

	if (err)
		return err;
	if (checked_by_gpu(reader, command))
		return launch_checksums(reader, command);
	if (reader->map.crcs && crc32c_matching(data, reader->map.crcs + piece->first_crc,
						piece->nblocks) < piece->nblocks)
		return bad_checksum(command);
	if (staged && !command->to_device && command->range->n >= STREAM_BYTES)
		stream_copy(command->dst, data + piece->skip_bytes, piece->len_bytes);
	else if (staged && !command->to_device)
		memcpy(command->dst, data + piece->skip_bytes, piece->len_bytes);
	else if (staged)
		err = CUDA(cuMemcpyHtoDAsync_v2, (uintptr_t)command->dst, data + piece->skip_bytes,
			   piece->len_bytes, CUDA_THREAD_STREAM);
	return err == -EINVAL ? fail(-EFAULT, "the read runs past the end of the device buffer")
			      : err;
}

static void end_delivery(struct host_reader *reader, const struct host_command *command, int err)
{
	const struct gnv_piece *piece = &command->piece;

	if (!err && checked_by_gpu(reader, command) &&
	    memcmp(staging(command), reader->map.crcs + piece->first_crc,
		   piece->nblocks * sizeof(uint32_t)) != 0)
		err = bad_checksum(command);
	if (err)
		range_fail(command->range, err);
	else
		stats_add(reader->call->counters,
			  piece->kind == GNV_PIECE_STAGED ? GNV_BYTES_STAGED : GNV_BYTES_IN_PLACE,
			  piece->len_bytes);
	if (command->buffer != GNV_NONE) {
		gnv_buffer_put(command->queue, command->buffer);
		reader->nbuffers--;
	}
	gnv_slot_free(command->queue, command->slot);
	gnv_slots_announce(command->queue, 1);
}

bool host_deliver(struct host_reader *reader)
{
	struct host_command enqueued[HOST_WINDOW];
	unsigned nenqueued = 0, nkept = 0, before = reader->ncommands;
	uint64_t staged_bytes = 0;
	int err;

	for (unsigned i = 0; i < before; i++) {
		const struct host_command *command = &reader->commands[i];

		if (staged_bytes >= BATCH_BYTES ||
		    !gnv_slot_status(command->queue, command->slot)) {
			if (nkept++ != i)
				reader->commands[nkept - 1] = *command;
			continue;
		}
		if (command->piece.kind == GNV_PIECE_STAGED)
			staged_bytes += command->piece.len_bytes;
		err = begin_delivery(reader, command);
		if (err || !command->to_device)
			end_delivery(reader, command, err);
		else
			enqueued[nenqueued++] = *command;
	}
	reader->ncommands = nkept;
	err = nenqueued ? CUDA(cuStreamSynchronize, CUDA_THREAD_STREAM) : 0;
	for (unsigned i = 0; i < nenqueued; i++)
		end_delivery(reader, &enqueued[i], err);
	return nkept < before;
}
