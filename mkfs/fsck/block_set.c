/* Sets of blocks, as one bitmap for each group that needs one. */
#include "mkfs/fsck/block_set.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"

int block_set_init(struct block_set *set, uint64_t ngroups)
{
	*set = (struct block_set){ .groups = calloc(ngroups, sizeof(*set->groups)) };
	if (!set->groups)
		return -ENOMEM;
	set->ngroups = ngroups;
	return 0;
}

void block_set_destroy(struct block_set *set)
{
	for (uint64_t i = 0; i < set->ngroups; i++)
		free(set->groups[i].words);
	free(set->groups);
	*set = (struct block_set){ 0 };
}

static uint64_t fill(uint64_t *words, uint64_t first, uint64_t end)
{
	uint64_t nadded = 0;

	while ((first = bits_find(words, first, end, false)) < end) {
		uint64_t count = bits_find(words, first, end, true) - first;

		bits_fill(words, first, count, true);
		nadded += count;
		first += count;
	}
	return nadded;
}

static int add_in_group(struct block_set *set, struct set_group *group, uint64_t first,
			uint64_t end)
{
	uint64_t nadded = GROUP_BLOCKS - group->count;

	if (nadded && end - first < GROUP_BLOCKS) {
		group->words = group->words ?: calloc(1, BITMAP_BYTES);
		if (!group->words)
			return -ENOMEM;
		nadded = fill(group->words, first, end);
	}
	group->count += nadded;
	set->count += nadded;
	if (group->count == GROUP_BLOCKS) {
		free(group->words);
		group->words = NULL;
	}
	return 0;
}

int block_set_add(struct block_set *set, struct run run)
{
	int err = 0;

	for (uint64_t at = run.block; at < run_end(run) && !err;
	     at = round_up(at + 1, GROUP_BLOCKS))
		err = add_in_group(set, &set->groups[at / GROUP_BLOCKS], at % GROUP_BLOCKS,
				   MIN(run_end(run) - round_down(at, GROUP_BLOCKS), GROUP_BLOCKS));
	return err;
}

uint64_t block_set_find(const struct block_set *set, struct run run, bool member)
{
	for (uint64_t at = run.block; at < run_end(run); at = round_up(at + 1, GROUP_BLOCKS)) {
		const struct set_group *group = &set->groups[at / GROUP_BLOCKS];
		uint64_t base = round_down(at, GROUP_BLOCKS);
		uint64_t end = MIN(run_end(run) - base, GROUP_BLOCKS), found;

		if (group->words)
			found = bits_find(group->words, at - base, end, member);
		else
			found = (group->count != 0) == member ? at - base : end;
		if (found < end)
			return base + found;
	}
	return run_end(run);
}

void block_set_bitmap(const struct block_set *set, uint64_t group, uint64_t *words)
{
	const struct set_group *from = &set->groups[group];

	if (from->words)
		memcpy(words, from->words, BITMAP_BYTES);
	else
		memset(words, from->count ? 0xff : 0, BITMAP_BYTES);
}
