/* The sample volume's contents, and listings. */
#include "tests/unit/sample.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/posix_acl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

#include "common/crypto/crc32c.h"
#include "fs/core/commit.h"
#include "fs/core/names/acl.h"
#include "fs/core/names/inode.h"
#include "fs/core/names/orphan.h"
#include "fs/core/txn.h"

/* A hostile image may claim much more. */
#define MAX_LINES 20000
#define MAX_DEPTH 8
#define MAX_FILE_BLOCKS_READ 1024

/* Text that differs at every offset of every inode, and yet compresses. */
static void fill(char *buf, size_t len_bytes, uint64_t ino, uint64_t off_bytes)
{
	memset(buf, '.', len_bytes);
	for (size_t at = 0; at < len_bytes; at += 512)
		snprintf(buf + at, MIN(len_bytes - at, 40), "%" PRIu64 "@%" PRIu64, ino,
			 off_bytes + at);
}

static int write_text(struct fs *fs, uint64_t ino, uint64_t off_bytes, size_t len_bytes)
{
	char buf[SAMPLE_FILE_BYTES];
	ssize_t result;

	fill(buf, len_bytes, ino, off_bytes);
	result = fs_write(fs, ino, buf, len_bytes, off_bytes);
	return result < 0 ? (int)result : (size_t)result == len_bytes ? 0 : -ENOSPC;
}

static int make(struct fs *fs, uint64_t dir, const char *name, mode_t mode, size_t size_bytes)
{
	struct fs_new what = {
		.mode = mode, .uid = 1000, .gid = 100, .rdev = makedev(1, 3), .target = "dir/file"
	};
	struct stat st;
	int err = fs_create(fs, dir, name, &what, &st);

	if (err)
		return err;
	fs_forget(fs, st.st_ino, 1);
	return size_bytes ? write_text(fs, st.st_ino, 0, size_bytes) : 0;
}

static int make_fixed_inodes(struct fs *fs)
{
	static const struct {
		uint64_t dir;
		const char *name;
		mode_t mode;
		size_t size_bytes;
	} inodes[] = {
		{ FS_ROOT_INO, "dir", S_IFDIR | 02755, 0 },
		{ SAMPLE_DIR, "sub", S_IFDIR | 01777, 0 },
		{ SAMPLE_DIR, "file", S_IFREG | 0644, SAMPLE_FILE_BYTES },
		{ SAMPLE_SUB, "other", S_IFREG | 04755, SAMPLE_FILE_BYTES },
		{ FS_ROOT_INO, "sparse", S_IFREG | 0600, 100 },
		{ FS_ROOT_INO, "symlink", S_IFLNK | 0777, 0 },
		{ FS_ROOT_INO, "xattrs", S_IFREG | 0644, 0 },
		{ FS_ROOT_INO, "many", S_IFDIR | 0755, 0 },
		{ FS_ROOT_INO, "fifo", S_IFIFO | 0600, 0 },
		{ FS_ROOT_INO, "socket", S_IFSOCK | 0600, 0 },
		{ FS_ROOT_INO, "char", S_IFCHR | 0666, 0 },
		{ FS_ROOT_INO, "block", S_IFBLK | 0660, 0 },
		{ FS_ROOT_INO, "two\nlines", S_IFREG | 0644, BLOCK_BYTES },
	};
	int err = 0;

	for (size_t i = 0; i < ARRAY_SIZE(inodes) && !err; i++)
		err = make(fs, inodes[i].dir, inodes[i].name, inodes[i].mode, inodes[i].size_bytes);
	return err;
}

