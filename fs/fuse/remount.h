/* -o remount: changes a mount that another daemon serves. */
#ifndef FS_FUSE_REMOUNT_H
#define FS_FUSE_REMOUNT_H

#include "fs/fuse/options.h"

/* Returns once what has been written is committed. */
int remount(const struct options *options, struct diag *diag);

#endif
