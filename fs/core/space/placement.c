/* Where a file's next blocks go. A file that keeps being written gets windows of free space, each
 * three times all that it has had, so that files written side by side do not interleave. */
#include "fs/core/space/placement.h"

#define SMALL_FILE_BLOCKS 64
#define LARGE_RUN_BLOCKS 256
#define MAX_WINDOW_BLOCKS (GROUP_BLOCKS / 2)

static struct placement *find(struct fs *fs, uint64_t ino)
{
	for (struct placement *placement = fs->placements;
	     placement < fs->placements + MAX_PLACEMENTS; placement++)
		if (placement->ino == ino)
			return placement;
	return NULL;
}

static void drop_window(struct fs *fs, struct placement *placement)
{
	if (placement->window.nblocks)
		space_unclaim(&fs->space, placement->window);
	fs->nwindow_blocks -= placement->window.nblocks;
	placement->window.nblocks = 0;
}

void placement_drop_windows(struct fs *fs)
{
	for (size_t i = 0; i < MAX_PLACEMENTS; i++)
		drop_window(fs, &fs->placements[i]);
}

void placement_end(struct fs *fs, uint64_t ino)
{
	struct placement *placement = find(fs, ino);

	if (!placement)
		return;
	drop_window(fs, placement);
	*placement = (struct placement){ 0 };
}

static struct placement *recycle_oldest(struct fs *fs)
{
	struct placement *oldest = fs->placements;

	for (size_t i = 1; i < MAX_PLACEMENTS; i++)
		if (fs->placements[i].last_used < oldest->last_used)
			oldest = &fs->placements[i];
	drop_window(fs, oldest);
	return oldest;
}

/* The block that would make `file_block` adjacent to the one before it, or 0. */
static uint64_t find_goal(struct fs *fs, uint64_t ino, uint64_t file_block)
{
	struct extent before;

	if (!file_block || extent_next(fs, ino, file_block - 1, file_block, &before))
		return 0;
	return before.block + 1;
}

/* Returns 1, or an error. */
static int claim_anywhere(struct fs *fs, uint64_t want, struct run *out)
{
	enum space_kind kind = want < LARGE_RUN_BLOCKS ? SPACE_SMALL : SPACE_LARGE;

	return space_claim(&fs->space, kind, want, out) ?: 1;
}

static int refill(struct fs *fs, struct placement *placement, uint64_t need, uint64_t room)
{
	uint64_t ahead = MIN(MIN(3 * placement->ntaken, MAX_WINDOW_BLOCKS), room / 8);
	uint64_t want = MAX(need, ahead);
	int found = space_claim_at(&fs->space, placement->window.block, want, &placement->window);

	if (!found)
		found = claim_anywhere(fs, want, &placement->window);
	if (found < 0)
		return found;
	fs->nwindow_blocks += placement->window.nblocks;
	return 0;
}

/* Gives `piece` the start of `run`, and leaves the rest there. */
static void take(struct run *run, struct extent *piece)
{
	piece->block = run->block;
	piece->nblocks = MIN(piece->nblocks, run->nblocks);
	piece->unwritten = false;
	run->block += piece->nblocks;
	run->nblocks -= piece->nblocks;
}

/* Small files are packed with no window, until another file gets in the way. Returns 1 if so. */
static int claim_packed(struct fs *fs, uint64_t goal, uint64_t need, struct extent *piece)
{
	struct run run;
	int found = goal ? space_claim_at(&fs->space, goal, need, &run)
			 : claim_anywhere(fs, need, &run);

	if (found <= 0)
		return found;
	take(&run, piece);
	if (run.nblocks)
		space_unclaim(&fs->space, run);
	return 1;
}

int placement_claim(const struct file_op *op, const struct inode *inode, enum txn_kind kind,
		    struct extent *piece)
{
	struct fs *fs = op->fs;
	struct placement *placement = find(fs, op->ino);
	uint64_t room = txn_data_room(fs, kind);
	uint64_t need = MIN(kind == TXN_GROW ? op->end - piece->file_block : piece->nblocks, room);
	int err = 0;

	if (!placement) {
		uint64_t goal = find_goal(fs, op->ino, piece->file_block);

		if (piece->file_block + need <= SMALL_FILE_BLOCKS)
			err = claim_packed(fs, goal, need, piece);
		if (err)
			return txn_check(fs, MIN(err, 0));
		placement = recycle_oldest(fs);
		*placement = (struct placement){
			.ino = op->ino,
			.ntaken = piece->block ? 0 : inode->disk.nblocks,
			.window = { goal, 0 },
		};
	}
	placement->last_used = ++fs->placement_clock;
	if (!placement->window.nblocks)
		err = refill(fs, placement, need, room);
	if (err)
		return txn_check(fs, err);
	take(&placement->window, piece);
	placement->ntaken += piece->nblocks;
	fs->nwindow_blocks -= piece->nblocks;
	return 0;
}
