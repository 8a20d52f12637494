/* Block requests, on the driver's own queue.
 *
 * Data is copied through the queue's staging memory. So a caller's buffer can be anywhere, costs
 * no pinning, and is never the target of a DMA that might outlive its request. */
#include <errno.h>
#include <nvme/types.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/util.h"
#include "driver/nvme/ctrl.h"

#define NBUFFERS 16U
#define BUFFER_BLOCKS 32U
#define DISCARD_PIECE_BYTES GIB
/* An SSD may take discards one by one, and slowly. The last of a queue-full would time out. */
#define MAX_DISCARDS 4U
#define MAX_STALLS 3U

int nvme_io_alloc(struct ssd *ssd, struct diag *diag)
{
	const struct ssd_facts *facts = &ssd->id.facts;

	return nvme_ring_alloc(ssd, &ssd->io.ring, NVME_OWN_QID,
			       MIN(facts->max_depth, NVME_RING_DEPTH), NBUFFERS,
			       MIN(facts->max_blocks, BUFFER_BLOCKS), diag);
}

static void set_transfer(struct ssd *ssd, struct gnv_sqe *sqe, uint64_t off_bytes, uint64_t iova,
			 uint32_t len_bytes)
{
	uint64_t lba = off_bytes >> ssd->id.facts.lba_shift;

	sqe->cdw10 = (uint32_t)lba;
	sqe->cdw11 = (uint32_t)(lba >> 32);
	sqe->cdw12 = (len_bytes >> ssd->id.facts.lba_shift) - 1;
	gnv_sqe_set_data(&ssd->io.ring.q, sqe, iova, len_bytes);
}

/* Reads one block twice, over different backgrounds: whatever did not arrive differs. */
static int probe_block(struct ssd *ssd, uint64_t off_bytes)
{
	struct gnv_dma staging = gnv_staging(&ssd->io.ring.q, 0, GNV_NONE);

	for (uint32_t i = 0; i < 2; i++) {
		struct gnv_sqe sqe = { .opcode = nvme_cmd_read, .nsid = ssd->id.facts.nsid };
		int result;

		memset(staging.ptr + i * BLOCK_BYTES, i ? 0x5a : 0xa5, BLOCK_BYTES);
		set_transfer(ssd, &sqe, off_bytes, staging.iova + i * BLOCK_BYTES, BLOCK_BYTES);
		result = nvme_ring_run(ssd, &ssd->io.ring, &sqe);
		if (result)
			return result;
	}
	return memcmp(staging.ptr, staging.ptr + BLOCK_BYTES, BLOCK_BYTES) ? -EFAULT : 0;
}

int nvme_io_probe(struct ssd *ssd, struct diag *diag)
{
	int result = probe_block(ssd, 0);

	/* One bad sector must not keep fsck from the rest. */
	if (result > 0 && result != NVME_SC_NS_NOT_READY)
		result = probe_block(ssd, ssd->id.size_bytes - BLOCK_BYTES);
	return result ? nvme_explain(ssd, result, "read", diag) : 0;
}

static void job_put(struct nvme_job *job, int result)
{
	if (!job->result)
		job->result = result;
	if (--job->nrefs)
		return;
	block_complete(job->req, job->result);
	job->req = NULL;
}

static struct nvme_line *line_for(struct nvme_io *io, enum block_op op)
{
	return op == BLOCK_DISCARD ? &io->discards : &io->others;
}

/* The job to cut the next piece from. One that no line is cutting has a piece, so one is free. */
static struct nvme_job *job_next(struct nvme_io *io, struct nvme_line *line)
{
	struct nvme_job *job = io->jobs;

	if (line->cutting || !line->first)
		return line->cutting;
	while (job->req)
		job++;
	*job = (struct nvme_job){ .req = line->first, .nrefs = 1 };
	line->first = line->first->next;
	line->cutting = job;
	return job;
}

static void job_end_cutting(struct nvme_line *line, int result)
{
	job_put(line->cutting, result);
	line->cutting = NULL;
}

static void piece_prepare(struct ssd *ssd, struct nvme_piece *piece, uint32_t slot)
{
	const struct block_req *req = piece->job->req;
	struct gnv_dma staging = gnv_staging(&ssd->io.ring.q, slot, piece->buffer);
	uint64_t off_bytes = req->off_bytes + piece->off_bytes;
	struct gnv_sqe *sqe = &piece->sqe;

	*sqe = (struct gnv_sqe){ .cid = (uint16_t)slot, .nsid = ssd->id.facts.nsid };
	if (req->op == BLOCK_FLUSH) {
		sqe->opcode = nvme_cmd_flush;
	} else if (req->op == BLOCK_DISCARD) {
		*(struct nvme_dsm_range *)staging.ptr = (struct nvme_dsm_range){
			.nlb = piece->len_bytes >> ssd->id.facts.lba_shift,
			.slba = off_bytes >> ssd->id.facts.lba_shift,
		};
		sqe->opcode = nvme_cmd_dsm;
		sqe->prp1 = staging.iova;
		sqe->cdw11 = NVME_DSMGMT_AD;
	} else {
		sqe->opcode = req->op == BLOCK_READ ? nvme_cmd_read : nvme_cmd_write;
		set_transfer(ssd, sqe, off_bytes, staging.iova, piece->len_bytes);
		if (req->op == BLOCK_WRITE)
			memcpy(staging.ptr, (char *)req->buf + piece->off_bytes, piece->len_bytes);
	}
}

