/* Requests to a daemon, one at a time, and their timeout.
 *
 * Time counts only while the daemon's pulse stands still and this process runs. A request that has
 * timed out is followed by a cancel, so that the daemon lets go of what it makes. Its reply is then
 * overdue, and the shared transfer stays the daemon's until that has come. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "common/backoff.h"
#include "common/crypto/secret.h"
#include "gpu/error.h"
#include "gpu/session/remote.h"
#include "gpu/session/watchdog.h"

#define UNSEEN_EXIT_MS 1000

struct wait {
	bool patient; /* it never times out */
	uint32_t pulse;
	struct watchdog watchdog;
};

static int check_wait(struct remote *remote, struct wait *wait)
{
	uint32_t timeout_ms = remote->session.timeout_ms, pulse = wait->pulse;

	if (wait->patient)
		return 0;
	wait->pulse = gnv_load_relaxed(&remote->public->pulse);
	if (!watchdog_has_expired(&wait->watchdog, wait->pulse != pulse, timeout_ms))
		return 0;
	return fail(-ETIMEDOUT, "the volume's daemon answered nothing for %u ms; is it stopped?",
		    timeout_ms);
}

static int explain(int err)
{
	if (err == -ENOTCONN)
		return fail(err, "the volume's daemon has gone; mount the volume again");
	return err ? fail_errno(err, "cannot talk to the volume's daemon") : 0;
}

static bool shares_cpu(const struct remote *remote)
{
	return remote->shared && gnv_load_relaxed(&remote->shared->daemon_cpu) == backoff_cpu();
}

/* Returns the length of the next message, which stays in the socket. */
static ssize_t await_message(struct remote *remote, struct wait *wait)
{
	struct pollfd watch = { remote->sock, POLLIN, 0 };
	int err = 0;

	for (uint64_t since_ns = now_ns(); !err;) {
		ssize_t len = recv(remote->sock, NULL, 0, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT);

		if (len >= 0 || errno != EAGAIN)
			return len > 0 ? len
				       : explain(len && errno != ECONNRESET ? -errno : -ENOTCONN);
		if (backoff_may_poll(since_ns) && !shares_cpu(remote))
			backoff_yield();
		else if (poll(&watch, 1, wait->patient ? -1 : PROTO_PULSE_MS) <= 0)
			err = check_wait(remote, wait);
	}
	return err;
}

/* Keys come before a reply. They are dropped unread if `keys` has no room for them. */
static int await_reply(struct remote *remote, struct wait *wait, struct remote_keys *keys)
{
	ssize_t len;

	while ((len = await_message(remote, wait)) == sizeof(struct cipher_key)) {
		struct cipher_key *key = NULL;

		if (keys && keys->count < keys->room)
			key = keys->keys[keys->count++] = secret_alloc(sizeof(*key));
		recv(remote->sock, key, key ? sizeof(*key) : 0, 0);
	}
	return (int)MIN(len, 0);
}

static int send_request(struct remote *remote, struct proto_request request, int fd)
{
	if (remote->shared) {
		request.nputs = gnv_load_acquire(&remote->shared->nputs);
		gnv_store_relaxed(&remote->shared->client_cpu, backoff_cpu());
	}
	return proto_send(remote->sock, &request, sizeof(request),
			  &(struct proto_fds){ { fd }, fd >= 0 });
}

void remote_send(struct remote *remote, struct proto_request request)
{
	request.one_way = true;
	send_request(remote, request, -1);
}

int remote_refused(int err, struct diag *text)
{
	text->text[sizeof(text->text) - 1] = '\0';
	return *text->text ? fail(err, "%s", text->text)
			   : fail_errno(err, "the volume's daemon refused");
}

/* Needs the lock. */
static int exchange(struct remote *remote, const struct proto_request *request, int fd,
		    bool patient, struct proto_reply *reply, struct proto_fds *fds,
		    struct remote_keys *keys)
{
	struct proto_fds in = { .count = 0 };
	int err;

	if (remote->overdue)
		return fail(-ETIMEDOUT, "the volume's daemon has not answered; is it stopped?");
	err = send_request(remote, *request, fd);
	/* A daemon that turns us away leaves its reason, and may be gone before the hello. */
	if (err && (err != -ENOTCONN || request->op != PROTO_HELLO))
		return explain(err);
	err = await_reply(remote, &(struct wait){ .patient = patient }, keys);
	if (err == -ETIMEDOUT) {
		remote->overdue = true;
		remote_send(remote, (struct proto_request){ .op = PROTO_CANCEL });
	}
	err = err ?: explain(proto_receive(remote->sock, reply, sizeof(*reply), &in));
	if (err)
		return err;
	reply->text.text[sizeof(reply->text.text) - 1] = '\0';
	if (fds && reply->err >= 0)
		*fds = in;
	else
		proto_close_fds(&in);
	return reply->err >= 0 ? 0 : remote_refused(reply->err, &reply->text);
}

/* Needs the lock. */
static int await_overdue(struct remote *remote, struct wait *wait)
{
	int err;

	if (!remote->overdue)
		return 0;
	wait->watchdog.nap_ns = 0;
	err = await_reply(remote, wait, NULL);
	if (err)
		return err;
	recv(remote->sock, NULL, 0, 0);
	remote->overdue = false;
	return 0;
}

