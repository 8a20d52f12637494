/* Going into the background without losing the means to report a failure. */
#ifndef FS_FUSE_BACKGROUND_H
#define FS_FUSE_BACKGROUND_H

#include "common/diag.h"

/* Forks, so call it before any thread or io_uring exists. Only the child returns, with a descriptor
 * for background_detach(), or the parent with -errno. The parent exits with 0 once the child
 * detaches, and with the child's status if that exits first. */
int background_fork(struct diag *diag);

/* Lets go of the caller's terminal and pipes, and lets the parent return. */
void background_detach(int parent_fd);

#endif
