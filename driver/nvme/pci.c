/* PCI addresses, and what sysfs says about the devices behind them. */
#include "driver/nvme/pci.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RESOURCE_IS_MEMORY 0x200 /* the kernel's IORESOURCE_MEM */

/* Reads `least` to `most` hexadecimal digits and the character after them. */
static bool take_hex(const char **text, size_t least, size_t most, char end, unsigned long *value)
{
	size_t ndigits = strspn(*text, "0123456789abcdefABCDEF");

	if (ndigits < least || ndigits > most || (*text)[ndigits] != end)
		return false;
	*value = strtoul(*text, NULL, 16);
	*text += ndigits + 1;
	return true;
}

bool pci_parse_address(const char *text, struct pci_address *out)
{
	unsigned long domain = 0, bus, slot, function;

	take_hex(&text, 4, 8, ':', &domain);
	if (!take_hex(&text, 2, 2, ':', &bus) || !take_hex(&text, 2, 2, '.', &slot) ||
	    !take_hex(&text, 1, 1, '\0', &function) || slot > 31 || function > 7)
		return false;
	if (out)
		snprintf(out->text, sizeof(out->text), "%04x:%02x:%02x.%x", (unsigned)domain,
			 (unsigned char)bus, (unsigned)slot, (unsigned)function);
	return true;
}

__attribute__((format(printf, 3, 0))) static bool make_path(char path[PATH_MAX], const char *root,
							    const char *format, va_list args)
{
	int used = snprintf(path, PATH_MAX, "%s", root);

	return used < PATH_MAX &&
	       vsnprintf(path + used, (size_t)(PATH_MAX - used), format, args) < PATH_MAX - used;
}

struct sysfs_text sysfs_read(const char *root, const char *format, ...)
{
	struct sysfs_text out = { "" };
	char path[PATH_MAX];
	va_list args;
	ssize_t got;
	int fd;

	va_start(args, format);
	fd = make_path(path, root, format, args) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
	va_end(args);
	if (fd < 0)
		return out;
	got = read(fd, out.text, sizeof(out.text) - 1);
	close(fd);
	if (got > 0 && out.text[got - 1] == '\n')
		out.text[got - 1] = '\0';
	return out;
}

struct sysfs_text sysfs_link(const char *root, const char *format, ...)
{
	struct sysfs_text out = { "" }, target = { "" };
	char path[PATH_MAX];
	va_list args;

	va_start(args, format);
	if (make_path(path, root, format, args) &&
	    readlink(path, target.text, sizeof(target.text) - 1) > 0)
		snprintf(out.text, sizeof(out.text), "%s", basename(target.text));
	va_end(args);
	return out;
}

glob_t sysfs_glob(const char *root, const char *format, ...)
{
	char quoted[PATH_MAX], pattern[PATH_MAX];
	glob_t found = { 0 };
	size_t len = 0;
	va_list args;

	for (; *root && len + 2 < sizeof(quoted); root++) {
		if (strchr("*?[\\", *root))
			quoted[len++] = '\\';
		quoted[len++] = *root;
	}
	quoted[len] = '\0';
	va_start(args, format);
	if (make_path(pattern, quoted, format, args))
		glob(pattern, 0, NULL, &found);
	va_end(args);
	return found;
}

unsigned pci_class(const char *root, const char *address)
{
	return (unsigned)strtoul(sysfs_read(root, PCI_DEVICES "/%s/class", address).text, NULL, 16);
}

uint32_t pci_id(const char *root, const char *address)
{
	return (uint32_t)(strtoul(sysfs_read(root, PCI_DEVICES "/%s/vendor", address).text, NULL,
				  16)
				  << 16 |
			  strtoul(sysfs_read(root, PCI_DEVICES "/%s/device", address).text, NULL,
				  16));
}

struct sysfs_text pci_driver(const char *root, const char *address)
{
	return sysfs_link(root, PCI_DEVICES "/%s/driver", address);
}

/* Each line of a `resource` file has a first address, a last one, and flags. Anyone may read it,
 * whereas /proc/iomem shows its addresses to root alone. */
void pci_list_windows(const char *root, pci_range_visitor *visit)
{
	glob_t files = sysfs_glob(root, PCI_DEVICES "/*/resource");

	for (size_t i = 0; i < files.gl_pathc; i++) {
		struct sysfs_text lines = sysfs_read("", "%s", files.gl_pathv[i]);

		for (char *rest = lines.text, *line; (line = strsep(&rest, "\n"));) {
			uint64_t first = strtoull(line, &line, 16),
				 last = strtoull(line, &line, 16);

			if (strtoull(line, NULL, 16) & RESOURCE_IS_MEMORY && last > first)
				visit(first, last);
		}
	}
	globfree(&files);
}

int pci_check_nvme(const char *root, const char *address, struct diag *diag)
{
	unsigned class = pci_class(root, address);

	if (!class)
		return diag_set(
			diag, -ENODEV,
			"%s: no such PCI device; `gpunvme doctor` lists the NVMe controllers",
			address);
	if (class != PCI_CLASS_NVME)
		return diag_set(diag, -ENODEV,
				"%s: not an NVMe controller (its class is %06x); "
				"`gpunvme doctor` lists those that are",
				address, class);
	return 0;
}

int pci_check_bound(const char *root, const char *address, struct diag *diag)
{
	struct sysfs_text driver = pci_driver(root, address);

	if (!strcmp(driver.text, "vfio-pci"))
		return 0;
	return diag_set(diag, -ENXIO,
			"%s: not bound to vfio-pci (its driver is %s); run "
			"`gpunvme bind %s`",
			address, *driver.text ? driver.text : "none", address);
}

int pci_check_iommu(const char *root, const char *address, struct diag *diag)
{
	struct sysfs_text group = sysfs_link(root, PCI_DEVICES "/%s/iommu_group", address);

	if (!*group.text ||
	    !strcmp(sysfs_read(root, PCI_DEVICES "/%s/iommu_group/name", address).text,
		    "vfio-noiommu"))
		return diag_set(diag, -ENOTSUP, "%s: no IOMMU covers it; " PCI_IOMMU_FIX, address);
	return (int)(strtoul(group.text, NULL, 10) & INT_MAX);
}

/* The drivers that leave their device's DMA to whoever owns the group. */
static bool shares_its_group(const char *driver)
{
	return !*driver || strstr(driver, "vfio") || !strcmp(driver, "pci-stub") ||
	       !strcmp(driver, "pcieport");
}

int pci_check_group(const char *root, const char *address, const struct pci_address *also,
		    size_t nalso, struct diag *diag)
{
	glob_t group = sysfs_glob(root, PCI_DEVICES "/%s/iommu_group/devices/*", address);
	int err = 0;

	for (size_t i = 0; i < group.gl_pathc && !err; i++) {
		const char *other = basename(group.gl_pathv[i]);
		struct sysfs_text driver = pci_driver(root, other);
		bool harmless = !strcmp(other, address) || shares_its_group(driver.text);

		for (size_t j = 0; j < nalso; j++)
			harmless |= !strcmp(other, also[j].text);
		if (!harmless)
			err = diag_set(
				diag, -EPERM,
				"%s: its IOMMU group is not viable, because %s in it is bound "
				"to %s; bind that to vfio-pci too, or move the SSD to a slot "
				"with a group of its own",
				address, other, driver.text);
	}
	globfree(&group);
	return err;
}
