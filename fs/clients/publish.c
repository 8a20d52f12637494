/* Makes what a client wrote through a lease a part of its file.
 *
 * The kernel must see no write(2), truncation or fallocate of the file between that step and the
 * dropping of its cached pages. So the client first offers the lease on its socket, and then calls
 * fallocate(2), under which the kernel locks the inode. That request publishes the offer.
 *
 * A request names an offer only by its end, and the program may make one of its own. A client's
 * must never be taken for that, or it would grow the file with zeros. So an offer stays listed
 * until its lease is put, and its end is remembered if its client dies. */
#include <errno.h>

#include "common/util.h"
#include "driver/nvme/ssd.h"
#include "fs/clients/internal.h"
#include "fs/core/data/write_lease.h"
#include "fs/core/fs.h"

/* Of the last byte that was written; 0 if none was. */
static uint64_t written_end(const struct client_writes *writes, uint32_t flags)
{
	const struct gnv_span *span = &writes->span;

	if (flags & PROTO_PUBLISH_TAIL && span->tail_bytes)
		return span->end_bytes;
	for (uint64_t count = span->nblocks; count; count--)
		if (writes->written[(count - 1) / 32] >> (count - 1) % 32 & 1)
			return (span->first_block + count) * BLOCK_BYTES;
	return flags & PROTO_PUBLISH_HEAD && span->head_bytes ? span->off_bytes + span->head_bytes
							      : 0;
}

static void set_published(const struct client_lease *held, bool published)
{
	gnv_store_release(&held->conn->shared->leases[held->id].published, published);
}

int publish_offer(struct client_lease *held, uint32_t flags, struct proto_reply *reply)
{
	struct client_writes *writes = held ? held->writes : NULL;
	struct clients *clients;
	struct offer *offer;

	if (!writes || writes->offer.held)
		return -EINVAL;
	route_detach(held);
	set_published(held, false);
	clients = held->conn->clients;
	offer = &writes->offer;
	offer->held = held;
	offer->flags = flags;
	offer->guard = (struct guard){
		.ino = held->lease->ino,
		.off_bytes = writes->span.off_bytes +
			     (flags & PROTO_PUBLISH_HEAD ? 0 : writes->span.head_bytes),
		.end_bytes = written_end(writes, flags),
		.written = writes->written,
		.fresh = writes->fresh,
	};
	reply->end_bytes = offer->guard.end_bytes;
	if (!reply->end_bytes)
		return 0;
	pthread_mutex_lock(&clients->lock);
	offer->state = OFFER_WAITING;
	TAILQ_INSERT_TAIL(&clients->offers, offer, link);
	pthread_mutex_unlock(&clients->lock);
	return 0;
}

/* Needs the lock. Each is good for one request. */
static bool take_abandoned(struct clients *clients, uint64_t ino, uint64_t end_bytes)
{
	for (size_t i = 0; i < ARRAY_SIZE(clients->abandoned); i++) {
		struct offer_end *end = &clients->abandoned[i];

		if (end->ino == ino && end->end_bytes == end_bytes) {
			end->ino = 0;
			return true;
		}
	}
	return false;
}

/* Offers that end at the same byte can't be told apart, so one client's call may take another's.
 * The first then finds its own still waiting, and calls again. */
static int take_offer(struct clients *clients, uint64_t ino, uint64_t end_bytes, struct offer **out)
{
	struct offer *offer;
	int err = -EOPNOTSUPP;

	pthread_mutex_lock(&clients->lock);
	TAILQ_FOREACH(offer, &clients->offers, link) {
		if (offer->guard.ino != ino || offer->guard.end_bytes != end_bytes)
			continue;
		err = offer->state == OFFER_WAITING ? 0 : -EINTR;
		if (!err) {
			offer->state = OFFER_TAKEN;
			break;
		}
	}
	if (err == -EOPNOTSUPP && take_abandoned(clients, ino, end_bytes))
		err = -EINTR;
	pthread_mutex_unlock(&clients->lock);
	*out = offer;
	return err;
}

/* The client's writes may be in an SSD's volatile cache. From here on its driver answers for them
 * as for its own, so that no flush succeeds if they are lost. */
