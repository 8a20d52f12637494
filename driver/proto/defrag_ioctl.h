/* The ioctl by which whoever has a file open for writing makes it contiguous, a few megabytes a
 * call. */
#ifndef DRIVER_PROTO_DEFRAG_IOCTL_H
#define DRIVER_PROTO_DEFRAG_IOCTL_H

#include <stdint.h>
#include <sys/ioctl.h>

/* For each pass over the file, start from zeros, and hand each reply back in. */
struct defrag_call {
	uint64_t state[16];
	uint64_t position_bytes;
	uint64_t moved_bytes; /* in this pass, like the next */
	uint64_t damaged_bytes;
	uint64_t done;
};

#define DEFRAG_IOCTL _IOWR('G', 0xc8, struct defrag_call)

#endif
