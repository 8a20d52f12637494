/* Finds the daemon that has a device, and asks it for a change. */
#include "fs/core/admin_ioctl.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "driver/block/file.h"

struct search {
	const char *name; /* as the mount table would have it */
	bool is_held;     /* by some program */
	bool asks_all;    /* and not only the mounts whose source names it */
	struct admin_identity identity;
	struct admin_device *device;
	int err; /* of the last question */
};

static void identify_file(const struct stat *st, struct admin_identity *out)
{
	out->dev = S_ISBLK(st->st_mode) ? st->st_rdev : st->st_dev;
	out->ino = S_ISBLK(st->st_mode) ? 0 : st->st_ino;
}

struct admin_identity admin_identify(struct block_dev *dev)
{
	struct admin_identity identity = { 0 };
	const struct ssd *ssd = ssd_from_block(dev);
	struct stat st;

	if (ssd)
		strncpy(identity.address, ssd_facts(ssd)->address, sizeof(identity.address));
	else if (!fstat(dev->fd, &st))
		identify_file(&st, &identity);
	return identity;
}

static bool identify_name(const char *name, struct search *search)
{
	struct pci_address address;
	struct stat st;
	int fd;

	if (pci_parse_address(name, &address)) {
		strncpy(search->identity.address, address.text, sizeof(search->identity.address));
		search->is_held = true; /* for all that we can tell */
		return true;
	}
	if (stat(name, &st) || !(S_ISREG(st.st_mode) || S_ISBLK(st.st_mode)))
		return false;
	identify_file(&st, &search->identity);
	fd = open(name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	search->is_held = fd >= 0 && block_file_is_staying(fd, true);
	close_if_open(fd);
	return true;
}

static bool is_listed(const char *list, const char *name)
{
	size_t len = strlen(name);

	for (const char *at = list; (at = strstr(at, name)); at++)
		if ((at == list || at[-1] == ',') && (!at[len] || at[len] == ','))
			return true;
	return false;
}

/* A mount's source lacks the devices that udev or device= gave, and a file may have been renamed or
 * replaced since. But a stopped daemon would hold us up, so none is asked without cause. */
static bool has_device(const struct mount_entry *mount, void *ctx)
{
	struct search *search = ctx;
	bool listed = is_listed(mount->source, search->name);

	if (!listed && !search->asks_all)
		return false;
	search->device->identity = search->identity;
	search->err = mount_table_ioctl(mount, ADMIN_FIND_IOCTL, search->device);
	return !search->err || (listed && search->err != -ENXIO && search->err != -ENOTCONN);
}

int admin_find_device(const char *name, struct mount_entry *mount, struct admin_device *device)
{
	char path[PATH_MAX];
	struct search search = { .name = realpath(name, path) ?: name, .device = device };

	if (!identify_name(name, &search))
		return -ENODEV;
	if (!mount_table_search(has_device, &search, mount)) {
		search.asks_all = true;
		if (!search.is_held || !mount_table_search(has_device, &search, mount))
			return -ENODEV;
	}
	return search.err != 0;
}

static bool find_mount(const char *name, struct mount_entry *mount)
{
	struct admin_device device = { 0 };

	return !mount_table_find(name, mount, NULL) || admin_find_device(name, mount, &device) >= 0;
}

int admin_change_mounted(const char *const *names, size_t count, unsigned long command,
			 struct admin_change *change, struct diag *diag)
{
	struct mount_entry mount, other;
	int err;

	if (!find_mount(names[0], &mount))
		return 1;
	for (size_t i = 1; i < count; i++)
		if (!find_mount(names[i], &other) || strcmp(other.path, mount.path) != 0)
			return diag_set(diag, -EINVAL,
					"%s: not of the volume on %s; name one volume at a time",
					names[i], mount.path);
	err = mount.read_only ? -EROFS : mount_table_ioctl(&mount, command, change);
	if (err == -ENOTCONN || err == -ECONNABORTED)
		return diag_set(diag, err, "%s: its daemon has died; unmount it, and try again",
				mount.path);
	if (err)
		return diag_set(diag, err, "%s: %s", mount.path,
				err == -EROFS    ? "is mounted read-only; remount it with rw"
				: err == -EPERM  ? "only root and the mount's owner may change it"
				: err == -ENOTTY ? "its daemon is older; unmount it first"
						 : strerror(-err));
	if (change->result)
		diag_format(diag, "%.*s", (int)sizeof(change->why.text), change->why.text);
	return change->result;
}
