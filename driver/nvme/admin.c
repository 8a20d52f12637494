/* Admin commands. */
#include <errno.h>
#include <nvme/types.h>
#include <string.h>

#include "common/util.h"
#include "driver/nvme/ctrl.h"

#define QUEUE_CONTIGUOUS 1U /* always so in IOVA space, which satisfies CAP.CQR */
#define CQ_INTERRUPTS 2U
#define POISON 0xa5

static int run(struct ssd *ssd, struct gnv_sqe sqe)
{
	return nvme_ring_run(ssd, &ssd->admin, &sqe);
}

int nvme_explain(const struct ssd *ssd, int result, const char *what, struct diag *diag)
{
	const char *why = "it reported a fatal status; see its SMART log, or replace it";

	if (result == NVME_SC_NS_NOT_READY)
		return diag_set(diag, -EIO,
				"%s: its namespace is not ready; if the SSD is being formatted, or "
				"recovering from a power cut, try again later",
				ssd->name);
	if (result > 0)
		return diag_set(diag, -EIO, "%s: the SSD refused to %s (NVMe status 0x%03x)",
				ssd->name, what, (unsigned)result);
	if (result == -ENODEV)
		why = "its registers read as all ones, so it was pulled or has no power";
	else if (result == -ETIMEDOUT)
		why = "it did not answer in time; look in dmesg for IOMMU faults";
	else if (result == -EFAULT)
		why = "it reported success, but its DMA did not arrive; look in dmesg for IOMMU "
		      "faults";
	return diag_set(diag, result == -EFAULT ? -EIO : result, "%s: the SSD failed to %s: %s",
			ssd->name, what, why);
}

int nvme_admin_create_pair(struct ssd *ssd, uint16_t qid, uint32_t depth, uint64_t sq_iova,
			   uint64_t cq_iova)
{
	bool interrupts = qid == NVME_OWN_QID && ssd->bus->irq_fd >= 0;
	struct gnv_sqe sqe = {
		.opcode = nvme_admin_create_cq,
		.prp1 = cq_iova,
		.cdw10 = (depth - 1) << 16 | qid,
		.cdw11 = QUEUE_CONTIGUOUS | (interrupts ? CQ_INTERRUPTS : 0),
	};
	int result = run(ssd, sqe);

	if (result)
		return result;
	sqe.opcode = nvme_admin_create_sq;
	sqe.prp1 = sq_iova;
	sqe.cdw11 = (uint32_t)qid << 16 | QUEUE_CONTIGUOUS;
	result = run(ssd, sqe);
	if (result > 0 &&
	    run(ssd, (struct gnv_sqe){ .opcode = nvme_admin_delete_cq, .cdw10 = qid }))
		return -EIO; /* it keeps half a pair, which only a reset clears */
	return result;
}

/* By the time an SQ's deletion completes, so has each of its commands, with a CQE or without. */
int nvme_admin_delete_pair(struct ssd *ssd, uint16_t qid)
{
	int result = run(ssd, (struct gnv_sqe){ .opcode = nvme_admin_delete_sq, .cdw10 = qid });

	return result ? result
		      : run(ssd, (struct gnv_sqe){ .opcode = nvme_admin_delete_cq, .cdw10 = qid });
}

int nvme_admin_ask_for_queues(struct ssd *ssd, uint32_t *ngranted)
{
	const struct gnv_queue *q = &ssd->admin.q;
	struct gnv_sqe sqe = {
		.opcode = nvme_admin_set_features,
		.cdw10 = NVME_FEAT_FID_NUM_QUEUES,
		.cdw11 = (NVME_MAX_IO_QUEUES - 1) << 16 | (NVME_MAX_IO_QUEUES - 1),
	};
	int result = run(ssd, sqe);
	uint32_t counts; /* of CQs and of SQs, each less one */

	if (result)
		return result;
	counts = q->cq[(q->head - 1) & (q->depth - 1)].result;
	*ngranted = MIN(MIN(counts >> 16, counts & 0xffff) + 1, NVME_MAX_IO_QUEUES);
	return 0;
}

int nvme_admin_enable_retry_delays(struct ssd *ssd)
{
	struct gnv_dma page = gnv_staging(&ssd->admin.q, 0, GNV_NONE);

	*(struct nvme_feat_host_behavior *)page.ptr =
		(struct nvme_feat_host_behavior){ .acre = NVME_ENABLE_ACRE };
	return run(ssd, (struct gnv_sqe){ .opcode = nvme_admin_set_features,
					  .prp1 = page.iova,
					  .cdw10 = NVME_FEAT_FID_HOST_BEHAVIOR });
}

int nvme_admin_fetch(struct ssd *ssd, struct gnv_sqe *sqe, uint32_t len_bytes, const void **data)
{
	struct gnv_dma page = gnv_staging(&ssd->admin.q, 0, GNV_NONE);
	int result;

	memset(page.ptr, POISON, len_bytes);
	sqe->prp1 = page.iova;
	result = run(ssd, *sqe);
	*data = page.ptr;
	if (!result && page.ptr[0] == POISON && !memcmp(page.ptr, page.ptr + 1, len_bytes - 1))
		return -EFAULT;
	return result;
}
