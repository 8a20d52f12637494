/* A set of a volume's blocks. A group takes memory only while it is partly in the set. */
#ifndef MKFS_FSCK_BLOCK_SET_H
#define MKFS_FSCK_BLOCK_SET_H

#include "fs/core/space/space.h"

struct block_set {
	struct set_group {
		uint64_t *words; /* NULL if the group is empty or full */
		uint64_t count;
	} * groups;
	uint64_t ngroups;
	uint64_t count;
};

int block_set_init(struct block_set *set, uint64_t ngroups);
void block_set_destroy(struct block_set *set);
int block_set_add(struct block_set *set, struct run run);

/* The first block of `run` that is in the set, or with `member` false is not; or the run's end. */
uint64_t block_set_find(const struct block_set *set, struct run run, bool member);

static inline bool block_set_meets(const struct block_set *set, struct run run)
{
	return block_set_find(set, run, true) != run_end(run);
}

/* Fills BITMAP_WORDS. */
void block_set_bitmap(const struct block_set *set, uint64_t group, uint64_t *words);

#endif
