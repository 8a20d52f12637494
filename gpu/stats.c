/* The calls that give statistics. */
#include "gpu/stats.h"

#include <errno.h>

#include "gpu/error.h"
#include "gpu/file.h"
#include "gpu/remote.h"
#include "gpu/sized.h"

static void add_words(unsigned long long *sum, const unsigned long long *more, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		unsigned long long value = __atomic_load_n(&more[i], __ATOMIC_RELAXED);

		if (value)
			__atomic_fetch_add(&sum[i], value, __ATOMIC_RELAXED);
	}
}

void stats_sum(struct gnv_counters *sum, const struct gnv_counters *more)
{
	add_words(sum->count, more->count, GNV_NCOUNTERS);
	add_words(sum->latency, more->latency, GNV_LATENCY_BUCKETS);
}

void stats_add_queue(gnv_file *file, struct channel *channel, uint32_t queue,
		     const struct gnv_counters *counters)
{
	(void)channel, (void)queue;
	stats_sum(&file->counters, counters);
}

/* The middle of the bucket that holds the given thousandth. */
static uint64_t percentile_ns(const struct gnv_counters *counters, unsigned thousandths)
{
	unsigned long long total = 0, below = 0;

	for (uint32_t i = 0; i < GNV_LATENCY_BUCKETS; i++)
		total += counters->latency[i];
	for (uint32_t i = 0; total && i < GNV_LATENCY_BUCKETS; i++) {
		uint32_t doublings = i < 8 ? 0 : i / 4 - 1;

		below += counters->latency[i];
		if (below * 1000 >= total * thousandths)
			return (UINT64_C(2) * (i - 4 * doublings) + 1)
			       << (doublings + GNV_LATENCY_SHIFT - 1);
	}
	return 0;
}

int stats_export(const struct gnv_counters *counters, struct gnv_stats *out)
{
	struct gnv_counters now = { 0 };
	struct gnv_stats ours;

	stats_sum(&now, counters);
	ours = (struct gnv_stats){
		.commands = now.count[GNV_COMMANDS],
		.bytes_in_place = now.count[GNV_BYTES_IN_PLACE],
		.bytes_staged = now.count[GNV_BYTES_STAGED],
		.bytes_written = now.count[GNV_BYTES_WRITTEN],
		.doorbells = now.count[GNV_DOORBELLS],
		.polls = now.count[GNV_POLLS],
		.idle_polls = now.count[GNV_IDLE_POLLS],
		.completions = now.count[GNV_COMPLETIONS],
		.slot_waits = now.count[GNV_SLOT_WAITS],
		.bank_waits = now.count[GNV_BANK_WAITS],
		.errors = now.count[GNV_ERRORS],
		.resets = now.count[GNV_RESETS],
		.cache_hits = now.count[GNV_CACHE_HITS],
		.cache_misses = now.count[GNV_CACHE_MISSES],
		.latency_p50_ns = percentile_ns(&now, 500),
		.latency_p99_ns = percentile_ns(&now, 990),
		.latency_p999_ns = percentile_ns(&now, 999),
	};
	return sized_copy_out(out, &ours, sizeof(ours));
}

int gnv_get_stats(const gnv_file *file, struct gnv_stats *stats)
{
	return file ? stats_export(&file->counters, stats)
		    : fail(-EBADF, "the file handle is NULL");
}

int gnv_get_volume_stats(gnv_file *file, struct gnv_volume_stats *stats)
{
	struct gnv_volume_stats ours;
	int err = file_attach(file);

	if (err)
		return err;
	if (file->session->path == PATH_LOCAL)
		return fail(-ENOTSUP, "no daemon serves this file: %s", file->reason.text);
	return remote_stats(file->session, &ours) ?: sized_copy_out(stats, &ours, sizeof(ours));
}
