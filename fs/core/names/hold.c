/* The counts that keep inodes alive.
 *
 * A kernel may remember millions of inodes, and no cache limit can make it forget them. Numbers are
 * dense, so neighbours share an entry, and a remembered inode costs about 7 bytes. */
#include <stdlib.h>

#include "fs/core/names/hold.h"
#include "fs/core/names/orphan.h"

#define GROUP_INODES 16
#define MAX_HOLDS 0x7fffffffU /* a count that gets here stays, until the volume is closed */

struct hold {
	uint32_t count : 31;
	uint32_t unlinked : 1;
};

struct hold_group {
	struct table_link link; /* keyed by inode number / GROUP_INODES */
	struct hold holds[GROUP_INODES];
};

static struct hold_group *find_group(const struct fs *fs, uint64_t ino)
{
	struct table_link *link = table_find(&fs->holds, ino / GROUP_INODES);

	return link ? container_of(link, struct hold_group, link) : NULL;
}

void hold_free_group(struct table_link *link)
{
	free(container_of(link, struct hold_group, link));
}

int hold_take(struct fs *fs, uint64_t ino)
{
	struct hold_group *group = find_group(fs, ino);
	struct hold *hold;

	if (!group) {
		group = calloc(1, sizeof(*group));
		if (!group)
			return -ENOMEM;
		table_add(&fs->holds, &group->link, ino / GROUP_INODES);
	}
	hold = &group->holds[ino % GROUP_INODES];
	hold->count += hold->count < MAX_HOLDS;
	return 0;
}

uint32_t hold_count(const struct fs *fs, uint64_t ino)
{
	const struct hold_group *group = find_group(fs, ino);

	return group ? group->holds[ino % GROUP_INODES].count : 0;
}

uint64_t *hold_list(const struct fs *fs, size_t *count)
{
	uint64_t *inos = calloc(fs->holds.count * GROUP_INODES + 1, sizeof(*inos));

	*count = 0;
	for (struct table_link *link = NULL; inos && (link = table_next(&fs->holds, link));)
		for (size_t i = 0; i < GROUP_INODES; i++)
			if (container_of(link, struct hold_group, link)->holds[i].count)
				inos[(*count)++] = link->key * GROUP_INODES + i;
	return inos;
}

void hold_set_unlinked(struct fs *fs, uint64_t ino, bool unlinked)
{
	struct hold *hold = &find_group(fs, ino)->holds[ino % GROUP_INODES];

	fs->nunlinked = fs->nunlinked - hold->unlinked + unlinked;
	hold->unlinked = unlinked;
}

static bool is_empty(const struct hold_group *group)
{
	for (size_t i = 0; i < GROUP_INODES; i++)
		if (group->holds[i].count)
			return false;
	return true;
}

void hold_drop(struct fs *fs, uint64_t ino, uint32_t count)
{
	struct hold_group *group = find_group(fs, ino);
	struct hold *hold = &group->holds[ino % GROUP_INODES];
	bool unlinked = hold->unlinked;

	if (hold->count < MAX_HOLDS)
		hold->count -= count;
	if (hold->count)
		return;
	hold_set_unlinked(fs, ino, false);
	if (is_empty(group)) {
		table_remove(&fs->holds, &group->link);
		free(group);
	}
	if (!unlinked)
		return;
	orphan_release(fs, ino);
	pthread_cond_broadcast(&fs->progress);
}

struct live *live_find(struct fs *fs, uint64_t ino)
{
	struct table_link *link = table_find(&fs->lives, ino);

	return link ? container_of(link, struct live, link) : NULL;
}

int live_take(struct fs *fs, uint64_t ino, struct live **out)
{
	struct live *live = live_find(fs, ino);

	if (!live) {
		live = calloc(1, sizeof(*live));
		if (!live || hold_take(fs, ino)) {
			free(live);
			return -ENOMEM;
		}
		table_add(&fs->lives, &live->link, ino);
	}
	live->nusers++;
	*out = live;
	return 0;
}

void live_drop(struct fs *fs, struct live *live)
{
	uint64_t ino = live->link.key;

	if (--live->nusers)
		return;
	table_remove(&fs->lives, &live->link);
	free(live);
	hold_drop(fs, ino, 1);
}

uint32_t hold_count_references(struct fs *fs, uint64_t ino)
{
	return hold_count(fs, ino) - (live_find(fs, ino) != NULL);
}

void fs_forget(struct fs *fs, uint64_t ino, uint64_t count)
{
	uint32_t nreferences;

	fs_lock(fs);
	nreferences = hold_count_references(fs, ino);
	if (nreferences)
		hold_drop(fs, ino, MIN(count, nreferences));
	fs_unlock(fs);
}
