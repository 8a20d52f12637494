/* gpunvme umount, which is also umount(8)'s helper: unmounts, and waits for the last commit. */
#include <errno.h>
#include <sched.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/mount_table.h"
#include "common/util.h"
#include "driver/proto/commit_ioctl.h"
#include "tools/commands.h"

struct unmount {
	const char *name;
	const char *namespace; /* or NULL */
	bool lazy, force, read_only, no_table, verbose;
	struct mount_entry entry;

	int asked; /* the ioctl's result */
	struct commit_request commit;
	int daemon_fd; /* -1 if the daemon did not connect */
};

/* Returns -1 to go on, or else the exit status. */
static int parse(int argc, char **argv, struct unmount *unmount)
{
	static const struct option names[] = {
		{ "lazy", no_argument, NULL, 'l' },
		{ "force", no_argument, NULL, 'f' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	int option;

	while ((option = command_next_option(argc, argv, ":lfrnvt:N:h", names))) {
		if (option < 0)
			return EXIT_USAGE;
		if (option == 'h')
			return command_help("umount");
		unmount->lazy |= option == 'l';
		unmount->force |= option == 'f';
		unmount->read_only |= option == 'r';
		unmount->no_table |= option == 'n';
		unmount->verbose |= option == 'v';
		if (option == 'N')
			unmount->namespace = optarg;
	}
	if (optind != argc - 1)
		return command_fail(EXIT_USAGE,
				    "umount: name one mount point; see `gpunvme umount --help`");
	unmount->name = argv[optind];
	return -1;
}

/* Anyone can connect to an abstract socket. */
static int accept_from(int listener, uid_t owner)
{
	int fd;

	while ((fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
		struct ucred peer;
		socklen_t len = sizeof(peer);

		if (!getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &len) && peer.uid == owner)
			break;
		close(fd);
	}
	return fd;
}

/* The daemon commits even if it can't connect, as from another network namespace. */
static void ask_for_commit(struct unmount *unmount)
{
	int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	struct sockaddr_un address;

	unmount->commit.purpose = COMMIT_UNMOUNT;
	unmount->commit.socket_id = now_ns() << 22 ^ (uint64_t)getpid();
	address = commit_address(unmount->commit.socket_id);
	if (listener >= 0 && !bind(listener, (struct sockaddr *)&address, sizeof(address)))
		listen(listener, SOMAXCONN);
	unmount->asked = mount_table_ioctl(&unmount->entry, COMMIT_IOCTL, &unmount->commit);
	unmount->daemon_fd = accept_from(listener, unmount->entry.uid);
	close_if_open(listener);
}

/* -l and -f are the ways to be rid of a daemon that does not answer, so they ask it nothing. */
static int prepare(struct unmount *unmount, struct diag *diag)
{
	int err = mount_table_find(unmount->name, &unmount->entry, diag);

	if (!err && !unmount->lazy && !unmount->force)
		ask_for_commit(unmount);
	return err;
}

static int prepare_in_namespace(struct unmount *unmount, struct diag *diag)
{
	int own = mount_namespace_open();
	int err = mount_namespace_enter(unmount->namespace, diag) ?: prepare(unmount, diag);

	if (!err && setns(own, CLONE_NEWNS))
		err = diag_set(diag, -errno, "cannot return from the mount namespace: %m");
	close_if_open(own);
	return err;
}

/* umount(8) knows who may unmount what, and says why not. Returns whether it succeeded. */
static bool run_umount(const struct unmount *unmount)
{
	const char *const words[] = {
		"umount",
		"-i", /* or it would run us again */
		unmount->lazy ? "-l" : NULL,
		unmount->force ? "-f" : NULL,
		unmount->read_only ? "-r" : NULL,
		unmount->no_table ? "-n" : NULL,
		unmount->verbose ? "-v" : NULL,
		unmount->namespace ? "-N" : NULL,
		unmount->namespace,
		unmount->entry.path,
	};
	char *argv[ARRAY_SIZE(words) + 1] = { 0 };
	int err, status = -1;
	pid_t child;

	for (size_t i = 0, count = 0; i < ARRAY_SIZE(words); i++)
		if (words[i])
			argv[count++] = (char *)words[i];
	signal(SIGCHLD, SIG_DFL);
	err = posix_spawn(&child, "/bin/umount", NULL, NULL, argv, environ);
	if (err)
		command_fail(EXIT_FAILURE, "cannot run /bin/umount: %s", strerror(err));
	else
		TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
	return status == 0;
}

static int await_last_commit(const struct unmount *unmount)
{
	const char *name = unmount->name;
	int32_t result = unmount->commit.result;

	if (unmount->asked == -ENOTCONN || unmount->asked == -ECONNABORTED)
		return command_fail(0, "%s: its daemon had died; the volume holds its last commit",
				    name);
	if (unmount->asked)
		return command_fail(0, "%s: unmounted, but its daemon may still be committing (%s)",
				    name, strerror(-unmount->asked));
	if (unmount->daemon_fd >= 0 &&
	    (shutdown(unmount->daemon_fd, SHUT_WR) ||
	     TEMP_FAILURE_RETRY(recv(unmount->daemon_fd, &result, sizeof(result), 0)) <= 0))
		return command_fail(EXIT_FAILURE,
				    "%s: unmounted, but its daemon died before it had finished",
				    name);
	if (result)
		return command_fail(EXIT_FAILURE,
				    "%s: unmounted, but the last commit failed (%s), so changes "
				    "since the one before are lost; see the daemon's log",
				    name, strerror(-result));
	return 0;
}

int command_umount(int argc, char **argv)
{
	struct unmount unmount = { .daemon_fd = -1 };
	int status = parse(argc, argv, &unmount);
	struct diag diag;

	if (status >= 0)
		return status;
	if (unmount.namespace ? prepare_in_namespace(&unmount, &diag) : prepare(&unmount, &diag))
		return command_fail(EXIT_FAILURE, "%s", diag.text);
	status = run_umount(&unmount) ? await_last_commit(&unmount) : EXIT_FAILURE;
	close_if_open(unmount.daemon_fd);
	return status;
}
