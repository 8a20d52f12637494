/* The daemon's service to libgpunvme: its socket, connections, leases and queue pairs. */
#ifndef FS_CLIENTS_CLIENTS_H
#define FS_CLIENTS_CLIENTS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/diag.h"
#include "driver/proto/attach_ioctl.h"
#include "driver/proto/stats_ioctl.h"

struct caller;
struct clients;
struct fs;
struct fs_new;
struct guard;
struct guards;

/* For changes to names that the kernel does not see. */
struct clients_kernel {
	bool (*begin)(void *ctx); /* false once it serves no more; then no call follows */
	/* Drops a name from its cache, or with NULL the folder's attributes. May wait for requests.
	 */
	void (*forget)(void *ctx, uint64_t dir, const char *name);
	int (*end)(void *ctx); /* commits, if the mount is `sync` or `dirsync` */
};

struct clients_config {
	struct fs *fs;
	gid_t direct_group;                  /* may use the SSD's own queues; (gid_t)-1 for none */
	bool no_direct;                      /* nobody may */
	const struct clients_kernel *kernel; /* NULL if there is none */
	void *ctx;
};

/* Starts threads, so call it in the process that will serve. */
int clients_start(const struct clients_config *config, struct clients **out, struct diag *diag);

/* Drains every queue and returns every lease. Call it before closing the file system. */
void clients_stop(struct clients *clients);

struct guards *clients_guards(struct clients *clients);

/* Publishes a write that a client has offered, and that ends at `end_bytes`. -EOPNOTSUPP if there
 * is none, and -EINTR if it failed, or is no longer waiting. After a success, drop the kernel's
 * pages of the guard's ranges, and make the second call. */
int clients_publish(struct clients *clients, uint64_t ino, uint64_t end_bytes, struct guard **out);
void clients_end_publish(struct clients *clients, struct guard *guard);

/* Answers ATTACH_IOCTL on a regular file. `oflags` are the ones saved when it was opened. *pass is
 * the handle's, 0 at first, and is for the second call when the handle is closed. */
int clients_attach_file(struct clients *clients, uint64_t ino, int oflags, uint32_t *pass,
			struct attach_reply *out);
void clients_detach_file(struct clients *clients, uint32_t pass);

/* The same on a folder, and on a template that was made in one as `like` at `made_ns`. */
void clients_attach_folder(struct clients *clients, uint64_t dir, uid_t uid,
			   struct attach_reply *out);
void clients_attach_template(struct clients *clients, uint64_t dir, const struct fs_new *like,
			     uint64_t made_ns, struct attach_reply *out);

/* Ends a folder's tokens, those of templates that exist too. Call it after a change to the folder's
 * permissions, and before the reply. */
void clients_revoke_folder(struct clients *clients, uint64_t dir);
void clients_revoke_folders(struct clients *clients); /* every one's */

/* Answers CONNECT_IOCTL, while the thread `tid` waits for the answer. The daemon's part of `call`
 * is zeroed. Returns true if it failed only because the caller's socket is out of reach. */
bool clients_connect(struct clients *clients, uint64_t ino, pid_t tid, uid_t uid,
		     struct connect_call *call, struct caller *caller);

/* Takes over what that caller has then sent through a door. It may block, so call it from no
 * worker. */
void clients_admit(struct clients *clients, const struct caller *caller, int fd, uint64_t cookie);

void clients_get_stats(struct clients *clients, struct gnv_volume_stats *stats);

/* Answers STATS_PAGE_IOCTL. An unknown scope has no rows. */
void clients_list_stats(struct clients *clients, uint64_t ino, uint32_t scope, uint32_t first,
			struct stats_page *page);

/* Counts the handles that are open for writing, whose mapped pages may be dirty: +1 before the
 * reply to open or create, -1 at release. */
void clients_count_writer(struct clients *clients, uint64_t ino, int delta);

#endif
