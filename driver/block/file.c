/* Runs requests with ordinary system calls: discards, and everything where there is no io_uring. */
#include "driver/block/file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"

#define MAX_WORKERS 32
#define MAPPED_EXTENTS 16

struct block_workers {
	pthread_mutex_t lock; /* guards all of this */
	pthread_cond_t work;
	struct block_req *first, **last;
	unsigned nwaiting, nidle, nthreads;
	bool stopping;
	pthread_t threads[MAX_WORKERS];
};

uint32_t block_file_next_bytes(const struct block_req *req)
{
	return (uint32_t)MIN(req->len_bytes - req->moved_bytes, GIB);
}

int block_file_advance(struct block_req *req, int64_t res)
{
	if (res == -EINTR || res == -EAGAIN)
		return 1;
	if (res < 0)
		return (int)res;
	req->moved_bytes += (uint64_t)res;
	if (req->moved_bytes == req->len_bytes)
		return 0;
	/* O_DIRECT stops inside a sector only at the end of a file, and cannot go on from there. */
	if (res && (req->dev->buffered || req->moved_bytes % req->dev->mem_align == 0))
		return 1;
	return req->op == BLOCK_READ ? -ENODATA : -EIO;
}

static int transfer(struct block_req *req)
{
	int err;

	do {
		char *buf = (char *)req->buf + req->moved_bytes;
		off_t off = (off_t)(req->off_bytes + req->moved_bytes);
		size_t len = block_file_next_bytes(req);
		ssize_t res = req->op == BLOCK_READ ? pread(req->dev->fd, buf, len, off)
						    : pwrite(req->dev->fd, buf, len, off);

		err = block_file_advance(req, res < 0 ? -errno : res);
	} while (err > 0);
	return err;
}

static int discard(const struct block_req *req)
{
	uint64_t range[2] = { req->off_bytes, req->len_bytes };
	int failed = req->dev->is_file
			     ? fallocate(req->dev->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
					 (off_t)range[0], (off_t)range[1])
			     : ioctl(req->dev->fd, BLKDISCARD, range);

	return failed ? -errno : 0;
}

static bool has_no_hole(int fd, uint64_t off_bytes, uint64_t end_bytes)
{
	union {
		struct fiemap map;
		char room[sizeof(struct fiemap) + MAPPED_EXTENTS * sizeof(struct fiemap_extent)];
	} query = { .map = { .fm_start = off_bytes,
			     .fm_length = end_bytes - off_bytes,
			     .fm_extent_count = MAPPED_EXTENTS } };
	const struct fiemap_extent *extent = query.map.fm_extents;

	if (ioctl(fd, FS_IOC_FIEMAP, &query))
		return false;
	for (uint32_t left = query.map.fm_mapped_extents; left && extent->fe_logical <= off_bytes;
	     left--, extent++)
		off_bytes = extent->fe_logical + extent->fe_length;
	return off_bytes >= end_bytes;
}

/* fallocate() waits for all direct I/O on the image, and holds up the rest, even when it has
 * nothing to do. So look first. */
int block_reserve(struct block_dev *dev, uint64_t off_bytes, uint64_t len_bytes)
{
	if (!dev->is_file || has_no_hole(dev->fd, off_bytes, off_bytes + len_bytes) ||
	    !TEMP_FAILURE_RETRY(
		    fallocate(dev->fd, FALLOC_FL_KEEP_SIZE, (off_t)off_bytes, (off_t)len_bytes)))
		return 0;
	return errno == ENOSPC || errno == EDQUOT || errno == ENOMEM ? -ENOSPC : 0;
}

static int execute(struct block_req *req)
{
	if (req->op == BLOCK_FLUSH)
		return fdatasync(req->dev->fd) ? -errno : 0;
	return req->op == BLOCK_DISCARD ? discard(req) : transfer(req);
}

static void *work(void *arg)
{
	struct block_workers *workers = arg;

	pthread_mutex_lock(&workers->lock);
	while (workers->first || !workers->stopping) {
		struct block_req *req = workers->first;

		if (!req) {
			workers->nidle++;
			pthread_cond_wait(&workers->work, &workers->lock);
			workers->nidle--;
			continue;
		}
		workers->first = req->next;
		if (!workers->first)
			workers->last = &workers->first;
		workers->nwaiting--;
		pthread_mutex_unlock(&workers->lock);
		block_complete(req, execute(req));
		pthread_mutex_lock(&workers->lock);
	}
	pthread_mutex_unlock(&workers->lock);
	return NULL;
}

struct block_workers *block_workers_create(void)
{
	struct block_workers *workers = calloc(1, sizeof(*workers));

	if (!workers)
		return NULL;
	pthread_mutex_init(&workers->lock, NULL);
	pthread_cond_init(&workers->work, NULL);
	workers->last = &workers->first;
	return workers;
}

void block_workers_submit(struct block_workers *workers, struct block_req *req)
{
	bool queued;

	pthread_mutex_lock(&workers->lock);
	if (workers->nwaiting >= workers->nidle && workers->nthreads < MAX_WORKERS &&
	    !thread_start(&workers->threads[workers->nthreads], "gnv-io", work, workers))
		workers->nthreads++;
	queued = workers->nthreads > 0;
	if (queued) {
		req->next = NULL;
		*workers->last = req;
		workers->last = &req->next;
		workers->nwaiting++;
		pthread_cond_signal(&workers->work);
	}
	pthread_mutex_unlock(&workers->lock);
	if (!queued)
		block_complete(req, execute(req));
}

void block_workers_destroy(struct block_workers *workers)
{
	if (!workers)
		return;
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	pthread_cond_broadcast(&workers->work);
	pthread_mutex_unlock(&workers->lock);
	for (unsigned i = 0; i < workers->nthreads; i++)
		pthread_join(workers->threads[i], NULL);
	pthread_cond_destroy(&workers->work);
	pthread_mutex_destroy(&workers->lock);
	free(workers);
}
