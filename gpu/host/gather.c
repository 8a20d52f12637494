/* gnv_gather(): sorts a window of indices, reads neighbouring rows as one run, and deals the runs
 * out to their places. Device memory gets each window in one copy. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/util.h"
#include "gpu/error.h"
#include "gpu/host/calls.h"
#include "gpu/memory/buffers.h"
#include "gpu/rows.h"
#include "gpunvme/map.h"

#define WINDOW_ROWS (1U << 20)  /* sorted together */
#define BOUNCE_BYTES (32 * MIB) /* a window for device memory, at most */
#define WIDE_BYTES (32 * KIB)   /* such a row is read straight to its place, in any memory */
#define RUN_BYTES (256 * KIB)
#define GAP_BLOCKS 2U /* reading over so many costs less than another command */
/* The queue drains after each batch, so one holds many times its depth. */
#define BATCH_RUNS 8192U
#define BATCH_BYTES (16 * MIB)
#define RADIX_BITS 8U

struct pick {
	uint64_t row;
	uint32_t place; /* in the window */
};

struct gather {
	gnv_file *file;
	struct gnv_rows rows;
	struct host_terms terms;
	struct target target; /* of the window */
	cuda_context context; /* of the destination, if it is to get copies of `bounce` */
	size_t window_rows;
	unsigned gap_blocks;

	struct pick *picks; /* sorted by row */
	struct pick *spare;
	size_t npicks;
	uint8_t *window; /* where place 0 is */
	uint8_t *bounce;

	struct lease_want *wants; /* for each run of the window, so that they see one version */

	/* A batch. Run i serves picks starts[i] to starts[i + 1], through `scratch` if many. */
	struct host_segment *runs;
	size_t *starts;
	uint8_t *scratch;
};

static int64_t index_at(const struct gnv_rows *rows, size_t i)
{
	return rows->index_bytes == sizeof(int32_t) ? ((const int32_t *)rows->indices)[i]
						    : ((const int64_t *)rows->indices)[i];
}

static int check_indices(const struct gnv_rows *rows)
{
	struct cuda_memory memory = cuda_identify(rows->indices, 0);

	if (memory.unreachable || memory.unmapped || (memory.context && !memory.managed))
		return fail(-EFAULT, "the indices are not in host memory; see gnv_view_gather()");
	for (size_t i = 0; i < rows->nindices; i++)
		if ((uint64_t)index_at(rows, i) >= rows->nrows)
			return fail(-ERANGE,
				    "index %" PRId64
				    ", at position %zu, is outside the table's %" PRIu64 " rows",
				    index_at(rows, i), i, rows->nrows);
	return 0;
}

/* A radix sort, since qsort() of a dense window takes longer than reading it. */
static void sort_picks(struct gather *gather)
{
	const size_t mask = (1U << RADIX_BITS) - 1;

	for (unsigned shift = 0; shift < 64 && (gather->rows.nrows - 1) >> shift;
	     shift += RADIX_BITS) {
		struct pick *from = gather->picks, *to = gather->spare;
		uint32_t next[(1U << RADIX_BITS) + 1] = { 0 };

		for (size_t i = 0; i < gather->npicks; i++)
			next[(from[i].row >> shift & mask) + 1]++;
		for (size_t digit = 1; digit <= mask; digit++)
			next[digit] += next[digit - 1];
		for (size_t i = 0; i < gather->npicks; i++)
			to[next[from[i].row >> shift & mask]++] = from[i];
		gather->picks = to;
		gather->spare = from;
	}
}

static uint64_t offset_of(const struct gather *gather, size_t pick)
{
	return (uint64_t)gather->rows.first_off +
	       gather->picks[pick].row * gather->rows.stride_bytes;
}

static uint8_t *place_of(const struct gather *gather, size_t pick)
{
	return gather->window + gather->picks[pick].place * gather->rows.row_bytes;
}

/* Describes the run that starts at a pick. Returns the pick after it. */
static size_t plan_run(const struct gather *gather, size_t pick, struct lease_want *run)
{
	uint64_t row_bytes = gather->rows.row_bytes;
	uint64_t start = offset_of(gather, pick), end = start + row_bytes;

	while (++pick < gather->npicks && row_bytes < WIDE_BYTES) {
		uint64_t off = offset_of(gather, pick);

		if (off / GNV_BLOCK_BYTES >
			    div_round_up(end, GNV_BLOCK_BYTES) + gather->gap_blocks ||
		    off + row_bytes - start > RUN_BYTES)
			break;
		end = off + row_bytes;
	}
	*run = (struct lease_want){ .source = &gather->file->source,
				    .off_bytes = start,
				    .len_bytes = end - start };
	return pick;
}

/* Returns how many runs there are in the batch that starts at a pick, and at its want. */
static size_t plan_batch(struct gather *gather, size_t pick, const struct lease_want *want)
{
	size_t nruns = 0, used_bytes = 0;

	gather->starts[0] = pick;
	for (; pick < gather->npicks && nruns < BATCH_RUNS && used_bytes < BATCH_BYTES; want++) {
		size_t after = plan_run(gather, pick, &(struct lease_want){ 0 });
		bool is_alone = after == pick + 1;

		gather->runs[nruns] = (struct host_segment){
			.file = gather->file,
			.lease = want->lease,
			.off_bytes = want->off_bytes,
			.len_bytes = want->len_bytes,
			.buf = is_alone ? place_of(gather, pick) : gather->scratch + used_bytes,
			.result = HOST_PENDING,
		};
		used_bytes += is_alone ? 0 : want->len_bytes;
		pick = gather->starts[++nruns] = after;
	}
	return nruns;
}

