/* libgpunvme: file I/O through NVMe queue pairs, from host threads and from CUDA kernels.
 *
 * Caveats first:
 * - Calls return a count, 0, or -errno; `errno` is not used. gnv_last_error() has the words.
 * - Every call is thread-safe, but a handle must outlive the calls that use it.
 * - Host calls see the latest data. A view is a snapshot, except on the `local` path.
 * - Closing a file from gnv_open(), like close(2), drops the process's fcntl() locks on it.
 *   So may a gnv_open() that fails. No other call does.
 * - After fork() the child may use the files that it inherited, but no view, buffer or batch.
 * - The library's threads last until the process exits. So call unshare(CLONE_NEWUSER) before the
 *   first open or in a child, and end with exit(), not the last pthread_exit().
 * - No call needs a GPU or a CUDA driver until it is given device memory or asked for a view. */
#ifndef GPUNVME_H
#define GPUNVME_H

#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GNV_VERSION_STRING "0.2.0"

/* The version of the library that is loaded. */
const char *gnv_version(void);

/* Why this thread's last failed call failed: the cause and, where there is one, the fix.
 * The text lasts until the thread's next call. */
const char *gnv_last_error(void);

/* Files */

typedef struct gnv_file gnv_file;

enum {
	GNV_REQUIRE_DIRECT = 1 << 0, /* fail with -ENOTSUP rather than take a slower path */
	GNV_NO_VERIFY = 1 << 1,      /* do not check data against its checksums */
	GNV_UNORDERED = 1 << 2,      /* host calls do not wait for the default stream */
	GNV_SYNC = 1 << 3, /* for gnv_write_files() alone: the files are durable on return */
};

/* Opens a regular file on any file system. `oflags` are open(2)'s; O_CREAT uses mode 0666.
 * A call that fails has not truncated the file. */
int gnv_open(const char *path, int oflags, unsigned flags, gnv_file **out);

/* `fd` stays the caller's, who may close it at any time. Its offset and flags are not touched.
 * The file is opened again. Where it can't be, `fd` is shared as by dup(2), and a flock() then
 * lasts until both are closed. A forked child needs `fd`, or the permission to open the file. */
int gnv_fdopen(int fd, unsigned flags, gnv_file **out);

/* Views of the file stay valid. NULL is allowed. On `direct` and `relay` a volume's queues, which
 * are slow to make, outlast its last file by a second, without keeping the mount busy. */
int gnv_close(gnv_file *file);

/* "direct", "relay", "proxy" or "local": what host calls on this file use. "none" for NULL. */
const char *gnv_path_name(const gnv_file *file);

/* Why the path is not a better one, and the fix. Both strings last until gnv_close(). */
const char *gnv_path_reason(const gnv_file *file);

/* What the environment set when the file was opened. Structs that begin with `size` may grow: set
 * it to their sizeof. */
struct gnv_settings {
	uint32_t size;
	uint32_t timeout_ms;
	uint32_t nbuffers;
	uint32_t reserved;
};

int gnv_get_settings(const gnv_file *file, struct gnv_settings *settings);

/* The size now, or -errno. */
off_t gnv_size(gnv_file *file);

/* Reads from host threads */

/* Reads at any offset, length and alignment, into host, pinned, managed or device memory. Short
 * only at the end of the file. Device memory is written in order with the default stream, like
 * cudaMemcpy(), and holds the data on return. After an error the contents of `buf` are undefined.
 * -EIO: a media error or a wrong checksum. -ETIMEDOUT: the controller stopped answering. -EFAULT:
 * the bytes would overrun their device allocation, which is left untouched. */
ssize_t gnv_pread(gnv_file *file, void *buf, size_t n, off_t off);

struct gnv_range {
	void *buf;
	size_t n;
	off_t off;
	ssize_t result; /* out: what gnv_pread() would have returned */
};

/* Reads many ranges, with up to 64 commands in flight. Their buffers must not overlap. One's
 * failure does not stop the others. Returns 0, or the error of the first range that failed. */
int gnv_pread_ranges(gnv_file *file, struct gnv_range *ranges, size_t nranges);

/* As gnv_pread(), of one range of the file into a list of buffers, of any kinds and any length. */
ssize_t gnv_preadv(gnv_file *file, const struct iovec *iov, size_t niov, off_t off);

