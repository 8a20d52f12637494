/* Finding a volume's mount from outside its daemon, as unmounting and remounting must. */
#ifndef COMMON_MOUNT_TABLE_H
#define COMMON_MOUNT_TABLE_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include "common/diag.h"

#define MOUNT_SUBTYPE "gpunvme"

struct mount_entry {
	char path[PATH_MAX];
	char source[PATH_MAX];
	uid_t uid; /* of whoever mounted */
	gid_t gid;
	bool read_only, allow_other, suid, dev, dirsync;
};

/* Finds the volume that is on top at `name`, with no request to its daemon. -ENODEV if there is
 * none. */
int mount_table_find(const char *name, struct mount_entry *out, struct diag *diag);

/* Finds the first volume's mount that no other covers, and that suits. */
bool mount_table_search(bool (*suits)(const struct mount_entry *entry, void *ctx), void *ctx,
			struct mount_entry *out);

/* An ioctl on the mount's root, sent as the mount's owner, since FUSE admits not even root. */
int mount_table_ioctl(const struct mount_entry *entry, unsigned long command, void *arg);

/* Returns a descriptor of the caller's mount namespace, or -errno. */
int mount_namespace_open(void);

/* `name` is a process ID or a namespace's file, as for mount -N. No thread may have started. */
int mount_namespace_enter(const char *name, struct diag *diag);

#endif
