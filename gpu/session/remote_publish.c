/* Has the daemon make what a write lease holds a part of its file. */
#include <errno.h>
#include <fcntl.h>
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
static int offer(struct remote *remote, struct remote_lease *held,
		 const struct lease_writes *writes, uint64_t *end_bytes)
{
	struct proto_request request = { .op = PROTO_LEASE_OFFER, .id = held->id };
	const struct gnv_span *span = &held->lease.span;
	struct proto_reply reply = { 0 };
	int err;

	if (writes->head && span->head_bytes) {
		memcpy(remote->shared->transfer.edges.head, writes->head, span->head_bytes);
		request.publish_flags |= PROTO_PUBLISH_HEAD;
	}
	if (writes->tail && span->tail_bytes) {
		memcpy(remote->shared->transfer.edges.tail, writes->tail, span->tail_bytes);
		request.publish_flags |= PROTO_PUBLISH_TAIL;
	}
	err = remote_call_locked(remote, &request, -1, &reply, NULL);
	*end_bytes = reply.end_bytes;
	return err;
}

static int allocate_last_byte(int fd, void *end_bytes)
{
	off_t last = (off_t)(*(uint64_t *)end_bytes - 1);

	return fallocate(fd, 0, last, 1) && errno != EINTR ? -errno : 0;
}

/* The daemon publishes an offer within a fallocate(2) of its last byte: see fs/clients/publish.c.
 * That call may meet another process's offer first. Needs the connection's lock. */
static int publish(struct remote *remote, struct remote_lease *held, const struct source *source,
		   uint64_t end_bytes)
{
	struct proto_request request = { .op = PROTO_LEASE_OUTCOME, .id = held->id };
	struct proto_reply reply;
	int refused, err;

	do {
		refused = source_run(source, allocate_last_byte, &end_bytes);
		if (gnv_load_acquire(&remote->shared->leases[held->id].published))
			return 0;
		/* Its edges are in the shared transfer, which the next request overwrites. */
		request.publish_flags = refused ? PROTO_PUBLISH_WITHDRAW : 0;
		err = remote_call_locked(remote, &request, -1, &reply, NULL);
	} while (err == -EAGAIN && !refused);
	return err == -EAGAIN ? fail_errno(refused, "cannot publish the write, by fallocate") : err;
}

int remote_lease_publish(struct lease *lease, const struct source *source,
			 const struct lease_writes *writes)
{
	struct remote *remote = remote_of(lease->session);
	struct remote_lease *held = remote_lease_of(lease);
	uint64_t end_bytes = 0;
	int err;

	pthread_mutex_lock(&remote->lock);
	err = lease->session->hello.is_ssd ? record(remote, held, writes) : 0;
	err = err ?: offer(remote, held, writes, &end_bytes);
	if (!err && end_bytes)
		err = publish(remote, held, source, end_bytes);
	pthread_mutex_unlock(&remote->lock);
	if (err)
		return err;
	/* Before 6.16, Linux drops a page without waiting for its writeback. The daemon guards the
	 * range until the lease is put, so those writes must arrive first. */
	err = remote_deliver_mapped_pages(lease->session, source);
	if (err || !source->sync)
		return err;
	err = source_fsync(source);
	return err ? fail_errno(err, "cannot finish the write") : 0;
}
