/* An open file. */
#ifndef GPU_FILE_H
#define GPU_FILE_H

#include <errno.h>

#include "gpu/error.h"
#include "gpu/session/lease.h"

struct gnv_file {
	atomic_uint nrefs; /* the program's, and one for each view */
	unsigned flags;
	int oflags; /* as F_GETFL gave them */
	struct source source;
	struct settings settings;

	/* Set by file_attach(), and again in the child of a fork. */
	atomic_uint generation;
	struct session *session;
	struct diag reason;

	struct gnv_counters counters;
};

static inline int file_check(const gnv_file *file)
{
	return file ? 0 : fail(-EBADF, "the file handle is NULL");
}

#define FILE_KNOWN_FLAGS (GNV_REQUIRE_DIRECT | GNV_NO_VERIFY | GNV_UNORDERED)

/* O_NONBLOCK, or a FIFO would hang us before it could be refused. */
#define FILE_OPEN_FLAGS (O_CLOEXEC | O_NOCTTY | O_NONBLOCK)

/* Makes a file of a descriptor, and gives that the status flags of `oflags`. A failure closes it.
 */
int file_take_over(int fd, int oflags, unsigned flags, const struct settings *settings,
		   gnv_file **out);

struct file_opening {
	const char *name;
	gnv_file *file; /* out, as are the rest */
	int err;
	struct diag why;
	struct source source;
};

/* Opens files for reading, as openat(2) would, but so that closing them drops no fcntl() lock. */
void file_open_annexed(int dirfd, struct file_opening *list, size_t count, unsigned flags,
		       const struct settings *settings);

/* Checks a handle, and makes sure that its session is this process's. */
int file_attach(gnv_file *file);
int file_attach_readable(gnv_file *file);

/* Also checks that the range may be written. */
int file_attach_writable(gnv_file *file, off_t off_bytes, size_t len_bytes);

/* -EFBIG if a write would end past RLIMIT_FSIZE. */
int file_check_limit(uint64_t end_bytes);

void file_release(gnv_file *file);

/* -ENOTSUP and the reason, if the file insists on `direct` and `path` is another. */
int file_check_path(const gnv_file *file, enum path path, const char *reason);

#endif
