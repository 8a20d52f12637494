/* The cache of checksums: reading in advance, and borrowing memory. */
#include "tests/unit/fs_bed.h"

const char unit_name[] = "fs_csums";

#define INO 7
#define AHEAD_PAGES 32
#define NFILES 40000 /* whose tree is larger than the cache */

static uint64_t block_of(uint64_t page)
{
	return page * CSUMS_PER_PAGE + 5;
}

static void store(struct bed *bed, uint64_t block, uint32_t crc)
{
	expect_ok(csum_store(&bed->fs->csums, INO, &(struct lease_extent){ 0, block, 1 }, &crc));
}

static int64_t load(struct bed *bed, uint64_t block)
{
	uint32_t crc;
	int err = csum_load(&bed->fs->csums, INO, &(struct lease_extent){ 0, block, 1 }, &crc);

	return err ? err : (int64_t)crc;
}

static void write_and_forget(struct bed *bed)
{
	expect_ok(csum_write_back(&bed->fs->csums));
	csum_evict(&bed->fs->csums, (struct run){ 0, bed->fs->vol.end_block });
}

static struct bed *reopen(struct bed *bed)
{
	bed_remount(bed);
	bed_settle(bed);
	return bed;
}

/* None of the pages is cached, and each has its number in an entry. */
static struct bed *make_cold(uint64_t npages)
{
	struct bed *bed = bed_simple(4 * GIB);

	for (uint64_t page = 0; page < npages; page++)
		store(bed, block_of(page), (uint32_t)page);
	write_and_forget(bed);
	return reopen(bed);
}

static uint64_t take_nreads(struct bed *bed)
{
	return atomic_exchange(&bed->mems[0]->nrequests[BLOCK_READ], 0);
}

/* Its read is under way until the queue is polled. */
static struct block_queue *prefetch(struct bed *bed, uint64_t page)
{
	struct run run = { block_of(page), 1 };
	struct block_queue *queue;

	expect_ok(block_queue_create(&queue));
	csum_prefetch(&bed->fs->csums, queue, run);
	expect(csum_is_coming(&bed->fs->csums, queue, run));
	return queue;
}

START_TEST(a_prefetch_brings_the_pages_on_both_sides_in_one_read)
{
	struct bed *bed = make_cold(AHEAD_PAGES);
	struct run run = { block_of(20), 1 };
	struct block_queue *queue, *other;

	take_nreads(bed);
	queue = prefetch(bed, 20);
	expect_ok(block_queue_create(&other));
	csum_prefetch(&bed->fs->csums, other, run);
	expect(!csum_is_coming(&bed->fs->csums, other, run)); /* it would wait for ever */
	expect_eq(block_queue_poll(queue, false), 1);
	expect(!csum_is_coming(&bed->fs->csums, queue, run));
	for (uint64_t page = 0; page < AHEAD_PAGES; page++)
		expect_eq(load(bed, block_of(page)), page);
	expect_eq(take_nreads(bed), 1);
	block_queue_destroy(queue);
	block_queue_destroy(other);
	bed_finish(bed);
}
END_TEST

START_TEST(a_late_prefetch_keeps_nobody_waiting_and_brings_back_nothing_stale)
{
	struct bed *bed = make_cold(AHEAD_PAGES);
	struct block_queue *queue = prefetch(bed, 20);

	expect_eq(load(bed, block_of(19)), 19);
	store(bed, block_of(20), 1234);
	if (_i)
		write_and_forget(bed);
	block_queue_destroy(queue);
	for (uint64_t page = 0; page < AHEAD_PAGES; page++)
		expect_eq(load(bed, block_of(page)), page == 20 ? 1234 : page);
	bed_finish(bed);
}
END_TEST

START_TEST(a_failed_prefetch_costs_only_the_unreadable_page)
{
	struct bed *bed = make_cold(AHEAD_PAGES);

	bed->mems[0]->unreadable = bed_block(bed, volume_csum_block(&bed->fs->vol, block_of(3)));
	block_queue_destroy(prefetch(bed, 20));
	for (uint64_t page = 0; page < AHEAD_PAGES; page++)
		expect_eq(load(bed, block_of(page)), page == 3 ? -EIO : (int64_t)page);
	bed->mems[0]->unreadable = NULL;
	bed_finish(bed);
}
END_TEST

START_TEST(the_cache_borrows_idle_memory_and_repays_it_before_the_tree_yields)
{
	const uint64_t npages = FS_MIN_CACHE_BYTES / BLOCK_BYTES / 2;
	struct bed *bed = make_cold(npages);
	struct budget *budget = &bed->fs->vol.budget;
	struct csums *csums = &bed->fs->csums;

	ck_assert_uint_gt(npages, csums->own_pages);
	for (int pass = 0; pass < 2; pass++) {
		take_nreads(bed);
		for (uint64_t page = 0; page < npages; page++)
			expect_eq(load(bed, block_of(page * 37 % npages)), page * 37 % npages);
		ck_assert_uint_le(take_nreads(bed), pass ? 0 : npages / 16);
	}
	store(bed, block_of(100), 1234);
	for (uint64_t i = 0; i < NFILES; i++)
		bed_make(bed, FS_ROOT_INO, bed_name(i), S_IFREG);
	ck_assert_uint_le(csums->npages, csums->own_pages);
	ck_assert_uint_le(budget->used_bytes, budget->limit_bytes + MIB / 4);
	for (uint64_t page = 0; page < npages; page++)
		expect_eq(load(bed, block_of(page)), page == 100 ? 1234 : page);
	bed_finish(bed);
}
END_TEST

