/* A write that is never short. It needs only the library's public calls. */
#ifndef GPU_WRITE_WHOLE_H
#define GPU_WRITE_WHOLE_H

#include "gpunvme.h"

/* Returns `n` or -errno. Going on after a short write brings out the error that cut it. */
static inline ssize_t write_whole(gnv_file *file, const char *buf, size_t n, off_t off)
{
	size_t done = 0;

	do {
		ssize_t put = gnv_pwrite(file, buf + done, n - done, off + (off_t)done);

		if (put < 0)
			return put;
		done += (size_t)put;
	} while (done < n);
	return (ssize_t)n;
}

#endif
