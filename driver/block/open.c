/* Opens and locks image files and kernel block devices. */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "common/util.h"
#include "driver/block/file.h"
#include "driver/nvme/open.h"

/* A holder locks both bytes, and lets go of the second when it starts to close. That tells a
 * mounted volume, which is refused, from one in its last commit, which is waited for. */
enum {
	LOCK_BYTE_HELD,
	LOCK_BYTE_STAYING,
};

#define WAIT_STAYING_NS (2 * NS_PER_S)
#define WAIT_CLOSING_NS (60 * NS_PER_S)
#define RETRY_NS (5 * NS_PER_MS)

struct file_dev {
	struct block_dev dev;
	int claim_fd; /* O_EXCL on a block device, which keeps the kernel's file systems off it */
	char name[];
};

bool block_file_is_staying(int fd, bool exclusive)
{
	struct flock lock = { .l_type = exclusive ? F_WRLCK : F_RDLCK,
			      .l_start = LOCK_BYTE_STAYING,
			      .l_len = 1 };

	return fcntl(fd, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK;
}

int block_file_lock(int fd, bool exclusive)
{
	short type = exclusive ? F_WRLCK : F_RDLCK;
	struct flock lock = { .l_type = type, .l_start = LOCK_BYTE_HELD, .l_len = 2 };
	uint64_t start_ns = now_ns();

	while (fcntl(fd, F_OFD_SETLK, &lock)) {
		if (errno != EAGAIN && errno != EACCES)
			return -errno;
		if (now_ns() - start_ns >
		    (block_file_is_staying(fd, exclusive) ? WAIT_STAYING_NS : WAIT_CLOSING_NS))
			return -EBUSY;
		sleep_ns(RETRY_NS);
	}
	return 0;
}

void block_file_announce_closing(int fd)
{
	struct flock lock = { .l_type = F_UNLCK, .l_start = LOCK_BYTE_STAYING, .l_len = 1 };

	fcntl(fd, F_OFD_SETLK, &lock);
}

void block_announce_closing(struct block_dev *dev)
{
	if (dev->fd >= 0)
		block_file_announce_closing(dev->fd);
	else if (dev->ops->announce_closing)
		dev->ops->announce_closing(dev);
}

void block_file_go_direct(struct block_dev *dev)
{
	int flags = fcntl(dev->fd, F_GETFL) & ~O_NONBLOCK;
	uint32_t off_align = BLOCK_BYTES;

	dev->mem_align = BLOCK_BYTES;
#ifdef STATX_DIOALIGN
	struct statx stx;

	if (!statx(dev->fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &stx) &&
	    stx.stx_mask & STATX_DIOALIGN) {
		off_align = stx.stx_dio_offset_align;
		/* Below the sector size, some drivers bounce or refuse a buffer's ragged pages. */
		dev->mem_align = MAX(stx.stx_dio_mem_align, off_align);
	}
#endif
	dev->buffered = !off_align || dev->mem_align > BLOCK_BYTES ||
			fcntl(dev->fd, F_SETFL, flags | O_DIRECT);
	if (dev->buffered) {
		fcntl(dev->fd, F_SETFL, flags);
		dev->mem_align = 1;
	}
}

static void file_close(struct block_dev *dev)
{
	struct file_dev *file = container_of(dev, struct file_dev, dev);

	/* The claim goes first, so whoever gets the lock next can claim at once. */
	close_if_open(file->claim_fd);
	close_if_open(dev->fd);
	free(file);
}

static int claim_block_device(struct file_dev *file, const char *path, struct diag *diag)
{
	struct block_dev *dev = &file->dev;
	int read_only;

	if (ioctl(dev->fd, BLKROGET, &read_only))
		return diag_set(diag, -errno, "%s: %s", dev->name, strerror(errno));
	if (read_only)
		return diag_set(diag, -EROFS, "%s: the device is read-only", dev->name);
	file->claim_fd = open(path, O_RDONLY | O_EXCL | O_CLOEXEC);
	if (file->claim_fd < 0)
		return diag_set(diag, -errno, "%s: %s", dev->name,
				errno == EBUSY ? "in use by the system; unmount it first"
					       : strerror(errno));
	return 0;
}

static int examine_block_device(struct file_dev *file, struct diag *diag)
{
	struct block_dev *dev = &file->dev;
	int sector_bytes;

	if (ioctl(dev->fd, BLKGETSIZE64, &dev->size_bytes) ||
	    ioctl(dev->fd, BLKSSZGET, &sector_bytes))
		return diag_set(diag, -errno, "%s: %s", dev->name, strerror(errno));
	if (sector_bytes > (int)BLOCK_BYTES)
		return diag_set(diag, -EINVAL, "%s: its sectors are %d bytes; the most is %u",
				dev->name, sector_bytes, BLOCK_BYTES);
	return dev->writable ? claim_block_device(file, dev->name, diag) : 0;
}

static int lock(const struct block_dev *dev, int fd, bool exclusive, struct diag *diag)
{
	int err = block_file_lock(fd, exclusive);

	if (err == -EBUSY)
		return diag_set(
			diag, err,
			"%s: already mounted, or in use by another program; unmount it first",
			dev->name);
	return err ? diag_set(diag, err, "%s: cannot lock it: %s", dev->name, strerror(-err)) : 0;
}

static int open_and_lock(struct file_dev *file, struct diag *diag)
{
	struct block_dev *dev = &file->dev;
	struct stat st;
	dev_t disk;
	int err;

	/* Look first: opening a FIFO blocks, and opening some character devices acts on them. */
	if (stat(dev->name, &st))
		return diag_set(diag, -errno, "%s: %s", dev->name, strerror(errno));
	if (!S_ISREG(st.st_mode) && !S_ISBLK(st.st_mode))
		return diag_set(diag, -ENOTBLK, "%s: is %s; name an image file or a block device",
				dev->name, S_ISDIR(st.st_mode) ? "a directory" : "a special file");
	dev->fd = open(dev->name, (dev->writable ? O_RDWR : O_RDONLY) | O_CLOEXEC);
	if (dev->fd < 0)
		return diag_set(diag, -errno, "%s: %s", dev->name, strerror(errno));
	err = lock(dev, dev->fd, dev->writable, diag);
	if (err)
		return err;
	if (fstat(dev->fd, &st))
		return diag_set(diag, -errno, "%s: %s", dev->name, strerror(errno));
	dev->is_file = S_ISREG(st.st_mode);
	dev->size_bytes = (uint64_t)st.st_size;
	disk = dev->is_file ? st.st_dev : st.st_rdev;
	dev->nodes = nodes_of_sysfs("/sys/dev/block/%u:%u", major(disk), minor(disk));
	return dev->is_file ? 0 : examine_block_device(file, diag);
}

/* The name may lead elsewhere by now. The new descriptor shares the lock before it replaces the old
 * one, so no writer gets in between. */
static int file_allow_writes(struct block_dev *dev, struct diag *diag)
{
	char path[32];
	int err, fd;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", dev->fd);
	fd = open(path, O_RDWR | O_CLOEXEC | (dev->buffered ? 0 : O_DIRECT));
	if (fd < 0)
		return diag_set(diag, -errno, "%s: cannot open it for writing: %m", dev->name);
	err = lock(dev, fd, false, diag);
	if (!err && dup3(fd, dev->fd, O_CLOEXEC) < 0)
		err = diag_set(diag, -errno, "%s: cannot open it for writing: %m", dev->name);
	close(fd);
	err = err ?: lock(dev, dev->fd, true, diag);
	if (!err && !dev->is_file)
		err = claim_block_device(container_of(dev, struct file_dev, dev), path, diag);
	if (err)
		block_file_lock(dev->fd, false);
	return err;
}

int block_allow_writes(struct block_dev *dev, struct diag *diag)
{
	int err = dev->writable || !dev->ops->allow_writes ? 0 : dev->ops->allow_writes(dev, diag);

	dev->writable = !err;
	return err;
}

static int file_measure(struct block_dev *dev, uint64_t *size_bytes, struct diag *diag)
{
	off_t end = lseek(dev->fd, 0, SEEK_END);

	*size_bytes = (uint64_t)end;
	return end < 0 ? diag_set(diag, -errno, "%s: cannot get its size: %m", dev->name) : 0;
}

int block_notice_growth(struct block_dev *dev, struct diag *diag)
{
	uint64_t size_bytes = 0;
	int err = dev->ops->measure ? dev->ops->measure(dev, &size_bytes, diag) : 0;

	if (!err && size_bytes > dev->size_bytes)
		__atomic_store_n(&dev->size_bytes, size_bytes, __ATOMIC_RELAXED);
	return err;
}

int block_open(const char *name, unsigned flags, struct block_dev **out, struct diag *diag)
{
	static const struct block_ops ops = { .allow_writes = file_allow_writes,
					      .measure = file_measure,
					      .close = file_close };
	size_t name_bytes = strlen(name) + 1;
	struct pci_address address;
	struct file_dev *file;
	int err;

	if (!*name)
		return diag_set(diag, -EINVAL, "a device's name is empty");
	if (pci_parse_address(name, &address))
		return nvme_open(name, &address, flags, out, diag);
	file = calloc(1, sizeof(*file) + name_bytes);
	if (!file)
		return diag_set(diag, -ENOMEM, "%s: out of memory", name);
	memcpy(file->name, name, name_bytes);
	file->claim_fd = -1;
	file->dev = (struct block_dev){
		.ops = &ops,
		.name = file->name,
		.fd = -1,
		.writable = flags & BLOCK_OPEN_WRITE,
	};
	err = open_and_lock(file, diag);
	if (err) {
		file_close(&file->dev);
		return err;
	}
	block_file_go_direct(&file->dev);
	*out = &file->dev;
	return 0;
}

void block_close(struct block_dev *dev)
{
	if (dev)
		dev->ops->close(dev);
}
