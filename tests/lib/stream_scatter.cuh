/* gnv_stream_scatter(). A part of test_stream.cu. */
#ifndef TESTS_LIB_STREAM_SCATTER_CUH
#define TESTS_LIB_STREAM_SCATTER_CUH

#include <sys/resource.h>
#include <thread>

#include "tests/lib/views.cuh"

struct Scatter {
	std::vector<gnv_file *> files;
	std::vector<gnv_segment> segments;
	std::vector<ssize_t> results;

	~Scatter()
	{
		for (gnv_file *file : files)
			gnv_close(file);
	}

	static const char *path(size_t index)
	{
		return unit_path(("file" + std::to_string(index)).c_str());
	}

	void open_next(unsigned flags = 0)
	{
		files.push_back(open_file(path(files.size()), O_RDWR | O_CREAT, flags));
	}

	void add(size_t file, size_t off, size_t n, void *buf)
	{
		segments.push_back({ (uint32_t)file, 0, (off_t)off, n, buf });
	}

	int enqueue(uint32_t direction)
	{
		results.assign(files.size(), 12345);
		const gnv_scatter_list list = { sizeof(list),  direction,       files.data(),
						files.size(),  segments.data(), segments.size(),
						results.data() };

		return gnv_stream_scatter(&list, NULL);
	}

	void run(gnv_direction direction, const std::vector<ssize_t> &want)
	{
		GNV_OK(enqueue(direction));
		CUDA_OK(cudaDeviceSynchronize());
		for (size_t i = 0; i < files.size(); i++)
			ck_assert_msg(results[i] == want[i], "file %zu gave %zd, not %zd", i,
				      results[i], want[i]);
	}

	/* Mostly adjacent segments in a shuffled order. Their buffers count from NULL, with guards
	 * between. Returns the room that they take. */
	size_t draw(size_t count, size_t most_bytes, bool may_overlap, uint64_t *seed)
	{
		std::vector<size_t> ends(files.size());
		size_t room = 0;

		segments.clear();
		while (count--) {
			const size_t file = unit_random(seed) % files.size();
			const size_t sizes[] = { 100, 3 * BLOCK, most_bytes };
			const size_t unit = unit_random(seed) % 4 ? 1 : BLOCK;
			const size_t limit = sizes[unit_random(seed) % 3];
			const size_t n = unit_random(seed) % limit / unit * unit;

			if (unit_random(seed) % 4 == 0)
				ends[file] = round_up(ends[file] + unit_random(seed) % limit, unit);
			if (may_overlap && unit_random(seed) % 8 == 0)
				ends[file] -= std::min(ends[file], n / 2);
			room = round_up(room + 1, unit);
			add(file, ends[file], n, (void *)room);
			ends[file] += n;
			room += n;
		}
		for (size_t i = segments.size(); i > 1; i--)
			std::swap(segments[i - 1], segments[unit_random(seed) % i]);
		return room + 1;
	}
};

/* Even seeds make small calls, and odd ones large. */
START_TEST(random_lists_write_and_read_what_a_model_does)
{
	const size_t count = _i % 2 ? 300 : 40, most_bytes = _i % 2 ? scaled(200000) + 5000 : 60000;
	const int kinds[] = { DEVICE, DEVICE_BUFFER, PINNED };
	std::vector<Bytes> models;
	uint64_t seed = _i;
	Scatter scatter;

	set_schedule(_i * 10);
	for (size_t i = 0; i < 5; i++) {
		models.push_back(make_ragged_file(Scatter::path(i), i * 40001, seed + i));
		scatter.open_next();
	}
	for (const gnv_direction direction : { GNV_WRITE, GNV_READ }) {
		const bool reads = direction == GNV_READ;
		Bytes memory =
			pattern(scatter.draw(count + reads * count / 2, most_bytes, reads, &seed),
				direction);
		uint8_t *buf = allocate(scatter.files[0], kinds[_i % 3], memory.size());
		std::vector<ssize_t> want(models.size());

		CUDA_OK(cudaMemcpy(buf, memory.data(), memory.size(), cudaMemcpyDefault));
		for (gnv_segment &segment : scatter.segments) {
			uint8_t *bytes = &memory[(size_t)segment.buf];
			Bytes &model = models[segment.file];

			if (!reads && segment.n)
				model.resize(std::max(model.size(), segment.off + segment.n));
			const size_t off = std::min<size_t>(segment.off, model.size());
			const size_t n = std::min(segment.n, model.size() - off);

			std::copy_n(reads ? model.data() + off : bytes, n,
				    reads ? bytes : model.data() + off);
			want[segment.file] += (ssize_t)n;
			segment.buf = buf + (size_t)segment.buf;
		}
		scatter.run(direction, want);
		expect_bytes(fetch(buf, memory.size()), memory);
		for (size_t i = 0; i < models.size(); i++)
			expect_bytes(read_bytes(scatter.files[i], models[i].size() + 1, 0),
				     models[i]);
	}
}
END_TEST

