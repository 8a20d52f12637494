/* Searching and changing the tree. */
#include "fs/core/tree/btree.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The way from the root to a leaf, indexed by level. */
struct path {
	struct step {
		struct node *node;
		unsigned slot;
		struct key_range range;
	} at[MAX_HEIGHT];
	unsigned level; /* how far down it got */
	bool exact;     /* the leaf's slot has the key */
};

/* Empty nodes for the splits that one insertion causes, from level 0 up. */
struct spares {
	struct node *nodes[MAX_HEIGHT];
	unsigned count;
};

static int descend(struct btree *tree, struct key key, struct path *path)
{
	const struct disk_child *child = &tree->root;
	struct key_range range = { KEY_MIN, KEY_MAX };

	btree_trim(tree);
	for (path->level = tree->root_level;; path->level--) {
		struct step *step = &path->at[path->level];
		const struct disk_node *disk;
		int err;

		step->range = range;
		err = node_get(tree, child, path->level, range, &step->node);
		if (err)
			return err;
		disk = step->node->disk;
		step->slot = node_search(disk, key);
		path->exact =
			step->slot < disk->nitems && !key_compare(node_key(disk, step->slot), key);
		if (!path->level)
			return 0;
		step->slot -= !path->exact;
		child = node_value(disk, step->slot);
		range = node_child_range(disk, step->slot, range);
	}
}

int btree_find(struct btree *tree, struct key key, struct item *out)
{
	struct path path;
	int err = descend(tree, key, &path);

	if (err)
		return err;
	if (!path.exact)
		return -ENOENT;
	*out = node_item(path.at[0].node->disk, path.at[0].slot);
	return 0;
}

int btree_seek(struct btree *tree, struct key key, struct item *out)
{
	struct path path;
	const struct step *leaf = &path.at[0];

	for (; key_compare(key, KEY_MAX); key = leaf->range.high) {
		int err = descend(tree, key, &path);

		if (err)
			return err;
		if (leaf->slot < leaf->node->disk->nitems) {
			*out = node_item(leaf->node->disk, leaf->slot);
			return 0;
		}
	}
	return -ENOENT;
}

static int make_path_dirty(struct btree *tree, struct path *path)
{
	struct disk_child *pointer = &tree->root;

	for (unsigned level = tree->root_level;; level--) {
		struct step *step = &path->at[level];
		int err = node_make_dirty(tree, &step->node);

		if (err)
			return err;
		*pointer = step->node->self;
		if (!level)
			return 0;
		pointer = node_value(step->node->disk, step->slot);
	}
}

int btree_create(struct btree *tree)
{
	struct node *root;
	int err = node_new(tree, 0, &root);

	if (err)
		return err;
	tree->root = root->self;
	tree->root_level = 0;
	return 0;
}

static bool has_room(const struct node *node, size_t more_bytes)
{
	return node_used_bytes(node->disk) + more_bytes <= NODE_CAPACITY;
}

/* Takes every node that splitting the leaf will need, so that the split itself can't fail. */
static int take_spares(struct btree *tree, const struct path *path, struct spares *spares)
{
	unsigned need = 1;
	int err = 0;

	while (need <= tree->root_level && !has_room(path->at[need].node, CHILD_BYTES))
		need++;
	if (need > tree->root_level && ++need > MAX_HEIGHT)
		return -ENOSPC;
	while (spares->count < need && !err) {
		err = node_new(tree, spares->count, &spares->nodes[spares->count]);
		spares->count += !err;
	}
	while (err && spares->count)
		node_delete(tree, spares->nodes[--spares->count]);
	return err;
}

/* Shares the step's items and a new one with `right`, and returns the key that parts them. New
 * inodes always go at the end of the tree, so there the left node is left full. */
static struct key split(const struct step *step, unsigned slot, const struct item *item,
			struct disk_node *right)
{
	struct disk_node *left = step->node->disk;
	bool appending = slot == left->nitems && !key_compare(step->range.high, KEY_MAX);
	unsigned keep = appending ? slot : node_middle(left);
	struct key separator;

	node_copy(right, 0, left, keep);
	left->nitems = keep;
	if (appending || slot > keep)
		node_insert(right, slot - keep, item);
	else
		node_insert(left, slot, item);
	separator = node_key(right, 0);
	if (right->level)
		node_set_key(right, 0, KEY_MIN);
	return separator;
}

static struct item child_item(struct key key, const struct disk_child *child)
{
	return (struct item){ key, child, sizeof(*child) };
}

static void insert(struct btree *tree, const struct path *path, struct item item,
		   const struct spares *spares)
{
	unsigned slot = path->at[0].slot, level;

	for (level = 0; level < spares->count; level++) {
		struct node *fresh = spares->nodes[level];

		if (level > tree->root_level) {
			struct item old_root = child_item(KEY_MIN, &tree->root);

			node_insert(fresh->disk, 0, &old_root);
			node_insert(fresh->disk, 1, &item);
			tree->root = fresh->self;
			tree->root_level = level;
			return;
		}
		item = child_item(split(&path->at[level], slot, &item, fresh->disk), &fresh->self);
		if (level < tree->root_level)
			slot = path->at[level + 1].slot + 1;
	}
	node_insert(path->at[level].node->disk, slot, &item);
}

