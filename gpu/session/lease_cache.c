/* Keeps a file's leases in the order of their starts. None lies within another, so that is the
 * order of their ends too, and only the last one that starts before a range can cover it. */
#include "gpu/session/lease_cache.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>

#include "common/crypto/secret.h"
#include "common/util.h"
#include "gpu/error.h"

#define WINDOW_BYTES GIB /* that a lease grows within, so a write costs few loaded checksums */
#define MAX_KEPT (PROTO_MAX_LEASES / 2) /* in a session, beyond one for each file */

struct lease_cache {
	struct session *session;
	uint64_t ino;
	bool verify;
	unsigned nhandles; /* the session's caches_lock */

	pthread_mutex_t lock; /* guards the rest */
	struct lease **leases;
	size_t count, capacity;
	struct cipher_key *key; /* lent to the leases, since locked memory is scarce */
};

static int compare(const void *left, const void *right)
{
	const struct lease_cache *a = left, *b = right;

	return a->ino != b->ino ? (a->ino > b->ino) - (a->ino < b->ino) : a->verify - b->verify;
}

/* On `local` a lease reads through its handle's descriptor. */
static bool is_shared(const struct lease_cache *cache)
{
	return cache->session->path != PATH_LOCAL;
}

int lease_cache_open(struct session *session, struct source *source)
{
	struct lease_cache **kept, *fresh = malloc(sizeof(*fresh));

	source->cache = NULL;
	if (!fresh)
		return fail(-ENOMEM, "out of memory");
	*fresh = (struct lease_cache){ session, source->ino, source->verify,
				       .lock = PTHREAD_MUTEX_INITIALIZER };
	pthread_mutex_lock(&session->caches_lock);
	kept = is_shared(fresh) ? tsearch(fresh, &session->caches, compare) : &fresh;
	if (kept) {
		source->cache = *kept;
		source->cache->nhandles++;
	}
	pthread_mutex_unlock(&session->caches_lock);
	if (source->cache != fresh)
		free(fresh);
	return kept ? 0 : fail(-ENOMEM, "out of memory");
}

static void remove_at(struct lease_cache *cache, size_t index, size_t count)
{
	if (!count)
		return;
	for (size_t i = index; i < index + count; i++)
		lease_release(cache->leases[i]);
	cache->count -= count;
	cache->session->nkept -= count;
	memmove(cache->leases + index, cache->leases + index + count,
		(cache->count - index) * sizeof(struct lease *));
}

void lease_cache_close(struct source *source)
{
	struct lease_cache *cache = source->cache;
	bool last;

	if (!cache)
		return;
	pthread_mutex_lock(&cache->session->caches_lock);
	last = !--cache->nhandles;
	if (last && is_shared(cache))
		tdelete(cache, &cache->session->caches, compare);
	pthread_mutex_unlock(&cache->session->caches_lock);
	if (!last)
		return;
	remove_at(cache, 0, cache->count);
	secret_free(cache->key);
	free(cache->leases);
	free(cache);
}

bool lease_cache_serves(const struct lease_cache *cache, const struct session *session)
{
	return cache && cache->session == session;
}

/* How many start at or before `off_bytes`. */
static size_t count_before(const struct lease_cache *cache, uint64_t off_bytes)
{
	size_t low = 0, high = cache->count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (cache->leases[middle]->off_bytes <= off_bytes)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static struct lease *enter(struct lease_cache *cache, const struct lease_want *want,
			   uint64_t size_bytes)
{
	for (size_t at = count_before(cache, want->off_bytes);
	     at-- && cache->leases[at]->end_bytes >= lease_want_end(want);) {
		struct lease *lease = cache->leases[at];

		lease_share(lease);
		if (!lease_is_stale(lease) &&
		    (size_bytes == UINT64_MAX || size_bytes == lease->map.size_bytes))
			return lease;
		lease_leave(lease);
		lease->nrefs--; /* the cache has another */
		remove_at(cache, at, 1);
	}
	return NULL;
}

size_t lease_cache_enter(struct lease_cache *cache, struct lease_want *wants, size_t count,
			 uint64_t size_bytes)
{
	size_t nleft = 0;

	pthread_mutex_lock(&cache->lock);
	for (struct lease_want *want = wants; want < wants + count; want++) {
		if (want->lease || want->err)
			continue;
		want->lease = enter(cache, want, size_bytes);
		nleft += !want->lease;
	}
	pthread_mutex_unlock(&cache->lock);
	return nleft;
}

struct lease_hint lease_cache_gap(struct lease_cache *cache, const struct lease_want *want)
{
	uint64_t last_window = round_down(lease_want_end(want) - 1, WINDOW_BYTES);
	struct lease_hint hint = { .from_bytes = round_down(want->off_bytes, WINDOW_BYTES),
				   .to_bytes = last_window + MIN(WINDOW_BYTES, ~last_window) };
	size_t first, end;

	pthread_mutex_lock(&cache->lock);
	first = end = count_before(cache, want->off_bytes);
	while (first && lease_is_stale(cache->leases[first - 1]))
		first--;
	while (end < cache->count && lease_is_stale(cache->leases[end]))
		end++;
	remove_at(cache, first, end - first);
	if (first)
		hint.from_bytes = MAX(hint.from_bytes,
				      MIN(cache->leases[first - 1]->end_bytes, want->off_bytes));
	if (first < cache->count)
		hint.to_bytes = MIN(hint.to_bytes,
				    MAX(cache->leases[first]->off_bytes, lease_want_end(want)));
	pthread_mutex_unlock(&cache->lock);
	return hint;
}

static bool make_room(struct lease_cache *cache)
{
	size_t capacity = 2 * cache->capacity + 1;
	struct lease **leases;

	if (cache->count < cache->capacity)
		return true;
	leases = reallocarray(cache->leases, capacity, sizeof(struct lease *));
	if (leases) {
		cache->leases = leases;
		cache->capacity = capacity;
	}
	return leases;
}

static void lend_key(struct lease_cache *cache, struct lease *lease)
{
	if (cache->key)
		secret_free(lease->key);
	else
		cache->key = lease->key;
	lease->key = cache->key;
	lease->key_is_lent = true;
}

void lease_cache_add(struct lease_cache *cache, struct lease *lease)
{
	size_t at, end;

	pthread_mutex_lock(&cache->lock);
	if (cache->count && cache->session->nkept >= MAX_KEPT)
		remove_at(cache, now_ns() % cache->count, 1);
	at = end = lease->off_bytes ? count_before(cache, lease->off_bytes - 1) : 0;
	while (end < cache->count && cache->leases[end]->end_bytes <= lease->end_bytes)
		end++;
	remove_at(cache, at, end - at);
	end = count_before(cache, lease->off_bytes);
	if ((!end || cache->leases[end - 1]->end_bytes < lease->end_bytes) && make_room(cache)) {
		memmove(cache->leases + at + 1, cache->leases + at,
			(cache->count++ - at) * sizeof(struct lease *));
		cache->leases[at] = lease;
		cache->session->nkept++;
		lease->nrefs++;
		lend_key(cache, lease);
	}
	pthread_mutex_unlock(&cache->lock);
}

void lease_cache_remove(struct lease_cache *cache, struct lease *lease)
{
	size_t at;

	pthread_mutex_lock(&cache->lock);
	at = count_before(cache, lease->off_bytes);
	if (at && cache->leases[at - 1] == lease)
		remove_at(cache, at - 1, 1);
	pthread_mutex_unlock(&cache->lock);
}
