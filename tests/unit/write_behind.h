/* fs_write_behind(), in the shape of fs_write(). */
#ifndef TESTS_UNIT_WRITE_BEHIND_H
#define TESTS_UNIT_WRITE_BEHIND_H

#include <errno.h>

#include "fs/core/fs.h"

static inline void write_behind_keep(void *kept, ssize_t result)
{
	*(ssize_t *)kept = *(ssize_t *)kept == -EINPROGRESS ? result : -EALREADY;
}

static inline ssize_t write_behind(struct fs *fs, uint64_t ino, const void *buf, size_t len_bytes,
				   uint64_t off_bytes)
{
	ssize_t result = -EINPROGRESS;

	fs_write_behind(fs, ino, buf, len_bytes, off_bytes, write_behind_keep, &result);
	return result;
}

#endif
