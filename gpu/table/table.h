/* A table of rows that lie in parts of one or many files.
 *
 * Lock order: a table's devices_lock, a device's lock, its board_lock, and last the watch's. Only
 * the first two are held across CUDA calls. */
#ifndef GPU_TABLE_TABLE_H
#define GPU_TABLE_TABLE_H

#include "common/util.h"
#include "gpu/file.h"
#include "gpu/table/lookup.h"
#include "gpu/table/watch.h"

struct gnv_table {
	/* Constant. */
	gnv_file **files;
	size_t nfiles;
	struct table_part *parts;
	size_t nparts;
	uint64_t nrows;
	struct row_cache cache; /* the host's; each GPU's has the same shape */

	atomic_uint generation; /* in which the two below were set up */
	struct watch watch;
	pthread_mutex_t devices_lock;         /* held to add one */
	struct table_device *_Atomic devices; /* a list, which only grows */

	_Atomic uint64_t hits; /* of host calls */
	_Atomic uint64_t misses;
};

/* The arguments of a call. */
struct table_rows {
	const void *indices;
	size_t index_bytes;
	size_t count;
	uint8_t *buf;
};

/* Begins a call: checks all but the indices' values, and gives any error that a kernel has left. */
int table_begin(gnv_table *table, const struct table_rows *rows);

static inline uint64_t table_row_at(const struct table_rows *rows, size_t position)
{
	return (uint64_t)table_index_at(rows->indices, (uint32_t)rows->index_bytes, position);
}

static inline size_t table_cache_bytes(const gnv_table *table)
{
	return table->cache.nsets *
	       (sizeof(struct row_set) + ROW_CACHE_WAYS * table->cache.row_bytes);
}

/* Gives the table's cache in other memory, of table_cache_bytes(). */
struct row_cache table_cache_at(const gnv_table *table, void *memory);

/* The base of the tags of the rows that are read in one of the watch's epochs. */
uint64_t table_base(const gnv_table *table, uint64_t epoch);

#endif
