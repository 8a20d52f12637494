/* Memory of the controller's own for commands' data, on huge pages, from which the kernel builds
 * requests much faster. Each thread has its own. */
#ifndef DRIVER_SOFT_ARENA_H
#define DRIVER_SOFT_ARENA_H

#include <stdint.h>

#define ARENA_WORDS 32

/* Zeroed, it is empty. */
struct arena {
	uint8_t *base;
	uint64_t used[ARENA_WORDS]; /* a bit for every two blocks */
};

/* 1 to SOFT_MAX_BLOCKS aligned blocks, or NULL. When the arena is full they come from the heap. */
uint8_t *arena_take(struct arena *arena, uint64_t nblocks);

/* Also takes what came from aligned_alloc(). */
void arena_give(struct arena *arena, uint8_t *blocks, uint64_t nblocks);
void arena_destroy(struct arena *arena);

#endif
