/* Offers: collects their pieces from a client's requests, and writes them to their file. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "driver/nvme/ssd.h"
#include "fs/clients/internal.h"
#include "fs/core/data/write_lease.h"
#include "fs/core/space/runs.h"

/* A lease costs the daemon a checksum for each block. Other memory is charged at that rate. */
#define CHARGE_PER_BYTE (BLOCK_BYTES / sizeof(uint32_t))

const void *stream_read(struct stream *stream, size_t len_bytes)
{
	if (len_bytes > stream->left_bytes)
		return NULL;
	stream->left_bytes -= len_bytes;
	stream->at += len_bytes;
	return stream->at - len_bytes;
}

static int copy_from(struct stream *stream, void *out, size_t len_bytes)
{
	const void *bytes = stream_read(stream, len_bytes);

	if (bytes)
		memcpy(out, bytes, len_bytes);
	return bytes ? 0 : -EINVAL;
}

int stream_read_piece(struct stream *stream, struct proto_piece *piece, struct stream *following)
{
	if (copy_from(stream, piece, sizeof(*piece)))
		return -EINVAL;
	*following = (struct stream){ stream_read(stream, piece->following_bytes),
				      piece->following_bytes };
	return following->at ? 0 : -EINVAL;
}

static int copy_data(struct offer *offer, struct offer_piece *piece, struct stream *following,
		     size_t len_bytes)
{
	uint64_t charge = (sizeof(*piece) + len_bytes) * CHARGE_PER_BYTE;

	if (charge > PROTO_MAX_RESERVED_BYTES - offer->conn->reserved_bytes && !piece->writes)
		return diag_set(
			&offer->why, -E2BIG,
			"a process may have 1 GiB of small writes under way; write fewer at once");
	charge = MIN(charge, PROTO_MAX_RESERVED_BYTES - offer->conn->reserved_bytes);
	offer->conn->reserved_bytes += charge;
	offer->charged_bytes += charge;
	piece->data = malloc(len_bytes + 1);
	return piece->data ? copy_from(following, piece->data, len_bytes) : -ENOMEM;
}

static size_t head_bytes_of(const struct offer_piece *piece)
{
	return piece->flags & PROTO_PIECE_HEAD ? piece->writes->span.head_bytes : 0;
}

static size_t tail_bytes_of(const struct offer_piece *piece)
{
	return piece->flags & PROTO_PIECE_TAIL ? piece->writes->span.tail_bytes : 0;
}

static int add_lease(struct offer *offer, struct offer_piece *piece, struct client_lease *held,
		     struct stream *following)
{
	struct client_writes *writes = held ? held->writes : NULL;
	uint64_t nblocks;
	int err;

	if (!writes || writes->lease->ino != offer->guard.ino)
		return -EINVAL;
	leases_disown(held);
	piece->writes = writes;
	piece->off_bytes = writes->span.off_bytes;
	piece->len_bytes = writes->span.end_bytes - writes->span.off_bytes;
	err = copy_data(offer, piece, following, head_bytes_of(piece) + tail_bytes_of(piece));
	if (err || !(piece->flags & PROTO_PIECE_RECORD))
		return err;
	if (!offer->conn->ssd)
		return -EPERM;
	nblocks = writes->span.nblocks;
	return copy_from(following, writes->written, div_round_up(nblocks, 32) * sizeof(uint32_t))
		       ?: copy_from(following, writes->crcs, nblocks * sizeof(uint32_t));
}

