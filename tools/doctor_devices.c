/* gpunvme doctor: each GPU and NVMe controller, and the PCIe tree between them. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/pci_regs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/units.h"
#include "common/util.h"
#include "driver/nvme/pci.h"
#include "tools/doctor.h"

#define CLASS_DISPLAY 0x03
#define VENDOR_NVIDIA "0x10de"
#define ENOUGH_BAR1_BYTES GIB

static bool is_gpu(const struct doctor *doctor, const char *address)
{
	return pci_class(doctor->root, address) >> 16 == CLASS_DISPLAY &&
	       !strcmp(sysfs_read(doctor->root, PCI_DEVICES "/%s/vendor", address).text,
		       VENDOR_NVIDIA);
}

/* `resource` has a line for each BAR: its first address, its last, and flags. */
static uint64_t bar1_bytes(const struct doctor *doctor, const char *address)
{
	struct sysfs_text table = sysfs_read(doctor->root, PCI_DEVICES "/%s/resource", address);
	char *line = strchr(table.text, '\n');
	uint64_t first = line ? strtoull(line, &line, 16) : 0;
	uint64_t last = line ? strtoull(line, NULL, 16) : 0;

	return last > first ? last - first + 1 : 0;
}

static void check_gpu(struct doctor *doctor, const char *address)
{
	struct sysfs_text domain =
		sysfs_read(doctor->root, PCI_DEVICES "/%s/iommu_group/type", address);
	uint64_t size_bytes = bar1_bytes(doctor, address);

	if (size_bytes >= ENOUGH_BAR1_BYTES)
		doctor_report(doctor, "bar1", VERDICT_OK, NULL, "GPU %s: BAR1 is %s", address,
			      units_size(size_bytes).text);
	else
		doctor_report(
			doctor, "bar1", VERDICT_LIMIT,
			"turn on Above 4G Decoding and Resizable BAR in the firmware",
			"GPU %s: BAR1 is %s, and an SSD can fill no more of its memory in place",
			address, units_size(size_bytes).text);
	if (!*domain.text || !strcmp(domain.text, "identity"))
		doctor_report(doctor, "iommu-mode", VERDICT_OK, NULL,
			      "GPU %s: its DMA is not translated", address);
	else
		doctor_report(doctor, "iommu-mode", VERDICT_LIMIT, "boot with `iommu=pt`",
			      "GPU %s: its IOMMU domain is %s, which drops its stores to doorbells",
			      address, domain.text);
}

/* The driver's messages are "cause; fix". */
static void report_refusal(struct doctor *doctor, const char *check, struct diag *diag)
{
	char *fix = strstr(diag->text, "; ");

	if (fix)
		*fix = '\0';
	doctor_report(doctor, check, VERDICT_LIMIT, fix ? fix + 2 : NULL, "SSD %s", diag->text);
}

static void check_binding(struct doctor *doctor, const char *address, int group)
{
	struct sysfs_text driver = pci_driver(doctor->root, address);
	char node[PATH_MAX];
	struct diag fix;

	snprintf(node, sizeof(node), "%s/dev/vfio/%d", doctor->root, group);
	if (pci_check_bound(doctor->root, address, NULL)) {
		diag_format(
			&fix,
			"if it is to hold a volume, run `gpunvme bind %s`, which refuses an SSD "
			"that is in use",
			address);
		doctor_report(doctor, "vfio", VERDICT_LIMIT, fix.text,
			      "SSD %s: its driver is %s, so a volume on it gets proxy", address,
			      *driver.text ? driver.text : "none");
	} else if (access(node, R_OK | W_OK)) {
		const char *why = strerror(errno);

		diag_format(
			&fix,
			"mount as root, or have root run `gpunvme bind --owner USER %s`; give a "
			"container /dev/vfio",
			address);
		doctor_report(doctor, "vfio", VERDICT_LIMIT, fix.text, "SSD %s: /dev/vfio/%d: %s",
			      address, group, why);
	} else {
		doctor_report(doctor, "vfio", VERDICT_OK, NULL, "SSD %s: bound to vfio-pci",
			      address);
	}
}

/* Returns whether a port sends its device's requests up to the IOMMU, or -1 if that can't be read:
 * only root sees extended capabilities. */
static int redirects_requests(const char *port_path)
{
	uint32_t config[PCI_CFG_SPACE_EXP_SIZE / 4], off = PCI_CFG_SPACE_SIZE;
	char path[PATH_MAX];
	ssize_t got = -1;
	int fd;

	snprintf(path, sizeof(path), "%.*s/config", PATH_MAX - 8, port_path);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd >= 0) {
		got = read(fd, config, sizeof(config));
		close(fd);
	}
	if (got < PCI_CFG_SPACE_SIZE)
		return -1;
	/* The count ends a list that loops. */
	for (size_t i = 0; i < ARRAY_SIZE(config) && off >= PCI_CFG_SPACE_SIZE && off + 8 <= got;
	     i++) {
		if (PCI_EXT_CAP_ID(config[off / 4]) == PCI_EXT_CAP_ID_ACS)
			return (config[off / 4 + 1] >> 16 & PCI_ACS_RR) != 0;
		off = PCI_EXT_CAP_NEXT(config[off / 4]);
	}
	return 0;
}

