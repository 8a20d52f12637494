/* A shell waits for the end of a pipe, and then writes to the connection's `abort` file. */
#include "fs/fuse/aborter.h"

#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"
#include "fs/fuse/fuseblk.h"

#define KERNEL_MINOR_BITS 20

struct holder {
	int fd, err;
	sem_t ready;
};

static int open_abort_file(dev_t dev)
{
	int fd, folder_fd = fuseblk_private_mount("fusectl");
	char name[32];

	if (folder_fd < 0)
		folder_fd = open("/sys/fs/fuse/connections", O_PATH | O_CLOEXEC);
	snprintf(name, sizeof(name), "%u/abort", major(dev) << KERNEL_MINOR_BITS | minor(dev));
	fd = openat(folder_fd, name, O_WRONLY | O_CLOEXEC);
	fd = fd < 0 ? -errno : fd;
	close_if_open(folder_fd);
	return fd;
}

/* In a session of its own, so that what kills our process group spares it. */
static int spawn_shell(int pipe_fd, int abort_fd)
{
	char *argv[] = { "sh", "-c", "cd /; read -r _; echo 1", "gpunvme-aborter", NULL };
	char *no_environment[] = { NULL };
	posix_spawn_file_actions_t files;
	posix_spawnattr_t attributes;
	pid_t pid;
	int err;

	posix_spawnattr_init(&attributes);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
	posix_spawn_file_actions_init(&files);
	err = posix_spawn_file_actions_adddup2(&files, pipe_fd, STDIN_FILENO)
		      ?: posix_spawn_file_actions_adddup2(&files, abort_fd, STDOUT_FILENO);
	err = err ?: posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO);
	err = err ?: posix_spawn(&pid, "/bin/sh", &files, &attributes, argv, no_environment);
	posix_spawn_file_actions_destroy(&files);
	posix_spawnattr_destroy(&attributes);
	return -err;
}

/* Keeps the descriptor in a table of its own, which closes when this one thread dies. */
static void *hold(void *arg)
{
	struct holder *holder = arg;

	holder->err = thread_keep_only(holder->fd);
	sem_post(&holder->ready);
	for (;;)
		pause();
	return NULL;
}

static int hand_to_thread(int fd)
{
	static struct holder holder;
	int err;

	holder.fd = fd;
	sem_init(&holder.ready, 0, 0);
	err = thread_start_detached("gpunvme-abort", hold, &holder);
	if (err)
		return err;
	TEMP_FAILURE_RETRY(sem_wait(&holder.ready));
	return holder.err;
}

int aborter_start(dev_t dev)
{
	int err, fds[2], abort_fd = open_abort_file(dev);

	if (abort_fd < 0)
		return abort_fd;
	err = pipe2(fds, O_CLOEXEC) ? -errno : 0;
	if (!err) {
		err = hand_to_thread(fds[1]) ?: spawn_shell(fds[0], abort_fd);
		close(fds[0]);
		close(fds[1]);
	}
	close(abort_fd);
	return err;
}
