/* Turning an inode number into a path, for messages. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "fs/core/names/dir.h"
#include "fs/core/tree/fetch.h"

/* A path that is built from its end. */
struct builder {
	char text[PATH_MAX];
	size_t start;
};

static bool names(const struct item *item, uint64_t ino)
{
	return item->key.type == ITEM_DIRENT && dirent_ino(item) == ino;
}

/* The entry that an inode was last given, if that still names it. */
static bool newest_name(struct fs *fs, uint64_t ino, struct item *out)
{
	struct inode inode;

	return !inode_read(fs, ino, &inode) &&
	       !btree_find(&fs->tree,
			   (struct key){ inode.disk.parent, ITEM_DIRENT, inode.disk.parent_offset },
			   out) &&
	       names(out, ino);
}

/* May wait. Goes through every directory, stepping over damage. */
static bool search_name(struct fs *fs, uint64_t ino, struct item *out)
{
	struct key key = { FS_ROOT_INO, ITEM_DIRENT, 0 };

	for (uint64_t steps = 1; key_compare(key, KEY_MAX); steps++) {
		struct key_range damaged;
		int err = fetching(fs, btree_seek(&fs->tree, key, out));

		if (err == -ENOENT || (!err && names(out, ino)))
			return !err;
		if (err)
			btree_verify(&fs->tree, key, false, &damaged);
		key = err ? damaged.high : key_next(out->key);
		fs_give_way(fs, steps);
	}
	return false;
}

/* Adds the entry's name and those above it. A full buffer ends it, even in a cycle. */
static bool add_names(struct fs *fs, struct item item, struct builder *path)
{
	for (;;) {
		const struct disk_dirent *dirent = item.value;
		size_t len = item.len_bytes - sizeof(*dirent);

		if (len >= path->start)
			return true;
		path->start -= len + 1;
		path->text[path->start] = '/';
		memcpy(path->text + path->start + 1, dirent->name, len);
		if (item.key.ino == FS_ROOT_INO)
			return true;
		if (!newest_name(fs, item.key.ino, &item))
			return false;
	}
}

static char *describe(struct fs *fs, uint64_t ino, bool search, char *out, size_t out_bytes)
{
	struct builder path = { .start = sizeof(path.text) - 1 };
	struct item item;

	if (ino == FS_ROOT_INO)
		snprintf(out, out_bytes, "/");
	else if (out_bytes &&
		 (newest_name(fs, ino, &item) || (search && search_name(fs, ino, &item))) &&
		 add_names(fs, item, &path))
		snprintf(out, out_bytes, "%s",
			 path.text + MAX(path.start,
					 sizeof(path.text) - MIN(out_bytes, sizeof(path.text))));
	else
		snprintf(out, out_bytes, "inode %" PRIu64, ino);
	return out;
}

char *path_quick(struct fs *fs, uint64_t ino, char *out, size_t out_bytes)
{
	return describe(fs, ino, false, out, out_bytes);
}

char *fs_inode_path(struct fs *fs, uint64_t ino, char *out, size_t out_bytes)
{
	struct inode inode;
	int err;

	fs_lock(fs);
	err = inode_load(fs, ino, &inode);
	describe(fs, ino, err ? err == -EIO : inode.disk.nlink != 0, out, out_bytes);
	fs_unlock(fs);
	return out;
}
