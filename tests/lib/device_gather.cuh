/* Gathers, the cache and gnv::array. A part of test_device.cu. */
#include <cmath>
#include <numeric>

#include "tests/lib/views.cuh"

/* Gathers rows through a view, checks them, and returns how many commands it took. */
template <class Index>
static uint64_t gather(gnv_view view, const Bytes &contents, const std::vector<Index> &indices,
		       size_t row_bytes, size_t stride_bytes = 0, off_t first_off = 0)
{
	const size_t len_bytes = indices.size() * row_bytes;
	const uint64_t before = stats_of(view).commands;
	uint8_t *out = device_bytes(len_bytes + 32);
	const gnv_rows rows = { sizeof(rows),   sizeof(Index), on_device(indices),
				indices.size(), out + 16,      row_bytes,
				stride_bytes,   first_off,     0 };

	CUDA_OK(cudaMemset(out, GUARD, len_bytes + 32));
	GNV_OK(gnv_view_gather(view, &rows, NULL));
	const Bytes got = fetch(out, len_bytes + 32);

	ck_assert(got[15] == GUARD && got[16 + len_bytes] == GUARD);
	for (size_t i = 0; i < indices.size(); i++)
		expect_bytes(&got[16 + i * row_bytes],
			     &contents[first_off + indices[i] * std::max(stride_bytes, row_bytes)],
			     row_bytes);
	CUDA_OK(cudaFree(out));
	return stats_of(view).commands - before;
}

START_TEST(rows_of_any_size_are_gathered)
{
	const Bytes contents = make_ragged_file(unit_path("ragged"), 210 * KIB + scaled(MIB), 1);
	gnv_file *file = open_file(unit_path("ragged"));
	uint64_t seed = 1;

	set_schedule(20);
	for (uint64_t cache_bytes : { 0, 32 << 10 }) {
		gnv_view view = take_view(file, 1, 64, cache_bytes);

		for (size_t row_bytes : { 1, 6, 400, 4096, 4100, 100001 }) {
			size_t count =
				std::min<size_t>(37 + scaled(300), 2 + scaled(MIB) / row_bytes);
			size_t stride_bytes = row_bytes + 3;
			std::vector<int64_t> wide(count);

			for (int64_t &index : wide)
				index = (int64_t)(unit_random(&seed) %
						  ((contents.size() - 128) / stride_bytes));
			if (row_bytes % 3)
				gather(view, contents, wide, row_bytes, stride_bytes, 128);
			else
				gather(view, contents,
				       std::vector<int32_t>(wide.begin(), wide.end()), row_bytes);
		}
		GNV_OK(gnv_view_put(view, NULL));
	}
	gnv_close(file);
}
END_TEST

START_TEST(lanes_that_want_one_block_share_its_command)
{
	const Bytes contents = pattern(4 * BLOCK, 2);
	gnv_file *file = open_file(unit_pattern_file("file", contents.size(), 2));
	gnv_view view = take_view(file, 1, 64);
	std::vector<int32_t> neighbours(32);
	/* One command, and on some GPUs a flush. */
	const uint64_t one = gather(view, contents, std::vector<int32_t>{ 0 }, 128);

	std::iota(neighbours.begin(), neighbours.end(), 0);
	ck_assert_uint_eq(gather(view, contents, neighbours, 128), one);
	ck_assert_uint_eq(gather(view, contents, std::vector<int32_t>(32, 3), BLOCK), one);
	/* These start in four blocks, and three of them straddle two. */
	ck_assert_uint_le(gather(view, contents, neighbours, 400), 4 * one);
	GNV_OK(gnv_view_put(view, NULL));
	gnv_close(file);
}
END_TEST

