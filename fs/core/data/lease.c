/* Read leases. Each is a pin that lasts. */
#include "fs/core/data/lease.h"

#include <stdlib.h>

#include "fs/core/data/file_op.h"
#include "fs/core/names/acl.h"
#include "fs/core/names/dir.h"
#include "fs/core/space/release.h"
#include "fs/core/tree/fetch.h"

#define GROWTH_EXTENTS 64 /* that a lease may add on each side of its wish */

struct extent_list {
	struct lease_extent *extents;
	size_t count, capacity;
};

struct held_lease {
	struct lease lease;
	struct pin pin;
	struct extent_list list;
};

/* A walk of one file's extents, which lets others have the lock now and then. */
struct walk {
	struct fs *fs;
	struct inode inode;
	struct live *live;
	uint64_t nchanges; /* the file's, when it began */
	bool frozen;       /* so only blocks past the end can go */
	uint64_t nlookups;
};

static int add_extent(struct extent_list *list, struct lease_extent extent)
{
	struct lease_extent *last = list->count ? &list->extents[list->count - 1] : NULL, *extents;

	if (last && last->file_block + last->nblocks == extent.file_block &&
	    last->block + last->nblocks == extent.block) {
		last->nblocks += extent.nblocks;
		return 0;
	}
	extents = array_grow(list->extents, list->count, &list->capacity, sizeof(*extents));
	if (!extents)
		return -ENOMEM;
	list->extents = extents;
	extents[list->count++] = extent;
	return 0;
}

static bool is_overtaken(const struct walk *walk)
{
	return !walk->frozen && walk->live->nchanges != walk->nchanges;
}

/* May wait. Adds the extents from *at up to `end`, or `most` of them, and moves *at past those. */
static int scan(struct walk *walk, struct extent_list *list, uint64_t *at, uint64_t end,
		uint64_t most)
{
	struct fs *fs = walk->fs;

	for (; most && *at < end && !is_overtaken(walk); most--) {
		struct extent extent;
		int err = fetching(fs, extent_next(fs, walk->inode.ino, *at, end, &extent));

		if (err == -ENOENT) {
			*at = end;
			break;
		}
		if (!err && !extent.unwritten)
			err = add_extent(list, extent_run(&extent));
		if (err)
			return err;
		*at = extent_end(&extent);
		fs_give_way(fs, ++walk->nlookups);
	}
	return 0;
}

/* May wait. The tree can only be walked forwards. So this tries from `from`, and if that is too
 * far, from as near as the extents there suggest. A failure only leaves the lease as it was. */
static void grow_backwards(struct walk *walk, struct held_lease *held, uint64_t from)
{
	uint64_t first = held->lease.first_block, at = from;
	struct extent_list list = { 0 };
	int err = scan(walk, &list, &at, first, GROWTH_EXTENTS);

	if (!err && at < first) {
		at = from = first - (at - from) * 3 / 4;
		list.count = 0;
		err = scan(walk, &list, &at, first, GROWTH_EXTENTS);
	}
	for (size_t i = 0; i < held->list.count && !err && at == first; i++)
		err = add_extent(&list, held->list.extents[i]);
	if (err || at < first) {
		free(list.extents);
		return;
	}
	free(held->list.extents);
	held->list = list;
	held->lease.first_block = from;
}

static uint64_t end_block_of(const struct lease_wish *wish)
{
	return div_round_up(wish->off_bytes + MIN(wish->len_bytes, ~wish->off_bytes), BLOCK_BYTES);
}

/* May wait. It grows back no further than `floor`. */
static int snapshot(struct walk *walk, const struct lease_wish *wish, uint64_t floor,
		    struct held_lease *held)
{
	uint64_t nblocks = div_round_up(walk->inode.disk.size_bytes, BLOCK_BYTES);
	uint64_t from = MAX(wish->from_bytes / BLOCK_BYTES, floor);
	uint64_t at = wish->off_bytes < walk->inode.disk.size_bytes ? wish->off_bytes / BLOCK_BYTES
								    : nblocks;
	bool grows = wish->from_bytes < wish->to_bytes;
	int err;

