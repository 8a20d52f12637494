/* A cache of rows, which host threads and GPU lanes compile from this one source.
 *
 * Nobody waits. A line has a version, which is odd while it is being filled. A reader copies the
 * line and then looks at the version again; if that has moved, the row counts as a miss. A filler
 * that finds its victim taken leaves its row uncached.
 *
 * A row's tag is `base` + its index + 1. Raising `base` by the count of rows empties the cache. */
#ifndef GPU_TABLE_CACHE_H
#define GPU_TABLE_CACHE_H

#include "gpunvme/arch.h"

#define ROW_CACHE_WAYS 8U
#define ROW_CACHE_MAX_USES 15U
#define ROW_CACHE_AGING_FILLS 32U /* each line loses a use in so many fills of its set */
#define ROW_CACHE_OFF UINT64_MAX  /* as a base: the cache is not to be used */

struct row_set {
	volatile uint64_t tags[ROW_CACHE_WAYS];
	uint32_t versions[ROW_CACHE_WAYS];
	uint32_t uses[ROW_CACHE_WAYS]; /* hits; a count that is lost in a race does no harm */
};

/* Its memory starts zeroed. */
struct row_cache {
	struct row_set *sets;
	uint8_t *lines; /* a row for each way of each set */
	uint64_t nsets;
	uint64_t row_bytes;
};

/* A line, as it was when it was found or claimed. */
struct row_line {
	struct row_set *set;
	uint8_t *data;
	uint32_t way;
	uint32_t version;
};

GNV_INLINE void row_line_choose(const struct row_cache *cache, uint32_t way, struct row_line *line)
{
	uint64_t index = (uint64_t)(line->set - cache->sets) * ROW_CACHE_WAYS + way;

	line->way = way;
	line->data = cache->lines + index * cache->row_bytes;
}

/* If it is there, copy line->data, and then ask row_line_confirm(). */
GNV_INLINE bool row_cache_find(const struct row_cache *cache, uint64_t base, uint64_t row,
			       struct row_line *line)
{
	uint64_t tag = base + row + 1;
	uint32_t way = ROW_CACHE_WAYS;

	line->set = &cache->sets[row % cache->nsets];
	for (uint32_t i = 0; i < ROW_CACHE_WAYS; i++)
		way = line->set->tags[i] == tag ? i : way;
	if (way == ROW_CACHE_WAYS)
		return false;
	row_line_choose(cache, way, line);
	line->version = gnv_load_acquire(&line->set->versions[way]);
	return !(line->version & 1) && line->set->tags[way] == tag;
}

/* Whether the copy is good. */
GNV_INLINE bool row_line_confirm(const struct row_line *line)
{
	uint32_t uses;

	gnv_fence_acq_rel(); /* the copy before the version; pairs with row_cache_claim() */
	if (gnv_load_relaxed(&line->set->versions[line->way]) != line->version)
		return false;
	uses = gnv_load_relaxed(&line->set->uses[line->way]);
	if (uses < ROW_CACHE_MAX_USES)
		gnv_store_relaxed(&line->set->uses[line->way], uses + 1);
	return true;
}

/* The least used way, or ROW_CACHE_WAYS if the row is there or every way is being filled. So rows
 * that are read once replace one another, and leave the popular ones alone. */
GNV_INLINE uint32_t row_set_victim(struct row_set *set, uint64_t base, uint64_t tag)
{
	uint32_t victim = ROW_CACHE_WAYS, least = UINT32_MAX, nfills = 0, aged, uses;

	for (uint32_t i = 0; i < ROW_CACHE_WAYS; i++) {
		uint32_t version = gnv_load_relaxed(&set->versions[i]);
		uint64_t held = set->tags[i];
		uint32_t worth = held > base ? gnv_load_relaxed(&set->uses[i]) + 1 : 0;

		if (held == tag)
			return ROW_CACHE_WAYS;
		nfills += version / 2;
		if (worth < least && !(version & 1)) {
			least = worth;
			victim = i;
		}
	}
	aged = nfills % ROW_CACHE_AGING_FILLS;
	if (aged < ROW_CACHE_WAYS && (uses = gnv_load_relaxed(&set->uses[aged])))
		gnv_store_relaxed(&set->uses[aged], uses - 1);
	return victim;
}

/* If it gives a line, fill line->data, and then call row_line_release(). */
GNV_INLINE bool row_cache_claim(const struct row_cache *cache, uint64_t base, uint64_t row,
				struct row_line *line)
{
	uint64_t tag = base + row + 1;
	uint32_t way;

	line->set = &cache->sets[row % cache->nsets];
	way = row_set_victim(line->set, base, tag);
	if (way == ROW_CACHE_WAYS)
		return false;
	row_line_choose(cache, way, line);
	line->version = gnv_atomic_or(&line->set->versions[way], 1);
	if (line->version & 1)
		return false;
	gnv_fence_acq_rel(); /* the version before the bytes; pairs with row_line_confirm() */
	line->set->tags[way] = tag;
	gnv_store_relaxed(&line->set->uses[way], 0);
	return true;
}

GNV_INLINE void row_line_release(const struct row_line *line)
{
	gnv_store_release(&line->set->versions[line->way], line->version + 2);
}

#endif
