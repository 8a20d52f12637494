/* An open file. */
#ifndef GPU_FILE_H
#define GPU_FILE_H

#include "gpu/lease.h"

struct gnv_file {
	atomic_uint nrefs; /* the program's, and one for each view */
	unsigned flags;
	bool readable;
	struct source source;
	struct settings settings;

	/* Set by file_attach(), and again in the child of a fork. */
	atomic_uint generation;
	struct session *session;
	struct diag reason;

	pthread_mutex_t lock; /* guards the lease */
	struct lease *lease;  /* for host calls, kept while it is current */

	_Atomic uint64_t commands;
	_Atomic uint64_t bytes_in_place;
	_Atomic uint64_t bytes_staged;
};

/* Checks a handle, and makes sure that its session is this process's. */
int file_attach(gnv_file *file);
int file_attach_readable(gnv_file *file);

void file_count(gnv_file *file, const struct gnv_stats *stats);
void file_release(gnv_file *file);

/* -ENOTSUP and the reason, if the file insists on `direct` and `path` is another. */
int file_check_path(const gnv_file *file, enum path path, const char *reason);

#endif
