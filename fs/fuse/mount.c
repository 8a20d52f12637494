/* Mounts and unmounts, and says in one line why it could not. */
#include "fs/fuse/mount.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/mount_table.h"
#include "common/util.h"
#include "fs/fuse/aborter.h"
#include "fs/fuse/fuseblk.h"

static int check_not_in_use(const char *name, struct diag *diag)
{
	struct mount_entry entry;

	if (mount_table_find(name, &entry, NULL))
		return 0;
	return diag_set(diag, -EBUSY, "%s: %s is already mounted there; unmount it first", name,
			entry.source);
}

static int resolve_mount_point(const char *name, char *path, struct diag *diag)
{
	struct statvfs usage; /* unlike stat(), always asks the daemon of a mount that is there */
	struct stat st;

	if (!realpath(name, path) || stat(path, &st) < 0 || statvfs(path, &usage) < 0) {
		if (errno == ENOENT)
			return diag_set(diag, -errno,
					"%s: the mount point does not exist; make it with mkdir",
					name);
		if (errno == ENOTCONN)
			return diag_set(
				diag, -errno,
				"%s: the daemon of the mount there has died; clear it with fusermount3 -u",
				name);
		return diag_set(diag, -errno, "%s: cannot use this mount point: %m", name);
	}
	if (!S_ISDIR(st.st_mode))
		return diag_set(diag, -ENOTDIR, "%s: the mount point is not a directory", name);
	return check_not_in_use(name, diag);
}

/* Lists the devices, by absolute paths where they have them, for as long as they fit: in the
 * whole, and between two slashes, since fuseblk_mount() makes a path of it. */
static void describe_source(const struct options *options, char *source, size_t source_bytes)
{
	size_t used = 0;

	for (size_t i = 0; i < options->nsource_devices; i++) {
		char path[PATH_MAX];
		const char *name = realpath(options->devices[i], path) ? path : options->devices[i];
		size_t part = i ? strlen(strrchr(source, '/') ?: source) + strcspn(name, "/") : 0;

		if (i > 0 && (used + 1 + strlen(name) >= source_bytes || part >= NAME_MAX))
			break;
		snprintf(source + used, source_bytes - used, "%s%s", i ? "," : "", name);
		used = strlen(source);
	}
}

int mount_prepare(struct mount *mount, const struct options *options, struct diag *diag)
{
	int err = resolve_mount_point(options->mount_point, mount->path, diag);

	if (err)
		return err;
	if (access("/dev/fuse", R_OK | W_OK) < 0)
		return diag_set(diag, -errno, "/dev/fuse: %m; %s",
				errno == ENOENT
					? "run modprobe fuse, or give the container that device"
					: "mount as root, or have its mode set to 0666");
	describe_source(options, mount->source, sizeof(mount->source));
	return 0;
}

unsigned long mount_flags(const struct options *options)
{
	return MS_NOATIME | (options->read_only ? MS_RDONLY : 0) | (options->suid ? 0 : MS_NOSUID) |
	       (options->dev ? 0 : MS_NODEV) | (options->no_exec ? MS_NOEXEC : 0) |
	       (options->sync ? MS_SYNCHRONOUS : 0) | (options->dirsync ? MS_DIRSYNC : 0) |
	       (options->no_symfollow ? MS_NOSYMFOLLOW : 0);
}

/* For the kernel's FUSE, as mount(2) takes them. `out` has a page, the most that it reads. */
static void describe_connection(const struct options *options, int fuse_fd, char *out,
				size_t out_bytes)
{
	snprintf(out, out_bytes, "fd=%d,rootmode=%o,user_id=%u,group_id=%u,default_permissions%s",
		 fuse_fd, S_IFDIR, getuid(), getgid(), options->allow_other ? ",allow_other" : "");
	for (size_t i = 0; i < ARRAY_SIZE(options->contexts); i++)
		if (options->contexts[i])
			snprintf(out + strlen(out), out_bytes - strlen(out), ",%s",
				 options->contexts[i]);
}

