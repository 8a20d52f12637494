/* Rename, as one step. */
#include <stdio.h>

#include "fs/core/names/dir.h"
#include "fs/core/txn.h"

/* One end of a rename. Within one directory, both ends share one copy of it. */
struct end {
	struct inode *dir;
	struct entry entry;
};

static bool is_dir(const struct end *end)
{
	return end->entry.exists && S_ISDIR(end->entry.inode.disk.mode);
}

/* -EINVAL if `dir` is `top`, or is below it. A cycle of parents is damage; Brent's method finds it
 * with no limit on depth. */
static int check_outside(struct fs *fs, struct inode dir, uint64_t top)
{
	uint64_t mark = 0;

	for (uint64_t steps = 1; dir.ino != FS_ROOT_INO; steps++) {
		if (dir.ino == top)
			return -EINVAL;
		if (dir.ino == mark)
			return -EIO;
		if (!(steps & (steps - 1)))
			mark = dir.ino;
		if (dir_load(fs, dir.disk.parent, &dir))
			return -EIO;
	}
	return 0;
}

/* Whether the inode at `from` may move into the directory of `to`. */
static int check_move(struct fs *fs, const struct end *from, const struct end *to)
{
	if (!is_dir(from) || from->dir == to->dir)
		return 0;
	if (!is_dir(to) && to->dir->disk.nlink >= FS_LINK_MAX)
		return -EMLINK;
	return check_outside(fs, *to->dir, from->entry.inode.ino);
}

static int check_replace(struct fs *fs, const struct end *from, const struct end *to)
{
	int err = to->entry.exists ? 0 : dir_check_free(to->dir, &to->entry);

	err = err ?: check_move(fs, from, to);
	if (err || !to->entry.exists)
		return err;
	if (is_dir(from) != is_dir(to))
		return is_dir(from) ? -ENOTDIR : -EISDIR;
	return is_dir(to) ? dir_check_empty(fs, to->entry.inode.ino) : 0;
}

static int move(struct fs *fs, struct end *from, struct end *to)
{
	if (is_dir(from) && from->dir != to->dir) {
		from->dir->disk.nlink -= from->dir->disk.nlink > 2;
		to->dir->disk.nlink++;
	}
	return dir_set(fs, &to->entry, &from->entry.inode);
}

static int touch_dirs(struct fs *fs, struct end *from, struct end *to)
{
	return inode_touch(fs, from->dir) ?: from->dir == to->dir ? 0 : inode_touch(fs, to->dir);
}

static int exchange(struct fs *fs, struct end *from, struct end *to)
{
	int err = check_move(fs, from, to) ?: check_move(fs, to, from);

	return err ?: move(fs, from, to) ?: move(fs, to, from) ?: touch_dirs(fs, from, to);
}

static int replace(struct fs *fs, struct end *from, struct end *to)
{
	int err = check_replace(fs, from, to) ?: txn_delete(fs, from->entry.key);

	if (!err && to->entry.exists)
		err = namei_drop_link(fs, to->dir, &to->entry.inode);
	err = err ?: move(fs, from, to) ?: touch_dirs(fs, from, to);
	if (!err && to->entry.exists)
		namei_settle(fs, &to->entry.inode);
	return err;
}

static int rename_ends(struct fs *fs, struct end *from, struct end *to, unsigned flags)
{
	if (!from->entry.exists || (flags == RENAME_EXCHANGE && !to->entry.exists))
		return -ENOENT;
	if (flags == RENAME_NOREPLACE && to->entry.exists)
		return -EEXIST;
	if (to->entry.exists && to->entry.inode.ino == from->entry.inode.ino)
		return 0;
	return flags == RENAME_EXCHANGE ? exchange(fs, from, to) : replace(fs, from, to);
}

static int find_end(struct fs *fs, uint64_t dir, const char *name, struct end *end)
{
	return dir_load(fs, dir, end->dir) ?: dir_find(fs, end->dir, name, &end->entry);
}

int fs_rename(struct fs *fs, uint64_t old_dir, const char *old_name, uint64_t new_dir,
	      const char *new_name, unsigned flags)
{
	struct inode dirs[2];
	struct end from = { .dir = &dirs[0] }, to = { .dir = &dirs[old_dir != new_dir] };
	int err;

	if (flags && flags != RENAME_NOREPLACE && flags != RENAME_EXCHANGE)
		return -EINVAL;
	fs_lock(fs);
	err = txn_begin_fetching(fs, TXN_ADJUST,
				 find_end(fs, old_dir, old_name, &from)
					 ?: find_end(fs, new_dir, new_name, &to));
	err = err ?: rename_ends(fs, &from, &to, flags);
	fs_unlock(fs);
	return err;
}
