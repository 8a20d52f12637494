/* A host call's statistics. It counts in memory of its own, and adds to the counters that threads
 * share when it ends or turns to another file, and now and then if it is long. */
#ifndef GPU_HOST_TALLY_H
#define GPU_HOST_TALLY_H

#include "gpu/host/segment.h"

struct tally {
	const struct channel *channel;
	uint64_t due_ns;

	/* Whose `own` is. The daemon sums a file's leases, so any one of them will do. */
	gnv_file *file;
	struct lease *lease;
	struct gnv_counters own;

	uint64_t touched;            /* a bit for each member */
	struct gnv_counters *queues; /* for each member; zeroed when first touched */
};

void tally_begin(struct tally *tally, const struct channel *channel, struct gnv_counters *queues);

/* Adds all to the shared counters. After it, the tally refers to no file or lease. */
void tally_settle(struct tally *tally);

/* Turns to the segment, and counts a command of it that ended at `time_ns`. */
void tally_command(struct tally *tally, const struct host_segment *segment, uint32_t member,
		   uint64_t sent_ns, uint64_t time_ns);

/* What is counted from now on, or has had no owner so far, is this segment's. */
void tally_turn_to(struct tally *tally, const struct host_segment *segment);

static inline struct gnv_counters *tally_queue(struct tally *tally, uint32_t member)
{
	if (!(tally->touched >> member & 1)) {
		tally->touched |= UINT64_C(1) << member;
		tally->queues[member] = (struct gnv_counters){ 0 };
	}
	return &tally->queues[member];
}

static inline void tally_add(struct tally *tally, uint32_t member, enum gnv_counter which,
			     uint64_t count)
{
	tally->own.count[which] += count;
	tally_queue(tally, member)->count[which] += count;
}

#endif
