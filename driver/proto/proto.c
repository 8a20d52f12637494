/* Messages with descriptors, on a Unix socket. */
#include "driver/proto/proto.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#ifndef SCM_PIDFD
#define SCM_PIDFD 4 /* Linux 6.5 */
#endif

union control {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(PROTO_MAX_FDS * sizeof(int))];
};

void proto_explain_mismatch(uint32_t daemon_version, uint32_t library_version, struct diag *out)
{
	diag_format(out,
		    "the volume's daemon speaks protocol %u and this library %u; %sremount the "
		    "volume with this library's mount.gpunvme (umount it first: -o remount keeps "
		    "the daemon)",
		    daemon_version, library_version,
		    daemon_version < library_version
			    ? ""
			    : "upgrade libgpunvme (a Python wheel has its own copy), or ");
}

socklen_t proto_address(const char *name, struct sockaddr_un *address)
{
	size_t len = strnlen(name, sizeof(((struct attach_reply *)NULL)->socket));

	*address = (struct sockaddr_un){ .sun_family = AF_UNIX };
	memcpy(address->sun_path + 1, name, len);
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + len);
}

static int socket_error(void)
{
	return errno == EPIPE || errno == ECONNRESET ? -ENOTCONN : -errno;
}

int proto_send(int sock, const void *message, size_t len_bytes, const struct proto_fds *fds)
{
	struct iovec iov = { (void *)message, len_bytes };
	struct msghdr msg = { .msg_iov = &iov, .msg_iovlen = 1 };
	union control control = { .bytes = { 0 } };

	if (fds && fds->count) {
		msg.msg_control = &control;
		msg.msg_controllen = CMSG_SPACE(fds->count * sizeof(int));
		control.header.cmsg_level = SOL_SOCKET;
		control.header.cmsg_type = SCM_RIGHTS;
		control.header.cmsg_len = CMSG_LEN(fds->count * sizeof(int));
		memcpy(CMSG_DATA(&control.header), fds->fd, fds->count * sizeof(int));
	}
	while (sendmsg(sock, &msg, MSG_NOSIGNAL) < 0)
		if (errno != EINTR)
			return socket_error();
	return 0;
}

int proto_receive(int sock, void *message, size_t len_bytes, struct proto_fds *fds)
{
	struct iovec iov = { message, len_bytes };
	union control control;
	struct msghdr msg = {
		.msg_iov = &iov,
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = CMSG_LEN(PROTO_MAX_FDS * sizeof(int)), /* one header at most */
	};
	ssize_t len;

	fds->count = 0;
	while ((len = recvmsg(sock, &msg, MSG_CMSG_CLOEXEC)) < 0)
		if (errno != EINTR)
			return socket_error();
	/* A client that made our end of the socket can have set SO_PASSPIDFD on it. */
	if (CMSG_FIRSTHDR(&msg) &&
	    (control.header.cmsg_type == SCM_RIGHTS || control.header.cmsg_type == SCM_PIDFD)) {
		fds->count = (unsigned)((control.header.cmsg_len - CMSG_LEN(0)) / sizeof(int));
		memcpy(fds->fd, CMSG_DATA(&control.header), fds->count * sizeof(int));
	}
	if ((size_t)len == len_bytes && !(msg.msg_flags & (MSG_TRUNC | MSG_CTRUNC)))
		return 0;
	proto_close_fds(fds);
	if (!len)
		return -ENOTCONN;
	return msg.msg_flags & MSG_CTRUNC ? -EMFILE : -EPROTO;
}

void proto_close_fds(struct proto_fds *fds)
{
	while (fds->count)
		close(fds->fd[--fds->count]);
}
