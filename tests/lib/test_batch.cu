/* Batches and scatter lists, on whichever path the environment leads to. */
#include <atomic>
#include <thread>

#include "tests/lib/common.cuh"

using Results = std::vector<ssize_t>;

constexpr ssize_t NO_EVENT = INT64_MIN;

static gnv_io entry(gnv_file *file, void *buf, size_t n, size_t off, size_t index,
		    uint32_t direction = GNV_READ)
{
	return { file, buf, n, (off_t)off, (void *)index, direction, 0 };
}

/* Reads of `each` bytes, side by side in the file and in `buf`. */
static std::vector<gnv_io> adjacent(gnv_file *file, uint8_t *buf, size_t count, size_t each)
{
	std::vector<gnv_io> ios;

	for (size_t i = 0; i < count; i++)
		ios.push_back(entry(file, buf + i * each, each, i * each, i));
	return ios;
}

static gnv_batch *start(const std::vector<gnv_io> &ios)
{
	gnv_batch *batch;

	GNV_OK(gnv_batch_create(&batch));
	GNV_OK(gnv_batch_submit(batch, ios.data(), ios.size()));
	return batch;
}

/* Takes every event, a few at a time, and gives the results by cookie. */
static Results collect(gnv_batch *batch, size_t count)
{
	Results results(count, NO_EVENT);
	gnv_event events[7];

	for (ssize_t n; (n = gnv_batch_wait(batch, events, 3, ARRAY_SIZE(events), -1));) {
		ck_assert_int_gt(n, 0);
		while (n--) {
			ck_assert(results.at((size_t)events[n].cookie) == NO_EVENT);
			results[(size_t)events[n].cookie] = events[n].result;
		}
	}
	ck_assert_int_eq(std::count(results.begin(), results.end(), NO_EVENT), 0);
	return results;
}

START_TEST(many_large_reads_each_complete_once_with_four_staging_buffers)
{
	const size_t each = scaled(MIB), count = 128;
	gnv_file *file;
	uint8_t *buf;

	setenv("GPUNVME_BUFFERS", "4", 1);
	file = open_file(unit_pattern_file("file", count * each, 1));
	CUDA_OK(cudaMalloc(&buf, count * each));
	gnv_batch *batch = start(adjacent(file, buf, count, each));

	ck_assert(collect(batch, count) == Results(count, (ssize_t)each));
	GNV_OK(gnv_batch_finish(batch));
	expect_bytes(fetch(buf, count * each), pattern(count * each, 1));
	ck_assert_uint_eq(stats_of(file).bytes_staged, count * each);
	gnv_close(file);
}
END_TEST

START_TEST(reads_and_writes_of_files_that_are_closed_at_once_all_happen)
{
	const size_t nfiles = 5, count = 40, each = 9001;
	const Bytes source = pattern(count * each, 2);
	gnv_file *keeps_the_session;
	std::vector<gnv_file *> files;
	std::vector<gnv_io> ios;
	Bytes got(count * each);

	/* By descriptor, so that the library has made its own table too. */
	GNV_OK(gnv_fdopen(open(unit_pattern_file("other", 1, 0), O_RDONLY), 0, &keeps_the_session));
	ck_assert_int_eq(gnv_pread(keeps_the_session, got.data(), 1, 0), 1);
	const size_t ndescriptors = count_descriptors();
	gnv_file *out = open_file(unit_path("out"), O_WRONLY | O_CREAT);

	for (size_t i = 0; i < nfiles; i++)
		files.push_back(
			open_file(unit_pattern_file(std::to_string(i).c_str(), count * each, i)));
	for (size_t i = 0; i < count; i++) {
		ios.push_back(entry(files[i % nfiles], &got[i * each], each, i * each, 2 * i));
		ios.push_back(entry(out, (void *)&source[i * each], each, i * each, 2 * i + 1,
				    GNV_WRITE));
	}
	gnv_batch *batch = start(ios);

	gnv_close(out);
	for (gnv_file *file : files)
		gnv_close(file);
	ck_assert(collect(batch, 2 * count) == Results(2 * count, each));
	ck_assert_uint_eq(count_descriptors(), ndescriptors);
	GNV_OK(gnv_batch_finish(batch));
	for (size_t i = 0; i < count; i++)
		expect_bytes(&got[i * each], pattern(each, i % nfiles, i * each).data(), each);
	ck_assert_int_eq(read(open(unit_path("out"), O_RDONLY), got.data(), got.size()),
			 got.size());
	expect_bytes(got, source);
	gnv_close(keeps_the_session);
}
END_TEST

