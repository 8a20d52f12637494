/* The I/O virtual addresses that the process's controllers share. */
#ifndef DRIVER_NVME_IOVA_H
#define DRIVER_NVME_IOVA_H

#include "driver/nvme/ssd.h"

/* Zeroed memory of the driver's own, mapped for DMA. */
struct nvme_dma {
	char *addr;
	uint64_t iova;
	uint64_t len_bytes;
};

/* Learns which addresses to keep clear of. Each controller that is opened may add some. */
void nvme_dma_survey(const struct ssd *ssd);

int nvme_dma_alloc(const struct ssd *ssd, uint64_t len_bytes, struct nvme_dma *out,
		   struct diag *diag);

/* Does nothing to one that is all zeros. */
void nvme_dma_free(struct ssd *ssd, struct nvme_dma *dma);

/* Fills in what ssd_map() has mapped. */
void nvme_dma_count(struct ssd_status *status);

#endif
