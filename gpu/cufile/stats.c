/* cuFile's statistics, which count this library's calls. */
#include <stdatomic.h>

#include "common/util.h"
#include "gpu/cufile/cuda.h"
#include "gpu/cufile/dropin.h"

#define MAX_LEVEL 3
#define SUBMIT 0
#define COMPLETE 1

static atomic_int level;
static atomic_bool counting;

/* Guards the rest. Rates and means are worked out when they are asked for. */
DROPIN_LOCK(lock)
static bool stopped;
static uint64_t counted_ns, since_ns;
static struct dropin_stats_3 all;
static struct dropin_stats_1 *const basic = &all.detailed.basic;

/* Needs the lock. Call it after a change of the level or of `stopped`, too. */
static void keep_time(void)
{
	uint64_t now = now_ns();

	counted_ns += counting ? now - since_ns : 0;
	since_ns = now;
	counting = level && !stopped;
}

static void add(struct dropin_outcomes *outcomes, bool ok, uint64_t count)
{
	*(ok ? &outcomes->ok : &outcomes->failed) += count;
}

static int gpu_of(const void *ptr)
{
	int gpu = -1;

	if (level == MAX_LEVEL)
		dropin_memory_type(ptr, &gpu);
	return gpu < DROPIN_NGPUS ? gpu : -1;
}

struct stats_transfer stats_begin(enum stats_call call, enum gnv_direction direction,
				  const struct handle *handle, const void *buf)
{
	if (!counting)
		return (struct stats_transfer){ 0 };
	return (struct stats_transfer){ now_ns(), call, direction, gpu_of(buf),
					handle && handle_is_on_ssd(handle) };
}

/* Below 4 KiB, then below 8, and so on. */
static unsigned bucket_of(uint64_t nbytes)
{
	return MIN(63U - (unsigned)__builtin_clzll(nbytes >> 11 | 1), DROPIN_NBUCKETS - 1U);
}

static void add_to_gpu(const struct stats_transfer *transfer, off_t off, ssize_t result,
		       uint64_t us)
{
	struct dropin_gpu_stats *gpu = &all.gpus[transfer->gpu];
	bool reads = transfer->direction == GNV_READ;
	struct dropin_gpu_flow *flow = reads ? &gpu->reads : &gpu->writes;

	flow->ncalls++;
	flow->total_us += us;
	++*(transfer->on_ssd ? &flow->nby_peer_dma : &flow->nby_host);
	if (result < 0) {
		++*(reads ? &gpu->nfailed_reads : &gpu->nfailed_writes);
		return;
	}
	flow->bytes += (uint64_t)result;
	flow->nragged += (off | result) % 4096 != 0;
}

void stats_end(const struct stats_transfer *transfer, off_t off, ssize_t result)
{
	uint64_t nbytes = (uint64_t)MAX(result, 0), us;
	bool is_vector = transfer->call == STATS_VECTOR, ok = result >= 0;
	struct dropin_flow *flow = is_vector ? &basic->vector : &basic->plain;
	unsigned way = transfer->direction == GNV_WRITE;

	if (!transfer->start_ns)
		return;
	us = (now_ns() - transfer->start_ns) / 1000;
	lock_take();
	if (transfer->call == STATS_BATCH_ENTRY) {
		add(&basic->completions, ok, 1);
		add(&basic->entries_ended, ok, 1);
		basic->batch_bytes[way] += nbytes;
		basic->batch_total_us[COMPLETE] += us;
	} else {
		add(is_vector ? &basic->vector_transfers[way] : &basic->transfers[way], ok, 1);
		flow->bytes[way] += nbytes;
		flow->total_us[way] += us;
	}
	all.detailed.sizes[way][bucket_of(nbytes)] += ok;
	if (transfer->gpu >= 0)
		add_to_gpu(transfer, off, result, us);
	lock_drop();
}

struct dropin_status stats_count(size_t member_off, struct dropin_status status)
{
	if (!counting)
		return status;
	lock_take();
	add((struct dropin_outcomes *)((char *)basic + member_off), !status.code, 1);
	lock_drop();
	return status;
}

void stats_count_submission(uint64_t start_ns, const struct gnv_io *ios, unsigned count, bool ok)
{
	if (!counting)
		return;
	lock_take();
	add(&basic->submissions, ok, 1);
	add(&basic->entries_started, ok, count);
	basic->batch_total_us[SUBMIT] += (now_ns() - start_ns) / 1000;
	basic->last_batch_bytes[0] = basic->last_batch_bytes[1] = 0;
	for (unsigned i = 0; ok && i < count; i++)
		basic->last_batch_bytes[ios[i].direction == GNV_WRITE] += ios[i].n;
	lock_drop();
}