/* Needs the lock. They come before any other request, which may map the same address again. */
static int send_unsent(struct remote *remote, bool patient)
{
	while (remote->unsent && !remote->overdue) {
		struct proto_reply reply;
		struct unsent *unsent;

		pthread_mutex_lock(&remote->put_lock);
		unsent = remote->unsent;
		remote->unsent = unsent->next;
		pthread_mutex_unlock(&remote->put_lock);
		exchange(remote, &unsent->request, -1, patient, &reply, NULL, NULL);
		free(unsent);
	}
	return remote->overdue ? -ETIMEDOUT : 0;
}

static int lock(struct remote *remote, bool patient)
{
	struct wait wait = { patient,
			     .watchdog.nap_ns = watchdog_nap_ns(remote->session.timeout_ms) };
	int err = 0;

	for (int busy = pthread_mutex_trylock(&remote->lock); busy;) {
		struct timespec until;

		clock_gettime(CLOCK_REALTIME, &until);
		until = timespec_from_ns((uint64_t)until.tv_sec * NS_PER_S +
					 (uint64_t)until.tv_nsec + wait.watchdog.nap_ns);
		busy = pthread_mutex_timedlock(&remote->lock, &until);
		err = busy ? check_wait(remote, &wait) : 0;
		if (err)
			return err;
	}
	err = await_overdue(remote, &wait) ?: send_unsent(remote, patient);
	if (err)
		remote_unlock(remote);
	return err;
}

int remote_lock(struct remote *remote)
{
	return lock(remote, false);
}

int remote_call_locked(struct remote *remote, const struct proto_request *request,
		       struct proto_reply *reply, struct remote_keys *keys)
{
	return exchange(remote, request, -1, false, reply, NULL, keys);
}

/* These have no pulse to go by, or must not return before the daemon has acted. */
static bool needs_patience(const struct proto_request *request)
{
	return request->op == PROTO_HELLO || request->op == PROTO_QUEUE_STOP ||
	       request->op == PROTO_QUEUE_DELETE;
}

int remote_call(struct remote *remote, const struct proto_request *request, int fd,
		struct proto_reply *reply, struct proto_fds *fds)
{
	int err = lock(remote, needs_patience(request));

	if (err)
		return err;
	err = exchange(remote, request, fd, needs_patience(request), reply, fds, NULL);
	remote_unlock(remote);
	return err;
}

/* A killed daemon's socket may close before its SSDs stop, but they stop before it has exited. One
 * that is ending stops them after the close, and then stays for as long as we have its doorbells.
 */
static void await_fence(const struct remote *remote)
{
	struct pollfd watch = { .fd = remote->pidfd, .events = POLLIN };
	uint64_t until_ns = remote->pidfd < 0 ? now_ns() + UNSEEN_EXIT_MS * NS_PER_MS : UINT64_MAX;

	while (!gnv_load_acquire(&remote->shared->fenced) && now_ns() < until_ns &&
	       poll(&watch, 1, WATCHDOG_CHECK_NS / NS_PER_MS) <= 0)
		continue;
}

void remote_fence(struct remote *remote, struct proto_request request)
{
	struct diag before = *error_diag();
	struct proto_reply reply;

	if (remote_call(remote, &request, -1, &reply, NULL) == -ENOTCONN)
		await_fence(remote);
	*error_diag() = before;
}

/* Pings and unmaps may come by the thousand, and a stopped daemon's socket would fill and block.
 * It counts as writable until it is a quarter full, so the other requests still find room. */
static void tell_later(struct remote *remote, struct proto_request request)
{
	struct unsent *unsent = NULL;

	if (request.op == PROTO_PING)
		return;
	if (request.op == PROTO_UNMAP &&
	    poll(&(struct pollfd){ remote->sock, POLLOUT, 0 }, 1, 0) < 1)
		unsent = malloc(sizeof(*unsent));
	if (!unsent) {
		remote_send(remote, request);
		return;
	}
	pthread_mutex_lock(&remote->put_lock);
	*unsent = (struct unsent){ request, remote->unsent };
	remote->unsent = unsent;
	pthread_mutex_unlock(&remote->put_lock);
}

void remote_tell(struct remote *remote, struct proto_request request)
{
	struct diag before = *error_diag();
	int err = remote->overdue ? -ETIMEDOUT : remote_lock(remote);
	struct proto_reply reply;

	if (err) {
		tell_later(remote, request);
	} else {
		err = remote_call_locked(remote, &request, &reply, NULL);
		remote_unlock(remote);
	}
	if (err == -ENOTCONN && request.op != PROTO_PING)
		await_fence(remote);
	*error_diag() = before;
}

void remote_put(struct remote *remote, uint32_t id)
{
	struct proto_shared *shared = remote->shared;

	pthread_mutex_lock(&remote->put_lock);
	gnv_store_relaxed(&shared->puts[shared->nputs % PROTO_MAX_LEASES], id);
	__atomic_store_n(&shared->nputs, shared->nputs + 1, __ATOMIC_SEQ_CST);
	pthread_mutex_unlock(&remote->put_lock);
}

void remote_announce_puts(struct session *session)
{
	struct remote *remote = remote_of(session);

	if (__atomic_exchange_n(&remote->shared->asleep, 0, __ATOMIC_SEQ_CST))
		remote_send(remote, (struct proto_request){ .op = PROTO_PING });
}
