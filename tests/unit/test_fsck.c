/* Each invariant is broken in turn, under valid CRCs. The checker must name it, and a repair must
 * leave a clean volume in which no file shows bytes that are not its own. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "fs/core/commit.h"
#include "fs/core/names/dir.h"
#include "fs/core/names/inode.h"
#include "fs/core/names/orphan.h"
#include "fs/core/txn.h"
#include "tests/unit/fsck_bed.h"

const char unit_name[] = "fsck";

#define ROOT FS_ROOT_INO
#define NO_SUCH_INO 5000

#define CHANGE(ino, change)                                                                        \
	do {                                                                                       \
		struct inode inode;                                                                \
		expect_ok(inode_read(fs, ino, &inode));                                            \
		inode.disk.change;                                                                 \
		put(fs, (struct key){ ino, ITEM_INODE, 0 }, &inode.disk, sizeof(inode.disk));      \
	} while (0)

static void put(struct fs *fs, struct key key, const void *value, size_t len_bytes)
{
	expect_ok(txn_put(fs, key, value, len_bytes));
}

static struct item first_item(struct fs *fs, uint64_t ino, uint16_t type)
{
	struct item item;

	expect_ok(btree_seek(&fs->tree, (struct key){ ino, type, 0 }, &item));
	expect(item.key.ino == ino && item.key.type == type);
	return item;
}

static void delete_first(struct fs *fs, uint64_t ino, uint16_t type)
{
	expect_ok(txn_delete(fs, first_item(fs, ino, type).key));
}

static struct key name_key(struct fs *fs, uint64_t ino, uint16_t type, const char *name)
{
	struct item item;

	name_find(fs, ino, type, name, &item);
	return item.key;
}

/* `shift` moves it from where it belongs. */
static struct key put_name(struct fs *fs, uint64_t dir, const char *name, uint64_t ino, mode_t kind,
			   uint64_t shift)
{
	struct disk_dirent head = { ino, kind >> 12 };
	struct key key = name_key(fs, dir, ITEM_DIRENT, name);
	char value[64];

	memcpy(mempcpy(value, &head, sizeof(head)), name, strlen(name) + 1);
	key.offset += shift;
	put(fs, key, value, sizeof(head) + strlen(name));
	return key;
}

static struct disk_extent first_extent(struct fs *fs, uint64_t ino)
{
	return *(const struct disk_extent *)first_item(fs, ino, ITEM_EXTENT).value;
}

static void put_extent(struct fs *fs, uint64_t ino, uint64_t last, struct disk_extent extent)
{
	put(fs, (struct key){ ino, ITEM_EXTENT, last }, &extent, sizeof(extent));
}

static uint64_t take_block(struct fs *fs)
{
	struct run run;

	expect_ok(space_claim(&fs->space, SPACE_LARGE, 1, &run));
	space_use(&fs->space, run);
	return run.block;
}

