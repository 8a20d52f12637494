/* The emulated SSD's admin commands. */
#include <stdio.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/ssd/emulator.h"

static uint16_t reply(struct emulator *ssd, const struct gnv_sqe *sqe, const void *data,
		      uint32_t len_bytes)
{
	struct prp_span spans[PRP_MAX_SPANS(GNV_PAGE_BYTES)];
	unsigned nspans;
	uint16_t status = prp_walk(&emulator_machine.iommu, sqe, len_bytes, spans, &nspans);

	if (status || (emulator_is_faulty(ssd, 0) && ssd->control->misdirect_dma))
		return status;
	return prp_scatter(&emulator_machine.iommu, spans, nspans, data);
}

static void describe_controller(const struct ssd_control *control, struct nvme_id_ctrl *ctrl)
{
	snprintf(ctrl->sn, sizeof(ctrl->sn), "%llu", (unsigned long long)control->serial);
	ctrl->mdts = (uint8_t)control->mdts;
	ctrl->crdt1 = (uint16_t)control->crdt1;
	ctrl->crdt2 = (uint16_t)control->crdt2;
	ctrl->crdt3 = (uint16_t)control->crdt3;
	ctrl->sqes = 0x66;
	ctrl->cqes = 0x44;
	ctrl->nn = (uint32_t)MAX(control->nsid, 1);
	ctrl->oncs = control->deallocate ? NVME_CTRL_ONCS_DSM : 0;
	ctrl->vwc = control->write_cache ? NVME_CTRL_VWC_PRESENT : 0;
}

/* The format in use is the last of 18, so its index needs both of FLBAS's fields. */
static void describe_namespace(struct emulator *ssd, struct nvme_id_ns *ns)
{
	const struct ssd_control *control = ssd->control;

	ssd->image_bytes = (uint64_t)lseek(ssd->image_fd, 0, SEEK_END); /* a test may grow it */
	ns->nsze = ns->ncap = ssd->image_bytes >> control->lba_shift;
	ns->nlbaf = 17;
	ns->flbas = 1 << 5 | 1;
	ns->lbaf[17].ds = (uint8_t)control->lba_shift;
	ns->lbaf[17].ms = (uint16_t)control->metadata_bytes;
	ns->dps = (uint8_t)control->protection;
	ns->nmic = (uint8_t)control->shared_namespace;
	ns->nsattr = (uint8_t)control->write_protected;
}

static uint16_t identify(struct emulator *ssd, const struct gnv_sqe *sqe)
{
	union {
		struct nvme_ns_list list;
		struct nvme_id_ctrl ctrl;
		struct nvme_id_ctrl_nvm limits;
		struct nvme_id_ns ns;
	} data = { 0 };

	if (sqe->cdw10 == NVME_IDENTIFY_CNS_CTRL)
		describe_controller(ssd->control, &data.ctrl);
	else if (sqe->cdw10 == NVME_IDENTIFY_CNS_NS_ACTIVE_LIST)
		data.list.ns[0] = (uint32_t)ssd->control->nsid;
	else if (sqe->cdw10 == NVME_IDENTIFY_CNS_CSI_CTRL)
		data.limits = (struct nvme_id_ctrl_nvm){ .dmrsl = (uint32_t)ssd->control->dmrsl,
							 .dmsl = ssd->control->dmsl };
	else if (sqe->cdw10 != NVME_IDENTIFY_CNS_NS)
		return NVME_SC_INVALID_FIELD;
	else if (sqe->nsid == ssd->control->nsid)
		describe_namespace(ssd, &data.ns);
	else
		return NVME_SC_INVALID_NS;
	return reply(ssd, sqe, &data, sizeof(data));
}

static uint16_t get_log_page(struct emulator *ssd, const struct gnv_sqe *sqe)
{
	struct nvme_smart_log log = { .critical_warning = (uint8_t)ssd->control->critical_warning,
				      .temperature = { 310 % 256, 310 / 256 },
				      .avail_spare = 97,
				      .percent_used = 4,
				      .media_errors = { 1, 2 } };

	if (sqe->cdw10 != ((sizeof(log) / 4 - 1) << 16 | NVME_LOG_LID_SMART) ||
	    sqe->nsid != NVME_NSID_ALL)
		return NVME_SC_INVALID_FIELD;
	ssd->control->smart_reads++;
	return reply(ssd, sqe, &log, sizeof(log));
}

