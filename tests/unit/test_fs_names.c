/* Directories, links, renames, attributes and orphans. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#include "fs/core/names/dir.h"
#include "fs/core/names/inode.h"
#include "fs/core/txn.h"
#include "tests/unit/fs_bed.h"

const char unit_name[] = "fs_names";

#define ROOT FS_ROOT_INO

START_TEST(every_kind_of_inode_survives_a_remount)
{
	static const mode_t kinds[] = { S_IFREG, S_IFDIR, S_IFLNK, S_IFCHR,
					S_IFBLK, S_IFIFO, S_IFSOCK };
	struct stat st, to = { .st_atim = { -5, 999999999 }, .st_mtim = { INT64_MAX, 1 } };
	char target[FS_SYMLINK_MAX + 2] = "", back[FS_SYMLINK_MAX + 1];
	struct fs_new what = { .mode = kinds[_i] | 04751,
			       .uid = 1000,
			       .gid = 2000,
			       .rdev = makedev(4095, 1048575),
			       .target = target };
	struct bed *bed = bed_simple(16 * MIB);

	memset(target, 't', FS_SYMLINK_MAX);
	expect_ok(fs_create(bed->fs, ROOT, "x", &what, &st));
	expect_eq(fs_create(bed->fs, ROOT, "x", &what, NULL), -EEXIST);
	expect_ok(fs_setattr(bed->fs, st.st_ino, &to, FS_SET_ATIME | FS_SET_MTIME, NULL));
	bed_remount(bed);
	st = bed_stat(bed, bed_find(bed, ROOT, "x"));
	expect(st.st_mode == what.mode && st.st_uid == 1000 && st.st_gid == 2000);
	expect_eq(st.st_rdev, S_ISCHR(st.st_mode) || S_ISBLK(st.st_mode) ? what.rdev : 0);
	expect_ok(memcmp(&st.st_atim, &to.st_atim, sizeof(to.st_atim)));
	expect_ok(memcmp(&st.st_mtim, &to.st_mtim, sizeof(to.st_mtim)));
	expect_eq(fs_readlink(bed->fs, st.st_ino, back), _i == 2 ? FS_SYMLINK_MAX : -EINVAL);
	expect_eq(fs_write(bed->fs, st.st_ino, "x", 1, 0), _i == 0   ? 1
							   : _i == 1 ? -EISDIR
								     : -EINVAL);
	if (S_ISLNK(st.st_mode)) {
		ck_assert_str_eq(back, target);
		target[FS_SYMLINK_MAX] = 't';
		expect_eq(fs_create(bed->fs, ROOT, "y", &what, NULL), -ENAMETOOLONG);
	}
	bed_finish(bed);
}
END_TEST

START_TEST(a_name_is_any_255_bytes)
{
	struct fs_new what = { .mode = S_IFREG };
	struct bed *bed = bed_simple(16 * MIB);
	char name[FS_NAME_MAX + 2] = "";
	uint64_t ino;

	for (int i = 0; i < FS_NAME_MAX; i++)
		name[i] = i + 1 == '/' ? '.' : i + 1;
	ino = bed_make(bed, ROOT, name, S_IFREG);
	bed_make(bed, ROOT, "...", S_IFREG);
	bed_remount(bed);
	expect_eq(bed_find(bed, ROOT, name), ino);
	name[FS_NAME_MAX] = 'x';
	expect_eq(fs_create(bed->fs, ROOT, name, &what, NULL), -ENAMETOOLONG);
	expect_eq(fs_lookup(bed->fs, ROOT, name, NULL), -ENAMETOOLONG);
	expect_eq(fs_create(bed->fs, ROOT, "a/b", &what, NULL), -EINVAL);
	expect_eq(fs_create(bed->fs, ROOT, "..", &what, NULL), -EINVAL);
	expect_eq(fs_create(bed->fs, ino, "x", &what, NULL), -ENOTDIR);
	bed_finish(bed);
}
END_TEST

START_TEST(a_setgid_directory_passes_on_its_group)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t dir = bed_make(bed, ROOT, "d", S_IFDIR | 02775);
	struct stat file, subdir;

	expect_ok(fs_setattr(bed->fs, dir, &(struct stat){ .st_gid = 77 }, FS_SET_GID, NULL));
	file = bed_stat(bed, bed_make(bed, dir, "f", S_IFREG | 0644));
	subdir = bed_stat(bed, bed_make(bed, dir, "s", S_IFDIR | 0755));
	expect(file.st_gid == 77 && file.st_mode == (S_IFREG | 0644));
	expect(subdir.st_gid == 77 && subdir.st_mode == (S_IFDIR | 02755));
	bed_finish(bed);
}
END_TEST

/* Real hashes don't collide to order, so other names are planted in this one's slots. */
START_TEST(names_that_share_a_hash_take_the_free_slots)
{
	struct bed *bed = bed_simple(16 * MIB);
	struct key first = { ROOT, ITEM_DIRENT, name_hash(bed->fs, ITEM_DIRENT, "x", 1) };
	struct key key = first;
	uint64_t ino;

	fs_lock(bed->fs);
	for (; key.offset < first.offset + NAME_SLOTS; key.offset++)
		expect_ok(txn_put(bed->fs, key, "\x63\0\0\0\0\0\0\0\x08y", 10));
	fs_unlock(bed->fs);
	expect_eq(fs_create(bed->fs, ROOT, "x", &(struct fs_new){ .mode = S_IFREG }, NULL),
		  -ENOSPC);
	fs_lock(bed->fs);
	key.offset = first.offset + 100;
	expect_ok(txn_delete(bed->fs, key));
	fs_unlock(bed->fs);
	ino = bed_make(bed, ROOT, "x", S_IFREG);
	fs_lock(bed->fs);
	expect_ok(txn_delete(bed->fs, first));
	fs_unlock(bed->fs);
	expect_eq(bed_find(bed, ROOT, "x"), ino);
	bed_destroy(bed);
}
END_TEST

