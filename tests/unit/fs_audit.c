/* Checks a closed volume: the tree against itself, and the bitmaps against the tree. */
#include <stdlib.h>
#include <string.h>

#include "fs/core/data/extent.h"
#include "fs/core/names/dir.h"
#include "fs/core/open.h"
#include "tests/unit/fs_bed.h"

/* What the tree says of one inode, and what its other items add up to. */
struct tally {
	bool exists, orphan;
	struct disk_inode disk;
	uint64_t nnames, nsubdirs, nblocks, next_file_block, xattr_list_bytes;
};

struct audit {
	struct fs *fs;
	uint64_t *used; /* a bit for each block */
	struct tally *inodes;
};

static void mark_used(struct audit *audit, struct run run)
{
	expect_eq(bits_find(audit->used, run.block, run_end(run), true), run_end(run));
	bits_fill(audit->used, run.block, run.nblocks, true);
}

static struct tally *tally_of(struct audit *audit, uint64_t ino)
{
	expect(ino < audit->fs->next_ino);
	return &audit->inodes[ino];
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

	for (uint64_t ino = FS_ROOT_INO; ino < audit->fs->next_ino; ino++) {
		const struct tally *tally = &audit->inodes[ino];
		const struct disk_inode *disk = &tally->disk;
		uint64_t nnames = tally->nnames + (ino == FS_ROOT_INO);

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
	struct audit audit;

	expect_ok(fs_assemble(bed->devs, bed->ndevs, &options, &audit.fs, NULL));
	audit.used = calloc(audit.fs->vol.ngroups, BITMAP_BYTES);
	audit.inodes = calloc(audit.fs->next_ino, sizeof(*audit.inodes));
	ck_assert(audit.used && audit.inodes);
	expect_ok(btree_walk(&audit.fs->tree, count_node, &audit));
	check_inodes(&audit);
	check_bitmaps(&audit);
	free(audit.inodes);
	free(audit.used);
	fs_free(audit.fs);
}
