/* Host calls on open files: the engine, plus the leases and retries that it leaves to others. */
#ifndef GPU_HOST_CALLS_H
#define GPU_HOST_CALLS_H

#include "gpu/file.h"
#include "gpu/host/segment.h"
#include "gpu/session/leases.h"

/* On `local`, each cut of the file under a read undoes it. Only a file whose size is a lie should
 * ever run out of tries. */
#define HOST_SHRINK_TRIES 1000

/* For a call that began at `since_ns`. */
static inline struct order host_order(const gnv_file *file, uint64_t since_ns)
{
	return (struct order){ file->flags & GNV_UNORDERED ? 0 : since_ns,
			       file->settings.timeout_ms };
}

static inline struct host_terms host_terms_of(const gnv_file *file, uint64_t since_ns,
					      unsigned depth)
{
	return (struct host_terms){ file->session, file->settings.timeout_ms,
				    depth,         host_order(file, since_ns),
				    NULL,          !cuda_in_use() };
}

static inline struct lease_want segment_want(const struct host_segment *segment)
{
	return (struct lease_want){ .source = &segment->file->source,
				    .off_bytes = segment->off_bytes,
				    .len_bytes = segment->len_bytes };
}

/* From pread.c. HOST_PENDING, or what is wrong with a caller's range. */
int host_check_range(void *buf, size_t n, off_t off);

/* Reads the segments that are pending, which need no lease. Neighbours of one file see one version
 * of it. */
void host_read_files(const struct host_terms *terms, struct host_segment *segments, size_t count);

/* From put.c. Writes segments that are pending, checked and not empty, and need no lease. A run of
 * neighbours that ascend in one file is a step: all of it fails, or none, and on a volume it takes
 * effect at once. */
void host_write_files(const struct host_terms *terms, struct host_segment *segments, size_t count);

/* From pwrite.c: gnv_pwritev() of a segment that is checked. */
ssize_t host_write_alone(const struct host_terms *terms, const struct host_segment *segment);

static inline void host_count_copied(gnv_file *file, uint64_t len_bytes)
{
	counters_add(&file->counters, GNV_BYTES_STAGED, len_bytes);
	counters_add(&file->counters, GNV_BYTES_WRITTEN, len_bytes);
}

#endif
