/* Checks a closed volume: the tree against itself, and the bitmaps against the tree. */
#include <stdlib.h>
#include <string.h>

#include "fs/core/data/extent.h"
#include "fs/core/names/dir.h"
#include "fs/core/open.h"
#include "tests/unit/fs_bed.h"

/* What the tree says of one inode, and what its other items add up to. */
struct tally {
	uint64_t ino;
	bool exists, orphan;
	struct disk_inode disk;
	uint64_t nnames, nsubdirs, nblocks, next_file_block, xattr_list_bytes;
};

struct audit {
	struct fs *fs;
	uint64_t *used;       /* a bit for each block */
	struct tally *inodes; /* sorted; numbers have gaps, which crashes leave */
	size_t ninodes;
};

static void mark_used(struct audit *audit, struct run run)
{
	expect_eq(bits_find(audit->used, run.block, run_end(run), true), run_end(run));
	bits_fill(audit->used, run.block, run.nblocks, true);
}

static int list_inodes(void *ctx, const struct btree_visit *visit)
{
	struct audit *audit = ctx;

	for (unsigned slot = 0; visit->node && !visit->level && slot < visit->node->nitems;
	     slot++) {
		if (visit->node->items[slot].type != ITEM_INODE)
			continue;
		expect(audit->ninodes <= audit->fs->ninodes);
		audit->inodes[audit->ninodes++].ino = visit->node->items[slot].ino;
	}
	return 0;
}

static int compare_ino(const void *ino, const void *tally)
{
	uint64_t a = *(const uint64_t *)ino, b = ((const struct tally *)tally)->ino;

	return (a > b) - (a < b);
}

static struct tally *tally_of(struct audit *audit, uint64_t ino)
{
	struct tally *tally =
		bsearch(&ino, audit->inodes, audit->ninodes, sizeof(*tally), compare_ino);

	expect(tally && ino < audit->fs->next_ino);
	return tally;
}

static void count_extent(struct audit *audit, struct tally *owner, struct extent extent)
{
	expect(extent.file_block >= owner->next_file_block);
	owner->next_file_block = extent_end(&extent);
	owner->nblocks += extent.nblocks;
	mark_used(audit, (struct run){ extent.block, extent.nblocks });
	if (!extent.unwritten && !(owner->disk.flags & INODE_TRUNCATING))
		expect(extent_end(&extent) <= div_round_up(owner->disk.size_bytes, BLOCK_BYTES));
}

static void count_item(struct audit *audit, const struct item *item)
{
	struct tally *owner = tally_of(audit, item->key.ino);
	const struct disk_dirent *dirent = item->value;

	if (item->key.type == ITEM_ORPHAN) {
		tally_of(audit, item->key.offset)->orphan = true;
	} else if (item->key.type == ITEM_INODE) {
		owner->exists = true;
		memcpy(&owner->disk, item->value, sizeof(owner->disk));
	} else {
		expect(owner->exists);
	}
	if (item->key.type == ITEM_EXTENT)
		count_extent(audit, owner, extent_from_item(item));
	if (item->key.type == ITEM_XATTR)
		owner->xattr_list_bytes += item->len_bytes - sizeof(struct disk_xattr) + 1;
	if (item->key.type == ITEM_DIRENT) {
		expect_eq(round_down(item->key.offset, NAME_SLOTS),
			  name_hash(audit->fs, ITEM_DIRENT, dirent->name,
				    item->len_bytes - sizeof(*dirent)));
		tally_of(audit, dirent->ino)->nnames++;
		owner->nsubdirs += dirent->kind == S_IFDIR >> 12;
	}
}

static int count_node(void *ctx, const struct btree_visit *visit)
{
	if (!visit->node)
		return -EIO;
	for (unsigned i = 0; i < NODE_BLOCKS; i++)
		mark_used(ctx, (struct run){ visit->pointer.blocks[i], 1 });
	for (unsigned slot = 0; !visit->level && slot < visit->node->nitems; slot++) {
		struct item item = node_item(visit->node, slot);

		count_item(ctx, &item);
	}
	return 0;
}

static void check_inodes(const struct audit *audit)
{
	uint64_t count = 0;

	for (size_t i = 1; i < audit->ninodes; i++) {
		const struct tally *tally = &audit->inodes[i];
		const struct disk_inode *disk = &tally->disk;
		uint64_t nnames = tally->nnames + (tally->ino == FS_ROOT_INO);

		count += tally->exists;
		expect_eq(tally->orphan, tally->exists && (!disk->nlink || disk->flags));
		expect_eq(disk->nblocks, tally->nblocks);
		expect_eq(disk->nlink,
			  S_ISDIR(disk->mode) && nnames ? 2 + tally->nsubdirs : nnames);
		expect(!S_ISDIR(disk->mode) || nnames <= 1);
		if (disk->nlink)
			expect_eq(disk->xattr_list_bytes, tally->xattr_list_bytes);
	}
	expect_eq(count, audit->fs->ninodes);
}

static void check_bitmaps(const struct audit *audit)
{
	struct space *space = &audit->fs->space;
	uint64_t *words = (uint64_t *)bed_buffer(BITMAP_BYTES);

	expect_ok(space_load(space));
	for (uint64_t group = 0; group < space->vol->ngroups; group++) {
		expect_ok(space_read_bitmap(space, group, words));
		expect_ok(memcmp(words, audit->used + group * BITMAP_WORDS, BITMAP_BYTES));
		expect_eq(bits_count(words, GROUP_BLOCKS), space->summary[group].nused);
	}
	free(words);
}

void bed_audit(struct bed *bed)
{
	struct fs_options options = { .read_only = true, .key = bed->options.key };
	struct audit audit = { .ninodes = 1 }; /* inode 0 has the orphans */

	expect_ok(fs_assemble(bed->devs, bed->ndevs, &options, &audit.fs, NULL));
	audit.used = calloc(audit.fs->vol.ngroups, BITMAP_BYTES);
	audit.inodes = calloc(audit.fs->ninodes + 1, sizeof(*audit.inodes));
	ck_assert(audit.used && audit.inodes);
	expect_ok(btree_walk(&audit.fs->tree, list_inodes, &audit));
	expect_ok(btree_walk(&audit.fs->tree, count_node, &audit));
	check_inodes(&audit);
	check_bitmaps(&audit);
	free(audit.inodes);
	free(audit.used);
	fs_free(audit.fs);
}
