/* What the FUSE handlers share. */
#ifndef FS_FUSE_SERVER_H
#define FS_FUSE_SERVER_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "fs/clients/clients.h"
#include "fs/fuse/options.h"
#include "fs/fuse/readahead.h"
#include "fs/fuse/unmounters.h"

/* How a template was created: see ATTACH_IOCTL. */
struct file_template {
	uint64_t dir; /* 0 for a file that is none */
	struct fs_new like;
	uint64_t made_ns;
};

/* An open regular file. */
struct handle {
	uint64_t ino;
	int oflags;
	bool parallel;        /* the kernel lets its writes overlap, and leaves setuid to us */
	atomic_bool attached; /* the library uses it */
	uint32_t pass;        /* see clients_attach_file() */
	struct file_template made_as;
	struct readahead_scan scan;
	LIST_ENTRY(handle) link;
};

struct server {
	const struct options *options;
	struct fs *fs; /* NULL once it is closed */
	struct clients *clients;
	struct reads *reads;
	struct readahead *readahead;
	void *read_memory;
	atomic_bool sync; /* every change is durable before its reply; a remount may alter it */
	const struct mount *mount;
	struct fuse_session *session;
	struct unmounters *unmounters;
	bool maps_direct_files;  /* the kernel can map a file that bypasses its cache */
	pthread_rwlock_t naming; /* shared while a client installs names; taken before any other */

	pthread_mutex_t lock;        /* guards the rest */
	LIST_HEAD(, handle) handles; /* an unmount may drop the last RELEASEs */
	unsigned nsync_handles;      /* those with O_DSYNC */
	LIST_HEAD(, door) doors;
	uint64_t ndoors_made;
	unsigned nerrands;
	bool errands_refused;
	pthread_cond_t errands_ended;
};

/* Opens the volume and starts the service to clients. A failure has changed nothing. */
int server_open(struct server *server, const struct fs_devices *devices, const struct fs_key *key,
		const struct options *options, struct diag *diag);

/* Commits. No request may be in progress. */
int server_close(struct server *server);

/* Returns NULL when out of memory. */
struct handle *server_open_handle(struct server *server, uint64_t ino, int oflags);
void server_close_handle(struct server *server, struct handle *handle);

/* Follows a change to an inode, with its result: commits if the mount is `sync`, or `oflags` has
 * O_DSYNC. The kernel follows only some of those changes with an FSYNC. */
int server_settle(struct server *server, uint64_t ino, int oflags, int err);

/* The same after a change to a directory, for `sync` and `dirsync`. */
int server_settle_names(struct server *server);

/* A client that writes files by name has none open, so the kernel lets a remount to `ro` pass it.
 * Once this returns, such a client installs no file without asking the kernel again. */
void server_revoke_names(struct server *server);

/* O_DSYNC if the inode is open with that flag anywhere, or else 0. */
int server_open_sync_flag(struct server *server, uint64_t ino);

/* An errand is a request that another thread may answer, and that needs workers meanwhile. It is
 * refused once the third call, which waits for them all, has begun. */
bool server_begin_errand(struct server *server);
void server_end_errand(struct server *server);
void server_finish_errands(struct server *server);

static inline struct server *server_of(fuse_req_t req)
{
	return fuse_req_userdata(req);
}

#endif
