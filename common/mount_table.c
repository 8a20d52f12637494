/* Reads the mount table, and reaches the daemon of a mount in it. */
#include "common/mount_table.h"

#include <errno.h>
#include <fcntl.h>
#include <mntent.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util.h"

#define LINE_BYTES (10 * PATH_MAX) /* two paths, whose escapes take four bytes, and the options */

/* Opened before a change of namespace, where /proc may be a container's, which lacks us. */
static int own_proc_fd = -1;

static int open_own(const char *name)
{
	if (own_proc_fd < 0)
		own_proc_fd = open("/proc/self", O_PATH | O_CLOEXEC);
	return own_proc_fd < 0 ? -1 : openat(own_proc_fd, name, O_RDONLY | O_CLOEXEC);
}

int mount_namespace_open(void)
{
	int fd = open_own("ns/mnt");

	return fd < 0 ? -errno : fd;
}

int mount_namespace_enter(const char *name, struct diag *diag)
{
	bool is_pid = *name && !name[strspn(name, "0123456789")];
	char path[PATH_MAX];
	int fd, err = 0;

	snprintf(path, sizeof(path), is_pid ? "/proc/%s/ns/mnt" : "%s", name);
	close_if_open(open_own("."));
	fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	if (fd < 0 || setns(fd, CLONE_NEWNS))
		err = diag_set(diag, -errno, "-N %s: cannot enter that mount namespace: %m", name);
	close_if_open(fd);
	return err;
}

/* With a slash at the end, realpath() would look inside the folder. */
static char *resolve(const char *name, char *path)
{
	char trimmed[PATH_MAX];
	size_t len = strlen(name);

	while (len > 1 && name[len - 1] == '/')
		len--;
	snprintf(trimmed, sizeof(trimmed), "%.*s", (int)len, name);
	return realpath(trimmed, path);
}

static unsigned number_of(const struct mntent *line, const char *name)
{
	const char *option = hasmntopt(line, name);

	return option ? (unsigned)strtoul(option + strlen(name) + 1, NULL, 10) : 0;
}

static bool describe(const struct mntent *line, struct mount_entry *out)
{
	snprintf(out->source, sizeof(out->source), "%s", line->mnt_fsname);
	out->uid = number_of(line, "user_id");
	out->gid = number_of(line, "group_id");
	out->read_only = hasmntopt(line, "ro");
	out->allow_other = hasmntopt(line, "allow_other");
	out->suid = !hasmntopt(line, "nosuid");
	out->dev = !hasmntopt(line, "nodev");
	out->dirsync = hasmntopt(line, "dirsync");
	return !strcmp(line->mnt_type, "fuse." MOUNT_SUBTYPE) ||
	       !strcmp(line->mnt_type, "fuseblk." MOUNT_SUBTYPE);
}

/* `path` has no link in it, and is not out->path. */
static int find_on_top(const char *path, struct mount_entry *out)
{
	FILE *table = fdopen(open_own("mounts"), "r");
	char text[LINE_BYTES];
	struct mntent line;
	bool found = false;

	if (!table)
		return -ENOENT;
	snprintf(out->path, sizeof(out->path), "%s", path);
	while (getmntent_r(table, &line, text, sizeof(text)))
		if (!strcmp(line.mnt_dir, path))
			found = describe(&line, out);
	fclose(table);
	return found ? 0 : -ENODEV;
}

int mount_table_find(const char *name, struct mount_entry *out, struct diag *diag)
{
	char path[PATH_MAX];
	int err;

	if (!resolve(name, path))
		return diag_set(diag, -errno, "%s: %m", name);
	err = find_on_top(path, out);
	if (err == -ENOENT)
		return diag_set(diag, err, "cannot read /proc/self/mounts; mount /proc");
	return err ? diag_set(diag, err, "%s: no gpunvme volume is mounted there", name) : 0;
}

bool mount_table_search(bool (*suits)(const struct mount_entry *entry, void *ctx), void *ctx,
			struct mount_entry *out)
{
	FILE *table = fdopen(open_own("mounts"), "r");
	char text[LINE_BYTES];
	struct mntent line;
	bool found = false;

	if (!table)
		return false;
	while (!found && getmntent_r(table, &line, text, sizeof(text)))
		found = describe(&line, out) && !find_on_top(line.mnt_dir, out) && suits(out, ctx);
	fclose(table);
	return found;
}

/* FUSE looks at the saved IDs too, so there is no way back from this. */
static int ioctl_as_owner(const struct mount_entry *entry, unsigned long command, void *arg)
{
	int fd = open(entry->path, O_PATH);

	if (fd >= 0 && !geteuid() && !entry->allow_other &&
	    (setresgid(entry->gid, entry->gid, entry->gid) ||
	     setresuid(entry->uid, entry->uid, entry->uid)))
		return errno;
	fd = fd < 0 ? fd : openat(fd, ".", O_RDONLY | O_DIRECTORY);
	return fd < 0 || ioctl(fd, command, arg) ? errno : 0;
}

int mount_table_ioctl(const struct mount_entry *entry, unsigned long command, void *arg)
{
	size_t arg_bytes = _IOC_SIZE(command);
	void *shared =
		mmap(NULL, arg_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int err, status;
	pid_t child;

	if (shared == MAP_FAILED)
		return -errno;
	memcpy(shared, arg, arg_bytes);
	signal(SIGCHLD, SIG_DFL); /* if our caller ignores it, the status is lost */
	child = fork();
	if (child == 0)
		_exit(ioctl_as_owner(entry, command, shared));
	if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
		err = -errno;
	else
		err = WIFEXITED(status) ? -WEXITSTATUS(status) : -EINTR;
	memcpy(arg, shared, arg_bytes);
	munmap(shared, arg_bytes);
	return err;
}
