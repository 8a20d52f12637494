/* A chained hash table that doubles as it fills. */
#include "fs/core/table.h"

#include <errno.h>
#include <stdlib.h>

#define FIRST_BITS 6

static size_t nbuckets(const struct table *table)
{
	return table->buckets ? (size_t)1 << table->bits : 0;
}

static struct table_link **bucket(const struct table *table, uint64_t key)
{
	return &table->buckets[key * 0x9e3779b97f4a7c15 >> (64 - table->bits)];
}

static void push(struct table *table, struct table_link *link)
{
	struct table_link **head = bucket(table, link->key);

	link->next = *head;
	*head = link;
}

int table_init(struct table *table)
{
	table->bits = FIRST_BITS;
	table->count = 0;
	table->buckets = calloc((size_t)1 << FIRST_BITS, sizeof(*table->buckets));
	return table->buckets ? 0 : -ENOMEM;
}

void table_clear(struct table *table, void (*drop)(struct table_link *link))
{
	for (size_t i = 0; i < nbuckets(table); i++) {
		struct table_link *link = table->buckets[i];

		table->buckets[i] = NULL;
		while (drop && link) {
			struct table_link *next = link->next;

			drop(link);
			link = next;
		}
	}
	table->count = 0;
}

void table_destroy(struct table *table, void (*drop)(struct table_link *link))
{
	table_clear(table, drop);
	free(table->buckets);
	table->buckets = NULL;
}

struct table_link *table_find(const struct table *table, uint64_t key)
{
	struct table_link *link = *bucket(table, key);

	while (link && link->key != key)
		link = link->next;
	return link;
}

struct table_link *table_next(const struct table *table, const struct table_link *link)
{
	size_t i = link ? (size_t)(bucket(table, link->key) - table->buckets) + 1 : 0;

	if (link && link->next)
		return link->next;
	while (i < nbuckets(table) && !table->buckets[i])
		i++;
	return i < nbuckets(table) ? table->buckets[i] : NULL;
}

/* With no memory to grow, the chains just get longer. */
static void grow(struct table *table)
{
	struct table_link **old = table->buckets;
	size_t nold = nbuckets(table);
	struct table_link **buckets = calloc((size_t)2 << table->bits, sizeof(*buckets));

	if (!buckets)
		return;
	table->buckets = buckets;
	table->bits++;
	for (size_t i = 0; i < nold; i++) {
		while (old[i]) {
			struct table_link *link = old[i];

			old[i] = link->next;
			push(table, link);
		}
	}
	free(old);
}

void table_add(struct table *table, struct table_link *link, uint64_t key)
{
	if (++table->count > (size_t)1 << table->bits)
		grow(table);
	link->key = key;
	push(table, link);
}

void table_remove(struct table *table, struct table_link *link)
{
	struct table_link **at = bucket(table, link->key);

	while (*at != link)
		at = &(*at)->next;
	*at = link->next;
	table->count--;
}
