/* Private buffers on transparent huge pages. The kernel pins those in one step, and a device takes
 * each as one segment. */
#ifndef COMMON_HUGE_H
#define COMMON_HUGE_H

#include <stdlib.h>
#include <sys/mman.h>

#include "common/util.h"

/* For free(); NULL when out of memory. A page costs nothing until it is touched. What is left past
 * the last whole huge page is on small ones. */
static inline void *huge_alloc(size_t len_bytes)
{
	void *memory;

	if (posix_memalign(&memory, HUGE_PAGE_BYTES, len_bytes))
		return NULL;
	madvise(memory, round_down(len_bytes, HUGE_PAGE_BYTES), MADV_HUGEPAGE);
	return memory;
}

#endif
