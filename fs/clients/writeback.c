/* Keeps the kernel's writes of mapped pages off the edges that a client has just written.
 *
 * An edge shares its page with other bytes. A store to those dirties the whole page, and if it
 * comes before the page is dropped, the kernel writes the edge's old bytes back with it. */
#include <errno.h>

#include "common/util.h"
#include "fs/clients/internal.h"
#include "fs/core/fs.h"

void edges_guard(struct clients *clients, struct edge_guard *guard, uint64_t ino,
		 const struct gnv_span *span, uint32_t publish_flags)
{
	uint32_t head_bytes = publish_flags & PROTO_PUBLISH_HEAD ? span->head_bytes : 0;
	uint32_t tail_bytes = publish_flags & PROTO_PUBLISH_TAIL ? span->tail_bytes : 0;

	if (!head_bytes && !tail_bytes)
		return;
	*guard = (struct edge_guard){
		.ino = ino,
		.edges = { { span->off_bytes, span->off_bytes + head_bytes },
			   { span->end_bytes - tail_bytes, span->end_bytes } },
	};
	sem_init(&guard->settled, 0, 0);
	pthread_rwlock_wrlock(&clients->guards_lock);
	LIST_INSERT_HEAD(&clients->guards, guard, link);
	pthread_rwlock_unlock(&clients->guards_lock);
}

void edges_settle(struct edge_guard *guard, bool published)
{
	guard->published = published;
	if (guard->ino)
		sem_post(&guard->settled);
}

bool edges_unguard(struct clients *clients, struct edge_guard *guard)
{
	if (!guard->ino)
		return false;
	pthread_rwlock_wrlock(&clients->guards_lock);
	LIST_REMOVE(guard, link);
	pthread_rwlock_unlock(&clients->guards_lock);
	sem_destroy(&guard->settled);
	return guard->spared;
}

static bool was_published(struct edge_guard *guard)
{
	while (sem_wait(&guard->settled))
		continue;
	sem_post(&guard->settled);
	return guard->published;
}

/* Cuts *run down to its first bytes that no guard covers, which may be none. Needs the lock. */
static void first_unguarded(struct clients *clients, uint64_t ino, struct byte_range *run)
{
	struct edge_guard *guard;

	LIST_FOREACH(guard, &clients->guards, link) {
		for (size_t i = 0; i < ARRAY_SIZE(guard->edges) && guard->ino == ino; i++) {
			uint64_t from = MAX(guard->edges[i].from, run->from);
			uint64_t to = MIN(guard->edges[i].to, run->to);

			if (from >= to || !was_published(guard))
				continue;
			guard->spared = true;
			if (from == run->from) {
				*run = (struct byte_range){ to, to };
				return;
			}
			run->to = from;
		}
	}
}

/* The kernel would take a short write for a whole one, so this gives the error. */
ssize_t clients_write_back(struct clients *clients, uint64_t ino, const char *buf, size_t len_bytes,
			   uint64_t off_bytes)
{
	uint64_t end_bytes = off_bytes + len_bytes;
	ssize_t count = 0;

	pthread_rwlock_rdlock(&clients->guards_lock);
	for (uint64_t at = off_bytes; at < end_bytes && count >= 0;) {
		struct byte_range run = { at, end_bytes };

		first_unguarded(clients, ino, &run);
		count = run.from == run.to
				? 0
				: fs_write(clients->config.fs, ino, buf + (run.from - off_bytes),
					   run.to - run.from, run.from)
					  ?: -EIO;
		at = run.from + (uint64_t)MAX(count, 0);
	}
	pthread_rwlock_unlock(&clients->guards_lock);
	return count < 0 ? count : (ssize_t)len_bytes;
}
