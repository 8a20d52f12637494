/* Allocating and freeing blocks. */
#include "fs/core/space/space.h"

#include <errno.h>
#include <inttypes.h>

#include "common/util.h"

#define BITS_PER_BLOCK (GROUP_BLOCKS / BITMAP_BLOCKS)

struct zone *space_zone(struct space *space, uint64_t block)
{
	return block < space->data->range.block ? space->meta : space->data;
}

void space_rewind(struct space *space)
{
	uint64_t share = space->data->nusable / 64;
	uint64_t start = space->data->range.block;

	space->rotors[SPACE_NODE] = 0;
	if (space->meta == space->data)
		start = run_end(space->vol->areas[0]) + share;
	space->rotors[SPACE_SMALL] = start;
	space->rotors[SPACE_LARGE] = start + 2 * share;
}

/* `bits` counts from the start of the bitmap's group. */
static struct run hold(struct space *space, struct bitmap *bitmap, struct run bits)
{
	struct group *group = &space->groups[bitmap->group];
	struct run run = { bitmap->group * GROUP_BLOCKS + bits.block, bits.nblocks };

	bits_fill(bitmap->busy, bits.block, bits.nblocks, true);
	bitmap->nheld += run.nblocks;
	group->nfree -= run.nblocks;
	group->longest = MIN(group->longest, group->nfree);
	space_zone(space, run.block)->nfree -= run.nblocks;
	return run;
}

static bool in_zone(const struct zone *zone, uint64_t block)
{
	return block >= zone->range.block && block < run_end(zone->range);
}

int space_claim_at(struct space *space, uint64_t goal, uint64_t want, struct run *out)
{
	uint64_t first = goal % GROUP_BLOCKS, end;
	struct bitmap *bitmap;
	int err;

	if (!in_zone(space->data, goal) || !space->groups[goal / GROUP_BLOCKS].nfree)
		return 0;
	err = space_bitmap(space, goal / GROUP_BLOCKS, &bitmap);
	if (err)
		return err;
	end = bits_find(bitmap->busy, first, MIN(first + want, GROUP_BLOCKS), true);
	if (end == first)
		return 0;
	*out = hold(space, bitmap, (struct run){ first, end - first });
	return 1;
}

bool space_is_free(struct space *space, struct run run)
{
	uint64_t first = run.block % GROUP_BLOCKS, end = first + run.nblocks;
	struct bitmap *bitmap;

	return in_zone(space->data, run.block) && run.nblocks <= GROUP_BLOCKS - first &&
	       run.nblocks <= space->groups[run.block / GROUP_BLOCKS].longest &&
	       !space_bitmap(space, run.block / GROUP_BLOCKS, &bitmap) &&
	       bits_find(bitmap->busy, first, end, true) == end;
}

/* Returns as space_claim_at() does. So does claim_from(). */
static int claim_in(struct space *space, uint64_t group, uint64_t first, uint64_t want,
		    struct run *out)
{
	struct bitmap *bitmap;
	struct run bits;
	int err;

	if (space->groups[group].longest < want)
		return 0;
	err = space_bitmap(space, group, &bitmap);
	if (err)
		return err;
	bits = bits_find_clear(bitmap->busy, first, GROUP_BLOCKS, want);
	if (bits.nblocks == want) {
		*out = hold(space, bitmap, bits);
		return 1;
	}
	if (!first)
		space->groups[group].longest = bits.nblocks;
	return 0;
}

/* Goes once round the zone from `start`. If it finds nothing, it lowers *want to the longest run
 * that there may be. */
static int claim_from(struct space *space, const struct zone *zone, uint64_t start, uint64_t *want,
		      struct run *out)
{
	uint64_t first_group = zone->range.block / GROUP_BLOCKS;
	uint64_t ngroups = div_round_up(zone->range.nblocks, GROUP_BLOCKS);
	uint64_t group = start / GROUP_BLOCKS, longest = 0;
	int found = claim_in(space, group, start % GROUP_BLOCKS, *want, out);

	for (uint64_t i = 0; i < ngroups && !found; i++) {
		if (++group == first_group + ngroups)
			group = first_group;
		found = claim_in(space, group, 0, *want, out);
		longest = MAX(longest, space->groups[group].longest);
	}
	*want = longest;
	return found;
}

int space_claim_fresh(struct space *space, enum space_kind kind, uint64_t want, struct run *out)
{
	const struct zone *zone = kind == SPACE_NODE ? space->meta : space->data;
	uint64_t *rotor = &space->rotors[kind];
	int found = 0;

	want = MIN(want, GROUP_BLOCKS);
	if (!in_zone(zone, *rotor))
		*rotor = zone->range.block;
	while (!found && want) {
		found = claim_from(space, zone, *rotor, &want, out);
		if (found > 0)
			*rotor = run_end(*out);
	}
	return found ? MIN(found, 0) : -ENOSPC;
}