int offer_add(struct offer *offer, const struct proto_piece *given, struct stream *following)
{
	struct offer_piece *piece;

	if (offer->npieces == WRITE_LEASE_MAX_RUNS)
		return writes_explain(-E2BIG, &offer->why);
	piece = array_grow(offer->pieces, offer->npieces, &offer->capacity, sizeof(*piece));
	if (!piece)
		return -ENOMEM;
	offer->pieces = piece;
	piece += offer->npieces++;
	*piece = (struct offer_piece){ NULL, given->off_bytes, following->left_bytes,
				       .flags = given->flags };
	if (given->flags & PROTO_PIECE_LEASE)
		return add_lease(offer, piece, leases_find(offer->conn, given->lease), following);
	if (!piece->len_bytes || piece->len_bytes > PROTO_PIECE_BYTES)
		return -EINVAL;
	if (piece->off_bytes > FS_FILE_BYTES_MAX - piece->len_bytes)
		return -EFBIG;
	return copy_data(offer, piece, following, piece->len_bytes);
}

void offer_clear(struct offer *offer)
{
	for (size_t i = 0; i < offer->npieces; i++) {
		if (offer->pieces[i].writes)
			writes_release(offer->conn, offer->pieces[i].writes);
		free(offer->pieces[i].data);
	}
	offer->conn->reserved_bytes -= offer->charged_bytes;
	free(offer->pieces);
	free(offer->guard.ranges);
}

/* The client's writes may be in an SSD's volatile cache. From here on its driver answers for them
 * as for its own, so that no flush succeeds if they are lost. */
static int adopt_cached_writes(struct offer *offer, const struct client_writes *writes)
{
	struct ssd *ssd;

	for (uint32_t i = 0; (ssd = ssd_route_member(offer->conn, i)); i++)
		if (!ssd_adopt_writes(ssd, writes->ncrashes[i]))
			return diag_set(
				&offer->why, -ECONNRESET,
				"%s crashed, and may have lost what was written; write it again",
				ssd_facts(ssd)->address);
	return 0;
}

static struct write_piece export_piece(const struct offer_piece *piece)
{
	struct write_piece out = { .data = piece->data,
				   .off_bytes = piece->off_bytes,
				   .len_bytes = piece->len_bytes };

	if (!piece->writes)
		return out;
	out.lease = piece->writes->lease;
	out.result = (struct write_lease_result){
		.written = piece->writes->written,
		.crcs = piece->writes->crcs,
		.head = head_bytes_of(piece) ? piece->data : NULL,
		.tail = tail_bytes_of(piece) ? piece->data + head_bytes_of(piece) : NULL,
	};
	return out;
}

/* A lease's edges go to the device as its blocks did, so that an error is the writer's alone. Those
 * of new files come by the hundred, and can't wait for it one by one. */
int offer_apply(struct offer *offer)
{
	struct write_piece *pieces = malloc(offer->npieces * sizeof(*pieces));
	unsigned flags = caller_has(&offer->conn->caller, CAP_FSETID)
				 ? WRITE_BEHIND
				 : WRITE_BEHIND | WRITE_DROP_SET_IDS;
	struct fs *fs = offer->conn->clients->config.fs;
	int err = pieces ? 0 : -ENOMEM;

	for (size_t i = 0; i < offer->npieces && !err; i++) {
		const struct client_writes *writes = offer->pieces[i].writes;

		pieces[i] = export_piece(&offer->pieces[i]);
		if (writes && !writes->dir)
			flags &= ~(unsigned)WRITE_BEHIND;
		if (writes)
			err = adopt_cached_writes(offer, writes);
	}
	if (!err)
		err = writes_explain(fs_drop_capabilities(fs, offer->guard.ino)
					     ?: write_publish(fs, offer->guard.ino, pieces,
							      offer->npieces, flags),
				     &offer->why);
	free(pieces);
	return err;
}

/* Of the last byte that was written; 0 if none was. */
static uint64_t written_end(const struct offer_piece *piece)
{
	const struct gnv_span *span = &piece->writes->span;

	if (tail_bytes_of(piece))
		return span->end_bytes;
	for (uint64_t count = span->nblocks; count; count--)
		if (piece->writes->written[(count - 1) / 32] >> (count - 1) % 32 & 1)
			return (span->first_block + count) * BLOCK_BYTES;
	return head_bytes_of(piece) ? span->off_bytes + span->head_bytes : 0;
}

