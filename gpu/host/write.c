/* Turns write leases' blocks into write commands.
 *
 * A block's checksum must be that of the bytes that the device got. Staged bytes cannot change, but
 * the caller's can. So a block that is written in place is summed before its command and after it,
 * and if the sums differ its whole segment is written again, through staging. */
#include <inttypes.h>
#include <nvme/types.h>
#include <stdlib.h>

#include "common/crypto/crc32c.h"
#include "gpu/error.h"
#include "gpu/host/call.h"

#define BATCH_BYTES MIB /* copied or summed between two doorbells, so the device stays busy */
#define LARGE_BYTES (64 * KIB) /* a buffer that is worth a command of its own */

struct writer {
	struct host_segment *next, *end;
	struct host_call call;
};

/* What a segment keeps: a checksum for each whole block, its head and its tail. */
static uint32_t *crcs_of(const struct host_segment *segment)
{
	return segment->kept;
}

static uint8_t *head_of(const struct host_segment *segment)
{
	return (uint8_t *)(crcs_of(segment) + segment->lease->span.nblocks);
}

struct lease_writes host_writes_of(const struct host_segment *segment)
{
	const struct lease *lease = segment->lease;

	return (struct lease_writes){ NULL, lease->session->hello.is_ssd ? crcs_of(segment) : NULL,
				      head_of(segment), head_of(segment) + lease->span.head_bytes };
}

static uint32_t *crcs_at(const struct host_command *command)
{
	return crcs_of(command->segment) + command->off_bytes / GNV_BLOCK_BYTES -
	       command->segment->lease->span.first_block;
}

static bool is_due(const struct host_segment *segment)
{
	return segment->result == HOST_PENDING && segment->lease;
}

/* Moves on to the next segment that has blocks to write. Returns false if there is none. */
static bool find_work(struct writer *writer)
{
	struct host_call *call = &writer->call;

	while (!call->segment || !call->feed.left_bytes || call->segment->result < 0) {
		struct host_segment *segment = writer->next;

		call->segment = NULL;
		if (segment == writer->end)
			return false;
		writer->next++;
		if (!is_due(segment))
			continue;
		segment->result = (ssize_t)segment->len_bytes;
		host_turn_to(call, segment, segment->lease->span.head_bytes,
			     segment->lease->span.nblocks * GNV_BLOCK_BYTES);
	}
	return true;
}

/* Takes the sums that are listed, and compares those that are second looks. */
static void run_passes(struct host_call *call)
{
	struct passes *passes = call->passes;
	int err;

	if (!passes || !passes->count)
		return;
	err = passes_run(passes, call->visit.stream, true);
	for (const struct pass *pass = passes->list; pass < passes->list + passes->count; pass++) {
		pass->segment->changed |= pass->differs;
		if (err)
			segment_fail(pass->segment, err);
	}
	passes->count = passes->nblocks = 0;
}

static void add_pass(struct host_call *call, const struct host_command *command, uint8_t *blocks)
{
	struct pass pass = host_pass_of(command);

	if (command->sent_ns)
		pass.expected = crcs_at(command);
	else
		pass.sums = crcs_at(command);
	passes_add(call->passes, &pass, command->segment->key, command->ptr, blocks);
	if (passes_are_full(call->passes))
		run_passes(call);
}

/* A block that starts in one buffer and ends in another is staged, with any small ones after it. */
static struct gnv_piece plan(struct host_call *call, bool has_kernels, uint64_t *iova)
{
	const struct feed *feed = &call->feed;
	bool encrypts = call->segment->lease->key;
	uint64_t len_bytes = feed->len_bytes;

	*iova = !encrypts && !call->segment->changed && (!feed->target.context || has_kernels)
			? gnv_region_iova(&feed->target.region, 1, (uintptr_t)feed->ptr, &len_bytes)
			: 0;
	len_bytes = round_down(len_bytes, GNV_BLOCK_BYTES);
	if (encrypts && len_bytes >= MIN(LARGE_BYTES, feed->left_bytes)) {
		len_bytes = MIN(len_bytes, BATCH_BYTES); /* encrypted straight from this buffer */
	} else if (!*iova || !len_bytes) {
		*iova = 0;
		len_bytes =
			round_up(feed_count_small(feed, LARGE_BYTES, BATCH_BYTES), GNV_BLOCK_BYTES);
	}
	return gnv_piece_plan(&call->map, call->off_bytes, len_bytes, *iova);
}

/* Starts on a command's bytes. The cipher does the staging if they are all in one buffer that it
 * can reach. If they are copied first, `ptr` becomes the staging. seal() does the rest. */
