/* A block device in memory, which can fail, stall, and lose what was not flushed. */
#ifndef TESTS_UNIT_FS_MEMDEV_H
#define TESTS_UNIT_FS_MEMDEV_H

#include <pthread.h>
#include <stdatomic.h>

#include "driver/block/block.h"

struct memdev {
	struct block_dev dev;
	char name[24];
	char *bytes;
	size_t mapped_bytes;
	_Atomic uint64_t nrequests[BLOCK_DISCARD + 1];
	_Atomic uint64_t written_bytes, discarded_bytes;

	/* Counts down at each write and flush, and fails the one that brings it to zero. */
	_Atomic int64_t fail_countdown;
	const char *unreadable;  /* a read that covers this byte of `bytes` fails */
	const void *ignored_buf; /* writes from here are dropped, so that a test can be large */

	pthread_mutex_t lock; /* guards the rest */
	pthread_cond_t changed;
	bool stalls[BLOCK_DISCARD + 1];
	unsigned nstalled;
	bool keeps_undo;
	struct undo *undo; /* newest first */
};

/* It may later be given any size up to `max_bytes`. */
struct memdev *memdev_create(const char *name, uint64_t size_bytes, uint64_t max_bytes);

/* Makes requests of one kind wait, or lets them go. */
void memdev_stall(struct memdev *mem, enum block_op op, bool stall);
void memdev_await_stalled(struct memdev *mem);

/* Undoes every write and discard since the last flush. Set `keeps_undo` first. */
void memdev_cut_power(struct memdev *mem);

/* Writes, flushes and discards, so far. */
uint64_t memdev_nchanges(const struct memdev *mem);

#endif
