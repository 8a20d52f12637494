/* The part of NVIDIA's cuFile interface that this library provides, in our own declarations.
 * A test compares each constant, layout and signature with NVIDIA's header. */
#ifndef GPU_CUFILE_API_H
#define GPU_CUFILE_API_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>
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
	X(DROPIN_BIT_PARALLEL, CU_FILE_PARALLEL_IO_SUPPORTED, 3)                                   \
	X(DROPIN_STATS_LEVEL, CUFILE_PARAM_PROFILE_STATS, 0)                                       \
	X(DROPIN_MAX_IO_KIB, CUFILE_PARAM_PROPERTIES_MAX_DIRECT_IO_SIZE_KB, 5)                     \
	X(DROPIN_CACHE_KIB, CUFILE_PARAM_PROPERTIES_MAX_DEVICE_CACHE_SIZE_KB, 6)                   \
	X(DROPIN_CACHE_BUFFER_KIB, CUFILE_PARAM_PROPERTIES_PER_BUFFER_CACHE_SIZE_KB, 7)            \
	X(DROPIN_PINNED_KIB, CUFILE_PARAM_PROPERTIES_MAX_DEVICE_PINNED_MEM_SIZE_KB, 8)             \
	X(DROPIN_BATCH_ENTRIES, CUFILE_PARAM_PROPERTIES_IO_BATCHSIZE, 9)                           \
	X(DROPIN_POLL_KIB, CUFILE_PARAM_POLLTHRESHOLD_SIZE_KB, 10)                                 \
	X(DROPIN_BATCH_TIMEOUT_MS, CUFILE_PARAM_PROPERTIES_BATCH_IO_TIMEOUT_MS, 11)                \
	X(DROPIN_POLLS, CUFILE_PARAM_PROPERTIES_USE_POLL_MODE, 0)                                  \
	X(DROPIN_ALLOWS_COMPAT, CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, 1)                      \
	X(DROPIN_PARALLEL, CUFILE_PARAM_EXECUTION_PARALLEL_IO, 4)                                  \
	X(DROPIN_LOG_LEVEL, CUFILE_PARAM_LOGGING_LEVEL, 0)                                         \
	X(DROPIN_LOG_PATH, CUFILE_PARAM_ENV_LOGFILE_PATH, 1)                                       \
	X(DROPIN_NSIZES, CUFILE_PARAM_PROPERTIES_BATCH_IO_TIMEOUT_MS + 1, 12)                      \
	X(DROPIN_NSWITCHES, CUFILE_PARAM_GDS_FALLBACK_IO + 1, 14)                                  \
	X(DROPIN_NTEXTS, CUFILE_PARAM_RDMA_TRANSPORT + 1, 4)                                       \
	X(DROPIN_NSTORAGES, CU_FILE_MAX_TARGET_TYPES, 15)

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

/* Statistics. A pair is of reads and writes, unless it is named otherwise. */

struct dropin_outcomes {
	uint64_t ok, failed;
};

struct dropin_flow {
	uint64_t bytes[2], bytes_per_s[2], mean_us[2], calls_per_s[2], total_us[2];
};

struct dropin_stats_1 {
	struct dropin_outcomes transfers[2], handles_made, handles_ended, buffers_made,
		buffers_ended;
	struct dropin_flow plain;
	struct dropin_outcomes submissions, completions, batches_made, cancels, batches_ended;
	struct dropin_outcomes entries_started, entries_started_posix, entries_ended,
		entries_ended_posix;
	struct dropin_outcomes submissions_by_backend[5], all_submissions;
	uint64_t batch_bytes[2], batch_bytes_per_s[2];
	uint64_t batch_mean_us[2], batch_calls_per_s[2], batch_total_us[2]; /* submit, complete */
	uint64_t last_batch_bytes[2];
	struct dropin_outcomes vector_transfers[2];
	struct dropin_flow vector;
};

#define DROPIN_NBUCKETS 32
#define DROPIN_NGPUS 16

