/* The kernel's flags can change while a volume is mounted. The daemon's settings cannot, but
 * mount(8) repeats them from fstab, so they are refused only if they differ. */
#include "fs/fuse/remount.h"

#include <errno.h>
#include <string.h>
#include <sys/mount.h>

#include "common/mount_table.h"
#include "driver/proto/commit_ioctl.h"
#include "fs/fuse/mount.h"

static const char *changed_setting(const struct options *options, const struct mount_entry *entry,
				   const struct commit_request *volume)
{
	if (options->commit_given && options->commit_ms != volume->commit_ms)
		return "commit=";
	if (options->cache_given && options->cache_bytes != volume->cache_bytes)
		return "cache=";
	if (options->direct_group != (gid_t)-1 && options->direct_group != volume->direct_group)
		return "direct_group=";
	if (options->discard_given && options->no_discard != volume->no_discard)
		return options->no_discard ? "nodiscard" : "discard";
	if (options->no_direct && !volume->no_direct)
		return "nodirect";
	if (options->allow_other && !entry->allow_other)
		return "allow_other";
	return options->dirsync && !entry->dirsync ? "dirsync" : NULL;
}

/* mount(8) says nothing of suid and dev unless they are off, so silence keeps them as they are. */
static unsigned long new_flags(const struct options *options, const struct mount_entry *entry)
{
	struct options merged = *options;

	merged.suid = options->suid_given ? options->suid : entry->suid;
	merged.dev = options->dev_given ? options->dev : entry->dev;
	return MS_REMOUNT | mount_flags(&merged);
}

/* It follows the kernel's change, so that a remount that the kernel refuses writes nothing. */
static int make_writable(const struct options *options, const struct mount_entry *entry,
			 struct diag *diag)
{
	struct writable_reply reply = { 0 };
	int err = mount_table_ioctl(entry, WRITABLE_IOCTL, &reply);

	if (err)
		return diag_set(diag, err, "%s: cannot ask its daemon: %s", options->mount_point,
				strerror(-err));
	if (!reply.result)
		return 0;
	mount(NULL, entry->path, NULL, new_flags(options, entry) | MS_RDONLY, NULL);
	return diag_set(diag, reply.result, "%s: stays read-only: %.*s", options->mount_point,
			(int)sizeof(reply.why.text), reply.why.text);
}

int remount(const struct options *options, struct diag *diag)
{
	struct commit_request commit = { .purpose = COMMIT_ONLY };
	const char *setting, *name = options->mount_point;
	struct mount_entry entry;
	int err = mount_table_find(name, &entry, diag);

	if (err)
		return err;
	err = mount_table_ioctl(&entry, COMMIT_IOCTL, &commit);
	if (err)
		return diag_set(diag, err, "%s: cannot ask its daemon: %s", name, strerror(-err));
	setting = changed_setting(options, &entry, &commit);
	if (setting)
		return diag_set(diag, -EINVAL,
				"%s: %s takes a new daemon; unmount it and mount it again", name,
				setting);
	if (options->fake)
		return 0;
	if (mount(NULL, entry.path, NULL, new_flags(options, &entry), NULL))
		return diag_set(diag, -errno, "%s: cannot remount: %m%s", name,
				errno == EBUSY   ? "; close the files that are open for writing"
				: errno == EPERM ? "; only root can"
						 : "");
	err = options->read_only ? 0 : make_writable(options, &entry, diag);
	if (err)
		return err;
	commit.purpose = options->sync ? COMMIT_REMOUNT_SYNC : COMMIT_REMOUNT_ASYNC;
	err = mount_table_ioctl(&entry, COMMIT_IOCTL, &commit) ?: commit.result;
	if (err)
		return diag_set(diag, err, "%s: remounted, but the commit failed (%s); see the log",
				name, strerror(-err));
	return 0;
}
