/* gnv_pread(), gnv_preadv() and gnv_pread_ranges(): checks, the file's lease, and retries. */
#include <stdlib.h>

#include "gpu/error.h"
#include "gpu/host/calls.h"
#include "gpu/host/read.h"
#include "gpu/session/leases.h"

/* On `local`, each cut of the file under a read undoes it. Only a file whose size is a lie should
 * ever run out of tries. */
#define SHRINK_TRIES 1000

static int check_range(const struct gnv_range *range)
{
	ssize_t checked;

	if (range->off < 0)
		return fail(-EINVAL, "the offset is negative");
	checked = buffers_check_list(&(struct iovec){ range->buf, range->n }, 1);
	return checked < 0 ? (int)checked : HOST_READ_PENDING;
}

/* Changes every result that is `from`, and returns whether there was one. */
static bool change_results(struct host_read *call, int from, int to)
{
	bool any = false;

	for (struct gnv_range *range = call->ranges; range < call->ranges + call->nranges;
	     range++) {
		if (range->result == from) {
			range->result = to;
			any = true;
		}
	}
	return any;
}

/* The lease outlasts a reset of the SSD, so the call still reads one version of the file. */
static int read_under_one_lease(gnv_file *file, struct host_read *call)
{
	bool is_one = call->nranges == 1 && call->ranges->off >= 0;
	struct lease_want want = { &file->source, is_one ? (uint64_t)call->ranges->off : 0,
				   .len_bytes = is_one ? call->ranges->n : UINT64_MAX };
	int ntries = 0, err = leases_enter(file->session, &want, 1);

	if (err)
		return err;
	call->job.lease = want.lease;
	do
		host_read(call);
	while (change_results(call, -ECONNRESET, HOST_READ_PENDING) && ++ntries < FILE_MAX_TRIES);
	leases_leave(&want, 1);
	return 0;
}

int host_pread_ranges(gnv_file *file, struct gnv_range *ranges, size_t nranges, uint64_t since_ns)
{
	struct host_read call = { .ranges = ranges, .nranges = nranges };
	int ntries = 0, err = file_attach_readable(file);

	if (!ranges)
		return nranges ? fail(-EFAULT, "the ranges are NULL") : err;
	for (size_t i = 0; i < nranges; i++)
		ranges[i].result = err ? err : check_range(&ranges[i]);
	if (err)
		return err;
	call.job.timeout_ms = file->settings.timeout_ms;
	call.order = host_order(file, since_ns);
	call.job.counters = &file->counters;
	do
		err = read_under_one_lease(file, &call);
	while (change_results(&call, -ESTALE, HOST_READ_PENDING) && ++ntries < SHRINK_TRIES);
	change_results(&call, HOST_READ_PENDING, err ? err : -EIO);
	for (size_t i = 0; i < nranges; i++)
		if (ranges[i].result < 0)
			return (int)ranges[i].result;
	return 0;
}

int gnv_pread_ranges(gnv_file *file, struct gnv_range *ranges, size_t nranges)
{
	return host_pread_ranges(file, ranges, nranges, now_ns());
}

ssize_t gnv_pread(gnv_file *file, void *buf, size_t n, off_t off)
{
	struct gnv_range range = { buf, n, off, 0 };

	gnv_pread_ranges(file, &range, 1);
	return range.result;
}

ssize_t gnv_preadv(gnv_file *file, const struct iovec *iov, size_t niov, off_t off)
{
	ssize_t total = buffers_check_list(iov, niov);
	struct gnv_range *ranges;
	int err;

	if (total <= 0 || off < 0)
		return total < 0 ? total : gnv_pread(file, NULL, 0, off);
	ranges = calloc(niov, sizeof(*ranges));
	if (!ranges)
		return fail_errno(-ENOMEM, "cannot hold the list");
	for (size_t i = 0; i < niov; i++) {
		ranges[i] = (struct gnv_range){ iov[i].iov_base, iov[i].iov_len, off, 0 };
		off += MIN((off_t)iov[i].iov_len, INT64_MAX - off);
	}
	err = gnv_pread_ranges(file, ranges, niov);
	total = 0;
	for (size_t i = 0; i < niov && !err; i++)
		total += ranges[i].result;
	free(ranges);
	return err ?: total;
}
