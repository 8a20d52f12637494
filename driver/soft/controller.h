/* The software NVMe controller: serves queue pairs in shared memory from block devices.
 *
 * It trusts nothing in that memory. A command can name only mapped addresses, and only the blocks
 * of an attached namespace, whose LBAs are 4 KiB. All calls are thread-safe; those that take
 * something away wait for the commands that use it. */
#ifndef DRIVER_SOFT_CONTROLLER_H
#define DRIVER_SOFT_CONTROLLER_H

#include "driver/block/block.h"
#include "driver/proto/counters.h"
#include "gpunvme/span.h"

#define SOFT_MAX_QUEUES 256U
#define SOFT_MAX_NSID 65536U
#define SOFT_MAX_BLOCKS 128U /* in one command */

struct soft_controller;

/* Adjacent blocks of a namespace that are adjacent on a device. */
struct soft_run {
	uint64_t block; /* in the namespace */
	uint64_t nblocks;
	struct block_dev *dev; /* NULL for a hole */
	uint64_t off_bytes;
	struct gnv_counters *counters; /* the device's; optional */
	uint64_t tag;                  /* the namespace's own */
};

/* Its owner embeds it. The callbacks run on the controller's threads, several at once. */
struct soft_namespace {
	uint64_t size_bytes; /* the last block may be cut short on its device, and is zero-filled */
	uint64_t first_block; /* those before it can't be named */
	bool for_writes;      /* and then it can't be read */

	/* Fills in the rest of `run`, and may lower its nblocks. */
	void (*locate)(struct soft_namespace *ns, struct soft_run *run);
	/* Before a run is read: may add what its check needs to `io`. The check is then put off for
	 * as long as is_waiting(), which must mean for a request on `io`. Both, or neither. */
	void (*prefetch)(struct soft_namespace *ns, const struct soft_run *run,
			 struct block_queue *io);
	bool (*is_waiting)(struct soft_namespace *ns, const struct soft_run *run,
			   const struct block_queue *io);
	/* After a read has failed: may make it in another way, and set its result. Optional. */
	void (*reread)(struct block_req *req);
	/* Checks a run's data, and may mend it. Optional. */
	int (*verify)(struct soft_namespace *ns, const struct soft_run *run, void *data);
	/* Before and after a run is written. Optional. */
	int (*seal)(struct soft_namespace *ns, const struct soft_run *run, void *data);
	void (*wrote)(struct soft_namespace *ns, const struct soft_run *run, bool succeeded);
	/* In place of verify and seal, where the devices' bytes are not the submitter's. They use
	 * memory that it can't touch, and this turns one into the other. `dst` may be `src`. */
	int (*convert)(struct soft_namespace *ns, const struct soft_run *run, void *dst,
		       const void *src);

	unsigned ncommands; /* the controller's */
};

/* Makes it a namespace of a span's whole blocks. */
static inline void soft_namespace_for_writes(struct soft_namespace *ns, const struct gnv_span *span)
{
	ns->size_bytes = (span->first_block + span->nblocks) * BLOCK_BYTES;
	ns->first_block = span->first_block;
	ns->for_writes = true;
}

enum {
	SOFT_OWN_PROCESS = 1 << 0, /* every address is a pointer of this process: nothing to map */
	SOFT_NO_THREAD = 1 << 1,   /* the caller runs soft_step(), one thread at a time */
};

struct soft_queue_spec {
	uint64_t sq_iova;
	uint64_t cq_iova;
	uint64_t signals_iova; /* a struct signals */
	uint32_t depth;
};

int soft_create(unsigned flags, struct soft_controller **out);
void soft_destroy(struct soft_controller *ctl);

/* It uses more threads as its load grows, up to this many, and no more than there are cores. */
void soft_limit_threads(struct soft_controller *ctl, unsigned nthreads);

int soft_map(struct soft_controller *ctl, uint64_t iova, void *ptr, uint64_t len_bytes);

/* -EBUSY while a queue's rings are in it. */
int soft_unmap(struct soft_controller *ctl, uint64_t iova);

/* Returns the queue's ID, from 1, or -errno. */
int soft_queue_create(struct soft_controller *ctl, const struct soft_queue_spec *spec);

/* Stops fetching from a queue, and waits for its commands. It keeps its ID until it is deleted. */
int soft_queue_stop(struct soft_controller *ctl, uint32_t id);
int soft_queue_delete(struct soft_controller *ctl, uint32_t id);

/* Returns the namespace's ID, from 1, or -errno. */
int soft_attach(struct soft_controller *ctl, struct soft_namespace *ns);
void soft_detach(struct soft_controller *ctl, uint32_t nsid);

/* A GPU cannot wake the controller, so it polls while anyone asks, and otherwise sleeps. */
void soft_set_polling(struct soft_controller *ctl, bool polling);

/* An eventfd; see struct signals. It stays the controller's. */
int soft_wake_fd(const struct soft_controller *ctl);
bool soft_has_uring(const struct soft_controller *ctl);

/* One round of fetching, I/O and posting. Returns whether anything happened. */
bool soft_step(struct soft_controller *ctl);

#endif