static void break_links(struct fs *fs)
{
	CHANGE(SAMPLE_FILE, nlink = 1);
}
static void break_dir_links(struct fs *fs)
{
	CHANGE(SAMPLE_DIR, nlink = 9);
}
static void break_parent(struct fs *fs)
{
	CHANGE(SAMPLE_SUB, parent = SAMPLE_MANY);
}
static void break_root_parent(struct fs *fs)
{
	CHANGE(ROOT, parent = SAMPLE_DIR);
}
static void break_root_kind(struct fs *fs)
{
	CHANGE(ROOT, mode = S_IFIFO);
}
static void break_generation(struct fs *fs)
{
	CHANGE(SAMPLE_FILE, generation = 1000);
}
static void count_too_few(struct fs *fs)
{
	CHANGE(SAMPLE_FILE, nblocks = 1);
}
static void shrink_size(struct fs *fs)
{
	CHANGE(SAMPLE_OTHER, size_bytes = BLOCK_BYTES);
}
static void expose_tail(struct fs *fs)
{
	CHANGE(SAMPLE_OTHER, size_bytes -= 10);
}
static void break_target_size(struct fs *fs)
{
	CHANGE(SAMPLE_SYMLINK, size_bytes = 1);
}
static void break_list_bytes(struct fs *fs)
{
	CHANGE(SAMPLE_XATTRS, xattr_list_bytes = 1);
}
static void unlist_truncate(struct fs *fs)
{
	CHANGE(SAMPLE_FILE, flags = INODE_TRUNCATING);
}
static void break_item(struct fs *fs)
{
	CHANGE(SAMPLE_OTHER, mtime.nsec = UINT32_MAX);
}
static void lose_root(struct fs *fs)
{
	delete_first(fs, ROOT, ITEM_INODE);
}
static void lose_dir_inode(struct fs *fs)
{
	delete_first(fs, SAMPLE_DIR, ITEM_INODE);
}
static void lose_file_inode(struct fs *fs)
{
	delete_first(fs, SAMPLE_OTHER, ITEM_INODE);
}
static void lose_xattr_inode(struct fs *fs)
{
	delete_first(fs, SAMPLE_XATTRS, ITEM_INODE);
}
static void lose_extent(struct fs *fs)
{
	delete_first(fs, SAMPLE_SPARSE, ITEM_EXTENT);
}
static void lose_target(struct fs *fs)
{
	delete_first(fs, SAMPLE_SYMLINK, ITEM_SYMLINK);
}
static void lose_chunk(struct fs *fs)
{
	delete_first(fs, SAMPLE_XATTRS, ITEM_XATTR_DATA);
}
static void lose_xattr(struct fs *fs)
{
	delete_first(fs, SAMPLE_DIR, ITEM_XATTR);
}
static void lose_file_name(struct fs *fs)
{
	delete_first(fs, SAMPLE_SUB, ITEM_DIRENT);
}
static void name_nothing(struct fs *fs)
{
	put_name(fs, ROOT, "a\033b", NO_SUCH_INO, S_IFREG, 0);
}
static void name_wrong_kind(struct fs *fs)
{
	put_name(fs, ROOT, "x", SAMPLE_FILE, S_IFIFO, 0);
}
static void name_dir_twice(struct fs *fs)
{
	put_name(fs, ROOT, "x", SAMPLE_SUB, S_IFDIR, 0);
}
static void name_in_file(struct fs *fs)
{
	put_name(fs, SAMPLE_FILE, "x", SAMPLE_OTHER, S_IFREG, 0);
}
static void name_twice(struct fs *fs)
{
	put_name(fs, ROOT, "link", SAMPLE_OTHER, S_IFREG, 1);
}
static void name_wrong_hash(struct fs *fs)
{
	put_name(fs, ROOT, "x", SAMPLE_FILE, S_IFREG, NAME_SLOTS);
}
static void list_missing(struct fs *fs)
{
	expect_ok(orphan_add(fs, NO_SUCH_INO));
}
static void list_named(struct fs *fs)
{
	expect_ok(orphan_add(fs, SAMPLE_FILE));
}
static void leak_block(struct fs *fs)
{
	take_block(fs);
}
static void miscount_inodes(struct fs *fs)
{
	fs->ninodes++;
}
static void rewind_next_ino(struct fs *fs)
{
	fs->next_ino = SAMPLE_MANY;
}
static void miscount_data(struct fs *fs)
{
	fs->space.data->nused = MAX_VOLUME_BLOCKS;
}
static void miscount_meta(struct fs *fs)
{
	fs->space.zones[1].nused++;
}
static void invent_group(struct fs *fs)
{
	fs->space.summary[200].nused = 1;
}

static void target_in_file(struct fs *fs)
{
	put(fs, (struct key){ SAMPLE_FILE, ITEM_SYMLINK, 0 }, "x", 1);
}

static void lose_dir_name(struct fs *fs)
{
	expect_ok(txn_delete(fs, name_key(fs, ROOT, ITEM_DIRENT, "dir")));
}

static void unlist_orphan(struct fs *fs)
{
	lose_file_name(fs);
	CHANGE(SAMPLE_OTHER, nlink = 0);
}

static void orphan_full_dir(struct fs *fs)
{
	lose_dir_name(fs);
	CHANGE(SAMPLE_DIR, nlink = 0);
	expect_ok(orphan_add(fs, SAMPLE_DIR));
}

static void make_loop(struct fs *fs)
{
	struct key key = put_name(fs, SAMPLE_SUB, "loop", SAMPLE_DIR, S_IFDIR, 0);

	lose_dir_name(fs);
	CHANGE(SAMPLE_DIR, parent = SAMPLE_SUB);
	CHANGE(SAMPLE_DIR, parent_offset = key.offset);
}

static void xattr_twice(struct fs *fs)
{
	struct key key = name_key(fs, SAMPLE_XATTRS, ITEM_XATTR, "user.empty");

	key.offset++;
	put(fs, key, "\0\0\0\0user.empty", 14);
}

static void too_many_xattrs(struct fs *fs)
{
	for (int i = 0; i <= FS_XATTR_LIST_MAX / (FS_NAME_MAX + 1); i++) {
		char value[sizeof(struct disk_xattr) + FS_NAME_MAX + 1] = "";
		char *name = value + sizeof(struct disk_xattr);

		snprintf(name, FS_NAME_MAX + 1, "%0*d", FS_NAME_MAX, i);
		put(fs, name_key(fs, SAMPLE_FILE, ITEM_XATTR, name), value, sizeof(value) - 1);
	}
}

static void extent_in_dir(struct fs *fs)
{
	put_extent(fs, SAMPLE_DIR, 0, (struct disk_extent){ take_block(fs), 1, EXTENT_UNWRITTEN });
}

