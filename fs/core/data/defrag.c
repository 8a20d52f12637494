/* Chooses where a fragmented file's blocks go.
 *
 * The file is taken a section at a time: short extents with no hole between them. An overwrite
 * leaves a gap in the old extent, so the cheapest cure is to move each stray back into its gap,
 * which also needs next to no free space. Where gaps have been taken, the section is copied to one
 * free run. Where there is no such run, it gets what can be had of either. An extent moves whole or
 * not at all, so their number does not rise. */
#include "fs/core/data/defrag.h"

#include <stdlib.h>

#include "fs/core/commit.h"
#include "fs/core/data/move.h"
#include "fs/core/space/backing.h"
#include "fs/core/space/placement.h"
#include "fs/core/space/release.h"

#define LONG_BLOCKS (128 * MIB / BLOCK_BYTES) /* such an extent stays where it is */
#define SECTION_BLOCKS (GROUP_BLOCKS / 2)
#define STEP_LOOKUPS 4096 /* after these, a step begins nothing new */

struct job {
	struct fs *fs;
	uint64_t ino;
	struct defrag *pass;
	uint64_t nlookups;
	bool settled;
};

struct section {
	uint64_t first, end;
	uint64_t nextents;
	struct extent anchor; /* the longest of its extents and their two neighbours */
};

static uint64_t shift_of(const struct extent *extent)
{
	return extent->block - extent->file_block;
}

/* May wait. As extent_next(). */
static int look_up(struct job *job, uint64_t first, uint64_t end, struct extent *out)
{
	fs_give_way(job->fs, ++job->nlookups);
	return fetching(job->fs, extent_next(job->fs, job->ino, first, end, out));
}

/* May wait. An extent's key is its last block, so this finds the whole of the one before. */
static void anchor_on_previous(struct job *job, struct section *section)
{
	struct key key = { job->ino, ITEM_EXTENT, section->first - 1 };
	struct item item;

	if (section->first && !fetching(job->fs, btree_seek(&job->fs->tree, key, &item)) &&
	    !key_compare(item.key, key) && !extent_from_item(&item).unwritten)
		section->anchor = extent_from_item(&item);
}

/* May wait. Finds the next section, of one extent or else at most `max_blocks`; or -ENOENT. It has
 * no extents if the next is long or unwritten. */
static int survey(struct job *job, uint64_t max_blocks, struct section *section)
{
	struct extent extent;
	int err = look_up(job, job->pass->at, job->pass->end, &extent);

	if (err)
		return err;
	*section = (struct section){ .first = extent.file_block, .end = extent_end(&extent) };
	if (extent.unwritten || extent.nblocks >= LONG_BLOCKS)
		return 0;
	anchor_on_previous(job, section);
	do {
		if (extent.nblocks > section->anchor.nblocks)
			section->anchor = extent;
		if (section->nextents && (extent.nblocks >= LONG_BLOCKS ||
					  extent_end(&extent) - section->first > max_blocks))
			break;
		section->end = extent_end(&extent);
		section->nextents++;
		err = look_up(job, section->end, job->pass->end, &extent);
	} while (!err && !extent.unwritten && extent.file_block == section->end);
	return err == -ENOENT ? 0 : err;
}

static bool can_move(struct job *job, const struct extent *extent, uint64_t shift)
{
	return extent_has_data(extent) && shift_of(extent) != shift &&
	       space_is_free(&job->fs->space,
			     (struct run){ extent->file_block + shift, extent->nblocks });
}

/* Of the extents that are out of line with a section's anchor, those that have a gap to go to. */
struct strays {
	uint64_t count;
	uint64_t nmovable;
};

/* May wait. */
static struct strays count_strays(struct job *job, const struct section *section)
{
	uint64_t shift = shift_of(&section->anchor);
	struct strays strays = { 0 };
	struct extent extent;

