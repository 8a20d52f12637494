/* Ends the FUSE connection of a daemon that has been killed but cannot exit.
 *
 * A thread that drops cached pages waits in the kernel, where no signal reaches it, for their
 * READs. If the daemon is killed then, that thread keeps /dev/fuse open, so those READs never fail.
 * The mount's users would wait for ever, and on a `fuseblk` mount so would every `sync` on the
 * machine. */
#ifndef FS_FUSE_ABORTER_H
#define FS_FUSE_ABORTER_H

#include <sys/types.h>

/* Starts a small process that aborts the connection of the mount `dev` once we die or exit. It
 * needs root, or /sys/fs/fuse/connections. */
int aborter_start(dev_t dev);

#endif
