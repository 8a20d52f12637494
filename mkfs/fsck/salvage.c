/* Making a sound tree from a damaged one. Sound leaves stay where they are, what can be trusted of
 * the others goes to new leaves, and new inner nodes are built over them all. Nothing that the old
 * tree refers to is overwritten. */
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "fs/core/commit.h"
#include "fs/core/data/extent.h"
#include "fs/core/names/dir.h"
#include "gpunvme/crc.h"
#include "mkfs/fsck/checker.h"

#define FANOUT (NODE_CAPACITY / CHILD_BYTES * 7 / 8)
#define MAX_ITEMS (NODE_CAPACITY / sizeof(struct disk_item))

struct subtree {
	struct key first, last;
	struct disk_child pointer;
	struct disk_node *copy; /* in place of the pointer, for a leaf that has no blocks yet */
};

struct salvage {
	_Alignas(BLOCK_BYTES) char buffers[MAX_HEIGHT][NODE_BYTES];
	struct checker *ck;
	struct btree *tree;
	ARRAY_OF(struct subtree) leaves;
	ARRAY_OF(struct key_range) lost; /* the keys under inner nodes that are gone */
	ARRAY_OF(struct key) doubtful_names;
};

/* No two bits of a node change its CRC alike, so the difference tells which one has flipped. */
static bool mend_one_bit(uint8_t *bytes, uint32_t difference)
{
	uint32_t change = 1;

	for (size_t bit = NODE_BYTES * 8; bit--;) {
		change = change >> 1 ^ (change & 1 ? GNV_CRC_POLYNOMIAL : 0);
		if (change == difference) {
			bytes[bit / 8] ^= 1 << bit % 8;
			return true;
		}
	}
	return false;
}

/* A block that can't be read becomes zeros. */
static void read_blocks_of(struct salvage *s, const struct disk_child *pointer, char *buf)
{
	for (unsigned i = 0; i < NODE_BLOCKS; i++, buf += BLOCK_BYTES) {
		struct run run = { pointer->blocks[i], 1 };

		if (!volume_holds(s->tree->vol, run, true) ||
		    volume_io(s->tree->vol, BLOCK_READ, run, buf))
			memset(buf, 0, BLOCK_BYTES);
	}
}

/* Once the bytes have been checked, as they are on disk. */
static void decrypt_node(struct salvage *s, const struct disk_child *pointer, void *node)
{
	checker_fail(s->ck, node_crypt(s->tree->vol, CIPHER_DECRYPT, pointer, node, node));
}

static bool is_node(const struct disk_node *node, const struct disk_child *pointer, unsigned level)
{
	return node->magic == NODE_MAGIC && node->level == level &&
	       node->block == pointer->blocks[0] && node->generation == pointer->generation;
}

static bool in_range(struct key key, struct key_range range)
{
	return key_compare(key, range.low) >= 0 && key_compare(key, range.high) < 0;
}

static bool item_at(const struct salvage *s, const struct disk_node *node, unsigned slot,
		    struct item *out)
{
	size_t start = node->items[slot].value_start;
	size_t end = slot ? node->items[slot - 1].value_start : NODE_BYTES;

	if (start > end || end > NODE_BYTES || end - start > MAX_VALUE_BYTES)
		return false;
	*out = node_item(node, slot);
	return item_check(s->tree->vol, out);
}

/* For a leaf that has failed its CRC: keeps what something else vouches for, and marks the files
 * whose attributes may be wrong. `inode` is room for a changed copy. */
