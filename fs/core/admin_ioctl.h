/* The ioctls by which the tools learn a mounted volume's devices, change its label and grow it. */
#ifndef FS_CORE_ADMIN_IOCTL_H
#define FS_CORE_ADMIN_IOCTL_H

#include <errno.h>
#include <string.h>
#include <sys/ioctl.h>

#include "common/mount_table.h"
#include "driver/nvme/ssd.h"
#include "fs/core/fs.h"

/* The caller sets `index`, and gets ENXIO past the last device. The daemon does no I/O for it. */
struct admin_device {
	uint32_t index;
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

static inline int admin_ask(const struct mount_entry *mount, unsigned long command,
			    struct admin_change *change, struct diag *diag)
{
	int err = mount->read_only ? -EROFS : mount_table_ioctl(mount, command, change);

	if (err)
		return diag_set(diag, err, "%s: %s", mount->path,
				err == -EROFS    ? "is mounted read-only; remount it with rw"
				: err == -EPERM  ? "only root and the mount's owner may change it"
				: err == -ENOTTY ? "its daemon is older; unmount it first"
						 : strerror(-err));
	if (change->result)
		diag_format(diag, "%.*s", (int)sizeof(change->why.text), change->why.text);
	return change->result;
}

#endif
