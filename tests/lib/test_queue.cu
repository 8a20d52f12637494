/* The device side of the queue protocol, under the simulator, against the software controller. */
#include "tests/lib/hazards.cuh"
#include "tests/lib/rig.cuh"

constexpr size_t NTHREADS = 4096;

/* Each depth meets 20 seeds: half on a namespace, and half on the blocks of striped members. */
START_TEST(diverging_threads_get_every_byte_right)
{
	const uint32_t depth = 2U << _i % 10, round = _i / 10;
	const uint32_t nmembers = round % 2 ? 1 + round / 2 % 3 : 0;
	Rig rig({ depth, 1 + round % 3, nmembers, round % 4 == 3, round % 5 ? 0 : 0U - 2 * depth },
		_i);
	Jobs jobs;

	set_schedule(5 + 15 * (round % 4), round % 7 == 6 ? 3 : 32);
	jobs.add_ragged(NTHREADS, rig.contents.size(), _i);
	jobs.check(rig.run(jobs, true), rig.contents);
	ck_assert_uint_eq(rig.state->error, 0);
	ck_assert_uint_gt(rig.count(GNV_BYTES_IN_PLACE), 0);
	ck_assert(rig.nreordered > 0 || depth == 2);
	rig.expect_all_returned();
}
END_TEST

/* At a depth below 64 a warp's commands do not fit the queue, so each lap needs more doorbells. */
START_TEST(full_warps_share_their_doorbells)
{
	const uint32_t depth = 64U << _i % 5;
	const bool ragged = _i / 5 % 2;
	Rig rig({ depth, _i < 10 ? 1U : 4U, 0, false, 0 }, _i);
	uint64_t seed = _i;
	Jobs jobs;

	set_schedule(0, 32);
	for (size_t i = 0; i < NTHREADS; i++)
		jobs.add(unit_random(&seed) % (rig.contents.size() - BLOCK) / (ragged ? 1 : BLOCK) *
				 (ragged ? 1 : BLOCK),
			 ragged ? 1 + unit_random(&seed) % BLOCK : BLOCK);
	jobs.check(rig.run(jobs, false), rig.contents);
	ck_assert_uint_ge(rig.count(GNV_COMMANDS), NTHREADS * 9 / 10); /* a few lanes share one */
	ck_assert_uint_le(16 * rig.total(&gnv_queue::nsq_doorbells), rig.count(GNV_COMMANDS));
	if (getenv("VERBOSE"))
		printf("depth %4u, %u queues: %.1f commands a doorbell\n", depth, rig.shape.nqueues,
		       (double)rig.count(GNV_COMMANDS) /
			       (double)rig.total(&gnv_queue::nsq_doorbells));
}
END_TEST

/* No warp waits for a slot here, and each finds its completions soon: this is the least work. */
START_TEST(full_warps_share_their_atomics_and_fences)
{
	Rig rig({ 1024, 1, 0, false, 0 }, 3);
	Jobs jobs = rig.one_byte_of_each_block(256);

	set_schedule(0, 32);
	const simt_counters before = simt_get_counters();

	jobs.check(rig.run(jobs, false), rig.contents);
	const simt_counters after = simt_get_counters();
	const double ncommands = (double)rig.count(GNV_COMMANDS);
	const double atomics = (double)(after.atomics - before.atomics) / ncommands;
	const double full = (double)(after.full_fences - before.full_fences) / ncommands;
	const double light = (double)(after.light_fences - before.light_fences) / ncommands;

	if (getenv("VERBOSE"))
		printf("for each command: %.2f atomics, %.2f full fences, %.2f light ones\n",
		       atomics, full, light);
	ck_assert_double_gt(full, 0);
	ck_assert_double_lt(full, 0.2);
	ck_assert_double_lt(light, 0.4);
	ck_assert_double_lt(atomics, 1);
}
END_TEST

