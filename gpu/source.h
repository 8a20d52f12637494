/* The descriptors behind an open file. */
#ifndef GPU_SOURCE_H
#define GPU_SOURCE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct source {
	int fd;
	atomic_int buffered_fd; /* -1 until an `fd` with O_DIRECT has a ragged write to do */
	bool shared_flags;      /* fd is a dup() of the caller's, so its flags must be left alone */
	bool verify;
	bool sync;              /* each write is to be durable when it returns */
	uint32_t writers_index; /* from a attach */
	uint32_t mem_align;     /* on `local` */
};

/* Opens the same file anew, with flags of its own. Returns as open(2) does. */
int source_reopen(int fd, int oflags);

/* Writes host memory by pwrite(2), at any alignment. Adds what it wrote to *done_bytes. */
int source_pwrite(const struct source *source, const void *data, size_t len_bytes,
		  uint64_t off_bytes, size_t *done_bytes);

void source_close(struct source *source);

#endif
