/* The host engine: one thread moves a list of segments, of any files of one session, through one
 * window of commands. Every host call stands on it. */
#ifndef GPU_HOST_SEGMENT_H
#define GPU_HOST_SEGMENT_H

#include <errno.h>

#include "gpu/host/visit.h"
#include "gpu/memory/buffers.h"
#include "gpu/session/lease.h"

#define HOST_PENDING (-EINPROGRESS)
#define HOST_DEPTH 64U       /* commands in flight, for a call on one file's ranges */
#define HOST_LIST_DEPTH 256U /* and for a batch, a gather or a scatter list */
#define HOST_MAX_TRIES 4     /* of what a reset of the SSD undoes */

/* What a list runs on. */
struct host_terms {
	struct session *session;
	uint32_t timeout_ms;
	unsigned depth;
	struct order order;
	const struct target *target; /* of every buffer, or NULL to look each up */
	bool host_only;              /* no buffer can be CUDA's */
};

/* A range of a file, and the memory that has its bytes. Zero what is not given. */
struct host_segment {
	gnv_file *file; /* whose statistics count it, if any */
	struct lease *lease;
	uint64_t off_bytes;
	size_t len_bytes;
	void *buf;
	const struct iovec *iov; /* in place of `buf`: buffers that hold at least as much, */
	size_t skip_bytes;       /* after so many bytes */
	ssize_t result; /* the engine moves those that are HOST_PENDING; bytes, or -errno */

	/* The engine's. */
	const struct gnv_xts_key *key; /* in a GPU's memory */
	void *kept;                    /* of a write: checksums and ragged ends */
	uint32_t nholds;               /* commands and passes that refer to it */
	bool changed;                  /* a write's source did, while it was read in place */
};

/* Reads under leases that are entered, and cover their segments. A result is short at the end of
 * the file, and -ESTALE if a local file has shrunk. On return no DMA to the buffers can follow. */
void host_read(const struct host_terms *terms, struct host_segment *segments, size_t count);

/* Fills write leases, each of exactly its segment's range, and skips segments that have none.
 * -ECONNRESET is worth another try with a new lease. On return no DMA of it can follow. */
void host_write(const struct host_terms *terms, struct host_segment *segments, size_t count);

/* What is to be published of a segment that has been written. It points into `kept`, which the
 * caller frees, whatever the result. */
struct lease_writes host_writes_of(const struct host_segment *segment);

/* The first failure stands. */
static inline void segment_fail(struct host_segment *segment, int err)
{
	if (segment->result >= 0 || segment->result == HOST_PENDING)
		segment->result = err;
}

/* Changes every result that is `from`, and returns whether there was one. */
static inline bool segments_change(struct host_segment *segments, size_t count, int from, int to)
{
	bool any = false;

	for (size_t i = 0; i < count; i++) {
		if (segments[i].result == from) {
			segments[i].result = to;
			any = true;
		}
	}
	return any;
}

/* The error of the first that failed, or 0. */
static inline int segments_error(const struct host_segment *segments, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (segments[i].result < 0)
			return (int)segments[i].result;
	return 0;
}

#endif
