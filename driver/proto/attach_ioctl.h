/* The ioctl by which an open file on a mount introduces its holder to the daemon. */
#ifndef DRIVER_PROTO_ATTACH_IOCTL_H
#define DRIVER_PROTO_ATTACH_IOCTL_H

#include <stdint.h>
#include <sys/ioctl.h>

#define ATTACH_MAGIC UINT64_C(0x31656d766e757067) /* "gpunvme1" */

struct attach_token {
	uint8_t bytes[16];
};

struct attach_reply {
	uint64_t magic;
	struct attach_token token; /* good for one use; stands for the inode and the access mode */
	char socket[48];           /* a name in the abstract namespace, with a final NUL */
	uint32_t writers_index;    /* the file's word in the table of writers */
	uint32_t reserved;
};

#define ATTACH_IOCTL _IOR('G', 0xb7, struct attach_reply)

#endif
