/* Opening a list of device names. */
#include <errno.h>
#include <string.h>

#include "driver/nvme/pci.h"
#include "driver/nvme/ssd.h"
#include "fs/core/fs.h"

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
		int err = block_open(names[out->count], flags, &out->devs[out->count], diag);

		if (!err) {
			out->count++;
			err = claim_namespace(out, diag);
		}
		if (err) {
			fs_devices_close(out);
			return err;
		}
	}
	return 0;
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
