/* A segment's memory: a list of buffers of any kinds, taken from front to back. */
#ifndef GPU_HOST_FEED_H
#define GPU_HOST_FEED_H

#include "gpu/host/segment.h"

struct feed {
	const struct host_terms *terms;
	size_t left_bytes;

	/* The rest of the present buffer, which is empty only at the end. */
	uint8_t *ptr;
	size_t len_bytes;
	struct target target; /* after feed_identify() */
	bool identified;

	const struct iovec *next;
};

/* On the first `len_bytes` of the segment. */
void feed_open(struct feed *feed, const struct host_terms *terms,
	       const struct host_segment *segment, size_t len_bytes);

void feed_skip(struct feed *feed, size_t len_bytes);

/* Finds out what the present buffer is, and fails if its memory is shorter than it says. */
int feed_identify(struct feed *feed);

/* Does that for all of a segment's buffers. `first` gets the first one's target. */
int feed_check(const struct host_terms *terms, const struct host_segment *segment,
	       struct target *first);

/* The bytes from here to the next buffer of `large_bytes` or more. It stops counting at `most`. */
size_t feed_count_small(const struct feed *feed, size_t large_bytes, size_t most);

/* Copies from the feed. The bytes are in `dst` after visit_finish(). It begins the visit if that
 * has not begun, and leaves it in its context. */
int feed_copy(struct feed *feed, struct visit *visit, uint8_t *dst, size_t len_bytes);

#endif
