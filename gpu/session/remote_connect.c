/* Finds a file's daemon, and gets a socket to it. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "gpu/error.h"
#include "gpu/session/remote.h"

int remote_attach(const struct source *source, struct attach_reply *attach)
{
	int err;

	*attach = (struct attach_reply){ 0 };
	err = source_ioctl(source, ATTACH_IOCTL, attach);
	if (err)
		return fail_errno(err, "cannot reach the volume's daemon");
	attach->socket[sizeof(attach->socket) - 1] = '\0';
	if (attach->magic != ATTACH_MAGIC || !*attach->socket)
		return fail(-ENOTTY, "the file is not on a gpunvme volume");
	if (attach->version == PROTO_VERSION)
		return 0;
	proto_explain_mismatch(attach->version ?: 1, PROTO_VERSION, error_diag());
	return -EPROTONOSUPPORT;
}

static int introduce(const struct source *source, struct connect_call *call)
{
	int err = source_ioctl(source, CONNECT_IOCTL, call);

	if (err)
		return fail_errno(err, "cannot reach the volume's daemon");
	return call->err < 0 ? remote_refused(call->err, &call->text) : 0;
}

/* The daemon is about to get a view into our memory, and in another network namespace anyone could
 * have taken its name. In another user namespace its user may have no number that we know. */
static bool connect_by_name(struct remote *remote, uid_t daemon_uid)
{
	struct sockaddr_un address;
	socklen_t len = proto_address(remote->session.socket, &address);
	int sock = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	struct ucred peer;

	if (sock < 0 || TEMP_FAILURE_RETRY(connect(sock, (struct sockaddr *)&address, len)) ||
	    getsockopt(sock, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }) ||
	    (peer.uid && peer.uid != geteuid() && peer.uid != daemon_uid)) {
		close_if_open(sock);
		return false;
	}
	remote->sock = sock;
	remote->pidfd = (int)syscall(SYS_pidfd_open, peer.pid, 0);
	return true;
}

/* Gives a folder itself, or the one that a file is in, which must be on the volume too. */
static int run_find_folder(int fd, void *path)
{
	struct stat file, folder;
	char link[48];

	snprintf(link, sizeof(link), "/proc/thread-self/fd/%d", fd);
	if (readlink(link, path, PATH_MAX - 1) < 0 || fstat(fd, &file) ||
	    stat(S_ISDIR(file.st_mode) ? path : dirname(path), &folder))
		return -errno;
	return folder.st_dev == file.st_dev ? 0 : -EXDEV;
}

static int open_folder(const struct source *source)
{
	char path[PATH_MAX] = "";

	return source_run(source, run_find_folder, path) ?: open(path, O_PATH | O_CLOEXEC);
}

/* See fs/fuse/door.h. -ESTALE if the daemon has given up waiting. */
static int send_through_door(const struct connect_call *call, int dir_fd)
{
	struct sockaddr_un address = connect_door_address(call, dir_fd);
	int err, sock = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	if (sock < 0 || connect(sock, (struct sockaddr *)&address, sizeof(address)))
		err = -errno;
	else
		err = proto_send(sock, "", 1, &(struct proto_fds){ { call->fd }, 1 });
	close_if_open(sock);
	if (err)
		fail_errno(err, "cannot reach the daemon's socket in the file's folder");
	return err == -ENOENT || err == -ECONNREFUSED || err == -ENOTCONN ? -ESTALE : err;
}

/* Whoever can take a descriptor from this process could read its memory anyway. */
static int offer_socket(struct remote *remote, const struct source *source,
			struct connect_call *call)
{
	socklen_t len = sizeof(call->cookie);
	int ends[2], dir_fd, err;

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return fail_errno(-errno, "cannot make a socket");
	remote->sock = ends[0];
	call->fd = ends[1];
	dir_fd = open_folder(source);
	call->has_folder = dir_fd >= 0;
	if (getsockopt(ends[1], SOL_SOCKET, SO_COOKIE, &call->cookie, &len))
		err = fail_errno(-errno, "cannot make a socket");
	else
		err = introduce(source, call);
	if (!err && *call->door)
		err = send_through_door(call, dir_fd);
	close_if_open(dir_fd);
	close(ends[1]);
	return err;
}

int remote_connect(struct remote *remote, const struct source *source, struct attach_token *token)
{
	struct connect_call call = { .fd = -1 };
	int err = introduce(source, &call);

	if (!err && !connect_by_name(remote, call.daemon_uid))
		err = offer_socket(remote, source, &call);
	*token = call.token;
	return err;
}
