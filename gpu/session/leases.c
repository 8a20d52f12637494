/* Finds the leases for many ranges: in their files' caches, or else by the fewest requests. */
#include "gpu/session/leases.h"

#include <errno.h>
#include <stdlib.h>

#include "common/util.h"
#include "gpu/error.h"
#include "gpu/session/lease_cache.h"
#include "gpu/session/watchdog.h"

#define MAX_TAKEN (PROTO_MAX_LEASES / 4) /* for the cache, by one call */

/* Wants that need a request, and room for making one. */
struct round {
	struct lease_want **wants; /* each file's ascend */
	size_t nwants;
	struct lease_want *asks;
	struct lease_hint *hints;
};

static int first_error(const struct lease_want *wants, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (wants[i].err)
			return wants[i].err;
	return 0;
}

int leases_take(struct session *session, enum lease_kind kind, struct lease_want *wants,
		size_t count)
{
	for (size_t first = 0; first < count; first += PROTO_MAX_LIST)
		session->ops->take(session, kind, wants + first, NULL,
				   MIN(count - first, PROTO_MAX_LIST));
	return first_error(wants, count);
}

static int round_init(struct round *round, size_t nwants)
{
	*round = (struct round){
		.wants = reallocarray(NULL, nwants, sizeof(struct lease_want *)),
		.asks = reallocarray(NULL, MIN(nwants, PROTO_MAX_LIST), sizeof(*round->asks)),
		.hints = reallocarray(NULL, MIN(nwants, PROTO_MAX_LIST), sizeof(*round->hints)),
	};
	return round->wants && round->asks && round->hints
		       ? 0
		       : fail_errno(-ENOMEM, "cannot take a lease");
}

/* Whatever is still missing fails with `err`. */
static void round_end(struct round *round, struct lease_want *wants, size_t count, int err)
{
	for (size_t i = 0; i < count; i++)
		if (!wants[i].lease && !wants[i].err)
			wants[i].err = err;
	free(round->wants);
	free(round->asks);
	free(round->hints);
}

static int by_offset(const void *left, const void *right)
{
	const struct lease_want *a = *(struct lease_want *const *)left,
				*b = *(struct lease_want *const *)right;

	return (a->off_bytes > b->off_bytes) - (a->off_bytes < b->off_bytes);
}

static void add_misses(struct round *round, struct lease_want *run, size_t count)
{
	size_t first = round->nwants;

	for (size_t i = 0; i < count; i++)
		if (!run[i].lease && !run[i].err)
			round->wants[round->nwants++] = &run[i];
	qsort(round->wants + first, round->nwants - first, sizeof(struct lease_want *), by_offset);
}

/* Asks for the first of the round's wants from *next on. Returns how many leases that made. */
static size_t take_for_cache(struct session *session, struct round *round, size_t *next)
{
	struct lease_want **asked = round->wants + *next;
	size_t count = 0, ntaken = 0;

	for (; *next < round->nwants && count < PROTO_MAX_LIST; ++*next) {
		struct lease_want *want = round->wants[*next];
		struct lease_cache *cache = want->source->cache;

		if (session->path != PATH_LOCAL && !lease_cache_enter(cache, want, 1, UINT64_MAX))
			continue;
		asked[count] = want;
		round->asks[count] = *want;
		round->hints[count++] = lease_cache_gap(cache, want);
	}
	if (count)
		session->ops->take(session, LEASE_CURRENT, round->asks, round->hints, count);
	for (size_t i = 0; i < count; i++) {
		*asked[i] = round->asks[i];
		if (asked[i]->lease && (!i || asked[i]->lease != asked[i - 1]->lease)) {
			lease_cache_add(asked[i]->source->cache, asked[i]->lease);
			ntaken++;
		}
	}
	return ntaken;
}

static size_t run_length(const struct lease_want *wants, size_t count)
{
	size_t length = 1;

	while (length < count && wants[length].source == wants->source)
		length++;
	return length;
}

/* Threads that miss together mostly want the same leases. So they take turns, and each looks in the
 * cache again. One that has waited long goes ahead, to the request's own timeout. */
static bool await_turn(struct session *session)
{
	struct timespec until = timespec_from_ns(now_ns() + watchdog_nap_ns(session->timeout_ms));

	return session->path != PATH_LOCAL &&
	       !pthread_mutex_clocklock(&session->misses_lock, CLOCK_MONOTONIC, &until);
}

