/* Chooses a file's path, and keeps the sessions that are open. */
#include "gpu/session/session.h"

#include <errno.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include "common/crypto/cipher.h"
#include "common/thread.h"
#include "gpu/cuda/gpu.h"
#include "gpu/error.h"
#include "gpu/exit_hook.h"
#include "gpu/session/host_channel.h"
#include "gpu/session/local.h"
#include "gpu/session/probe.h"
#include "gpu/session/remote.h"

/* An idle session keeps an SSD's queues and its lock for less than a new daemon waits for those. */
#define LINGER_NS NS_PER_S
#define LINGER_CHECK_NS (20 * NS_PER_MS)

static pthread_once_t fork_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t sessions_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, session) sessions;
static unsigned generation;
static bool has_closer; /* the list's lock */
static _Atomic dev_t known_devices[61];

/* Held while the closer destroys a session, so that exit can wait for its use of CUDA. */
static pthread_mutex_t closing_lock = PTHREAD_MUTEX_INITIALIZER;
static bool exiting;

static void before_fork(void)
{
	pthread_mutex_lock(&sessions_lock);
}

static void in_parent(void)
{
	pthread_mutex_unlock(&sessions_lock);
}

/* The child has no controller thread and none of the shared memory. It must not hold the
 * parent's connections or an SSD's lock open either. */
static void in_child(void)
{
	struct session *session;

	LIST_FOREACH(session, &sessions, link)
		session->ops->abandon(session);
	LIST_INIT(&sessions);
	generation++;
	has_closer = false;
	closing_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	pthread_mutex_unlock(&sessions_lock);
}

static void watch_forks(void)
{
	pthread_atfork(before_fork, in_parent, in_child);
}

unsigned session_generation(void)
{
	return generation;
}

void session_init(struct session *session, const struct session_ops *ops,
		  const struct settings *settings)
{
	session->ops = ops;
	session->settings = *settings;
	session->generation = generation;
	session->timeout_ms = settings->timeout_ms;
	pthread_mutex_init(&session->misses_lock, NULL);
	pthread_mutex_init(&session->caches_lock, NULL);
	pthread_mutex_init(&session->lock, NULL);
	pthread_mutex_init(&session->gpu_lock, NULL);
	pthread_cond_init(&session->host_idle, NULL);
}

static void destroy(struct session *session)
{
	gpu_destroy_all(session);
	host_channels_destroy(session);
	session->ops->close(session);
}

/* Also closes the idle sessions of volumes that have been unmounted. */
static struct session *find(const char *socket, const struct settings *settings)
{
	struct session *session, *next, *found = NULL;

	for (session = LIST_FIRST(&sessions); session; session = next) {
		next = LIST_NEXT(session, link);
		if (!session->nrefs && !session->ops->is_alive(session)) {
			LIST_REMOVE(session, link);
			destroy(session);
		} else if (!strcmp(session->socket, socket) &&
			   session->settings.best_path == settings->best_path &&
			   session->settings.nbuffers == settings->nbuffers) {
			found = session;
		}
	}
	return found;
}

/* Takes the SSDs' queues only by a way that has just delivered known bytes. */
static int prove_route(struct session *session)
{
	int err = session->hello.sends_keys ? cipher_init(error_diag()) : 0;

	if (err)
		return err;
	session->path = PATH_DIRECT;
	if (session->settings.best_path != PATH_DIRECT) {
		diag_format(&session->reason, "GPUNVME_PATH asks for relay");
	} else if (remote_map_doorbells(session) || probe_host(session)) {
		session->reason = *error_diag();
	} else {
		diag_format(&session->reason, "there is no better path");
		return 0;
	}
	host_channels_destroy(session);
	remote_unmap_doorbells(session);
	session->path = PATH_RELAY;
	return probe_host(session);
}

