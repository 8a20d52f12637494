/* Has the daemon make writes a part of their files, and give new files their names. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "gpu/error.h"
#include "gpu/session/remote.h"

/* Fills the shared transfer with pieces. It holds the connection's lock. */
struct packer {
	struct remote *remote;
	enum proto_op op;
	int err; /* nothing is sent after it */
	size_t used_bytes;
	uint32_t npieces, nlast; /* in the transfer */
	struct proto_offered *results;
	size_t nresults;
	bool explained;
};

static bool any_bit(const uint32_t *words, size_t nwords)
{
	for (size_t i = 0; i < nwords; i++)
		if (words[i])
			return true;
	return false;
}

/* `written` is NULL for all. */
static void copy_bits(void *out, const uint32_t *written, uint64_t first, size_t nwords)
{
	if (written)
		memcpy(out, written + first / 32, nwords * sizeof(uint32_t));
	else
		memset(out, 0xff, nwords * sizeof(uint32_t));
}

/* The daemon sees none of the commands on an SSD's own queues. A piece has room for a short record,
 * and this sends a long one. */
static int record(struct remote *remote, const struct lease_write *write)
{
	struct proto_request request = { .op = PROTO_LEASE_RECORD,
					 .id = remote_lease_of(write->lease)->id };
	struct proto_record *transfer = &remote->shared->transfer.record;
	uint64_t nblocks = write->lease->span.nblocks;
	struct proto_reply reply;
	int err = 0;

	for (uint64_t first = 0; first < nblocks && !err; first += PROTO_RECORD_BLOCKS) {
		uint64_t count = MIN(nblocks - first, PROTO_RECORD_BLOCKS);

		copy_bits(transfer->written, write->writes.written, first, div_round_up(count, 32));
		if (!any_bit(transfer->written, div_round_up(count, 32)))
			continue;
		memcpy(transfer->crcs, write->writes.crcs + first, count * sizeof(uint32_t));
		request.record.first = first;
		request.record.count = count;
		err = remote_call_locked(remote, &request, &reply, NULL);
	}
	return err;
}

static void flush(struct packer *packer)
{
	const struct proto_request request = { packer->op, .list.count = packer->npieces };
	struct proto_reply reply;

	if (packer->npieces && !packer->err)
		packer->err = remote_call_locked(packer->remote, &request, &reply, NULL);
	for (uint32_t i = 0; i < packer->nlast; i++) {
		struct proto_offered *result = &packer->results[packer->nresults++];

		*result = packer->err ? (struct proto_offered){ .err = packer->err }
				      : packer->remote->shared->transfer.offer.offered[i];
		if (result->err && !packer->err && !packer->explained)
			remote_refused(result->err, &reply.text);
		packer->explained |= result->err != 0;
	}
	packer->used_bytes = packer->npieces = packer->nlast = 0;
}

static void *pack_bytes(struct packer *packer, const void *bytes, size_t len_bytes)
{
	void *at = packer->remote->shared->transfer.offer.stream + packer->used_bytes;

	if (bytes && len_bytes)
		memcpy(at, bytes, len_bytes);
	packer->used_bytes += len_bytes;
	return at;
}

/* `flags` are first and last. The piece ends with `bytes`. */
static void pack(struct packer *packer, const struct lease_write *write, uint32_t flags,
		 const void *bytes, size_t len_bytes)
{
	const struct gnv_span *span = write->lease ? &write->lease->span : &(struct gnv_span){ 0 };
	size_t head_bytes = span->head_bytes && write->writes.head ? span->head_bytes : 0;
	size_t tail_bytes = span->tail_bytes && write->writes.tail ? span->tail_bytes : 0;
	uint64_t ncrcs = packer->remote->session.hello.is_ssd ? span->nblocks : 0, nwords;
	struct proto_piece piece = { write->source->token, write->off_bytes, .flags = flags };

	if (ncrcs > PROTO_RECORD_BLOCKS) {
		flush(packer);
		packer->err = packer->err ?: record(packer->remote, write);
		ncrcs = 0;
	}
	nwords = div_round_up(ncrcs, 32);
	piece.lease = write->lease ? remote_lease_of(write->lease)->id : 0;
	piece.flags |= (write->lease ? PROTO_PIECE_LEASE : 0) | (ncrcs ? PROTO_PIECE_RECORD : 0) |
		       (head_bytes ? PROTO_PIECE_HEAD : 0) | (tail_bytes ? PROTO_PIECE_TAIL : 0);
	piece.following_bytes =
		head_bytes + tail_bytes + (nwords + ncrcs) * sizeof(uint32_t) + len_bytes;
	if (sizeof(piece) + piece.following_bytes > PROTO_STREAM_BYTES - packer->used_bytes)
		flush(packer);
	packer->npieces++;
	packer->nlast += !!(flags & PROTO_PIECE_LAST);
	if (packer->err) /* the transfer may still be the daemon's */
		return;
	pack_bytes(packer, &piece, sizeof(piece));
	pack_bytes(packer, write->writes.head, head_bytes);
	pack_bytes(packer, write->writes.tail, tail_bytes);
	if (ncrcs)
		copy_bits(pack_bytes(packer, NULL, nwords * sizeof(uint32_t)),
			  write->writes.written, 0, nwords);
	pack_bytes(packer, write->writes.crcs, ncrcs * sizeof(uint32_t));
	pack_bytes(packer, bytes, len_bytes);
}

