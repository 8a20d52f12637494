/* Sessions with a daemon: the `proxy`, `relay` and `direct` paths. */
#ifndef GPU_SESSION_REMOTE_H
#define GPU_SESSION_REMOTE_H

#include "common/util.h"
#include "gpu/session/lease.h"

struct remote {
	struct session session;
	struct dma_region shared_region;
	struct dma_region writers_region;
	struct proto_shared *shared;
	int pidfd; /* the daemon's; may be -1 on `proxy`, in a container */

	pthread_mutex_t lock; /* one request at a time; also guards shared->transfer */
	int sock;
};

static inline struct remote *remote_of(struct session *session)
{
	return container_of(session, struct remote, session);
}

struct remote_lease {
	struct lease lease;
	uint32_t id;
	/* On the SSDs' own queues only. */
	struct gnv_extent *extents;
	uint32_t *crcs;
	atomic_bool *chunk_loaded; /* set under the connection's lock */
};

static inline struct remote_lease *remote_lease_of(struct lease *lease)
{
	return container_of(lease, struct remote_lease, lease);
}

/* From remote_connect.c. Attaching gives -EPROTONOSUPPORT if the daemon is of another version,
 * and fails on a file of any other file system. Connecting sets remote->sock, and gives the token
 * for the hello. */
int remote_attach(const struct source *source, struct attach_reply *attach);
int remote_connect(struct remote *remote, const struct source *source, struct attach_token *token);

/* The session is `proxy`, or has hello.is_ssd and a route that is yet to be proved. */
int remote_open(const struct source *source, const char *socket, const struct settings *settings,
		struct session **out);

int remote_map_doorbells(struct session *session);
void remote_unmap_doorbells(struct session *session);
int remote_stats(struct session *session, struct gnv_volume_stats *stats);

/* For the other remote_*.c. `fd` is -1 or a descriptor to send, and `fds` may be NULL. */
int remote_call_locked(struct remote *remote, const struct proto_request *request, int fd,
		       struct proto_reply *reply, struct proto_fds *fds);
/* Makes the daemon's error, and its text if any, the thread's. */
int remote_refused(int err, struct diag *text);
void remote_tell(struct session *session, enum proto_op op, uint32_t id);

/* From remote_lease.c: see struct session_ops. */
int remote_lease_take(struct session *session, const struct source *source, bool snapshot,
		      struct lease **out);
bool remote_lease_enter(struct lease *lease, const struct source *source);
bool remote_lease_leave(struct lease *lease);
void remote_lease_put(struct lease *lease);
int remote_lease_reserve(struct session *session, const struct source *source, uint64_t off_bytes,
			 uint64_t len_bytes, struct lease **out);

/* Has the kernel send the daemon what has been stored through mappings of the file. */
int remote_deliver_mapped_pages(struct session *session, const struct source *source);

/* From remote_publish.c. */
int remote_lease_publish(struct lease *lease, const struct source *source,
			 const struct lease_writes *writes);

#endif
