/* One client's connection: its requests, its memory, and the order in which all is let go. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/backoff.h"
#include "common/util.h"
#include "fs/clients/internal.h"

#define HELLO_TIMEOUT_MS 10000

static void set_shared(struct connection *conn, void *shared)
{
	pthread_mutex_lock(&conn->clients->lock);
	conn->shared = shared;
	pthread_mutex_unlock(&conn->clients->lock);
}

/* Privileges count only on a socket that the privileged process made itself. */
static int identify(struct connection *conn, const struct attach_token *token)
{
	struct grant grant;
	int err = tokens_redeem(conn->clients, token, &grant);

	conn->caller = grant.caller;
	if (conn->caller.pid != conn->peer.pid)
		conn->caller.capabilities = 0;
	conn->caller.uid = conn->peer.uid;
	return err;
}

static int hello(struct connection *conn, const struct proto_request *request,
		 struct proto_reply *reply, struct proto_fds *fds)
{
	const struct lease_layout *layout = lease_layout(conn->clients->config.fs);
	struct diag why_proxy = { "" };
	/* Only one who has a file open here may use up the daemon's threads and memory. */
	int wake_fd, err = identify(conn, &request->hello.token);

	if (!err)
		err = dma_create(&conn->shared_region, "gpunvme-connection", sizeof(*conn->shared));
	if (err)
		return err;
	dma_keep_sparse(&conn->shared_region);
	set_shared(conn, conn->shared_region.ptr);
	conn->leases = calloc(PROTO_MAX_LEASES, sizeof(*conn->leases));
	if (!conn->leases)
		return -ENOMEM;
	if (ssd_route_allowed(conn, &why_proxy) && request->hello.want_ssd)
		wake_fd = ssd_route_open(conn, &reply->hello, &reply->text);
	else
		wake_fd = proxy_route_open(conn, &reply->hello);
	if (wake_fd < 0)
		return wake_fd;
	for (uint32_t i = 0; i < layout->nmembers; i++)
		reply->hello.nodes |= layout->members[i]->nodes;
	reply->text = why_proxy;
	*fds = (struct proto_fds){
		{ conn->shared_region.fd, conn->clients->public_region.fd, wake_fd }, 3
	};
	/* A pidfd reaches across PID namespaces, so only the trusted get one. */
	if (conn->ssd && conn->clients->pidfd >= 0)
		fds->fd[fds->count++] = conn->clients->pidfd;
	return 0;
}

static int attach_memory(const struct connection *conn, const struct proto_request *request, int fd,
			 struct dma_region *region, struct diag *diag)
{
	uint64_t len_bytes = request->map.len_bytes;
	int err;

	if (conn->nmappings >= CLIENT_MAX_MAPPINGS ||
	    conn->clients->nmappings >= CLIENTS_MAX_MAPPINGS)
		return diag_set(
			diag, -ENOMEM,
			"too many buffers (%u for a process, %u for a volume); use fewer, larger ones",
			CLIENT_MAX_MAPPINGS, CLIENTS_MAX_MAPPINGS);
	if (!conn->ssd && len_bytes > CLIENT_MAX_MAPPED_BYTES - conn->mapped_bytes)
		return diag_set(diag, -ENOMEM, "a process may share 256 GiB of buffers at most");
	if (!request->map.is_device)
		return dma_attach(region, fd, len_bytes, true);
	if (!conn->ssd)
		return -EINVAL;
	err = dma_attach_device(region, fd, 0, len_bytes);
	if (err)
		return diag_set(
			diag, err,
			"the daemon cannot map the GPU's dma-buf (%s); that needs a CUDA 13.3 driver",
			strerror(-err));
	/* The GPU driver keeps the pages in its BAR for as long as the dma-buf is open. */
	region->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	return region->fd < 0 ? -errno : 0;
}

static int map(struct connection *conn, const struct proto_request *request,
	       const struct proto_fds *fds, struct proto_reply *reply)
{
	struct client_mapping *mapping;
	int err;

	if (fds->count != 1)
		return -EINVAL;
	mapping = calloc(1, sizeof(*mapping));
	if (!mapping)
		return -ENOMEM;
	mapping->iova = request->map.address;
	err = attach_memory(conn, request, fds->fd[0], &mapping->region, &reply->text);
	if (!err)
		err = conn->route->map(conn, mapping, &reply->text);
	if (err) {
		dma_release(&mapping->region);
		free(mapping);
		return err;
	}
	LIST_INSERT_HEAD(&conn->mappings, mapping, link);
	conn->nmappings++;
	conn->clients->nmappings++;
	conn->mapped_bytes += mapping->region.len_bytes;
	reply->iova = mapping->iova;
	conn->undo = (struct proto_request){ PROTO_UNMAP, .map.address = mapping->iova };
	return 0;
}

static int drop_mapping(struct connection *conn, struct client_mapping *mapping)
{
	int err = conn->route->unmap(conn, mapping);

	if (err)
		return err;
	LIST_REMOVE(mapping, link);
	conn->nmappings--;
	conn->clients->nmappings--;
	conn->mapped_bytes -= mapping->region.len_bytes;
	dma_release(&mapping->region);
	free(mapping);
	return 0;
}

