/* gnv_gather(), on whichever path the environment leads to. */
#include "tests/lib/common.cuh"

using Indices = std::vector<int64_t>;

static gnv_rows describe(const Indices &indices, void *dst, size_t row_bytes)
{
	gnv_rows rows = {};

	rows.size = sizeof(rows);
	rows.indices = indices.data();
	rows.nindices = indices.size();
	rows.dst = dst;
	rows.row_bytes = row_bytes;
	return rows;
}

static Indices draw(size_t count, size_t nrows, uint64_t seed)
{
	Indices indices = { (int64_t)nrows - 1, 0 };

	while (indices.size() < count)
		indices.push_back((int64_t)(unit_random(&seed) % nrows));
	return indices;
}

/* Gathers between guards, into PLAIN, DEVICE or MANAGED memory. */
static void expect_rows(gnv_file *file, const Bytes &contents, const Indices &indices,
			gnv_rows rows, Kind kind)
{
	const std::vector<int32_t> narrow(indices.begin(), indices.end());
	const size_t stride = rows.stride_bytes ? rows.stride_bytes : rows.row_bytes, guard = 61;
	Bytes want(indices.size() * rows.row_bytes + 2 * guard, GUARD), host = want;
	uint8_t *area = kind == PLAIN ? host.data() : allocate(file, kind, want.size());

	if (kind != PLAIN)
		CUDA_OK(cudaMemsetAsync(area, GUARD, want.size(), NULL));
	for (size_t i = 0; i < indices.size(); i++)
		memcpy(&want[guard + i * rows.row_bytes],
		       &contents[rows.first_off + indices[i] * stride], rows.row_bytes);
	rows.dst = area + guard;
	if (rows.index_bytes == 4)
		rows.indices = narrow.data();
	GNV_OK(gnv_gather(file, &rows));
	expect_bytes(fetch(area, want.size()), want);
	if (kind != PLAIN)
		CUDA_OK(cudaFree(area));
}

START_TEST(rows_of_any_width_and_stride_reach_every_kind_of_memory)
{
	const Bytes contents = make_ragged_file(unit_path("table"), 3 * MIB + 77, 1);
	gnv_file *file = open_file(unit_path("table"));
	const Kind kinds[] = { PLAIN, DEVICE, MANAGED };
	uint64_t seed = _i;

	for (size_t row_bytes : { 1, 400, 4096, 5000, 32767, 32768, 300000 }) {
		for (size_t stride : { (size_t)0, row_bytes + 13, row_bytes / 3 + 1 }) {
			const size_t first = unit_random(&seed) % 5000;
			const size_t nrows = (contents.size() - first - row_bytes) /
						     (stride ? stride : row_bytes) +
					     1;
			const Indices indices =
				draw(unit_random(&seed) % std::min<size_t>(300, MIB / row_bytes),
				     nrows, seed);
			gnv_rows rows = describe(indices, NULL, row_bytes);

			rows.index_bytes = stride ? 4 : 0;
			rows.stride_bytes = stride;
			rows.first_off = (off_t)first;
			expect_rows(file, contents, indices, rows, kinds[_i]);
		}
	}
	gnv_close(file);
}
END_TEST

/* More indices than a window, more runs than a batch, and more neighbours than its scratch. */
START_TEST(a_gather_may_be_larger_than_the_memory_that_it_uses)
{
	const Bytes contents = pattern(20 * MIB, 2);
	gnv_file *file = open_file(unit_pattern_file("table", contents.size(), 2));
	Indices indices = draw((1 << 20) + 999, contents.size() / 3, 2);

	expect_rows(file, contents, indices, describe(indices, NULL, 3), PLAIN);
	ck_assert_uint_lt(stats_of(file).commands, 20000);
	indices = draw(1100, contents.size() / 32000, 3);
	expect_rows(file, contents, indices, describe(indices, NULL, 32000), DEVICE);
	gnv_close(file);

	Bytes sparse(160 * MIB);
	int fd = open(unit_path("table"), O_WRONLY);

	ck_assert_int_eq(ftruncate(fd, (off_t)sparse.size()), 0);
	close(fd);
	std::copy(contents.begin(), contents.end(), sparse.begin());
	file = open_file(unit_path("table"));
	indices.clear();
	for (int64_t row = 10239; row >= 0; row--)
		indices.push_back(row * 4 * 512);
	expect_rows(file, sparse, indices, describe(indices, NULL, 8), PLAIN);
	gnv_close(file);
}
END_TEST

