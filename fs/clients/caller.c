/* Reads a waiting thread's process and capabilities from /proc. */
#include "fs/clients/caller.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* /proc may have been mounted for another PID namespace, whose numbers mean other threads. */
static bool proc_is_ours(void)
{
	char self[16] = "";

	return readlink("/proc/self", self, sizeof(self) - 1) > 0 &&
	       strtol(self, NULL, 10) == getpid();
}

/* Anyone can have every capability in a user namespace of their own. */
static bool shares_user_namespace(int thread_fd)
{
	struct stat theirs, ours;

	if (stat("/proc/self/ns/user", &ours))
		return errno == ENOENT; /* the kernel has only the one */
	return !fstatat(thread_fd, "ns/user", &theirs, 0) && theirs.st_dev == ours.st_dev &&
	       theirs.st_ino == ours.st_ino;
}

static int read_status(int thread_fd, struct caller *out)
{
	int fd = openat(thread_fd, "status", O_RDONLY | O_CLOEXEC);
	FILE *status = fd < 0 ? NULL : fdopen(fd, "r");
	size_t line_bytes = 0;
	char *line = NULL;

	if (!status) {
		int err = -errno;

		if (fd >= 0)
			close(fd);
		return err;
	}
	/* The kernel escapes a newline in the thread's name, so the name cannot forge a line. */
	while (getline(&line, &line_bytes, status) > 0) {
		const char *value = line + strcspn(line, "\t");

		if (!strncmp(line, "Tgid:", strlen("Tgid:")))
			out->pid = (pid_t)strtol(value, NULL, 10);
		else if (!strncmp(line, "CapEff:", strlen("CapEff:")))
			out->capabilities = strtoull(value, NULL, 16);
	}
	free(line);
	fclose(status);
	return 0;
}

int caller_identify(pid_t tid, uid_t uid, struct caller *out)
{
	char path[32];
	int thread_fd, err;

	*out = (struct caller){ .uid = uid };
	if (!tid || !proc_is_ours())
		return 0;
	snprintf(path, sizeof(path), "/proc/%d", tid);
	thread_fd = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	err = thread_fd < 0 ? -errno : read_status(thread_fd, out);
	if (out->capabilities && !shares_user_namespace(thread_fd))
		out->capabilities = 0;
	if (thread_fd >= 0)
		close(thread_fd);
	return err == -EMFILE || err == -ENFILE || err == -ENOMEM ? err : 0;
}

bool caller_owns_volume(const struct caller *caller)
{
	return caller_has(caller, CAP_SYS_ADMIN) || (caller->uid && caller->uid == geteuid());
}
