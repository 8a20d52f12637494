/* Keys, and the layout of items within one tree node. */
#ifndef FS_CORE_TREE_NODE_H
#define FS_CORE_TREE_NODE_H

#include "fs/core/volume/volume.h"

#define NODE_CAPACITY (NODE_BYTES - sizeof(struct disk_node))
#define CHILD_BYTES (sizeof(struct disk_item) + sizeof(struct disk_child))

/* Ordered by inode, then type, then offset. */
struct key {
	uint64_t ino;
	uint16_t type;
	uint64_t offset;
};

#define KEY_MIN ((struct key){ 0, 0, 0 })
#define KEY_MAX ((struct key){ UINT64_MAX, UINT16_MAX, UINT64_MAX }) /* above every item's */

/* From `low` up to, but not including, `high`. */
struct key_range {
	struct key low, high;
};

struct item {
	struct key key;
	const void *value; /* not aligned */
	size_t len_bytes;
};

static inline int key_compare(struct key a, struct key b)
{
	if (a.ino != b.ino)
		return a.ino < b.ino ? -1 : 1;
	if (a.type != b.type)
		return a.type < b.type ? -1 : 1;
	return (a.offset > b.offset) - (a.offset < b.offset);
}

static inline struct key key_next(struct key key)
{
	if (!++key.offset && !++key.type)
		key.ino++;
	return key;
}

static inline struct key node_key(const struct disk_node *node, unsigned slot)
{
	const struct disk_item *item = &node->items[slot];

	return (struct key){ item->ino, item->type, item->offset };
}

static inline void *node_value(const struct disk_node *node, unsigned slot)
{
	return (char *)node + node->items[slot].value_start;
}

struct item node_item(const struct disk_node *node, unsigned slot);
void node_set_key(struct disk_node *node, unsigned slot, struct key key);
size_t node_used_bytes(const struct disk_node *node);

/* The first slot whose key is not below `key`. */
unsigned node_search(const struct disk_node *node, struct key key);

/* The caller has checked that there is room. */
void node_insert(struct disk_node *node, unsigned slot, const struct item *item);
void node_remove(struct disk_node *node, unsigned slot);

/* Copies the items of `from`, starting at `first`, to `slot` of `to`. */
void node_copy(struct disk_node *to, unsigned slot, const struct disk_node *from, unsigned first);

/* The slot at which the node's bytes divide most evenly. */
unsigned node_middle(const struct disk_node *node);

/* Zeros the unused middle, so that nothing deleted is written out again. */
void node_wipe_gap(struct disk_node *node);

/* The keys that belong under a slot of an inner node, whose own are `range`. */
static inline struct key_range node_child_range(const struct disk_node *node, unsigned slot,
						struct key_range range)
{
	if (slot)
		range.low = node_key(node, slot);
	if (slot + 1 < node->nitems)
		range.high = node_key(node, slot + 1);
	return range;
}

static inline bool node_within(const struct disk_node *node, struct key_range range)
{
	/* An inner node's first key is no key, and its second must be above `low`. */
	int inner = node->level != 0;

	if (node->nitems <= inner)
		return true;
	return key_compare(node_key(node, inner), range.low) >= inner &&
	       key_compare(node_key(node, node->nitems - 1), range.high) < 0;
}

/* Whether a leaf's item is well formed. */
typedef bool item_check_fn(const struct volume *vol, const struct item *item);
item_check_fn item_check; /* of the file system's items */

/* Checks the node's header, layout and order, and each item. Returns what is wrong, or NULL.
 * `check` may be NULL. */
const char *node_check(const struct volume *vol, const struct disk_node *node,
		       item_check_fn *check);

/* Whether the pointer's blocks are ones that a node may have. */
bool node_pointer_ok(const struct volume *vol, const struct disk_child *child);

#endif
