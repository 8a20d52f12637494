/* Shared reads, tickets and views of many files. A part of test_device.cu. */
#include "tests/lib/calls.cuh"
#include "tests/lib/views.cuh"

/* Each way is run with a cache that is far too small and with none, by whole and ragged blocks.
 * With _i nothing is checked, so an SSD's commands cover parts of blocks. */
START_TEST(every_call_reads_a_sparse_file)
{
	const Bytes contents = make_ragged_file(unit_path("ragged"), 200 * KIB + scaled(MIB), 1);
	gnv_file *file = open_file(unit_path("ragged"), O_RDONLY, _i ? GNV_NO_VERIFY : 0);
	const size_t room = 2 * MIB;
	void *buf;
	uint8_t *out = in_place_bytes(file, room, &buf);
	uint64_t seed = 1;

	set_schedule(20);
	for (int round = 0; round < (in_guest() ? 1 : 2) * NHOWS; round++) {
		const How how = How(round % NHOWS);
		gnv_view view = take_view(file, 1, 16, round % 2 * 16 * BLOCK);
		bool shares = how == BY_WARP || how == BY_BLOCK;
		Jobs jobs;

		jobs.add_ragged(shares ? 6 : 30 + scaled(500), contents.size(), round);
		for (int i = 0; i < 2; i++) {
			uint64_t off = unit_random(&seed) % contents.size();

			jobs.add(off, unit_random(&seed) % (70 * BLOCK), BLOCK,
				 i ? off % BLOCK : 1);
		}
		ck_assert_uint_le(jobs.out_bytes, room);
		run_calls(jobs, view, out, how, false, how == BY_THREAD ? 128 : 76);
		jobs.check((uint8_t *)buf, contents);
		GNV_OK(gnv_view_put(view, NULL));
	}
	ck_assert_uint_gt(stats_of(file).bytes_in_place, 0);
	GNV_OK(gnv_mem_free(buf));
	gnv_close(file);
}
END_TEST

/* A command is planned up to the registered part's end, but delivers up to its block's end. */
START_TEST(an_unverified_read_may_run_out_of_registered_memory)
{
	const size_t registered_bytes = 64 * KIB;
	const Bytes dense = pattern(MIB, 3);
	gnv_file *file = open_file(unit_path("dense"), O_RDWR | O_CREAT, GNV_NO_VERIFY);
	uint8_t *out = device_bytes(4 * registered_bytes);

	ck_assert_int_eq(gnv_pwrite(file, dense.data(), dense.size(), 0), MIB);
	GNV_OK(gnv_mem_register(file, out, registered_bytes));
	gnv_view view = take_view(file, 1, 16);

	for (int how = 0; how < NHOWS; how++) {
		Jobs jobs;

		jobs.out_bytes = registered_bytes - 1000;
		jobs.add(28 * BLOCK * how, 24 * BLOCK);
		run_calls(jobs, view, out, How(how));
		jobs.check(out, dense);
	}
	GNV_OK(gnv_view_put(view, NULL));
	GNV_OK(gnv_mem_free(out));
	gnv_close(file);
}
END_TEST

START_TEST(reads_stop_at_the_end_of_the_file)
{
	const Bytes contents = pattern(10000, 2);
	int fd = open(unit_path("file"), O_RDWR | O_CREAT, 0600);

	write_at(fd, contents, 0); /* with no fsync, and no close */
	gnv_file *file = open_file(unit_path("file"));
	gnv_view view = take_view(file, 1, 16);
	uint8_t *out = device_bytes(4 * BLOCK);

	for (int how = 0; how < NHOWS; how++) {
		Jobs jobs;

		for (uint64_t off : { 8192, 10000, 20000 })
			jobs.add(off, BLOCK);
		run_calls(jobs, view, out, How(how));
		ck_assert_int_eq(jobs.list[0].result, 1808);
		jobs.check(out, contents);
	}
	GNV_OK(gnv_view_put(view, NULL));
	gnv_close(file);
	close(fd);
}
END_TEST

/* A MiB of a file that is noise at the start of each, and a hole after it. */
static Bytes sparse_mib(size_t off, size_t len_bytes = MIB)
{
	Bytes bytes = pattern(20 * BLOCK, 3, off);

	bytes.resize(len_bytes);
	return bytes;
}

