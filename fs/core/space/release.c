/* The way from freed to free: past the pins of readers, and through a discard. */
#include <string.h>

#include "fs/core/space/backing.h"
#include "fs/core/space/release.h"
#include "gpunvme/map.h"

#define MIN_DISCARD_BLOCKS 32 /* shorter runs are mostly nodes, which are soon written again */
#define DISCARD_BATCH 64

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
	if (pin->suspect)
		LIST_REMOVE(pin, suspect_link);
	if ((pin->nseen || pin->lost_count) && fs->pinned.count) {
		fs->pins_dropped = true;
		pthread_cond_signal(&fs->wake);
	}
	run_list_free(&pin->freed);
	live_drop(fs, pin->live);
}

struct freeing {
	struct fs *fs;
	struct lease_extent freed;
};

/* A block keeps its place in the file for as long as it is pinned. */
static void note_freed(struct interval *range, void *ctx)
{
	const struct freeing *freeing = ctx;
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

		if (!extent->block || run.block != freed.block + from - freed.file_block)
			continue;
		if (!pin->suspect)
			LIST_INSERT_HEAD(&freeing->fs->suspect_pins, pin, suspect_link);
		pin->suspect = true;
		pin->lost_count |= run_list_add(&pin->freed, run) != 0;
	}
}

void pin_note_freed(struct fs *fs, uint64_t ino, struct lease_extent freed)
{
	struct live *live = live_find(fs, ino);

	if (!live)
		return;
	live->nchanges++;
	intervals_visit(live->pins, freed.file_block, freed.file_block + freed.nblocks, note_freed,
			&(struct freeing){ fs, freed });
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

/* The freed blocks that are under pins. A commit needs only those that it may have freed itself. */
static int list_pinned(struct fs *fs, bool for_commit, struct run_list *out)
{
	struct pin *pin;
	int err = 0;

	LIST_FOREACH(pin, &fs->suspect_pins, suspect_link) {
		for (size_t i = for_commit ? pin->nreleased : 0; i < pin->freed.count && !err; i++)
			err = run_list_add(out, pin->freed.runs[i]);
		if (pin->lost_count)
			err = -ENOMEM;
		if (for_commit) {
			pin->nreleased = pin->nseen;
			pin->nseen = pin->freed.count;
		}
	}
	run_list_merge(out);
	return err;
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

/* With no memory to list them, the blocks stay held until the volume is next opened. */
static void keep_pinned(struct fs *fs, struct run run)
{
	space_zone(&fs->space, run.block)->npending -= run.nblocks;
	run_list_add(&fs->pinned, run);
}

/* Parts `run` by the sorted pins from *next on, and moves *next past those that it is done with. */
static void release_run(struct fs *fs, struct run run, const struct run_list *pins, size_t *next)
{
	while (run.nblocks) {
		struct run part = run;

		while (*next < pins->count && run_end(pins->runs[*next]) <= run.block)
			++*next;
		if (*next == pins->count) {
			release_loose(fs, part);
		} else if (pins->runs[*next].block > run.block) {
			part.nblocks = MIN(run.nblocks, pins->runs[*next].block - run.block);
			release_loose(fs, part);
		} else {
			part.nblocks = MIN(run.nblocks, run_end(pins->runs[*next]) - run.block);
			keep_pinned(fs, part);
		}
		run.block += part.nblocks;
		run.nblocks -= part.nblocks;
	}
}

static void release_list(struct fs *fs, struct run_list *runs, bool for_commit)
{
	struct run_list pins = { 0 };
	int err = list_pinned(fs, for_commit, &pins);
	size_t next = 0;

	run_list_merge(runs);
	for (size_t i = 0; i < runs->count; i++) {
		if (err)
			keep_pinned(fs, runs->runs[i]);
		else
			release_run(fs, runs->runs[i], &pins, &next);
	}
	run_list_free(&pins);
	run_list_free(runs);
}

void release_runs(struct fs *fs, struct run_list *runs)
{
	release_list(fs, runs, true);
}

void release_unpinned(struct fs *fs)
{
	struct run_list runs = fs->pinned;

	if (!fs->pins_dropped)
		return;
	fs->pins_dropped = false;
	fs->pinned = (struct run_list){ 0 };
	for (size_t i = 0; i < runs.count; i++)
		space_zone(&fs->space, runs.runs[i].block)->npending += runs.runs[i].nblocks;
	release_list(fs, &runs, false);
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
	uint64_t first = MIN(off_bytes / BLOCK_BYTES, fs->vol.end_block);
	uint64_t min_blocks = MAX(div_round_up(MIN(min_bytes, GIB), BLOCK_BYTES), 1);
	struct run range = { first, MIN(len_bytes / BLOCK_BYTES, fs->vol.end_block - first) };
	int64_t nblocks = 0, total = 0;

	fs_lock(fs);
	if (fs->options.read_only)
		nblocks = -EROFS;
	for (; range.nblocks && nblocks >= 0; total += nblocks)
		nblocks = fs->failed ? -EROFS : trim_batch(fs, &range, min_blocks);
	fs_unlock(fs);
	return nblocks < 0 ? nblocks : total * BLOCK_BYTES;
}

bool release_work(struct fs *fs)
{
	if (fs->pins_dropped)
		release_unpinned(fs);
	else if (fs->discards.count && !fs->failed)
		discard_batch(fs);
	else if (fs->untrimmed.nblocks && !fs->failed)
		trim_batch(fs, &fs->untrimmed, 1);
	else
		return false;
	return true;
}
