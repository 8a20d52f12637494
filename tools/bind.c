/* gpunvme bind and unbind: move NVMe controllers between the kernel's driver and vfio-pci. */
#include "tools/bind.h"

#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <limits.h>
#include <pwd.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver/nvme/pci.h"
#include "tools/commands.h"

#define MAX_CONTROLLERS 128

struct move {
	const char *root;
	const char *driver; /* to move to */
	bool to_vfio;
	const struct passwd *owner;
	struct pci_address addresses[MAX_CONTROLLERS];
	size_t naddresses;
	struct diag diag;
};

const char *bind_system_root(void)
{
	const char *root = secure_getenv("GPUNVME_SYSROOT");

	return root ? root : "";
}

static bool has_driver(const struct move *move, const char *address, const char *driver)
{
	return !strcmp(pci_driver(move->root, address).text, driver);
}

/* Writes a line to a file under /sys/bus/pci: the device's, or with no address the bus's. */
static int put(const struct move *move, const char *address, const char *file, const char *line)
{
	char path[PATH_MAX];
	int fd, err;

	snprintf(path, sizeof(path), "%s%s/%s/%s", move->root, address ? PCI_DEVICES : "/sys/bus",
		 address ? address : "pci", file);
	fd = open(path, O_WRONLY | O_TRUNC | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	err = dprintf(fd, "%s\n", line) < 0 ? -errno : 0;
	close(fd);
	return err;
}

static int check_device(struct move *move, const char *address)
{
	struct diag *diag = &move->diag;
	char path[PATH_MAX];
	int err = pci_check_nvme(move->root, address, diag);

	if (!err && move->to_vfio) {
		err = pci_check_iommu(move->root, address, diag);
		if (err >= 0)
			err = pci_check_group(move->root, address, move->addresses,
					      move->naddresses, diag);
	}
	if (err || has_driver(move, address, move->driver))
		return err;
	snprintf(path, sizeof(path), "%s" PCI_DEVICES "/%s/driver_override", move->root, address);
	if (access(path, W_OK))
		return diag_set(
			diag, -errno,
			"%s: cannot change its driver: %s; run as root, outside any container",
			address, strerror(errno));
	if (strtoul(sysfs_read(move->root, PCI_DEVICES "/%s/sriov_numvfs", address).text, NULL, 10))
		return diag_set(
			diag, -EBUSY,
			"%s: in use: it has virtual functions, which would lose their disks; "
			"write 0 to its sriov_numvfs first",
			address);
	if (has_driver(move, address, "nvme"))
		return bind_check_idle_on_kernel(move->root, address, diag);
	if (has_driver(move, address, "vfio-pci"))
		return bind_check_idle_on_vfio(move->root, address, diag);
	if (has_driver(move, address, "") || has_driver(move, address, "pci-stub"))
		return 0;
	return diag_set(diag, -EBUSY,
			"%s: cannot tell whether %s is using it; unbind it from that driver first",
			address, pci_driver(move->root, address).text);
}

static int load_driver(struct move *move)
{
	char *argv[] = { "modprobe", (char *)move->driver, NULL };
	char path[PATH_MAX];
	pid_t child;

	snprintf(path, sizeof(path), "%s/sys/bus/pci/drivers/%s", move->root, move->driver);
	if (access(path, F_OK) && !*move->root &&
	    !posix_spawnp(&child, argv[0], NULL, NULL, argv, environ))
		waitpid(child, NULL, 0);
	if (access(path, F_OK))
		return diag_set(
			&move->diag, -ENOENT,
			"the %s driver is not loaded; install the kernel's modules, and run "
			"`modprobe %s`",
			move->driver, move->driver);
	return 0;
}

/* An empty override leaves the choice to the kernel, which picks nvme. */
static int rebind(const struct move *move, const char *address, const char *override)
{
	int err = put(move, address, "driver_override", override);

	if (!err && !has_driver(move, address, ""))
		err = put(move, address, "driver/unbind", address);
	return err ? err : put(move, NULL, "drivers_probe", address);
}

static int move_device(struct move *move, const char *address)
{
	struct sysfs_text old = sysfs_read(move->root, PCI_DEVICES "/%s/driver_override", address);
	int err;

	if (has_driver(move, address, move->driver))
		return 0;
	err = rebind(move, address, move->to_vfio ? move->driver : "");
	if (!err && has_driver(move, address, move->driver))
		return 0;
	rebind(move, address, strcmp(old.text, "(null)") != 0 ? old.text : "");
	return diag_set(&move->diag, -EIO, "%s: %s did not take it%s%s; see dmesg", address,
			move->driver, err ? ": " : "", err ? strerror(-err) : "");
}

/* The node, unlike a file in sysfs, goes away with the binding, and the user's power with it. */
static int give_to_owner(struct move *move, const char *address)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/dev/vfio/%d", move->root,
		 pci_check_iommu(move->root, address, NULL));
	if (chown(path, move->owner->pw_uid, move->owner->pw_gid))
		return diag_set(&move->diag, -errno, "%s: %s: %s", address, path, strerror(errno));
	return 0;
}

/* Every controller is checked before any is moved, and again just before its own move: the others
 * can take seconds each, in which something may mount it. */
static int run(struct move *move)
{
	int err = 0;

	for (size_t i = 0; i < move->naddresses && !err; i++)
		err = check_device(move, move->addresses[i].text);
	if (!err)
		err = load_driver(move);
	for (size_t i = 0; i < move->naddresses && !err; i++) {
		const char *address = move->addresses[i].text;

		err = check_device(move, address);
		if (!err)
			err = move_device(move, address);
		if (!err && move->owner)
			err = give_to_owner(move, address);
		if (!err)
			printf("%s: bound to %s\n", address, move->driver);
	}
	return err;
}

static int parse_and_run(struct move *move, int argc, char **argv)
{
	/* The first is bind's alone. */
	static const struct option options[] = { { "owner", required_argument, NULL, 'o' },
						 { "help", no_argument, NULL, 'h' },
						 { 0 } };
	int option;

	while ((option = command_next_option(argc, argv, ":h", options + !move->to_vfio))) {
		if (option != 'o')
			return option == 'h' ? command_help(*argv) : EXIT_USAGE;
		move->owner = getpwnam(optarg);
		if (!move->owner)
			return command_fail(EXIT_USAGE, "%s: no such user", optarg);
	}
	if (optind == argc || argc - optind > MAX_CONTROLLERS)
		return command_fail(EXIT_USAGE,
				    "%s: name 1 to %d PCI addresses; `gpunvme doctor` lists them",
				    *argv, MAX_CONTROLLERS);
	for (int i = optind; i < argc; i++)
		if (!pci_parse_address(argv[i], &move->addresses[move->naddresses++]))
			return command_fail(EXIT_USAGE,
					    "%s: not a PCI address, such as 0000:01:00.0; "
					    "`gpunvme doctor` lists them",
					    argv[i]);
	move->root = bind_system_root();
	return run(move) ? command_fail(EXIT_FAILURE, "%s", move->diag.text) : 0;
}

int command_bind(int argc, char **argv)
{
	struct move move = { .driver = "vfio-pci", .to_vfio = true };

	return parse_and_run(&move, argc, argv);
}

int command_unbind(int argc, char **argv)
{
	struct move move = { .driver = "nvme" };

	return parse_and_run(&move, argc, argv);
}
