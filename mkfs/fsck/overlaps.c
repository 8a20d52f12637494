/* Blocks that have two owners. A checksum is mixed with its inode and offset, so it tells which
 * file a block really belongs to. */
#include "fs/core/data/extent.h"
#include "mkfs/fsck/checker.h"

static bool keeps(struct checker *ck, uint64_t ino, const struct extent *extent, uint64_t index)
{
	struct run block = { extent->block + index, 1 };

	if (!block_set_meets(&ck->shared, block))
		return true;
	return !extent->unwritten && !block_set_meets(&ck->nodes, block) &&
	       data_block_matches(ck, ino, extent->file_block + index, block.block);
}

/* Blocks [first, end) of `extent`, as an extent of their own. */
static void plan_piece(struct checker *ck, uint64_t ino, const struct extent *extent,
		       uint64_t first, uint64_t end)
{
	struct disk_extent piece = { extent->block + first, end - first,
				     extent->unwritten ? EXTENT_UNWRITTEN : 0 };
	struct key key = { ino, ITEM_EXTENT, extent->file_block + end - 1 };

	if (first < end)
		plan_put(ck, STAGE_OVERLAPS, key, &piece, sizeof(piece));
}

static void plan_split(struct checker *ck, struct key key, const struct extent *extent)
{
	uint64_t first = 0;

	plan_delete(ck, STAGE_OVERLAPS, key);
	for (uint64_t i = 0; i < extent->nblocks; i++) {
		if (keeps(ck, key.ino, extent, i))
			continue;
		plan_piece(ck, key.ino, extent, first, i);
		first = i + 1;
	}
	plan_piece(ck, key.ino, extent, first, extent->nblocks);
}

static void take_item(void *ctx, const struct item *item)
{
	struct checker *ck = ctx;
	struct extent extent;
	uint64_t shared;

	if (item->key.type != ITEM_EXTENT)
		return;
	extent = extent_from_item(item);
	shared = block_set_find(&ck->shared, (struct run){ extent.block, extent.nblocks }, true);
	if (shared == extent.block + extent.nblocks)
		return;
	inode_problem(ck, item->key.ino,
		      "its block at offset %" PRIu64 " (volume block %" PRIu64
		      ") has another owner",
		      (extent.file_block + shared - extent.block) * BLOCK_BYTES, shared);
	if (plan_stage(ck, STAGE_OVERLAPS))
		plan_split(ck, item->key, &extent);
}

int check_overlaps(struct checker *ck)
{
	return ck->shared.count ? checker_each_item(ck, take_item, ck) : 0;
}
