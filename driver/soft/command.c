/* Turns a checked command into block requests, and their results into a status. */
#include "driver/soft/command.h"

#include <errno.h>
#include <nvme/types.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"

#define MEDIA_STATUS(code) (NVME_SCT_MEDIA << 8 | (code))

/* For memory that is scattered, or too ill-aligned for the device, and for data to be converted. */
struct soft_bounce {
	uint8_t *data;
	uint64_t nblocks;
	unsigned nspans;
	struct prp_span spans[];
};

static void part_done(struct block_req *req)
{
	struct soft_engine *engine = req->ctx;

	engine->device_bytes -= req->len_bytes;
	STAILQ_INSERT_TAIL(&engine->ended, container_of(req, struct soft_part, req), link);
}

static uint16_t check_command(const struct soft_engine *engine, const struct gnv_sqe *sqe,
			      struct soft_run *all, struct soft_namespace **ns)
{
	uint64_t ns_blocks;

	if (sqe->opcode != GNV_OP_READ && sqe->opcode != GNV_OP_WRITE)
		return NVME_SC_INVALID_OPCODE;
	*ns = sqe->nsid <= SOFT_MAX_NSID ? engine->namespaces[sqe->nsid] : NULL;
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

static struct soft_bounce *bounce_create(struct arena *arena, const struct prp_span *spans,
					 unsigned nspans, uint64_t nblocks)
{
	struct soft_bounce *bounce = malloc(sizeof(*bounce) + nspans * sizeof(*spans));

	if (!bounce)
		return NULL;
	bounce->data = arena ? arena_take(arena, nblocks)
			     : aligned_alloc(BLOCK_BYTES, nblocks * BLOCK_BYTES);
	if (!bounce->data) {
		free(bounce);
		return NULL;
	}
	bounce->nblocks = nblocks;
	bounce->nspans = nspans;
	memcpy(bounce->spans, spans, nspans * sizeof(*spans));
	return bounce;
}

/* Finds the memory that the devices are to use, or sets the command's status and returns NULL. */
static uint8_t *take_memory(struct soft_engine *engine, struct soft_command *command,
			    const struct gnv_sqe *sqe, uint64_t nblocks, uint32_t align)
{
	struct prp_span spans[PRP_MAX_SPANS(SOFT_MAX_BLOCKS * BLOCK_BYTES)];
	bool converts = command->ns->convert;
	unsigned nspans;

	command->status = prp_walk(&engine->iommu, sqe, nblocks * BLOCK_BYTES, spans, &nspans);
	if (command->status)
		return NULL;
	if (nspans == 1 && (converts || spans->iova % align == 0))
		command->region = soft_iommu_find(&engine->iommu, spans->iova, spans->len_bytes);
	if (!command->region || converts) {
		command->bounce =
			bounce_create(converts ? &engine->arena : NULL, spans, nspans, nblocks);
		if (!command->bounce) {
			command->status = NVME_SC_INTERNAL;
			return NULL;
		}
		engine->load += nblocks;
		command->data = command->bounce->data;
	}
	if (command->region) {
		command->region->ncommands++;
		command->data = soft_region_ptr(command->region, spans->iova);
	} else if (command->ns->for_writes) {
		command->status = prp_gather(&engine->iommu, spans, nspans, command->data);
	}
	return command->bounce ? command->bounce->data : command->data;
}

/* The submitter's side of what a device has at `data`. */
static uint8_t *submitter_data(const struct soft_command *command, uint8_t *data)
{
	return command->bounce ? command->data + (data - command->bounce->data) : data;
}

static int prepare_write(const struct soft_command *command, const struct soft_run *run,
			 uint8_t *data)
{
	struct soft_namespace *ns = command->ns;

	if (ns->convert)
		return ns->convert(ns, run, data, submitter_data(command, data));
	return ns->seal ? ns->seal(ns, run, data) : 0;
}

static void start_part(struct soft_engine *engine, struct soft_command *command,
		       const struct soft_run *run, uint8_t *data)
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
	part->started_ns = engine->time_ns;
	part->req = (struct block_req){
		.dev = run->dev,
		.op = ns->for_writes ? BLOCK_WRITE : BLOCK_READ,
		.off_bytes = run->off_bytes,
		.len_bytes = run->nblocks * BLOCK_BYTES,
		.buf = data,
		.done = part_done,
		.ctx = engine,
	};
	command->nparts++;
	engine->load++;
	engine->device_bytes += part->req.len_bytes;
	if (ns->prefetch)
		ns->prefetch(ns, run, engine->io);
	block_queue_add(engine->io, &part->req);
}