START_TEST(a_failed_entry_spares_the_others_and_explains_itself_at_the_finish)
{
	gnv_file *file = open_file(unit_pattern_file("file", 7 * BLOCK + 10, 3));
	Bytes got(8 * BLOCK);
	auto ios = adjacent(file, got.data(), 8, BLOCK);
	Results want(8, BLOCK);

	ios[3].direction = GNV_WRITE;
	want[3] = -EBADF;
	want[7] = 10;
	gnv_batch *batch = start(ios);

	if (_i)
		ck_assert(collect(batch, 8) == want);
	ck_assert_int_eq(gnv_batch_finish(batch), -EBADF);
	ck_assert_str_eq(gnv_last_error(), "the file is not open for writing");
	expect_bytes(&got[4 * BLOCK], pattern(3 * BLOCK, 3, 4 * BLOCK).data(), 3 * BLOCK);
	gnv_close(file);
}
END_TEST

START_TEST(a_read_into_device_memory_waits_for_the_default_stream_and_submit_does_not)
{
	gnv_file *file = open_file(unit_pattern_file("file", 4 * BLOCK, 4));
	Bytes on_host(BLOCK);
	gnv_event event;
	uint8_t *buf;

	CUDA_OK(cudaMalloc(&buf, 4 * BLOCK));
	ck_assert_int_eq(gnv_pread(file, buf, 1, 0), 1);
	Gate gate(NULL);

	CUDA_OK(cudaMemsetAsync(buf, GUARD, 4 * BLOCK));
	gnv_batch *batch = start(adjacent(file, buf, 4, BLOCK));
	const uint64_t start_ns = now_ns();

	ck_assert_int_eq(gnv_batch_wait(batch, &event, 0, 1, -1), 0);
	ck_assert_int_eq(gnv_batch_wait(batch, &event, 1, 1, 20 * NS_PER_MS), 0);
	ck_assert_uint_ge(now_ns() - start_ns, 20 * NS_PER_MS);
	GNV_OK(gnv_batch_finish(start(adjacent(file, on_host.data(), 1, BLOCK))));
	gate.open = true;
	GNV_OK(gnv_batch_finish(batch));
	expect_bytes(fetch(buf, 4 * BLOCK), pattern(4 * BLOCK, 4));
	gnv_close(file);
}
END_TEST

START_TEST(cancel_ends_only_the_entries_that_have_not_started)
{
	const size_t count = 40; /* each of its own file */
	const char *path = unit_pattern_file("file", count * BLOCK, 5);
	std::vector<gnv_io> ios;
	uint8_t *buf;

	CUDA_OK(cudaMalloc(&buf, count * BLOCK));
	CUDA_OK(cudaMemset(buf, GUARD, count * BLOCK));
	for (size_t i = 0; i < count; i++)
		ios.push_back(entry(open_file(path), buf + i * BLOCK, BLOCK, i * BLOCK, i));
	ck_assert_int_eq(gnv_pread(ios[0].file, buf, BLOCK, 0), BLOCK);
	CUDA_OK(cudaMemset(buf, GUARD, BLOCK));
	Gate gate(NULL);
	gnv_batch *batch = start(ios);

	usleep(10000);
	GNV_OK(gnv_batch_cancel(batch));
	gate.open = true;
	const Results results = collect(batch, count);

	ck_assert_int_eq(results.back(), -ECANCELED);
	for (size_t i = 0; i < count; i++)
		expect_bytes(fetch(buf + i * BLOCK, BLOCK), results[i] == -ECANCELED
								    ? Bytes(BLOCK, GUARD)
								    : pattern(BLOCK, 5, i * BLOCK));
	GNV_OK(gnv_batch_submit(batch, ios.data(), count));
	ck_assert(collect(batch, count) == Results(count, BLOCK));
	ck_assert_int_eq(gnv_batch_finish(batch), -ECANCELED);
}
END_TEST

START_TEST(threads_that_submit_and_wait_share_the_events_out)
{
	const size_t nthreads = 4, each = 100, nrounds = 150 + scaled(500);
	const size_t count = nthreads * nrounds;
	gnv_file *file = open_file(unit_pattern_file("file", count * each, 6));
	std::vector<std::atomic<int>> nevents(count);
	std::vector<std::thread> threads;
	Bytes got(count * each);
	const auto ios = adjacent(file, got.data(), count, each);
	gnv_batch *batch = start({});

	for (size_t t = 0; t < nthreads; t++)
		threads.emplace_back([&, t] {
			gnv_event event;

			for (size_t i = t; i < count; i += nthreads)
				gnv_batch_submit(batch, &ios[i], 1);
			while (gnv_batch_wait(batch, &event, 1, 1, -1) == 1)
				nevents[(size_t)event.cookie] += event.result == each ? 1 : 100;
		});
	for (auto &thread : threads)
		thread.join();
	ck_assert_int_eq(std::count(nevents.begin(), nevents.end(), 1), count);
	GNV_OK(gnv_batch_finish(batch));
	expect_bytes(got, pattern(count * each, 6));
	gnv_close(file);
}
END_TEST