struct page {
	unsigned room;
	uint64_t cookie;
	uint8_t *seen; /* by the number in the name; then "." and ".." */
	uint64_t numbers[50], count;
};

#define NLISTED 10000

static bool take_entry(void *ctx, const struct fs_dirent *entry)
{
	struct page *page = ctx;
	uint64_t number = entry->name[0] == '.' ? NLISTED + (entry->name[1] == '.')
						: strtoull(entry->name + 5, NULL, 10);

	if (page->count == page->room)
		return false;
	expect(entry->next_cookie > page->cookie && entry->next_cookie <= INT64_MAX);
	expect_eq(entry->st.st_mode & S_IFMT, number < NLISTED ? S_IFREG : S_IFDIR);
	page->cookie = entry->next_cookie;
	page->seen[number]++;
	page->numbers[page->count++] = number;
	return true;
}

START_TEST(a_listing_survives_deletions)
{
	static uint8_t seen[NLISTED + 2];
	struct page page = { .room = ARRAY_SIZE(page.numbers), .seen = seen };
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t next_odd = 1;

	for (uint64_t i = 0; i < NLISTED; i++)
		bed_make(bed, ROOT, bed_name(i), S_IFREG);
	do {
		page.count = 0;
		expect_ok(fs_readdir(bed->fs, ROOT, page.cookie, 0, take_entry, &page));
		for (int i = 0; i < 40 && next_odd < NLISTED; i++, next_odd += 2)
			expect_ok(fs_unlink(bed->fs, ROOT, bed_name(next_odd)));
	} while (page.count);
	for (uint64_t i = 0; i < NLISTED + 2; i++)
		expect(i % 2 && i < NLISTED ? seen[i] <= 1 : seen[i] == 1);
	bed_finish(bed);
}
END_TEST

START_TEST(readdir_plus_holds_only_the_entries_that_were_taken)
{
	static uint8_t seen[NLISTED + 2];
	struct page page = { .room = 3, .seen = seen };
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t inos[2] = { bed_file(bed, bed_name(0), 1, 1), bed_file(bed, bed_name(1), 1, 1) };
	uint64_t taken;

	expect_ok(fs_readdir(bed->fs, ROOT, 0, FS_READDIR_PLUS, take_entry, &page));
	taken = page.numbers[2];
	expect_ok(fs_unlink(bed->fs, ROOT, bed_name(0)));
	expect_ok(fs_unlink(bed->fs, ROOT, bed_name(1)));
	expect_ok(fs_getattr(bed->fs, inos[taken], NULL));
	expect_eq(fs_getattr(bed->fs, inos[!taken], NULL), -ENOENT);
	fs_forget(bed->fs, inos[taken], 1);
	expect_eq(fs_getattr(bed->fs, inos[taken], NULL), -ENOENT);
	bed_finish(bed);
}
END_TEST

