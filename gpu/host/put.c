/* Writes segments of open files, a step for each file: the leases, the publish, and retries. */
#include <stdlib.h>
#include <unistd.h>

#include "gpu/host/calls.h"
#include "gpu/host/feed.h"

#define ROUND_SEGMENTS 4096U /* whole steps are done together until there are so many */
#define ROUND_BYTES GIB      /* or this much, which an overwrite needs free */

enum way {
	BY_LEASE,
	AS_BYTES,  /* which the daemon copies from the caller's one buffer */
	BY_BOUNCE, /* the same, from a copy in host memory */
};

/* Whole steps. Each array has a place for each segment. */
struct round {
	const struct host_terms *terms;
	struct host_segment *segments;
	size_t count;

	uint8_t *ways;
	struct lease_want *wants;
	struct lease_write *writes;
	uint8_t *bounce;
};

static size_t step_end(const struct host_segment *segments, size_t count, size_t first)
{
	size_t end = first + 1;

	while (end < count && segments[end].file == segments[first].file &&
	       segments[end].off_bytes >= segments[end - 1].off_bytes + segments[end - 1].len_bytes)
		end++;
	return end;
}

static bool has_failed(const struct host_segment *segment)
{
	return segment->result < 0 && segment->result != HOST_PENDING;
}

/* Gives every segment of a step its step's failure, if it has one. */
static void spread_failures(const struct round *round)
{
	struct host_segment *segments = round->segments;

	for (size_t first = 0, end; first < round->count; first = end) {
		ssize_t err = 0;

		end = step_end(segments, round->count, first);
		for (size_t i = first; i < end && !err; i++)
			err = has_failed(&segments[i]) ? segments[i].result : 0;
		for (size_t i = first; i < end && err; i++)
			segments[i].result = err;
	}
}

static bool is_worth_a_lease(const struct round *round, const struct host_segment *segment,
			     const struct target *target)
{
	if (!gnv_span_of(segment->off_bytes, segment->len_bytes).nblocks)
		return false;
	if (segment->len_bytes > LEASES_INLINE_BYTES)
		return true;
	if (round->count > 2 * ROUND_SEGMENTS) /* a process may hold only so many leases */
		return false;
	if (round->terms->session->path == PATH_LOCAL)
		return segment->len_bytes >= (size_t)getpagesize();
	return target->gpu;
}

/* Also checks every buffer, before any byte moves. */
static void choose_ways(struct round *round)
{
	for (size_t i = 0; i < round->count; i++) {
		struct host_segment *segment = &round->segments[i];
		struct target target;

		segment->result = feed_check(round->terms, segment, &target) ?: HOST_PENDING;
		if (is_worth_a_lease(round, segment, &target))
			round->ways[i] = BY_LEASE;
		else
			round->ways[i] = segment->iov || target.context ? BY_BOUNCE : AS_BYTES;
	}
}

static bool goes(const struct round *round, size_t i, enum way way)
{
	return round->segments[i].result == HOST_PENDING && round->ways[i] == way;
}

/* Rows that are scattered over a file tend to be side by side in one tensor, and then one copy
 * serves them all. Gives that tensor as a segment, or an empty one. */
static struct host_segment find_tensor(const struct round *round, size_t sum_bytes)
{
	uintptr_t start = UINTPTR_MAX, end = 0;
	struct cuda_memory memory;

	for (size_t i = 0; i < round->count; i++) {
		const struct host_segment *segment = &round->segments[i];
		uintptr_t at = (uintptr_t)segment->buf + segment->skip_bytes;

		if (!goes(round, i, BY_BOUNCE))
			continue;
		if (segment->iov)
			return (struct host_segment){ 0 };
		start = MIN(start, at);
		end = MAX(end, at + segment->len_bytes);
	}
	if (end - start > 4 * sum_bytes)
		return (struct host_segment){ 0 };
	memory = cuda_identify((void *)start, end - start);
	return (struct host_segment){
		.buf = (void *)start,
		.len_bytes = memory.context && memory.room_bytes >= end - start ? end - start : 0
	};
}

static int copy_segment(const struct round *round, const struct host_segment *segment,
			struct visit *visit, uint8_t *dst)
{
	struct feed feed;

	feed_open(&feed, round->terms, segment, segment->len_bytes);
	return feed_copy(&feed, visit, dst, segment->len_bytes);
}

/* Points each bounced segment's place in `writes` at its copy. */
static int bounce(struct round *round)
{
	struct visit visit = { 0 };
	struct host_segment tensor;
	size_t sum_bytes = 0;
	uint8_t *dst;
	int err;

	for (size_t i = 0; i < round->count; i++)
		sum_bytes += goes(round, i, BY_BOUNCE) ? round->segments[i].len_bytes : 0;
	if (!sum_bytes)
		return 0;
	tensor = find_tensor(round, sum_bytes);
	dst = round->bounce = malloc(tensor.len_bytes ?: sum_bytes);
	err = dst ? copy_segment(round, &tensor, &visit, dst) : fail_errno(-ENOMEM, "cannot write");
	for (size_t i = 0; i < round->count && !err; i++) {
		const struct host_segment *segment = &round->segments[i];

		if (!goes(round, i, BY_BOUNCE))
			continue;
		if (tensor.len_bytes)
			dst = round->bounce + segment->skip_bytes +
			      ((uint8_t *)segment->buf - (uint8_t *)tensor.buf);
		else
			err = copy_segment(round, segment, &visit, dst);
		round->writes[i].data = dst;
		dst += segment->len_bytes;
	}
	err = err ?: visit_finish(&visit);
	visit_end(&visit);
	return err;
}

