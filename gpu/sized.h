/* Public structs that begin with their size, and so may be older or newer than this library. */
#ifndef GPU_SIZED_H
#define GPU_SIZED_H

#include <stddef.h>

/* Zeroes what the caller does not know of, or all if `given` is NULL. -E2BIG if it has set a field
 * that we do not know of. */
int sized_copy_in(void *ours, size_t our_bytes, const void *given);

/* Fills what the caller knows of, and zeroes whatever of that we do not. */
int sized_copy_out(void *out, const void *ours, size_t our_bytes);

#endif
