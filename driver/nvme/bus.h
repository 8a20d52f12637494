/* What the NVMe driver needs of the machine: registers, an interrupt, and an IOMMU. */
#ifndef DRIVER_NVME_BUS_H
#define DRIVER_NVME_BUS_H

#include "driver/nvme/pci.h"
#include "driver/nvme/ssd.h"

#define NVME_DOORBELLS_OFF_BYTES 4096U /* in the BAR */

struct nvme_bus;

/* One address space, which all of the process's controllers share. */
struct nvme_iommu {
	/* Calls `avoid` for each range that some controller's DMA could not reach memory at. */
	void (*list_unusable)(pci_range_visitor *avoid);
	int (*map)(void *addr, uint64_t len_bytes, uint64_t iova);
	void (*unmap)(uint64_t iova, uint64_t len_bytes);
};

struct nvme_bus_ops {
	/* A device that is gone reads as all ones, and ignores writes. */
	uint32_t (*read)(struct nvme_bus *bus, uint32_t reg);
	void (*write)(struct nvme_bus *bus, uint32_t reg, uint32_t value);
	/* Lets the device do DMA, or stops it. Its BAR stays decoded either way. */
	int (*set_master)(struct nvme_bus *bus, bool on);
	/* Resets the PCI function, for a controller that ignores CC.EN. Like close(), this
	 * turns the BAR off, and a client's store to it could then bring the machine down. */
	int (*reset)(struct nvme_bus *bus);
	/* `out` arrives with a range of the BAR in whole pages. Makes that a range of out->fd. */
	int (*share)(struct nvme_bus *bus, struct ssd_doorbells *out, struct diag *diag);
	/* The lock files of all the machine's controllers. Call globfree(). */
	glob_t (*list_locks)(void);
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
	int irq_fd;      /* a non-blocking eventfd for vector 0, or -1 if there are no interrupts */
	int request_fd;  /* the same, or -1, for when the kernel wants the device back */
	int error_fd;    /* and for an uncorrectable PCIe error */
	uint32_t pci_id; /* the vendor's ID, above the device's */
	node_set nodes;
	uint64_t timeout_ns; /* how long commands may go without progress */
	uint64_t checkup_ns; /* between two looks at the SSD's health */
	struct nvme_lock lock;
};

/* Opens and locks the controller at `address`, as sysfs spells it, through VFIO. It does no DMA
 * until set_master(). */
int nvme_bus_open(const char *address, struct nvme_bus **out, struct diag *diag);

/* Opens `path` twice and locks it. -EBUSY tells a present owner from a past one's clients. */
int nvme_lock_take(struct nvme_lock *lock, const char *path, const char *address,
		   struct diag *diag);
/* Whether a copy of client_fd is open in a client, or on its way to one. */
bool nvme_lock_has_clients(const struct nvme_lock *lock);
/* Returns once none is. Only nvme_lock_drop() may follow. */
void nvme_lock_await_clients(struct nvme_lock *lock);
/* Marks the bus's lock with `key`. Returns -EBUSY, and its path, if another controller's lock has
 * that mark. */
int nvme_lock_mark(struct nvme_bus *bus, uint32_t key, struct diag *other);
void nvme_lock_drop(struct nvme_lock *lock);

#endif
