/* One command of the software controller, from its SQE to its status.
 *
 * Any thread accepts a command, with the controller's lock. One engine then runs it, with no lock,
 * and retires it with the lock again. */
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
	uint64_t block;
	struct soft_namespace *ns;

	/* The submitter's data is in one region, or else `data` copies its scattered pages. */
	uint8_t *data;
	struct soft_region *region;
	struct prp_span *spans;
	unsigned nspans;

	uint8_t *bounce;        /* what the devices use, if `data` is ill-aligned or is converted */
	unsigned nparts;        /* in flight */
	struct soft_part first; /* most commands have no other */
};

STAILQ_HEAD(soft_commands, soft_command);

/* What commands may name. */
struct soft_targets {
	struct soft_iommu iommu;
	struct soft_namespace **namespaces; /* by NSID, up to SOFT_MAX_NSID */
};

/* The commands that one thread has started. */
struct soft_io {
	struct block_queue *queue;
	struct arena arena;
	uint64_t time_ns; /* at the start of this round */
	STAILQ_HEAD(, soft_part) ended;
	STAILQ_HEAD(, soft_part) waiting; /* ended too, but not to be checked until more I/O has */
};

/* Checks a command, and holds its namespace and its memory until it is retired. If it is refused,
 * it has its status, and holds nothing. */
bool soft_command_accept(const struct soft_targets *targets, struct soft_command *command,
			 const struct gnv_sqe *sqe);
void soft_command_retire(const struct soft_targets *targets, struct soft_command *command);

/* Returns true if the command has already ended. */
bool soft_command_start(struct soft_io *io, struct soft_command *command);

/* Checks the parts whose I/O is over, up to one that ends its command, and returns that command;
 * or NULL. */
struct soft_command *soft_command_next_ended(struct soft_io *io);

int soft_io_init(struct soft_io *io);
void soft_io_destroy(struct soft_io *io);

/* block_queue_poll() for its queue. */
void soft_io_poll(struct soft_io *io, bool wait);

#endif
