/* What the files behind clients.h share.
 *
 * Each connection has a thread that alone touches its mappings, queues
 * and leases. Lock order: a folder's lock, the guards' lock, the file system's locks, then a
 * connection's stale_lock. clients.lock and tokens' lock are leaves. */
#ifndef FS_CLIENTS_INTERNAL_H
#define FS_CLIENTS_INTERNAL_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "driver/dma.h"
#include "driver/proto/proto.h"
#include "driver/soft/controller.h"
#include "fs/clients/caller.h"
#include "fs/clients/clients.h"
#include "fs/clients/guard.h"
#include "fs/core/data/lease.h"
#include "fs/core/fs.h"
#include "fs/core/table.h"
#include "gpunvme/span.h"

/* What one client may hold. The totals keep the daemon clear of the kernel's own limits. */
#define CLIENTS_MAX 1024U
#define CLIENTS_MAX_PER_USER 256U /* but for root and the mount's owner */
#define CLIENT_MAX_MAPPINGS 4096U
#define CLIENTS_MAX_MAPPINGS 32768U
#define CLIENT_MAX_MAPPED_BYTES (UINT64_C(1) << 38) /* on the software controller */
#define CLIENT_MAX_EXTENTS (1U << 22)               /* before its newest lease */

#define TOKENS 4096U
#define OFFER_LISTS 4096U
#define FOLDER_LOCKS 64U
#define REVOCATIONS 1024U

enum grant_kind {
	GRANT_CONNECT, /* good for one use */
	GRANT_FILE,
	GRANT_FIND,
	GRANT_CREATE,
};

/* What a token stands for. */
struct grant {
	uint64_t ino; /* a folder's, to find or create; 0 if there is no grant */
	int oflags;
	struct caller caller; /* from CONNECT_IOCTL; otherwise zeroed */
	enum grant_kind kind;
	struct fs_new like; /* to find, only its user */
	uint64_t until_ns;  /* 0 for no end */
};

struct issued {
	struct attach_token token;
	struct grant grant;
	uint32_t next_free;
};

/* The first TOKENS are a ring: one that was pushed out is refused, and its holder asks again. Those
 * after them are the passes of open files. */
struct tokens {
	pthread_mutex_t lock;
	struct issued *issued;
	size_t count, capacity;
	uint32_t next;
	uint32_t first_free;              /* the first free pass, or 0 */
	uint64_t revoked_ns[REVOCATIONS]; /* by a folder's hash: grants that end by then are over */
};

/* A client's counters for one queue or lease. */
struct tally {
	struct gnv_counters *counters; /* in its shared memory */
	uint64_t ino;                  /* 0 for a queue, which has the rest */
	uint32_t pid;
	uint32_t depth;
	uint32_t member;
	bool on_ssd;
	bool for_kernels;

	uint64_t serial;
	TAILQ_ENTRY(tally) link;
};

TAILQ_HEAD(tallies, tally);

#define PAST_FILES 1024U

/* What the tallies that have ended came to. */
struct past_counts {
	uint64_t ntallies;
	struct gnv_counters volume;
	uint64_t nfiles;
	struct table by_ino;
	struct past_file {
		struct table_link link;
		struct gnv_counters counters;
	} files[PAST_FILES]; /* a ring */
};

enum offer_state {
	OFFER_NONE,
	OFFER_WAITING,
	OFFER_TAKEN, /* another thread uses it */
	OFFER_ENDED, /* its guard stands until it is put */
};

struct offer_piece {
	struct client_writes *writes; /* NULL for bytes that have no lease */
	uint64_t off_bytes, len_bytes;
	uint32_t flags;
	atomic_uint fresh; /* for the guard of such bytes */
	char *data;        /* those, or the lease's head and tail */
};

/* Writes to one file, with which their client has finished. */
struct offer {
	struct connection *conn;
	uint32_t id;
	struct offer_piece *pieces;
	size_t npieces, capacity;
	uint64_t charged_bytes; /* to the connection's reserved_bytes */
	struct guard guard;
	enum offer_state state; /* clients.lock */
	int err;
	struct diag why;
	TAILQ_ENTRY(offer) link;
};

struct offer_end {
	uint64_t ino, end_bytes;
};

struct clients {
	struct clients_config config;
	char socket_name[sizeof(((struct attach_reply *)NULL)->socket)];
	int listen_fd;
	int spare_fd; /* the listener's; given up to tell a client that there is no other */
	int pidfd;    /* the daemon's own, or -1 */
	int stop_fd;  /* readable once clients_stop() has begun */
	int reap_fd;  /* added to when a connection's thread ends */
	pthread_t thread;
	struct dma_region public_region;
	struct proto_public *public;
	struct tokens tokens;
	struct guards guards;
	/* By hash. Held, exclusively, from a change to a name until the kernel knows of it. */
	pthread_rwlock_t folder_locks[FOLDER_LOCKS];

	atomic_uint nbusy;   /* connections that are at work */
	atomic_bool pulsing; /* the listener is; if not, adding to reap_fd starts it */

