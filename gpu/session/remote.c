/* The connection to a daemon. */
#include "gpu/session/remote.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpu/error.h"

#define HELLO_TRIES 8

static int map(struct session *session, uintptr_t address, size_t len_bytes, int fd, bool is_device,
	       uint64_t *iova)
{
	struct proto_request request = { .op = PROTO_MAP,
					 .map = { address, len_bytes, is_device } };
	struct proto_reply reply;
	int err = remote_call(remote_of(session), &request, fd, &reply, NULL);

	if (!err)
		*iova = reply.iova;
	return err;
}

static void unmap(struct session *session, uint64_t iova)
{
	remote_tell(remote_of(session), (struct proto_request){ PROTO_UNMAP, .map.address = iova });
}

static int queue_create(struct session *session, const struct proto_queue_spec *spec,
			struct proto_queue *queue)
{
	struct proto_request request = { .op = PROTO_QUEUE_CREATE, .queue = *spec };
	struct proto_reply reply;
	int err = remote_call(remote_of(session), &request, -1, &reply, NULL);

	if (!err)
		*queue = reply.queue;
	return err;
}

static void queue_stop(struct session *session, uint32_t id)
{
	remote_fence(remote_of(session),
		     (struct proto_request){ .op = PROTO_QUEUE_STOP, .id = id });
}

static void queue_delete(struct session *session, uint32_t id)
{
	remote_fence(remote_of(session),
		     (struct proto_request){ .op = PROTO_QUEUE_DELETE, .id = id });
}

static void queue_abandon(struct session *session, uint32_t id)
{
	remote_tell(remote_of(session), (struct proto_request){ .op = PROTO_QUEUE_STOP, .id = id });
}

static void set_polling(struct session *session, bool polling)
{
	remote_tell(remote_of(session), (struct proto_request){ .op = PROTO_POLL, .id = polling });
}

static int catch_up(struct session *session, const struct source *source, uint64_t *size_bytes)
{
	*size_bytes = UINT64_MAX;
	return remote_deliver_mapped_pages(session, source);
}

static int ping(struct session *session)
{
	struct proto_reply reply;

	return remote_call(remote_of(session), &(struct proto_request){ .op = PROTO_PING }, -1,
			   &reply, NULL);
}

int remote_label_crcs(struct session *session, uint32_t *crcs)
{
	struct remote *remote = remote_of(session);
	struct proto_reply reply;
	int err = remote_lock(remote);

	if (err)
		return err;
	err = remote_call_locked(remote, &(struct proto_request){ .op = PROTO_LABELS }, &reply,
				 NULL);
	if (!err)
		memcpy(crcs, remote->shared->transfer.crcs,
		       session->hello.nmembers * sizeof(*crcs));
	remote_unlock(remote);
	return err;
}

int remote_stats(struct session *session, struct gnv_volume_stats *stats)
{
	struct proto_reply reply;
	int err = remote_call(remote_of(session), &(struct proto_request){ .op = PROTO_STATS }, -1,
			      &reply, NULL);

	if (!err)
		*stats = reply.stats;
	return err;
}

static int map_member_doorbells(struct session *session, uint32_t member, struct doorbells *out)
{
	struct proto_request request = { .op = PROTO_DOORBELLS, .id = member };
	struct proto_reply reply;
	struct proto_fds fds;
	int err = remote_call(remote_of(session), &request, -1, &reply, &fds);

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

	for (struct unsent *unsent; (unsent = remote->unsent); free(unsent))
		remote->unsent = unsent->next;
	remote_unmap_doorbells(session);
	dma_release(&remote->shared_region);
	dma_release(&remote->public_region);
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
		err = dma_attach(&remote->public_region, fds->fd[1], sizeof(*remote->public),
				 false);
	if (err)
		return fail_errno(err, "cannot share memory with the daemon");
	dma_keep_sparse(&remote->shared_region);
	remote->shared = (struct proto_shared *)remote->shared_region.ptr;
	remote->public = (const struct proto_public *)remote->public_region.ptr;
	if (fds->count == 4) {
		close_if_open(remote->pidfd);
		remote->pidfd = fds->fd[--fds->count];
	}
	session->wake_fd = fds->fd[--fds->count];
	session->hello = reply->hello;
	session->reason = reply->text;
	session->path = PATH_PROXY;
	session->queue_counters = remote->shared->queue_counters;
	session->nchanges = &remote->shared->nchanges;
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
			      ?: remote_call(remote, &request, -1, &reply, &fds);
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
		.queue_abandon = queue_abandon,
		.set_polling = set_polling,
		.take = remote_take,
		.publish = remote_publish,
		.catch_up = catch_up,
		.lease_put = remote_lease_put,
		.announce_puts = remote_announce_puts,
		.ping = ping,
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
	pthread_mutex_init(&remote->put_lock, NULL);
	remote->sock = remote->pidfd = remote->session.wake_fd = -1;
	snprintf(remote->session.socket, sizeof(remote->session.socket), "%s", socket);
	err = greet(remote, source);
	if (err)
		close_session(&remote->session);
	else
		*out = &remote->session;
	return err;
}
