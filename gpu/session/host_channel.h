/* The channels that a session's host threads share, and who waits for what on them.
 *
 * A session starts with one, and gains more as threads crowd in. Each is made on first use, and
 * again after a failure. */
#ifndef GPU_SESSION_HOST_CHANNEL_H
#define GPU_SESSION_HOST_CHANNEL_H

#include "gpu/session/channel.h"
#include "gpu/session/line.h"

#define HOST_QUEUE_DEPTH 256U

/* One for each member. The lines stand in for the queue's own count of free slots. */
struct host_queue {
	alignas(128) struct line slots;
	struct line buffers;
	struct sleeper *owners[HOST_QUEUE_DEPTH]; /* by slot, while asleep; the channel's lock */
};

/* It lasts as long as its session. */
struct host_channel { /* NOLINT(clang-analyzer-optin.performance.Padding): a line for each */
	/* Constant while a call is inside. */
	struct session *session;
	struct channel *channel;
	struct host_queue *queues;
	struct gnv_member members[PROTO_MAX_MEMBERS]; /* on a software controller, with no NSID */
	atomic_bool open;                             /* changed under the session's lock */

	alignas(128) atomic_uint ncalls;

	/* See gpu/host/wait.c. */
	alignas(128) atomic_bool has_lookout;
	atomic_uint nsleepers;
	pthread_mutex_t lock;
	struct sleepers sleepers;
};

/* Bracket each host call. */
int host_channel_enter(struct session *session, struct host_channel **out);
void host_channel_leave(struct host_channel *host);

/* No call may be inside one. */
void host_channels_destroy(struct session *session);

#endif
