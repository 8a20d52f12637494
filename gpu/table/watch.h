/* Tells whether any of a list of files has changed, whoever changed it. */
#ifndef GPU_TABLE_WATCH_H
#define GPU_TABLE_WATCH_H

#include "gpu/file.h"

struct watch {
	gnv_file *const *files;
	size_t nfiles;

	pthread_mutex_t lock; /* guards the rest */
	struct watched *each;
	uint64_t epoch;
};

int watch_init(struct watch *watch, gnv_file *const *files, size_t nfiles);

/* Gives a number that has grown if a file may have changed since the last look. So whatever is read
 * after a look is still the latest while later looks give the same. It makes no CUDA call. */
int watch_look(struct watch *watch, uint64_t *epoch);

/* After writing to a file. On `local` the kernel stamps a write as it starts, and another watch may
 * have looked between then and now. */
void watch_announce(gnv_file *file);

/* In the child of a fork. */
void watch_forget(struct watch *watch);

/* A zeroed one is allowed. */
void watch_destroy(struct watch *watch);

#endif
