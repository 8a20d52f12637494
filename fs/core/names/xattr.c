/* Extended attributes: one item for the name, and one for each 4 KiB of the value. */
#include "fs/core/names/xattr.h"

#include <inttypes.h>
#include <string.h>
#include <sys/xattr.h>

#include "fs/core/names/dir.h"
#include "fs/core/txn.h"

_Static_assert(XATTR_CHUNKS *MAX_VALUE_BYTES == FS_XATTR_VALUE_MAX, "the chunks hold any value");

struct xattr {
	struct inode inode;
	struct key key; /* its own, or a free one */
	bool exists;
	size_t value_bytes;
};

static enum acl_kind kind_of(const char *name)
{
	return acl_kind_of(name, strlen(name));
}

static struct key chunk_key(const struct xattr *xattr, size_t off_bytes)
{
	return (struct key){ xattr->key.ino, ITEM_XATTR_DATA,
			     xattr->key.offset * XATTR_CHUNKS + off_bytes / MAX_VALUE_BYTES };
}

static int find(struct fs *fs, uint64_t ino, const char *name, struct xattr *out)
{
	struct item item;
	int err;

	if (!*name || strnlen(name, FS_NAME_MAX + 1) > FS_NAME_MAX)
		return -ERANGE;
	err = inode_load(fs, ino, &out->inode);
	if (err)
		return err;
	out->exists = false;
	out->value_bytes = 0;
	err = name_find(fs, ino, ITEM_XATTR, name, &item);
	out->key = item.key;
	if (err)
		return err == -ENOENT ? 0 : err;
	out->exists = true;
	out->value_bytes = ((const struct disk_xattr *)item.value)->value_bytes;
	return 0;
}

/* Replaces the value's chunks, and stores the inode. */
static int put_value(struct fs *fs, struct xattr *xattr, const char *value, size_t len_bytes)
{
	int err = 0;

	for (size_t off = 0; off < MAX(len_bytes, xattr->value_bytes) && !err;
	     off += MAX_VALUE_BYTES) {
		if (off < len_bytes)
			err = txn_put(fs, chunk_key(xattr, off), value + off,
				      MIN(len_bytes - off, MAX_VALUE_BYTES));
		else
			err = txn_delete(fs, chunk_key(xattr, off));
	}
	if (err)
		fs->torn_ino = xattr->inode.ino;
	xattr->inode.disk.ctime = inode_now();
	return err ?: inode_store(fs, &xattr->inode);
}

/* Ends a step. `xattr` is as find() left it. */
static int put(struct fs *fs, struct xattr *xattr, const char *name, const void *value,
	       size_t len_bytes)
{
	struct disk_xattr head = { len_bytes };
	char item[sizeof(head) + FS_NAME_MAX + 1];
	size_t name_bytes = strlen(name);

	if (!xattr->exists)
		xattr->inode.disk.xattr_list_bytes += name_bytes + 1;
	if (!xattr->key.offset || xattr->inode.disk.xattr_list_bytes > FS_XATTR_LIST_MAX)
		return -ENOSPC;
	memcpy(mempcpy(item, &head, sizeof(head)), name, name_bytes + 1);
	return txn_put(fs, xattr->key, item, sizeof(head) + name_bytes)
		       ?: put_value(fs, xattr, value, len_bytes);
}

/* Likewise. */
static int drop(struct fs *fs, struct xattr *xattr, const char *name)
{
	struct disk_inode *disk = &xattr->inode.disk;

	if (!xattr->exists)
		return put_value(fs, xattr, NULL, 0);
	disk->xattr_list_bytes -= MIN(disk->xattr_list_bytes, strlen(name) + 1);
	return txn_delete(fs, xattr->key) ?: put_value(fs, xattr, NULL, 0);
}

static int set(struct fs *fs, uint64_t ino, const char *name, const void *value, size_t len_bytes,
	       int flags)
{
	struct xattr xattr;
	int err = txn_begin_fetching(fs, TXN_GROW, find(fs, ino, name, &xattr));

	if (err)
		return err;
	if (flags & (xattr.exists ? XATTR_CREATE : XATTR_REPLACE))
		return xattr.exists ? -EEXIST : -ENODATA;
	return put(fs, &xattr, name, value, len_bytes);
}

