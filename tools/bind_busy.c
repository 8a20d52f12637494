/* Finds out whether anything uses a controller. The kernel would unbind it regardless: from under
 * a mounted file system at once, and from under a VFIO user by waiting for ever. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util.h"
#include "driver/nvme/bus.h"
#include "driver/nvme/pci.h"
#include "tools/bind.h"

/* Long enough for udev's look at a new disk, and for a daemon's last commit. */
#define WAIT_NS (2 * NS_PER_S)
#define RETRY_NS (50 * NS_PER_MS)

#define LOOP_FILES "/sys/block/loop*/loop/backing_file"
#define TARGET_FILES "/sys/kernel/config/nvmet/subsystems/*/namespaces/*/device_path"

/* nvme0n1 stays so. nvme0c1n1 is one path of the multipath disk nvme0n1. */
static void name_disk(const char *entry, char *disk, size_t disk_bytes)
{
	const char *path = strchr(entry, 'c');

	snprintf(disk, disk_bytes, "%.*s%s", (int)strcspn(entry, "c"), entry,
		 path ? strchrnul(path, 'n') : "");
}

/* nvme0n1 takes in its partitions, and ng0n1, which passes commands through to it. */
static bool is_on_disk(const char *name, const char *disk)
{
	size_t len = strlen(disk);

	if (!strncmp(name, "ng", 2))
		return !strcmp(name + 2, disk + strlen("nvme"));
	return !strncmp(name, disk, len) && (!name[len] || name[len] == 'p');
}

static bool is_node_on_disk(const char *path, const char *disk)
{
	return !strncmp(path, "/dev/", 5) && is_on_disk(basename(path), disk);
}

/* Reads links and never follows them, so that a hung mount cannot hang this. */
static int check_openers(const char *root, const char *address, const char *disk, struct diag *diag)
{
	glob_t fds = sysfs_glob(root, "/proc/[0-9]*/fd/*");
	int err = 0;

	for (size_t i = 0; i < fds.gl_pathc && !err; i++) {
		long pid = strtol(fds.gl_pathv[i] + strlen(root) + strlen("/proc/"), NULL, 10);
		char node[64] = "";

		if (readlink(fds.gl_pathv[i], node, sizeof(node) - 1) > 0 &&
		    is_node_on_disk(node, disk))
			err = diag_set(
				diag, -EBUSY,
				"%s: in use: process %ld (%s) has %s open; unmount it, or end "
				"that program",
				address, pid, sysfs_read(root, "/proc/%ld/comm", pid).text, node);
	}
	globfree(&fds);
	return err;
}

/* Loop devices and the NVMe target neither claim a disk nor hold a descriptor. Each names it in a
 * file that matches `pattern`, perhaps by a link such as those in /dev/disk. */
static int check_borrowers(const char *root, const char *address, const char *disk,
			   const char *pattern, struct diag *diag)
{
	glob_t files = sysfs_glob(root, "%s", pattern);
	int err = 0;

	for (size_t i = 0; i < files.gl_pathc && !err; i++) {
		struct sysfs_text node = sysfs_read("", "%s", files.gl_pathv[i]);

		if (is_node_on_disk(node.text, disk) ||
		    is_on_disk(sysfs_link(root, "%s", node.text).text, disk))
			err = diag_set(diag, -EBUSY,
				       "%s: in use: %s names %s; remove that loop device or export",
				       address, files.gl_pathv[i] + strlen(root), node.text);
	}
	globfree(&files);
	return err;
}

/* An exclusive open fails if the kernel holds the disk or any partition of it. */
static int check_disk(const char *root, const char *address, const char *disk, struct diag *diag)
{
	char path[PATH_MAX];
	int err = check_openers(root, address, disk, diag), fd;

	if (!err)
		err = check_borrowers(root, address, disk, LOOP_FILES, diag);
	if (!err)
		err = check_borrowers(root, address, disk, TARGET_FILES, diag);
	if (err)
		return err;
	snprintf(path, sizeof(path), "%s/dev/%s", root, disk);
	fd = open(path, O_RDONLY | O_EXCL | O_CLOEXEC);
	if (fd >= 0)
		return close(fd);
	if (errno == EBUSY)
		return diag_set(
			diag, -EBUSY,
			"%s: in use: /dev/%s is mounted, swapped to, or part of a RAID or LVM "
			"volume; `lsblk /dev/%s` shows which",
			address, disk, disk);
	return diag_set(diag, -errno, "%s: cannot tell whether it is in use: /dev/%s: %s", address,
			disk, strerror(errno));
}

static int check_disks(const char *root, const char *address, struct diag *diag)
{
	glob_t disks = sysfs_glob(root, PCI_DEVICES "/%s/nvme/nvme*/nvme*n[0-9]*", address);
	glob_t controllers = sysfs_glob(root, PCI_DEVICES "/%s/nvme/nvme*", address);
	int err = 0;

	/* A firmware update or a format runs through the controller's own node. */
	for (size_t i = 0; i < controllers.gl_pathc && !err; i++)
		err = check_openers(root, address, basename(controllers.gl_pathv[i]), diag);
	globfree(&controllers);
	for (size_t i = 0; i < disks.gl_pathc && !err; i++) {
		char disk[48];

		name_disk(basename(disks.gl_pathv[i]), disk, sizeof(disk));
		err = check_disk(root, address, disk, diag);
	}
	globfree(&disks);
	return err;
}

/* One program at a time can open a group. */
static int check_group(const char *root, const char *address, struct diag *diag)
{
	int group = pci_check_iommu(root, address, NULL), fd;
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/dev/vfio/%d", root, group);
	fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd >= 0)
		return close(fd);
	if (errno == EBUSY)
		return diag_set(
			diag, -EBUSY,
			"%s: in use: a program holds its IOMMU group (`fuser -v /dev/vfio/%d` "
			"names it); end that first",
			address, group);
	return diag_set(diag, -errno, "%s: cannot tell whether it is in use: /dev/vfio/%d: %s",
			address, group, strerror(errno));
}

static int await_idle(int (*check)(const char *, const char *, struct diag *), const char *root,
		      const char *address, struct diag *diag)
{
	uint64_t deadline_ns = now_ns() + WAIT_NS;
	int err;

	while ((err = check(root, address, diag)) == -EBUSY && now_ns() < deadline_ns)
		sleep_ns(RETRY_NS);
	return err;
}

int bind_check_idle_on_kernel(const char *root, const char *address, struct diag *diag)
{
	return await_idle(check_disks, root, address, diag);
}

int bind_check_idle_on_vfio(const char *root, const char *address, struct diag *diag)
{
	struct nvme_lock lock;
	char path[PATH_MAX];
	int err;

	/* A client that still has the doorbells mapped could ring the kernel's queues. */
	snprintf(path, sizeof(path), "%s" PCI_DEVICES "/%s/resource0", root, address);
	err = nvme_lock_take(&lock, path, address, diag);
	if (!err)
		err = await_idle(check_group, root, address, diag);
	nvme_lock_drop(&lock);
	return err;
}
