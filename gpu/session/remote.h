/* Sessions with a daemon: the `proxy`, `relay` and `direct` paths. */
#ifndef GPU_SESSION_REMOTE_H
#define GPU_SESSION_REMOTE_H

#include "common/util.h"
#include "gpu/session/lease.h"

struct remote {
	struct session session;
	struct dma_region shared_region;
	struct dma_region public_region;
	struct proto_shared *shared;
	const struct proto_public *public;
	int pidfd; /* the daemon's; may be -1 on `proxy`, in a container */
	int sock;

	pthread_mutex_t lock;          /* one request at a time; also guards shared->transfer */
	atomic_bool overdue;           /* a reply is; changed under the lock */
	pthread_mutex_t put_lock;      /* guards the ring of puts, and changes to the next */
	struct unsent *_Atomic unsent; /* unmaps that a stopped daemon's socket had no room for */
};

struct unsent {
	struct proto_request request;
	struct unsent *next;
};

static inline struct remote *remote_of(struct session *session)
{
	return container_of(session, struct remote, session);
}

struct remote_lease {
	struct lease lease;
	uint32_t id;
	bool is_reserved; /* it holds space that no file has */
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

/* The checksum of each SSD's label, as it is now. */
int remote_label_crcs(struct session *session, uint32_t *crcs);

/* From remote_call.c. A call makes the daemon's error, and its text if any, the thread's. */
struct remote_keys {
	struct cipher_key **keys; /* one is NULL if there was no locked memory for it */
	size_t count, room;
};

/* `fd` is -1 or a descriptor to send, and `fds` may be NULL. */
int remote_call(struct remote *remote, const struct proto_request *request, int fd,
		struct proto_reply *reply, struct proto_fds *fds);

/* For requests that use the shared transfer. Locking may time out too. `keys` may be NULL. */
int remote_lock(struct remote *remote);
int remote_call_locked(struct remote *remote, const struct proto_request *request,
		       struct proto_reply *reply, struct remote_keys *keys);

static inline void remote_unlock(struct remote *remote)
{
	pthread_mutex_unlock(&remote->lock);
}

int remote_refused(int err, struct diag *text);

/* These are for letting go of something, so they keep the thread's message, and can't fail: a
 * daemon that has gone has let go of everything. The first waits until it is done, the second until
 * the timeout at most, and the others not at all. */
void remote_fence(struct remote *remote, struct proto_request request);
void remote_tell(struct remote *remote, struct proto_request request);
void remote_send(struct remote *remote, struct proto_request request);
void remote_put(struct remote *remote, uint32_t id); /* call the next afterwards */
void remote_announce_puts(struct session *session);

/* From remote_lease.c: see struct session_ops. */
void remote_take(struct session *session, enum lease_kind kind, struct lease_want *wants,
		 struct lease_hint *hints, size_t count);
void remote_lease_put(struct lease *lease);

/* Has the kernel send the daemon what has been stored through mappings of the file. */
int remote_deliver_mapped_pages(struct session *session, const struct source *source);

/* From remote_table.c. Makes room for the checksums of a lease whose extents have come. */
int remote_table_create(struct remote_lease *held);

/* From remote_publish.c. */
void remote_publish(struct session *session, struct lease_write *writes, size_t count);

/* Publishes up to PROTO_MAX_LIST leases of new files, and gives each the name that is its `data`. A
 * write's source is a template in the file's folder; after -ESTALE, try again with a new one. */
void remote_install(struct session *session, struct lease_write *writes, size_t count,
		    struct proto_offered *results);

#endif
