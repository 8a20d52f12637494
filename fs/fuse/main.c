/* mount.gpunvme: the life of the daemon, from the command line to the last commit. */
#include <errno.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/mount_table.h"
#include "common/util.h"
#include "driver/nvme/ssd.h"
#include "fs/core/volume/key.h"
#include "fs/fuse/background.h"
#include "fs/fuse/log.h"
#include "fs/fuse/mount.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/remount.h"
#include "fs/fuse/workers.h"
#include "gpunvme.h"

#define OOM_SCORE (-900) /* -1000 would leave the kernel no victim if we were the cause */

/* As mount(8) has them. */
enum {
	EXIT_USAGE = 1,
	EXIT_MOUNT_FAILED = 32,
};

struct daemon {
	struct options options;
	struct mount mount;
	struct fs_devices devices;
	struct fs_key *key; /* NULL unless the volume is encrypted */
	struct server server;
	int parent_fd; /* -1 in the foreground */
	int signal_fd;
	struct unmounters unmounters;
	int event_fd;    /* readable while a signal or an unmounter waits */
	int last_commit; /* its result */
};

/* Otherwise a device could become descriptor 2, and a message would be written into it. */
static void fill_standard_descriptors(void)
{
	int fd;

	do
		fd = open("/dev/null", O_RDWR);
	while (fd >= 0 && fd <= STDERR_FILENO);
	close_if_open(fd);
}

static void raise_limit(int resource)
{
	struct rlimit limit;

	if (!getrlimit(resource, &limit)) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(resource, &limit);
	}
}

/* Our death would cost every user of the mount its last changes. Without privilege, the score goes
 * no lower than where a privileged ancestor last put it. */
static void avoid_oom_killer(void)
{
	int fd = open("/proc/self/oom_score_adj", O_RDWR | O_CLOEXEC);
	char present[16] = "";

	if (fd < 0)
		return;
	if (read(fd, present, sizeof(present) - 1) > 0)
		for (long score = OOM_SCORE; score < strtol(present, NULL, 10); score += 100)
			if (dprintf(fd, "%ld", score) > 0)
				break;
	close(fd);
}

static void log_for_ssd(const char *line)
{
	log_line(LOG_WARNING, "%s", line);
}

/* Whoever unbinds or removes an SSD waits until we close it, so end the mount as a signal does. */
static void give_ssd_back(void)
{
	kill(getpid(), SIGTERM);
}

static void prepare_process(void)
{
	avoid_oom_killer();
	/* What one thread frees must serve the others, or each arena grows to the cache's size. */
	mallopt(M_ARENA_MAX, 1);
	/* Reclaim must not make us wait for writeback that only we can finish. Needs privilege. */
	prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0);
	/* Each client takes several descriptors, and VFIO charges its pinned pages to us. */
	raise_limit(RLIMIT_NOFILE);
	raise_limit(RLIMIT_MEMLOCK);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	ssd_set_hooks(&(struct ssd_hooks){ .log = log_for_ssd, .wanted_back = give_ssd_back });
}

/* Call it before any thread starts, so that they all leave these signals to the descriptor. */
static int catch_signals(struct daemon *daemon, struct diag *diag)
{
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGTERM);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGHUP);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	daemon->signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
	return daemon->signal_fd < 0 ? diag_set(diag, -errno, "cannot catch signals: %m") : 0;
}

static int watch_for_events(struct daemon *daemon, struct diag *diag)
{
	struct epoll_event readable = { .events = EPOLLIN };

	daemon->event_fd = epoll_create1(EPOLL_CLOEXEC);
	if (daemon->event_fd < 0 || unmounters_init(&daemon->unmounters) ||
	    epoll_ctl(daemon->event_fd, EPOLL_CTL_ADD, daemon->signal_fd, &readable) ||
	    epoll_ctl(daemon->event_fd, EPOLL_CTL_ADD, daemon->unmounters.epoll_fd, &readable))
		return diag_set(diag, -errno, "cannot wait for events: %m");
	return 0;
}

static void report_mounted(struct daemon *daemon)
{
	if (daemon->options.verbose)
		log_line(LOG_INFO, "%s is mounted on %s", daemon->mount.source, daemon->mount.path);
	if (chdir("/") < 0)
		log_line(LOG_WARNING, "cannot leave the working directory: %m");
	if (daemon->parent_fd >= 0) {
		log_to_syslog(daemon->mount.path);
		background_detach(daemon->parent_fd);
	}
	if (*daemon->mount.unheard.text && !daemon->options.read_only)
		log_line(LOG_NOTICE, "sync and syncfs will not commit (%s); use fsync",
			 daemon->mount.unheard.text);
	for (unsigned i = 0; i < daemon->devices.count; i++)
		if (daemon->devices.devs[i]->buffered)
			log_line(LOG_NOTICE,
				 "%s: no O_DIRECT here, so I/O goes through the page cache",
				 daemon->devices.devs[i]->name);
}

static void announce_closing(const struct fs_devices *devices)
{
	for (unsigned i = 0; i < devices->count; i++)
		block_announce_closing(devices->devs[i]);
}

/* Returns once the mount is gone (false), or a signal has come (true). */
static bool await_end(struct daemon *daemon, struct workers *workers)
{
	struct pollfd signals = { daemon->signal_fd, POLLIN, 0 };

	while (workers_supervise(workers, daemon->event_fd) && !mount_is_gone(&daemon->mount)) {
		int fd;

		if (poll(&signals, 1, 0) > 0)
			return true;
		/* It has taken away one of several mounts, or none. */
		fd = unmounters_take(&daemon->unmounters);
		if (fd >= 0)
			unmounters_answer(fd, fs_sync(daemon->server.fs));
	}
	return false;
}

