/* Allocates by first fit, so that only as many pages are touched as were ever needed at once. */
#include "driver/soft/arena.h"

#include <stdlib.h>

#include "common/huge.h"
#include "driver/soft/controller.h"

#define UNIT_BYTES (2 * (size_t)BLOCK_BYTES)
#define ARENA_BYTES (UNIT_BYTES * 64 * ARENA_WORDS)

_Static_assert(SOFT_MAX_BLOCKS <= 128, "a command's units fit in a word");

static unsigned units_of(uint64_t nblocks)
{
	return (unsigned)(nblocks + 1) / 2;
}

static uint64_t mask_of(uint64_t nblocks)
{
	return UINT64_MAX >> (64 - units_of(nblocks));
}

uint8_t *arena_take(struct arena *arena, uint64_t nblocks)
{
	unsigned nunits = units_of(nblocks);

	if (!arena->base && !(arena->base = huge_alloc(ARENA_BYTES)))
		return NULL;
	for (size_t word = 0; word < ARENA_WORDS; word++) {
		uint64_t *used = &arena->used[word];

		for (unsigned bit = 0; ~*used && bit + nunits <= 64; bit += nunits) {
			if (*used & mask_of(nblocks) << bit)
				continue;
			*used |= mask_of(nblocks) << bit;
			return arena->base + (word * 64 + bit) * UNIT_BYTES;
		}
	}
	return aligned_alloc(BLOCK_BYTES, nblocks * BLOCK_BYTES);
}

void arena_give(struct arena *arena, uint8_t *blocks, uint64_t nblocks)
{
	size_t unit = ((uintptr_t)blocks - (uintptr_t)arena->base) / UNIT_BYTES;

	if (arena->base && unit < ARENA_BYTES / UNIT_BYTES)
		arena->used[unit / 64] &= ~(mask_of(nblocks) << unit % 64);
	else
		free(blocks);
}

void arena_destroy(struct arena *arena)
{
	free(arena->base);
}
