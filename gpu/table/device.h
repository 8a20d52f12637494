/* What a table keeps in one CUDA context: a view of its latest contents, and a cache. */
#ifndef GPU_TABLE_DEVICE_H
#define GPU_TABLE_DEVICE_H

#include "gpu/memory/memory.h"
#include "gpu/table/keeper.h"
#include "gpu/table/table.h"

struct table_device {
	/* Constant once it is on the table's list. */
	struct table_device *next;
	gnv_table *table;
	cuda_context context;
	cuda_stream stream;      /* ours, so that changing views waits for no other kernel */
	struct session *session; /* held, for it has the kernel */
	cuda_function kernel;
	struct memory pinned;
	struct table_board *board;  /* in that */
	struct memory memory;       /* the tally, the parts and the cache */
	struct table_lookup lookup; /* all that every launch has in common */
	bool is_local;              /* then a view is no snapshot, and never goes stale */

	pthread_mutex_t lock; /* guards the four below, and the host's half of the board */
	uint64_t epoch;       /* the watch's, in which the current view was taken */
	gnv_view views[2];    /* for each snapshot; at rest unless that has it */
	struct keeper keeper;
	const uint32_t *nchanges; /* the daemon's count, as kernels find it; once captured */

	pthread_mutex_t board_lock; /* on `local`, held to set the bases */
};

/* Finds the table's state in the current context, or makes it. */
int table_device_get(gnv_table *table, cuda_context context, struct table_device **out);

/* Makes the current snapshot the latest. Needs the lock. If it fails, kernels poison their rows
 * until it succeeds. It calls CUDA only if the table has changed. */
int table_device_catch_up(struct table_device *device);

/* Catches up if a graph may be replayed. It takes the lock, and kernels report a failure. */
void table_device_keep(void *device);

/* Makes the second view early, so that a replayed kernel never waits for an allocation. Needs the
 * lock, and the context current. */
int table_device_reserve(struct table_device *device);

/* On `local`: empties the cache if a file has changed. It needs no lock, and calls no CUDA. */
int table_device_rebase(struct table_device *device);

/* Takes an error that a kernel has left. It waits for nothing. */
int table_device_report(struct table_device *device);

int table_device_count(struct table_device *device, struct gnv_table_stats *sum);

/* Waits for the context's kernels, and returns any error that they left. */
int table_device_destroy(struct table_device *device);

#endif
