/* The threads that take requests from the kernel. */
#ifndef FS_FUSE_WORKERS_H
#define FS_FUSE_WORKERS_H

#include "common/util.h"
#include "driver/block/block.h"
#include "fs/fuse/libfuse.h"

/* The most data in one request or reply. */
#define WORKERS_IO_BYTES MIB

struct workers;

/* Answers the kernel's INIT, and starts serving. */
int workers_start(struct fuse_session *session, struct workers **out, struct diag *diag);

/* Adds threads as needed, until the mount is gone (false) or `stop_fd` is readable (true). */
bool workers_supervise(struct workers *workers, int stop_fd);

/* Answers the requests that are waiting, finishes the reads in flight, and frees. */
void workers_stop(struct workers *workers);

/* For handlers: the calling thread's queue, which it polls between requests. */
struct block_queue *workers_queue(void);

/* For slow handlers: whether this thread may wait for other requests to be served. If so, another
 * worker now listens, and the second call must follow the wait. */
bool workers_begin_wait(void);
void workers_end_wait(void);

/* For handlers: WORKERS_IO_BYTES, aligned to a block, until the handler returns. A long request's
 * names and data lie here too. */
void *workers_scratch(void);

#endif
