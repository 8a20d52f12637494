/* cuFile's transfers in the order of a stream. */
#include <pthread.h>

#include "gpu/sim/include/simt.h"
#include "tests/cufile/client.h"

#define SIZE 70001U

struct arguments {
	size_t n;
	off_t off, buf_off;
	ssize_t result;
};

#define ENQUEUE(call, handle, buf, with, stream)                                                   \
	call(handle, buf, &(with).n, &(with).off, &(with).buf_off, &(with).result, stream)

static CUstream make_stream(void)
{
	CUstream stream;

	CUDA_OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
	return stream;
}

START_TEST(a_stream_copies_a_file_in_order)
{
	CUfileHandle_t in = open_handle(unit_pattern_file("in", SIZE + 7, 1), O_RDONLY);
	CUfileHandle_t out = open_handle(unit_path("out"), O_RDWR | O_CREAT);
	char *buf = allocate(_i, 2 * SIZE), *back = allocate(_i, 2 * SIZE);
	struct arguments steps[] = { { SIZE + 100, 7, 3, 0 },
				     { SIZE, 9, 3, 0 },
				     { SIZE, 9, 0, 0 } };
	CUstream stream = _i == DEVICE ? NULL : make_stream();

	CUFILE_OK(ENQUEUE(cuFileReadAsync, in, buf, steps[0], stream));
	CUFILE_OK(ENQUEUE(cuFileWriteAsync, out, buf, steps[1], stream));
	CUFILE_OK(ENQUEUE(cuFileReadAsync, out, back, steps[2], stream));
	cuFileHandleDeregister(in);
	CUDA_OK(cuStreamSynchronize(stream));
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		ck_assert_int_eq(steps[i].result, SIZE);
	expect_pattern(back, SIZE, 7, 1);
	expect_guard(back + SIZE, SIZE);
}
END_TEST

static void fill_in(void *arguments)
{
	usleep(10000);
	*(struct arguments *)arguments = (struct arguments){ 5000, 11, 13, 0 };
}

START_TEST(arguments_are_read_when_the_stream_gets_there)
{
	CUfileHandle_t handle = open_handle(unit_pattern_file("file", SIZE, 2), O_RDONLY);
	char *buf = allocate(_i, SIZE);
	struct arguments with = { SIZE, 0, 0, 0 };
	CUstream stream = make_stream();

	CUDA_OK(cuLaunchHostFunc(stream, fill_in, &with));
	CUFILE_OK(ENQUEUE(cuFileReadAsync, handle, buf, with, stream));
	CUDA_OK(cuStreamSynchronize(stream));
	ck_assert_int_eq(with.result, 5000);
	expect_guard(buf, 13);
	expect_pattern(buf + 13, 5000, 11, 2);
	expect_guard(buf + 5013, SIZE - 5013);
}
END_TEST

START_TEST(arguments_that_were_declared_fixed_may_be_reused_at_once)
{
	CUfileHandle_t handle = open_handle(unit_pattern_file("file", SIZE, 3), O_RDONLY);
	char *buf = allocate(DEVICE, SIZE);
	struct arguments with = { 100, 1, 2, 0 };
	CUstream stream = make_stream();
	atomic_bool open;

	CUFILE_IS(cuFileStreamRegister(stream, 16), CU_FILE_INVALID_VALUE);
	CUFILE_OK(cuFileStreamRegister(stream, CU_FILE_STREAM_FIXED_FILE_OFFSET |
						       CU_FILE_STREAM_FIXED_BUF_OFFSET));
	close_gate(stream, &open);
	CUFILE_OK(ENQUEUE(cuFileReadAsync, handle, buf, with, stream));
	with = (struct arguments){ 50, 1000, 2000, 0 };
	open = true;
	CUDA_OK(cuStreamSynchronize(stream));
	ck_assert_int_eq(with.result, 50);
	expect_pattern(buf + 2, 50, 1, 3);
	CUFILE_OK(cuFileStreamDeregister(stream));
}
END_TEST

START_TEST(a_small_transfer_takes_no_host_function)
{
	CUfileHandle_t handle = open_handle(unit_pattern_file("file", SIZE, 3), O_RDONLY);
	const uint64_t before = simt_get_counters().host_functions;
	struct arguments with = { SIZE, 0, 0, 0 };

	CUFILE_OK(ENQUEUE(cuFileReadAsync, handle, allocate(DEVICE, SIZE), with, NULL));
	CUDA_OK(cuStreamSynchronize(NULL));
	ck_assert_int_eq(with.result, SIZE);
	ck_assert_uint_eq(simt_get_counters().host_functions, before);
}
END_TEST

START_TEST(a_failure_on_a_stream_is_minus_one)
{
	CUfileHandle_t handle = open_handle(unit_pattern_file("file", SIZE, 4), O_RDWR);
	char *buf = allocate(DEVICE, 4096);
	struct arguments past_the_buffer = { SIZE, 0, 0, 0 };

	CUFILE_IS(ENQUEUE(cuFileReadAsync, NULL, buf, past_the_buffer, NULL),
		  CU_FILE_HANDLE_NOT_REGISTERED);
	CUFILE_IS(cuFileWriteAsync(handle, buf, NULL, NULL, NULL, NULL, NULL),
		  CU_FILE_INVALID_VALUE);
	CUFILE_OK(ENQUEUE(cuFileReadAsync, handle, buf, past_the_buffer, NULL));
	CUDA_OK(cuStreamSynchronize(NULL));
	ck_assert_int_eq(past_the_buffer.result, -1);
}
END_TEST

