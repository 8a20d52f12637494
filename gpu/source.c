/* Keeps a file's descriptors in the right table, and makes system calls there. */
#include "gpu/source.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/backoff.h"
#include "common/thread.h"
#include "gpu/annex.h"
#include "gpu/error.h"

#define KEPT_FLAGS (O_ACCMODE | O_APPEND | O_SYNC)

/* Held to fill in a descriptor, since a spare one could not be closed. */
static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;

static void in_child(void)
{
	open_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

static int or_errno(int result)
{
	return result < 0 ? -errno : result;
}

int source_reopen(int fd, int oflags)
{
	char path[48];

	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", fd);
	return or_errno(TEMP_FAILURE_RETRY(open(path, oflags | O_CLOEXEC)));
}

void source_own(struct source *source, int fd, int oflags, const struct stat *st)
{
	*source = (struct source){
		.own = { fd, -1 },
		.annexed = { -1, -1 },
		.path_fd = -1,
		.lent_fd = -1,
		.dev = st->st_dev,
		.ino = st->st_ino,
		.is_folder = S_ISDIR(st->st_mode),
		.oflags = oflags & KEPT_FLAGS,
		.mounted_sync = -1,
	};
}

void source_of_folder(struct source *source, int fd, dev_t dev)
{
	source_own(source, -1, O_RDONLY, &(struct stat){ .st_dev = dev, .st_mode = S_IFDIR });
	if (fcntl(fd, F_GETFL) & O_PATH)
		source->path_fd = fd;
	else
		source->own.fd = fd;
}

/* In the annex. A description of our own, so that O_DIRECT does not change the caller's. Opening
 * would break a lease of the caller's, and its SIGIO ends a process. */
static int reopen_annexed(void *arg)
{
	struct source *source = arg;
	int fd = fcntl(source->annexed.fd, F_GETLEASE) == F_WRLCK
			 ? -EWOULDBLOCK
			 : source_reopen(source->annexed.fd, source->oflags);

	if (fd >= 0)
		close(atomic_exchange(&source->annexed.fd, fd));
	return MIN(fd, 0);
}

/* Shares the description of `fd` where the file can't be opened again. */
static int annex_from(struct source *source, int fd)
{
	int err;

	source->annexed.fd = annex_copy_in(fd);
	if (source->annexed.fd < 0)
		return source->annexed.fd;
	err = fd == source->own.fd ? 0 : annex_call(reopen_annexed, source);
	if (err && fd == source->path_fd) {
		annex_close(source->annexed.fd);
		return err;
	}
	source->shared_flags = err;
	return 0;
}

static bool is_still_lent(const struct source *source)
{
	struct stat st;

	return !fstat(source->lent_fd, &st) && st.st_dev == source->dev &&
	       st.st_ino == source->ino &&
	       (fcntl(source->lent_fd, F_GETFL) & (KEPT_FLAGS | O_PATH)) == source->oflags;
}

static int annex_locked(struct source *source)
{
	int err = annex_start();

	if (err)
		return err;
	if (source->own.fd >= 0)
		err = annex_from(source, source->own.fd);
	else
		err = annex_from(source, is_still_lent(source) ? source->lent_fd : source->path_fd);
	if (err == -EMFILE)
		return fail(err, "too many files are open; close some, or raise `ulimit -n`");
	if (err)
		return fail_errno(err, "cannot copy the file's descriptor, or open the file again");
	source->annexed.buffered_fd = -1;
	source->annex_generation = annex_generation();
	return 0;
}

static bool is_annexed(const struct source *source)
{
	return source->annex_generation == annex_generation();
}

int source_annexed_fd(const struct source *source)
{
	int err = 0;

	if (!is_annexed(source)) {
		pthread_mutex_lock(&open_lock);
		err = is_annexed(source) ? 0 : annex_locked((struct source *)source);
		pthread_mutex_unlock(&open_lock);
	}
	return err ?: source->annexed.fd;
}

/* The process's table is the program's, so we take no place beyond its first quarter. */
static int open_path_fd(int fd)
{
	struct rlimit limit;

	fd = source_reopen(fd, O_PATH);
	if (fd < 0 || getrlimit(RLIMIT_NOFILE, &limit) || (rlim_t)fd < limit.rlim_cur / 4)
		return fd;
	close(fd);
	return -1;
}

int source_borrow(struct source *source, int fd, int oflags, const struct stat *st)
{
	int annexed_fd;

	source_own(source, -1, oflags, st);
	source->lent_fd = fd;
	annexed_fd = source_annexed_fd(source);
	if (annexed_fd < 0)
		return annexed_fd;
	source->path_fd = open_path_fd(fd);
	return 0;
}

/* In the child of a fork, this is above any count that the parent's threads left. */
static uint64_t no_users(void)
{
	return (uint64_t)annex_generation() << 32;
}

/* If the annex can't take the file, it is closed with its last user after all. */
void source_hand_over(struct source *source)
{
	int fd = source->own.fd;

	if (fd < 0 || source_annexed_fd(source) < 0)
		return;
	source->own.fd = -1;
	for (uint64_t since_ns = now_ns(); source->nusers > no_users();)
		backoff(since_ns);
	close(fd);
	close_if_open(atomic_exchange(&source->own.buffered_fd, -1));
}

void source_close(struct source *source)
{
	if (is_annexed(source)) {
		annex_close(source->annexed.fd);
		annex_close(source->annexed.buffered_fd);
	}
	close_if_open(source->own.fd);
	close_if_open(source->own.buffered_fd);
	close_if_open(source->path_fd);
}

struct call {
	int (*run)(int fd, void *arg);
	int fd;
	void *arg;
};

static int make_call(void *arg)
{
	const struct call *call = arg;

	return call->run(call->fd, call->arg);
}

static int run_annexed(const struct source *source, int (*run)(int fd, void *arg), void *arg)
{
	struct call call = { run, source_annexed_fd(source), arg };

	return call.fd < 0 ? call.fd : annex_call(make_call, &call);
}

struct folder_call {
	struct call call;
	pid_t tid; /* whose table has the folder's O_PATH descriptor */
};

/* On a new thread. Keeping a descriptor costs a copy and a close of each one before it, so that is
 * only for want of /proc. */
static int run_in_folder(void *arg)
{
	const struct folder_call *in = arg;
	int fd, result, kept = -1;
	char path[64];

	snprintf(path, sizeof(path), "/proc/self/task/%d/fd/%d", in->tid, in->call.fd);
	if (readlink(path, &(char){ 0 }, 1) < 0) {
		kept = in->call.fd;
		snprintf(path, sizeof(path), ".");
	}
	fd = thread_keep_only(kept) ?: or_errno(openat(kept, path, O_RDONLY | O_DIRECTORY));
	if (fd < 0)
		return fd;
	result = in->call.run(fd, in->call.arg);
	close(fd); /* the thread is joined before its table goes */
	close_if_open(kept);
	return result;
}

int source_run(const struct source *source, int (*run)(int fd, void *arg), void *arg)
{
	_Atomic uint64_t *nusers = (_Atomic uint64_t *)&source->nusers;
	uint64_t count = *nusers;
	int fd, result;

	if (source->is_folder && source->path_fd >= 0)
		return annex_call_on_new_thread(
			run_in_folder,
			&(struct folder_call){ { run, source->path_fd, arg }, gettid() });
	/* Counted before the look at the descriptor; pairs with source_hand_over(). */
	while (!atomic_compare_exchange_weak(nusers, &count, MAX(count, no_users()) + 1))
		continue;
	fd = source->own.fd;
	result = fd < 0 ? 0 : run(fd, arg);
	--*nusers;
	return fd < 0 ? run_annexed(source, run, arg) : result;
}

/* For what an O_PATH descriptor can answer too. */
static int ask(const struct source *source, int (*run)(int fd, void *arg), void *arg)
{
	return source->path_fd < 0 ? source_run(source, run, arg) : run(source->path_fd, arg);
}

static int run_stat(int fd, void *st)
{
	return or_errno(fstat(fd, st));
}

int source_stat(const struct source *source, struct stat *st)
{
	return ask(source, run_stat, st);
}

static int run_statfs(int fd, void *fs)
{
	return or_errno(fstatfs(fd, fs));
}

int source_statfs(const struct source *source, struct statfs *fs)
{
	return ask(source, run_statfs, fs);
}

bool source_is_synchronous(const struct source *source)
{
	struct statfs fs;

	if (source->oflags & O_DSYNC)
		return true;
	if (source->mounted_sync < 0)
		((struct source *)source)->mounted_sync =
			!source_statfs(source, &fs) && fs.f_flags & ST_SYNCHRONOUS;
	return source->mounted_sync;
}

struct ioctl_call {
	unsigned long command;
	void *arg;
};

static int run_ioctl(int fd, void *arg)
{
	const struct ioctl_call *call = arg;

	return or_errno(TEMP_FAILURE_RETRY(ioctl(fd, call->command, call->arg)));
}

int source_ioctl(const struct source *source, unsigned long command, void *arg)
{
	return source_run(source, run_ioctl, &(struct ioctl_call){ command, arg });
}

static int run_fsync(int fd, void *unused)
{
	(void)unused;
	return or_errno(TEMP_FAILURE_RETRY(fsync(fd)));
}

int source_fsync(const struct source *source)
{
	return source_run(source, run_fsync, NULL);
}

/* Closing any descriptor does it. A page that can't be written is for fsync() to report. */
static int run_flush(int fd, void *unused)
{
	int copy = dup(fd);

	if (copy < 0)
		return run_fsync(fd, unused);
	close(copy);
	return 0;
}

int source_flush(const struct source *source)
{
	return run_annexed(source, run_flush, NULL);
}

static int without_o_direct(struct source *source, int fd)
{
	struct source_fds *fds = annex_is_this_thread() ? &source->annexed : &source->own;
	int oflags = fcntl(fd, F_GETFL), buffered_fd = fds->buffered_fd;

	if (!(oflags & O_DIRECT))
		return fd;
	if (buffered_fd >= 0)
		return buffered_fd;
	pthread_mutex_lock(&open_lock);
	if (fds->buffered_fd < 0)
		fds->buffered_fd = source_reopen(fd, O_WRONLY | (oflags & O_SYNC));
	buffered_fd = fds->buffered_fd;
	pthread_mutex_unlock(&open_lock);
	return buffered_fd;
}

static int run_without_o_direct(int fd, void *source)
{
	return without_o_direct(source, fd);
}

int source_annexed_buffered_fd(const struct source *source)
{
	int fd = run_annexed(source, run_without_o_direct, (void *)source);

	return fd < 0 ? fail_errno(fd,
				   "cannot reopen the file without O_DIRECT, for a part of a page")
		      : fd;
}

struct write_call {
	struct source *source;
	const char *data;
	size_t len_bytes;
	uint64_t off_bytes;
	size_t done_bytes;
	const char *failure;
};

static int run_pwrite(int fd, void *arg)
{
	struct write_call *call = arg;

	fd = without_o_direct(call->source, fd);
	if (fd < 0) {
		call->failure = "cannot reopen the file without O_DIRECT, for a part of a block";
		return fd;
	}
	for (size_t at = 0; at < call->len_bytes; call->done_bytes = at) {
		ssize_t count = TEMP_FAILURE_RETRY(pwrite(fd, call->data + at, call->len_bytes - at,
							  (off_t)(call->off_bytes + at)));

		if (count <= 0)
			return count ? -errno : -EIO;
		at += (size_t)count;
	}
	return 0;
}

int source_pwrite(const struct source *source, const void *data, size_t len_bytes,
		  uint64_t off_bytes, size_t *done_bytes)
{
	struct write_call call = { (struct source *)source, data, len_bytes, off_bytes, 0,
				   "cannot write the file" };
	int err = source_run(source, run_pwrite, &call);

	*done_bytes += call.done_bytes;
	return err ? fail_errno(err, call.failure) : 0;
}
