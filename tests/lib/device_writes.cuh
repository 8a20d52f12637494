/* Write views. A part of test_device.cu. */
#include <sys/mman.h>

#include "tests/lib/calls.cuh"
#include "tests/lib/views.cuh"

/* Through read(2), and through the library, which checks each block against its checksum. */
static void expect_file(gnv_file *file, const Bytes &want)
{
	int fd = open(unit_path("file"), O_RDONLY);
	Bytes got(want.size() + 1);

	got.resize(pread(fd, got.data(), got.size(), 0));
	close(fd);
	expect_bytes(got, want);
	expect_bytes(read_bytes(file, want.size() + 1, 0), want);
}

static void apply_writes(Bytes &contents, const Jobs &jobs, const Bytes &source)
{
	for (const Job &job : jobs.list) {
		ck_assert_int_eq(job.result, job.n);
		contents.resize(std::max<size_t>(contents.size(), job.n ? job.off + job.n : 0));
		std::copy_n(&source[job.at], job.n, contents.begin() + (ptrdiff_t)job.off);
	}
}

/* Cuts a range into pieces that gnv_write() takes, and leaves one in five unwritten. */
static Jobs pieces_of(uint64_t off, uint64_t n, uint64_t most_blocks, uint64_t *seed)
{
	Jobs jobs;

	for (uint64_t end = off + n, len; off < end; off += len) {
		uint64_t kind = unit_random(seed) % 5;

		len = std::min((1 + unit_random(seed) % most_blocks) * BLOCK - off % BLOCK,
			       end - off);
		if (kind || jobs.list.empty())
			jobs.add(off, len, kind > 2 ? BLOCK : 16,
				 kind > 2 ? off % BLOCK : kind * kind);
	}
	return jobs;
}

START_TEST(every_call_writes_any_range_and_spares_the_rest)
{
	const struct {
		uint64_t off, n;
	} ranges[] = {
		{ 5000, 80 * BLOCK + 77 },
		{ 0, 40 * BLOCK },
		{ 100, 200 },
		{ 4000, 200 },
		{ 2 * BLOCK, 1 },
		{ 130 * BLOCK + 9, 45 * BLOCK },
	};
	Bytes contents = pattern(100 * BLOCK + 3, 1);
	gnv_file *file = open_file(unit_pattern_file("file", contents.size(), 1), O_RDWR);
	uint64_t seed = 1, nwritten = 0;
	void *buf;
	uint8_t *src = in_place_bytes(file, MIB, &buf);

	set_schedule(20);
	for (int round = 0; round < (in_guest() ? 3 : 18); round++) {
		const How how = How((round + round / 6) % NWRITE_HOWS);
		const auto &range = ranges[round % 6];
		Jobs jobs = pieces_of(range.off, range.n, how == BY_THREAD ? 4 : 50, &seed);
		const Bytes source = pattern(jobs.out_bytes, 10 + round);
		gnv_view view =
			take_write_view(file, (off_t)range.off, range.n, round < 9 ? 64 : 2);

		CUDA_OK(cudaMemcpy(buf, source.data(), source.size(), cudaMemcpyDefault));
		run_calls(jobs, view, src, how, true, 76);
		if (on_volume() && round < 2)
			expect_file(file, contents);
		GNV_OK(gnv_view_put(view, NULL));
		apply_writes(contents, jobs, source);
		expect_file(file, contents);
		expect_bytes(fetch(buf, source.size()), source);
		for (const Job &job : jobs.list)
			nwritten += job.n;
	}
	ck_assert_uint_eq(stats_of(file).bytes_written, nwritten);
	GNV_OK(gnv_mem_free(buf));
	gnv_close(file);
}
END_TEST

START_TEST(aligned_blocks_of_a_buffer_are_written_in_place)
{
	gnv_file *file = open_file(unit_path("file"), O_RDWR | O_CREAT);
	const Bytes source = pattern(20 * BLOCK, 2);
	Bytes contents;
	void *buf;
	uint8_t *src = in_place_bytes(file, source.size(), &buf);
	gnv_view view = take_write_view(file, 0, 16 * BLOCK + 5);
	Jobs jobs;

	jobs.add(0, 8 * BLOCK, BLOCK);
	jobs.add(8 * BLOCK, 8 * BLOCK + 5, BLOCK, 1);
	CUDA_OK(cudaMemcpy(buf, source.data(), source.size(), cudaMemcpyDefault));
	run_calls(jobs, view, src, BY_WARP, true);
	ck_assert_uint_eq(stats_of(view).bytes_in_place, library_encrypts() ? 0 : 8 * BLOCK);
	ck_assert_uint_eq(stats_of(view).bytes_in_place + stats_of(view).bytes_staged,
			  16 * BLOCK + 5);
	expect_bytes(fetch(buf, source.size()), source);
	GNV_OK(gnv_view_put(view, NULL));
	apply_writes(contents, jobs, source);
	expect_file(file, contents);
	GNV_OK(gnv_mem_free(buf));
	gnv_close(file);
}
END_TEST

