/* Turns segments into read commands. */
#include "gpu/host/reader.h"

/* Moves on to the next segment that has bytes to read. Returns false if there is none. */
static bool find_work(struct reader *reader)
{
	struct host_call *call = &reader->call;

	while (!call->segment || !call->feed.left_bytes || call->segment->result < 0) {
		struct host_segment *segment;

		if (call->segment)
			reader_release(reader, call->segment);
		call->segment = NULL;
		segment = reader->supply->next(reader->supply);
		if (!segment)
			return false;
		segment->result = (ssize_t)gnv_map_clamp(&segment->lease->map, segment->off_bytes,
							 segment->len_bytes);
		segment->nholds = 1;
		host_turn_to(call, segment, 0, (size_t)segment->result);
	}
	return true;
}

static int fill_hole(struct host_call *call, uint64_t len_bytes)
{
	struct feed *feed = &call->feed;
	int err = 0;

	if (feed->target.context)
		err = CUDA(cuMemsetD8Async, (uintptr_t)feed->ptr, 0, len_bytes, call->visit.stream)
			      ?: CUDA(cuStreamSynchronize, call->visit.stream);
	else
		memset(feed->ptr, 0, len_bytes);
	call->off_bytes += len_bytes;
	feed_skip(feed, len_bytes);
	return err;
}

static int change_context(struct reader *reader)
{
	if (reader->call.ncommands)
		return -EAGAIN;
	reader_run_passes(reader);
	return host_visit(&reader->call);
}

/* Starts the front of the feed. Returns 0, -EAGAIN if it must wait, or its segment's failure. */
static int issue_piece(struct reader *reader)
{
	struct host_call *call = &reader->call;
	struct lease *lease = call->segment->lease;
	struct feed *feed = &call->feed;
	uint64_t len_bytes = feed->len_bytes, iova = 0;
	struct host_command *command;
	struct gnv_piece piece;
	bool has_kernels;
	int err = feed_identify(feed);

	if (!err && feed->target.context && feed->target.context != call->context)
		err = change_context(reader);
	if (err)
		return err;
	has_kernels = feed->target.context && host_has_kernels(call);
	if (!feed->target.context || has_kernels) /* the CPU can check only what it can see */
		iova = gnv_region_iova(&feed->target.region, 1, (uintptr_t)feed->ptr, &len_bytes);
	piece = gnv_piece_plan(&call->map, call->off_bytes, len_bytes, iova);
	if (piece.kind == GNV_PIECE_HOLE)
		return fill_hole(call, piece.len_bytes);
	err = lease->load_crcs ? lease->load_crcs(lease, piece.first_crc, piece.nblocks) : 0;
	command = err ? NULL : host_take(call, &piece, iova);
	if (!command)
		return err ?: -EAGAIN;
	command->by_kernel = has_kernels && lease->key;
	call->segment->nholds++;
	feed_skip(feed, command->piece.len_bytes);
	return 0;
}

static bool issue(struct host_call *call)
{
	struct reader *reader = container_of(call, struct reader, call);
	unsigned before = call->ncommands;
	bool more;

	while ((more = find_work(reader)) && call->ncommands < call->terms->depth) {
		int err = issue_piece(reader);

		if (err == -EAGAIN)
			break;
		if (err)
			reader_fail(reader, call->segment, err);
	}
	host_send(call, before);
	call->alarm = more ? NULL : reader->supply->alarm;
	return more;
}

/* The slots and their staging stay taken until the channel is deleted. The caller's memory cannot
 * be held like that, so a command that names it must be made harmless now. */
static void abandon(struct reader *reader, int err)
{
	struct host_call *call = &reader->call;
	bool names_callers_memory = false;

	for (unsigned i = 0; i < call->ncommands; i++) {
		names_callers_memory |= call->commands[i].piece.kind == GNV_PIECE_IN_PLACE;
		reader_fail(reader, call->commands[i].segment, err);
		reader_release(reader, call->commands[i].segment);
	}
	if (call->segment) {
		reader_fail(reader, call->segment, err);
		reader_release(reader, call->segment);
	}
	if (names_callers_memory)
		channel_stop(call->channel);
	reader_run_passes(reader);
	reader_settle(reader);
}

int host_read_from(const struct host_terms *terms, const struct host_keys *keys,
		   struct host_supply *supply)
{
	static const struct host_steps steps = { issue, reader_deliver };
	struct reader reader;
	int err = host_begin(&reader.call, terms, keys, GNV_OP_READ);

	if (err)
		return err;
	reader.supply = supply;
	reader.has_ended = false;
	err = host_run(&reader.call, &steps);
	if (err)
		abandon(&reader, err);
	host_end(&reader.call);
	return err;
}

struct list {
	struct host_supply supply;
	struct host_segment *next, *end;
};

static struct host_segment *next_in_list(struct host_supply *supply)
{
	struct list *list = container_of(supply, struct list, supply);

	while (list->next < list->end)
		if (list->next++->result == HOST_PENDING)
			return list->next - 1;
	return NULL;
}

/* The leases outlast a reset of the SSD, so another try reads the same version of each file. */
void host_read(const struct host_terms *terms, struct host_segment *segments, size_t count)
{
	struct host_keys keys;
	uint64_t total_bytes = 0;
	int ntries = 0, err;

	for (size_t i = 0; i < count; i++)
		total_bytes += segments[i].len_bytes;
	host_keys_load(terms, segments, count, &keys);
	do {
		struct list list = { { .next = next_in_list, .total_bytes = total_bytes },
				     segments,
				     segments + count };

		segments_change(segments, ntries ? count : 0, -ECONNRESET, HOST_PENDING);
		err = host_read_from(terms, &keys, &list.supply);
	} while (err == -ECONNRESET && ++ntries < HOST_MAX_TRIES);
	if (err == -ECONNRESET)
		segments_change(segments, count, err, -EIO);
	if (err)
		segments_change(segments, count, HOST_PENDING, err == -ECONNRESET ? -EIO : err);
	host_keys_drop(&keys);
}
