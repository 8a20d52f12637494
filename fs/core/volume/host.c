/* Telling, with no wait, that a volume's last owner has ended. */
#include "fs/core/volume/host.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/loop.h>
#include <linux/magic.h>
#include <linux/major.h>
#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include "common/crypto/crc32c.h"
#include "common/util.h"

#define ZFS_SUPER_MAGIC 0x2fc12fc1

static bool is_on_local_disk(int fd)
{
	static const uint32_t local[] = { EXT4_SUPER_MAGIC,  XFS_SUPER_MAGIC,
					  BTRFS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC,
					  F2FS_SUPER_MAGIC,  ZFS_SUPER_MAGIC,
					  TMPFS_MAGIC,       RAMFS_MAGIC };
	struct statfs st;

	if (fstatfs(fd, &st))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(local); i++)
		if ((uint32_t)st.f_type == local[i])
			return true;
	return false;
}

enum owner_presence host_presence(const struct block_dev *dev)
{
	if (dev->fd < 0)
		return dev->shared ? OWNER_BEATING : OWNER_ALONE;
	return dev->is_file && is_on_local_disk(dev->fd) ? OWNER_LOCKING : OWNER_BEATING;
}

/* Linux grants a write lease only on a file that nobody else has open. Should somebody open it in
 * that moment, we get a signal that is ignored by default. */
bool host_image_has_others(const struct block_dev *dev)
{
	return fcntl(dev->fd, F_SETSIG, SIGURG) || fcntl(dev->fd, F_SETLEASE, F_WRLCK) ||
	       fcntl(dev->fd, F_SETLEASE, F_UNLCK);
}

/* A machine's ID is not to be shown, and its clones often differ only in their names. */
static void hash_file(const char *path, const char *salt, uint8_t out[16])
{
	char text[160] = "";
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t len = fd < 0 ? 0 : read(fd, text, 64);

	close_if_open(fd);
	if (len <= 0 && !salt)
		return;
	snprintf(text + 64, sizeof(text) - 64, "gpunvme %s", salt ?: "");
	crypto_generichash(out, 16, (const uint8_t *)text, sizeof(text), NULL, 0);
}

uint64_t host_claimed_device(const struct block_dev *dev)
{
	struct stat st;

	return dev->writable && !fstat(dev->fd, &st) && S_ISBLK(st.st_mode) ? st.st_rdev : 0;
}

static void describe_device(const struct block_dev *dev, struct disk_owner *out)
{
	struct loop_info64 loop;
	struct stat st;

	out->presence = host_presence(dev);
	if (dev->fd < 0 || fstat(dev->fd, &st)) {
		out->lock_ino = crc32c(dev->name, strlen(dev->name));
		return;
	}
	out->claimed_dev = host_claimed_device(dev);
	out->lock_dev = st.st_dev;
	out->lock_ino = st.st_ino;
	if (dev->is_file)
		out->image_ino = st.st_ino;
	else if (major(st.st_rdev) == LOOP_MAJOR && !ioctl(dev->fd, LOOP_GET_STATUS64, &loop))
		out->image_ino = loop.lo_inode;
}

void host_describe(const struct block_dev *dev, struct disk_owner *out)
{
	struct stat st;

	*out = (struct disk_owner){ .pid = getpid() };
	if (!stat("/proc/self/ns/pid", &st))
		out->pid_namespace = st.st_ino;
	gethostname(out->host, sizeof(out->host) - 1);
	snprintf(out->program, sizeof(out->program), "%s", program_invocation_short_name);
	hash_file("/proc/sys/kernel/random/boot_id", NULL, out->boot);
	hash_file("/etc/machine-id", out->host, out->machine);
	describe_device(dev, out);
}

static bool same_boot(const struct disk_owner *self, const struct disk_owner *other)
{
	return !sodium_is_zero(self->boot, sizeof(self->boot)) &&
	       memcmp(self->boot, other->boot, sizeof(self->boot)) == 0;
}

/* A live clone of this machine has written since we booted. */
static bool was_before_reboot(const struct disk_owner *self, const struct disk_owner *other)
{
	struct timespec up;

	clock_gettime(CLOCK_BOOTTIME, &up);
	return memcmp(self->machine, other->machine, sizeof(self->machine)) == 0 &&
	       other->time_sec < time(NULL) - up.tv_sec;
}

bool host_saw_it_end(const struct disk_owner *self, const struct disk_owner *other)
{
	if (!same_boot(self, other))
		return was_before_reboot(self, other);
	return self->pid_namespace && self->pid_namespace == other->pid_namespace &&
	       other->pid - 1 < INT32_MAX && kill((pid_t)other->pid, 0) && errno == ESRCH;
}

enum verdict host_judge(const struct disk_owner *self, const struct disk_owner *other)
{
	if (other->presence == OWNER_RELEASED || other->presence == OWNER_ALONE ||
	    self->presence == OWNER_ALONE || host_saw_it_end(self, other))
		return VERDICT_GONE;
	if (same_boot(self, other) && self->lock_dev == other->lock_dev &&
	    self->lock_ino == other->lock_ino)
		return VERDICT_GONE; /* we have its lock */
	if (same_boot(self, other) && self->claimed_dev && self->claimed_dev == other->claimed_dev)
		return VERDICT_GONE; /* each container has its own node, and so its own lock */
	if (other->presence != OWNER_LOCKING)
		return VERDICT_WATCH;
	if (self->presence == OWNER_LOCKING)
		return VERDICT_GONE; /* likewise, or else this is a copy */
	return self->image_ino && self->image_ino != other->image_ino ? VERDICT_A_COPY
								      : VERDICT_UNKNOWN;
}
