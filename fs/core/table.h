/* A hash table of entries that embed their link and have a 64-bit key. */
#ifndef FS_CORE_TABLE_H
#define FS_CORE_TABLE_H

#include <stddef.h>
#include <stdint.h>

struct table_link {
	struct table_link *next;
	uint64_t key;
};

struct table {
	struct table_link **buckets;
	unsigned bits;
	size_t count;
};

int table_init(struct table *table);

/* Empties the table. `drop` may be NULL. */
void table_clear(struct table *table, void (*drop)(struct table_link *link));
void table_destroy(struct table *table, void (*drop)(struct table_link *link));

struct table_link *table_find(const struct table *table, uint64_t key);
/* In no order: the first for NULL, and NULL after the last. */
struct table_link *table_next(const struct table *table, const struct table_link *link);
void table_add(struct table *table, struct table_link *link, uint64_t key);
void table_remove(struct table *table, struct table_link *link);

#endif
