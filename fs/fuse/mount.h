/* The mount as the kernel sees it: its mount point, its options and its FUSE session. */
#ifndef FS_FUSE_MOUNT_H
#define FS_FUSE_MOUNT_H

#include <limits.h>

#include "fs/fuse/libfuse.h"
#include "fs/fuse/options.h"

struct mount {
	char path[PATH_MAX];          /* of the mount point; absolute */
	char source[PATH_MAX];        /* what the mount table shows */
	struct fuse_session *session; /* NULL at first */
	bool by_libfuse;              /* through fusermount3, and not by our own mount(2) */
	dev_t dev;
	struct diag unheard; /* why sync and umount do not reach a mount by root, or empty */
};

/* Checks all that can be checked before the volume is opened, and resolves relative paths. */
int mount_prepare(struct mount *mount, const struct options *options, struct diag *diag);

/* The MS_ flags that the options stand for. */
unsigned long mount_flags(const struct options *options);

int mount_start(struct mount *mount, const struct options *options,
		const struct fuse_lowlevel_ops *ops, void *userdata, struct diag *diag);

/* Has the kernel read ahead in whole requests, if we may ask that. It counts only after INIT. */
void mount_raise_read_ahead(const struct mount *mount, uint64_t len_bytes);

/* Has the kernel send its dirty mapped pages. Requests must be served meanwhile. */
void mount_write_back(const struct mount *mount);

/* Whether the kernel has ended the connection. */
bool mount_is_gone(const struct mount *mount);

/* Takes the mount away, even if it is busy, unless it is gone already. */
void mount_end(struct mount *mount);

/* An umount that is waiting for the daemon returns now. */
void mount_free(struct mount *mount);

#endif
