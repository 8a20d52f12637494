/* Checks the read commands that have completed, and gets their bytes to the caller. */
#include <inttypes.h>
#include <nvme/types.h>

#include "gpu/error.h"
#include "gpu/host/reader.h"
#include "gpu/host/uncached_copy.h"

/* What is copied between two refills of the window, so that the device stays busy meanwhile. */
#define BATCH_BYTES MIB
#define BATCH_COPIES 8U
#define UNCACHED_BYTES (8 * MIB)          /* a read this long would not stay in the cache anyway */
#define UNCACHED_SEGMENT_BYTES (64 * KIB) /* each such copy ends with a fence */

void reader_fail(struct reader *reader, struct host_segment *segment, int err)
{
	if (segment->result >= 0 && reader->supply->failed)
		reader->supply->failed(reader->supply, err);
	segment_fail(segment, err);
}

void reader_release(struct reader *reader, struct host_segment *segment)
{
	if (--segment->nholds || !reader->supply->ended)
		return;
	reader->supply->ended(reader->supply, segment);
	reader->has_ended = true;
}

void reader_settle(struct reader *reader)
{
	if (!reader->has_ended)
		return;
	tally_settle(&reader->call.tally);
	reader->supply->settle(reader->supply);
	reader->has_ended = false;
}

static int bad_checksum(uint64_t len_bytes, uint64_t off_bytes)
{
	return fail(-EIO,
		    "wrong checksum within the %" PRIu64 " bytes at %" PRIu64
		    "; check the volume with `fsck.gpunvme --data`",
		    len_bytes, off_bytes);
}

void reader_run_passes(struct reader *reader)
{
	struct host_call *call = &reader->call;
	struct passes *passes = call->passes;
	int err;

	if (!passes || !passes->count)
		return;
	err = passes_run(passes, call->visit.stream, false);
	for (const struct pass *pass = passes->list; pass < passes->list + passes->count; pass++) {
		if (err || pass->differs) {
			reader_fail(reader, pass->segment,
				    err ?: bad_checksum(pass->len_bytes, pass->off_bytes));
			tally_turn_to(&call->tally, pass->segment);
			tally_add(&call->tally, pass->member, GNV_ERRORS, 1);
		}
		reader_release(reader, pass->segment);
	}
	passes->count = passes->nblocks = 0;
}

static int check_status(const struct host_call *call, const struct host_command *command)
{
	uint32_t status = host_status(command);

	if (!status)
		return 0;
	if (status == (NVME_SCT_MEDIA << 8 | NVME_SC_GUARD_CHECK))
		return bad_checksum(command->piece.len_bytes, command->off_bytes);
	if (status == NVME_SC_LBA_RANGE && call->terms->session->path == PATH_LOCAL)
		return fail(-ESTALE, "the file is shorter than its size says");
	if (status == NVME_SC_DATA_XFER_ERROR && call->terms->session->path == PATH_LOCAL)
		return fail(-EFAULT, "the buffer is not memory that can be written");
	return fail(-EIO,
		    "the read of %" PRIu64 " bytes at %" PRIu64 " failed with NVMe status %#x",
		    command->piece.len_bytes, command->off_bytes, status);
}

static bool bypasses_cache(const struct reader *reader, const struct host_segment *segment)
{
	return segment->len_bytes >= UNCACHED_SEGMENT_BYTES &&
	       MAX(segment->len_bytes, reader->supply->total_bytes) >= UNCACHED_BYTES;
}

static int copy_out(struct reader *reader, const struct host_command *command)
{
	struct host_call *call = &reader->call;
	const uint8_t *src = host_staging(command) + command->piece.skip_bytes;
	uint64_t len_bytes = command->piece.len_bytes;
	int err = 0;

	if (command->on_device) {
		call->visit.pending = true;
		err = CUDA(cuMemcpyHtoDAsync_v2, (uintptr_t)command->ptr, src, len_bytes,
			   call->visit.stream);
	} else if (bypasses_cache(reader, command->segment)) {
		uncached_copy(command->ptr, src, len_bytes);
	} else {
		memcpy(command->ptr, src, len_bytes);
	}
	return err == -EINVAL ? fail(-EFAULT, "the read runs past the end of the device buffer")
			      : err;
}

