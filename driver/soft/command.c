/* Turns a checked command into block requests, and their results into a status. */
#include "driver/soft/command.h"

#include <errno.h>
#include <nvme/types.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"

#define MEDIA_STATUS(code) (NVME_SCT_MEDIA << 8 | (code))

static void part_done(struct block_req *req)
{
	struct soft_io *io = req->ctx;

	STAILQ_INSERT_TAIL(&io->ended, container_of(req, struct soft_part, req), link);
}

static uint16_t check_command(const struct soft_targets *targets, const struct gnv_sqe *sqe,
			      struct soft_run *all, struct soft_namespace **ns)
{
	uint64_t ns_blocks;

	if (sqe->opcode != GNV_OP_READ && sqe->opcode != GNV_OP_WRITE)
		return NVME_SC_INVALID_OPCODE;
	*ns = sqe->nsid <= SOFT_MAX_NSID ? targets->namespaces[sqe->nsid] : NULL;
	if (!*ns)
		return NVME_SC_INVALID_NS;
	if ((*ns)->for_writes != (sqe->opcode == GNV_OP_WRITE))
		return (*ns)->for_writes ? MEDIA_STATUS(NVME_SC_ACCESS_DENIED)
					 : NVME_SC_NS_WRITE_PROTECTED;
	all->block = (uint64_t)sqe->cdw11 << 32 | sqe->cdw10;
	all->nblocks = (sqe->cdw12 & 0xffff) + 1;
	if (sqe->flags || all->nblocks > SOFT_MAX_BLOCKS) /* flags: fused commands, SGLs */
		return NVME_SC_INVALID_FIELD;
	ns_blocks = div_round_up((*ns)->size_bytes, BLOCK_BYTES);
	if (all->block < (*ns)->first_block || all->block >= ns_blocks ||
	    all->nblocks > ns_blocks - all->block)
		return NVME_SC_LBA_RANGE;
	return NVME_SC_SUCCESS;
}

static void drop_copy(struct soft_command *command)
{
	free(command->spans);
	free(command->data);
}

/* Scattered pages hold no region, so they are looked up again for each copy, with the lock. */
static uint16_t take_memory(const struct soft_iommu *iommu, struct soft_command *command,
			    const struct gnv_sqe *sqe)
{
	struct prp_span spans[PRP_MAX_SPANS(SOFT_MAX_BLOCKS * BLOCK_BYTES)];
	size_t len_bytes = (size_t)command->nblocks * BLOCK_BYTES;
	uint16_t status = prp_walk(iommu, sqe, len_bytes, spans, &command->nspans);

	if (status)
		return status;
	command->region =
		command->nspans == 1 ? soft_iommu_find(iommu, spans->iova, len_bytes) : NULL;
	if (command->region) {
		command->region->ncommands++;
		command->data = soft_region_ptr(command->region, spans->iova);
		return NVME_SC_SUCCESS;
	}
	command->spans = malloc(command->nspans * sizeof(*spans));
	command->data = aligned_alloc(BLOCK_BYTES, len_bytes);
	if (!command->spans || !command->data)
		status = NVME_SC_INTERNAL;
	else if (command->ns->for_writes)
		status = prp_gather(iommu, spans, command->nspans, command->data);
	if (status)
		drop_copy(command);
	else
		memcpy(command->spans, spans, command->nspans * sizeof(*spans));
	return status;
}

bool soft_command_accept(const struct soft_targets *targets, struct soft_command *command,
			 const struct gnv_sqe *sqe)
{
	struct soft_run all = { 0 };

	command->cid = sqe->cid;
	command->status = check_command(targets, sqe, &all, &command->ns);
	if (command->status)
		return false;
	command->block = all.block;
	command->nblocks = (unsigned)all.nblocks;
	command->status = take_memory(&targets->iommu, command, sqe);
	if (command->status)
		return false;
	command->ns->ncommands++;
	return true;
}

