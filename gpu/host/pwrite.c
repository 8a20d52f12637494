/* gnv_pwrite(), gnv_pwritev() and gnv_fsync(): the choice of a way, the lease, and retries. */
#include <stdlib.h>
#include <unistd.h>

#include "gpu/error.h"
#include "gpu/host/calls.h"
#include "gpu/host/write.h"
#include "gpu/session/leases.h"

#define STEP_BYTES GIB         /* in one lease: the free space that an overwrite needs */
#define SMALL_BYTES (64 * KIB) /* a lease takes longer than the daemon does to copy this much */
#define BOUNCE_BYTES MIB

static void count_copied(gnv_file *file, uint64_t len_bytes)
{
	counters_add(&file->counters, GNV_BYTES_STAGED, len_bytes);
	counters_add(&file->counters, GNV_BYTES_WRITTEN, len_bytes);
}

/* By pwrite(2). Adds what it wrote to *done_bytes. */
static int write_through_kernel(gnv_file *file, struct feed *feed, uint64_t off_bytes,
				size_t len_bytes, size_t *done_bytes)
{
	uint8_t *bounce = malloc(MIN(len_bytes, BOUNCE_BYTES));
	int err = bounce ? 0 : fail_errno(-ENOMEM, "cannot write");
	size_t done = 0;

	while (!err && done < len_bytes) {
		size_t count =
			MIN(len_bytes - done, BOUNCE_BYTES - (off_bytes + done) % GNV_BLOCK_BYTES);

		err = feed_copy(feed, bounce, count) ?: feed_finish(feed);
		err = err ?: source_pwrite(&file->source, bounce, count, off_bytes + done, &done);
	}
	feed_close(feed);
	free(bounce);
	count_copied(file, done);
	*done_bytes += done;
	return err;
}

static int fill_and_publish(gnv_file *file, struct lease *lease, struct feed *feed, uint32_t *crcs)
{
	const struct host_job job = { lease, file->settings.timeout_ms, &file->counters };
	uint8_t head[GNV_BLOCK_BYTES], tail[GNV_BLOCK_BYTES];
	const struct lease_writes writes = { NULL, crcs, head, tail };
	const struct gnv_span *span = &lease->span;
	int err = feed_copy(feed, head, span->head_bytes);

	err = err ?: host_write(&job, feed, crcs);
	err = err ?: feed_copy(feed, tail, span->tail_bytes) ?: feed_finish(feed);
	feed_close(feed);
	err = err
		      ?: leases_publish(
				 file->session,
				 &(struct lease_write){ &file->source, lease, .writes = writes },
				 1);
	if (!err)
		count_copied(file, span->head_bytes + span->tail_bytes);
	return err;
}

static int write_under_lease(gnv_file *file, struct feed *feed, uint64_t off_bytes,
			     size_t len_bytes)
{
	struct session *session = file->session;
	uint32_t *crcs = NULL;
	struct lease_want want = { &file->source, off_bytes, .len_bytes = len_bytes };
	int err = leases_take(session, LEASE_WRITE, &want, 1);
	struct lease *lease = want.lease;

	if (err)
		return err;
	if (session->hello.is_ssd && !(crcs = calloc(lease->span.nblocks, sizeof(*crcs))))
		err = fail_errno(-ENOMEM, "cannot hold the checksums");
	err = err ?: fill_and_publish(file, lease, feed, crcs);
	lease_release(lease);
	free(crcs);
	return err;
}

static bool is_worth_a_lease(const gnv_file *file, const struct feed *feed, uint64_t off_bytes,
			     size_t len_bytes)
{
	if (file->session->path == PATH_LOCAL)
		return len_bytes >= (size_t)getpagesize(); /* and so is whole pages */
	if (!gnv_span_of(off_bytes, len_bytes).nblocks)
		return false;
	return len_bytes >= SMALL_BYTES || feed->targets->gpu;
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

/* `from` has no context entered. */
static int write_step(gnv_file *file, const struct feed *from, uint64_t off_bytes, size_t len_bytes,
		      size_t *done_bytes)
{
	struct feed feed = *from;
	int ntries = 0, err;

	if (!is_worth_a_lease(file, from, off_bytes, len_bytes))
		return write_through_kernel(file, &feed, off_bytes, len_bytes, done_bytes);
	do {
		err = write_under_lease(file, &feed, off_bytes, len_bytes);
		feed = *from;
	} while (err == -ECONNRESET && ++ntries < FILE_MAX_TRIES);
	/* That way uses what fallocate() set aside, frees as it goes, and writes what fits. */
	if (err == -ENOSPC)
		return write_through_kernel(file, &feed, off_bytes, len_bytes, done_bytes);
	*done_bytes += err ? 0 : len_bytes;
	return err == -ECONNRESET ? -EIO : err;
}

static ssize_t write_in_steps(gnv_file *file, struct feed *feed, uint64_t off_bytes,
			      size_t total_bytes)
{
	size_t done = 0;
	int err = 0;

	while (!err && done < total_bytes) {
		uint64_t at = off_bytes + done;
		size_t len_bytes = step_bytes(file, at, total_bytes - done);

		err = write_step(file, feed, at, len_bytes, &done);
		feed_skip(feed, len_bytes);
	}
	return done ? (ssize_t)done : err;
}

ssize_t host_pwritev(gnv_file *file, const struct iovec *iov, size_t niov, off_t off,
		     uint64_t since_ns)
{
	ssize_t result, total = buffers_check_list(iov, niov);
	int err = total < 0 ? (int)total : file_attach_writable(file, off, (size_t)total);
	struct target *targets;
	struct feed feed;

	if (err || !total)
		return err;
	targets = calloc(niov, sizeof(*targets));
	if (!targets)
		return fail_errno(-ENOMEM, "cannot hold the list");
	result = feed_open(&feed, file->session, iov, niov, targets, host_order(file, since_ns))
			 ?: write_in_steps(file, &feed, (uint64_t)off, (size_t)total);
	free(targets);
	return result;
}

ssize_t gnv_pwritev(gnv_file *file, const struct iovec *iov, size_t niov, off_t off)
{
	return host_pwritev(file, iov, niov, off, now_ns());
}

ssize_t gnv_pwrite(gnv_file *file, const void *buf, size_t n, off_t off)
{
	return gnv_pwritev(file, &(struct iovec){ (void *)buf, n }, 1, off);
}

int gnv_fsync(gnv_file *file)
{
	int err = file_check(file);

	if (err)
		return err;
	err = source_fsync(&file->source);
	return err ? fail_errno(err, "fsync") : 0;
}
