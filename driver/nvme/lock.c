/* Keeps a second program off a controller, and tells whether clients can still ring its doorbells.
 *
 * The locks belong to open file descriptions. Clients get copies of one that has a read lock, so
 * that lock lasts until the last of them has let go, whatever becomes of the owner. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util.h"
#include "driver/block/file.h"
#include "driver/nvme/bus.h"

#define LOCK_BYTE_CLIENTS 64 /* clear of those that block_file_lock() takes */
#define LOCK_BYTE_MARKS 4096 /* and the 2^32 that follow */
#define WAIT_CLIENTS_NS (2 * NS_PER_S)
#define RETRY_NS (5 * NS_PER_MS)

static int lock_byte(int fd, int command, short type, off_t byte)
{
	struct flock lock = { .l_type = type, .l_start = byte, .l_len = 1 };

	return TEMP_FAILURE_RETRY(fcntl(fd, command, &lock)) ? -errno : 0;
}

static bool is_locked_by_another(int fd, off_t byte)
{
	struct flock lock = { .l_type = F_WRLCK, .l_start = byte, .l_len = 1 };

	return fcntl(fd, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK;
}

static bool clients_remain(int fd)
{
	for (uint64_t deadline_ns = now_ns() + WAIT_CLIENTS_NS;
	     is_locked_by_another(fd, LOCK_BYTE_CLIENTS); sleep_ns(RETRY_NS))
		if (now_ns() > deadline_ns)
			return true;
	return false;
}

static int lock_both(struct nvme_lock *lock, bool *blame_client)
{
	int err;

	/* An owner that is closing waits for its clients, so there is no use in waiting for it. */
	*blame_client =
		!block_file_is_staying(lock->owner_fd, true) && clients_remain(lock->owner_fd);
	err = *blame_client ? -EBUSY : block_file_lock(lock->owner_fd, true);
	if (err)
		return err;
	*blame_client = clients_remain(lock->owner_fd);
	return *blame_client ? -EBUSY
			     : lock_byte(lock->client_fd, F_OFD_SETLK, F_RDLCK, LOCK_BYTE_CLIENTS);
}

int nvme_lock_take(struct nvme_lock *lock, const char *path, const char *address, struct diag *diag)
{
	const char *why = "already mounted, or in use by another program; unmount it first";
	bool blame_client = false;
	int err;

	lock->owner_fd = open(path, O_RDWR | O_CLOEXEC);
	lock->client_fd = open(path, O_RDWR | O_CLOEXEC);
	err = lock->owner_fd < 0 || lock->client_fd < 0 ? -errno : lock_both(lock, &blame_client);
	if (blame_client)
		why = "a client of an earlier mount still has its doorbells mapped; end that program, "
		      "or have it close its files and free its buffers";
	if (!err)
		return 0;
	nvme_lock_drop(lock);
	if (err == -EBUSY)
		return diag_set(diag, err, "%s: %s (`fuser -v %s` names it)", address, why, path);
	return diag_set(diag, err, "%s: cannot lock %s: %s", address, path, strerror(-err));
}

/* A description can't tell who else has it. So this puts a new one behind client_fd, and looks
 * whether an older one's lock is still there. */
bool nvme_lock_has_clients(const struct nvme_lock *lock)
{
	char path[32];
	bool swapped;
	int fd;

	if (lock->client_fd < 0)
		return false;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", lock->owner_fd);
	fd = open(path, O_RDWR | O_CLOEXEC);
	swapped = fd >= 0 && !lock_byte(fd, F_OFD_SETLK, F_RDLCK, LOCK_BYTE_CLIENTS) &&
		  dup3(fd, lock->client_fd, O_CLOEXEC) >= 0;
	close_if_open(fd);
	return !swapped || is_locked_by_another(lock->client_fd, LOCK_BYTE_CLIENTS);
}

void nvme_lock_await_clients(struct nvme_lock *lock)
{
	close_if_open(lock->client_fd);
	lock->client_fd = -1;
	lock_byte(lock->owner_fd, F_OFD_SETLKW, F_WRLCK, LOCK_BYTE_CLIENTS);
}

/* Each marks before it looks, so of two that race, one at least sees the other. */
int nvme_lock_mark(struct nvme_bus *bus, uint32_t key, struct diag *other)
{
	off_t byte = LOCK_BYTE_MARKS + (off_t)key;
	struct stat own, st;
	glob_t locks;
	int err = 0;

	if (fstat(bus->lock.owner_fd, &own) ||
	    lock_byte(bus->lock.owner_fd, F_OFD_SETLK, F_WRLCK, byte))
		return 0;
	locks = bus->ops->list_locks();
	for (size_t i = 0; i < locks.gl_pathc && !err; i++) {
		int fd = open(locks.gl_pathv[i], O_RDONLY | O_CLOEXEC);

		if (fd >= 0 && !fstat(fd, &st) && st.st_ino != own.st_ino &&
		    is_locked_by_another(fd, byte))
			err = diag_set(other, -EBUSY, "%s", locks.gl_pathv[i]);
		close_if_open(fd);
	}
	globfree(&locks);
	return err;
}

void nvme_lock_drop(struct nvme_lock *lock)
{
	/* The owner's goes last, so that whoever waits for it never blames a client. */
	close_if_open(lock->client_fd);
	close_if_open(lock->owner_fd);
	lock->client_fd = lock->owner_fd = -1;
}
