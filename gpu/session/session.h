/* A session is this process's link to one controller side: its own software controller, or one
 * connection to a daemon. Files on the same volume share it.
 *
 * Lock order: the list of sessions, a session's gpu_lock, its lock, the list of buffers, a cache of
 * leases, and last the connection's. */
#ifndef GPU_SESSION_SESSION_H
#define GPU_SESSION_SESSION_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "driver/dma.h"
#include "driver/proto/proto.h"
#include "gpu/cuda/cuda.h"
#include "gpu/settings.h"
#include "gpu/source.h"

struct lease;
struct lease_hint;
struct lease_want;
struct lease_write;
struct session;

enum lease_kind {
	LEASE_SNAPSHOT = PROTO_LEASE_SNAPSHOT, /* of the range. Its map's size is the file's */
	/* Fresh blocks for the whole blocks of a range that is not empty. Its map's size is the
	 * range's end, and an extent's first_crc counts from the first whole block. */
	LEASE_WRITE = PROTO_LEASE_WRITE,
	LEASE_WATCH = PROTO_LEASE_WATCH, /* of no blocks: see lease_is_current(). Not on `local` */
	LEASE_CURRENT = PROTO_LEASE_CURRENT, /* what leases_enter() takes */
};

/* Calls that can fail set the thread's message. */
struct session_ops {
	/* `address` is the memory's in this process, and `fd` a memfd or else a dma-buf. */
	int (*map)(struct session *session, uintptr_t address, size_t len_bytes, int fd,
		   bool is_device, uint64_t *iova);
	void (*unmap)(struct session *session, uint64_t iova);
	int (*queue_create)(struct session *session, const struct proto_queue_spec *spec,
			    struct proto_queue *queue);
	/* These two return only when no DMA of the queue can follow. */
	void (*queue_stop)(struct session *session, uint32_t id);
	void (*queue_delete)(struct session *session, uint32_t id);
	/* A stop that gives up at the timeout. It still precedes any later put of a lease. */
	void (*queue_abandon)(struct session *session, uint32_t id);
	void (*set_polling)(struct session *session, bool polling);

	/* These two are leases.h's, for PROTO_MAX_LIST wants at most. `hints` may be NULL. */
	void (*take)(struct session *session, enum lease_kind kind, struct lease_want *wants,
		     struct lease_hint *hints, size_t count);
	void (*publish)(struct session *session, struct lease_write *writes, size_t count);
	/* Afterwards a lease of the file is current unless it is stale. Where none ever goes stale,
	 * this sets *size_bytes, and a lease is current if it has that size. */
	int (*catch_up)(struct session *session, const struct source *source, uint64_t *size_bytes);
	/* Of a write lease too, none of whose commands may be out. */
	void (*lease_put)(struct lease *lease);
	/* Wakes the daemon, if it sleeps, to see the puts so far. */
	void (*announce_puts)(struct session *session);

	/* -ETIMEDOUT if the daemon is stopped. For use before a wait that nothing could end. */
	int (*ping)(struct session *session);
	bool (*is_alive)(struct session *session);
	/* In the child of a fork: closes the descriptors, and touches nothing else. */
	void (*abandon)(struct session *session);
	void (*close)(struct session *session);
};

struct doorbells {
	struct dma_region region;
	struct cuda_pin pin;
	int lock_fd;
};

/* A back end embeds it. */
struct session {
	/* Constant once it is open. */
	const struct session_ops *ops;
	enum path path; /* of host calls */
	struct diag reason;
	struct settings settings;
	char socket[sizeof(((struct attach_reply *)NULL)->socket)]; /* empty for `local` */
	struct proto_hello hello;
	struct proto_member members[PROTO_MAX_MEMBERS];
	struct doorbells *doorbells; /* for each member; NULL unless the path is `direct` */
	int wake_fd;
	const uint32_t *nresets;             /* NULL on a software controller */
	struct gnv_counters *queue_counters; /* by ID; NULL on `local` */
	/* A futex that moves after a watch has gone stale; NULL on `local`. */
	const uint32_t *nchanges;
	unsigned generation;

	_Atomic uint32_t timeout_ms; /* of requests: that of the file that was opened last */

	unsigned nrefs; /* this and the next three need the list's lock */
	dev_t dev;      /* of its daemon's mount; 0 for `local` */
	uint64_t idle_since_ns;
	LIST_ENTRY(session) link;

	pthread_mutex_t lock; /* guards the three below */
	pthread_cond_t host_idle;
	struct host_channels *_Atomic host_channels; /* which may be read without it */
	unsigned npolling;

	pthread_mutex_t misses_lock; /* guards nothing: see take_misses() */
	pthread_mutex_t caches_lock;
	void *caches;        /* of leases; a tsearch() tree */
	atomic_size_t nkept; /* leases in them */

	pthread_mutex_t gpu_lock; /* guards the GPUs, and all that hangs from them */
	LIST_HEAD(, gpu) gpus;
};

/* Gives the best session for a file, no better than `settings` allows, and why it is no better. */
int session_acquire(struct source *source, const struct settings *settings, struct session **out,
		    struct diag *reason);

/* Whether a file of that device has been found to be on a volume. It may since have gone. */
bool session_knows_device(dev_t dev);

/* Whether that device's daemon lets a ping time out. False if no session with it is open. */
bool session_finds_stopped(dev_t dev, uint32_t timeout_ms);

void session_hold(struct session *session);
void session_release(struct session *session);

/* Whether it serves, through the mount, files whose daemon could not be reached. Files that are on
 * `local` by choice, or on no volume, have another session. */
static inline bool session_is_stand_in(const struct session *session)
{
	return session->path == PATH_LOCAL && session->settings.best_path != PATH_LOCAL;
}

/* Moves in the child of each fork. What was made before is the parent's, and is left alone. */
unsigned session_generation(void);

/* Counts the views whose doorbells a thread must poll. */
void session_count_polling(struct session *session, int delta);

/* For back ends. */
void session_init(struct session *session, const struct session_ops *ops,
		  const struct settings *settings);

#endif
