/* gnv_table_read() and gnv_table_write(): rows by indices in host memory, as one scatter list. */
#include <inttypes.h>
#include <stdlib.h>

#include "gpu/host/calls.h"
#include "gpu/memory/buffers.h"
#include "gpu/table/device.h"

#define WINDOW_ROWS (1U << 18) /* of a read */
#define WINDOW_BYTES (32 * MIB)

struct pick {
	uint64_t row;
	size_t position;
};

/* The rows that go to or from the files. */
struct plan {
	struct pick *picks;
	size_t npicks;
	struct gnv_segment *segments;
	size_t nsegments;
	ssize_t *results; /* for each file */
};

static int plan_create(struct plan *plan, const gnv_table *table, size_t most_rows)
{
	plan->picks = reallocarray(NULL, most_rows, sizeof(*plan->picks));
	plan->segments = reallocarray(NULL, most_rows, sizeof(*plan->segments));
	plan->results = calloc(table->nfiles + 1, sizeof(*plan->results));
	if (!plan->picks || !plan->segments || !plan->results)
		return fail_errno(-ENOMEM, "cannot list the rows");
	return 0;
}

static void plan_destroy(struct plan *plan)
{
	free(plan->picks);
	free(plan->segments);
	free(plan->results);
}

/* Of the picks of one row, the last in the caller's list comes first. Only that one is moved. */
static int compare_picks(const void *left, const void *right)
{
	const struct pick *a = left, *b = right;

	if (a->row != b->row)
		return a->row < b->row ? -1 : 1;
	return a->position > b->position ? -1 : 1;
}

static bool is_repeat(const struct plan *plan, size_t pick)
{
	return pick && plan->picks[pick].row == plan->picks[pick - 1].row;
}

static void add_segment(struct plan *plan, struct gnv_segment next)
{
	struct gnv_segment *last = plan->nsegments ? &plan->segments[plan->nsegments - 1] : NULL;

	if (last && last->file == next.file && last->off + (off_t)last->n == next.off &&
	    (uint8_t *)last->buf + last->n == next.buf)
		last->n += next.n;
	else
		plan->segments[plan->nsegments++] = next;
}

static int move(const gnv_table *table, struct plan *plan, uint32_t direction, uint8_t *buf)
{
	struct gnv_scatter_list list = {
		.size = sizeof(list),
		.direction = direction,
		.files = table->files,
		.nfiles = table->nfiles,
		.segments = plan->segments,
		.results = plan->results,
	};
	size_t row_bytes = table->cache.row_bytes, left_bytes = 0;
	int err;

	qsort(plan->picks, plan->npicks, sizeof(*plan->picks), compare_picks);
	plan->nsegments = 0;
	for (size_t i = 0; i < plan->npicks; i++) {
		struct pick pick = plan->picks[i];
		const struct table_part *part =
			table_part_of(table->parts, table->nparts, pick.row);
		uint64_t off_bytes = part->off_bytes + (pick.row - part->first_row) * row_bytes;

		if (is_repeat(plan, i))
			continue;
		add_segment(plan, (struct gnv_segment){ part->file, 0, (off_t)off_bytes, row_bytes,
							buf + pick.position * row_bytes });
		left_bytes += row_bytes;
	}
	list.nsegments = plan->nsegments;
	err = plan->nsegments ? gnv_scatter(&list) : 0;
	for (size_t i = 0; i < table->nfiles && plan->nsegments; i++)
		left_bytes -= (size_t)plan->results[i];
	return err || !left_bytes ? err : fail(-ENODATA, "a file of the table has been cut short");
}

static int check_indices(const gnv_table *table, const struct table_rows *rows)
{
	struct cuda_memory memory = cuda_identify(rows->indices, 0);

	if (memory.unreachable || memory.unmapped || (memory.context && !memory.managed))
		return fail(-EFAULT, "the indices are not in host memory; see gnv_table_enqueue()");
	for (size_t i = 0; i < rows->count; i++)
		if (table_row_at(rows, i) >= table->nrows)
			return fail(-ERANGE,
				    "index %" PRId64
				    ", at position %zu, is outside the table's %" PRIu64 " rows",
				    (int64_t)table_row_at(rows, i), i, table->nrows);
	return 0;
}

static bool take_cached(const gnv_table *table, uint64_t base, uint64_t row, uint8_t *dst)
{
	struct row_line line;

	if (base == ROW_CACHE_OFF || !row_cache_find(&table->cache, base, row, &line))
		return false;
	memcpy(dst, line.data, table->cache.row_bytes);
	return row_line_confirm(&line);
}

