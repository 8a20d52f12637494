/* An interval tree, as a treap: ordered by start, and a heap by a hash of each node's address. */
#include "fs/core/intervals.h"

#include "common/util.h"

static uint64_t priority(const struct interval *node)
{
	uint64_t hash = (uintptr_t)node * UINT64_C(0x9e3779b97f4a7c15);

	return (hash ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
}

static bool comes_after(const struct interval *node, const struct interval *other)
{
	return node->first == other->first ? (uintptr_t)node > (uintptr_t)other
					   : node->first > other->first;
}

static struct interval *refresh(struct interval *node)
{
	node->subtree_end = node->end;
	for (int side = 0; side < 2; side++)
		if (node->child[side])
			node->subtree_end = MAX(node->subtree_end, node->child[side]->subtree_end);
	return node;
}

void intervals_add(struct interval **set, struct interval *interval)
{
	struct interval *top = *set, *child;
	bool side;

	if (!top) {
		interval->child[0] = interval->child[1] = NULL;
		*set = refresh(interval);
		return;
	}
	side = comes_after(interval, top);
	intervals_add(&top->child[side], interval);
	child = top->child[side];
	if (priority(child) > priority(top)) {
		top->child[side] = child->child[!side];
		child->child[!side] = refresh(top);
		top = child;
	}
	*set = refresh(top);
}

static struct interval *join(struct interval *left, struct interval *right)
{
	if (!left || !right)
		return left ?: right;
	if (priority(left) > priority(right)) {
		left->child[1] = join(left->child[1], right);
		return refresh(left);
	}
	right->child[0] = join(left, right->child[0]);
	return refresh(right);
}

void intervals_remove(struct interval **set, struct interval *interval)
{
	struct interval *top = *set;

	if (top == interval) {
		*set = join(top->child[0], top->child[1]);
		return;
	}
	intervals_remove(&top->child[comes_after(interval, top)], interval);
	refresh(top);
}

void intervals_visit(struct interval *set, uint64_t first, uint64_t end,
		     void (*fn)(struct interval *interval, void *ctx), void *ctx)
{
	for (; set && set->subtree_end > first; set = set->child[1]) {
		intervals_visit(set->child[0], first, end, fn, ctx);
		if (set->first >= end)
			return;
		if (set->end > first)
			fn(set, ctx);
	}
}

bool intervals_cover(const struct interval *set, uint64_t at, uint64_t *end)
{
	uint64_t reach = 0, next_first = UINT64_MAX;

	for (; set; set = set->child[set->first <= at]) {
		if (set->first > at)
			next_first = set->first;
		else
			reach = MAX(reach,
				    MAX(set->end, set->child[0] ? set->child[0]->subtree_end : 0));
	}
	*end = MIN(*end, reach > at ? reach : next_first);
	return reach > at;
}
