/* gnv_pread(), gnv_preadv() and gnv_pread_ranges(): checks, leases, and retries. */
#include <stdlib.h>

#include "gpu/host/calls.h"

int host_check_range(void *buf, size_t n, off_t off)
{
	ssize_t checked;

	if (off < 0)
		return fail(-EINVAL, "the offset is negative");
	checked = buffers_check_list(&(struct iovec){ buf, n }, 1);
	return checked < 0 ? (int)checked : HOST_PENDING;
}

static void read_entered(const struct host_terms *terms, struct host_segment *segments,
			 size_t count, struct lease_want *wants)
{
	struct lease_want *want = wants;
	size_t nwants = 0;
	bool any = false;

	for (size_t i = 0; i < count; i++)
		if (segments[i].result == HOST_PENDING)
			wants[nwants++] = segment_want(&segments[i]);
	leases_enter(terms->session, wants, nwants);
	for (size_t i = 0; i < count; i++) {
		if (segments[i].result != HOST_PENDING)
			continue;
		any |= !want->err;
		segments[i].lease = want->lease;
		segments[i].result = want++->err ?: HOST_PENDING;
	}
	if (any)
		host_read(terms, segments, count);
	leases_leave(wants, nwants);
}

void host_read_files(const struct host_terms *terms, struct host_segment *segments, size_t count)
{
	struct lease_want one, *wants = count > 1 ? reallocarray(NULL, count, sizeof(one)) : &one;
	int ntries = 0;

	if (!wants) {
		segments_change(segments, count, HOST_PENDING,
				fail_errno(-ENOMEM, "cannot hold the list"));
		return;
	}
	do
		read_entered(terms, segments, count, wants);
	while (segments_change(segments, count, -ESTALE,
			       ++ntries < HOST_SHRINK_TRIES ? HOST_PENDING : -EIO) &&
	       ntries < HOST_SHRINK_TRIES);
	if (wants != &one)
		free(wants);
}

static void read_file(gnv_file *file, struct host_segment *segments, size_t count)
{
	struct host_terms terms = host_terms_of(file, now_ns(), HOST_DEPTH);

	host_read_files(&terms, segments, count);
}

static struct host_segment segment_of(gnv_file *file, void *buf, size_t n, off_t off)
{
	return (struct host_segment){ .file = file,
				      .off_bytes = (uint64_t)off,
				      .len_bytes = n,
				      .buf = buf,
				      .result = host_check_range(buf, n, off) };
}

int gnv_pread_ranges(gnv_file *file, struct gnv_range *ranges, size_t nranges)
{
	struct host_segment *segments = NULL;
	int err = file_attach_readable(file);

	if (!ranges || !nranges)
		return nranges ? fail(-EFAULT, "the ranges are NULL") : err;
	if (!err && !(segments = reallocarray(NULL, nranges, sizeof(*segments))))
		err = fail_errno(-ENOMEM, "cannot hold the list");
	for (size_t i = 0; segments && i < nranges; i++)
		segments[i] = segment_of(file, ranges[i].buf, ranges[i].n, ranges[i].off);
	if (segments) {
		read_file(file, segments, nranges);
		err = segments_error(segments, nranges);
	}
	for (size_t i = 0; i < nranges; i++)
		ranges[i].result = segments ? segments[i].result : err;
	free(segments);
	return err;
}

ssize_t gnv_pread(gnv_file *file, void *buf, size_t n, off_t off)
{
	return gnv_preadv(file, &(struct iovec){ buf, n }, 1, off);
}

ssize_t gnv_preadv(gnv_file *file, const struct iovec *iov, size_t niov, off_t off)
{
	struct host_segment segment = {
		.file = file, .off_bytes = (uint64_t)off, .iov = iov, .result = HOST_PENDING
	};
	ssize_t total = file_attach_readable(file) ?: buffers_check_list(iov, niov);

	if (total >= 0 && off < 0)
		return fail(-EINVAL, "the offset is negative");
	if (total <= 0)
		return total;
	segment.len_bytes = (size_t)total;
	read_file(file, &segment, 1);
	return segment.result;
}
