/* What keeps a view from passing for good when its kernels did not run: the device ABI's number,
 * and the check for refused launches. A part of test_device.cu. */
#include <thread>

#include "tests/lib/calls.cuh"
#include "tests/lib/views.cuh"

static __global__ void renumber(gnv_view view, int by)
{
	view.state->view->abi.library += by;
}

static __global__ void ask_of_view(gnv_view view, int64_t *results)
{
	char byte;

	results[0] = (int64_t)gnv_view_nfiles(view);
	results[1] = gnv::array<char>(view).read(view.size + 1, 1, &byte);
}

static Jobs first_block()
{
	Jobs jobs;

	jobs.add(0, BLOCK);
	return jobs;
}

static gnv_file *guarded_file()
{
	return open_file(unit_pattern_file("file", 2 * BLOCK, 1), O_RDWR);
}

static void expect_put_fails(gnv_view view, int err, const char *words)
{
	ck_assert_int_eq(gnv_view_put(view, nullptr), err);
	ck_assert_msg(strstr(gnv_last_error(), words), "%s", gnv_last_error());
}

START_TEST(a_kernel_of_another_abi_touches_nothing_and_fails_the_view)
{
	const bool writes = _i >= NHOWS;
	gnv_file *file = guarded_file();
	gnv_view view = writes ? take_write_view(file, 0, BLOCK) : take_view(file);
	Jobs jobs = first_block();
	uint8_t *buf = device_bytes(jobs.out_bytes);

	renumber<<<1, 1>>>(view, 1);
	run_calls(jobs, view, buf, How(_i % NHOWS), writes);
	ck_assert_int_eq(jobs.list[0].result, -EPROTO);
	ck_assert_uint_eq(stats_of(view).commands, 0);
	renumber<<<1, 1>>>(view, -1); /* a later kernel of the right ABI does not undo that */
	run_calls(jobs, view, buf, How(_i % NHOWS), writes);
	ck_assert_int_eq(jobs.list[0].result, BLOCK);
	expect_put_fails(view, -EPROTO, "rebuild");
	if (on_volume())
		expect_bytes(read_bytes(file, 2 * BLOCK, 0), pattern(2 * BLOCK, 1));
}
END_TEST

START_TEST(the_calls_that_need_no_queue_check_the_abi_too)
{
	gnv_view view = take_view(guarded_file());
	int64_t *results;

	CUDA_OK(cudaMallocManaged(&results, 2 * sizeof(*results)));
	renumber<<<1, 1>>>(view, 1);
	ask_of_view<<<1, 1>>>(view, results);
	expect_put_fails(view, -EPROTO, "rebuild");
	ck_assert(results[0] == 0 && results[1] == -EPROTO);
}
END_TEST

static cudaError_t launch_too_many_threads(gnv_view view)
{
	leak_tickets<<<1, 2048>>>(view, nullptr);
	ck_assert_int_ne(cudaPeekAtLastError(), cudaSuccess);
	return cudaPeekAtLastError();
}

/* Unlike run_calls(), this leaves a pending error alone. */
static void write_first_block(gnv_view view)
{
	Jobs jobs = first_block();

	write_jobs<<<1, 1>>>(view, jobs.upload(), on_device(Bytes(jobs.out_bytes, 'W')), BY_THREAD);
}

/* The second time, the same error was pending already. */
START_TEST(a_refused_launch_fails_the_put_and_its_error_stays_pending)
{
	gnv_file *file = guarded_file();
	cudaError_t error = cudaSuccess;

	for (int i = 0; i < 2; i++) {
		gnv_view view = take_view(file);

		error = launch_too_many_threads(view);
		expect_put_fails(view, -EIO, cudaGetErrorString(error));
	}
	GNV_OK(gnv_view_discard(take_view(file), nullptr));
	ck_assert_int_eq(cudaGetLastError(), error);
	GNV_OK(gnv_view_put(take_view(file), nullptr));
}
END_TEST

START_TEST(a_refused_launch_beside_one_that_ran_publishes_nothing)
{
	gnv_file *file = guarded_file();
	gnv_view view = take_write_view(file, 0, 2 * BLOCK);

	if (_i)
		launch_too_many_threads(view);
	write_first_block(view);
	if (!_i)
		launch_too_many_threads(view);
	expect_put_fails(view, -EIO, "refused a launch");
	if (on_volume())
		expect_bytes(read_bytes(file, 2 * BLOCK, 0), pattern(2 * BLOCK, 1));
}
END_TEST

/* An older refusal; a newer error of another kind; and another thread's older refusal. */
START_TEST(an_unrelated_error_does_not_fail_a_view_that_was_used)
{
	gnv_file *file = guarded_file();
	cudaError_t error = _i == 1 ? cudaSuccess : launch_too_many_threads({});
	gnv_view view;

	if (_i == 2)
		std::thread([&] { view = take_write_view(file, 0, BLOCK); }).join();
	else
		view = take_write_view(file, 0, BLOCK);
	if (_i == 1)
		ck_assert_int_eq(error = cudaSetDevice(99), cudaErrorInvalidDevice);
	write_first_block(view);
	GNV_OK(gnv_view_put(view, nullptr));
	ck_assert_int_eq(cudaGetLastError(), error);
	expect_bytes(read_bytes(file, BLOCK, 0), Bytes(BLOCK, 'W'));
}
END_TEST

/* The error may be a launch's or not. _i is the part that kernels leave out: the head, the block,
 * the tail or none. */
START_TEST(an_invalid_value_fails_a_write_view_only_if_part_of_it_is_unwritten)
{
	const size_t starts[] = { 5, BLOCK, 2 * BLOCK, 2 * BLOCK + 7 }, n = starts[3] - starts[0];
	gnv_file *file = open_file(unit_pattern_file("file", 3 * BLOCK, 1), O_RDWR);
	gnv_view view = take_write_view(file, (off_t)starts[0], n);
	Jobs jobs;

	for (int i = 0; i < 3; i++)
		if (i != _i)
			jobs.add((off_t)starts[i], starts[i + 1] - starts[i]);
	run_calls(jobs, view, on_device(Bytes(jobs.out_bytes, 'W')), BY_THREAD, true);
	ck_assert_int_eq(cudaMalloc((void **)nullptr, 1), cudaErrorInvalidValue);
	if (_i < 3) {
		expect_put_fails(view, -EIO, "refused a launch");
	} else {
		GNV_OK(gnv_view_put(view, nullptr));
		expect_bytes(read_bytes(file, n, (off_t)starts[0]), Bytes(n, 'W'));
	}
}
END_TEST

static void add_guard_tests(TCase *tests)
{
	if (in_guest())
		return;
	tcase_add_loop_test(tests, a_kernel_of_another_abi_touches_nothing_and_fails_the_view, 0,
			    NHOWS + NWRITE_HOWS);
	tcase_add_test(tests, the_calls_that_need_no_queue_check_the_abi_too);
	tcase_add_test(tests, a_refused_launch_fails_the_put_and_its_error_stays_pending);
	tcase_add_loop_test(tests, a_refused_launch_beside_one_that_ran_publishes_nothing, 0, 2);
	tcase_add_loop_test(tests, an_unrelated_error_does_not_fail_a_view_that_was_used, 0, 3);
	tcase_add_loop_test(
		tests, an_invalid_value_fails_a_write_view_only_if_part_of_it_is_unwritten, 0, 4);
}