/* A long list of empty entries makes a submit slow. */
START_TEST(a_submit_that_is_overtaken_by_a_later_one_holds_nothing_up)
{
	gnv_file *file = open_file(unit_pattern_file("file", 3 * BLOCK, 10));
	std::atomic<bool> has_begun{ false };
	uint8_t *buf;

	CUDA_OK(cudaMalloc(&buf, 3 * BLOCK));
	ck_assert_int_eq(gnv_pread(file, buf, 1, 0), 1);
	const auto ios = adjacent(file, buf, 3, BLOCK);
	std::vector<gnv_io> slow(100000, entry(file, buf, 0, 0, 0));
	Gate gate(NULL);
	gnv_batch *batch = start({ ios[0] });

	slow[0] = ios[1];
	std::thread first([&] {
		has_begun = true;
		GNV_OK(gnv_batch_submit(batch, slow.data(), slow.size()));
	});

	eventually("the slow submit begins", [&] { return has_begun.load(); });
	usleep(2000);
	GNV_OK(gnv_batch_submit(batch, &ios[2], 1));
	first.join();
	gate.open = true;
	GNV_OK(gnv_batch_finish(batch));
	expect_bytes(fetch(buf, 3 * BLOCK), pattern(3 * BLOCK, 10));
	gnv_close(file);
}
END_TEST

START_TEST(a_forked_child_has_batches_of_its_own)
{
	const size_t count = 64;
	gnv_file *file = open_file(unit_pattern_file("file", count * BLOCK, 7));
	Bytes got(count * BLOCK), childs(count * BLOCK);
	gnv_batch *batch = start(adjacent(file, got.data(), count, BLOCK));
	const pid_t child = fork();

	if (!child)
		exit(gnv_batch_finish(batch) != -EBADF ||
		     gnv_batch_finish(start(adjacent(file, childs.data(), count, BLOCK))) ||
		     childs != pattern(count * BLOCK, 7));
	GNV_OK(gnv_batch_finish(batch));
	expect_bytes(got, pattern(count * BLOCK, 7));
	expect_child_passed(child);
	gnv_close(file);
}
END_TEST

/* The test double aborts at a CUDA call that comes after exit() has begun. */
START_TEST(exit_stops_a_batch_before_cuda_goes)
{
	const size_t count = 20000;
	gnv_file *file = open_file(unit_pattern_file("file", count, 8));
	uint8_t *buf;

	atexit([] { usleep(50000); });
	CUDA_OK(cudaMalloc(&buf, count));
	start(adjacent(file, buf, count, 1));
	exit(0);
}
END_TEST

START_TEST(a_bad_list_is_refused_whole)
{
	gnv_file *file = open_file(unit_pattern_file("file", 2, 9));
	gnv_batch *batch = start({});
	uint8_t buf[2] = { GUARD, GUARD };
	auto ios = adjacent(file, buf, 2, 1);
	gnv_event event;

	ios[1].direction = 2;
	ck_assert_int_eq(gnv_batch_submit(batch, ios.data(), 2), -EINVAL);
	ios[1] = entry(NULL, buf, 1, 0, 0);
	ck_assert_int_eq(gnv_batch_submit(batch, ios.data(), 2), -EBADF);
	ck_assert_str_eq(gnv_last_error(), "entry 1: the file handle is NULL");
	ck_assert_int_eq(gnv_batch_submit(batch, NULL, 1), -EFAULT);
	ck_assert_int_eq(gnv_batch_submit(NULL, ios.data(), 1), -EBADF);
	ck_assert_int_eq(gnv_batch_wait(batch, &event, 2, 1, 0), -EINVAL);
	ck_assert_int_eq(gnv_batch_wait(batch, &event, 1, 1, INT64_MAX), 0);
	GNV_OK(gnv_batch_finish(batch));
	GNV_OK(gnv_batch_finish(NULL));
	ck_assert_int_eq(buf[0], GUARD);
	gnv_close(file);
}
END_TEST

#include "tests/lib/host_lists.cuh"

const char unit_name[] = "batches";

void unit_add_tests(TCase *tests)
{
	tcase_add_test(tests, many_large_reads_each_complete_once_with_four_staging_buffers);
	tcase_add_test(tests, reads_and_writes_of_files_that_are_closed_at_once_all_happen);
	tcase_add_loop_test(
		tests, a_failed_entry_spares_the_others_and_explains_itself_at_the_finish, 0, 2);
	tcase_add_test(tests,
		       a_read_into_device_memory_waits_for_the_default_stream_and_submit_does_not);
	tcase_add_test(tests, cancel_ends_only_the_entries_that_have_not_started);
	tcase_add_test(tests, threads_that_submit_and_wait_share_the_events_out);
	tcase_add_test(tests, a_submit_that_is_overtaken_by_a_later_one_holds_nothing_up);
	tcase_add_test(tests, a_forked_child_has_batches_of_its_own);
	tcase_add_exit_test(tests, exit_stops_a_batch_before_cuda_goes, 0);
	tcase_add_test(tests, a_bad_list_is_refused_whole);
	add_list_tests(tests);
}
