/* A thread that copies doorbell values from shared memory to an SSD's registers, for submitters
 * that cannot reach them. All calls are thread-safe. */
#ifndef DRIVER_RELAY_H
#define DRIVER_RELAY_H

#include <sys/queue.h>

#include "driver/proto/signals.h"

struct relay;

/* The caller's, until relay_remove() returns. */
struct relay_queue {
	struct signals *signals;
	volatile uint32_t *sq_doorbell;
	volatile uint32_t *cq_doorbell;
	uint32_t depth;

	uint32_t sq_tail, cq_head; /* as last forwarded; 0 at first */
	LIST_ENTRY(relay_queue) link;
};

int relay_create(struct relay **out);
void relay_destroy(struct relay *relay);

void relay_add(struct relay *relay, struct relay_queue *queue);
void relay_remove(struct relay *relay, struct relay_queue *queue);

/* As for the software controller. */
void relay_set_polling(struct relay *relay, bool polling);
int relay_wake_fd(const struct relay *relay);

#endif