/* Drops the kernel's pages and attributes of an inode. */
static void forget_cached(void *session, uint64_t ino)
{
	fuse_lowlevel_notify_inval_inode(session, ino, 0, 0);
}

/* Returns once the mount is gone. */
static int serve(struct daemon *daemon, struct diag *diag)
{
	struct workers *workers;
	bool signalled;
	int err = workers_start(daemon->mount.session, &workers, diag);

	if (err)
		return err;
	fs_set_invalidate(daemon->server.fs, forget_cached, daemon->mount.session);
	mount_raise_read_ahead(&daemon->mount, WORKERS_IO_BYTES);
	report_mounted(daemon);
	signalled = await_end(daemon, workers);
	announce_closing(&daemon->devices);
	if (signalled)
		mount_write_back(&daemon->mount);
	server_finish_errands(&daemon->server);
	/* Dropping a page waits for its READ, which takes a worker. */
	fs_set_invalidate(daemon->server.fs, NULL, NULL);
	workers_stop(workers);
	return 0;
}

static int mount_and_serve(struct daemon *daemon, struct diag *diag)
{
	struct fuse_lowlevel_ops ops = { 0 };
	int err;

	ops_add_connection(&ops);
	ops_add_names(&ops);
	ops_add_attributes(&ops);
	ops_add_files(&ops);
	ops_add_fallocate(&ops);
	ops_add_ioctl(&ops);
	err = mount_start(&daemon->mount, &daemon->options, &ops, &daemon->server, diag);
	if (err)
		return err;
	daemon->server.mount = &daemon->mount;
	daemon->server.session = daemon->mount.session;
	daemon->server.unmounters = &daemon->unmounters;
	/* Only now, so that a mount that fails has not migrated the volume. */
	err = fs_start(daemon->server.fs, diag) ?: serve(daemon, diag);
	mount_end(&daemon->mount);
	return err;
}

static int run_on_devices(struct daemon *daemon, struct diag *diag)
{
	struct options *options = &daemon->options;
	int err;

	/* A discard shows anyone who has the device which blocks are free. */
	options->no_discard |= daemon->key && !options->discard_given;
	err = server_open(&daemon->server, &daemon->devices, daemon->key, options, diag);
	if (err)
		return err;
	if (!options->fake)
		err = mount_and_serve(daemon, diag);
	daemon->last_commit = server_close(&daemon->server);
	daemon->server.fs = NULL;
	if (daemon->last_commit && !err)
		return diag_set(
			diag, daemon->last_commit,
			"the last commit failed (%s), so changes since the one before are lost",
			strerror(-daemon->last_commit));
	return err;
}

/* A key file may be a pipe that nobody writes to, so signals must be able to end the wait. Threads
 * that the devices have started take none. */
static int obtain_key(struct daemon *daemon, struct diag *diag)
{
	sigset_t none, old;
	int err;

	sigemptyset(&none);
	pthread_sigmask(SIG_SETMASK, &none, &old);
	err = key_obtain(&daemon->devices, daemon->options.key_file, "-o key_file=FILE",
			 &daemon->key, diag);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	return err;
}

/* Every later thread inherits this, and its memory is on the node where it first touches it. */
static void move_near(const struct fs_devices *devices)
{
	node_set nodes = 0;

	for (unsigned i = 0; i < devices->count; i++)
		nodes |= devices->devs[i]->nodes;
	nodes_place_thread(pthread_self(), nodes);
}

static int run(struct daemon *daemon, struct diag *diag)
{
	struct options *options = &daemon->options;
	int err = mount_prepare(&daemon->mount, options, diag);

	if (err)
		return err;
	options->read_only |= options->fake;
	if (!options->foreground && !options->fake) {
		daemon->parent_fd = background_fork(diag);
		if (daemon->parent_fd < 0)
			return daemon->parent_fd;
	}
	prepare_process();
	err = catch_signals(daemon, diag) ?: watch_for_events(daemon, diag);
	if (!err)
		err = fs_devices_find(options->devices, options->ndevices,
				      options->read_only ? 0 : BLOCK_OPEN_WRITE, &daemon->devices,
				      diag);
	if (err)
		return err;
	move_near(&daemon->devices);
	/* After the fork, which would not pass on the locks of its memory. */
	err = obtain_key(daemon, diag) ?: run_on_devices(daemon, diag);
	key_free(daemon->key);
	fs_devices_close_unheld(&daemon->devices);
	/* Only now may an umount return, since its caller may copy or unplug the devices. */
	unmounters_finish(&daemon->unmounters, daemon->last_commit);
	mount_free(&daemon->mount);
	/* Last, since a client may idle for days, or be waiting for the connection to end. */
	fs_devices_close(&daemon->devices);
	return err;
}

static int mount_or_remount(struct daemon *daemon, struct diag *diag)
{
	const struct options *options = &daemon->options;
	int err = options->namespace ? mount_namespace_enter(options->namespace, diag) : 0;

	return err ?: options->remount ? remount(options, diag) : run(daemon, diag);
}

int main(int argc, char **argv)
{
	static struct daemon daemon = { .parent_fd = -1 };
	struct diag diag;

	fill_standard_descriptors();
	if (options_parse(argc, argv, &daemon.options, &diag) < 0) {
		log_line(LOG_ERR, "%s", diag.text);
		return EXIT_USAGE;
	}
	if (daemon.options.help || daemon.options.version) {
		fputs(daemon.options.help ? options_help : "mount.gpunvme " GNV_VERSION_STRING "\n",
		      stdout);
		return 0;
	}
	if (mount_or_remount(&daemon, &diag) < 0) {
		log_line(LOG_ERR, "%s", diag.text);
		return EXIT_MOUNT_FAILED;
	}
	return 0;
}
