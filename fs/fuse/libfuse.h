/* libfuse's low-level API, at the version that the daemon is written to. */
#ifndef FS_FUSE_LIBFUSE_H
#define FS_FUSE_LIBFUSE_H

#define FUSE_USE_VERSION 314
#include <fuse_lowlevel.h>

#endif
