/* Views and gnv_read(), on whichever path the environment leads to. */
#include <sys/mman.h>

#include "tests/lib/jobs.cuh"
#include "tests/lib/views.cuh"

static void read_and_check(gnv_view view, const Bytes &contents, uint64_t seed,
			   size_t nthreads = 256)
{
	Jobs jobs;

	jobs.add_ragged(nthreads, contents.size(), seed);
	uint8_t *out = device_bytes(jobs.out_bytes);

	jobs.finish(jobs.launch(view, out, true));
	jobs.check(out, contents);
	CUDA_OK(cudaFree(out));
}

START_TEST(diverging_threads_read_a_sparse_file_at_any_depth)
{
	const uint32_t depths[] = { 2, 16, 0, 1024 };
	const Bytes contents = make_ragged_file(unit_path("ragged"), 4 * MIB + 1234, _i);
	gnv_file *file = open_file(unit_path("ragged"));
	gnv_view view = take_view(file, _i % 3, depths[_i]);

	set_schedule(20);
	ck_assert_uint_eq(view.size, contents.size());
	gnv_close(file); /* the view outlives it */
	read_and_check(view, contents, _i, round_up(scaled(4096), 128));
	GNV_OK(gnv_view_put(view, NULL));
}
END_TEST

/* With _i, the buffer is device memory. */
START_TEST(whole_blocks_land_in_place_in_the_queues_own_memory)
{
	const Bytes contents = pattern(2 * MIB, 1);
	gnv_file *file = open_file(unit_pattern_file("file", contents.size(), 1));
	bool data_in_gpu = has_peer_dma() && expected_view_path() != "proxy";
	bool same_session = !on_ssd() || expected_view_path() != "proxy";
	uint8_t *buf, *out;
	Jobs jobs;

	for (size_t i = 0; i < 128; i++)
		jobs.add(i * 3 * BLOCK + 512, 3 * BLOCK, BLOCK, 512);
	GNV_OK(gnv_mem_alloc(file, jobs.out_bytes, _i ? GNV_MEMORY_DEVICE : GNV_MEMORY_HOST,
			     (void **)&buf));
	GNV_OK(gnv_mem_device_pointer(buf, (void **)&out));
	gnv_view view = take_view(file);

	jobs.finish(jobs.launch(view, out, false));
	GNV_OK(gnv_view_put(view, NULL));
	jobs.check(buf, contents);
	ck_assert_uint_eq(stats_of(file).bytes_in_place,
			  same_session && data_in_gpu == _i ? 128 * 2 * BLOCK : 0);
	ck_assert_uint_eq(stats_of(file).bytes_in_place + stats_of(file).bytes_staged,
			  128 * 3 * BLOCK);
	GNV_OK(gnv_mem_free(buf));
	gnv_close(file);
}
END_TEST

static __global__ void read_through_shared(gnv_view view, uint8_t *out)
{
	__shared__ uint8_t rows[64 * 100];
	unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;

	if (thread < 60) /* the block's last warp is not full, either */
		gnv_read(view, rows + thread * 100, 100, thread * 100 + 5);
	__syncthreads();
	for (unsigned i = thread; i < 6000; i += 5 * 4 * 3)
		out[i] = rows[i];
}

START_TEST(an_odd_shaped_block_reads_into_shared_memory)
{
	gnv_file *file = open_file(unit_pattern_file("file", 7000, 2));
	gnv_view view = take_view(file);
	uint8_t *out = device_bytes(6000);

	read_through_shared<<<1, dim3(5, 4, 3)>>>(view, out);
	GNV_OK(gnv_view_put(view, NULL));
	expect_bytes(fetch(out, 6000), pattern(6000, 2, 5));
	gnv_close(file);
}
END_TEST

START_TEST(views_of_two_files_run_at_once_on_two_streams)
{
	const char *names[] = { "first", "second" };
	cudaStream_t streams[2];
	gnv_view views[2];
	uint8_t *outs[2];
	Job *running[2];
	Jobs jobs[2];

	for (int i = 0; i < 2; i++) {
		gnv_file *file = open_file(unit_pattern_file(names[i], MIB, i));

		CUDA_OK(cudaStreamCreate(&streams[i]));
		views[i] = take_view(file, 1, 8);
		gnv_close(file);
		jobs[i].add_ragged(512, MIB, i);
		outs[i] = device_bytes(jobs[i].out_bytes);
	}
	for (int i = 0; i < 2; i++)
		running[i] = jobs[i].launch(views[i], outs[i], true, streams[i]);
	for (int i = 0; i < 2; i++) {
		GNV_OK(gnv_view_put(views[i], streams[i]));
		jobs[i].finish(running[i]);
		jobs[i].check(outs[i], pattern(MIB, i));
	}
}
END_TEST

