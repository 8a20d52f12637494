/* Reopens a file's descriptor, and writes through it. */
#include "gpu/source.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "common/util.h"
#include "gpu/error.h"

int source_reopen(int fd, int oflags)
{
	char path[48];

	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", fd);
	return open(path, oflags | O_CLOEXEC);
}

/* It stays open until the file is closed, since closing it drops the process's fcntl() locks. */
static int buffered_fd(struct source *source)
{
	int oflags = fcntl(source->fd, F_GETFL), none = -1, fd = source->buffered_fd;

	if (!(oflags & O_DIRECT))
		return source->fd;
	if (fd >= 0)
		return fd;
	fd = source_reopen(source->fd, O_WRONLY | (oflags & O_SYNC));
	if (fd < 0)
		return fail_errno(-errno,
				  "cannot reopen the file without O_DIRECT, for a part of a block");
	if (!atomic_compare_exchange_strong(&source->buffered_fd, &none, fd))
		close(fd);
	return source->buffered_fd;
}

int source_pwrite(const struct source *source, const void *data, size_t len_bytes,
		  uint64_t off_bytes, size_t *done_bytes)
{
	int fd = buffered_fd((struct source *)source);

	if (fd < 0)
		return fd;
	for (size_t at = 0; at < len_bytes;) {
		ssize_t count = TEMP_FAILURE_RETRY(pwrite(fd, (const char *)data + at,
							  len_bytes - at, (off_t)(off_bytes + at)));

		if (count <= 0)
			return fail_errno(count ? -errno : -EIO, "cannot write the file");
		at += (size_t)count;
		*done_bytes += (size_t)count;
	}
	return 0;
}

void source_close(struct source *source)
{
	close(source->fd);
	close_if_open(source->buffered_fd);
}
