/* The calls about the driver as a whole, which has nothing to open or to tune; and the log. */
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "gpu/cufile/dropin.h"

/* 1.8.0, the first with all of these calls. Clients look for later ones by the number. */
#define CUFILE_VERSION 1080

static atomic_uint epoch;

/* Guards the two below. */
DROPIN_LOCK(lock)
static unsigned nusers;

/* Clients take a module version of 0 to mean that they must not use cuFile. */
static struct dropin_properties properties = {
	.module_major = 2,
	.module_minor = 17,
	.poll_kib = 4,
	.max_io_kib = 16384,
	.storage_bits = 1U << DROPIN_BIT_NVME,
	.control_bits = 1U << DROPIN_BIT_ANY_FILE,
	.feature_bits =
		1U << DROPIN_BIT_BATCHES | 1U << DROPIN_BIT_STREAMS | 1U << DROPIN_BIT_PARALLEL,
	.cache_kib = 131072,
	.cache_buffer_kib = 1024,
	.pinned_kib = UINT_MAX,
	.batch_entries = 256,
	.batch_timeout_ms = 5,
};

void dropin_log(const char *format, ...)
{
	const char *setting = secure_getenv("GPUNVME_CUFILE_LOG");
	char text[1200];
	va_list args;

	if (!setting || !*setting || !strcmp(setting, "0"))
		return;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	fprintf(stderr, "gpunvme: %s\n", text);
}

struct dropin_status dropin_refuse(const char *call, int code, int err, const char *why)
{
	dropin_log("%s: %s", call, why);
	errno = err;
	return (struct dropin_status){ code, 0 };
}

unsigned dropin_epoch(void)
{
	return epoch;
}

struct dropin_status cuFileDriverOpen(void)
{
	lock_take();
	nusers++;
	lock_drop();
	return DROPIN_OK;
}

/* Frees nothing: programs call it from destructors, after CUDA has gone, and while other libraries
 * in the process, which never opened the driver, still have handles. */
static struct dropin_status close_driver(void)
{
	lock_take();
	if (!nusers || !--nusers)
		epoch++;
	lock_drop();
	return DROPIN_OK;
}

struct dropin_status cuFileDriverClose(void)
{
	return close_driver();
}

struct dropin_status cuFileDriverClose_v2(void)
{
	return close_driver();
}

long cuFileUseCount(void)
{
	long count;

	lock_take();
	count = nusers;
	lock_drop();
	return count;
}

struct dropin_status cuFileGetVersion(int *version)
{
	if (!version)
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL, "no place for the result");
	*version = CUFILE_VERSION;
	return DROPIN_OK;
}

struct dropin_status cuFileDriverGetProperties(struct dropin_properties *out)
{
	if (!out)
		return dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL, "no place for the result");
	lock_take();
	*out = properties;
	lock_drop();
	return DROPIN_OK;
}

struct dropin_status cuFileDriverSetPollMode(bool poll, size_t threshold_kib)
{
	lock_take();
	properties.control_bits = 1U << DROPIN_BIT_ANY_FILE | (unsigned)poll << DROPIN_BIT_POLL;
	properties.poll_kib = threshold_kib;
	lock_drop();
	return DROPIN_OK;
}

struct dropin_status cuFileDriverSetMaxDirectIOSize(size_t kib)
{
	lock_take();
	properties.max_io_kib = kib;
	lock_drop();
	return DROPIN_OK;
}

static struct dropin_status set_limit(unsigned *limit, size_t kib)
{
	lock_take();
	*limit = (unsigned)MIN(kib, UINT_MAX);
	lock_drop();
	return DROPIN_OK;
}

struct dropin_status cuFileDriverSetMaxCacheSize(size_t kib)
{
	return set_limit(&properties.cache_kib, kib);
}

struct dropin_status cuFileDriverSetMaxPinnedMemSize(size_t kib)
{
	return set_limit(&properties.pinned_kib, kib);
}
