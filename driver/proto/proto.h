/* The protocol between libgpunvme and the daemon: fixed-size requests and replies on a
 * SOCK_SEQPACKET socket, one at a time, with descriptors attached. Lists go in shared memory.
 *
 * A connection has one route for its life: the daemon's software controller, or the SSDs' own
 * queues. Whatever it holds is drained and released when it closes. */
#ifndef DRIVER_PROTO_PROTO_H
#define DRIVER_PROTO_PROTO_H

#include <inttypes.h>
#include <limits.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/diag.h"
#include "driver/proto/attach_ioctl.h"
#include "driver/proto/counters.h"
#include "gpunvme.h"
#include "gpunvme/map.h"

#define PROTO_VERSION 2 /* a library and a daemon work together only if theirs are equal */
#define PROTO_MAX_FDS 4
#define PROTO_MAX_MEMBERS 64
#define PROTO_MAX_QUEUES 2048U
#define PROTO_MAX_LEASES 65536U
#define PROTO_MAX_LIST 4096U  /* leases taken, or offers made, by one request */
#define PROTO_MAX_NAMES 1024U /* the first wants of a request, which alone can have one */
#define PROTO_INLINE_EXTENTS 16384U
#define PROTO_INLINE_CRCS 4096U       /* of one lease */
#define PROTO_PIECE_BYTES (64U << 10) /* that are offered with no lease */
#define PROTO_STREAM_BYTES (2U << 20)
#define PROTO_TRANSFER_BYTES (256U << 10)
#define PROTO_TABLE_CRCS (1U << 22) /* in one request, which holds the connection up */
#define PROTO_RECORD_BLOCKS 32768U
#define PROTO_MAX_RESERVED_BYTES (UINT64_C(1) << 40) /* in a connection's write leases */
#define PROTO_WRITERS 16384U /* words in the table of writers, which inodes share by hash */

enum proto_op {
	PROTO_HELLO,     /* hello -> hello; sends the shared page, the public one, an eventfd, and
			  * with the SSDs' own queues the daemon's pidfd */
	PROTO_DOORBELLS, /* id: a member -> doorbells; sends the BAR and the controller's lock */
	PROTO_MAP,       /* map, and a descriptor -> iova */
	PROTO_UNMAP,     /* map.address: the iova */
	PROTO_QUEUE_CREATE, /* queue -> queue */
	PROTO_QUEUE_STOP,   /* id. No DMA follows the reply */
	PROTO_QUEUE_DELETE, /* id. The same, and the client promises never to ring it again */
	PROTO_POLL,         /* id: whether a GPU may ring, which wakes nobody */
	/* list, and transfer.take. With hello.sends_keys, a struct cipher_key for each new lease
	 * comes before the reply, in a message of its own. */
	PROTO_LEASE_TAKE,
	PROTO_LEASE_EXTENTS,   /* fetch -> shared transfer */
	PROTO_LEASE_CHECKSUMS, /* fetch -> shared transfer */
	PROTO_LEASE_TABLE,     /* fetch, and a sealed memfd -> checksums in that memory */
	PROTO_LEASE_RECORD,    /* record, and the shared transfer; on the SSDs' own queues only */
	PROTO_OFFER,           /* list, and transfer.offer */
	PROTO_OUTCOME, /* id: an offer, withdraw -> how it ended; -EAGAIN if it has not begun */
	PROTO_INSTALL, /* list, and transfer.offer: a new file's lease and its name in each piece */
	PROTO_CANCEL,  /* lets go of what the last request with a reply made, which came too late */
	PROTO_LABELS,  /* -> transfer.crcs: of each SSD's block 0, which a probe reads */
	PROTO_PING,
	PROTO_STATS, /* -> stats */
};

enum proto_lease_kind {
	PROTO_LEASE_SNAPSHOT, /* never goes stale, and is never recalled */
	PROTO_LEASE_WRITE,    /* of fresh blocks */
	PROTO_LEASE_WATCH,    /* of none; any change makes it stale, and moves `nchanges` */
	PROTO_LEASE_CURRENT,
};

/* The token says which file: its own, the one that has the want's name in its folder, or a new one
 * there. Neighbours that share a file's token and `no_verify` show one version of that file. */
struct proto_want {
	struct attach_token token;
	uint64_t off_bytes, len_bytes;
	uint64_t from_bytes, to_bytes; /* see struct lease_wish */
	uint64_t no_verify;
};