START_TEST(bad_gathers_are_refused)
{
	gnv_file *file = open_file(unit_pattern_file("file", 1000, 3), O_RDWR);
	const std::vector<int64_t> on_host = { 9 };
	uint8_t *out = device_bytes(200);
	gnv_rows rows = { sizeof(rows), 0, on_host.data(), 1, out, 100, 0, 0, 0 };
	gnv_view view = take_write_view(file, 0, 1);

	expect_refusal(gnv_view_gather(view, &rows, NULL), -EBADF, "write view");
	GNV_OK(gnv_view_put(view, NULL));
	expect_refusal(gnv_view_gather(gnv_view{}, &rows, NULL), -EINVAL, "not a view");
	for (int64_t index : { int64_t{ 10 }, int64_t{ -1 }, INT64_MIN }) {
		view = take_view(file, 1, 64);
#ifdef GNV_SIMULATED
		rows.indices = on_host.data();
		expect_refusal(gnv_view_gather(view, &rows, NULL), -EFAULT, "the indices");
#endif
		rows.indices = on_device(std::vector<int64_t>{ index, 9 });
		rows.nindices = 2;
		CUDA_OK(cudaMemset(out, GUARD, 200));
		GNV_OK(gnv_view_gather(view, &rows, NULL));
		expect_refusal(gnv_view_put(view, NULL), -ERANGE, "outside its table");
		expect_bytes(fetch(out, 100), Bytes(100, GUARD));
		expect_bytes(fetch(out + 100, 100), pattern(100, 3, 900));
	}
	gnv_close(file);
}
END_TEST

START_TEST(a_gather_that_overruns_its_indices_or_its_destination_is_refused)
{
	const size_t nrows = 1024; /* enough that no allocator rounds them up */
	gnv_file *file = open_file(unit_pattern_file("file", BLOCK, 3));
	gnv_view view = take_view(file, 1, 64);
	gnv_rows rows = {};

	rows.size = sizeof(rows);
	rows.indices = on_device(std::vector<int64_t>(nrows));
	rows.nindices = nrows;
	rows.dst = device_bytes(nrows * BLOCK) + 1;
	rows.row_bytes = BLOCK;
	expect_refusal(gnv_view_gather(view, &rows, NULL), -EFAULT, "end of the destination");
	rows.nindices = 2 * nrows;
	rows.row_bytes = 1;
	expect_refusal(gnv_view_gather(view, &rows, NULL), -EFAULT, "end of the indices");
	GNV_OK(gnv_view_put(view, NULL));
	gnv_close(file);
}
END_TEST

START_TEST(a_cache_as_large_as_the_file_fetches_each_block_once)
{
	const size_t nblocks = 72;
	const Bytes contents = pattern(nblocks * BLOCK, 4);
	gnv_file *file = open_file(unit_pattern_file("file", contents.size(), 4));
	gnv_view view = take_view(file, 1, 64, 1024 * GIB);
	std::vector<int32_t> indices(5 * nblocks);

	for (size_t i = 0; i < indices.size(); i++)
		indices[i] = (int32_t)(i * 7 % nblocks * 8);
	gather(view, contents, indices, 512);
	ck_assert_uint_eq(gather(view, contents, indices, 512), 0);
	ck_assert_uint_eq(stats_of(view).cache_hits + stats_of(view).cache_misses,
			  2 * indices.size());
	ck_assert_uint_eq(stats_of(view).cache_misses, nblocks);
	ck_assert_uint_eq(stats_of(view).bytes_staged, contents.size());
	GNV_OK(gnv_view_put(view, NULL));
	gnv_close(file);
}
END_TEST

/* Row r of the ranking is wanted in proportion to 1 / r, and the ranking is shuffled. */
static std::vector<int32_t> zipf_indices(size_t nrows, size_t count, uint64_t seed)
{
	std::vector<int32_t> ranking(nrows), indices(count);
	std::vector<double> sums(nrows);

	for (size_t i = 0; i < nrows; i++) {
		sums[i] = (i ? sums[i - 1] : 0) + 1 / (double)(i + 1);
		ranking[i] = (int32_t)i;
		std::swap(ranking[i], ranking[unit_random(&seed) % (i + 1)]);
	}
	for (int32_t &index : indices) {
		double point = ldexp((double)(unit_random(&seed) >> 11), -53) * sums.back();

		index = ranking[std::lower_bound(sums.begin(), sums.end(), point) - sums.begin()];
	}
	return indices;
}