static struct bed *make_cold_with_files(uint64_t npages)
{
	struct bed *bed = make_cold(npages);

	for (uint64_t i = 0; i < NFILES; i++)
		bed_make(bed, FS_ROOT_INO, bed_name(i), S_IFREG);
	return reopen(bed);
}

/* Gives the requests that it took. The tree is looked at meanwhile, as it is by any read. */
static uint64_t load_at_random(struct bed *bed, uint64_t npages, int count)
{
	static uint64_t state = 1;

	take_nreads(bed);
	for (int i = 0; i < count; i++) {
		uint64_t page = unit_random(&state) % npages;

		expect_eq(load(bed, block_of(page)), page);
		bed_stat(bed, FS_ROOT_INO);
	}
	return take_nreads(bed);
}

START_TEST(a_tree_that_has_fallen_idle_lends_its_memory_again)
{
	const uint64_t npages = FS_MIN_CACHE_BYTES / BLOCK_BYTES / 2;
	struct bed *bed = make_cold_with_files(npages);
	struct csums *csums = &bed->fs->csums;

	for (int pass = 0; pass < 2; pass++) {
		for (uint64_t i = 0; i < NFILES; i++) {
			bed_stat(bed, bed_find(bed, FS_ROOT_INO, bed_name(i)));
			if (i % 10 == 0)
				load_at_random(bed, npages, 1);
		}
		ck_assert_uint_le(csums->npages, csums->own_pages);
		load_at_random(bed, npages, 10000);
		expect_eq(load_at_random(bed, npages, 1000), 0);
		ck_assert_uint_le(bed->fs->vol.budget.used_bytes, FS_MIN_CACHE_BYTES);
	}
	bed_finish(bed);
}
END_TEST

START_TEST(scattered_stores_do_not_keep_the_cache_from_repaying)
{
	const uint64_t npages = FS_MIN_CACHE_BYTES / BLOCK_BYTES / 8 * 5;
	struct bed *bed = make_cold_with_files(npages);
	struct csums *csums = &bed->fs->csums;
	uint64_t nstores = 0;

	load_at_random(bed, npages, 5000);
	for (uint64_t page = 0; page < npages; page += 16)
		store(bed, block_of(page) + 1, 1234);
	for (uint64_t i = 0; i < NFILES; i++) {
		bed_stat(bed, bed_find(bed, FS_ROOT_INO, bed_name(i)));
		if (i % 1000 == 0)
			store(bed, block_of(nstores++ * 16 % npages) + 2, 5678);
	}
	ck_assert_uint_le(csums->npages, csums->own_pages);
	for (uint64_t page = 0; page < npages; page += 16)
		expect_eq(load(bed, block_of(page) + 1), 1234);
	bed_finish(bed);
}
END_TEST

START_TEST(a_full_cache_reads_ahead_of_streams_but_not_of_random_misses)
{
	const uint64_t npages = 1000;
	struct bed *bed = make_cold(npages);
	struct csums *csums = &bed->fs->csums;
	uint64_t nreads, nrequests;

	load_at_random(bed, npages, 5000);
	nreads = csums->nreads;
	nrequests = load_at_random(bed, npages, 5000);
	ck_assert_uint_le(nrequests, (csums->nreads - nreads) * 21 / 20);
	for (int pass = 0; pass < 2; pass++) { /* the first clears the random pages away */
		nreads = csums->nreads;
		for (uint64_t i = 0; i < npages; i++)
			load(bed, block_of(i / 2 + i % 2 * npages / 2));
	}
	ck_assert_uint_le(csums->nreads - nreads, npages / 16);
	bed_finish(bed);
}
END_TEST

START_TEST(a_table_larger_than_the_cache_is_read_right_in_bounded_memory)
{
	const uint64_t npages = 1000;
	struct bed *bed = make_cold(npages);
	struct csums *csums = &bed->fs->csums;
	struct block_queue *queue;
	uint64_t state = 1;

	expect_ok(block_queue_create(&queue));
	for (int i = 0; i < 20000; i++) {
		uint64_t page = unit_random(&state) % npages, choice = unit_random(&state) % 100;

		if (choice < 60)
			csum_prefetch(csums, queue, (struct run){ block_of(page), 1500 });
		else if (choice < 95)
			expect_eq(load(bed, block_of(page)), page);
		else if (choice < 99)
			store(bed, block_of(page) + 1, (uint32_t)i);
		else
			block_queue_poll(queue, false);
		expect(csums->npages <= 3 * csums->own_pages);
	}
	block_queue_destroy(queue);
	expect_eq(csums->nprefetching, 0);
	bed_finish(bed);
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, a_prefetch_brings_the_pages_on_both_sides_in_one_read);
	tcase_add_loop_test(
		tests, a_late_prefetch_keeps_nobody_waiting_and_brings_back_nothing_stale, 0, 2);
	tcase_add_test(tests, a_failed_prefetch_costs_only_the_unreadable_page);
	tcase_add_test(tests, the_cache_borrows_idle_memory_and_repays_it_before_the_tree_yields);
	tcase_add_test(tests, a_tree_that_has_fallen_idle_lends_its_memory_again);
	tcase_add_test(tests, scattered_stores_do_not_keep_the_cache_from_repaying);
	tcase_add_test(tests, a_full_cache_reads_ahead_of_streams_but_not_of_random_misses);
	tcase_add_test(tests, a_table_larger_than_the_cache_is_read_right_in_bounded_memory);
}
