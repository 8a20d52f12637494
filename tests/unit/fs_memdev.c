/* The in-memory block device. A discard leaves zeros, so one that comes too early is noticed. */
#include "tests/unit/fs_memdev.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/util.h"
#include "tests/unit/unit.h"

struct undo {
	struct undo *next;
	uint64_t off_bytes, len_bytes;
	char bytes[];
};

static void end_undo(struct memdev *mem, bool apply)
{
	while (mem->undo) {
		struct undo *undo = mem->undo;

		if (apply)
			memcpy(mem->bytes + undo->off_bytes, undo->bytes, undo->len_bytes);
		mem->undo = undo->next;
		free(undo);
	}
}

static void keep_undo(struct memdev *mem, const struct block_req *req)
{
	struct undo *undo = malloc(sizeof(*undo) + req->len_bytes);

	if (!undo)
		abort();
	*undo = (struct undo){ mem->undo, req->off_bytes, req->len_bytes };
	memcpy(undo->bytes, mem->bytes + req->off_bytes, req->len_bytes);
	mem->undo = undo;
}

static int serve(struct memdev *mem, const struct block_req *req)
{
	char *at = mem->bytes + req->off_bytes;

	if (req->off_bytes + req->len_bytes > mem->dev.size_bytes ||
	    (uintptr_t)req->buf % BLOCK_BYTES || (req->op != BLOCK_READ && !mem->dev.writable))
		ck_abort_msg("%s: a request that no device would take", mem->name);
	if ((req->op == BLOCK_WRITE || req->op == BLOCK_FLUSH) && --mem->fail_countdown == 0)
		return -EIO;
	if (req->op == BLOCK_READ && (uintptr_t)mem->unreadable - (uintptr_t)at < req->len_bytes)
		return -EIO;
	if (mem->keeps_undo && (req->op == BLOCK_WRITE || req->op == BLOCK_DISCARD))
		keep_undo(mem, req);
	if (req->op == BLOCK_READ)
		memcpy(req->buf, at, req->len_bytes);
	if (req->op == BLOCK_WRITE && req->buf != mem->ignored_buf)
		memcpy(at, req->buf, req->len_bytes);
	if (req->op == BLOCK_WRITE)
		mem->written_bytes += req->len_bytes;
	if (req->op == BLOCK_FLUSH)
		end_undo(mem, false);
	if (req->op == BLOCK_DISCARD) {
		madvise(at, req->len_bytes, MADV_DONTNEED);
		mem->discarded_bytes += req->len_bytes;
	}
	return 0;
}

static void submit(struct block_dev *dev, struct block_req *req)
{
	struct memdev *mem = container_of(dev, struct memdev, dev);
	int result;

	pthread_mutex_lock(&mem->lock);
	if (mem->stalls[req->op]) {
		mem->nstalled++;
		pthread_cond_broadcast(&mem->changed);
		while (mem->stalls[req->op])
			pthread_cond_wait(&mem->changed, &mem->lock);
		mem->nstalled--;
	}
	mem->nrequests[req->op]++;
	result = serve(mem, req);
	pthread_mutex_unlock(&mem->lock);
	block_complete(req, result);
}

static void destroy(struct block_dev *dev)
{
	struct memdev *mem = container_of(dev, struct memdev, dev);

	end_undo(mem, false);
	munmap(mem->bytes, mem->mapped_bytes);
	free(mem);
}

struct memdev *memdev_create(const char *name, uint64_t size_bytes, uint64_t max_bytes)
{
	static const struct block_ops ops = { .submit = submit, .close = destroy };
	struct memdev *mem = malloc(sizeof(*mem));

	ck_assert_ptr_nonnull(mem);
	*mem = (struct memdev){
		.dev = { .ops = &ops,
			 .name = mem->name,
			 .size_bytes = size_bytes,
			 .mem_align = BLOCK_BYTES,
			 .fd = -1,
			 .writable = true },
		.mapped_bytes = MAX(size_bytes, max_bytes),
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.changed = PTHREAD_COND_INITIALIZER,
	};
	snprintf(mem->name, sizeof(mem->name), "%s", name);
	mem->bytes = mmap(NULL, mem->mapped_bytes, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	ck_assert_ptr_ne(mem->bytes, MAP_FAILED);
	return mem;
}

void memdev_stall(struct memdev *mem, enum block_op op, bool stall)
{
	pthread_mutex_lock(&mem->lock);
	mem->stalls[op] = stall;
	pthread_cond_broadcast(&mem->changed);
	pthread_mutex_unlock(&mem->lock);
}

void memdev_await_stalled(struct memdev *mem)
{
	pthread_mutex_lock(&mem->lock);
	while (!mem->nstalled)
		pthread_cond_wait(&mem->changed, &mem->lock);
	pthread_mutex_unlock(&mem->lock);
}

void memdev_cut_power(struct memdev *mem)
{
	end_undo(mem, true);
}

uint64_t memdev_nchanges(const struct memdev *mem)
{
	return mem->nrequests[BLOCK_WRITE] + mem->nrequests[BLOCK_FLUSH] +
	       mem->nrequests[BLOCK_DISCARD];
}
