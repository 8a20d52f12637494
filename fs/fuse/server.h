/* What the FUSE handlers share. */
#ifndef FS_FUSE_SERVER_H
#define FS_FUSE_SERVER_H

#include <sys/queue.h>

#include "fs/clients/clients.h"
#include "fs/fuse/options.h"
#include "fs/fuse/readahead.h"
#include "fs/fuse/rings.h"

/* An open regular file. */
struct handle {
	uint64_t ino;
	int oflags;
	bool parallel; /* the kernel lets its writes overlap, and leaves setuid to us */
	struct readahead_scan scan;
	LIST_ENTRY(handle) link;
};

struct server {
	const struct options *options;
	struct fs *fs;
	struct clients *clients;
	struct reads *reads;
	struct readahead *readahead;
	void *read_memory;
	bool sync_names; /* a change to a directory is durable before its reply */
	struct fuse_session *session;
	bool maps_direct_files; /* the kernel can map a file that bypasses its cache */

	pthread_mutex_t lock;        /* guards the list */
	LIST_HEAD(, handle) handles; /* an unmount may drop the last RELEASEs */
};

/* Opens the volume and starts the service to clients. A failure has changed nothing. */
int server_open(struct server *server, const struct fs_devices *devices, const struct fs_key *key,
		const struct options *options, struct diag *diag);

/* Commits. No request may be in progress. */
int server_close(struct server *server);

/* Returns NULL when out of memory. */
struct handle *server_open_handle(struct server *server, uint64_t ino, int oflags);
void server_close_handle(struct server *server, struct handle *handle);

/* Every handler starts with it. */
static inline struct server *server_of(fuse_req_t req)
{
	rings_enter(req);
	return fuse_req_userdata(req);
}

#endif