START_TEST(of_racing_writes_one_wins_each_block_and_a_later_write_wins_all)
{
	const size_t nblocks = 6;
	gnv_file *file = open_file(unit_path("file"), O_RDWR | O_CREAT);
	gnv_view view = take_write_view(file, 0, nblocks * BLOCK);
	Jobs racing, later;

	for (size_t i = 0; i < 24 + scaled(200); i++)
		racing.add(i % (nblocks - 1) * BLOCK, 2 * BLOCK);
	later.add(0, BLOCK);
	const Bytes source = pattern(racing.out_bytes, 3);

	set_schedule(20);
	run_calls(racing, view, on_device(source), BY_THREAD, true, 8);
	run_calls(later, view, on_device(pattern(later.out_bytes, 4)), BY_THREAD, true, 1);
	GNV_OK(gnv_view_put(view, NULL));
	const Bytes got = read_bytes(file, nblocks * BLOCK, 0);

	expect_bytes(got.data(), pattern(BLOCK, 4, later.list[0].at).data(), BLOCK);
	for (size_t off = BLOCK; off < got.size(); off += BLOCK)
		ck_assert(std::any_of(racing.list.begin(), racing.list.end(), [&](const Job &job) {
			return off - job.off < job.n &&
			       !memcmp(&got[off], &source[job.at + off - job.off], BLOCK);
		}));
	gnv_close(file);
}
END_TEST

START_TEST(an_open_descriptor_and_a_mapping_see_a_write_past_the_end)
{
	Bytes contents = pattern(100, 5);
	int fd = open(unit_pattern_file("file", 100, 5), O_RDONLY);
	auto *mapped = (uint8_t *)mmap(NULL, 4 * BLOCK, PROT_READ, MAP_SHARED, fd, 0);
	gnv_file *file = open_file(unit_path("file"), O_WRONLY);
	gnv_view view = take_write_view(file, 200, 3 * BLOCK);
	Jobs jobs;

	expect_bytes(mapped, contents.data(), 100);
	jobs.add(200, 3 * BLOCK);
	const Bytes source = pattern(jobs.out_bytes, 6);

	gnv_close(file); /* the view outlives it */
	run_calls(jobs, view, on_device(source), BY_BLOCK, true);
	GNV_OK(gnv_view_put(view, NULL));
	apply_writes(contents, jobs, source);
	ck_assert_int_eq(lseek(fd, 0, SEEK_END), contents.size());
	expect_bytes(mapped, contents.data(), contents.size());
	munmap(mapped, 4 * BLOCK);
	close(fd);
}
END_TEST

/* Beside each bad write is a good one of the head, which even `local` keeps until the put. */
START_TEST(a_bad_write_or_a_discard_publishes_nothing)
{
	const uint64_t off = 100, end = 3 * BLOCK + 50;
	const struct {
		uint64_t off, n;
		const char *words;
	} cases[] = {
		{ BLOCK + 1, BLOCK - 1, "part of a block" },
		{ BLOCK, BLOCK + 1, "part of a block" },
		{ off, 10, "part of a block" },
		{ 0, BLOCK, "outside" },
		{ 3 * BLOCK, BLOCK, "outside" },
		{ 0 - BLOCK, BLOCK, "outside" },
		{ BLOCK, 0 - BLOCK, "outside" },
		{ 0, 0, NULL },
	};
	const Bytes contents = pattern(2 * BLOCK, 7);
	gnv_file *file = open_file(unit_pattern_file("file", contents.size(), 7), O_RDWR);
	uint8_t *src = on_device(pattern(4 * BLOCK, 8));

	for (const auto &bad : cases) {
		gnv_view view = take_write_view(file, off, end - off);
		Jobs jobs;

		jobs.add(off, (on_volume() ? end : BLOCK) - off);
		jobs.list.push_back({ bad.off, bad.n, 0, -1, 0 });
		run_calls(jobs, view, src, How((&bad - cases) % NWRITE_HOWS), true, 32);
		ck_assert_int_eq(jobs.list[0].result, jobs.list[0].n);
		ck_assert_int_eq(jobs.list[1].result, bad.words ? -EINVAL : 0);
		if (bad.words)
			expect_refusal(gnv_view_put(view, NULL), -EINVAL, bad.words);
		else
			GNV_OK(gnv_view_discard(view, NULL));
		expect_file(file, contents);
	}
	gnv_close(file);
}
END_TEST

START_TEST(a_view_goes_one_way)
{
	gnv_file *file = open_file(unit_pattern_file("file", BLOCK, 9), O_RDWR);
	uint8_t *buf = device_bytes(2 * BLOCK);
	Jobs jobs;

	jobs.add(0, BLOCK);
	for (bool writes : { false, true }) {
		gnv_view view = writes ? take_view(file, 1, 64) : take_write_view(file, 0, BLOCK);

		run_calls(jobs, view, buf, BY_WARP, writes);
		ck_assert_int_eq(jobs.list[0].result, -EBADF);
		expect_refusal(gnv_view_put(view, NULL), -EBADF,
			       writes ? "wrote to a read view" : "read from a write view");
	}
	expect_file(file, pattern(BLOCK, 9));
	gnv_close(file);
}
END_TEST

