/* Admitting a step: making sure of its space and memory before it changes anything. */
#include <string.h>

#include "fs/core/commit.h"
#include "fs/core/names/orphan.h"
#include "fs/core/space/backing.h"
#include "fs/core/space/placement.h"
#include "fs/core/space/release.h"
#include "fs/core/txn.h"

#define STEP_LEAVES 6 /* the most that one step changes: a rename's two names and four inodes */
#define STEPS_PER_TURN 1024 /* so that a call with a million steps lets others in */
#define MIN_RESERVE_BLOCKS 512
#define MAX_RESERVE_BLOCKS 16384
#define DATA_RESERVE_BLOCKS 16 /* for the copy of a last block, when the metadata is elsewhere */
#define INODE_COST_BYTES 256   /* an estimate, with its name, for statfs */

#define EXTRA_SPARE_BLOCKS 128 /* so that few steps have to add any */

#define LEAF_EXTENTS 32 /* the fewest in a leaf, with a margin for the nodes above it */
#define JUMP_NODES 3    /* a leaf, its sibling and its parent */

/* What a step takes beyond the usual. */
struct need {
	enum txn_kind kind;
	uint64_t ndata;
	uint64_t nmeta;
};

/* The free blocks that there must be where the nodes go, before a step of this kind. */
static uint64_t meta_floor(const struct fs *fs, enum txn_kind kind)
{
	uint64_t step = STEP_LEAVES * btree_path_blocks(&fs->tree);
	uint64_t reserve = MIN(fs->space.meta->nusable / 256, MAX_RESERVE_BLOCKS);

	if (kind == TXN_GROW)
		return MAX(MAX(reserve, MIN_RESERVE_BLOCKS), 3 * step);
	if (kind == TXN_PUNCH)
		return step + step / 2;
	return kind == TXN_ADJUST ? 2 * step : step;
}

static uint64_t data_floor(const struct fs *fs, enum txn_kind kind)
{
	if (fs->space.meta == fs->space.data)
		return meta_floor(fs, kind);
	if (kind == TXN_GROW)
		return DATA_RESERVE_BLOCKS;
	if (kind == TXN_PUNCH)
		return DATA_RESERVE_BLOCKS / 4;
	return kind == TXN_ADJUST ? DATA_RESERVE_BLOCKS / 2 : 0;
}

static uint64_t above(uint64_t nblocks, uint64_t floor)
{
	return nblocks - MIN(nblocks, floor);
}

uint64_t txn_data_room(struct fs *fs, enum txn_kind kind)
{
	return above(fs->space.data->nfree, data_floor(fs, kind));
}

/* The part of a zone's floor that an image must have taken from its host. */
static uint64_t spare_floor(const struct fs *fs, const struct zone *zone, enum txn_kind kind)
{
	if (zone != fs->space.meta)
		return data_floor(fs, kind);
	return MIN(meta_floor(fs, kind), 3 * STEP_LEAVES * btree_path_blocks(&fs->tree));
}

uint64_t txn_spare_room(struct fs *fs, enum txn_kind kind)
{
	return above(fs->space.data->nspare, spare_floor(fs, fs->space.data, kind));
}

static uint64_t spares_for(const struct fs *fs, const struct zone *zone, struct need need)
{
	bool for_data = zone == fs->space.data && need.ndata;

	if (zone != fs->space.meta)
		return for_data ? spare_floor(fs, zone, need.kind) + 1 : 0;
	return spare_floor(fs, zone, need.kind) + need.nmeta + for_data;
}

static bool has_spares(const struct fs *fs, struct need need)
{
	const struct zone *meta = fs->space.meta, *data = fs->space.data;

	return !backing_is_needed(fs) || (meta->nspare >= spares_for(fs, meta, need) &&
					  data->nspare >= spares_for(fs, data, need));
}

static int add_spares(struct fs *fs, struct need need)
{
	struct zone *meta = fs->space.meta, *data = fs->space.data;
	const struct need most = { TXN_GROW, 1, need.nmeta };
	int err = backing_add_spares(fs, meta, spares_for(fs, meta, most) + EXTRA_SPARE_BLOCKS);

	return txn_check(fs, err ?: backing_add_spares(fs, data, spares_for(fs, data, most)));
}

static bool fits(const struct fs *fs, struct need need, bool with_pending)
{
	const struct zone *meta = fs->space.meta, *data = fs->space.data;

	return meta->nfree + with_pending * meta->npending >=
		       meta_floor(fs, need.kind) + need.nmeta &&
	       above(data->nfree + with_pending * data->npending, data_floor(fs, need.kind)) >=
		       need.ndata;
}

/* What can't be evicted must leave room for the other caches' shares. And the mount after a crash
 * must be able to skip every inode number that has been given out. */
static bool too_dirty(const struct fs *fs)
{
	return commit_held_bytes(fs) > fs->vol.budget.limit_bytes / 8 * 5 ||
	       fs->next_ino >= fs->vol.record->next_ino + INODE_LEAD;
}

static bool is_ready(const struct fs *fs, struct need need)
{
	return !fs->options.read_only && !fs->failed && !fs->wide_ino && !too_dirty(fs) &&
	       fits(fs, need, false) && has_spares(fs, need);
}

bool txn_ready(struct fs *fs, enum txn_kind kind, uint64_t ndata)
{
	return is_ready(fs, (struct need){ kind, ndata, 0 });
}

