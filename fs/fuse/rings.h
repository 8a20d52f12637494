/* FUSE's io_uring transport, which libfuse has from 3.18 on.
 *
 * libfuse runs a ring and a thread on each CPU, and calls the handlers there. It gives that thread
 * no chance to poll a queue of ours, and a reply from any other would race with it, so a handler
 * does its I/O before it returns. Only FORGET and INTERRUPT still reach the workers. */
#ifndef FS_FUSE_RINGS_H
#define FS_FUSE_RINGS_H

#include <pthread.h>
#include <stdbool.h>

#include "fs/fuse/libfuse.h"

#ifdef FUSE_CAP_OVER_IO_URING

#define RINGS_CAPABILITY FUSE_CAP_OVER_IO_URING

/* Before a handler takes a lock: libfuse stops its threads by cancelling them. */
static inline void rings_enter(fuse_req_t req)
{
	if (fuse_req_is_uring(req))
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
}

/* The request's own buffer, from which a reply is not copied; or NULL if no ring brought it. */
static inline void *rings_buffer(fuse_req_t req)
{
	size_t size_bytes;
	char *buf;

	return fuse_req_is_uring(req) && !fuse_req_get_payload(req, &buf, &size_bytes, NULL) ? buf
											     : NULL;
}

/* Waits for the handlers that are running. Only the end of libfuse's own loop stops the threads. */
static inline void rings_stop(struct fuse_session *session)
{
	fuse_session_exit(session);
	fuse_session_loop(session);
}

#else

#define RINGS_CAPABILITY 0

static inline void rings_enter(fuse_req_t req)
{
	(void)req;
}

static inline void *rings_buffer(fuse_req_t req)
{
	(void)req;
	return NULL;
}

static inline void rings_stop(struct fuse_session *session)
{
	(void)session;
}

#endif

#endif
