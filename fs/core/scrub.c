/* Verifying a volume that is in use: its own records, and then the tree in key order, with the data
 * of each extent as it is met. */
#include <stdlib.h>
#include <string.h>

#include "fs/core/commit.h"
#include "fs/core/data/extent.h"
#include "fs/core/data/read.h"
#include "fs/core/tree/fetch.h"

#define STEP_BLOCKS 1024 /* the work of one call; a trip to the device counts for TRIP_BLOCKS */
#define TRIP_BLOCKS 16

enum phase {
	PHASE_START,
	PHASE_HEADERS,
	PHASE_SUMMARY,
	PHASE_GROUPS,
	PHASE_FIRST_LEAF,
	PHASE_LEAVES,
};

/* What fs_scrub.position holds. */
struct position {
	uint64_t phase;
	uint64_t group;
	struct key key;      /* the next to look at */
	struct key leaf_end; /* the keys below it are in leaves that have been verified */
	uint64_t data_ino;   /* its blocks below data_block have been verified */
	uint64_t data_block;
};

_Static_assert(sizeof(struct position) <= sizeof(((struct fs_scrub *)0)->position), "it fits");

/* Each scrub_ function returns 0, or -EIO for damage that it has stepped over. */
struct scrubber {
	struct fs *fs;
	struct fs_scrub *out;
	struct position at;
	void *buf;
	uint64_t nblocks; /* done in this call */
};

static int scrub_headers(struct scrubber *s)
{
	struct fs *fs = s->fs;
	int ndamaged;

	commit_await(fs);
	ndamaged = header_check(&fs->vol, !fs->options.read_only && !fs->failed);
	for (int i = 0; i < ndamaged; i++) /* headers have no block numbers of their own */
		damage_note(&fs->vol.damage, 0, MAX_VOLUME_BLOCKS + (unsigned)i);
	s->at.phase = PHASE_SUMMARY;
	return ndamaged > 0 ? -EIO : ndamaged;
}

/* A read-only mount has no summary until now. A damaged page is reported when its turn comes. */
static int load_summary(struct space *space)
{
	int err = space_load_summary(space);

	if (err)
		return err == -EIO ? 0 : err;
	return space_count_groups(space);
}

/* After a failed commit, the summary in memory is ahead of the one on disk. */
static bool groups_are_done(struct scrubber *s)
{
	commit_await(s->fs);
	return s->at.group >= s->fs->vol.ngroups || s->fs->failed;
}

static int scrub_summary(struct scrubber *s)
{
	struct space *space = &s->fs->space;
	uint64_t page = s->at.group / GROUPS_PER_SUMMARY;

	if (groups_are_done(s)) {
		s->at.phase = PHASE_GROUPS;
		s->at.group = 0;
		return 0;
	}
	if (!space->summary)
		return load_summary(space);
	s->at.group += GROUPS_PER_SUMMARY;
	s->nblocks += TRIP_BLOCKS;
	return space_read_summary(space, page, s->buf);
}

static int scrub_group(struct scrubber *s)
{
	struct space *space = &s->fs->space;
	uint64_t group = s->at.group;

	/* The position is the caller's to keep, so it may be of a mount that had the summary. */
	if (groups_are_done(s) || !space->summary) {
		s->at.phase = PHASE_FIRST_LEAF;
		return 0;
	}
	s->at.group++;
	if (!space->summary[group].bitmap.slot)
		return 0;
	s->nblocks += TRIP_BLOCKS;
	return space_read_bitmap(space, group, s->buf);
}

/* May wait. A node that fails with the lock dropped may only have been replaced meanwhile. */
static int verify_path(struct scrubber *s, bool all, struct key_range *range)
{
	struct btree_visit nodes[MAX_HEIGHT];
	struct btree *tree = &s->fs->tree;
	int count = fetching(s->fs, btree_list_path(tree, s->at.key, all, range, nodes)), err = 0;
	const char *fault;

	if (count <= 0)
		return count;
	fs_unlock(s->fs);
	for (int i = 0; i < count && !err; i++)
		err = node_read_quietly(tree, &nodes[i].pointer, nodes[i].level, s->buf, &fault);
	fs_lock(s->fs);
	return err ? btree_verify(tree, s->at.key, all, range) : 0;
}

