/* The ioctl by which root or the mount's owner scrubs a mounted volume, a few megabytes a call.
 * On a directory it covers the whole volume, and on a regular file that file. */
#ifndef DRIVER_PROTO_SCRUB_IOCTL_H
#define DRIVER_PROTO_SCRUB_IOCTL_H

#include <stdint.h>
#include <sys/ioctl.h>

/* Start from zeros, and pass each reply back in. The daemon keeps nothing between calls. */
struct scrub_step {
	uint64_t state[32];
	uint64_t ninodes; /* so far, like the next */
	uint64_t data_bytes;
	uint32_t done;

	uint32_t damaged;           /* this call met damage, and the rest says where */
	uint64_t damaged_off_bytes; /* in the file */
	uint64_t damaged_len_bytes; /* 0 for metadata */
	char path[4096];            /* from the volume's root; empty for the volume's own records */
};

#define SCRUB_IOCTL _IOWR('G', 0xb8, struct scrub_step)

#endif