START_TEST(bad_write_views_are_refused_and_unwritten_ones_change_nothing)
{
	const gnv_view_options cached = view_options(0, 0, MIB);
	gnv_file *reader = open_file(unit_pattern_file("file", 10, 10));
	gnv_file *file = open_file(unit_path("file"), O_RDWR);
	gnv_view view;

	expect_refusal(gnv_view_get_writable(reader, 0, 1, NULL, &view), -EBADF, "writing");
	expect_refusal(gnv_view_get_writable(file, -1, 1, NULL, &view), -EINVAL, "negative");
	expect_refusal(gnv_view_get_writable(file, 1, INT64_MAX, NULL, &view), -EFBIG, "largest");
	expect_refusal(gnv_view_get_writable(file, 0, 1, &cached, &view), -EINVAL, "no cache");
	if (on_volume())
		ck_assert_int_eq(gnv_view_get_writable(file, 0, 1024 * GIB, NULL, &view), -ENOSPC);
	GNV_OK(gnv_view_put(take_write_view(file, 5000, 0), NULL));
	GNV_OK(gnv_view_put(take_write_view(file, 5, 3 * BLOCK), NULL));
	expect_file(file, pattern(10, 10));
	gnv_close(reader);
	gnv_close(file);
}
END_TEST

#ifdef GNV_SIMULATED
START_TEST(a_crashed_kernel_publishes_nothing)
{
	gnv_file *file = open_file(unit_pattern_file("file", 2 * BLOCK, 11), O_RDWR);
	Jobs jobs;

	jobs.add(1, on_volume() ? 3 * BLOCK : 100);
	gnv_view view = take_write_view(file, 1, jobs.list[0].n);

	run_calls(jobs, view, on_device(pattern(jobs.out_bytes, 12)), BY_WARP, true);
	crash<<<1, 1>>>();
	ck_assert_int_eq(gnv_view_put(view, NULL), -EIO);
	expect_file(file, pattern(2 * BLOCK, 11));
	gnv_close(file);
}
END_TEST

START_TEST(two_gpus_write_halves_of_a_file_and_read_each_others)
{
	setenv("GNV_SIMT_DEVICES", "2", 1);
	gnv_file *file = open_file(unit_path("file"), O_RDWR | O_CREAT);
	const size_t half = 9 * BLOCK + 11;
	gnv_view views[2];
	Bytes contents;

	for (int i = 0; i < 2; i++) {
		CUDA_OK(cudaSetDevice(i));
		views[i] = take_write_view(file, (off_t)(i * half), half);
	}
	for (int i = 0; i < 2; i++) {
		Jobs jobs;

		jobs.add(i * half, half);
		const Bytes source = pattern(jobs.out_bytes, 13 + i);

		CUDA_OK(cudaSetDevice(i));
		run_calls(jobs, views[i], on_device(source), BY_BLOCK, true);
		apply_writes(contents, jobs, source);
	}
	for (const gnv_view &view : views)
		GNV_OK(gnv_view_put(view, NULL));
	for (int i = 0; i < 2; i++) {
		CUDA_OK(cudaSetDevice(i));
		gnv_view view = take_view(file, 1, 64, MIB);
		uint8_t *out = device_bytes(half);
		const gnv_rows rows = { sizeof(rows),
					4,
					on_device(std::vector<int32_t>{ 1 - i }),
					1,
					out,
					half,
					0,
					0,
					0 };

		CUDA_OK(cudaSetDevice(1 - i));
		GNV_OK(gnv_view_gather(view, &rows, NULL));
		GNV_OK(gnv_view_put(view, NULL));
		expect_bytes(fetch(out, half).data(), &contents[(1 - i) * half], half);
	}
	gnv_close(file);
}
END_TEST
#endif

static void add_write_tests(TCase *tests)
{
	tcase_add_test(tests, every_call_writes_any_range_and_spares_the_rest);
	tcase_add_test(tests, of_racing_writes_one_wins_each_block_and_a_later_write_wins_all);
	if (in_guest())
		return;
	tcase_add_test(tests, aligned_blocks_of_a_buffer_are_written_in_place);
	tcase_add_test(tests, an_open_descriptor_and_a_mapping_see_a_write_past_the_end);
	tcase_add_test(tests, a_bad_write_or_a_discard_publishes_nothing);
	tcase_add_test(tests, a_view_goes_one_way);
	tcase_add_test(tests, bad_write_views_are_refused_and_unwritten_ones_change_nothing);
#ifdef GNV_SIMULATED
	tcase_add_test(tests, a_crashed_kernel_publishes_nothing);
	tcase_add_test(tests, two_gpus_write_halves_of_a_file_and_read_each_others);
#endif
}
