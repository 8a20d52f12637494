/* I/O by volume block, in batches. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "fs/core/volume/owner.h"

#define MAX_REQUEST_BYTES MIB

void io_init(struct io_batch *batch, struct volume *vol)
{
	batch->vol = vol;
	batch->reqs = batch->first;
	batch->count = 0;
	batch->capacity = ARRAY_SIZE(batch->first);
	batch->error = 0;
}

void io_free(struct io_batch *batch)
{
	if (batch->reqs != batch->first)
		free(batch->reqs);
	io_init(batch, batch->vol);
}

static bool extend_last(struct io_batch *batch, const struct block_req *req)
{
	struct block_req *last;

	if (!batch->count || !req->buf)
		return false;
	last = &batch->reqs[batch->count - 1];
	if (last->dev != req->dev || last->op != req->op ||
	    last->off_bytes + last->len_bytes != req->off_bytes ||
	    (char *)last->buf + last->len_bytes != req->buf ||
	    last->len_bytes + req->len_bytes > MAX_REQUEST_BYTES)
		return false;
	last->len_bytes += req->len_bytes;
	return true;
}

static void add_request(struct io_batch *batch, const struct block_req *req)
{
	uint64_t size_bytes = __atomic_load_n(&req->dev->size_bytes, __ATOMIC_RELAXED);

	if (!batch->error && req->off_bytes + req->len_bytes > size_bytes) {
		volume_log(batch->vol, "%s: has been cut short of offset %" PRIu64, req->dev->name,
			   req->off_bytes + req->len_bytes);
		batch->error = -EIO;
	}
	if (batch->error || extend_last(batch, req))
		return;
	if (batch->count == batch->capacity) {
		bool inside = batch->reqs == batch->first;
		struct block_req *reqs = array_grow(inside ? NULL : batch->reqs, batch->count,
						    &batch->capacity, sizeof(*reqs));

		if (!reqs) {
			batch->error = -ENOMEM;
			return;
		}
		if (inside)
			memcpy(reqs, batch->first, sizeof(batch->first));
		batch->reqs = reqs;
	}
	batch->reqs[batch->count++] = *req;
}

/* How many of a member's blocks come before `block` in the address space. */
static uint64_t blocks_below(const struct lease_layout *layout, unsigned member, uint64_t block)
{
	uint64_t stripe = layout->stripe_blocks, row_blocks = stripe * layout->nmembers;
	uint64_t rows = (block - layout->first_block) / row_blocks;
	uint64_t rest = (block - layout->first_block) % row_blocks;

	return rows * stripe + MIN(stripe, rest - MIN(rest, member * stripe));
}

/* A run's share of each member is adjacent there, so it takes one request a member. */
static void add_striped_discard(struct io_batch *batch, struct run run)
{
	const struct lease_layout *layout = &batch->vol->layout;

	for (unsigned member = 0; member < layout->nmembers; member++) {
		uint64_t start = blocks_below(layout, member, run.block);
		uint64_t end = blocks_below(layout, member, run_end(run));
		struct block_req req = {
			.dev = layout->members[member],
			.op = BLOCK_DISCARD,
			.off_bytes = (HEADER_BLOCKS + start) * BLOCK_BYTES,
			.len_bytes = (end - start) * BLOCK_BYTES,
		};

		if (end > start)
			add_request(batch, &req);
	}
}

void io_add(struct io_batch *batch, enum block_op op, struct run run, const void *buf)
{
	const struct volume *vol = batch->vol;
	bool on_members = run.block >= vol->layout.first_block;

	if (op == BLOCK_DISCARD && on_members) {
		add_striped_discard(batch, run);
		return;
	}
	for (uint64_t done = 0, nblocks; done < run.nblocks; done += nblocks) {
		struct block_req req = {
			.dev = volume_primary(vol),
			.op = op,
			.off_bytes = (HEADER_BLOCKS + run.block + done) * BLOCK_BYTES,
		};

		nblocks = run.nblocks - done;
		if (on_members) {
			uint64_t adjacent = lease_locate(&vol->layout, run.block + done, &req.dev,
							 &req.off_bytes);

			nblocks = MIN(nblocks, adjacent);
		}
		if (buf) {
			nblocks = MIN(nblocks, MAX_REQUEST_BYTES / BLOCK_BYTES);
			req.buf = (char *)buf + done * BLOCK_BYTES;
		}
		req.len_bytes = nblocks * BLOCK_BYTES;
		add_request(batch, &req);
	}
}