/* `cp -a` and `mv` set a mode through an ACL with no mask, which must work on a full volume. */
static int set_acl(struct fs *fs, uint64_t ino, const char *name, const void *value,
		   size_t len_bytes, int flags)
{
	enum acl_kind kind = kind_of(name);
	struct xattr xattr;
	struct disk_inode *disk = &xattr.inode.disk;
	struct acl acl;
	int err = acl_parse(value, len_bytes, &acl);
	bool only_mode = !err && kind == ACL_KIND_ACCESS && !acl_has_mask(&acl);

	err = err
		      ?: txn_begin_fetching(fs, only_mode ? TXN_SHRINK : TXN_GROW,
					    find(fs, ino, name, &xattr));
	if (err)
		return err;
	if (S_ISLNK(disk->mode))
		return -EOPNOTSUPP;
	if (kind == ACL_KIND_DEFAULT)
		return S_ISDIR(disk->mode) ? put(fs, &xattr, name, value, len_bytes) : -EACCES;
	disk->mode = (disk->mode & ~ACCESSPERMS) | acl_get_mode(&acl);
	if (flags & FS_XATTR_DROP_SETGID)
		disk->mode &= ~S_ISGID;
	return only_mode ? drop(fs, &xattr, name) : put(fs, &xattr, name, value, len_bytes);
}

int fs_setxattr(struct fs *fs, uint64_t ino, const char *name, const void *value, size_t len_bytes,
		int flags)
{
	int err;

	if (flags & ~(XATTR_CREATE | XATTR_REPLACE | FS_XATTR_DROP_SETGID))
		return -EINVAL;
	if (len_bytes > FS_XATTR_VALUE_MAX)
		return -E2BIG;
	fs_lock(fs);
	err = (kind_of(name) ? set_acl : set)(fs, ino, name, value, len_bytes, flags);
	fs_unlock(fs);
	return err;
}

static int copy_value(struct fs *fs, const struct xattr *xattr, char *value)
{
	for (size_t off = 0; off < xattr->value_bytes; off += MAX_VALUE_BYTES) {
		struct item item;

		if (btree_find(&fs->tree, chunk_key(xattr, off), &item) ||
		    item.len_bytes != MIN(xattr->value_bytes - off, MAX_VALUE_BYTES))
			return -EIO;
		memcpy(value + off, item.value, item.len_bytes);
	}
	return 0;
}

/* Its chunk may be in another leaf than its name, which fetching() then asks for. */
static int load_acl(struct fs *fs, const struct xattr *xattr, enum acl_kind kind, struct acl *out)
{
	struct item item;
	int err = btree_find(&fs->tree, chunk_key(xattr, 0), &item);

	if (err && err != -ENOENT)
		return err;
	if (err || item.len_bytes != xattr->value_bytes ||
	    acl_parse(item.value, item.len_bytes, out) ||
	    !acl_suits(out, kind, xattr->inode.disk.mode)) {
		volume_log(&fs->vol, "the ACL of inode %" PRIu64 " is damaged; run fsck.gpunvme",
			   xattr->inode.ino);
		return -EIO;
	}
	if (kind == ACL_KIND_ACCESS)
		acl_set_mode(out, xattr->inode.disk.mode);
	return 0;
}

static int copy_acl(struct fs *fs, const struct xattr *xattr, enum acl_kind kind, void *value)
{
	struct acl acl;
	int err = load_acl(fs, xattr, kind, &acl);

	if (!err)
		memcpy(value, (char *)&acl + offsetof(struct acl, version), acl.len_bytes);
	return err;
}

