/* The connection to a daemon. */
#include "gpu/session/remote.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpu/error.h"

#define UNSEEN_EXIT_MS 1000
#define HELLO_TRIES 8

int remote_refused(int err, struct diag *text)
{
	text->text[sizeof(text->text) - 1] = '\0';
	return *text->text ? fail(err, "%s", text->text)
			   : fail_errno(err, "the volume's daemon refused");
}

int remote_call_locked(struct remote *remote, const struct proto_request *request, int fd,
		       struct proto_reply *reply, struct proto_fds *fds)
{
	struct proto_fds out = { { fd }, fd >= 0 }, in = { .count = 0 };
	int err = proto_send(remote->sock, request, sizeof(*request), &out);

	/* A daemon that turns us away leaves its reason, and may be gone before the hello. */
	if (!err || (err == -ENOTCONN && request->op == PROTO_HELLO))
		err = proto_receive(remote->sock, reply, sizeof(*reply), &in);
	if (err == -ENOTCONN)
		return fail(err, "the volume's daemon has gone; mount the volume again");
	if (err)
		return fail_errno(err, "cannot talk to the volume's daemon");
	reply->text.text[sizeof(reply->text.text) - 1] = '\0';
	if (fds && reply->err >= 0)
		*fds = in;
	else
		proto_close_fds(&in);
	return reply->err >= 0 ? 0 : remote_refused(reply->err, &reply->text);
}

static int call(struct remote *remote, const struct proto_request *request, int fd,
		struct proto_reply *reply, struct proto_fds *fds)
{
	int err;

	pthread_mutex_lock(&remote->lock);
	err = remote_call_locked(remote, request, fd, reply, fds);
	pthread_mutex_unlock(&remote->lock);
	return err;
}

static int remote_call(struct remote *remote, const struct proto_request *request,
		       struct proto_reply *reply)
{
	return call(remote, request, -1, reply, NULL);
}

/* A killed daemon's socket may close before its SSDs stop, but they stop before it has exited. */
static void await_fence(const struct remote *remote)
{
	struct pollfd watch = { .fd = remote->pidfd, .events = POLLIN };

	if (!gnv_load_acquire(&remote->shared->fenced))
		TEMP_FAILURE_RETRY(poll(&watch, 1, remote->pidfd < 0 ? UNSEEN_EXIT_MS : -1));
}

/* For letting go of something, often after a failure whose message must stand. A daemon that has
 * gone has let go of everything. */
static void tell(struct session *session, const struct proto_request *request)
{
	struct diag before = *error_diag();
	struct proto_reply reply;

	if (remote_call(remote_of(session), request, &reply) == -ENOTCONN &&
	    request->op != PROTO_LEASE_PUT)
		await_fence(remote_of(session));
	*error_diag() = before;
}

void remote_tell(struct session *session, enum proto_op op, uint32_t id)
{
	tell(session, &(struct proto_request){ .op = op, .id = id });
}

static int map(struct session *session, uintptr_t address, size_t len_bytes, int fd, bool is_device,
	       uint64_t *iova)
{
	struct proto_request request = { .op = PROTO_MAP,
					 .map = { address, len_bytes, is_device } };
	struct proto_reply reply;
	int err = call(remote_of(session), &request, fd, &reply, NULL);

	if (!err)
		*iova = reply.iova;
	return err;
}

static void unmap(struct session *session, uint64_t iova)
{
	tell(session, &(struct proto_request){ .op = PROTO_UNMAP, .map.address = iova });
}

static int queue_create(struct session *session, const struct proto_queue_spec *spec,
			struct proto_queue *queue)
{
	struct proto_request request = { .op = PROTO_QUEUE_CREATE, .queue = *spec };
	struct proto_reply reply;
	int err = remote_call(remote_of(session), &request, &reply);

	if (!err)
		*queue = reply.queue;
	return err;
}

static void queue_stop(struct session *session, uint32_t id)
{
	remote_tell(session, PROTO_QUEUE_STOP, id);
}

static void queue_delete(struct session *session, uint32_t id)
{
	remote_tell(session, PROTO_QUEUE_DELETE, id);
}

static void set_polling(struct session *session, bool polling)
{
	remote_tell(session, PROTO_POLL, polling);
}

int remote_stats(struct session *session, struct gnv_volume_stats *stats)
{
	struct proto_reply reply;
	int err = remote_call(remote_of(session), &(struct proto_request){ .op = PROTO_STATS },
			      &reply);

	if (!err)
		*stats = reply.stats;
	return err;
}

static int map_member_doorbells(struct session *session, uint32_t member, struct doorbells *out)
{
	struct proto_request request = { .op = PROTO_DOORBELLS, .id = member };
	struct proto_reply reply;
	struct proto_fds fds;
	int err = call(remote_of(session), &request, -1, &reply, &fds);

	if (err)
		return err;
	err = fds.count == 2 ? dma_attach_device(&out->region, fds.fd[0], reply.doorbells.off_bytes,
						 reply.doorbells.len_bytes)
			     : -EPROTO;
	if (!err)
		out->lock_fd = fds.fd[--fds.count];
	proto_close_fds(&fds);
	if (err)
		return fail(err, "cannot map the SSD's doorbells (%s); boot with iomem=relaxed",
			    strerror(-err));
	return 0;
}

