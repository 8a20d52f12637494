/* The ioctls by which an open file on a mount introduces its holder to the daemon. */
#ifndef DRIVER_PROTO_ATTACH_IOCTL_H
#define DRIVER_PROTO_ATTACH_IOCTL_H

#include <assert.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/diag.h"

#define ATTACH_MAGIC UINT64_C(0x31656d766e757067) /* "gpunvme1" */

struct attach_token {
	uint8_t bytes[16];
};

/* Every version of the library must get an answer from every version of the daemon, and an
 * ioctl's number includes its size. So this never changes; add to another ioctl. */
struct attach_reply {
	uint64_t magic;
	struct attach_token token; /* see below */
	char socket[48];           /* a name in the abstract namespace, with a final NUL */
	uint32_t writers_index;    /* the file's word in the table of writers */
	uint32_t version;          /* the daemon's PROTO_VERSION; version 1 leaves it 0 */
};

/* A file's token stands for its inode and access mode, until it is closed. A folder's lets its
 * caller find files there. That of a file which was created with TEMPLATE_OFLAGS, a template, lets
 * it make more like that one in the same folder. Those two last for seconds, or until the folder's
 * permissions change. */
#define ATTACH_IOCTL _IOR('G', 0xb7, struct attach_reply)

/* Security modules judge it as a write. The rest is a mix that no program has a use for, so that
 * nobody passes a template on unawares. */
#define TEMPLATE_OFLAGS (O_WRONLY | O_APPEND | O_ASYNC | O_NOATIME)

static_assert(sizeof(struct attach_reply) == 80 && offsetof(struct attach_reply, token) == 8 &&
		      offsetof(struct attach_reply, socket) == 24 &&
		      offsetof(struct attach_reply, version) == 76,
	      "the attach ioctl is the same in every version");

/* Comes before each hello. The daemon looks at the calling thread's privileges, and if asked takes
 * a socket out of its process. If it can't, it opens a door, and `text` says why. */
struct connect_call {
	/* The caller's. */
	uint64_t cookie;     /* the socket's SO_COOKIE */
	int32_t fd;          /* one end of a socket pair, or -1 to connect by name afterwards */
	uint32_t has_folder; /* of the mount, so a door is of use */

	/* The daemon's. */
	int32_t err;
	uint32_t daemon_uid;
	struct attach_token token; /* for the hello; also stands for those privileges */
	char door[48]; /* if not empty: send the socket to this name, in any folder of the mount */
	struct diag text; /* with an error, or a door */
};

#define CONNECT_IOCTL _IOWR('G', 0xb6, struct connect_call)

/* A socket's address is short, and a folder's path may not be. */
static inline struct sockaddr_un connect_door_address(const struct connect_call *call, int dir_fd)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path, sizeof(address.sun_path), "/proc/thread-self/fd/%d/%.47s",
		 dir_fd, call->door);
	return address;
}

#endif
