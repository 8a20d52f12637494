/* Where a file's next blocks go. A file that keeps being written gets windows of free space, each
 * three times all that it has had, so that files written side by side do not interleave. */
#include "fs/core/space/placement.h"

#include "fs/core/space/backing.h"
#include "fs/core/space/release.h"

#define SMALL_FILE_BLOCKS 64
#define LARGE_RUN_BLOCKS 256
#define MAX_WINDOW_BLOCKS (GROUP_BLOCKS / 2)
#define MAX_AHEAD_BLOCKS (64 * MIB / BLOCK_BYTES)
#define SET_ASIDE (UINT64_C(1) << 63) /* in an entry's `ino`: its window is not for writes */

static struct placement *find(struct fs *fs, uint64_t ino)
{
	for (struct placement *placement = fs->placements;
	     placement < fs->placements + MAX_PLACEMENTS; placement++)
		if (placement->ino == ino)
			return placement;
	return NULL;
}

/* How much of its window an image takes from its host before the file gets there. Each taking waits
 * for the image's writes in flight, so they must be few. */
static uint64_t blocks_ahead(const struct placement *placement)
{
	return MIN(placement->ntaken / 4, MAX_AHEAD_BLOCKS);
}

static void drop_window(struct fs *fs, struct placement *placement)
{
	struct run window = placement->window;
	uint64_t nahead = MIN(blocks_ahead(placement), window.nblocks);

	if (nahead)
		release_claim(fs, (struct run){ window.block, nahead });
	if (nahead < window.nblocks)
		space_unclaim(&fs->space,
			      (struct run){ window.block + nahead, window.nblocks - nahead });
	fs->nwindow_blocks -= placement->window.nblocks;
	placement->window.nblocks = 0;
}

void placement_drop_windows(struct fs *fs)
{
	for (size_t i = 0; i < MAX_PLACEMENTS; i++)
		drop_window(fs, &fs->placements[i]);
}

static void forget(struct fs *fs, uint64_t ino)
{
	struct placement *placement = find(fs, ino);

	if (!placement)
		return;
	drop_window(fs, placement);
	*placement = (struct placement){ 0 };
}

void placement_end(struct fs *fs, uint64_t ino)
{
	forget(fs, ino);
	forget(fs, ino | SET_ASIDE);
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

void placement_set_aside(struct fs *fs, uint64_t ino, struct run run)
{
	forget(fs, ino | SET_ASIDE);
	if (!run.nblocks)
		return;
	*recycle_oldest(fs) = (struct placement){ .ino = ino | SET_ASIDE,
						  .last_used = ++fs->placement_clock,
						  .window = run };
	fs->nwindow_blocks += run.nblocks;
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

/* Gives `piece` the start of `run`, and leaves the rest there. If an image's host has no room for
 * that, the piece gets spare blocks, and the next step finds out whether more can be had. With none
 * to spare, `run` has just come from them. */
static void take(struct fs *fs, enum txn_kind kind, struct run *run, uint64_t nahead,
		 struct extent *piece)
{
	struct run got = { run->block, MIN(piece->nblocks, run->nblocks) };
	uint64_t nbacked = backing_take(fs, got, MIN(nahead, run->nblocks - got.nblocks));

	if (!nbacked && txn_spare_room(fs, kind)) {
		got = space_take_spare(fs->space.data, MIN(got.nblocks, txn_spare_room(fs, kind)));
	} else {
		got.nblocks = nbacked ?: got.nblocks;
		run->block += got.nblocks;
		run->nblocks -= got.nblocks;
	}
	piece->block = got.block;
	piece->nblocks = got.nblocks;
	piece->unwritten = false;
}

/* Small files are packed with no window, until another file gets in the way. Returns 1 if so. */
static int claim_packed(struct fs *fs, enum txn_kind kind, uint64_t goal, uint64_t need,
			struct extent *piece)
{
	struct run run;
	int found = goal ? space_claim_at(&fs->space, goal, need, &run)
			 : claim_anywhere(fs, need, &run);

	if (found <= 0)
		return found;
	take(fs, kind, &run, 0, piece);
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
			err = claim_packed(fs, kind, goal, need, piece);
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
	fs->nwindow_blocks -= placement->window.nblocks;
	take(fs, kind, &placement->window, blocks_ahead(placement), piece);
	fs->nwindow_blocks += placement->window.nblocks;
	placement->ntaken += piece->nblocks;
	return 0;
}
