/* Checks and sorts scatter lists. */
#include "gpu/segments.h"

#include <limits.h>
#include <stdlib.h>

#include "gpu/file.h"
#include "gpu/sized.h"

static int check_files(const struct gnv_scatter_list *list)
{
	for (size_t i = 0; i < list->nfiles; i++) {
		int err = list->direction == GNV_READ ? file_attach_readable(list->files[i])
						      : file_attach_writable(list->files[i], 0, 0);

		if (err)
			return fail(err, "file %zu: %s", i, error_diag()->text);
	}
	return 0;
}

static int check_segments(const struct gnv_scatter_list *list)
{
	size_t room_bytes = SSIZE_MAX;

	for (size_t i = 0; i < list->nsegments; i++) {
		const struct gnv_segment *segment = &list->segments[i];

		if (segment->file >= list->nfiles)
			return fail(-EINVAL, "segment %zu names file %u, and the list has %zu", i,
				    segment->file, list->nfiles);
		if (segment->reserved)
			return fail(-EINVAL, "segment %zu: `reserved` must be 0", i);
		if (segment->off < 0)
			return fail(-EINVAL, "segment %zu: the offset is negative", i);
		if (segment->n > room_bytes)
			return fail(-EINVAL, "segment %zu: the lengths add up to over SSIZE_MAX",
				    i);
		if (segment->n && !segment->buf)
			return fail(-EFAULT, "segment %zu: the buffer is NULL", i);
		room_bytes -= segment->n;
	}
	return 0;
}

static int by_place(const void *left, const void *right)
{
	const struct gnv_segment *a = left, *b = right;

	if (a->file != b->file)
		return a->file < b->file ? -1 : 1;
	return (a->off > b->off) - (a->off < b->off);
}

static int by_handle(const void *left, const void *right)
{
	uintptr_t a = (uintptr_t) * (gnv_file *const *)left,
		  b = (uintptr_t) * (gnv_file *const *)right;

	return (a > b) - (a < b);
}

/* A file has one result, and its writes are one step. */
static int check_distinct(const struct gnv_scatter_list *list)
{
	gnv_file **files = calloc(list->nfiles + 1, sizeof(*files));
	int err = 0;

	if (!files)
		return fail_errno(-ENOMEM, "cannot copy the list");
	for (size_t i = 0; i < list->nfiles; i++)
		files[i] = list->files[i];
	qsort(files, list->nfiles, sizeof(*files), by_handle);
	for (size_t i = 1; i < list->nfiles && !err; i++)
		if (files[i] == files[i - 1])
			err = fail(-EINVAL, "a list of writes names one file twice; name it once");
	free(files);
	return err;
}

static int check_writes(const struct segments *segments)
{
	const struct gnv_segment *sorted = segments->sorted;

	for (size_t i = 1; i < segments->count; i++)
		if (sorted[i].file == sorted[i - 1].file &&
		    (uint64_t)(sorted[i].off - sorted[i - 1].off) < sorted[i - 1].n)
			return fail(-EINVAL, "file %u: two segments write the byte at %jd",
				    sorted[i].file, (intmax_t)sorted[i].off);
	return check_distinct(&segments->list);
}

int segments_check(const struct gnv_scatter_list *given, struct segments *out)
{
	struct gnv_scatter_list *list = &out->list;
	int err = given ? sized_copy_in(list, sizeof(*list), given)
			: fail(-EFAULT, "the list is NULL");

	if (err)
		return err;
	if (list->direction != GNV_READ && list->direction != GNV_WRITE)
		return fail(-EINVAL, "the direction is neither GNV_READ nor GNV_WRITE");
	if ((list->nfiles && (!list->files || !list->results)) ||
	    (list->nsegments && !list->segments))
		return fail(-EFAULT,
			    "the files, the segments or the place for the results is NULL");
	err = check_files(list) ?: check_segments(list);
	if (err)
		return err;
	out->sorted = reallocarray(NULL, list->nsegments + 1, sizeof(*out->sorted));
	if (!out->sorted)
		return fail_errno(-ENOMEM, "cannot copy the list");
	out->count = 0;
	for (size_t i = 0; i < list->nsegments; i++)
		if (list->segments[i].n)
			out->sorted[out->count++] = list->segments[i];
	qsort(out->sorted, out->count, sizeof(*out->sorted), by_place);
	err = list->direction == GNV_WRITE ? check_writes(out) : 0;
	if (err)
		free(out->sorted);
	return err;
}