/* Only the first case is full size, and only on `local`. */
START_TEST(a_block_reads_a_gigabyte_from_and_to_odd_places)
{
	const size_t most = scaled(on_volume() ? 64 * MIB : GIB) + 13;
	int fd = open(unit_path("file"), O_RDWR | O_CREAT, 0600);

	for (size_t off = 0; off < most + MIB; off += MIB)
		write_at(fd, sparse_mib(off, 20 * BLOCK), off);
	close(fd);
	gnv_file *file = open_file(unit_path("file"));
	gnv_view view = take_view(file, 1, 64);
	uint8_t *out;

	CUDA_OK(cudaMallocManaged(&out, most + 2 * BLOCK));
	for (int i = 0; i < 4; i++) {
		const size_t off = i % 2 ? 42862 : 8, n = i ? scaled(4 * MIB) + 13 : most;
		Jobs jobs;

		jobs.add(off, n, BLOCK, i / 2);
		run_calls(jobs, view, out, BY_BLOCK, false, 64);
		const uint8_t *got = out + jobs.list[0].at;

		ck_assert_int_eq(jobs.list[0].result, n);
		ck_assert(got[-1] == GUARD && got[n] == GUARD);
		for (size_t at = off, len; at < off + n; at += len) {
			len = std::min<size_t>(MIB - at % MIB, off + n - at);
			expect_bytes(got + (at - off), &sparse_mib(at - at % MIB)[at % MIB], len);
		}
	}
	GNV_OK(gnv_view_put(view, NULL));
	gnv_close(file);
}
END_TEST

START_TEST(the_callers_of_a_read_that_fails_all_get_the_error)
{
	gnv_file *file = open_file(unit_pattern_file("file", BLOCK, 4));
	uint8_t *out = device_bytes(BLOCK);

	for (How how : { BY_WARP, BY_BLOCK, BY_GATHER, BY_TICKETS }) {
		gnv_view view = take_view(file, 1, 16);
		Jobs jobs;

		jobs.add(UINT64_MAX - 100, 8);
		jobs.add(0, 8);
		run_calls(jobs, view, out, how);
		ck_assert(jobs.list[0].result == -EINVAL && jobs.list[1].result == 8);
		expect_refusal(gnv_view_put(view, NULL), -EINVAL, "negative");
	}
	gnv_close(file);
}
END_TEST

START_TEST(the_counters_add_up)
{
	gnv_file *file = open_file(unit_pattern_file("file", 256 * BLOCK, 5));
	gnv_view view = take_view(file, 1, 4);
	Jobs jobs;

	for (size_t i = 0; i < 64; i++)
		jobs.add(4 * i * BLOCK, i ? 100 : 3 * BLOCK);
	ck_assert_uint_eq(stats_of(view).commands, 0);
	run_calls(jobs, view, device_bytes(jobs.out_bytes), BY_GATHER);
	const gnv_stats live = stats_of(view);

	ck_assert_uint_ge(live.commands, 64);
	ck_assert_uint_eq(live.completions, live.commands);
	ck_assert_uint_eq(live.bytes_staged, 63 * 100 + 3 * BLOCK);
	ck_assert(live.doorbells > 0 && live.doorbells <= live.commands);
	ck_assert(live.polls > live.idle_polls && live.polls - live.idle_polls <= live.completions);
	ck_assert(live.latency_p50_ns > 0 && live.latency_p50_ns <= live.latency_p999_ns);
	ck_assert(!live.errors && !live.resets && !live.bytes_written && !live.cache_misses);
	ck_assert_uint_eq(stats_of(file).commands, 0);
	GNV_OK(gnv_view_put(view, NULL));
	const gnv_stats after = stats_of(file);

	ck_assert_mem_eq(&after, &live, sizeof(live));
	gnv_close(file);
}
END_TEST

