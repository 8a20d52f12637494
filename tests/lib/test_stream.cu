/* Stream-ordered calls, on whichever path the environment leads to. */
#include <cuda.h>
#include <filesystem>
#include <functional>
#include <sys/mman.h>

#include "tests/lib/stream_messages.cuh"
#include "tests/lib/stream_scatter.cuh"

START_TEST(ragged_transfers_reach_every_kind_of_memory_that_kernels_do)
{
	const size_t room = MIB, n = 300001, off = 4000 + (size_t)_i;
	Bytes contents = make_ragged_file(unit_path("ragged"), MIB + 77, 3);
	gnv_file *file = open_file(unit_path("ragged"), O_RDWR);
	uint8_t *buf = allocate(file, _i, room);
	cudaStream_t stream = _i % 2 ? make_stream() : nullptr;
	ssize_t results[4];

	CUDA_OK(cudaMemcpy(buf, Bytes(room, GUARD).data(), room, cudaMemcpyDefault));
	GNV_OK(gnv_stream_read(file, buf + off, n, off, &results[0], stream));
	GNV_OK(gnv_stream_write(file, buf + off, n, MIB - 3, &results[1], stream));
	GNV_OK(gnv_stream_read(file, buf + room - 10, MIB, MIB + n - 13, &results[2], stream));
	GNV_OK(gnv_stream_read(file, buf, 5, 9 * MIB, &results[3], stream));
	CUDA_OK(cudaStreamSynchronize(stream));
	ck_assert_int_eq(results[0], n);
	ck_assert_int_eq(results[1], n);
	ck_assert_int_eq(results[2], 10);
	ck_assert_int_eq(results[3], 0);

	Bytes want(room, GUARD);

	std::copy_n(&contents[off], n, &want[off]);
	std::copy_n(&contents[off + n - 10], 10, &want[room - 10]);
	expect_bytes(fetch(buf, room), want);
	contents.resize(MIB - 3);
	contents.insert(contents.end(), &want[off], &want[off + n]);
	expect_bytes(read_bytes(file, 2 * MIB, 0), contents);
	gnv_close(file);
}
END_TEST

START_TEST(a_write_after_a_slow_fill_holds_only_the_fill)
{
	const size_t n = MIB;
	gnv_file *file = open_file(unit_path("filled"), O_RDWR | O_CREAT);
	uint8_t *buf = allocate(file, DEVICE_BUFFER, n);
	cudaStream_t stream = make_stream();
	ssize_t result = 0;

	CUDA_OK(cudaMemsetAsync(buf, 'E', n, stream));
	fill_slowly<<<1, 1, 0, stream>>>(buf, n);
	GNV_OK(gnv_stream_write(file, buf, n, 0, &result, stream));
	CUDA_OK(cudaMemsetAsync(buf, 'G', n, stream));
	CUDA_OK(cudaStreamSynchronize(stream));
	ck_assert_int_eq(result, n);
	ck_assert_uint_eq(stats_of(file).bytes_in_place,
			  has_peer_dma() && !library_encrypts() ? n : 0);
	expect_bytes(read_bytes(file, 2 * n, 0), Bytes(n, GUARD));
	gnv_close(file);
}
END_TEST

START_TEST(arguments_and_the_file_are_looked_at_when_the_stream_gets_there)
{
	gnv_file *file = open_file(unit_pattern_file("late", BLOCK, 1), O_RDWR);
	uint8_t *buf = allocate(file, DEVICE, MIB);
	cudaStream_t stream = make_stream();
	size_t n = 1;
	off_t off = 0, buf_off = 0, back = 0;
	ssize_t results[3] = {};
	gnv_stream_io io = {
		sizeof(io), GNV_READ, file, buf + 100, &n, &off, &buf_off, &results[0]
	};

	/* The first call of all sets the GPU up, which may wait for its streams. */
	GNV_OK(gnv_stream_enqueue(&io, stream));
	CUDA_OK(cudaStreamSynchronize(stream));
	Gate gate(stream);

	GNV_OK(gnv_stream_enqueue(&io, stream));
	io.direction = GNV_WRITE, io.off = &back, io.result = &results[1];
	GNV_OK(gnv_stream_enqueue(&io, stream));
	io.buf = buf + MIB - 100, io.result = &results[2];
	GNV_OK(gnv_stream_enqueue(&io, stream));
	unit_pattern_file("late", MIB, 2);
	n = 500000, off = 12345, buf_off = -93, back = MIB;
	gate.open = true;
	CUDA_OK(cudaStreamSynchronize(stream));
	ck_assert_int_eq(results[0], n);
	ck_assert_int_eq(results[1], n);
	ck_assert_int_eq(results[2], -EFAULT);
	expect_bytes(fetch(buf + 7, n), pattern(n, 2, off));
	expect_bytes(read_bytes(file, MIB, MIB), pattern(n, 2, off));
	gnv_close(file);
}
END_TEST