static void note_written(struct volume *vol, const struct block_dev *dev)
{
	for (unsigned i = 0; i < vol->ndevs; i++)
		if (vol->devs[i] == dev)
			vol->unflushed[i] = true;
}

static int report(const struct volume *vol, const struct block_req *req)
{
	if (req->op == BLOCK_FLUSH)
		volume_log(vol, "%s: flush failed: %s", req->dev->name, strerror(-req->result));
	else
		volume_log(vol, "%s: cannot %s %" PRIu64 " bytes at offset %" PRIu64 ": %s",
			   req->dev->name, req->op == BLOCK_READ ? "read" : "write", req->len_bytes,
			   req->off_bytes, strerror(-req->result));
	return req->result == -ENOSPC ? -ENOSPC : -EIO;
}

void io_start(struct io_batch *batch, struct block_queue *queue, void (*done)(struct block_req *),
	      void *ctx)
{
	for (size_t i = 0; i < batch->count; i++) {
		batch->reqs[i].done = done;
		batch->reqs[i].ctx = ctx;
		block_queue_add(queue, &batch->reqs[i]);
	}
}

static void count(uint64_t *counter, uint64_t more)
{
	if (more)
		__atomic_fetch_add(counter, more, __ATOMIC_RELAXED);
}

static void count_traffic(const struct io_batch *batch)
{
	struct fs_traffic sum = { 0 }, *total = &batch->vol->traffic;

	for (size_t i = 0; i < batch->count && !batch->error; i++) {
		const struct block_req *req = &batch->reqs[i];

		sum.requests++;
		sum.errors += req->result && req->op != BLOCK_DISCARD;
		sum.read_bytes += !req->result && req->op == BLOCK_READ ? req->len_bytes : 0;
		sum.written_bytes += !req->result && req->op == BLOCK_WRITE ? req->len_bytes : 0;
	}
	count(&total->requests, sum.requests);
	count(&total->read_bytes, sum.read_bytes);
	count(&total->written_bytes, sum.written_bytes);
	count(&total->errors, sum.errors);
}

int io_result(struct io_batch *batch)
{
	int err = batch->error;

	for (size_t i = 0; i < batch->count && !batch->error; i++) {
		const struct block_req *req = &batch->reqs[i];

		if (req->op == BLOCK_WRITE)
			note_written(batch->vol, req->dev);
		if (req->result && req->op != BLOCK_DISCARD && !err)
			err = report(batch->vol, req);
	}
	count_traffic(batch);
	io_free(batch);
	return err;
}

int io_run(struct io_batch *batch)
{
	batch->error = batch->error ?: owner_check(batch->vol->owner);
	if (batch->count && !batch->error)
		block_run(batch->reqs, batch->count);
	return io_result(batch);
}

int volume_io(struct volume *vol, enum block_op op, struct run run, const void *buf)
{
	struct io_batch batch;

	io_init(&batch, vol);
	io_add(&batch, op, run, buf);
	return io_run(&batch);
}

int volume_flush(struct volume *vol, bool all)
{
	struct io_batch batch;

	io_init(&batch, vol);
	for (unsigned i = 0; i < vol->ndevs; i++) {
		struct block_req req = { .dev = vol->devs[i], .op = BLOCK_FLUSH };

		if (atomic_exchange(&vol->unflushed[i], false) || all)
			add_request(&batch, &req);
	}
	return io_run(&batch);
}