	if (grows) /* a wish past the end may start within the last block */
		at = MIN(wish->off_bytes / BLOCK_BYTES, nblocks);
	held->lease =
		(struct lease){ walk->inode.ino, walk->inode.disk.size_bytes, .first_block = at };
	err = scan(walk, &held->list, &at, MIN(end_block_of(wish), nblocks), UINT64_MAX);
	if (!err && grows) {
		scan(walk, &held->list, &at, MIN(wish->to_bytes / BLOCK_BYTES, nblocks),
		     GROWTH_EXTENTS);
		if (from < held->lease.first_block)
			grow_backwards(walk, held, from);
	}
	held->lease.end_block = at < nblocks ? at : UINT64_MAX;
	held->lease.extents = held->pin.extents = held->list.extents;
	held->lease.nextents = held->pin.nextents = held->list.count;
	held->pin.range =
		(struct interval){ .first = held->lease.first_block, .end = held->lease.end_block };
	return err;
}

static struct held_lease *held_of(struct lease *lease)
{
	return container_of(lease, struct held_lease, lease);
}

static void free_lease(struct lease *lease)
{
	free(held_of(lease)->list.extents);
	free(held_of(lease));
}

static void drop_wishes(struct fs *fs, struct lease_wish *wishes, size_t count)
{
	for (struct lease_wish *wish = wishes; wish < wishes + count; wish++) {
		if (wish->lease && held_of(wish->lease)->pin.live)
			pin_drop(fs, &held_of(wish->lease)->pin);
		if (wish->lease)
			free_lease(wish->lease);
		wish->lease = NULL;
	}
}

static bool covers(const struct lease *lease, const struct lease_wish *wish)
{
	return wish->len_bytes && lease->first_block <= wish->off_bytes / BLOCK_BYTES &&
	       end_block_of(wish) <= lease->end_block;
}

/* May wait. Makes each wish's lease, but pins nothing. The inode has just been loaded. */
static int walk_wishes(struct walk *walk, struct lease_wish *wishes, size_t count,
		       uint64_t most_extents)
{
	const struct lease none = { 0 }, *last = &none;
	uint64_t ino = walk->inode.ino, nextents = 0;
	int err = 0;

	walk->nchanges = walk->live->nchanges;
	for (struct lease_wish *wish = wishes; wish < wishes + count && !err && !is_overtaken(walk);
	     wish++) {
		bool follows = last->end_block <= wish->off_bytes / BLOCK_BYTES;
		struct held_lease *held;

		if (covers(last, wish))
			continue;
		if (nextents > most_extents)
			return -EMFILE;
		held = malloc(sizeof(*held));
		if (!held)
			return -ENOMEM;
		*held = (struct held_lease){
			.lease = { .ino = ino, .size_bytes = walk->inode.disk.size_bytes },
			.pin = { .range.end = UINT64_MAX, .stale = wish->stale, .ctx = wish->ctx },
		};
		if (wish->len_bytes)
			err = snapshot(walk, wish, follows ? last->end_block : 0, held);
		last = wish->lease = &held->lease;
		nextents += last->nextents;
	}
	return err;
}

/* May wait. Writers are kept out only once one has spoilt a walk. */
static int walk_one_version(struct walk *walk, struct lease_wish *wishes, size_t count,
			    uint64_t most_extents)
{
	int err = walk_wishes(walk, wishes, count, most_extents);
	struct file_op op;

	if (!is_overtaken(walk))
		return err;
	drop_wishes(walk->fs, wishes, count);
	err = file_freeze(walk->fs, walk->inode.ino, &op);
	if (err)
		return err;
	walk->frozen = true;
	err = fetching(walk->fs, inode_load_file(walk->fs, op.ino, &walk->inode));
	err = err ?: walk_wishes(walk, wishes, count, most_extents);
	file_end(&op);
	return err;
}

