/* Rounds that span queues, and waits for buffers, on seeded schedules. A part of test_queue.cu. */
#ifndef TESTS_LIB_ROUNDS_CUH
#define TESTS_LIB_ROUNDS_CUH

#include "tests/lib/rig.cuh"

/* Where the file has a block that is on `member`, or with -1 on any. */
static std::vector<uint64_t> offsets_on(const Rig &rig, int member)
{
	std::vector<uint64_t> offsets;

	for (const gnv_extent &extent : rig.extents)
		for (uint64_t i = 0; i < extent.nblocks; i++)
			if (member < 0 ||
			    ((extent.block + i) >> Rig::STRIPE_SHIFT) % rig.shape.nmembers ==
				    (unsigned)member)
				offsets.push_back((extent.file_block + i) * BLOCK);
	return offsets;
}

/* The disks answer nothing until they hold all 32 commands. */
START_TEST(a_warp_submits_to_every_member_before_it_waits)
{
	const bool writes = _i / 2;
	Rig rig({ 64, 2, 16, false, 0 }, _i);
	const std::vector<uint64_t> offsets = offsets_on(rig, -1);
	simt_options options = simt_get_options();
	Jobs jobs;

	options.divergence = 0;
	options.hook = [](void *arg) {
		Rig *all = (Rig *)arg;

		all->nrequests < 32 ? (void)soft_step(all->ctl) : all->step();
	};
	simt_set_options(&options);
	for (size_t i = 0; i < 32; i++)
		jobs.add(offsets[5 * i], BLOCK, BLOCK, 1);
	if (writes)
		rig.make_writable();
	uint8_t *buf = device_bytes(jobs.out_bytes);

	if (_i == 1)
		jobs.list.resize(128); /* the other warps read nothing */
	run_calls(jobs, rig.view(), buf, _i ? BY_THREAD : BY_GATHER, writes, _i == 1 ? 128 : 32);
	ck_assert_int_eq(count_results(jobs, BLOCK), 32);
	if (!writes)
		jobs.check(buf, rig.contents);
	ck_assert_uint_gt(rig.count(GNV_DOORBELLS), 8);
	rig.expect_all_returned();
}
END_TEST

/* Every warp wants more of every queue than there is. */
START_TEST(warps_that_want_several_queues_do_not_deadlock)
{
	const How how = _i % 2 ? BY_THREAD : BY_GATHER;
	Rig rig({ _i / 2 % 2 ? 2U : 4U, 1, 2U + _i % 3, _i % 5 == 4, 0 }, _i);
	Jobs jobs = rig.one_byte_of_each_block(256);

	set_schedule(_i % 3 * 20);
	jobs.check(rig.run(jobs, how), rig.contents);
	rig.expect_all_returned();
}
END_TEST

/* Member 1 takes 10 ms for each command. Warps that wait for it hold member 0's slots for
 * longer than the timeout, while member 0 has nothing to complete. */
START_TEST(a_slow_member_does_not_time_out_those_in_line_for_another)
{
	static uint64_t next_ns;
	Rig rig({ 32, 1, 2, false, 0 }, _i);
	const std::vector<uint64_t> on[] = { offsets_on(rig, 0), offsets_on(rig, 1) };
	simt_options options = simt_get_options();
	Jobs jobs;

	options.divergence = 0;
	options.hook = [](void *arg) {
		Rig *slow = (Rig *)arg;

		for (size_t at = slow->held.size(); at--;) {
			const bool is_slow = slow->held[at]->dev == &slow->disks[1].dev;

			if (is_slow && simt_now_ns() < next_ns)
				continue;
			next_ns = is_slow ? simt_now_ns() + 10 * NS_PER_MS : next_ns;
			slow->complete(at);
		}
		soft_step(slow->ctl);
	};
	simt_set_options(&options);
	for (uint32_t i = 0; i < rig.nall_queues(); i++)
		rig.state->ports[i].timeout_ns = 48 * NS_PER_MS;
	for (size_t i = 0; i < 256; i++)
		jobs.add(on[i / 32 % 2 && i % 2][i / 2], 1);
	jobs.check(rig.run(jobs, BY_GATHER), rig.contents);
	rig.expect_all_returned();
}
END_TEST