START_TEST(rename_refuses_what_would_break_the_tree)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t a = bed_make(bed, ROOT, "a", S_IFDIR), b = bed_make(bed, a, "b", S_IFDIR);
	struct fs *fs = bed->fs;

	bed_make(bed, ROOT, "empty", S_IFDIR);
	bed_make(bed, b, "f", S_IFREG);
	expect_eq(fs_rename(fs, ROOT, "a", b, "c", 0), -EINVAL);
	expect_eq(fs_rename(fs, ROOT, "a", a, "c", 0), -EINVAL);
	expect_eq(fs_rename(fs, b, "f", ROOT, "a", RENAME_EXCHANGE), -EINVAL);
	expect_eq(fs_rename(fs, ROOT, "empty", ROOT, "a", 0), -ENOTEMPTY);
	expect_eq(fs_rename(fs, a, "b", ROOT, "a", 0), -ENOTEMPTY);
	expect_eq(fs_rename(fs, ROOT, "empty", b, "f", 0), -ENOTDIR);
	expect_eq(fs_rename(fs, b, "f", ROOT, "empty", 0), -EISDIR);
	expect_eq(fs_rename(fs, ROOT, "a", ROOT, "empty", RENAME_NOREPLACE), -EEXIST);
	expect_eq(fs_rename(fs, ROOT, "a", ROOT, "none", RENAME_EXCHANGE), -ENOENT);
	expect_eq(fs_rename(fs, ROOT, "a", ROOT, "z", RENAME_WHITEOUT), -EINVAL);
	expect_eq(fs_rmdir(fs, ROOT, "a"), -ENOTEMPTY);
	expect_eq(fs_unlink(fs, ROOT, "a"), -EISDIR);
	expect_eq(fs_rmdir(fs, b, "f"), -ENOTDIR);
	expect_eq(fs_link(fs, a, ROOT, "z", NULL), -EPERM);
	expect_eq(bed_find(bed, ROOT, "a"), a);
	expect_ok(fs_rename(fs, ROOT, "a", ROOT, "empty", 0));
	expect_eq(bed_find(bed, ROOT, "empty"), a);
	bed_finish(bed);
}
END_TEST

#define NDIRS 3
#define NNAMES 6

/* A few fixed directories hold names for files and for empty directories. */
struct tree_model {
	struct bed *bed;
	uint64_t dirs[NDIRS];
	struct slot {
		uint64_t ino;
		bool is_dir;
	} slots[NDIRS * NNAMES];
};

static const char *name_of(unsigned slot)
{
	return &"abcdef"[slot % NNAMES];
}

static int expected_rename(struct slot *from, struct slot *to, unsigned flags)
{
	struct slot old = *to;

	if (!from->ino || (flags == RENAME_EXCHANGE && !to->ino))
		return -ENOENT;
	if (flags == RENAME_NOREPLACE && to->ino)
		return -EEXIST;
	if (from->ino == to->ino)
		return 0;
	if (!flags && to->ino && from->is_dir != to->is_dir)
		return from->is_dir ? -ENOTDIR : -EISDIR;
	*to = *from;
	*from = flags == RENAME_EXCHANGE ? old : (struct slot){ 0 };
	return 0;
}

static void change_names(struct tree_model *model, unsigned action, unsigned i, unsigned j)
{
	struct slot *a = &model->slots[i], *b = &model->slots[j];
	uint64_t dir_a = model->dirs[i / NNAMES], dir_b = model->dirs[j / NNAMES];
	struct fs *fs = model->bed->fs;

	if (action < 3) {
		expect_eq(fs_rename(fs, dir_a, name_of(i), dir_b, name_of(j), action),
			  expected_rename(a, b, action));
	} else if (!a->ino) {
		a->is_dir = j % 2;
		a->ino = bed_make(model->bed, dir_a, name_of(i), a->is_dir ? S_IFDIR : S_IFREG);
	} else if (action == 3) {
		expect_ok((a->is_dir ? fs_rmdir : fs_unlink)(fs, dir_a, name_of(i)));
		*a = (struct slot){ 0 };
	} else if (!a->is_dir && !b->ino) {
		expect_ok(fs_link(fs, a->ino, dir_b, name_of(j), NULL));
		fs_forget(fs, a->ino, 1);
		*b = *a;
	}
}

START_TEST(random_renames_and_links_agree_with_a_model)
{
	struct tree_model model = { .bed = bed_simple(16 * MIB), .dirs = { ROOT } };
	uint64_t rng = 1;

	for (int i = 1; i < NDIRS; i++)
		model.dirs[i] = bed_make(model.bed, model.dirs[i - 1], "sub", S_IFDIR);
	for (int step = 1; step <= 10000; step++) {
		uint64_t dice = unit_random(&rng);

		change_names(&model, dice % 5, (dice >> 16) % (NDIRS * NNAMES),
			     (dice >> 40) % (NDIRS * NNAMES));
		if (step % 500 == 0)
			bed_remount(model.bed);
		for (unsigned i = 0; i < NDIRS * NNAMES; i++) {
			const struct slot *slot = &model.slots[i];

			expect_eq(bed_find(model.bed, model.dirs[i / NNAMES], name_of(i)),
				  slot->ino);
			if (slot->is_dir)
				expect_eq(bed_find(model.bed, slot->ino, ".."),
					  model.dirs[i / NNAMES]);
		}
	}
	bed_finish(model.bed);
}
END_TEST

