/* A caller's scatter list, checked and put in order. */
#ifndef GPU_SEGMENTS_H
#define GPU_SEGMENTS_H

#include "gpunvme.h"

struct segments {
	struct gnv_scatter_list list; /* as it was given */
	struct gnv_segment *sorted;   /* by file and then by offset, without the empty ones */
	size_t count;
};

/* Attaches every file, for the list's direction. Free `sorted`, unless this fails. */
int segments_check(const struct gnv_scatter_list *given, struct segments *out);

#endif
