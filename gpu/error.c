/* What the library says of itself: its version, and each thread's last error. */
#include "gpu/error.h"

#include "gpunvme.h"

struct diag *error_diag(void)
{
	static _Thread_local struct diag diag;

	return &diag;
}

const char *gnv_last_error(void)
{
	return error_diag()->text;
}

const char *gnv_version(void)
{
	return GNV_VERSION_STRING;
}
