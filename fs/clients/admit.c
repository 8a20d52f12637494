/* Lets clients in.
 *
 * There are three ways, since none reaches everyone. The socket's name means nothing in another
 * network namespace. Taking a socket out of the client's process crosses any namespace, but needs
 * the right to trace that process: a daemon without CAP_SYS_PTRACE has it over no other user, and
 * under Yama only over the user namespaces that its own user made. A door (fs/fuse/door.h) needs no
 * right, but can't be made in a read-only mount. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"
#include "fs/clients/internal.h"

#define CONNECTION_FDS 12 /* its socket, memory, controller and thread */

void connection_free(struct connection *conn)
{
	close_if_open(conn->sock);
	close_if_open(conn->stray_fd);
	close_if_open(conn->pidfd);
	close_if_open(conn->stale_fd);
	pthread_mutex_destroy(&conn->stale_lock);
	free(conn);
}

/* A quarter is kept from clients, since serving the mount takes descriptors too. */
static bool has_descriptors_for(unsigned nconnections)
{
	struct rlimit limit;

	return getrlimit(RLIMIT_NOFILE, &limit) ||
	       nconnections <= limit.rlim_cur / 4 * 3 / CONNECTION_FDS;
}

/* Threads that admit at the same moment may each pass a limit by one. */
static int check_room(struct clients *clients, uid_t uid, struct diag *diag)
{
	const struct connection *conn;
	unsigned nall = 0, nsame = 0;

	pthread_mutex_lock(&clients->lock);
	LIST_FOREACH(conn, &clients->connections, link) {
		nall++;
		nsame += conn->peer.uid == uid;
	}
	pthread_mutex_unlock(&clients->lock);
	if (nall < CLIENTS_MAX && (nsame < CLIENTS_MAX_PER_USER || !uid || uid == geteuid()))
		return has_descriptors_for(nall + 1) ? 0 : -EMFILE;
	return diag_set(diag, -EUSERS,
			"the volume's daemon has too many clients (%u in all, %u for a user); end "
			"some of them",
			CLIENTS_MAX, CLIENTS_MAX_PER_USER);
}

/* Makes a connection that has no socket yet. */
static int prepare(struct clients *clients, const struct ucred *peer, struct connection **out,
		   struct diag *diag)
{
	struct connection *conn;
	int err = check_room(clients, peer->uid, diag);

	if (err)
		return err;
	conn = calloc(1, sizeof(*conn));
	if (!conn)
		return -ENOMEM;
	conn->clients = clients;
	conn->peer = *peer;
	conn->sock = conn->stray_fd = conn->pidfd = -1;
	pthread_mutex_init(&conn->stale_lock, NULL);
	conn->stale_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	/* The client waits for our reply, so the PID is still its own. */
	if (conn->stale_fd >= 0)
		conn->pidfd = (int)syscall(SYS_pidfd_open, peer->pid, 0);
	if (conn->stale_fd < 0 || (conn->pidfd < 0 && (errno == EMFILE || errno == ENFILE))) {
		err = -errno;
		connection_free(conn);
		return err;
	}
	*out = conn;
	return 0;
}

static int start(struct connection *conn)
{
	struct clients *clients = conn->clients;
	int err;

	pthread_mutex_lock(&clients->lock);
	err = thread_start(&conn->thread, "gnv-client", connection_run, conn);
	if (!err)
		LIST_INSERT_HEAD(&clients->connections, conn, link);
	pthread_mutex_unlock(&clients->lock);
	return err;
}

static int get_option(int sock, int name, void *value, socklen_t len_bytes)
{
	return getsockopt(sock, SOL_SOCKET, name, value, &len_bytes) ? -errno : 0;
}

void admit_socket(struct clients *clients, int sock)
{
	struct connection *conn = NULL;
	struct diag why = { "" };
	struct ucred peer;
	int err = get_option(sock, SO_PEERCRED, &peer, sizeof(peer));

	err = err ?: prepare(clients, &peer, &conn, &why);
	if (conn) {
		conn->sock = sock;
		err = start(conn);
	}
	if (!err)
		return;
	refusal_send(sock, err, &why);
	if (conn)
		connection_free(conn);
	else
		close(sock);
}

/* A socket's peer has the user and groups of whoever made the pair, so that must be the caller. */
static bool is_offered_socket(int fd, uint64_t cookie, struct ucred *caller)
{
	uint64_t found;
	struct ucred peer;
	int type;

	if (get_option(fd, SO_COOKIE, &found, sizeof(found)) || found != cookie ||
	    get_option(fd, SO_TYPE, &type, sizeof(type)) || type != SOCK_SEQPACKET ||
	    get_option(fd, SO_PEERCRED, &peer, sizeof(peer)) || peer.pid != caller->pid ||
	    peer.uid != caller->uid)
		return false;
	*caller = peer;
	return true;
}

void clients_admit(struct clients *clients, const struct caller *caller, int fd, uint64_t cookie)
{
	if (is_offered_socket(fd, cookie, &(struct ucred){ caller->pid, caller->euid, 0 }))
		admit_socket(clients, fd);
	else
		close(fd);
}

static int explain_no_access(int err, struct diag *diag)
{
	if (err == -EMFILE || err == -ENFILE || err == -EBADF)
		return err;
	if (err == -ESRCH)
		return diag_set(diag, -EPERM,
				"the daemon cannot take a socket from a process whose main thread "
				"has ended; keep that thread until the first file is open");
	return diag_set(diag, -EPERM,
			"the daemon cannot take a socket from this process (%s); mount as root "
			"with CAP_SYS_PTRACE, share the daemon's network namespace, or give the "
			"container the file's folder",
			strerror(-err));
}

/* -EPERM if the process is out of our reach. */
static int take_socket(struct clients *clients, const struct caller *caller,
		       struct connect_call *call)
{
	const struct ucred peer = { .pid = caller->pid, .uid = caller->euid, .gid = (gid_t)-1 };
	struct connection *conn = NULL;
	bool offered;
	int fd, err;

	if (!caller->pid)
		return diag_set(&call->text, -EPERM,
				"the daemon cannot see this process; mount in the host's PID "
				"namespace, or share the daemon's network namespace");
	err = prepare(clients, &peer, &conn, &call->text);
	if (!conn)
		return err;
	fd = (int)syscall(SYS_pidfd_getfd, conn->pidfd, call->fd, 0);
	if (fd < 0) {
		err = explain_no_access(-errno, &call->text);
		connection_free(conn);
		return err;
	}
	offered = is_offered_socket(fd, call->cookie, &conn->peer);
	*(offered ? &conn->sock : &conn->stray_fd) = fd;
	err = start(conn);
	if (err)
		connection_free(conn);
	else if (!offered)
		err = diag_set(
			&call->text, -ENOTSOCK,
			"descriptor %d of this process is not the socket that it offered; "
			"open the file in a thread that shares the main thread's descriptors",
			call->fd);
	return err;
}

bool clients_connect(struct clients *clients, uint64_t ino, pid_t tid, uid_t uid,
		     struct connect_call *call, struct caller *caller)
{
	int err = caller_identify(tid, uid, caller);

	if (!err && call->fd >= 0)
		err = take_socket(clients, caller, call);
	if (!err || err == -EPERM)
		tokens_issue(clients,
			     &(struct grant){ .ino = ino, .oflags = O_ACCMODE, .caller = *caller },
			     &call->token);
	call->err = refusal_explain(err, &call->text);
	call->daemon_uid = geteuid();
	return err == -EPERM;
}