#define PROTO_ABSENT UINT32_MAX

struct proto_granted {
	int32_t err;         /* for a name, -EACCES unless the answer is plain */
	uint32_t id;         /* may be that of the one before */
	uint32_t nsid;       /* software controller only */
	uint32_t referenced; /* the kernel may know the name, and so have something mounted on it */
	uint64_t ino;
	uint64_t size_bytes;
	uint64_t first_block, end_block;
	/* SSD only. */
	uint64_t nextents;
	uint32_t first_extent, first_crc; /* in the transfer, or PROTO_ABSENT */
};

enum {
	PROTO_PIECE_FIRST = 1 << 0, /* of an offer, whose pieces may take several requests */
	PROTO_PIECE_LAST = 1 << 1,
	PROTO_PIECE_LEASE = 1 << 2,
	/* What follows a lease's piece, in this order. Any other bytes come last. */
	PROTO_PIECE_HEAD = 1 << 3,
	PROTO_PIECE_TAIL = 1 << 4,
	PROTO_PIECE_RECORD = 1 << 5, /* the words of a struct proto_record that it needs */
};

/* Part of an offer. The offer takes a lease's blocks over, but the client still puts its ID. */
struct proto_piece {
	struct attach_token token;
	uint64_t off_bytes; /* of bytes that have no lease */
	uint32_t lease;
	uint32_t flags;
	uint64_t following_bytes;
};

/* One for each last piece. An offer has a lease's ID, and is put like one. */
struct proto_offered {
	int32_t err;
	uint32_t id;
	uint64_t end_bytes;  /* of what was written; with 0 there is nothing to publish */
	uint64_t parked_ino; /* if not 0, an installed file has PROTO_PARKED_NAME instead */
};

#define PROTO_PARKED_NAME ".gnv-%" PRIx64

/* What a client has written of some of a write lease's whole blocks. */
struct proto_record {
	uint32_t written[PROTO_RECORD_BLOCKS / 32];
	uint32_t crcs[PROTO_RECORD_BLOCKS];
};

struct proto_queue_spec {
	uint64_t sq_iova;
	uint64_t cq_iova;
	uint64_t signals_iova; /* 0 when the client rings the SSD itself */
	uint32_t depth;
	uint32_t member;
	uint32_t for_kernels;
};

struct proto_queue {
	uint32_t id;
	uint32_t sq_doorbell_off_bytes;
	uint32_t cq_doorbell_off_bytes;
};

struct proto_request {
	uint32_t op;
	uint32_t id;
	union {
		struct {
			uint32_t version;
			uint32_t want_ssd;
			struct attach_token token;
		} hello;
		struct {
			uint64_t address; /* in the client; the software controller's iova */
			uint64_t len_bytes;
			uint32_t is_device; /* a dma-buf, not a sealed memfd */
		} map;
		struct proto_queue_spec queue;
		struct {
			uint32_t count;
			uint32_t kind; /* of leases */
		} list;
		struct {
			uint64_t first; /* a multiple of 32 */
			uint64_t count;
		} record;
		uint32_t withdraw; /* if it has not begun, it never will */
		struct {
			uint64_t first_extent;
			uint64_t skip_blocks; /* of that extent; checksums only */
			uint64_t count;
			uint64_t table_off_bytes;
		} fetch;
	};
	uint32_t nputs;   /* the shared count when it was sent: those come first */
	uint32_t one_way; /* there is no reply */
};

struct proto_member {
	uint32_t nsid;
	uint32_t lba_shift; /* as in struct gnv_member */
	uint32_t max_blocks;
	uint32_t max_depth;
	uint16_t crdt[3]; /* see gnv_retry_delay_ms() */
};

/* A software controller, as a member. Each lease has its own NSID. */
#define PROTO_SOFT_MEMBER                                                                          \
	((struct proto_member){ .max_blocks = GNV_PRP_ENTRIES, .max_depth = GNV_MAX_DEPTH })

struct proto_hello {
	uint32_t is_ssd; /* if not, `text` says why, and there is one member */
	uint32_t nmembers;
	uint32_t stripe_shift;
	uint32_t dma_align;
	uint32_t no_uring; /* the software controller runs on threads */
	uint32_t buffered; /* or without O_DIRECT */
	uint64_t member_first_block;
	uint64_t nodes;      /* the members' NUMA nodes, as a node_set */
	uint32_t sends_keys; /* the client does the cipher */
	uint32_t reserved;
};

