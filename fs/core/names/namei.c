/* Making and removing names. Each call is one step, and checks all before it changes anything. */
#include <string.h>

#include "fs/core/names/dir.h"
#include "fs/core/names/hold.h"
#include "fs/core/names/orphan.h"
#include "fs/core/names/xattr.h"
#include "fs/core/txn.h"

static int check_new(const struct fs_new *what, bool named)
{
	switch (what->mode & S_IFMT) {
	case S_IFREG:
		return 0;
	case S_IFLNK:
		if (!what->target || !*what->target)
			return -ENOENT;
		if (strnlen(what->target, FS_SYMLINK_MAX + 1) > FS_SYMLINK_MAX)
			return -ENAMETOOLONG;
		break;
	case S_IFCHR:
	case S_IFBLK:
		if (what->rdev > UINT32_MAX)
			return -EINVAL;
		break;
	case S_IFDIR:
	case S_IFIFO:
	case S_IFSOCK:
		break;
	default:
		return -EINVAL;
	}
	return named ? 0 : -EINVAL;
}

static struct inode new_inode(uint64_t ino, const struct inode *dir, const struct fs_new *what,
			      const struct acl *acl)
{
	mode_t denied = acl->len_bytes ? ~acl_get_mode(acl) : what->umask;
	struct disk_time now = inode_now();
	struct disk_inode disk = {
		.size_bytes = S_ISLNK(what->mode) ? strlen(what->target) : 0,
		.parent = dir->ino,
		.atime = now,
		.mtime = now,
		.ctime = now,
		.mode = what->mode & (S_IFMT | ALLPERMS) & ~(denied & ACCESSPERMS),
		.uid = what->uid,
		.gid = what->gid,
		.rdev = S_ISCHR(what->mode) || S_ISBLK(what->mode) ? what->rdev : 0,
	};

	if (dir->disk.mode & S_ISGID) {
		disk.gid = dir->disk.gid;
		disk.mode |= S_ISDIR(disk.mode) ? S_ISGID : 0;
	}
	return (struct inode){ ino, disk };
}

/* Also reads the leaf that the inode will go in, so damage there is met before any change. */
static int check_next_ino(struct fs *fs)
{
	struct item item;
	int err = btree_seek(&fs->tree, (struct key){ fs->next_ino, 0, 0 }, &item);

	if (!err)
		volume_log(&fs->vol, "the next inode number is already in use; run fsck.gpunvme");
	if (err != -ENOENT)
		return err ?: -EIO;
	return fs->next_ino + 1 < MAX_COUNTER ? 0 : -ENOSPC;
}

static int find_in_dir(struct fs *fs, uint64_t dir_ino, const char *name, struct inode *dir,
		       struct entry *entry)
{
	int err = dir_load(fs, dir_ino, dir);

	return err || !name ? err : dir_find(fs, dir, name, entry);
}

static int find_place(struct fs *fs, uint64_t dir_ino, const char *name, mode_t mode,
		      struct inode *dir, struct entry *entry, struct acl *inherited)
{
	int err = find_in_dir(fs, dir_ino, name, dir, entry);

	inherited->len_bytes = 0;
	return err || S_ISLNK(mode) ? err : xattr_load_default_acl(fs, dir, inherited);
}

static int add_inode(struct fs *fs, struct inode *dir, const struct entry *entry,
		     const char *target, struct inode *inode)
{
	bool is_dir = S_ISDIR(inode->disk.mode);
	int err;

	fs->next_ino++;
	fs->ninodes++;
	if (!entry)
		return inode_store(fs, inode) ?: orphan_add(fs, inode->ino);
	inode->disk.nlink = 1 + is_dir;
	dir->disk.nlink += is_dir;
	err = dir_set(fs, entry, inode);
	if (!err && S_ISLNK(inode->disk.mode))
		err = txn_put(fs, (struct key){ inode->ino, ITEM_SYMLINK, 0 }, target,
			      inode->disk.size_bytes);
	return err ?: inode_touch(fs, dir);
}

/* Ends a call that has taken a hold for its caller. */
static int hand_out(struct fs *fs, const struct inode *inode, struct stat *st, int err)
{
	if (err) {
		hold_drop(fs, inode->ino, 1);
		return err;
	}
	hold_set_unlinked(fs, inode->ino, !inode->disk.nlink);
	inode_stat(inode, st);
	return 0;
}

static int create(struct fs *fs, uint64_t dir_ino, const char *name, const struct fs_new *what,
		  struct stat *st)
{
	struct inode dir, inode;
	struct entry entry;
	struct acl acl;
	int err = txn_begin_fetching(fs, TXN_GROW,
				     find_place(fs, dir_ino, name, what->mode, &dir, &entry, &acl));

	if (!err && name)
		err = dir_check_free(&dir, &entry);
	if (!err && S_ISDIR(what->mode) && dir.disk.nlink >= FS_LINK_MAX)
		err = -EMLINK;
	err = err ?: check_next_ino(fs) ?: hold_take(fs, fs->next_ino);
	if (err)
		return err;
	inode = new_inode(fs->next_ino, &dir, what, &acl);
	err = xattr_inherit_acl(fs, &inode, &acl);
	err = err ?: add_inode(fs, &dir, name ? &entry : NULL, what->target, &inode);
	return hand_out(fs, &inode, st, err);
}

int fs_create(struct fs *fs, uint64_t dir, const char *name, const struct fs_new *what,
	      struct stat *st)
{
	int err = check_new(what, name);

	if (err)
		return err;
	fs_lock(fs);
	err = create(fs, dir, name, what, st);
	fs_unlock(fs);
	return err;
}

/* An inode that is being truncated stays among the orphans until that has ended. */
static int add_link(struct fs *fs, struct inode *dir, const struct entry *entry,
		    struct inode *inode)
{
	int err = 0;