int space_claim(struct space *space, enum space_kind kind, uint64_t want, struct run *out)
{
	struct zone *zone = kind == SPACE_NODE ? space->meta : space->data;
	int err = kind == SPACE_NODE && zone->nspare ? -ENOSPC
						     : space_claim_fresh(space, kind, want, out);

	if (err != -ENOSPC || !zone->nspare)
		return err;
	*out = space_take_spare(zone, want);
	return 0;
}

int space_claim_within(struct space *space, struct run range, uint64_t min_blocks, struct run *out)
{
	uint64_t first = range.block % GROUP_BLOCKS, end = first + range.nblocks;
	struct bitmap *bitmap;
	struct run bits;
	int err;

	if (space->groups[range.block / GROUP_BLOCKS].longest < min_blocks)
		return 0;
	err = space_bitmap(space, range.block / GROUP_BLOCKS, &bitmap);
	if (err)
		return err;
	bits = bits_find_clear(bitmap->busy, first, end, min_blocks);
	if (bits.nblocks < min_blocks)
		return 0;
	bits.nblocks = bits_find(bitmap->busy, bits.block, end, true) - bits.block;
	*out = hold(space, bitmap, bits);
	return 1;
}

/* Joins it to the last run, if they touch within one group. */
static int append_run(struct run_list *list, struct run run)
{
	if (!list->count || run_end(list->runs[list->count - 1]) != run.block ||
	    run.block % GROUP_BLOCKS == 0)
		return run_list_add(list, run);
	list->runs[list->count - 1].nblocks += run.nblocks;
	return 0;
}

int space_add_spare(struct zone *zone, struct run run)
{
	int err = append_run(&zone->spares, run);

	zone->nspare += err ? 0 : run.nblocks;
	zone->nfree += err ? 0 : run.nblocks;
	return err;
}

struct run space_take_spare(struct zone *zone, uint64_t want)
{
	struct run *last = &zone->spares.runs[zone->spares.count - 1];
	struct run run = { last->block, MIN(last->nblocks, want) };

	last->block += run.nblocks;
	last->nblocks -= run.nblocks;
	zone->spares.count -= !last->nblocks;
	zone->nspare -= run.nblocks;
	zone->nfree -= run.nblocks;
	return run;
}

void space_unclaim(struct space *space, struct run run)
{
	struct group *group = &space->groups[run.block / GROUP_BLOCKS];

	bits_fill(group->bitmap->busy, run.block % GROUP_BLOCKS, run.nblocks, false);
	group->bitmap->nheld -= run.nblocks;
	group->nfree += run.nblocks;
	group->longest = group->nfree;
	space_zone(space, run.block)->nfree += run.nblocks;
}

static void set_used(struct space *space, struct bitmap *bitmap, struct run run, bool used)
{
	int64_t change = used ? (int64_t)run.nblocks : -(int64_t)run.nblocks;
	uint64_t first = run.block % GROUP_BLOCKS;

	bits_fill(bitmap->used, first, run.nblocks, used);
	for (uint64_t i = first / BITS_PER_BLOCK; i * BITS_PER_BLOCK < first + run.nblocks; i++) {
		bitmap->in_slot[0] &= ~(1U << i);
		bitmap->in_slot[1] &= ~(1U << i);
	}
	bitmap->nused += change;
	bitmap->nheld -= change;
	space_zone(space, run.block)->nused += change;
	space->ndirty += !bitmap->dirty;
	bitmap->dirty = true;
}

void space_use(struct space *space, struct run run)
{
	set_used(space, space->groups[run.block / GROUP_BLOCKS].bitmap, run, true);
}

static int free_in_group(struct space *space, struct run run, bool now)
{
	uint64_t first = run.block % GROUP_BLOCKS, end = first + run.nblocks;
	struct bitmap *bitmap;
	int err = space_bitmap(space, run.block / GROUP_BLOCKS, &bitmap);

	if (err)
		return err;
	if (bits_find(bitmap->used, first, end, false) != end) {
		volume_log(space->vol, "blocks in use near %" PRIu64 " are marked free", run.block);
		return -EIO;
	}
	err = now ? 0 : append_run(&space->freed, run);
	if (err)
		return err;
	set_used(space, bitmap, run, false);
	if (now)
		space_unclaim(space, run);
	else
		space_zone(space, run.block)->npending += run.nblocks;
	return 0;
}

static int free_run(struct space *space, struct run run, bool now)
{
	while (run.nblocks) {
		uint64_t nblocks = MIN(run.nblocks, GROUP_BLOCKS - run.block % GROUP_BLOCKS);
		int err = free_in_group(space, (struct run){ run.block, nblocks }, now);

		if (err)
			return err;
		run.block += nblocks;
		run.nblocks -= nblocks;
	}
	return 0;
}

int space_free(struct space *space, struct run run)
{
	return free_run(space, run, false);
}

int space_free_now(struct space *space, struct run run)
{
	return free_run(space, run, true);
}
