/* Adds counters up, and turns them into statistics. */
#include "driver/proto/counters.h"

static void add_words(unsigned long long *sum, const unsigned long long *more, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		unsigned long long value = __atomic_load_n(&more[i], __ATOMIC_RELAXED);

		if (value)
			__atomic_fetch_add(&sum[i], value, __ATOMIC_RELAXED);
	}
}

void counters_sum(struct gnv_counters *sum, const struct gnv_counters *more)
{
	if (!sum)
		return;
	add_words(sum->count, more->count, GNV_NCOUNTERS);
	add_words(sum->latency, more->latency, GNV_LATENCY_BUCKETS);
}

void counters_subtract(struct gnv_counters *counters, const struct gnv_counters *earlier)
{
	for (size_t i = 0; i < GNV_NCOUNTERS; i++)
		counters->count[i] -= gnv_min(counters->count[i], earlier->count[i]);
	for (size_t i = 0; i < GNV_LATENCY_BUCKETS; i++)
		counters->latency[i] -= gnv_min(counters->latency[i], earlier->latency[i]);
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

struct gnv_stats counters_digest(const struct gnv_counters *counters)
{
	struct gnv_counters now = { 0 };

	counters_sum(&now, counters);
	return (struct gnv_stats){
		.size = sizeof(struct gnv_stats),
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
}
