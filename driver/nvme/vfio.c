/* The bus, through VFIO. */
#include <errno.h>
#include <fcntl.h>
#include <linux/pci_regs.h>
#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"
#include "driver/nvme/pci.h"
#include "driver/nvme/vfio_iommu.h"

#define COMMAND_TIMEOUT_NS (30 * NS_PER_S)
#define CHECKUP_NS (60 * NS_PER_S)

struct vfio_bus {
	struct nvme_bus bus;
	char address[sizeof(struct pci_address)];
	int group_fd;
	int device_fd;
	uint64_t bar_off_bytes; /* in device_fd, as is the next */
	uint64_t config_off_bytes;
};

static struct vfio_bus *vfio_of(struct nvme_bus *bus)
{
	return container_of(bus, struct vfio_bus, bus);
}

/* Registers are rare enough for a system call, which fails where a load would raise SIGBUS. */
static uint32_t vfio_read(struct nvme_bus *bus, uint32_t reg)
{
	struct vfio_bus *vfio = vfio_of(bus);
	uint32_t value;

	if (pread(vfio->device_fd, &value, sizeof(value), (off_t)(vfio->bar_off_bytes + reg)) < 0)
		return UINT32_MAX;
	return value;
}

static void vfio_write(struct nvme_bus *bus, uint32_t reg, uint32_t value)
{
	struct vfio_bus *vfio = vfio_of(bus);

	/* A lost write shows in the status register, which the driver reads next. */
	(void)!pwrite(vfio->device_fd, &value, sizeof(value), (off_t)(vfio->bar_off_bytes + reg));
}

/* Memory decoding stays on: without it, VFIO answers a doorbell store with SIGBUS. */
static int vfio_set_master(struct nvme_bus *bus, bool on)
{
	struct vfio_bus *vfio = vfio_of(bus);
	off_t off = (off_t)(vfio->config_off_bytes + PCI_COMMAND);
	uint16_t command;

	if (pread(vfio->device_fd, &command, sizeof(command), off) < 0)
		return -errno;
	command &= ~PCI_COMMAND_MASTER;
	command |= PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE | (on ? PCI_COMMAND_MASTER : 0);
	/* The read's completion can't pass the device's earlier writes, so it flushes them. */
	if (pwrite(vfio->device_fd, &command, sizeof(command), off) < 0 ||
	    pread(vfio->device_fd, &command, sizeof(command), off) < 0)
		return -errno;
	return 0;
}

/* The kernel restores the configuration, and meanwhile holds up this process's stores to the BAR.
 * It can't hold up those that go through sysfs. */
static int vfio_reset(struct nvme_bus *bus)
{
	return ioctl(vfio_of(bus)->device_fd, VFIO_DEVICE_RESET) ? -errno : 0;
}

/* Only through sysfs. VFIO could map them too, but whoever held its descriptor would keep the SSD
 * running after this process was killed. */
static int vfio_share(struct nvme_bus *bus, struct ssd_doorbells *out, struct diag *diag)
{
	void *trial = MAP_FAILED;

	out->fd = bus->lock.client_fd;
	if (out->fd >= 0)
		trial = mmap(NULL, out->len_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, out->fd,
			     (off_t)out->off_bytes);
	if (trial == MAP_FAILED)
		return diag_set(
			diag, -ENOTSUP, "the kernel does not let the SSD's doorbells be shared; %s",
			out->fd < 0 ? "mount as root" : "boot with iomem=relaxed, and no lockdown");
	munmap(trial, out->len_bytes);
	return 0;
}

static glob_t vfio_list_locks(void)
{
	return sysfs_glob("", PCI_DEVICES "/*/resource0");
}

static void vfio_close(struct nvme_bus *bus)
{
	struct vfio_bus *vfio = vfio_of(bus);

	if (bus->bar)
		munmap(bus->bar, bus->bar_bytes);
	close_if_open(bus->irq_fd);
	close_if_open(bus->request_fd);
	close_if_open(bus->error_fd);
	close_if_open(vfio->device_fd);
	if (vfio->group_fd >= 0)
		vfio_group_put(vfio->group_fd);
	nvme_lock_drop(&bus->lock);
	free(vfio);
}

/* Returns an eventfd, or -1 if the device has no such interrupt. */
static int open_interrupt(struct vfio_bus *vfio, uint32_t index)
{
	int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	union {
		struct vfio_irq_set set;
		char bytes[sizeof(struct vfio_irq_set) + sizeof(int)];
	} irq = { .set = {
			  .argsz = sizeof(irq),
			  .flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
			  .index = index,
			  .count = 1,
		  } };

	memcpy(irq.bytes + sizeof(irq.set), &fd, sizeof(fd));
	if (fd >= 0 && !ioctl(vfio->device_fd, VFIO_DEVICE_SET_IRQS, &irq))
		return fd;
	close_if_open(fd);
	return -1;
}