static int deal_batch(const struct gather *gather, size_t nruns)
{
	for (size_t i = 0; i < nruns; i++) {
		const struct host_segment *run = &gather->runs[i];
		size_t first = gather->starts[i], after = gather->starts[i + 1];

		if ((size_t)run->result < run->len_bytes)
			return fail(-ERANGE, "the file shrank while its rows were being read");
		for (size_t pick = first; pick < after && after > first + 1; pick++)
			memcpy(place_of(gather, pick),
			       (uint8_t *)run->buf + (offset_of(gather, pick) - run->off_bytes),
			       gather->rows.row_bytes);
	}
	return 0;
}

static int read_version(struct gather *gather)
{
	size_t nwants = 0;
	int err;

	for (size_t pick = 0; pick < gather->npicks;)
		pick = plan_run(gather, pick, &gather->wants[nwants++]);
	err = leases_enter(gather->terms.session, gather->wants, nwants);
	for (size_t first = 0, pick = 0; first < nwants && !err;) {
		size_t nruns = plan_batch(gather, pick, gather->wants + first);

		host_read(&gather->terms, gather->runs, nruns);
		err = segments_error(gather->runs, nruns) ?: deal_batch(gather, nruns);
		first += nruns;
		pick = gather->starts[nruns];
	}
	leases_leave(gather->wants, nwants);
	return err;
}

static int read_picks(struct gather *gather)
{
	for (int ntries = 0; ntries < HOST_SHRINK_TRIES; ntries++) {
		int err = read_version(gather);

		/* Damage in a gap is none of the caller's business. */
		if (err == -EIO && gather->gap_blocks)
			gather->gap_blocks = 0;
		else if (err != -ESTALE)
			return err;
	}
	return -EIO;
}

static int gather_window(struct gather *gather, size_t first)
{
	uint8_t *dst = (uint8_t *)gather->rows.dst + first * gather->rows.row_bytes;
	int err;

	gather->npicks = MIN(gather->window_rows, gather->rows.nindices - first);
	gather->window = gather->context ? gather->bounce : dst;
	for (uint32_t i = 0; i < gather->npicks; i++)
		gather->picks[i] = (struct pick){ (uint64_t)index_at(&gather->rows, first + i), i };
	sort_picks(gather);
	err = read_picks(gather);
	if (err || !gather->context)
		return err;
	return visit_upload(gather->context, gather->terms.order, dst, gather->bounce,
			    gather->npicks * gather->rows.row_bytes);
}

static int prepare(struct gather *gather)
{
	const struct gnv_rows *rows = &gather->rows;
	size_t len_bytes = rows->nindices * rows->row_bytes;
	struct target target = buffers_identify(gather->file->session, rows->dst, len_bytes);
	size_t nruns = MIN(rows->nindices, BATCH_RUNS);
	size_t reach_bytes = rows->row_bytes + (size_t)(GAP_BLOCKS + 2) * GNV_BLOCK_BYTES;
	bool narrow = rows->row_bytes < WIDE_BYTES;
	int err = target_check(&target, len_bytes);

	if (err)
		return err;
	gather->context = narrow ? target.context : NULL;
	gather->window_rows = MIN(rows->nindices, WINDOW_ROWS);
	if (gather->context) {
		gather->window_rows = MIN(gather->window_rows, BOUNCE_BYTES / rows->row_bytes);
		gather->bounce = calloc(gather->window_rows, rows->row_bytes);
	}
	if (narrow)
		gather->scratch =
			malloc(MIN(gather->window_rows * reach_bytes, BATCH_BYTES + RUN_BYTES));
	gather->picks = calloc(gather->window_rows, sizeof(*gather->picks));
	gather->spare = calloc(gather->window_rows, sizeof(*gather->spare));
	gather->wants = reallocarray(NULL, gather->window_rows, sizeof(*gather->wants));
	gather->runs = reallocarray(NULL, nruns, sizeof(*gather->runs));
	gather->starts = calloc(nruns + 1, sizeof(*gather->starts));
	if (!gather->picks || !gather->spare || !gather->wants || !gather->runs ||
	    !gather->starts || (narrow && !gather->scratch) || (gather->context && !gather->bounce))
		return fail_errno(-ENOMEM, "cannot gather rows");
	gather->target = gather->context
				 ? buffers_identify_host(gather->file->session, gather->bounce)
				 : target;
	gather->terms.target = &gather->target;
	gather->terms.host_only = !gather->target.context;
	return 0;
}

int gnv_gather(gnv_file *file, const struct gnv_rows *rows)
{
	struct gather gather = { .file = file, .gap_blocks = GAP_BLOCKS };
	uint64_t since_ns = now_ns();
	off_t size_bytes = file_attach_readable(file) ?: gnv_size(file);
	int err = size_bytes < 0 ? (int)size_bytes
				 : rows_check(rows, (uint64_t)size_bytes, &gather.rows);

	if (err || !gather.rows.nindices)
		return err;
	gather.terms = host_terms_of(file, since_ns, HOST_LIST_DEPTH);
	err = check_indices(&gather.rows) ?: prepare(&gather);
	for (size_t i = 0; i < gather.rows.nindices && !err; i += gather.window_rows)
		err = gather_window(&gather, i);
	free(gather.picks);
	free(gather.spare);
	free(gather.bounce);
	free(gather.wants);
	free(gather.runs);
	free(gather.starts);
	free(gather.scratch);
	return err;
}
