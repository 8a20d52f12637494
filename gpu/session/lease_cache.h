/* The leases that host calls keep of one file. A session's handles on an inode share them. */
#ifndef GPU_SESSION_LEASE_CACHE_H
#define GPU_SESSION_LEASE_CACHE_H

#include "gpu/session/lease.h"

/* Sets source->cache. Closing is for the same session, and takes a source whose cache is NULL. */
int lease_cache_open(struct session *session, struct source *source);
void lease_cache_close(struct source *source);

bool lease_cache_serves(const struct lease_cache *cache, const struct session *session);

/* Gives each want that has no lease and no error a reference to a current one, entered, if the
 * cache has one. Returns how many are left. `size_bytes` is from session_ops.catch_up(). */
size_t lease_cache_enter(struct lease_cache *cache, struct lease_want *wants, size_t count,
			 uint64_t size_bytes);

/* How far a new lease for that want may grow: not into its neighbours. */
struct lease_hint lease_cache_gap(struct lease_cache *cache, const struct lease_want *want);

/* Keeps a reference to a new lease, unless it has a better one. */
void lease_cache_add(struct lease_cache *cache, struct lease *lease);

/* Does nothing if the lease is not there. */
void lease_cache_remove(struct lease_cache *cache, struct lease *lease);

#endif
