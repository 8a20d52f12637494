/* The calls about the driver as a whole, which has nothing to open; and the log. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/cufile/dropin.h"

#define CUFILE_VERSION 1200 /* 1.20, whose calls these are. Clients look for one by the number */

static atomic_uint epoch;

DROPIN_LOCK(lock)
static unsigned nusers;

void dropin_log(const char *format, ...)
{
	const char *setting = secure_getenv("GPUNVME_CUFILE_LOG");
	FILE *log = parameters_open_log(setting && *setting && strcmp(setting, "0") != 0);
	char text[1200];
	va_list args;

	if (!log)
		return;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	fprintf(log, "gpunvme: %s\n", text);
	if (log != stderr)
		fclose(log);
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
