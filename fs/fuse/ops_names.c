/* The handlers for directories and the names in them. */
#include <errno.h>

#include "fs/fuse/door.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/workers.h"

static struct fuse_entry_param entry_for(const struct stat *st)
{
	return (struct fuse_entry_param){
		.ino = st->st_ino,
		.attr = *st,
		.attr_timeout = OPS_CACHE_SECONDS,
		.entry_timeout = OPS_CACHE_SECONDS,
	};
}

/* Follows every change to a directory, with its result. `made` holds a reference, or is NULL. */
static int settle(fuse_req_t req, int err, const struct stat *made)
{
	struct server *server = server_of(req);

	if (err)
		return err;
	err = server_settle_names(server);
	if (err && made)
		fs_forget(server->fs, made->st_ino, 1);
	return err;
}

static void reply_entry(fuse_req_t req, int err, const struct stat *st)
{
	struct fuse_entry_param entry;

	if (err) {
		fuse_reply_err(req, -err);
		return;
	}
	entry = entry_for(st);
	fuse_reply_entry(req, &entry);
}

static void op_lookup(fuse_req_t req, fuse_ino_t dir, const char *name)
{
	const struct stat absent = { 0 }; /* inode 0 lets the kernel remember the absence */
	struct stat st;
	int err = fs_lookup(server_of(req)->fs, dir, name, &st);

	if (err != -ENOENT)
		reply_entry(req, err, &st);
	else if (!door_reply_entry(req, name, false))
		reply_entry(req, 0, &absent);
}

static void op_forget(fuse_req_t req, fuse_ino_t ino, uint64_t count)
{
	fs_forget(server_of(req)->fs, ino, count);
	fuse_reply_none(req);
}

static void op_forget_multi(fuse_req_t req, size_t count, struct fuse_forget_data *forgets)
{
	for (size_t i = 0; i < count; i++)
		fs_forget(server_of(req)->fs, forgets[i].ino, forgets[i].nlookup);
	fuse_reply_none(req);
}

static int make(fuse_req_t req, fuse_ino_t dir, const char *name, struct fs_new *what,
		struct stat *st)
{
	what->uid = fuse_req_ctx(req)->uid;
	what->gid = fuse_req_ctx(req)->gid;
	what->umask = S_ISLNK(what->mode) ? 0 : fuse_req_ctx(req)->umask;
	return settle(req, fs_create(server_of(req)->fs, dir, name, what, st), st);
}

static void op_mknod(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode, dev_t rdev)
{
	struct stat st;

	if (S_ISSOCK(mode) && door_reply_entry(req, name, true))
		return;
	reply_entry(req, make(req, dir, name, &(struct fs_new){ .mode = mode, .rdev = rdev }, &st),
		    &st);
}

static void op_mkdir(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode)
{
	op_mknod(req, dir, name, S_IFDIR | (mode & ALLPERMS), 0);
}

static void op_symlink(fuse_req_t req, const char *target, fuse_ino_t dir, const char *name)
{
	struct fs_new what = { .mode = S_IFLNK | ACCESSPERMS, .target = target };
	struct stat st;

	reply_entry(req, make(req, dir, name, &what, &st), &st);
}

/* O_TMPFILE comes here too, with the name "/". */
static void op_create(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode,
		      struct fuse_file_info *fi)
{
	struct fs_new what = { .mode = S_IFREG | (mode & ALLPERMS) };
	uint64_t asked_ns = now_ns();
	struct fuse_entry_param entry;
	struct stat st;
	int err = make(req, dir, *name == '/' ? NULL : name, &what, &st);

	/* A client has just installed that name. This has the kernel look it up again. */
	if (err == -EEXIST && !(fi->flags & O_EXCL))
		err = -ESTALE;
	if (!err) {
		err = ops_open_file(req, st.st_ino, fi);
		if (err)
			fs_forget(server_of(req)->fs, st.st_ino, 1);
	}
	if (err) {
		fuse_reply_err(req, -err);
		return;
	}
	if ((fi->flags & (O_ACCMODE | TEMPLATE_OFLAGS)) == TEMPLATE_OFLAGS)
		handle_of(fi)->made_as = (struct file_template){ dir, what, asked_ns };
	entry = entry_for(&st);
	fuse_reply_create(req, &entry, fi);
}

