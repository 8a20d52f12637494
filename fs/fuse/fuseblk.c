/* The kernel mounts `fuseblk` only on a block device, which it claims and never reads. A volume may
 * have none, or share its own among several mounts, so each mount gets an empty loop device.
 *
 * mount(2) takes one string as both the path of that device and the source in the mount table, and
 * df, findmnt and `mount -a` must find the volume's devices there. So the call is made from a
 * private tmpfs, in which that string is a path to the loop device. */
#include "fs/fuse/fuseblk.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/loop.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/mount.h> /* after sys/mount.h, which has these only from glibc 2.36 */

#include "common/mount_table.h"
#include "common/thread.h"
#include "common/util.h"

#define LOOP_BYTES 4096
#define LOOP_TRIES 100 /* others may take each free device before we do */

struct call {
	const char *source;
	unsigned long flags;
	const char *data;
	int target_fd;
	int tmpfs_fd;
	int err;
};

int fuseblk_private_mount(const char *type)
{
	int fd = -1, context = (int)syscall(SYS_fsopen, type, FSOPEN_CLOEXEC);

	if (context >= 0 && !syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0))
		fd = (int)syscall(SYS_fsmount, context, FSMOUNT_CLOEXEC, 0);
	fd = fd < 0 ? -errno : fd;
	close_if_open(context);
	return fd;
}

/* Each of these two returns a descriptor, or -errno. */
static int configure_free_loop(int control_fd, const struct loop_config *config)
{
	int fd, err, number = ioctl(control_fd, LOOP_CTL_GET_FREE);
	char path[32];

	if (number < 0)
		return -errno;
	snprintf(path, sizeof(path), "/dev/loop%d", number);
	fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd >= 0 && !ioctl(fd, LOOP_CONFIGURE, config))
		return fd;
	err = -errno;
	close_if_open(fd);
	return err;
}

static int open_empty_loop(void)
{
	int memory_fd = memfd_create(MOUNT_SUBTYPE, MFD_CLOEXEC);
	const struct loop_config config = { .fd = (uint32_t)memory_fd,
					    .info.lo_flags = LO_FLAGS_AUTOCLEAR };
	int control_fd = open("/dev/loop-control", O_RDWR | O_CLOEXEC);
	int fd = control_fd < 0 || ftruncate(memory_fd, LOOP_BYTES) ? -errno : -EBUSY;

	/* ENXIO is from one that is being taken down. */
	for (int i = 0; i < LOOP_TRIES && (fd == -EBUSY || fd == -ENXIO); i++)
		fd = configure_free_loop(control_fd, &config);
	close_if_open(control_fd);
	close_if_open(memory_fd);
	return fd;
}

static int make_node(int tmpfs_fd, const char *source, int loop_fd)
{
	char path[PATH_MAX];
	struct stat loop;

	snprintf(path, sizeof(path), "%s", source + (*source == '/'));
	for (char *slash = path; (slash = strchr(slash, '/')); *slash++ = '/') {
		*slash = '\0';
		if (mkdirat(tmpfs_fd, path, S_IRWXU))
			return -errno;
	}
	if (fstat(loop_fd, &loop) || mknodat(tmpfs_fd, path, S_IFBLK | S_IRWXU, loop.st_rdev))
		return -errno;
	return 0;
}

/* Of this thread's root and working directory, one is where the source starts, and the other is the
 * mount point. */
static void *mount_from_tmpfs(void *arg)
{
	struct call *call = arg;
	bool absolute = *call->source == '/';

	if (unshare(CLONE_FS) || fchdir(absolute ? call->tmpfs_fd : call->target_fd) ||
	    chroot(".") || fchdir(absolute ? call->target_fd : call->tmpfs_fd) ||
	    mount(call->source, absolute ? "." : "/", "fuseblk." MOUNT_SUBTYPE, call->flags,
		  call->data))
		call->err = -errno;
	return NULL;
}

static int mount_on_loop(struct call *call, const char *target, int loop_fd)
{
	pthread_t thread;
	int err = make_node(call->tmpfs_fd, call->source, loop_fd);

	if (err)
		return err;
	call->target_fd = open(target, O_PATH | O_CLOEXEC);
	if (call->target_fd < 0)
		return -errno;
	err = thread_start(&thread, "gpunvme-mount", mount_from_tmpfs, call);
	if (!err)
		pthread_join(thread, NULL);
	close(call->target_fd);
	return err ?: call->err;
}

int fuseblk_mount(const char *source, const char *target, unsigned long flags, const char *data,
		  struct diag *diag)
{
	struct call call = { source, flags, data, -1, fuseblk_private_mount("tmpfs"), 0 };
	int loop_fd, err;

	if (call.tmpfs_fd < 0)
		return diag_set(diag, call.tmpfs_fd, "no tmpfs: %s", strerror(-call.tmpfs_fd));
	loop_fd = open_empty_loop();
	if (loop_fd < 0)
		err = diag_set(diag, loop_fd, "no loop device: %s", strerror(-loop_fd));
	else if ((err = mount_on_loop(&call, target, loop_fd)))
		diag_format(diag, "no fuseblk mount: %s", strerror(-err));
	close_if_open(loop_fd);
	close(call.tmpfs_fd);
	return err;
}
