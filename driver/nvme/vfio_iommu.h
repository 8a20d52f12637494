/* The process's one VFIO container, and the IOMMU groups in it. */
#ifndef DRIVER_NVME_VFIO_IOMMU_H
#define DRIVER_NVME_VFIO_IOMMU_H

#include "driver/nvme/bus.h"

extern const struct nvme_iommu vfio_iommu;

/* Adds a group to the container, unless another of its devices already did, and returns its
 * descriptor. `address` is for messages. */
int vfio_group_get(int number, const char *address, struct diag *diag);
void vfio_group_put(int group_fd);

#endif
