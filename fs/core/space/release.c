/* The way from freed to free: past the pins of readers, and through a discard. */
#include <string.h>

#include "fs/core/space/release.h"

#define MIN_DISCARD_BLOCKS 32 /* shorter runs are mostly nodes, which are soon written again */
#define DISCARD_BATCH 64

int pin_take(struct fs *fs, uint64_t ino, struct pin *pin)
{
	int err = live_take(fs, ino, &pin->live);

	if (err)
		return err;
	pin->suspect = false;
	LIST_INSERT_HEAD(&pin->live->pins, pin, link);
	return 0;
}

void pin_drop(struct fs *fs, struct pin *pin)
{
	LIST_REMOVE(pin, link);
	if (pin->suspect)
		LIST_REMOVE(pin, suspect_link);
	if (pin->suspect && fs->pinned.count) {
		fs->pins_dropped = true;
		pthread_cond_signal(&fs->wake);
	}
	live_drop(fs, pin->live);
}

void pin_note_freed(struct fs *fs, uint64_t ino)
{
	struct live *live = live_find(fs, ino);
	struct pin *pin;

	if (!live)
		return;
	LIST_FOREACH(pin, &live->pins, link) {
		if (!pin->suspect)
			LIST_INSERT_HEAD(&fs->suspect_pins, pin, suspect_link);
		pin->suspect = true;
	}
}

void pin_note_changed(struct fs *fs, uint64_t ino)
{
	struct live *live = live_find(fs, ino);
	struct pin *pin;

	if (!live)
		return;
	LIST_FOREACH(pin, &live->pins, link) {
		if (pin->stale)
			pin->stale(pin->ctx);
		pin->stale = NULL;
	}
}

static int list_pinned(struct fs *fs, struct run_list *out)
{
	struct pin *pin;
	int err = 0;

	LIST_FOREACH(pin, &fs->suspect_pins, suspect_link) {
		for (size_t i = 0; i < pin->nextents && !err; i++) {
			const struct lease_extent *extent = &pin->extents[i];

			if (extent->block)
				err = run_list_add(out,
						   (struct run){ extent->block, extent->nblocks });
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

void release_runs(struct fs *fs, struct run_list *runs)
{
	struct run_list pins = { 0 };
	int err = list_pinned(fs, &pins);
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

void release_unpinned(struct fs *fs)
{
	struct run_list runs = fs->pinned;

	if (!fs->pins_dropped)
		return;
	fs->pins_dropped = false;
	fs->pinned = (struct run_list){ 0 };
	for (size_t i = 0; i < runs.count; i++)
		space_zone(&fs->space, runs.runs[i].block)->npending += runs.runs[i].nblocks;
	release_runs(fs, &runs);
}

/* The blocks stay held meanwhile, or a discard could overtake their next write. */
static void discard_batch(struct fs *fs)
{
	size_t count = MIN(fs->discards.count, DISCARD_BATCH);
	struct run runs[DISCARD_BATCH];
	struct io_batch batch;

	fs->discards.count -= count;
	memcpy(runs, fs->discards.runs + fs->discards.count, count * sizeof(*runs));
	fs->ndiscarding++;
	fs_unlock(fs);
	io_init(&batch, &fs->vol);
	for (size_t i = 0; i < count; i++)
		io_add(&batch, BLOCK_DISCARD, runs[i], NULL);
	io_run(&batch);
	fs_lock(fs);
	for (size_t i = 0; i < count; i++)
		make_free(fs, runs[i]);
	fs->ndiscarding--;
	pthread_cond_broadcast(&fs->progress);
}

bool release_work(struct fs *fs)
{
	if (fs->pins_dropped)
		release_unpinned(fs);
	else if (fs->discards.count && !fs->failed)
		discard_batch(fs);
	else
		return false;
	return true;
}
