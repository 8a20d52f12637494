/* The process's one VFIO container, and the IOMMU groups in it. It is a type1 container because
 * that maps another device's BAR, which iommufd refuses. */
#include "driver/nvme/vfio_iommu.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/vfio.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/util.h"
#include "driver/nvme/pci.h"

/* The kernel resets a device before it lets go of a dead owner's group. */
#define WAIT_BUSY_NS (3 * NS_PER_S)
#define RETRY_NS (10 * NS_PER_MS)

struct group {
	LIST_ENTRY(group) link;
	int number;
	int fd;
	unsigned ndevices;
};

/* `lock` guards both. A caller of vfio_iommu has a device open, so `fd` is constant for it. */
static struct {
	pthread_mutex_t lock;
	int fd;
	LIST_HEAD(, group) groups;
} container = { .lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1 };

static int open_node(const char *path, const char *address, struct diag *diag)
{
	uint64_t deadline_ns = now_ns() + WAIT_BUSY_NS;
	int fd;

	while ((fd = open(path, O_RDWR | O_CLOEXEC)) < 0 && errno == EBUSY &&
	       now_ns() < deadline_ns)
		sleep_ns(RETRY_NS);
	if (fd >= 0)
		return fd;
	if (errno == EBUSY)
		return diag_set(
			diag, -EBUSY,
			"%s: in use: another program, or a client of an earlier mount, holds "
			"its IOMMU group (%s); unmount it, or end that program",
			address, path);
	if (errno == EACCES || errno == EPERM)
		return diag_set(diag, -EACCES,
				"%s: no permission to open %s; run as root, or have root run "
				"`gpunvme bind --owner USER %s`",
				address, path, address);
	return diag_set(diag, -errno,
			"%s: %s: %s; run `modprobe vfio-pci`, or pass the node into "
			"the container",
			address, path, strerror(errno));
}

static int join_container(int group_fd, const char *address, struct diag *diag)
{
	struct vfio_group_status status = { .argsz = sizeof(status) };
	int err;

	if (ioctl(group_fd, VFIO_GROUP_GET_STATUS, &status) ||
	    !(status.flags & VFIO_GROUP_FLAGS_VIABLE)) {
		err = pci_check_group("", address, NULL, 0, diag);
		return err ? err
			   : diag_set(
				     diag, -EPERM,
				     "%s: its IOMMU group is not viable; bind every device in it to "
				     "vfio-pci",
				     address);
	}
	if (!ioctl(group_fd, VFIO_GROUP_SET_CONTAINER, &container.fd) &&
	    (!LIST_EMPTY(&container.groups) ||
	     !ioctl(container.fd, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU)))
		return 0;
	return diag_set(
		diag, -errno, "%s: VFIO cannot set up its IOMMU: %s; %s", address, strerror(errno),
		errno == EPERM ? "turn on interrupt remapping in the firmware, and see dmesg"
			       : "run `modprobe vfio_iommu_type1`, and see dmesg");
}

static void close_container_if_empty(void)
{
	if (LIST_EMPTY(&container.groups) && container.fd >= 0) {
		close(container.fd);
		container.fd = -1;
	}
}

static int add_group(int number, const char *address, struct diag *diag)
{
	struct group *group = calloc(1, sizeof(*group));
	char path[32];
	int err;

	if (!group)
		return diag_set(diag, -ENOMEM, "%s: out of memory", address);
	if (container.fd < 0)
		container.fd = open_node("/dev/vfio/vfio", address, diag);
	snprintf(path, sizeof(path), "/dev/vfio/%d", number);
	group->fd = container.fd < 0 ? container.fd : open_node(path, address, diag);
	err = group->fd < 0 ? group->fd : join_container(group->fd, address, diag);
	if (err) {
		close_if_open(group->fd);
		free(group);
		close_container_if_empty();
		return err;
	}
	group->number = number;
	group->ndevices = 1;
	LIST_INSERT_HEAD(&container.groups, group, link);
	return group->fd;
}

int vfio_group_get(int number, const char *address, struct diag *diag)
{
	struct group *group;
	int fd;

	pthread_mutex_lock(&container.lock);
	LIST_FOREACH(group, &container.groups, link)
		if (group->number == number)
			break;
	if (group)
		group->ndevices++;
	fd = group ? group->fd : add_group(number, address, diag);
	pthread_mutex_unlock(&container.lock);
	return fd;
}

void vfio_group_put(int group_fd)
{
	struct group *group;

	pthread_mutex_lock(&container.lock);
	LIST_FOREACH(group, &container.groups, link)
		if (group->fd == group_fd)
			break;
	if (group && !--group->ndevices) {
		LIST_REMOVE(group, link);
		close(group->fd);
		free(group);
		close_container_if_empty();
	}
	pthread_mutex_unlock(&container.lock);
}

/* The ranges come in rising order. The kernel packs capabilities with no regard to alignment,
 * hence the copies. */
static void list_gaps(const char *cap, pci_range_visitor *avoid)
{
	struct vfio_iommu_type1_info_cap_iova_range ranges;
	uint64_t next = 0;

	memcpy(&ranges, cap, sizeof(ranges));
	for (uint32_t i = 0; i < ranges.nr_iovas; i++) {
		struct vfio_iova_range range;

		memcpy(&range, cap + sizeof(ranges) + i * sizeof(range), sizeof(range));
		if (range.start > next)
			avoid(next, range.start - 1);
		next = MIN(range.end, UINT64_MAX - 1) + 1;
	}
	avoid(next, UINT64_MAX);
}

static void iommu_list_unusable(pci_range_visitor *avoid)
{
	union {
		struct vfio_iommu_type1_info info;
		char bytes[8192];
	} reply = { .bytes = { 0 } };
	struct vfio_info_cap_header cap;

	pci_list_windows("", avoid);
	reply.info.argsz = sizeof(reply);
	if (ioctl(container.fd, VFIO_IOMMU_GET_INFO, &reply))
		reply.info.cap_offset = 0;
	for (uint32_t off = reply.info.cap_offset; off; off = cap.next) {
		memcpy(&cap, reply.bytes + off, sizeof(cap));
		if (cap.id == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE) {
			list_gaps(reply.bytes + off, avoid);
			return;
		}
	}
	avoid(UINT64_C(1) << 39, UINT64_MAX); /* past what the narrowest IOMMUs translate */
}

static int iommu_map(void *addr, uint64_t len_bytes, uint64_t iova)
{
	struct vfio_iommu_type1_dma_map map = {
		.argsz = sizeof(map),
		.flags = VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
		.vaddr = (uintptr_t)addr,
		.iova = iova,
		.size = len_bytes,
	};

	return ioctl(container.fd, VFIO_IOMMU_MAP_DMA, &map) ? -errno : 0;
}

static void iommu_unmap(uint64_t iova, uint64_t len_bytes)
{
	struct vfio_iommu_type1_dma_unmap unmap = {
		.argsz = sizeof(unmap),
		.iova = iova,
		.size = len_bytes,
	};

	/* If this fails the pages stay pinned, which is the safe way to be wrong. */
	ioctl(container.fd, VFIO_IOMMU_UNMAP_DMA, &unmap);
}

const struct nvme_iommu vfio_iommu = {
	.list_unusable = iommu_list_unusable,
	.map = iommu_map,
	.unmap = iommu_unmap,
};
