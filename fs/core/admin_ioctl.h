/* The ioctls by which the tools learn a mounted volume's devices, change its label and grow it. */
#ifndef FS_CORE_ADMIN_IOCTL_H
#define FS_CORE_ADMIN_IOCTL_H

#include <sys/ioctl.h>

#include "common/mount_table.h"
#include "driver/nvme/pci.h"
#include "driver/nvme/ssd.h"
#include "fs/core/fs.h"

/* What a device is, whatever it is called. The fields that don't apply are zeros. */
struct admin_identity {
	uint64_t dev; /* a block device's own number, or that of an image's file system */
	uint64_t ino;
	char address[24];
};

/* The caller sets `index`, or for ADMIN_FIND_IOCTL `identity`, and gets ENXIO if there is no such
 * device. The daemon does no I/O for it. */
struct admin_device {
	uint32_t index;
	struct admin_identity identity;
	bool is_ssd;
	struct ssd_status ssd;
	struct fs_device_info info;
	char name[PATH_MAX];
};

/* For root and the mount's owner. The caller sets `label`, if that is what changes. */
struct admin_change {
	char label[256];
	int32_t result;
	struct diag why;
	struct fs_info before, after;
};

#define ADMIN_DEVICE_IOCTL _IOWR('G', 0xc8, struct admin_device)
#define ADMIN_LABEL_IOCTL _IOWR('G', 0xc9, struct admin_change)
#define ADMIN_GROW_IOCTL _IOWR('G', 0xca, struct admin_change)
#define ADMIN_FIND_IOCTL _IOWR('G', 0xcb, struct admin_device)

struct admin_identity admin_identify(struct block_dev *dev);

/* Finds the mount that has the device `name`. Returns -ENODEV if there is none; 0 with what its
 * daemon says in `device`; or 1 if that can't be asked, and the mount table names the device. */
int admin_find_device(const char *name, struct mount_entry *mount, struct admin_device *device);

/* Has a daemon make a change. `names` are its mount point, or its devices. Returns 1 if the first
 * is not mounted here. */
int admin_change_mounted(const char *const *names, size_t count, unsigned long command,
			 struct admin_change *change, struct diag *diag);

#endif