/* With _i, another view keeps the queues in use, so their slots come back only after that one. */
START_TEST(a_put_drains_and_takes_back_what_was_never_awaited)
{
	const Bytes contents = pattern(32 * BLOCK, 6);
	gnv_file *file = open_file(unit_pattern_file("file", contents.size(), 6));
	void *buf;
	uint8_t *out = in_place_bytes(file, contents.size(), &buf);
	gnv_view other = _i ? take_view(file, 1, 16) : gnv_view{};
	uint64_t first = 0;

	for (int round = 0; round < (in_guest() ? 3 : 6); round++) {
		gnv_view view = take_view(file, 1, 16);

		CUDA_OK(cudaMemset(buf, GUARD, contents.size()));
		leak_tickets<<<1, 32>>>(view, out);
		CUDA_OK(cudaDeviceSynchronize());
		uint64_t started = stats_of(view).commands, landed = 0;

		GNV_OK(gnv_view_put(view, NULL));
		const Bytes got = fetch(buf, contents.size());

		for (size_t at = 0; at < got.size(); at += BLOCK)
			landed += library_encrypts() /* only an await decrypts */
					  ? memcmp(&got[at], &got[at + 1], BLOCK - 1) != 0
					  : !memcmp(&got[at], &contents[at], BLOCK);
		ck_assert_uint_eq(landed, started);
		first = round ? first : started;
		ck_assert_uint_gt(first, 0);
		if (!_i || round > 2)
			ck_assert_uint_eq(started, first);
		if (_i && round == 2) {
			Jobs jobs;

			jobs.add_ragged(128, contents.size(), 6);
			uint8_t *elsewhere = device_bytes(jobs.out_bytes);

			run_calls(jobs, other, elsewhere, BY_TICKETS);
			jobs.check(elsewhere, contents);
			GNV_OK(gnv_view_put(other, NULL));
		}
	}
	GNV_OK(gnv_mem_free(buf));
	gnv_close(file);
}
END_TEST

/* The memory is freed with no gnv_mem_free(), and the simulator gives the same address again. */
START_TEST(a_new_view_spares_the_pages_of_a_buffer_that_was_freed)
{
	const Bytes contents = pattern(32 * BLOCK, 9);
	gnv_file *file = open_file(unit_pattern_file("file", contents.size(), 9));
	uint8_t *old = allocate(file, REGISTERED, MIB);
	Jobs jobs;

	CUDA_OK(cudaFree(old));
	uint8_t *out = device_bytes(MIB);
	gnv_view view = take_view(file, 1, 16);

	jobs.add(0, contents.size(), 64 * KIB);
	run_calls(jobs, view, out, BY_BLOCK);
	ck_assert_uint_eq(stats_of(view).bytes_in_place, 0);
	GNV_OK(gnv_view_put(view, NULL));
	jobs.check(out, contents);
	GNV_OK(gnv_mem_free(old));
	gnv_close(file);
}
END_TEST

static Bytes sample(size_t number)
{
	return pattern(number % 7 ? number * 37 % 9000 : 0, number);
}

/* A list of `count`, which goes round `nfiles` files. Each entry gets a lease of its own, so this
 * is as much work for a view as distinct files, with no need for as many descriptors. */
static std::vector<gnv_file *> open_samples(size_t count, size_t nfiles)
{
	const std::string folder = unit_path("");
	std::vector<gnv_file *> files;

	for (size_t i = 0; i < nfiles; i++) {
		const std::string path = folder + std::to_string(i);
		int fd = open(path.c_str(), O_WRONLY | O_CREAT, 0600);

		write_at(fd, sample(i), 0);
		close(fd);
		files.push_back(open_file(path.c_str()));
	}
	while (files.size() < count)
		files.push_back(files[files.size() % nfiles]);
	return files;
}

START_TEST(one_view_reads_many_files)
{
	const size_t nfiles =
		std::stoul(setting("GNV_TEST_FILES", std::to_string(20 + scaled(480))));
	const auto files =
		open_samples(on_volume() && nfiles <= 500 ? 4 * nfiles : scaled(50000), nfiles);
	uint64_t seed = 7;

	for (uint64_t cache_bytes : { 0, 1 << 20 }) {
		const gnv_view_options options = view_options(1, 64, cache_bytes);
		gnv_view view;
		Jobs jobs;

		GNV_OK(gnv_view_get_many(files.data(), files.size(), &options, &view));
		for (size_t i = 0; i < 64 + scaled(960); i++) {
			jobs.add(i % 3, 9000);
			jobs.list.back().file =
				i ? unit_random(&seed) % files.size() : files.size() - 1;
		}
		uint8_t *out = device_bytes(jobs.out_bytes);

		run_calls(jobs, on_expected_path(view), out, cache_bytes ? BY_GATHER : BY_TICKETS);
		GNV_OK(gnv_view_put(view, NULL));
		jobs.check_each(out, [&](const Job &job) { return sample(job.file % nfiles); });
	}
	for (size_t i = 0; i < nfiles; i++)
		gnv_close(files[i]);
}
END_TEST

