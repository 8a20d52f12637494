/* The life of tree nodes: reading, caching, copying on write, and freezing for a commit. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/crypto/crc32c.h"
#include "common/util.h"
#include "fs/core/tree/btree.h"

#define NODE_COST_BYTES (NODE_BYTES + sizeof(struct node))
#define MIN_CLEAN_NODES 16
#define WARM_SPARE_NODES 64

/* malloc would waste a page on each aligned buffer, so they come in chunks; but a sanitizer sees an
 * overrun only at the end of an allocation. */
#ifdef __SANITIZE_ADDRESS__
#define CHUNK_NODES 1
#else
#define CHUNK_NODES 64
#endif

struct node_chunk {
	struct node_chunk *next;
	char *buffers;
	struct node nodes[CHUNK_NODES];
};

int btree_init(struct btree *tree, struct space *space, item_check_fn *check)
{
	const struct disk_record *record = space->vol->record;

	*tree = (struct btree){
		.vol = space->vol,
		.space = space,
		.check = check,
		.root = record->root,
		.root_level = record->root_level,
		.generation = record->generation + 1,
	};
	TAILQ_INIT(&tree->clean);
	TAILQ_INIT(&tree->frozen);
	TAILQ_INIT(&tree->spare);
	return table_init(&tree->cache);
}

void btree_destroy(struct btree *tree)
{
	table_destroy(&tree->cache, NULL);
	while (tree->chunks) {
		struct node_chunk *chunk = tree->chunks;

		tree->chunks = chunk->next;
		free(chunk->buffers);
		free(chunk);
	}
}

static bool add_chunk(struct btree *tree)
{
	struct node_chunk *chunk = calloc(1, sizeof(*chunk));
	char *buffers = aligned_alloc(BLOCK_BYTES, CHUNK_NODES * NODE_BYTES);

	if (!chunk || !buffers) {
		free(chunk);
		free(buffers);
		return false;
	}
	chunk->buffers = buffers;
	chunk->next = tree->chunks;
	tree->chunks = chunk;
	for (size_t i = 0; i < CHUNK_NODES; i++) {
		chunk->nodes[i].disk = (struct disk_node *)(buffers + i * NODE_BYTES);
		TAILQ_INSERT_TAIL(&tree->spare, &chunk->nodes[i], list);
	}
	tree->nspare += CHUNK_NODES;
	return true;
}

static struct node *take_spare(struct btree *tree)
{
	struct node *node;

	if (!tree->nspare && !add_chunk(tree))
		return NULL;
	node = TAILQ_FIRST(&tree->spare);
	TAILQ_REMOVE(&tree->spare, node, list);
	tree->nspare--;
	tree->vol->budget.used_bytes += NODE_COST_BYTES;
	return node;
}

/* Beyond a few, spare buffers go back to the kernel: another cache may need the memory. */
static void give_spare(struct btree *tree, struct node *node)
{
	if (tree->nspare++ >= WARM_SPARE_NODES)
		madvise(node->disk, NODE_BYTES, MADV_DONTNEED);
	TAILQ_INSERT_HEAD(&tree->spare, node, list);
	tree->vol->budget.used_bytes -= NODE_COST_BYTES;
}

static struct node *find_cached(const struct btree *tree, uint64_t block)
{
	struct table_link *link = table_find(&tree->cache, block);

	return link ? container_of(link, struct node, link) : NULL;
}

static void list_clean(struct btree *tree, struct node *node)
{
	node->state = NODE_CLEAN;
	TAILQ_INSERT_TAIL(&tree->clean, node, list);
	tree->nclean++;
}

static void unlist_clean(struct btree *tree, struct node *node)
{
	TAILQ_REMOVE(&tree->clean, node, list);
	tree->nclean--;
}

static void uncache(struct btree *tree, struct node *node)
{
	table_remove(&tree->cache, &node->link);
	if (node->state == NODE_FROZEN) {
		node->state = NODE_SUPERSEDED;
		return;
	}
	if (node->state == NODE_CLEAN)
		unlist_clean(tree, node);
	else
		tree->ndirty--;
	give_spare(tree, node);
}

void btree_trim(struct btree *tree)
{
	struct budget *budget = &tree->vol->budget;
	uint64_t room_bytes = budget->wanted_bytes ? atomic_exchange(&budget->wanted_bytes, 0) : 0;

	if (budget->used_bytes > budget->limit_bytes && budget->repay) {
		budget->repay(budget->borrower);
		room_bytes = 0;
	}
	while (budget->used_bytes + room_bytes > budget->limit_bytes &&
	       tree->nclean > MIN_CLEAN_NODES)
		uncache(tree, TAILQ_FIRST(&tree->clean));
}

static void add_io(struct io_batch *batch, enum block_op op, const struct disk_child *child,
		   struct disk_node *disk)
{
	for (size_t i = 0; i < NODE_BLOCKS; i++)
		io_add(batch, op, (struct run){ child->blocks[i], 1 },
		       (char *)disk + i * BLOCK_BYTES);
}