/* Each read is enqueued before the write that it must see has begun. */
START_TEST(small_reads_see_each_kind_of_write_that_comes_before_them)
{
	gnv_file *file = open_file(unit_pattern_file("changing", BLOCK, 0), O_RDWR);
	int fd = open(unit_path("changing"), O_RDWR);
	auto *mapped = (uint8_t *)mmap(NULL, BLOCK, PROT_WRITE, MAP_SHARED, fd, 0);
	const std::function<void()> writers[] = {
		[&] { write_at(fd, { '1' }, 7); },
		[&] { mapped[7] = '2'; },
		[&] { gnv_pwrite(file, "3", 1, 7); },
	};
	uint8_t *buf = on_device(Bytes{ 0, 0, 0, 0, '4' });
	cudaStream_t stream = make_stream();
	ssize_t results[5];

	GNV_OK(gnv_stream_read(file, buf, 1, 7, results, stream));
	CUDA_OK(cudaStreamSynchronize(stream));
	for (size_t i = 0; i < ARRAY_SIZE(writers); i++) {
		Gate gate(stream);

		GNV_OK(gnv_stream_read(file, buf + i, 1, 7, &results[i], stream));
		writers[i]();
		gate.open = true;
		CUDA_OK(cudaStreamSynchronize(stream));
	}
	GNV_OK(gnv_stream_write(file, buf + 4, 1, 7, &results[4], stream));
	GNV_OK(gnv_stream_read(file, buf + 3, 1, 7, &results[3], stream));
	CUDA_OK(cudaStreamSynchronize(stream));
	ck_assert_int_eq(std::count(results, results + 5, 1), 5);
	expect_bytes(fetch(buf, 4), { '1', '2', '3', '4' });
	gnv_close(file);
}
END_TEST

static bool is_open(const char *name)
{
	for (const auto &target : open_descriptors())
		if (target.filename() == name)
			return true;
	return false;
}

START_TEST(many_streams_copy_a_file_that_is_closed_at_once_and_leave_nothing)
{
	const size_t npieces = 24, n = 33333;
	gnv_file *keeper = open_file(unit_pattern_file("keeper", 1, 4));
	uint8_t *buf = allocate(keeper, DEVICE, 3 * n);
	const cudaStream_t streams[] = { make_stream(), make_stream(), make_stream() };
	ssize_t results[2 * npieces];

	unit_pattern_file("from", npieces * n, 4);
	for (int round = 0; round < 2; round++) {
		gnv_file *from = open_file(unit_path("from"));
		gnv_file *to = open_file(unit_path("to"), O_RDWR | O_CREAT | O_TRUNC);

		for (size_t i = 0; i < npieces; i++) {
			GNV_OK(gnv_stream_read(from, buf + i % 3 * n, n, (off_t)(i * n),
					       &results[2 * i], streams[i % 3]));
			GNV_OK(gnv_stream_write(to, buf + i % 3 * n, n, (off_t)(i * n),
						&results[2 * i + 1], streams[i % 3]));
		}
		gnv_close(from);
		gnv_close(to);
		CUDA_OK(cudaDeviceSynchronize());
		ck_assert_int_eq(std::count(results, results + 2 * npieces, n), 2 * npieces);
		to = open_file(unit_path("to"));
		expect_bytes(read_bytes(to, MIB, 0), pattern(npieces * n, 4));
		gnv_close(to);
		ck_assert(!is_open("to"));
	}
	if (on_volume()) /* the count may still include the last test's process */
		eventually("no lease", [&] { return volume_stats(keeper).leases == 0; });
	gnv_close(keeper);
}
END_TEST