static void piece_send(struct nvme_io *io, struct nvme_piece *piece)
{
	piece->sent_ns = now_ns();
	piece->resend_ns = 0;
	piece->nwrites_before = io->nwrites;
	nvme_ring_post(&io->ring, &piece->sqe);
	gnv_sq_publish(&io->ring.q);
}

static uint64_t max_piece_bytes(const struct ssd *ssd, enum block_op op)
{
	if (op == BLOCK_DISCARD)
		return MIN(ssd->id.max_discard_lbas << ssd->id.facts.lba_shift,
			   DISCARD_PIECE_BYTES);
	return ssd->io.ring.q.buffer_blocks * BLOCK_BYTES;
}

/* Sends the job's next piece, unless that must wait for a slot, a buffer or other discards. */
static bool piece_start(struct ssd *ssd, struct nvme_job *job)
{
	struct nvme_io *io = &ssd->io;
	struct gnv_queue *q = &io->ring.q;
	enum block_op op = job->req->op;
	uint64_t left_bytes = op == BLOCK_FLUSH ? 0 : job->req->len_bytes - job->issued_bytes;
	uint32_t len_bytes = (uint32_t)MIN(left_bytes, max_piece_bytes(ssd, op)), buffer = GNV_NONE;
	uint32_t word = 0, slot;

	if ((op == BLOCK_DISCARD && io->ndiscards == MAX_DISCARDS) || !gnv_slots_reserve(q, 1, 1))
		return false;
	if (op != BLOCK_DISCARD && len_bytes > GNV_SLOT_BLOCKS * BLOCK_BYTES) {
		buffer = gnv_buffer_take(q);
		if (buffer == GNV_NONE) {
			gnv_slots_announce(q, 1);
			return false;
		}
	}
	slot = gnv_bit_index(gnv_slots_grab(q, &word, 1));
	slot += 32 * word;
	io->pieces[slot] = (struct nvme_piece){
		.job = job,
		.off_bytes = job->issued_bytes,
		.len_bytes = len_bytes,
		.buffer = buffer,
	};
	io->npieces++;
	io->ndiscards += op == BLOCK_DISCARD;
	job->nrefs++;
	job->issued_bytes += len_bytes;
	piece_prepare(ssd, &io->pieces[slot], slot);
	piece_send(io, &io->pieces[slot]);
	if (len_bytes == left_bytes)
		job_end_cutting(line_for(io, op), 0);
	return true;
}

/* A flush succeeds on an SSD that has forgotten its cache, so the driver keeps count itself.
 * Returns the result of a piece that the SSD says went well. */
static int account_for_cache(struct nvme_io *io, const struct nvme_piece *piece)
{
	enum block_op op = piece->job->req->op;

	io->nwrites += op == BLOCK_WRITE;
	if (op != BLOCK_FLUSH)
		return 0;
	io->nflushed = MAX(io->nflushed, piece->nwrites_before);
	return io->writes_lost ? -EIO : 0;
}

/* The command has completed, or the controller has been stopped. */
static void piece_end(struct ssd *ssd, uint32_t slot, int result)
{
	struct nvme_piece *piece = &ssd->io.pieces[slot];
	const struct block_req *req = piece->job->req;
	struct gnv_queue *q = &ssd->io.ring.q;

	if (!result)
		result = account_for_cache(&ssd->io, piece);
	if (!result && req->op == BLOCK_READ)
		memcpy((char *)req->buf + piece->off_bytes, gnv_staging(q, slot, piece->buffer).ptr,
		       piece->len_bytes);
	if (piece->buffer != GNV_NONE)
		gnv_buffer_put(q, piece->buffer);
	gnv_slot_free(q, slot);
	gnv_slots_announce(q, 1);
	ssd->io.npieces--;
	ssd->io.ndiscards -= req->op == BLOCK_DISCARD;
	ssd->status.commands++;
	ssd->status.errors += result != 0;
	job_put(piece->job, result);
	piece->job = NULL;
}

static void start_line(struct ssd *ssd, struct nvme_line *line)
{
	struct nvme_job *job;

	while ((job = job_next(&ssd->io, line))) {
		if (job->result || ssd->status.lost)
			job_end_cutting(line, -ENODEV);
		else if (!ssd->io.running || !piece_start(ssd, job))
			break;
	}
}