static void end_command(struct soft_engine *engine, struct soft_command *command)
{
	struct soft_bounce *bounce = command->bounce;

	command->ns->ncommands--;
	if (command->region)
		command->region->ncommands--;
	if (!bounce)
		return;
	if (!command->region && !command->status && !command->ns->for_writes)
		command->status =
			prp_scatter(&engine->iommu, bounce->spans, bounce->nspans, bounce->data);
	engine->load -= bounce->nblocks;
	arena_give(&engine->arena, bounce->data, bounce->nblocks);
	free(bounce);
}

bool soft_command_start(struct soft_engine *engine, struct soft_command *command,
			const struct gnv_sqe *sqe)
{
	struct soft_run all = { 0 }, runs[SOFT_MAX_BLOCKS];
	unsigned nruns;
	uint32_t align;
	uint8_t *data;

	command->cid = sqe->cid;
	command->nparts = 0;
	command->region = NULL;
	command->bounce = NULL;
	command->status = check_command(engine, sqe, &all, &command->ns);
	if (command->status)
		return true;
	command->nblocks = (unsigned)all.nblocks;
	nruns = locate_all(command->ns, all, runs, &align);
	data = take_memory(engine, command, sqe, all.nblocks, align);
	if (!data)
		return true;
	command->ns->ncommands++;
	for (unsigned i = 0; i < nruns && !command->status;
	     data += runs[i++].nblocks * BLOCK_BYTES) {
		if (runs[i].dev)
			start_part(engine, command, &runs[i], data);
		else
			memset(submitter_data(command, data), 0, runs[i].nblocks * BLOCK_BYTES);
	}
	if (command->nparts)
		return false;
	end_command(engine, command);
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
	return NVME_SC_SUCCESS;
}

static void count_part(const struct soft_engine *engine, const struct soft_part *part, bool failed)
{
	struct gnv_counters *counters = part->run.counters;
	uint64_t len_bytes = failed ? 0 : part->req.len_bytes;

	if (!counters)
		return;
	counters_add(counters, GNV_COMMANDS, 1);
	counters_add(counters, GNV_ERRORS, failed);
	counters_add(counters, part->command->bounce ? GNV_BYTES_STAGED : GNV_BYTES_IN_PLACE,
		     len_bytes);
	counters_add(counters, GNV_BYTES_WRITTEN, part->req.op == BLOCK_WRITE ? len_bytes : 0);
	__atomic_fetch_add(
		&counters->latency[gnv_latency_bucket(engine->time_ns - part->started_ns)], 1,
		__ATOMIC_RELAXED);
}

unsigned soft_engine_poll(struct soft_engine *engine, bool wait)
{
	unsigned count = block_queue_poll(engine->io, wait);

	if (count) {
		STAILQ_CONCAT(&engine->waiting, &engine->ended);
		STAILQ_CONCAT(&engine->ended, &engine->waiting);
	}
	return count;
}

static bool is_waiting(const struct soft_engine *engine, const struct soft_part *part)
{
	struct soft_namespace *ns = part->command->ns;

	return ns->is_waiting && ns->is_waiting(ns, &part->run, engine->io);
}

struct soft_command *soft_command_next_ended(struct soft_engine *engine)
{
	struct soft_part *part;

	while ((part = STAILQ_FIRST(&engine->ended))) {
		struct soft_command *command = part->command;
		uint16_t status;

		STAILQ_REMOVE_HEAD(&engine->ended, link);
		if (is_waiting(engine, part)) {
			STAILQ_INSERT_TAIL(&engine->waiting, part, link);
			continue;
		}
		if (part->req.result == -EIO && part->req.op == BLOCK_READ && command->ns->reread)
			command->ns->reread(&part->req);
		status = command->ns->for_writes ? write_status(command->ns, part)
						 : read_status(command->ns, part);
		count_part(engine, part, status);
		engine->load--;
		if (!command->status)
			command->status = status;
		if (part != &command->first)
			free(part);
		if (!--command->nparts) {
			end_command(engine, command);
			return command;
		}
	}
	return NULL;
}
