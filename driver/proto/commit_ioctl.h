/* The ioctls by which umount and remount have a volume commit or turn writable. */
#ifndef DRIVER_PROTO_COMMIT_IOCTL_H
#define DRIVER_PROTO_COMMIT_IOCTL_H

#include <inttypes.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/diag.h"

/* Anything more than the commit is for root and the mount's owner. */
enum commit_purpose {
	COMMIT_ONLY,
	COMMIT_REMOUNT_ASYNC,
	COMMIT_REMOUNT_SYNC,
	/* The daemon connects to commit_address(). The caller unmounts, and shuts its side down.
	 * The daemon then sends an int32_t, 0 or -errno: the result of its last commit, once it has
	 * closed the devices; or of one more commit, if the volume is still mounted elsewhere. */
	COMMIT_UNMOUNT,
};

struct commit_request {
	uint64_t socket_id;
	uint32_t purpose;

	/* The daemon sets the rest: the commit's result, and the settings that a remount must keep.
	 */
	int32_t result;
	uint64_t cache_bytes;
	uint32_t commit_ms;
	uint32_t direct_group;
	uint8_t no_discard, no_direct, reserved[6];
};

#define COMMIT_IOCTL _IOWR('G', 0xc0, struct commit_request)

struct writable_reply {
	int32_t result;
	struct diag why;
};

/* For root and the mount's owner. It does nothing to a volume that is writable. */
#define WRITABLE_IOCTL _IOR('G', 0xc1, struct writable_reply)

/* Of a SOCK_SEQPACKET socket. */
static inline struct sockaddr_un commit_address(uint64_t socket_id)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "gpunvme-umount-%" PRIx64,
		 socket_id);
	return address;
}

#endif