static __global__ void list_sizes(gnv_view view, uint64_t *sizes)
{
	/* Each file's view knows of them all. */
	for (size_t i = 0; i < gnv_view_nfiles(view); i++) {
		view = gnv_view_file(view, i);
		sizes[i] = view.size;
	}
}

START_TEST(a_kernel_can_count_a_views_files_and_learn_their_sizes)
{
	const auto files = open_samples(3, 3);

	for (size_t nfiles : { 1, 3 }) {
		std::vector<uint64_t> want(files.size() + 1, UINT64_MAX);
		uint64_t *sizes = on_device(want);
		const size_t len_bytes = want.size() * sizeof(*sizes);
		const gnv_view_options options = view_options(1, 16);
		gnv_view view;

		GNV_OK(gnv_view_get_many(files.data(), nfiles, &options, &view));
		list_sizes<<<1, 1>>>(view, sizes);
		GNV_OK(gnv_view_put(view, NULL));
		for (size_t i = 0; i < nfiles; i++)
			want[i] = sample(i).size();
		expect_bytes(fetch(sizes, len_bytes).data(), (uint8_t *)want.data(), len_bytes);
	}
	for (gnv_file *file : files)
		gnv_close(file);
}
END_TEST

START_TEST(bad_lists_of_files_and_bad_indices_into_them_are_refused)
{
	gnv_file *files[] = { open_file(unit_pattern_file("file", 10, 8)), NULL };
	gnv_view view;
	Jobs jobs;

	expect_refusal(gnv_view_get_many(files, 0, NULL, &view), -EINVAL, "at least one");
	expect_refusal(gnv_view_get_many(files, 2, NULL, &view), -EBADF, "file 1");
	expect_refusal(gnv_view_get_many(files, 65537, NULL, &view), -EMFILE, "65536");
	if (on_volume()) {
		GNV_OK(gnv_open("/proc/self/exe", O_RDONLY, 0, &files[1]));
		expect_refusal(gnv_view_get_many(files, 2, NULL, &view), -EXDEV, "file 1");
		gnv_close(files[1]);
	}
	view = take_view(files[0], 1, 16);
	jobs.add(0, 10);
	jobs.add(0, 10);
	jobs.list[1].file = 1;
	run_calls(jobs, view, device_bytes(jobs.out_bytes), BY_GATHER);
	ck_assert(jobs.list[0].result == 10 && jobs.list[1].result == -ERANGE);
	expect_refusal(gnv_view_put(view, NULL), -ERANGE, "past the view's last");
	gnv_close(files[0]);
}
END_TEST

static void add_read_tests(TCase *tests)
{
	tcase_add_loop_test(tests, every_call_reads_a_sparse_file, 0, 1 + on_ssd());
	tcase_add_test(tests, an_unverified_read_may_run_out_of_registered_memory);
	tcase_add_loop_test(tests, a_put_drains_and_takes_back_what_was_never_awaited, 0,
			    2 - in_guest());
	if (in_guest())
		return;
	tcase_add_test(tests, reads_stop_at_the_end_of_the_file);
	tcase_add_test(tests, a_block_reads_a_gigabyte_from_and_to_odd_places);
	tcase_add_test(tests, the_callers_of_a_read_that_fails_all_get_the_error);
	tcase_add_test(tests, the_counters_add_up);
	tcase_add_test(tests, a_new_view_spares_the_pages_of_a_buffer_that_was_freed);
	tcase_add_test(tests, one_view_reads_many_files);
	tcase_add_test(tests, a_kernel_can_count_a_views_files_and_learn_their_sizes);
	tcase_add_test(tests, bad_lists_of_files_and_bad_indices_into_them_are_refused);
}
