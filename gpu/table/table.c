/* Making and ending tables, and what all their calls share. */
#include "gpu/table/table.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "gpu/sized.h"
#include "gpu/table/device.h"

static pthread_mutex_t attach_lock = PTHREAD_MUTEX_INITIALIZER;

static void in_child(void)
{
	attach_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

/* In the child of a fork, forgets the leases and the devices: they are the parent's. */
static int attach(gnv_table *table)
{
	if (!table)
		return fail(-EBADF, "the table is NULL");
	if (table->generation == session_generation())
		return 0;
	pthread_mutex_lock(&attach_lock);
	if (table->generation != session_generation()) {
		watch_forget(&table->watch);
		pthread_mutex_init(&table->devices_lock, NULL);
		table->devices = NULL;
		table->generation = session_generation();
	}
	pthread_mutex_unlock(&attach_lock);
	return 0;
}

static int add_part(gnv_table *table, const struct gnv_table_part *part)
{
	off_t size_bytes = file_attach_readable(part->file) ?: gnv_size(part->file);
	uint32_t file = 0;

	if (size_bytes < 0)
		return (int)size_bytes;
	if (part->off < 0 || part->off > size_bytes ||
	    part->nrows > (uint64_t)(size_bytes - part->off) / table->cache.row_bytes)
		return fail(-EINVAL, "its %" PRIu64 " rows do not lie within its file",
			    part->nrows);
	if (part->nrows > INT64_MAX - table->nrows)
		return fail(-EOVERFLOW, "the table has more than 2^63 rows");
	while (file < table->nfiles && table->files[file] != part->file)
		file++;
	if (file == table->nfiles) {
		table->files[table->nfiles++] = part->file;
		part->file->nrefs++;
	}
	table->parts[table->nparts++] =
		(struct table_part){ table->nrows, (uint64_t)part->off, file };
	table->nrows += part->nrows;
	return 0;
}

struct row_cache table_cache_at(const gnv_table *table, void *memory)
{
	struct row_cache cache = table->cache;

	cache.sets = memory;
	cache.lines = (uint8_t *)(cache.sets + cache.nsets);
	return cache;
}

uint64_t table_base(const gnv_table *table, uint64_t epoch)
{
	if (!table->cache.nsets || epoch >= UINT64_MAX / table->nrows - 1)
		return ROW_CACHE_OFF;
	return epoch * table->nrows;
}

/* Rows at any usual stride then spread over all the sets. */
static uint64_t prime_at_most(uint64_t number)
{
	for (uint64_t factor = 2; factor * factor <= number; factor++) {
		if (number % factor == 0) {
			number--;
			factor = 1;
		}
	}
	return number;
}

/* The mapping takes memory only where host calls come to use it. */
static int add_cache(gnv_table *table, uint64_t cache_bytes)
{
	uint64_t set_bytes = sizeof(struct row_set) + ROW_CACHE_WAYS * table->cache.row_bytes;
	uint64_t nsets = cache_bytes / set_bytes;
	uint64_t enough = div_round_up(table->nrows, ROW_CACHE_WAYS);
	void *memory;

	if (!cache_bytes || !table->nrows)
		return 0;
	if (!nsets)
		return fail(-EINVAL,
			    "cache_bytes is %" PRIu64 "; for these rows the least is %" PRIu64,
			    cache_bytes, set_bytes);
	table->cache.nsets = nsets < enough ? prime_at_most(nsets) : enough;
	memory = mmap(NULL, table_cache_bytes(table), PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (memory == MAP_FAILED)
		return fail_errno(-errno, "no room for the cache");
	table->cache = table_cache_at(table, memory);
	return 0;
}

static int build(gnv_table *table, const struct gnv_table_layout *layout)
{
	table->generation = session_generation();
	pthread_mutex_init(&table->devices_lock, NULL);
	table->cache.row_bytes = layout->row_bytes;
	table->files = calloc(layout->nparts, sizeof(gnv_file *));
	table->parts = calloc(layout->nparts, sizeof(*table->parts));
	if (!table->files || !table->parts)
		return fail_errno(-ENOMEM, "cannot make a table");
	for (size_t i = 0; i < layout->nparts; i++) {
		int err = add_part(table, &layout->parts[i]);

		if (err)
			return fail(err, "part %zu: %s", i, error_diag()->text);
	}
	return watch_init(&table->watch, table->files, table->nfiles)
		       ?: add_cache(table, layout->cache_bytes);
}

int gnv_table_create(const struct gnv_table_layout *given, gnv_table **out)
{
	struct gnv_table_layout layout;
	int err = sized_copy_in(&layout, sizeof(layout), given);

	if (!out)
		return fail(-EINVAL, "no place for the table");
	*out = NULL;
	if (err)
		return err;
	if (!layout.parts || !layout.nparts)
		return fail(-EINVAL, "a table needs at least one part");
	if (!layout.row_bytes || layout.row_bytes > TIB)
		return fail(-EINVAL, "row_bytes is %zu, but must be from 1 to 2^40",
			    layout.row_bytes);
	*out = calloc(1, sizeof(**out));
	err = *out ? build(*out, &layout) : fail_errno(-ENOMEM, "cannot make a table");
	if (err) {
		gnv_table_destroy(*out);
		*out = NULL;
	}
	return err;
}

int gnv_table_destroy(gnv_table *table)
{
	int err = 0;

	if (!table)
		return 0;
	attach(table);
	for (struct table_device *device = table->devices, *next; device; device = next) {
		next = device->next;
		err = table_device_destroy(device) ?: err;
	}
	watch_destroy(&table->watch);
	if (table->cache.sets)
		munmap(table->cache.sets, table_cache_bytes(table));
	for (size_t i = 0; i < table->nfiles; i++)
		file_release(table->files[i]);
	free(table->files);
	free(table->parts);
	free(table);
	return err;
}

int gnv_table_check(gnv_table *table)
{
	int err = attach(table);

	for (struct table_device *device = err ? NULL : table->devices; device && !err;
	     device = device->next)
		err = table_device_report(device);
	return err;
}

int table_begin(gnv_table *table, const struct table_rows *rows)
{
	int err = gnv_table_check(table);

	if (err)
		return err;
	if (rows->index_bytes != sizeof(int32_t) && rows->index_bytes != sizeof(int64_t))
		return fail(-EINVAL, "an index has 4 or 8 bytes, not %zu", rows->index_bytes);
	if (rows->count > SSIZE_MAX / MAX(table->cache.row_bytes, rows->index_bytes))
		return fail(-EINVAL, "the rows add up to more than SSIZE_MAX bytes");
	if (rows->count && (!rows->indices || !rows->buf))
		return fail(-EFAULT, "the indices or the rows are NULL");
	if (rows->count && (uintptr_t)rows->indices % rows->index_bytes)
		return fail(-EINVAL, "the indices are not aligned to their size");
	return 0;
}

int gnv_table_get_stats(gnv_table *table, struct gnv_table_stats *stats)
{
	struct gnv_table_stats sum = { 0 };
	int err = attach(table);

	if (err)
		return err;
	sum.cache_hits = table->hits;
	sum.cache_misses = table->misses;
	for (size_t i = 0; i < table->nfiles && !err; i++) {
		struct gnv_stats file = { .size = sizeof(file) };

		err = gnv_get_stats(table->files[i], &file);
		sum.commands += file.commands;
	}
	for (struct table_device *device = table->devices; device && !err; device = device->next)
		err = table_device_count(device, &sum);
	return err ?: sized_copy_out(stats, &sum, sizeof(sum));
}
