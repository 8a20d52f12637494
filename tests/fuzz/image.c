/* An input is a list of patches. Each names a piece of metadata and a field in it, so that a small
 * change to the input is a small change to one field. */
#include "tests/fuzz/image.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/crypto/crc32c.h"
#include "fs/core/open.h"

#define MAX_PIECES 32
#define HEAD_BYTES 160 /* of a label or a record, which is where its fields are */

struct patch {
	uint8_t piece;
	uint8_t place : 2;  /* anywhere, in the head, in an item's key, or in its value */
	uint8_t action : 2; /* set, add, set to a small number, or copy from another item */
	uint8_t width : 2;
	uint8_t sealing : 2; /* with 3, the CRC is left wrong */
	uint16_t slot;
	uint16_t offset;
	uint64_t value;
} __attribute__((packed));

struct place {
	unsigned disk;
	uint64_t block;
};

/* A label, a record, a summary page, a bitmap or a node. Parents come first. */
struct piece {
	char bytes[BITMAP_BYTES];
	size_t len_bytes;
	struct place places[BITMAP_BLOCKS];
	/* Holds its CRC; NULL for a label or a record, which has two copies. */
	struct piece *parent;
	size_t crc_offset;
	bool is_node;
};

struct base {
	struct rig *rig;
	struct piece pieces[MAX_PIECES];
	size_t npieces;
};

static void require(bool condition, const char *what)
{
	if (condition)
		return;
	fprintf(stderr, "fuzz_image: cannot %s; run it from the top of the source tree\n", what);
	exit(EXIT_FAILURE);
}

static struct piece *add_piece(struct base *base, struct piece *parent, const void *crc)
{
	struct piece *piece = &base->pieces[base->npieces++];

	require(base->npieces < MAX_PIECES, "list the metadata");
	piece->parent = parent;
	piece->crc_offset = parent ? (const char *)crc - parent->bytes : 0;
	return piece;
}

static void add_block(struct base *base, struct piece *piece, unsigned disk, uint64_t block)
{
	piece->places[piece->len_bytes / BLOCK_BYTES] = (struct place){ disk, block };
	memcpy(piece->bytes + piece->len_bytes, base->rig->disks[disk].now[block], BLOCK_BYTES);
	piece->len_bytes += BLOCK_BYTES;
}

/* Both images keep all their metadata on one device, which is the last. */
static void add_blocks(struct base *base, struct piece *piece, uint64_t block, uint64_t nblocks)
{
	for (uint64_t i = 0; i < nblocks; i++)
		add_block(base, piece, base->rig->ndevs - 1, HEADER_BLOCKS + block + i);
}

static void add_tree(struct base *base, struct piece *parent, const struct disk_child *child)
{
	struct piece *piece =
		add_piece(base, parent, (const char *)child + offsetof(struct disk_child, crc));
	const struct disk_node *node = (const void *)piece->bytes;

	piece->is_node = true;
	for (unsigned i = 0; i < NODE_BLOCKS; i++)
		add_blocks(base, piece, child->blocks[i], 1);
	for (unsigned slot = 0; node->level && slot < node->nitems; slot++)
		add_tree(base, piece, node_value(node, slot));
}

static void add_space(struct base *base, const struct volume *vol, struct piece *parent)
{
	const struct disk_slot *slot = ((const struct disk_record *)parent->bytes)->summaries;
	struct piece *summary = add_piece(base, parent, slot);

	add_blocks(base, summary, TABLE_SUMMARIES + slot->slot - 1, 1);
	for (uint64_t group = 0; group < vol->ngroups; group++) {
		slot = &((const struct disk_group *)summary->bytes)[group].bitmap;
		add_blocks(base, add_piece(base, summary, slot),
			   volume_table(vol, group) + (slot->slot - 1) * BITMAP_BLOCKS,
			   BITMAP_BLOCKS);
	}
}

static struct base *load_base(const char *const *names, unsigned ndevs)
{
	struct base *base = calloc(1, sizeof(*base));
	struct piece *record;
	struct fs *fs;