/* If a killed daemon were the last process in its mount namespace, its exit would unmount before it
 * closed /dev/fuse, and wait for ever for its own answer; so would every later `sync`. The
 * namespace's descriptor, which we never close, puts that unmount after the close of all
 * descriptors. */
static int mount_as_fuseblk(struct mount *mount, unsigned long flags, const char *data)
{
	int err, namespace_fd = mount_namespace_open();

	if (namespace_fd < 0)
		return diag_set(&mount->unheard, namespace_fd, "no /proc");
	err = fuseblk_mount(mount->source, mount->path, flags, data, &mount->unheard);
	if (err)
		close(namespace_fd);
	return err;
}

/* Returns the descriptor of the connection, or -errno: -EPERM for an ordinary user. */
static int mount_directly(struct mount *self, const struct options *options)
{
	int err, fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);
	unsigned long flags = mount_flags(options);
	char data[4096];

	if (fd < 0)
		return -errno;
	describe_connection(options, fd, data, sizeof(data));
	if (!mount_as_fuseblk(self, flags, data) ||
	    !mount(self->source, self->path, "fuse." MOUNT_SUBTYPE, flags, data))
		return fd;
	err = -errno;
	self->unheard.text[0] = '\0';
	close(fd);
	return err;
}

static int add_fusermount_options(const struct mount *mount, const struct options *options,
				  char **list)
{
	char fsname[sizeof("fsname=") + sizeof(mount->source)];
	const char *const wanted[] = {
		"subtype=" MOUNT_SUBTYPE, /* NOLINT(bugprone-suspicious-missing-comma) */
		"default_permissions",
		"noatime",
		fsname,
		options->read_only ? "ro" : NULL,
		options->allow_other ? "allow_other" : NULL,
		options->no_exec ? "noexec" : NULL,
		options->no_symfollow ? "nosymfollow" : NULL,
		options->sync ? "sync" : NULL,
		options->dirsync ? "dirsync" : NULL,
	};
	bool failed = false;

	snprintf(fsname, sizeof(fsname), "fsname=%s", mount->source);
	for (size_t i = 0; i < ARRAY_SIZE(wanted); i++)
		failed |= wanted[i] && fuse_opt_add_opt_escaped(list, wanted[i]);
	for (size_t i = 0; i < ARRAY_SIZE(options->contexts); i++)
		failed |= options->contexts[i] &&
			  fuse_opt_add_opt_escaped(list, options->contexts[i]);
	return failed ? -ENOMEM : 0;
}

static int build_arguments(const struct mount *mount, const struct options *options,
			   struct fuse_args *args)
{
	char *list = NULL;
	bool failed = fuse_opt_add_arg(args, "mount.gpunvme") ||
		      (options->debug && fuse_opt_add_arg(args, "-odebug"));

	if (mount->by_libfuse)
		failed = failed || add_fusermount_options(mount, options, &list) ||
			 fuse_opt_add_arg(args, "-o") || fuse_opt_add_arg(args, list);
	free(list);
	return failed ? -ENOMEM : 0;
}

/* libfuse and fusermount3 give their reasons only on standard error, so listen there. */
static int mount_by_libfuse(struct mount *mount, const char *name, struct diag *diag)
{
	int heard = memfd_create("stderr", MFD_CLOEXEC);
	int saved = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
	bool listening = heard >= 0 && saved >= 0 && dup2(heard, STDERR_FILENO) >= 0;
	int failed = fuse_session_mount(mount->session, mount->path);
	char reason[512] = "";

	if (listening) {
		dup2(saved, STDERR_FILENO);
		if (pread(heard, reason, sizeof(reason) - 1, 0) > 0)
			reason[strcspn(reason, "\n")] = '\0';
	}
	close_if_open(heard);
	close_if_open(saved);
	if (failed)
		return diag_set(diag, -EIO, "%s: cannot mount%s%s", name, *reason ? ": " : "",
				reason);
	return 0;
}

