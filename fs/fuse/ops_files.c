/* The handlers for open files and their data.
 *
 * FLUSH has no handler, so libfuse answers ENOSYS, and the kernel stops sending it but still writes
 * dirty mapped pages back on every close(). The library depends on that, and FOPEN_NOFLUSH would
 * end it. */
#include <errno.h>
#include <unistd.h>

#include "fs/clients/guard.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/request.h"
#include "fs/fuse/set_ids.h"
#include "fs/fuse/workers.h"

#define MAX_COPY_BYTES GIB /* for one request, which nothing can interrupt */

/* The kernel overlaps only O_DIRECT writes that stay inside the file, and only on a handle that
 * always bypasses its cache. */
static void allow_parallel_writes(const struct server *server, struct fuse_file_info *fi)
{
	handle_of(fi)->parallel = server->maps_direct_files &&
				  (fi->flags & O_ACCMODE) != O_RDONLY &&
				  (fi->flags & (O_DIRECT | O_APPEND)) == O_DIRECT;
#ifdef FUSE_CAP_DIRECT_IO_ALLOW_MMAP
	fi->direct_io = fi->parallel_direct_writes = handle_of(fi)->parallel;
#endif
}

int ops_open_file(fuse_req_t req, uint64_t ino, struct fuse_file_info *fi)
{
	struct server *server = server_of(req);

	fi->fh = (uintptr_t)server_open_handle(server, ino, fi->flags);
	if (!fi->fh)
		return -ENOMEM;
	fi->keep_cache = 1;
	allow_parallel_writes(server, fi);
	return 0;
}

static void op_open(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi)
{
	int err = ops_open_file(req, ino, fi);

	if (err)
		fuse_reply_err(req, -err);
	else
		fuse_reply_open(req, fi);
}

static void op_release(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi)
{
	(void)ino;
	server_close_handle(server_of(req), handle_of(fi));
	fuse_reply_err(req, 0);
}

/* Only a request that bypasses the kernel's cache names a lock owner. */
static void note_fill(struct server *server, uint64_t ino, const struct fuse_file_info *fi,
		      off_t off, size_t len_bytes)
{
	if (!fi->lock_owner && !fi->writepage)
		guards_note_fill(clients_guards(server->clients), ino, (uint64_t)off, len_bytes);
}

static void op_read(fuse_req_t req, fuse_ino_t ino, size_t len_bytes, off_t off,
		    struct fuse_file_info *fi)
{
	const struct read_request request = { req, ino, (uint64_t)off, len_bytes };
	struct server *server = server_of(req);
	struct block_queue *queue = workers_queue();

	note_fill(server, ino, fi, off, len_bytes);
	if (len_bytes > WORKERS_IO_BYTES)
		fuse_reply_err(req, EINVAL);
	else if (!readahead_serve(server->readahead, &handle_of(fi)->scan, queue, &request) &&
		 !reads_start(server->reads, queue, &request))
		reads_answer_now(server->reads, &request, workers_scratch());
}

static void reply_count(fuse_req_t req, ssize_t count)
{
	if (count < 0)
		fuse_reply_err(req, (int)-count);
	else
		fuse_reply_write(req, (size_t)count);
}

static void answer_write(void *req, ssize_t count)
{
	reply_count(req, count);
}

static ssize_t settle_count(struct server *server, uint64_t ino, int oflags, ssize_t count)
{
	return count > 0 ? server_settle(server, ino, oflags, 0) ?: count : count;
}

/* A write's flags have O_DSYNC for RWF_SYNC and on a `sync` mount too. The kernel then sends one
 * FSYNC after all the parts of a write through its cache, but may send none after a direct one. */
static void op_write(fuse_req_t req, fuse_ino_t ino, const char *buf, size_t len_bytes, off_t off,
		     struct fuse_file_info *fi)
{
	struct server *server = server_of(req);
	ssize_t count =
		handle_of(fi)->parallel && !fi->writepage ? set_ids_before_write(req, ino) : 0;

