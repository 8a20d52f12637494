/* The handlers for an inode's attributes, plain and extended. */
#include <errno.h>
#include <string.h>

#include "common/util.h"
#include "fs/clients/caller.h"
#include "fs/core/names/acl.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/set_ids.h"

static void reply_attributes(fuse_req_t req, int err, const struct stat *st)
{
	if (err)
		fuse_reply_err(req, -err);
	else
		fuse_reply_attr(req, st, OPS_CACHE_SECONDS);
}

static void op_getattr(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *fi)
{
	struct stat st;

	(void)fi;
	reply_attributes(req, fs_getattr(server_of(req)->fs, ino, &st), &st);
}

static void op_setattr(fuse_req_t req, fuse_ino_t ino, struct stat *to, int fields,
		       struct fuse_file_info *fi)
{
	static const struct {
		int fuse;
		unsigned core;
	} bits[] = {
		{ FUSE_SET_ATTR_MODE, FS_SET_MODE },
		{ FUSE_SET_ATTR_UID, FS_SET_UID },
		{ FUSE_SET_ATTR_GID, FS_SET_GID },
		{ FUSE_SET_ATTR_SIZE, FS_SET_SIZE },
		{ FUSE_SET_ATTR_ATIME | FUSE_SET_ATTR_ATIME_NOW, FS_SET_ATIME },
		{ FUSE_SET_ATTR_MTIME | FUSE_SET_ATTR_MTIME_NOW, FS_SET_MTIME },
	};
	struct server *server = server_of(req);
	int err, oflags = 0, drops = set_ids_for_setattr(req, ino, to, fields);
	unsigned mask = (unsigned)drops;
	struct stat st;

	if (drops < 0) {
		fuse_reply_err(req, -drops);
		return;
	}
	for (size_t i = 0; i < ARRAY_SIZE(bits); i++)
		if (fields & bits[i].fuse)
			mask |= bits[i].core;
	if (fields & FUSE_SET_ATTR_ATIME_NOW)
		to->st_atim.tv_nsec = UTIME_NOW;
	if (fields & FUSE_SET_ATTR_MTIME_NOW)
		to->st_mtim.tv_nsec = UTIME_NOW;
	if (mask & FS_SET_SIZE) /* for O_TRUNC, the kernel does not say which open it is */
		oflags = fi ? handle_of(fi)->oflags : server_open_sync_flag(server, ino);
	err = fs_setattr(server->fs, ino, to, mask, &st);
	if (!err && S_ISDIR(st.st_mode) && mask & (FS_SET_MODE | FS_SET_UID | FS_SET_GID))
		clients_revoke_folder(server->clients, ino);
	reply_attributes(req, server_settle(server, ino, oflags, err), &st);
}

static bool has_prefix(const char *name, const char *prefix)
{
	return strncmp(name, prefix, strlen(prefix)) == 0;
}

/* The kernel guards these namespaces and ACLs. It would enforce nothing else under "system.". */
static int check_xattr_name(const char *name)
{
	static const char *const namespaces[] = { "user.", "trusted.", "security." };

	for (size_t i = 0; i < ARRAY_SIZE(namespaces); i++)
		if (has_prefix(name, namespaces[i]))
			return name[strlen(namespaces[i])] ? 0 : -EINVAL;
	return acl_kind_of(name, strlen(name)) ? 0 : -EOPNOTSUPP;
}

/* A `size_bytes` of 0 asked only for the length. */
static void reply_xattr(fuse_req_t req, const char *buf, size_t size_bytes, ssize_t len)
{
	if (len < 0)
		fuse_reply_err(req, (int)-len);
	else if (size_bytes == 0)
		fuse_reply_xattr(req, (size_t)len);
	else if ((size_t)len > size_bytes)
		fuse_reply_err(req, ERANGE);
	else
		fuse_reply_buf(req, buf, (size_t)len);
}

static void op_getxattr(fuse_req_t req, fuse_ino_t ino, const char *name, size_t size_bytes)
{
	char value[FS_XATTR_VALUE_MAX];
	ssize_t len = check_xattr_name(name);

	if (len == 0)
		len = fs_getxattr(server_of(req)->fs, ino, name, value,
				  MIN(size_bytes, sizeof(value)));
	reply_xattr(req, value, size_bytes, len);
}

static ssize_t hide_trusted_names(char *names, size_t len_bytes)
{
	size_t kept_bytes = 0;

	for (size_t at = 0, name_bytes; at < len_bytes; at += name_bytes) {
		name_bytes = strlen(names + at) + 1;
		if (!has_prefix(names + at, "trusted.")) {
			memmove(names + kept_bytes, names + at, name_bytes);
			kept_bytes += name_bytes;
		}
	}
	return (ssize_t)kept_bytes;
}

static bool may_see_trusted_names(fuse_req_t req)
{
	const struct fuse_ctx *ctx = fuse_req_ctx(req);
	struct caller caller;

	return !caller_identify(ctx->pid, ctx->uid, &caller) && caller_has(&caller, CAP_SYS_ADMIN);
}

static void op_listxattr(fuse_req_t req, fuse_ino_t ino, size_t size_bytes)
{
	char names[FS_XATTR_LIST_MAX];
	ssize_t len = fs_listxattr(server_of(req)->fs, ino, names, sizeof(names));

	if (len > 0 && memmem(names, (size_t)len, "trusted.", strlen("trusted.")) &&
	    !may_see_trusted_names(req))
		len = hide_trusted_names(names, (size_t)len);
	reply_xattr(req, names, size_bytes, len);
}

static void reply_xattr_changed(fuse_req_t req, uint64_t ino, const char *name, int err)
{
	if (!err && !has_prefix(name, "user.")) /* an ACL or a label, perhaps a folder's */
		clients_revoke_folder(server_of(req)->clients, ino);
	fuse_reply_err(req, -server_settle(server_of(req), ino, 0, err));
}

static void op_setxattr(fuse_req_t req, fuse_ino_t ino, const char *name, const char *value,
			size_t len_bytes, int flags)
{
	int err = check_xattr_name(name);

	if (!err && strcmp(name, ACL_ACCESS_NAME) == 0) {
		flags = set_ids_for_acl(req, ino);
		err = MIN(flags, 0);
	}
	if (!err)
		err = fs_setxattr(server_of(req)->fs, ino, name, value, len_bytes, flags);
	reply_xattr_changed(req, ino, name, err);
}

static void op_removexattr(fuse_req_t req, fuse_ino_t ino, const char *name)
{
	int err = check_xattr_name(name);

	if (!err)
		err = fs_removexattr(server_of(req)->fs, ino, name);
	reply_xattr_changed(req, ino, name, err);
}

void ops_add_attributes(struct fuse_lowlevel_ops *ops)
{
	ops->getattr = op_getattr;
	ops->setattr = op_setattr;
	ops->getxattr = op_getxattr;
	ops->listxattr = op_listxattr;
	ops->setxattr = op_setxattr;
	ops->removexattr = op_removexattr;
}
