/* The NVMe driver's state, and what its files call in each other.
 *
 * Lock order: admin_lock, lock, then a block queue's own. Nothing waits for the controller while
 * it holds `lock`. */
#ifndef DRIVER_NVME_CTRL_H
#define DRIVER_NVME_CTRL_H

#include <pthread.h>

#include "driver/nvme/bus.h"
#include "driver/nvme/iova.h"
#include "gpunvme/queue.h"

enum {
	NVME_ADMIN_QID,
	NVME_OWN_QID,
	NVME_FIRST_CLIENT_QID,
};

#define NVME_MAX_IO_QUEUES 1024U
#define NVME_RING_DEPTH 64U /* fills a page; some SSDs take no shorter admin queue */

/* A queue pair in the driver's own memory. */
struct nvme_ring {
	struct gnv_queue q;
	struct nvme_dma memory;
	uint64_t sq_iova;
	uint64_t cq_iova;
};

/* A block request that has been started. It goes out as one piece or more. */
struct nvme_job {
	struct block_req *req; /* NULL when unused */
	uint64_t issued_bytes;
	uint32_t nrefs; /* its pieces, and one while it is being cut */
	int result;
};

/* One command. Its index is its slot. */
struct nvme_piece {
	struct gnv_sqe sqe;
	struct nvme_job *job; /* NULL when unused */
	uint64_t off_bytes;   /* in the request */
	uint32_t len_bytes;
	uint32_t buffer;
	uint32_t nstalls; /* resets that it was in flight for, and may have caused */
	uint32_t retries; /* gnv_retry_delay_ms()'s */
	uint64_t sent_ns;
	uint64_t resend_ns;      /* when to retry it, or 0; it keeps its slot meanwhile */
	uint64_t nwrites_before; /* completed when it was sent: what a flush covers */
};

/* Requests that wait their turn. */
struct nvme_line {
	struct nvme_job *cutting;
	struct block_req *first, *last;
};

/* The block back end. ssd->lock guards all but `thread` and `wake_fd`. */
struct nvme_io {
	struct nvme_ring ring;
	struct nvme_piece pieces[NVME_RING_DEPTH];
	struct nvme_job jobs[NVME_RING_DEPTH + 1]; /* one for each slot, and for each line */
	struct nvme_line discards, others; /* so that nothing waits behind a discard that waits */
	uint32_t npieces;
	uint32_t ndiscards; /* among the pieces */
	uint64_t nwrites;   /* completed */
	uint64_t nflushed;  /* those of them that a flush has covered */
	uint64_t ncrashes;
	bool writes_lost; /* some may have died in the SSD's cache, so no flush succeeds again */
	bool running;     /* false during a reset, when the ring belongs to admin_lock's holder */
	bool asleep;      /* the thread has no timer running */
	bool stopping;
	bool has_thread;
	pthread_t thread;
	int wake_fd;
};

struct nvme_client_queue {
	struct ssd_queue queue;
	bool live; /* changed under both locks, and read atomically */
};

/* The thread that looks after the SSD's health. */
struct nvme_monitor {
	pthread_t thread;
	int stop_fd; /* -1 unless the thread runs */
};

/* What tells a namespace from every other, whichever controller leads to it. Many SSDs share their
 * NGUID or EUI-64 with others of their kind, so those alone would not do. No NUL ends the texts. */
struct nvme_namespace_name {
	char serial[20];
	char model[40];
	uint8_t nguid[16];
	uint8_t eui64[8];
	uint32_t nsid;
};

/* What Identify says. A controller that comes back from a reset must say the same. */
struct nvme_identity {
	struct ssd_facts facts;
	struct nvme_namespace_name name;
	uint64_t size_bytes;
	uint64_t max_discard_lbas; /* in one command */
	bool is_shared;            /* other controllers may lead to the namespace too */
	bool has_write_cache;
	bool has_deallocate;
	bool write_protected;
};

struct ssd {
	struct nvme_ring admin; /* admin_lock */
	struct nvme_io io;
	struct nvme_monitor monitor;
	bool is_shut_down; /* the closing thread's */

	/* Constant once open, but for id.size_bytes, which grows under both locks. */
	struct block_dev dev;
	struct nvme_bus *bus;
	struct nvme_identity id;
	uint32_t doorbell_stride_bytes;
	uint64_t ready_timeout_ns;
	int event_fd;

	pthread_mutex_t admin_lock; /* the registers too; held for the whole of a reset */
	bool enabled;               /* admin_lock */

	pthread_mutex_t lock;                                      /* the rest */
	struct nvme_client_queue *clients[NVME_MAX_IO_QUEUES + 1]; /* by ID */
	uint32_t next_client;
	struct ssd_status status; /* `lost` and `smart` change under both locks */
	uint64_t generation;      /* the same, and read atomically */

	char name[];
};

/* ring.c. The buffers are the larger staging of gnv_queue. */
int nvme_ring_alloc(struct ssd *ssd, struct nvme_ring *ring, uint16_t qid, uint32_t depth,
		    uint32_t nbuffers, uint32_t buffer_blocks, struct diag *diag);