static int adopt_cached_writes(const struct client_lease *held, struct diag *diag)
{
	struct ssd *ssd;

	for (uint32_t i = 0; (ssd = ssd_route_member(held->conn, i)); i++)
		if (!ssd_adopt_writes(ssd, held->writes->ncrashes[i]))
			return diag_set(
				diag, -ECONNRESET,
				"%s crashed, and may have lost what was written; write it again",
				ssd_facts(ssd)->address);
	return 0;
}

static int publish(struct client_lease *held, uint32_t flags, struct diag *diag)
{
	struct connection *conn = held->conn;
	struct fs *fs = conn->clients->config.fs;
	const struct write_lease_result result = {
		.written = held->writes->written,
		.crcs = held->writes->crcs,
		.head = flags & PROTO_PUBLISH_HEAD ? conn->shared->transfer.edges.head : NULL,
		.tail = flags & PROTO_PUBLISH_TAIL ? conn->shared->transfer.edges.tail : NULL,
		.drop_set_ids = !caller_has(&conn->caller, CAP_FSETID),
	};
	int err = fs_drop_capabilities(fs, held->lease->ino);

	return writes_explain(err ?: write_lease_publish(fs, held->lease, &result), diag);
}

int clients_publish(struct clients *clients, uint64_t ino, uint64_t end_bytes, struct guard **out)
{
	struct offer *offer;
	int err = take_offer(clients, ino, end_bytes, &offer);

	if (err)
		return err;
	guard_raise(&clients->guards, &offer->guard);
	err = offer->err = adopt_cached_writes(offer->held, &offer->why)
				   ?: publish(offer->held, offer->flags, &offer->why);
	guard_settle(&offer->guard, !err);
	if (err)
		clients_end_publish(clients, &offer->guard);
	else
		*out = &offer->guard;
	return err ? -EINTR : 0; /* the cause is for the offer's own client */
}

void clients_end_publish(struct clients *clients, struct guard *guard)
{
	struct offer *offer = container_of(guard, struct offer, guard);

	set_published(offer->held, !offer->err);
	pthread_mutex_lock(&clients->lock);
	offer->state = OFFER_ENDED;
	pthread_cond_broadcast(&clients->offer_ended);
	pthread_mutex_unlock(&clients->lock);
}

/* Waits if it is being published, and returns its state then. */
static enum offer_state await_offer(struct offer *offer, bool withdraw)
{
	struct clients *clients = offer->held->conn->clients;
	enum offer_state state;

	pthread_mutex_lock(&clients->lock);
	while ((state = offer->state) == OFFER_TAKEN)
		pthread_cond_wait(&clients->offer_ended, &clients->lock);
	if (withdraw && state == OFFER_WAITING) {
		TAILQ_REMOVE(&clients->offers, offer, link);
		offer->state = OFFER_NONE;
		offer->err = -EAGAIN;
	}
	pthread_mutex_unlock(&clients->lock);
	return state;
}

int publish_outcome(struct client_lease *held, uint32_t flags, struct diag *diag)
{
	struct offer *offer = held && held->writes ? &held->writes->offer : NULL;

	if (!offer || !offer->held)
		return -EINVAL;
	if (await_offer(offer, flags & PROTO_PUBLISH_WITHDRAW) == OFFER_WAITING)
		return -EAGAIN;
	*diag = offer->why;
	return offer->err;
}

void publish_release(struct offer *offer)
{
	struct clients *clients;

	if (!offer->held || await_offer(offer, true) != OFFER_ENDED)
		return;
	clients = offer->held->conn->clients;
	pthread_mutex_lock(&clients->lock);
	TAILQ_REMOVE(&clients->offers, offer, link);
	pthread_mutex_unlock(&clients->lock);
	guard_lower(&clients->guards, &offer->guard);
}

void publish_abandon(struct connection *conn)
{
	struct clients *clients = conn->clients;
	const struct offer *offer;

	pthread_mutex_lock(&clients->lock);
	TAILQ_FOREACH(offer, &clients->offers, link)
		if (offer->held->conn == conn)
			clients->abandoned[clients->nabandoned++ % CLIENTS_MAX] =
				(struct offer_end){ offer->guard.ino, offer->guard.end_bytes };
	pthread_mutex_unlock(&clients->lock);
}

struct guards *clients_guards(struct clients *clients)
{
	return &clients->guards;
}
