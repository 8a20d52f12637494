/* Reads a command's PRP entries as a controller does. */
#ifndef DRIVER_SOFT_PRP_H
#define DRIVER_SOFT_PRP_H

#include "driver/soft/iommu.h"
#include "gpunvme/nvme.h"

struct prp_span {
	uint64_t iova;
	uint64_t len_bytes;
};

/* Enough spans for any transfer of that length. */
#define PRP_MAX_SPANS(len_bytes) ((len_bytes) / GNV_PAGE_BYTES + 2)

/* Lists the memory that a transfer names, with adjacent pages joined. Each list entry is read
 * once, so the submitter may scribble on it meanwhile. Returns an NVMe status. */
uint16_t prp_walk(const struct soft_iommu *iommu, const struct gnv_sqe *sqe, uint64_t len_bytes,
		  struct prp_span *spans, unsigned *nspans);

/* Copy from the spans to `data`, and from `data` to the spans. Both return an NVMe status. */
uint16_t prp_gather(const struct soft_iommu *iommu, const struct prp_span *spans, unsigned nspans,
		    void *data);
uint16_t prp_scatter(const struct soft_iommu *iommu, const struct prp_span *spans, unsigned nspans,
		     const void *data);

#endif