struct proto_reply {
	int32_t err;
	uint32_t version; /* the daemon's */
	union {
		struct proto_hello hello; /* the members are in the shared transfer */
		struct {
			uint64_t off_bytes;
			uint64_t len_bytes;
		} doorbells;
		uint64_t iova;
		struct proto_queue queue;
		struct gnv_volume_stats stats;
	};
	struct diag text; /* for a list, of its first failure */
};

/* How a connection's first message starts in every version, whatever its length. */
struct proto_greeting {
	uint32_t op;
	uint32_t unused;
	uint32_t version;
};

static_assert(PROTO_HELLO == 0 && offsetof(struct proto_request, op) == 0 &&
		      offsetof(struct proto_request, hello.version) == 8 &&
		      offsetof(struct proto_greeting, version) == 8 &&
		      offsetof(struct proto_reply, err) == 0 &&
		      offsetof(struct proto_reply, version) == 4,
	      "the first message and its reply start alike in every version");

/* A caller adds itself to nusers, then looks at stale. The daemon sets stale, then looks at
 * nusers, and takes the blocks back if that is 0. Both use sequentially consistent accesses. */
struct proto_lease_state {
	uint32_t stale;     /* the daemon's */
	uint32_t nusers;    /* the client's, but it starts at 1 */
	uint32_t published; /* the daemon's; set when an offer has succeeded, to spare a request */
};

/* One for each connection. The daemon bases nothing on it but this client's own safety. */
struct proto_shared {
	uint32_t nresets;  /* the daemon's; every queue made before it moved may be dead */
	uint32_t fenced;   /* the daemon's; it has ended the connection, and all DMA of it */
	uint32_t nchanges; /* the daemon's; a futex, which moves after a watch has gone stale */

	/* Where each side last ran. Neither polls for the other on that CPU: see backoff_cpu(). */
	uint32_t client_cpu, daemon_cpu;

	/* The client puts leases by adding their IDs to this ring. It then clears `asleep`, and if
	 * that was set sends a ping. Both sides use sequentially consistent accesses. */
	uint32_t asleep;
	uint32_t nputs;
	uint32_t puts[PROTO_MAX_LEASES];

	struct proto_lease_state leases[PROTO_MAX_LEASES];
	union {
		struct proto_member members[PROTO_MAX_MEMBERS];
		struct gnv_extent extents[PROTO_TRANSFER_BYTES / sizeof(struct gnv_extent)];
		uint32_t crcs[PROTO_TRANSFER_BYTES / sizeof(uint32_t)];
		struct proto_record record;
		struct proto_take {
			struct proto_want wants[PROTO_MAX_LIST];
			char names[PROTO_MAX_NAMES][NAME_MAX + 1];
			struct proto_granted granted[PROTO_MAX_LIST];
			struct gnv_extent extents[PROTO_INLINE_EXTENTS];
			uint32_t crcs[PROTO_TRANSFER_BYTES / sizeof(uint32_t)];
		} take;
		struct proto_offer {
			struct proto_offered offered[PROTO_MAX_LIST];
			uint8_t stream[PROTO_STREAM_BYTES]; /* pieces, with no padding */
		} offer;
	} transfer;
	/* The client adds to them. The daemon sums them, and zeroes one when its ID is freed. */
	struct gnv_counters queue_counters[PROTO_MAX_QUEUES];
	struct gnv_counters lease_counters[PROTO_MAX_LEASES];
};

/* One for all connections, which may only read it. */
struct proto_public {
	uint32_t writers[PROTO_WRITERS];
	uint32_t pulse; /* moves every PROTO_PULSE_MS while a request is being served */
};

#define PROTO_PULSE_MS 10

struct proto_fds {
	int fd[PROTO_MAX_FDS];
	unsigned count;
};

void proto_explain_mismatch(uint32_t daemon_version, uint32_t library_version, struct diag *out);

/* Returns the length of the address. */
socklen_t proto_address(const char *name, struct sockaddr_un *address);

/* `fds` may be NULL. Both return 0, -ENOTCONN once the peer has gone, or another -errno. */
int proto_send(int sock, const void *message, size_t len_bytes, const struct proto_fds *fds);

/* -EPROTO for a message of another length, and -EMFILE for one whose descriptors did not all
 * arrive. After an error no descriptor is left open. */
int proto_receive(int sock, void *message, size_t len_bytes, struct proto_fds *fds);

void proto_close_fds(struct proto_fds *fds);

#endif
