/* gpunvme info: what a device's header says about its volume, its place there, and who has it. */
#include <blkid.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
#include <uuid.h>

#include "common/util.h"
#include "driver/block/file.h"
#include "driver/nvme/pci.h"
#include "fs/core/admin_ioctl.h"
#include "fs/core/device_names.h"
#include "tools/commands.h"
#include "tools/json.h"

struct device {
	const char *name;
	bool is_mounted_here;
	struct fs_device_info info;
	struct mount_entry mount;
};

/* It takes no lock, since the volume may be mounted. Another host's writes miss our page cache. */
static int read_file(const char *path, struct fs_device_info *info, struct diag *diag)
{
	static const struct block_ops ops;
	struct block_dev dev = { .ops = &ops, .name = path };
	struct stat st;
	int err;

	if (stat(path, &st))
		return diag_set(diag, -errno, "%s: %m", path);
	dev.is_file = S_ISREG(st.st_mode);
	if (!dev.is_file && !S_ISBLK(st.st_mode))
		return diag_set(diag, -ENOTBLK,
				"%s: name an image file, a block device or a PCI address", path);
	dev.fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	if (dev.fd < 0)
		return diag_set(diag, -errno, "%s: %m", path);
	dev.size_bytes = (uint64_t)MAX(lseek(dev.fd, 0, SEEK_END), 0);
	block_file_go_direct(&dev);
	err = fs_identify(&dev, info, diag);
	close(dev.fd);
	return err;
}

static int read_controller(const char *address, struct fs_device_info *info, struct diag *diag)
{
	struct block_dev *dev = NULL;
	int err = block_open(address, 0, &dev, diag) ?: fs_identify(dev, info, diag);

	block_close(dev);
	return err;
}

static int examine(struct device *device, struct diag *diag)
{
	struct admin_device reply = { 0 };
	int err = 0, found = admin_find_device(device->name, &device->mount, &reply);

	device->is_mounted_here = found >= 0;
	if (!pci_parse_address(device->name, NULL))
		err = read_file(device->name, &device->info, diag);
	else if (found) /* only its daemon can reach a controller that is mounted */
		err = read_controller(device->name, &device->info, diag);
	else
		device->info = reply.info;
	if (!found)
		device->info.volume = reply.info.volume;
	return err;
}

/* Only one of a volume's devices may know its size and use. */
static const struct fs_info *find_sizes(const struct device *device, const struct device *all,
					int count)
{
	const struct fs_info *own = &device->info.volume;

	for (int i = 0; i < count && !own->size_bytes; i++)
		if (all[i].info.volume.size_bytes &&
		    !uuid_compare(all[i].info.volume.uuid, own->uuid))
			return &all[i].info.volume;
	return own;
}

static json_t *describe(const struct device *device, const struct fs_info *sizes)
{
	const struct fs_device_info *info = &device->info;
	json_t *report = json_object();
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(info->volume.uuid, uuid);
	json_object_set_new(report, "device", json_text(device->name));
	json_object_set_new(report, "label", json_text(info->volume.label));
	json_object_set_new(report, "uuid", json_string(uuid));
	json_set_count(report, "format", info->version);
	json_object_set_new(report, "role", json_string(info->member ? "member" : "metadata"));
	if (info->member)
		json_set_count(report, "member", info->member);
	json_set_count(report, "members", info->volume.nmembers);
	json_object_set_new(report, "metadata_device", json_boolean(info->volume.has_meta));
	json_set_count(report, "stripe_bytes", info->volume.stripe_bytes);
	if (sizes->size_bytes) {
		json_set_count(report, "size_bytes", sizes->size_bytes);
		json_set_count(report, "used_bytes", sizes->used_bytes);
	}
	json_object_set_new(report, "encrypted", json_boolean(info->volume.encrypted));
	json_object_set_new(report, "header_at_end", json_boolean(info->has_tail));
	json_object_set_new(report, "in_use", json_boolean(info->owned || device->is_mounted_here));
	if (device->is_mounted_here)
		json_object_set_new(report, "mounted_on", json_text(device->mount.path));
	if (info->owned) {
		json_object_set_new(report, "owner_host", json_text(info->owner_host));
		json_object_set_new(report, "owner_program", json_text(info->owner_program));
		json_set_count(report, "owner_pid", info->owner_pid);
	}
	return report;
}

