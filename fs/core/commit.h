/* Making changes durable. */
#ifndef FS_CORE_COMMIT_H
#define FS_CORE_COMMIT_H

#include "fs/core/state.h"

/* May wait: until everything that has changed so far is durable. */
int commit_all(struct fs *fs);

/* May wait: for the commit that is running, or else as commit_all(). */
int commit_any(struct fs *fs);

/* The memory of what is dirty or frozen, which only the end of a commit frees. */
uint64_t commit_held_bytes(const struct fs *fs);
void commit_schedule(struct fs *fs);

/* The worker thread: timed commits, discards and orphans. */
void *commit_worker(void *arg);

#endif