/* Of whatever is on top there. With these flags the kernel sends no request. */
static dev_t device_at(const char *path)
{
	struct statx st;

	return statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, 0, &st)
		       ? 0
		       : makedev(st.stx_dev_major, st.stx_dev_minor);
}

static int start_session(struct mount *mount, const struct options *options,
			 const struct fuse_lowlevel_ops *ops, void *userdata, struct diag *diag)
{
	struct fuse_args args = FUSE_ARGS_INIT(0, NULL);

	if (build_arguments(mount, options, &args) == 0)
		mount->session = fuse_session_new(&args, ops, sizeof(*ops), userdata);
	fuse_opt_free_args(&args);
	if (mount->session)
		return 0;
	if (mount->by_libfuse && options->no_symfollow)
		return diag_set(diag, -EPERM, "nosymfollow: this libfuse lacks it; mount as root");
	return diag_set(diag, -ENOMEM, "cannot make a FUSE session");
}

/* MNT_FORCE ends the connection first, or the unmount could wait for our own answer. */
static void unmount_directly(const struct mount *mount)
{
	if (device_at(mount->path) == mount->dev)
		umount2(mount->path, MNT_FORCE | MNT_DETACH);
}

static int hand_to_libfuse(struct mount *mount, int fuse_fd, struct diag *diag)
{
	char name[32];

	snprintf(name, sizeof(name), "/dev/fd/%d", fuse_fd);
	return fuse_session_mount(mount->session, name)
		       ? diag_set(diag, -EIO, "libfuse does not take over the mount")
		       : 0;
}

int mount_start(struct mount *mount, const struct options *options,
		const struct fuse_lowlevel_ops *ops, void *userdata, struct diag *diag)
{
	int err, fd = mount_directly(mount, options);

	mount->by_libfuse = fd == -EPERM;
	if (fd < 0 && !mount->by_libfuse)
		return diag_set(diag, fd, "%s: cannot mount: %s", options->mount_point,
				strerror(-fd));
	err = start_session(mount, options, ops, userdata, diag);
	if (!err)
		err = mount->by_libfuse ? mount_by_libfuse(mount, options->mount_point, diag)
					: hand_to_libfuse(mount, fd, diag);
	mount->dev = device_at(mount->path);
	if (err && !mount->by_libfuse)
		unmount_directly(mount);
	if (!err)
		aborter_start(mount->dev); /* without one, umount -f does its work */
	return err;
}

void mount_raise_read_ahead(const struct mount *mount, uint64_t len_bytes)
{
	char path[64];
	int fd;

	snprintf(path, sizeof(path), "/sys/class/bdi/%u:%u%s/read_ahead_kb", major(mount->dev),
		 minor(mount->dev), major(mount->dev) ? "-fuseblk" : "");
	fd = open(path, O_WRONLY | O_CLOEXEC);
	if (fd < 0)
		return;
	dprintf(fd, "%" PRIu64 "\n", len_bytes / KIB);
	close(fd);
}

/* A process that waits on its own mount cannot be killed, so a child without the session's
 * descriptor does the waiting. */
void mount_write_back(const struct mount *mount)
{
	int session_fd = fuse_session_fd(mount->session);
	pid_t child = fork();

	if (child == 0) {
		close(session_fd);
		_exit(syncfs(open(mount->path, O_RDONLY | O_DIRECTORY)) < 0);
	}
	if (child > 0)
		waitpid(child, NULL, 0);
}

bool mount_is_gone(const struct mount *mount)
{
	struct pollfd connection = { fuse_session_fd(mount->session), 0, 0 };

	return poll(&connection, 1, 0) > 0;
}

void mount_end(struct mount *mount)
{
	if (mount->by_libfuse)
		fuse_session_unmount(mount->session);
	else if (!mount_is_gone(mount))
		unmount_directly(mount);
}

void mount_free(struct mount *mount)
{
	if (mount->session)
		fuse_session_destroy(mount->session);
}
