/* Makes what a client has offered a part of its file.
 *
 * The kernel must see no write(2), truncation or fallocate of the file between that step and the
 * dropping of its cached pages. So the client first makes its offer on its socket, and then calls
 * fallocate(2), under which the kernel locks the inode. That request publishes the offer.
 *
 * A request names an offer only by its end, and the program may make one of its own. A client's
 * must never be taken for that, or it would grow the file with zeros. So an offer stays listed
 * until it is put, and its end is remembered if its client dies. */
#include <errno.h>

#include "common/util.h"
#include "fs/clients/internal.h"

static struct proto_lease_state *state_of(const struct offer *offer)
{
	return &offer->conn->shared->leases[offer->id];
}

static struct offers *list_of(struct clients *clients, uint64_t ino)
{
	return &clients->offers[ino % OFFER_LISTS];
}

/* Its put is on the way, so its client makes no more requests for it. */
static bool is_let_go(const struct offer *offer)
{
	return !__atomic_load_n(&state_of(offer)->nusers, __ATOMIC_SEQ_CST);
}

void publish_list(struct offer *offer)
{
	struct clients *clients = offer->conn->clients;

	pthread_mutex_lock(&clients->lock);
	offer->state = OFFER_WAITING;
	TAILQ_INSERT_TAIL(list_of(clients, offer->guard.ino), offer, link);
	pthread_mutex_unlock(&clients->lock);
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
	TAILQ_FOREACH(offer, list_of(clients, ino), link) {
		if (offer->guard.ino != ino || guard_end_bytes(&offer->guard) != end_bytes ||
		    is_let_go(offer))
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

int clients_publish(struct clients *clients, uint64_t ino, uint64_t end_bytes, struct guard **out)
{
	struct offer *offer;
	int err = take_offer(clients, ino, end_bytes, &offer);

	if (err)
		return err;
	guard_raise(&clients->guards, &offer->guard);
	err = offer->err = offer_apply(offer);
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

	gnv_store_release(&state_of(offer)->published, !offer->err);
	pthread_mutex_lock(&clients->lock);
	offer->state = OFFER_ENDED;
	pthread_cond_broadcast(&clients->offer_ended);
	pthread_mutex_unlock(&clients->lock);
}

/* Waits if it is being published, and returns its state then. */
static enum offer_state await_offer(struct offer *offer, bool withdraw)
{
	struct clients *clients = offer->conn->clients;
	enum offer_state state;

	pthread_mutex_lock(&clients->lock);
	while ((state = offer->state) == OFFER_TAKEN)
		pthread_cond_wait(&clients->offer_ended, &clients->lock);
	if (withdraw && state == OFFER_WAITING) {
		TAILQ_REMOVE(list_of(clients, offer->guard.ino), offer, link);
		offer->state = OFFER_NONE;
		offer->err = -EAGAIN;
	}
	pthread_mutex_unlock(&clients->lock);
	return state;
}

int publish_outcome(struct client_lease *held, bool withdraw, struct diag *diag)
{
	struct offer *offer = held ? held->offer : NULL;

	if (!offer)
		return -EINVAL;
	if (await_offer(offer, withdraw) == OFFER_WAITING)
		return -EAGAIN;
	*diag = offer->why;
	return offer->err;
}

void publish_release(struct offer *offer)
{
	struct clients *clients = offer->conn->clients;

	if (await_offer(offer, true) != OFFER_ENDED)
		return;
	pthread_mutex_lock(&clients->lock);
	TAILQ_REMOVE(list_of(clients, offer->guard.ino), offer, link);
	pthread_mutex_unlock(&clients->lock);
	guard_lower(&clients->guards, &offer->guard);
}

void publish_abandon(struct connection *conn)
{
	struct clients *clients = conn->clients;

	pthread_mutex_lock(&clients->lock);
	for (uint32_t id = 0; id < conn->lease_ids_used; id++) {
		const struct offer *offer = conn->leases[id] ? conn->leases[id]->offer : NULL;

		if (offer && offer->state != OFFER_NONE && !is_let_go(offer))
			clients->abandoned[clients->nabandoned++ % CLIENTS_MAX] =
				(struct offer_end){ offer->guard.ino,
						    guard_end_bytes(&offer->guard) };
	}
	pthread_mutex_unlock(&clients->lock);
}

struct guards *clients_guards(struct clients *clients)
{
	return &clients->guards;
}
