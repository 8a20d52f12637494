/* Directories: names keyed by their hash, looking them up, and listing them. */
#include <inttypes.h>
#include <sodium/crypto_shorthash_siphash24.h>
#include <string.h>

#include "fs/core/names/dir.h"
#include "fs/core/names/hold.h"
#include "fs/core/txn.h"

#define COOKIE_DOTDOT 1
#define COOKIE_NAMES 2

uint64_t name_hash(const struct fs *fs, uint16_t type, const char *name, size_t len_bytes)
{
	int bits = type == ITEM_DIRENT ? DIRENT_HASH_BITS : XATTR_HASH_BITS;
	uint64_t hash;

	crypto_shorthash_siphash24((unsigned char *)&hash, (const unsigned char *)name, len_bytes,
				   fs->hash_seed);
	hash = round_down(hash >> (64 - bits), NAME_SLOTS);
	/* The ends are left free: the start for the cookies of "." and "..", the end for the cookie
	 * that follows the last name. */
	return MIN(MAX(hash, NAME_SLOTS), (UINT64_C(1) << bits) - 2 * NAME_SLOTS);
}

int name_find(struct fs *fs, uint64_t ino, uint16_t type, const char *name, struct item *out)
{
	size_t skip = type == ITEM_DIRENT ? sizeof(struct disk_dirent) : sizeof(struct disk_xattr);
	size_t len = strlen(name);
	struct key key = { ino, type, name_hash(fs, type, name, len) };
	struct key end = { ino, type, key.offset + NAME_SLOTS }, vacant = key;
	int err;

	while (!(err = btree_seek(&fs->tree, key, out)) && key_compare(out->key, end) < 0) {
		if (out->len_bytes == skip + len &&
		    memcmp((const char *)out->value + skip, name, len) == 0)
			return 0;
		vacant.offset += out->key.offset == vacant.offset;
		key = key_next(out->key);
	}
	out->key = vacant;
	if (vacant.offset == end.offset)
		out->key.offset = 0;
	return err ?: -ENOENT;
}

int dir_load(struct fs *fs, uint64_t ino, struct inode *out)
{
	return inode_load(fs, ino, out) ?: S_ISDIR(out->disk.mode) ? 0 : -ENOTDIR;
}

/* A directory names its one entry, so a hostile image can't give it two, or make a cycle. */
static int load_child(struct fs *fs, const struct item *entry, struct inode *out)
{
	const struct disk_dirent dirent = *(const struct disk_dirent *)entry->value;
	struct key key = entry->key;
	int err = inode_load(fs, dirent.ino, out);

	if (err && err != -ENOENT)
		return err;
	if (!err && out->disk.nlink && out->disk.mode >> 12 == dirent.kind &&
	    (!S_ISDIR(out->disk.mode) ||
	     (out->disk.parent == key.ino && out->disk.parent_offset == key.offset)))
		return 0;
	volume_log(&fs->vol,
		   "directory inode %" PRIu64 " has a bad entry for inode %" PRIu64
		   "; run fsck.gpunvme",
		   key.ino, dirent.ino);
	return -EIO;
}

static bool is_dots(const char *name)
{
	return strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
}

int dir_find(struct fs *fs, const struct inode *dir, const char *name, struct entry *out)
{
	struct item item;
	int err;

	if (strnlen(name, FS_NAME_MAX + 1) > FS_NAME_MAX)
		return -ENAMETOOLONG;
	if (!*name)
		return -ENOENT;
	if (strchr(name, '/') || is_dots(name))
		return -EINVAL;
	err = name_find(fs, dir->ino, ITEM_DIRENT, name, &item);
	*out = (struct entry){ .name = name, .key = item.key, .exists = !err };
	if (err)
		return err == -ENOENT ? 0 : err;
	return load_child(fs, &item, &out->inode);
}

int dir_check_free(const struct inode *dir, const struct entry *entry)
{
	if (entry->exists)
		return -EEXIST;
	if (!dir->disk.nlink)
		return -ENOENT;
	return entry->key.offset ? 0 : -ENOSPC;
}

/* The first entry at or after `offset`, or -ENOENT. */
static int next_entry(struct fs *fs, uint64_t dir, uint64_t offset, struct item *out)
{
	int err = btree_seek(&fs->tree, (struct key){ dir, ITEM_DIRENT, offset }, out);

	return !err && (out->key.ino != dir || out->key.type != ITEM_DIRENT) ? -ENOENT : err;
}

int dir_check_empty(struct fs *fs, uint64_t ino)
{
	struct item item;
	int err = next_entry(fs, ino, 0, &item);

	return err == -ENOENT ? 0 : err ?: -ENOTEMPTY;
}

