/* One command of the software controller, from its SQE to its status. */
#ifndef DRIVER_SOFT_COMMAND_H
#define DRIVER_SOFT_COMMAND_H

#include <sys/queue.h>

#include "driver/soft/arena.h"
#include "driver/soft/controller.h"
#include "driver/soft/prp.h"

struct soft_command;
struct soft_queue;

struct soft_part {
	struct block_req req;
	struct soft_run run;
	struct soft_command *command;
	uint64_t started_ns;
	STAILQ_ENTRY(soft_part) link;
};

struct soft_command {
	struct soft_queue *queue;
	STAILQ_ENTRY(soft_command) link;
	uint16_t cid;
	uint16_t status;
	unsigned nblocks;

	unsigned nparts; /* in flight */
	struct soft_namespace *ns;
	struct soft_region *region; /* that has the submitter's data; NULL if that is scattered */
	struct soft_bounce *bounce; /* what the devices use, if not the region */
	uint8_t *data;              /* in the region, or else in the bounce buffer */
	struct soft_part first;     /* most commands have no other */
};

/* What commands run on. The controller's lock guards it, but for the last four. */
struct soft_engine {
	struct soft_iommu iommu;
	struct arena arena;
	struct block_queue *io;
	struct soft_namespace **namespaces; /* by NSID, up to SOFT_MAX_NSID */
	uint64_t load;                      /* parts and bounced blocks: a measure of memory held */

	/* The controller's thread's alone. */
	uint64_t time_ns;      /* at the start of this round */
	uint64_t device_bytes; /* that devices are moving now */
	STAILQ_HEAD(, soft_part) ended;
	STAILQ_HEAD(, soft_part) waiting; /* ended too, but not to be checked until more I/O has */
};

/* Checks and starts a command. Returns true if it has already ended. */
bool soft_command_start(struct soft_engine *engine, struct soft_command *command,
			const struct gnv_sqe *sqe);

/* block_queue_poll() for its queue. It needs no lock. */
unsigned soft_engine_poll(struct soft_engine *engine, bool wait);

/* Deals with the parts whose I/O is over, up to one that ends its command, and returns that
 * command; or NULL. */
struct soft_command *soft_command_next_ended(struct soft_engine *engine);

#endif