int remote_map_doorbells(struct session *session)
{
	int err = 0;

	session->doorbells = calloc(session->hello.nmembers, sizeof(*session->doorbells));
	if (!session->doorbells)
		return fail_errno(-ENOMEM, "cannot map the SSD's doorbells");
	for (uint32_t i = 0; i < session->hello.nmembers && !err; i++)
		err = map_member_doorbells(session, i, &session->doorbells[i]);
	return err;
}

void remote_unmap_doorbells(struct session *session)
{
	for (uint32_t i = 0; session->doorbells && i < session->hello.nmembers; i++) {
		struct doorbells *doorbells = &session->doorbells[i];

		if (!doorbells->region.ptr)
			continue;
		if (!cuda_unpin(&doorbells->pin, doorbells->region.ptr))
			dma_retire(&doorbells->region);
		dma_release(&doorbells->region);
		close(doorbells->lock_fd);
	}
	free(session->doorbells);
	session->doorbells = NULL;
}

static bool is_alive(struct session *session)
{
	struct pollfd watch = { .fd = remote_of(session)->sock, .events = POLLRDHUP };

	return poll(&watch, 1, 0) <= 0;
}

static void abandon(struct session *session)
{
	for (uint32_t i = 0; session->doorbells && i < session->hello.nmembers; i++)
		close(session->doorbells[i].lock_fd);
	close(session->wake_fd);
	close(remote_of(session)->sock);
	close_if_open(remote_of(session)->pidfd);
}

static void close_session(struct session *session)
{
	struct remote *remote = remote_of(session);

	remote_unmap_doorbells(session);
	dma_release(&remote->shared_region);
	dma_release(&remote->writers_region);
	close_if_open(session->wake_fd);
	close_if_open(remote->sock);
	close_if_open(remote->pidfd);
	free(remote);
}

static int accept_hello(struct remote *remote, const struct proto_reply *reply,
			struct proto_fds *fds)
{
	struct session *session = &remote->session;
	uint32_t nmembers = reply->hello.nmembers;
	int err = fds->count >= 3 && nmembers && nmembers <= PROTO_MAX_MEMBERS ? 0 : -EPROTO;

	if (!err)
		err = dma_attach(&remote->shared_region, fds->fd[0], sizeof(*remote->shared), true);
	if (!err)
		err = dma_attach(&remote->writers_region, fds->fd[1],
				 PROTO_WRITERS * sizeof(uint32_t), false);
	if (err)
		return fail_errno(err, "cannot share memory with the daemon");
	dma_keep_sparse(&remote->shared_region);
	remote->shared = (struct proto_shared *)remote->shared_region.ptr;
	if (fds->count == 4) {
		close_if_open(remote->pidfd);
		remote->pidfd = fds->fd[--fds->count];
	}
	session->wake_fd = fds->fd[--fds->count];
	session->hello = reply->hello;
	session->reason = reply->text;
	session->path = PATH_PROXY;
	session->queue_counters = remote->shared->queue_counters;
	session->nresets = reply->hello.is_ssd ? &remote->shared->nresets : NULL;
	memcpy(session->members, remote->shared->transfer.members, sizeof(session->members));
	return 0;
}

static int greet(struct remote *remote, const struct source *source)
{
	struct proto_request request = { .op = PROTO_HELLO, .hello.version = PROTO_VERSION };
	struct proto_reply reply;
	struct proto_fds fds;
	int err = -ESTALE;

	request.hello.want_ssd = remote->session.settings.best_path < PATH_PROXY;
	/* A flood of other tokens can push ours out before we use it. */
	for (int i = 0; i < HELLO_TRIES && err == -ESTALE; i++) {
		close_if_open(remote->sock);
		close_if_open(remote->pidfd);
		remote->sock = remote->pidfd = -1;
		err = remote_connect(remote, source, &request.hello.token)
			      ?: call(remote, &request, -1, &reply, &fds);
	}
	if (err)
		return err;
	err = accept_hello(remote, &reply, &fds);
	proto_close_fds(&fds);
	return err;
}

int remote_open(const struct source *source, const char *socket, const struct settings *settings,
		struct session **out)
{
	static const struct session_ops ops = {
		.map = map,
		.unmap = unmap,
		.queue_create = queue_create,
		.queue_stop = queue_stop,
		.queue_delete = queue_delete,
		.set_polling = set_polling,
		.lease_take = remote_lease_take,
		.lease_enter = remote_lease_enter,
		.lease_leave = remote_lease_leave,
		.lease_put = remote_lease_put,
		.lease_reserve = remote_lease_reserve,
		.lease_publish = remote_lease_publish,
		.is_alive = is_alive,
		.abandon = abandon,
		.close = close_session,
	};
	struct remote *remote = calloc(1, sizeof(*remote));
	int err;

	if (!remote)
		return fail_errno(-ENOMEM, "cannot connect to the daemon");
	session_init(&remote->session, &ops, settings);
	pthread_mutex_init(&remote->lock, NULL);
	remote->sock = remote->pidfd = remote->session.wake_fd = -1;
	snprintf(remote->session.socket, sizeof(remote->session.socket), "%s", socket);
	err = greet(remote, source);
	if (err)
		close_session(&remote->session);
	else
		*out = &remote->session;
	return err;
}
