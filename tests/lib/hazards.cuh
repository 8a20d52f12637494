/* Tickets, the cache and racing writes, on seeded schedules. A part of test_queue.cu.
 * test_mutants.py shows that these fail when the rule that they are for is broken. */
#include "tests/lib/rounds.cuh"

START_TEST(every_thread_may_hold_tickets_on_a_short_queue)
{
	const uint32_t depths[] = { 4, 4, 2, 64 };
	const uint32_t nmembers = _i / 4;
	Rig rig({ depths[_i % 4], 1, nmembers, nmembers == 2, 0 }, _i);
	Jobs jobs;

	set_schedule(_i % 2 * 30, 2);
	if (_i % 3 == 1)
		rig.add_cache(1);
	jobs.add_ragged(384, rig.contents.size(), _i);
	jobs.check(rig.run(jobs, BY_TICKETS), rig.contents);
	rig.expect_all_returned();
}
END_TEST

/* Nobody waits here, so nobody else would ring for a warp that lost the tail's lock. */
START_TEST(a_ticket_has_been_rung_for_when_its_kernel_ends)
{
	Rig rig({ 1024, 1, 0, false, 0 }, _i);
	uint8_t *out = device_bytes(4 * BLOCK);

	set_schedule(0);
	for (uint32_t round = 1; round <= 120; round++) {
		leak_tickets<<<4, 1>>>(rig.view(), out);
		CUDA_OK(cudaDeviceSynchronize());
		ck_assert_uint_eq(*rig.queues->sq_doorbell, 4 * round);
	}
}
END_TEST

START_TEST(warps_that_stay_together_read_from_many_members)
{
	Rig rig({ _i % 2 ? 2U : 32U, 2, 3, _i % 3 == 0, 0 }, _i);
	const How how = How(BY_WARP + _i / 2);
	uint64_t seed = _i;
	Jobs jobs;

	set_schedule(25);
	jobs.add_ragged(how == BY_GATHER ? 512 : 4, rig.contents.size(), _i);
	for (int i = 0; i < 8; i++)
		jobs.add(unit_random(&seed) % rig.contents.size(), 40 * BLOCK, 4, i % 2);
	jobs.check(rig.run(jobs, how), rig.contents);
	rig.expect_all_returned();
}
END_TEST

/* One wrong bit, in each lane's part of a row in turn, must show in a warp's shared checksum. */
START_TEST(a_warp_finds_a_flipped_bit_anywhere_and_caches_nothing_of_it)
{
	Rig rig({ 16, 1, 1, false, 0 }, 1);
	uint8_t *block = rig.block_on_disk(rig.extents[0].block);
	Jobs jobs;

	if (_i)
		rig.add_cache(1);
	jobs.add(rig.extents[0].file_block * BLOCK + 7, 1000);
	for (size_t at = 0; at < BLOCK; at += 113) {
		block[at] ^= 1 << at % 8;
		rig.run(jobs, at % 2 ? BY_WARP : BY_BLOCK);
		ck_assert_int_eq(jobs.list[0].result, -EIO);
		block[at] ^= 1 << at % 8;
	}
	jobs.check(rig.run(jobs, BY_WARP), rig.contents);
	rig.expect_all_returned();
}
END_TEST

/* Hundreds of threads want twelve blocks, so every line is in use, and soon taken again. */
START_TEST(a_full_cache_fetches_a_block_once_at_a_time)
{
	Rig rig({ _i % 2 ? 4U : 64U, 2, 1, false, 0 }, _i);
	const Jobs blocks = rig.one_byte_of_each_block(12);
	uint64_t seed = _i;
	Jobs jobs;

	set_schedule(40);
	rig.add_cache(1);
	for (int i = 0; i < 768; i++)
		jobs.add(blocks.list[unit_random(&seed) % 12].off + unit_random(&seed) % BLOCK, 64);
	jobs.check(rig.run(jobs, _i % 4 == 3 ? BY_GATHER : BY_THREAD), rig.contents);
	ck_assert_uint_eq(rig.nrepeated, 0);
	ck_assert_uint_gt(rig.count(GNV_CACHE_MISSES), 12);
	ck_assert_uint_gt(rig.count(GNV_CACHE_HITS), 0);
	rig.expect_all_returned();
}
END_TEST

/* Warps of one thread each miss on the same block at nearly the same moment. */
START_TEST(warps_that_miss_together_fetch_once)
{
	Rig rig({ 64, 1, 1, false, 0 }, _i);
	Jobs jobs;

	set_schedule(0, 16);
	rig.add_cache(Rig::FILE_BLOCKS / GNV_CACHE_WAYS);
	for (const Job &block : rig.one_byte_of_each_block(64).list)
		for (int i = 0; i < 16; i++)
			jobs.add(block.off + i, 1);
	uint8_t *out = device_bytes(jobs.out_bytes);

	run_calls(jobs, rig.view(), out, BY_GATHER, false, 1);
	jobs.check(out, rig.contents);
	ck_assert_uint_eq(rig.nrequests, 64);
}
END_TEST