static int damaged(const struct btree *tree, const struct disk_child *child, const char *fault)
{
	damage_note(&tree->vol->damage, 0, child->blocks[0]);
	volume_log(tree->vol,
		   "the tree node at block %" PRIu64 " is damaged (%s); run fsck.gpunvme",
		   child->blocks[0], fault);
	return -EIO;
}

int node_crypt(const struct volume *vol, enum cipher_direction direction,
	       const struct disk_child *child, void *dst, const void *src)
{
	struct cipher *cipher;
	int err = 0;

	if (!vol->key)
		return 0;
	cipher = key_cipher(vol->key, 0, direction);
	for (size_t i = 0; i < NODE_BLOCKS && !err; i++)
		err = cipher_run(cipher, child->blocks[i], (char *)dst + i * BLOCK_BYTES,
				 (const char *)src + i * BLOCK_BYTES, 1);
	cipher_put(cipher);
	return err;
}

/* Checks what was read, and decrypts it. */
static const char *find_fault(const struct btree *tree, const struct disk_child *child,
			      unsigned level, struct disk_node *node)
{
	if (crc32c(node, NODE_BYTES) != child->crc)
		return "wrong checksum";
	if (node_crypt(tree->vol, CIPHER_DECRYPT, child, node, node))
		return "it cannot be decrypted";
	if (node->level != level || node->generation != child->generation ||
	    node->block != child->blocks[0])
		return "not the node that its parent names";
	return node_check(tree->vol, node, tree->check);
}

int node_read_quietly(const struct btree *tree, const struct disk_child *child, unsigned level,
		      struct disk_node *out, const char **fault)
{
	struct io_batch batch;
	int err;

	*fault = node_pointer_ok(tree->vol, child) ? NULL : "it is outside the volume";
	if (*fault)
		return -EIO;
	io_init(&batch, tree->vol);
	add_io(&batch, BLOCK_READ, child, out);
	err = io_run(&batch);
	if (err)
		return err;
	*fault = find_fault(tree, child, level, out);
	return *fault ? -EIO : 0;
}

int node_read(struct btree *tree, const struct disk_child *child, unsigned level,
	      struct disk_node *out)
{
	const char *fault;
	int err = node_read_quietly(tree, child, level, out, &fault);

	return fault ? damaged(tree, child, fault) : err;
}

void node_fetch_read(const struct btree *tree, struct node_fetch *fetch)
{
	struct node *node = fetch->node;

	fetch->result =
		node_read_quietly(tree, &node->self, fetch->level, node->disk, &fetch->fault);
	fetch->state = FETCH_READ;
}

void node_fetch_end(struct btree *tree, struct node_fetch *fetch)
{
	if (fetch->node)
		give_spare(tree, fetch->node);
	*fetch = (struct node_fetch){ .state = FETCH_NONE };
}

static int want(struct btree *tree, const struct disk_child *child, unsigned level,
		struct node_fetch *fetch)
{
	if (fetch->state == FETCH_WANTED)
		return -EAGAIN;
	fetch->node = fetch->node ?: take_spare(tree);
	if (!fetch->node)
		return -ENOMEM;
	fetch->node->self = *child;
	fetch->level = level;
	fetch->state = FETCH_WANTED;
	return -EAGAIN;
}

/* Takes the node from `fetch` if that has it, and else asks for it. */
static int take_fetched(struct btree *tree, const struct disk_child *child, unsigned level,
			struct node_fetch *fetch, struct node **out)
{
	if (fetch->state != FETCH_READ || fetch->level != level ||
	    memcmp(&fetch->node->self, child, sizeof(*child)) != 0)
		return want(tree, child, level, fetch);
	if (fetch->result)
		return fetch->fault ? damaged(tree, child, fetch->fault) : fetch->result;
	*out = fetch->node;
	*fetch = (struct node_fetch){ .state = FETCH_NONE };
	table_add(&tree->cache, &(*out)->link, child->blocks[0]);
	list_clean(tree, *out);
	return 0;
}

static int load(struct btree *tree, const struct disk_child *child, unsigned level,
		struct node **out)
{
	struct node_fetch own = { .state = FETCH_NONE };
	int err = take_fetched(tree, child, level, tree->fetch ?: &own, out);

	if (own.state != FETCH_WANTED)
		return err;
	node_fetch_read(tree, &own);
	err = take_fetched(tree, child, level, &own, out);
	node_fetch_end(tree, &own);
	return err;
}

int node_get(struct btree *tree, const struct disk_child *child, unsigned level,
	     struct key_range range, struct node **out)
{
	struct node *node = find_cached(tree, child->blocks[0]);

	if (!node) {
		int err = load(tree, child, level, &node);

		if (err)
			return err;
	} else if (node->state == NODE_CLEAN) {
		unlist_clean(tree, node);
		list_clean(tree, node);
	}
	/* Checked on every visit, since a hostile tree may point to one node from two places. */
	if (memcmp(&node->self, child, sizeof(*child)) != 0 || node->disk->level != level ||
	    !node_within(node->disk, range) || (!node->disk->nitems && level != tree->root_level))
		return damaged(tree, child, "it does not belong where it is");
	*out = node;
	return 0;
}

