/* Memory for keys: locked, left out of core dumps, and zeroed when it is freed. The child of a
 * fork() finds zeros in it. Thread-safe. */
#ifndef COMMON_CRYPTO_SECRET_H
#define COMMON_CRYPTO_SECRET_H

#include <errno.h>
#include <stddef.h>

#include "common/diag.h"

/* Zeroed, and aligned to 16 bytes. NULL if no more can be locked. */
void *secret_alloc(size_t len_bytes);
void secret_free(void *secret);

/* Locks the pages that hold these bytes, and leaves them out of core dumps, for good. */
int secret_protect(const void *ptr, size_t len_bytes);

/* After a call that has handled a key: zeros the stack below the caller, and on x86-64 and AArch64
 * the vector registers, which core dumps and signal handlers would save. */
void secret_erase_traces(size_t stack_bytes);

/* Says why locking failed. */
static inline int secret_explain(struct diag *diag)
{
	return diag_set(diag, -ENOMEM,
			"cannot lock memory to keep a key in; raise the limit with `ulimit -l`");
}

#endif
