/* What is particular to devices that have a descriptor. */
#ifndef DRIVER_BLOCK_FILE_H
#define DRIVER_BLOCK_FILE_H

#include "driver/block/block.h"

/* Whether the device is driven through its descriptor, and not by a back end of its own. */
static inline bool block_is_descriptor(const struct block_dev *dev)
{
	return !dev->ops || !dev->ops->submit;
}

/* The lock behind block_open() and block_announce_closing(). It belongs to the open file
 * description, so it lasts until every copy of `fd`, in any process, is closed. */
int block_file_lock(int fd, bool exclusive);
void block_file_announce_closing(int fd);
/* Whether a holder that stands in the way has yet to announce that it is closing. */
bool block_file_is_staying(int fd, bool exclusive);

/* Turns O_DIRECT on for dev->fd where that works, and sets `mem_align` and `buffered`. */
void block_file_go_direct(struct block_dev *dev);

/* Accounts for one read or write call that returned `res` (a count or -errno). Returns 1 if
 * another must follow, or else the request's result. */
int block_file_advance(struct block_req *req, int64_t res);

/* The length of that next call. */
uint32_t block_file_next_bytes(const struct block_req *req);

/* A slow queue that takes no descriptor: it has no io_uring, and nothing wakes it. */
int block_queue_create_bare(struct block_queue **out);

/* Threads that run requests with ordinary system calls, started as they are needed. */
struct block_workers;

struct block_workers *block_workers_create(void);
void block_workers_submit(struct block_workers *workers, struct block_req *req);
void block_workers_destroy(struct block_workers *workers);

#endif