static bool starts_file(const struct lease_write *writes, size_t count, size_t index)
{
	return !index || index == count || writes[index].source != writes[index - 1].source;
}

/* Offers whole files' writes, until a request is full. Returns how many writes. */
static size_t offer_some(struct packer *packer, const struct lease_write *writes, size_t count)
{
	size_t done = 0, packed_bytes = 0;
	int err = packer->err = remote_lock(packer->remote);

	do {
		const struct lease_write *write = &writes[done];
		size_t len_bytes = write->lease ? 0 : write->len_bytes;

		pack(packer, write,
		     (starts_file(writes, count, done) ? PROTO_PIECE_FIRST : 0) |
			     (starts_file(writes, count, done + 1) ? PROTO_PIECE_LAST : 0),
		     write->data, len_bytes);
		packed_bytes += len_bytes;
	} while (!starts_file(writes, count, ++done) ||
		 (done < count && packed_bytes < PROTO_STREAM_BYTES / 2 &&
		  packer->nresults + packer->nlast < PROTO_MAX_LIST));
	flush(packer);
	if (!err)
		remote_unlock(packer->remote);
	return done;
}

static int allocate_last_byte(int fd, void *end_bytes)
{
	off_t last = (off_t)(*(uint64_t *)end_bytes - 1);

	return fallocate(fd, 0, last, 1) && errno != EINTR ? -errno : 0;
}

/* The daemon publishes an offer within a fallocate(2) of its last byte: see fs/clients/publish.c.
 * That call may meet another offer first. */
static int publish(struct remote *remote, const struct source *source, struct proto_offered offered)
{
	struct proto_request request = { .op = PROTO_OUTCOME, .id = offered.id };
	struct proto_reply reply;
	int refused, err;

	do {
		refused = source_run(source, allocate_last_byte, &offered.end_bytes);
		if (gnv_load_acquire(&remote->shared->leases[offered.id].published))
			return 0;
		request.withdraw = refused != 0;
		err = remote_call(remote, &request, -1, &reply, NULL);
	} while (err == -EAGAIN && !refused);
	return err == -EAGAIN ? fail_errno(refused, "cannot publish the write, by fallocate") : err;
}

static int finish(struct remote *remote, const struct source *source, struct proto_offered offered)
{
	int err;

	if (offered.err || offered.id >= PROTO_MAX_LEASES)
		return offered.err ?: fail_errno(-EPROTO, "cannot publish the write");
	err = offered.end_bytes ? publish(remote, source, offered) : 0;
	/* Before 6.16, Linux drops a page without waiting for its writeback. The daemon guards the
	 * ranges until the offer is put, so those writes must arrive first. */
	err = err ?: remote_deliver_mapped_pages(&remote->session, source);
	__atomic_store_n(&remote->shared->leases[offered.id].nusers, 0, __ATOMIC_SEQ_CST);
	remote_put(remote, offered.id);
	remote_announce_puts(&remote->session);
	if (err || !source_is_synchronous(source))
		return err;
	err = source_fsync(source);
	return err ? fail_errno(err, "cannot finish the write") : 0;
}

static void settle(struct lease_write *write, int err)
{
	write->err = err;
	if (write->lease)
		remote_lease_of(write->lease)->is_reserved = err != 0;
}

void remote_publish(struct session *session, struct lease_write *writes, size_t count)
{
	struct proto_offered *results =
		reallocarray(NULL, MIN(count, PROTO_MAX_LIST) + 1, sizeof(*results));

	for (size_t i = 0; i < count && !results; i++)
		writes[i].err = fail_errno(-ENOMEM, "cannot publish the write");
	for (size_t first = 0, done; first < count && results; first += done) {
		struct packer packer = { remote_of(session), PROTO_OFFER, .results = results };
		const struct proto_offered *result = results;
		int err = 0;

		done = offer_some(&packer, writes + first, count - first);
		for (size_t i = first; i < first + done; i++) {
			if (starts_file(writes, count, i))
				err = finish(packer.remote, writes[i].source, *result++);
			settle(&writes[i], err);
		}
	}
	free(results);
}

void remote_install(struct session *session, struct lease_write *writes, size_t count,
		    struct proto_offered *results)
{
	struct packer packer = { remote_of(session), PROTO_INSTALL, .results = results };
	int err = packer.err = remote_lock(packer.remote);

	for (struct lease_write *write = writes; write < writes + count; write++)
		pack(&packer, write, PROTO_PIECE_FIRST | PROTO_PIECE_LAST, write->data,
		     write->len_bytes);
	flush(&packer);
	if (!err)
		remote_unlock(packer.remote);
	for (size_t i = 0; i < count; i++)
		settle(&writes[i], results[i].err);
}