	for (uint64_t at = section->first; !look_up(job, at, section->end, &extent);
	     at = extent_end(&extent)) {
		strays.count += shift_of(&extent) != shift;
		strays.nmovable += can_move(job, &extent, shift);
	}
	return strays;
}

static uint64_t free_blocks(struct fs *fs)
{
	return txn_data_room(fs, TXN_GROW) + fs->nwindow_blocks;
}

/* May wait. Once in a step, frees the blocks that only await a commit or a discard. Returns 1 if
 * it has, and whatever was short of space should look again. */
static int settle(struct job *job)
{
	struct fs *fs = job->fs;
	int err;

	if (job->settled || !(fs->space.data->npending || fs->nwindow_blocks || fs->unpinned))
		return 0;
	job->settled = true;
	/* The second look must be in this step: beside a writer, the next would only settle again.
	 */
	job->nlookups = 0;
	placement_drop_windows(fs);
	err = commit_all(fs);
	release_unpinned(fs);
	for (size_t left = fs->discards.count; left && fs->discards.count && release_work(fs);)
		left--;
	if (fs->ndiscarding)
		pthread_cond_wait(&fs->progress, &fs->lock);
	return err ?: 1;
}

static void follow(struct defrag *pass, const struct section *section, uint64_t shift)
{
	pass->at = section->first;
	pass->plan_end = section->end;
	pass->shift = shift;
}

/* Plans a copy to one free run and returns its length, or returns that of the longest there is. */
static int64_t plan_copy(struct job *job, const struct section *section)
{
	uint64_t want = section->end - section->first;
	struct run run;
	int err = space_claim_fresh(&job->fs->space, SPACE_LARGE, want, &run);

	if (err)
		return err == -ENOSPC ? 0 : err;
	if (run.nblocks < want) {
		space_unclaim(&job->fs->space, run);
	} else {
		placement_set_aside(job->fs, job->ino, run);
		follow(job->pass, section, run.block - section->first);
	}
	return (int64_t)run.nblocks;
}

/* May wait. Makes a plan for the next section, or passes it over, or narrows the next survey. */
static int plan(struct job *job)
{
	struct defrag *pass = job->pass;
	bool cramped = pass->at < pass->cramped_end;
	struct strays strays = { 0 };
	struct section section;
	int64_t reach;
	int err =
		survey(job, cramped ? MIN(pass->reach, SECTION_BLOCKS) : SECTION_BLOCKS, &section);

	if (err == -ENOENT)
		pass->at = pass->end;
	if (err)
		return err == -ENOENT ? 0 : err;
	if (section.nextents && !cramped)
		strays = count_strays(job, &section);
	if (strays.count && strays.nmovable == strays.count) {
		follow(pass, &section, shift_of(&section.anchor));
		return 0;
	}
	if (section.nextents < 2) {
		pass->at = section.end;
		return 0;
	}
	reach = plan_copy(job, &section);
	if (reach < 0 || pass->at < pass->plan_end)
		return (int)MIN(reach, 0);
	err = settle(job);
	if (!err && strays.nmovable) {
		follow(pass, &section, shift_of(&section.anchor));
	} else if (!err) {
		pass->cramped_end = MAX(pass->cramped_end, section.end);
		pass->reach = (uint64_t)reach;
	}
	return MIN(err, 0);
}

/* Claims the start of the extent's new place, and cuts the extent to that. */
static int add_piece(struct job *job, struct extent *extent, uint64_t max_blocks, struct move *move)
{
	struct space *space = &job->fs->space;
	struct run run;
	int found = space_claim_at(space, extent->file_block + job->pass->shift, max_blocks, &run);

	if (found <= 0)
		return found;
	if (backing_take(job->fs, run, 0) < run.nblocks) {
		release_claim(job->fs, run);
		return -ENOSPC;
	}
	extent->nblocks = run.nblocks;
	move->pieces[move->npieces].from = *extent;
	move->pieces[move->npieces++].to = run.block;
	move->nblocks += run.nblocks;
	return 0;
}

