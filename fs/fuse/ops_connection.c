/* The handlers about the mount as a whole: the terms agreed with the kernel, and statfs. */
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

void ops_add_connection(struct fuse_lowlevel_ops *ops)
{
	ops->init = op_init;
	ops->statfs = op_statfs;
}
