/* Making changes durable. */
#ifndef FS_CORE_COMMIT_H
#define FS_CORE_COMMIT_H

#include "fs/core/state.h"

/* May wait: until everything that has changed so far is durable. */
int commit_all(struct fs *fs);

/* May wait: for the commit that is running, or else as commit_all(). */
int commit_any(struct fs *fs);

/* May wait: until no commit is running. The headers and the slots then stay as they are, for as
 * long as the lock is held. */
void commit_await(struct fs *fs);

/* May wait. After commit_await(): commits, even if the tree has not changed, and starts from what
 * the caller has put in fs->next_record. */
int commit_next_record(struct fs *fs);

/* The memory of what is dirty or frozen, which only the end of a commit frees. */
uint64_t commit_held_bytes(const struct fs *fs);
void commit_schedule(struct fs *fs);

/* The worker thread: timed commits, discards and orphans. */
void *commit_worker(void *arg);

#endif