/* Into host memory. Afterwards the plan's picks are the rows that were not in the cache. */
static int read_rows(gnv_table *table, struct plan *plan, const struct table_rows *rows,
		     uint64_t base)
{
	size_t row_bytes = table->cache.row_bytes;
	int err;

	plan->npicks = 0;
	for (size_t i = 0; i < rows->count; i++)
		if (!take_cached(table, base, table_row_at(rows, i), rows->buf + i * row_bytes))
			plan->picks[plan->npicks++] = (struct pick){ table_row_at(rows, i), i };
	err = move(table, plan, GNV_READ, rows->buf);
	for (size_t i = 0; i < plan->npicks && !err; i++) {
		uint8_t *data = rows->buf + plan->picks[i].position * row_bytes;
		struct row_line line;

		if (is_repeat(plan, i)) {
			memcpy(data, rows->buf + plan->picks[i - 1].position * row_bytes,
			       row_bytes);
		} else if (base != ROW_CACHE_OFF &&
			   row_cache_claim(&table->cache, base, plan->picks[i].row, &line)) {
			memcpy(line.data, data, row_bytes);
			row_line_release(&line);
		}
	}
	return err;
}

static int read_window(gnv_table *table, struct plan *plan, const struct table_rows *rows)
{
	uint64_t before, after;
	int err;

	if (!table->cache.nsets)
		return read_rows(table, plan, rows, ROW_CACHE_OFF);
	err = watch_look(&table->watch, &before)
		      ?: read_rows(table, plan, rows, table_base(table, before));
	if (err)
		return err;
	table->hits += rows->count - plan->npicks;
	table->misses += plan->npicks;
	if (!plan->npicks || plan->npicks == rows->count)
		return 0;
	/* An update may have come between the rows of the cache and those of the files. */
	err = watch_look(&table->watch, &after);
	return err || after == before ? err : read_rows(table, plan, rows, ROW_CACHE_OFF);
}

static int read_in_windows(gnv_table *table, const struct table_rows *rows)
{
	size_t row_bytes = table->cache.row_bytes, len_bytes = rows->count * row_bytes;
	size_t most = MIN(rows->count, MIN(WINDOW_ROWS, div_round_up(WINDOW_BYTES, row_bytes)));
	struct target target = buffers_identify(table->files[0]->session, rows->buf, len_bytes);
	struct order order = host_order(table->files[0], now_ns());
	uint8_t *bounce = target.context ? malloc(most * row_bytes) : NULL;
	struct plan plan = { 0 };
	int err = target_check(&target, len_bytes) ?: plan_create(&plan, table, most);

	if (!err && target.context && !bounce)
		err = fail_errno(-ENOMEM, "cannot hold the rows");
	for (size_t first = 0; first < rows->count && !err; first += most) {
		uint8_t *dst = rows->buf + first * row_bytes;
		struct table_rows window = { (const char *)rows->indices +
						     first * rows->index_bytes,
					     rows->index_bytes, MIN(most, rows->count - first),
					     bounce ?: dst };

		err = read_window(table, &plan, &window);
		if (!err && bounce)
			err = visit_upload(target.context, order, dst, bounce,
					   window.count * row_bytes);
	}
	plan_destroy(&plan);
	free(bounce);
	return err;
}

/* For one part and no cache. It reads rows that lie close together with one command. */
static int gather(const gnv_table *table, const struct table_rows *rows)
{
	const struct gnv_rows described = {
		.size = sizeof(described),
		.index_bytes = (uint32_t)rows->index_bytes,
		.indices = rows->indices,
		.nindices = rows->count,
		.dst = rows->buf,
		.row_bytes = table->cache.row_bytes,
		.first_off = (off_t)table->parts->off_bytes,
		.nrows = table->nrows,
	};

	return gnv_gather(table->files[0], &described);
}

int gnv_table_read(gnv_table *table, const void *indices, size_t index_bytes, size_t nindices,
		   void *dst)
{
	const struct table_rows rows = { indices, index_bytes, nindices, dst };
	int err = table_begin(table, &rows);

	if (err || !nindices)
		return err;
	if (table->nparts == 1 && table->nrows && !table->cache.nsets)
		return gather(table, &rows);
	return check_indices(table, &rows)
		       ?: file_attach(table->files[0]) ?: read_in_windows(table, &rows);
}

int gnv_table_write(gnv_table *table, const void *indices, size_t index_bytes, size_t nindices,
		    const void *src)
{
	const struct table_rows rows = { indices, index_bytes, nindices, (uint8_t *)src };
	struct plan plan = { 0 };
	int err = table_begin(table, &rows);

	if (err || !nindices)
		return err;
	for (size_t i = 0; i < table->nfiles && !err; i++)
		err = file_attach_writable(table->files[i], 0, 0);
	err = err ?: check_indices(table, &rows) ?: plan_create(&plan, table, nindices);
	for (; !err && plan.npicks < nindices; plan.npicks++)
		plan.picks[plan.npicks] =
			(struct pick){ table_row_at(&rows, plan.npicks), plan.npicks };
	err = err ?: move(table, &plan, GNV_WRITE, rows.buf);
	for (size_t i = 0; i < plan.nsegments; i++)
		if (!i || plan.segments[i].file != plan.segments[i - 1].file)
			watch_announce(table->files[plan.segments[i].file]);
	plan_destroy(&plan);
	/* Otherwise the next replay would wait for the keeper, which the caller's next CUDA call
	 * might hold up. */
	for (struct table_device *device = table->devices; device && !err; device = device->next)
		table_device_keep(device);
	return err;
}
