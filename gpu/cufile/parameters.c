/* cuFile's settings. Those for the log, statistics and compatibility mode have an effect. The rest
 * tune parts that gpunvme does not have, and are only given back. */
#include <limits.h>
#include <stdatomic.h>
#include <string.h>

#include "common/util.h"
#include "gpu/cufile/dropin.h"

#define MAX_SLABS 32

/* The defaults are NVIDIA's, since clients size their requests by them. */
static atomic_size_t sizes[DROPIN_NSIZES] = {
	0,    /* DROPIN_STATS_LEVEL, which stats.c keeps */
	128,  /* its thread pool's queue depth */
	8,    /* that pool's threads */
	1024, /* the KiB above which it splits a request */
	4,    /* into so many parts at most */
	[DROPIN_MAX_IO_KIB] = 16384,
	[DROPIN_CACHE_KIB] = 131072,
	[DROPIN_CACHE_BUFFER_KIB] = 1024,
	[DROPIN_PINNED_KIB] = SIZE_MAX,
	[DROPIN_BATCH_ENTRIES] = 256,
	[DROPIN_POLL_KIB] = 4,
	[DROPIN_BATCH_TIMEOUT_MS] = 5,
};
static atomic_bool switches[DROPIN_NSWITCHES] = {
	[DROPIN_ALLOWS_COMPAT] = true, [DROPIN_PARALLEL] = true
};
static atomic_uint peer_flags[DROPIN_NSTORAGES];
static atomic_bool wants_log;

struct slabs {
	int count;
	size_t kib[MAX_SLABS], nbuffers[MAX_SLABS];
};

/* Guards the three below. */
DROPIN_LOCK(lock)
static char texts[DROPIN_NTEXTS][PATH_MAX] = { [DROPIN_LOG_LEVEL] = "ERROR" };
static struct slabs host_slabs = { 3, { 4, 1024, 16384 }, { 128, 64, 64 } };
static struct slabs gpu_slabs = { 1, { 1024 }, { 128 } };

static struct dropin_status refuse(const char *call)
{
	return dropin_refuse(call, DROPIN_BAD_VALUE, EINVAL,
			     "an unknown parameter, a NULL argument, or a wrong length");
}

FILE *parameters_open_log(bool wanted_anyway)
{
	FILE *log;

	if (!wanted_anyway && !wants_log)
		return NULL;
	lock_take();
	log = *texts[DROPIN_LOG_PATH] ? fopen(texts[DROPIN_LOG_PATH], "ae") : NULL;
	lock_drop();
	return log ?: stderr;
}

bool parameters_allow_compat(void)
{
	return switches[DROPIN_ALLOWS_COMPAT];
}

struct dropin_status cuFileGetParameterSizeT(unsigned which, size_t *value)
{
	int level;

	if (which >= DROPIN_NSIZES || !value)
		return refuse(__func__);
	cuFileGetStatsLevel(&level);
	*value = which == DROPIN_STATS_LEVEL ? (size_t)level : sizes[which];
	return DROPIN_OK;
}

struct dropin_status cuFileSetParameterSizeT(unsigned which, size_t value)
{
	if (which >= DROPIN_NSIZES)
		return refuse(__func__);
	if (which == DROPIN_STATS_LEVEL)
		return cuFileSetStatsLevel((int)MIN(value, INT_MAX));
	sizes[which] = value;
	return DROPIN_OK;
}

struct dropin_status cuFileGetParameterMinMaxValue(unsigned which, size_t *least, size_t *most)
{
	if (which >= DROPIN_NSIZES || !least || !most)
		return refuse(__func__);
	*least = which == DROPIN_BATCH_ENTRIES;
	*most = which == DROPIN_STATS_LEVEL ? 3 : which == DROPIN_PINNED_KIB ? SIZE_MAX : UINT_MAX;
	return DROPIN_OK;
}

struct dropin_status cuFileGetParameterBool(unsigned which, bool *value)
{
	if (which >= DROPIN_NSWITCHES || !value)
		return refuse(__func__);
	*value = switches[which];
	return DROPIN_OK;
}

struct dropin_status cuFileSetParameterBool(unsigned which, bool value)
{
	if (which >= DROPIN_NSWITCHES)
		return refuse(__func__);
	switches[which] = value;
	return DROPIN_OK;
}

struct dropin_status cuFileGetParameterString(unsigned which, char *text, int room_bytes)
{
	int len;

	if (which >= DROPIN_NTEXTS || !text || room_bytes <= 0)
		return refuse(__func__);
	lock_take();
	len = snprintf(text, (size_t)room_bytes, "%s", texts[which]);
	lock_drop();
	return len < room_bytes ? DROPIN_OK : refuse(__func__);
}

struct dropin_status cuFileSetParameterString(unsigned which, const char *text)
{
	if (which >= DROPIN_NTEXTS || !text || strlen(text) >= sizeof(texts[0]))
		return refuse(__func__);
	lock_take();
	memcpy(texts[which], text, strlen(text) + 1);
	if (which == DROPIN_LOG_LEVEL)
		wants_log = !strcasecmp(text, "INFO") || !strcasecmp(text, "DEBUG") ||
			    !strcasecmp(text, "TRACE");
	lock_drop();
	return DROPIN_OK;
}