/* Rows of a table in a file. Zero means the default. */
struct gnv_rows {
	uint32_t size;
	uint32_t index_bytes; /* 4 or 8 (the default); indices are signed */
	const void *indices;
	size_t nindices;
	void *dst; /* row indices[i] goes to dst + i * row_bytes */
	size_t row_bytes;
	size_t stride_bytes; /* from one row of the file to the next; by default row_bytes */
	off_t first_off;     /* of row 0 */
	uint64_t nrows;      /* in the table; by default, all that the file holds whole */
};

/* Reads rows by indices in host memory, into memory of any kind. Rows in one block share a command.
 * It takes at most 130 MiB. On a volume each 2^20 rows, or 32 MiB of narrow rows for device memory,
 * come from one version. -ERANGE: an index is outside the table; nothing was read. For indices on a
 * GPU, see gnv_view_gather(). */
int gnv_gather(gnv_file *file, const struct gnv_rows *rows);

/* Writes from host threads */

/* Writes at any offset, length and alignment, from memory of any kind, which it never changes and
 * which must not change meanwhile. Device memory is read in order with the default stream. On
 * return every reader sees the bytes, through the library, read(2) or a mapping. Short only if an
 * error, such as -ENOSPC, followed part of it. -EINVAL on a file opened with O_APPEND.
 *
 * If the source does change, the file gets a mix, as with write(2). But if a gnv_mem_*() buffer
 * changes and changes back within one command, as a live lock may, that block may read as -EIO. */
ssize_t gnv_pwrite(gnv_file *file, const void *buf, size_t n, off_t off);
ssize_t gnv_pwritev(gnv_file *file, const struct iovec *iov, size_t niov, off_t off);

/* Makes durable every write that has returned, and every write view that has been put. */
int gnv_fsync(gnv_file *file);

/* Batches: host calls that run in the background */

typedef struct gnv_batch gnv_batch;

enum gnv_direction {
	GNV_READ,
	GNV_WRITE,
};

struct gnv_io {
	gnv_file *file;
	void *buf;
	size_t n;
	off_t off;
	void *cookie; /* the caller's own */
	uint32_t direction;
	uint32_t reserved; /* 0 */
};

struct gnv_event {
	void *cookie;
	ssize_t result; /* as of gnv_pread() or gnv_pwrite(), or -ECANCELED; no write is short */
};

int gnv_batch_create(gnv_batch **out);

/* Starts entries, of any files and in no set order, and copies the list. It takes all or none. Each
 * yields one event, and its buffer is in use until then. Its file may be closed at once. Device
 * memory is used after the work that is on the default stream now. exit() cancels every batch. */
int gnv_batch_submit(gnv_batch *batch, const struct gnv_io *ios, size_t nios);

/* Takes up to `most` events, and returns how many. It waits until there are `least`, or no entry is
 * left to run, or `timeout_ns` has passed; a negative timeout is none. */
ssize_t gnv_batch_wait(gnv_batch *batch, struct gnv_event *events, size_t least, size_t most,
		       int64_t timeout_ns);

/* Ends the entries that have not started, with -ECANCELED. */
int gnv_batch_cancel(gnv_batch *batch);

/* Waits for every entry, and frees the batch. Returns the error of the first entry that failed,
 * whether or not its event was taken. NULL is allowed. */
int gnv_batch_finish(gnv_batch *batch);

/* Scatter lists: many ranges of many files, in one call */

struct gnv_segment {
	uint32_t file;     /* an index into the list's files */
	uint32_t reserved; /* 0 */
	off_t off;
	size_t n;
	void *buf;
};

/* Segments may come in any order. Those that write one file must not overlap, and on a volume they
 * become part of it in one step, or not at all. One file's failure stops no other. */
struct gnv_scatter_list {
	uint32_t size;
	uint32_t direction;
	gnv_file *const *files;
	size_t nfiles;
	const struct gnv_segment *segments;
	size_t nsegments;
	ssize_t *results; /* out, for each file: the bytes of its segments that moved, or -errno */
};

/* Moves the list as host calls would, with up to 256 commands in flight. Returns 0, or the error of
 * the first file that failed. A list that is refused has moved nothing, and has no results. Each
 * run of adjacent segments that writes more than 64 KiB takes a lease meanwhile. Statistics go to
 * the first file that moves bytes. */
int gnv_scatter(const struct gnv_scatter_list *list);

/* Files by name: many small files in one call, with no handle for each */

struct gnv_object {
	const char *name;        /* as for openat(2); it may have subfolders, which must exist */
	const struct iovec *iov; /* of memory of any kinds */
	size_t niov;
	off_t off;      /* where a read starts; 0 for a write */
	ssize_t result; /* out: bytes, or -errno */
};

