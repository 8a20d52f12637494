/* An NVMe controller that this process drives itself, beyond what the block interface offers:
 * DMA mappings, queue pairs for clients, and resets.
 *
 * Any thread may call any function. Those marked "slow" wait for the controller, or for a reset
 * in progress: microseconds when it is healthy, and its timeouts when it is not. They never wait
 * for a block request, and may be called from a request's callback.
 *
 * Before block_close(), release the controller's queues; before the last controller's, also undo
 * every mapping. block_close() waits until no client has the doorbells mapped. */
#ifndef DRIVER_NVME_SSD_H
#define DRIVER_NVME_SSD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/diag.h"
#include "driver/block/block.h"

struct ssd;

/* How the driver's threads reach the program. Neither may call the driver. */
struct ssd_hooks {
	void (*log)(const char *line); /* a warning; by default it goes to standard error */
	void (*wanted_back)(void);     /* the kernel waits for a controller's close; may be NULL */
};

/* For the whole process. Call it before any controller is opened. */
void ssd_set_hooks(const struct ssd_hooks *hooks);

/* NULL when `dev` has another back end. Valid until block_close(dev). */
struct ssd *ssd_from_block(struct block_dev *dev);

/* Does all of block_close() that no client can hold up; only that call may follow. Returns whether
 * it would wait for a client. Slow. */
bool ssd_shut_down(struct ssd *ssd);

/* Constant while the controller is open. Byte 0 of the block device is LBA 0 of `nsid`, and the
 * controller's memory page, the unit of PRP entries, is 4 KiB. */
struct ssd_facts {
	char address[20]; /* 0000:01:00.0 */
	uint32_t nsid;
	uint32_t lba_shift;  /* 9 to 12 */
	uint32_t max_blocks; /* 4 KiB blocks in one command; at least 1 */
	uint32_t max_depth;  /* a power of two, at least 2 */
	uint32_t nqueues;    /* for clients; 0 when the driver's own is the only one granted */
	uint16_t crdt[3];    /* the least wait before a retry for CRD 1 to 3, in 100 ms */
};

const struct ssd_facts *ssd_facts(const struct ssd *ssd);

/* Whether two controllers, such as the ports of one SSD, lead to one namespace. */
bool ssd_is_same_namespace(const struct ssd *a, const struct ssd *b);

/* Keeps other programs from claiming the namespace through another controller, until this one is
 * closed. Fails with -EBUSY if one already has. Only root's claims are seen. */
int ssd_claim_namespace(struct ssd *ssd, struct diag *diag);

/* Maps memory of this process for DMA in both directions: ordinary or shared memory, which is
 * pinned, or an mmap() of a BAR or a dma-buf. `addr` and `len_bytes` are whole pages, and stay
 * mapped in the process until ssd_unmap().
 *
 * The IOVAs are contiguous, never 0, and good for every controller that the process has open or
 * opens later, whichever is named here. They are dealt in a circle of 64 GiB or more, so none
 * comes back soon. -ENOMEM means the locked-memory limit, and `diag` has the fix. */
int ssd_map(struct ssd *ssd, void *addr, size_t len_bytes, uint64_t *iova, struct diag *diag);

/* Undoes the ssd_map() that returned `iova`. No live queue or command in flight may name it. */
void ssd_unmap(struct ssd *ssd, uint64_t iova);

/* A client's I/O queue pair. Constant from ssd_queue_create() to ssd_queue_release(). */
struct ssd_queue {
	struct ssd *ssd;
	uint16_t id;
	/* Safe to store to until the controller is closed: during a reset, once the queue is
	 * deleted, and after the SSD was pulled. Stop before releasing the ID all the same. */
	volatile uint32_t *sq_doorbell;
	volatile uint32_t *cq_doorbell;
	uint32_t sq_doorbell_off_bytes; /* from the start of the ssd_doorbells() mapping */
	uint32_t cq_doorbell_off_bytes;
};