	if (!inode->disk.nlink++ && !(inode->disk.flags & INODE_TRUNCATING))
		err = orphan_remove(fs, inode->ino);
	return err ?: dir_set(fs, entry, inode) ?: inode_touch(fs, dir);
}

static int link_inode(struct fs *fs, uint64_t ino, uint64_t dir_ino, const char *name,
		      struct stat *st)
{
	struct inode dir, inode;
	struct entry entry;
	int err = txn_begin(fs, TXN_GROW, 0) ?: dir_load(fs, dir_ino, &dir);

	err = err ?: dir_find(fs, &dir, name, &entry) ?: dir_check_free(&dir, &entry);
	err = err ?: inode_load(fs, ino, &inode);
	if (err)
		return err;
	if (S_ISDIR(inode.disk.mode))
		return -EPERM;
	if (inode.disk.nlink >= FS_LINK_MAX)
		return -EMLINK;
	return hold_take(fs, ino) ?: hand_out(fs, &inode, st, add_link(fs, &dir, &entry, &inode));
}

int fs_link(struct fs *fs, uint64_t ino, uint64_t dir, const char *name, struct stat *st)
{
	int err;

	fs_lock(fs);
	err = link_inode(fs, ino, dir, name, st);
	fs_unlock(fs);
	return err;
}

int namei_drop_link(struct fs *fs, struct inode *dir, struct inode *inode)
{
	if (S_ISDIR(inode->disk.mode)) {
		dir->disk.nlink -= dir->disk.nlink > 2;
		inode->disk.nlink = 0;
	} else {
		inode->disk.nlink--;
	}
	inode->disk.ctime = inode_now();
	return inode_store(fs, inode) ?: inode->disk.nlink ? 0 : orphan_add(fs, inode->ino);
}

void namei_settle(struct fs *fs, const struct inode *inode)
{
	if (inode->disk.nlink)
		return;
	if (hold_count(fs, inode->ino))
		hold_set_unlinked(fs, inode->ino, true);
	else
		orphan_release(fs, inode->ino);
}

static int check_replaceable(struct fs *fs, const struct inode *dir, const struct inode *old,
			     const struct inode *inode)
{
	if (!S_ISREG(old->disk.mode) || hold_count_references(fs, old->ino))
		return -EEXIST;
	return dir->disk.mode & S_ISVTX && old->disk.uid != inode->disk.uid ? -EEXIST : 0;
}

static int install(struct fs *fs, uint64_t ino, uint64_t dir_ino, const char *name, bool replaces)
{
	struct entry entry = { .exists = false };
	struct inode dir, inode;
	int err = txn_begin_fetching(fs, TXN_GROW,
				     find_in_dir(fs, dir_ino, name, &dir, &entry)
					     ?: inode_load_file(fs, ino, &inode));

	if (err || inode.disk.nlink)
		return err ?: -EINVAL;
	if (entry.exists && replaces)
		err = check_replaceable(fs, &dir, &entry.inode, &inode)
			      ?: namei_drop_link(fs, &dir, &entry.inode);
	else
		err = dir_check_free(&dir, &entry);
	err = err ?: add_link(fs, &dir, &entry, &inode);
	if (err)
		return err;
	hold_set_unlinked(fs, ino, false);
	if (entry.exists)
		namei_settle(fs, &entry.inode);
	return 0;
}

int fs_install(struct fs *fs, uint64_t ino, uint64_t dir, const char *name, bool replaces)
{
	int err;

	fs_lock(fs);
	err = install(fs, ino, dir, name, replaces);
	fs_unlock(fs);
	return err;
}

static int check_removable(struct fs *fs, const struct entry *entry, bool want_dir)
{
	if (!entry->exists)
		return -ENOENT;
	if (S_ISDIR(entry->inode.disk.mode) != want_dir)
		return want_dir ? -ENOTDIR : -EISDIR;
	return want_dir ? dir_check_empty(fs, entry->inode.ino) : 0;
}

static int remove_name(struct fs *fs, uint64_t dir_ino, const char *name, bool want_dir)
{
	struct entry entry = { .exists = false };
	struct inode dir;
	int err;

	fs_lock(fs);
	err = txn_begin_fetching(fs, TXN_SHRINK, find_in_dir(fs, dir_ino, name, &dir, &entry));
	err = err ?: check_removable(fs, &entry, want_dir) ?: txn_delete(fs, entry.key);
	err = err ?: namei_drop_link(fs, &dir, &entry.inode) ?: inode_touch(fs, &dir);
	if (!err)
		namei_settle(fs, &entry.inode);
	fs_unlock(fs);
	return err;
}

int fs_unlink(struct fs *fs, uint64_t dir, const char *name)
{
	return remove_name(fs, dir, name, false);
}

int fs_rmdir(struct fs *fs, uint64_t dir, const char *name)
{
	return remove_name(fs, dir, name, true);
}

static int copy_target(struct fs *fs, uint64_t ino, char *target)
{
	struct inode inode;
	struct item item;
	int err = inode_load(fs, ino, &inode) ?: S_ISLNK(inode.disk.mode) ? 0 : -EINVAL;

	if (err)
		return err;
	if (btree_find(&fs->tree, (struct key){ ino, ITEM_SYMLINK, 0 }, &item))
		return -EIO;
	*(char *)mempcpy(target, item.value, item.len_bytes) = 0;
	return (int)item.len_bytes;
}

int fs_readlink(struct fs *fs, uint64_t ino, char target[FS_SYMLINK_MAX + 1])
{
	int result;

	fs_lock(fs);
	result = fetching(fs, copy_target(fs, ino, target));
	fs_unlock(fs);
	return result;
}