static int stage(struct host_call *call, struct host_command *command, bool has_kernels)
{
	uint64_t len_bytes = command->piece.len_bytes;
	bool staged = command->piece.kind == GNV_PIECE_STAGED;

	if (staged && (!command->segment->lease->key || call->feed.len_bytes < len_bytes ||
		       (command->on_device && !has_kernels))) {
		command->ptr = host_staging(command);
		command->on_device = false;
		return feed_copy(&call->feed, &call->visit, command->ptr, len_bytes);
	}
	feed_skip(&call->feed, len_bytes);
	if (command->on_device)
		add_pass(call, command,
			 staged ? host_staging_for_kernels(call, command) : command->ptr);
	return 0;
}

static int change_context(struct host_call *call)
{
	if (call->ncommands)
		return -EAGAIN;
	run_passes(call);
	return host_visit(call);
}

/* Takes a command for the front of the feed. Returns 0, -EAGAIN if it must wait, or its segment's
 * failure. */
static int prepare(struct host_call *call)
{
	const struct feed *feed = &call->feed;
	struct host_command *command;
	struct gnv_piece piece;
	bool has_kernels;
	uint64_t iova;
	int err = feed_identify(&call->feed);

	if (!err && feed->target.context && feed->target.context != call->context)
		err = change_context(call);
	if (err)
		return err;
	has_kernels = feed->target.context && host_has_kernels(call);
	piece = plan(call, has_kernels, &iova);
	command = host_take(call, &piece, iova);
	return command ? stage(call, command, has_kernels) : -EAGAIN;
}

/* A software controller sums what it is sent, and on `local` nobody does. */
static bool is_summed(const struct host_call *call, const struct host_command *command)
{
	const struct session *session = call->terms->session;

	return session->hello.is_ssd ||
	       (session->path != PATH_LOCAL && command->piece.kind == GNV_PIECE_IN_PLACE);
}

/* Does the CPU's part of the cipher and the checksums. */
static int seal(const struct host_call *call, const struct host_command *command)
{
	const struct lease *lease = command->segment->lease;
	uint32_t nblocks = command->piece.nblocks, *crcs = crcs_at(command);

	if (command->on_device || !is_summed(call, command))
		return 0;
	if (lease->key)
		return host_cipher_seal(lease, command->off_bytes, host_staging(command),
					command->ptr, nblocks, crcs);
	for (uint32_t i = 0; i < nblocks; i++)
		crcs[i] = crc32c_block(command->ptr, i, nblocks);
	return 0;
}

/* Sends the commands from `first` on, but drops those whose bytes could not be had. */
static void send_prepared(struct host_call *call, unsigned first)
{
	unsigned nkept = first;
	bool needs_kernel = false;
	int err = visit_finish(&call->visit);

	for (unsigned i = first; i < call->ncommands; i++)
		needs_kernel |= call->commands[i].on_device;
	if (needs_kernel)
		run_passes(call);
	for (unsigned i = first; i < call->ncommands; i++) {
		struct host_command *command = &call->commands[i];

		if (command->segment->result >= 0)
			command->err = err ?: seal(call, command);
		if (command->err)
			segment_fail(command->segment, command->err);
		if (command->segment->result < 0)
			host_finish(call, command, 0);
		else
			call->commands[nkept++] = *command;
	}
	call->ncommands = nkept;
	host_send(call, first);
}

/* Returns whether it could go on. */
static bool issue_batch(struct writer *writer)
{
	struct host_call *call = &writer->call;
	unsigned first = call->ncommands;
	uint64_t cpu_bytes = 0;
	int err = 0;

	while (err != -EAGAIN && cpu_bytes < BATCH_BYTES && find_work(writer)) {
		err = prepare(call);
		if (!err && !call->commands[call->ncommands - 1].on_device)
			cpu_bytes += call->commands[call->ncommands - 1].piece.len_bytes;
		else if (err && err != -EAGAIN)
			segment_fail(call->segment, err);
	}
	send_prepared(call, first);
	return cpu_bytes >= BATCH_BYTES;
}

static bool issue(struct host_call *call)
{
	struct writer *writer = container_of(call, struct writer, call);

	/* Each batch may take a launch, so let there be room for a large one. */
	if (!call->passes || call->ncommands <= call->terms->depth / 2)
		while (issue_batch(writer))
			continue;
	return find_work(writer);
}

