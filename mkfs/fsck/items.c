/* The first pass: the tree's nodes, the blocks in use, and whether each inode's items agree. */
#include <stdlib.h>
#include <string.h>

#include "fs/core/data/extent.h"
#include "fs/core/names/acl.h"
#include "fs/core/names/dir.h"
#include "mkfs/fsck/checker.h"

struct seen_xattr {
	uint64_t offset;
	uint32_t value_bytes, found_bytes;
	enum acl_kind acl;
};

/* The inode whose items are going by. */
struct current {
	uint64_t ino;
	struct disk_inode disk; /* as it should be; its mode is 0 until that is known */
	bool missing, changed;
	uint64_t nblocks, end_block, data_end_block;
	size_t target_bytes, xattr_list_bytes;
	size_t next_xattr;
};

struct pass {
	struct checker *ck;
	struct current at;
	ARRAY_OF(struct seen_xattr) xattrs;

	struct key bucket; /* the names that share the hash of the last one */
	unsigned nnames;
	char names[NAME_SLOTS][FS_NAME_MAX + 1];
};

static void claim(struct checker *ck, struct run run)
{
	for (struct run rest = run; rest.nblocks;) {
		uint64_t start = block_set_find(&ck->used, rest, true);
		uint64_t end = block_set_find(&ck->used,
					      (struct run){ start, run_end(run) - start }, false);

		checker_fail(ck, block_set_add(&ck->shared, (struct run){ start, end - start }));
		rest = (struct run){ end, run_end(run) - end };
	}
	checker_fail(ck, block_set_add(&ck->used, run));
}

static void drop_item(struct pass *pass, struct key key, const char *why)
{
	inode_problem(pass->ck, key.ino, "%s", why);
	plan_delete(pass->ck, STAGE_ITEMS, key);
}

static void invent_inode(struct current *at, mode_t kind)
{
	struct disk_time now = inode_now();

	at->disk = (struct disk_inode){
		.nblocks = kind == S_IFDIR ? 0 : NBLOCKS_IN_DOUBT,
		.parent = FS_ROOT_INO,
		.atime = now,
		.mtime = now,
		.ctime = now,
		.mode = kind | (kind == S_IFREG ? 0600 : 0700),
		.nlink = 1,
	};
	at->missing = at->changed = true;
}

/* Whether the inode is of the kind that may have this item. One that is missing takes that kind. */
static bool expect_kind(struct pass *pass, const struct item *item, mode_t kind, const char *why)
{
	if (!pass->at.disk.mode)
		invent_inode(&pass->at, kind);
	if ((pass->at.disk.mode & S_IFMT) == kind)
		return true;
	drop_item(pass, item->key, why);
	return false;
}

/* Whether a lookup of the name would arrive at this item. */
static bool name_is_reachable(struct pass *pass, const struct item *item, size_t skip_bytes)
{
	const char *name = (const char *)item->value + skip_bytes;
	size_t len = item->len_bytes - skip_bytes;
	struct key bucket = item->key;

	bucket.offset = name_hash(pass->ck->fs, bucket.type, name, len);
	if (bucket.offset != round_down(item->key.offset, NAME_SLOTS))
		return false;
	if (key_compare(bucket, pass->bucket))
		pass->nnames = 0;
	pass->bucket = bucket;
	for (unsigned i = 0; i < pass->nnames; i++)
		if (memcmp(pass->names[i], name, len) == 0 && !pass->names[i][len])
			return false;
	*(char *)mempcpy(pass->names[pass->nnames++], name, len) = 0;
	return true;
}

static void take_inode(struct pass *pass, const struct item *item)
{
	struct current *at = &pass->at;

	memcpy(&at->disk, item->value, sizeof(at->disk));
	if (at->ino == FS_ROOT_INO && !S_ISDIR(at->disk.mode)) {
		inode_problem(pass->ck, at->ino, "is not a directory");
		at->disk.mode = S_IFDIR | (at->disk.mode & ALLPERMS);
		at->disk.flags = 0;
		at->changed = true;
	}
	if (at->disk.generation > pass->ck->fs->vol.record->generation) {
		inode_problem(pass->ck, at->ino, "its generation is later than the last commit");
		at->disk.generation = 0;
		at->changed = true;
	}
}