/* Makes a polled queue pair of `depth` entries, from 2 to max_depth. Each ring starts on a 4 KiB
 * boundary inside one mapping, and the caller has zeroed both. Slow.
 * Fails with -EBUSY when no ID is free, -ENODEV when the controller is lost, or -EIO. After a
 * failure the controller does not touch the rings. */
int ssd_queue_create(struct ssd *ssd, uint32_t depth, uint64_t sq_iova, uint64_t cq_iova,
		     struct ssd_queue **out, struct diag *diag);

/* False once the queue was deleted, or died in a reset; and only when no DMA of it can follow. */
bool ssd_queue_is_live(const struct ssd_queue *queue);

/* Returns only when none of the queue's commands can still touch memory or the medium; they may
 * end without a completion. If the controller does not comply it is reset, and if that fails it
 * loses bus mastering and counts as lost. Does nothing to a queue that is not live. Slow. */
void ssd_queue_delete(struct ssd_queue *queue);

/* Lets the ID be used again, and frees `queue`, deleting it first if it is live. Call it only when
 * nothing can ring the doorbells any more: an old tail stored to a new queue runs its entries. */
void ssd_queue_release(struct ssd_queue *queue);

/* How another process maps every queue's doorbells: mmap(MAP_SHARED, PROT_READ | PROT_WRITE). */
struct ssd_doorbells {
	int fd; /* the controller's: send it or dup() it, but do not close it */
	uint64_t off_bytes;
	uint64_t len_bytes;
};

/* Fails with -ENOTSUP, and the fix in `diag`, when the kernel allows no such mapping. */
int ssd_doorbells(struct ssd *ssd, struct ssd_doorbells *out, struct diag *diag);

/* Send this to each client that gets the doorbells, to close after it unmaps them. While a copy is
 * open anywhere, the driver does nothing that turns the BAR off, and block_open() refuses the
 * controller and says why. Do not close this one. */
int ssd_lock_fd(const struct ssd *ssd);

/* Resets the controller. Every client queue dies and keeps its ID; block requests in flight are
 * sent again. Returns -ENODEV if the controller did not come back: it is then lost, which means
 * that it does no more DMA, and that every request fails. If it had crashed with unflushed block
 * writes in a volatile cache, every later flush fails. Slow. */
int ssd_reset(struct ssd *ssd);

/* How many resets found that the SSD may have lost its write cache. */
uint64_t ssd_count_crashes(struct ssd *ssd);

/* Counts a client's completed writes among the driver's own unflushed ones. `ncrashes` is the count
 * from before the first of them. If there has been a crash since, it only returns false. */
bool ssd_adopt_writes(struct ssd *ssd, uint64_t ncrashes);

/* Rises with each reset, whoever asked for it, and when the controller is lost. By then
 * ssd_queue_is_live() is false for the queues that died. */
uint64_t ssd_generation(const struct ssd *ssd);

/* A non-blocking eventfd, added to after the generation rises, for one reader. Do not close it. */
int ssd_event_fd(const struct ssd *ssd);

/* From the SMART log, which the driver reads once a minute. */
struct ssd_smart {
	bool known;
	uint8_t warnings; /* the critical ones, a bit for each */
	uint8_t spare_percent;
	uint8_t used_percent; /* of its rated endurance; it may pass 100 */
	uint16_t kelvins;
	uint64_t media_errors; /* in its whole life */
};

struct ssd_status {
	bool lost;
	struct ssd_smart smart;
	uint32_t queues_free;  /* how many more ssd_queue_create() can make */
	uint32_t queues_live;  /* of clients */
	uint32_t queues_held;  /* not yet released, live or not */
	uint32_t mappings;     /* by ssd_map(), in the whole process */
	uint64_t mapped_bytes; /* the same */
	uint64_t resets;
	uint64_t commands; /* completed on the driver's own queue */
	uint64_t errors;   /* those of them that failed */
	uint64_t timeouts; /* of the driver's own commands, admin ones included */
};

void ssd_status(struct ssd *ssd, struct ssd_status *out);

#endif
