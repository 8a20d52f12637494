/* Views of a range, and views whose tables stay in host memory. A part of test_device.cu. */
#ifndef TESTS_LIB_DEVICE_RANGES_CUH
#define TESTS_LIB_DEVICE_RANGES_CUH

#include "tests/lib/calls.cuh"
#include "tests/lib/views.cuh"

static gnv_view take_range(gnv_file *file, size_t off, size_t n, uint64_t cache_bytes = 0)
{
	const gnv_view_options options = view_options(1, 64, cache_bytes);
	gnv_view view;

	GNV_OK(gnv_view_get_range(file, (off_t)off, n, &options, &view));
	return on_expected_path(view);
}

START_TEST(a_view_of_a_range_is_a_snapshot_that_ends_with_the_range)
{
	const size_t off = 300001, n = 200002;
	Bytes contents = make_ragged_file(unit_path("ranged"), MIB, 5);
	gnv_file *file = open_file(unit_path("ranged"));
	const gnv_view view = take_range(file, off, n, _i * MIB);
	Jobs jobs;

	if (on_volume())
		unit_pattern_file("ranged", MIB, 9);
	ck_assert_uint_eq(view.size, off + n);
	for (size_t i = 0; i < 128; i++)
		jobs.add(off + i * 1600, i % 8 ? 1000 : 9000);
	uint8_t *out = device_bytes(jobs.out_bytes);

	run_calls(jobs, view, out, BY_GATHER);
	contents.resize(off + n);
	jobs.check(out, contents);
	GNV_OK(gnv_view_put(view, NULL));
	gnv_close(file);
}
END_TEST

START_TEST(a_read_before_a_views_range_fails_and_the_file_bounds_it)
{
	gnv_file *file = open_file(unit_pattern_file("bounded", 10 * BLOCK, 1));
	gnv_view view;
	Jobs jobs;

	expect_refusal(gnv_view_get_range(file, -1, 1, NULL, &view), -EINVAL, "negative");
	for (const size_t off : { 10 * BLOCK, (size_t)INT64_MAX }) {
		view = take_range(file, off, SIZE_MAX);
		ck_assert_uint_eq(view.size, 10 * BLOCK);
		GNV_OK(gnv_view_put(view, NULL));
	}
	view = take_range(file, 5 * BLOCK + 1, SIZE_MAX);
	jobs.add(5 * BLOCK + 1, MIB);
	jobs.add(5 * BLOCK, 2);
	jobs.add(0, 0);
	run_calls(jobs, view, device_bytes(jobs.out_bytes), BY_GATHER);
	ck_assert_int_eq(jobs.list[0].result, 5 * BLOCK - 1);
	ck_assert(jobs.list[1].result == -EINVAL && jobs.list[2].result == 0);
	expect_refusal(gnv_view_put(view, NULL), -EINVAL, "before the view's range");
	gnv_close(file);
}
END_TEST

/* One file many times over stands for 7 GiB in 135,000 extents. */
START_TEST(large_tables_take_little_device_memory)
{
	const size_t nruns = 300, run_bytes = 14 * BLOCK, ncopies = 450;
	const int fd = open(unit_path("pieces"), O_RDWR | O_CREAT, 0600);
	Bytes contents;

	for (size_t i = 0; i < nruns; i++) {
		const Bytes run = pattern(run_bytes, i);

		contents.resize(contents.size() + BLOCK);
		write_at(fd, run, contents.size());
		contents.insert(contents.end(), run.begin(), run.end());
	}
	close(fd);
	const std::vector<gnv_file *> files(ncopies, open_file(unit_path("pieces")));
	const gnv_view_options options = view_options(1, 64);
	gnv_view view, small = take_range(files[0], 0, 1);
	size_t before_bytes, after_bytes, total_bytes;
	uint64_t seed = 1;
	Jobs jobs;

	CUDA_OK(cudaMemGetInfo(&before_bytes, &total_bytes));
	GNV_OK(gnv_view_get_many(files.data(), ncopies, &options, &view));
	CUDA_OK(cudaMemGetInfo(&after_bytes, &total_bytes));
#ifdef GNV_SIMULATED /* a GPU may have other users */
	ck_assert_uint_le(before_bytes - after_bytes, 2 * MIB + ncopies * 2 * KIB); /* and keys */
#endif
	jobs.add(0, 3 * BLOCK);
	jobs.add(contents.size() - BLOCK, BLOCK);
	jobs.list.back().file = ncopies - 1;
	while (jobs.list.size() < 256) {
		jobs.add(unit_random(&seed) % contents.size(), 2 * BLOCK);
		jobs.list.back().file = unit_random(&seed) % ncopies;
	}
	uint8_t *out = device_bytes(jobs.out_bytes);

	run_calls(jobs, view, out, BY_GATHER);
	jobs.check(out, contents);
	GNV_OK(gnv_view_put(view, NULL));
	GNV_OK(gnv_view_put(small, NULL));
	gnv_close(files[0]);
}
END_TEST

static void add_range_tests(TCase *tests)
{
	if (in_guest())
		return;
	tcase_add_loop_test(tests, a_view_of_a_range_is_a_snapshot_that_ends_with_the_range, 0, 2);
	tcase_add_test(tests, a_read_before_a_views_range_fails_and_the_file_bounds_it);
	if (on_ssd())
		tcase_add_test(tests, large_tables_take_little_device_memory);
}

#endif