START_TEST(a_negative_offset_is_minus_one_whether_or_not_the_call_waits)
{
	CUfileHandle_t handle = open_handle(unit_pattern_file("file", SIZE, 5), O_RDONLY);
	char *buf = allocate(_i, SIZE);
	struct arguments with = { 100, -1, 0, 0 };

	CUFILE_OK(ENQUEUE(cuFileReadAsync, handle, buf, with, NULL));
	CUDA_OK(cuStreamSynchronize(NULL));
	ck_assert_int_eq(with.result, -1);
}
END_TEST

START_TEST(a_plain_transfer_does_not_wait_for_the_default_stream)
{
	CUfileHandle_t handle = open_handle(unit_pattern_file("file", SIZE, 6), O_RDWR);
	char *buf = allocate(DEVICE, SIZE);
	atomic_bool open = false;

	/* The first call of all may set the GPU up, and wait for its streams. */
	ck_assert_int_eq(cuFileRead(handle, buf, 1, 0, 0), 1);
	close_gate(NULL, &open);
	ck_assert_int_eq(cuFileRead(handle, buf, SIZE, 0, 0), SIZE);
	ck_assert_int_eq(cuFileWrite(handle, buf, SIZE, SIZE, 0), SIZE);
	open = true;
	expect_pattern(buf, SIZE, 0, 6);
}
END_TEST

struct errand {
	CUfileHandle_t handle;
	char *buf;
	CUstream stream;
	struct arguments with;
};

/* For a thread that has no context. */
static void *run_errand(void *arg)
{
	struct errand *errand = arg;

	CUFILE_OK(cuFileStreamRegister(errand->stream, 0));
	CUFILE_OK(ENQUEUE(cuFileReadAsync, errand->handle, errand->buf, errand->with,
			  errand->stream));
	return NULL;
}

START_TEST(a_captured_stream_is_refused_and_others_work_and_the_capture_survives)
{
	CUfileHandle_t handle = open_handle(unit_pattern_file("file", SIZE, 7), O_RDONLY);
	char *buf = allocate(_i, SIZE);
	struct errand errand = { handle, buf, make_stream(), { SIZE, 0, 0, 0 } };
	CUstream captured = make_stream();
	pthread_t thread;
	CUgraph graph;

	CUDA_OK(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_GLOBAL));
	CUFILE_IS(ENQUEUE(cuFileReadAsync, handle, buf, errand.with, captured),
		  CU_FILE_CUDA_DRIVER_ERROR);
	ck_assert_int_eq(pthread_create(&thread, NULL, run_errand, &errand), 0);
	pthread_join(thread, NULL);
	CUDA_OK(cuStreamEndCapture(captured, &graph));
	CUDA_OK(cuGraphDestroy(graph));
	CUDA_OK(cuStreamSynchronize(errand.stream));
	ck_assert_int_eq(errand.with.result, SIZE);
	expect_pattern(buf, SIZE, 0, 7);
}
END_TEST

START_TEST(a_buffer_may_span_the_chunks_of_a_reservation)
{
	const CUmemAllocationProp prop = { CU_MEM_ALLOCATION_TYPE_PINNED,
					   .location.type = CU_MEM_LOCATION_TYPE_DEVICE };
	CUfileHandle_t handle = open_handle(unit_pattern_file("file", SIZE, 8), O_RDONLY);
	const size_t chunk = 2 * MIB;
	struct arguments with = { SIZE, 0, (off_t)(2 * chunk - 9), 0 };
	CUmemGenericAllocationHandle pages;
	CUdeviceptr base;
	char *buf;

	allocate(DEVICE, 1); /* for the context */
	CUDA_OK(cuMemAddressReserve(&base, 4 * chunk, 0, 0, 0));
	for (size_t i = 0; i < 3; i++) {
		CUDA_OK(cuMemCreate(&pages, chunk, &prop, 0));
		CUDA_OK(cuMemMap(base + i * chunk, chunk, 0, pages, 0));
	}
	buf = (char *)base;
	CUFILE_OK(cuFileBufRegister(buf, 3 * chunk, 0));
	ck_assert_int_eq(cuFileRead(handle, buf, SIZE, 0, (off_t)(chunk - 9)), SIZE);
	expect_pattern(buf + chunk - 9, SIZE, 0, 8);
	CUFILE_OK(ENQUEUE(cuFileReadAsync, handle, buf, with, NULL));
	expect_pattern(buf + with.buf_off, SIZE, 0, 8);
	ck_assert_int_eq(cuFileRead(handle, buf, SIZE, 0, (off_t)(3 * chunk - 9)), -1);
	ck_assert_int_eq(errno, EFAULT);
}
END_TEST

void add_stream_tests(TCase *tests)
{
	tcase_add_test(tests, a_plain_transfer_does_not_wait_for_the_default_stream);
	tcase_add_loop_test(tests,
			    a_captured_stream_is_refused_and_others_work_and_the_capture_survives,
			    0, NMEMORIES);
	tcase_add_test(tests, a_buffer_may_span_the_chunks_of_a_reservation);
	tcase_add_loop_test(tests, a_stream_copies_a_file_in_order, 0, NMEMORIES);
	tcase_add_loop_test(tests, arguments_are_read_when_the_stream_gets_there, 0, NMEMORIES);
	tcase_add_test(tests, arguments_that_were_declared_fixed_may_be_reused_at_once);
	tcase_add_test(tests, a_small_transfer_takes_no_host_function);
	tcase_add_test(tests, a_failure_on_a_stream_is_minus_one);
	tcase_add_loop_test(tests, a_negative_offset_is_minus_one_whether_or_not_the_call_waits, 0,
			    NMEMORIES);
}