int dir_set(struct fs *fs, const struct entry *entry, struct inode *inode)
{
	struct disk_dirent dirent = { inode->ino, inode->disk.mode >> 12 };
	char value[sizeof(dirent) + FS_NAME_MAX];
	size_t len = strlen(entry->name);

	memcpy(mempcpy(value, &dirent, sizeof(dirent)), entry->name, len);
	inode->disk.parent = entry->key.ino;
	inode->disk.parent_offset = entry->key.offset;
	inode->disk.ctime = inode_now();
	return txn_put(fs, entry->key, value, sizeof(dirent) + len) ?: inode_store(fs, inode);
}

static int lookup(struct fs *fs, uint64_t dir_ino, const char *name, struct entry *out)
{
	struct inode dir;
	int err;

	if (strcmp(name, ".") == 0)
		return inode_load(fs, dir_ino, &out->inode);
	err = dir_load(fs, dir_ino, &dir);
	if (err)
		return err;
	if (is_dots(name))
		return dir_load(fs, dir.disk.parent, &out->inode);
	return dir_find(fs, &dir, name, out) ?: out->exists ? 0 : -ENOENT;
}

int fs_lookup(struct fs *fs, uint64_t dir, const char *name, struct stat *st)
{
	struct entry entry;
	int err;

	fs_lock(fs);
	err = fetching(fs, lookup(fs, dir, name, &entry)) ?: hold_take(fs, entry.inode.ino);
	fs_unlock(fs);
	if (!err)
		inode_stat(&entry.inode, st);
	return err;
}

struct listing {
	struct inode dir;
	uint64_t cookie;
	bool plus;
	fs_dirent_fn *fn;
	void *ctx;
};

/* Fills in the entry at the cookie, with `name` as room for its name; or gives -ENOENT. */
static int read_entry(struct fs *fs, const struct listing *listing, char name[FS_NAME_MAX + 1],
		      struct fs_dirent *out)
{
	const struct disk_dirent *dirent;
	struct inode inode;
	struct item item;
	int err = next_entry(fs, listing->dir.ino, listing->cookie, &item);

	if (err)
		return err;
	dirent = item.value;
	*(char *)mempcpy(name, dirent->name, item.len_bytes - sizeof(*dirent)) = 0;
	*out = (struct fs_dirent){
		.name = name,
		.next_cookie = item.key.offset + 1,
		.st = { .st_ino = dirent->ino, .st_mode = dirent->kind << 12 },
	};
	/* An inode that can't be read must not hide the names after its own. */
	out->held = listing->plus && !load_child(fs, &item, &inode);
	if (out->held)
		inode_stat(&inode, &out->st);
	return 0;
}

/* These two may wait. They return 1 if an entry was taken, 0 to stop the listing, or an error. */
static int list_dots(struct fs *fs, struct listing *listing)
{
	bool up = listing->cookie == COOKIE_DOTDOT;
	struct fs_dirent entry = {
		.name = up ? ".." : ".",
		.next_cookie = ++listing->cookie,
		.st = { .st_ino = up ? listing->dir.disk.parent : listing->dir.ino,
			.st_mode = S_IFDIR },
	};
	struct inode inode;

	if (listing->plus && !fetching(fs, dir_load(fs, entry.st.st_ino, &inode)))
		inode_stat(&inode, &entry.st);
	return listing->fn(listing->ctx, &entry);
}

static int list_name(struct fs *fs, struct listing *listing)
{
	char name[FS_NAME_MAX + 1];
	struct fs_dirent entry;
	bool taken;
	int err = fetching(fs, read_entry(fs, listing, name, &entry));

	if (err)
		return err == -ENOENT ? 0 : err;
	listing->cookie = entry.next_cookie;
	entry.held = entry.held && !hold_take(fs, entry.st.st_ino);
	taken = listing->fn(listing->ctx, &entry);
	if (entry.held && !taken)
		hold_drop(fs, entry.st.st_ino, 1);
	return taken;
}

int fs_readdir(struct fs *fs, uint64_t dir, uint64_t cookie, unsigned flags, fs_dirent_fn *fn,
	       void *ctx)
{
	struct listing listing = {
		.cookie = cookie, .plus = flags & FS_READDIR_PLUS, .fn = fn, .ctx = ctx
	};
	bool any = false;
	int more;

	fs_lock(fs);
	more = fetching(fs, dir_load(fs, dir, &listing.dir)) ?: 1;
	while (more > 0) {
		more = (listing.cookie < COOKIE_NAMES ? list_dots : list_name)(fs, &listing);
		any |= more > 0;
	}
	fs_unlock(fs);
	return any ? 0 : more;
}