/* A file is one KV block: a page from each layer's tensor. No byte may cross the bus twice. */
START_TEST(pages_that_are_adjacent_in_their_files_take_one_launch)
{
	const size_t nlayers = 32, nfiles = scaled(4) + 1, page = _i ? 18432 : 64 * KIB;
	const ssize_t file_bytes = (ssize_t)(nlayers * page);
	std::vector<uint8_t *> layers;
	Scatter scatter;

	for (size_t layer = 0; layer < nlayers; layer++)
		layers.push_back(on_device(pattern(nfiles * page, layer)));
	for (size_t i = 0; i < nfiles; i++) {
		scatter.open_next();
		for (size_t layer = 0; layer < nlayers; layer++)
			scatter.add(i, layer * page, page, layers[layer] + i * page);
	}
	scatter.run(GNV_WRITE, std::vector<ssize_t>(nfiles, file_bytes));
	expect_bytes(read_bytes(scatter.files.back(), page, 7 * (off_t)page),
		     pattern(page, 7, (nfiles - 1) * page));
	for (uint8_t *layer : layers)
		CUDA_OK(cudaMemset(layer, 0, nfiles * page));
	const bool counts_blocks = expected_path() == "proxy";
	const uint64_t nblocks = counts_blocks ? volume_stats(scatter.files[0]).proxy_blocks : 0;
#ifdef GNV_SIMULATED
	const uint64_t nlaunches = simt_get_counters().launches;
#endif

	scatter.run(GNV_READ, std::vector<ssize_t>(nfiles, file_bytes));
#ifdef GNV_SIMULATED
	ck_assert_uint_eq(simt_get_counters().launches, nlaunches + 1);
#endif
	if (counts_blocks)
		ck_assert_uint_eq(volume_stats(scatter.files[0]).proxy_blocks - nblocks,
				  nfiles * file_bytes / BLOCK);
	for (size_t layer = 0; layer < nlayers; layer++)
		expect_bytes(fetch(layers[layer], nfiles * page), pattern(nfiles * page, layer));
}
END_TEST

START_TEST(a_file_that_fails_or_is_short_spares_the_others)
{
	const size_t n = 3 * BLOCK + 1;
	uint8_t *buf = on_device(pattern(4 * n, 1));
	rlimit limit;
	Scatter scatter;

	for (size_t i = 0; i < 4; i++) {
		scatter.open_next();
		scatter.add(i, 0, n, buf + i * n);
	}
	scatter.add(1, n, 2, buf + 4 * n); /* past the allocation */
	scatter.add(2, GIB, 1, buf);
	scatter.open_next();
	ck_assert_int_eq(getrlimit(RLIMIT_FSIZE, &limit), 0);
	limit.rlim_cur = GIB;
	ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &limit), 0);
	scatter.run(GNV_WRITE, { n, -EFAULT, -EFBIG, n, 0 });
	ck_assert(!gnv_size(scatter.files[1]) && !gnv_size(scatter.files[2]));
	ck_assert_int_eq(truncate(Scatter::path(0), 5), 0);
	CUDA_OK(cudaMemset(buf, GUARD, 4 * n));
	scatter.run(GNV_READ, { 5, 0, 0, n, 0 });

	Bytes want(4 * n, GUARD);

	unit_pattern(want.data(), 5, 0, 1);
	unit_pattern(&want[3 * n], n, 3 * n, 1);
	expect_bytes(fetch(buf, 4 * n), want);
}
END_TEST

