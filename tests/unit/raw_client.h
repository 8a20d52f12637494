/* A client that speaks the daemon's protocol by hand, so that it can speak it badly. */
#ifndef TESTS_UNIT_RAW_CLIENT_H
#define TESTS_UNIT_RAW_CLIENT_H

#include <errno.h>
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
	struct proto_reply reply; /* the last */
	struct proto_fds hello_fds;
	struct dma_region region;
	struct raw_memory *memory;
	uint32_t tail;
};

static inline struct attach_token raw_token(struct raw_client *raw, uint64_t ino, int oflags)
{
	struct attach_reply attach;

	clients_issue_token(raw->clients, ino, oflags, &attach);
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
	int err = proto_send(raw->sock, &request, sizeof(request), &out)
			  ?: proto_receive(raw->sock, &raw->reply, sizeof(raw->reply), &in);

	if (request.op == PROTO_HELLO && !raw->hello_fds.count)
		raw->hello_fds = in;
	else
		proto_close_fds(&in);
	return err ? err : raw->reply.err;
}

static inline struct proto_request raw_hello(struct raw_client *raw, uint64_t ino)
{
	return (struct proto_request){ PROTO_HELLO, .hello = { PROTO_VERSION, true,
							       raw_token(raw, ino, O_RDONLY) } };
}

static inline struct proto_request raw_lease(struct raw_client *raw, uint64_t ino, int oflags)
{
	return (struct proto_request){ PROTO_LEASE_TAKE,
				       .lease.token = raw_token(raw, ino, oflags) };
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
