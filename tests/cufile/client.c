/* Handles, buffers, the driver, and plain reads and writes. */
#include "tests/cufile/client.h"

#include <sys/wait.h>

char *allocate(enum memory memory, size_t len_bytes)
{
	CUcontext context;
	CUdeviceptr address;
	void *host;

	CUDA_OK(cuInit(0));
	CUDA_OK(cuDevicePrimaryCtxRetain(&context, 0));
	CUDA_OK(cuCtxSetCurrent(context));
	if (memory == PAGEABLE)
		return memset(malloc(len_bytes), GUARD, len_bytes);
	if (memory == PINNED) {
		CUDA_OK(cuMemHostAlloc(&host, len_bytes, 0));
		return memset(host, GUARD, len_bytes);
	}
	CUDA_OK(cuMemAlloc(&address, len_bytes));
	CUDA_OK(cuMemsetD8(address, GUARD, len_bytes));
	CUDA_OK(cuStreamSynchronize(NULL)); /* a memset returns early, and cuFile waits for none */
	if (memory == REGISTERED)
		CUFILE_OK(cuFileBufRegister((void *)address, len_bytes, 0));
	return (char *)address;
}

CUfileError_t try_register(int fd, CUfileHandle_t *handle)
{
	CUfileDescr_t descriptor = { .type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, .handle.fd = fd };

	return cuFileHandleRegister(handle, &descriptor);
}

CUfileHandle_t open_handle(const char *path, int oflags)
{
	CUfileHandle_t handle;

	CUFILE_OK(try_register(open(path, oflags, 0600), &handle));
	return handle;
}

/* Frees `want`. */
static void expect_bytes(const char *buf, char *want, size_t len_bytes)
{
	char *got = malloc(len_bytes);

	CUDA_OK(cuMemcpy((CUdeviceptr)got, (CUdeviceptr)buf, len_bytes));
	ck_assert(!memcmp(got, want, len_bytes));
	free(got);
	free(want);
}

void expect_pattern(const char *buf, size_t len_bytes, uint64_t off_bytes, uint64_t salt)
{
	char *want = malloc(len_bytes);

	unit_pattern(want, len_bytes, off_bytes, salt);
	expect_bytes(buf, want, len_bytes);
}

void expect_guard(const char *buf, size_t len_bytes)
{
	expect_bytes(buf, memset(malloc(len_bytes), GUARD, len_bytes), len_bytes);
}

static void wait_at_gate(void *open)
{
	while (!*(atomic_bool *)open)
		usleep(200);
}

void close_gate(CUstream stream, atomic_bool *open)
{
	*open = false;
	CUDA_OK(cuLaunchHostFunc(stream, wait_at_gate, open));
}

START_TEST(ragged_transfers_work_on_any_memory_with_no_driver_open)
{
	const size_t n = MIB + 77;
	CUfileHandle_t in = open_handle(unit_pattern_file("in", n + 5, 1), O_RDONLY);
	CUfileHandle_t out = open_handle(unit_path("out"), O_RDWR | O_CREAT);
	char *buf = allocate(_i, 2 * MIB), *back = allocate(_i, 2 * MIB);

	ck_assert_int_eq(cuFileRead(in, buf + 100, n + 1000, 5, 3), n);
	expect_guard(buf, 103);
	expect_pattern(buf + 103, n, 5, 1);
	expect_guard(buf + 103 + n, 2000);
	ck_assert_int_eq(cuFileRead(in, buf, 1, n + 5, 0), 0);
	ck_assert_int_eq(cuFileRead(in, buf, 0, 0, 0), 0);

	ck_assert_int_eq(cuFileWrite(out, buf, n, 4096, 103), n);
	ck_assert_int_eq(cuFileRead(out, back, 2 * MIB, 4096, 0), n);
	expect_pattern(back, n, 5, 1);
	if (_i == REGISTERED)
		CUFILE_OK(cuFileBufDeregister(buf));
	cuFileHandleDeregister(in);
	cuFileHandleDeregister(out);
}
END_TEST