static void take_dirent(struct pass *pass, const struct item *item)
{
	if (!expect_kind(pass, item, S_IFDIR, "has an entry, but is not a directory") ||
	    name_is_reachable(pass, item, sizeof(struct disk_dirent)))
		return;
	problem(pass->ck, "%s: the name is a duplicate, or is under the wrong hash",
		entry_path(pass->ck, item).text);
	plan_delete(pass->ck, STAGE_ITEMS, item->key);
}

static void take_extent(struct pass *pass, const struct item *item)
{
	struct extent extent = extent_from_item(item);
	struct current *at = &pass->at;

	claim(pass->ck, (struct run){ extent.block, extent.nblocks });
	if (!expect_kind(pass, item, S_IFREG, "has an extent, but is not a regular file"))
		return;
	if (extent.file_block < at->end_block) {
		drop_item(pass, item->key, "two of its extents cover the same offset");
		at->disk.nblocks = NBLOCKS_IN_DOUBT;
		at->changed = true;
		return;
	}
	at->nblocks += extent.nblocks;
	at->end_block = extent_end(&extent);
	if (!extent.unwritten) {
		at->data_end_block = at->end_block;
		pass->ck->data_bytes += extent.nblocks * BLOCK_BYTES;
	}
}

static void take_xattr(struct pass *pass, const struct item *item)
{
	const struct disk_xattr *xattr = item->value;
	size_t list_bytes = pass->at.xattr_list_bytes + item->len_bytes - sizeof(*xattr) + 1;

	if (!name_is_reachable(pass, item, sizeof(*xattr))) {
		drop_item(pass, item->key,
			  "an extended attribute is a duplicate, or is under the wrong hash");
	} else if (list_bytes > FS_XATTR_LIST_MAX) {
		drop_item(pass, item->key, "has too many extended attributes");
	} else {
		struct seen_xattr seen = { item->key.offset, xattr->value_bytes, 0,
					   acl_kind_of(xattr->name,
						       item->len_bytes - sizeof(*xattr)) };

		pass->at.xattr_list_bytes = list_bytes;
		checker_fail(pass->ck, array_push(pass->xattrs, seen));
	}
}

static bool is_sound_acl(const struct pass *pass, enum acl_kind kind, const struct item *item)
{
	struct acl acl;

	return !acl_parse(item->value, item->len_bytes, &acl) &&
	       acl_suits(&acl, kind, pass->at.disk.mode);
}

static void take_xattr_chunk(struct pass *pass, const struct item *item)
{
	uint64_t offset = item->key.offset / XATTR_CHUNKS;
	uint64_t off_bytes = item->key.offset % XATTR_CHUNKS * MAX_VALUE_BYTES;
	size_t *next = &pass->at.next_xattr;

	while (*next < pass->xattrs.count && pass->xattrs.at[*next].offset < offset)
		++*next;
	if (*next < pass->xattrs.count && pass->xattrs.at[*next].offset == offset) {
		struct seen_xattr *xattr = &pass->xattrs.at[*next];

		if (xattr->acl && !is_sound_acl(pass, xattr->acl, item)) {
			drop_item(pass, item->key, "has an ACL that is not valid");
			return;
		}
		if (off_bytes < xattr->value_bytes &&
		    item->len_bytes == MIN(xattr->value_bytes - off_bytes, MAX_VALUE_BYTES)) {
			xattr->found_bytes += item->len_bytes;
			return;
		}
	}
	drop_item(pass, item->key, "has a piece of a value that fits no extended attribute");
}

/* Without its ACL, a mode would give the group the mask's rights, and let in those whom the ACL
 * kept out. */
static void make_private(struct pass *pass)
{
	struct current *at = &pass->at;

	if (S_ISLNK(at->disk.mode) || !(at->disk.mode & (S_IRWXG | S_IRWXO)))
		return;
	inode_problem(
		pass->ck, at->ino,
		"may have lost its ACL, so only its owner is to keep access (its mode is %04o)",
		at->disk.mode & ALLPERMS);
	at->disk.mode &= ~(S_IRWXG | S_IRWXO);
	at->changed = true;
}