/* Reads each object as gnv_open(), gnv_preadv() and gnv_close() would. `dirfd` may be AT_FDCWD.
 * One's failure stops no other. Returns 0, or the error of the first object that failed.
 *
 * The daemon saves the open if the caller can read the folder, and either owns it and the file or
 * their modes admit everyone and they have no ACL; the file has no writer; and nothing is mounted
 * on it. Any other file is opened as usual, which is only slower. Test for a file with a read of no
 * bytes, since one that stat(2) has seen costs two more requests to replace. */
int gnv_read_files(int dirfd, struct gnv_object *objects, size_t n, unsigned flags);

/* Likewise makes a new file of each object, with mode 0666 less the umask, which replaces whatever
 * has its name as rename(2) does. Readers, and a kill, see the old file or all of the new. If a
 * name comes twice, either may win.
 *
 * The daemon saves the open if Linux has let the caller create a file in that folder within 10 s
 * (the library tries one with no name), and the folder's mode, owner and ACL have not changed
 * since. An old file must be one that Linux has not looked up, and in a sticky folder the caller's.
 */
int gnv_write_files(int dirfd, struct gnv_object *objects, size_t n, unsigned flags);

/* Stream-ordered calls, in which a kernel of the library's drives the queues */

struct CUstream_st;

/* Enqueue a transfer on `stream` (a cudaStream_t; NULL for the default one), from or to device,
 * managed or pinned memory, or any that the GPU can reach. It happens when the stream gets there: a
 * read sees the writes before it, and a write is seen by all once the stream has passed it. Then
 * *result, in host memory, is what gnv_pread() or gnv_pwrite() would have returned. It is set only
 * if the stream gets that far without a CUDA error, and has no message. The file may be closed at
 * once.
 *
 * Each call in flight takes a view's device memory, and up to 8 MiB more if segments share blocks.
 * On `direct` and `relay` it pins 1 to 2% of the most that it may move. Later calls reuse that. */
int gnv_stream_read(gnv_file *file, void *buf, size_t n, off_t off, ssize_t *result,
		    struct CUstream_st *stream);
int gnv_stream_write(gnv_file *file, const void *buf, size_t n, off_t off, ssize_t *result,
		     struct CUstream_st *stream);

/* A transfer whose arguments, in host memory, are read when the stream gets there. If it is to move
 * more than 32 MiB, *n must be at least that much now, or the result may be -E2BIG. In a
 * cuMemMap() reservation, gaps are looked for only within 128 MiB of `buf`'s range: a `buf_off`
 * into a more distant one faults in the kernel. */
struct gnv_stream_io {
	uint32_t size;
	uint32_t direction;
	gnv_file *file;
	void *buf;
	const size_t *n;
	const off_t *off;
	const off_t *buf_off; /* may be NULL; the transfer must lie in the allocation of `buf` */
	ssize_t *result;
};

int gnv_stream_enqueue(const struct gnv_stream_io *io, struct CUstream_st *stream);

/* The same, and calls then(arg) once *result is set, before the stream goes on. It costs the stream
 * no host function. Like one, `then` must not call CUDA or this library. */
int gnv_stream_enqueue_then(const struct gnv_stream_io *io, void (*then)(void *arg), void *arg,
			    struct CUstream_st *stream);

/* Enqueues one kernel for a whole list, whose files are all on one volume or all on none. The list
 * is copied, but its `results` are written when the stream has moved it. A write must not name a
 * handle twice, and takes a lease for each run. A timeout fails every unfinished file. */
int gnv_stream_scatter(const struct gnv_scatter_list *list, struct CUstream_st *stream);

/* Buffers that a controller can reach with no copy */

enum gnv_memory {
	GNV_MEMORY_HOST,   /* CPU memory; kernels reach it through gnv_mem_device_pointer() */
	GNV_MEMORY_DEVICE, /* memory of the current CUDA device */
};

/* Allocates page-aligned memory for reads of any file on the same volume as `file`. Whole blocks
 * land in place where the path can reach that kind of memory, and are staged where it cannot.
 * A view fills in place only the buffers that were allocated before it was taken. */
int gnv_mem_alloc(gnv_file *file, size_t n, enum gnv_memory memory, void **out);

/* Makes a buffer of memory that the caller allocated. That helps device memory on `direct` and
 * `relay`, where its whole 64 KiB pages are then filled in place; elsewhere it changes nothing.
 * Before freeing the memory, put the views that were taken since. */
int gnv_mem_register(gnv_file *file, void *buf, size_t n);

