/* Keeps a second program off a controller, and a new owner off it while an old one's clients can
 * still ring its doorbells. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "common/util.h"
#include "driver/block/file.h"
#include "driver/nvme/bus.h"

#define LOCK_BYTE_CLIENTS 64 /* clear of those that block_file_lock() takes */
#define WAIT_CLIENTS_NS (2 * NS_PER_S)
#define RETRY_NS (5 * NS_PER_MS)

static int lock_out_clients(int fd)
{
	struct flock lock = { .l_type = F_WRLCK, .l_start = LOCK_BYTE_CLIENTS, .l_len = 1 };
	uint64_t deadline_ns = now_ns() + WAIT_CLIENTS_NS;

	while (fcntl(fd, F_OFD_SETLK, &lock)) {
		if (errno != EAGAIN || now_ns() > deadline_ns)
			return errno == EAGAIN ? -EBUSY : -errno;
		sleep_ns(RETRY_NS);
	}
	return 0;
}

int nvme_lock_take(struct nvme_lock *lock, const char *path, const char *address, struct diag *diag)
{
	const char *why = "already mounted, or in use by another program; unmount it first";
	int err;

	lock->owner_fd = open(path, O_RDWR | O_CLOEXEC);
	lock->client_fd = open(path, O_RDWR | O_CLOEXEC);
	err = lock->owner_fd < 0 || lock->client_fd < 0 ? -errno
							: block_file_lock(lock->owner_fd, true);
	if (!err) {
		why = "a client of an earlier mount still has its doorbells mapped; end that program "
		      "first";
		err = lock_out_clients(lock->client_fd);
	}
	if (!err)
		return 0;
	nvme_lock_drop(lock);
	if (err == -EBUSY)
		return diag_set(diag, err, "%s: %s (`fuser -v %s` names it)", address, why, path);
	return diag_set(diag, err, "%s: cannot lock %s: %s", address, path, strerror(-err));
}

void nvme_lock_drop(struct nvme_lock *lock)
{
	/* The owner's goes last, so that whoever waits for it never blames a client. */
	close_if_open(lock->client_fd);
	close_if_open(lock->owner_fd);
	lock->client_fd = lock->owner_fd = -1;
}
