/* A client's leases: granting them, describing them, and recalling the stale ones. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/util.h"
#include "fs/clients/internal.h"
#include "fs/core/volume/key.h"

static void set_stale(const struct client_lease *held, bool stale)
{
	__atomic_store_n(&held->conn->shared->leases[held->id].stale, stale, __ATOMIC_SEQ_CST);
}

/* Runs on a writer's thread, before the writer is answered. */
static void on_stale(void *ctx)
{
	struct client_lease *held = ctx;
	struct connection *conn = held->conn;

	set_stale(held, true);
	pthread_mutex_lock(&conn->stale_lock);
	LIST_INSERT_HEAD(&conn->stale, held, link);
	held->listed = true;
	pthread_mutex_unlock(&conn->stale_lock);
	eventfd_write(conn->stale_fd, 1);
}

/* Takes `held` off the stale list, or with NULL the first there, and returns it. */
static struct client_lease *unlist(struct connection *conn, struct client_lease *held)
{
	pthread_mutex_lock(&conn->stale_lock);
	if (!held)
		held = LIST_FIRST(&conn->stale);
	if (held && held->listed) {
		LIST_REMOVE(held, link);
		held->listed = false;
	}
	pthread_mutex_unlock(&conn->stale_lock);
	return held;
}

struct client_lease *leases_find(const struct connection *conn, uint32_t id)
{
	return id < PROTO_MAX_LEASES ? conn->leases[id] : NULL;
}

/* Gives the blocks back. The ID stays the client's. */
static void unpin(struct connection *conn, struct client_lease *held)
{
	if (!held->lease)
		return;
	route_detach(held);
	conn->nextents -= held->lease->nextents;
	conn->clients->nleases--;
	if (held->writes)
		writes_release(held);
	else
		lease_put(conn->clients->config.fs, held->lease);
	held->lease = NULL;
}

/* One that is in use is put by its last user, who sees the flag on the way out. */
static void recall_if_idle(struct connection *conn, struct client_lease *held)
{
	if (!__atomic_load_n(&conn->shared->leases[held->id].nusers, __ATOMIC_SEQ_CST))
		unpin(conn, held);
}

void leases_recall_stale(struct connection *conn)
{
	struct client_lease *held;
	eventfd_t count;

	eventfd_read(conn->stale_fd, &count);
	while ((held = unlist(conn, NULL)))
		recall_if_idle(conn, held);
}

/* Returns whether the client is under its limit, once its idle leases have made way. */
static bool make_room(struct connection *conn)
{
	for (uint32_t id = 0; id < conn->lease_ids_used && conn->nextents > CLIENT_MAX_EXTENTS;
	     id++) {
		struct client_lease *held = conn->leases[id];

		if (held && !held->snapshot) {
			set_stale(held, true);
			recall_if_idle(conn, held);
		}
	}
	return conn->nextents <= CLIENT_MAX_EXTENTS;
}

static struct client_lease *lease_create(struct connection *conn, uint32_t flags)
{
	struct client_lease *held;
	uint32_t id = conn->lowest_free_lease;

	while (id < PROTO_MAX_LEASES && conn->leases[id])
		id++;
	conn->lowest_free_lease = id;
	held = id < PROTO_MAX_LEASES ? calloc(1, sizeof(*held)) : NULL;
	if (!held)
		return NULL;
	held->conn = conn;
	held->id = id;
	held->snapshot = flags & (PROTO_LEASE_SNAPSHOT | PROTO_LEASE_WRITE);
	held->verify = !(flags & PROTO_LEASE_NO_VERIFY);
	set_stale(held, false);
	conn->leases[id] = held;
	conn->lease_ids_used = MAX(conn->lease_ids_used, id + 1);
	return held;
}

int leases_put(struct connection *conn, uint32_t id)
{
	struct client_lease *held = leases_find(conn, id);

	if (!held)
		return -EINVAL;
	unpin(conn, held);
	if (held->tally.counters)
		tally_end(conn->clients, &held->tally);
	free(unlist(conn, held));
	conn->leases[id] = NULL;
	conn->lowest_free_lease = MIN(conn->lowest_free_lease, id);
	return 0;
}

void leases_put_all(struct connection *conn)
{
	for (uint32_t id = 0; id < conn->lease_ids_used; id++)
		leases_put(conn, id);
}

/* Leaves first_crc to the client, which has the whole list in the end. */
static void export_extents(const struct connection *conn, const struct lease_extent *extents,
			   uint64_t count, struct gnv_extent *out)
{
	uint64_t first_block = lease_layout(conn->clients->config.fs)->first_block;

	for (uint64_t i = 0; i < count; i++)
		out[i] = (struct gnv_extent){ extents[i].file_block, extents[i].block - first_block,
					      extents[i].nblocks, 0 };
}