static int unmap(struct connection *conn, uint64_t iova)
{
	struct client_mapping *mapping;

	LIST_FOREACH(mapping, &conn->mappings, link)
		if (mapping->iova == iova)
			return drop_mapping(conn, mapping);
	return -EINVAL;
}

static int queue_create(struct connection *conn, const struct proto_queue_spec *spec,
			struct proto_reply *reply)
{
	struct tally *tally = malloc(sizeof(*tally));
	int err = tally ? conn->route->queue_create(conn, spec, &reply->queue, &reply->text)
			: -ENOMEM;

	if (err) {
		free(tally);
		return err;
	}
	*tally = (struct tally){
		.counters = &conn->shared->queue_counters[reply->queue.id],
		.pid = (uint32_t)conn->peer.pid,
		.depth = spec->depth,
		.member = spec->member,
		.on_ssd = conn->ssd,
		.for_kernels = spec->for_kernels,
	};
	tally_begin(conn->clients, tally);
	conn->queue_tallies[reply->queue.id] = tally;
	conn->undo = (struct proto_request){ .op = PROTO_QUEUE_DELETE, .id = reply->queue.id };
	conn->nqueues++;
	conn->clients->nqueues++;
	return 0;
}

static void forget_queue(struct connection *conn, uint32_t id)
{
	if (!conn->queue_tallies[id])
		return;
	tally_end(conn->clients, conn->queue_tallies[id]);
	free(conn->queue_tallies[id]);
	conn->queue_tallies[id] = NULL;
	conn->nqueues--;
	conn->clients->nqueues--;
}

static int queue_delete(struct connection *conn, uint32_t id)
{
	int err = conn->route->queue_delete(conn, id);

	if (!err)
		forget_queue(conn, id);
	return err;
}

static void forget_request(struct connection *conn)
{
	conn->undo.op = PROTO_PING;
	conn->nmade = 0;
}

static int cancel(struct connection *conn)
{
	if (conn->undo.op == PROTO_UNMAP)
		unmap(conn, conn->undo.map.address);
	if (conn->undo.op == PROTO_QUEUE_DELETE)
		queue_delete(conn, conn->undo.id);
	for (uint32_t i = 0; i < conn->nmade; i++)
		leases_put(conn, conn->made[i]);
	offers_drop_unfinished(conn);
	forget_request(conn);
	return 0;
}

static int dispatch(struct connection *conn, const struct proto_request *request,
		    const struct proto_fds *in, struct proto_reply *reply, struct proto_fds *out)
{
	const struct route_ops *route = conn->route;

	if (!route)
		return request->op == PROTO_HELLO ? hello(conn, request, reply, out) : -EPROTO;
	switch (request->op) {
	case PROTO_DOORBELLS:
		return conn->ssd ? ssd_route_doorbells(conn, request->id, reply, out) : -EPERM;
	case PROTO_LABELS:
		return conn->ssd ? ssd_route_labels(conn, &reply->text) : -EPERM;
	case PROTO_MAP:
		return map(conn, request, in, reply);
	case PROTO_UNMAP:
		return unmap(conn, request->map.address);
	case PROTO_QUEUE_CREATE:
		return queue_create(conn, &request->queue, reply);
	case PROTO_QUEUE_STOP:
		return route->queue_stop(conn, request->id);
	case PROTO_QUEUE_DELETE:
		return queue_delete(conn, request->id);
	case PROTO_POLL:
		route->set_polling(conn, request->id);
		return 0;
	case PROTO_LEASE_TAKE:
		return take_leases(conn, request, &reply->text);
	case PROTO_LEASE_EXTENTS:
		return conn->ssd ? table_fetch_extents(conn, request) : -EPERM;
	case PROTO_LEASE_CHECKSUMS:
		return conn->ssd ? table_fetch_checksums(conn, request) : -EPERM;
	case PROTO_LEASE_TABLE:
		return conn->ssd ? table_fill(conn, request, in) : -EPERM;
	case PROTO_LEASE_RECORD:
		return conn->ssd ? writes_record(leases_find(conn, request->id),
						 &conn->shared->transfer.record, request)
				 : -EPERM;
	case PROTO_OFFER:
		return offers_make(conn, request, &reply->text);
	case PROTO_OUTCOME:
		return publish_outcome(leases_find(conn, request->id), request->withdraw,
				       &reply->text);
	case PROTO_INSTALL:
		return names_install(conn, request, &reply->text);
	case PROTO_CANCEL:
		return cancel(conn);
	case PROTO_PING:
		return 0;
	case PROTO_STATS:
		clients_get_stats(conn->clients, &reply->stats);
		return 0;
	default:
		return -EOPNOTSUPP;
	}
}