void stats_count_buffer(const void *base, size_t len_bytes, bool ok)
{
	int gpu = counting ? gpu_of(base) : -1;
	struct dropin_gpu_stats *counts = &all.gpus[MAX(gpu, 0)];

	if (gpu < 0)
		return;
	lock_take();
	if (len_bytes) {
		counts->nregistrations++;
		++*(ok ? &counts->nregistered : &counts->nrefused);
		counts->registered_bytes += ok ? len_bytes : 0;
	} else {
		counts->nderegistered += ok;
	}
	lock_drop();
}

struct dropin_status cuFileSetStatsLevel(int wanted)
{
	if (wanted < 0 || wanted > MAX_LEVEL)
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL, "the level is not 0 to 3");
	lock_take();
	level = wanted;
	keep_time();
	lock_drop();
	return DROPIN_OK;
}

struct dropin_status cuFileGetStatsLevel(int *out)
{
	if (!out)
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL, "no place for the result");
	*out = level;
	return DROPIN_OK;
}

static struct dropin_status set_stopped(bool stop)
{
	lock_take();
	stopped = stop;
	keep_time();
	lock_drop();
	return DROPIN_OK;
}

struct dropin_status cuFileStatsStart(void)
{
	return set_stopped(false);
}

struct dropin_status cuFileStatsStop(void)
{
	return set_stopped(true);
}

struct dropin_status cuFileStatsReset(void)
{
	lock_take();
	keep_time();
	counted_ns = 0;
	all = (struct dropin_stats_3){ 0 };
	lock_drop();
	return DROPIN_OK;
}

static uint64_t per_second(uint64_t count)
{
	return counted_ns ? (uint64_t)((double)count * NS_PER_S / (double)counted_ns) : 0;
}

static void derive_calls(struct dropin_outcomes calls, uint64_t total_us, uint64_t *mean_us,
			 uint64_t *calls_per_s)
{
	*mean_us = total_us / MAX(calls.ok + calls.failed, 1);
	*calls_per_s = per_second(calls.ok);
}

static void derive_flow(struct dropin_flow *flow, const struct dropin_outcomes *calls)
{
	for (unsigned i = 0; i < 2; i++) {
		flow->bytes_per_s[i] = per_second(flow->bytes[i]);
		derive_calls(calls[i], flow->total_us[i], &flow->mean_us[i], &flow->calls_per_s[i]);
	}
}

static void derive_gpu_flow(struct dropin_gpu_flow *flow)
{
	flow->bytes_per_s = per_second(flow->bytes);
	flow->percent_busy = MIN(per_second(flow->total_us) / 10000, 100);
}

static struct dropin_status take(const char *call, int least_level, const void *place,
				 struct dropin_stats_3 *out)
{
	if (!place || level < least_level)
		return dropin_refuse(call, DROPIN_BAD_VALUE, EINVAL,
				     "no place for the result, or cuFileSetStatsLevel() was lower");
	lock_take();
	keep_time();
	derive_flow(&basic->plain, basic->transfers);
	derive_flow(&basic->vector, basic->vector_transfers);
	for (unsigned i = 0; i < 2; i++) {
		basic->batch_bytes_per_s[i] = per_second(basic->batch_bytes[i]);
		derive_calls(i == SUBMIT ? basic->submissions : basic->completions,
			     basic->batch_total_us[i], &basic->batch_mean_us[i],
			     &basic->batch_calls_per_s[i]);
	}
	basic->all_submissions = basic->submissions;
	for (unsigned i = 0; i < DROPIN_NGPUS; i++) {
		derive_gpu_flow(&all.gpus[i].reads);
		derive_gpu_flow(&all.gpus[i].writes);
	}
	*out = all;
	lock_drop();
	return DROPIN_OK;
}

struct dropin_status cuFileGetStatsL1(struct dropin_stats_1 *out)
{
	struct dropin_stats_3 copy = { 0 };
	struct dropin_status status = take(__func__, 1, out, &copy);

	if (out && !status.code)
		*out = copy.detailed.basic;
	return status;
}

struct dropin_status cuFileGetStatsL2(struct dropin_stats_2 *out)
{
	struct dropin_stats_3 copy = { 0 };
	struct dropin_status status = take(__func__, 2, out, &copy);

	if (out && !status.code)
		*out = copy.detailed;
	return status;
}

struct dropin_status cuFileGetStatsL3(struct dropin_stats_3 *out)
{
	struct dropin_status status = take(__func__, 3, out, out);
	int ngpus;

	dropin_load_cuda();
	if (!out || status.code || !cuda.device_uuid || cuda.count_devices(&ngpus))
		return status;
	out->ngpus = (uint32_t)MIN(ngpus, DROPIN_NGPUS);
	for (uint32_t i = 0; i < out->ngpus; i++)
		cuda.device_uuid(out->gpus[i].uuid, (int)i);
	return status;
}
