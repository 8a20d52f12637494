/* Forks the daemon, and keeps the parent until the mount has succeeded or failed. */
#include "fs/fuse/background.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/fuse/log.h"

static int wait_for_child(pid_t child, int child_fd)
{
	int status;
	char ready;

	if (TEMP_FAILURE_RETRY(read(child_fd, &ready, 1)) == 1)
		return EXIT_SUCCESS;
	if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
		return EXIT_FAILURE;
	if (WIFEXITED(status))
		return WEXITSTATUS(status);
	log_line(LOG_ERR, "the daemon died while it was mounting: %s", strsignal(WTERMSIG(status)));
	return EXIT_FAILURE;
}

int background_fork(struct diag *diag)
{
	int fds[2];
	pid_t child;

	if (pipe2(fds, O_CLOEXEC) < 0)
		return diag_set(diag, -errno, "cannot make a pipe: %m");
	signal(SIGCHLD, SIG_DFL); /* if the caller ignores it, the child's status is lost */
	child = fork();
	if (child < 0)
		return diag_set(diag, -errno, "cannot start the daemon: %m");
	if (child > 0) {
		close(fds[1]);
		_exit(wait_for_child(child, fds[0]));
	}
	close(fds[0]);
	return fds[1];
}

void background_detach(int parent_fd)
{
	int null = open("/dev/null", O_RDWR | O_CLOEXEC);

	setsid();
	if (null >= 0) {
		for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
			dup2(null, fd);
		close(null);
	}
	if (write(parent_fd, "", 1) < 0)
		log_line(LOG_NOTICE, "mounted, but the program that asked for it has gone");
	close(parent_fd);
}