/* Leaves the checksums, and any cipher, to a kernel that finds the blocks at `blocks`. */
static void add_pass(struct reader *reader, const struct host_command *command, uint8_t *blocks)
{
	struct host_segment *segment = command->segment;
	const uint32_t *crcs = segment->lease->map.crcs;
	struct passes *passes = reader->call.passes;
	struct pass pass = host_pass_of(command);

	if (!crcs && !command->by_kernel)
		return;
	pass.expected = crcs ? crcs + command->piece.first_crc : NULL;
	segment->nholds++;
	passes_add(passes, &pass, command->by_kernel ? segment->key : NULL, command->ptr, blocks);
	if (passes_are_full(passes))
		reader_run_passes(reader);
}

/* Whole blocks are decrypted where they are wanted, which can wait for many more. Parts of blocks
 * are decrypted from their staging, so the command must be held until a kernel has run. */
static bool kernel_needs_staging(const struct host_command *command)
{
	return command->by_kernel &&
	       command->piece.len_bytes < (uint64_t)command->piece.nblocks * GNV_BLOCK_BYTES;
}

/* Does all that the CPU can, and enqueues or lists the rest. */
static int begin_delivery(struct reader *reader, const struct host_command *command)
{
	struct host_call *call = &reader->call;
	bool staged = command->piece.kind == GNV_PIECE_STAGED;
	int err = check_status(call, command);

	if (err)
		return err;
	if (kernel_needs_staging(command)) {
		add_pass(reader, command, host_staging_for_kernels(call, command));
		return 0;
	}
	if (command->by_kernel || (command->on_device && !staged)) {
		err = staged ? copy_out(reader, command) : 0;
		if (!err)
			add_pass(reader, command, command->ptr);
		return err;
	}
	if (!host_cipher_open(command->segment->lease, &command->piece, command->off_bytes,
			      staged ? host_staging(command) : command->ptr))
		return bad_checksum(command->piece.len_bytes, command->off_bytes);
	return staged ? copy_out(reader, command) : 0;
}

/* Marks the commands whose delivery it has begun, and returns whether there was one. */
static bool begin_deliveries(struct reader *reader)
{
	struct host_call *call = &reader->call;
	bool any = false, must_launch = false;
	uint64_t staged_bytes = 0;
	unsigned ncopies = 0;

	for (struct host_command *command = call->commands;
	     command < call->commands + call->ncommands && staged_bytes < BATCH_BYTES &&
	     ncopies < BATCH_COPIES;
	     command++) {
		if (!host_has_ended(call, command))
			continue;
		if (command->piece.kind == GNV_PIECE_STAGED) {
			staged_bytes += command->piece.len_bytes;
			ncopies += !command->on_device; /* copies to a GPU share one wait */
		}
		any = command->ended = true;
		must_launch |= kernel_needs_staging(command);
		command->err = begin_delivery(reader, command);
		if (command->err)
			reader_fail(reader, command->segment, command->err);
	}
	if (must_launch)
		reader_run_passes(reader);
	return any;
}

static void end_deliveries(struct reader *reader)
{
	struct host_call *call = &reader->call;
	uint64_t time_ns = now_ns();
	int err = visit_finish(&call->visit);
	unsigned nkept = 0;

	for (unsigned i = 0; i < call->ncommands; i++) {
		struct host_command *command = &call->commands[i];

		if (!command->ended) {
			if (nkept++ != i)
				call->commands[nkept - 1] = *command;
			continue;
		}
		if (err && command->on_device)
			reader_fail(reader, command->segment, command->err = err);
		host_finish(call, command, time_ns);
		reader_release(reader, command->segment);
	}
	call->ncommands = nkept;
}

/* A list that is not full waits until all has been sent, and has completed. For an eager
 * supply, half will do. */
static bool passes_are_due(const struct reader *reader)
{
	const struct host_call *call = &reader->call;
	const atomic_bool *eager = reader->supply->eager;

	return call->passes && call->passes->count && !call->segment &&
	       call->ncommands <= (eager && *eager ? call->passes->count : 0);
}

bool reader_deliver(struct host_call *call)
{
	struct reader *reader = container_of(call, struct reader, call);
	bool any = begin_deliveries(reader);

	if (any)
		end_deliveries(reader);
	if (passes_are_due(reader))
		reader_run_passes(reader);
	reader_settle(reader);
	return any;
}
