/* Extended attributes: one item for the name, and one for each 4 KiB of the value. */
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

static int set(struct fs *fs, uint64_t ino, const char *name, const void *value, size_t len_bytes,
	       int flags)
{
	struct disk_xattr head = { len_bytes };
	char item[sizeof(head) + FS_NAME_MAX];
	struct xattr xattr;
	size_t name_bytes;
	int err = txn_begin_fetching(fs, TXN_GROW, find(fs, ino, name, &xattr));

	if (err)
		return err;
	if (flags & (xattr.exists ? XATTR_CREATE : XATTR_REPLACE))
		return xattr.exists ? -EEXIST : -ENODATA;
	name_bytes = strlen(name);
	if (!xattr.exists)
		xattr.inode.disk.xattr_list_bytes += name_bytes + 1;
	if (!xattr.key.offset || xattr.inode.disk.xattr_list_bytes > FS_XATTR_LIST_MAX)
		return -ENOSPC;
	memcpy(mempcpy(item, &head, sizeof(head)), name, name_bytes);
	return txn_put(fs, xattr.key, item, sizeof(head) + name_bytes)
		       ?: put_value(fs, &xattr, value, len_bytes);
}

int fs_setxattr(struct fs *fs, uint64_t ino, const char *name, const void *value, size_t len_bytes,
		int flags)
{
	int err;

	if (flags & ~(XATTR_CREATE | XATTR_REPLACE))
		return -EINVAL;
	if (len_bytes > FS_XATTR_VALUE_MAX)
		return -E2BIG;
	fs_lock(fs);
	err = set(fs, ino, name, value, len_bytes, flags);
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

static ssize_t get(struct fs *fs, uint64_t ino, const char *name, void *value, size_t size_bytes)
{
	struct xattr xattr;
	int err = find(fs, ino, name, &xattr) ?: xattr.exists ? 0 : -ENODATA;

	if (!err && size_bytes)
		err = size_bytes < xattr.value_bytes ? -ERANGE : copy_value(fs, &xattr, value);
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
	if (!err && !xattr.exists)
		err = -ENODATA;
	if (!err) {
		xattr.inode.disk.xattr_list_bytes -=
			MIN(xattr.inode.disk.xattr_list_bytes, strlen(name) + 1);
		err = txn_delete(fs, xattr.key) ?: put_value(fs, &xattr, NULL, 0);
	}
	fs_unlock(fs);
	return err;
}

int fs_drop_capabilities(struct fs *fs, uint64_t ino)
{
	int err = fs_removexattr(fs, ino, "security.capability");

	return err == -ENODATA ? 0 : err;
}
