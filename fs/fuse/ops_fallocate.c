/* fallocate, which is also how the library publishes a write (see fs/clients/publish.c).
 *
 * Zeroing and publishing both change bytes that the kernel may have cached. Their pages are dropped
 * before the reply, while the kernel still holds the inode's lock: otherwise a READ could overtake
 * a WRITE to a page just dropped, and cache old bytes. Dropping a page waits for its READ or WRITE,
 * which needs a worker, so that errand gets a thread of its own when none can be spared. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"
#include "fs/clients/guard.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/workers.h"

#define MAX_DROPS 4096 /* for one change; beyond that, the pages between its ranges go too */

struct errand {
	struct server *server;
	fuse_req_t req;
	int err;             /* for the reply */
	struct guard *guard; /* `zeroing`, or an offer's */
	struct guard zeroing;
	struct guard_range zeroed;
	bool grows_within_a_page;
};

static void end_errand(struct errand *errand)
{
	struct server *server = errand->server;

	fuse_reply_err(errand->req, -errand->err);
	free(errand);
	server_end_errand(server);
}

/* When fallocate grows a file, Linux zeroes the rest of its old last page, which by then may have
 * been read again. Storing the new last byte in the cache gives it the size beforehand. */
static void announce_size(struct server *server, uint64_t ino, uint64_t size_bytes)
{
	char byte;
	struct fuse_bufvec data = FUSE_BUFVEC_INIT(1);
	ssize_t count = fs_read(server->fs, ino, &byte, 1, size_bytes - 1);

	data.buf->mem = &byte;
	if (count == 1)
		fuse_lowlevel_notify_store(server->session, ino, (off_t)size_bytes - 1, &data, 0);
}

/* Drops the attributes too. It fails only if the kernel has forgotten the inode. */
static void drop_pages(struct server *server, const struct guard *guard)
{
	uint64_t page_bytes = (uint64_t)getpagesize();

	for (size_t i = 0; i < guard->nranges; i++) {
		uint64_t off_bytes = guard->ranges[i].off_bytes;

		while (i + 1 < guard->nranges &&
		       (guard->nranges > MAX_DROPS ||
			guard->ranges[i + 1].off_bytes <
				round_up(guard->ranges[i].end_bytes, page_bytes) + page_bytes))
			i++;
		fuse_lowlevel_notify_inval_inode(server->session, guard->ino, (off_t)off_bytes,
						 (off_t)(guard->ranges[i].end_bytes - off_bytes));
	}
}

static void *run_errand(void *arg)
{
	struct errand *errand = arg;
	struct server *server = errand->server;
	struct guard *guard = errand->guard;

	drop_pages(server, guard);
	if (errand->grows_within_a_page)
		announce_size(server, guard->ino, guard_end_bytes(guard));
	if (guard == &errand->zeroing)
		guard_lower(clients_guards(server->clients), guard);
	else
		clients_end_publish(server->clients, guard);
	end_errand(errand);
	return NULL;
}

static void start_errand(struct errand *errand)
{
	if (workers_begin_wait()) {
		run_errand(errand);
		workers_end_wait();
		return;
	}
	if (thread_start_detached("gpunvme-errand", run_errand, errand))
		run_errand(errand);
}

static int allocate(struct server *server, const struct handle *handle, int mode,
		    uint64_t off_bytes, uint64_t len_bytes)
{
	int err = fs_fallocate(server->fs, handle->ino, mode, off_bytes, len_bytes);

	return server_settle(server, handle->ino, handle->oflags, err);
}

static void publish_or_allocate(struct errand *errand, const struct handle *handle,
				uint64_t end_bytes)
{
	struct server *server = errand->server;
	uint64_t ino = handle->ino;
	struct stat st;

	errand->err = fs_getattr(server->fs, ino, &st)
			      ?: clients_publish(server->clients, ino, end_bytes, &errand->guard);
	if (errand->err == -EOPNOTSUPP) { /* the program's own call, on a descriptor that it lent */
		errand->err = allocate(server, handle, 0, end_bytes - 1, 1);
		end_errand(errand);
		return;
	}
	if (errand->err) {
		end_errand(errand);
		return;
	}
	errand->err = server_settle(server, ino, 0, 0); /* the library knows of no remount */
	errand->grows_within_a_page =
		(uint64_t)st.st_size < end_bytes && st.st_size % getpagesize();
	start_errand(errand);
}

static void zero(struct errand *errand, const struct handle *handle, int mode, uint64_t off_bytes,
		 uint64_t len_bytes)
{
	struct server *server = errand->server;
	int err;

	errand->guard = &errand->zeroing;
	errand->zeroed =
		(struct guard_range){ .off_bytes = off_bytes, .end_bytes = off_bytes + len_bytes };
	errand->zeroing = (struct guard){ handle->ino, &errand->zeroed, .nranges = 1 };
	guard_raise(clients_guards(server->clients), errand->guard);
	err = fs_fallocate(server->fs, handle->ino, mode, off_bytes, len_bytes);
	guard_settle(errand->guard, !err);
	errand->err = server_settle(server, handle->ino, handle->oflags, err);
	start_errand(errand);
}

static void op_fallocate(fuse_req_t req, fuse_ino_t ino, int mode, off_t off, off_t len,
			 struct fuse_file_info *fi)
{
	struct server *server = server_of(req);
	const struct handle *handle = handle_of(fi);
	bool publishes = handle->attached && !mode && len == 1;
	bool zeroes = mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE);
	struct errand *errand;

	(void)ino;
	if (!publishes && !zeroes) {
		fuse_reply_err(req, -allocate(server, handle, mode, (uint64_t)off, (uint64_t)len));
		return;
	}
	errand = calloc(1, sizeof(*errand));
	if (!errand || !server_begin_errand(server)) {
		fuse_reply_err(req, errand ? ENOTCONN : ENOMEM);
		free(errand);
		return;
	}
	errand->server = server;
	errand->req = req;
	if (publishes)
		publish_or_allocate(errand, handle, (uint64_t)off + 1);
	else
		zero(errand, handle, mode, (uint64_t)off, (uint64_t)len);
}

void ops_add_fallocate(struct fuse_lowlevel_ops *ops)
{
	ops->fallocate = op_fallocate;
}
