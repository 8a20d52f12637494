/* Opening a list of device names, and finding the rest of a volume from one. */
#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uuid.h>

#include "common/util.h"
#include "driver/nvme/pci.h"
#include "driver/nvme/ssd.h"
#include "fs/core/volume/volume.h"

#define LATE_DEVICE_NS (30 * NS_PER_S)
#define LATE_POLL_NS (50 * NS_PER_MS)

static bool same_device(const char *a, const char *b)
{
	struct pci_address pci_a, pci_b;
	bool a_is_pci = pci_parse_address(a, &pci_a), b_is_pci = pci_parse_address(b, &pci_b);
	struct stat st_a, st_b;

	if (a_is_pci || b_is_pci) /* an address is never a file, even if one has its name */
		return a_is_pci && b_is_pci && strcmp(pci_a.text, pci_b.text) == 0;
	if (stat(a, &st_a) || stat(b, &st_b))
		return strcmp(a, b) == 0;
	if (S_ISBLK(st_a.st_mode) && S_ISBLK(st_b.st_mode))
		return st_a.st_rdev == st_b.st_rdev;
	return st_a.st_dev == st_b.st_dev && st_a.st_ino == st_b.st_ino;
}

/* An SSD with two ports, or with virtual functions, has one namespace behind several addresses. */
static int claim_namespace(const struct fs_devices *opened, struct diag *diag)
{
	struct block_dev *last = opened->devs[opened->count - 1];
	struct ssd *ssd = ssd_from_block(last);

	if (!ssd)
		return 0;
	for (unsigned i = 0; i + 1 < opened->count; i++) {
		const struct ssd *earlier = ssd_from_block(opened->devs[i]);

		if (earlier && ssd_is_same_namespace(earlier, ssd))
			return diag_set(
				diag, -EINVAL,
				"%s and %s lead to the same namespace of one SSD; list only one",
				opened->devs[i]->name, last->name);
	}
	return ssd_claim_namespace(ssd, diag);
}

static int add_device(struct fs_devices *devices, const char *name, unsigned flags,
		      struct diag *diag)
{
	int err = block_open(name, flags, &devices->devs[devices->count], diag);

	devices->count += !err;
	err = err ?: claim_namespace(devices, diag);
	if (err)
		fs_devices_close(devices);
	return err;
}

int fs_devices_open(const char *const *names, size_t nnames, unsigned flags, struct fs_devices *out,
		    struct diag *diag)
{
	out->count = 0;
	if (!nnames || nnames > FS_MAX_DEVICES)
		return diag_set(diag, -EINVAL,
				"%zu devices given; a volume has 1 to %d members, and may have a "
				"metadata device",
				nnames, FS_MAX_MEMBERS);
	for (size_t i = 0; i < nnames; i++)
		for (size_t j = 0; j < i; j++)
			if (same_device(names[j], names[i]))
				return diag_set(diag, -EINVAL,
						"%s and %s are the same device; list it once",
						names[j], names[i]);
	while (out->count < nnames) {
		int err = add_device(out, names[out->count], flags, diag);

		if (err)
			return err;
	}
	return 0;
}

/* systemd, which sets that variable, mounts as soon as one device has appeared. */
static void list_links(const struct disk_label *label, size_t nwanted, glob_t *links)
{
	uint64_t deadline_ns = getenv("INVOCATION_ID") ? now_ns() + LATE_DEVICE_NS : 0;
	char uuid[UUID_STR_LEN], pattern[sizeof(FS_UDEV_FOLDER "//*") + UUID_STR_LEN];

	uuid_unparse_lower(label->uuid, uuid);
	snprintf(pattern, sizeof(pattern), FS_UDEV_FOLDER "/%s/*", uuid);
	while (!glob(pattern, 0, NULL, links) && links->gl_pathc < nwanted &&
	       now_ns() < deadline_ns) {
		globfree(links);
		sleep_ns(LATE_POLL_NS);
	}
}

/* A copy of a member has a link too. It is opened with the rest, and so gets the volume refused,
 * since only the user knows which is meant. An image is never joined with block devices. */
int fs_devices_find(const char *const *names, size_t nnames, unsigned flags, struct fs_devices *out,
		    struct diag *diag)
{
	int err = fs_devices_open(names, nnames, flags, out, diag);
	struct disk_label label;
	glob_t links = { 0 };
	size_t nwanted;

	if (err || nnames > 1 || out->devs[0]->is_file || out->devs[0]->fd < 0 ||
	    label_read(out->devs[0], &label, NULL) < 0)
		return err;
	nwanted = label.nmembers + (label.meta_blocks != 0);
	if (nwanted > 1)
		list_links(&label, nwanted, &links);
	for (size_t i = 0; i < links.gl_pathc && out->count < FS_MAX_DEVICES && !err; i++) {
		char path[PATH_MAX];

		if (realpath(links.gl_pathv[i], path) && !same_device(path, names[0]))
			err = add_device(out, path, flags, diag);
	}
	globfree(&links);
	return err;
}

void fs_devices_close(struct fs_devices *devices)
{
	while (devices->count)
		block_close(devices->devs[--devices->count]);
}

void fs_devices_close_unheld(struct fs_devices *devices)
{
	unsigned nheld = 0;

	for (unsigned i = 0; i < devices->count; i++) {
		struct ssd *ssd = ssd_from_block(devices->devs[i]);

		if (ssd && ssd_shut_down(ssd))
			devices->devs[nheld++] = devices->devs[i];
		else
			block_close(devices->devs[i]);
	}
	devices->count = nheld;
}