static void start_waiting(struct ssd *ssd)
{
	struct nvme_io *io = &ssd->io;

	start_line(ssd, &io->discards); /* first, or the others could keep every slot for ever */
	start_line(ssd, &io->others);
	if (io->asleep && io->npieces) {
		io->asleep = false;
		eventfd_write(io->wake_fd, 1);
	}
}

static int errno_from_status(uint32_t status)
{
	switch (status & GNV_STATUS_MASK) {
	case NVME_SC_SUCCESS:
		return 0;
	case NVME_SC_NS_WRITE_PROTECTED:
		return -EROFS;
	case NVME_SC_CAP_EXCEEDED:
		return -ENOSPC;
	default:
		return -EIO;
	}
}

static void piece_advance(struct ssd *ssd, uint32_t slot)
{
	struct nvme_piece *piece = &ssd->io.pieces[slot];
	uint32_t status = gnv_slot_status(&ssd->io.ring.q, slot);
	uint64_t delay_ns;

	if (!status)
		return;
	if (!piece->resend_ns) {
		if (!nvme_should_retry(ssd, status, &piece->retries, &delay_ns)) {
			piece_end(ssd, slot, errno_from_status(status));
			return;
		}
		piece->resend_ns = now_ns() + delay_ns;
	}
	if (now_ns() >= piece->resend_ns)
		piece_send(&ssd->io, piece);
}

void nvme_io_advance(struct ssd *ssd)
{
	struct nvme_io *io = &ssd->io;

	if (!io->running)
		return;
	nvme_ring_reap(&io->ring);
	for (uint32_t slot = 0; slot < NVME_RING_DEPTH; slot++)
		if (io->pieces[slot].job)
			piece_advance(ssd, slot);
	start_waiting(ssd);
}

bool nvme_io_is_overdue(const struct ssd *ssd)
{
	uint64_t now = now_ns();

	for (uint32_t slot = 0; slot < NVME_RING_DEPTH; slot++) {
		const struct nvme_piece *piece = &ssd->io.pieces[slot];

		if (piece->job && !piece->resend_ns && now - piece->sent_ns > ssd->bus->timeout_ns)
			return true;
	}
	return false;
}

void nvme_io_resume(struct ssd *ssd, bool stalled, bool crashed)
{
	struct nvme_io *io = &ssd->io;

	io->writes_lost |= crashed && io->nflushed != io->nwrites;
	io->ncrashes += crashed;
	io->running = !ssd->status.lost;
	for (uint32_t slot = 0; slot < NVME_RING_DEPTH; slot++) {
		struct nvme_piece *piece = &io->pieces[slot];

		if (!piece->job)
			continue;
		piece->nstalls += stalled && !piece->resend_ns;
		if (!io->running)
			piece_end(ssd, slot, -ENODEV);
		else if (piece->nstalls == MAX_STALLS)
			piece_end(ssd, slot, -ETIMEDOUT);
		else
			piece_send(io, piece);
	}
	start_waiting(ssd);
}

/* Returns 1 if the request needs the controller, and otherwise its result. */
static int screen(const struct ssd *ssd, const struct block_req *req)
{
	if (ssd->status.lost)
		return -ENODEV;
	if (req->op == BLOCK_FLUSH)
		return ssd->id.has_write_cache;
	if ((req->off_bytes | req->len_bytes) % BLOCK_BYTES)
		return -EINVAL;
	if (req->off_bytes > ssd->id.size_bytes ||
	    req->len_bytes > ssd->id.size_bytes - req->off_bytes)
		return req->op == BLOCK_READ ? -ENODATA : -ENOSPC;
	return req->len_bytes && (req->op != BLOCK_DISCARD || ssd->id.has_deallocate);
}

void nvme_io_submit(struct block_dev *dev, struct block_req *req)
{
	struct ssd *ssd = ssd_from_block(dev);
	struct nvme_line *line = line_for(&ssd->io, req->op);
	int result;

	pthread_mutex_lock(&ssd->lock);
	result = screen(ssd, req);
	if (result > 0) {
		req->next = NULL;
		*(line->first ? &line->last->next : &line->first) = req;
		line->last = req;
		start_waiting(ssd);
	} else {
		block_complete(req, result);
	}
	pthread_mutex_unlock(&ssd->lock);
}

uint64_t ssd_count_crashes(struct ssd *ssd)
{
	uint64_t ncrashes;

	pthread_mutex_lock(&ssd->lock);
	ncrashes = ssd->io.ncrashes;
	pthread_mutex_unlock(&ssd->lock);
	return ncrashes;
}

bool ssd_adopt_writes(struct ssd *ssd, uint64_t ncrashes)
{
	bool kept;

	pthread_mutex_lock(&ssd->lock);
	kept = ssd->io.ncrashes == ncrashes;
	ssd->io.nwrites += kept;
	pthread_mutex_unlock(&ssd->lock);
	return kept;
}