static bool vouch(struct salvage *s, struct item *item, struct disk_inode *inode)
{
	struct extent extent;

	if (item->key.ino >= s->ck->fs->next_ino)
		return false;
	switch (item->key.type) {
	case ITEM_INODE:
		memcpy(inode, item->value, sizeof(*inode));
		inode->nblocks = NBLOCKS_IN_DOUBT;
		item->value = inode;
		return true;
	case ITEM_DIRENT:
		checker_fail(s->ck, array_push(s->doubtful_names, item->key));
		return true;
	case ITEM_EXTENT:
		extent = extent_from_item(item);
		return !extent.unwritten &&
		       data_block_matches(s->ck, item->key.ino, extent.file_block, extent.block);
	default:
		return item->key.type == ITEM_SYMLINK || item->key.type == ITEM_ORPHAN;
	}
}

static void mark_used(struct salvage *s, struct run run)
{
	checker_fail(s->ck, block_set_add(&s->ck->used, run));
}

static void mark_node(struct salvage *s, const struct disk_child *pointer)
{
	for (unsigned i = 0; i < NODE_BLOCKS && node_pointer_ok(s->tree->vol, pointer); i++)
		mark_used(s, (struct run){ pointer->blocks[i], 1 });
}

/* With no `pointer` the node is a copy, and is taken over. */
static void add_leaf(struct salvage *s, struct disk_node *node, const struct disk_child *pointer)
{
	struct subtree leaf = { .first = node_key(node, 0),
				.last = node_key(node, node->nitems - 1) };

	if (pointer)
		leaf.pointer = *pointer;
	else
		leaf.copy = node;
	for (unsigned slot = 0; slot < node->nitems; slot++) {
		const struct disk_extent *extent = node_value(node, slot);

		if (node->items[slot].type == ITEM_EXTENT)
			mark_used(s, (struct run){ extent->block, extent->nblocks });
	}
	if (array_push(s->leaves, leaf)) {
		free(leaf.copy);
		checker_fail(s->ck, -ENOMEM);
	}
}

static void copy_leaf(struct salvage *s, const struct disk_node *old, struct key_range range,
		      bool trusted)
{
	unsigned nitems = old->magic == NODE_MAGIC ? MIN(old->nitems, MAX_ITEMS) : MAX_ITEMS;
	struct disk_node *copy = calloc(1, NODE_BYTES);

	if (!copy) {
		checker_fail(s->ck, -ENOMEM);
		return;
	}
	for (unsigned slot = 0; slot < nitems; slot++) {
		struct disk_inode inode;
		struct item item;

		if (!item_at(s, old, slot, &item) || !in_range(item.key, range) ||
		    node_used_bytes(copy) + sizeof(struct disk_item) + item.len_bytes >
			    NODE_CAPACITY ||
		    !(trusted || vouch(s, &item, &inode)))
			continue;
		node_insert(copy, copy->nitems, &item);
		range.low = key_next(item.key);
	}
	if (copy->nitems)
		add_leaf(s, copy, NULL);
	else
		free(copy);
}

static bool is_sound(struct salvage *s, const struct disk_node *node, struct key_range range)
{
	return !node_check(s->tree->vol, node, item_check) && node->nitems &&
	       node_within(node, range);
}

static bool has_own_blocks(const struct salvage *s, const struct disk_child *pointer)
{
	for (unsigned i = 0; i < NODE_BLOCKS; i++)
		if (block_set_meets(&s->ck->shared, (struct run){ pointer->blocks[i], 1 }))
			return false;
	return true;
}

static void collect(struct salvage *s, struct disk_child pointer, unsigned level,
		    struct key_range range)
{
	struct disk_node *node = (struct disk_node *)s->buffers[level];
	uint32_t difference;
	bool trusted, sound;