static uint16_t create(struct emulator *ssd, const struct gnv_sqe *sqe)
{
	bool is_cq = sqe->opcode == nvme_admin_create_cq;
	uint16_t id = (uint16_t)sqe->cdw10, cq_id = (uint16_t)(sqe->cdw11 >> 16);
	uint32_t depth = (sqe->cdw10 >> 16) + 1;

	if (!id || id > ssd->nqueues || (is_cq ? ssd->cqs[id].ring.depth : ssd->sqs[id].ring.depth))
		return STATUS_SPECIFIC(NVME_SC_QID_INVALID);
	if (depth < 2 || depth > ssd->control->depth_limit)
		return STATUS_SPECIFIC(NVME_SC_QUEUE_SIZE);
	if (!(sqe->cdw11 & 1)) /* a ring in pieces is not emulated, whatever CQR says */
		return NVME_SC_INVALID_FIELD;
	if (sqe->prp1 % GNV_PAGE_BYTES)
		return NVME_SC_PRP_INVALID_OFFSET;
	if (is_cq)
		emulator_add_cq(ssd, id, sqe->prp1, depth, sqe->cdw11 & 2);
	else if (cq_id && cq_id <= ssd->nqueues && ssd->cqs[cq_id].ring.depth)
		emulator_add_sq(ssd, id, sqe->prp1, depth, cq_id);
	else
		return STATUS_SPECIFIC(NVME_SC_CQ_INVALID);
	return NVME_SC_SUCCESS;
}

static uint16_t delete_sq(struct emulator *ssd, uint16_t id)
{
	if (!id || id > ssd->nqueues || !ssd->sqs[id].ring.depth)
		return STATUS_SPECIFIC(NVME_SC_QID_INVALID);
	emulator_remove_sq(ssd, id);
	return NVME_SC_SUCCESS;
}

static uint16_t delete_cq(struct emulator *ssd, uint16_t id)
{
	if (!id || id > ssd->nqueues || !ssd->cqs[id].ring.depth)
		return STATUS_SPECIFIC(NVME_SC_QID_INVALID);
	for (uint32_t i = 1; i <= ssd->nqueues; i++)
		if (ssd->sqs[i].ring.depth && ssd->sqs[i].cq_id == id)
			return STATUS_SPECIFIC(NVME_SC_INVALID_QUEUE);
	ssd->cqs[id].ring.depth = 0;
	return NVME_SC_SUCCESS;
}

static uint16_t set_features(struct emulator *ssd, struct emulator_command *command)
{
	const struct nvme_feat_host_behavior *behavior;

	if (command->sqe.cdw10 == NVME_FEAT_FID_NUM_QUEUES) {
		command->result = (ssd->nqueues - 1) << 16 | (ssd->nqueues - 1);
		return NVME_SC_SUCCESS;
	}
	if (command->sqe.cdw10 != NVME_FEAT_FID_HOST_BEHAVIOR || !ssd->control->crdt1)
		return NVME_SC_INVALID_FIELD;
	behavior =
		soft_iommu_translate(&emulator_machine.iommu, command->sqe.prp1, sizeof(*behavior));
	if (!behavior)
		return NVME_SC_DATA_XFER_ERROR;
	if (behavior->acre > NVME_ENABLE_ACRE)
		return NVME_SC_INVALID_FIELD;
	ssd->control->acre = behavior->acre;
	return NVME_SC_SUCCESS;
}

uint16_t emulator_run_admin(struct emulator *ssd, struct emulator_command *command)
{
	const struct gnv_sqe *sqe = &command->sqe;

	if (sqe->opcode == ssd->control->refused_admin_opcode)
		return NVME_SC_INTERNAL;
	switch (sqe->opcode) {
	case nvme_admin_identify:
		return identify(ssd, sqe);
	case nvme_admin_get_log_page:
		return get_log_page(ssd, sqe);
	case nvme_admin_set_features:
		return set_features(ssd, command);
	case nvme_admin_create_cq:
	case nvme_admin_create_sq:
		return create(ssd, sqe);
	case nvme_admin_delete_sq:
		return delete_sq(ssd, (uint16_t)sqe->cdw10);
	case nvme_admin_delete_cq:
		return delete_cq(ssd, (uint16_t)sqe->cdw10);
	default:
		return NVME_SC_INVALID_OPCODE;
	}
}
