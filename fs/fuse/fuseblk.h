/* Mounting as `fuseblk`, the only kind of FUSE mount for which sync, syncfs and umount wait. */
#ifndef FS_FUSE_FUSEBLK_H
#define FS_FUSE_FUSEBLK_H

#include "common/diag.h"

/* As mount(2), with any text as the `source`. It needs root and a free loop device, which the
 * kernel takes back at the unmount, whatever has become of the daemon. */
int fuseblk_mount(const char *source, const char *target, unsigned long flags, const char *data,
		  struct diag *diag);

/* Mounts a file system that has no device, where only the descriptor returned reaches it. */
int fuseblk_private_mount(const char *type);

#endif
