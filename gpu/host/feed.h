/* The source of a write: a list of buffers of any kinds, taken from front to back. */
#ifndef GPU_HOST_FEED_H
#define GPU_HOST_FEED_H

#include "gpu/host/visit.h"
#include "gpu/memory/buffers.h"

/* No call may go past its last byte. */
struct feed {
	const struct iovec *iov; /* the present buffer */
	const struct iovec *end;
	const struct target *targets; /* of it, and of each after it */
	size_t done_bytes;            /* of it */
	struct target target;         /* of what feed_peek() last gave */
	struct order order;
	struct visit visit;
	bool pending; /* work may be running on the visit's stream */
};

/* Checks every buffer. `targets` has a place for each, and must last as long as the feed. */
int feed_open(struct feed *feed, const struct session *session, const struct iovec *iov,
	      size_t niov, struct target *targets, struct order order);

/* Waits for the copies, and leaves any context. The feed may be used again. */
void feed_close(struct feed *feed);

/* Gives the rest of the present buffer, which is not empty. If that is device memory, its context
 * is now current, and earlier work on the default stream has ended. */
int feed_peek(struct feed *feed, uint8_t **ptr, uint64_t *len_bytes);

void feed_skip(struct feed *feed, uint64_t len_bytes);

/* The bytes from here to the next buffer of `large_bytes` or more. It stops counting at `most`. */
uint64_t feed_count_small(const struct feed *feed, uint64_t large_bytes, uint64_t most);

/* The bytes are in `dst` after feed_finish(). */
int feed_copy(struct feed *feed, uint8_t *dst, uint64_t len_bytes);
int feed_finish(struct feed *feed);

#endif