/* The address by which kernels of the current CUDA context reach `ptr`, which is in a buffer. */
int gnv_mem_device_pointer(void *ptr, void **out);

/* Undoes gnv_mem_alloc() or gnv_mem_register(), and frees only what the first allocated. No call
 * or kernel may be using the buffer. NULL is allowed. */
int gnv_mem_free(void *buf);

/* Views, for CUDA kernels: see gpunvme_device.cuh */

/* Pass it to kernels by value. */
typedef struct gnv_view {
	uint64_t size; /* where its bytes end: the file's size then, or the end of its range */
	const struct gnv_file_state *state; /* private, in device memory */
	struct gnv_view_owner *owner;       /* private, in host memory */
} gnv_view;

/* Zero means the default. */
struct gnv_view_options {
	uint32_t size;
	uint32_t nqueues;     /* for each SSD; 1 to 16; the default follows the SSDs */
	uint32_t queue_depth; /* a power of two, 2 to 1024, which the SSD may lower; likewise */
	uint32_t timeout_ms;  /* how long a thread waits with no progress; default the file's */
	uint64_t cache_bytes; /* of device memory, to keep a read view's blocks in; default none */
};

/* Takes a snapshot of the file for kernels of the current CUDA context (device 0's if there is
 * none). `options` may be NULL. -ENODEV: there is no GPU. Unless the path is `direct`, a CPU thread
 * polls for as long as a view is held. */
int gnv_view_get(gnv_file *file, const struct gnv_view_options *options, gnv_view *out);

/* The same for `n` bytes at `off`, at the cost of that range alone. Offsets still count from the
 * start of the file, which seems to end where the range does. A read before it is -EINVAL. */
int gnv_view_get_range(gnv_file *file, off_t off, size_t n, const struct gnv_view_options *options,
		       gnv_view *out);

/* One view of many files of one volume, or of files that are on none. See gnv_view_file(). */
int gnv_view_get_many(gnv_file *const *files, size_t nfiles, const struct gnv_view_options *options,
		      gnv_view *out);

/* A view through which kernels write `n` bytes at `off`, with gnv_write(). On a volume it reserves
 * that much fresh space, and the file does not change until the view is put. */
int gnv_view_get_writable(gnv_file *file, off_t off, size_t n,
			  const struct gnv_view_options *options, gnv_view *out);

/* Enqueues a kernel that gathers rows by indices that are on the GPU, and stay there. What goes
 * wrong in the kernel, an index outside the table included, is reported by gnv_view_put(). Such an
 * index leaves its row untouched. Rows may have any size. -EFAULT: the GPU can't reach the memory.
 * -ENOTSUP: the library was built without nvcc. */
int gnv_view_gather(gnv_view view, const struct gnv_rows *rows, struct CUstream_st *stream);

/* Waits for `stream`, then releases the view. Kernels on other streams must have finished with it.
 * Returns the first error that any thread met. If there was none, all that was written through the
 * view becomes part of the file, on a volume in one step. -EPROTO: the kernels need rebuilding.
 *
 * -EIO, too, if this thread has a CUDA error pending, which stays so, and either no kernel has used
 * the view, or the error is new since the view was taken and is one that a launch can give. Other
 * calls also give cudaErrorInvalidValue and cudaErrorInvalidResourceHandle, so those two don't fail
 * a write view whose whole range was written. */
int gnv_view_put(gnv_view view, struct CUstream_st *stream);

/* The same, but on a volume what was written is dropped. Both keep the view, and return -EBUSY, if
 * `stream` is being captured into a graph. */
int gnv_view_discard(gnv_view view, struct CUstream_st *stream);

/* As for a file. A GPU may have to take a slower path than host calls do. */
const char *gnv_view_path_name(gnv_view view);
const char *gnv_view_path_reason(gnv_view view);

/* Tables: rows by index, from parts of one or many files, through a cache of rows */

typedef struct gnv_table gnv_table;

/* Rows that follow one another in a file. The table's rows are those of its parts, in order. */
struct gnv_table_part {
	gnv_file *file;
	off_t off;
	uint64_t nrows;
};

struct gnv_table_layout {
	uint32_t size;
	uint32_t reserved;
	const struct gnv_table_part *parts; /* which must not overlap, if the table is written */
	size_t nparts;
	size_t row_bytes;
	uint64_t cache_bytes; /* on the host and on each GPU, once it reads there; 0 for none */
};