/* Cuts the last component off a device's path. True if what is left is a PCI bridge. */
static bool go_up(char *path)
{
	char *slash = strrchr(path, '/');

	if (slash)
		*slash = '\0';
	return slash && pci_parse_address(basename(path), NULL);
}

/* A switch routes by address. The SSD's are virtual, so unless the switch's downstream port sends
 * them up, one that falls in a neighbour's window goes there. Going up from the SSD, bridges come
 * in pairs, a downstream and an upstream port for each switch, and then the root port. */
static void check_acs(struct doctor *doctor, const char *address, const char *link)
{
	char path[PATH_MAX], port[PATH_MAX];
	int redirects = 1;

	if (!realpath(link, path))
		return;
	while (redirects > 0 && go_up(path)) {
		memcpy(port, path, sizeof(port));
		if (!go_up(path))
			break;
		redirects = redirects_requests(port);
	}
	if (redirects > 0)
		doctor_report(doctor, "acs", VERDICT_OK, NULL,
			      "SSD %s: all of its DMA passes the IOMMU", address);
	else if (redirects < 0)
		doctor_report(doctor, "acs", VERDICT_NOTE, "run this as root",
			      "SSD %s: the ACS settings of switch port %s cannot be read", address,
			      basename(port));
	else
		doctor_report(
			doctor, "acs", VERDICT_LIMIT,
			"turn ACS on in the firmware, and drop `pci=disable_acs_redir` and any "
			"script that clears it",
			"SSD %s: switch port %s does not redirect requests, so DMA may bypass "
			"the IOMMU",
			address, basename(port));
}

/* Cuts a device's path down to its host bridge's, such as /sys/devices/pci0000:00. */
static void find_host_bridge(const char *link, char path[PATH_MAX])
{
	if (!realpath(link, path))
		*path = '\0';
	while (go_up(path))
		continue;
}

static void check_topology(struct doctor *doctor, const char *address, const char *link,
			   const glob_t *devices)
{
	struct sysfs_text node = sysfs_read(doctor->root, PCI_DEVICES "/%s/numa_node", address);
	char bridge[PATH_MAX], other_bridge[PATH_MAX];
	const char *nearest = NULL;
	int best = -1;

	find_host_bridge(link, bridge);
	for (size_t i = 0; i < devices->gl_pathc; i++) {
		const char *gpu = basename(devices->gl_pathv[i]);
		int nearness;

		if (!is_gpu(doctor, gpu))
			continue;
		find_host_bridge(devices->gl_pathv[i], other_bridge);
		nearness = !strcmp(bridge, other_bridge)
				   ? 2
				   : !strcmp(node.text, sysfs_read(doctor->root,
								   PCI_DEVICES "/%s/numa_node", gpu)
								.text);
		if (nearness > best) {
			best = nearness;
			nearest = gpu;
		}
	}
	if (best > 0)
		doctor_report(doctor, "topology", VERDICT_OK, NULL,
			      "SSD %s: shares a %s with GPU %s", address,
			      best == 2 ? "host bridge" : "NUMA node", nearest);
	else if (nearest)
		doctor_report(
			doctor, "topology", VERDICT_LIMIT, "move the SSD to a slot of a GPU's CPU",
			"SSD %s: every GPU is on another NUMA node, where peer DMA is slow or "
			"does not work",
			address);
}

static void check_ssd(struct doctor *doctor, const char *link, const glob_t *devices)
{
	const char *address = basename(link);
	struct diag diag;
	int group = pci_check_iommu(doctor->root, address, &diag);

	if (group < 0) {
		report_refusal(doctor, "vfio", &diag);
		return;
	}
	check_binding(doctor, address, group);
	if (pci_check_group(doctor->root, address, NULL, 0, &diag))
		report_refusal(doctor, "group", &diag);
	else
		doctor_report(doctor, "group", VERDICT_OK, NULL,
			      "SSD %s: no other driver is in its IOMMU group, %d", address, group);
	check_acs(doctor, address, link);
	check_topology(doctor, address, link, devices);
}

void doctor_check_devices(struct doctor *doctor)
{
	glob_t devices = sysfs_glob(doctor->root, PCI_DEVICES "/*");
	unsigned ngpus = 0, nssds = 0;

	for (size_t i = 0; i < devices.gl_pathc; i++) {
		if (is_gpu(doctor, basename(devices.gl_pathv[i]))) {
			check_gpu(doctor, basename(devices.gl_pathv[i]));
			ngpus++;
		}
	}
	if (!ngpus)
		doctor_report(doctor, "gpu", VERDICT_LIMIT,
			      "fit one, or pass one through to this guest",
			      "no NVIDIA GPU on the PCI bus");
	for (size_t i = 0; i < devices.gl_pathc; i++) {
		if (pci_class(doctor->root, basename(devices.gl_pathv[i])) == PCI_CLASS_NVME) {
			check_ssd(doctor, devices.gl_pathv[i], &devices);
			nssds++;
		}
	}
	if (!nssds)
		doctor_report(
			doctor, "ssd", VERDICT_LIMIT,
			"fit a spare NVMe SSD; until then, a volume in an image file gets proxy",
			"no NVMe controller on the PCI bus");
	globfree(&devices);
}
