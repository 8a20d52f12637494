/* The public host calls, as steps of a gather or a batch that began at `since_ns`. */
#ifndef GPU_HOST_CALLS_H
#define GPU_HOST_CALLS_H

#include "gpu/file.h"
#include "gpu/host/visit.h"

int host_pread_ranges(gnv_file *file, struct gnv_range *ranges, size_t nranges, uint64_t since_ns);
ssize_t host_pwritev(gnv_file *file, const struct iovec *iov, size_t niov, off_t off,
		     uint64_t since_ns);

static inline struct order host_order(const gnv_file *file, uint64_t since_ns)
{
	return (struct order){ file->flags & GNV_UNORDERED ? 0 : since_ns,
			       file->settings.timeout_ms };
}

#endif
