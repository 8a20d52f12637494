/* The second pass: directory entries against the inodes that they name; then link counts, orphans,
 * and whether the root reaches everything. */
#include <stdlib.h>

#include "fs/core/names/orphan.h"
#include "mkfs/fsck/checker.h"

struct pass {
	struct checker *ck;
	uint64_t lost_found;
	uint64_t ninodes;
};

static int compare_ino(const void *key, const void *element)
{
	uint64_t a = *(const uint64_t *)key, b = ((const struct seen_inode *)element)->ino;

	return (a > b) - (a < b);
}

static struct seen_inode *find_inode(const struct checker *ck, uint64_t ino)
{
	return bsearch(&ino, ck->inodes.at, ck->inodes.count, sizeof(*ck->inodes.at), compare_ino);
}

static struct seen_dir *as_dir(const struct checker *ck, const struct seen_inode *inode)
{
	return inode && inode->kind == S_IFDIR >> 12 ? &ck->dirs.at[inode->dir] : NULL;
}

static struct seen_dir *find_dir(const struct checker *ck, uint64_t ino)
{
	return as_dir(ck, find_inode(ck, ino));
}

static struct key name_key(const struct seen_dir *dir)
{
	return (struct key){ dir->name_dir, ITEM_DIRENT, dir->name_offset };
}

/* Of two names, a directory keeps the one that its inode gives, or else the first. */
static void name_directory(struct checker *ck, struct seen_dir *dir, struct key key)
{
	bool preferred = key.ino == dir->parent && key.offset == dir->parent_offset;

	if (dir->name_dir) {
		inode_problem(ck, dir->ino, "is a directory with more than one name");
		plan_delete(ck, STAGE_NAMES, preferred ? name_key(dir) : key);
	}
	if (preferred || !dir->name_dir) {
		dir->name_dir = key.ino;
		dir->name_offset = key.offset;
	}
}

static void take_entry(struct pass *pass, const struct item *item)
{
	const struct disk_dirent *dirent = item->value;
	struct checker *ck = pass->ck;
	struct seen_dir *parent = find_dir(ck, item->key.ino);
	struct seen_inode *inode = find_inode(ck, dirent->ino);

	if (!parent)
		return;
	parent->has_entries = true;
	if (!inode || inode->kind != dirent->kind) {
		problem(ck, "%s: names inode %" PRIu64 ", which is %s", entry_path(ck, item).text,
			dirent->ino, inode ? "of another kind" : "missing");
		plan_delete(ck, STAGE_NAMES, item->key);
		return;
	}
	inode->nnames += inode->nnames < FS_LINK_MAX;
	if (as_dir(ck, inode))
		name_directory(ck, as_dir(ck, inode), item->key);
	else if (inode->incomplete && item->key.ino != pass->lost_found)
		plan_move(ck, inode->ino, item->key);
}

static void take_item(void *ctx, const struct item *item)
{
	struct pass *pass = ctx;

	if (item->key.type == ITEM_DIRENT)
		take_entry(pass, item);
	else if (item->key.type == ITEM_INODE && ++pass->ninodes % 256 == 0)
		checker_progress(pass->ck, "checking names", pass->ninodes, pass->ck->ninodes);
}

static void mark_orphans(struct checker *ck)
{
	for (size_t i = 0; i < ck->orphans.count; i++) {
		uint64_t ino = ck->orphans.at[i];
		struct seen_inode *inode = find_inode(ck, ino);

		if (inode) {
			inode->listed = true;
			continue;
		}
		problem(ck, "inode %" PRIu64 " is listed as an orphan, but is missing", ino);
		plan_delete(ck, STAGE_NAMES, orphan_key(ino));
	}
}

/* Each directory has one name at most by now, so a climb ends at the root, at a directory with no
 * name, on the way of an earlier climb, or in a loop. */
static void check_loops(struct checker *ck)
{
	for (size_t i = 0; i < ck->dirs.count; i++) {
		struct seen_dir *dir = &ck->dirs.at[i];

		if (dir->name_dir)
			find_dir(ck, dir->name_dir)->nsubdirs++;
		while (!dir->visit && dir->name_dir) {
			dir->visit = i + 1;
			dir = find_dir(ck, dir->name_dir);
		}
		if (dir->visit != i + 1)
			continue;
		problem(ck, "inode %" PRIu64 ": is a directory inside itself", dir->ino);
		plan_move(ck, dir->ino, name_key(dir));
	}
}

static void plan_links(struct checker *ck, uint64_t ino, uint32_t nlink, const struct seen_dir *dir)
{
	struct inode inode;

	if (!plan_stage(ck, STAGE_COUNTS))
		return;
	checker_fail(ck, inode_read(ck->fs, ino, &inode));
	inode.disk.nlink = nlink;
	if (dir) {
		inode.disk.parent = dir->name_dir ?: FS_ROOT_INO;
		inode.disk.parent_offset = dir->name_offset;
	}
	plan_put(ck, STAGE_COUNTS, inode_key(ino), &inode.disk, sizeof(inode.disk));
}

static void check_links(struct checker *ck, const struct seen_inode *inode)
{
	const struct seen_dir *dir = as_dir(ck, inode);
	uint32_t nlink = dir ? MIN(dir->nsubdirs + UINT64_C(2), FS_LINK_MAX) : inode->nnames;
	bool misplaced = dir && (dir->parent != (dir->name_dir ?: FS_ROOT_INO) ||
				 dir->parent_offset != dir->name_offset);

	if (inode->nlink != nlink)
		inode_problem(ck, inode->ino, "its link count is %u, and should be %u",
			      inode->nlink, nlink);
	if (misplaced)
		inode_problem(ck, inode->ino, "its parent is not the directory that names it");
	if (inode->nlink != nlink || misplaced)
		plan_links(ck, inode->ino, nlink, dir);
}

static void check_inode(struct checker *ck, const struct seen_inode *inode)
{
	const struct seen_dir *dir = as_dir(ck, inode);
	struct key orphan = orphan_key(inode->ino);

	if (!inode->nnames && inode->ino != FS_ROOT_INO) {
		if (!inode->nlink && inode->listed && !(dir && dir->has_entries))
			return;
		problem(ck, "inode %" PRIu64 ": is in use, but has no name", inode->ino);
		plan_move(ck, inode->ino, KEY_MIN);
		return;
	}
	check_links(ck, inode);
	if (inode->listed && !inode->truncating) {
		inode_problem(ck, inode->ino, "is listed as an orphan, but has a name");
		plan_delete(ck, STAGE_COUNTS, orphan);
	} else if (inode->truncating && !inode->listed) {
		inode_problem(ck, inode->ino, "is being truncated, but is not listed as an orphan");
		plan_put(ck, STAGE_COUNTS, orphan, NULL, 0);
	}
}

int check_names(struct checker *ck)
{
	struct pass pass = { .ck = ck, .lost_found = lost_found_ino(ck) };
	int err = checker_each_item(ck, take_item, &pass);

	if (err)
		return err;
	mark_orphans(ck);
	check_loops(ck);
	for (size_t i = 0; i < ck->inodes.count && !ck->error; i++)
		if (!ck->inodes.at[i].missing)
			check_inode(ck, &ck->inodes.at[i]);
	return ck->error;
}
