/* A host thread's window of commands in flight, which a reader or a writer keeps full. */
#ifndef GPU_HOST_CALL_H
#define GPU_HOST_CALL_H

#include "gpu/host/cipher.h"
#include "gpu/host/feed.h"
#include "gpu/host/passes.h"
#include "gpu/host/tally.h"
#include "gpu/session/host_channel.h"
#include "gpu/session/watchdog.h"

struct host_command {
	struct gnv_piece piece;
	struct host_segment *segment;
	struct gnv_queue *queue;
	uint32_t slot;
	uint32_t buffer;
	uint64_t sent_ns;
	uint64_t resend_ns; /* if not 0, it has failed, and is to be sent again then */
	uint64_t off_bytes; /* in the file */
	uint8_t *ptr;       /* the caller's memory */
	uint64_t iova;      /* the same, if the command is in place */
	uint32_t retries;   /* see gnv_retry_delay_ms() */
	bool on_device;

	/* The reader's or the writer's. */
	bool by_kernel; /* a kernel does its cipher */
	bool ended;
	int err;
};

struct host_call;

struct host_steps {
	/* Sends what it can. Returns whether there is more to send. */
	bool (*issue)(struct host_call *call);
	/* Finishes commands that have completed, and returns whether it did anything. */
	bool (*collect)(struct host_call *call);
};

/* A wait's progress towards its deadline. Zeroed, it has not begun. */
struct host_wait {
	uint64_t since_ns;
	struct watchdog watchdog;
	uint64_t checked_ns;
	uint32_t heads;
	uint32_t novertaken;
};

/* A reader or a writer embeds it. */
struct host_call {
	const struct host_terms *terms;
	const struct host_keys *keys;
	struct host_channel *host;
	struct channel *channel;
	uint8_t opcode;
	int err; /* that has ended the call */

	/* The segment that is being sent, or NULL, and what is left of it. */
	struct host_segment *segment;
	struct gnv_map map;
	uint64_t off_bytes;
	struct feed feed;

	struct host_command *commands; /* oldest first */
	unsigned ncommands;
	unsigned nblocks; /* in them */
	unsigned nbuffers;
	unsigned nresends; /* of those commands, the ones with a resend_ns */
	uint64_t members;  /* a bit for each that has had a command */
	bool held_up;      /* for a slot or a buffer, and counted so */
	bool may_queue;    /* it has nothing else to do, so host_take() may sleep */
	bool does_without; /* a buffer, when none is free */

	struct visit visit;
	cuda_context context;  /* that host_visit() has set these two up for */
	struct passes *passes; /* the visit's, once a kernel is to be used */
	uint8_t *shared;       /* the channel's memory, for the visit's kernels; or NULL */

	const atomic_bool *alarm; /* if not NULL, it ends a wait: there is more to send */
	struct sleeper sleeper;
	struct tally tally;
};

/* From call.c. */
int host_begin(struct host_call *call, const struct host_terms *terms, const struct host_keys *keys,
	       uint8_t opcode);
void host_end(struct host_call *call);

/* Runs until all is sent and finished. After an error the channel has failed, and the commands that
 * are left in the window may still run, until it is stopped. */
int host_run(struct host_call *call, const struct host_steps *steps);

/* Makes a segment the one that is being sent, from `skip_bytes` into it. */
void host_turn_to(struct host_call *call, struct host_segment *segment, size_t skip_bytes,
		  size_t len_bytes);

/* Moves to the context of the feed's device buffer. Nothing may be left to do in the last. */
int host_visit(struct host_call *call);

/* Whether kernels can take the checksums of the feed's device buffer, and do any cipher. */
bool host_has_kernels(struct host_call *call);

/* Adds a command for the front of the feed to the window, with a slot and any staging. It may
 * shorten the piece. NULL if the piece must wait its turn. */
struct host_command *host_take(struct host_call *call, const struct gnv_piece *piece,
			       uint64_t iova);

/* Sends the window's commands from `first` on, and rings for them. */
void host_send(struct host_call *call, unsigned first);

/* Whether a command has completed for good. One that is to be retried stays in the window, with all
 * that it has, and host_run() sends it again. */
bool host_has_ended(struct host_call *call, struct host_command *command);

/* Counts a command that has completed or was never sent, and frees what it has. The caller takes it
 * out of the window. */
void host_finish(struct host_call *call, const struct host_command *command, uint64_t time_ns);

static inline uint8_t *host_staging(const struct host_command *command)
{
	return gnv_staging(command->queue, command->slot, command->buffer).ptr;
}

static inline uint8_t *host_staging_for_kernels(const struct host_call *call,
						const struct host_command *command)
{
	return call->shared + (host_staging(command) - call->channel->host_memory.ptr);
}

static inline uint32_t host_status(const struct host_command *command)
{
	return gnv_slot_status(command->queue, command->slot) & GNV_STATUS_MASK;
}

static inline struct pass host_pass_of(const struct host_command *command)
{
	return (struct pass){ .segment = command->segment,
			      .member = command->piece.member,
			      .nblocks = command->piece.nblocks,
			      .off_bytes = command->off_bytes,
			      .len_bytes = command->piece.len_bytes };
}

/* From wait.c. Rings the queues that have entries ready, and wakes whoever watches them. */
void host_publish(struct host_call *call, uint64_t members);

/* Takes anyone's completions, and wakes the threads that sleep for them. False if none came. */
bool host_reap(struct host_call *call, uint64_t members);

/* Both return an error when the wait is hopeless. The first returns once there is something to do,
 * and the second with one of what the line counts; unless it is `patient`, it soon gives up. */
int host_wait(struct host_call *call, struct host_wait *wait);
int host_wait_in_line(struct host_call *call, struct line *line, bool patient);

/* Fails the channel, and tells every thread that sleeps on it. */
void host_fail_channel(struct host_call *call);

#endif
