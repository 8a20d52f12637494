/* The state of one host_read(), shared by the files that issue, wait for and deliver commands. */
#ifndef GPU_HOST_READER_H
#define GPU_HOST_READER_H

#include "gpu/host_read.h"

#define HOST_WINDOW 64U /* commands in flight for one call */

struct host_command {
	struct gnv_range *range;
	uint8_t *dst;
	struct gnv_piece piece;
	struct gnv_queue *queue;
	uint32_t slot;
	uint32_t buffer;
	bool to_device;
	struct gpu *gpu; /* that checks it, if it goes in place to the device */
};

struct host_reader {
	struct host_read *call;
	struct channel *channel;
	struct gnv_map map;

	/* What is left of the range that is being issued, and the one after it. */
	struct gnv_range *range;
	struct target target;
	uint64_t done_bytes;
	uint64_t left_bytes;
	size_t next;

	cuda_context context; /* entered, or NULL */
	uint8_t *staging_for_kernels;

	unsigned nbuffers;
	unsigned ncommands;

	/* Too large to zero for each call. */
	struct gnv_member members[PROTO_MAX_MEMBERS];
	struct host_command commands[HOST_WINDOW]; /* oldest first */
};

/* A wait's progress towards its deadline. Zeroed, it has not begun. */
struct host_wait {
	uint64_t since_ns;
	uint64_t progress_ns;
	uint64_t checked_ns;
	uint32_t heads;
	uint32_t novertaken;
};

/* The first failure stands. */
static inline void range_fail(struct gnv_range *range, int err)
{
	if (range->result >= 0)
		range->result = err;
}

/* host_wait.c: rings every queue that has entries ready, and wakes its watcher. */
void host_publish(struct host_reader *reader);
void host_reap(struct host_reader *reader);

/* Passes a little time. Returns an error when the wait is hopeless. */
int host_wait(struct host_reader *reader, struct host_wait *wait);

/* host_deliver.c: delivers commands that have completed, and frees their slots. */
bool host_deliver(struct host_reader *reader);

#endif
