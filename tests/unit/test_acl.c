/* ACLs below the kernel: what is refused, what a full volume keeps, and what fsck makes of damage.
 */
#include <linux/posix_acl.h>
#include <string.h>

#include "fs/core/names/acl.h"
#include "fs/core/names/dir.h"
#include "fs/core/txn.h"
#include "tests/unit/fsck_bed.h"

const char unit_name[] = "acl";

#define NO_ID UINT32_MAX

struct value {
	uint32_t version;
	struct acl_entry entries[5];
};

/* The owning group has nothing, though the mode is 0764. */
static const struct value sound = { 2,
				    { { ACL_USER_OBJ, 7, NO_ID },
				      { ACL_USER, 6, 1000 },
				      { ACL_GROUP_OBJ, 0, NO_ID },
				      { ACL_MASK, 6, NO_ID },
				      { ACL_OTHER, 4, NO_ID } } };

static int set(struct bed *bed, uint64_t ino, const char *name, const struct value *value)
{
	return fs_setxattr(bed->fs, ino, name, value, sizeof(*value), 0);
}

START_TEST(an_acl_that_is_not_valid_is_refused)
{
	static const struct {
		size_t index;
		struct acl_entry entry;
	} faults[] = {
		{ 0, { ACL_USER, 7, 5 } },     { 1, { ACL_USER_OBJ, 7, NO_ID } },
		{ 1, { ACL_GROUP, 7, 5 } },    { 1, { ACL_USER, 8, 5 } },
		{ 1, { ACL_USER, 7, NO_ID } }, { 1, { ACL_USER | ACL_USER_OBJ, 7, 5 } },
		{ 3, { ACL_GROUP, 7, 5 } },    { 4, { 2 * ACL_OTHER, 7, NO_ID } },
	};
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = bed_make(bed, FS_ROOT_INO, "f", S_IFREG | 0600);
	struct value value = sound;

	for (size_t len = 0; len < sizeof(sound); len++)
		expect_eq(fs_setxattr(bed->fs, ino, ACL_ACCESS_NAME, &sound, len, 0), -EINVAL);
	value.version = 3;
	expect_eq(set(bed, ino, ACL_ACCESS_NAME, &value), -EINVAL);
	for (size_t i = 0; i < ARRAY_SIZE(faults); i++) {
		value = sound;
		value.entries[faults[i].index] = faults[i].entry;
		expect_eq(set(bed, ino, ACL_ACCESS_NAME, &value), -EINVAL);
	}
	expect_eq(set(bed, ino, ACL_DEFAULT_NAME, &sound), -EACCES);
	expect_eq(bed_stat(bed, ino).st_mode, S_IFREG | 0600);
	expect_eq(fs_listxattr(bed->fs, ino, NULL, 0), 0);
	bed_finish(bed);
}
END_TEST

START_TEST(a_full_volume_makes_no_inode_without_its_acl_and_can_still_set_a_mode)
{
	static const struct value plain = {
		2,
		{ { ACL_USER_OBJ, 6, NO_ID }, { ACL_GROUP_OBJ, 0, NO_ID }, { ACL_OTHER, 0, NO_ID } }
	};
	static struct {
		uint32_t version;
		struct acl_entry entries[ACL_MAX_ENTRIES];
	} large = { .version = 2 };
	const struct fs_new what = { .mode = S_IFDIR | 0777, .umask = 0777 };
	struct bed *bed = bed_simple(16 * MIB);
	uint64_t count = 0, ino = 0;
	struct stat st;
	int err;

	for (size_t i = 0; i < ACL_MAX_ENTRIES; i++)
		large.entries[i] =
			sound.entries[i < ACL_MAX_ENTRIES - 3 ? i > 0 : i + 5 - ACL_MAX_ENTRIES];
	expect_ok(fs_setxattr(bed->fs, FS_ROOT_INO, ACL_DEFAULT_NAME, &large, sizeof(large), 0));
	for (; !(err = fs_create(bed->fs, FS_ROOT_INO, bed_name(count), &what, &st)); count++)
		fs_forget(bed->fs, st.st_ino, 1);
	expect(err == -ENOSPC && count > 100);
	bed_remount(bed);
	expect_eq(bed_find(bed, FS_ROOT_INO, bed_name(count)), 0);
	while (count--) {
		ino = bed_find(bed, FS_ROOT_INO, bed_name(count));
		expect_eq(bed_stat(bed, ino).st_mode, S_IFDIR | 0764);
		expect_eq(fs_getxattr(bed->fs, ino, ACL_ACCESS_NAME, NULL, 0), sizeof(large));
		expect_eq(fs_getxattr(bed->fs, ino, ACL_DEFAULT_NAME, NULL, 0), sizeof(large));
	}
	bed_close(bed);
	expect_clean(bed);
	bed_open(bed);
	expect_ok(fs_setxattr(bed->fs, ino, ACL_ACCESS_NAME, &plain,
			      offsetof(struct value, entries[3]), 0));
	expect_eq(bed_stat(bed, ino).st_mode, S_IFDIR | 0600);
	expect_eq(fs_getxattr(bed->fs, ino, ACL_ACCESS_NAME, NULL, 0), -ENODATA);
	bed_finish(bed);
}
END_TEST

