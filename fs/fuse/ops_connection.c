/* The handlers about the mount as a whole: the terms agreed with the kernel, statfs, trimming, and
 * the commits that umount and remount ask for. */
#include <errno.h>
#include <linux/fs.h>
#include <string.h>

#include "driver/proto/commit_ioctl.h"
#include "fs/clients/caller.h"
#include "fs/core/data/lease.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/workers.h"

#define MAX_BACKGROUND_REQUESTS 256

#ifdef FUSE_CAP_DIRECT_IO_ALLOW_MMAP
#define CAP_MAP_DIRECT_FILES FUSE_CAP_DIRECT_IO_ALLOW_MMAP
#else
#define CAP_MAP_DIRECT_FILES 0
#endif

static void op_init(void *userdata, struct fuse_conn_info *conn)
{
	/* Left out, with the reason:
	 * - WRITEBACK_CACHE: the kernel would own size and mtime, and accept writes with no space.
	 * - AUTO_INVAL_DATA: every write would cost the file its cached pages.
	 * - HANDLE_KILLPRIV: only the kernel knows who has CAP_FSETID.
	 * - ATOMIC_O_TRUNC: the kernel would not clear setuid. Without it, O_TRUNC is a SETATTR. */
	const unsigned wanted = FUSE_CAP_ASYNC_READ | FUSE_CAP_IOCTL_DIR | FUSE_CAP_ASYNC_DIO |
				FUSE_CAP_PARALLEL_DIROPS | FUSE_CAP_READDIRPLUS |
				FUSE_CAP_READDIRPLUS_AUTO | FUSE_CAP_CACHE_SYMLINKS |
				FUSE_CAP_EXPORT_SUPPORT | FUSE_CAP_POSIX_ACL | FUSE_CAP_DONT_MASK |
				CAP_MAP_DIRECT_FILES;
	struct server *server = userdata;

	conn->want = conn->capable & wanted;
	server->maps_direct_files = conn->want & CAP_MAP_DIRECT_FILES;
	conn->max_write = WORKERS_IO_BYTES;
	conn->max_background = MAX_BACKGROUND_REQUESTS;
	conn->congestion_threshold = MAX_BACKGROUND_REQUESTS;
}

static void op_statfs(fuse_req_t req, fuse_ino_t ino)
{
	struct statvfs usage;
	int err = fs_statfs(server_of(req)->fs, &usage);

	(void)ino;
	if (err)
		fuse_reply_err(req, -err);
	else
		fuse_reply_statfs(req, &usage);
}

int ops_check_owner(fuse_req_t req)
{
	const struct fuse_ctx *ctx = fuse_req_ctx(req);
	struct caller caller;

	return caller_identify(ctx->pid, ctx->uid, &caller)
		       ?: (caller_owns_volume(&caller) ? 0 : -EPERM);
}

void ops_reply_commit(fuse_req_t req, const void *in)
{
	struct server *server = server_of(req);
	const struct options *options = server->options;
	struct commit_request asked;
	struct commit_request reply = {
		.cache_bytes = options->cache_bytes,
		.commit_ms = options->commit_ms,
		.direct_group = options->direct_group,
		.no_discard = options->no_discard,
		.no_direct = options->no_direct,
	};

	memcpy(&asked, in, sizeof(asked));
	if (asked.purpose == COMMIT_REMOUNT_SYNC || asked.purpose == COMMIT_REMOUNT_ASYNC) {
		if (ops_check_owner(req)) {
			fuse_reply_err(req, EPERM);
			return;
		}
		server->sync = asked.purpose == COMMIT_REMOUNT_SYNC;
	}
	if (asked.purpose == COMMIT_UNMOUNT && !ops_check_owner(req))
		unmounters_add(server->unmounters, asked.socket_id);
	reply.result = fs_sync(server->fs);
	fuse_reply_ioctl(req, 0, &reply, sizeof(reply));
}

void ops_reply_writable(fuse_req_t req)
{
	struct writable_reply reply = { 0 };

	if (ops_check_owner(req)) {
		fuse_reply_err(req, EPERM);
		return;
	}
	reply.result = fs_allow_writes(server_of(req)->fs, &reply.why);
	fuse_reply_ioctl(req, 0, &reply, sizeof(reply));
}

/* On an encrypted volume a discard shows which blocks are free, and many systems run fstrim weekly.
 */
void ops_reply_trim(fuse_req_t req, const void *in)
{
	struct server *server = server_of(req);
	struct fstrim_range range;
	int64_t result = ops_check_owner(req);

	memcpy(&range, in, sizeof(range));
	if (!result && server->options->no_discard && lease_key(server->fs))
		result = -EOPNOTSUPP;
	if (!result)
		result = fs_sync(server->fs)
				 ?: fs_trim(server->fs, range.start, range.len, range.minlen);
	range.len = (uint64_t)result;
	if (result < 0)
		fuse_reply_err(req, (int)-result);
	else
		fuse_reply_ioctl(req, 0, &range, sizeof(range));
}

void ops_add_connection(struct fuse_lowlevel_ops *ops)
{
	ops->init = op_init;
	ops->statfs = op_statfs;
}