static void op_link(fuse_req_t req, fuse_ino_t ino, fuse_ino_t dir, const char *name)
{
	struct stat st;

	reply_entry(req, settle(req, fs_link(server_of(req)->fs, ino, dir, name, &st), &st), &st);
}

static void op_unlink(fuse_req_t req, fuse_ino_t dir, const char *name)
{
	fuse_reply_err(req, -settle(req, fs_unlink(server_of(req)->fs, dir, name), NULL));
}

static void op_rmdir(fuse_req_t req, fuse_ino_t dir, const char *name)
{
	fuse_reply_err(req, -settle(req, fs_rmdir(server_of(req)->fs, dir, name), NULL));
}

static void op_rename(fuse_req_t req, fuse_ino_t old_dir, const char *old_name, fuse_ino_t new_dir,
		      const char *new_name, unsigned flags)
{
	int err = fs_rename(server_of(req)->fs, old_dir, old_name, new_dir, new_name, flags);

	fuse_reply_err(req, -settle(req, err, NULL));
}

static void op_readlink(fuse_req_t req, fuse_ino_t ino)
{
	char target[FS_SYMLINK_MAX + 1];
	int len = fs_readlink(server_of(req)->fs, ino, target);

	if (len < 0)
		fuse_reply_err(req, -len);
	else
		fuse_reply_readlink(req, target);
}

struct listing {
	fuse_req_t req;
	bool plus;
	char *buf;
	size_t size_bytes;
	size_t used_bytes;
};

static bool add_to_listing(void *ctx, const struct fs_dirent *dirent)
{
	struct listing *listing = ctx;
	char *at = listing->buf + listing->used_bytes;
	size_t len_bytes, room_bytes = listing->size_bytes - listing->used_bytes;
	off_t cookie = (off_t)dirent->next_cookie;

	if (listing->plus) {
		struct fuse_entry_param entry = entry_for(&dirent->st);

		if (!dirent->held)
			entry.ino = 0; /* the kernel then takes only the name, and no reference */
		len_bytes = fuse_add_direntry_plus(listing->req, at, room_bytes, dirent->name,
						   &entry, cookie);
	} else {
		len_bytes = fuse_add_direntry(listing->req, at, room_bytes, dirent->name,
					      &dirent->st, cookie);
	}
	if (len_bytes > room_bytes)
		return false;
	listing->used_bytes += len_bytes;
	return true;
}

static void list(fuse_req_t req, fuse_ino_t dir, size_t size_bytes, off_t cookie, unsigned flags)
{
	struct listing listing = {
		.req = req,
		.plus = flags & FS_READDIR_PLUS,
		.buf = workers_scratch(),
		.size_bytes = MIN(size_bytes, WORKERS_IO_BYTES),
	};
	int err = fs_readdir(server_of(req)->fs, dir, (uint64_t)cookie, flags, add_to_listing,
			     &listing);

	if (err < 0)
		fuse_reply_err(req, -err);
	else
		fuse_reply_buf(req, listing.buf, listing.used_bytes);
}

static void op_readdir(fuse_req_t req, fuse_ino_t dir, size_t size_bytes, off_t cookie,
		       struct fuse_file_info *fi)
{
	(void)fi;
	list(req, dir, size_bytes, cookie, 0);
}

static void op_readdirplus(fuse_req_t req, fuse_ino_t dir, size_t size_bytes, off_t cookie,
			   struct fuse_file_info *fi)
{
	(void)fi;
	list(req, dir, size_bytes, cookie, FS_READDIR_PLUS);
}

void ops_add_names(struct fuse_lowlevel_ops *ops)
{
	ops->lookup = op_lookup;
	ops->forget = op_forget;
	ops->forget_multi = op_forget_multi;
	ops->mknod = op_mknod;
	ops->mkdir = op_mkdir;
	ops->symlink = op_symlink;
	ops->create = op_create;
	ops->link = op_link;
	ops->unlink = op_unlink;
	ops->rmdir = op_rmdir;
	ops->rename = op_rename;
	ops->readlink = op_readlink;
	ops->readdir = op_readdir;
	ops->readdirplus = op_readdirplus;
}