/* With _i the file is removed, and otherwise cut and rewritten. */
START_TEST(a_view_keeps_its_snapshot_while_the_space_is_reused)
{
	const Bytes contents = make_ragged_file(unit_path("file"), 2 * MIB, 3);
	gnv_file *file = open_file(unit_path("file"));
	gnv_view view = take_view(file);

	gnv_close(file);
	if (_i)
		ck_assert_int_eq(unlink(unit_path("file")), 0);
	for (uint64_t round = 0; round < 4; round++) {
		int fd = open(unit_path("file"), O_RDWR | O_CREAT | O_TRUNC, 0600);

		ck_assert_int_eq(fsync(fd), 0);
		write_at(fd, pattern(3 * MIB, 100 + round), 0);
		ck_assert_int_eq(fsync(fd), 0);
		close(fd);
		read_and_check(view, contents, round);
	}
	GNV_OK(gnv_view_put(view, NULL));
}
END_TEST

static __global__ void read_one(gnv_view view, off_t off, int64_t *result)
{
	uint8_t byte;

	*result = gnv_read(view, &byte, 1, off);
}

START_TEST(a_threads_error_reaches_the_host_and_spares_other_reads)
{
	gnv_file *file = open_file(unit_pattern_file("file", MIB, 4));
	gnv_view view = take_view(file);
	int64_t *result;

	CUDA_OK(cudaMallocManaged(&result, sizeof(*result)));
	read_one<<<1, 1>>>(view, -1, result);
	CUDA_OK(cudaDeviceSynchronize());
	ck_assert_int_eq(*result, -EINVAL);
	read_and_check(view, pattern(MIB, 4), 4);
	expect_refusal(gnv_view_put(view, NULL), -EINVAL, "negative");

	view = take_view(file);
	GNV_OK(gnv_view_put(view, NULL));
	gnv_close(file);
}
END_TEST

START_TEST(an_empty_file_has_a_view)
{
	gnv_file *file = open_file(unit_pattern_file("empty", 0, 0));
	gnv_view view = take_view(file);

	read_and_check(view, Bytes(), 5);
	GNV_OK(gnv_view_put(view, NULL));
	gnv_close(file);
}
END_TEST

START_TEST(bad_options_are_refused)
{
	const gnv_view_options bad[] = {
		{ 0, 0, 0, 0, 0 },    { 24, 17, 0, 0, 0 },   { 24, 0, 1, 0, 0 },
		{ 24, 0, 100, 0, 0 }, { 24, 0, 2048, 0, 0 }, { 24, 0, 0, 0, 32767 },
	};
	alignas(8) const uint32_t newer[] = { 28, 0, 0, 0, 0, 0, 1 };
	gnv_file *file = open_file(unit_pattern_file("file", 1, 0));
	gnv_view view;

	for (const auto &options : bad)
		ck_assert_int_eq(gnv_view_get(file, &options, &view), -EINVAL);
	ck_assert_int_eq(gnv_view_get(file, (const gnv_view_options *)newer, &view), -E2BIG);
	ck_assert_int_eq(gnv_view_put(view, NULL), -EINVAL);
	gnv_close(file);
}
END_TEST

START_TEST(what_failed_to_open_has_no_path)
{
	gnv_file *file;
	gnv_view view;

	ck_assert_int_eq(gnv_open(unit_path("missing"), O_RDONLY, 0, &file), -ENOENT);
	ck_assert_str_eq(gnv_path_name(file), "none");
	ck_assert_str_eq(gnv_path_reason(file), "the file was not opened");
	ck_assert_int_eq(gnv_view_get(file, NULL, &view), -EBADF);
	ck_assert_str_eq(gnv_view_path_name(view), "none");
	ck_assert_str_eq(gnv_view_path_reason(view), "the view was not taken");
}
END_TEST

#ifdef GNV_SIMULATED
START_TEST(repeated_views_hold_no_more_than_one)
{
	gnv_file *file = open_file(unit_pattern_file("file", MIB, 6));

	GNV_OK(gnv_view_put(take_view(file), NULL));
	const simt_counters before = simt_get_counters();

	for (int i = 0; i < 50; i++)
		GNV_OK(gnv_view_put(take_view(file), NULL));
	ck_assert_uint_eq(simt_get_counters().allocations, before.allocations);
	ck_assert_uint_eq(simt_get_counters().registrations, before.registrations);
	if (on_volume())
		eventually("no lease", [&] { return volume_stats(file).leases == 0; });
	gnv_close(file);
}
END_TEST

START_TEST(a_failed_cuda_call_fails_or_slows_a_view_and_no_more)
{
	const char *path = unit_pattern_file("file", 100000, 7);
	uint64_t ncalls = 1;

	CUDA_OK(cudaFree(NULL));
	for (uint64_t nth = 0; nth <= ncalls; nth += 1 + 64 / (scaled(64) + 1)) {
		const gnv_view_options options = { sizeof(options), 1, 2U << nth % 2, 0, 0 };
		gnv_file *file = open_file(path);
		uint64_t before = simt_get_counters().calls;
		gnv_view view;

		simt_fail_call(nth, 2);
		int err = gnv_view_get(file, &options, &view);

		simt_fail_call(0, 0);
		ncalls = std::max(ncalls, nth ? 0 : simt_get_counters().calls - before);
		if (!err) {
			read_and_check(view, pattern(100000, 7), nth, 128);
			GNV_OK(gnv_view_put(view, NULL));
		}
		ck_assert(!err || *gnv_last_error());
		gnv_close(file);
	}
	ck_assert_uint_gt(ncalls, 10);
}
END_TEST