START_TEST(a_list_of_buffers_may_mix_memories)
{
	const size_t n = 100000;
	CUfileHandle_t in = open_handle(unit_pattern_file("in", 3 * n + 12, 6), O_RDONLY);
	CUfileHandle_t out = open_handle(unit_path("out"), O_RDWR | O_CREAT);
	CUfileIOVec_t list[NMEMORIES + 1] = { { NULL, 0 } };
	char *back = allocate(PAGEABLE, 4 * n);

	for (int i = 0; i < NMEMORIES; i++)
		list[i + 1] = (CUfileIOVec_t){ allocate(i, MIB) + 1, n };
	ck_assert_int_eq(cuFileReadv(in, list, ARRAY_SIZE(list), 7, 0), 3 * n + 5);
	for (size_t i = 0; i < 3; i++)
		expect_pattern(list[i + 1].base, n, 7 + i * n, 6);
	expect_guard((char *)list[NMEMORIES].base + 5, n);
	list[NMEMORIES].len = 5;
	ck_assert_int_eq(cuFileWritev(out, list, ARRAY_SIZE(list), 9, 0), 3 * n + 5);
	ck_assert_int_eq(cuFileRead(out, back, 4 * n, 9, 0), 3 * n + 5);
	expect_pattern(back, 3 * n + 5, 7, 6);

	ck_assert_int_eq(cuFileReadv(in, NULL, 0, 0, 0), 0);
	ck_assert_int_eq(cuFileReadv(in, NULL, 1, 0, 0), -CU_FILE_INVALID_VALUE);
	ck_assert_int_eq(cuFileReadv(in, list, 2, 0, 1), -CU_FILE_INVALID_VALUE);
	ck_assert_int_eq(cuFileWritev(in, list, 2, 0, 0), -1);
	list[1].len = SIZE_MAX;
	ck_assert_int_eq(cuFileWritev(out, list, 2, 0, 0), -CU_FILE_INVALID_VALUE);
}
END_TEST

static void expect_failure(ssize_t result, ssize_t want, int err)
{
	int got = errno;

	ck_assert_int_eq(result, want);
	ck_assert_int_eq(got, err);
}

START_TEST(a_failure_is_minus_one_or_a_negated_code_and_sets_errno)
{
	const char *path = unit_pattern_file("file", 100, 2);
	CUfileHandle_t reader = open_handle(path, O_RDONLY), writer = open_handle(path, O_WRONLY);
	char buf[10] = "";

	expect_failure(cuFileWrite(reader, buf, 10, 0, 0), -1, EBADF);
	expect_failure(cuFileRead(reader, NULL, 10, 0, 0), -CU_FILE_INVALID_VALUE, EINVAL);
	expect_failure(cuFileRead(writer, buf, 10, 0, 0), -1, EBADF);
	expect_failure(cuFileRead(reader, buf, 10, -1, 0), -CU_FILE_INVALID_VALUE, EINVAL);
	expect_failure(cuFileRead(NULL, buf, 10, 0, 0), -CU_FILE_HANDLE_NOT_REGISTERED, EBADF);
	cuFileHandleDeregister(reader);
	cuFileHandleDeregister(reader);
	open_handle(path, O_RDONLY);
	expect_failure(cuFileRead(reader, buf, 10, 0, 0), -CU_FILE_HANDLE_NOT_REGISTERED, EBADF);
	expect_failure(cuFileWrite(writer, buf, 10, INT64_MAX, 0), -1, EFBIG);
}
END_TEST

START_TEST(registering_says_what_is_wrong)
{
	const char *path = unit_pattern_file("file", 100, 3);
	CUfileDescr_t windows = { .type = CU_FILE_HANDLE_TYPE_OPAQUE_WIN32 };
	int fd = open(path, O_RDONLY);
	CUfileHandle_t handle, second;
	char buf[10];

	CUFILE_IS(cuFileHandleRegister(&handle, NULL), CU_FILE_INVALID_VALUE);
	CUFILE_IS(cuFileHandleRegister(&handle, &windows), CU_FILE_INVALID_VALUE);
	CUFILE_IS(try_register(-1, &handle), CU_FILE_INVALID_VALUE);
	CUFILE_IS(try_register(open(unit_path(""), O_RDONLY), &handle), CU_FILE_INVALID_FILE_TYPE);
	CUFILE_IS(try_register(open(path, O_WRONLY | O_APPEND), &handle),
		  CU_FILE_INVALID_FILE_OPEN_FLAG);
	CUFILE_OK(try_register(fd, &handle));
	CUFILE_IS(try_register(fd, &second), CU_FILE_HANDLE_ALREADY_REGISTERED);

	CUFILE_IS(cuFileBufRegister(NULL, 10, 0), CU_FILE_INVALID_VALUE);
	CUFILE_IS(cuFileBufRegister(buf, 0, 0), CU_FILE_INVALID_VALUE);
	CUFILE_IS(cuFileBufDeregister(buf), CU_FILE_MEMORY_NOT_REGISTERED);
	CUFILE_OK(cuFileBufRegister(buf, 10, 0));
	CUFILE_IS(cuFileBufRegister(buf, 10, 0), CU_FILE_MEMORY_ALREADY_REGISTERED);
	ck_assert_int_eq(cuFileRead(handle, buf, 10, 0, 0), 10);

	CUFILE_OK(cuFileDriverOpen());
	ck_assert_int_eq(cuFileUseCount(), 1);
	CUFILE_OK(cuFileDriverClose());
	ck_assert_int_eq(cuFileUseCount(), 0);
	ck_assert_int_eq(cuFileRead(handle, buf, 10, 0, 0), 10);
	CUFILE_OK(try_register(fd, &second));
	CUFILE_OK(cuFileBufRegister(buf, 10, 0));
	CUFILE_OK(cuFileBufDeregister(buf));
}
END_TEST