static void finish_xattrs(struct pass *pass)
{
	struct current *at = &pass->at;
	bool has_acl = false;
	bool lost_acl = at->disk.xattr_list_bytes >= at->xattr_list_bytes + sizeof(ACL_ACCESS_NAME);

	for (size_t i = 0; i < pass->xattrs.count; i++) {
		const struct seen_xattr *xattr = &pass->xattrs.at[i];
		bool whole = xattr->found_bytes == xattr->value_bytes &&
			     (xattr->value_bytes || !xattr->acl);

		if (!whole)
			drop_item(pass, (struct key){ at->ino, ITEM_XATTR, xattr->offset },
				  "the value of an extended attribute is incomplete");
		if (xattr->acl == ACL_KIND_ACCESS)
			*(whole ? &has_acl : &lost_acl) = true;
	}
	if (lost_acl && !has_acl)
		make_private(pass);
	if (at->disk.xattr_list_bytes == at->xattr_list_bytes)
		return;
	if (!at->missing)
		inode_problem(pass->ck, at->ino,
			      "counts %u bytes of extended attribute names, but has %zu",
			      at->disk.xattr_list_bytes, at->xattr_list_bytes);
	at->disk.xattr_list_bytes = at->xattr_list_bytes;
	at->changed = true;
}

/* Returns false if the inode is to be removed. */
static bool finish_symlink(struct pass *pass)
{
	struct current *at = &pass->at;

	if (!at->target_bytes) {
		drop_item(pass, inode_key(at->ino), "is a symbolic link with no target");
		return false;
	}
	if (at->disk.size_bytes == at->target_bytes)
		return true;
	if (!at->missing)
		inode_problem(pass->ck, at->ino, "its size is not the length of its target");
	at->disk.size_bytes = at->target_bytes;
	at->changed = true;
	return true;
}

/* Returns whether blocks are missing. The count then stays wrong until the file has been moved. */
static bool finish_blocks(struct pass *pass)
{
	struct current *at = &pass->at;
	uint64_t counted = at->disk.nblocks;

	if (at->data_end_block > div_round_up(at->disk.size_bytes, BLOCK_BYTES) &&
	    !(at->disk.flags & INODE_TRUNCATING)) {
		if (!at->missing)
			inode_problem(pass->ck, at->ino, "has data past its size");
		at->disk.size_bytes = MIN(at->data_end_block * BLOCK_BYTES, FS_FILE_BYTES_MAX);
		at->disk.nblocks = NBLOCKS_IN_DOUBT;
		at->changed = true;
		return false;
	}
	if (counted == at->nblocks || (counted == NBLOCKS_IN_DOUBT && at->changed))
		return false;
	if (counted == NBLOCKS_IN_DOUBT)
		inode_problem(pass->ck, at->ino, "was saved by a repair that did not finish");
	else
		inode_problem(pass->ck, at->ino, "counts %" PRIu64 " blocks, but has %" PRIu64,
			      counted, at->nblocks);
	if (counted < at->nblocks || S_ISDIR(at->disk.mode)) {
		at->disk.nblocks = at->nblocks;
		at->changed = true;
		return false;
	}
	return true;
}

static void remember(struct pass *pass, bool incomplete)
{
	const struct current *at = &pass->at;
	struct checker *ck = pass->ck;
	struct seen_inode seen = {
		.ino = at->ino,
		.nlink = at->disk.nlink,
		.dir = ck->dirs.count,
		.kind = at->disk.mode >> 12,
		.missing = at->missing,
		.truncating = at->disk.flags & INODE_TRUNCATING,
		.incomplete = incomplete,
	};
	struct seen_dir dir = { .ino = at->ino,
				.parent = at->disk.parent,
				.parent_offset = at->disk.parent_offset };

	checker_fail(ck, array_push(ck->inodes, seen));
	if (S_ISDIR(at->disk.mode))
		checker_fail(ck, ck->dirs.count < UINT32_MAX ? array_push(ck->dirs, dir) : -ENOMEM);
	ck->ninodes += !at->missing;
	ck->last_ino = at->ino;
}

/* An inode with no links loses its items one at a time, so only its blocks must add up. */
static bool is_being_reclaimed(const struct current *at)
{
	return at->disk.mode && !at->disk.nlink;
}

static void finish_inode(struct pass *pass)
{
	struct current *at = &pass->at;
	bool incomplete;

	if (!at->disk.mode)
		return;
	if (at->missing)
		inode_problem(pass->ck, at->ino, "its inode is missing");
	if (!is_being_reclaimed(at)) {
		finish_xattrs(pass);
		if (S_ISLNK(at->disk.mode) && !finish_symlink(pass))
			at->changed = false;
	}
	incomplete = finish_blocks(pass);
	remember(pass, incomplete);
	if (at->changed)
		plan_put(pass->ck, STAGE_ITEMS, inode_key(at->ino), &at->disk, sizeof(at->disk));
	if (incomplete) {
		at->disk.nblocks = at->nblocks;
		plan_put(pass->ck, STAGE_COUNTS, inode_key(at->ino), &at->disk, sizeof(at->disk));
	}
}

