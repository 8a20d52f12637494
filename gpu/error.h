/* The message behind gnv_last_error(). */
#ifndef GPU_ERROR_H
#define GPU_ERROR_H

#include <string.h>

#include "common/diag.h"

/* This thread's. */
struct diag *error_diag(void);

/* Both return `err`, which is negative. */
#define fail(err, ...) diag_set(error_diag(), err, __VA_ARGS__)
static inline int fail_errno(int err, const char *what)
{
	return fail(err, "%s: %s", what, strerror(-err));
}

#endif
