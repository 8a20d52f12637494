/* Binds a door in the daemon's own mount, and waits there for its client. */
#include "fs/fuse/door.h"

#include <fcntl.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#include "common/thread.h"
#include "common/util.h"
#include "driver/proto/proto.h"
#include "fs/fuse/mount.h"
#include "fs/fuse/ops.h"

#define PREFIX ".gpunvme-"
#define WAIT_MS 5000     /* a client that was stopped for longer asks again */
#define MAX_PER_USER 256 /* but for root and the mount's owner, as with connections */

struct door {
	struct server *server;
	fuse_req_t req;
	struct connect_call call;
	struct caller caller;
	struct stat st;
	int sock;
	int err;

	bool bound; /* server->lock */
	LIST_ENTRY(door) link;
};

bool door_reply_entry(fuse_req_t req, const char *name, bool binds)
{
	struct fuse_entry_param entry = { .attr_timeout = OPS_CACHE_SECONDS };
	struct server *server = server_of(req);
	struct door *door;

	if (strncmp(name, PREFIX, strlen(PREFIX)) != 0)
		return false;
	pthread_mutex_lock(&server->lock);
	LIST_FOREACH(door, &server->doors, link) {
		if (door->bound == binds || strcmp(door->call.door, name) != 0)
			continue;
		door->bound = true;
		entry.attr = door->st;
		entry.ino = door->st.st_ino;
	}
	pthread_mutex_unlock(&server->lock);
	if (entry.ino)
		fuse_reply_entry(req, &entry);
	return entry.ino;
}

/* Not even SIGKILL ends a thread that waits for our own answer. With a descriptor table of its own,
 * at least it does not keep the connection open, whose end is what wakes it. */
static void *bind_in_mount(void *arg)
{
	struct door *door = arg;
	const struct mount *mount = door->server->mount;
	struct sockaddr_un address;
	struct stat st;
	int dir_fd;

	door->err = thread_keep_only(door->sock);
	if (door->err)
		return NULL;
	dir_fd = open(mount->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	address = connect_door_address(&door->call, dir_fd);
	if (dir_fd < 0 || fstat(dir_fd, &st) || st.st_dev != mount->dev)
		door->err = -ENOENT; /* the mount has been moved, or covered */
	else if (bind(door->sock, (struct sockaddr *)&address, sizeof(address)))
		door->err = -errno;
	close_range(0, ~0U, 0); /* a join does not wait for that */
	return NULL;
}

static int make_socket(struct door *door)
{
	pthread_t binder;

	door->sock = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (door->sock < 0)
		return -errno;
	return thread_start(&binder, "gpunvme-bind", bind_in_mount, door)
		       ?: -pthread_join(binder, NULL)
		       ?: door->err;
}

static void unlist(struct door *door)
{
	pthread_mutex_lock(&door->server->lock);
	LIST_REMOVE(door, link);
	pthread_mutex_unlock(&door->server->lock);
	server_end_errand(door->server);
}

/* The caller's end cuts the wait short, since a door keeps the mount busy. A message that comes too
 * late is refused, and not dropped, so that its sender asks again. */
static void await_socket(struct door *door, int pidfd, struct proto_fds *fds)
{
	struct pollfd events[] = { { door->sock, POLLIN, 0 }, { pidfd, POLLIN, 0 } };
	char byte;

	poll(events, ARRAY_SIZE(events), WAIT_MS);
	shutdown(door->sock, SHUT_RD);
	proto_receive(door->sock, &byte, 1, fds);
}

static void *keep_door(void *arg)
{
	struct door *door = arg;
	struct proto_fds fds = { .count = 0 };
	struct connect_call reply = door->call;
	int err = make_socket(door);
	int pidfd = (int)syscall(SYS_pidfd_open, door->caller.pid, 0); /* while the caller waits */

	if (err) {
		diag_format(&reply.text, "%s (nor can it bind a socket in its mount: %s)",
			    door->call.text.text, strerror(-err));
		memset(reply.door, 0, sizeof(reply.door));
	} else {
		reply.err = 0;
	}
	fuse_reply_ioctl(door->req, 0, &reply, sizeof(reply));
	if (!err)
		await_socket(door, pidfd, &fds);
	close_if_open(door->sock);
	close_if_open(pidfd);
	if (fds.count)
		clients_admit(door->server->clients, &door->caller, fds.fd[--fds.count],
			      reply.cookie);
	unlist(door);
	proto_close_fds(&fds);
	free(door);
	return NULL;
}

/* Its inode's number is one that no volume reaches. */
static bool list(struct door *door)
{
	struct server *server = door->server;
	const struct door *other;
	unsigned nsame = 0;

	pthread_mutex_lock(&server->lock);
	LIST_FOREACH(other, &server->doors, link)
		nsame += other->caller.uid == door->caller.uid;
	door->st.st_ino = UINT64_MAX - server->ndoors_made++;
	LIST_INSERT_HEAD(&server->doors, door, link);
	pthread_mutex_unlock(&server->lock);
	return nsame < MAX_PER_USER || !door->caller.uid || door->caller.uid == geteuid();
}

bool door_open(fuse_req_t req, const struct connect_call *call, const struct caller *caller)
{
	struct door *door = malloc(sizeof(*door));
	uint8_t secret[16];

	if (!door || !server_begin_errand(server_of(req))) {
		free(door);
		return false;
	}
	*door = (struct door){
		.server = server_of(req),
		.req = req,
		.call = *call,
		.caller = *caller,
		.st = { .st_mode = S_IFSOCK | 0600,
			.st_nlink = 1,
			.st_uid = caller->uid,
			.st_gid = fuse_req_ctx(req)->gid },
	};
	randombytes_buf(secret, sizeof(secret));
	memcpy(door->call.door, PREFIX, sizeof(PREFIX));
	sodium_bin2hex(door->call.door + strlen(PREFIX), sizeof(call->door) - strlen(PREFIX),
		       secret, sizeof(secret));
	if (list(door) && !thread_start_detached("gpunvme-door", keep_door, door))
		return true;
	unlist(door);
	free(door);
	return false;
}
