/* resize.gpunvme: grows a volume over its devices. */
#include <stdio.h>
#include <stdlib.h>

#include "common/option.h"
#include "common/units.h"
#include "fs/core/admin_ioctl.h"
#include "fs/core/device_names.h"
#include "fs/core/volume/key.h"
#include "gpunvme.h"

static const char help[] =
	"usage: resize.gpunvme [--key-file FILE] MOUNT|DEV...\n"
	"\n"
	"Grows a gpunvme volume, so that it uses as much of each member as the smallest now has.\n"
	"Grow the members first: an image with `truncate -s SIZE`. Name the mount point of a volume\n"
	"that is mounted, which stays in use; or else every device, with spaces or commas between.\n"
	"A volume cannot shrink.\n"
	"\n"
	"  --key-file FILE  the key of an encrypted volume that is not mounted\n";

static int size_now(const struct fs_devices *devices, const struct fs_key *key,
		    struct fs_info *info, struct diag *diag)
{
	struct fs_options options = { .read_only = true, .key = key };
	struct fs *fs;
	int err = fs_open(devices->devs, devices->count, &options, &fs, diag);

	if (err)
		return err;
	fs_get_info(fs, info);
	return fs_close(fs);
}

static int grow_devices(const struct device_names *names, const char *key_file,
			struct admin_change *change, struct diag *diag)
{
	struct fs_devices devices;
	struct fs_key *key;
	int err = fs_devices_find(names->names, names->count, BLOCK_OPEN_WRITE, &devices, diag);

	if (err)
		return err;
	err = key_obtain(&devices, key_file, "--key-file", &key, diag);
	err = err ?: size_now(&devices, key, &change->before, diag);
	err = err ?: fs_grow(devices.devs, devices.count, key, &change->after, diag);
	key_free(key);
	fs_devices_close(&devices);
	return err;
}

static int resize(char **words, int nwords, const char *key_file, struct diag *diag)
{
	struct admin_change change = { 0 };
	struct device_names names;
	int err = device_names_parse(words, nwords, &names, diag);

	if (!err)
		err = admin_change_mounted(names.names, names.count, ADMIN_GROW_IOCTL, &change,
					   diag);
	if (err > 0)
		err = grow_devices(&names, key_file, &change, diag);
	if (err)
		return err;
	if (change.after.size_bytes > change.before.size_bytes)
		printf("grew from %s to %s\n", units_size(change.before.size_bytes).text,
		       units_size(change.after.size_bytes).text);
	else
		printf("still %s: to grow it, grow every member first\n",
		       units_size(change.after.size_bytes).text);
	return 0;
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "key-file", required_argument, NULL, 'k' },
		{ "help", no_argument, NULL, 'h' },
		{ "version", no_argument, NULL, 'V' },
		{ 0 },
	};
	const char *key_file = NULL;
	struct diag diag;
	int option;

	while ((option = option_next(argc, argv, ":hV", options, &diag)) == 'k')
		key_file = optarg;
	if (option == 'h' || option == 'V')
		return fputs(option == 'h' ? help : "resize.gpunvme " GNV_VERSION_STRING "\n",
			     stdout) < 0;
	if (!option && !resize(argv + optind, argc - optind, key_file, &diag))
		return EXIT_SUCCESS;
	fprintf(stderr, "resize.gpunvme: %s\n", diag.text);
	return EXIT_FAILURE;
}
