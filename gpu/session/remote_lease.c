/* Leases from a daemon: taking them, keeping them current, and fetching their second stage. */
#include <errno.h>
#include <stdlib.h>

#include "common/crypto/secret.h"
#include "gpu/error.h"
#include "gpu/session/lease.h"
#include "gpu/session/remote.h"

#define CHUNK_CRCS 4096U /* fetched at a time: 16 MiB of the file */
#define TOKEN_TRIES 8

static struct proto_lease_state *state_of(struct lease *lease)
{
	return &remote_of(lease->session)->shared->leases[remote_lease_of(lease)->id];
}

/* Stores through a shared mapping wait in the page cache, where the daemon cannot see them.
 * They need a description that is open for writing, and nobody maps one that is ours alone. */
int remote_deliver_mapped_pages(struct session *session, const struct source *source)
{
	const uint32_t *writers = (const uint32_t *)remote_of(session)->writers_region.ptr;
	uint32_t nours = (source->oflags & O_ACCMODE) != O_RDONLY && !source->shared_flags;
	int err = gnv_load_acquire(&writers[source->writers_index]) > nours ? source_flush(source)
									    : 0;

	return err ? fail_errno(err, "cannot have the file's mapped pages written") : 0;
}

static int fetch_extents(struct remote *remote, struct remote_lease *held, uint64_t nextents)
{
	struct proto_request request = { .op = PROTO_LEASE_EXTENTS, .id = held->id };
	const struct gnv_extent *transfer = remote->shared->transfer.extents;
	struct proto_reply reply;
	int err = 0;

	pthread_mutex_lock(&remote->lock);
	for (uint64_t first = 0; first < nextents && !err; first += request.fetch.count) {
		request.fetch.first_extent = first;
		request.fetch.count =
			MIN(nextents - first, ARRAY_SIZE(remote->shared->transfer.extents));
		err = remote_call_locked(remote, &request, -1, &reply, NULL);
		memcpy(held->extents + first, transfer, request.fetch.count * sizeof(*transfer));
	}
	pthread_mutex_unlock(&remote->lock);
	return err;
}

/* The last extent whose checksums start at or before `crc`. */
static uint64_t extent_of_crc(const struct gnv_map *map, uint64_t crc)
{
	uint64_t low = 0, high = map->nextents;

	while (high - low > 1) {
		uint64_t middle = (low + high) / 2;

		*(map->extents[middle].first_crc <= crc ? &low : &high) = middle;
	}
	return low;
}

/* Needs the connection's lock. */
static int fetch_chunk(struct remote *remote, struct remote_lease *held, uint64_t chunk)
{
	struct proto_request request = { .op = PROTO_LEASE_CHECKSUMS, .id = held->id };
	uint64_t first = chunk * CHUNK_CRCS;
	struct proto_reply reply;
	int err;

	request.fetch.first_extent = extent_of_crc(&held->lease.map, first);
	request.fetch.skip_blocks = first - held->extents[request.fetch.first_extent].first_crc;
	request.fetch.count = MIN(held->lease.ncrcs - first, CHUNK_CRCS);
	err = remote_call_locked(remote, &request, -1, &reply, NULL);
	if (err)
		return err;
	memcpy(held->crcs + first, remote->shared->transfer.crcs,
	       request.fetch.count * sizeof(uint32_t));
	held->chunk_loaded[chunk] = true;
	return 0;
}

static int load_crcs(struct lease *lease, uint64_t first, uint64_t count)
{
	struct remote *remote = remote_of(lease->session);
	struct remote_lease *held = remote_lease_of(lease);
	int err = 0;

	for (uint64_t chunk = first / CHUNK_CRCS; chunk * CHUNK_CRCS < first + count && !err;
	     chunk++) {
		if (held->chunk_loaded[chunk])
			continue;
		pthread_mutex_lock(&remote->lock);
		if (!held->chunk_loaded[chunk])
			err = fetch_chunk(remote, held, chunk);
		pthread_mutex_unlock(&remote->lock);
	}
	return err;
}

/* Replaces the one extent of a namespace with the file's real ones. */
static int take_physical_map(struct remote_lease *held, const struct proto_reply *reply,
			     bool verify)
{
	struct lease *lease = &held->lease;
	uint64_t nextents = reply->lease.nextents;
	int err = 0;

	held->extents = calloc(nextents + 1, sizeof(*held->extents));
	if (!held->extents)
		return fail_errno(-ENOMEM, "cannot hold the file's extents");
	if (nextents <= PROTO_INLINE_EXTENTS)
		memcpy(held->extents, reply->lease.extents, nextents * sizeof(*held->extents));
	else
		err = fetch_extents(remote_of(lease->session), held, nextents);
	for (uint64_t i = 0; i < nextents; i++) {
		held->extents[i].first_crc = lease->ncrcs;
		lease->ncrcs += held->extents[i].nblocks;
	}
	lease->map.extents = held->extents;
	lease->map.nextents = nextents;
	if (err || !verify)
		return err;
	/* Large allocations take memory only where they are touched. */
	held->crcs = reallocarray(NULL, lease->ncrcs + 1, sizeof(*held->crcs));
	held->chunk_loaded = calloc(lease->ncrcs / CHUNK_CRCS + 1, sizeof(*held->chunk_loaded));
	if (!held->crcs || !held->chunk_loaded)
		return fail_errno(-ENOMEM, "cannot hold the file's checksums");
	lease->map.crcs = held->crcs;
	lease->load_crcs = load_crcs;
	return 0;
}