	mark_node(s, &pointer);
	read_blocks_of(s, &pointer, s->buffers[level]);
	difference = crc32c(node, NODE_BYTES) ^ pointer.crc;
	trusted = !difference || mend_one_bit((uint8_t *)node, difference);
	decrypt_node(s, &pointer, node);
	trusted = trusted && is_node(node, &pointer, level);
	sound = trusted && is_sound(s, node, range);
	if (level && sound) {
		for (unsigned slot = 0; slot < node->nitems && !s->ck->error; slot++)
			collect(s, *(struct disk_child *)node_value(node, slot), level - 1,
				node_child_range(node, slot, range));
	} else if (sound && !difference && node_pointer_ok(s->tree->vol, &pointer) &&
		   has_own_blocks(s, &pointer)) {
		add_leaf(s, node, &pointer);
	} else if (!level && (node->magic != NODE_MAGIC || is_node(node, &pointer, 0))) {
		copy_leaf(s, node, range, trusted);
	} else {
		checker_fail(s->ck, array_push(s->lost, range));
	}
}

/* With its parent goes a leaf's CRC. One whose every item is well formed is taken as it is. */
static void try_leaf(struct salvage *s, uint64_t block)
{
	struct disk_node *node = (struct disk_node *)s->buffers[0];
	struct disk_child pointer = { .blocks = { block, block + 1, block + 2, block + 3 } };

	if (volume_io(s->tree->vol, BLOCK_READ, (struct run){ block, 1 }, node) ||
	    volume_crypt(s->tree->vol, CIPHER_DECRYPT, (struct run){ block, 1 }, node) ||
	    node->magic != NODE_MAGIC || node->level || node->block != block ||
	    node->generation >= s->tree->generation)
		return;
	read_blocks_of(s, &pointer, s->buffers[0]);
	pointer.crc = crc32c(node, NODE_BYTES);
	decrypt_node(s, &pointer, node);
	pointer.generation = node->generation;
	for (size_t i = 0; i < s->lost.count; i++) {
		struct key_range range = s->lost.at[i];

		if (!in_range(node_key(node, 0), range))
			continue;
		if (is_sound(s, node, range) && node_pointer_ok(s->tree->vol, &pointer) &&
		    !block_set_meets(&s->ck->used, (struct run){ block, NODE_BLOCKS })) {
			mark_node(s, &pointer);
			add_leaf(s, node, &pointer);
		} else {
			copy_leaf(s, node, range, false);
		}
	}
}

/* The bitmaps hold exactly what the last commit refers to, so a leaf in blocks that are marked
 * used, and that nothing accounts for, is a lost one and not an old version. */
static void search_lost_leaves(struct salvage *s)
{
	struct space *space = s->tree->space;
	uint64_t ngroups = div_round_up(run_end(space->meta->range), GROUP_BLOCKS);

	for (uint64_t group = 0; group < ngroups && !s->ck->error; group++) {
		checker_progress(s->ck, "searching for lost nodes", group, ngroups);
		for (uint64_t bit = 0; space->summary[group].nused && !s->ck->error; bit++) {
			struct run block = { group * GROUP_BLOCKS, 1 };
			struct bitmap *bitmap;

			checker_fail(s->ck, space_bitmap(space, group, &bitmap));
			bit = s->ck->error ? GROUP_BLOCKS
					   : bits_find(bitmap->used, bit, GROUP_BLOCKS, true);
			if (bit == GROUP_BLOCKS)
				break;
			block.block += bit;
			if (!block_set_meets(&s->ck->used, block))
				try_leaf(s, block.block);
		}
	}
}

static int compare_subtrees(const void *left, const void *right)
{
	const struct subtree *a = left, *b = right;

	return key_compare(a->first, b->first)
		       ?: (a->pointer.generation < b->pointer.generation) -
				  (a->pointer.generation > b->pointer.generation);
}

/* Sorts the leaves, and drops those that overlap an earlier one. */
static void order_leaves(struct salvage *s)
{
	struct subtree *leaves = s->leaves.at;
	size_t nkept = 1;

	qsort(leaves, s->leaves.count, sizeof(*leaves), compare_subtrees);
	for (size_t i = 1; i < s->leaves.count; i++) {
		if (key_compare(leaves[nkept - 1].last, leaves[i].first) < 0)
			leaves[nkept++] = leaves[i];
		else
			free(leaves[i].copy);
	}
	s->leaves.count = nkept;
}

