/* libgpunvme: read files through NVMe queue pairs, from host threads and from CUDA kernels.
 *
 * Caveats first:
 * - Calls return a count, 0, or -errno; `errno` is not used. gnv_last_error() has the words.
 * - Every call is thread-safe, but a handle must outlive the calls that use it.
 * - Host calls see the latest data. A view is a snapshot, except on the `local` path.
 * - Closing a file, like close(2), drops the process's fcntl() locks on it.
 * - After fork() the child may use the files that it inherited, but not the views or buffers.
 * - No call needs a GPU or a CUDA driver until it is given device memory or asked for a view. */
#ifndef GPUNVME_H
#define GPUNVME_H

#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GNV_VERSION_STRING "0.1.0"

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
};

/* Opens a regular file on any file system. `oflags` are open(2)'s; O_CREAT uses mode 0666. */
int gnv_open(const char *path, int oflags, unsigned flags, gnv_file **out);

/* `fd` stays the caller's, who may close it at any time. Its offset and flags are not touched. */
int gnv_fdopen(int fd, unsigned flags, gnv_file **out);

/* Views of the file stay valid. NULL is allowed. */
int gnv_close(gnv_file *file);

/* "direct", "relay", "proxy" or "local": what host calls on this file use. */
const char *gnv_path_name(const gnv_file *file);

/* Why the path is not a better one, and the fix. Both strings last until gnv_close(). */
const char *gnv_path_reason(const gnv_file *file);

/* The size now, or -errno. */
off_t gnv_size(gnv_file *file);

/* Reads from host threads */

/* Reads at any offset, length and alignment, into host, pinned, managed or device memory. Short
 * only at the end of the file. Device memory is written in order with the default stream, like
 * cudaMemcpy(), and holds the data on return. After an error the contents of `buf` are undefined.
 * -EIO: a media error or a wrong checksum. -ETIMEDOUT: the controller stopped answering. */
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

/* Buffers that a controller can fill with no copy */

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

/* Views, for reads from CUDA kernels: see gpunvme_device.cuh */

/* Pass it to kernels by value. */
typedef struct gnv_view {
	uint64_t size;                /* of the file when the view was taken */
	struct gnv_view_state *state; /* private, in device memory */
	struct gnv_view_owner *owner; /* private, in host memory */
} gnv_view;

/* Zero means the default. Structs that begin with `size` may grow: set it to their sizeof. */
struct gnv_view_options {
	uint32_t size;
	uint32_t nqueues;     /* for each SSD; 1 to 16; by default 4 among them all */
	uint32_t queue_depth; /* a power of two, 2 to 1024, default 256; lowered to the SSD's limit
			       */
	uint32_t timeout_ms;  /* how long a thread waits with no progress; default 30,000 */
};

struct CUstream_st;

/* Takes a snapshot of the file for kernels of the current CUDA context (device 0's if there is
 * none). `options` may be NULL. -ENODEV: there is no GPU. Unless the path is `direct`, a CPU thread
 * polls for as long as a view is held. */
int gnv_view_get(gnv_file *file, const struct gnv_view_options *options, gnv_view *out);

/* Waits for `stream` (a cudaStream_t; NULL for the default one), then releases the view. Kernels
 * on other streams must have finished with it. Returns the first error that any thread met. */
int gnv_view_put(gnv_view view, struct CUstream_st *stream);

/* As for a file. A GPU may have to take a slower path than host calls do. */
const char *gnv_view_path_name(gnv_view view);
const char *gnv_view_path_reason(gnv_view view);

/* Statistics */

struct gnv_stats {
	uint32_t size;
	uint32_t reserved;
	uint64_t commands;
	uint64_t bytes_in_place; /* put into the caller's buffer by the controller */
	uint64_t bytes_staged;   /* copied there from a staging buffer */
};

/* Counts the file's host calls, and the views of it that have been put. */
int gnv_get_stats(const gnv_file *file, struct gnv_stats *stats);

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