/* May wait. Lists what can move within the locked range, and advances the pass over it. Between
 * steps, the rest of the plan's run is set aside, or the next writer would take it. */
static int gather(struct job *job, const struct file_op *op, struct move *move)
{
	struct defrag *pass = job->pass;
	struct fs *fs = job->fs;
	uint64_t max_blocks;
	struct extent extent;
	struct run rest;
	int err = 0;

	placement_set_aside(fs, job->ino, (struct run){ 0 });
	max_blocks = MIN(txn_data_room(fs, TXN_GROW) / 4 + 1, MOVE_BLOCKS);
	while (!err && pass->at < op->end && move->npieces < MOVE_PIECES &&
	       move->nblocks < max_blocks) {
		err = fetching(fs, extent_next(fs, job->ino, pass->at, pass->plan_end, &extent));
		if (!err && extent.file_block < op->end && can_move(job, &extent, pass->shift))
			err = add_piece(job, &extent,
					MIN(MIN(extent_end(&extent), op->end) - extent.file_block,
					    max_blocks - move->nblocks),
					move);
		if (!err)
			pass->at = extent.file_block < op->end ? extent_end(&extent)
							       : extent.file_block;
		job->nlookups++;
	}
	if (err == -ENOENT)
		pass->at = pass->plan_end;
	if (!err && pass->at < pass->plan_end &&
	    space_claim_at(&fs->space, pass->at + pass->shift, pass->plan_end - pass->at, &rest) >
		    0)
		placement_set_aside(fs, job->ino, rest);
	return err == -ENOENT ? 0 : err;
}

/* May wait. Carries out the next part of the plan. */
static int advance(struct job *job, struct move *move)
{
	struct defrag *pass = job->pass;
	struct fs *fs = job->fs;
	struct file_op op;
	int err = free_blocks(fs) < pass->nkept_free ? MIN(settle(job), 0) : 0;

	if (!err && free_blocks(fs) < pass->nkept_free)
		err = -ENOSPC;
	err = err
		      ?: file_begin(fs, job->ino, pass->at,
				    MIN(pass->plan_end, pass->at + MOVE_BLOCKS), &op);
	if (err)
		return err;
	err = txn_begin(fs, TXN_GROW, 1) ?: gather(job, &op, move);
	if (move->npieces)
		err = move_run(&op, move) ?: err;
	file_end(&op);
	pass->nmoved += move->nmoved;
	pass->ndamaged += move->ndamaged;
	return err;
}

static int step(struct job *job, struct move *move)
{
	struct defrag *pass = job->pass;
	struct fs *fs = job->fs;
	struct inode inode;
	int err = fetching(fs, inode_load_file(fs, job->ino, &inode));

	if (err || fs->options.read_only || fs->failed)
		return err ?: -EROFS;
	if (!pass->end) {
		pass->end = UINT64_MAX;
		pass->nkept_free = free_blocks(fs) / 2;
	}
	pass->end = MIN(pass->end, div_round_up(inode.disk.size_bytes, BLOCK_BYTES));
	pass->plan_end = MIN(pass->plan_end, pass->end);
	while (!err && pass->at < pass->end && !move->npieces) {
		if (pass->at < pass->plan_end)
			err = advance(job, move);
		else
			err = plan(job);
		if (job->nlookups >= STEP_LOOKUPS)
			break;
	}
	if (err || pass->at >= pass->plan_end)
		placement_set_aside(fs, job->ino, (struct run){ 0 });
	return err ?: pass->at < pass->end;
}

int defrag_step(struct fs *fs, uint64_t ino, struct defrag *pass)
{
	struct job job = { .fs = fs, .ino = ino, .pass = pass };
	struct move *move = calloc(1, sizeof(*move));
	int result;

	if (!move)
		return -ENOMEM;
	fs_lock(fs);
	result = step(&job, move);
	fs_unlock(fs);
	free(move);
	return result;
}
