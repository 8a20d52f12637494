/* Mounts and unmounts, through libfuse, and says in one line why it could not. */
#include "fs/fuse/mount.h"

#include <errno.h>
#include <inttypes.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util.h"
#include "fs/fuse/rings.h"

#define SUBTYPE "gpunvme"

static int check_not_in_use(const char *name, const char *path, struct diag *diag)
{
	FILE *table = setmntent("/proc/self/mounts", "re");
	const struct mntent *entry;
	int err = 0;

	if (!table)
		return 0;
	while (!err && (entry = getmntent(table)))
		if (strcmp(entry->mnt_dir, path) == 0 &&
		    strcmp(entry->mnt_type, "fuse." SUBTYPE) == 0)
			err = diag_set(diag, -EBUSY,
				       "%s: %s is already mounted there; unmount it first", name,
				       entry->mnt_fsname);
	endmntent(table);
	return err;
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
	return check_not_in_use(name, path, diag);
}

/* Lists the devices, by absolute paths where they have them, for as long as they fit. */
static void describe_source(const struct options *options, char *source, size_t source_bytes)
{
	size_t used = 0;

	for (size_t i = 0; i < options->nsource_devices; i++) {
		char path[PATH_MAX];
		const char *name = realpath(options->devices[i], path) ? path : options->devices[i];

		if (i > 0 && used + 1 + strlen(name) >= source_bytes)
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

static int build_arguments(const struct mount *mount, const struct options *options,
			   struct fuse_args *args)
{
	char fsname[sizeof("fsname=") + sizeof(mount->source)];
	const char *const wanted[] = {
		"subtype=" SUBTYPE, /* NOLINT(bugprone-suspicious-missing-comma) */
		"default_permissions",
		"noatime",
		fsname,
		options->read_only ? "ro" : NULL,
		options->allow_other ? "allow_other" : NULL,
		options->suid ? "suid" : NULL,
		options->dev ? "dev" : NULL,
		options->no_exec ? "noexec" : NULL,
		options->sync ? "sync" : NULL,
		options->dirsync ? "dirsync" : NULL,
		options->io_uring && RINGS_CAPABILITY ? "io_uring" : NULL,
		options->debug ? "debug" : NULL,
	};
	char *list = NULL;
	bool failed = false;

	snprintf(fsname, sizeof(fsname), "fsname=%s", mount->source);
	for (size_t i = 0; i < ARRAY_SIZE(wanted); i++)
		failed |= wanted[i] && fuse_opt_add_opt_escaped(&list, wanted[i]);
	for (size_t i = 0; i < ARRAY_SIZE(options->contexts); i++)
		failed |= options->contexts[i] &&
			  fuse_opt_add_opt_escaped(&list, options->contexts[i]);
	failed = failed || fuse_opt_add_arg(args, "mount.gpunvme") ||
		 fuse_opt_add_arg(args, "-o") || fuse_opt_add_arg(args, list);
	free(list);
	return failed ? -ENOMEM : 0;
}

/* libfuse and fusermount3 give their reasons only on standard error, so listen there. */
static int mount_session(struct mount *mount, const char *name, struct diag *diag)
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

/* libfuse's only notice is that it has no io_uring, which the mount does without. */
__attribute__((format(printf, 2, 0))) static void log_for_libfuse(enum fuse_log_level level,
								  const char *format, va_list args)
{
	if (level != FUSE_LOG_INFO)
		vfprintf(stderr, format, args);
}

int mount_start(struct mount *mount, const struct options *options,
		const struct fuse_lowlevel_ops *ops, void *userdata, struct diag *diag)
{
	struct fuse_args args = FUSE_ARGS_INIT(0, NULL);

	fuse_set_log_func(log_for_libfuse);
	if (build_arguments(mount, options, &args) == 0)
		mount->session = fuse_session_new(&args, ops, sizeof(*ops), userdata);
	fuse_opt_free_args(&args);
	if (!mount->session)
		return diag_set(diag, -ENOMEM, "cannot make a FUSE session");
	return mount_session(mount, options->mount_point, diag);
}

void mount_raise_read_ahead(const struct mount *mount, uint64_t len_bytes)
{
	char path[64];
	struct statx st;
	int fd;

	/* With these flags the kernel sends no request. */
	if (statx(AT_FDCWD, mount->path, AT_STATX_DONT_SYNC, 0, &st) < 0)
		return;
	snprintf(path, sizeof(path), "/sys/class/bdi/%u:%u/read_ahead_kb", st.stx_dev_major,
		 st.stx_dev_minor);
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

void mount_end(struct mount *mount)
{
	fuse_session_unmount(mount->session);
}

void mount_free(struct mount *mount)
{
	if (mount->session)
		fuse_session_destroy(mount->session);
}
