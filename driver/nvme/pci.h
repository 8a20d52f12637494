/* PCI addresses, and what sysfs says about the devices behind them.
 *
 * `root` is put before every absolute path: "" for this machine, or a folder that holds a copy of
 * another's /sys, /proc and /dev. */
#ifndef DRIVER_NVME_PCI_H
#define DRIVER_NVME_PCI_H

#include <glob.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/diag.h"

#define PCI_DEVICES "/sys/bus/pci/devices"
#define PCI_CLASS_NVME 0x010802
#define PCI_IOMMU_FIX                                                                              \
	"turn on VT-d or AMD-Vi in the firmware, and boot with `intel_iommu=on iommu=pt` "         \
	"(`iommu=pt` alone on AMD)"

/* As sysfs spells it: 0000:01:00.0. */
struct pci_address {
	char text[20];
};

/* Takes 0000:01:00.0 and 01:00.0, in either case. `out` may be NULL. */
bool pci_parse_address(const char *text, struct pci_address *out);

struct sysfs_text {
	char text[4096];
};

/* A file's start without its last newline, or "" if it can't be read. */
__attribute__((format(printf, 2, 3))) struct sysfs_text sysfs_read(const char *root,
								   const char *format, ...);

/* The last component of a link's target, or "" if there is no link. */
__attribute__((format(printf, 2, 3))) struct sysfs_text sysfs_link(const char *root,
								   const char *format, ...);

/* The paths that match a pattern, sorted; perhaps none. `root` is no pattern. Call globfree(). */
__attribute__((format(printf, 2, 3))) glob_t sysfs_glob(const char *root, const char *format, ...);

/* Class, subclass and interface; 0 when there is no such device. */
unsigned pci_class(const char *root, const char *address);

/* The vendor's ID, above the device's. */
uint32_t pci_id(const char *root, const char *address);

/* "" when the device has none. */
struct sysfs_text pci_driver(const char *root, const char *address);

typedef void pci_range_visitor(uint64_t first, uint64_t last);

/* Visits every memory BAR, and every window that a bridge forwards. They overlap. */
void pci_list_windows(const char *root, pci_range_visitor *visit);

/* The checks that VFIO's own errors don't explain. Each fails with the cause and the fix. */
int pci_check_nvme(const char *root, const char *address, struct diag *diag);
int pci_check_bound(const char *root, const char *address, struct diag *diag);

/* Returns the number of the device's IOMMU group. */
int pci_check_iommu(const char *root, const char *address, struct diag *diag);

/* Fails if another device in the group has a driver that does DMA of its own, unless it is one of
 * `also`, which are about to be bound too. */
int pci_check_group(const char *root, const char *address, const struct pci_address *also,
		    size_t nalso, struct diag *diag);

#endif