int sample_populate(struct fs *fs, unsigned nsmall_files)
{
	char text[10000];
	int err = make_fixed_inodes(fs) ?: fs_link(fs, SAMPLE_FILE, FS_ROOT_INO, "link", NULL);

	fs_forget(fs, SAMPLE_FILE, 1);
	fill(text, sizeof(text), SAMPLE_XATTRS, 0);
	err = err ?: fs_setxattr(fs, SAMPLE_XATTRS, "user.long", text, sizeof(text), 0);
	err = err ?: fs_setxattr(fs, SAMPLE_XATTRS, "user.empty", "", 0, 0);
	err = err ?: fs_setxattr(fs, SAMPLE_DIR, "user.short", text, 5, 0);
	err = err ?: fs_fallocate(fs, SAMPLE_SPARSE, 0, MIB, 8 * BLOCK_BYTES);
	err = err ?: write_text(fs, SAMPLE_SPARSE, MIB + 5000, 5000);
	err = err ?: write_text(fs, SAMPLE_SPARSE, 5 * TIB, 5000);
	err = err ?: fs_fallocate(fs, SAMPLE_SPARSE, FALLOC_FL_KEEP_SIZE, 6 * TIB, 10000);
	for (unsigned i = 0; i < nsmall_files && !err; i++) {
		snprintf(text, sizeof(text), "%0*u", i ? 80 : FS_NAME_MAX, i);
		err = make(fs, SAMPLE_MANY, text, S_IFREG | 0644, 20 + i % 100);
	}
	return err;
}

int sample_set_acl(struct fs *fs, uint64_t ino, const char *name, mode_t mode, uint32_t user)
{
	const struct {
		uint32_t version;
		struct acl_entry entries[5];
	} value = { 2,
		    { { ACL_USER_OBJ, mode >> 6 & 7, UINT32_MAX },
		      { ACL_USER, 6, user },
		      { ACL_GROUP_OBJ, 0, UINT32_MAX },
		      { ACL_MASK, mode >> 3 & 7, UINT32_MAX },
		      { ACL_OTHER, mode & 7, UINT32_MAX } } };

	return fs_setxattr(fs, ino, name, &value, sizeof(value), 0);
}

int sample_leave_orphans(struct fs *fs)
{
	struct fs_new what = { .mode = S_IFREG | 0644 };
	struct stat unlinked, cut;
	struct inode inode;
	int err = fs_create(fs, FS_ROOT_INO, NULL, &what, &unlinked);

	err = err ?: write_text(fs, unlinked.st_ino, 0, SAMPLE_FILE_BYTES);
	err = err ?: fs_create(fs, FS_ROOT_INO, "truncated", &what, &cut);
	err = err ?: write_text(fs, cut.st_ino, 0, SAMPLE_FILE_BYTES) ?: fs_sync(fs);
	if (err)
		return err;
	fs_lock(fs);
	err = txn_begin(fs, TXN_GROW, 0) ?: inode_load(fs, cut.st_ino, &inode);
	if (!err) {
		inode.disk.size_bytes = BLOCK_BYTES;
		inode.disk.flags |= INODE_TRUNCATING;
		err = inode_store(fs, &inode) ?: orphan_add(fs, inode.ino) ?: commit_all(fs);
	}
	fs_unlock(fs);
	return err;
}

struct listing {
	struct fs *fs;
	FILE *out;
	bool attributes;
	unsigned nlines;
	char names[FS_XATTR_LIST_MAX];
	char value[FS_XATTR_VALUE_MAX];
};

static const char *escaped(const char *text, struct diag *room)
{
	return diag_escape(room->text, sizeof(room->text), text);
}

/* A sum over the blocks that are not holes, each weighted by its offset. */
static int list_data(struct listing *listing, uint64_t ino)
{
	uint64_t digest = 0;
	int64_t at = 0;

	for (int i = 0; i < MAX_FILE_BLOCKS_READ; i++) {
		ssize_t got;

		at = fs_seek(listing->fs, ino, at, SEEK_DATA);
		if (at == -ENXIO)
			break;
		got = at < 0 ? at : fs_read(listing->fs, ino, listing->value, BLOCK_BYTES, at);
		if (got < 0)
			return (int)got;
		digest += crc32c(listing->value, got) * ((uint64_t)at + 1);
		at += got;
	}
	fprintf(listing->out, " data=%016" PRIx64, digest);
	return 0;
}