START_TEST(rows_in_one_block_share_a_command_and_a_device_gets_one_copy)
{
	gnv_file *file = open_file(unit_pattern_file("table", 4 * MIB, 4));
	Indices indices;
	void *dst;

	for (int64_t row = 0; row < 16; row++)
		for (int64_t block = 0; block < 1000; block += 10)
			indices.push_back(block * 16 + row);
	CUDA_OK(cudaMalloc(&dst, indices.size() * 256));
	gnv_rows rows = describe(indices, dst, 256);
#ifdef GNV_SIMULATED
	const uint64_t copies = simt_get_counters().copies;
#endif

	GNV_OK(gnv_gather(file, &rows));
	ck_assert_uint_eq(stats_of(file).commands, 100);
#ifdef GNV_SIMULATED
	ck_assert_uint_eq(simt_get_counters().copies, copies + 1);
#endif
	gnv_close(file);
}
END_TEST

START_TEST(a_bad_gather_is_refused_with_its_cause_and_writes_nothing)
{
	gnv_file *file = open_file(unit_pattern_file("table", 4399, 5));
	Indices indices = { 0, 9, 10 };
	Bytes dst(1200, GUARD);
	const gnv_rows good = describe(indices, dst.data(), 400);
	gnv_rows rows = good;
	void *device;
	auto refused = [&](int err, const char *words) {
		expect_refusal(gnv_gather(file, &rows), err, words);
		expect_bytes(dst, Bytes(1200, GUARD));
		rows = good;
	};

	CUDA_OK(cudaMalloc(&device, 256));
	refused(-ERANGE, "index 10, at position 2, is outside the table's 10 rows");
	indices[2] = -1;
	refused(-ERANGE, "index -1");
	indices[2] = 1;
	rows.nrows = 9;
	refused(-ERANGE, "index 9");
	rows.nrows = 11;
	refused(-EINVAL, "only 10 of");
	rows.first_off = INT64_MAX;
	refused(-ERANGE, "0 rows");
	rows.first_off = -1;
	refused(-EINVAL, "negative");
	rows.row_bytes = 0;
	refused(-EINVAL, "row_bytes");
	rows.row_bytes = SIZE_MAX / 2;
	refused(-EINVAL, "SSIZE_MAX");
	rows.index_bytes = 2;
	refused(-EINVAL, "4 or 8");
	rows.size = 0;
	refused(-EINVAL, "size");
	rows.dst = NULL;
	refused(-EFAULT, "NULL");
	rows.indices = device;
	refused(-EFAULT, "gnv_view_gather");
	rows.dst = device;
	refused(-EFAULT, "past the end");
	ck_assert_int_eq(gnv_gather(file, NULL), -EFAULT);
	ck_assert_int_eq(gnv_gather(NULL, &good), -EBADF);
	rows = describe({}, NULL, 400);
	GNV_OK(gnv_gather(file, &rows));
	gnv_close(file);
}
END_TEST

/* Narrow rows take two windows, and wide ones go straight to their places. */
START_TEST(a_gather_past_the_end_of_a_device_buffer_moves_no_byte)
{
	const size_t row_bytes = _i ? 64 * KIB : 1, room = MIB;
	gnv_file *file = open_file(unit_pattern_file("table", row_bytes, 6));
	uint8_t *dst = allocate(file, DEVICE, room);
	const Indices indices(room / row_bytes + 1);
	const gnv_rows rows = describe(indices, dst, row_bytes);

	CUDA_OK(cudaMemset(dst, GUARD, room));
	expect_refusal(gnv_gather(file, &rows), -EFAULT, "past the end");
	expect_bytes(fetch(dst, room), Bytes(room, GUARD));
	gnv_close(file);
}
END_TEST

const char unit_name[] = "gather";

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, rows_of_any_width_and_stride_reach_every_kind_of_memory, 0, 3);
	tcase_add_test(tests, a_gather_may_be_larger_than_the_memory_that_it_uses);
	tcase_add_test(tests, rows_in_one_block_share_a_command_and_a_device_gets_one_copy);
	tcase_add_test(tests, a_bad_gather_is_refused_with_its_cause_and_writes_nothing);
	tcase_add_loop_test(tests, a_gather_past_the_end_of_a_device_buffer_moves_no_byte, 0, 2);
}