static int count_descriptors(void)
{
	int count = 0;

	for (int fd = 0; fd < 100; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

START_TEST(the_descriptor_keeps_its_offset_its_flags_and_its_locks)
{
	const char *path = unit_pattern_file("file", 10000, 4);
	CUfileHandle_t handle = open_handle(unit_pattern_file("other", 1, 0), O_RDONLY);
	int fd = open(path, O_RDWR), oflags = fcntl(fd, F_GETFL), before;
	struct flock lock = { .l_type = F_WRLCK };
	char buf[5000];

	ck_assert_int_eq(cuFileRead(handle, buf, 1, 0, 0), 1);
	before = count_descriptors();
	lseek(fd, 123, SEEK_SET);
	ck_assert_int_eq(fcntl(fd, F_SETLK, &lock), 0);
	for (int i = 0; i < 3; i++) {
		CUFILE_OK(try_register(fd, &handle));
		ck_assert_int_eq(cuFileRead(handle, buf, sizeof(buf), 0, 0), sizeof(buf));
		ck_assert_int_eq(cuFileWrite(handle, buf, sizeof(buf), 0, 0), sizeof(buf));
		cuFileHandleDeregister(handle);
	}
	ck_assert(!fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type == F_WRLCK);
	ck_assert(lseek(fd, 0, SEEK_CUR) == 123 && fcntl(fd, F_GETFL) == oflags);
	ck_assert_int_le(count_descriptors(), before + 2); /* those of one file, not of three */

	lock = (struct flock){ .l_type = F_UNLCK };
	ck_assert_int_eq(fcntl(fd, F_SETLK, &lock), 0);
	CUFILE_OK(try_register(fd, &handle));
	close(fd);
	ck_assert_int_eq(cuFileRead(handle, buf, 1, 9999, 0), 1);
	cuFileHandleDeregister(handle);
	ck_assert_int_eq(count_descriptors(), before - 1);
}
END_TEST

START_TEST(a_forked_child_uses_the_handles_it_inherited)
{
	CUfileHandle_t handle = open_handle(unit_pattern_file("file", 100, 5), O_RDONLY);
	char got[100], want[100];
	int status;

	unit_pattern(want, 100, 0, 5);
	CUFILE_OK(cuFileBufRegister(got, 100, 0));
	ck_assert_int_eq(cuFileRead(handle, got, 1, 0, 0), 1);
	if (!fork())
		exit(cuFileRead(handle, got, 100, 0, 0) != 100 || memcmp(got, want, 100) != 0);
	ck_assert(wait(&status) > 0 && status == 0);
}
END_TEST

START_TEST(settings_come_back_as_properties)
{
	CUfileDrvProps_t properties;
	int version;

	CUFILE_OK(cuFileGetVersion(&version));
	ck_assert_int_eq(version, 1200);
	CUFILE_OK(cuFileDriverSetPollMode(true, 8));
	CUFILE_OK(cuFileDriverSetMaxDirectIOSize(1024));
	CUFILE_OK(cuFileDriverSetMaxCacheSize(2048));
	CUFILE_OK(cuFileDriverSetMaxPinnedMemSize(4096));
	CUFILE_OK(cuFileDriverGetProperties(&properties));
	ck_assert(properties.nvfs.major_version && properties.nvfs.poll_thresh_size == 8);
	ck_assert(properties.nvfs.dcontrolflags & 1 << CU_FILE_USE_POLL_MODE);
	ck_assert(properties.nvfs.max_direct_io_size == 1024);
	ck_assert(properties.max_device_cache_size == 2048);
	ck_assert(properties.max_device_pinned_mem_size == 4096);
	ck_assert(properties.fflags & 1 << CU_FILE_BATCH_IO_SUPPORTED);
	CUFILE_IS(cuFileDriverGetProperties(NULL), CU_FILE_INVALID_VALUE);
}
END_TEST

const char unit_name[] = "cuFile";

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, ragged_transfers_work_on_any_memory_with_no_driver_open, 0,
			    NMEMORIES);
	tcase_add_test(tests, a_list_of_buffers_may_mix_memories);
	tcase_add_test(tests, a_failure_is_minus_one_or_a_negated_code_and_sets_errno);
	tcase_add_test(tests, registering_says_what_is_wrong);
	tcase_add_test(tests, the_descriptor_keeps_its_offset_its_flags_and_its_locks);
	tcase_add_test(tests, a_forked_child_uses_the_handles_it_inherited);
	tcase_add_test(tests, settings_come_back_as_properties);
	add_batch_tests(tests);
	add_stream_tests(tests);
	add_parameter_tests(tests);
}