	note_fill(server, ino, fi, off, len_bytes);
	if (!fi->writepage && !(fi->flags & (O_DIRECT | O_DSYNC)) && !handle_of(fi)->parallel) {
		fs_write_behind(server->fs, ino, buf, len_bytes, (uint64_t)off, answer_write, req);
		return;
	}
	if (fi->writepage)
		count = guards_write_back(clients_guards(server->clients), ino, buf, len_bytes,
					  (uint64_t)off);
	else if (!count)
		count = fs_write(server->fs, ino, buf, len_bytes, (uint64_t)off);
	if (!fi->writepage && (fi->flags & O_DIRECT || handle_of(fi)->parallel))
		count = settle_count(server, ino, fi->flags, count);
	reply_count(req, count);
}

static void op_fsync(fuse_req_t req, fuse_ino_t ino, int data_only, struct fuse_file_info *fi)
{
	struct fs *fs = server_of(req)->fs;

	(void)data_only;
	(void)fi;
	fuse_reply_err(req, ino == REQUEST_WHOLE_VOLUME ? -fs_sync(fs) : -fs_fsync(fs, ino));
}

static void op_lseek(fuse_req_t req, fuse_ino_t ino, off_t off, int whence,
		     struct fuse_file_info *fi)
{
	int64_t found = fs_seek(server_of(req)->fs, ino, off, whence);

	(void)fi;
	if (found < 0)
		fuse_reply_err(req, (int)-found);
	else
		fuse_reply_lseek(req, found);
}

struct file_position {
	uint64_t ino;
	uint64_t off_bytes;
};

/* Copies one hole or one buffer of data. The last byte is always written, to set the size. */
static ssize_t copy_some(struct fs *fs, struct file_position from, struct file_position to,
			 size_t len_bytes, void *buf)
{
	int64_t data = fs_seek(fs, from.ino, (int64_t)from.off_bytes, SEEK_DATA);
	size_t hole_bytes = len_bytes - 1;
	ssize_t count;

	if (data >= 0)
		hole_bytes = MIN(hole_bytes, (uint64_t)data - from.off_bytes);
	else if (data != -ENXIO)
		return data;
	if (hole_bytes >= BLOCK_BYTES) {
		count = fs_fallocate(fs, to.ino, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
				     to.off_bytes, hole_bytes);
		return count < 0 ? count : (ssize_t)hole_bytes;
	}
	count = fs_read(fs, from.ino, buf, MIN(len_bytes, WORKERS_IO_BYTES), from.off_bytes);
	return count <= 0 ? count : fs_write(fs, to.ino, buf, (size_t)count, to.off_bytes);
}

static ssize_t copy_range(fuse_req_t req, struct file_position from, struct file_position to,
			  size_t len_bytes)
{
	struct fs *fs = server_of(req)->fs;
	size_t done_bytes = 0;
	struct stat st;
	ssize_t count = fs_getattr(fs, from.ino, &st);

	if (count < 0 || from.off_bytes >= (uint64_t)st.st_size)
		return count;
	len_bytes = MIN(MIN(len_bytes, MAX_COPY_BYTES), (uint64_t)st.st_size - from.off_bytes);
	while (done_bytes < len_bytes) {
		count = copy_some(fs, from, to, len_bytes - done_bytes, workers_scratch());
		if (count <= 0)
			break;
		done_bytes += (size_t)count;
		from.off_bytes += (size_t)count;
		to.off_bytes += (size_t)count;
	}
	return done_bytes ? (ssize_t)done_bytes : count;
}

static void op_copy_file_range(fuse_req_t req, fuse_ino_t from_ino, off_t from_off,
			       struct fuse_file_info *from_fi, fuse_ino_t to_ino, off_t to_off,
			       struct fuse_file_info *to_fi, size_t len_bytes, int flags)
{
	const struct file_position from = { from_ino, (uint64_t)from_off };
	const struct file_position to = { to_ino, (uint64_t)to_off };
	ssize_t count = flags ? -EINVAL : copy_range(req, from, to, len_bytes);

	(void)from_fi;
	reply_count(req, settle_count(server_of(req), to_ino, handle_of(to_fi)->oflags, count));
}

void ops_add_files(struct fuse_lowlevel_ops *ops)
{
	ops->open = op_open;
	ops->release = op_release;
	ops->read = op_read;
	ops->write = op_write;
	ops->fsync = op_fsync;
	ops->fsyncdir = op_fsync;
	ops->lseek = op_lseek;
	ops->copy_file_range = op_copy_file_range;
}
