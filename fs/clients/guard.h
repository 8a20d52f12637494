/* Guards keep the kernel's writeback of mapped pages off bytes that the daemon has just changed.
 *
 * A store through a mapping dirties a whole page, of whatever size. If the page was cached before
 * the change, the kernel sends the old bytes back beside the stored ones. No lock of the kernel's
 * keeps such stores out, so a guard stands from before the change until those pages are gone. */
#ifndef FS_CLIENTS_GUARD_H
#define FS_CLIENTS_GUARD_H

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>
#include <sys/types.h>

struct fs;

/* The two maps have a bit for each block, and may be NULL. */
struct guard_range {
	uint64_t off_bytes, end_bytes;
	const uint32_t *written; /* from the range's first whole block: those that change */
	atomic_uint *fresh;      /* from its first block, zeroed: those cached anew since */
};

struct guard {
	/* Set before it is raised. */
	uint64_t ino;
	struct guard_range *ranges; /* they ascend, and do not overlap */
	size_t nranges;

	sem_t settled; /* posted once `changed` is known */
	atomic_bool changed;
	LIST_ENTRY(guard) link;
};

static inline uint64_t guard_end_bytes(const struct guard *guard)
{
	return guard->nranges ? guard->ranges[guard->nranges - 1].end_bytes : 0;
}

struct guards {
	struct fs *fs;
	atomic_uint count;
	/* A change to the list takes both locks, in this order, and a walk either. */
	pthread_rwlock_t writeback_lock; /* held, shared, while pages are written */
	pthread_mutex_t lock;
	LIST_HEAD(, guard) list;
};

void guards_init(struct guards *guards, struct fs *fs);

/* The change goes between the first two calls, and the dropping of pages between the last two. */
void guard_raise(struct guards *guards, struct guard *guard);
void guard_settle(struct guard *guard, bool changed);
void guard_lower(struct guards *guards, struct guard *guard);

/* Call it before serving a read or write that fills the kernel's cache. The whole blocks of that
 * range are then up to date there, and later stores to them count. */
void guards_note_fill(struct guards *guards, uint64_t ino, uint64_t off_bytes, uint64_t len_bytes);

/* Writes mapped pages that the kernel sends back. Returns `len_bytes` or -errno. */
ssize_t guards_write_back(struct guards *guards, uint64_t ino, const char *buf, size_t len_bytes,
			  uint64_t off_bytes);

#endif