static int free_blocks(struct btree *tree, const struct disk_child *child, unsigned nblocks)
{
	bool seen = child->generation != tree->generation;
	int err = 0;

	for (unsigned i = 0; i < nblocks && !err; i++) {
		struct run run = { child->blocks[i], 1 };

		err = seen ? space_free(tree->space, run) : space_free_now(tree->space, run);
	}
	return err;
}

static int allocate_blocks(struct btree *tree, struct disk_child *out)
{
	unsigned have = 0;
	int err = 0;

	*out = (struct disk_child){ .generation = tree->generation };
	while (have < NODE_BLOCKS && !err) {
		struct run run;

		err = space_claim(tree->space, SPACE_NODE, NODE_BLOCKS - have, &run);
		if (err)
			break;
		space_use(tree->space, run);
		for (uint64_t block = run.block; block < run_end(run); block++)
			out->blocks[have++] = block;
	}
	if (!err && find_cached(tree, out->blocks[0]))
		err = damaged(tree, out, "its block is marked free");
	if (err)
		free_blocks(tree, out, have);
	return err;
}

static void enter_dirty(struct btree *tree, struct node *node, const struct disk_child *self)
{
	node->state = NODE_DIRTY;
	node->self = *self;
	node->disk->generation = self->generation;
	node->disk->block = self->blocks[0];
	table_add(&tree->cache, &node->link, self->blocks[0]);
	tree->ndirty++;
	tree->changed = true;
}

int node_new(struct btree *tree, unsigned level, struct node **out)
{
	struct node *node = take_spare(tree);
	struct disk_child self;
	int err;

	if (!node)
		return -ENOMEM;
	err = allocate_blocks(tree, &self);
	if (err) {
		give_spare(tree, node);
		return err;
	}
	*node->disk = (struct disk_node){ .magic = NODE_MAGIC, .level = level };
	enter_dirty(tree, node, &self);
	*out = node;
	return 0;
}

int node_delete(struct btree *tree, struct node *node)
{
	int err = free_blocks(tree, &node->self, NODE_BLOCKS);

	if (!err)
		uncache(tree, node);
	return err;
}

int node_make_dirty(struct btree *tree, struct node **node)
{
	struct node *old = *node, *copy;
	int err;

	if (old->state == NODE_DIRTY)
		return 0;
	err = node_new(tree, old->disk->level, &copy);
	if (err)
		return err;
	copy->disk->nitems = old->disk->nitems;
	memcpy(copy->disk->items, old->disk->items, NODE_CAPACITY);
	err = node_delete(tree, old);
	if (err)
		node_delete(tree, copy);
	else
		*node = copy;
	return err;
}

/* Lookups go on reading a frozen node, so it is encrypted into a buffer of its own. */
static struct disk_node *bytes_to_write(struct btree *tree, struct node *node,
					struct io_batch *batch)
{
	int err = -ENOMEM;

	if (!tree->vol->key)
		return node->disk;
	node->encrypted = take_spare(tree);
	if (node->encrypted)
		err = node_crypt(tree->vol, CIPHER_ENCRYPT, &node->self, node->encrypted->disk,
				 node->disk);
	batch->error = batch->error ?: err; /* and then none of the batch is written */
	return (node->encrypted ?: node)->disk;
}

/* Children first, since a parent holds their CRCs. */
static void freeze_subtree(struct btree *tree, struct disk_child *child, struct io_batch *batch)
{
	struct disk_node *bytes;
	struct node *node;

	if (child->generation != tree->generation)
		return;
	node = find_cached(tree, child->blocks[0]);
	for (unsigned slot = 0; node->disk->level && slot < node->disk->nitems; slot++)
		freeze_subtree(tree, node_value(node->disk, slot), batch);
	node_wipe_gap(node->disk);
	bytes = bytes_to_write(tree, node, batch);
	child->crc = node->self.crc = crc32c(bytes, NODE_BYTES);
	node->state = NODE_FROZEN;
	TAILQ_INSERT_TAIL(&tree->frozen, node, list);
	tree->ndirty--;
	tree->nfrozen++;
	add_io(batch, BLOCK_WRITE, child, bytes);
}

void btree_freeze(struct btree *tree, struct disk_record *record, struct io_batch *batch)
{
	freeze_subtree(tree, &tree->root, batch);
	record->root = tree->root;
	record->root_level = tree->root_level;
	record->generation = tree->generation++;
	tree->changed = false;
}

void btree_thaw(struct btree *tree)
{
	for (; tree->nfrozen; tree->nfrozen--) {
		struct node *node = TAILQ_FIRST(&tree->frozen);

		TAILQ_REMOVE(&tree->frozen, node, list);
		if (node->encrypted)
			give_spare(tree, node->encrypted);
		node->encrypted = NULL;
		if (node->state == NODE_SUPERSEDED)
			give_spare(tree, node);
		else
			list_clean(tree, node);
	}
	btree_trim(tree);
}