struct dropin_stats_2 {
	struct dropin_stats_1 basic;
	uint64_t sizes[2][DROPIN_NBUCKETS];
};

struct dropin_gpu_flow {
	uint64_t bytes, bytes_per_s, percent_busy, total_us;
	uint64_t ncalls, nby_peer_dma, nby_module, nby_host, nragged, nrouted;
};

struct dropin_gpu_stats {
	char uuid[16];
	struct dropin_gpu_flow reads;
	uint64_t nsparse, ninline, nfailed_reads;
	struct dropin_gpu_flow writes;
	uint64_t nfailed_writes;
	uint64_t nregistrations, nregistered, nrefused, nderegistered, registered_bytes;
};

struct dropin_stats_3 {
	struct dropin_stats_2 detailed;
	uint32_t ngpus;
	struct dropin_gpu_stats gpus[DROPIN_NGPUS];
};

/* X(result, symbol, parameters). Enumerations are passed as unsigned. */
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
	X(ssize_t, cuFileReadv, (void *, const struct iovec *, size_t, off_t, unsigned))           \
	X(ssize_t, cuFileWritev, (void *, const struct iovec *, size_t, off_t, unsigned))          \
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
	X(struct dropin_status, cuFileStreamDeregister, (struct CUstream_st *))                    \
	X(struct dropin_status, cuFileGetParameterSizeT, (unsigned, size_t *))                     \
	X(struct dropin_status, cuFileGetParameterBool, (unsigned, bool *))                        \
	X(struct dropin_status, cuFileGetParameterString, (unsigned, char *, int))                 \
	X(struct dropin_status, cuFileGetParameterMinMaxValue, (unsigned, size_t *, size_t *))     \
	X(struct dropin_status, cuFileSetParameterSizeT, (unsigned, size_t))                       \
	X(struct dropin_status, cuFileSetParameterBool, (unsigned, bool))                          \
	X(struct dropin_status, cuFileSetParameterString, (unsigned, const char *))                \
	X(struct dropin_status, cuFileGetParameterPosixPoolSlabArray, (size_t *, size_t *, int))   \
	X(struct dropin_status, cuFileSetParameterPosixPoolSlabArray,                              \
	  (const size_t *, const size_t *, int))                                                   \
	X(struct dropin_status, cuFileGetParameterGpuBounceBufferSlabArray,                        \
	  (size_t *, size_t *, int))                                                               \
	X(struct dropin_status, cuFileSetParameterGpuBounceBufferSlabArray,                        \
	  (const size_t *, const size_t *, int))                                                   \
	X(struct dropin_status, cuFileDriverGetP2PFlags, (unsigned, unsigned *))                   \
	X(struct dropin_status, cuFileDriverSetP2PFlags, (unsigned, unsigned))                     \
	X(struct dropin_status, cuFileGetStatsLevel, (int *))                                      \
	X(struct dropin_status, cuFileSetStatsLevel, (int))                                        \
	X(struct dropin_status, cuFileStatsStart, (void))                                          \
	X(struct dropin_status, cuFileStatsStop, (void))                                           \
	X(struct dropin_status, cuFileStatsReset, (void))                                          \
	X(struct dropin_status, cuFileGetStatsL1, (struct dropin_stats_1 *))                       \
	X(struct dropin_status, cuFileGetStatsL2, (struct dropin_stats_2 *))                       \
	X(struct dropin_status, cuFileGetStatsL3, (struct dropin_stats_3 *))                       \
	X(struct dropin_status, cuFileGetBARSizeInKB, (int, size_t *))                             \
	X(struct dropin_status, cuFileExportPCIeTopology, (const char *))

#ifndef __cplusplus /* the test has NVIDIA's declarations */
#define DROPIN_DECLARE(result, symbol, parameters) result symbol parameters;
DROPIN_FUNCTIONS(DROPIN_DECLARE)
#endif

#endif
