/* Inodes: their items and their attributes. */
#include <string.h>

#include "fs/core/data/file_op.h"
#include "fs/core/names/inode.h"
#include "fs/core/volume/owner.h"

struct disk_time inode_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (struct disk_time){ now.tv_sec, now.tv_nsec };
}

int inode_read(struct fs *fs, uint64_t ino, struct inode *out)
{
	struct item item;
	int err = btree_find(&fs->tree, inode_key(ino), &item);

	if (err)
		return err;
	out->ino = ino;
	memcpy(&out->disk, item.value, sizeof(out->disk));
	return ino == fs->torn_ino ? -EIO : 0;
}

int inode_load(struct fs *fs, uint64_t ino, struct inode *out)
{
	int err = owner_check(fs->vol.owner); /* every call comes by here, before any cache */

	if (fs->fetch && fs->wide_ino && ino == fs->wide_ino) {
		fs->fetch->met_wide_step = true;
		return -EAGAIN;
	}
	if (!err)
		err = ino < fs->next_ino ? inode_read(fs, ino, out) : -ENOENT;
	return !err && !out->disk.nlink && !hold_count(fs, ino) ? -ENOENT : err;
}

int inode_load_file(struct fs *fs, uint64_t ino, struct inode *out)
{
	int err = inode_load(fs, ino, out);

	if (err || S_ISREG(out->disk.mode))
		return err;
	return S_ISDIR(out->disk.mode) ? -EISDIR : -EINVAL;
}

int inode_store(struct fs *fs, struct inode *inode)
{
	inode->disk.generation = fs->tree.generation;
	return txn_put(fs, inode_key(inode->ino), &inode->disk, sizeof(inode->disk));
}

int inode_touch(struct fs *fs, struct inode *inode)
{
	inode->disk.mtime = inode->disk.ctime = inode_now();
	return inode_store(fs, inode);
}

static struct timespec to_timespec(struct disk_time time)
{
	return (struct timespec){ time.sec, time.nsec };
}

void inode_stat(const struct inode *inode, struct stat *st)
{
	const struct disk_inode *disk = &inode->disk;

	if (!st)
		return;
	*st = (struct stat){
		.st_ino = inode->ino,
		.st_mode = disk->mode,
		.st_nlink = disk->nlink,
		.st_uid = disk->uid,
		.st_gid = disk->gid,
		.st_rdev = disk->rdev,
		.st_size = S_ISDIR(disk->mode) ? BLOCK_BYTES : disk->size_bytes,
		.st_blksize = BLOCK_BYTES,
		.st_blocks = disk->nblocks * (BLOCK_BYTES / 512),
		.st_atim = to_timespec(disk->atime),
		.st_mtim = to_timespec(disk->mtime),
		.st_ctim = to_timespec(disk->ctime),
	};
}

int fs_getattr(struct fs *fs, uint64_t ino, struct stat *st)
{
	struct inode inode;
	int err;

	fs_lock(fs);
	err = fetching(fs, inode_load(fs, ino, &inode));
	fs_unlock(fs);
	if (!err)
		inode_stat(&inode, st);
	return err;
}

static bool time_ok(struct timespec time)
{
	return time.tv_nsec == UTIME_NOW || time.tv_nsec == UTIME_OMIT ||
	       (time.tv_nsec >= 0 && time.tv_nsec < (long)NS_PER_S);
}

static struct disk_time pick_time(struct timespec time, struct disk_time old, struct disk_time now)
{
	if (time.tv_nsec == UTIME_OMIT)
		return old;
	return time.tv_nsec == UTIME_NOW ? now : (struct disk_time){ time.tv_sec, time.tv_nsec };
}

void inode_drop_set_ids(struct disk_inode *disk)
{
	disk->mode &= ~(disk->mode & S_IXGRP ? S_ISUID | S_ISGID : S_ISUID);
}

static void apply_attrs(struct disk_inode *disk, const struct stat *to, unsigned mask)
{
	disk->ctime = inode_now();
	if (mask & FS_SET_MODE)
		disk->mode = (disk->mode & S_IFMT) | (to->st_mode & ALLPERMS);
	if (mask & FS_DROP_SET_IDS)
		inode_drop_set_ids(disk);
	if (mask & FS_DROP_SETGID)
		disk->mode &= ~S_ISGID;
	if (mask & FS_SET_UID)
		disk->uid = to->st_uid;
	if (mask & FS_SET_GID)
		disk->gid = to->st_gid;
	if (mask & FS_SET_ATIME)
		disk->atime = pick_time(to->st_atim, disk->atime, disk->ctime);
	if (mask & FS_SET_MTIME)
		disk->mtime = pick_time(to->st_mtim, disk->mtime, disk->ctime);
}

int fs_setattr(struct fs *fs, uint64_t ino, const struct stat *to, unsigned mask, struct stat *st)
{
	struct inode inode;
	int err = 0;

	if (((mask & FS_SET_ATIME) && !time_ok(to->st_atim)) ||
	    ((mask & FS_SET_MTIME) && !time_ok(to->st_mtim)) ||
	    ((mask & FS_SET_SIZE) && to->st_size < 0))
		return -EINVAL;
	fs_lock(fs);
	if (mask & FS_SET_SIZE)
		err = file_truncate(fs, ino, to->st_size);
	err = err ?: txn_begin_fetching(fs, TXN_SHRINK, inode_load(fs, ino, &inode));
	if (!err) {
		apply_attrs(&inode.disk, to, mask);
		err = inode_store(fs, &inode);
	}
	fs_unlock(fs);
	if (!err)
		inode_stat(&inode, st);
	return err;
}