static ssize_t get(struct fs *fs, uint64_t ino, const char *name, void *value, size_t size_bytes)
{
	struct xattr xattr;
	int err = find(fs, ino, name, &xattr) ?: xattr.exists ? 0 : -ENODATA;

	if (!err && size_bytes && size_bytes < xattr.value_bytes)
		err = -ERANGE;
	if (!err && size_bytes)
		err = kind_of(name) ? copy_acl(fs, &xattr, kind_of(name), value)
				    : copy_value(fs, &xattr, value);
	return err ?: (ssize_t)xattr.value_bytes;
}

ssize_t fs_getxattr(struct fs *fs, uint64_t ino, const char *name, void *value, size_t size_bytes)
{
	ssize_t result;

	fs_lock(fs);
	result = fetching(fs, get(fs, ino, name, value, size_bytes));
	fs_unlock(fs);
	return result;
}

static ssize_t copy_names(struct fs *fs, uint64_t ino, char *names, size_t size_bytes)
{
	struct key key = { ino, ITEM_XATTR, 0 };
	struct item item;
	size_t used = 0;
	int err;

	while (!(err = btree_seek(&fs->tree, key, &item)) && item.key.ino == ino &&
	       item.key.type == ITEM_XATTR) {
		const struct disk_xattr *xattr = item.value;
		size_t len = item.len_bytes - sizeof(*xattr);

		if (len >= size_bytes - used)
			return -ERANGE;
		*(char *)mempcpy(names + used, xattr->name, len) = 0;
		used += len + 1;
		key = key_next(item.key);
	}
	return err && err != -ENOENT ? err : (ssize_t)used;
}

ssize_t fs_listxattr(struct fs *fs, uint64_t ino, char *names, size_t size_bytes)
{
	struct inode inode;
	ssize_t result;

	fs_lock(fs);
	result = fetching(fs, inode_load(fs, ino, &inode));
	if (!result)
		result = size_bytes ? fetching(fs, copy_names(fs, ino, names, size_bytes))
				    : (ssize_t)inode.disk.xattr_list_bytes;
	fs_unlock(fs);
	return result;
}

int fs_removexattr(struct fs *fs, uint64_t ino, const char *name)
{
	struct xattr xattr;
	int err;

	fs_lock(fs);
	err = txn_begin_fetching(fs, TXN_SHRINK, find(fs, ino, name, &xattr));
	if (!err && xattr.exists)
		err = drop(fs, &xattr, name);
	else if (!err && !kind_of(name))
		err = -ENODATA;
	fs_unlock(fs);
	return err;
}

int fs_drop_capabilities(struct fs *fs, uint64_t ino)
{
	int err = fs_removexattr(fs, ino, "security.capability");

	return err == -ENODATA ? 0 : err;
}

int xattr_load_default_acl(struct fs *fs, const struct inode *dir, struct acl *out)
{
	struct xattr xattr;
	int err;

	out->len_bytes = 0;
	if (dir->disk.xattr_list_bytes < sizeof(ACL_DEFAULT_NAME))
		return 0;
	err = find(fs, dir->ino, ACL_DEFAULT_NAME, &xattr);
	return err || !xattr.exists ? err : load_acl(fs, &xattr, ACL_KIND_DEFAULT, out);
}

static int inherit(struct fs *fs, struct inode *inode, const char *name, const struct acl *acl)
{
	struct xattr xattr = { .inode = *inode };
	struct item item;
	int err = name_find(fs, inode->ino, ITEM_XATTR, name, &item);

	if (err != -ENOENT)
		return txn_check(fs, err ?: -EIO);
	xattr.key = item.key;
	err = put(fs, &xattr, name, &acl->version, acl->len_bytes);
	inode->disk.xattr_list_bytes = xattr.inode.disk.xattr_list_bytes;
	return err;
}

int xattr_inherit_acl(struct fs *fs, struct inode *inode, const struct acl *acl)
{
	int err = acl_has_mask(acl) ? inherit(fs, inode, ACL_ACCESS_NAME, acl) : 0;

	if (!err && acl->len_bytes && S_ISDIR(inode->disk.mode))
		err = inherit(fs, inode, ACL_DEFAULT_NAME, acl);
	return err;
}