static void print_all(const struct device *devices, int count, bool as_json)
{
	json_t *reports = json_array(), *report;
	size_t index;

	for (int i = 0; i < count; i++)
		json_array_append_new(
			reports, describe(&devices[i], find_sizes(&devices[i], devices, count)));
	if (as_json)
		json_print(reports, true);
	for (index = 0; !as_json && (report = json_array_get(reports, index)); index++) {
		fputs(index ? "\n" : "", stdout);
		json_print(report, false);
	}
	json_decref(reports);
}

static int report_on(char **words, int nwords, bool as_json)
{
	struct device *devices = NULL, *grown;
	int count = 0, status = 0;

	/* A word at a time, since they may be more devices than one volume has. */
	for (int i = 0; i < nwords; i++) {
		struct device_names names;
		struct diag diag;

		if (device_names_parse(words + i, 1, &names, &diag)) {
			status = command_fail(EXIT_FAILURE, "%s", diag.text);
			continue;
		}
		grown = reallocarray(devices, (size_t)count + names.count, sizeof(*devices));
		if (!grown) {
			status = command_fail(EXIT_FAILURE, "out of memory");
			break;
		}
		devices = grown;
		for (size_t j = 0; j < names.count; j++) {
			devices[count] = (struct device){ .name = names.names[j] };
			if (examine(&devices[count], &diag))
				status = command_fail(EXIT_FAILURE, "%s", diag.text);
			else
				count++;
		}
	}
	print_all(devices, count, as_json);
	free(devices);
	return status;
}

bool command_describe_device(const char *name, bool as_json)
{
	struct device device = { .name = name };
	json_t *report;

	if (examine(&device, NULL))
		return false;
	report = describe(&device, &device.info.volume);
	json_print(report, as_json);
	json_decref(report);
	return true;
}

/* The properties that udev's blkid gives for the file systems that it knows. */
static int print_for_udev(const char *path)
{
	char uuid[UUID_STR_LEN], safe[4 * (FS_LABEL_MAX + 2)], encoded[sizeof(safe)];
	struct fs_device_info info = { 0 };

	if (read_file(path, &info, NULL))
		return EXIT_FAILURE;
	uuid_unparse_lower(info.volume.uuid, uuid);
	printf("ID_FS_TYPE=" MOUNT_SUBTYPE "\nID_FS_USAGE=filesystem\nID_FS_VERSION=%u\n"
	       "ID_FS_UUID=%s\nID_FS_UUID_ENC=%s\n",
	       info.version, uuid, uuid);
	if (*info.volume.label && !blkid_safe_string(info.volume.label, safe, sizeof(safe)) &&
	    !blkid_encode_string(info.volume.label, encoded, sizeof(encoded)))
		printf("ID_FS_LABEL=%s\nID_FS_LABEL_ENC=%s\n", safe, encoded);
	return 0;
}

int command_info(int argc, char **argv)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, 'j' },
		{ "udev", no_argument, NULL, 'u' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	int option, format = 0;

	while ((option = command_next_option(argc, argv, ":h", options))) {
		if (option < 0 || option == 'h')
			return option < 0 ? EXIT_USAGE : command_help(*argv);
		format = option;
	}
	if (optind == argc || (format == 'u' && optind != argc - 1))
		return command_fail(EXIT_USAGE, "info: name %s; see `gpunvme info --help`",
				    format == 'u' ? "one device" : "a device");
	return format == 'u' ? print_for_udev(argv[optind])
			     : report_on(argv + optind, argc - optind, format == 'j');
}
