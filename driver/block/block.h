/* The block interface: devices, requests, and the queues that carry them.
 *
 * Requests in flight together are not ordered, and a flush covers only the writes that had
 * completed before it was added. Offsets and lengths are multiples of BLOCK_BYTES. */
#ifndef DRIVER_BLOCK_BLOCK_H
#define DRIVER_BLOCK_BLOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/diag.h"
#include "common/nodes.h"

#define BLOCK_BYTES 4096U

enum block_op {
	BLOCK_READ,
	BLOCK_WRITE,
	BLOCK_FLUSH,
	BLOCK_DISCARD, /* advice: the range's contents are undefined afterwards */
};

struct block_dev;
struct block_queue;

struct block_req {
	struct block_dev *dev;
	uint64_t off_bytes;
	uint64_t len_bytes;
	void *buf;                           /* aligned to dev->mem_align; BLOCK_BYTES always is */
	void (*done)(struct block_req *req); /* runs in block_queue_poll(); may add requests */
	void *ctx;
	enum block_op op;

	int result;           /* 0 or -errno; -ENODATA when a read met the end of the file */
	uint64_t moved_bytes; /* how far a read or write got */

	struct block_queue *queue; /* the queue's */
	struct block_req *next;    /* the back end's, until it calls block_complete() */
};

/* A back end. One that has a descriptor leaves `submit` NULL, and queues drive it by io_uring. */
struct block_ops {
	/* Starts `req`, from any thread. Calls block_complete() once, now or later. */
	void (*submit)(struct block_dev *dev, struct block_req *req);
	/* These three may be NULL. */
	void (*announce_closing)(struct block_dev *dev);
	int (*allow_writes)(struct block_dev *dev, struct diag *diag);
	int (*measure)(struct block_dev *dev, uint64_t *size_bytes, struct diag *diag);

	void (*close)(struct block_dev *dev);
};

/* Constant while the device is open, but for block_allow_writes() and block_notice_growth().
 * A back end embeds it. */
struct block_dev {
	const struct block_ops *ops;
	const char *name; /* as the user typed it */
	uint64_t size_bytes;
	node_set nodes; /* that it, or the disk under an image, is attached to */
	uint32_t mem_align;
	int fd; /* -1 unless this is a file or a kernel block device */
	bool writable;
	bool is_file;
	bool shared;   /* it has no descriptor, and another host may reach it: a dual-port SSD */
	bool buffered; /* O_DIRECT was refused, so I/O goes through the page cache */
};

enum {
	BLOCK_OPEN_WRITE = 1 << 0, /* locks out everyone else; readers lock out only writers */
};

/* Opens and locks what a user named: an image file, a block device, or the PCI address of an NVMe
 * controller, which is opened after any fork(). If another program holds it, waits for one that is
 * closing, and otherwise fails with -EBUSY after two seconds. */
int block_open(const char *name, unsigned flags, struct block_dev **out, struct diag *diag);

/* Gives an open device BLOCK_OPEN_WRITE, while reads go on. A failure leaves it as it was. */
int block_allow_writes(struct block_dev *dev, struct diag *diag);

/* Raises dev->size_bytes, atomically, if the device has grown since it was opened. */
int block_notice_growth(struct block_dev *dev, struct diag *diag);

/* Tells block_open() in other processes that this holder is on its way out, and worth a wait. */
void block_announce_closing(struct block_dev *dev);

void block_close(struct block_dev *dev);

/* For back ends: ends `req`. Any thread may call it. */
void block_complete(struct block_req *req, int result);

/* Runs `nreqs` requests at once, waits for all, and returns the first error. Sets `done` and `ctx`
 * itself. Any thread may call it, even from a `done` callback of another queue. */
int block_run(struct block_req *reqs, size_t nreqs);

int block_read(struct block_dev *dev, void *buf, uint64_t len_bytes, uint64_t off_bytes);
int block_write(struct block_dev *dev, const void *buf, uint64_t len_bytes, uint64_t off_bytes);
int block_flush(struct block_dev *dev);

/* Has the file system that holds an image allocate a range of it, so that writes there find room.
 * Returns -ENOSPC, or 0, which it also does where there is no way or no need to. */
int block_reserve(struct block_dev *dev, uint64_t off_bytes, uint64_t len_bytes);

/* A queue runs asynchronous requests, on any number of devices, for one thread at a time. It uses
 * io_uring, or threads where that is forbidden. */
int block_queue_create(struct block_queue **out);

/* Waits for the requests in flight, and runs their callbacks. A thread that has started any does
 * this before it exits, or io_uring may cancel them. */
void block_queue_drain(struct block_queue *queue);

/* Drains it first. */
void block_queue_destroy(struct block_queue *queue);

/* Never fails, and takes any number. The request starts by the next block_queue_poll(). */
void block_queue_add(struct block_queue *queue, struct block_req *req);

/* Starts what was added, and runs the callbacks of what has ended; returns how many. With `wait`,
 * if none has ended, sleeps until one does or the queue is woken. It may return early. */
unsigned block_queue_poll(struct block_queue *queue, bool wait);

/* The same with no wait, but it leaves what io_uring has ended beyond `most` for the next call. So
 * slow callbacks need not keep new requests from the device. */
unsigned block_queue_poll_some(struct block_queue *queue, unsigned most);

unsigned block_queue_in_flight(const struct block_queue *queue);
bool block_queue_has_uring(const struct block_queue *queue);

/* Ends the present or the next wait. Any thread may call it. */
void block_queue_wake(struct block_queue *queue);

/* For letting another process wake it: see waker.h. */
struct waker *block_queue_waker(struct block_queue *queue);

#endif