/* With _i few threads run at once, so the cache has to keep the right blocks, and gains little from
 * sharing fetches that are in flight. */
START_TEST(a_tenth_of_the_file_in_cache_halves_a_zipf_gathers_commands)
{
	const size_t nrows = 4000;
	const Bytes contents = pattern(nrows * BLOCK, 5);
	gnv_file *file = open_file(unit_pattern_file("file", contents.size(), 5));
	const auto indices = zipf_indices(nrows, 12000, 5);
	uint64_t commands[2];

	set_schedule(0, _i ? 1 : 32);
	for (int cached = 0; cached < 2; cached++) {
		gnv_view view = take_view(file, 0, 0, cached * contents.size() / 10);

		commands[cached] = gather(view, contents, indices, BLOCK);
		GNV_OK(gnv_view_put(view, NULL));
	}
	if (getenv("VERBOSE"))
		printf("%zu commands with the cache, and %zu without\n", (size_t)commands[1],
		       (size_t)commands[0]);
	ck_assert_uint_le(2 * commands[1], commands[0]);
	gnv_close(file);
}
END_TEST

struct Odd {
	uint8_t bytes[7];
};

static __global__ void pick(gnv::array<Odd> array, uint64_t step, Odd *out)
{
	size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;

	out[i] = array[i * step];
}

START_TEST(an_array_has_elements_that_straddle_blocks_and_an_end)
{
	const size_t count = 256, step = 45, first_off = 2;
	const Bytes contents = pattern(first_off + count * step * sizeof(Odd) + 6, 6);
	gnv_file *file = open_file(unit_pattern_file("file", contents.size(), 6));
	gnv_view view = take_view(file, 1, 64, 8 * BLOCK);
	uint8_t *out = device_bytes(count * sizeof(Odd));

	ck_assert_uint_eq(gnv::array<Odd>(view, first_off).size(), count * step);
	ck_assert_uint_eq(gnv::array<Odd>(view, UINT64_MAX).size(), 0);
	/* With no offset, element 13 * 45 starts on the first block's last byte. */
	for (size_t off : { first_off, size_t{ 0 } }) {
		pick<<<count / 64, 64>>>(gnv::array<Odd>(view, off, (count - 1) * step), step,
					 (Odd *)out);
		Bytes want(count * sizeof(Odd));

		for (size_t i = 0; i < count - 1; i++)
			std::copy_n(&contents[off + i * step * sizeof(Odd)], sizeof(Odd),
				    &want[i * sizeof(Odd)]);
		expect_bytes(fetch(out, want.size()), want);
	}
	ck_assert_uint_gt(stats_of(view).cache_hits, stats_of(view).cache_misses);
	expect_refusal(gnv_view_put(view, NULL), -ERANGE, "array");
	gnv_close(file);
}
END_TEST

static void add_gather_tests(TCase *tests)
{
	tcase_add_test(tests, rows_of_any_size_are_gathered);
	if (in_guest())
		return;
	tcase_add_test(tests, lanes_that_want_one_block_share_its_command);
	tcase_add_test(tests, bad_gathers_are_refused);
	tcase_add_test(tests, a_gather_that_overruns_its_indices_or_its_destination_is_refused);
	tcase_add_test(tests, a_cache_as_large_as_the_file_fetches_each_block_once);
	tcase_add_test(tests, an_array_has_elements_that_straddle_blocks_and_an_end);
	if (scaled(16)) /* it is never shrunk: a smaller table has another distribution */
		tcase_add_loop_test(tests,
				    a_tenth_of_the_file_in_cache_halves_a_zipf_gathers_commands, 0,
				    on_volume() ? 1 : 2);
}