static void take_misses(struct session *session, struct lease_want *wants, size_t count,
			size_t nmisses)
{
	struct round round;
	int err = round_init(&round, nmisses);
	bool has_turn = await_turn(session);

	for (size_t first = 0, length; first < count && !err; first += length) {
		length = run_length(wants + first, count - first);
		add_misses(&round, wants + first, length);
	}
	for (size_t next = 0, ntaken = 0; next < round.nwants && ntaken < MAX_TAKEN;)
		ntaken += take_for_cache(session, &round, &next);
	if (has_turn)
		pthread_mutex_unlock(&session->misses_lock);
	round_end(&round, wants, count, err ?: -EMFILE);
}

/* A lease was current from its taking until it went stale. So if none is stale, all were current
 * when the last was taken. */
static bool needs_snapshots(const struct lease_want *run, size_t count)
{
	bool several = false, stale = false;

	for (size_t i = 0; i < count; i++) {
		if (run[i].err)
			return run[i].err == -EMFILE;
		several |= run[i].lease != run->lease;
		stale |= lease_is_stale(run[i].lease);
	}
	return several && stale;
}

/* One request shows one version, whatever is being written. Neighbours share an entry if they must.
 */
static void take_snapshots(struct session *session, struct lease_want *run, size_t count)
{
	size_t share = div_round_up(count, PROTO_MAX_LIST), nasks = div_round_up(count, share);
	struct round round;
	int err = round_init(&round, count);

	leases_leave(run, count);
	for (size_t i = 0; i < count; i++)
		run[i].lease = NULL, run[i].err = 0;
	if (err) {
		round_end(&round, run, count, err);
		return;
	}
	add_misses(&round, run, count);
	for (size_t i = 0; i < count; i++) {
		struct lease_want *ask = &round.asks[i / share];

		if (i % share == 0)
			*ask = *round.wants[i];
		ask->len_bytes =
			MAX(lease_want_end(ask), lease_want_end(round.wants[i])) - ask->off_bytes;
	}
	session->ops->take(session, LEASE_SNAPSHOT, round.asks, NULL, nasks);
	for (size_t i = 0; i < count; i++) {
		round.wants[i]->lease = round.asks[i / share].lease;
		round.wants[i]->err = round.asks[i / share].err;
		if (i % share && round.wants[i]->lease)
			lease_share(round.wants[i]->lease);
	}
	round_end(&round, run, count, 0);
}

/* Returns how many need a request. */
static size_t enter_cached(struct session *session, struct lease_want *run, size_t count)
{
	struct lease_cache *cache = run->source->cache;
	uint64_t size_bytes = UINT64_MAX;
	int err = lease_cache_serves(cache, session)
			  ? session->ops->catch_up(session, run->source, &size_bytes)
			  : -EMFILE;

	for (size_t i = 0; i < count; i++)
		run[i].lease = NULL, run[i].err = err;
	return err ? 0 : lease_cache_enter(cache, run, count, size_bytes);
}

int leases_enter(struct session *session, struct lease_want *wants, size_t count)
{
	size_t nmisses = 0;

	for (size_t first = 0, length; first < count; first += length) {
		length = run_length(wants + first, count - first);
		nmisses += enter_cached(session, wants + first, length);
	}
	if (nmisses)
		take_misses(session, wants, count, nmisses);
	for (size_t first = 0, length; first < count; first += length) {
		length = run_length(wants + first, count - first);
		if (needs_snapshots(wants + first, length))
			take_snapshots(session, wants + first, length);
	}
	return first_error(wants, count);
}

/* The daemon cannot recall a lease that is in use, so one that went stale meanwhile goes now. */
void leases_leave(struct lease_want *wants, size_t count)
{
	for (struct lease_want *want = wants; want < wants + count; want++) {
		if (!want->lease)
			continue;
		lease_leave(want->lease);
		if (lease_is_stale(want->lease))
			lease_cache_remove(want->source->cache, want->lease);
		lease_release(want->lease);
	}
}

bool lease_is_current(struct lease *watch, const struct source *source)
{
	uint64_t size_bytes;

	return !watch->session->ops->catch_up(watch->session, source, &size_bytes) &&
	       !lease_is_stale(watch);
}

int leases_publish(struct session *session, struct lease_write *writes, size_t count)
{
	session->ops->publish(session, writes, count);
	for (size_t i = 0; i < count; i++)
		if (writes[i].err)
			return writes[i].err;
	return 0;
}
