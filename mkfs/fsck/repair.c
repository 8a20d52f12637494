/* Applying what a check has planned. Every change is made by a commit, and the edits of a stage are
 * in an order that may be cut short anywhere: the next check plans the rest again. */
#include <stdio.h>
#include <string.h>

#include "fs/core/commit.h"
#include "fs/core/names/dir.h"
#include "fs/core/txn.h"
#include "fs/core/volume/owner.h"
#include "mkfs/fsck/checker.h"

#define LOST_FOUND_TRIES 100
#define MAX_REPAIR_COMMITS (UINT64_C(1) << 32)

/* Finds the directory, or a free name for it: something else may be called lost+found. */
static int find_lost_found(struct fs *fs, char name[FS_NAME_MAX + 1], struct item *item)
{
	for (unsigned i = 0; i < LOST_FOUND_TRIES; i++) {
		int err;

		snprintf(name, FS_NAME_MAX + 1, i ? "lost+found.%u" : "lost+found", i);
		err = name_find(fs, FS_ROOT_INO, ITEM_DIRENT, name, item);
		if (err || ((const struct disk_dirent *)item->value)->kind == S_IFDIR >> 12)
			return err;
	}
	return -EEXIST;
}

uint64_t lost_found_ino(struct checker *ck)
{
	char name[FS_NAME_MAX + 1];
	struct item item;

	return find_lost_found(ck->fs, name, &item) ? 0 : dirent_ino(&item);
}

/* `key` is what name_find() gave. The next check puts the link counts right. */
static int add_name(struct fs *fs, struct key key, const char *name, struct inode *inode)
{
	struct entry entry = { .name = name, .key = key };

	return key.offset ? dir_set(fs, &entry, inode) : -ENOSPC;
}

static int make_lost_found(struct fs *fs, uint64_t *ino)
{
	char name[FS_NAME_MAX + 1];
	struct inode dir;
	struct item item;
	int err = find_lost_found(fs, name, &item);

	if (!err)
		*ino = dirent_ino(&item);
	if (err != -ENOENT)
		return err;
	err = inode_read(fs, FS_ROOT_INO, &dir);
	if (err)
		return err;
	if (owner_inodes_out(fs->vol.owner))
		fs->next_ino += INODE_LEAD;
	*ino = dir.ino = fs->next_ino++;
	fs->ninodes++;
	dir.disk = (struct disk_inode){ .atime = inode_now(),
					.mtime = inode_now(),
					.mode = S_IFDIR | 0700,
					.uid = dir.disk.uid,
					.gid = dir.disk.gid,
					.nlink = 2 };
	return add_name(fs, item.key, name, &dir);
}

/* "12-name", or "12" if it had none; if that is taken, "12.1-name" and so on. */
static int find_free_name(struct fs *fs, uint64_t dir, uint64_t ino, const char *old,
			  char name[FS_NAME_MAX + 1], struct key *key)
{
	struct item item;
	int err = 0;

	for (unsigned i = 0; !err; i++) {
		int len =
			snprintf(name, FS_NAME_MAX + 1, i ? "%" PRIu64 ".%u" : "%" PRIu64, ino, i);

		if (*old)
			snprintf(name + len, FS_NAME_MAX + 1 - len, "-%s", old);
		err = name_find(fs, dir, ITEM_DIRENT, name, &item);
	}
	*key = item.key;
	return err == -ENOENT ? 0 : err;
}

static int move_to_lost_found(struct checker *ck, const struct edit *edit)
{
	struct fs *fs = ck->fs;
	char name[FS_NAME_MAX + 1];
	const char *old_name = "";
	struct path_text from;
	struct inode inode;
	struct item item;
	struct key key;
	uint64_t dir = 0;
	int err = 0;

	snprintf(from.text, sizeof(from.text), "inode %" PRIu64, edit->ino);
	if (edit->key.ino) {
		err = btree_find(&fs->tree, edit->key, &item);
		if (err)
			return err;
		from = entry_path(ck, &item);
		old_name = strrchr(from.text, '/') + 1;
		err = txn_delete(fs, edit->key);
	}
	err = err ?: make_lost_found(fs, &dir) ?: inode_read(fs, edit->ino, &inode);
	err = err ?: find_free_name(fs, dir, edit->ino, old_name, name, &key);
	err = err ?: add_name(fs, key, name, &inode);
	if (!err)
		remark(ck, "%s: moved to %s", from.text, inode_path(ck, edit->ino).text);
	return err;
}

static int apply_edit(struct checker *ck, const struct edit *edit)
{
	if (edit->kind == EDIT_PUT)
		return txn_put(ck->fs, edit->key, edit->value, edit->len_bytes);
	return edit->kind == EDIT_MOVE ? move_to_lost_found(ck, edit) : remove_item(ck, edit->key);
}

/* Blocks that an edit lets go of stay marked used, until the next check finds them. */
static int apply_edits(struct checker *ck)
{
	struct key last = KEY_MIN;
	int err = 0;

	for (size_t i = 0; i < ck->edits.count && !err; i++) {
		const struct edit *edit = &ck->edits.at[i];

		/* No commit may part the pieces of an extent, or those from their inode. */
		if (last.type != ITEM_EXTENT || last.ino != edit->key.ino)
			err = txn_begin(ck->fs, TXN_SHRINK, 0);
		err = err ?: apply_edit(ck, edit);
		last = edit->key;
		checker_progress(ck, "repairing", i, ck->edits.count);
	}
	return err;
}

static int change_tree(struct checker *ck)
{
	int err = checker_open(ck, true, &ck->detail);

	if (err || ck->stage == STAGE_TREE)
		return err ?: salvage_tree(ck);
	fs_lock(ck->fs);
	err = apply_edits(ck) ?: commit_all(ck->fs);
	fs_unlock(ck->fs);
	return err;
}

/* What was cut off is zeros then, which the next check finds to be damage if it was in use. */
static int restore_sizes(struct checker *ck)
{
	struct volume *vol = &ck->fs->vol;

	for (unsigned i = 0; i < vol->ndevs; i++) {
		struct block_dev *dev = vol->devs[i];
		uint64_t size_bytes;

		if (!header_check_size(vol, i, true, &size_bytes, NULL))
			continue;
		if (!dev->is_file)
			return diag_set(&ck->detail, -EUCLEAN,
					"%s must be made %" PRIu64 " bytes long again", dev->name,
					size_bytes);
		if (ftruncate(dev->fd, (off_t)size_bytes))
			return diag_set(&ck->detail, -errno, "%s: cannot extend it: %m", dev->name);
		dev->size_bytes = size_bytes;
		remark(ck, "%s: extended with zeros to the size that it had", dev->name);
	}
	return 0;
}

int repair(struct checker *ck)
{
	struct volume *vol = &ck->fs->vol;
	uint64_t highest = MAX(MAX(vol->record->generation, vol->record->next_ino), ck->last_ino);
	int err;

	if (highest > MAX_COUNTER - MAX_REPAIR_COMMITS)
		return diag_set(&ck->detail, -EUCLEAN, "its counters are at their limit");
	err = owner_claim(ck->owner, &ck->detail);
	if (err || ck->cut_short)
		return err ?: restore_sizes(ck);
	/* The commit that was found must be durable before the slots of the one before are used. */
	err = volume_flush(vol, true) ?: header_check(vol, true);
	*ck->detail.text = 0;
	if (err < 0)
		return err;
	err = ck->space_wrong || ck->ndamaged_nodes ? rebuild_space(ck) : 0;
	return err || ck->stage == STAGE_NONE ? err : change_tree(ck);
}
