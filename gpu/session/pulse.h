/* Shows kernels that their process is running.
 *
 * A GPU goes on when its process is stopped, but the controller of `local` does not, and that must
 * be no timeout. The controller can't give this sign itself: a file system that hangs blocks it. */
#ifndef GPU_SESSION_PULSE_H
#define GPU_SESSION_PULSE_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "driver/soft/controller.h"

struct pulse {
	pthread_t thread;
	pthread_mutex_t lock; /* guards the rest */
	pthread_cond_t changed;
	bool beating;
	bool stopping;
	uint32_t *words[SOFT_MAX_QUEUES + 1]; /* by queue; or NULL */
};

/* `pulse` is zeroed. Returns 0 or -errno. */
int pulse_start(struct pulse *pulse);
void pulse_stop(struct pulse *pulse);

void pulse_set_word(struct pulse *pulse, uint32_t queue_id, uint32_t *word);

/* While it beats, each word changes every few milliseconds. */
void pulse_set_beating(struct pulse *pulse, bool beating);

#endif