/* Every read of a table sees each change to its files, by any process, that returned before the
 * read began. Such a change empties the caches. The files may be closed at once.
 * Off a volume it goes by ctime, and caches nothing until that is 20 ms old, or 2 s if it has no
 * fraction; a graph with a cache then has a host function before its kernel. */
int gnv_table_create(const struct gnv_table_layout *layout, gnv_table **out);

/* Reads row indices[i] to dst + i * row_bytes, in memory of any kind. The indices are in host
 * memory, and are signed, of 4 or 8 bytes. -ERANGE: one is outside the table; nothing was read. */
int gnv_table_read(gnv_table *table, const void *indices, size_t index_bytes, size_t nindices,
		   void *dst);

/* The reverse. Of the rows for one index the last wins. On a volume each file changes in one step.
 * It does not wait for lookups that are enqueued: they may get the new rows. */
int gnv_table_write(gnv_table *table, const void *indices, size_t index_bytes, size_t nindices,
		    const void *src);

/* Enqueues one kernel that reads rows by indices that are on the GPU. It does not wait for
 * `stream`, which may be capturing a graph. The first call for a GPU, even of no rows, takes a view
 * that the table then keeps up to date. A row that fails is filled with 0xff, and its error is
 * returned by the table's next read, write, enqueue or check, instead of doing that. */
int gnv_table_enqueue(gnv_table *table, const void *indices, size_t index_bytes, size_t nindices,
		      void *dst, struct CUstream_st *stream);

/* Returns, once, an error of the kernels that have run so far. It waits for nothing. */
int gnv_table_check(gnv_table *table);

struct gnv_table_stats {
	uint32_t size;
	uint32_t reserved;
	uint64_t cache_hits; /* rows, on the host and on every GPU */
	uint64_t cache_misses;
	uint64_t commands; /* on the table's files */
};

int gnv_table_get_stats(gnv_table *table, struct gnv_table_stats *stats);

/* Waits for the GPUs that have used it, frees it, and returns as gnv_table_check() would. No graph
 * that has a lookup of it may be launched afterwards. NULL is allowed. */
int gnv_table_destroy(gnv_table *table);

/* Checksums, for data that is kept where the file system has none */

/* Extends *crc, which starts at 0, by the CRC32C of memory of any kinds. The CPU computes it, from
 * a copy of device memory that is made as for a host call. `flags` is 0 or GNV_UNORDERED. */
int gnv_crc32c(const struct iovec *iov, size_t niov, unsigned flags, uint32_t *crc);

/* Statistics */

struct gnv_stats {
	uint32_t size;
	uint32_t reserved;
	uint64_t commands;
	uint64_t bytes_in_place; /* that the controller moved to or from the caller's buffer */
	uint64_t bytes_staged;   /* that were copied on the way */
	uint64_t bytes_written;  /* of those two */
	uint64_t doorbells;      /* of submission queues */
	uint64_t polls;          /* looks at a completion queue */
	uint64_t idle_polls;     /* that found nothing */
	uint64_t completions;    /* that the others found, anyone's */
	uint64_t slot_waits;     /* times that a queue had no free slot */
	uint64_t bank_waits;     /* or no free staging buffer */
	uint64_t errors;         /* commands that failed, were lost or had a wrong checksum */
	uint64_t resets;         /* of an SSD, that ended a queue in use */
	uint64_t cache_hits;     /* blocks that needed no command of their own */
	uint64_t cache_misses;
	/* From a command's submission until its completion was seen, to within a fifth. */
	uint64_t latency_p50_ns;
	uint64_t latency_p99_ns;
	uint64_t latency_p999_ns;
};

/* Counts the file's host calls, and the views of it that have been put. */
int gnv_get_stats(const gnv_file *file, struct gnv_stats *stats);

/* Counts what a view's kernels have done so far. */
int gnv_view_get_stats(gnv_view view, struct gnv_stats *stats);

struct gnv_volume_stats {
	uint32_t size;
	uint32_t reserved;
	/* Held now, by every process. */
	uint64_t connections;
	uint64_t leases;
	uint64_t queues;
	uint64_t mappings;
	/* Since the mount. */
	uint64_t proxy_blocks;    /* read for clients by the software controller */
	uint64_t daemon_commands; /* sent by the daemon itself to SSDs that it drives */
	uint64_t resets;          /* of those SSDs */
};

/* Asks the daemon of the file's volume. -ENOTSUP on the `local` path. */
int gnv_get_volume_stats(gnv_file *file, struct gnv_volume_stats *stats);

#ifdef __cplusplus
}
#endif

#endif
