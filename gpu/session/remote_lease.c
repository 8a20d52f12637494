/* Leases from a daemon: taking and putting them, and fetching their second stage. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/crypto/secret.h"
#include "gpu/error.h"
#include "gpu/session/lease.h"
#include "gpu/session/remote.h"

/* Stores through a shared mapping wait in the page cache, where the daemon cannot see them.
 * They need a description that is open for writing, and nobody maps one that is ours alone. */
int remote_deliver_mapped_pages(struct session *session, const struct source *source)
{
	const uint32_t *writers = remote_of(session)->public->writers;
	uint32_t nours = (source->oflags & O_ACCMODE) != O_RDONLY && !source->shared_flags;
	int err = gnv_load_acquire(&writers[source->writers_index]) > nours ? source_flush(source)
									    : 0;

	return err ? fail_errno(err, "cannot have the file's mapped pages written") : 0;
}

/* Needs the connection's lock. */
static int fetch_extents(struct remote *remote, struct remote_lease *held, uint64_t nextents)
{
	struct proto_request request = { .op = PROTO_LEASE_EXTENTS, .id = held->id };
	const struct gnv_extent *transfer = remote->shared->transfer.extents;
	struct proto_reply reply;
	int err = 0;

	for (uint64_t first = 0; first < nextents && !err; first += request.fetch.count) {
		request.fetch.first_extent = first;
		request.fetch.count =
			MIN(nextents - first, ARRAY_SIZE(remote->shared->transfer.extents));
		err = remote_call_locked(remote, &request, &reply, NULL);
		memcpy(held->extents + first, transfer, request.fetch.count * sizeof(*transfer));
	}
	return err;
}

/* The daemon's extents have room for the ragged edges too, which it writes itself. */
static void keep_whole_blocks(struct remote_lease *held)
{
	struct lease *lease = &held->lease;
	uint64_t first = lease->span.first_block, end = first + lease->span.nblocks, nkept = 0;

	for (uint64_t i = 0; i < lease->map.nextents; i++) {
		struct gnv_extent extent = held->extents[i];
		uint64_t from = MAX(extent.file_block, first);
		uint64_t to = MIN(extent.file_block + extent.nblocks, end);

		if (from < to)
			held->extents[nkept++] =
				(struct gnv_extent){ from, extent.block + from - extent.file_block,
						     to - from, from - first };
	}
	lease->map.nextents = nkept;
	lease->ncrcs = lease->span.nblocks;
}

/* Replaces the one extent of a namespace with the file's real ones, which have come. */
static int use_extents(struct remote_lease *held, enum lease_kind kind, bool verify)
{
	struct lease *lease = &held->lease;

	lease->map.extents = held->extents;
	if (kind == LEASE_WRITE) {
		keep_whole_blocks(held);
		return 0;
	}
	for (uint64_t i = 0; i < lease->map.nextents; i++) {
		held->extents[i].first_crc = lease->ncrcs;
		lease->ncrcs += held->extents[i].nblocks;
	}
	return verify ? remote_table_create(held) : 0;
}

/* Takes what the transfer has of a lease's extents and checksums. */
static int take_physical_map(struct remote_lease *held, enum lease_kind kind, bool verify,
			     const struct proto_granted *granted)
{
	const struct proto_take *transfer = &remote_of(held->lease.session)->shared->transfer.take;
	int err;

	held->lease.map.nextents = granted->nextents;
	held->extents = calloc(granted->nextents + 1, sizeof(*held->extents));
	if (!held->extents)
		return fail_errno(-ENOMEM, "cannot hold the file's extents");
	if (granted->first_extent == PROTO_ABSENT)
		return 0;
	memcpy(held->extents, transfer->extents + granted->first_extent,
	       granted->nextents * sizeof(*held->extents));
	err = use_extents(held, kind, verify);
	if (!err && held->crcs && granted->first_crc != PROTO_ABSENT) {
		memcpy(held->crcs, transfer->crcs + granted->first_crc,
		       held->lease.ncrcs * sizeof(*held->crcs));
		held->chunk_loaded[0] = true;
	}
	return err;
}

static void free_lease(struct remote_lease *held)
{
	if (!held->lease.key_is_lent)
		secret_free(held->lease.key);
	free(held->extents);
	free(held->crcs);
	free(held->chunk_loaded);
	free(held);
}

static int check_key(const struct session *session, const struct cipher_key *key)
{
	if (!session->hello.sends_keys)
		return 0;
	if (!key)
		return secret_explain(error_diag());
	if (key->len_bytes != 32 && key->len_bytes != 64)
		return fail(-EPROTO, "the daemon sent a key for a cipher that this library lacks");
	return 0;
}

/* Takes `key` over. With an error there may still be a lease, to be released. */
static int make_lease(struct remote *remote, enum lease_kind kind, struct lease_want *want,
		      const struct proto_granted *granted, struct cipher_key *key)
{
	struct remote_lease *held =
		granted->id < PROTO_MAX_LEASES ? calloc(1, sizeof(*held)) : NULL;
	struct lease *lease;
	int err;

	if (!held) {
		secret_free(key);
		remote_put(remote, granted->id);
		remote_announce_puts(&remote->session);
		return fail_errno(-ENOMEM, "cannot take a lease");
	}
	lease = want->lease = &held->lease;
	lease_init(lease, &remote->session, granted->size_bytes);
	held->id = granted->id;
	lease->off_bytes = granted->first_block * GNV_BLOCK_BYTES;
	if (granted->end_block != UINT64_MAX)
		lease->end_bytes = granted->end_block * GNV_BLOCK_BYTES;
	lease->state = &remote->shared->leases[held->id];
	lease->key = key;
	lease->nsid = granted->nsid;
	lease->counters = &remote->shared->lease_counters[held->id];
	if (kind == LEASE_WRITE)
		lease_set_span(lease, want->off_bytes, want->len_bytes);
	err = check_key(&remote->session, key);
	if (err || !remote->session.hello.is_ssd)
		return err;
	return take_physical_map(held, kind, want->source->verify, granted);
}

