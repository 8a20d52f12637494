/* The part of NVIDIA's cuFile interface that this library provides, in our own declarations.
 * A test compares each constant, layout and signature with NVIDIA's header. */
#ifndef GPU_CUFILE_API_H
#define GPU_CUFILE_API_H

#include <stdbool.h>
#include <sys/types.h>
#include <time.h>

/* X(our name, NVIDIA's, value) */
#define DROPIN_CONSTANTS(X)                                                                        \
	X(DROPIN_CUDA_FAILED, CU_FILE_CUDA_DRIVER_ERROR, 5011)                                     \
	X(DROPIN_BAD_FILE_TYPE, CU_FILE_INVALID_FILE_TYPE, 5018)                                   \
	X(DROPIN_BAD_OPEN_FLAG, CU_FILE_INVALID_FILE_OPEN_FLAG, 5019)                              \
	X(DROPIN_BAD_VALUE, CU_FILE_INVALID_VALUE, 5022)                                           \
	X(DROPIN_BUFFER_EXISTS, CU_FILE_MEMORY_ALREADY_REGISTERED, 5023)                           \
	X(DROPIN_NO_BUFFER, CU_FILE_MEMORY_NOT_REGISTERED, 5024)                                   \
	X(DROPIN_NO_HANDLE, CU_FILE_HANDLE_NOT_REGISTERED, 5027)                                   \
	X(DROPIN_HANDLE_EXISTS, CU_FILE_HANDLE_ALREADY_REGISTERED, 5028)                           \
	X(DROPIN_INTERNAL, CU_FILE_INTERNAL_ERROR, 5030)                                           \
	X(DROPIN_NO_DESCRIPTOR, CU_FILE_GETNEWFD_FAILED, 5031)                                     \
	X(DROPIN_SUBMIT_FAILED, CU_FILE_BATCH_SUBMIT_FAILED, 5035)                                 \
	X(DROPIN_TYPE_FD, CU_FILE_HANDLE_TYPE_OPAQUE_FD, 1)                                        \
	X(DROPIN_READ, CUFILE_READ, 0)                                                             \
	X(DROPIN_WRITE, CUFILE_WRITE, 1)                                                           \
	X(DROPIN_MODE_BATCH, CUFILE_BATCH, 1)                                                      \
	X(DROPIN_CANCELED, CUFILE_CANCELED, 8)                                                     \
	X(DROPIN_COMPLETE, CUFILE_COMPLETE, 16)                                                    \
	X(DROPIN_FAILED, CUFILE_FAILED, 64)                                                        \
	X(DROPIN_FIXED_BUF_OFF, CU_FILE_STREAM_FIXED_BUF_OFFSET, 1)                                \
	X(DROPIN_FIXED_OFF, CU_FILE_STREAM_FIXED_FILE_OFFSET, 2)                                   \
	X(DROPIN_FIXED_SIZE, CU_FILE_STREAM_FIXED_FILE_SIZE, 4)                                    \
	X(DROPIN_PAGE_ALIGNED, CU_FILE_STREAM_PAGE_ALIGNED_INPUTS, 8)                              \
	X(DROPIN_BIT_NVME, CU_FILE_NVME_SUPPORTED, 4)                                              \
	X(DROPIN_BIT_POLL, CU_FILE_USE_POLL_MODE, 0)                                               \
	X(DROPIN_BIT_ANY_FILE, CU_FILE_ALLOW_COMPAT_MODE, 1)                                       \
	X(DROPIN_BIT_BATCHES, CU_FILE_BATCH_IO_SUPPORTED, 1)                                       \
	X(DROPIN_BIT_STREAMS, CU_FILE_STREAMS_SUPPORTED, 2)                                        \
	X(DROPIN_BIT_PARALLEL, CU_FILE_PARALLEL_IO_SUPPORTED, 3)

#define DROPIN_ENUMERATOR(ours, theirs, value) ours = (value),
enum {
	DROPIN_CONSTANTS(DROPIN_ENUMERATOR)
};

struct CUstream_st;

/* Zeroed, it is success. */
struct dropin_status {
	int code;
	int cuda_result; /* with DROPIN_CUDA_FAILED */
};

struct dropin_descriptor {
	int type;
	union {
		int fd;
		void *other;
	};
	const void *callbacks;
};

struct dropin_properties {
	unsigned module_major, module_minor;
	size_t poll_kib, max_io_kib;
	unsigned storage_bits, control_bits, feature_bits;
	unsigned cache_kib, cache_buffer_kib, pinned_kib;
	unsigned batch_entries, batch_timeout_ms;
};

struct dropin_entry {
	int mode;
	void *base;
	off_t off, buf_off;
	size_t n;
	void *handle;
	int direction;
	void *cookie;
};

struct dropin_event {
	void *cookie;
	int state;
	ssize_t result;
};

/* X(result, symbol, parameters) */
#define DROPIN_FUNCTIONS(X)                                                                        \
	X(struct dropin_status, cuFileDriverOpen, (void))                                          \
	X(struct dropin_status, cuFileDriverClose, (void))                                         \
	X(struct dropin_status, cuFileDriverClose_v2, (void))                                      \
	X(long, cuFileUseCount, (void))                                                            \
	X(struct dropin_status, cuFileDriverGetProperties, (struct dropin_properties *))           \
	X(struct dropin_status, cuFileDriverSetPollMode, (bool, size_t))                           \
	X(struct dropin_status, cuFileDriverSetMaxCacheSize, (size_t))                             \
	X(struct dropin_status, cuFileDriverSetMaxPinnedMemSize, (size_t))                         \
	X(struct dropin_status, cuFileDriverSetMaxDirectIOSize, (size_t))                          \
	X(struct dropin_status, cuFileGetVersion, (int *))                                         \
	X(struct dropin_status, cuFileHandleRegister, (void **, struct dropin_descriptor *))       \
	X(void, cuFileHandleDeregister, (void *))                                                  \
	X(struct dropin_status, cuFileBufRegister, (const void *, size_t, int))                    \
	X(struct dropin_status, cuFileBufDeregister, (const void *))                               \
	X(ssize_t, cuFileRead, (void *, void *, size_t, off_t, off_t))                             \
	X(ssize_t, cuFileWrite, (void *, const void *, size_t, off_t, off_t))                      \
	X(struct dropin_status, cuFileBatchIOSetUp, (void **, unsigned))                           \
	X(struct dropin_status, cuFileBatchIOSubmit,                                               \
	  (void *, unsigned, struct dropin_entry *, unsigned))                                     \
	X(struct dropin_status, cuFileBatchIOGetStatus,                                            \
	  (void *, unsigned, unsigned *, struct dropin_event *, struct timespec *))                \
	X(struct dropin_status, cuFileBatchIOCancel, (void *))                                     \
	X(void, cuFileBatchIODestroy, (void *))                                                    \
	X(struct dropin_status, cuFileReadAsync,                                                   \
	  (void *, void *, size_t *, off_t *, off_t *, ssize_t *, struct CUstream_st *))           \
	X(struct dropin_status, cuFileWriteAsync,                                                  \
	  (void *, void *, size_t *, off_t *, off_t *, ssize_t *, struct CUstream_st *))           \
	X(struct dropin_status, cuFileStreamRegister, (struct CUstream_st *, unsigned))            \
	X(struct dropin_status, cuFileStreamDeregister, (struct CUstream_st *))

#ifndef __cplusplus /* the test has NVIDIA's declarations */
#define DROPIN_DECLARE(result, symbol, parameters) result symbol parameters;
DROPIN_FUNCTIONS(DROPIN_DECLARE)
#endif

#endif
