/* A host thread's window of commands in flight, for one read or write. */
#ifndef GPU_HOST_CALL_H
#define GPU_HOST_CALL_H

#include <errno.h>

#include "gpu/host/visit.h"
#include "gpu/memory/buffers.h"
#include "gpu/session/lease.h"
#include "gpu/session/watchdog.h"

#define HOST_WINDOW 64U /* commands in flight for one call */

/* What a call runs on. */
struct host_job {
	struct lease *lease; /* entered */
	uint32_t timeout_ms;
	struct gnv_counters *counters; /* the file's, or NULL */
};

struct host_command {
	struct gnv_piece piece;
	struct gnv_queue *queue;
	uint32_t slot;
	uint32_t buffer;
	uint64_t sent_ns;
	uint64_t resend_ns; /* if not 0, it has failed, and is to be sent again then */

	/* The reader's or the writer's. */
	struct gnv_range *range;
	uint64_t off_bytes; /* in the file */
	uint8_t *ptr;       /* the caller's memory */
	uint64_t iova;      /* the same, if the command is in place */
	struct gpu *gpu;    /* that computes its checksums, if it is in place on a device */
	bool on_device;
	bool by_kernel; /* a kernel does its cipher */

	uint32_t retries; /* see gnv_retry_delay_ms() */
};

/* A GPU's copy of the lease's key. Zeroed, there is none. */
struct host_key {
	struct gpu *gpu;
	struct gpu_scratch *memory;
};

struct host_call;

struct host_steps {
	/* Sends what it can. Returns whether there is more to send. */
	bool (*issue)(struct host_call *call);
	/* Finishes commands that have completed, and returns whether there was one. */
	bool (*collect)(struct host_call *call);
};

/* A reader or a writer embeds it. */
struct host_call {
	struct host_job job;
	struct channel *channel;
	struct gnv_map map;
	unsigned nbuffers;
	unsigned ncommands;
	unsigned nresends; /* of those commands, the ones with a resend_ns */
	uint8_t opcode;
	bool in_line; /* for a slot or a buffer, and counted so */
	struct host_key key;
	const struct visit *visit; /* the reader's or the feed's, for commands on a device */

	/* Too large to zero for each call. */
	struct gnv_member members[PROTO_MAX_MEMBERS];
	struct host_command commands[HOST_WINDOW]; /* oldest first */
};

/* call.c */
int host_begin(struct host_call *call, const struct host_job *job);
void host_end(struct host_call *call);

/* Runs until all is sent and finished. After an error the channel has failed, and the commands that
 * are left in the window may still run, until it is stopped. */
int host_run(struct host_call *call, const struct host_steps *steps);

/* Adds a command to the window, with a slot and any staging, for a piece that it may shorten.
 * NULL if the piece must wait its turn. */
struct host_command *host_take(struct host_call *call, const struct gnv_piece *piece);

/* Sends the window's commands from `first` on, and rings for them. */
void host_send(struct host_call *call, unsigned first, uint8_t opcode);

/* Whether a command has completed for good. One that is to be retried stays in the window, with all
 * that it has, and host_run() sends it again. */
bool host_has_ended(struct host_call *call, struct host_command *command);

/* Counts a command that has completed or was never sent, and frees what it has. The caller takes it
 * out of the window. */
void host_finish(struct host_call *call, const struct host_command *command, int err,
		 uint64_t time_ns);

static inline uint8_t *host_staging(const struct host_command *command)
{
	return gnv_staging(command->queue, command->slot, command->buffer).ptr;
}

/* For a command in place on a device, whose context is current. Once the visit's stream is done,
 * the checksums are in the slot's staging, which such a command does not otherwise use. */
int host_launch_checksums(struct host_call *call, const struct host_command *command);

void host_count(const struct host_call *call, const struct gnv_queue *q, enum gnv_counter which,
		uint64_t count);

/* A wait's progress towards its deadline. Zeroed, it has not begun. */
struct host_wait {
	uint64_t since_ns;
	struct watchdog watchdog;
	uint64_t checked_ns;
	uint32_t heads;
	uint32_t novertaken;
};

/* wait.c: rings every queue that has entries ready, and wakes its watcher. */
void host_publish(struct host_call *call);
void host_reap(struct host_call *call);

/* Passes a little time. Returns an error when the wait is hopeless. */
int host_wait(struct host_call *call, struct host_wait *wait);

#endif
