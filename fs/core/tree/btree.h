/* The copy-on-write B+tree. The caller serialises every call.
 *
 * After a failed change the tree can be read, but must not be committed, unless the error was
 * -ENOSPC or -ENOENT. An item that a call returns points into the cache, and lasts until the next
 * call. */
#ifndef FS_CORE_TREE_BTREE_H
#define FS_CORE_TREE_BTREE_H

#include <sys/queue.h>

#include "fs/core/space/space.h"
#include "fs/core/table.h"
#include "fs/core/tree/node.h"

enum node_state {
	NODE_CLEAN,      /* as on disk; may be evicted */
	NODE_DIRTY,      /* of the running generation; changed in place */
	NODE_FROZEN,     /* being written by a commit; copied if it is changed */
	NODE_SUPERSEDED, /* frozen, and no longer in the tree */
};

struct node {
	struct table_link link; /* keyed by self.blocks[0] */
	TAILQ_ENTRY(node) list;
	enum node_state state;
	struct disk_child self; /* its CRC is 0 while it is dirty */
	struct disk_node *disk;
	struct node *encrypted; /* while it is frozen, if the volume is: the buffer being written */
};

TAILQ_HEAD(node_list, node);

/* A node that a lookup missed, and that its caller reads with the tree unlocked. Its blocks may be
 * reused meanwhile, so the result counts only if a later lookup meets the very same pointer. */
struct node_fetch {
	enum {
		FETCH_NONE,
		FETCH_WANTED,
		FETCH_READ
	} state;
	struct node *node; /* not in the cache; NULL while the state is FETCH_NONE */
	unsigned level;
	int result;
	const char *fault;
};

struct btree {
	struct volume *vol;
	struct space *space;
	item_check_fn *check;
	struct disk_child root;
	unsigned root_level;
	uint64_t generation; /* the running one */
	bool changed;        /* since the last freeze */

	struct node_fetch *fetch; /* while it is set, a miss is noted there, and is -EAGAIN */

	struct table cache;
	struct node_list clean; /* least recently used first */
	struct node_list frozen;
	struct node_list spare;
	uint64_t nclean, ndirty, nfrozen, nspare;
	struct node_chunk *chunks;
};

struct btree_visit {
	struct disk_child pointer;
	unsigned level;
	struct key_range range;
	const struct disk_node *node; /* NULL if it is damaged; nothing under it is visited */
};

/* ---- btree.c ---- */

/* Makes an empty tree, in place of the one that `tree` had. */
int btree_create(struct btree *tree);

/* Both return -ENOENT if there is none. btree_seek() finds the first item at or after `key`. */
int btree_find(struct btree *tree, struct key key, struct item *out);
int btree_seek(struct btree *tree, struct key key, struct item *out);

/* Inserts or replaces. `value` must not point into the cache. */
int btree_put(struct btree *tree, struct key key, const void *value, size_t len_bytes);
int btree_delete(struct btree *tree, struct key key);

/* The most blocks that changing one leaf can allocate: a copy and a split at each level. */
static inline uint64_t btree_path_blocks(const struct btree *tree)
{
	return (2 * (tree->root_level + UINT64_C(1)) + 1) * NODE_BLOCKS;
}

/* Lists the leaf for `key` and each ancestor that it is the first leaf of, or with `all` every
 * ancestor, if they are on disk. Returns how many. Sets *range to the keys of the leaf, or of the
 * node that failed. */
int btree_list_path(struct btree *tree, struct key key, bool all, struct key_range *range,
		    struct btree_visit nodes[MAX_HEIGHT]);

/* Reads those nodes again, from disk, and sets *range likewise. */
int btree_verify(struct btree *tree, struct key key, bool all, struct key_range *range);

/* ---- node_cache.c ---- */

/* Takes the root from vol->record. `check` may be NULL. */
int btree_init(struct btree *tree, struct space *space, item_check_fn *check);
void btree_destroy(struct btree *tree);

/* Evicts clean nodes until the budget is met. Every lookup and change starts with it. */
void btree_trim(struct btree *tree);

/* Ends the running generation: adds its nodes to `batch`, and notes the root in `record`. The nodes
 * stay as they are until btree_thaw(), which is called only once they are on disk. */
void btree_freeze(struct btree *tree, struct disk_record *record, struct io_batch *batch);
void btree_thaw(struct btree *tree);

/* What a dirty or frozen node may come to hold, in a commit. */
static inline uint64_t btree_commit_node_bytes(const struct btree *tree)
{
	return tree->vol->key ? 2 * NODE_BYTES : NODE_BYTES;
}

/* Encrypts or decrypts a node's bytes, as volume_crypt() does. `dst` may be `src`. */
int node_crypt(const struct volume *vol, enum cipher_direction direction,
	       const struct disk_child *child, void *dst, const void *src);

/* Reads a node into an aligned buffer and validates it, past the cache. Damage is logged. */
int node_read(struct btree *tree, const struct disk_child *child, unsigned level,
	      struct disk_node *out);

/* The same, but it only sets *fault for damage. It needs no lock. */
int node_read_quietly(const struct btree *tree, const struct disk_child *child, unsigned level,
		      struct disk_node *out, const char **fault);

/* Reads what is wanted. It needs no lock. */
void node_fetch_read(const struct btree *tree, struct node_fetch *fetch);
void node_fetch_end(struct btree *tree, struct node_fetch *fetch);

int node_get(struct btree *tree, const struct disk_child *child, unsigned level,
	     struct key_range range, struct node **out);
int node_new(struct btree *tree, unsigned level, struct node **out);

/* Replaces *node by a dirty node with the same items. The caller updates the pointer to it. */
int node_make_dirty(struct btree *tree, struct node **node);

/* Frees the node and its blocks. It can't fail for a dirty one. */
int node_delete(struct btree *tree, struct node *node);

/* ---- walk.c ---- */

/* A result other than 0 ends the walk, and is its result. */
typedef int btree_visit_fn(void *ctx, const struct btree_visit *visit);

/* Visits the last durable tree, from disk and in key order, parents first. */
int btree_walk(struct btree *tree, btree_visit_fn *fn, void *ctx);

#endif
