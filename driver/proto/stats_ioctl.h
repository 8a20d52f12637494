/* The ioctls by which anyone with a file or a directory open on a mount asks what it has done. */
#ifndef DRIVER_PROTO_STATS_IOCTL_H
#define DRIVER_PROTO_STATS_IOCTL_H

#include <sys/ioctl.h>

#include "driver/proto/counters.h"

#define STATS_PAGE_ROWS 12
#define STATS_EXTENTS 512

enum stats_scope {
	STATS_VOLUME,
	STATS_MOUNT, /* the daemon's own I/O */
	STATS_FILE,  /* the open one */
	STATS_DEVICES,
	STATS_QUEUES,
};

struct stats_row {
	struct gnv_counters counters;
	char name[256]; /* of a device, or the SSD of a queue */
	/* Of a queue. */
	uint64_t serial; /* never the same for two */
	uint32_t pid;
	uint32_t depth;
	uint32_t for_kernels;

	uint32_t mount_errors; /* those of the volume's errors that are no client's */
};

/* The caller sets the first two, and asks again while a page comes back full. */
struct stats_page {
	uint32_t scope;
	uint32_t first;
	uint32_t nrows;
	uint32_t reserved;
	struct stats_row rows[STATS_PAGE_ROWS];
};

struct stats_volume {
	struct gnv_volume_stats held;
	uint64_t damaged_blocks;
	uint64_t cache_bytes;
	uint64_t stripe_bytes;
	uint32_t commit_ms;
	uint32_t direct_group; /* (gid_t)-1 for none */
	uint32_t read_only;
	uint32_t discards;
	char cipher[16]; /* its name, or "none" */
};

/* The first of a regular file's written extents, in blocks. */
struct stats_extents {
	uint64_t nextents; /* in all */
	struct {
		uint64_t file_block;
		uint64_t block;
		uint64_t nblocks;
	} first[STATS_EXTENTS];
};

#define STATS_PAGE_IOCTL _IOWR('G', 0xb9, struct stats_page)
#define STATS_VOLUME_IOCTL _IOR('G', 0xba, struct stats_volume)
#define STATS_EXTENTS_IOCTL _IOR('G', 0xbb, struct stats_extents)

#endif