static struct guard_range range_of(struct offer_piece *piece)
{
	struct client_writes *writes = piece->writes;

	static_assert(PROTO_PIECE_BYTES / BLOCK_BYTES < 32, "one word has a bit for each block");
	if (!writes)
		return (struct guard_range){ piece->off_bytes, piece->off_bytes + piece->len_bytes,
					     NULL, &piece->fresh };
	return (struct guard_range){ piece->off_bytes + writes->span.head_bytes -
					     head_bytes_of(piece),
				     written_end(piece), writes->written, writes->fresh };
}

static int plan_guard(struct offer *offer)
{
	struct guard *guard = &offer->guard;

	guard->ranges = malloc(offer->npieces * sizeof(*guard->ranges));
	if (!guard->ranges)
		return -ENOMEM;
	for (struct offer_piece *piece = offer->pieces; piece < offer->pieces + offer->npieces;
	     piece++) {
		if (piece > offer->pieces &&
		    piece->off_bytes < piece[-1].off_bytes + piece[-1].len_bytes)
			return diag_set(&offer->why, -EINVAL, "the writes to one file overlap");
		guard->ranges[guard->nranges] = range_of(piece);
		guard->nranges += guard->ranges[guard->nranges].end_bytes != 0;
	}
	return 0;
}

void offers_drop_unfinished(struct connection *conn)
{
	if (conn->building)
		offer_clear(conn->building);
	free(conn->building);
	conn->building = NULL;
}

/* Any failure is kept in the offer, until its last piece. */
static int begin(struct connection *conn, const struct attach_token *token)
{
	struct offer *offer;
	struct grant grant;

	offers_drop_unfinished(conn);
	offer = conn->building = calloc(1, sizeof(*offer));
	if (!offer)
		return -ENOMEM;
	offer->conn = conn;
	offer->err = tokens_redeem(conn->clients, token, &grant)
			     ?: take_check_access(&grant, true, &offer->why);
	offer->guard.ino = grant.ino;
	return 0;
}

static struct proto_offered finish(struct connection *conn, struct diag *diag)
{
	struct offer *offer = conn->building;
	int err = offer->err ?: plan_guard(offer);
	struct client_lease *held = err ? NULL : leases_create(conn, PROTO_LEASE_WRITE);

	if (!held) {
		err = err ?: take_refuse(&offer->why);
		diag_format(diag, "%s", offer->why.text);
		offers_drop_unfinished(conn);
		return (struct proto_offered){ .err = err };
	}
	conn->building = NULL;
	conn->made[conn->nmade++] = offer->id = held->id;
	held->offer = offer;
	if (offer->guard.nranges)
		publish_list(offer);
	return (struct proto_offered){ 0, held->id, .end_bytes = guard_end_bytes(&offer->guard) };
}

int offers_make(struct connection *conn, const struct proto_request *request, struct diag *diag)
{
	struct proto_offer *transfer = &conn->shared->transfer.offer;
	struct stream stream = { transfer->stream, sizeof(transfer->stream) };
	uint32_t noffered = 0;

	for (uint32_t i = 0; i < request->list.count; i++) {
		struct proto_piece piece;
		struct stream following;
		int err = stream_read_piece(&stream, &piece, &following);

		if (!err && piece.flags & PROTO_PIECE_FIRST)
			err = begin(conn, &piece.token);
		if (err || !conn->building || noffered == PROTO_MAX_LIST) {
			while (conn->nmade)
				leases_put(conn, conn->made[--conn->nmade]);
			return err ?: -EINVAL;
		}
		conn->building->err =
			conn->building->err ?: offer_add(conn->building, &piece, &following);
		if (!(piece.flags & PROTO_PIECE_LAST))
			continue;
		transfer->offered[noffered] =
			finish(conn, noffered > conn->nmade ? &(struct diag){ "" } : diag);
		noffered++;
	}
	return 0;
}
