/* The way from freed to free: past the pins of readers, and through a discard.
 *
 * A freed block is released by whichever comes last: the commit that records its freeing, or the
 * end of the last pin on it. Each looks only at its own blocks. */
#include <stdlib.h>
#include <string.h>

#include "fs/core/space/backing.h"
#include "fs/core/space/release.h"
#include "gpunvme/map.h"

#define MIN_DISCARD_BLOCKS 32 /* shorter runs are mostly nodes, which are soon written again */
#define DISCARD_BATCH 64
#define UNPIN_BATCH 256

/* Freed blocks that one pin keeps. */
struct kept {
	struct interval blocks; /* in fs->kept */
	uint64_t generation;    /* that freed them */
	struct kept *next;      /* of that pin's, and later of fs->unpinned */
};

static void unpin_batch(struct fs *fs);

int pin_take(struct fs *fs, uint64_t ino, struct pin *pin)
{
	int err = live_take(fs, ino, &pin->live);

	if (!err)
		intervals_add(&pin->live->pins, &pin->range);
	return err;
}

void pin_drop(struct fs *fs, struct pin *pin)
{
	intervals_remove(&pin->live->pins, &pin->range);
	if (pin->kept) {
		pin->last_kept->next = fs->unpinned;
		fs->unpinned = pin->kept;
		unpin_batch(fs);
	}
	live_drop(fs, pin->live);
}

struct freeing {
	struct fs *fs;
	struct lease_extent freed;
	int err;
};

static int keep(struct fs *fs, struct pin *pin, struct run run)
{
	struct kept *kept = malloc(sizeof(*kept));

	if (!kept)
		return -ENOMEM;
	*kept = (struct kept){ { .first = run.block, .end = run_end(run) },
			       fs->tree.generation,
			       pin->kept };
	intervals_add(&fs->kept, &kept->blocks);
	pin->last_kept = pin->last_kept ?: kept;
	pin->kept = kept;
	return 0;
}

/* A block keeps its place in the file for as long as it is pinned. */
static void note_freed(struct interval *range, void *ctx)
{
	struct freeing *freeing = ctx;
	const struct lease_extent freed = freeing->freed;
	struct pin *pin = container_of(range, struct pin, range);
	uint64_t end = freed.file_block + freed.nblocks;

	for (uint64_t i = gnv_extent_search(pin->extents, sizeof(freed) / sizeof(uint64_t),
					    pin->nextents, freed.file_block);
	     i < pin->nextents && pin->extents[i].file_block < end; i++) {
		const struct lease_extent *extent = &pin->extents[i];
		uint64_t from = MAX(extent->file_block, freed.file_block);
		struct run run = { extent->block + from - extent->file_block,
				   MIN(extent->file_block + extent->nblocks, end) - from };

		if (extent->block && run.block == freed.block + from - freed.file_block)
			freeing->err = freeing->err ?: keep(freeing->fs, pin, run);
	}
}

int pin_note_freed(struct fs *fs, uint64_t ino, struct lease_extent freed)
{
	struct freeing freeing = { fs, freed, 0 };
	struct live *live = live_find(fs, ino);

	if (!live)
		return 0;
	live->nchanges++;
	intervals_visit(live->pins, freed.file_block, freed.file_block + freed.nblocks, note_freed,
			&freeing);
	return freeing.err;
}

static void note_changed(struct interval *range, void *unused)
{
	struct pin *pin = container_of(range, struct pin, range);

	(void)unused;
	if (pin->stale)
		pin->stale(pin->ctx);
	pin->stale = NULL;
}

void pin_note_changed(struct fs *fs, uint64_t ino, uint64_t first, uint64_t end)
{
	struct live *live = live_find(fs, ino);

	if (!live || first >= end)
		return;
	live->nchanges++;
	intervals_visit(live->pins, first, end, note_changed, NULL);
}

static void make_free(struct fs *fs, struct run run)
{
	space_zone(&fs->space, run.block)->npending -= run.nblocks;
	space_unclaim(&fs->space, run);
}

static void release_loose(struct fs *fs, struct run run)
{
	if (fs->options.no_discard || run.nblocks < MIN_DISCARD_BLOCKS ||
	    run_list_add(&fs->discards, run))
		make_free(fs, run);
}

void release_claim(struct fs *fs, struct run run)
{
	if (!backing_is_needed(fs)) {
		space_unclaim(&fs->space, run);
		return;
	}
	space_zone(&fs->space, run.block)->npending += run.nblocks;
	release_loose(fs, run);
	if (fs->discards.count)
		pthread_cond_signal(&fs->wake);
}

/* Takes the first blocks off `run`: those of one group that are all under pins, or all not. */
static struct run next_part(const struct fs *fs, struct run *run, bool *pinned)
{
	uint64_t end = MIN(run_end(*run), round_up(run->block + 1, GROUP_BLOCKS));
	struct run part = { run->block, 0 };

	*pinned = intervals_cover(fs->kept, run->block, &end);
	part.nblocks = end - run->block;
	*run = (struct run){ end, run->nblocks - part.nblocks };
	return part;
}

void release_runs(struct fs *fs, struct run_list *runs)
{
	run_list_merge(runs);
	for (size_t i = 0; i < runs->count; i++) {
		while (runs->runs[i].nblocks) {
			bool pinned;
			struct run part = next_part(fs, &runs->runs[i], &pinned);

			if (pinned)
				space_zone(&fs->space, part.block)->npending -= part.nblocks;
			else
				release_loose(fs, part);
		}
	}
	run_list_free(runs);
}