static void open_interrupts(struct vfio_bus *vfio)
{
	struct nvme_bus *bus = &vfio->bus;

	bus->irq_fd = open_interrupt(vfio, VFIO_PCI_MSIX_IRQ_INDEX);
	if (bus->irq_fd < 0)
		bus->irq_fd = open_interrupt(vfio, VFIO_PCI_MSI_IRQ_INDEX);
	bus->request_fd = open_interrupt(vfio, VFIO_PCI_REQ_IRQ_INDEX);
	bus->error_fd = open_interrupt(vfio, VFIO_PCI_ERR_IRQ_INDEX);
}

static int open_device(struct vfio_bus *vfio, struct diag *diag)
{
	struct vfio_region_info bar = { .argsz = sizeof(bar), .index = VFIO_PCI_BAR0_REGION_INDEX };
	struct vfio_region_info config = { .argsz = sizeof(config),
					   .index = VFIO_PCI_CONFIG_REGION_INDEX };
	void *mapped;

	vfio->device_fd = ioctl(vfio->group_fd, VFIO_GROUP_GET_DEVICE_FD, vfio->address);
	if (vfio->device_fd < 0 || ioctl(vfio->device_fd, VFIO_DEVICE_GET_REGION_INFO, &bar) ||
	    ioctl(vfio->device_fd, VFIO_DEVICE_GET_REGION_INFO, &config))
		return diag_set(diag, -errno, "%s: VFIO cannot open it: %s; see dmesg",
				vfio->address, strerror(errno));
	vfio->bar_off_bytes = bar.offset;
	vfio->config_off_bytes = config.offset;
	mapped = mmap(NULL, bar.size, PROT_READ | PROT_WRITE, MAP_SHARED, vfio->device_fd,
		      (off_t)bar.offset);
	if (mapped == MAP_FAILED)
		return diag_set(diag, -errno,
				"%s: cannot map its registers: %s; use it as a kernel block device",
				vfio->address, strerror(errno));
	vfio->bus.bar = mapped;
	vfio->bus.bar_bytes = bar.size;
	open_interrupts(vfio);
	return 0;
}

static int lock_and_open(struct vfio_bus *vfio, int group, struct diag *diag)
{
	struct nvme_lock *lock = &vfio->bus.lock;
	char path[96];
	int err;

	/* resource0 is root's, and /sys is read-only in a container. Without it the group, which
	 * one program can hold at a time, is the lock, and the device's descriptor holds it. */
	snprintf(path, sizeof(path), PCI_DEVICES "/%s/resource0", vfio->address);
	err = nvme_lock_take(lock, path, vfio->address, diag);
	if (err == -EBUSY)
		return err;
	vfio->group_fd = vfio_group_get(group, vfio->address, diag);
	if (vfio->group_fd < 0)
		return vfio->group_fd;
	return open_device(vfio, diag);
}

int nvme_bus_open(const char *address, struct nvme_bus **out, struct diag *diag)
{
	static const struct nvme_bus_ops ops = {
		.read = vfio_read,
		.write = vfio_write,
		.set_master = vfio_set_master,
		.reset = vfio_reset,
		.share = vfio_share,
		.list_locks = vfio_list_locks,
		.close = vfio_close,
	};
	int err = pci_check_nvme("", address, diag);
	int group = err ? err : pci_check_iommu("", address, diag);
	struct vfio_bus *vfio;

	err = group < 0 ? group : pci_check_bound("", address, diag);
	if (err)
		return err;
	vfio = malloc(sizeof(*vfio));
	if (!vfio)
		return diag_set(diag, -ENOMEM, "%s: out of memory", address);
	*vfio = (struct vfio_bus){
		.bus = { .ops = &ops,
			 .iommu = &vfio_iommu,
			 .irq_fd = -1,
			 .request_fd = -1,
			 .error_fd = -1,
			 .pci_id = pci_id("", address),
			 .nodes = nodes_of_sysfs(PCI_DEVICES "/%s", address),
			 .timeout_ns = COMMAND_TIMEOUT_NS,
			 .checkup_ns = CHECKUP_NS },
		.group_fd = -1,
		.device_fd = -1,
	};
	snprintf(vfio->address, sizeof(vfio->address), "%s", address);
	err = lock_and_open(vfio, group, diag);
	if (err) {
		vfio_close(&vfio->bus);
		return err;
	}
	*out = &vfio->bus;
	return 0;
}
