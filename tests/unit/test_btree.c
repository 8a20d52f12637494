/* The tree, against an array, with arbitrary items in it. */
#include <stdlib.h>
#include <string.h>

#include "fs/core/open.h"
#include "tests/unit/fs_bed.h"

const char unit_name[] = "btree";

#define NKEYS 6000

struct model {
	struct bed *bed;
	struct btree *tree;
	uint64_t rng;
	size_t max_value_bytes;
	struct {
		uint32_t salt; /* 0 if the key is absent */
		uint16_t len_bytes;
	} items[NKEYS];
};

static struct key key_for(unsigned index)
{
	return (struct key){ index / 100, index / 20 % 5, index % 20 * (UINT64_MAX / 19) };
}

static void attach(struct model *model)
{
	struct bed *bed = model->bed;

	expect_ok(fs_assemble(bed->devs, bed->ndevs, &bed->options, &bed->fs, NULL));
	expect_ok(fs_prepare_writes(bed->fs, NULL));
	model->tree = &bed->fs->tree;
	model->tree->check = NULL;
}

static void commit(struct model *model)
{
	expect_ok(fs_sync(model->bed->fs));
}

static void reopen(struct model *model)
{
	commit(model);
	fs_free(model->bed->fs);
	attach(model);
}

static struct model *create_model(uint64_t seed, size_t max_value_bytes)
{
	struct model *model = calloc(1, sizeof(*model));

	ck_assert_ptr_nonnull(model);
	model->bed = bed_simple(256 * MIB);
	model->bed->options.no_discard = true;
	model->rng = seed;
	model->max_value_bytes = max_value_bytes;
	bed_close(model->bed);
	attach(model);
	expect_ok(btree_delete(model->tree, (struct key){ FS_ROOT_INO, ITEM_INODE, 0 }));
	return model;
}

static void destroy_model(struct model *model)
{
	bed_destroy(model->bed);
	free(model);
}

static void put(struct model *model, unsigned index)
{
	size_t len_bytes = unit_random(&model->rng) % (model->max_value_bytes + 1);
	char value[MAX_VALUE_BYTES];

	if (unit_random(&model->rng) % 4 == 0)
		len_bytes = model->max_value_bytes;
	model->items[index].salt = unit_random(&model->rng) % 100000 + 1;
	model->items[index].len_bytes = len_bytes;
	unit_pattern(value, len_bytes, 0, model->items[index].salt);
	expect_ok(btree_put(model->tree, key_for(index), value, len_bytes));
}

static void remove_key(struct model *model, unsigned index)
{
	expect_eq(btree_delete(model->tree, key_for(index)),
		  model->items[index].salt ? 0 : -ENOENT);
	model->items[index].salt = 0;
}

static void check_key(struct model *model, unsigned index)
{
	char value[MAX_VALUE_BYTES];
	struct key key = key_for(index);
	struct item item;

	expect_eq(btree_find(model->tree, key, &item), model->items[index].salt ? 0 : -ENOENT);
	while (index < NKEYS && !model->items[index].salt)
		index++;
	expect_eq(btree_seek(model->tree, key, &item), index < NKEYS ? 0 : -ENOENT);
	if (index == NKEYS)
		return;
	expect_ok(key_compare(item.key, key_for(index)));
	expect_eq(item.len_bytes, model->items[index].len_bytes);
	unit_pattern(value, item.len_bytes, 0, model->items[index].salt);
	expect_ok(memcmp(item.value, value, item.len_bytes));
}

static int count_node(void *ctx, const struct btree_visit *visit)
{
	++*(uint64_t *)ctx;
	return visit->node ? 0 : -EIO;
}

/* Returns the number of nodes. */
static uint64_t check_all(struct model *model)
{
	uint64_t nnodes = 0;

	reopen(model);
	for (unsigned index = 0; index < NKEYS; index++)
		check_key(model, index);
	expect_ok(btree_walk(model->tree, count_node, &nnodes));
	expect_eq(model->tree->space->meta->nused, nnodes * NODE_BLOCKS);
	return nnodes;
}

