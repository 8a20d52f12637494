/* What a device's header says: its volume, its place in that, and who has it. */
#include "tools/stat_device.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
#include <uuid.h>

#include "driver/block/file.h"
#include "fs/core/fs.h"
#include "tools/commands.h"
#include "tools/json.h"

static void print_device(const char *path, const struct fs_device_info *info, bool as_json)
{
	json_t *report = json_object();
	char uuid[UUID_STR_LEN];

	uuid_unparse_lower(info->volume.uuid, uuid);
	json_object_set_new(report, "device", json_text(path));
	json_object_set_new(report, "label", json_text(info->volume.label));
	json_object_set_new(report, "uuid", json_string(uuid));
	json_set_count(report, "format", info->version);
	json_object_set_new(report, "role", json_string(info->member ? "member" : "metadata"));
	if (info->member)
		json_set_count(report, "member", info->member);
	json_set_count(report, "members", info->volume.nmembers);
	json_object_set_new(report, "encrypted", json_boolean(info->volume.encrypted));
	json_object_set_new(report, "header_at_end", json_boolean(info->has_tail));
	json_object_set_new(report, "in_use", json_boolean(info->owned));
	if (info->owned) {
		json_object_set_new(report, "owner_host", json_text(info->owner_host));
		json_object_set_new(report, "owner_program", json_text(info->owner_program));
		json_set_count(report, "owner_pid", info->owner_pid);
	}
	json_print(report, as_json);
	json_decref(report);
}

/* It takes no lock, since the volume may be mounted. Another host's writes miss our page cache. */
bool stat_device(const char *path, int fd, bool as_json, int *status)
{
	static const struct block_ops ops;
	struct block_dev dev = { .ops = &ops, .name = path, .fd = fd };
	int flags = fcntl(fd, F_GETFL), err;
	struct fs_device_info info;
	struct diag diag;
	struct stat st;

	if (fstat(fd, &st) || !(S_ISREG(st.st_mode) || S_ISBLK(st.st_mode)))
		return false;
	dev.is_file = S_ISREG(st.st_mode);
	dev.size_bytes = (uint64_t)(dev.is_file ? st.st_size : lseek(fd, 0, SEEK_END));
	block_file_go_direct(&dev);
	err = fs_identify(&dev, &info, &diag);
	fcntl(fd, F_SETFL, flags);
	if (err && dev.is_file && err != -EPROTONOSUPPORT)
		return false;
	if (!err)
		print_device(path, &info, as_json);
	*status = err ? command_fail(EXIT_FAILURE, "%s", diag.text) : 0;
	return true;
}

int stat_controller(const char *address, bool as_json)
{
	struct fs_device_info info;
	struct block_dev *dev = NULL;
	struct diag diag;
	int err = block_open(address, 0, &dev, &diag) ?: fs_identify(dev, &info, &diag);

	block_close(dev);
	if (err)
		return command_fail(EXIT_FAILURE, "%s", diag.text);
	print_device(address, &info, as_json);
	return 0;
}