/* Adds the blocks to `loose` for which no commit and no other pin is left to wait. */
static void unpin(struct fs *fs, struct kept *kept, struct run_list *loose)
{
	struct run run = { kept->blocks.first, kept->blocks.end - kept->blocks.first };

	intervals_remove(&fs->kept, &kept->blocks);
	while (run.nblocks && kept->generation <= fs->vol.record->generation) {
		bool pinned;
		struct run part = next_part(fs, &run, &pinned);

		if (pinned)
			continue;
		space_zone(&fs->space, part.block)->npending += part.nblocks;
		if (run_list_add(loose, part))
			release_loose(fs, part);
	}
	free(kept);
}

/* A pin may have kept millions of runs, so the worker does the rest. */
static void unpin_batch(struct fs *fs)
{
	struct run_list loose = { 0 };

	for (int i = 0; i < UNPIN_BATCH && fs->unpinned; i++) {
		struct kept *kept = fs->unpinned;

		fs->unpinned = kept->next;
		unpin(fs, kept, &loose);
	}
	run_list_merge(&loose); /* into runs that are worth a discard */
	for (size_t i = 0; i < loose.count; i++)
		release_loose(fs, loose.runs[i]);
	if (fs->unpinned || (loose.count && fs->discards.count))
		pthread_cond_signal(&fs->wake);
	run_list_free(&loose);
}

static void unpin_in_turn(struct fs *fs)
{
	unpin_batch(fs);
	fs_give_way(fs, FS_LOOKUPS_PER_TURN);
}

void release_unpinned(struct fs *fs)
{
	while (fs->unpinned)
		unpin_in_turn(fs);
}

void release_destroy(struct fs *fs)
{
	for (struct kept *kept; (kept = fs->unpinned); free(kept))
		fs->unpinned = kept->next;
	run_list_free(&fs->discards);
}

/* May wait. The blocks stay held meanwhile, or a discard could overtake their next write. */
static void discard(struct fs *fs, const struct run *runs, size_t count)
{
	struct io_batch batch;

	fs->ndiscarding++;
	fs_unlock(fs);
	io_init(&batch, &fs->vol);
	for (size_t i = 0; i < count; i++)
		io_add(&batch, BLOCK_DISCARD, runs[i], NULL);
	io_run(&batch);
	fs_lock(fs);
	for (size_t i = 0; i < count; i++) {
		backing_forget(fs, runs[i]);
		make_free(fs, runs[i]);
	}
	fs->ndiscarding--;
	pthread_cond_broadcast(&fs->progress);
}

static void discard_batch(struct fs *fs)
{
	size_t count = MIN(fs->discards.count, DISCARD_BATCH);
	struct run runs[DISCARD_BATCH];

	fs->discards.count -= count;
	memcpy(runs, fs->discards.runs + fs->discards.count, count * sizeof(*runs));
	discard(fs, runs, count);
}

/* May wait. Discards the first free runs of `range`, in one group, and cuts the range to what
 * follows them. Returns how many blocks they had. */
static int64_t trim_batch(struct fs *fs, struct run *range, uint64_t min_blocks)
{
	uint64_t end = MIN(run_end(*range), round_up(range->block + 1, GROUP_BLOCKS));
	uint64_t at = range->block, nblocks = 0;
	struct run runs[DISCARD_BATCH];
	size_t count = 0;
	int found = 1;

	fs_await_wide_step(fs); /* which counts on the free blocks */
	while (found > 0 && at < end && count < DISCARD_BATCH) {
		found = space_claim_within(&fs->space, (struct run){ at, end - at }, min_blocks,
					   &runs[count]);
		at = found > 0 ? run_end(runs[count]) : end;
		nblocks += found > 0 ? runs[count++].nblocks : 0;
	}
	space_zone(&fs->space, range->block)->npending += nblocks;
	*range = (struct run){ at, run_end(*range) - at };
	discard(fs, runs, count);
	return found < 0 ? found : (int64_t)nblocks;
}

int64_t fs_trim(struct fs *fs, uint64_t off_bytes, uint64_t len_bytes, uint64_t min_bytes)
{
	uint64_t min_blocks = MAX(div_round_up(MIN(min_bytes, GIB), BLOCK_BYTES), 1);
	int64_t nblocks = 0, total = 0;
	struct run range;

	fs_lock(fs);
	range.block = MIN(off_bytes / BLOCK_BYTES, fs->vol.end_block);
	range.nblocks = MIN(len_bytes / BLOCK_BYTES, fs->vol.end_block - range.block);
	if (fs->options.read_only)
		nblocks = -EROFS;
	for (; range.nblocks && nblocks >= 0; total += nblocks)
		nblocks = fs->failed ? -EROFS : trim_batch(fs, &range, min_blocks);
	fs_unlock(fs);
	return nblocks < 0 ? nblocks : total * BLOCK_BYTES;
}

bool release_work(struct fs *fs)
{
	if (fs->unpinned)
		unpin_in_turn(fs);
	else if (fs->discards.count && !fs->failed)
		discard_batch(fs);
	else if (fs->untrimmed.nblocks && !fs->failed)
		trim_batch(fs, &fs->untrimmed, 1);
	else
		return false;
	return true;
}
