/* A set of ranges that may overlap. Each call takes logarithmic time, plus what it finds. */
#ifndef FS_CORE_INTERVALS_H
#define FS_CORE_INTERVALS_H

#include <stdbool.h>
#include <stdint.h>

/* Its owner embeds it, and sets the first two fields. A set is a pointer to one, or NULL. */
struct interval {
	uint64_t first, end;
	uint64_t subtree_end; /* the largest */
	struct interval *child[2];
};

void intervals_add(struct interval **set, struct interval *interval);
void intervals_remove(struct interval **set, struct interval *interval);

/* Calls `fn`, which must not change the set, for each one that overlaps [first, end). */
void intervals_visit(struct interval *set, uint64_t first, uint64_t end,
		     void (*fn)(struct interval *interval, void *ctx), void *ctx);

/* Whether any has `at`. Lowers *end, if need be, so that the answer holds for all of [at, *end). */
bool intervals_cover(const struct interval *set, uint64_t at, uint64_t *end);

#endif
