/* What the NVMe driver needs of the machine: registers, an interrupt, and an IOMMU. */
#ifndef DRIVER_NVME_BUS_H
#define DRIVER_NVME_BUS_H

#include "driver/nvme/ssd.h"

#define NVME_DOORBELLS_OFF_BYTES 4096U /* in the BAR */

struct nvme_bus;

/* One address space, which all of the process's controllers share. */
struct nvme_iommu {
	/* Narrows [*start, *end) to its longest stretch that every controller can use. */
	void (*narrow)(uint64_t *start, uint64_t *end);
	int (*map)(void *addr, uint64_t len_bytes, uint64_t iova);
	void (*unmap)(uint64_t iova, uint64_t len_bytes);
};

struct nvme_bus_ops {
	/* A device that is gone reads as all ones, and ignores writes. */
	uint32_t (*read)(struct nvme_bus *bus, uint32_t reg);
	void (*write)(struct nvme_bus *bus, uint32_t reg, uint32_t value);
	/* Lets the device do DMA, or stops it. Its BAR stays decoded either way. */
	int (*set_master)(struct nvme_bus *bus, bool on);
	/* Resets the PCI function, for a controller that ignores CC.EN. */
	int (*reset)(struct nvme_bus *bus);
	/* `out` arrives with a range of the BAR in whole pages. Makes that a range of out->fd. */
	int (*share)(struct nvme_bus *bus, struct ssd_doorbells *out, struct diag *diag);
	void (*close)(struct nvme_bus *bus);
};

/* Two open descriptions of a file that stands for the controller. */
struct nvme_lock {
	int owner_fd;  /* locked as an image file is; -1 where the bus has no such file */
	int client_fd; /* ssd_lock_fd() */
};

/* Constant while open. An implementation embeds it. */
struct nvme_bus {
	const struct nvme_bus_ops *ops;
	const struct nvme_iommu *iommu;
	char *bar; /* for the doorbells; a store never faults */
	uint64_t bar_bytes;
	int irq_fd; /* a non-blocking eventfd for vector 0, or -1 if there are no interrupts */
	uint64_t timeout_ns; /* how long commands may go without progress */
	struct nvme_lock lock;
};

/* Opens and locks the controller at `address`, as sysfs spells it, through VFIO. It does no DMA
 * until set_master(). */
int nvme_bus_open(const char *address, struct nvme_bus **out, struct diag *diag);

/* Opens `path` twice and locks it. -EBUSY tells a present owner from a past one's clients. */
int nvme_lock_take(struct nvme_lock *lock, const char *path, const char *address,
		   struct diag *diag);
void nvme_lock_drop(struct nvme_lock *lock);

#endif
