/* gpunvme label: changes a volume's label, through its daemon if it is mounted. */
#include <stdio.h>
#include <stdlib.h>

#include "fs/core/admin_ioctl.h"
#include "fs/core/device_names.h"
#include "tools/commands.h"

static int relabel(const char *label, const char *const *names, size_t count, struct diag *diag)
{
	struct admin_change change = { 0 };
	struct fs_devices devices;
	int err;

	snprintf(change.label, sizeof(change.label), "%s", label);
	err = admin_change_mounted(names, count, ADMIN_LABEL_IOCTL, &change, diag);
	if (err <= 0)
		return err;
	err = fs_devices_find(names, count, BLOCK_OPEN_WRITE, &devices, diag);
	err = err ?: fs_relabel(devices.devs, devices.count, label, diag);
	fs_devices_close(&devices);
	return err;
}

int command_label(int argc, char **argv)
{
	static const struct option options[] = { { "help", no_argument, NULL, 'h' }, { 0 } };
	int option = command_next_option(argc, argv, ":h", options);
	struct device_names names;
	struct diag diag;

	if (option)
		return option == 'h' ? command_help(*argv) : EXIT_USAGE;
	if (argc - optind < 2)
		return command_fail(EXIT_USAGE, "label: give the label, and then a mount point or "
						"the volume's devices");
	if (device_names_parse(argv + optind + 1, argc - optind - 1, &names, &diag) ||
	    relabel(argv[optind], names.names, names.count, &diag))
		return command_fail(EXIT_FAILURE, "%s", diag.text);
	return 0;
}