	atomic_uint nleases;
	atomic_uint nqueues;
	atomic_uint nmappings;

	_Atomic uint64_t proxy_blocks;
	/* What the software controllers have done, and the queues that are gone. */
	struct gnv_counters devices[PROTO_MAX_MEMBERS];

	pthread_mutex_t lock; /* guards the rest */
	LIST_HEAD(, connection) connections;
	/* By their inodes' hash, and the oldest first. Those in OFFER_NONE are in none. */
	TAILQ_HEAD(offers, offer) offers[OFFER_LISTS];
	struct offer_end abandoned[CLIENTS_MAX]; /* the last offers of clients that died */
	unsigned nabandoned;
	pthread_cond_t offer_ended;
	struct tallies queue_tallies;
	struct tallies lease_tallies;
	struct past_counts past;
};

/* On `proxy` the controller's thread fills the two tables, so a client can publish only what it
 * has really written. */
struct client_writes {
	struct lease *lease;
	struct gnv_span span;
	uint64_t dir;      /* that a new file is for; or 0 */
	uint32_t *written; /* a bit for each whole block */
	uint32_t *crcs;
	uint64_t ncrashes[PROTO_MAX_MEMBERS];
	atomic_uint *fresh; /* for the guard */
};

/* What an ID stands for. */
struct client_lease {
	struct connection *conn;
	struct lease *lease;          /* NULL once recalled or offered */
	struct client_writes *writes; /* for a write lease */
	struct offer *offer;          /* in place of a lease */
	uint64_t parked_dir;          /* where its file waits to be renamed; or 0 */
	uint32_t id;
	enum proto_lease_kind kind;
	bool verify;
	struct soft_namespace ns;
	uint32_t nsid;
	struct tally tally; /* begun if it has counters */
	bool listed;        /* stale_lock: on the connection's stale list */
	LIST_ENTRY(client_lease) link;
};

struct client_mapping {
	struct dma_region region;
	uint64_t iova;
	LIST_ENTRY(client_mapping) link;
};

/* A way to serve queue pairs. Requests have been checked no further than their size. */
struct route_ops {
	/* Sets mapping->iova, which arrives as the client's own address. */
	int (*map)(struct connection *conn, struct client_mapping *mapping, struct diag *diag);
	int (*unmap)(struct connection *conn, struct client_mapping *mapping);
	int (*queue_create)(struct connection *conn, const struct proto_queue_spec *spec,
			    struct proto_queue *out, struct diag *diag);
	int (*queue_stop)(struct connection *conn, uint32_t id);
	int (*queue_delete)(struct connection *conn, uint32_t id);
	void (*set_polling)(struct connection *conn, bool polling);
	/* Optional. After detach, no command of ours names the lease's blocks. */
	int (*add_lease)(struct connection *conn, struct client_lease *lease);
	void (*detach)(struct connection *conn, struct client_lease *lease);
	void (*close)(struct connection *conn);
};

struct connection {
	struct clients *clients;
	LIST_ENTRY(connection) link;
	pthread_t thread;
	atomic_bool ended;
	int sock;
	int stray_fd; /* what a client offered in place of a socket; then `sock` is -1 */
	int pidfd;    /* -1 if the client's process cannot be watched */
	struct ucred peer;
	struct caller caller; /* set by the hello */

	const struct route_ops *route; /* NULL before the hello */
	struct soft_controller *soft;
	struct ssd_route *ssd;
	struct dma_region shared_region;
	struct proto_shared *shared; /* set and cleared under clients.lock */

	LIST_HEAD(, client_mapping) mappings;
	unsigned nmappings;
	uint64_t mapped_bytes;
	unsigned nqueues;
	struct tally *queue_tallies[PROTO_MAX_QUEUES]; /* by ID */

	struct client_lease **leases; /* by ID, up to PROTO_MAX_LEASES */
	uint32_t lease_ids_used;      /* no ID from here on is taken */
	uint32_t nfree_ids;
	uint32_t free_ids[PROTO_MAX_LEASES]; /* below that */
	uint32_t next_to_recall;
	uint32_t nputs;         /* that have been done */
	struct offer *building; /* whose last piece has not come */
	uint64_t nextents;
	uint64_t reserved_bytes;
	int stale_fd; /* added to when the list below grows */
	pthread_mutex_t stale_lock;
	LIST_HEAD(, client_lease) stale;

	/* What the last request with a reply made, for PROTO_CANCEL. */
	struct proto_request undo; /* a ping if nothing but these leases */
	uint32_t nmade;
	uint32_t made[PROTO_MAX_LIST];
};

/* From here on, no command can reach the lease's blocks. */
static inline void route_detach(struct client_lease *held)
{
	if (held->nsid)
		held->conn->route->detach(held->conn, held);
	held->nsid = 0;
}

/* stats.c. Ending a tally keeps its counts, and zeroes them for the next. */
void tally_begin(struct clients *clients, struct tally *tally);
void tally_end(struct clients *clients, struct tally *tally);

