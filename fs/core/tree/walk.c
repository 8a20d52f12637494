/* Visiting every node of the committed tree, for checkers. */
#include <errno.h>
#include <stdlib.h>

#include "fs/core/tree/btree.h"

struct walk {
	struct btree *tree;
	btree_visit_fn *fn;
	void *ctx;
	char *buffers; /* one node for each level */
};

static int walk_subtree(const struct walk *walk, struct btree_visit visit, bool is_root)
{
	struct disk_node *node = (struct disk_node *)(walk->buffers + visit.level * NODE_BYTES);
	int err = node_read(walk->tree, &visit.pointer, visit.level, node);

	if (err == -ENOMEM)
		return err;
	if (!err && node_within(node, visit.range) && (node->nitems || is_root))
		visit.node = node;
	err = walk->fn(walk->ctx, &visit);
	for (unsigned slot = 0; !err && visit.node && visit.level && slot < node->nitems; slot++) {
		struct btree_visit child = {
			.pointer = *(const struct disk_child *)node_value(node, slot),
			.level = visit.level - 1,
			.range = node_child_range(node, slot, visit.range),
		};

		err = walk_subtree(walk, child, false);
	}
	return err;
}

int btree_walk(struct btree *tree, btree_visit_fn *fn, void *ctx)
{
	const struct disk_record *record = tree->vol->record;
	struct walk walk = { tree, fn, ctx, aligned_alloc(BLOCK_BYTES, MAX_HEIGHT * NODE_BYTES) };
	struct btree_visit root = { record->root, record->root_level, { KEY_MIN, KEY_MAX }, NULL };
	int err = walk.buffers ? walk_subtree(&walk, root, true) : -ENOMEM;

	free(walk.buffers);
	return err;
}
