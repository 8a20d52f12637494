/* Frees stream-ordered transfers, which takes CUDA calls that their own steps may not make. */
#include "gpu/stream/reaper.h"

#include <sched.h>
#include <stdlib.h>

#include "common/thread.h"
#include "gpu/error.h"
#include "gpu/exit_hook.h"
#include "gpu/stream/job.h"

#define CHECK_NS NS_PER_S /* between looks for contexts that have failed */
#define LINGER_NS (100 * NS_PER_MS)
#define MAX_LINGERING 8

LIST_HEAD(jobs, stream_job);

static struct {
	pthread_mutex_t work_lock; /* held across CUDA calls, and to free a job */
	pthread_mutex_t lock;      /* guards the rest; never held across a CUDA call */
	pthread_cond_t changed;
	struct jobs running;
	struct jobs done;
	atomic_uint nunfreed; /* of those that are done */
	bool started;
	atomic_bool exiting;
	/* work_lock. Starting and stopping a controller's polling are messages to the daemon, so it
	 * goes on for a moment after a job, in case another follows. */
	struct session *lingering[MAX_LINGERING];
	atomic_uint nlingering;
	uint64_t linger_until_ns;
} reaper = { .work_lock = PTHREAD_MUTEX_INITIALIZER,
	     .lock = PTHREAD_MUTEX_INITIALIZER,
	     .changed = PTHREAD_COND_INITIALIZER };

static struct stream_job *take_done(void)
{
	struct stream_job *job;

	pthread_mutex_lock(&reaper.lock);
	job = reaper.exiting ? NULL : LIST_FIRST(&reaper.done);
	if (job)
		LIST_REMOVE(job, link);
	pthread_mutex_unlock(&reaper.lock);
	return job;
}

static void linger(const struct stream_job *job)
{
	struct session *session = job->route.session;
	unsigned i = 0;

	if (job->route.channel->shape.rings_ssd)
		return;
	while (i < reaper.nlingering && reaper.lingering[i] != session)
		i++;
	if (i == reaper.nlingering && i < MAX_LINGERING) {
		session_hold(session);
		session_count_polling(session, 1);
		reaper.lingering[reaper.nlingering++] = session;
	}
	reaper.linger_until_ns = now_ns() + LINGER_NS;
}

static void stop_lingering(void)
{
	for (unsigned i = 0; i < reaper.nlingering; i++) {
		session_count_polling(reaper.lingering[i], -1);
		session_release(reaper.lingering[i]);
	}
	reaper.nlingering = 0;
}

static void free_done(bool may_linger)
{
	struct stream_job *job;

	pthread_mutex_lock(&reaper.work_lock);
	while ((job = take_done())) {
		if (may_linger)
			linger(job);
		stream_job_release(job);
		if (job->state != STREAM_JOB_LOST) /* CUDA may yet call a lost job's step */
			free(job);
		reaper.nunfreed--;
	}
	if (!reaper.exiting && (!may_linger || now_ns() >= reaper.linger_until_ns))
		stop_lingering();
	pthread_mutex_unlock(&reaper.work_lock);
}

void stream_reaper_catch_up(void)
{
	if (reaper.nunfreed || reaper.nlingering)
		free_done(false);
}

/* The running job after `job`, or with NULL the first. It lasts while work_lock is held. If `job`
 * has ended meanwhile there is none, and the rest wait for the next look. */
static struct stream_job *next_running(struct stream_job *job)
{
	pthread_mutex_lock(&reaper.lock);
	if (reaper.exiting || (job && job->ended))
		job = NULL;
	else
		job = job ? LIST_NEXT(job, link) : LIST_FIRST(&reaper.running);
	pthread_mutex_unlock(&reaper.lock);
	return job;
}

/* CUDA runs no host function once a context has failed. */
static void find_lost(void)
{
	pthread_mutex_lock(&reaper.work_lock);
	for (struct stream_job *job = next_running(NULL), *next; job; job = next) {
		next = next_running(job);
		if (gpu_has_failed(job->route.channel->gpu) &&
		    stream_job_claim(job, STREAM_JOB_LOST))
			stream_reaper_hand_over(job);
	}
	pthread_mutex_unlock(&reaper.work_lock);
}

/* Returns whether it is time to look for lost jobs. */
static bool wait_for_work(uint64_t due_ns)
{
	struct timespec due =
		timespec_from_ns(reaper.nlingering ? MIN(due_ns, now_ns() + LINGER_NS) : due_ns);

	pthread_mutex_lock(&reaper.lock);
	while (reaper.exiting ||
	       (LIST_EMPTY(&reaper.done) && LIST_EMPTY(&reaper.running) && !reaper.nlingering))
		pthread_cond_wait(&reaper.changed, &reaper.lock);
	if (LIST_EMPTY(&reaper.done))
		pthread_cond_clockwait(&reaper.changed, &reaper.lock, CLOCK_MONOTONIC, &due);
	pthread_mutex_unlock(&reaper.lock);
	return now_ns() >= due_ns;
}

static void *run(void *unused)
{
	for (uint64_t due_ns = now_ns() + CHECK_NS;; free_done(true)) {
		if (!wait_for_work(due_ns))
			continue;
		find_lost();
		due_ns = now_ns() + CHECK_NS;
	}
	return unused;
}

static void at_exit(void *unused)
{
	(void)unused;
	pthread_mutex_lock(&reaper.lock);
	reaper.exiting = true;
	pthread_mutex_unlock(&reaper.lock);
	pthread_mutex_lock(&reaper.work_lock);
	pthread_mutex_unlock(&reaper.work_lock);
}

/* The thread and the jobs are the parent's. */
static void in_child(void)
{
	reaper = (__typeof__(reaper)){ .work_lock = PTHREAD_MUTEX_INITIALIZER,
				       .lock = PTHREAD_MUTEX_INITIALIZER,
				       .changed = PTHREAD_COND_INITIALIZER };
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

int stream_reaper_start(void)
{
	static pthread_once_t fork_once = PTHREAD_ONCE_INIT;
	int err = 0;

	pthread_once(&fork_once, watch_forks);
	exit_hook_arm(at_exit);
	pthread_mutex_lock(&reaper.lock);
	if (!reaper.started)
		err = thread_start_detached("gnv-stream", run, NULL);
	reaper.started = !err;
	pthread_mutex_unlock(&reaper.lock);
	return err ? fail_errno(err, "cannot start a thread") : 0;
}

/* Needs the lock. */
static void file_job(struct stream_job *job)
{
	if (job->ended || LIST_EMPTY(&reaper.running))
		pthread_cond_signal(&reaper.changed);
	reaper.nunfreed += job->ended;
	LIST_INSERT_HEAD(job->ended ? &reaper.done : &reaper.running, job, link);
}

bool stream_reaper_adopt(struct stream_job *job, bool whole)
{
	pthread_mutex_lock(&reaper.lock);
	while (!whole && !job->ended && !stream_job_claim(job, STREAM_JOB_LOST)) {
		pthread_mutex_unlock(&reaper.lock);
		sched_yield(); /* a step is in progress */
		pthread_mutex_lock(&reaper.lock);
	}
	whole |= job->ended;
	job->enqueued = true;
	job->ended |= !whole;
	file_job(job);
	pthread_mutex_unlock(&reaper.lock);
	return whole;
}

void stream_reaper_hand_over(struct stream_job *job)
{
	pthread_mutex_lock(&reaper.lock);
	job->ended = true;
	if (job->enqueued) {
		LIST_REMOVE(job, link);
		file_job(job);
	}
	pthread_mutex_unlock(&reaper.lock);
}
