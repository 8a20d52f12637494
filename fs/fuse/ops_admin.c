/* The ioctls of a volume's administrator: for umount, remount, fstrim, info, label and resize. */
#include <errno.h>
#include <linux/fs.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "driver/proto/commit_ioctl.h"
#include "fs/clients/caller.h"
#include "fs/core/admin_ioctl.h"
#include "fs/core/data/lease.h"
#include "fs/fuse/ops.h"

int ops_check_owner(fuse_req_t req)
{
	const struct fuse_ctx *ctx = fuse_req_ctx(req);
	struct caller caller;

	return caller_identify(ctx->pid, ctx->uid, &caller)
		       ?: (caller_owns_volume(&caller) ? 0 : -EPERM);
}

void ops_reply_commit(fuse_req_t req, const void *in)
{
	struct server *server = server_of(req);
	const struct options *options = server->options;
	struct commit_request asked;
	struct commit_request reply = {
		.cache_bytes = options->cache_bytes,
		.commit_ms = options->commit_ms,
		.direct_group = options->direct_group,
		.no_discard = options->no_discard,
		.no_direct = options->no_direct,
	};

	memcpy(&asked, in, sizeof(asked));
	if (asked.purpose == COMMIT_REMOUNT_SYNC || asked.purpose == COMMIT_REMOUNT_ASYNC) {
		if (ops_check_owner(req)) {
			fuse_reply_err(req, EPERM);
			return;
		}
		server->sync = asked.purpose == COMMIT_REMOUNT_SYNC;
		server_revoke_names(server);
	}
	if (asked.purpose == COMMIT_UNMOUNT && !ops_check_owner(req))
		unmounters_add(server->unmounters, asked.socket_id);
	reply.result = fs_sync(server->fs);
	fuse_reply_ioctl(req, 0, &reply, sizeof(reply));
}

void ops_reply_writable(fuse_req_t req)
{
	struct writable_reply reply = { 0 };

	if (ops_check_owner(req)) {
		fuse_reply_err(req, EPERM);
		return;
	}
	reply.result = fs_allow_writes(server_of(req)->fs, &reply.why);
	fuse_reply_ioctl(req, 0, &reply, sizeof(reply));
}

/* A discard shows which of an encrypted volume's blocks are free, and many systems trim weekly. */
void ops_reply_trim(fuse_req_t req, const void *in)
{
	struct server *server = server_of(req);
	struct fstrim_range range;
	int64_t result = ops_check_owner(req);

	memcpy(&range, in, sizeof(range));
	if (!result && server->options->no_discard && lease_key(server->fs))
		result = -EOPNOTSUPP;
	if (!result)
		result = fs_sync(server->fs)
				 ?: fs_trim(server->fs, range.start, range.len, range.minlen);
	range.len = (uint64_t)result;
	if (result < 0)
		fuse_reply_err(req, (int)-result);
	else
		fuse_reply_ioctl(req, 0, &range, sizeof(range));
}

static struct block_dev *find_device(struct fs *fs, struct admin_device *device)
{
	struct block_dev *dev;

	for (device->index = 0; (dev = fs_get_device(fs, device->index, &device->info));
	     device->index++) {
		struct admin_identity identity = admin_identify(dev);

		if (!memcmp(&identity, &device->identity, sizeof(identity)))
			break;
	}
	return dev;
}

void ops_reply_device(fuse_req_t req, unsigned command, const void *in)
{
	struct fs *fs = server_of(req)->fs;
	struct admin_device device;
	struct block_dev *dev;

	memset(&device, 0, sizeof(device));
	memcpy(&device, in, offsetof(struct admin_device, is_ssd));
	dev = command == ADMIN_FIND_IOCTL ? find_device(fs, &device)
					  : fs_get_device(fs, device.index, &device.info);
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
