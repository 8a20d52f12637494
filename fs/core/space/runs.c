/* Lists of block runs, and the bit operations that find runs in bitmaps. */
#include "fs/core/space/runs.h"

#include <errno.h>
#include <stdlib.h>

#include "common/util.h"
#include "fs/core/format.h"

void *array_grow(void *array, size_t count, size_t *capacity, size_t element_bytes)
{
	size_t more = MAX(2 * *capacity, 4);

	if (count < *capacity)
		return array;
	array = reallocarray(array, more, element_bytes);
	if (array)
		*capacity = more;
	return array;
}

int run_list_add(struct run_list *list, struct run run)
{
	struct run *runs = array_grow(list->runs, list->count, &list->capacity, sizeof(run));

	if (!runs)
		return -ENOMEM;
	list->runs = runs;
	runs[list->count++] = run;
	return 0;
}

void run_list_free(struct run_list *list)
{
	free(list->runs);
	*list = (struct run_list){ 0 };
}

static int compare_runs(const void *left, const void *right)
{
	const struct run *a = left, *b = right;

	return (a->block > b->block) - (a->block < b->block);
}

void run_list_merge(struct run_list *list)
{
	struct run *last = list->runs;

	if (!list->count)
		return;
	qsort(list->runs, list->count, sizeof(*last), compare_runs);
	for (size_t i = 1; i < list->count; i++) {
		struct run run = list->runs[i];
		uint64_t end = run_end(*last);

		if (run.block < end || (run.block == end && end % GROUP_BLOCKS))
			last->nblocks = MAX(end, run_end(run)) - last->block;
		else
			*++last = run;
	}
	list->count = last + 1 - list->runs;
}

void bits_fill(uint64_t *words, uint64_t first, uint64_t count, bool value)
{
	while (count) {
		uint64_t nbits = MIN(count, 64 - first % 64);
		uint64_t mask = UINT64_MAX >> (64 - nbits) << first % 64;

		if (value)
			words[first / 64] |= mask;
		else
			words[first / 64] &= ~mask;
		first += nbits;
		count -= nbits;
	}
}

uint64_t bits_find(const uint64_t *words, uint64_t first, uint64_t end, bool value)
{
	uint64_t flip = value ? 0 : UINT64_MAX;

	while (first < end) {
		uint64_t word = (words[first / 64] ^ flip) >> first % 64;

		if (word)
			return MIN(end, first + __builtin_ctzll(word));
		first = (first | 63) + 1;
	}
	return end;
}

struct run bits_find_clear(const uint64_t *words, uint64_t first, uint64_t end, uint64_t want)
{
	struct run best = { 0, 0 };

	while (first < end && best.nblocks < want) {
		uint64_t start = bits_find(words, first, end, false);

		first = bits_find(words, start, MIN(end, start + want), true);
		if (first - start > best.nblocks)
			best = (struct run){ start, first - start };
	}
	return best;
}

uint64_t bits_count(const uint64_t *words, uint64_t nbits)
{
	uint64_t count = 0;

	for (uint64_t i = 0; i < nbits / 64; i++)
		count += __builtin_popcountll(words[i]);
	return count;
}