static void take_leases(struct round *round)
{
	struct lease_want *want = round->wants;

	for (size_t i = 0; i < round->count; i++)
		if (goes(round, i, BY_LEASE))
			*want++ = segment_want(&round->segments[i]);
	if (want == round->wants)
		return;
	leases_take(round->terms->session, LEASE_WRITE, round->wants,
		    (size_t)(want - round->wants));
	want = round->wants;
	for (size_t i = 0; i < round->count; i++) {
		if (!goes(round, i, BY_LEASE))
			continue;
		round->segments[i].lease = want->err ? NULL : want->lease;
		round->segments[i].result = want++->err ?: HOST_PENDING;
	}
}

static void describe(const struct round *round, size_t i)
{
	const struct host_segment *segment = &round->segments[i];
	struct lease_write *write = &round->writes[i];

	write->source = &segment->file->source;
	write->lease = segment->lease;
	write->off_bytes = segment->off_bytes;
	write->len_bytes = segment->len_bytes;
	if (segment->lease)
		write->writes = host_writes_of(segment);
	else if (round->ways[i] == AS_BYTES)
		write->data = (uint8_t *)segment->buf + segment->skip_bytes;
}

/* The end of the steps from `first` on that one call can publish. It would take two that are
 * neighbours in one file for one. */
static size_t publish_end(const struct round *round, size_t first)
{
	const struct host_segment *segments = round->segments;
	size_t end = first;

	while (end < round->count && !has_failed(&segments[end]) &&
	       (end == first || segments[end].file != segments[end - 1].file))
		end = step_end(segments, round->count, end);
	return end;
}

static void publish(const struct round *round)
{
	for (size_t first = 0, end; first < round->count; first = MAX(end, first + 1)) {
		end = publish_end(round, first);
		for (size_t i = first; i < end; i++)
			describe(round, i);
		if (end > first)
			leases_publish(round->terms->session, round->writes + first, end - first);
		for (size_t i = first; i < end; i++) {
			struct host_segment *segment = &round->segments[i];
			const struct lease *lease = segment->lease;

			segment->result = round->writes[i].err ?: (ssize_t)segment->len_bytes;
			if (segment->result > 0)
				host_count_copied(segment->file,
						  lease ? lease->span.head_bytes +
								  lease->span.tail_bytes
							: segment->len_bytes);
		}
	}
}

static void run_round(struct round *round)
{
	int err;

	choose_ways(round);
	spread_failures(round);
	err = bounce(round);
	for (size_t i = 0; err && i < round->count; i++)
		if (goes(round, i, BY_BOUNCE))
			round->segments[i].result = err;
	spread_failures(round);
	take_leases(round);
	spread_failures(round);
	host_write(round->terms, round->segments, round->count);
	spread_failures(round);
	publish(round);
	spread_failures(round);
	for (struct host_segment *segment = round->segments;
	     segment < round->segments + round->count; segment++) {
		lease_release(segment->lease);
		free(segment->kept);
		segment->lease = NULL;
		segment->kept = NULL;
	}
}

static void write_round(const struct host_terms *terms, struct host_segment *segments, size_t count)
{
	struct round round = { terms,
			       segments,
			       count,
			       .ways = calloc(count, sizeof(*round.ways)),
			       .wants = reallocarray(NULL, count, sizeof(*round.wants)),
			       .writes = calloc(count, sizeof(*round.writes)) };

	if (round.ways && round.wants && round.writes)
		run_round(&round);
	else
		segments_change(segments, count, HOST_PENDING, fail_errno(-ENOMEM, "cannot write"));
	free(round.ways);
	free(round.wants);
	free(round.writes);
	free(round.bounce);
}

/* Whole steps from `first` on that are pending. */
static size_t round_end(const struct host_segment *segments, size_t count, size_t first)
{
	uint64_t len_bytes = 0;
	size_t end = first;

	while (end < count && segments[end].result == HOST_PENDING &&
	       end - first < ROUND_SEGMENTS && len_bytes < ROUND_BYTES)
		for (size_t after = step_end(segments, count, end); end < after; end++)
			len_bytes += segments[end].len_bytes;
	return end;
}

void host_write_files(const struct host_terms *terms, struct host_segment *segments, size_t count)
{
	int ntries = 0;

	do {
		for (size_t first = 0, end; first < count; first = MAX(end, first + 1)) {
			end = round_end(segments, count, first);
			if (end > first)
				write_round(terms, segments + first, end - first);
		}
	} while (segments_change(segments, count, -ECONNRESET,
				 ++ntries < HOST_MAX_TRIES ? HOST_PENDING : -EIO) &&
		 ntries < HOST_MAX_TRIES);
}