static void extents_overlap(struct fs *fs)
{
	put_extent(fs, SAMPLE_OTHER, 3,
		   (struct disk_extent){ take_block(fs), 1, EXTENT_UNWRITTEN });
}

static void extent_outside(struct fs *fs)
{
	put_extent(fs, SAMPLE_OTHER, 20, (struct disk_extent){ MAX_VOLUME_BLOCKS, 1, 0 });
}

static void share_with_file(struct fs *fs)
{
	put_extent(fs, SAMPLE_SPARSE, 0,
		   (struct disk_extent){ first_extent(fs, SAMPLE_OTHER).block + 4, 1, 0 });
}

/* The last leaf is one that no other change here moves. */
static void share_with_node(struct fs *fs)
{
	struct disk_node *root = aligned_alloc(BLOCK_BYTES, NODE_BYTES);
	const struct disk_child *last;

	expect_ok(node_read(&fs->tree, &fs->vol.record->root, 1, root));
	last = node_value(root, root->nitems - 1);
	put_extent(fs, SAMPLE_SPARSE, 0, (struct disk_extent){ last->blocks[1], 1, 0 });
	free(root);
}

static void free_used_block(struct fs *fs)
{
	expect_ok(
		space_free_now(&fs->space, (struct run){ first_extent(fs, SAMPLE_FILE).block, 2 }));
}

static void miscount_group(struct fs *fs)
{
	struct bitmap *bitmap;

	expect_ok(space_bitmap(&fs->space, 0, &bitmap));
	bitmap->nused++;
}

static const struct {
	void (*damage)(struct fs *fs); /* with the lock held */
	const char *words;             /* in what the checker says */
	const char *saved; /* in the listing after the repair; NULL if that is as before */
} cases[] = {
	{ break_links, ": its link count is 1, and should be 2", NULL },
	{ break_dir_links, "/dir: its link count is 9, and should be 3", NULL },
	{ break_parent, "its parent is not the directory that names it", NULL },
	{ break_root_parent, "/: its parent is not the directory that names it", NULL },
	{ break_root_kind, "/: is not a directory", NULL },
	{ break_generation, "/link: its generation is later than the last commit", NULL },
	{ count_too_few, "/link: counts 1 blocks, but has 10", NULL },
	{ shrink_size, "/dir/sub/other: has data past its size",
	  "/lost+found/5-other kind=10 size=40960" },
	{ expose_tail, "/dir/sub/other: its last block has data past", "/lost+found/5-other " },
	{ break_target_size, "/symlink: its size is not the length of its target", NULL },
	{ break_list_bytes, "counts 1 bytes of extended attribute names, but has 21", NULL },
	{ unlist_truncate, "/link: is being truncated, but is not listed", NULL },
	{ break_item, "an item has impossible values", "/lost+found/5-other " },
	{ lose_root, "/: its inode is missing", NULL },
	{ lose_dir_inode, "inode 2: its inode is missing", NULL },
	{ lose_file_inode, "inode 5: its inode is missing", "/lost+found/5-other " },
	{ lose_xattr_inode, "inode 8: has an extended attribute, but no inode", "/sparse " },
	{ lose_extent, "/sparse: counts 14 blocks, but has 13", "/lost+found/6-sparse " },
	{ lose_target, "/symlink: is a symbolic link with no target", "/sparse " },
	{ lose_chunk, "/xattrs: the value of an extended attribute is incomplete", NULL },
	{ lose_xattr, "/dir: has a piece of a value that fits no extended attribute", NULL },
	{ lose_file_name, "inode 5: is in use, but has no name",
	  "/lost+found/5 kind=10 size=37864" },
	{ lose_dir_name, "inode 2: is in use, but has no name", "/lost+found/2/sub/other " },
	{ name_nothing, "/a\\x1bb: names inode 5000, which is missing", NULL },
	{ name_wrong_kind, "/x: names inode 4, which is of another kind", NULL },
	{ name_dir_twice, "/dir/sub: is a directory with more than one name", NULL },
	{ name_in_file, "/link: has an entry, but is not a directory", NULL },
	{ name_twice, "/link: the name is a duplicate", NULL },
	{ name_wrong_hash, "/x: the name is a duplicate, or is under the wrong hash", NULL },
	{ make_loop, "is a directory inside itself", "/lost+found/2-loop/sub/other " },
	{ list_missing, "inode 5000 is listed as an orphan, but is missing", NULL },
	{ list_named, "/link: is listed as an orphan, but has a name", NULL },
	{ unlist_orphan, "inode 5: is in use, but has no name", "/lost+found/5 " },
	{ orphan_full_dir, "inode 2: is in use, but has no name", "/lost+found/2/file " },
	{ target_in_file, "/link: has a target, but is not a symbolic link", NULL },
	{ xattr_twice, "/xattrs: an extended attribute is a duplicate", NULL },
	{ too_many_xattrs, "/link: has too many extended attributes", NULL },
	{ extent_in_dir, "/dir: has an extent, but is not a regular file", NULL },
	{ extents_overlap, "two of its extents cover the same offset", "/lost+found/5-other " },
	{ extent_outside, "an item has impossible values", NULL },
	{ share_with_file, "/dir/sub/other: its block at offset 16384", "/lost+found/6-sparse " },
	{ share_with_node, "/sparse: its block at offset 0", "/lost+found/6-sparse " },
	{ leak_block, "blocks marked used but not in use: 1,", NULL },
	{ free_used_block, "blocks in use but marked free: 2,", NULL },
	{ miscount_group, "group 0: its summary does not match its bitmap", NULL },
	{ invent_group, "group 200: is in the summary, but not in the volume", NULL },
	{ miscount_inodes, "counts 315 inodes, but there are 314", NULL },
	{ miscount_data, "used blocks, but there are", NULL },
	{ miscount_meta, "used blocks on the metadata device, but there are", NULL },
	{ rewind_next_ino, "the next inode number is 9, but 314 is in use", NULL },
};

