/* Runs of adjacent blocks: in lists, and in bitmaps. */
#ifndef FS_CORE_SPACE_RUNS_H
#define FS_CORE_SPACE_RUNS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct run {
	uint64_t block;
	uint64_t nblocks;
};

static inline uint64_t run_end(struct run run)
{
	return run.block + run.nblocks;
}

/* Zeros make an empty list. */
struct run_list {
	struct run *runs;
	size_t count;
	size_t capacity;
};

int run_list_add(struct run_list *list, struct run run);
void run_list_free(struct run_list *list);

/* Sorts the list, and joins runs that overlap, or that touch within one group. */
void run_list_merge(struct run_list *list);

/* Makes room for one more element in a growing array. Returns the array, or NULL. */
void *array_grow(void *array, size_t count, size_t *capacity, size_t element_bytes);

void bits_fill(uint64_t *words, uint64_t first, uint64_t count, bool value);

/* The first bit in [first, end) that has `value`, or `end`. */
uint64_t bits_find(const uint64_t *words, uint64_t first, uint64_t end, bool value);

/* The first `want` adjacent clear bits in [first, end), or else the longest run that there is. */
struct run bits_find_clear(const uint64_t *words, uint64_t first, uint64_t end, uint64_t want);

uint64_t bits_count(const uint64_t *words, uint64_t nbits);

#endif
