/* Synchronous requests, on a queue that each thread makes for itself. */
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#include "driver/block/file.h"

static pthread_once_t key_once = PTHREAD_ONCE_INIT;
static pthread_key_t queue_key;
static int key_error;

static void drop_queue(void *queue)
{
	block_queue_destroy(queue);
}

/* A child shares its parent's ring, and has none of its workers. */
static void forget_queue(void)
{
	pthread_setspecific(queue_key, NULL);
}

static void make_key(void)
{
	key_error = -pthread_key_create(&queue_key, drop_queue);
	if (!key_error)
		key_error = -pthread_atfork(NULL, NULL, forget_queue);
}

static int own_queue(struct block_queue **out)
{
	int err;

	pthread_once(&key_once, make_key);
	if (key_error)
		return key_error;
	*out = pthread_getspecific(queue_key);
	if (*out)
		return 0;
	err = block_queue_create(out);
	if (!err && pthread_setspecific(queue_key, *out)) {
		block_queue_destroy(*out);
		return -ENOMEM;
	}
	return err;
}

static void count_down(struct block_req *req)
{
	--*(size_t *)req->ctx;
}

int block_run(struct block_req *reqs, size_t nreqs)
{
	struct block_queue *queue = NULL, *bare = NULL;
	size_t nleft = nreqs;
	int err;

	/* io_uring would hand it to another thread, and back. */
	if (nreqs == 1 && reqs->op == BLOCK_FLUSH && block_is_descriptor(reqs->dev))
		return reqs->result = fdatasync(reqs->dev->fd) ? -errno : 0;
	err = own_queue(&queue);
	/* A write that fails costs the volume its last changes, so it must outlast a shortage. */
	if (err == -EMFILE || err == -ENFILE) {
		err = block_queue_create_bare(&bare);
		queue = bare;
	}
	if (err) {
		for (size_t i = 0; i < nreqs; i++)
			reqs[i].result = err;
		return err;
	}
	for (size_t i = 0; i < nreqs; i++) {
		reqs[i].done = count_down;
		reqs[i].ctx = &nleft;
		block_queue_add(queue, &reqs[i]);
	}
	while (nleft)
		block_queue_poll(queue, true);
	block_queue_destroy(bare);
	for (size_t i = 0; i < nreqs; i++) {
		reqs[i].ctx = NULL;
		err = err ? err : reqs[i].result;
	}
	return err;
}

static int run_one(struct block_dev *dev, enum block_op op, void *buf, uint64_t len_bytes,
		   uint64_t off_bytes)
{
	struct block_req req = {
		.dev = dev,
		.op = op,
		.buf = buf,
		.len_bytes = len_bytes,
		.off_bytes = off_bytes,
	};

	return block_run(&req, 1);
}

int block_read(struct block_dev *dev, void *buf, uint64_t len_bytes, uint64_t off_bytes)
{
	return run_one(dev, BLOCK_READ, buf, len_bytes, off_bytes);
}

int block_write(struct block_dev *dev, const void *buf, uint64_t len_bytes, uint64_t off_bytes)
{
	return run_one(dev, BLOCK_WRITE, (void *)buf, len_bytes, off_bytes);
}

int block_flush(struct block_dev *dev)
{
	return run_one(dev, BLOCK_FLUSH, NULL, 0, 0);
}
