/* The handlers that describe a volume's devices, change its label and grow it. */
#include <stdio.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "fs/core/admin_ioctl.h"
#include "fs/fuse/ops.h"

void ops_reply_device(fuse_req_t req, const void *in)
{
	struct admin_device device;
	struct block_dev *dev;

	memset(&device, 0, sizeof(device));
	memcpy(&device.index, in, sizeof(device.index));
	dev = fs_get_device(server_of(req)->fs, device.index, &device.info);
	if (!dev) {
		fuse_reply_err(req, ENXIO);
		return;
	}
	snprintf(device.name, sizeof(device.name), "%s", dev->name);
	device.is_ssd = ssd_from_block(dev);
	if (device.is_ssd)
		ssd_status(ssd_from_block(dev), &device.ssd);
	fuse_reply_ioctl(req, 0, &device, sizeof(device));
}

/* udev reads a block device again when a writer closes it, which the daemon does not. */
static void tell_udev(struct fs *fs)
{
	struct fs_device_info info;
	struct block_dev *dev;

	for (unsigned i = 0; (dev = fs_get_device(fs, i, &info)); i++) {
		char path[64];
		struct stat st;
		int fd;

		if (fstat(dev->fd, &st) || !S_ISBLK(st.st_mode))
			continue;
		snprintf(path, sizeof(path), "/sys/dev/block/%u:%u/uevent", major(st.st_rdev),
			 minor(st.st_rdev));
		fd = open(path, O_WRONLY | O_CLOEXEC);
		if (fd < 0)
			continue;
		dprintf(fd, "change");
		close(fd);
	}
}

void ops_reply_change(fuse_req_t req, unsigned command, const void *in)
{
	struct fs *fs = server_of(req)->fs;
	struct admin_change change;

	if (ops_check_owner(req)) {
		fuse_reply_err(req, EPERM);
		return;
	}
	memset(&change, 0, sizeof(change));
	memcpy(change.label, in, sizeof(change.label) - 1);
	fs_get_info(fs, &change.before);
	if (command == ADMIN_GROW_IOCTL) {
		change.result = fs_grow_open(fs, &change.why);
	} else {
		change.result = fs_set_label(fs, change.label, &change.why);
		tell_udev(fs);
	}
	fs_get_info(fs, &change.after);
	fuse_reply_ioctl(req, 0, &change, sizeof(change));
}