static int find_or_open(const struct source *source, const char *socket,
			const struct settings *settings, struct session **out)
{
	int err;

	*out = find(socket, settings);
	if (*out)
		return 0;
	err = *socket ? remote_open(source, socket, settings, out) : local_open(settings, out);
	if (err)
		return err;
	err = (*out)->hello.is_ssd ? prove_route(*out) : 0;
	if (err) {
		struct diag why = *error_diag();

		destroy(*out);
		return fail(err, "%s", why.text);
	}
	LIST_INSERT_HEAD(&sessions, *out, link);
	return 0;
}

/* Other FUSE servers have many ways to refuse an unknown ioctl, so this lists the errors that are
 * no refusal. */
static int judge_failure(int err)
{
	switch (-err) {
	case EPERM:
	case EACCES:
		return fail(err,
			    "cannot ask whether the file is on a gpunvme volume (%s); let this "
			    "process use ioctl(2) on it",
			    strerror(-err));
	case ENOTCONN:
	case ECONNABORTED:
		return fail(err, "the volume's daemon has gone; mount the volume again");
	case EAGAIN:
	case EMFILE:
	case ENFILE:
	case ENOMEM:
		return fail_errno(err, "cannot reach the volume's daemon");
	case EPROTONOSUPPORT:
		return err;
	default:
		return -ENOTTY;
	}
}

bool session_knows_device(dev_t dev)
{
	return dev && known_devices[dev % ARRAY_SIZE(known_devices)] == dev;
}

/* Returns -ENOTTY if the file is not on a volume, and another error if it may be on one whose
 * daemon is of no use to us. On a volume, fstatfs() is a request to the daemon too. */
static int find_daemon(struct source *source, struct attach_reply *attach)
{
	_Atomic dev_t *known = &known_devices[source->dev % ARRAY_SIZE(known_devices)];
	struct statfs fs;
	int err;

	if (!session_knows_device(source->dev) || remote_attach(source, attach)) {
		if (session_knows_device(source->dev))
			*known = 0;
		err = source_statfs(source, &fs);
		if (!err && fs.f_type != FUSE_SUPER_MAGIC)
			return -ENOTTY;
		err = err ?: remote_attach(source, attach);
		if (err)
			return judge_failure(err);
		*known = source->dev;
	}
	source->token = attach->token;
	source->writers_index = attach->writers_index % PROTO_WRITERS;
	return 0;
}

/* Steps down from the best path allowed, and keeps the reason for the last step. `socket` is empty
 * if there is no daemon to try. */
static int step_down(struct source *source, const char *socket, struct settings settings,
		     struct session **out, struct diag *reason)
{
	if (*socket && settings.best_path < PATH_PROXY) {
		if (!find_or_open(source, socket, &settings, out)) {
			*reason = (*out)->reason;
			return 0;
		}
		*reason = *error_diag();
		settings.best_path = PATH_PROXY;
	}
	if (*socket && settings.best_path == PATH_PROXY) {
		if (!find_or_open(source, socket, &settings, out))
			return 0;
		*reason = *error_diag();
	}
	return find_or_open(source, "", &settings, out);
}

int session_acquire(struct source *source, const struct settings *settings, struct session **out,
		    struct diag *reason)
{
	struct settings allowed = *settings;
	struct attach_reply attach;
	int err = find_daemon(source, &attach);

