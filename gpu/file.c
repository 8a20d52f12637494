/* Opening and closing files, and what can be asked of them. */
#include "gpu/file.h"

#include <errno.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "gpu/error.h"
#include "gpu/remote.h"

#define KNOWN_FLAGS (GNV_REQUIRE_DIRECT | GNV_NO_VERIFY)

static pthread_once_t fork_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t attach_lock = PTHREAD_MUTEX_INITIALIZER;

static void in_child(void)
{
	attach_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

int file_check_path(const gnv_file *file, enum path path, const char *reason)
{
	if (path == PATH_DIRECT || !(file->flags & GNV_REQUIRE_DIRECT))
		return 0;
	return fail(-ENOTSUP, "no direct path: %s", reason);
}

/* Forgets the session and the lease, if any: they are the parent's. */
static int join_session(gnv_file *file)
{
	struct session *session;
	int err = session_acquire(&file->source, &file->settings, &session, &file->reason);

	if (err)
		return err;
	err = file_check_path(file, session->path, file->reason.text);
	if (err) {
		session_release(session);
		return err;
	}
	pthread_mutex_init(&file->lock, NULL);
	file->lease = NULL;
	file->session = session;
	file->generation = session_generation();
	return 0;
}

int file_attach(gnv_file *file)
{
	int err = 0;

	if (!file)
		return fail(-EBADF, "the file handle is NULL");
	if (file->generation == session_generation())
		return 0;
	pthread_mutex_lock(&attach_lock);
	if (file->generation != session_generation())
		err = join_session(file);
	pthread_mutex_unlock(&attach_lock);
	return err;
}

int file_attach_readable(gnv_file *file)
{
	return file_attach(file)
		       ?: file->readable ? 0
					 : fail(-EBADF, "the file is not open for reading");
}

static int check_arguments(unsigned flags, gnv_file **out, struct settings *settings)
{
	if (!out)
		return fail(-EINVAL, "no place for the file handle");
	*out = NULL;
	if (flags & ~KNOWN_FLAGS)
		return fail(-EINVAL, "unknown flags %#x", flags & ~KNOWN_FLAGS);
	return settings_read(settings);
}

/* Returns the descriptor's access mode. */
static int check_descriptor(int fd)
{
	int oflags = fcntl(fd, F_GETFL);
	struct statfs fs;
	struct stat st;

	if (oflags < 0 || oflags & O_PATH || fstat(fd, &st))
		return fail(-EBADF, "not an open file");
	if (!S_ISREG(st.st_mode))
		return S_ISDIR(st.st_mode) ? fail(-EISDIR, "is a directory")
					   : fail(-EINVAL, "not a regular file");
	if (!st.st_blocks && !fstatfs(fd, &fs) &&
	    (fs.f_type == PROC_SUPER_MAGIC || fs.f_type == SYSFS_MAGIC))
		return fail(-EINVAL, "the kernel makes it up as it is read, so it has no size");
	return oflags & O_ACCMODE;
}

/* Takes source.fd over, whatever happens. */
static int adopt(struct source source, int access, unsigned flags, const struct settings *settings,
		 gnv_file **out)
{
	gnv_file *file = calloc(1, sizeof(*file));
	int err = file ? 0 : fail(-ENOMEM, "out of memory");

	pthread_once(&fork_once, watch_forks);
	if (file) {
		file->nrefs = 1;
		file->flags = flags;
		file->readable = access == O_RDONLY || access == O_RDWR;
		file->source = source;
		file->source.verify = !(flags & GNV_NO_VERIFY);
		file->settings = *settings;
		err = join_session(file);
	}
	if (err) {
		close(source.fd);
		free(file);
		return err;
	}
	*out = file;
	return 0;
}

int gnv_open(const char *path, int oflags, unsigned flags, gnv_file **out)
{
	struct settings settings;
	int fd, err = check_arguments(flags, out, &settings);

	if (err)
		return err;
	if (!path)
		return fail(-EFAULT, "the path is NULL");
	/* O_NONBLOCK, or a FIFO would hang us before it could be refused. */
	fd = open(path, (oflags & ~O_DIRECT) | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
	if (fd < 0)
		return fail_errno(-errno, path);
	err = check_descriptor(fd);
	if (err < 0) {
		close(fd);
	} else {
		fcntl(fd, F_SETFL, oflags & ~(O_DIRECT | O_NONBLOCK));
		err = adopt((struct source){ .fd = fd }, err, flags, &settings, out);
	}
	return err ? fail(err, "%s: %s", path, error_diag()->text) : 0;
}

int gnv_fdopen(int fd, unsigned flags, gnv_file **out)
{
	struct settings settings;
	struct source source = { 0 };
	char path[48];
	int access = check_arguments(flags, out, &settings);

	if (access)
		return access;
	access = check_descriptor(fd);
	if (access < 0)
		return fail(access, "descriptor %d: %s", fd, error_diag()->text);
	/* A description of our own, so that O_DIRECT does not change the caller's. */
	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", fd);
	source.fd = open(path, access | O_CLOEXEC);
	source.shared_flags = source.fd < 0;
	if (source.shared_flags)
		source.fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	if (source.fd < 0)
		return fail_errno(-errno, "cannot copy the descriptor");
	return adopt(source, access, flags, &settings, out);
}

void file_release(gnv_file *file)
{
	if (file->nrefs-- > 1)
		return;
	if (file->generation == session_generation()) {
		lease_release(file->lease);
		session_release(file->session);
	}
	close(file->source.fd);
	free(file);
}

int gnv_close(gnv_file *file)
{
	if (file)
		file_release(file);
	return 0;
}

const char *gnv_path_name(const gnv_file *file)
{
	return path_name(file->session->path);
}

const char *gnv_path_reason(const gnv_file *file)
{
	return file->reason.text;
}

off_t gnv_size(gnv_file *file)
{
	struct stat st;

	if (!file)
		return fail(-EBADF, "the file handle is NULL");
	return fstat(file->source.fd, &st) ? fail_errno(-errno, "fstat") : st.st_size;
}

void file_count(gnv_file *file, const struct gnv_stats *stats)
{
	file->commands += stats->commands;
	file->bytes_in_place += stats->bytes_in_place;
	file->bytes_staged += stats->bytes_staged;
}

/* Fills as much of a struct that starts with its size as the caller knows of, and zeroes whatever
 * of it we do not. */
static int copy_out(void *out, const void *ours, size_t our_bytes)
{
	uint32_t size = out ? *(uint32_t *)out : 0;

	if (size < sizeof(uint64_t) || size > GNV_PAGE_BYTES)
		return fail(-EINVAL, "set the struct's `size` to its sizeof");
	memset(out, 0, size);
	memcpy(out, ours, MIN(size, our_bytes));
	*(uint32_t *)out = size;
	return 0;
}

int gnv_get_stats(const gnv_file *file, struct gnv_stats *stats)
{
	struct gnv_stats ours = { 0 };

	if (!file)
		return fail(-EBADF, "the file handle is NULL");
	ours.commands = file->commands;
	ours.bytes_in_place = file->bytes_in_place;
	ours.bytes_staged = file->bytes_staged;
	return copy_out(stats, &ours, sizeof(ours));
}

int gnv_get_volume_stats(gnv_file *file, struct gnv_volume_stats *stats)
{
	struct gnv_volume_stats ours;
	int err = file_attach(file);

	if (err)
		return err;
	if (file->session->path == PATH_LOCAL)
		return fail(-ENOTSUP, "no daemon serves this file: %s", file->reason.text);
	return remote_stats(file->session, &ours) ?: copy_out(stats, &ours, sizeof(ours));
}
