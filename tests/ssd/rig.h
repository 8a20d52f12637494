/* For the driver's unit tests: an emulated SSD, and a client with a queue pair on it. */
#ifndef TESTS_SSD_RIG_H
#define TESTS_SSD_RIG_H

#include <pthread.h>

#include "common/util.h"
#include "driver/nvme/ssd.h"
#include "gpunvme/queue.h"
#include "tests/ssd/control.h"
#include "tests/unit/unit.h"

#define RIG_BYTES (8 * MIB)
#define RIG_SALT 7 /* of the unit_pattern() on a new SSD */
#define RIG_GUARD 0xee

/* Fails the test if `condition` does not come true. */
#define RIG_AWAIT(condition)                                                                       \
	for (uint64_t end_ns = now_ns() + 60 * NS_PER_S; !(condition); sleep_ns(20 * NS_PER_US))   \
		if (now_ns() > end_ns)                                                             \
	ck_abort_msg("never: %s", #condition)

struct rig {
	const char *address;
	const char *image;
	struct ssd_control *control;
	struct block_dev *dev;
	struct ssd *ssd;
	struct diag diag;
};

/* Makes the SSD's files. Change rig->control, then open it. */
void rig_make(struct rig *rig, const char *address);
int rig_try_open(struct rig *rig, unsigned flags);
void rig_open(struct rig *rig);

/* Also checks that the driver broke no rule, left no queue, and ended the SSD's DMA. */
void rig_close(struct rig *rig);

/* Closes the SSD in a thread, and returns once the driver says that it waits for a client. */
pthread_t rig_start_closing(struct rig *rig);

/* From now on the driver's log is kept, for rig_count_logged(). rig_make() calls it. */
void rig_keep_log(void);
unsigned rig_count_logged(const char *words);

struct ssd_status rig_status(struct rig *rig);
void rig_expect_pattern(const void *buf, size_t len_bytes, uint64_t off_bytes, uint64_t salt);
void rig_expect_guard(const void *buf, size_t len_bytes);
/* Reads the image file, not the SSD. */
void rig_expect_medium(const struct rig *rig, size_t len_bytes, uint64_t off_bytes, uint64_t salt);
/* Reads RIG_SALT's pattern through the block interface. */
void rig_expect_readable(struct rig *rig);
void rig_expect_message(const struct rig *rig, const char *words);

#define CLIENT_PAGE_BYTES (64 * KIB)
#define CLIENT_BYTES (5 * MIB)
#define CLIENT_DATA_BYTES (3 * MIB)

struct client {
	struct gnv_queue q;
	struct rig *rig;
	struct ssd_queue *queue;
	struct gnv_dma memory;
	struct gnv_dma data;  /* CLIENT_DATA_BYTES of it, at first all RIG_GUARD */
	struct gnv_dma chain; /* two pages for a long PRP list */
};

/* Takes CLIENT_BYTES from mmap(). */
void client_adopt(struct client *client, struct rig *rig, void *ptr);
/* The same, with pages of CLIENT_PAGE_BYTES that lie in reverse order, as a GPU's may. */
void client_map(struct client *client, struct rig *rig);
int client_try_create(struct client *client, uint32_t depth);
/* The last two in one. */
void client_open(struct client *client, struct rig *rig, uint32_t depth);
void client_close(struct client *client);

/* Submits a transfer between the SSD and data.ptr + data_off, in the slot that the caller names.
 * Only one that is longer than a slot's PRP list may be out at a time. */
void client_send(struct client *client, uint32_t slot, uint8_t opcode, uint64_t off_bytes,
		 uint32_t len_bytes, uint64_t data_off);
/* Returns the NVMe status. */
uint32_t client_wait(struct client *client, uint32_t slot);
/* Reads RIG_SALT's pattern through the queue. */
void client_expect_readable(struct client *client);

#endif