int btree_put(struct btree *tree, struct key key, const void *value, size_t len_bytes)
{
	size_t new_bytes = sizeof(struct disk_item) + len_bytes, old_bytes = 0;
	struct spares spares = { .count = 0 };
	struct path path;
	const struct step *leaf = &path.at[0];
	int err = len_bytes > MAX_VALUE_BYTES ? -E2BIG : descend(tree, key, &path);

	if (!err)
		err = make_path_dirty(tree, &path);
	if (err)
		return err;
	if (path.exact)
		old_bytes = sizeof(struct disk_item) +
			    node_item(leaf->node->disk, leaf->slot).len_bytes;
	if (new_bytes == old_bytes) {
		if (len_bytes)
			memcpy(node_value(leaf->node->disk, leaf->slot), value, len_bytes);
		return 0;
	}
	if (new_bytes > old_bytes && !has_room(leaf->node, new_bytes - old_bytes)) {
		err = take_spares(tree, &path, &spares);
		if (err)
			return err;
	}
	if (path.exact)
		node_remove(leaf->node->disk, leaf->slot);
	insert(tree, &path, (struct item){ key, value, len_bytes }, &spares);
	return 0;
}

static void remove_child(struct disk_node *parent, unsigned slot)
{
	node_remove(parent, slot);
	if (parent->nitems)
		node_set_key(parent, 0, KEY_MIN);
}

/* Takes a sibling's items into the node at `level`, which is already dirty, so that merging
 * allocates nothing. Returns 1 if they fitted, 0 if not, or an error. */
static int absorb(struct btree *tree, const struct path *path, unsigned level, unsigned other)
{
	const struct step *up = &path->at[level + 1];
	struct disk_node *parent = up->node->disk;
	struct node *node = path->at[level].node, *sibling;
	unsigned left = other < up->slot ? other : up->slot, seam;

	/* A sibling that can't be read is no reason to refuse the deletion. */
	if (node_get(tree, node_value(parent, other), level,
		     node_child_range(parent, other, up->range), &sibling) ||
	    !has_room(node, node_used_bytes(sibling->disk) + NODE_CAPACITY / 8))
		return 0;
	seam = other == left ? sibling->disk->nitems : node->disk->nitems;
	node_copy(node->disk, other == left ? 0 : seam, sibling->disk, 0);
	if (level)
		node_set_key(node->disk, seam, node_key(parent, left + 1));
	*(struct disk_child *)node_value(parent, left) = node->self;
	remove_child(parent, left + 1);
	return node_delete(tree, sibling) ?: 1;
}

/* Returns 1 if the parent lost a child, 0 if not, or an error. */
static int shrink_level(struct btree *tree, const struct path *path, unsigned level)
{
	const struct step *up = &path->at[level + 1];
	struct node *node = path->at[level].node;
	int merged = 0;

	if (!node->disk->nitems) {
		remove_child(up->node->disk, up->slot);
		return node_delete(tree, node) ?: 1;
	}
	if (node_used_bytes(node->disk) >= NODE_CAPACITY / 4)
		return 0;
	if (up->slot)
		merged = absorb(tree, path, level, up->slot - 1);
	if (!merged && up->slot + 1 < up->node->disk->nitems)
		merged = absorb(tree, path, level, up->slot + 1);
	return merged;
}

static int shrink_root(struct btree *tree, struct node *root)
{
	if (!root->disk->nitems)
		tree->root_level = root->disk->level = 0;
	if (!tree->root_level || root->disk->nitems > 1)
		return 0;
	tree->root = *(const struct disk_child *)node_value(root->disk, 0);
	tree->root_level--;
	return node_delete(tree, root);
}

int btree_delete(struct btree *tree, struct key key)
{
	struct path path;
	int err = descend(tree, key, &path), shrunk = 1;

	if (!err)
		err = path.exact ? make_path_dirty(tree, &path) : -ENOENT;
	if (err)
		return err;
	node_remove(path.at[0].node->disk, path.at[0].slot);
	for (unsigned level = 0; level < tree->root_level && shrunk > 0; level++)
		shrunk = shrink_level(tree, &path, level);
	return shrunk < 0 ? shrunk : shrink_root(tree, path.at[tree->root_level].node);
}

int btree_list_path(struct btree *tree, struct key key, bool all, struct key_range *range,
		    struct btree_visit nodes[MAX_HEIGHT])
{
	struct path path;
	int count = 0, err = descend(tree, key, &path);

	*range = path.at[path.level].range;
	for (unsigned level = 0; level <= tree->root_level && !err; level++) {
		const struct step *step = &path.at[level];

		if (level && step->slot && !all)
			break;
		if (step->node->state == NODE_CLEAN)
			nodes[count++] =
				(struct btree_visit){ step->node->self, level, step->range, NULL };
	}
	return err ?: count;
}

int btree_verify(struct btree *tree, struct key key, bool all, struct key_range *range)
{
	struct disk_node *buf = aligned_alloc(BLOCK_BYTES, NODE_BYTES);
	struct btree_visit nodes[MAX_HEIGHT] = { 0 };
	int count = btree_list_path(tree, key, all, range, nodes);
	int err = count < 0 ? count : buf ? 0 : -ENOMEM;

	for (int i = 0; i < count && !err; i++) {
		err = node_read(tree, &nodes[i].pointer, nodes[i].level, buf);
		if (err)
			*range = nodes[i].range;
	}
	free(buf);
	return err;
}