void soft_command_retire(const struct soft_targets *targets, struct soft_command *command)
{
	command->ns->ncommands--;
	if (command->region) {
		command->region->ncommands--;
		return;
	}
	if (!command->status && !command->ns->for_writes)
		command->status = prp_scatter(&targets->iommu, command->spans, command->nspans,
					      command->data);
	drop_copy(command);
}

/* Returns the number of runs, and the alignment that their devices need. */
static unsigned locate_all(struct soft_namespace *ns, struct soft_run all, struct soft_run *runs,
			   uint32_t *align)
{
	struct soft_run *run = runs;

	for (*align = 1; all.nblocks; run++) {
		*run = all;
		ns->locate(ns, run);
		if (run->dev)
			*align = MAX(*align, run->dev->mem_align);
		all.block += run->nblocks;
		all.nblocks -= run->nblocks;
	}
	return (unsigned)(run - runs);
}

/* The submitter's side of what a device has at `data`. */
static uint8_t *submitter_data(const struct soft_command *command, uint8_t *data)
{
	return command->bounce ? command->data + (data - command->bounce) : data;
}

static int prepare_write(const struct soft_command *command, const struct soft_run *run,
			 uint8_t *data)
{
	struct soft_namespace *ns = command->ns;

	if (ns->convert)
		return ns->convert(ns, run, data, submitter_data(command, data));
	if (command->bounce)
		memcpy(data, submitter_data(command, data), run->nblocks * BLOCK_BYTES);
	return ns->seal ? ns->seal(ns, run, data) : 0;
}

static void start_part(struct soft_io *io, struct soft_command *command, const struct soft_run *run,
		       uint8_t *data)
{
	struct soft_namespace *ns = command->ns;
	struct soft_part *part = NULL;

	if (!ns->for_writes || !prepare_write(command, run, data))
		part = command->nparts ? malloc(sizeof(*part)) : &command->first;
	if (!part) {
		command->status = NVME_SC_INTERNAL;
		return;
	}
	part->command = command;
	part->run = *run;
	part->started_ns = io->time_ns;
	part->req = (struct block_req){
		.dev = run->dev,
		.op = ns->for_writes ? BLOCK_WRITE : BLOCK_READ,
		.off_bytes = run->off_bytes,
		.len_bytes = run->nblocks * BLOCK_BYTES,
		.buf = data,
		.done = part_done,
		.ctx = io,
	};
	command->nparts++;
	if (ns->prefetch)
		ns->prefetch(ns, run, io->queue);
	block_queue_add(io->queue, &part->req);
}

static void end_command(struct soft_io *io, struct soft_command *command)
{
	if (command->bounce)
		arena_give(&io->arena, command->bounce, command->nblocks);
}

bool soft_command_start(struct soft_io *io, struct soft_command *command)
{
	struct soft_run all = { .block = command->block, .nblocks = command->nblocks };
	struct soft_run runs[SOFT_MAX_BLOCKS];
	uint8_t *data = command->data;
	uint32_t align;
	unsigned nruns = locate_all(command->ns, all, runs, &align);

	command->nparts = 0;
	command->bounce = NULL;
	if (command->ns->convert || (uintptr_t)data % align) {
		data = command->bounce = arena_take(&io->arena, command->nblocks);
		if (!data) {
			command->status = NVME_SC_INTERNAL;
			return true;
		}
	}
	for (unsigned i = 0; i < nruns && !command->status;
	     data += runs[i++].nblocks * BLOCK_BYTES) {
		if (runs[i].dev)
			start_part(io, command, &runs[i], data);
		else
			memset(submitter_data(command, data), 0, runs[i].nblocks * BLOCK_BYTES);
	}
	if (command->nparts)
		return false;
	end_command(io, command);
	return true;
}

static uint16_t write_status(struct soft_namespace *ns, const struct soft_part *part)
{
	int err = part->req.result;

	if (ns->wrote)
		ns->wrote(ns, &part->run, !err);
	if (err == -ENOSPC || err == -EDQUOT || err == -EFBIG)
		return NVME_SC_CAP_EXCEEDED;
	if (err == -EFAULT)
		return NVME_SC_DATA_XFER_ERROR;
	return err ? MEDIA_STATUS(NVME_SC_WRITE_FAULT) : NVME_SC_SUCCESS;
}

