/* Validates each item as its leaf is read, so that the rest of the code can trust what it finds. */
#include <string.h>

#include "fs/core/state.h"

static bool ino_ok(uint64_t ino)
{
	return ino && ino < MAX_COUNTER;
}

static bool text_ok(const char *text, size_t len_bytes, size_t max_bytes)
{
	return len_bytes && len_bytes <= max_bytes && !memchr(text, 0, len_bytes);
}

static bool kind_ok(uint32_t mode)
{
	return S_ISREG(mode) || S_ISDIR(mode) || S_ISLNK(mode) || S_ISCHR(mode) || S_ISBLK(mode) ||
	       S_ISFIFO(mode) || S_ISSOCK(mode);
}

static bool hash_ok(uint64_t offset, int bits)
{
	return offset >= NAME_SLOTS && offset < (UINT64_C(1) << bits) - NAME_SLOTS;
}

static bool inode_ok(const struct item *item)
{
	const struct disk_inode *inode = item->value;

	return !item->key.offset && item->len_bytes == sizeof(*inode) && kind_ok(inode->mode) &&
	       inode->mode <= UINT16_MAX && inode->size_bytes <= FS_FILE_BYTES_MAX &&
	       inode->nblocks <= MAX_VOLUME_BLOCKS && inode->nlink <= FS_LINK_MAX &&
	       ino_ok(inode->parent) && inode->atime.nsec < NS_PER_S &&
	       inode->mtime.nsec < NS_PER_S && inode->ctime.nsec < NS_PER_S &&
	       !(inode->flags & ~(S_ISREG(inode->mode) ? INODE_TRUNCATING : 0)) &&
	       inode->xattr_list_bytes <= FS_XATTR_LIST_MAX;
}

static bool dirent_ok(const struct item *item)
{
	const struct disk_dirent *dirent = item->value;
	size_t len = item->len_bytes - sizeof(*dirent);

	return item->len_bytes > sizeof(*dirent) && hash_ok(item->key.offset, DIRENT_HASH_BITS) &&
	       text_ok(dirent->name, len, FS_NAME_MAX) && !memchr(dirent->name, '/', len) &&
	       (len > 2 || memcmp(dirent->name, "..", len) != 0) && ino_ok(dirent->ino) &&
	       dirent->ino != FS_ROOT_INO && dirent->kind < 16 &&
	       kind_ok((uint32_t)dirent->kind << 12);
}

static bool extent_ok(const struct volume *vol, const struct item *item)
{
	const struct disk_extent *extent = item->value;

	return item->len_bytes == sizeof(*extent) && item->key.offset < MAX_FILE_BLOCKS &&
	       extent->nblocks <= item->key.offset + 1 && !(extent->flags & ~EXTENT_UNWRITTEN) &&
	       volume_holds(vol, (struct run){ extent->block, extent->nblocks }, false);
}

static bool xattr_ok(const struct item *item)
{
	const struct disk_xattr *xattr = item->value;

	return item->len_bytes > sizeof(*xattr) && hash_ok(item->key.offset, XATTR_HASH_BITS) &&
	       xattr->value_bytes <= FS_XATTR_VALUE_MAX &&
	       text_ok(xattr->name, item->len_bytes - sizeof(*xattr), FS_NAME_MAX);
}

bool item_check(const struct volume *vol, const struct item *item)
{
	if (item->key.type == ITEM_ORPHAN)
		return !item->key.ino && ino_ok(item->key.offset) && !item->len_bytes;
	if (!ino_ok(item->key.ino))
		return false;
	switch (item->key.type) {
	case ITEM_INODE:
		return inode_ok(item);
	case ITEM_DIRENT:
		return dirent_ok(item);
	case ITEM_EXTENT:
		return extent_ok(vol, item);
	case ITEM_SYMLINK:
		return !item->key.offset && text_ok(item->value, item->len_bytes, FS_SYMLINK_MAX);
	case ITEM_XATTR:
		return xattr_ok(item);
	case ITEM_XATTR_DATA:
		return item->len_bytes != 0;
	default:
		return false;
	}
}
