/* gnv_scatter(), and what the host engine promises of every call. A part of test_batch.cu. */
#include <sys/resource.h>

struct Scatter {
	std::vector<gnv_file *> files;
	std::vector<gnv_segment> segments;
	Results results;

	void add(size_t file, size_t off, size_t n, const void *buf)
	{
		segments.push_back({ (uint32_t)file, 0, (off_t)off, n, (void *)buf });
	}

	int run(uint32_t direction)
	{
		results.assign(files.size(), NO_EVENT);
		const gnv_scatter_list list = { sizeof(list),  direction,       files.data(),
						files.size(),  segments.data(), segments.size(),
						results.data() };

		return gnv_scatter(&list);
	}

	~Scatter()
	{
		for (gnv_file *file : files)
			gnv_close(file);
	}
};

static gnv_file *open_pattern(size_t salt, size_t size, int oflags = O_RDONLY)
{
	return open_file(unit_pattern_file(std::to_string(salt).c_str(), size, salt), oflags);
}

/* The last file is by another path, and so in another session. */
START_TEST(a_scatter_list_reads_many_files_into_any_memory)
{
	const size_t nfiles = 6, size = 70 * BLOCK + 9, lengths[] = { 1, 256, BLOCK, 9001, 90000 };
	Bytes want;
	Results moved(nfiles + 1);
	uint64_t seed = _i;
	Scatter list;

	for (size_t i = 0; i < nfiles; i++)
		list.files.push_back(open_pattern(i, size));
	setenv("GPUNVME_PATH", "local", 1);
	gnv_close(list.files.back());
	GNV_OK(gnv_open(unit_path("5"), O_RDONLY, 0, &list.files.back()));
	GNV_OK(gnv_open(unit_path("0"), O_RDONLY, 0, &list.files.emplace_back()));
	uint8_t *buf = allocate(list.files[0], _i, 2 * MIB);

	CUDA_OK(cudaMemcpy(buf, Bytes(2 * MIB, GUARD).data(), 2 * MIB, cudaMemcpyDefault));
	for (size_t i = 0; i < 60; i++) {
		size_t file = unit_random(&seed) % nfiles, n = lengths[i % ARRAY_SIZE(lengths)];
		size_t off = round_down(unit_random(&seed) % (size + BLOCK), i % 2 ? 1 : BLOCK);
		Bytes bytes = pattern(off < size ? std::min(n, size - off) : 0, file, off);

		list.add(file, off, n, buf + want.size());
		moved[file] += (ssize_t)bytes.size();
		bytes.resize(round_up(n, 4), GUARD);
		want.insert(want.end(), bytes.begin(), bytes.end());
	}
	GNV_OK(list.run(GNV_READ));
	ck_assert(list.results == moved);
	expect_bytes(fetch(buf, want.size()), want);
}
END_TEST

/* Rows that share blocks, pages that follow each other, a long range, and one past the end. */
START_TEST(a_scatter_list_writes_rows_and_pages_and_nothing_between_them)
{
	const size_t size = MIB, row = 160, nrows = 600;
	std::vector<Bytes> models = { pattern(size, 0), pattern(size, 1) };
	const Bytes source = pattern(MIB, 9);
	Results moved(2);
	size_t used = 0;
	Scatter list;

	list.files = { open_pattern(0, size, O_RDWR), open_pattern(1, size, O_RDWR) };
	uint8_t *buf = allocate(list.files[0], _i, MIB);
	auto add = [&](size_t file, size_t off, size_t n) {
		list.add(file, off, n, buf + used);
		models[file].resize(std::max(models[file].size(), off + n));
		std::copy_n(&source[used], n, &models[file][off]);
		moved[file] += (ssize_t)n;
		used += n;
	};

	CUDA_OK(cudaMemcpy(buf, source.data(), MIB, cudaMemcpyDefault));
	for (size_t page = 8; page--;)
		add(1, (3 + 4 * page) * BLOCK, 4 * BLOCK);
	add(1, 40 * BLOCK, 2 * BLOCK);
	add(1, 42 * BLOCK + 1, 100001);
	add(1, 42 * BLOCK + 100003, 5);
	add(1, size + 7, 70000);
	for (size_t i = 0; i < nrows; i++)
		add(0, i * 7919 % (size / row) * row, row);
	GNV_OK(list.run(GNV_WRITE));
	ck_assert(list.results == moved);
	for (size_t i = 0; i < 2; i++)
		expect_bytes(read_bytes(list.files[i], 2 * size, 0), models[i]);
}
END_TEST