static uint16_t read_status(struct soft_namespace *ns, const struct soft_part *part)
{
	const struct block_req *req = &part->req;

	if (req->result == -ENODATA) {
		if (part->run.block * BLOCK_BYTES + req->moved_bytes < ns->size_bytes)
			return NVME_SC_LBA_RANGE; /* the file behind the namespace has shrunk */
		memset((char *)req->buf + req->moved_bytes, 0, req->len_bytes - req->moved_bytes);
	} else if (req->result) {
		return req->result == -EFAULT ? NVME_SC_DATA_XFER_ERROR
					      : MEDIA_STATUS(NVME_SC_READ_ERROR);
	}
	if (ns->convert)
		return ns->convert(ns, &part->run, submitter_data(part->command, req->buf),
				   req->buf)
			       ? MEDIA_STATUS(NVME_SC_GUARD_CHECK)
			       : NVME_SC_SUCCESS;
	if (ns->verify && ns->verify(ns, &part->run, req->buf)) {
		/* A misdirected write may have left another file's bytes there. */
		memset(req->buf, 0, req->len_bytes);
		return MEDIA_STATUS(NVME_SC_GUARD_CHECK);
	}
	if (part->command->bounce)
		memcpy(submitter_data(part->command, req->buf), req->buf, req->len_bytes);
	return NVME_SC_SUCCESS;
}

static void count_part(const struct soft_io *io, const struct soft_part *part, bool failed)
{
	struct gnv_counters *counters = part->run.counters;
	bool staged = part->command->bounce || !part->command->region;
	uint64_t len_bytes = failed ? 0 : part->req.len_bytes;

	if (!counters)
		return;
	counters_add(counters, GNV_COMMANDS, 1);
	counters_add(counters, GNV_ERRORS, failed);
	counters_add(counters, staged ? GNV_BYTES_STAGED : GNV_BYTES_IN_PLACE, len_bytes);
	counters_add(counters, GNV_BYTES_WRITTEN, part->req.op == BLOCK_WRITE ? len_bytes : 0);
	__atomic_fetch_add(&counters->latency[gnv_latency_bucket(io->time_ns - part->started_ns)],
			   1, __ATOMIC_RELAXED);
}

int soft_io_init(struct soft_io *io)
{
	*io = (struct soft_io){ 0 };
	STAILQ_INIT(&io->ended);
	STAILQ_INIT(&io->waiting);
	return block_queue_create(&io->queue);
}

void soft_io_destroy(struct soft_io *io)
{
	block_queue_destroy(io->queue);
	arena_destroy(&io->arena);
}

void soft_io_poll(struct soft_io *io, bool wait)
{
	if (block_queue_poll(io->queue, wait)) {
		STAILQ_CONCAT(&io->waiting, &io->ended);
		STAILQ_CONCAT(&io->ended, &io->waiting);
	}
}

static bool is_waiting(const struct soft_io *io, const struct soft_part *part)
{
	struct soft_namespace *ns = part->command->ns;

	return ns->is_waiting && ns->is_waiting(ns, &part->run, io->queue);
}

struct soft_command *soft_command_next_ended(struct soft_io *io)
{
	struct soft_part *part;

	while ((part = STAILQ_FIRST(&io->ended))) {
		struct soft_command *command = part->command;
		uint16_t status;

		STAILQ_REMOVE_HEAD(&io->ended, link);
		if (is_waiting(io, part)) {
			STAILQ_INSERT_TAIL(&io->waiting, part, link);
			continue;
		}
		if (part->req.result == -EIO && part->req.op == BLOCK_READ && command->ns->reread)
			command->ns->reread(&part->req);
		status = command->ns->for_writes ? write_status(command->ns, part)
						 : read_status(command->ns, part);
		count_part(io, part, status);
		if (!command->status)
			command->status = status;
		if (part != &command->first)
			free(part);
		if (!--command->nparts) {
			end_command(io, command);
			return command;
		}
	}
	return NULL;
}
