/* The annex's threads, and the socket pair by which descriptors enter and leave it. */
#include "gpu/annex.h"

#include <errno.h>
#include <semaphore.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/backoff.h"
#include "common/thread.h"
#include "common/util.h"
#include "driver/proto/proto.h"
#include "gpu/error.h"

struct job {
	int (*run)(void *arg);
	void *arg;
	int result;
	sem_t done;
	STAILQ_ENTRY(job) link;
};

static struct annex {
	pthread_mutex_t socket_lock; /* guards the start, and is held while a descriptor passes */
	int outer_sock;              /* in the process's table; -1 before the start */
	int inner_sock;

	sem_t queued;
	pthread_mutex_t lock; /* guards the rest */
	STAILQ_HEAD(, job) jobs;
	unsigned nidle;
} annex;

static unsigned generation;
static _Thread_local bool inside;

static void reset(void)
{
	annex = (struct annex){
		.socket_lock = PTHREAD_MUTEX_INITIALIZER,
		.outer_sock = -1,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.jobs = STAILQ_HEAD_INITIALIZER(annex.jobs),
	};
	sem_init(&annex.queued, 0, 0);
	generation++;
}

static void in_child(void)
{
	close_if_open(annex.outer_sock);
	reset();
}

__attribute__((constructor)) static void watch_forks(void)
{
	reset();
	pthread_atfork(NULL, NULL, in_child);
}

unsigned annex_generation(void)
{
	return generation;
}

bool annex_is_this_thread(void)
{
	return inside;
}

static void await(sem_t *sem)
{
	for (uint64_t since_ns = now_ns(); backoff_may_poll(since_ns); backoff_yield())
		if (!sem_trywait(sem))
			return;
	while (sem_wait(sem))
		continue;
}

static void *serve(void *unused);

/* Only a thread of the annex can start another, so the last idle one does that before its job. */
static struct job *take_job(void)
{
	struct job *job;

	await(&annex.queued);
	pthread_mutex_lock(&annex.lock);
	job = STAILQ_FIRST(&annex.jobs);
	STAILQ_REMOVE_HEAD(&annex.jobs, link);
	if (!--annex.nidle && !thread_start_detached("gnv-annex", serve, NULL))
		annex.nidle++;
	pthread_mutex_unlock(&annex.lock);
	return job;
}

static void *serve(void *unused)
{
	inside = true;
	for (;;) {
		struct job *job = take_job();

		job->result = job->run(job->arg);
		pthread_mutex_lock(&annex.lock);
		annex.nidle++;
		pthread_mutex_unlock(&annex.lock);
		sem_post(&job->done);
	}
	return unused;
}

/* Leaves the process's table, with the inner socket alone. That also fills the standard numbers,
 * or a file could take one, and a crash's message would be written into it. */
static int leave_table(void)
{
	int err = thread_keep_only(annex.inner_sock);

	for (int fd = 0; fd <= STDERR_FILENO && !err; fd++)
		dup2(annex.inner_sock, fd);
	return err;
}

static void *found(void *arg)
{
	struct job *start = arg;
	int err = start->result = leave_table();

	sem_post(&start->done);
	return err ? NULL : serve(NULL);
}

static int start_locked(void)
{
	struct job start;
	int socks[2], err;

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, socks))
		return -errno;
	annex.inner_sock = socks[1];
	annex.nidle = 1;
	sem_init(&start.done, 0, 0);
	err = thread_start_detached("gnv-annex", found, &start);
	if (!err) {
		await(&start.done);
		err = start.result;
	}
	close(socks[1]);
	if (err)
		close(socks[0]);
	else
		annex.outer_sock = socks[0];
	return err;
}

int annex_start(void)
{
	int err;

	pthread_mutex_lock(&annex.socket_lock);
	err = annex.outer_sock < 0 ? start_locked() : 0;
	pthread_mutex_unlock(&annex.socket_lock);
	if (err == -ENOSYS || err == -EPERM)
		return fail(err, "close_range(2) is refused; it needs Linux 5.9, and a seccomp "
				 "filter that allows it");
	return err ? fail_errno(err, "cannot start the thread that holds files") : 0;
}

int annex_call(int (*run)(void *arg), void *arg)
{
	struct job job = { .run = run, .arg = arg };
	int cancel_state;

	if (inside)
		return run(arg);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state); /* the job is on our stack */
	sem_init(&job.done, 0, 0);
	pthread_mutex_lock(&annex.lock);
	STAILQ_INSERT_TAIL(&annex.jobs, &job, link);
	pthread_mutex_unlock(&annex.lock);
	sem_post(&annex.queued);
	await(&job.done);
	pthread_setcancelstate(cancel_state, NULL);
	return job.result;
}

static void *run_job(void *arg)
{
	struct job *job = arg;

	job->result = job->run(job->arg);
	return NULL;
}

int annex_call_on_new_thread(int (*run)(void *arg), void *arg)
{
	struct job job = { .run = run, .arg = arg };
	int cancel_state, err;
	pthread_t thread;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	err = thread_start(&thread, "gnv-apart", run_job, &job) ?: -pthread_join(thread, NULL);
	pthread_setcancelstate(cancel_state, NULL);
	return err ?: job.result;
}

static int run_apart(void *arg)
{
	const struct job *job = arg;

	return thread_keep_only(annex.outer_sock) ?: job->run(job->arg);
}

int annex_call_apart(int (*run)(void *arg), void *arg)
{
	return annex_call_on_new_thread(run_apart, &(struct job){ .run = run, .arg = arg });
}

static int this_end(void)
{
	return inside ? annex.inner_sock : annex.outer_sock;
}

static int send_fd(void *fd)
{
	return proto_send(this_end(), "", 1, &(struct proto_fds){ { *(int *)fd }, 1 });
}

static int receive_fd(void *unused)
{
	struct proto_fds fds;
	char byte;

	(void)unused;
	return proto_receive(this_end(), &byte, 1, &fds) ?: fds.fd[0];
}

int annex_copy_in(int fd)
{
	pthread_mutex_lock(&annex.socket_lock);
	fd = send_fd(&fd) ?: annex_call(receive_fd, NULL);
	pthread_mutex_unlock(&annex.socket_lock);
	return fd;
}

int annex_copy_out(int fd)
{
	pthread_mutex_lock(&annex.socket_lock);
	fd = annex_call(send_fd, &fd) ?: receive_fd(NULL);
	pthread_mutex_unlock(&annex.socket_lock);
	return fd;
}

static int close_fd(void *fd)
{
	return close(*(int *)fd);
}

void annex_close(int fd)
{
	if (fd >= 0)
		annex_call(close_fd, &fd);
}
