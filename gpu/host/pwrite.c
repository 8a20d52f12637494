/* gnv_pwrite(), gnv_pwritev() and gnv_fsync(): a write's steps, and the way that each takes. */
#include <stdlib.h>
#include <unistd.h>

#include "gpu/host/calls.h"
#include "gpu/host/feed.h"

#define STEP_BYTES GIB /* in one lease: the free space that an overwrite needs */
#define BOUNCE_BYTES MIB

/* Gives the front of the feed in host memory: where it is, or else in *bounce. */
static int take_bytes(struct feed *feed, size_t len_bytes, uint8_t **bounce, const uint8_t **out)
{
	struct visit visit = { 0 };
	int err = feed_identify(feed);

	*out = feed->ptr;
	if (!err && !feed->target.context && feed->len_bytes >= len_bytes) {
		feed_skip(feed, len_bytes);
		return 0;
	}
	if (!err && !*bounce && !(*bounce = malloc(MIN(feed->left_bytes, BOUNCE_BYTES))))
		err = fail_errno(-ENOMEM, "cannot write");
	*out = *bounce;
	err = err ?: feed_copy(feed, &visit, *bounce, len_bytes) ?: visit_finish(&visit);
	visit_end(&visit);
	return err;
}

/* By pwrite(2). Adds what it wrote to *done_bytes. */
static int write_through_kernel(const struct host_terms *terms, const struct host_segment *step,
				size_t *done_bytes)
{
	uint8_t *bounce = NULL;
	struct feed feed;
	size_t done = 0;
	int err = terms->session->ops->ping(terms->session);

	feed_open(&feed, terms, step, step->len_bytes);
	while (!err && feed.left_bytes) {
		uint64_t at = step->off_bytes + done;
		size_t count = MIN(feed.left_bytes, BOUNCE_BYTES - at % GNV_BLOCK_BYTES);
		const uint8_t *data;

		err = take_bytes(&feed, count, &bounce, &data)
			      ?: source_pwrite(&step->file->source, data, count, at, &done);
	}
	free(bounce);
	host_count_copied(step->file, done);
	*done_bytes += done;
	return err;
}

/* One request to the kernel is quicker than a publish, for so little. */
static bool is_small(const struct host_segment *step, const struct target *first)
{
	if (step->file->session->path == PATH_LOCAL)
		return step->len_bytes < (size_t)getpagesize();
	return step->len_bytes < LEASES_INLINE_BYTES &&
	       !(first->gpu && gnv_span_of(step->off_bytes, step->len_bytes).nblocks);
}

/* On `local` a lease writes by O_DIRECT, which a store beside it in the same page would undo. So
 * the parts of pages at each end are steps of their own. */
static size_t step_bytes(const gnv_file *file, uint64_t off_bytes, size_t left_bytes)
{
	size_t page_bytes = (size_t)getpagesize();

	if (file->session->path != PATH_LOCAL)
		return left_bytes > STEP_BYTES ? STEP_BYTES - off_bytes % GNV_BLOCK_BYTES
					       : left_bytes;
	if (off_bytes % page_bytes || left_bytes < page_bytes)
		return MIN(left_bytes, page_bytes - off_bytes % page_bytes);
	return MIN(round_down(left_bytes, page_bytes), STEP_BYTES);
}

ssize_t host_write_alone(const struct host_terms *terms, const struct host_segment *segment)
{
	struct target first;
	int err = feed_check(terms, segment, &first);
	size_t done = 0;

	while (!err && done < segment->len_bytes) {
		struct host_segment step = *segment;

		step.off_bytes += done;
		step.skip_bytes += done;
		step.len_bytes = step_bytes(step.file, step.off_bytes, step.len_bytes - done);
		step.result = HOST_PENDING;
		if (!is_small(&step, &first))
			host_write_files(terms, &step, 1);
		/* With no room for a lease, pwrite(2) still uses what fallocate() set aside, frees
		 * blocks as it goes, and writes what fits. */
		if (step.result == HOST_PENDING || step.result == -ENOSPC)
			err = write_through_kernel(terms, &step, &done);
		else if (step.result < 0)
			err = (int)step.result;
		else
			done += step.len_bytes;
	}
	return done ? (ssize_t)done : err;
}

ssize_t gnv_pwritev(gnv_file *file, const struct iovec *iov, size_t niov, off_t off)
{
	ssize_t total = buffers_check_list(iov, niov);
	int err = total < 0 ? (int)total : file_attach_writable(file, off, (size_t)total);
	struct host_terms terms;

	if (err || !total)
		return err;
	terms = host_terms_of(file, now_ns(), HOST_DEPTH);
	return host_write_alone(&terms, &(struct host_segment){ .file = file,
								.off_bytes = (uint64_t)off,
								.len_bytes = (size_t)total,
								.buf = iov->iov_base,
								.iov = niov > 1 ? iov : NULL });
}

ssize_t gnv_pwrite(gnv_file *file, const void *buf, size_t n, off_t off)
{
	return gnv_pwritev(file, &(struct iovec){ (void *)buf, n }, 1, off);
}

int gnv_fsync(gnv_file *file)
{
	int err = file_check(file);

	if (!err && file->generation == session_generation())
		err = file->session->ops->ping(file->session);
	if (err)
		return err;
	err = source_fsync(&file->source);
	return err ? fail_errno(err, "fsync") : 0;
}