static int list_xattrs(struct listing *listing, uint64_t ino)
{
	ssize_t end = fs_listxattr(listing->fs, ino, listing->names, sizeof(listing->names));
	struct diag room;

	for (char *name = listing->names; name - listing->names < end; name += strlen(name) + 1) {
		ssize_t len =
			fs_getxattr(listing->fs, ino, name, listing->value, sizeof(listing->value));

		if (len < 0)
			return (int)len;
		fprintf(listing->out, " %s=%zd:%08x", escaped(name, &room), len,
			crc32c(listing->value, len));
	}
	return (int)MIN(end, 0);
}

static int list_inode(struct listing *listing, const struct stat *st)
{
	struct diag room;
	int err = 0;

	fprintf(listing->out, " kind=%o size=%jd", st->st_mode >> 12, (intmax_t)st->st_size);
	if (S_ISREG(st->st_mode))
		err = list_data(listing, st->st_ino);
	if (S_ISLNK(st->st_mode))
		err = fs_readlink(listing->fs, st->st_ino, listing->value);
	if (err > 0)
		fprintf(listing->out, " target=%s", escaped(listing->value, &room));
	if (err < 0 || !listing->attributes)
		return MIN(err, 0);
	fprintf(listing->out, " ino=%ju mode=%o links=%ju owner=%u:%u rdev=%jx mtime=%jd.%09ld",
		(uintmax_t)st->st_ino, st->st_mode & ALLPERMS, (uintmax_t)st->st_nlink, st->st_uid,
		st->st_gid, (uintmax_t)st->st_rdev, (intmax_t)st->st_mtim.tv_sec,
		st->st_mtim.tv_nsec);
	return list_xattrs(listing, st->st_ino);
}

struct cursor {
	uint64_t cookie;
	char name[FS_NAME_MAX + 1]; /* empty until an entry is taken */
};

static bool take_one(void *ctx, const struct fs_dirent *entry)
{
	struct cursor *cursor = ctx;

	if (*cursor->name)
		return false;
	cursor->cookie = entry->next_cookie;
	if (strcmp(entry->name, ".") != 0 && strcmp(entry->name, "..") != 0)
		snprintf(cursor->name, sizeof(cursor->name), "%s", entry->name);
	return true;
}

/* An error that follows the dots is left for a second call. */
static int next_name(struct fs *fs, uint64_t dir, struct cursor *cursor)
{
	int err = 0;

	*cursor->name = 0;
	for (int i = 0; i < 2 && !err && !*cursor->name; i++)
		err = fs_readdir(fs, dir, cursor->cookie, 0, take_one, cursor);
	return err;
}

static void end_line(struct listing *listing, int err)
{
	if (err)
		fprintf(listing->out, SAMPLE_ERROR "%s", strerror(-err));
	fputc('\n', listing->out);
	listing->nlines++;
}

static void list_dir(struct listing *listing, uint64_t dir, const char *path, unsigned depth)
{
	struct cursor cursor = { 0 };
	int err;

	while (!(err = next_name(listing->fs, dir, &cursor)) && *cursor.name &&
	       listing->nlines < MAX_LINES) {
		struct diag child;
		struct stat st;

		diag_format(&child, "%s/%s", path, cursor.name);
		fputs(child.text, listing->out);
		err = fs_lookup(listing->fs, dir, cursor.name, &st);
		end_line(listing, err ?: list_inode(listing, &st));
		if (err)
			continue;
		if (S_ISDIR(st.st_mode) && depth < MAX_DEPTH)
			list_dir(listing, st.st_ino, child.text, depth + 1);
		fs_forget(listing->fs, st.st_ino, 1);
	}
	if (err) {
		fprintf(listing->out, "%s/", path);
		end_line(listing, err);
	}
}

char *sample_list(struct fs *fs, bool attributes)
{
	struct listing *listing = calloc(1, sizeof(*listing));
	size_t len_bytes;
	char *text;

	if (!listing || !(listing->out = open_memstream(&text, &len_bytes)))
		abort();
	listing->fs = fs;
	listing->attributes = attributes;
	list_dir(listing, FS_ROOT_INO, "", 0);
	if (fclose(listing->out))
		abort();
	free(listing);
	return text;
}