	diag_format(reason, "GPUNVME_PATH asks for %s", path_name(allowed.best_path));
	if (err == -ENOTTY) {
		diag_format(reason, "the file is not on a gpunvme volume; copy it to one for "
				    "checksums, snapshots and the faster paths");
		allowed.best_path = PATH_LOCAL;
	} else if (err && allowed.best_path != PATH_LOCAL) {
		*reason = *error_diag();
	}
	pthread_once(&fork_once, watch_forks);
	pthread_mutex_lock(&sessions_lock);
	err = step_down(source, err ? "" : attach.socket, allowed, out, reason);
	if (!err) {
		(*out)->nrefs++;
		(*out)->dev = *(*out)->socket ? source->dev : 0;
		(*out)->timeout_ms = settings->timeout_ms;
	}
	pthread_mutex_unlock(&sessions_lock);
	if (err || source->is_folder)
		return err;
	if ((*out)->hello.no_uring)
		diag_format(reason, "%s; also, io_uring is forbidden, so threads do the I/O",
			    reason->text);
	if ((*out)->path == PATH_LOCAL ? !local_go_direct(source) : (*out)->hello.buffered)
		diag_format(reason, "%s; also, without O_DIRECT, reads go through the page cache",
			    reason->text);
	return 0;
}

bool session_finds_stopped(dev_t dev, uint32_t timeout_ms)
{
	struct session *session;
	int err;

	pthread_mutex_lock(&sessions_lock);
	LIST_FOREACH(session, &sessions, link)
		if (session->dev == dev)
			break;
	if (session)
		session->nrefs++;
	pthread_mutex_unlock(&sessions_lock);
	if (!session)
		return false;
	session->timeout_ms = timeout_ms;
	err = session->ops->ping(session);
	session_release(session);
	return err == -ETIMEDOUT;
}

void session_hold(struct session *session)
{
	pthread_mutex_lock(&sessions_lock);
	session->nrefs++;
	pthread_mutex_unlock(&sessions_lock);
}

/* Needs the list's lock. Sets *more if one is left to wait for. */
static struct session *find_expired(bool *more)
{
	struct session *session;

	*more = false;
	LIST_FOREACH(session, &sessions, link) {
		if (session->nrefs || !session->hello.is_ssd)
			continue;
		*more = true;
		if (now_ns() - session->idle_since_ns > LINGER_NS ||
		    !session->ops->is_alive(session))
			break;
	}
	return session;
}

/* Not with the list's lock, since freeing device memory waits for kernels. Exit must not wait for a
 * daemon that is stopped. */
static void close_idle(struct session *session)
{
	while (session->ops->ping(session) == -ETIMEDOUT)
		continue;
	pthread_mutex_lock(&closing_lock);
	if (!exiting)
		destroy(session);
	pthread_mutex_unlock(&closing_lock);
}

static void *run_closer(void *unused)
{
	for (bool more = true; more;) {
		struct session *session;

		pthread_mutex_lock(&sessions_lock);
		session = find_expired(&more);
		if (session)
			LIST_REMOVE(session, link);
		has_closer = more;
		pthread_mutex_unlock(&sessions_lock);
		if (session)
			close_idle(session);
		else if (more)
			sleep_ns(LINGER_CHECK_NS);
	}
	return unused;
}

static void at_exit(void *unused)
{
	(void)unused;
	pthread_mutex_lock(&closing_lock);
	exiting = true;
	pthread_mutex_unlock(&closing_lock);
}

/* An idle session stays for the next open. It has no file open, so it keeps no mount busy. */
void session_release(struct session *session)
{
	bool closes = false;

	if (session->generation != generation)
		return;
	if (session->hello.is_ssd)
		exit_hook_arm(at_exit);
	pthread_mutex_lock(&sessions_lock);
	if (!--session->nrefs && session->hello.is_ssd) {
		session->idle_since_ns = now_ns();
		has_closer = has_closer || !thread_start_detached("gnv-linger", run_closer, NULL);
		closes = !has_closer;
	}
	if (closes)
		LIST_REMOVE(session, link);
	pthread_mutex_unlock(&sessions_lock);
	if (closes)
		destroy(session);
}

void session_count_polling(struct session *session, int delta)
{
	pthread_mutex_lock(&session->lock);
	session->npolling += (unsigned)delta;
	if (session->npolling == (delta > 0)) /* the first has come, or the last gone */
		session->ops->set_polling(session, delta > 0);
	pthread_mutex_unlock(&session->lock);
}