START_TEST(a_file_that_fails_in_a_scatter_list_is_unchanged_and_spares_the_others)
{
	Scatter list;

	list.files = { open_pattern(0, MIB, O_RDWR), open_pattern(1, MIB, O_RDWR) };
	const Bytes bytes(100 * KIB, 'W');

	list.add(0, 0, bytes.size(), bytes.data());
	list.add(0, 200 * KIB, 2 * BLOCK, allocate(list.files[0], DEVICE, BLOCK));
	list.add(1, 5, bytes.size(), bytes.data());
	expect_refusal(list.run(GNV_WRITE), -EFAULT, "past the end");
	ck_assert(list.results == Results({ -EFAULT, (ssize_t)bytes.size() }));
	expect_bytes(read_bytes(list.files[0], MIB, 0), pattern(MIB, 0));
	expect_bytes(read_bytes(list.files[1], bytes.size(), 5), bytes);

	list.add(1, 6, 1, bytes.data());
	expect_refusal(list.run(GNV_WRITE), -EINVAL, "two segments");
	expect_refusal(gnv_scatter(NULL), -EFAULT, "NULL");
}
END_TEST

START_TEST(a_gather_sees_all_of_a_scatter_lists_rows_or_none)
{
	const size_t row = 256, nrows = 100;
	std::vector<int64_t> indices;
	std::atomic<bool> done{ false };
	Bytes source(row), got(nrows * row);
	gnv_rows rows = {};
	Scatter list;

	list.files = { open_pattern(0, 4 * MIB, O_RDWR) };
	for (size_t i = 0; i < nrows; i++)
		list.add(0, indices.emplace_back(i * 163) * row, row, source.data());
	GNV_OK(list.run(GNV_WRITE));
	std::thread writer([&] {
		for (uint8_t round = 1; round < 20; round++) {
			std::fill(source.begin(), source.end(), round);
			GNV_OK(list.run(GNV_WRITE));
		}
		done = true;
	});

	rows.size = sizeof(rows);
	rows.indices = indices.data();
	rows.nindices = nrows;
	rows.dst = got.data();
	rows.row_bytes = row;
	do {
		GNV_OK(gnv_gather(list.files[0], &rows));
		expect_bytes(got, Bytes(got.size(), got[0]));
	} while (!done);
	writer.join();
}
END_TEST

/* It never stores a value twice. */
START_TEST(a_source_that_changes_under_a_write_leaves_blocks_that_can_be_read)
{
	const size_t n = 256 * KIB;
	gnv_file *file = open_file(unit_path("file"), O_RDWR | O_CREAT, GNV_UNORDERED);
	uint8_t *buf = allocate(file, _i ? DEVICE_BUFFER : SHARED, n);
	std::atomic<uint64_t> count{ 0 };
	std::atomic<bool> done{ false };
	std::thread scribbler([&] {
		for (uint64_t value; !done; usleep(10)) {
			value = ++count;
			CUDA_OK(cudaMemcpy(buf + value * BLOCK % n, &value, sizeof(value),
					   cudaMemcpyDefault));
		}
	});

	for (int round = 0; round < 4 || count < 200; round++) {
		ck_assert_int_eq(gnv_pwrite(file, buf, n, 0), n);
		ck_assert_uint_eq(read_bytes(file, n, 0).size(), n);
	}
	done = true;
	scribbler.join();
	gnv_close(file);
}
END_TEST

/* Each file's entries overlap, and write the same bytes where they do. */
START_TEST(a_batch_has_a_thread_for_each_direction_however_many_files_it_has)
{
	const size_t nfiles = 20, size = 200 * KIB;
	const Bytes source = pattern(size, 99);
	std::vector<gnv_io> ios;
	Bytes got(nfiles * BLOCK);
	Results want;
	Scatter all;

	for (size_t i = 0; i < nfiles; i++) {
		gnv_file *file = all.files.emplace_back(open_pattern(i, size + BLOCK, O_RDWR));

		ios.push_back(entry(file, &got[i * BLOCK], BLOCK, size, ios.size()));
		for (size_t off : { 0, 100, 60000, 150000 })
			ios.push_back(entry(file, (void *)&source[off],
					    std::min<size_t>(off ? 90000 : 100, size - off), off,
					    ios.size(), GNV_WRITE));
	}
	for (const gnv_io &io : ios)
		want.push_back((ssize_t)io.n);
	gnv_batch *batch = start(ios);

	ck_assert(collect(batch, ios.size()) == want);
	ck_assert_uint_eq(count_threads("gnv-batch"), 2);
	GNV_OK(gnv_batch_finish(batch));
	for (size_t i = 0; i < nfiles; i++) {
		expect_bytes(&got[i * BLOCK], pattern(BLOCK, i, size).data(), BLOCK);
		expect_bytes(read_bytes(all.files[i], size, 0), source);
	}
}
END_TEST