START_TEST(addresses_that_cuda_would_not_unpin_are_never_reused)
{
	gnv_file *file = open_file(unit_pattern_file("file", 1000, 7));
	unsigned nleft = 0;

	CUDA_OK(cudaFree(NULL));
	for (uint64_t nth = 1; nth < 20; nth++) {
		uint64_t before = simt_get_counters().registrations;
		void *buf, *address;

		GNV_OK(gnv_mem_alloc(file, BLOCK, GNV_MEMORY_HOST, &buf));
		GNV_OK(gnv_mem_device_pointer(buf, &address));
		simt_fail_call(nth, 2);
		GNV_OK(gnv_mem_free(buf));
		simt_fail_call(0, 0);
		if (simt_get_counters().registrations == before)
			continue;
		nleft++;
		ck_assert_ptr_eq(mmap(buf, BLOCK, PROT_READ,
				      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0),
				 MAP_FAILED);
	}
	ck_assert_uint_gt(nleft, 0);
	gnv_close(file);
}
END_TEST

START_TEST(a_crashed_kernel_fails_its_view_and_spares_host_calls)
{
	gnv_file *file = open_file(unit_pattern_file("file", 1000, 8));
	gnv_view view = take_view(file);
	Bytes got(1000);

	crash<<<1, 1>>>();
	ck_assert_int_eq(gnv_view_put(view, NULL), -EIO);
	ck_assert_int_eq(gnv_pread(file, got.data(), 1000, 0), 1000);
	expect_bytes(got, pattern(1000, 8));
	gnv_close(file);
}
END_TEST

START_TEST(views_work_again_after_a_device_reset)
{
	gnv_file *file = open_file(unit_pattern_file("file", MIB, 9));

	for (int i = 0; i < 2; i++) {
		gnv_view view = take_view(file);

		read_and_check(view, pattern(MIB, 9), i);
		GNV_OK(gnv_view_put(view, NULL));
		CUDA_OK(cudaDeviceReset());
	}
	gnv_close(file);
}
END_TEST

START_TEST(two_gpus_read_one_file)
{
	setenv("GNV_SIMT_DEVICES", "2", 1);
	gnv_file *file = open_file(unit_pattern_file("file", MIB, 10));
	gnv_view views[2];

	for (int i = 0; i < 2; i++) {
		CUDA_OK(cudaSetDevice(i));
		views[i] = take_view(file, 1);
	}
	for (int i = 0; i < 2; i++) {
		CUDA_OK(cudaSetDevice(i));
		read_and_check(views[i], pattern(MIB, 10), i);
		CUDA_OK(cudaSetDevice(1 - i));
		GNV_OK(gnv_view_put(views[i], NULL));
	}
	gnv_close(file);
}
END_TEST

START_TEST(with_no_gpu_a_view_is_refused_and_host_calls_work)
{
	setenv("GNV_SIMT_DEVICES", "0", 1);
	gnv_file *file = open_file(unit_pattern_file("file", 1, 11));
	gnv_view view;
	char byte;

	expect_refusal(gnv_view_get(file, NULL, &view), -ENODEV, "no usable GPU");
	ck_assert_int_eq(gnv_pread(file, &byte, 1, 0), 1);
	gnv_close(file);
}
END_TEST
#endif

const char unit_name[] = "kernels";

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, diverging_threads_read_a_sparse_file_at_any_depth, 0, 4);
	tcase_add_loop_test(tests, whole_blocks_land_in_place_in_the_queues_own_memory, 0, 2);
	tcase_add_test(tests, an_odd_shaped_block_reads_into_shared_memory);
	tcase_add_test(tests, views_of_two_files_run_at_once_on_two_streams);
	tcase_add_test(tests, a_threads_error_reaches_the_host_and_spares_other_reads);
	tcase_add_test(tests, an_empty_file_has_a_view);
	tcase_add_test(tests, bad_options_are_refused);
	tcase_add_test(tests, what_failed_to_open_has_no_path);
	if (on_volume())
		tcase_add_loop_test(tests, a_view_keeps_its_snapshot_while_the_space_is_reused, 0,
				    2);
#ifdef GNV_SIMULATED
	tcase_add_test(tests, repeated_views_hold_no_more_than_one);
	tcase_add_test(tests, a_failed_cuda_call_fails_or_slows_a_view_and_no_more);
	tcase_add_test(tests, addresses_that_cuda_would_not_unpin_are_never_reused);
	tcase_add_test(tests, a_crashed_kernel_fails_its_view_and_spares_host_calls);
	tcase_add_test(tests, views_work_again_after_a_device_reset);
	tcase_add_test(tests, two_gpus_read_one_file);
	tcase_add_test(tests, with_no_gpu_a_view_is_refused_and_host_calls_work);
#endif
}