START_TEST(a_media_error_fails_one_read_alone)
{
	Rig rig({ 16, 2, (uint32_t)_i, false, 0 }, 1);
	Jobs jobs = rig.one_byte_of_each_block(256);

	rig.fail_request = 100;
	rig.run(jobs, false);
	ck_assert_int_eq(count_results(jobs, -EIO), 1);
	ck_assert_int_eq(count_results(jobs, 1), 255);
	ck_assert_uint_eq(rig.state->error, EIO);
	ck_assert_uint_eq(rig.count(GNV_ERRORS), 1);
	rig.expect_all_returned();
}
END_TEST

START_TEST(a_flipped_bit_fails_the_reads_of_its_block)
{
	Rig rig({ 16, 1, 2, false, 0 }, 2);
	Jobs jobs = rig.one_byte_of_each_block(256);

	rig.block_on_disk(rig.extents[0].block)[BLOCK - 1] ^= 0x10;
	rig.run(jobs, false);
	ck_assert_int_eq(jobs.list[0].result, -EIO);
	ck_assert_int_eq(count_results(jobs, 1), 255);
}
END_TEST

START_TEST(a_lost_command_times_out_and_frees_nothing)
{
	Rig rig({ _i ? 2U : 128U, 1, 0, false, 0 }, 3);
	Jobs jobs = rig.one_byte_of_each_block(1024), later = jobs;

	rig.drop_request = 50;
	rig.run(jobs, false);
	ck_assert_int_gt(count_results(jobs, -ETIMEDOUT), 0);
	ck_assert_int_eq(count_results(jobs, -ETIMEDOUT) + count_results(jobs, 1), 1024);
	ck_assert_uint_eq(rig.state->error, ETIMEDOUT);
	ck_assert_uint_lt(rig.queues->nfree, rig.shape.depth - 1);

	const uint64_t nrequests = rig.nrequests;

	rig.run(later, false);
	ck_assert_int_eq(count_results(later, -ETIMEDOUT), 1024);
	ck_assert_uint_eq(rig.nrequests, nrequests);
}
END_TEST

/* The queue is never quiet for 50 ms, though most threads wait far longer for their turn. */
START_TEST(time_in_line_is_not_a_timeout)
{
	static uint64_t next_ns, first_ns;
	Rig rig({ 2, 1, 0, false, 0 }, 4);
	Jobs jobs = rig.one_byte_of_each_block(256);
	simt_options options = simt_get_options();

	options.hook = [](void *slow) {
		if (simt_now_ns() < next_ns)
			return;
		next_ns = simt_now_ns() + NS_PER_MS;
		first_ns = first_ns ? first_ns : next_ns;
		((Rig *)slow)->step();
	};
	simt_set_options(&options);
	rig.state->ports->timeout_ns = 50 * NS_PER_MS;
	jobs.check(rig.run(jobs, false), rig.contents);
	ck_assert_uint_gt(next_ns - first_ns, 4 * rig.state->ports->timeout_ns);
}
END_TEST

START_TEST(rings_wrap_ten_thousand_times_and_counters_wrap_too)
{
	Rig rig({ 2, 1, 0, false, 0U - 10000 }, 6);
	Jobs jobs = rig.one_byte_of_each_block(20480);

	set_schedule(0, 1);
	jobs.check(rig.run(jobs, false), rig.contents);
	ck_assert_uint_eq(rig.queues->head, 10480);
	rig.expect_all_returned();
}
END_TEST

const char unit_name[] = "queue protocol";

void unit_add_tests(TCase *tests)
{
	add_hazard_tests(tests);
	if (getenv("GNV_TEST_ONLY"))
		return;
	tcase_add_loop_test(tests, diverging_threads_get_every_byte_right, 0, 200);
	tcase_add_test(tests, full_warps_share_their_atomics_and_fences);
	tcase_add_loop_test(tests, full_warps_share_their_doorbells, 0, 20);
	tcase_add_loop_test(tests, a_media_error_fails_one_read_alone, 0, 2);
	tcase_add_test(tests, a_flipped_bit_fails_the_reads_of_its_block);
	tcase_add_loop_test(tests, a_lost_command_times_out_and_frees_nothing, 0, 2);
	tcase_add_test(tests, time_in_line_is_not_a_timeout);
	tcase_add_test(tests, rings_wrap_ten_thousand_times_and_counters_wrap_too);
}
