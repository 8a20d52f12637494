/* block_open() for an NVMe controller that is bound to vfio-pci. */
#ifndef DRIVER_NVME_OPEN_H
#define DRIVER_NVME_OPEN_H

#include "driver/block/block.h"
#include "driver/nvme/pci.h"

/* `name` is the address as the user typed it. Even a reader locks out everyone else. The device
 * has a thread and pinned memory, so it does not survive fork(). */
int nvme_open(const char *name, const struct pci_address *address, unsigned flags,
	      struct block_dev **out, struct diag *diag);

#endif