START_TEST(bad_transfers_are_refused_with_their_cause)
{
	gnv_file *file = open_file(unit_pattern_file("refusing", MIB, 5));
	uint8_t *buf = allocate(file, DEVICE, BLOCK);
	gnv_stream_io io = {};
	ssize_t result = 0;

	expect_refusal(gnv_stream_read(NULL, buf, 1, 0, &result, 0), -EBADF, "NULL");
	expect_refusal(gnv_stream_read(file, buf, 1, 0, NULL, 0), -EFAULT, "result");
	expect_refusal(gnv_stream_read(file, buf, 1, -1, &result, 0), -EINVAL, "negative");
	expect_refusal(gnv_stream_write(file, buf, 1, 0, &result, 0), -EBADF,
		       "not open for writing");
	expect_refusal(gnv_stream_enqueue(&io, 0), -EINVAL, "sizeof");
	io.size = sizeof(io), io.direction = 2;
	expect_refusal(gnv_stream_enqueue(&io, 0), -EINVAL, "direction");
	GNV_OK(gnv_stream_read(file, buf, MIB, 0, &result, 0));
	CUDA_OK(cudaDeviceSynchronize());
	ck_assert_int_eq(result, -EFAULT);
	gnv_close(file);
}
END_TEST

#ifdef GNV_SIMULATED
/* On a GPU, an allocation would spoil the capture. */
START_TEST(a_captured_stream_is_refused_before_anything_is_set_up)
{
	gnv_file *file = open_file(unit_pattern_file("captured", BLOCK, 9));
	uint8_t *buf = allocate(file, DEVICE, BLOCK);
	cudaStream_t stream = make_stream();
	const uint64_t nallocations = simt_get_counters().allocations;
	ssize_t result;

	ck_assert_int_eq(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
	expect_refusal(gnv_stream_read(file, buf, BLOCK, 0, &result, stream), -ENOTSUP, "captured");
	ck_assert_uint_eq(simt_get_counters().allocations, nallocations);
	gnv_close(file);
}
END_TEST

/* Until its kernel is launched, a transfer has no reason to end the queues that it shares. */
START_TEST(a_write_that_cuda_refuses_changes_nothing_and_spares_other_views)
{
	const bool small = _i;
	const size_t n = small ? BLOCK : MIB + 1;
	gnv_file *file = open_file(unit_pattern_file("refused", n, 7), O_RDWR);
	uint8_t *buf = allocate(file, DEVICE, n + 1);
	cudaStream_t stream = make_stream();
	uint64_t ncalls = UINT64_MAX;
	ssize_t result;
	gnv_view view;

	GNV_OK(gnv_view_get(file, NULL, &view));
	GNV_OK(gnv_stream_read(file, buf, n, 0, &result, stream));
	for (int i = 0; i < 3; i++) {
		CUDA_OK(cudaStreamSynchronize(stream));
		gnv_close(NULL); /* which frees the transfers that have ended */
		const uint64_t before = simt_get_counters().calls;

		GNV_OK(gnv_stream_write(file, buf, n, 0, &result, stream));
		ncalls = std::min(ncalls, simt_get_counters().calls - before);
	}
	CUDA_OK(cudaMemsetAsync(buf, 0, n, stream));
	const uint64_t launch = ncalls - (small ? 1 : 3 + library_encrypts()); /* then a pop */

	for (uint64_t nth = launch - (small ? 0 : 2); nth <= launch; nth++) {
		CUDA_OK(cudaStreamSynchronize(stream));
		gnv_close(NULL);
		simt_fail_call(nth, 2);
		ck_assert_int_eq(gnv_stream_write(file, buf, n, 0, &result, stream), -ENOMEM);
		gnv_close(NULL);
		read_byte<<<1, 1, 0, stream>>>(view, buf + n);
	}
	ck_assert_ptr_nonnull(strstr(gnv_last_error(), "cuLaunchKernel"));
	expect_bytes(read_bytes(file, n, 0), pattern(n, 7));
	GNV_OK(gnv_view_put(view, stream));
	gnv_close(file);
}
END_TEST

START_TEST(a_transfer_holds_its_own_buffer_alone_and_only_until_it_ends)
{
	gnv_file *file = open_file(unit_pattern_file("held", BLOCK, 8));
	const int kind = has_peer_dma() ? DEVICE_BUFFER : SHARED;
	uint64_t ncalls[3];
	ssize_t result;

	for (uint64_t &count : ncalls) {
		uint8_t *buf = allocate(file, kind, BLOCK);
		const uint64_t before = simt_get_counters().calls;

		GNV_OK(gnv_stream_read(file, buf, BLOCK, 0, &result, NULL));
		count = simt_get_counters().calls - before;
		CUDA_OK(cudaDeviceSynchronize());
		const simt_counters held = simt_get_counters();

		GNV_OK(gnv_mem_free(buf));
		ck_assert_uint_lt(simt_get_counters().allocations +
					  simt_get_counters().registrations,
				  held.allocations + held.registrations);
		for (int i = 0; i < 20; i++)
			allocate(file, kind, BLOCK);
	}
	ck_assert_uint_lt(ncalls[2], ncalls[1] + 20);
	gnv_close(file);
}
END_TEST

/* The two are its state going to the GPU and coming back, both on the caller's stream. */
START_TEST(a_large_transfer_makes_two_copies_even_beside_a_view)
{
	gnv_file *file = open_file(unit_pattern_file("queued", BLOCK, 10));
	uint8_t *buf = allocate(file, DEVICE, 2 * MIB);
	cudaStream_t stream = make_stream();
	ssize_t results[2];
	gnv_view view;

	GNV_OK(gnv_view_get(file, NULL, &view));
	Gate gate(stream);

	GNV_OK(gnv_stream_read(file, buf, 2 * MIB, 0, &results[0], stream));
	const uint64_t ncopies = simt_get_counters().copies;

	GNV_OK(gnv_stream_read(file, buf, 2 * MIB, 0, &results[1], stream));
	ck_assert_uint_eq(simt_get_counters().copies, ncopies + 2);
	gate.open = true;
	CUDA_OK(cudaStreamSynchronize(stream));
	ck_assert(results[0] == BLOCK && results[1] == BLOCK);
	GNV_OK(gnv_view_put(view, NULL));
	gnv_close(file);
}
END_TEST

START_TEST(a_failed_context_writes_nothing_and_lets_the_file_go)
{
	gnv_file *keeper = open_file(unit_pattern_file("kept", MIB, 6), O_RDWR);
	uint8_t *buf = allocate(keeper, DEVICE, 2 * MIB);
	cudaStream_t stream = make_stream();
	ssize_t result = 0;

	GNV_OK(gnv_stream_read(keeper, buf, 1, 0, &result, stream));
	CUDA_OK(cudaStreamSynchronize(stream));
	gnv_file *file = open_file(unit_pattern_file("doomed", MIB, 6), O_RDWR);
	Gate gate(stream);

	crash<<<1, 1, 0, stream>>>();
	GNV_OK(gnv_stream_write(file, buf, MIB + _i, 0, &result, stream)); /* small, or large */
	gnv_close(file);
	gate.open = true;
	ck_assert_int_ne(cudaStreamSynchronize(stream), cudaSuccess);
	eventually("the file is closed", [&] { return !is_open("doomed"); });
	file = open_file(unit_path("doomed"));
	expect_bytes(read_bytes(file, MIB, 0), pattern(MIB, 6));
	gnv_close(file);
	gnv_close(keeper);
}
END_TEST
#endif

const char unit_name[] = "streams";

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, ragged_transfers_reach_every_kind_of_memory_that_kernels_do,
			    SHARED, NKINDS);
	tcase_add_test(tests, a_write_after_a_slow_fill_holds_only_the_fill);
	tcase_add_test(tests, small_reads_see_each_kind_of_write_that_comes_before_them);
	tcase_add_test(tests, arguments_and_the_file_are_looked_at_when_the_stream_gets_there);
	tcase_add_test(tests, many_streams_copy_a_file_that_is_closed_at_once_and_leave_nothing);
	add_scatter_tests(tests);
	tcase_add_test(tests, bad_transfers_are_refused_with_their_cause);
#ifdef GNV_SIMULATED
	tcase_add_test(tests, a_captured_stream_is_refused_before_anything_is_set_up);
	tcase_add_loop_test(tests, a_write_that_cuda_refuses_changes_nothing_and_spares_other_views,
			    0, 2);
	tcase_add_test(tests, a_transfer_holds_its_own_buffer_alone_and_only_until_it_ends);
	tcase_add_test(tests, a_large_transfer_makes_two_copies_even_beside_a_view);
	add_message_tests(tests);
	tcase_add_loop_test(tests, a_failed_context_writes_nothing_and_lets_the_file_go, 0, 2);
#endif
}
