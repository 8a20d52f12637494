/* A view's cache of checked blocks, in sets of eight lines with a clock for each set.
 *
 * A hit takes no lock: it pins the line, and then checks that it still holds the block. A miss
 * takes the set's lock, so that a block has one line and one fetch. Nothing here waits: a lane that
 * finds its block being fetched, or every line in use, gets no line and asks again. Whoever has a
 * line waits only for a queue, so somebody always gets on. */
#ifndef GPUNVME_CACHE_H
#define GPUNVME_CACHE_H

#include "view.h"

/* A line's state is one of these, or neither if it is empty, plus a count of its pins. */
#define GNV_LINE_VALID (1U << 31)
#define GNV_LINE_FILLING (1U << 30)
#define GNV_LINE_MAX_USES 3U

/* Beside a line's number: the lane that got it must fill it. */
#define GNV_CACHE_MISS (1U << 31)

/* A run of blocks fills the sets evenly. Each lap starts at its own set, to break up strides. */
GNV_INLINE uint32_t gnv_cache_set_of(const struct gnv_cache *cache, uint64_t block)
{
	uint32_t folded = (uint32_t)block + (uint32_t)(block >> 32);
	uint32_t lap = folded / cache->nsets;
	uint32_t set = folded - lap * cache->nsets + __umulhi(lap * 0x9e3779b9U, cache->nsets);

	return set < cache->nsets ? set : set - cache->nsets;
}

GNV_INLINE uint32_t gnv_set_find(const struct gnv_cache_set *set, uint64_t tag)
{
	uint32_t found = GNV_NONE;

	for (uint32_t way = 0; way < GNV_CACHE_WAYS; way++)
		if (gnv_load_relaxed_64(&set->tags[way]) == tag)
			found = way;
	return found;
}

GNV_INLINE bool gnv_set_pin(struct gnv_cache_set *set, uint32_t way, uint64_t tag)
{
	uint32_t state, uses;

	if (!(gnv_load_relaxed(&set->states[way]) & GNV_LINE_VALID))
		return false;
	state = gnv_atomic_add(&set->states[way], 1);
	/* The pin before the tag and the bytes; pairs with gnv_cache_filled(). */
	gnv_fence_acq_rel();
	if (!(state & GNV_LINE_VALID) || gnv_load_relaxed_64(&set->tags[way]) != tag) {
		gnv_atomic_add(&set->states[way], 0U - 1);
		return false;
	}
	uses = gnv_load_relaxed(&set->uses[way]);
	if (uses < GNV_LINE_MAX_USES)
		gnv_store_relaxed(&set->uses[way], uses + 1);
	return true;
}

/* Takes a line that nobody has pinned, and pins it. */
GNV_INLINE bool gnv_set_seize(struct gnv_cache_set *set, uint32_t way, uint32_t state, uint64_t tag)
{
	if (atomicCAS(&set->states[way], state, GNV_LINE_FILLING + 1) != state)
		return false;
	/* The old readers' loads before the new bytes; pairs with gnv_cache_unpin(). */
	gnv_fence_acq_rel();
	gnv_store_relaxed_64(&set->tags[way], tag);
	gnv_store_relaxed(&set->uses[way], 0);
	return true;
}

/* Turns the clock until a line is free to take. Needs the set's lock. While half the set is being
 * filled no line ages, or a crowd of misses would push out all that is worth keeping. */
GNV_INLINE uint32_t gnv_set_evict(struct gnv_cache_set *set, uint64_t tag)
{
	uint32_t nfilling = 0, nlaps;

	for (uint32_t way = 0; way < GNV_CACHE_WAYS; way++) {
		uint32_t state = gnv_load_relaxed(&set->states[way]);

		if (!state && gnv_set_seize(set, way, 0, tag))
			return way;
		nfilling += (state & GNV_LINE_FILLING) != 0;
	}
	nlaps = nfilling < GNV_CACHE_WAYS / 2 ? GNV_LINE_MAX_USES + 1 : 1;
	for (uint32_t step = 0; step < nlaps * GNV_CACHE_WAYS; step++) {
		uint32_t way = set->hand++ % GNV_CACHE_WAYS, uses;

		if (gnv_load_relaxed(&set->states[way]) != GNV_LINE_VALID)
			continue;
		uses = gnv_load_relaxed(&set->uses[way]);
		if (!uses && gnv_set_seize(set, way, GNV_LINE_VALID, tag))
			return way;
		if (uses && nlaps > 1)
			gnv_store_relaxed(&set->uses[way], uses - 1);
	}
	return GNV_NONE;
}

/* Returns the block's line, pinned, perhaps with GNV_CACHE_MISS; or GNV_NONE for "not now". */
GNV_INLINE uint32_t gnv_cache_pin(const struct gnv_cache *cache, uint64_t block)
{
	uint32_t index = gnv_cache_set_of(cache, block);
	struct gnv_cache_set *set = &cache->sets[index];
	uint32_t way = gnv_set_find(set, block + 1);

	if (way != GNV_NONE)
		return gnv_set_pin(set, way, block + 1) ? index * GNV_CACHE_WAYS + way : GNV_NONE;
	if (!gnv_try_lock(&set->lock))
		return GNV_NONE;
	if (gnv_set_find(set, block + 1) == GNV_NONE)
		way = gnv_set_evict(set, block + 1);
	gnv_unlock(&set->lock);
	return way == GNV_NONE ? GNV_NONE : (index * GNV_CACHE_WAYS + way) | GNV_CACHE_MISS;
}

/* Whether the block seems to be cached, or on its way. */
GNV_INLINE bool gnv_cache_has(const struct gnv_cache *cache, uint64_t block)
{
	return cache->nsets &&
	       gnv_set_find(&cache->sets[gnv_cache_set_of(cache, block)], block + 1) != GNV_NONE;
}

GNV_INLINE uint8_t *gnv_cache_bytes(const struct gnv_cache *cache, uint32_t line)
{
	return cache->lines + (uint64_t)(line & ~GNV_CACHE_MISS) * GNV_BLOCK_BYTES;
}

GNV_INLINE struct gnv_cache_set *gnv_cache_set_with(const struct gnv_cache *cache, uint32_t line)
{
	return &cache->sets[(line & ~GNV_CACHE_MISS) / GNV_CACHE_WAYS];
}

/* Ends a miss's fetch, and keeps its pin. After a failure the line is empty, so those that were
 * waiting for the block miss in their turn. */
GNV_INLINE void gnv_cache_filled(const struct gnv_cache *cache, uint32_t line, bool valid)
{
	struct gnv_cache_set *set = gnv_cache_set_with(cache, line);

	if (!valid)
		gnv_store_relaxed_64(&set->tags[line % GNV_CACHE_WAYS], 0);
	gnv_fence_acq_rel(); /* the tag and the bytes before the state; pairs with gnv_set_pin() */
	gnv_atomic_add(&set->states[line % GNV_CACHE_WAYS],
		       (valid ? GNV_LINE_VALID : 0) - GNV_LINE_FILLING);
}

GNV_INLINE void gnv_cache_unpin(const struct gnv_cache *cache, uint32_t line)
{
	/* The loads of the bytes before the count; pairs with gnv_set_seize(). */
	gnv_fence_acq_rel();
	gnv_atomic_add(&gnv_cache_set_with(cache, line)->states[line % GNV_CACHE_WAYS], 0U - 1);
}

#endif
