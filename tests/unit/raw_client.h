/* A client that speaks the daemon's protocol by hand, so that it can speak it badly. */
#ifndef TESTS_UNIT_RAW_CLIENT_H
#define TESTS_UNIT_RAW_CLIENT_H

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "driver/proto/signals.h"
#include "fs/clients/internal.h"

#define RAW_DEPTH 8U
#define RAW_IOVA UINT64_C(0x100000)
#define RAW_IOVA_OF(field) (RAW_IOVA + offsetof(struct raw_memory, field))

struct raw_memory {
	alignas(GNV_PAGE_BYTES) struct gnv_sqe sq[RAW_DEPTH];
	alignas(GNV_PAGE_BYTES) struct gnv_cqe cq[RAW_DEPTH];
	alignas(GNV_PAGE_BYTES) struct signals signals;
	alignas(GNV_PAGE_BYTES) uint8_t data[16 * GNV_PAGE_BYTES];
};

struct raw_client {
	struct clients *clients;
	int sock;
	uint32_t pass;
	struct proto_reply reply; /* the last */
	struct proto_fds hello_fds;
	struct dma_region shared_region;
	struct proto_shared *shared;
	struct proto_granted granted; /* the last lease */
	struct proto_offered offered; /* the last offer */
	size_t packed_bytes;
	uint32_t npacked;
	struct dma_region region;
	struct raw_memory *memory;
	uint32_t tail;
};

/* Closes the file that it had open. */
static inline struct attach_token raw_token(struct raw_client *raw, uint64_t ino, int oflags)
{
	struct attach_reply attach;

	clients_detach_file(raw->clients, raw->pass);
	raw->pass = 0;
	clients_attach_file(raw->clients, ino, oflags, &raw->pass, &attach);
	return attach.token;
}

static inline int raw_connect(struct raw_client *raw, struct clients *clients)
{
	struct sockaddr_un address;
	socklen_t len = proto_address(clients->socket_name, &address);

	*raw = (struct raw_client){ clients,
				    .sock = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0) };
	if (connect(raw->sock, (struct sockaddr *)&address, len))
		return -ENOTCONN;
	if (dma_create(&raw->region, "raw", sizeof(*raw->memory)))
		return -ENOMEM;
	raw->memory = (struct raw_memory *)raw->region.ptr;
	return 0;
}

/* Returns the daemon's answer, or the socket's error. `fd` may be -1. */
static inline int raw_call(struct raw_client *raw, struct proto_request request, int fd)
{
	struct proto_fds out = { { fd }, fd >= 0 }, in = { .count = 0 };
	int err;

	request.nputs = raw->shared ? raw->shared->nputs : 0;
	err = proto_send(raw->sock, &request, sizeof(request), &out);
	if (err || request.one_way)
		return err;
	err = proto_receive(raw->sock, &raw->reply, sizeof(raw->reply), &in);
	if (request.op == PROTO_HELLO && !raw->hello_fds.count && in.count) {
		raw->hello_fds = in;
		err = dma_attach(&raw->shared_region, in.fd[0], sizeof(*raw->shared), true);
		raw->shared = (struct proto_shared *)raw->shared_region.ptr;
	} else {
		proto_close_fds(&in);
	}
	return err ? err : raw->reply.err;
}

static inline struct proto_request raw_hello(struct raw_client *raw, uint64_t ino)
{
	return (struct proto_request){ PROTO_HELLO, .hello = { PROTO_VERSION, true,
							       raw_token(raw, ino, O_RDONLY) } };
}

static inline int raw_take(struct raw_client *raw, enum proto_lease_kind kind,
			   struct proto_want want)
{
	int err;

	raw->shared->transfer.take.wants[0] = want;
	err = raw_call(raw, (struct proto_request){ PROTO_LEASE_TAKE, .list = { 1, kind } }, -1);
	raw->granted = raw->shared->transfer.take.granted[0];
	return err ?: raw->granted.err;
}

/* Of the whole file. */
static inline int raw_lease(struct raw_client *raw, uint64_t ino, int oflags)
{
	return raw_take(
		raw, PROTO_LEASE_CURRENT,
		(struct proto_want){ raw_token(raw, ino, oflags), 0, .len_bytes = UINT64_MAX });
}

static inline int raw_put(struct raw_client *raw, uint32_t id)
{
	raw->shared->puts[raw->shared->nputs % PROTO_MAX_LEASES] = id;
	gnv_store_release(&raw->shared->nputs, raw->shared->nputs + 1);
	return raw_call(raw, (struct proto_request){ .op = PROTO_PING }, -1);
}

static inline void raw_pack(struct raw_client *raw, struct proto_piece piece, const void *following,
			    size_t len_bytes)
{
	uint8_t *at = raw->shared->transfer.offer.stream + raw->packed_bytes;

	piece.following_bytes = len_bytes;
	memcpy(mempcpy(at, &piece, sizeof(piece)), following, len_bytes);
	raw->packed_bytes += sizeof(piece) + len_bytes;
	raw->npacked++;
}

/* Sends what was packed, as an offer or an install, and returns the first one's result. */
static inline int raw_send_pieces(struct raw_client *raw, enum proto_op op)
{
	int err = raw_call(raw, (struct proto_request){ op, .list.count = raw->npacked }, -1);

	raw->packed_bytes = raw->npacked = 0;
	raw->offered = raw->shared->transfer.offer.offered[0];
	return err ?: raw->offered.err;
}

static inline struct proto_request raw_map(uint64_t iova)
{
	return (struct proto_request){ PROTO_MAP,
				       .map = { iova, sizeof(struct raw_memory), false } };
}

static inline struct proto_request raw_queue(void)
{
	return (struct proto_request){
		PROTO_QUEUE_CREATE,
		.queue = { RAW_IOVA_OF(sq), RAW_IOVA_OF(cq), RAW_IOVA_OF(signals), RAW_DEPTH, 0,
			   false },
	};
}

/* Says hello, maps its memory and makes a queue. */
static inline int raw_set_up(struct raw_client *raw, uint64_t ino)
{
	return raw_call(raw, raw_hello(raw, ino), -1)
	               ?: raw_call(raw, raw_map(RAW_IOVA), raw->region.fd) ?: raw_call(raw, raw_queue(), -1);
}

static inline void raw_ring(struct raw_client *raw, const struct gnv_sqe *sqe)
{
	uint64_t one = 1;

	raw->memory->sq[raw->tail++ % RAW_DEPTH] = *sqe;
	gnv_store_doorbell(&raw->memory->signals.sq_tail, raw->tail % RAW_DEPTH);
	if (raw->hello_fds.count == 3)
		(void)!write(raw->hello_fds.fd[2], &one, sizeof(one));
}

static inline void raw_close(struct raw_client *raw)
{
	close(raw->sock);
	proto_close_fds(&raw->hello_fds);
	dma_release(&raw->region);
	dma_release(&raw->shared_region);
	clients_detach_file(raw->clients, raw->pass);
}

/* Returns whether the daemon lets go of everything, in a minute at most. */
static inline bool raw_await_nothing_held(struct clients *clients)
{
	for (uint64_t start_ns = now_ns(); now_ns() - start_ns < 60 * NS_PER_S;
	     sleep_ns(NS_PER_US)) {
		struct gnv_volume_stats stats;

		clients_get_stats(clients, &stats);
		if (!(stats.connections | stats.leases | stats.queues | stats.mappings))
			return true;
	}
	return false;
}

#endif
