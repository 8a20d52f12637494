/* A cuFile program, written against NVIDIA's headers, that knows nothing of gpunvme. It runs on the
 * CUDA test double, and makes its files under $TMPDIR. */
#ifndef TESTS_CUFILE_CLIENT_H
#define TESTS_CUFILE_CLIENT_H

#include <cufile.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/unit/unit.h"

#define GUARD 0xa5
#define CUDA_OK(call) ck_assert_int_eq(call, CUDA_SUCCESS)
#define CUFILE_IS(call, code) ck_assert_int_eq((call).err, code)
#define CUFILE_OK(call) CUFILE_IS(call, CU_FILE_SUCCESS)

enum memory {
	DEVICE,
	REGISTERED,
	PINNED,
	PAGEABLE,
	NMEMORIES
};

/* Filled with GUARD. */
char *allocate(enum memory memory, size_t len_bytes);

CUfileError_t try_register(int fd, CUfileHandle_t *handle);
CUfileHandle_t open_handle(const char *path, int oflags);

/* Both take memory of any kind. */
void expect_pattern(const char *buf, size_t len_bytes, uint64_t off_bytes, uint64_t salt);
void expect_guard(const char *buf, size_t len_bytes);

/* Holds a stream up until *open is set. */
void close_gate(CUstream stream, atomic_bool *open);

void add_batch_tests(TCase *tests);
void add_stream_tests(TCase *tests);
void add_parameter_tests(TCase *tests);

#endif
