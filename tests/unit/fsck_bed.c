/* Running the checker on a test bed, and finding the blocks that a test may damage. */
#include "tests/unit/fsck_bed.h"
#include "fs/core/data/extent.h"
#include "fs/core/open.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct bed *bed_sample(int shape)
{
	struct bed *bed = shape ? bed_create((struct bed_shape){ 16 * MIB, 3, 8 * KIB,
								 .meta_bytes = 16 * MIB })
				: bed_simple(16 * MIB);

	expect_ok(sample_populate(bed->fs, BED_NSMALL_FILES));
	bed_settle(bed);
	return bed;
}

void bed_drop(struct bed *bed)
{
	fs_free(bed->fs);
	bed->fs = NULL;
}

char *bed_list(struct bed *bed, bool attributes)
{
	struct fs_options options = { .read_only = true, .key = bed->options.key };
	struct diag diag;
	struct fs *fs;
	char *text;

	if (fs_open(bed->devs, bed->ndevs, &options, &fs, &diag)) {
		expect(asprintf(&text, "/" SAMPLE_ERROR "%s\n", diag.text) > 0);
		return text;
	}
	text = sample_list(fs, attributes);
	expect_ok(fs_close(fs));
	return text;
}

static void keep_line(void *ctx, const char *line)
{
	struct bed_report *report = ctx;
	size_t used = strlen(report->text);

	snprintf(report->text + used, sizeof(report->text) - used, "%s\n", line);
}

const struct bed_report *bed_fsck(struct bed *bed, enum bed_fsck_mode mode)
{
	static struct bed_report report;
	struct fsck_options options = {
		.repair = mode != BED_CHECK,
		.data = true,
		.recompute_checksums = mode == BED_RECOMPUTE,
		.key = bed->options.key,
		.say = keep_line,
		.ctx = &report,
	};
	uint64_t nchanges = bed_nchanges(bed);
	struct diag diag;

	*report.text = 0;
	report.error = fsck_run(bed->devs, bed->ndevs, &options, &report.result, &diag);
	if (report.error)
		keep_line(&report, diag.text);
	expect(options.repair || bed_nchanges(bed) == nchanges);
	return &report;
}

void expect_clean(struct bed *bed)
{
	const struct bed_report *report = bed_fsck(bed, BED_CHECK);

	if (report->error || report->result.nfound || *report->text)
		ck_abort_msg("fsck is not clean:\n%.3000s", report->text);
}

unsigned expect_lines_from(const char *listing, const char *original, const char *unless)
{
	size_t original_bytes = strlen(original);
	unsigned count = 0;

	for (size_t len; *listing; listing += len) {
		len = strchr(listing, '\n') + 1 - listing;
		if (memmem(original, original_bytes, listing, len))
			count++;
		else if (!unless || !memmem(listing, len, unless, strlen(unless)))
			ck_abort_msg("this was never in the volume: %.*s", (int)len, listing);
	}
	return count;
}

struct mapper {
	struct bed *bed;
	struct block_map *map;
};

static void add_span(struct block_map *map, enum block_kind kind, char *bytes, size_t len_bytes)
{
	size_t *count = &map->counts[kind];

	if (*count == ARRAY_SIZE(map->spans[kind]))
		return;
	map->spans[kind][*count].bytes = bytes;
	map->spans[kind][(*count)++].len_bytes = len_bytes;
}

static void map_blocks(const struct mapper *mapper, enum block_kind kind, struct run run)
{
	for (uint64_t block = run.block; block < run_end(run); block++)
		add_span(mapper->map, kind, bed_block(mapper->bed, block), BLOCK_BYTES);
}

static void map_extent(const struct mapper *mapper, struct extent extent)
{
	uint64_t page = volume_csum_block(&mapper->bed->fs->vol, extent.block);

	if (extent.unwritten)
		return;
	map_blocks(mapper, KIND_DATA, (struct run){ extent.block, extent.nblocks });
	add_span(mapper->map, KIND_CHECKSUMS,
		 bed_block(mapper->bed, page) + extent.block % CSUMS_PER_PAGE * sizeof(uint32_t),
		 sizeof(uint32_t));
}

static int map_node(void *ctx, const struct btree_visit *visit)
{
	for (unsigned i = 0; i < NODE_BLOCKS; i++)
		map_blocks(ctx, visit->level ? KIND_INNER_NODE : KIND_LEAF,
			   (struct run){ visit->pointer.blocks[i], 1 });
	for (unsigned slot = 0; !visit->level && slot < visit->node->nitems; slot++) {
		struct item item = node_item(visit->node, slot);

		if (item.key.type == ITEM_EXTENT)
			map_extent(ctx, extent_from_item(&item));
	}
	return 0;
}

struct block_map *bed_map(struct bed *bed)
{
	const struct volume *vol = &bed->fs->vol;
	struct mapper mapper = { bed, calloc(1, sizeof(*mapper.map)) };
	struct memdev *primary = container_of(volume_primary(vol), struct memdev, dev);
	uint64_t record = record_block(vol->record->generation, 0);

	ck_assert_ptr_nonnull(mapper.map);
	for (unsigned copy = 0; copy <= TAIL_COPY; copy++) {
		for (unsigned i = 0; i < bed->ndevs; i++)
			add_span(mapper.map, KIND_LABEL, bed_header(bed->mems[i], copy),
				 BLOCK_BYTES);
		add_span(mapper.map, KIND_RECORD, bed_header(primary, copy) + record * BLOCK_BYTES,
			 BLOCK_BYTES);
	}
	map_blocks(&mapper, KIND_SUMMARY,
		   (struct run){ TABLE_SUMMARIES + vol->record->summaries[0].slot - 1, 1 });
	for (uint64_t group = 0; group < vol->ngroups; group++) {
		uint32_t slot = bed->fs->space.summary[group].bitmap.slot;

		if (slot)
			map_blocks(
				&mapper, KIND_BITMAP,
				(struct run){ volume_table(vol, group) + (slot - 1) * BITMAP_BLOCKS,
					      BITMAP_BLOCKS });
	}
	expect_ok(btree_walk(&bed->fs->tree, map_node, &mapper));
	return mapper.map;
}