/* Empties the rings of a queue that the controller does not have. Slots stay taken. */
void nvme_ring_rewind(struct nvme_ring *ring);
void nvme_ring_post(struct nvme_ring *ring, const struct gnv_sqe *sqe);
void nvme_ring_reap(struct nvme_ring *ring);
/* Whether a command that ended with `status` is to be sent again, and if so, after how long. */
bool nvme_should_retry(const struct ssd *ssd, uint32_t status, uint32_t *retries,
		       uint64_t *delay_ns);
/* Runs one command on an idle ring, in slot 0, with its retries. Returns its NVMe status; or
 * -errno, after which the command may still be running and only a reset makes the ring usable. */
int nvme_ring_run(struct ssd *ssd, struct nvme_ring *ring, const struct gnv_sqe *sqe);
/* From the start of the BAR. A queue's CQ doorbell is one stride further. */
uint64_t nvme_doorbell_off(const struct ssd *ssd, uint32_t qid);

/* admin.c. All need admin_lock, and return as nvme_ring_run() does. */
int nvme_admin_create_pair(struct ssd *ssd, uint16_t qid, uint32_t depth, uint64_t sq_iova,
			   uint64_t cq_iova);
int nvme_admin_delete_pair(struct ssd *ssd, uint16_t qid);
int nvme_admin_ask_for_queues(struct ssd *ssd, uint32_t *ngranted);
/* Sets ACRE, without which a status has no CRD. A reset clears it. */
int nvme_admin_enable_retry_delays(struct ssd *ssd);
/* Runs a command that returns a page at most, and points *data at it until the next command.
 * -EFAULT means that it succeeded and nothing arrived. */
int nvme_admin_fetch(struct ssd *ssd, struct gnv_sqe *sqe, uint32_t len_bytes, const void **data);
/* Turns such a result into -errno and a message. `what` is "identify itself", say. */
int nvme_explain(const struct ssd *ssd, int result, const char *what, struct diag *diag);

/* identify.c. Both fail with -errno and a message. */
int nvme_read_capabilities(struct ssd *ssd, struct diag *diag);
/* Fills in all but the facts that come from elsewhere: address, max_depth and nqueues. */
int nvme_identify(struct ssd *ssd, struct nvme_identity *id, struct diag *diag);

/* quirks.c: for how long some models' registers must be left alone. */
uint64_t nvme_rest_after_open_ns(uint32_t pci_id);
uint64_t nvme_rest_after_disable_ns(uint32_t pci_id);

/* ctrl.c. All but the first two need admin_lock. */
/* Whether it is there, enabled, and free of a fatal status. */
bool nvme_ctrl_is_up(struct ssd *ssd);
/* -ENODEV if the controller is gone, -EIO if it reports a fatal status. */
int nvme_ctrl_health(struct ssd *ssd);
/* Waits for registers that read as all ones to come back; -ENODEV if they don't. */
int nvme_ctrl_await_registers(struct ssd *ssd);
/* From any state to an empty admin queue. */
int nvme_ctrl_start(struct ssd *ssd, struct diag *diag);
int nvme_ctrl_create_own_queue(struct ssd *ssd, struct diag *diag);
/* Asks for the namespace's size again, and lets requests reach all of it. */
int nvme_ctrl_measure(struct ssd *ssd, uint64_t *size_bytes, struct diag *diag);
/* ssd_reset(). `stalled` says that the driver's own commands may be the cause. */
int nvme_ctrl_reset(struct ssd *ssd, bool stalled);
/* Gives the SSD time to empty its cache, and ends its DMA. */
void nvme_ctrl_shut_down(struct ssd *ssd);

/* io.c */
int nvme_io_alloc(struct ssd *ssd, struct diag *diag);
/* Reads a block through the new queue, before the service thread runs, and checks it. */
int nvme_io_probe(struct ssd *ssd, struct diag *diag);
void nvme_io_submit(struct block_dev *dev, struct block_req *req);
/* These need `lock`. Ends the requests that the controller has finished, and starts others. */
void nvme_io_advance(struct ssd *ssd);
bool nvme_io_is_overdue(const struct ssd *ssd);
/* After a reset: sends the pieces again, or if the controller is lost, fails everything.
 * `crashed` says that its write cache may not have survived. */
void nvme_io_resume(struct ssd *ssd, bool stalled, bool crashed);

/* service.c: the thread that takes interrupts and watches for stalls. */
int nvme_service_start(struct ssd *ssd, struct diag *diag);
void nvme_service_stop(struct ssd *ssd);

/* monitor.c: the thread that hears the kernel's and the SSD's warnings. */
int nvme_monitor_start(struct ssd *ssd, struct diag *diag);
void nvme_monitor_stop(struct ssd *ssd);
/* A line for the program's log, after the SSD's name. */
void nvme_log(const struct ssd *ssd, const char *text);

/* clients.c. Needs both locks, and that no queue can do DMA any more. */
void nvme_clients_kill(struct ssd *ssd);

#endif