	require(base, "allocate");
	base->rig = rig_create(ndevs);
	for (unsigned i = 0; i < ndevs; i++) {
		require(rig_load(base->rig, i, names[i]), "read the images");
		add_block(base, add_piece(base, NULL, NULL), i, 0);
	}
	require(!fs_assemble(base->rig->devs, ndevs, NULL, &fs, NULL), "open the images");
	record = add_piece(base, NULL, NULL);
	add_block(base, record, ndevs - 1, record_block(fs->vol.record->generation, 0));
	add_space(base, &fs->vol, record);
	add_tree(base, record, &((const struct disk_record *)record->bytes)->root);
	fs_free(fs);
	return base;
}

/* Items are found as they were before any patch. */
static size_t find_field(const struct piece *piece, const struct patch *patch, uint64_t slot)
{
	const struct disk_node *node = (const void *)piece->bytes;
	struct item item;

	if (patch->place == 0)
		return patch->offset % piece->len_bytes;
	if (patch->place == 1 || !piece->is_node)
		return patch->offset % HEAD_BYTES +
		       (patch->place == 3 ? offsetof(struct disk_record, areas) : 0);
	slot %= node->nitems;
	item = node_item(node, slot);
	if (patch->place == 2 || !item.len_bytes)
		return sizeof(*node) + slot * sizeof(node->items[0]) +
		       patch->offset % sizeof(node->items[0]);
	return node->items[slot].value_start + patch->offset % item.len_bytes;
}

static void apply_patch(const struct piece *piece, const struct patch *patch, char *bytes)
{
	size_t at = find_field(piece, patch, patch->slot), from = at;
	uint64_t value = 0;
	size_t width;

	if (patch->action == 3)
		from = find_field(piece, patch, patch->value);
	width = MIN((size_t)1 << patch->width, piece->len_bytes - MAX(at, from));
	memcpy(&value, bytes + from, width);
	if (patch->action == 0)
		value = patch->value;
	else if (patch->action == 1)
		value += (int8_t)patch->value;
	else if (patch->action == 2)
		value = patch->value % 32;
	memcpy(bytes + at, &value, width);
}

struct builder {
	const struct base *base;
	struct rig *rig;
	char *copies[MAX_PIECES];
	bool unsealed[MAX_PIECES];
};

static char *copy_of(struct builder *builder, const struct piece *piece)
{
	char **copy = &builder->copies[piece - builder->base->pieces];

	if (!*copy)
		*copy = memcpy(rig_alloc(builder->rig, piece->len_bytes), piece->bytes,
			       piece->len_bytes);
	return *copy;
}

static void install(struct builder *builder, const struct piece *piece, char *bytes, bool seal)
{
	size_t skip = piece->parent ? 0 : sizeof(struct disk_seal);
	uint32_t crc = crc32c(bytes + skip, piece->len_bytes - skip);

	if (seal && piece->parent)
		memcpy(copy_of(builder, piece->parent) + piece->crc_offset, &crc, sizeof(crc));
	else if (seal)
		memcpy(bytes + offsetof(struct disk_seal, crc), &crc, sizeof(crc));
	for (size_t i = 0; i < piece->len_bytes / BLOCK_BYTES; i++) {
		const char **block =
			&builder->rig->disks[piece->places[i].disk].now[piece->places[i].block];

		*block = bytes + i * BLOCK_BYTES;
		if (seal && !piece->parent)
			block[HEADER_COPY_BLOCKS] = *block;
	}
}

struct rig *image_from_input(const uint8_t *input, size_t len_bytes)
{
	static const char *const names[] = { "v1/single", "v1/member0", "v1/member1", "v1/meta" };
	static const struct base *bases[2];
	struct builder builder = { 0 };
	const struct base *base;
	struct patch patch;

	if (!bases[0]) {
		bases[0] = load_base(names, 1);
		bases[1] = load_base(names + 1, 3);
	}
	base = builder.base = bases[len_bytes && input[0] % 4 == 3];
	builder.rig = rig_kill(base->rig, 0);
	for (size_t at = 1; at < len_bytes; at += sizeof(patch)) {
		size_t index = base->npieces - 1 - input[at] % base->npieces;

		memset(&patch, 0, sizeof(patch));
		memcpy(&patch, input + at, MIN(sizeof(patch), len_bytes - at));
		apply_patch(&base->pieces[index], &patch, copy_of(&builder, &base->pieces[index]));
		builder.unsealed[index] |= patch.sealing == 3;
	}
	for (size_t i = base->npieces; i--;)
		if (builder.copies[i])
			install(&builder, &base->pieces[i], builder.copies[i],
				!builder.unsealed[i]);
	return builder.rig;
}