static int check_access(int oflags, uint32_t flags, struct diag *diag)
{
	bool writes = flags & PROTO_LEASE_WRITE;
	int mode = oflags & O_ACCMODE;

	if (mode != O_RDWR && mode != (writes ? O_WRONLY : O_RDONLY))
		return diag_set(diag, -EBADF, "the file is not open for %s",
				writes ? "writing" : "reading");
	if (writes && oflags & O_APPEND)
		return diag_set(diag, -EINVAL, "the file was opened for appending");
	return 0;
}

static int pin(struct connection *conn, struct client_lease *held, uint64_t ino,
	       const struct proto_request *request, struct diag *diag)
{
	int err = request->lease.flags & PROTO_LEASE_WRITE
			  ? writes_reserve(held, ino, request, diag)
			  : lease_take(conn->clients->config.fs, ino, 0, UINT64_MAX,
				       held->snapshot ? NULL : on_stale, held, &held->lease);

	if (err)
		return err;
	conn->nextents += held->lease->nextents;
	conn->clients->nleases++;
	held->tally = (struct tally){ &conn->shared->lease_counters[held->id], .ino = ino };
	tally_begin(conn->clients, &held->tally);
	return conn->route->add_lease ? conn->route->add_lease(conn, held) : 0;
}

int leases_take(struct connection *conn, const struct proto_request *request,
		struct proto_reply *reply)
{
	struct client_lease *held;
	struct grant grant;
	int err = tokens_redeem(conn->clients, &request->lease.token, &grant);

	err = err ?: check_access(grant.oflags, request->lease.flags, &reply->text);
	if (err)
		return err;
	held = make_room(conn) ? lease_create(conn, request->lease.flags) : NULL;
	if (!held)
		return diag_set(
			&reply->text, -EMFILE,
			"a process may hold %u files and views, of %u extents in all; release some",
			PROTO_MAX_LEASES, CLIENT_MAX_EXTENTS);
	err = pin(conn, held, grant.ino, request, &reply->text);
	if (err) {
		leases_put(conn, held->id);
		return err;
	}
	/* Its first user is counted for it, or a busy writer could recall every one in transit. */
	__atomic_store_n(&conn->shared->leases[held->id].nusers, 1, __ATOMIC_SEQ_CST);
	reply->lease.id = held->id;
	reply->lease.nsid = held->nsid;
	reply->lease.size_bytes = held->lease->size_bytes;
	reply->lease.nextents = conn->ssd ? held->lease->nextents : 0;
	if (reply->lease.nextents <= PROTO_INLINE_EXTENTS)
		export_extents(conn, held->lease->extents, reply->lease.nextents,
			       reply->lease.extents);
	return 0;
}

/* In a message of its own, so that it goes from locked memory to locked memory. */
int leases_send_key(struct connection *conn, uint32_t id)
{
	const struct fs_key *key = lease_key(conn->clients->config.fs);
	struct cipher *cipher;
	int err;

	if (!key || !conn->ssd)
		return 0;
	cipher = cipher_take();
	key_derive(key, leases_find(conn, id)->lease->ino, cipher_spare_key(cipher));
	err = proto_send(conn->sock, cipher_spare_key(cipher), sizeof(struct cipher_key), NULL);
	cipher_put(cipher);
	return err;
}

/* The lease that a fetch names, if its first extent exists. */
static const struct lease *fetched(const struct connection *conn,
				   const struct proto_request *request)
{
	const struct client_lease *held = leases_find(conn, request->id);

	if (!held || !held->lease || request->fetch.first_extent >= held->lease->nextents)
		return NULL;
	return held->lease;
}

int leases_fetch_extents(struct connection *conn, const struct proto_request *request)
{
	const struct lease *lease = fetched(conn, request);
	uint64_t first = request->fetch.first_extent, count = request->fetch.count;

	if (!lease || count > lease->nextents - first ||
	    count > ARRAY_SIZE(conn->shared->transfer.extents))
		return -EINVAL;
	export_extents(conn, lease->extents + first, count, conn->shared->transfer.extents);
	return 0;
}

int leases_fetch_checksums(struct connection *conn, const struct proto_request *request)
{
	const struct lease *lease = fetched(conn, request);
	uint64_t skip = request->fetch.skip_blocks, left = request->fetch.count;
	uint32_t *crcs = conn->shared->transfer.crcs;

	if (!lease || left > ARRAY_SIZE(conn->shared->transfer.crcs))
		return -EINVAL;
	for (uint64_t i = request->fetch.first_extent; left; i++, skip = 0) {
		struct lease_extent run;
		int err;

		if (i == lease->nextents || skip >= lease->extents[i].nblocks)
			return -EINVAL;
		run.file_block = lease->extents[i].file_block + skip;
		run.block = lease->extents[i].block + skip;
		run.nblocks = MIN(left, lease->extents[i].nblocks - skip);
		err = lease_checksums(conn->clients->config.fs, lease, &run, crcs);
		if (err)
			return err;
		crcs += run.nblocks;
		left -= run.nblocks;
	}
	return 0;
}