/* With one buffer, the long reads queue for it. */
START_TEST(a_crowd_spreads_over_queues_and_each_read_sleeps_only_a_few_times)
{
	const size_t nthreads = 200, nreads = 10, size = MIB;
	const Bytes contents = pattern(size, 0);
	std::atomic<size_t> nwrong{ 0 }, nsleeps{ 0 }, ndone{ 0 };
	std::vector<std::thread> threads;
	std::atomic<bool> spread{ !on_volume() };
	pthread_barrier_t barrier;

	setenv("GPUNVME_BUFFERS", "1", 1);
	gnv_file *file = open_pattern(0, size);

	read_bytes(file, size, 0);
	eventually("the daemon lets the last test's process go",
		   [&] { return spread || volume_stats(file).connections == 1; });
	const uint64_t nqueues = spread ? 0 : volume_stats(file).queues;

	pthread_barrier_init(&barrier, NULL, nthreads);
	for (uint64_t t = 0; t < nthreads; t++)
		threads.emplace_back([&, seed = t]() mutable {
			rusage usage;

			pthread_barrier_wait(&barrier);
			for (size_t i = 0; i < nreads || !spread; i++, ndone++) {
				size_t off = round_down(unit_random(&seed) % (size / 2), 64 * KIB);
				Bytes got(i % 5 ? BLOCK : 40000);

				nwrong += gnv_pread(file, got.data(), got.size(), (off_t)off) !=
						  (ssize_t)got.size() ||
					  memcmp(got.data(), &contents[off], got.size()) != 0;
			}
			getrusage(RUSAGE_THREAD, &usage);
			nsleeps += usage.ru_nvcsw;
		});
	eventually("more queues", [&] { return spread || volume_stats(file).queues > nqueues; });
	spread = true;
	for (auto &thread : threads)
		thread.join();
	ck_assert_uint_eq(nwrong, 0);
	/* An SSD wakes nobody, so one thread naps for as long as it takes. */
	ck_assert_msg(on_ssd() || nsleeps < 8 * ndone, "%zu sleeps", nsleeps.load());
	gnv_close(file);
}
END_TEST

#ifdef GNV_SIMULATED
/* With _i the reads are small, scattered, and in a batch. */
START_TEST(a_read_into_device_memory_takes_at_most_a_launch_for_8_mib)
{
	const size_t n = _i ? 8 * MIB : 17 * MIB;
	gnv_file *file = open_pattern(0, n);
	uint8_t *buf = allocate(file, DEVICE_BUFFER, n);
	auto ios = adjacent(file, buf, n / BLOCK, BLOCK);
	const uint64_t before = simt_get_counters().launches;

	std::reverse(ios.begin(), ios.end());
	if (_i)
		GNV_OK(gnv_batch_finish(start(ios)));
	else
		ck_assert_int_eq(gnv_pread(file, buf, n, 0), n);
	ck_assert_uint_le(simt_get_counters().launches - before, n / (8 * MIB));
	ck_assert_uint_eq(stats_of(file).bytes_in_place, n);
	expect_bytes(fetch(buf, n), pattern(n, 0));
	gnv_close(file);
}
END_TEST
#endif

static void add_list_tests(TCase *tests)
{
	for (int kind : { PLAIN, SHARED, DEVICE, DEVICE_BUFFER }) {
		tcase_add_loop_test(tests, a_scatter_list_reads_many_files_into_any_memory, kind,
				    kind + 1);
		tcase_add_loop_test(tests,
				    a_scatter_list_writes_rows_and_pages_and_nothing_between_them,
				    kind, kind + 1);
	}
	tcase_add_test(tests,
		       a_file_that_fails_in_a_scatter_list_is_unchanged_and_spares_the_others);
	tcase_add_loop_test(tests,
			    a_source_that_changes_under_a_write_leaves_blocks_that_can_be_read, 0,
			    1 + has_peer_dma());
	tcase_add_test(tests, a_batch_has_a_thread_for_each_direction_however_many_files_it_has);
	tcase_add_test(tests, a_crowd_spreads_over_queues_and_each_read_sleeps_only_a_few_times);
	if (on_volume())
		tcase_add_test(tests, a_gather_sees_all_of_a_scatter_lists_rows_or_none);
#ifdef GNV_SIMULATED
	if (has_peer_dma() && scaled(64) > 1)
		tcase_add_loop_test(
			tests, a_read_into_device_memory_takes_at_most_a_launch_for_8_mib, 0, 2);
#endif
}
