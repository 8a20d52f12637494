/* Decides when a change costs a file its setuid and setgid bits, as Linux does for ext4. */
#include "fs/fuse/set_ids.h"

#include <errno.h>
#include <fcntl.h>

#include "fs/clients/caller.h"

static int examine(fuse_req_t req, const struct stat *st, struct standing *out)
{
	const struct fuse_ctx *ctx = fuse_req_ctx(req);

	return caller_standing(ctx->pid, ctx->gid, st, out);
}

static bool keeps_setgid(const struct standing *standing)
{
	return standing->in_group || standing->over_file >> CAP_FSETID & 1;
}

static bool is_open_for_writing(struct server *server, uint64_t ino)
{
	const struct handle *handle;
	bool found = false;

	pthread_mutex_lock(&server->lock);
	LIST_FOREACH(handle, &server->handles, link)
		found |= handle->ino == ino && (handle->oflags & O_ACCMODE) != O_RDONLY;
	pthread_mutex_unlock(&server->lock);
	return found;
}

/* Before a write, the kernel sends a SETATTR that clears setuid, or else one with no field at all.
 * A chmod can look the same, but the kernel has then applied this rule already. */
static bool is_clearing(const struct stat *st, const struct stat *to, int fields)
{
	if (fields == FUSE_SET_ATTR_MODE)
		return st->st_mode & S_ISUID && to->st_mode == (st->st_mode & ~S_ISUID);
	return !fields || fields & (FUSE_SET_ATTR_SIZE | FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID);
}

int set_ids_for_setattr(fuse_req_t req, uint64_t ino, const struct stat *to, int fields)
{
	struct server *server = server_of(req);
	struct standing standing;
	struct stat st;
	bool is_chown;
	int err = fs_getattr(server->fs, ino, &st);

	if (err || S_ISDIR(st.st_mode) || (st.st_mode & (S_ISGID | S_IXGRP)) != S_ISGID ||
	    !is_clearing(&st, to, fields))
		return err;
	err = examine(req, &st, &standing);
	if (err || keeps_setgid(&standing))
		return err;
	/* Anyone may call chown(-1, -1), which has no field either. */
	is_chown = fields ? fields & (FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID)
			  : !is_open_for_writing(server, ino);
	if (is_chown && standing.known && fuse_req_ctx(req)->uid != st.st_uid &&
	    !(standing.over_owner >> CAP_FOWNER & 1))
		return -EPERM;
	return FS_DROP_SETGID;
}

int set_ids_for_acl(fuse_req_t req, uint64_t ino)
{
	struct standing standing;
	struct stat st;
	int err = fs_getattr(server_of(req)->fs, ino, &st);

	if (err || !(st.st_mode & S_ISGID))
		return err;
	return examine(req, &st, &standing) ?: keeps_setgid(&standing) ? 0 : FS_XATTR_DROP_SETGID;
}

int set_ids_before_write(fuse_req_t req, uint64_t ino)
{
	struct server *server = server_of(req);
	struct standing standing;
	struct stat st;
	int err = fs_drop_capabilities(server->fs, ino) ?: fs_getattr(server->fs, ino, &st);

	if (err || !(st.st_mode & (S_ISUID | S_ISGID)))
		return err;
	err = examine(req, &st, &standing);
	if (err || standing.over_all >> CAP_FSETID & 1)
		return err;
	err = fs_setattr(server->fs, ino, &st,
			 FS_DROP_SET_IDS | (keeps_setgid(&standing) ? 0 : FS_DROP_SETGID), &st);
	/* Of the attributes alone, which takes no lock that the writer holds. */
	fuse_lowlevel_notify_inval_inode(server->session, ino, -1, 0);
	return err;
}
