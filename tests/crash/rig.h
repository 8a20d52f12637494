/* Devices in memory that record every write, discard and flush, and the states that a power cut
 * could leave them in. Blocks are immutable and shared, so a state costs little to build. */
#ifndef TESTS_CRASH_RIG_H
#define TESTS_CRASH_RIG_H

#include <pthread.h>

#include "driver/block/block.h"

#define RIG_MAX_DEVICES 4
#define RIG_DEVICE_BLOCKS 4096
#define RIG_SPARE_BLOCKS 256 /* by which a new disk's size may be raised without rig_grow() */

/* A device may answer one of a commit's flushes without doing it. */
enum rig_lie {
	RIG_HONEST,
	RIG_SKIPS_FLUSH_BEFORE_RECORD,
	RIG_SKIPS_FLUSH_AFTER_RECORD,
};

struct rig_disk {
	struct block_dev dev;
	struct rig *rig;
	uint64_t grown_bytes; /* its size after rig_grow(), until dev.size_bytes follows */
	bool header_written;  /* since the last flush */
	size_t nblocks;       /* in each of the next two */
	const char **start;   /* before the first event; NULL is zeros */
	const char **now;
};

/* A BLOCK_READ stands for growth, and its `block` is where the disk ended before. */
struct rig_event {
	enum block_op op;
	unsigned disk;
	uint64_t block, nblocks;
	const char *data;
};

struct rig {
	unsigned ndevs;
	struct block_dev *devs[RIG_MAX_DEVICES];
	enum rig_lie lie;

	pthread_mutex_t lock; /* guards the rest, and what the disks hold */
	struct rig_event *events;
	size_t nevents, capacity;
	struct rig_memory *memory;
	struct rig_disk disks[];
};

/* What became of the requests that no flush had covered. */
struct rig_tally {
	uint64_t nlost, nkept, ntorn;
};

struct rig *rig_create(unsigned ndevs);
void rig_destroy(struct rig *rig);

/* Fills a disk from tests/data/`name`.img.gz. Tests run from the top of the source tree. */
bool rig_load(struct rig *rig, unsigned disk, const char *name);

/* Adds `nblocks` to a disk that is in use. */
void rig_grow(struct rig *rig, unsigned disk, uint64_t nblocks);

/* Zeros a disk's first MiB, in a rig that has had no event. */
void rig_wipe_header(struct rig *rig, unsigned disk);

/* Memory that lasts as long as the rig. */
void *rig_alloc(struct rig *rig, size_t len_bytes);

/* How many events there have been. */
size_t rig_clock(struct rig *rig);

/* These two make a rig from `rig` as it was at `clock`, and it must not outlive `rig`. A kill loses
 * nothing, and leaves unflushed what was so. A cut keeps what was flushed, and of the rest any
 * sectors in any order. */
struct rig *rig_kill(const struct rig *rig, size_t clock);
struct rig *rig_cut(const struct rig *rig, size_t clock, uint64_t *rng, struct rig_tally *tally);

#endif