START_TEST(an_open_inode_outlives_its_name_but_not_a_crash)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t nfree = bed_free_blocks(bed), file = bed_file(bed, "f", MIB, 1);
	uint64_t dir = bed_make(bed, ROOT, "d", S_IFDIR);

	expect_ok(fs_lookup(bed->fs, ROOT, "f", NULL));
	expect_ok(fs_lookup(bed->fs, ROOT, "d", NULL));
	expect_ok(fs_unlink(bed->fs, ROOT, "f"));
	expect_ok(fs_rmdir(bed->fs, ROOT, "d"));
	expect_eq(fs_create(bed->fs, dir, "x", &(struct fs_new){ .mode = S_IFREG }, NULL), -ENOENT);
	expect(bed_make(bed, ROOT, "d", S_IFDIR) > dir);
	bed_write(bed, file, MIB, MIB, 1);
	bed_settle(bed);
	bed_expect(bed, file, 0, 2 * MIB, 1);
	expect_eq(bed_stat(bed, file).st_nlink, 0);
	bed_crash(bed);
	bed_audit(bed);
	bed_open(bed);
	expect_eq(fs_getattr(bed->fs, file, NULL), -ENOENT);
	bed_settle(bed);
	expect_eq(bed_free_blocks(bed), nfree);
	bed_finish(bed);
}
END_TEST

START_TEST(a_file_made_with_no_name_can_be_given_one)
{
	struct bed *bed = bed_simple(16 * MIB);
	struct stat st;

	expect_ok(fs_create(bed->fs, ROOT, NULL, &(struct fs_new){ .mode = S_IFREG }, &st));
	bed_write(bed, st.st_ino, 0, 5000, 1);
	expect_ok(fs_link(bed->fs, st.st_ino, ROOT, "kept", NULL));
	fs_forget(bed->fs, st.st_ino, 2);
	bed_remount(bed);
	bed_expect(bed, bed_find(bed, ROOT, "kept"), 0, 5000, 1);
	bed_finish(bed);
}
END_TEST

START_TEST(xattrs_take_any_size_up_to_their_limits)
{
	static const size_t sizes[] = { 0, 1, 65536, 4096, 4097, 30000, 0, 65536 };
	static char value[FS_XATTR_VALUE_MAX + 1], back[FS_XATTR_VALUE_MAX];
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t nfree = bed_free_blocks(bed), ino = bed_file(bed, "f", 0, 1);

	expect_eq(fs_setxattr(bed->fs, ino, "user.a", "", 0, XATTR_REPLACE), -ENODATA);
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		unit_pattern(value, sizes[i], 0, i);
		expect_ok(fs_setxattr(bed->fs, ino, "user.a", value, sizes[i], 0));
		bed_remount(bed);
		expect_eq(fs_getxattr(bed->fs, ino, "user.a", NULL, 0), sizes[i]);
		expect_eq(fs_getxattr(bed->fs, ino, "user.a", back, sizeof(back)), sizes[i]);
		expect_ok(memcmp(value, back, sizes[i]));
	}
	expect_eq(fs_getxattr(bed->fs, ino, "user.a", back, 65535), -ERANGE);
	expect_eq(fs_setxattr(bed->fs, ino, "user.a", "", 0, XATTR_CREATE), -EEXIST);
	expect_eq(fs_setxattr(bed->fs, ino, "user.b", value, sizeof(value), 0), -E2BIG);
	expect_eq(fs_listxattr(bed->fs, ino, back, 6), -ERANGE);
	expect_eq(fs_listxattr(bed->fs, ino, back, 7), 7);
	ck_assert_str_eq(back, "user.a");
	expect_ok(fs_removexattr(bed->fs, ino, "user.a"));
	expect_eq(fs_removexattr(bed->fs, ino, "user.a"), -ENODATA);
	for (int i = 0; i <= 256; i++) {
		snprintf(value, sizeof(value), "%0255d", i);
		expect_eq(fs_setxattr(bed->fs, ino, value, back, 100, 0), i < 256 ? 0 : -ENOSPC);
	}
	expect_eq(fs_listxattr(bed->fs, ino, NULL, 0), FS_XATTR_LIST_MAX);
	expect_eq(fs_listxattr(bed->fs, ino, back, sizeof(back)), FS_XATTR_LIST_MAX);
	expect_ok(fs_unlink(bed->fs, ROOT, "f"));
	bed_settle(bed);
	expect_eq(bed_free_blocks(bed), nfree);
	bed_finish(bed);
}
END_TEST

