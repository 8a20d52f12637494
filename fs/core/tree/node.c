/* One node: sorted keys grow from its start and their values from its end, both with no gaps. */
#include "fs/core/tree/node.h"

#include <string.h>

/* Where the value of `slot` ends. For slot `nitems`, where the values start. */
static size_t value_end(const struct disk_node *node, unsigned slot)
{
	return slot ? node->items[slot - 1].value_start : NODE_BYTES;
}

static size_t bytes_before(const struct disk_node *node, unsigned slot)
{
	return slot * sizeof(struct disk_item) + NODE_BYTES - value_end(node, slot);
}

struct item node_item(const struct disk_node *node, unsigned slot)
{
	return (struct item){
		.key = node_key(node, slot),
		.value = node_value(node, slot),
		.len_bytes = value_end(node, slot) - node->items[slot].value_start,
	};
}

void node_set_key(struct disk_node *node, unsigned slot, struct key key)
{
	node->items[slot].ino = key.ino;
	node->items[slot].type = key.type;
	node->items[slot].offset = key.offset;
}

size_t node_used_bytes(const struct disk_node *node)
{
	return bytes_before(node, node->nitems);
}

unsigned node_search(const struct disk_node *node, struct key key)
{
	unsigned low = 0, high = node->nitems;

	while (low < high) {
		unsigned middle = (low + high) / 2;

		if (key_compare(node_key(node, middle), key) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* Moves the values of `slot` and those after it. */
static void shift_values(struct disk_node *node, unsigned slot, ptrdiff_t by_bytes)
{
	unsigned nitems = node->nitems;
	size_t start = value_end(node, nitems);

	memmove((char *)node + start + by_bytes, (char *)node + start,
		value_end(node, slot) - start);
	for (unsigned i = slot; i < nitems; i++)
		node->items[i].value_start += by_bytes;
}

void node_insert(struct disk_node *node, unsigned slot, const struct item *item)
{
	struct disk_item *at = &node->items[slot];

	shift_values(node, slot, -(ptrdiff_t)item->len_bytes);
	memmove(at + 1, at, (node->nitems - slot) * sizeof(*at));
	node->nitems++;
	node_set_key(node, slot, item->key);
	at->value_start = value_end(node, slot) - item->len_bytes;
	if (item->len_bytes)
		memcpy(node_value(node, slot), item->value, item->len_bytes);
}

void node_remove(struct disk_node *node, unsigned slot)
{
	struct disk_item *at = &node->items[slot];

	shift_values(node, slot + 1, node_item(node, slot).len_bytes);
	node->nitems--;
	memmove(at, at + 1, (node->nitems - slot) * sizeof(*at));
}

void node_copy(struct disk_node *to, unsigned slot, const struct disk_node *from, unsigned first)
{
	for (unsigned i = first; i < from->nitems; i++) {
		struct item item = node_item(from, i);

		node_insert(to, slot++, &item);
	}
}

unsigned node_middle(const struct disk_node *node)
{
	size_t total = node_used_bytes(node);
	unsigned slot = 1;

	while (slot + 1 < node->nitems &&
	       bytes_before(node, slot) + bytes_before(node, slot + 1) < total)
		slot++;
	return slot;
}

void node_wipe_gap(struct disk_node *node)
{
	memset(&node->items[node->nitems], 0, NODE_CAPACITY - node_used_bytes(node));
}

bool node_pointer_ok(const struct volume *vol, const struct disk_child *child)
{
	for (unsigned i = 0; i < NODE_BLOCKS; i++)
		if (!volume_holds(vol, (struct run){ child->blocks[i], 1 }, true))
			return false;
	return true;
}

static bool child_ok(const struct volume *vol, const struct disk_node *node,
		     const struct item *item)
{
	const struct disk_child *child = item->value;

	return item->len_bytes == sizeof(*child) && child->generation <= node->generation &&
	       node_pointer_ok(vol, child);
}

const char *node_check(const struct volume *vol, const struct disk_node *node, item_check_fn *check)
{
	size_t keys_end = sizeof(*node) + node->nitems * sizeof(struct disk_item);

	if (node->magic != NODE_MAGIC || node->level >= MAX_HEIGHT || keys_end > NODE_BYTES)
		return "bad header";
	if (node->level && (!node->nitems || key_compare(node_key(node, 0), KEY_MIN)))
		return "bad first child";
	for (unsigned slot = 0; slot < node->nitems; slot++) {
		size_t start = node->items[slot].value_start, end = value_end(node, slot);
		struct item item;

		if (start < keys_end || start > end || end - start > MAX_VALUE_BYTES)
			return "a value is out of place";
		item = node_item(node, slot);
		if (slot && key_compare(node_key(node, slot - 1), item.key) >= 0)
			return "keys are out of order";
		if (node->level ? !child_ok(vol, node, &item) : check && !check(vol, &item))
			return "an item has impossible values";
	}
	return NULL;
}