static void expect_repaired(struct bed *bed, const char *words, const char *before,
			    const char *saved)
{
	const struct bed_report *report = bed_fsck(bed, BED_CHECK);
	char *after;

	expect_text(report->text, words);
	expect(!report->error && report->result.nleft);
	report = bed_fsck(bed, BED_REPAIR);
	ck_assert_msg(!report->error && report->result.nfound && !report->result.nleft, "%.3000s",
		      report->text);
	expect_clean(bed);
	after = bed_list(bed, false);
	expect(expect_lines_from(after, before, "/lost+found") > BED_NSMALL_FILES);
	expect(!strstr(after, SAMPLE_ERROR));
	expect_text(after, saved ?: before);
	expect(saved || strlen(after) == strlen(before));
	free(after);
	bed_open(bed);
	bed_file(bed, "new", MIB, 1);
	bed_finish(bed);
}

START_TEST(a_broken_invariant_is_named_and_repaired)
{
	struct bed *bed = bed_sample(_i % 2 && cases[_i / 2].damage != share_with_node);
	char *before = sample_list(bed->fs, false);
	struct fs *fs = bed->fs;

	fs_lock(fs);
	CHANGE(ROOT, uid = 1); /* so that there is a commit */
	cases[_i / 2].damage(fs);
	expect_ok(commit_all(fs));
	fs_unlock(fs);
	bed_drop(bed);
	expect_repaired(bed, cases[_i / 2].words, before, cases[_i / 2].saved);
	free(before);
}
END_TEST

/* Changes the root node on disk, and makes its CRC and the record's right again. */
START_TEST(a_broken_tree_is_named_and_repaired)
{
	keys_stay_plain();

	static const char *const words[] = {
		"has the wrong keys",
		"keys are out of order",
		"not the node that its parent names",
		"impossible values",
		"is used twice by the tree",
	};
	struct bed *bed = bed_sample(0);
	struct disk_record *record = bed->fs->vol.record;
	struct disk_node *root = (void *)bed_block(bed, record->root.blocks[0]);
	struct disk_child *first = node_value(root, 0);
	char *before = sample_list(bed->fs, false);

	if (_i == 0)
		root->items[root->nitems - 1].ino++;
	else if (_i == 1)
		root->items[1].ino = NO_SUCH_INO;
	else if (_i == 2)
		root->level++;
	else if (_i == 3)
		first->blocks[2] = 0;
	else /* both are blank */
		record->root.blocks[1] = record->root.blocks[2];
	record->root.crc = crc32c(root, NODE_BYTES);
	expect_ok(record_store(&bed->fs->vol, record));
	bed_drop(bed);
	expect_repaired(bed, words[_i], before, "/dir/file ");
	free(before);
}
END_TEST

START_TEST(a_file_called_lost_found_is_left_alone)
{
	struct bed *bed = bed_sample(0);
	struct fs *fs = bed->fs;
	char *before;

	bed_file(bed, "lost+found", 10, 1);
	before = sample_list(fs, false);
	fs_lock(fs);
	lose_file_name(fs);
	fs_unlock(fs);
	bed_close(bed);
	expect_repaired(bed, "has no name", before, "/lost+found.1/5 ");
	free(before);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, a_broken_invariant_is_named_and_repaired, 0,
			    2 * ARRAY_SIZE(cases));
	tcase_add_loop_test(tests, a_broken_tree_is_named_and_repaired, 0, 5);
	tcase_add_test(tests, a_file_called_lost_found_is_left_alone);
}
