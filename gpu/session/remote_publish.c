/* Has the daemon make what a write lease holds a part of its file. */
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpu/error.h"
#include "gpu/session/remote.h"

static bool any_bit(const uint32_t *words, size_t nwords)
{
	for (size_t i = 0; i < nwords; i++)
		if (words[i])
			return true;
	return false;
}

/* The daemon sees none of the commands on an SSD's own queues. Needs the connection's lock. */
static int record(struct remote *remote, struct remote_lease *held,
		  const struct lease_writes *writes)
{
	struct proto_request request = { .op = PROTO_LEASE_RECORD, .id = held->id };
	struct proto_record *transfer = &remote->shared->transfer.record;
	uint64_t nblocks = held->lease.span.nblocks;
	struct proto_reply reply;
	int err = 0;

	for (uint64_t first = 0; first < nblocks && !err; first += PROTO_RECORD_BLOCKS) {
		uint64_t count = MIN(nblocks - first, PROTO_RECORD_BLOCKS);
		size_t nwords = div_round_up(count, 32);

		if (writes->written)
			memcpy(transfer->written, writes->written + first / 32,
			       nwords * sizeof(uint32_t));
		else
			memset(transfer->written, 0xff, nwords * sizeof(uint32_t));
		if (!any_bit(transfer->written, nwords))
			continue;
		memcpy(transfer->crcs, writes->crcs + first, count * sizeof(uint32_t));
		request.record.first = first;
		request.record.count = count;
		err = remote_call_locked(remote, &request, -1, &reply, NULL);
	}
	return err;
}

/* Needs the connection's lock. */
static int publish(struct remote *remote, struct remote_lease *held,
		   const struct lease_writes *writes)
{
	struct proto_request request = { .op = PROTO_LEASE_PUBLISH, .id = held->id };
	const struct gnv_span *span = &held->lease.span;
	struct proto_reply reply;

	if (writes->head && span->head_bytes) {
		memcpy(remote->shared->transfer.edges.head, writes->head, span->head_bytes);
		request.publish_flags |= PROTO_PUBLISH_HEAD;
	}
	if (writes->tail && span->tail_bytes) {
		memcpy(remote->shared->transfer.edges.tail, writes->tail, span->tail_bytes);
		request.publish_flags |= PROTO_PUBLISH_TAIL;
	}
	return remote_call_locked(remote, &request, -1, &reply, NULL);
}

/* Page faults and appends go by the size that the kernel last asked for, and it ignores an answer
 * that raced with any write. A seek from the end asks with write(2) locked out; this one then
 * fails, and so leaves the offset alone. Returns 0, or -1 and errno. */
static int raise_kernels_size(int fd, uint64_t end_bytes)
{
	struct statx cached;
	struct stat st;

	while (!statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &cached)) {
		if (cached.stx_size >= end_bytes)
			return 0;
		lseek(fd, INT64_MIN, SEEK_END);
		if (fstat(fd, &st))
			return -1;
		end_bytes = MIN(end_bytes, (uint64_t)st.st_size); /* it may have been cut since */
	}
	return fstat(fd, &st);
}

int remote_lease_publish(struct lease *lease, const struct source *source,
			 const struct lease_writes *writes)
{
	struct remote *remote = remote_of(lease->session);
	int err;

	/* An earlier store through a mapping must not land on top of this write. */
	remote_deliver_mapped_pages(lease->session, source);
	pthread_mutex_lock(&remote->lock);
	err = lease->session->hello.is_ssd ? record(remote, remote_lease_of(lease), writes) : 0;
	err = err ?: publish(remote, remote_lease_of(lease), writes);
	pthread_mutex_unlock(&remote->lock);
	if (err)
		return err;
	/* Until the lease is put, the daemon keeps old pages in flight off the edges. */
	if (lease->span.head_bytes || lease->span.tail_bytes)
		remote_deliver_mapped_pages(lease->session, source);
	if (raise_kernels_size(source->fd, lease->span.end_bytes) ||
	    (source->sync && fsync(source->fd)))
		return fail_errno(-errno, "cannot finish the write");
	return 0;
}