/* Moves on to the inode of `key`. The root must exist, even if it has no items. */
static void advance(struct pass *pass, struct key key)
{
	if (!pass->at.ino && key_compare(key, inode_key(FS_ROOT_INO)) > 0) {
		pass->at.ino = FS_ROOT_INO;
		invent_inode(&pass->at, S_IFDIR);
	}
	if (key.ino == pass->at.ino)
		return;
	finish_inode(pass);
	pass->at = (struct current){ .ino = key.ino };
	pass->xattrs.count = 0;
}

static void take_item(struct pass *pass, const struct item *item)
{
	advance(pass, item->key);
	switch (item->key.type) {
	case ITEM_ORPHAN:
		checker_fail(pass->ck, array_push(pass->ck->orphans, item->key.offset));
		break;
	case ITEM_INODE:
		take_inode(pass, item);
		break;
	case ITEM_DIRENT:
		take_dirent(pass, item);
		break;
	case ITEM_EXTENT:
		take_extent(pass, item);
		break;
	case ITEM_SYMLINK:
		if (expect_kind(pass, item, S_IFLNK, "has a target, but is not a symbolic link"))
			pass->at.target_bytes = item->len_bytes;
		break;
	default:
		if (!pass->at.disk.mode)
			drop_item(pass, item->key, "has an extended attribute, but no inode");
		else if (!is_being_reclaimed(&pass->at))
			(item->key.type == ITEM_XATTR ? take_xattr : take_xattr_chunk)(pass, item);
	}
}

static void report_node(struct checker *ck, const struct btree_visit *visit)
{
	const struct key_range *range = &visit->range;
	struct diag cause = ck->detail;
	char *advice = strstr(cause.text, "; run fsck");

	if (advice)
		*advice = 0;
	if (!*cause.text)
		diag_format(&cause, "the tree node at block %" PRIu64 " has the wrong keys",
			    visit->pointer.blocks[0]);
	if (range->high.ino < MAX_COUNTER)
		problem(ck, "%s; it holds items of inodes %" PRIu64 " to %" PRIu64, cause.text,
			MAX(range->low.ino, FS_ROOT_INO), range->high.ino);
	else
		problem(ck, "%s; it holds items of inodes from %" PRIu64 " on", cause.text,
			MAX(range->low.ino, FS_ROOT_INO));
	ck->ndamaged_nodes++;
	plan_stage(ck, STAGE_TREE);
}

static void claim_node(struct checker *ck, const struct disk_child *pointer)
{
	for (unsigned i = 0; i < NODE_BLOCKS; i++) {
		struct run run = { pointer->blocks[i], 1 };

		if (block_set_meets(&ck->nodes, run)) {
			problem(ck, "block %" PRIu64 " is used twice by the tree", run.block);
			plan_stage(ck, STAGE_TREE);
		}
		checker_fail(ck, block_set_add(&ck->nodes, run));
		claim(ck, run);
	}
}

static int visit_node(void *ctx, const struct btree_visit *visit)
{
	struct pass *pass = ctx;
	struct checker *ck = pass->ck;

	if (!visit->node)
		report_node(ck, visit);
	if (node_pointer_ok(&ck->fs->vol, &visit->pointer))
		claim_node(ck, &visit->pointer);
	for (unsigned slot = 0; visit->node && !visit->level && slot < visit->node->nitems;
	     slot++) {
		struct item item = node_item(visit->node, slot);

		take_item(pass, &item);
	}
	checker_progress(ck, "checking inodes", ck->ninodes, ck->fs->vol.record->ninodes);
	*ck->detail.text = 0;
	return ck->error;
}

int check_items(struct checker *ck)
{
	uint64_t ngroups = ck->fs->vol.ngroups;
	struct pass *pass = calloc(1, sizeof(*pass));
	int err;

	if (!pass)
		return -ENOMEM;
	pass->ck = ck;
	*ck->detail.text = 0;
	err = block_set_init(&ck->used, ngroups) ?: block_set_init(&ck->nodes, ngroups);
	err = err ?: block_set_init(&ck->shared, ngroups);
	err = err ?: btree_walk(&ck->fs->tree, visit_node, pass);
	if (!err)
		advance(pass, KEY_MAX);
	free(pass->xattrs.at);
	free(pass);
	return err ?: ck->error;
}
