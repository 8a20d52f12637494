/* A read, as read.c sends it and deliver.c finishes it. */
#ifndef GPU_HOST_READER_H
#define GPU_HOST_READER_H

#include "gpu/host/call.h"

/* Where a reader gets its segments, which may be arriving as it reads. */
struct host_supply {
	/* One that is pending, with its lease; or NULL if there is none for now. */
	struct host_segment *(*next)(struct host_supply *supply);
	const atomic_bool *alarm; /* if not NULL, next() is worth another call once this is set */
	const atomic_bool *eager; /* if set, some results are wanted before all */

	/* For a supply that takes each result as it comes: all of these, or none. failed() is
	 * called while the thread's message is that failure's. A segment that has ended may go only
	 * in the next settle(). */
	void (*failed)(struct host_supply *supply, int err);
	void (*ended)(struct host_supply *supply, struct host_segment *segment);
	void (*settle)(struct host_supply *supply);

	uint64_t total_bytes; /* of its segments; or 0 if that is not known beforehand */
};

/* Reads until the supply is dry and all has ended. After an error, which every segment in flight
 * also has, the supply may have more. */
int host_read_from(const struct host_terms *terms, const struct host_keys *keys,
		   struct host_supply *supply);

struct reader {
	struct host_supply *supply;
	bool has_ended; /* a segment, since the last settle() */
	struct host_call call;
};

/* From deliver.c. The first is the `collect` step. */
bool reader_deliver(struct host_call *call);
void reader_fail(struct reader *reader, struct host_segment *segment, int err);
void reader_release(struct reader *reader, struct host_segment *segment);
void reader_settle(struct reader *reader);

/* Has the GPU do the passes that are listed, if any. */
void reader_run_passes(struct reader *reader);

#endif