START_TEST(an_inode_number_gives_a_path)
{
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t dir = bed_make(bed, ROOT, "dir", S_IFDIR),
		 ino = bed_make(bed, dir, "old", S_IFREG);
	char path[64];

	ck_assert_str_eq(fs_inode_path(bed->fs, ROOT, path, sizeof(path)), "/");
	expect_ok(fs_link(bed->fs, ino, ROOT, "new", NULL));
	ck_assert_str_eq(fs_inode_path(bed->fs, ino, path, sizeof(path)), "/new");
	expect_ok(fs_unlink(bed->fs, ROOT, "new"));
	ck_assert_str_eq(fs_inode_path(bed->fs, ino, path, sizeof(path)), "/dir/old");
	ck_assert_str_eq(fs_inode_path(bed->fs, ino, path, 6), "r/old");
	expect_ok(fs_unlink(bed->fs, dir, "old"));
	ck_assert_str_eq(fs_inode_path(bed->fs, ino, path, sizeof(path)), "inode 3");
	bed_finish(bed);
}
END_TEST

START_TEST(a_directory_is_usable_once_its_parent_is_synced)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t parent = bed_make(bed, FS_ROOT_INO, "parent", S_IFDIR), child;

	bed_remount(bed);
	bed->mems[0]->keeps_undo = true;
	child = bed_make(bed, parent, "child", S_IFDIR);
	expect_ok(fs_fsync(bed->fs, parent));
	bed_crash(bed);
	bed_open(bed);
	expect_eq(bed_find(bed, parent, "child"), child);
	expect_eq(bed_make(bed, child, "file", S_IFREG), child + 1 + INODE_LEAD);
	bed_finish(bed);
}
END_TEST

static void set_link_count(struct fs *fs, uint64_t ino, uint32_t nlink)
{
	struct inode inode;

	fs_lock(fs);
	expect_ok(txn_begin(fs, TXN_GROW, 0) ?: inode_load(fs, ino, &inode));
	inode.disk.nlink = nlink;
	expect_ok(inode_store(fs, &inode));
	fs_unlock(fs);
}

START_TEST(a_link_count_stops_at_its_limit)
{
	struct bed *bed = bed_simple(32 * MIB);
	uint64_t file = bed_file(bed, "file", 0, 1),
		 dir = bed_make(bed, FS_ROOT_INO, "dir", S_IFDIR);
	struct fs_new subdir = { .mode = S_IFDIR };

	bed_make(bed, FS_ROOT_INO, "other", S_IFDIR);
	set_link_count(bed->fs, file, FS_LINK_MAX);
	set_link_count(bed->fs, dir, FS_LINK_MAX);
	expect_eq(fs_link(bed->fs, file, FS_ROOT_INO, "again", NULL), -EMLINK);
	expect_eq(fs_create(bed->fs, dir, "sub", &subdir, NULL), -EMLINK);
	expect_eq(fs_rename(bed->fs, FS_ROOT_INO, "other", dir, "sub", 0), -EMLINK);
	set_link_count(bed->fs, file, 1);
	set_link_count(bed->fs, dir, 2);
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_directory_is_usable_once_its_parent_is_synced);
	tcase_add_test(tests, a_link_count_stops_at_its_limit);
	tcase_add_loop_test(tests, every_kind_of_inode_survives_a_remount, 0, 7);
	tcase_add_test(tests, a_name_is_any_255_bytes);
	tcase_add_test(tests, a_setgid_directory_passes_on_its_group);
	tcase_add_test(tests, names_that_share_a_hash_take_the_free_slots);
	tcase_add_test(tests, a_listing_survives_deletions);
	tcase_add_test(tests, readdir_plus_holds_only_the_entries_that_were_taken);
	tcase_add_test(tests, rename_refuses_what_would_break_the_tree);
	tcase_add_test(tests, random_renames_and_links_agree_with_a_model);
	tcase_add_test(tests, an_open_inode_outlives_its_name_but_not_a_crash);
	tcase_add_test(tests, a_file_made_with_no_name_can_be_given_one);
	tcase_add_test(tests, xattrs_take_any_size_up_to_their_limits);
	tcase_add_test(tests, an_inode_number_gives_a_path);
}
