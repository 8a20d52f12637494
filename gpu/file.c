/* Opening and closing files, and what can be asked of them. */
#include "gpu/file.h"

#include <errno.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/util.h"
#include "gpu/annex.h"
#include "gpu/error.h"
#include "gpu/session/lease_cache.h"
#include "gpu/sized.h"
#include "gpu/stream/reaper.h"

static pthread_mutex_t attach_lock = PTHREAD_MUTEX_INITIALIZER;

static void in_child(void)
{
	attach_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

int file_check_path(const gnv_file *file, enum path path, const char *reason)
{
	if (path == PATH_DIRECT || !(file->flags & GNV_REQUIRE_DIRECT))
		return 0;
	return fail(-ENOTSUP, "no direct path: %s", reason);
}

/* Forgets the session and the leases, if any: they are the parent's. */
static int join_session(gnv_file *file)
{
	struct session *session;
	int err = session_acquire(&file->source, &file->settings, &session, &file->reason);

	if (err)
		return err;
	err = file_check_path(file, session->path, file->reason.text)
		      ?: lease_cache_open(session, &file->source);
	if (err) {
		session_release(session);
		return err;
	}
	file->session = session;
	file->generation = session_generation();
	return 0;
}

int file_attach(gnv_file *file)
{
	int err = file_check(file);

	if (err || file->generation == session_generation())
		return err;
	pthread_mutex_lock(&attach_lock);
	if (file->generation != session_generation())
		err = join_session(file);
	pthread_mutex_unlock(&attach_lock);
	return err;
}

static int check_access(const gnv_file *file, int mode, const char *purpose)
{
	int has = file->oflags & O_ACCMODE;

	return has == mode || has == O_RDWR ? 0
					    : fail(-EBADF, "the file is not open for %s", purpose);
}

int file_attach_readable(gnv_file *file)
{
	return file_attach(file) ?: check_access(file, O_RDONLY, "reading");
}

int file_check_limit(uint64_t end_bytes)
{
	struct rlimit limit;

	if (!getrlimit(RLIMIT_FSIZE, &limit) && end_bytes > limit.rlim_cur)
		return fail(-EFBIG,
			    "the write would end past this process's limit; raise `ulimit -f`");
	return 0;
}

int file_attach_writable(gnv_file *file, off_t off_bytes, size_t len_bytes)
{
	int err = file_attach(file) ?: check_access(file, O_WRONLY, "writing");

	if (err)
		return err;
	if (file->oflags & O_APPEND)
		return fail(-EINVAL, "the file is open for appending, so an offset means nothing");
	if (off_bytes < 0)
		return fail(-EINVAL, "the offset is negative");
	if (len_bytes > (uint64_t)(INT64_MAX - off_bytes))
		return fail(-EFBIG, "the write would end past the largest offset");
	return len_bytes ? file_check_limit((uint64_t)off_bytes + len_bytes) : 0;
}

static int check_arguments(unsigned flags, gnv_file **out, struct settings *settings)
{
	if (!out)
		return fail(-EINVAL, "no place for the file handle");
	*out = NULL;
	if (flags & ~FILE_KNOWN_FLAGS)
		return fail(-EINVAL, "unknown flags %#x", flags & ~FILE_KNOWN_FLAGS);
	return settings_read(settings);
}

/* Returns the descriptor's flags. */
static int check_descriptor(int fd, struct stat *st)
{
	int oflags = fcntl(fd, F_GETFL);
	struct statfs fs;

	if (oflags < 0 || oflags & O_PATH || fstat(fd, st))
		return fail(-EBADF, "not an open file");
	if (!S_ISREG(st->st_mode))
		return S_ISDIR(st->st_mode) ? fail(-EISDIR, "is a directory")
					    : fail(-EINVAL, "not a regular file");
	if (!st->st_blocks && !session_knows_device(st->st_dev) && !fstatfs(fd, &fs) &&
	    (fs.f_type == PROC_SUPER_MAGIC || fs.f_type == SYSFS_MAGIC))
		return fail(-EINVAL, "the kernel makes it up as it is read, so it has no size");
	return oflags;
}

/* Takes `source` over, whatever happens. */
static int adopt(struct source source, int oflags, unsigned flags, const struct settings *settings,
		 gnv_file **out)
{
	gnv_file *file = calloc(1, sizeof(*file));
	int err = file ? 0 : fail(-ENOMEM, "out of memory");

	if (file) {
		file->nrefs = 1;
		file->flags = flags;
		file->oflags = oflags;
		file->source = source;
		file->source.verify = !(flags & GNV_NO_VERIFY);
		file->settings = *settings;
		err = join_session(file);
	}
	if (err) {
		source_close(file ? &file->source : &source);
		free(file);
		return err;
	}
	*out = file;
	return 0;
}

/* O_TRUNC, put off until nothing else can fail. Closes the file if this does. */
static int truncate_opened(gnv_file **file)
{
	int err;

	if (!gnv_size(*file) || !ftruncate((*file)->source.own.fd, 0))
		return 0;
	err = -errno;
	file_release(*file);
	*file = NULL;
	return fail_errno(err, "cannot truncate it");
}

/* A failure closes `fd`. */
static int make_source(int fd, int oflags, struct source *source)
{
	struct stat st;
	int got_oflags = check_descriptor(fd, &st);

	if (got_oflags < 0) {
		close(fd);
		return got_oflags;
	}
	fcntl(fd, F_SETFL, oflags & ~(O_DIRECT | O_NONBLOCK));
	source_own(source, fd, got_oflags, &st);
	return got_oflags;
}

int file_take_over(int fd, int oflags, unsigned flags, const struct settings *settings,
		   gnv_file **out)
{
	struct source source;

	oflags = make_source(fd, oflags, &source);
	return oflags < 0 ? oflags : adopt(source, oflags, flags, settings, out);
}

struct openings {
	int dirfd; /* the annex's, unless it is negative */
	struct file_opening *list;
	size_t count;
};

static int open_into_annex(int dirfd, struct file_opening *opening)
{
	int fd = openat(dirfd, opening->name, O_RDONLY | FILE_OPEN_FLAGS);
	int err = fd < 0 ? fail_errno(-errno, "cannot open it")
			 : make_source(fd, 0, &opening->source);

	if (err < 0)
		return err;
	err = source_annexed_fd(&opening->source);
	if (err < 0)
		close(fd);
	else
		source_hand_over(&opening->source);
	return MIN(err, 0);
}

/* On a thread with a table of its own. */
static int open_apart(void *arg)
{
	const struct openings *all = arg;
	int dirfd = all->dirfd < 0 ? all->dirfd : annex_copy_out(all->dirfd);

	if (all->dirfd >= 0 && dirfd < 0)
		return dirfd;
	for (struct file_opening *one = all->list; one < all->list + all->count; one++)
		if ((one->err = open_into_annex(dirfd, one)))
			one->why = *error_diag();
	if (dirfd >= 0)
		close(dirfd);
	return 0;
}

static int open_all_annexed(int dirfd, struct file_opening *list, size_t count)
{
	struct openings all = { dirfd, list, count };
	int err = annex_start();

	if (err)
		return err;
	if (dirfd >= 0)
		all.dirfd = annex_copy_in(dirfd);
	/* A name that is absolute needs no folder, so openat() is the judge of a bad one. */
	if (all.dirfd < 0 && dirfd >= 0 && all.dirfd != -EBADF)
		return fail_errno(all.dirfd, "cannot open it");
	err = annex_call_apart(open_apart, &all);
	annex_close(all.dirfd);
	return err ? fail_errno(err, "cannot open it") : 0;
}

void file_open_annexed(int dirfd, struct file_opening *list, size_t count, unsigned flags,
		       const struct settings *settings)
{
	int err = open_all_annexed(dirfd, list, count);

	for (struct file_opening *one = list; one < list + count; one++) {
		one->file = NULL;
		if (!err && one->err)
			continue;
		one->err = err ?: adopt(one->source, O_RDONLY, flags, settings, &one->file);
		if (one->err)
			one->why = *error_diag();
	}
}

int gnv_open(const char *path, int oflags, unsigned flags, gnv_file **out)
{
	int put_off = (oflags & O_ACCMODE) == O_RDONLY ? 0 : oflags & O_TRUNC;
	struct settings settings;
	int fd, err = check_arguments(flags, out, &settings);

	if (err)
		return err;
	if (!path)
		return fail(-EFAULT, "the path is NULL");
	fd = open(path, (oflags & ~(O_DIRECT | put_off)) | FILE_OPEN_FLAGS, 0666);
	if (fd < 0)
		return fail_errno(-errno, path);
	err = file_take_over(fd, oflags, flags, &settings, out);
	if (!err && put_off)
		err = truncate_opened(out);
	if (err && oflags & O_CREAT && oflags & O_EXCL && !(oflags & O_PATH))
		unlink(path); /* or a second try, with other flags, would find it there */
	return err ? fail(err, "%s: %s", path, error_diag()->text) : 0;
}

int gnv_fdopen(int fd, unsigned flags, gnv_file **out)
{
	struct settings settings;
	struct source source;
	struct stat st;
	int oflags, err = check_arguments(flags, out, &settings);

	if (err)
		return err;
	oflags = check_descriptor(fd, &st);
	if (oflags < 0)
		return fail(oflags, "descriptor %d: %s", fd, error_diag()->text);
	return source_borrow(&source, fd, oflags, &st)
		       ?: adopt(source, oflags, flags, &settings, out);
}

void file_release(gnv_file *file)
{
	if (file->nrefs-- > 1)
		return;
	if (file->generation == session_generation()) {
		lease_cache_close(&file->source);
		session_release(file->session);
	}
	source_close(&file->source);
	free(file);
}

int gnv_close(gnv_file *file)
{
	stream_reaper_catch_up(); /* or a transfer that has ended could keep the file open */
	if (!file)
		return 0;
	/* The locks go now, and not when some view is put. */
	if (file->nrefs > 1 && file->generation == session_generation())
		source_hand_over(&file->source);
	file_release(file);
	return 0;
}

const char *gnv_path_name(const gnv_file *file)
{
	return file ? path_name(file->session->path) : "none";
}

const char *gnv_path_reason(const gnv_file *file)
{
	return file ? file->reason.text : "the file was not opened";
}

int gnv_get_settings(const gnv_file *file, struct gnv_settings *settings)
{
	struct gnv_settings ours = { 0 };
	int err = file_check(file);

	if (err)
		return err;
	ours.timeout_ms = file->settings.timeout_ms;
	ours.nbuffers = file->settings.nbuffers;
	return sized_copy_out(settings, &ours, sizeof(ours));
}

off_t gnv_size(gnv_file *file)
{
	struct stat st;
	int err = file_check(file);

	if (err)
		return err;
	err = source_stat(&file->source, &st);
	return err ? fail_errno(err, "fstat") : st.st_size;
}
