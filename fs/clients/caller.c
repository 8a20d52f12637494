/* Reads a waiting thread's process, groups and capabilities from /proc. */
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

static FILE *open_stream(int thread_fd, const char *name)
{
	int fd = openat(thread_fd, name, O_RDONLY | O_CLOEXEC);
	FILE *stream = fd < 0 ? NULL : fdopen(fd, "r");

	if (fd >= 0 && !stream) {
		close(fd);
		errno = ENOMEM;
	}
	return stream;
}

static bool lists_group(const char *text, gid_t gid)
{
	for (char *end;; text = end) {
		unsigned long listed = strtoul(text, &end, 10);

		if (end == text || listed == gid)
			return end != text;
	}
}

struct status {
	pid_t pid;
	uid_t euid;
	uint64_t capabilities; /* in its own user namespace */
	bool in_group;
};

static int read_status(int thread_fd, gid_t group, struct status *out)
{
	FILE *status = open_stream(thread_fd, "status");
	size_t line_bytes = 0;
	char *line = NULL;

	if (!status)
		return -errno;
	/* The kernel escapes a newline in the thread's name, so the name cannot forge a line. */
	while (getline(&line, &line_bytes, status) > 0) {
		const char *value = line + strcspn(line, "\t");

		if (!strncmp(line, "Tgid:", strlen("Tgid:")))
			out->pid = (pid_t)strtol(value, NULL, 10);
		else if (!strncmp(line, "Uid:", strlen("Uid:")))
			out->euid = (uid_t)strtoul(value + 1 + strcspn(value + 1, "\t"), NULL, 10);
		else if (!strncmp(line, "CapEff:", strlen("CapEff:")))
			out->capabilities = strtoull(value, NULL, 16);
		else if (!strncmp(line, "Groups:", strlen("Groups:")))
			out->in_group = lists_group(value, group);
	}
	free(line);
	fclose(status);
	return 0;
}

/* Whether the thread's user namespace has a name for our `id`. */
static bool maps_id(int thread_fd, const char *map_name, uint32_t id)
{
	FILE *map = open_stream(thread_fd, map_name);
	bool found = false;
	char line[64], *at;

	while (map && !found && fgets(line, sizeof(line), map)) {
		unsigned long first;

		strtoul(line, &at, 10); /* the first of its own IDs */
		first = strtoul(at, &at, 10);
		found = id >= first && id - first < strtoul(at, NULL, 10);
	}
	if (map)
		fclose(map);
	return found;
}

static int open_thread(pid_t tid)
{
	char path[32];
	int fd;

	if (!tid || !proc_is_ours())
		return -ESRCH;
	snprintf(path, sizeof(path), "/proc/%d", tid);
	fd = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	return fd < 0 ? -errno : fd;
}

static int close_thread(int thread_fd, int err)
{
	if (thread_fd >= 0)
		close(thread_fd);
	return err == -EMFILE || err == -ENFILE || err == -ENOMEM ? err : 0;
}

int caller_identify(pid_t tid, uid_t uid, struct caller *out)
{
	struct status status = { .euid = uid };
	int thread_fd = open_thread(tid);
	int err = thread_fd < 0 ? thread_fd : read_status(thread_fd, (gid_t)-1, &status);

	*out = (struct caller){ .uid = uid, .euid = status.euid, .pid = status.pid };
	if (status.capabilities && shares_user_namespace(thread_fd))
		out->capabilities = status.capabilities;
	return close_thread(thread_fd, err);
}

int caller_standing(pid_t tid, gid_t gid, const struct stat *file, struct standing *out)
{
	struct status status = { 0 };
	int thread_fd = open_thread(tid);
	int err = thread_fd < 0 ? thread_fd : read_status(thread_fd, file->st_gid, &status);

	*out = (struct standing){ .known = !err,
				  .in_group = status.in_group || gid == file->st_gid };
	if (status.capabilities && shares_user_namespace(thread_fd)) {
		out->over_all = out->over_owner = out->over_file = status.capabilities;
	} else if (status.capabilities && maps_id(thread_fd, "uid_map", file->st_uid)) {
		out->over_owner = status.capabilities;
		if (maps_id(thread_fd, "gid_map", file->st_gid))
			out->over_file = status.capabilities;
	}
	return close_thread(thread_fd, err);
}

bool caller_owns_volume(const struct caller *caller)
{
	return caller_has(caller, CAP_SYS_ADMIN) || (caller->uid && caller->uid == geteuid());
}
