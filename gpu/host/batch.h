/* A batch sorts its entries into tracks. A track has the entries that can share a window of
 * commands, and one thread, which keeps that window full. */
#ifndef GPU_HOST_BATCH_H
#define GPU_HOST_BATCH_H

#include "gpu/host/calls.h"

struct track_key {
	struct session *session; /* which only the entries keep alive */
	cuda_context context;    /* of their buffers, or NULL */
	bool writes;
	bool ordered; /* with that context's default stream */
};

/* Holds a reference on its file until it is an event. */
struct entry {
	struct host_segment segment;
	struct lease_want want;
	struct track_key key;
	void *cookie;
	uint64_t submitted_ns;
	unsigned ntries;
	TAILQ_ENTRY(entry) link;
};

TAILQ_HEAD(entries, entry);

struct track {
	gnv_batch *batch;
	struct track_key key;
	pthread_t thread;

	/* The batch's lock guards these. */
	struct entries waiting;
	uint64_t newest_ns; /* the latest submit, whose entries need not be the last */
	atomic_bool has_waiting;
	pthread_cond_t work;
	bool busy; /* it may call CUDA */
	SLIST_ENTRY(track) link;
};

struct gnv_batch {
	unsigned generation;
	LIST_ENTRY(gnv_batch) link; /* the lock of all batches */

	pthread_mutex_t lock; /* guards the rest; no other is taken under it */
	SLIST_HEAD(, track) tracks;
	struct entries ended;
	size_t nunfinished;
	size_t nended;
	size_t nawaited; /* the fewest events that would let a waiting thread go on */
	pthread_cond_t progress;
	atomic_bool eager; /* a wait has been for fewer events than there will be */
	bool finishing;
	int err;
	struct diag why;
};

/* From batch.c; none may have the lock. The first keeps this thread's message, if the batch has had
 * no failure yet. The second turns entries that have results into events. */
void batch_note_failure(gnv_batch *batch, int err);
void batch_end_entries(gnv_batch *batch, struct entries *entries);

/* Ends with `err` the entries that a track has not started. */
void batch_end_waiting(struct track *track, int err);

/* From track.c: a track's thread. */
void *track_run(void *arg);

#endif