/* The last reference to a file that was just removed may be on its way. */
static int await_forget(struct fs *fs, uint64_t *deadline_ns)
{
	struct timespec due;

	if (!*deadline_ns)
		*deadline_ns = now_ns() + fs->options.forget_wait_ms * NS_PER_MS;
	if (!fs->nunlinked || now_ns() >= *deadline_ns)
		return -ENOSPC;
	due = timespec_from_ns(*deadline_ns);
	pthread_cond_clockwait(&fs->progress, &fs->lock, CLOCK_MONOTONIC, &due);
	return 0;
}

/* Does the cheapest thing that could free blocks. -ENOSPC when nothing can. */
static int find_space(struct fs *fs, struct need need, uint64_t *deadline_ns)
{
	bool has_pending = fs->space.meta->npending || fs->space.data->npending;

	if (fits(fs, need, false)) {
		int err = add_spares(fs, need);

		if (err || has_spares(fs, need))
			return err;
	}
	if (fs->nwindow_blocks) {
		placement_drop_windows(fs);
	} else if (release_work(fs)) {
		return 0;
	} else if (fs->ndiscarding) {
		pthread_cond_wait(&fs->progress, &fs->lock);
	} else if (has_pending && fits(fs, need, true)) {
		return commit_any(fs);
	} else if (need.kind == TXN_SHRINK) {
		return -ENOSPC;
	} else if (fs->orphan_cursor) {
		orphan_work(fs);
	} else {
		return await_forget(fs, deadline_ns);
	}
	return 0;
}

static int begin(struct fs *fs, struct need need)
{
	uint64_t deadline_ns = 0;
	int err = 0;

	if (++fs->nsteps % STEPS_PER_TURN == 0)
		fs_yield(fs);
	while (!err && !is_ready(fs, need)) {
		if (fs->options.read_only || fs->failed)
			return -EROFS;
		if (fs->wide_ino)
			fs_await_wide_step(fs);
		else
			err = too_dirty(fs) ? commit_any(fs) : find_space(fs, need, &deadline_ns);
	}
	return err;
}

int txn_begin(struct fs *fs, enum txn_kind kind, uint64_t ndata)
{
	return begin(fs, (struct need){ kind, ndata, 0 });
}

int txn_begin_wide(struct fs *fs, uint64_t nitems, uint64_t njumps)
{
	uint64_t nnodes = nitems / LEAF_EXTENTS + njumps * JUMP_NODES;

	return begin(fs, (struct need){ TXN_ADJUST, 0, nnodes * NODE_BLOCKS });
}

int txn_give_way(struct fs *fs, struct inode *inode, uint64_t nchanges)
{
	int err;

	if (nchanges % FS_LOOKUPS_PER_TURN || !fs->nwaiting)
		return 0;
	err = inode_store(fs, inode); /* a scrub goes by its generation, and does not wait */
	if (err)
		return err;
	fs->wide_ino = inode->ino;
	fs_give_way(fs, nchanges);
	return 0;
}

void txn_end_wide(struct fs *fs)
{
	if (fs->wide_ino)
		pthread_cond_broadcast(&fs->progress);
	fs->wide_ino = 0;
}

/* The next mount finds the kept blocks first, and so can delete files even if the host is full. */
void txn_give_back(struct fs *fs)
{
	placement_drop_windows(fs);
	backing_drop_spares(fs, fs->space.meta, spare_floor(fs, fs->space.meta, TXN_SHRINK));
}

int txn_check(struct fs *fs, int err)
{
	if (!err)
		return 0;
	if (!fs->failed)
		volume_log(&fs->vol,
			   "%s: the volume is now read-only (%s), and keeps its last commit; "
			   "unmount it and run fsck.gpunvme",
			   volume_primary(&fs->vol)->name, strerror(-err));
	fs->failed = true;
	return -EIO;
}

int txn_put(struct fs *fs, struct key key, const void *value, size_t len_bytes)
{
	int err = txn_check(fs, btree_put(&fs->tree, key, value, len_bytes));

	commit_schedule(fs);
	return err;
}

int txn_delete(struct fs *fs, struct key key)
{
	int err = txn_check(fs, btree_delete(&fs->tree, key));

	commit_schedule(fs);
	return err;
}

static uint64_t available(const struct fs *fs, const struct zone *zone, uint64_t floor)
{
	uint64_t nwindows = zone == fs->space.data ? fs->nwindow_blocks : 0;

	return above(zone->nfree + zone->npending + nwindows, floor);
}

int fs_statfs(struct fs *fs, struct statvfs *out)
{
	uint64_t nfree, ninodes_free;

	fs_lock(fs);
	release_unpinned(fs);
	nfree = available(fs, fs->space.data, data_floor(fs, TXN_GROW));
	ninodes_free = available(fs, fs->space.meta, meta_floor(fs, TXN_GROW)) *
		       (BLOCK_BYTES / INODE_COST_BYTES);
	*out = (struct statvfs){
		.f_bsize = BLOCK_BYTES,
		.f_frsize = BLOCK_BYTES,
		.f_blocks = above(fs->space.data->nusable, data_floor(fs, TXN_GROW)),
		.f_bfree = nfree,
		.f_bavail = nfree,
		.f_files = fs->ninodes + ninodes_free,
		.f_ffree = ninodes_free,
		.f_favail = ninodes_free,
		.f_flag = fs->options.read_only || fs->failed ? ST_RDONLY : 0,
		.f_namemax = FS_NAME_MAX,
	};
	fs_unlock(fs);
	memcpy(&out->f_fsid, fs->vol.label.uuid, sizeof(out->f_fsid));
	return 0;
}