/* Only the warp whose fetch failed gets the error. With _i, that fetch is lost instead. */
START_TEST(a_failed_fetch_wakes_those_that_wait_for_its_block)
{
	Rig rig({ 16, 1, 1, false, 0 }, 2);
	Jobs jobs;

	set_schedule(0);
	rig.add_cache(4);
	for (int i = 0; i < 256; i++)
		jobs.add(rig.extents[0].file_block * BLOCK + i, 1);
	(_i ? rig.drop_request : rig.fail_request) = 1;
	rig.run(jobs, BY_GATHER);
	ck_assert_int_eq(count_results(jobs, _i ? -ETIMEDOUT : -EIO), _i ? 256 : 32);
	ck_assert_int_eq(count_results(jobs, 1), _i ? 0 : 256 - 32);
	ck_assert_uint_eq(rig.nrequests, _i ? 1 : 2);
}
END_TEST

START_TEST(racing_writes_leave_each_block_with_its_own_checksum)
{
	Rig rig({ _i % 2 ? 4U : 64U, 2, 1U + _i % 3, false, 0 }, _i);
	/* The longest; and on odd seeds, one whose locks lie in two words. */
	const auto worth = [&](const gnv_extent &e) {
		return e.nblocks + (_i % 2 && e.file_block % 32 + e.nblocks > 32 ? 100 : 0);
	};
	const gnv_extent extent = *std::max_element(
		rig.extents.begin(), rig.extents.end(),
		[&](const gnv_extent &a, const gnv_extent &b) { return worth(a) < worth(b); });
	uint64_t seed = _i;
	Jobs jobs;

	set_schedule(30);
	rig.fail_every = _i < 8 ? 0 : 23;
	rig.make_writable();
	for (uint64_t i = 0; i < 64; i++) {
		uint64_t first = i % extent.nblocks;

		jobs.add((extent.file_block + first) * BLOCK,
			 (1 + unit_random(&seed) % (extent.nblocks - first)) * BLOCK, 4, i % 2);
	}
	uint8_t *src = rig.make_region(jobs.out_bytes);

	CUDA_OK(cudaMemcpy(src, pattern(jobs.out_bytes, 99).data(), jobs.out_bytes,
			   cudaMemcpyDefault));
	run_calls(jobs, rig.view(), src, _i % 4 == 3 ? BY_WARP : BY_THREAD, true, 32);
	ck_assert_uint_eq(rig.state->error, 0);
	for (uint64_t block = 0; block < Rig::FILE_BLOCKS; block++) {
		uint64_t into = block - extent.file_block;

		ck_assert(!(rig.file->writes->locked[block / 32] >> block % 32 & 1));
		ck_assert_int_eq(rig.file->writes->written[block / 32] >> block % 32 & 1,
				 into < extent.nblocks);
		if (into < extent.nblocks)
			ck_assert_uint_eq(crc32c(rig.block_on_disk(extent.block + into), BLOCK),
					  rig.file->writes->crcs[block]);
	}
	rig.expect_all_returned();
}
END_TEST

/* The last of the 32 rounds needs a flush of its own. Most can count on a later round's SQEs. */
START_TEST(a_round_waits_for_a_flush_where_one_is_needed_and_shares_it)
{
	Rig rig({ 64, 1, 1, _i > 0, 0 }, _i);
	Jobs jobs = rig.one_byte_of_each_block(256);
	uint8_t *out = device_bytes(jobs.out_bytes);

	set_schedule(0, 4);
	run_calls(jobs, rig.view(), out, BY_GATHER, false, 8);
	jobs.check(out, rig.contents);
	ck_assert_uint_ge(rig.nrequests, _i ? 256 + 1 : 256);
	ck_assert_uint_le(rig.nrequests, _i ? 256 + 24 : 256);
}
END_TEST

/* The only read's flush fails, which is still a fetch; or with _i it is lost, and keeps its slot.
 */
START_TEST(a_flush_may_fail_but_not_vanish)
{
	Rig rig({ 8, 1, 1, true, 0 }, 1);
	Jobs jobs = rig.one_byte_of_each_block(1);

	(_i ? rig.drop_request : rig.fail_request) = 2;
	const uint8_t *out = rig.run(jobs, BY_GATHER);

	ck_assert_int_eq(jobs.list[0].result, _i ? -ETIMEDOUT : 1);
	ck_assert_uint_eq(rig.queues->nfree, 7 - _i);
	if (!_i)
		jobs.check(out, rig.contents);
}
END_TEST

/* Of two warps' reads, the second completes only once the first's flush has been fetched. Its CQE
 * lets the first warp deliver, but that flush is lost. */
