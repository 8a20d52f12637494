/* Reading the nodes that a lookup misses with the lock dropped, so that only its caller waits. */
#include "fs/core/tree/fetch.h"

/* A lookup that needs more nodes than the cache keeps would never end. */
#define MAX_ATTEMPTS 32

void fetch_attempt(struct fs *fs, struct fetch *fetch)
{
	fs->fetch = fetch;
	fetch->met_wide_step = false;
	if (fetch->nattempts++ < MAX_ATTEMPTS)
		fs->tree.fetch = &fetch->node;
	else
		node_fetch_end(&fs->tree, &fetch->node);
}

bool fetch_missed(struct fs *fs, struct fetch *fetch)
{
	fs->fetch = NULL;
	fs->tree.fetch = NULL;
	if (fetch->node.state != FETCH_WANTED) {
		node_fetch_end(&fs->tree, &fetch->node);
		if (fetch->met_wide_step)
			fs_await_wide_step(fs);
		return fetch->met_wide_step;
	}
	fs_unlock(fs);
	node_fetch_read(&fs->tree, &fetch->node);
	fs_lock(fs);
	return true;
}
