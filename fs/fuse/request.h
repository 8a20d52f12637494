/* A request as the kernel sends it, before libfuse has parsed it. */
#ifndef FS_FUSE_REQUEST_H
#define FS_FUSE_REQUEST_H

#include <linux/fuse.h>
#include <stdbool.h>

/* sync and syncfs reach the handlers as an FSYNCDIR of this inode number. */
#define REQUEST_WHOLE_VOLUME 0

/* Whether it usually waits for a device. */
bool request_is_slow(const struct fuse_in_header *request);

/* Such reads go to the device in batches while more are waiting, and share a doorbell. */
bool request_is_small_read(const struct fuse_in_header *request);

/* Turns a request that libfuse would mishandle into one that it knows. Its `len` may change. */
void request_recast(struct fuse_in_header *request);

#endif