START_TEST(a_flush_is_sent_on_a_busy_queue_and_keeps_its_slot)
{
	Rig rig({ 8, 1, 1, true, 0 }, _i);
	Jobs jobs = rig.one_byte_of_each_block(2);
	simt_options options = simt_get_options();

	options.hook = [](void *arg) {
		Rig *busy = (Rig *)arg;

		if (busy->held.size() > (busy->nrequests < 3 ? 1U : 0U))
			busy->complete(0);
		soft_step(busy->ctl);
	};
	simt_set_options(&options);
	rig.drop_request = 3;
	run_calls(jobs, rig.view(), device_bytes(jobs.out_bytes), BY_GATHER, false, 1);
	ck_assert(count_results(jobs, 1) == 1 && count_results(jobs, -ETIMEDOUT) == 1);
	ck_assert_uint_eq(rig.count(GNV_BYTES_STAGED), 2);
	ck_assert_uint_eq(rig.queues->nfree, 6);
}
END_TEST

/* With and without a cache and a flush, on the shortest queues. */
START_TEST(retries_neither_deadlock_nor_lose_a_byte)
{
	const How how = How(_i % NHOWS);
	const int round = _i / NHOWS;
	Rig rig({ round % 2 ? 2U : 8U, 1, 2, round == 2, 0 }, _i);
	Jobs jobs;

	set_schedule(20);
	rig.fail_every = 23;
	if (round % 3 == 0)
		rig.add_cache(1);
	jobs.add_ragged(how == BY_WARP || how == BY_BLOCK ? 2 : 250, rig.contents.size(), _i);
	for (int i = 0; i < 2; i++)
		jobs.add(i * 100 * BLOCK, 100 * BLOCK, 4, i);
	jobs.check(rig.run(jobs, how), rig.contents);
	ck_assert_uint_gt(rig.nrequests, 2 * rig.fail_every);
	ck_assert(!rig.state->error && !rig.count(GNV_ERRORS));
	rig.expect_all_returned();
}
END_TEST

START_TEST(waits_for_slots_and_for_buffers_are_counted)
{
	Rig rig({ _i ? 8U : 256U, 1, 0, false, 0 }, 3);
	Jobs jobs;

	set_schedule(0);
	for (size_t i = 0; i < 128; i++)
		jobs.add(4 * i * BLOCK, _i ? 3 * BLOCK : 1, BLOCK, 1);
	jobs.check(rig.run(jobs, false), rig.contents);
	ck_assert_int_eq(rig.count(GNV_SLOT_WAITS) > 0, _i);
	ck_assert_int_eq(rig.count(GNV_BANK_WAITS) > 0, _i);
	const auto &latency = rig.state->ports->counters.latency;

	ck_assert_uint_eq(std::accumulate(std::begin(latency), std::end(latency), 0ULL),
			  rig.count(GNV_COMMANDS));
}
END_TEST

/* Or only the one that GNV_TEST_ONLY names. */
static void add_hazard_tests(TCase *tests)
{
	const std::pair<const TTest *, int> all[] = {
		{ every_thread_may_hold_tickets_on_a_short_queue, 12 },
		{ a_ticket_has_been_rung_for_when_its_kernel_ends, 2 },
		{ warps_that_stay_together_read_from_many_members, 6 },
		{ a_warp_finds_a_flipped_bit_anywhere_and_caches_nothing_of_it, 2 },
		{ a_full_cache_fetches_a_block_once_at_a_time, 8 },
		{ warps_that_miss_together_fetch_once, 4 },
		{ a_failed_fetch_wakes_those_that_wait_for_its_block, 2 },
		{ racing_writes_leave_each_block_with_its_own_checksum, 12 },
		{ a_round_waits_for_a_flush_where_one_is_needed_and_shares_it, 3 },
		{ a_flush_may_fail_but_not_vanish, 2 },
		{ a_flush_is_sent_on_a_busy_queue_and_keeps_its_slot, 2 },
		{ retries_neither_deadlock_nor_lose_a_byte, 4 * NHOWS },
		{ waits_for_slots_and_for_buffers_are_counted, 2 },
		{ a_warp_submits_to_every_member_before_it_waits, 3 },
		{ warps_that_want_several_queues_do_not_deadlock, 12 },
		{ a_slow_member_does_not_time_out_those_in_line_for_another, 4 },
		{ a_timeout_on_one_queue_loses_no_slot_of_another, 2 },
		{ long_reads_wait_for_a_buffer, 12 },
		{ tickets_leave_buffers_for_reads_that_wait, 4 },
		{ blocks_at_a_stride_use_every_queue, 1 },
		{ a_shared_range_takes_the_longest_commands, 6 },
	};

	for (const auto &[test, nseeds] : all)
		if (setting("GNV_TEST_ONLY", test->name) == test->name)
			tcase_add_loop_test(tests, test, 0, nseeds);
}
