/* The list of guards, and writeback that goes around them. */
#include "fs/clients/guard.h"

#include <errno.h>

#include "common/util.h"
#include "fs/core/fs.h"

struct byte_range {
	uint64_t from, to;
};

void guards_init(struct guards *guards, struct fs *fs)
{
	*guards = (struct guards){
		.fs = fs,
		.writeback_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
}

void guard_raise(struct guards *guards, struct guard *guard)
{
	guard->changed = false;
	sem_init(&guard->settled, 0, 0);
	pthread_rwlock_wrlock(&guards->writeback_lock);
	pthread_mutex_lock(&guards->lock);
	LIST_INSERT_HEAD(&guards->list, guard, link);
	pthread_mutex_unlock(&guards->lock);
	guards->count++;
	pthread_rwlock_unlock(&guards->writeback_lock);
}

void guard_settle(struct guard *guard, bool changed)
{
	guard->changed = changed;
	sem_post(&guard->settled);
}

void guard_lower(struct guards *guards, struct guard *guard)
{
	pthread_rwlock_wrlock(&guards->writeback_lock);
	pthread_mutex_lock(&guards->lock);
	LIST_REMOVE(guard, link);
	pthread_mutex_unlock(&guards->lock);
	guards->count--;
	pthread_rwlock_unlock(&guards->writeback_lock);
	sem_destroy(&guard->settled);
}

/* The index of the first range that ends after `off_bytes`. */
static size_t find_range(const struct guard *guard, uint64_t off_bytes)
{
	size_t low = 0, high = guard->nranges;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (guard->ranges[middle].end_bytes <= off_bytes)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static void note_fill(const struct guard *guard, uint64_t off_bytes, uint64_t end_bytes)
{
	for (size_t i = find_range(guard, off_bytes);
	     i < guard->nranges && guard->ranges[i].off_bytes < end_bytes; i++) {
		const struct guard_range *range = &guard->ranges[i];
		uint64_t first = range->off_bytes / BLOCK_BYTES;
		uint64_t end =
			MIN(div_round_up(range->end_bytes, BLOCK_BYTES), end_bytes / BLOCK_BYTES);

		for (uint64_t at = MAX(first, div_round_up(off_bytes, BLOCK_BYTES));
		     range->fresh && at < end; at++)
			range->fresh[(at - first) / 32] |= 1U << (at - first) % 32;
	}
}

/* A fill that comes before the change is settled needs no note: its page is about to be dropped. */
void guards_note_fill(struct guards *guards, uint64_t ino, uint64_t off_bytes, uint64_t len_bytes)
{
	struct guard *guard;

	if (!guards->count)
		return;
	pthread_mutex_lock(&guards->lock);
	LIST_FOREACH(guard, &guards->list, link)
		if (guard->ino == ino && guard->changed)
			note_fill(guard, off_bytes, off_bytes + len_bytes);
	pthread_mutex_unlock(&guards->lock);
}

static bool has_changed(struct guard *guard)
{
	while (sem_wait(&guard->settled))
		continue;
	sem_post(&guard->settled);
	return guard->changed;
}

/* `block` has some of the range. */
static bool covers(const struct guard_range *range, uint64_t block)
{
	uint64_t index = block - range->off_bytes / BLOCK_BYTES;
	uint64_t first_whole = div_round_up(range->off_bytes, BLOCK_BYTES);

	if (range->fresh && range->fresh[index / 32] >> index % 32 & 1)
		return false;
	if (!range->written || block < first_whole || block >= range->end_bytes / BLOCK_BYTES)
		return true;
	index = block - first_whole;
	return range->written[index / 32] >> index % 32 & 1;
}

/* The first bytes of `run` that the guard covers, up to a block's end; or none, at run.to. */
static struct byte_range first_covered(struct guard *guard, struct byte_range run)
{
	for (size_t i = find_range(guard, run.from);
	     i < guard->nranges && guard->ranges[i].off_bytes < run.to; i++) {
		const struct guard_range *range = &guard->ranges[i];
		uint64_t from = MAX(range->off_bytes, run.from), to = MIN(range->end_bytes, run.to);

		for (uint64_t next; from < to && has_changed(guard); from = next) {
			next = MIN(round_down(from, BLOCK_BYTES) + BLOCK_BYTES, to);
			if (covers(range, from / BLOCK_BYTES))
				return (struct byte_range){ from, next };
		}
	}
	return (struct byte_range){ run.to, run.to };
}

/* Cuts *run down to its first bytes that no guard covers, which may be none. Needs the lock. */
static void first_unguarded(struct guards *guards, uint64_t ino, struct byte_range *run)
{
	struct guard *guard;

	LIST_FOREACH(guard, &guards->list, link) {
		struct byte_range covered;

		if (guard->ino != ino)
			continue;
		covered = first_covered(guard, *run);
		if (covered.from == run->from) {
			*run = (struct byte_range){ covered.to, covered.to };
			return;
		}
		run->to = covered.from;
	}
}

/* The kernel would take a short write for a whole one, so this gives the error. */
ssize_t guards_write_back(struct guards *guards, uint64_t ino, const char *buf, size_t len_bytes,
			  uint64_t off_bytes)
{
	uint64_t end_bytes = off_bytes + len_bytes;
	ssize_t count = 0;

	pthread_rwlock_rdlock(&guards->writeback_lock);
	for (uint64_t at = off_bytes; at < end_bytes && count >= 0;) {
		struct byte_range run = { at, end_bytes };

		first_unguarded(guards, ino, &run);
		count = run.from == run.to ? 0
					   : fs_write(guards->fs, ino, buf + (run.from - off_bytes),
						      run.to - run.from, run.from)
						     ?: -EIO;
		at = run.from + (uint64_t)MAX(count, 0);
	}
	pthread_rwlock_unlock(&guards->writeback_lock);
	return count < 0 ? count : (ssize_t)len_bytes;
}
