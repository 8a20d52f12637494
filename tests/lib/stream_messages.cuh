/* Counts, holds up and fails the library's messages to the daemon. A part of test_stream.cu. */
#ifndef TESTS_LIB_STREAM_MESSAGES_CUH
#define TESTS_LIB_STREAM_MESSAGES_CUH

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "tests/lib/views.cuh"

#ifdef GNV_SIMULATED
static __global__ void read_byte(gnv_view view, uint8_t *out)
{
	gnv_read(view, out, 1, 0);
}

static std::atomic<size_t> nmessages;
static std::atomic<int (*)(const msghdr *)> meddle; /* may return an errno for the message */

/* The library's calls come here. */
extern "C" ssize_t sendmsg(int fd, const msghdr *message, int flags)
{
	const auto hook = meddle.load();
	const int err = hook ? hook(message) : 0;

	nmessages++;
	return err ? errno = err, -1 : syscall(SYS_sendmsg, fd, message, flags);
}

/* In the second half the stream runs dry after each. A pause of 100 ms would then cost two
 * messages, which a busy machine may cause now and then. */
START_TEST(a_small_read_is_one_launch_with_no_host_function_copy_or_message)
{
	constexpr size_t count = 16, n = 5000;
	gnv_file *file = open_file(unit_pattern_file("small", count * n, 11));
	uint8_t *buf = allocate(file, DEVICE, count * n);
	cudaStream_t stream = make_stream();
	ssize_t results[count];

	GNV_OK(gnv_stream_read(file, buf, count * n, 0, results, stream));
	CUDA_OK(cudaMemsetAsync(buf, 0, count * n, stream));
	CUDA_OK(cudaStreamSynchronize(stream));
	ck_assert(nmessages || !on_volume());
	Gate gate(stream);

	GNV_OK(gnv_stream_read(file, buf, n, 0, results, stream));
	const simt_counters before = simt_get_counters();

	nmessages = 0;
	for (size_t i = 1; i < count; i++) {
		if (i == count / 2) {
			gate.open = true;
			CUDA_OK(cudaStreamSynchronize(stream));
			ck_assert_uint_le(nmessages, 1);
		}
		GNV_OK(gnv_stream_read(file, buf + i * n, n, (off_t)(i * n), &results[i], stream));
		if (gate.open)
			CUDA_OK(cudaStreamSynchronize(stream));
	}
	const simt_counters after = simt_get_counters();

	ck_assert_uint_lt(nmessages, count / 2);
	ck_assert_uint_eq(after.launches - before.launches, count - 1);
	ck_assert_uint_eq(after.host_functions, before.host_functions);
	ck_assert_uint_eq(after.copies, before.copies);
	ck_assert_int_eq(std::count(results, results + count, n), count);
	expect_bytes(fetch(buf, count * n), pattern(count * n, 11));
	gnv_close(file);
}
END_TEST

static std::atomic<bool> is_held;

static int hold_the_poller(const msghdr *)
{
	char name[16];

	prctl(PR_GET_NAME, name);
	for (; !strcmp(name, "gnv-stream-poll") && meddle; usleep(1000))
		is_held = true;
	return 0;
}

/* Each round needs the thread that was held up in the one before. */
START_TEST(a_small_write_that_waits_for_the_daemon_holds_up_no_other_stream)
{
	gnv_file *in = open_file(unit_pattern_file("passing", BLOCK, 12));
	gnv_file *out = open_file(unit_path("waiting"), O_RDWR | O_CREAT);
	uint8_t *buf = allocate(in, DEVICE, 2 * BLOCK);
	cudaStream_t slow = make_stream(), fast = make_stream();
	ssize_t nread, nwritten;

	GNV_OK(gnv_stream_read(in, buf, BLOCK, 0, &nread, fast));
	CUDA_OK(cudaStreamSynchronize(fast));
	for (int round = 0; round < 3; round++) {
		nread = nwritten = 0;
		is_held = false;
		meddle = hold_the_poller;
		GNV_OK(gnv_stream_write(out, buf, BLOCK, 0, &nwritten, slow));
		eventually("the write asks for its blocks", [] { return is_held.load(); });
		GNV_OK(gnv_stream_read(in, buf + BLOCK, BLOCK, 0, &nread, fast));
		eventually("the read ends", [&] { return cudaStreamQuery(fast) == cudaSuccess; });
		ck_assert(nread == BLOCK && !nwritten);
		meddle = nullptr;
		CUDA_OK(cudaStreamSynchronize(slow));
		ck_assert_int_eq(nwritten, BLOCK);
	}
	expect_bytes(read_bytes(out, BLOCK, 0), pattern(BLOCK, 12));
	gnv_close(in);
	gnv_close(out);
}
END_TEST

static int table_fd = -1;

static int keep_the_table(const msghdr *message)
{
	const cmsghdr *rights = CMSG_FIRSTHDR(message);

	if (!rights)
		return 0;
	memcpy(&table_fd, CMSG_DATA(rights), sizeof(table_fd));
	table_fd = dup(table_fd);
	return ETIMEDOUT;
}

/* The test plays a daemon that was stopped, and fills a table after its request has timed out. */
START_TEST(a_table_that_the_daemon_may_yet_fill_serves_no_other_view)
{
	const std::vector<gnv_file *> files(128, open_file(unit_pattern_file("far", 17 * MIB, 13)));
	uint8_t *byte = device_bytes(1);
	gnv_view view = take_view(files[0]);

	GNV_OK(gnv_view_put(view, NULL));
	meddle = keep_the_table;
	ck_assert_int_eq(gnv_view_get_many(files.data(), files.size(), NULL, &view), -ETIMEDOUT);
	meddle = nullptr;
	GNV_OK(gnv_view_get_many(files.data(), files.size(), NULL, &view));
	write_at(table_fd, Bytes(BLOCK, GUARD), 0);
	read_byte<<<1, 1>>>(view, byte);
	GNV_OK(gnv_view_put(view, NULL));
	expect_bytes(fetch(byte, 1), pattern(1, 13));
	close(table_fd);
	gnv_close(files[0]);
}
END_TEST

static void add_message_tests(TCase *tests)
{
	tcase_add_test(tests, a_small_read_is_one_launch_with_no_host_function_copy_or_message);
	if (on_volume())
		tcase_add_test(tests,
			       a_small_write_that_waits_for_the_daemon_holds_up_no_other_stream);
	if (on_ssd() && !in_guest())
		tcase_add_test(tests, a_table_that_the_daemon_may_yet_fill_serves_no_other_view);
}
#endif

#endif