static int check_status(const struct host_call *call, const struct host_command *command)
{
	uint32_t status = host_status(command);

	if (!status)
		return 0;
	if (status == NVME_SC_CAP_EXCEEDED)
		return fail(-ENOSPC, "the file system that holds the file or its volume is full");
	if (status == NVME_SC_DATA_XFER_ERROR && call->terms->session->path == PATH_LOCAL)
		return fail(-EFAULT, "the buffer is not memory that can be read");
	return fail(-EIO,
		    "the write of %" PRIu64 " bytes at %" PRIu64 " failed with NVMe status %#x",
		    command->piece.len_bytes, command->off_bytes, status);
}

static void look_again(struct host_call *call, const struct host_command *command)
{
	uint32_t nblocks = command->piece.nblocks;

	if (command->piece.kind != GNV_PIECE_IN_PLACE || !is_summed(call, command))
		return;
	if (command->on_device)
		add_pass(call, command, command->ptr);
	else if (crc32c_matching(command->ptr, crcs_at(command), nblocks) < nblocks)
		command->segment->changed = true;
}

static bool collect(struct host_call *call)
{
	unsigned nkept = 0, before = call->ncommands;
	uint64_t time_ns = 0, summed_bytes = 0;

	for (unsigned i = 0; i < before; i++) {
		struct host_command *command = &call->commands[i];

		if (summed_bytes >= BATCH_BYTES || !host_has_ended(call, command)) {
			if (nkept++ != i)
				call->commands[nkept - 1] = *command;
			continue;
		}
		command->err = check_status(call, command);
		if (command->err)
			segment_fail(command->segment, command->err);
		time_ns = time_ns ?: now_ns();
		host_finish(call, command, time_ns);
		if (command->segment->result < 0 || command->segment->changed)
			continue;
		look_again(call, command);
		if (command->piece.kind == GNV_PIECE_IN_PLACE && !command->on_device)
			summed_bytes += command->piece.len_bytes;
	}
	call->ncommands = nkept;
	return nkept < before;
}

static void write_blocks(const struct host_terms *terms, const struct host_keys *keys,
			 struct host_segment *segments, size_t count)
{
	static const struct host_steps steps = { issue, collect };
	struct writer writer;
	struct host_call *call = &writer.call;
	int err = host_begin(call, terms, keys, GNV_OP_WRITE);

	writer.next = segments;
	writer.end = segments + count;
	if (!err) {
		err = host_run(call, &steps);
		if (err) /* or a late write could land in blocks that are another file's by then */
			channel_abandon(call->channel);
		for (unsigned i = 0; i < call->ncommands; i++)
			segment_fail(call->commands[i].segment, err);
		if (call->segment)
			segment_fail(call->segment, err);
		run_passes(call);
		host_end(call);
	}
	for (size_t i = 0; err && i < count; i++)
		if (is_due(&segments[i]))
			segments[i].result = err;
}

static int keep_ends(const struct host_terms *terms, struct host_segment *segment,
		     struct visit *visit)
{
	const struct gnv_span *span = &segment->lease->span;
	struct feed feed;
	int err;

	segment->changed = false;
	segment->key = NULL;
	segment->kept =
		malloc(span->nblocks * sizeof(uint32_t) + span->head_bytes + span->tail_bytes);
	if (!segment->kept)
		return fail_errno(-ENOMEM, "cannot hold the checksums");
	feed_open(&feed, terms, segment, segment->len_bytes);
	err = feed_copy(&feed, visit, head_of(segment), span->head_bytes);
	if (err)
		return err;
	feed_skip(&feed, span->nblocks * GNV_BLOCK_BYTES);
	return feed_copy(&feed, visit, head_of(segment) + span->head_bytes, span->tail_bytes)
		       ?: visit_finish(visit);
}

void host_write(const struct host_terms *terms, struct host_segment *segments, size_t count)
{
	struct visit visit = { 0 };
	struct host_keys keys;
	bool any = false;

	for (size_t i = 0; i < count; i++) {
		if (is_due(&segments[i]))
			segments[i].result = keep_ends(terms, &segments[i], &visit) ?: HOST_PENDING;
		any |= is_due(&segments[i]);
	}
	visit_end(&visit);
	if (!any)
		return;
	host_keys_load(terms, segments, count, &keys);
	write_blocks(terms, &keys, segments, count);
	any = false;
	for (size_t i = 0; i < count; i++) {
		if (segments[i].lease && segments[i].changed && segments[i].result >= 0) {
			segments[i].result = HOST_PENDING;
			any = true;
		}
	}
	if (any)
		write_blocks(terms, &keys, segments, count);
	host_keys_drop(&keys);
}