/* A command is lost on one member. What its warp held on the others comes back. */
START_TEST(a_timeout_on_one_queue_loses_no_slot_of_another)
{
	Rig rig({ 64, 1, 4, false, 0 }, _i);
	Jobs jobs = rig.one_byte_of_each_block(32);
	uint32_t nfailed = 0;

	set_schedule(0);
	rig.drop_request = 7;
	rig.run(jobs, BY_GATHER);
	ck_assert(count_results(jobs, -ETIMEDOUT) == 1 && count_results(jobs, 1) == 31);
	for (const gnv_queue *q = rig.queues; q < rig.queues + rig.nall_queues(); q++) {
		ck_assert_uint_eq(q->nfree, q->depth - 1 - q->failed);
		nfailed += q->failed;
	}
	ck_assert_uint_eq(nfailed, 1);
}
END_TEST

/* There are three buffers, and each read fills one. */
START_TEST(long_reads_wait_for_a_buffer)
{
	Rig rig({ _i % 2 ? 4U : 64U, 1, 0, false, 0 }, _i);
	const uint32_t nblocks = rig.queues->buffer_blocks;
	Jobs jobs;

	set_schedule(_i % 3 * 20);
	for (size_t i = 0; i < 128; i++)
		jobs.add(3 * i * BLOCK, nblocks * BLOCK, BLOCK, 1);
	uint8_t *out = device_bytes(jobs.out_bytes);

	run_calls(jobs, rig.view(), out, BY_GATHER, false, 8 << _i % 3);
	jobs.check(out, rig.contents);
	ck_assert_uint_eq(rig.count(GNV_COMMANDS), 128);
	rig.expect_all_returned();
}
END_TEST

/* Each thread starts tickets that would fill a buffer each, and then makes a read that needs one.
 */
START_TEST(tickets_leave_buffers_for_reads_that_wait)
{
	Rig rig({ 64, 1, 0, false, 0 }, _i);
	Jobs jobs;

	set_schedule(_i % 2 * 30);
	for (size_t i = 0; i < 8; i++)
		jobs.add(40 * i * BLOCK, (NTICKETS + 1) * rig.queues->buffer_blocks * BLOCK, BLOCK,
			 1);
	jobs.check(rig.run(jobs, BY_TICKETS), rig.contents);
	rig.expect_all_returned();
}
END_TEST

/* Only every fourth block reads, as when blocks take tiles of a striped file. */
START_TEST(blocks_at_a_stride_use_every_queue)
{
	Rig rig({ 16, 4, 0, false, 0 }, 1);
	Jobs jobs;

	for (size_t i = 0; i < 128; i++)
		jobs.add(i * BLOCK, i % 4 == 0);
	run_calls(jobs, rig.view(), device_bytes(jobs.out_bytes), BY_BLOCK, false, 32);
	for (uint32_t i = 0; i < 4; i++)
		ck_assert_uint_ge(rig.queues[i].tail, 6);
}
END_TEST

/* The range is 200 blocks, and starts one into a part. Blocks of 76 threads have a ragged warp. */
START_TEST(a_shared_range_takes_the_longest_commands)
{
	const bool in_place = _i % 2;
	Rig rig({ 16, 2, 0, false, 0 }, _i / 2);
	const uint32_t most = in_place ? GNV_PRP_ENTRIES : rig.queues->buffer_blocks;
	Jobs jobs;

	set_schedule(20);
	jobs.add(BLOCK, 200 * BLOCK, BLOCK, !in_place);
	uint8_t *out = rig.make_region(jobs.out_bytes);

	run_calls(jobs, rig.view(), out, _i / 2 ? BY_BLOCK : BY_WARP, false, _i / 4 ? 76 : 32);
	jobs.check(out, rig.contents);
	ck_assert_uint_eq(rig.count(GNV_COMMANDS), div_round_up(201, most));
	rig.expect_all_returned();
}
END_TEST

#endif