static struct dropin_status get_slabs(const char *call, const struct slabs *slabs, size_t *kib,
				      size_t *nbuffers, int count)
{
	bool fits;

	lock_take();
	fits = kib && nbuffers && count == slabs->count;
	for (int i = 0; fits && i < count; i++) {
		kib[i] = slabs->kib[i];
		nbuffers[i] = slabs->nbuffers[i];
	}
	lock_drop();
	return fits ? DROPIN_OK : refuse(call);
}

static struct dropin_status set_slabs(const char *call, struct slabs *slabs, const size_t *kib,
				      const size_t *nbuffers, int count)
{
	if (!kib || !nbuffers || count <= 0 || count > MAX_SLABS)
		return refuse(call);
	lock_take();
	slabs->count = count;
	memcpy(slabs->kib, kib, (size_t)count * sizeof(*kib));
	memcpy(slabs->nbuffers, nbuffers, (size_t)count * sizeof(*nbuffers));
	lock_drop();
	return DROPIN_OK;
}

struct dropin_status cuFileGetParameterPosixPoolSlabArray(size_t *kib, size_t *nbuffers, int count)
{
	return get_slabs(__func__, &host_slabs, kib, nbuffers, count);
}

struct dropin_status cuFileSetParameterPosixPoolSlabArray(const size_t *kib, const size_t *nbuffers,
							  int count)
{
	return set_slabs(__func__, &host_slabs, kib, nbuffers, count);
}

struct dropin_status cuFileGetParameterGpuBounceBufferSlabArray(size_t *kib, size_t *nbuffers,
								int count)
{
	return get_slabs(__func__, &gpu_slabs, kib, nbuffers, count);
}

struct dropin_status cuFileSetParameterGpuBounceBufferSlabArray(const size_t *kib,
								const size_t *nbuffers, int count)
{
	return set_slabs(__func__, &gpu_slabs, kib, nbuffers, count);
}

struct dropin_status cuFileDriverGetP2PFlags(unsigned storage, unsigned *flags)
{
	if (storage >= DROPIN_NSTORAGES || !flags)
		return refuse(__func__);
	*flags = peer_flags[storage];
	return DROPIN_OK;
}

struct dropin_status cuFileDriverSetP2PFlags(unsigned storage, unsigned flags)
{
	if (storage >= DROPIN_NSTORAGES)
		return refuse(__func__);
	peer_flags[storage] = flags;
	return DROPIN_OK;
}

static unsigned narrow(unsigned which)
{
	size_t value = sizes[which];

	return (unsigned)MIN(value, UINT_MAX);
}

/* Clients take a module version of 0 to mean that they must not use cuFile. */
struct dropin_status cuFileDriverGetProperties(struct dropin_properties *out)
{
	if (!out)
		return refuse(__func__);
	*out = (struct dropin_properties){
		.module_major = 2,
		.module_minor = 17,
		.poll_kib = sizes[DROPIN_POLL_KIB],
		.max_io_kib = sizes[DROPIN_MAX_IO_KIB],
		.storage_bits = 1U << DROPIN_BIT_NVME,
		.control_bits = (unsigned)switches[DROPIN_ALLOWS_COMPAT] << DROPIN_BIT_ANY_FILE |
				(unsigned)switches[DROPIN_POLLS] << DROPIN_BIT_POLL,
		.feature_bits = 1U << DROPIN_BIT_BATCHES | 1U << DROPIN_BIT_STREAMS |
				1U << DROPIN_BIT_PARALLEL,
		.cache_kib = narrow(DROPIN_CACHE_KIB),
		.cache_buffer_kib = narrow(DROPIN_CACHE_BUFFER_KIB),
		.pinned_kib = narrow(DROPIN_PINNED_KIB),
		.batch_entries = narrow(DROPIN_BATCH_ENTRIES),
		.batch_timeout_ms = narrow(DROPIN_BATCH_TIMEOUT_MS),
	};
	return DROPIN_OK;
}

struct dropin_status cuFileDriverSetPollMode(bool poll, size_t threshold_kib)
{
	switches[DROPIN_POLLS] = poll;
	return cuFileSetParameterSizeT(DROPIN_POLL_KIB, threshold_kib);
}

struct dropin_status cuFileDriverSetMaxDirectIOSize(size_t kib)
{
	return cuFileSetParameterSizeT(DROPIN_MAX_IO_KIB, kib);
}

struct dropin_status cuFileDriverSetMaxCacheSize(size_t kib)
{
	return cuFileSetParameterSizeT(DROPIN_CACHE_KIB, kib);
}

struct dropin_status cuFileDriverSetMaxPinnedMemSize(size_t kib)
{
	return cuFileSetParameterSizeT(DROPIN_PINNED_KIB, kib);
}