static void churn(struct model *model, unsigned nsteps, unsigned put_percent)
{
	for (unsigned step = 0; step < nsteps; step++) {
		unsigned index = unit_random(&model->rng) % NKEYS;

		if (unit_random(&model->rng) % 100 < put_percent)
			put(model, index);
		else
			remove_key(model, index);
		check_key(model, unit_random(&model->rng) % NKEYS);
		if (unit_random(&model->rng) % 300 == 0)
			commit(model);
	}
}

START_TEST(random_changes_agree_with_a_model)
{
	static const size_t max_value_bytes[] = { 0, 100, 1500, MAX_VALUE_BYTES };
	struct model *model = create_model(_i, max_value_bytes[_i]);

	churn(model, 10000, 85);
	check_all(model);
	if (model->max_value_bytes >= 1500)
		ck_assert_uint_eq(model->tree->root_level, 2);
	churn(model, 18000, 3);
	check_all(model);
	churn(model, 4000, 50);
	for (unsigned i = 0; i < NKEYS; i++)
		remove_key(model, _i % 2 ? i : NKEYS - 1 - i);
	ck_assert_uint_eq(check_all(model), 1);
	destroy_model(model);
}
END_TEST

START_TEST(appending_fills_leaves_and_thinning_merges_them)
{
	struct model *model = create_model(1, 200);
	uint64_t total_bytes = 0, nnodes;

	for (unsigned i = 0; i < NKEYS; i++) {
		put(model, i);
		total_bytes += sizeof(struct disk_item) + model->items[i].len_bytes;
	}
	nnodes = check_all(model);
	ck_assert_uint_le(nnodes, total_bytes / NODE_CAPACITY + 3);
	for (unsigned i = 0; i < NKEYS; i++)
		if (i % 16)
			remove_key(model, i);
	ck_assert_uint_le(check_all(model), nnodes / 3);
	destroy_model(model);
}
END_TEST

START_TEST(a_frozen_generation_ignores_later_changes)
{
	struct model *model = create_model(2, 300);
	struct model *frozen = malloc(sizeof(*frozen));
	struct fs *fs = model->bed->fs;
	struct io_batch batch;

	ck_assert_ptr_nonnull(frozen);
	churn(model, 3000, 90);
	put(model, 0);
	*frozen = *model;
	io_init(&batch, &fs->vol);
	memcpy(fs->next_record, fs->vol.record, record_bytes(fs->vol.record));
	btree_freeze(model->tree, fs->next_record, &batch);
	expect_ok(space_freeze(&fs->space, fs->next_record, &batch));
	for (unsigned i = 0; i < NKEYS; i++) {
		(i % 3 ? remove_key : put)(model, i);
		check_key(model, i);
	}
	expect_ok(io_run(&batch));
	expect_ok(record_store(&fs->vol, fs->next_record));
	fs_free(fs);
	attach(frozen);
	check_all(frozen);
	free(model);
	destroy_model(frozen);
}
END_TEST

START_TEST(the_cache_keeps_to_its_budget)
{
	struct model *model = create_model(3, MAX_VALUE_BYTES);
	const struct budget *budget;

	churn(model, 6000, 100);
	ck_assert_uint_gt(check_all(model) * NODE_BYTES, 2 * FS_MIN_CACHE_BYTES);
	budget = &model->tree->vol->budget;
	ck_assert_uint_le(budget->used_bytes, budget->limit_bytes + 4 * NODE_BYTES);
	destroy_model(model);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, random_changes_agree_with_a_model, 0, 4);
	tcase_add_test(tests, appending_fills_leaves_and_thinning_merges_them);
	tcase_add_test(tests, a_frozen_generation_ignores_later_changes);
	tcase_add_test(tests, the_cache_keeps_to_its_budget);
}