START_TEST(bad_lists_are_refused_with_their_cause_and_move_nothing)
{
	uint8_t *buf = device_bytes(BLOCK);
	Scatter scatter;
	const auto refused = [&](gnv_segment segment, int err, const char *words) {
		scatter.segments.assign({ { 0, 0, 10, 10, buf }, segment });
		expect_refusal(scatter.enqueue(GNV_WRITE), err, words);
	};

	GNV_OK(scatter.enqueue(GNV_READ));
	expect_refusal(gnv_stream_scatter(NULL, NULL), -EFAULT, "NULL");
	scatter.open_next();
	scatter.run(GNV_WRITE, { 0 });
	expect_refusal(scatter.enqueue(GNV_WRITE + 1), -EINVAL, "direction");
	refused({ 1, 0, 0, 1, buf }, -EINVAL, "segment 1 names file 1");
	refused({ 0, 1, 0, 1, buf }, -EINVAL, "reserved");
	refused({ 0, 0, -1, 1, buf }, -EINVAL, "negative");
	refused({ 0, 0, 20, SIZE_MAX, buf }, -EINVAL, "SSIZE_MAX");
	refused({ 0, 0, 0, 1, NULL }, -EFAULT, "NULL");
	refused({ 0, 0, 0, 11, buf }, -EINVAL, "two segments write the byte at 10");
#ifdef GNV_SIMULATED /* some GPUs reach it */
	refused({ 0, 0, 0, 1, &buf }, -EINVAL, "cannot reach");
#endif
	scatter.files.push_back(scatter.files[0]);
	refused({ 1, 0, 0, 1, buf }, -EINVAL, "twice");
	scatter.files[1] = open_file(Scatter::path(0));
	refused({ 1, 0, 0, 1, buf }, -EBADF, "file 1");
	if (on_volume()) {
		gnv_close(scatter.files[1]);
		GNV_OK(gnv_open("/proc/self/exe", O_RDONLY, 0, &scatter.files[1]));
		expect_refusal(scatter.enqueue(GNV_READ), -EXDEV, "file 1");
	}
	CUDA_OK(cudaDeviceSynchronize());
	ck_assert_int_eq(gnv_size(scatter.files[0]), 0);
}
END_TEST

/* Two of its runs share a block, and the last is so far off that no volume here could reserve all
 * that lies between. */
START_TEST(readers_see_all_of_a_files_writes_or_none)
{
	const size_t n = 9000, offs[] = { 5, 5 + n, 2 * n + 50, 100 * GIB };
	uint8_t *buf = device_bytes(ARRAY_SIZE(offs) * n);
	Scatter writer, reader;
	std::atomic<bool> done{ false };

	writer.open_next();
	reader.open_next();
	for (size_t i = 0; i < ARRAY_SIZE(offs); i++)
		writer.add(0, offs[i], n, buf + i * n);
	CUDA_OK(cudaMemset(buf, 1, ARRAY_SIZE(offs) * n));
	writer.run(GNV_WRITE, { ARRAY_SIZE(offs) * n });
	std::thread watcher([&] {
		Bytes seen(ARRAY_SIZE(offs) * n);
		gnv_range ranges[ARRAY_SIZE(offs)];

		while (!done) {
			for (size_t i = 0; i < ARRAY_SIZE(offs); i++)
				ranges[i] = { &seen[i * n], n, (off_t)offs[i], 0 };
			if (gnv_pread_ranges(reader.files[0], ranges, ARRAY_SIZE(ranges)) ||
			    seen != Bytes(seen.size(), seen[0]))
				ck_abort_msg("a reader saw part of a list");
		}
	});

	for (int byte = 2; byte < 20; byte++) {
		CUDA_OK(cudaMemset(buf, byte, ARRAY_SIZE(offs) * n));
		writer.run(GNV_WRITE, { ARRAY_SIZE(offs) * n });
	}
	done = true;
	watcher.join();
}
END_TEST

/* Each segment is a run with an extent of its own, and so the extents stay in host memory. */
START_TEST(a_list_may_have_more_runs_than_device_memory_takes)
{
	const size_t count = 33000;
	const Bytes contents = pattern(2 * count, 1);
	uint8_t *buf = device_bytes(count);
	Scatter scatter;
	Bytes want;

	unit_pattern_file("file0", contents.size(), 1);
	scatter.open_next(GNV_NO_VERIFY);
	for (size_t i = 0; i < count; i++) {
		scatter.add(0, 2 * i, 1, buf + i);
		want.push_back(contents[2 * i]);
	}
	scatter.run(GNV_READ, { count });
	expect_bytes(fetch(buf, count), want);
}
END_TEST

static void add_scatter_tests(TCase *tests)
{
	tcase_add_loop_test(tests, random_lists_write_and_read_what_a_model_does, 0,
			    in_guest() ? 1 : 4);
	if (in_guest())
		return;
	tcase_add_loop_test(tests, pages_that_are_adjacent_in_their_files_take_one_launch, 0, 2);
	tcase_add_test(tests, a_file_that_fails_or_is_short_spares_the_others);
	tcase_add_test(tests, bad_lists_are_refused_with_their_cause_and_move_nothing);
	if (on_volume())
		tcase_add_test(tests, readers_see_all_of_a_files_writes_or_none);
	if (on_volume() && scaled(1))
		tcase_add_test(tests, a_list_may_have_more_runs_than_device_memory_takes);
}

#endif
