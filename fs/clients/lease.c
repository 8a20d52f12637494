/* A client's leases: keeping them, describing them, and recalling the stale ones. */
#include <errno.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include "common/util.h"
#include "fs/clients/internal.h"

static void set_stale(const struct client_lease *held, bool stale)
{
	__atomic_store_n(&held->conn->shared->leases[held->id].stale, stale, __ATOMIC_SEQ_CST);
}

/* Runs on a writer's thread, before the writer is answered. */
void leases_note_stale(void *ctx)
{
	struct client_lease *held = ctx;
	struct connection *conn = held->conn;

	set_stale(held, true);
	if (held->kind == PROTO_LEASE_WATCH) {
		__atomic_fetch_add(&conn->shared->nchanges, 1, __ATOMIC_SEQ_CST);
		syscall(SYS_futex, &conn->shared->nchanges, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
		return;
	}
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

int leases_adopt(struct client_lease *held, struct lease *lease)
{
	struct connection *conn = held->conn;

	held->lease = lease;
	conn->nextents += lease->nextents;
	conn->clients->nleases++;
	if (held->kind == PROTO_LEASE_WATCH)
		return 0;
	held->tally = (struct tally){ &conn->shared->lease_counters[held->id], .ino = lease->ino };
	tally_begin(conn->clients, &held->tally);
	return conn->route->add_lease ? conn->route->add_lease(conn, held) : 0;
}

void leases_disown(struct client_lease *held)
{
	route_detach(held);
	held->conn->nextents -= held->lease->nextents;
	held->conn->clients->nleases--;
	held->lease = NULL;
	held->writes = NULL;
}

/* Gives the blocks back. The ID stays the client's. */
static void unpin(struct connection *conn, struct client_lease *held)
{
	struct client_writes *writes = held->writes;
	struct lease *lease = held->lease;

	if (!lease)
		return;
	leases_disown(held);
	if (writes)
		writes_release(conn, writes);
	else
		lease_put(conn->clients->config.fs, lease);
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

int64_t leases_make_room(struct connection *conn)
{
	for (uint32_t i = 0; i < conn->lease_ids_used && conn->nextents > CLIENT_MAX_EXTENTS; i++) {
		struct client_lease *held =
			conn->leases[conn->next_to_recall++ % conn->lease_ids_used];

		if (held && held->lease && held->kind == PROTO_LEASE_CURRENT) {
			set_stale(held, true);
			recall_if_idle(conn, held);
		}
	}
	return conn->nextents > CLIENT_MAX_EXTENTS ? -1
						   : (int64_t)(CLIENT_MAX_EXTENTS - conn->nextents);
}

/* Its first user is counted for it, or a busy writer could recall every one in transit. */
struct client_lease *leases_create(struct connection *conn, enum proto_lease_kind kind)
{
	struct client_lease *held;
	uint32_t id = conn->nfree_ids ? conn->free_ids[conn->nfree_ids - 1] : conn->lease_ids_used;

	held = id < PROTO_MAX_LEASES ? calloc(1, sizeof(*held)) : NULL;
	if (!held)
		return NULL;
	conn->nfree_ids -= !!conn->nfree_ids;
	held->conn = conn;
	held->id = id;
	held->kind = kind;
	conn->shared->leases[id] = (struct proto_lease_state){ .nusers = 1 };
	conn->leases[id] = held;
	conn->lease_ids_used = MAX(conn->lease_ids_used, id + 1);
	return held;
}

void leases_put(struct connection *conn, uint32_t id)
{
	struct client_lease *held = leases_find(conn, id);

	if (!held)
		return;
	unpin(conn, held);
	if (held->offer) {
		publish_release(held->offer);
		offer_clear(held->offer);
		free(held->offer);
	}
	if (held->parked_dir)
		names_unpark(conn->clients, held->parked_dir, held->tally.ino);
	if (held->tally.counters)
		tally_end(conn->clients, &held->tally);
	free(unlist(conn, held));
	conn->leases[id] = NULL;
	conn->free_ids[conn->nfree_ids++] = id;
}

/* A request may bring a count that is behind. */
void leases_put_through(struct connection *conn, uint32_t nputs)
{
	if (nputs - conn->nputs > PROTO_MAX_LEASES &&
	    nputs != gnv_load_relaxed(&conn->shared->nputs))
		return;
	if (nputs - conn->nputs > PROTO_MAX_LEASES)
		conn->nputs = nputs; /* no client that is sane gets here */
	while (conn->nputs != nputs)
		leases_put(conn,
			   gnv_load_acquire(&conn->shared->puts[conn->nputs++ % PROTO_MAX_LEASES]));
}

void leases_put_all(struct connection *conn)
{
	for (uint32_t id = 0; id < conn->lease_ids_used; id++)
		leases_put(conn, id);
}

/* Leaves first_crc to the client, which has the whole list in the end. */
void leases_export_extents(const struct connection *conn, const struct lease_extent *extents,
			   uint64_t count, struct gnv_extent *out)
{
	uint64_t first_block = lease_layout(conn->clients->config.fs)->first_block;

	for (uint64_t i = 0; i < count; i++)
		out[i] = (struct gnv_extent){ extents[i].file_block, extents[i].block - first_block,
					      extents[i].nblocks, 0 };
}
