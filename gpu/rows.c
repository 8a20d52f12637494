/* Checks a struct gnv_rows. */
#include "gpu/rows.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>

#include "gpu/error.h"
#include "gpu/sized.h"

static uint64_t count_whole_rows(const struct gnv_rows *rows, uint64_t size_bytes)
{
	uint64_t first_bytes = (uint64_t)rows->first_off;

	if (first_bytes > size_bytes || rows->row_bytes > size_bytes - first_bytes)
		return 0;
	return (size_bytes - first_bytes - rows->row_bytes) / rows->stride_bytes + 1;
}

static int check_fields(const struct gnv_rows *rows)
{
	if (rows->index_bytes != sizeof(int32_t) && rows->index_bytes != sizeof(int64_t))
		return fail(-EINVAL, "index_bytes is %" PRIu32 ", but must be 4 or 8",
			    rows->index_bytes);
	if (!rows->row_bytes)
		return fail(-EINVAL, "row_bytes is 0");
	if (rows->first_off < 0)
		return fail(-EINVAL, "first_off is negative");
	if (rows->nindices > SSIZE_MAX / rows->row_bytes)
		return fail(-EINVAL, "the rows add up to more than SSIZE_MAX bytes");
	if (rows->nindices && (!rows->indices || !rows->dst))
		return fail(-EFAULT, "the indices or the destination are NULL");
	if (rows->nindices && (uintptr_t)rows->indices % rows->index_bytes)
		return fail(-EINVAL, "the indices are not aligned to their size");
	return 0;
}

int rows_check(const struct gnv_rows *given, uint64_t size_bytes, struct gnv_rows *out)
{
	int err = given ? sized_copy_in(out, sizeof(*out), given)
			: fail(-EFAULT, "the description of the rows is NULL");
	uint64_t nwhole;

	if (err)
		return err;
	out->index_bytes = out->index_bytes ?: sizeof(int64_t);
	out->stride_bytes = out->stride_bytes ?: out->row_bytes;
	err = check_fields(out);
	if (err)
		return err;
	nwhole = count_whole_rows(out, size_bytes);
	if (out->nrows > nwhole)
		return fail(-EINVAL,
			    "the file holds only %" PRIu64 " of the table's %" PRIu64 " rows",
			    nwhole, out->nrows);
	out->nrows = out->nrows ?: nwhole;
	return 0;
}