/* May wait. The pins come before the drain, so a busy writer can't keep it waiting. */
static int take(struct fs *fs, uint64_t ino, struct lease_wish *wishes, size_t count,
		uint64_t most_extents)
{
	struct walk walk = { .fs = fs, .inode.ino = ino };
	int err = fetching(fs, inode_load_file(fs, ino, &walk.inode))
			  ?: live_take(fs, ino, &walk.live);
	bool has_blocks = false;

	if (err)
		return err;
	err = walk_one_version(&walk, wishes, count, most_extents);
	for (size_t i = 0; i < count && !err; i++) {
		if (!wishes[i].lease)
			continue;
		err = pin_take(fs, ino, &held_of(wishes[i].lease)->pin);
		has_blocks |= wishes[i].lease->nextents != 0;
	}
	if (!err && has_blocks && walk.inode.disk.generation > fs->vol.record->generation)
		err = write_buffer_drain(fs, write_buffer_freeze(&fs->write_buffer));
	if (err)
		drop_wishes(fs, wishes, count);
	live_drop(fs, walk.live);
	return err;
}

int lease_take_many(struct fs *fs, uint64_t ino, struct lease_wish *wishes, size_t count,
		    uint64_t most_extents)
{
	int err;

	for (size_t i = 0; i < count; i++)
		wishes[i].lease = NULL;
	fs_lock(fs);
	err = take(fs, ino, wishes, count, most_extents);
	fs_unlock(fs);
	return err;
}

int lease_take(struct fs *fs, uint64_t ino, uint64_t off_bytes, uint64_t len_bytes,
	       lease_stale_fn *stale, void *ctx, struct lease **out)
{
	struct lease_wish wish = { off_bytes, len_bytes, .stale = stale, .ctx = ctx };
	int err = lease_take_many(fs, ino, &wish, 1, 0);

	if (!err)
		*out = wish.lease;
	return err;
}

/* `bits` are the owner's. */
static int check_plain(struct fs *fs, const struct inode *inode, uint32_t uid, mode_t bits)
{
	struct item acl;
	int err;

	if (inode->disk.uid == uid)
		return inode->disk.mode & bits ? 0 : -EACCES;
	if (!(inode->disk.mode & bits >> 3) || !(inode->disk.mode & bits >> 6))
		return -EACCES;
	err = name_find(fs, inode->ino, ITEM_XATTR, ACL_ACCESS_NAME, &acl);
	return err == -ENOENT ? 0 : err ?: -EACCES;
}

static int find_plain(struct fs *fs, uint64_t dir_ino, const char *name, uint32_t uid,
		      struct entry *entry)
{
	struct inode dir;
	int err = dir_load(fs, dir_ino, &dir) ?: check_plain(fs, &dir, uid, S_IXUSR);

	err = err ?: dir_find(fs, &dir, name, entry);
	if (err || !entry->exists)
		return err ?: -ENOENT;
	return S_ISREG(entry->inode.disk.mode) ? check_plain(fs, &entry->inode, uid, S_IRUSR)
					       : -EACCES;
}

int lease_find(struct fs *fs, uint64_t dir, const char *name, uint32_t uid, struct lease **out,
	       bool *referenced)
{
	struct lease_wish wish = { 0 };
	struct entry entry;
	int err;

	fs_lock(fs);
	err = fetching(fs, find_plain(fs, dir, name, uid, &entry));
	*referenced = !err && hold_count_references(fs, entry.inode.ino);
	err = err ?: take(fs, entry.inode.ino, &wish, 1, 0);
	fs_unlock(fs);
	*out = wish.lease;
	return err;
}

void lease_put(struct fs *fs, struct lease *lease)
{
	fs_lock(fs);
	pin_drop(fs, &held_of(lease)->pin);
	fs_unlock(fs);
	free_lease(lease);
}