/* Returns an error when the connection is over. */
static int serve_request(struct connection *conn)
{
	struct proto_fds in, out = { .count = 0 };
	struct proto_request request;
	struct proto_reply reply;
	int err = proto_receive(conn->sock, &request, sizeof(request), &in);

	if (err && err != -EMFILE)
		return err;
	if (conn->route)
		leases_put_through(conn, request.nputs);
	if (!request.one_way || request.op == PROTO_LEASE_TAKE || request.op == PROTO_OFFER)
		forget_request(conn);
	memset(&reply, 0, sizeof(reply));
	reply.version = PROTO_VERSION;
	reply.err =
		refusal_explain(err ?: dispatch(conn, &request, &in, &reply, &out), &reply.text);
	proto_close_fds(&in);
	err = request.one_way ? 0 : proto_send(conn->sock, &reply, sizeof(reply), &out);
	return conn->route ? err : -EPROTO;
}

enum {
	WATCH_REQUEST,
	WATCH_STALE,
	WATCH_STOP,
	WATCH_EXIT,
	NWATCHES
};

static uint32_t count_puts(const struct connection *conn)
{
	return __atomic_load_n(&conn->shared->nputs, __ATOMIC_SEQ_CST);
}

/* Waits for an event or a put. A put may follow a request, such as the stop of a queue, that it
 * must not overtake. So *nputs counts those that are known to follow none. */
static void await_work(struct connection *conn, struct pollfd *watch, uint32_t *nputs)
{
	for (uint64_t since_ns = now_ns();; backoff_yield()) {
		uint32_t cpu = backoff_cpu();
		bool sleeps = !backoff_may_poll(since_ns) ||
			      cpu == gnv_load_relaxed(&conn->shared->client_cpu);
		int nready;

		gnv_store_relaxed(&conn->shared->daemon_cpu, cpu);
		if (sleeps)
			__atomic_store_n(&conn->shared->asleep, 1, __ATOMIC_SEQ_CST);
		*nputs = count_puts(conn);
		nready = poll(watch, NWATCHES, sleeps && *nputs == conn->nputs ? -1 : 0);
		if (sleeps)
			__atomic_store_n(&conn->shared->asleep, 0, __ATOMIC_SEQ_CST);
		if (nready > 0 || (!nready && *nputs != conn->nputs))
			return;
	}
}

static void serve(struct connection *conn)
{
	struct pollfd watch[NWATCHES] = {
		[WATCH_REQUEST] = { conn->sock, POLLIN, 0 },
		[WATCH_STALE] = { conn->stale_fd, POLLIN, 0 },
		[WATCH_STOP] = { conn->clients->stop_fd, POLLIN, 0 },
		/* A child may have inherited the socket. */
		[WATCH_EXIT] = { conn->pidfd, POLLIN, 0 },
	};
	int err = 0;

	if (TEMP_FAILURE_RETRY(poll(watch, NWATCHES, HELLO_TIMEOUT_MS)) <= 0 ||
	    watch[WATCH_STOP].revents || watch[WATCH_EXIT].revents || refusal_of_version(conn) ||
	    serve_request(conn))
		return;
	while (!err) {
		uint32_t nputs;

		await_work(conn, watch, &nputs);
		if (watch[WATCH_STOP].revents || watch[WATCH_EXIT].revents)
			return;
		clients_begin_work(conn->clients);
		if (watch[WATCH_STALE].revents)
			leases_recall_stale(conn);
		if (watch[WATCH_REQUEST].revents)
			err = serve_request(conn);
		else
			leases_put_through(conn, nputs);
		clients_end_work(conn->clients);
	}
}

/* Nothing is released until no command can name it. The client hears of the end only then, since it
 * takes that as leave to reuse its buffers. An SSD's queue is only stopped: the client may still
 * ring it, so its ID stays taken until the route is closed. */
static void release_all(struct connection *conn)
{
	for (uint32_t id = 0; id < PROTO_MAX_QUEUES; id++)
		if (conn->queue_tallies[id])
			(conn->ssd ? conn->route->queue_stop : conn->route->queue_delete)(conn, id);
	gnv_store_release(&conn->shared->fenced, 1);
	shutdown(conn->sock, SHUT_RDWR);
	publish_abandon(conn);
	offers_drop_unfinished(conn);
	leases_put_all(conn);
	for (struct client_mapping *mapping = LIST_FIRST(&conn->mappings), *next; mapping;
	     mapping = next) {
		next = LIST_NEXT(mapping, link);
		drop_mapping(conn, mapping);
	}
	conn->route->close(conn);
	for (uint32_t id = 0; id < PROTO_MAX_QUEUES; id++)
		forget_queue(conn, id);
}

void *connection_run(void *arg)
{
	struct connection *conn = arg;

	/* It may be a file on a FUSE mount, this one even, whose close would block a worker. */
	close_if_open(conn->stray_fd);
	conn->stray_fd = -1;
	if (conn->sock >= 0)
		serve(conn);
	if (conn->route)
		release_all(conn);
	set_shared(conn, NULL);
	dma_release(&conn->shared_region);
	free(conn->leases);
	conn->ended = true;
	eventfd_write(conn->clients->reap_fd, 1);
	return NULL;
}
