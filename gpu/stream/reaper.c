/* Frees stream-ordered transfers, which takes CUDA calls that their own steps may not make. */
#include "gpu/stream/reaper.h"

#include <sched.h>
#include <stdlib.h>

#include "common/thread.h"
#include "gpu/error.h"
#include "gpu/exit_hook.h"
#include "gpu/stream/job.h"

#define CHECK_NS NS_PER_S /* between looks for contexts that have failed */

LIST_HEAD(jobs, stream_job);

static struct {
	pthread_mutex_t work_lock; /* held across CUDA calls, and to free a job */
	pthread_mutex_t lock;      /* guards the rest; never held across a CUDA call */
	pthread_cond_t changed;
	struct jobs running;
	struct jobs done;
	atomic_uint nunfreed; /* of those that are done */
	bool started;
	bool exiting;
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

void stream_reaper_catch_up(void)
{
	struct stream_job *job;

	if (!reaper.nunfreed)
		return;
	pthread_mutex_lock(&reaper.work_lock);
	while ((job = take_done())) {
		stream_job_release(job);
		if (job->state != STREAM_JOB_LOST) /* CUDA may yet call a lost job's step */
			free(job);
		reaper.nunfreed--;
	}
	pthread_mutex_unlock(&reaper.work_lock);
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
	struct timespec due = timespec_from_ns(due_ns);

	pthread_mutex_lock(&reaper.lock);
	while (reaper.exiting || (LIST_EMPTY(&reaper.done) && LIST_EMPTY(&reaper.running)))
		pthread_cond_wait(&reaper.changed, &reaper.lock);
	if (LIST_EMPTY(&reaper.done))
		pthread_cond_clockwait(&reaper.changed, &reaper.lock, CLOCK_MONOTONIC, &due);
	pthread_mutex_unlock(&reaper.lock);
	return now_ns() >= due_ns;
}

static void *run(void *unused)
{
	for (uint64_t due_ns = now_ns() + CHECK_NS;; stream_reaper_catch_up()) {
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

void stream_reaper_adopt(struct stream_job *job, bool whole)
{
	while (!whole && !stream_job_claim(job, STREAM_JOB_LOST)) /* a step is in progress */
		sched_yield();
	pthread_mutex_lock(&reaper.lock);
	job->enqueued = true;
	job->ended |= !whole;
	file_job(job);
	pthread_mutex_unlock(&reaper.lock);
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