static void ask(struct proto_take *transfer, const struct lease_want *wants,
		const struct lease_hint *hints, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		const struct lease_hint *hint = hints ? &hints[i] : &(struct lease_hint){ 0 };

		transfer->wants[i] = (struct proto_want){
			wants[i].source->token, wants[i].off_bytes, wants[i].len_bytes,
			hint->from_bytes,       hint->to_bytes,     !wants[i].source->verify,
		};
		if (hint->name)
			snprintf(transfer->names[i], sizeof(transfer->names[i]), "%s", hint->name);
	}
}

static void accept_leases(struct remote *remote, enum lease_kind kind, struct lease_want *wants,
			  struct lease_hint *hints, size_t count, const struct remote_keys *keys)
{
	const struct proto_granted *granted = remote->shared->transfer.take.granted;
	size_t nkeys = 0;

	for (size_t i = 0; i < count; i++) {
		if (hints)
			hints[i].referenced_ino = granted[i].referenced ? granted[i].ino : 0;
		if (granted[i].err) {
			wants[i].err = granted[i].err;
		} else if (i && !granted[i - 1].err && granted[i].id == granted[i - 1].id) {
			wants[i].lease = wants[i - 1].lease;
			wants[i].err = wants[i - 1].err;
			if (wants[i].lease)
				lease_share(wants[i].lease);
		} else {
			wants[i].err = make_lease(remote, kind, &wants[i], &granted[i],
						  nkeys < keys->count ? keys->keys[nkeys++] : NULL);
		}
	}
}

/* The second stage, which overwrites the transfer. */
static void complete_leases(struct remote *remote, enum lease_kind kind, struct lease_want *wants,
			    size_t count)
{
	for (struct lease_want *want = wants; want < wants + count; want++) {
		struct remote_lease *held = want->lease ? remote_lease_of(want->lease) : NULL;

		if (held && want > wants && want->lease == want[-1].lease)
			want->err = want[-1].err;
		else if (held && !want->err && held->extents &&
			 want->lease->map.extents != held->extents)
			want->err = fetch_extents(remote, held, want->lease->map.nextents)
					    ?: use_extents(held, kind, want->source->verify);
	}
}

/* Needs the connection's lock. */
static int take_locked(struct remote *remote, enum lease_kind kind, struct lease_want *wants,
		       struct lease_hint *hints, size_t count)
{
	const struct proto_request request = { PROTO_LEASE_TAKE,
					       .list = { (uint32_t)count, kind } };
	struct proto_take *transfer = &remote->shared->transfer.take;
	struct remote_keys keys = { .room = remote->session.hello.sends_keys ? count : 0 };
	struct proto_reply reply;
	int err;

	if (keys.room && !(keys.keys = calloc(count, sizeof(struct cipher_key *))))
		return fail_errno(-ENOMEM, "cannot take a lease");
	ask(transfer, wants, hints, count);
	err = remote_call_locked(remote, &request, &reply, &keys);
	for (size_t i = 0; i < keys.count && err; i++)
		secret_free(keys.keys[i]);
	for (size_t i = 0; i < count && !err; i++) {
		if (transfer->granted[i].err) {
			remote_refused(transfer->granted[i].err, &reply.text);
			break;
		}
	}
	if (!err) {
		accept_leases(remote, kind, wants, hints, count, &keys);
		complete_leases(remote, kind, wants, count);
	}
	free(keys.keys);
	return err;
}

void remote_take(struct session *session, enum lease_kind kind, struct lease_want *wants,
		 struct lease_hint *hints, size_t count)
{
	struct remote *remote = remote_of(session);
	int err = 0;

	for (size_t i = 0; i < count; i++) {
		wants[i].lease = NULL;
		if (!err && !hints && kind != LEASE_WRITE &&
		    (!i || wants[i].source != wants[i - 1].source))
			err = remote_deliver_mapped_pages(session, wants[i].source);
	}
	err = err ?: remote_lock(remote);
	if (!err) {
		err = take_locked(remote, kind, wants, hints, count);
		remote_unlock(remote);
	}
	for (struct lease_want *want = wants; want < wants + count; want++) {
		want->err = err ?: want->err;
		if (want->err) {
			lease_release(want->lease);
			want->lease = NULL;
		} else {
			remote_lease_of(want->lease)->is_reserved = kind == LEASE_WRITE;
		}
	}
}

/* Space that was only reserved is free again on return, for whatever the program does next. */
void remote_lease_put(struct lease *lease)
{
	struct remote_lease *held = remote_lease_of(lease);
	struct remote *remote = remote_of(lease->session);

	remote_put(remote, held->id);
	if (held->is_reserved)
		remote_tell(remote, (struct proto_request){ .op = PROTO_PING });
	free_lease(held);
}
