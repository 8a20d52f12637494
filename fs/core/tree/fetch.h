/* Lookups that read the nodes they miss with fs->lock dropped. */
#ifndef FS_CORE_TREE_FETCH_H
#define FS_CORE_TREE_FETCH_H

#include "fs/core/state.h"

struct fetch {
	struct node_fetch node;
	unsigned nattempts;
	bool met_wide_step;
};

void fetch_attempt(struct fs *fs, struct fetch *fetch);
bool fetch_missed(struct fs *fs, struct fetch *fetch);

/* May wait. Gives the value of `lookups`, which it evaluates again after reading each node that
 * they miss, and after a wide step whose inode they load. They must not wait or change the tree,
 * and may leave a trace only if every one succeeded. The lock has been held since their last
 * evaluation began. */
#define fetching(fs, lookups)                                                                      \
	__extension__({                                                                            \
		struct fetch fetch_ = { .nattempts = 0 };                                          \
		__typeof__(lookups) result_;                                                       \
		do {                                                                               \
			fetch_attempt(fs, &fetch_);                                                \
			result_ = (lookups);                                                       \
		} while (fetch_missed(fs, &fetch_));                                               \
		result_;                                                                           \
	})

#endif
