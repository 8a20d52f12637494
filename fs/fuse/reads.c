/* Reads that go to the device when they are asked for. */
#include "fs/fuse/reads.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/util.h"

/* Smallest first. The shares are eighths of the memory. */
static const struct {
	size_t buffer_bytes;
	unsigned share;
} classes[] = { { 8 * KIB, 1 }, { 128 * KIB, 3 }, { MIB, 4 } };

SLIST_HEAD(slot_list, slot);

struct slot {
	struct fs_read read;
	fuse_req_t req;
	struct slot_list *home;
	SLIST_ENTRY(slot) link;
};

struct reads {
	struct fs *fs;
	pthread_mutex_t lock; /* guards the lists */
	struct slot_list free[ARRAY_SIZE(classes)];
	struct slot slots[];
};

static void answer(fuse_req_t req, const char *data, ssize_t result)
{
	if (result < 0)
		fuse_reply_err(req, (int)-result);
	else
		fuse_reply_buf(req, data, (size_t)result);
}

static void read_done(struct fs_read *read, ssize_t result)
{
	struct slot *slot = container_of(read, struct slot, read);
	struct reads *reads = read->ctx;

	answer(slot->req, (char *)read->buf + read->off_bytes % BLOCK_BYTES, result);
	pthread_mutex_lock(&reads->lock);
	SLIST_INSERT_HEAD(slot->home, slot, link);
	pthread_mutex_unlock(&reads->lock);
}

static size_t slots_in_class(size_t kind, size_t memory_bytes)
{
	return memory_bytes / 8 * classes[kind].share / classes[kind].buffer_bytes;
}

struct reads *reads_create(struct fs *fs, void *memory, size_t memory_bytes)
{
	struct reads *reads;
	struct slot *slot;
	size_t nslots = 0;
	char *buf = memory;

	for (size_t kind = 0; kind < ARRAY_SIZE(classes); kind++)
		nslots += slots_in_class(kind, memory_bytes);
	reads = calloc(1, sizeof(*reads) + nslots * sizeof(*slot));
	if (!reads)
		return NULL;
	reads->fs = fs;
	pthread_mutex_init(&reads->lock, NULL);
	slot = reads->slots;
	for (size_t kind = 0; kind < ARRAY_SIZE(classes); kind++) {
		for (size_t i = slots_in_class(kind, memory_bytes); i > 0; i--, slot++) {
			slot->read =
				(struct fs_read){ .buf = buf, .done = read_done, .ctx = reads };
			slot->home = &reads->free[kind];
			SLIST_INSERT_HEAD(slot->home, slot, link);
			buf += classes[kind].buffer_bytes;
		}
	}
	return reads;
}

void reads_destroy(struct reads *reads)
{
	pthread_mutex_destroy(&reads->lock);
	free(reads);
}

static struct slot *take_slot(struct reads *reads, size_t len_bytes)
{
	struct slot *slot = NULL;

	pthread_mutex_lock(&reads->lock);
	for (size_t kind = 0; kind < ARRAY_SIZE(classes) && !slot; kind++)
		if (len_bytes <= classes[kind].buffer_bytes)
			slot = SLIST_FIRST(&reads->free[kind]);
	if (slot)
		SLIST_REMOVE_HEAD(slot->home, link);
	pthread_mutex_unlock(&reads->lock);
	return slot;
}

bool reads_start(struct reads *reads, struct block_queue *queue, const struct read_request *request)
{
	struct slot *slot = take_slot(reads, fs_read_span(request->off_bytes, request->len_bytes));

	if (!slot)
		return false;
	slot->req = request->req;
	slot->read.ino = request->ino;
	slot->read.off_bytes = request->off_bytes;
	slot->read.len_bytes = request->len_bytes;
	fs_read_start(reads->fs, queue, &slot->read);
	return true;
}

void reads_answer_now(struct reads *reads, const struct read_request *request, void *buf)
{
	answer(request->req, buf,
	       fs_read(reads->fs, request->ino, buf, request->len_bytes, request->off_bytes));
}
