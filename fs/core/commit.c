/* Commits, and the thread that starts them on time. */
#include <string.h>

#include "fs/core/commit.h"
#include "fs/core/names/orphan.h"
#include "fs/core/space/backing.h"
#include "fs/core/space/release.h"
#include "fs/core/txn.h"

#define DIRTY_SHARE 4 /* a commit starts when one part in this many of the cache is dirty */

static uint64_t cost_bytes(const struct fs *fs, uint64_t nnodes, uint64_t nbitmaps)
{
	return nnodes * btree_commit_node_bytes(&fs->tree) +
	       nbitmaps * (sizeof(struct bitmap) + BITMAP_BYTES);
}

static uint64_t dirty_bytes(const struct fs *fs)
{
	return cost_bytes(fs, fs->tree.ndirty, fs->space.ndirty) +
	       fs->space.freed.count * sizeof(struct run);
}

uint64_t commit_held_bytes(const struct fs *fs)
{
	return dirty_bytes(fs) + cost_bytes(fs, fs->tree.nfrozen, fs->space.nfrozen);
}

static bool over_dirty_limit(const struct fs *fs)
{
	return dirty_bytes(fs) > fs->vol.budget.limit_bytes / DIRTY_SHARE;
}

/* The worker's own reclaiming must not keep users' changes waiting. */
static void put_off_quiet_commit(struct fs *fs)
{
	if (!fs->quiet_due_ns || !pthread_equal(pthread_self(), fs->threads[0]))
		fs->quiet_due_ns = now_ns() + fs->options.quiet_ms * NS_PER_MS;
}

static uint64_t due_ns(const struct fs *fs)
{
	return MIN(fs->commit_due_ns, fs->quiet_due_ns ?: UINT64_MAX);
}

void commit_schedule(struct fs *fs)
{
	if (fs->options.quiet_ms)
		put_off_quiet_commit(fs);
	if (!fs->commit_due_ns)
		fs->commit_due_ns = now_ns() + fs->options.commit_ms * NS_PER_MS;
	else if (fs->committing || !over_dirty_limit(fs))
		return;
	pthread_cond_signal(&fs->wake);
}

/* Fixes what the commit will hold. Whatever changes from here on belongs to the next. */
static int freeze(struct fs *fs, struct io_batch *batch, struct run_list *freed)
{
	struct disk_record *record = fs->next_record;

	record->next_ino = fs->next_ino;
	record->ninodes = fs->ninodes;
	btree_freeze(&fs->tree, record, batch);
	*freed = fs->space.freed;
	fs->space.freed = (struct run_list){ 0 };
	fs->commit_due_ns = fs->quiet_due_ns = 0;
	return space_freeze(&fs->space, record, batch);
}

/* No lock is held. */
static int write_frozen(struct fs *fs, struct io_batch *batch)
{
	return csum_write_back_with(&fs->csums, batch) ?: record_store(&fs->vol, fs->next_record);
}

static void thaw(struct fs *fs, struct run_list *freed)
{
	struct disk_record *old = fs->vol.record;

	fs->vol.record = fs->next_record;
	fs->next_record = old;
	release_runs(fs, freed);
	space_thaw(&fs->space);
	space_rewind(&fs->space);
	btree_thaw(&fs->tree);
}

/* After a failure the frozen nodes stay cached, and the freed blocks held, so reads go on working
 * and the last commit is never touched. */
int commit_next_record(struct fs *fs)
{
	struct run_list freed = { 0 };
	struct io_batch batch;
	int err;

	fs->committing = true;
	fs_await_wide_step(fs);
	io_init(&batch, &fs->vol);
	err = fs->failed ? -EIO : freeze(fs, &batch, &freed);
	if (!err)
		err = write_buffer_drain(fs, write_buffer_freeze(&fs->write_buffer));
	if (!err) {
		fs_unlock(fs);
		err = write_frozen(fs, &batch);
		fs_lock(fs);
	}
	if (!txn_check(fs, err))
		thaw(fs, &freed);
	io_free(&batch);
	run_list_free(&freed);
	fs->committing = false;
	pthread_cond_broadcast(&fs->progress);
	if (fs->commit_due_ns || fs->discards.count)
		pthread_cond_signal(&fs->wake);
	return fs->failed ? -EIO : 0;
}

static void run_commit(struct fs *fs)
{
	memcpy(fs->next_record, fs->vol.record, record_bytes(fs->vol.record));
	commit_next_record(fs);
}

void commit_await(struct fs *fs)
{
	while (fs->committing)
		pthread_cond_wait(&fs->progress, &fs->lock);
}

static int commit_through(struct fs *fs, uint64_t generation)
{
	generation = MIN(generation, fs->tree.generation - !fs->tree.changed);
	while (!fs->failed && fs->vol.record->generation < generation) {
		if (fs->committing)
			pthread_cond_wait(&fs->progress, &fs->lock);
		else
			run_commit(fs);
	}
	return fs->failed ? -EIO : 0;
}

int commit_all(struct fs *fs)
{
	return commit_through(fs, UINT64_MAX);
}

int commit_any(struct fs *fs)
{
	return commit_through(fs, fs->vol.record->generation + 1);
}

int fs_sync(struct fs *fs)
{
	int err;

	fs_lock(fs);
	err = commit_all(fs);
	fs_unlock(fs);
	return err;
}

int fs_fsync(struct fs *fs, uint64_t ino)
{
	struct inode inode;
	int err;

	fs_lock(fs);
	err = fetching(fs, inode_load(fs, ino, &inode));
	if (!err)
		err = commit_through(fs, inode.disk.generation);
	fs_unlock(fs);
	return err;
}

static void worker_step(struct fs *fs)
{
	bool waiting = fs->commit_due_ns && fs->tree.changed && !fs->committing && !fs->failed;

	if (waiting && (over_dirty_limit(fs) || now_ns() >= due_ns(fs))) {
		run_commit(fs);
	} else if (release_work(fs)) {
		return;
	} else if (fs->orphan_cursor) {
		orphan_work(fs);
		fs_yield(fs);
	} else if (waiting) {
		struct timespec due = timespec_from_ns(due_ns(fs));

		pthread_cond_clockwait(&fs->wake, &fs->lock, CLOCK_MONOTONIC, &due);
	} else {
		pthread_cond_wait(&fs->wake, &fs->lock);
	}
}

void *commit_worker(void *arg)
{
	struct fs *fs = arg;

	fs_lock(fs);
	if (!fs->options.no_discard && backing_has_excess(fs))
		fs->untrimmed = (struct run){ 0, fs->vol.end_block };
	while (!fs->stopping)
		worker_step(fs);
	txn_give_back(fs);
	fs_unlock(fs);
	return NULL;
}