static int place_copy(struct btree *tree, struct subtree *leaf)
{
	struct node *node;
	int err = node_new(tree, 0, &node);

	if (err)
		return err;
	node_copy(node->disk, 0, leaf->copy, 0);
	leaf->pointer = node->self;
	return 0;
}

/* Puts a level of nodes over the subtrees, and leaves those nodes in their place. */
static int build_level(struct btree *tree, unsigned level, struct subtree *subtrees, size_t *count)
{
	size_t nparents = 0;

	for (size_t first = 0; first < *count; first += FANOUT) {
		struct node *parent;
		int err = node_new(tree, level, &parent);

		if (err)
			return err;
		for (size_t slot = 0; slot < MIN(*count - first, FANOUT); slot++) {
			const struct subtree *child = &subtrees[first + slot];
			struct item item = { slot ? child->first : KEY_MIN, &child->pointer,
					     sizeof(child->pointer) };

			node_insert(parent->disk, slot, &item);
		}
		subtrees[nparents].first = subtrees[first].first;
		subtrees[nparents++].pointer = parent->self;
	}
	*count = nparents;
	return 0;
}

static int build_tree(struct salvage *s)
{
	struct btree *tree = s->tree;
	size_t count;
	int err = 0;

	if (!s->leaves.count)
		return btree_create(tree);
	order_leaves(s);
	count = s->leaves.count;
	for (size_t i = 0; i < count && !err; i++)
		if (s->leaves.at[i].copy)
			err = place_copy(tree, &s->leaves.at[i]);
	for (tree->root_level = 0; count > 1 && !err;)
		err = build_level(tree, ++tree->root_level, s->leaves.at, &count);
	tree->root = s->leaves.at[0].pointer;
	tree->changed = true;
	return err;
}

/* A name's hash vouches for its text, but only the inode can vouch that the name is its own. */
static int drop_if_disowned(struct salvage *s, struct key key)
{
	struct inode inode;
	struct item item;

	if (btree_find(s->tree, key, &item) || inode_read(s->ck->fs, dirent_ino(&item), &inode) ||
	    (inode.disk.parent == key.ino && inode.disk.parent_offset == key.offset))
		return 0;
	return remove_item(s->ck, key);
}

/* The bitmaps may have been damaged too, so all that was found is marked in them before any block
 * is taken for a new node. */
static int commit_tree(struct salvage *s)
{
	struct checker *ck = s->ck;
	int err = rebuild_space(ck) ?: checker_open(ck, true, &ck->detail);

	if (err)
		return err;
	s->tree = &ck->fs->tree;
	fs_lock(ck->fs);
	err = build_tree(s);
	for (size_t i = 0; i < s->doubtful_names.count && !err; i++)
		err = drop_if_disowned(s, s->doubtful_names.at[i]);
	err = err ?: commit_all(ck->fs);
	fs_unlock(ck->fs);
	return err;
}

int salvage_tree(struct checker *ck)
{
	struct salvage *s = aligned_alloc(BLOCK_BYTES, sizeof(*s));
	int err;

	if (!s)
		return -ENOMEM;
	memset(s, 0, sizeof(*s));
	s->ck = ck;
	s->tree = &ck->fs->tree;
	collect(s, s->tree->root, s->tree->root_level, (struct key_range){ KEY_MIN, KEY_MAX });
	if (s->lost.count)
		search_lost_leaves(s);
	*ck->detail.text = 0;
	err = ck->error ?: commit_tree(s);
	if (!err)
		remark(ck, "rebuilt the tree from the leaves that could be saved: %zu",
		       s->leaves.count);
	for (size_t i = 0; i < s->leaves.count; i++)
		free(s->leaves.at[i].copy);
	free(s->doubtful_names.at);
	free(s->lost.at);
	free(s->leaves.at);
	free(s);
	return err;
}