enum fault {
	WRONG_VALUE,
	NO_VALUE,
	NO_NAME,
	NFAULTS,
};

static void spoil(struct fs *fs, uint64_t ino, const char *name, enum fault fault)
{
	struct value wrong = sound;
	struct item item;
	struct key chunk;

	wrong.entries[3].tag = ACL_GROUP;
	fs_lock(fs);
	expect_ok(name_find(fs, ino, ITEM_XATTR, name, &item));
	chunk = (struct key){ ino, ITEM_XATTR_DATA, item.key.offset * XATTR_CHUNKS };
	if (fault == WRONG_VALUE)
		expect_ok(txn_put(fs, chunk, &wrong, sizeof(wrong)));
	else
		expect_ok(txn_delete(fs, fault == NO_VALUE ? chunk : item.key));
	fs_unlock(fs);
}

START_TEST(a_file_that_loses_its_acl_is_left_to_its_owner)
{
	struct bed *bed = bed_simple(64 * MIB);
	uint64_t ino = bed_make(bed, FS_ROOT_INO, "f", S_IFREG | 0600);
	struct value value;

	expect_ok(set(bed, ino, ACL_ACCESS_NAME, &sound));
	spoil(bed->fs, ino, ACL_ACCESS_NAME, _i);
	expect_eq(fs_getxattr(bed->fs, ino, ACL_ACCESS_NAME, &value, sizeof(value)),
		  _i == NO_NAME ? -ENODATA : -EIO);
	bed_close(bed);
	expect_text(bed_fsck(bed, BED_CHECK)->text, "/f: may have lost its ACL");
	expect_eq(bed_fsck(bed, BED_REPAIR)->result.nleft, 0);
	expect_clean(bed);
	bed_open(bed);
	expect_eq(bed_stat(bed, ino).st_mode, S_IFREG | 0700);
	expect_eq(fs_listxattr(bed->fs, ino, NULL, 0), 0);
	bed_finish(bed);
}
END_TEST

START_TEST(a_damaged_default_acl_stops_creates_until_it_is_repaired)
{
	const struct fs_new what = { .mode = S_IFREG | 0666 };
	struct bed *bed = bed_simple(64 * MIB);
	struct stat st;

	expect_ok(set(bed, FS_ROOT_INO, ACL_DEFAULT_NAME, &sound));
	spoil(bed->fs, FS_ROOT_INO, ACL_DEFAULT_NAME, WRONG_VALUE);
	expect_eq(fs_create(bed->fs, FS_ROOT_INO, "f", &what, &st), -EIO);
	bed_close(bed);
	expect_text(bed_fsck(bed, BED_REPAIR)->text, "/: has an ACL that is not valid");
	expect_clean(bed);
	bed_open(bed);
	bed_make(bed, FS_ROOT_INO, "f", what.mode);
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, an_acl_that_is_not_valid_is_refused);
	tcase_add_test(tests,
		       a_full_volume_makes_no_inode_without_its_acl_and_can_still_set_a_mode);
	tcase_add_loop_test(tests, a_file_that_loses_its_acl_is_left_to_its_owner, 0, NFAULTS);
	tcase_add_test(tests, a_damaged_default_acl_stops_creates_until_it_is_repaired);
}