static int call_for_lease(struct remote *remote, const struct proto_request *request,
			  struct proto_reply *reply, struct cipher_key *key)
{
	int err;

	pthread_mutex_lock(&remote->lock);
	err = remote_call_locked(remote, request, -1, reply, NULL);
	if (!err && key) {
		struct proto_fds none;

		err = proto_receive(remote->sock, key, sizeof(*key), &none);
		if (err)
			err = fail_errno(err, "cannot get the file's key from the daemon");
		else
			proto_close_fds(&none);
	}
	pthread_mutex_unlock(&remote->lock);
	if (!err && key && key->len_bytes != 32 && key->len_bytes != 64)
		return fail(-EPROTO, "the daemon sent a key for a cipher that this library lacks");
	return err;
}

static int ask_for_lease(struct session *session, const struct source *source,
			 struct proto_request request, struct proto_reply *reply,
			 struct cipher_key *key)
{
	int err = -ESTALE;

	/* A flood of other tokens can push ours out before we use it. */
	for (int i = 0; i < TOKEN_TRIES && err == -ESTALE; i++) {
		struct attach_reply attach;

		err = remote_attach(source, &attach);
		request.lease.token = attach.token;
		if (!err)
			err = call_for_lease(remote_of(session), &request, reply, key);
	}
	if (!err && reply->lease.id >= PROTO_MAX_LEASES)
		return fail_errno(-EPROTO, "cannot take a lease");
	return err;
}

static int take(struct session *session, const struct source *source,
		const struct proto_request *request, struct lease **out)
{
	bool verify = !(request->lease.flags & (PROTO_LEASE_NO_VERIFY | PROTO_LEASE_WRITE));
	struct remote_lease *held = calloc(1, sizeof(*held));
	struct proto_reply reply = { 0 };
	struct cipher_key *key = NULL;
	int err;

	if (!held)
		return fail_errno(-ENOMEM, "cannot take a lease");
	if (session->hello.sends_keys && !(key = secret_alloc(sizeof(*key))))
		err = secret_explain(error_diag());
	else
		err = ask_for_lease(session, source, *request, &reply, key);
	if (err) {
		secret_free(key);
		free(held);
		return err;
	}
	lease_init(&held->lease, session, reply.lease.size_bytes);
	held->id = reply.lease.id;
	held->lease.key = key;
	held->lease.nsid = reply.lease.nsid;
	held->lease.counters = &remote_of(session)->shared->lease_counters[held->id];
	err = session->hello.is_ssd ? take_physical_map(held, &reply, verify) : 0;
	if (err)
		remote_lease_put(&held->lease);
	else
		*out = &held->lease;
	return err;
}

int remote_lease_take(struct session *session, const struct source *source, bool snapshot,
		      struct lease **out)
{
	struct proto_request request = { .op = PROTO_LEASE_TAKE };

	request.lease.flags = (snapshot ? PROTO_LEASE_SNAPSHOT : 0) |
			      (source->verify ? 0 : PROTO_LEASE_NO_VERIFY);
	return remote_deliver_mapped_pages(session, source) ?: take(session, source, &request, out);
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

int remote_lease_reserve(struct session *session, const struct source *source, uint64_t off_bytes,
			 uint64_t len_bytes, struct lease **out)
{
	const struct proto_request request = {
		.op = PROTO_LEASE_TAKE,
		.lease = { .flags = PROTO_LEASE_WRITE,
			   .off_bytes = off_bytes,
			   .len_bytes = len_bytes },
	};
	int err = take(session, source, &request, out);

	if (err)
		return err;
	lease_set_span(*out, off_bytes, len_bytes);
	if (session->hello.is_ssd)
		keep_whole_blocks(remote_lease_of(*out));
	return 0;
}

bool remote_lease_enter(struct lease *lease, const struct source *source)
{
	struct proto_lease_state *state = state_of(lease);

	if (remote_deliver_mapped_pages(lease->session, source))
		return false;
	__atomic_fetch_add(&state->nusers, 1, __ATOMIC_SEQ_CST);
	if (!__atomic_load_n(&state->stale, __ATOMIC_SEQ_CST))
		return true;
	remote_lease_leave(lease);
	return false;
}

bool remote_lease_leave(struct lease *lease)
{
	struct proto_lease_state *state = state_of(lease);

	__atomic_fetch_sub(&state->nusers, 1, __ATOMIC_SEQ_CST);
	return !__atomic_load_n(&state->stale, __ATOMIC_SEQ_CST);
}

void remote_lease_put(struct lease *lease)
{
	struct remote_lease *held = remote_lease_of(lease);

	remote_tell(lease->session, PROTO_LEASE_PUT, held->id);
	secret_free(lease->key);
	free(held->extents);
	free(held->crcs);
	free(held->chunk_loaded);
	free(held);
}
