/* Calls fallocate on the images, and remembers in each loaded bitmap what it has covered. */
#include "fs/core/space/backing.h"

#include <sys/stat.h>

#include "fs/core/space/release.h"

#define SLACK_BYTES (8 * MIB) /* for each image: its headers, spare blocks and ends of chunks */
#define HOST_OVERHEAD_SHARE 256

bool backing_is_needed(const struct fs *fs)
{
	for (unsigned i = 0; i < fs->vol.ndevs && fs->options.back_images; i++)
		if (fs->vol.devs[i]->is_file)
			return true;
	return false;
}

static bool reserve(struct fs *fs, struct run run)
{
	struct io_batch ranges;
	int err;

	io_init(&ranges, &fs->vol);
	io_add(&ranges, BLOCK_DISCARD, run, NULL); /* never run: it is one range on each device */
	err = ranges.error;
	for (const struct block_req *req = ranges.reqs; !err && req < ranges.reqs + ranges.count;
	     req++) {
		err = block_reserve(req->dev, req->off_bytes, req->len_bytes);
		if (err && !fs->host_was_full)
			volume_log(&fs->vol,
				   "%s: the file system that holds it is running out of room",
				   req->dev->name);
		fs->host_was_full |= err != 0;
	}
	io_free(&ranges);
	return !err;
}

/* What a commit writes when a group's bitmap has changed: that, and its summary. */
static bool reserve_table(struct fs *fs, uint64_t group)
{
	uint64_t summary = volume_table(&fs->vol, round_down(group, GROUPS_PER_SUMMARY));

	return reserve(fs, (struct run){ volume_table(&fs->vol, group), TABLE_SUMMARIES }) &&
	       reserve(fs, (struct run){ summary + TABLE_SUMMARIES, 2 });
}

static bool reserve_with_checksums(struct fs *fs, struct run run)
{
	uint64_t first = volume_csum_block(&fs->vol, run.block);
	uint64_t last = volume_csum_block(&fs->vol, run_end(run) - 1);

	return reserve(fs, (struct run){ first, last - first + 1 }) && reserve(fs, run);
}

/* A step may free blocks in any group that is in use. An image that was copied may have holes in
 * those tables, wherever they were zeros. */
static bool reserve_used_tables(struct fs *fs)
{
	for (; fs->ntables_backed < fs->vol.ngroups; fs->ntables_backed++)
		if (fs->space.summary[fs->ntables_backed].nused &&
		    !reserve_table(fs, fs->ntables_backed))
			return false;
	return true;
}

/* The chunks of its group that `run` touches. */
static struct run chunks_of(struct run run)
{
	uint64_t start = run.block % GROUP_BLOCKS, first = start / BACKING_CHUNK_BLOCKS;

	return (struct run){ first,
			     div_round_up(start + run.nblocks, BACKING_CHUNK_BLOCKS) - first };
}

static bool reserve_chunks(struct fs *fs, struct bitmap *bitmap, struct run chunks)
{
	uint64_t start = bitmap->group * GROUP_BLOCKS + chunks.block * BACKING_CHUNK_BLOCKS;
	uint64_t left = run_end(space_zone(&fs->space, start)->range) - start;

	if (!reserve_with_checksums(
		    fs, (struct run){ start, MIN(chunks.nblocks * BACKING_CHUNK_BLOCKS, left) }))
		return false;
	bits_fill(bitmap->backed, chunks.block, chunks.nblocks, true);
	return true;
}

uint64_t backing_take(struct fs *fs, struct run run, uint64_t nahead)
{
	struct run chunks = chunks_of(run);
	struct bitmap *bitmap;

	if (!backing_is_needed(fs))
		return run.nblocks;
	if (space_bitmap(&fs->space, run.block / GROUP_BLOCKS, &bitmap))
		return 0;
	bitmap->table_backed = bitmap->table_backed || reserve_table(fs, bitmap->group);
	if (!bitmap->table_backed)
		return 0;
	if (bits_find(bitmap->backed, chunks.block, run_end(chunks), false) == run_end(chunks) ||
	    reserve_chunks(fs, bitmap, chunks_of((struct run){ run.block, run.nblocks + nahead })))
		return run.nblocks;
	while (run.nblocks && !reserve_with_checksums(fs, run))
		run.nblocks /= 2;
	return run.nblocks;
}

void backing_forget(struct fs *fs, struct run run)
{
	struct run chunks = chunks_of(run);

	bits_fill(fs->space.groups[run.block / GROUP_BLOCKS].bitmap->backed, chunks.block,
		  chunks.nblocks, false);
}

/* A node's worth at a time, so that the holes that old nodes leave are filled. */
int backing_add_spares(struct fs *fs, struct zone *zone, uint64_t want)
{
	enum space_kind kind = zone == fs->space.meta ? SPACE_NODE : SPACE_SMALL;
	int err = reserve_used_tables(fs) ? 0 : -ENOSPC;

	while (!err && zone->nspare < want) {
		struct run run;

		err = space_claim_fresh(&fs->space, kind, NODE_BLOCKS, &run);
		if (err)
			break;
		err = backing_take(fs, run, 0) < run.nblocks ? -ENOSPC : space_add_spare(zone, run);
		if (err)
			space_unclaim(&fs->space, run);
	}
	return err == -ENOSPC ? 0 : err;
}

void backing_drop_spares(struct fs *fs, struct zone *zone, uint64_t nkept)
{
	run_list_merge(&zone->spares);
	while (zone->nspare > nkept) {
		struct run run = space_take_spare(zone, UINT64_MAX);
		struct run kept = { run.block, MIN(run.nblocks, nkept - MIN(nkept, zone->nspare)) };

		if (kept.nblocks && !space_add_spare(zone, kept))
			run = (struct run){ run_end(kept), run.nblocks - kept.nblocks };
		release_claim(fs, run);
	}
}

bool backing_has_excess(struct fs *fs)
{
	uint64_t nneeded = fs->space.zones[0].nused + fs->space.zones[1].nused, taken_bytes = 0;
	struct stat st;

	if (!backing_is_needed(fs))
		return false;
	for (uint64_t group = 0; group < fs->vol.ngroups; group++)
		nneeded += fs->space.summary[group].bitmap.slot ? TABLE_BLOCKS : 0;
	for (unsigned i = 0; i < fs->vol.ndevs; i++)
		if (fs->vol.devs[i]->is_file && !fstat(fs->vol.devs[i]->fd, &st))
			taken_bytes += (uint64_t)st.st_blocks * S_BLKSIZE;
	nneeded += nneeded / HOST_OVERHEAD_SHARE;
	return taken_bytes > nneeded * BLOCK_BYTES + fs->vol.ndevs * SLACK_BYTES;
}