static int scrub_leaf(struct scrubber *s)
{
	struct key_range range;
	int err = verify_path(s, s->at.phase == PHASE_FIRST_LEAF, &range);

	s->at.phase = PHASE_LEAVES;
	s->at.leaf_end = range.high;
	s->nblocks += TRIP_BLOCKS;
	if (err == -EIO) {
		s->out->damaged_ino = MAX(s->at.key.ino, FS_ROOT_INO);
		s->at.key = range.high;
	}
	return err;
}

/* The key stays at the extent until a visit finds nothing of it left. */
static int scrub_extent(struct scrubber *s, const struct item *item)
{
	struct extent extent = extent_from_item(item);
	uint64_t first = extent.file_block, nblocks;
	struct inode inode;
	struct run damage;
	int err;

	if (s->at.data_ino == item->key.ino)
		first = MAX(first, s->at.data_block);
	if (extent.unwritten || first >= extent_end(&extent) ||
	    inode_load(s->fs, item->key.ino, &inode))
		return 0;
	s->at.key = item->key;
	nblocks = MIN(extent_end(&extent) - first, STEP_BLOCKS);
	csum_evict(&s->fs->csums,
		   (struct run){ extent.block + first - extent.file_block, nblocks });
	err = read_blocks(s->fs, &inode, first, nblocks, s->buf, &damage);
	if (err == -EIO) {
		nblocks = run_end(damage) - first;
		s->out->damaged_ino = inode.ino;
		s->out->damaged_off_bytes = damage.block * BLOCK_BYTES;
		s->out->damaged_len_bytes = damage.nblocks * BLOCK_BYTES;
	} else if (err) {
		return err;
	}
	s->at.data_ino = inode.ino;
	s->at.data_block = first + nblocks;
	s->out->data_bytes += nblocks * BLOCK_BYTES;
	s->nblocks += TRIP_BLOCKS + nblocks;
	return err;
}

static bool past_end(const struct scrubber *s, struct key key)
{
	return !key_compare(key, KEY_MAX) || (s->out->last_ino && key.ino > s->out->last_ino);
}

static int scrub_item(struct scrubber *s)
{
	struct item item;
	int err = fetching(s->fs, btree_seek(&s->fs->tree, s->at.key, &item));

	if (err == -ENOMEM)
		return err;
	/* An error here is from the next leaf, which is reported when its turn comes. */
	if (err || key_compare(item.key, s->at.leaf_end) >= 0) {
		s->at.key = s->at.leaf_end;
		return 0;
	}
	s->at.key = key_next(item.key);
	if (past_end(s, item.key))
		return 0;
	s->out->ninodes += item.key.type == ITEM_INODE;
	return item.key.type == ITEM_EXTENT ? scrub_extent(s, &item) : 0;
}

static int scrub_next(struct scrubber *s)
{
	if (s->at.phase == PHASE_HEADERS)
		return scrub_headers(s);
	if (s->at.phase == PHASE_SUMMARY)
		return scrub_summary(s);
	if (s->at.phase == PHASE_GROUPS)
		return scrub_group(s);
	s->out->done = past_end(s, s->at.key);
	if (s->out->done)
		return 0;
	return key_compare(s->at.key, s->at.leaf_end) >= 0 ? scrub_leaf(s) : scrub_item(s);
}

int fs_scrub_step(struct fs *fs, struct fs_scrub *scrub)
{
	struct scrubber s = { .fs = fs, .out = scrub };
	int err = 0;

	s.buf = aligned_alloc(BLOCK_BYTES, (size_t)STEP_BLOCKS * BLOCK_BYTES);
	if (!s.buf)
		return -ENOMEM;
	memcpy(&s.at, scrub->position, sizeof(s.at));
	if (s.at.phase == PHASE_START)
		s.at = (struct position){ .phase = scrub->ino ? PHASE_FIRST_LEAF : PHASE_HEADERS,
					  .key.ino = scrub->ino };
	scrub->damaged_ino = scrub->damaged_off_bytes = scrub->damaged_len_bytes = 0;
	while (!err && !scrub->done && s.nblocks < STEP_BLOCKS) {
		fs_lock(fs);
		err = scrub_next(&s);
		fs_unlock(fs);
	}
	memcpy(scrub->position, &s.at, sizeof(s.at));
	scrub->ino = s.at.key.ino;
	scrub->ndamaged += err == -EIO;
	free(s.buf);
	return err == -EIO ? 1 : err;
}
