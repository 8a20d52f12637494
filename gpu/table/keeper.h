/* A thread that acts on changes to a table while only a graph's kernels use it. */
#ifndef GPU_TABLE_KEEPER_H
#define GPU_TABLE_KEEPER_H

#include <pthread.h>
#include <stdatomic.h>

#include "gpu/cuda/cuda.h"

/* Zeroed, it has not started. */
struct keeper {
	pthread_t thread;
	bool started;
	atomic_bool stopping;
	void (*look)(void *arg);
	void *arg;
	const uint32_t *word; /* a futex */
	uint32_t own_word;

	void *page; /* a mapping of our own of the daemon's count, since CUDA pins a range once */
	struct cuda_pin pin;
};

/* Has `look` called whenever the daemon's count moves, and now and then besides. Gives the count's
 * address in the current context. Where there is no daemon, both of those are NULL. */
int keeper_start(struct keeper *keeper, const uint32_t *nchanges, void (*look)(void *), void *arg,
		 const uint32_t **address);

void keeper_stop(struct keeper *keeper);

/* Once it has stopped, and no kernel reads the count. */
void keeper_destroy(struct keeper *keeper);

#endif