/* tokens.c. Redeeming gives -ESTALE and a zeroed grant for a token that is unknown or over. */
int tokens_init(struct tokens *tokens);
void tokens_issue(struct clients *clients, const struct grant *grant, struct attach_token *out);
int tokens_redeem(struct clients *clients, const struct attach_token *token, struct grant *out);

/* writers.c */
int public_init(struct clients *clients);

/* clients.c: bracket a connection's work, during which the pulse moves. */
void clients_begin_work(struct clients *clients);
void clients_end_work(struct clients *clients);

/* admit.c. Admitting takes over a socket that was accepted. */
void admit_socket(struct clients *clients, int sock);
void connection_free(struct connection *conn);

/* refusal.c. Explaining returns `err`, and fills an empty `diag` if descriptors have run out. */
int refusal_explain(int err, struct diag *diag);
/* Answers the hello, which need not have come yet, and never waits. */
void refusal_send(int sock, int err, const struct diag *why);
/* If the message that waits is another version's hello, refuses that client and returns true. */
bool refusal_of_version(struct connection *conn);

/* connection.c: a connection's thread. */
void *connection_run(void *conn);

/* table.c */
int table_fetch_extents(struct connection *conn, const struct proto_request *request);
int table_fetch_checksums(struct connection *conn, const struct proto_request *request);
int table_fill(struct connection *conn, const struct proto_request *request,
	       const struct proto_fds *fds);

/* lease.c. Creating gives an ID with one user, or NULL. Adopting then gives it a lease. */
struct client_lease *leases_create(struct connection *conn, enum proto_lease_kind kind);
int leases_adopt(struct client_lease *held, struct lease *lease);
/* Ends all that adopting began, but leaves the lease itself to the caller. */
void leases_disown(struct client_lease *held);
void leases_note_stale(void *held);
/* How many more extents the client may have, once its idle leases have made way; or -1. */
int64_t leases_make_room(struct connection *conn);
void leases_export_extents(const struct connection *conn, const struct lease_extent *extents,
			   uint64_t count, struct gnv_extent *out);
void leases_put(struct connection *conn, uint32_t id);
void leases_put_through(struct connection *conn, uint32_t nputs);
void leases_recall_stale(struct connection *conn);
void leases_put_all(struct connection *conn);
struct client_lease *leases_find(const struct connection *conn, uint32_t id);

/* take.c */
int take_leases(struct connection *conn, const struct proto_request *request, struct diag *diag);
int take_check_access(const struct grant *grant, bool writes, struct diag *diag);
int take_refuse(struct diag *diag);

/* write.c. Recording refuses a `held` that is NULL. */
int writes_reserve(struct client_lease *held, uint64_t ino, uint64_t off_bytes, uint64_t len_bytes,
		   struct diag *diag);
int writes_record(const struct client_lease *held, const struct proto_record *record,
		  const struct proto_request *request);
int writes_explain(int err, struct diag *diag);
void writes_release(struct connection *conn, struct client_writes *writes);

/* offer.c. The stream is the shared transfer's, and reading it gives NULL past its end. */
struct stream {
	const uint8_t *at;
	size_t left_bytes;
};

const void *stream_read(struct stream *stream, size_t len_bytes);
int stream_read_piece(struct stream *stream, struct proto_piece *piece, struct stream *following);
int offer_add(struct offer *offer, const struct proto_piece *piece, struct stream *following);
int offer_apply(struct offer *offer);
void offer_clear(struct offer *offer);
int offers_make(struct connection *conn, const struct proto_request *request, struct diag *diag);
void offers_drop_unfinished(struct connection *conn);

/* publish.c. `held` may be NULL. */
void publish_list(struct offer *offer);
int publish_outcome(struct client_lease *held, bool withdraw, struct diag *diag);
void publish_release(struct offer *offer);
void publish_abandon(struct connection *conn); /* before its leases are put */

/* names.c */
void names_init(struct clients *clients);
int names_find(struct clients *clients, const struct grant *grant, const char *name,
	       struct lease **out, bool *referenced);
int names_install(struct connection *conn, const struct proto_request *request, struct diag *diag);
void names_unpark(struct clients *clients, uint64_t dir, uint64_t ino);

/* proxy.c and ssd.c. Opening sets conn->route, fills in the hello and the shared
 * members, and returns the eventfd that wakes whoever watches the doorbells. */
int proxy_route_open(struct connection *conn, struct proto_hello *hello);
int ssd_route_open(struct connection *conn, struct proto_hello *hello, struct diag *diag);

/* NULL past the last member, and on `proxy`. */
struct ssd *ssd_route_member(const struct connection *conn, uint32_t member);

/* Whether this client may have the SSDs' own queues. If not, `why` has the fix. */
bool ssd_route_allowed(const struct connection *conn, struct diag *why);
int ssd_route_labels(struct connection *conn, struct diag *diag);
int ssd_route_doorbells(struct connection *conn, uint32_t member, struct proto_reply *reply,
			struct proto_fds *fds);

#endif
