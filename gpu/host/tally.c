/* Adds a call's counts to those of its files, their leases and its queues. */
#include "gpu/host/tally.h"

#include "gpu/file.h"

#define SETTLE_EVERY_NS (20 * NS_PER_MS) /* so that `gpunvme top` sees a long call at work */

void tally_begin(struct tally *tally, const struct channel *channel, struct gnv_counters *queues)
{
	*tally = (struct tally){ .channel = channel, .queues = queues };
}

static void settle_own(struct tally *tally)
{
	if (!tally->lease)
		return;
	counters_sum(tally->file ? &tally->file->counters : NULL, &tally->own);
	counters_sum(tally->lease->counters, &tally->own);
	tally->own = (struct gnv_counters){ 0 };
	tally->file = NULL;
	tally->lease = NULL;
}

void tally_settle(struct tally *tally)
{
	settle_own(tally);
	for (; tally->touched; tally->touched &= tally->touched - 1) {
		int member = __builtin_ctzll(tally->touched);

		counters_sum(tally->channel->handles[member].counters, &tally->queues[member]);
	}
}

void tally_turn_to(struct tally *tally, const struct host_segment *segment)
{
	if (segment->file ? segment->file == tally->file : segment->lease == tally->lease)
		return;
	settle_own(tally);
	tally->file = segment->file;
	tally->lease = segment->lease;
}

void tally_command(struct tally *tally, const struct host_segment *segment, uint32_t member,
		   uint64_t sent_ns, uint64_t time_ns)
{
	uint32_t bucket = gnv_latency_bucket(time_ns - sent_ns);

	if (time_ns >= tally->due_ns) {
		if (tally->due_ns)
			tally_settle(tally);
		tally->due_ns = time_ns + SETTLE_EVERY_NS;
	}
	tally_turn_to(tally, segment);
	tally_add(tally, member, GNV_COMMANDS, 1);
	tally->own.latency[bucket]++;
	tally_queue(tally, member)->latency[bucket]++;
}
