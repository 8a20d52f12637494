/* Polls the mailboxes of small stream calls. A host function would stall its stream for an
 * interrupt and a thread's wake-up, which is long beside one read. Like a host function, these
 * threads never call CUDA, or take a lock that is held while CUDA is called.
 *
 * One thread leads: it polls, and does the steps. A step may wait long, for a commit or a stopped
 * daemon, while other streams' kernels spin. So a second thread stands by, and takes the lead. */
#include "gpu/stream/poller.h"

#include <limits.h>
#include <sys/prctl.h>

#include "common/backoff.h"
#include "common/thread.h"
#include "gpu/error.h"
#include "gpu/stream/job.h"

#define NAP_NS (50 * NS_PER_US)       /* while the streams are busy with other work */
#define HELD_UP_NS NS_PER_MS          /* a step that takes longer costs its thread the lead */
#define PATIENCE_NS (100 * NS_PER_MS) /* before a kernel that has not left may be dead */
#define MAX_THREADS 16U

static struct poller {
	pthread_mutex_t standby_lock; /* held by the thread that stands by; before `lock` */
	pthread_mutex_t lock;         /* guards the rest */
	pthread_cond_t has_job;
	pthread_cond_t has_several;
	pthread_cond_t served;
	TAILQ_HEAD(, stream_job) jobs; /* the oldest, and so the likeliest to ask, first */
	unsigned njobs;
	unsigned nthreads;
	unsigned nleaders;      /* so far; the last one leads */
	uint64_t step_since_ns; /* the leader's, or 0 while it polls */
} poller;

/* In the child of a fork too, where the threads and the jobs are the parent's. */
static void reset(void)
{
	poller = (struct poller){ .standby_lock = PTHREAD_MUTEX_INITIALIZER,
				  .lock = PTHREAD_MUTEX_INITIALIZER,
				  .has_job = PTHREAD_COND_INITIALIZER,
				  .has_several = PTHREAD_COND_INITIALIZER,
				  .served = PTHREAD_COND_INITIALIZER,
				  .jobs = TAILQ_HEAD_INITIALIZER(poller.jobs) };
}

__attribute__((constructor)) static void watch_forks(void)
{
	reset();
	pthread_atfork(NULL, NULL, reset);
}

static struct transfer_mailbox *mailbox_of(const struct stream_job *job)
{
	return stream_job_host(job, STREAM_MAILBOX);
}

/* Needs the lock. */
static void unlist(struct stream_job *job)
{
	if (job->polled)
		TAILQ_REMOVE(&poller.jobs, job, poller_link);
	poller.njobs -= job->polled;
	job->polled = false;
}

/* Needs the lock. Does one step, if any has been asked for. */
static bool serve(void)
{
	struct stream_job *job;
	uint32_t step = 0;

	TAILQ_FOREACH(job, &poller.jobs, poller_link) {
		if (job->in_step)
			continue;
		step = gnv_load_acquire(&mailbox_of(job)->asked); /* pairs with transfer_ask() */
		if (step != mailbox_of(job)->answered)
			break;
	}
	if (!job)
		return false;
	job->in_step = true;
	poller.step_since_ns = now_ns();
	pthread_mutex_unlock(&poller.lock);
	(step == TRANSFER_END ? stream_job_end : stream_job_begin)(job);
	gnv_store_release(&mailbox_of(job)->answered, step);
	pthread_mutex_lock(&poller.lock);
	job->in_step = false;
	if (step == TRANSFER_END)
		unlist(job);
	pthread_cond_broadcast(&poller.served);
	return true;
}

/* Returns this thread's number as the leader. */
static unsigned stand_by(void)
{
	unsigned number;

	pthread_mutex_lock(&poller.standby_lock);
	pthread_mutex_lock(&poller.lock);
	while (poller.nleaders) {
		if (poller.njobs < 2) {
			pthread_cond_wait(&poller.has_several, &poller.lock);
			continue;
		}
		if (poller.step_since_ns && now_ns() - poller.step_since_ns > HELD_UP_NS)
			break;
		pthread_mutex_unlock(&poller.lock);
		sleep_ns(HELD_UP_NS);
		pthread_mutex_lock(&poller.lock);
	}
	number = poller.nleaders = poller.nleaders % UINT_MAX + 1;
	poller.step_since_ns = 0;
	pthread_mutex_unlock(&poller.lock);
	pthread_mutex_unlock(&poller.standby_lock);
	return number;
}

/* Returns once another has taken the lead. */
static void lead(unsigned number)
{
	for (uint64_t since_ns = 0;;) {
		bool busy;

		pthread_mutex_lock(&poller.lock);
		busy = serve();
		if (poller.nleaders != number)
			break;
		poller.step_since_ns = 0;
		for (; !poller.njobs; busy = true)
			pthread_cond_wait(&poller.has_job, &poller.lock);
		pthread_mutex_unlock(&poller.lock);
		if (busy)
			since_ns = now_ns();
		else if (backoff_may_poll(since_ns))
			backoff_yield();
		else
			sleep_ns(NAP_NS);
	}
	pthread_mutex_unlock(&poller.lock);
}

static void *run(void *unused)
{
	prctl(PR_SET_TIMERSLACK, NS_PER_US);
	for (;;)
		lead(stand_by());
	return unused;
}

/* Threads start here, and not when they are needed: that takes the loader's lock, whose holder may
 * be waiting for a kernel. */
int stream_poller_watch(struct stream_job *job)
{
	int err = 0;

	pthread_mutex_lock(&poller.lock);
	if (poller.nthreads <= poller.njobs && poller.nthreads < MAX_THREADS) {
		err = thread_start_detached("gnv-stream-poll", run, NULL);
		poller.nthreads += !err;
	}
	job->polled = poller.nthreads;
	if (job->polled) {
		TAILQ_INSERT_TAIL(&poller.jobs, job, poller_link);
		pthread_cond_signal(poller.njobs++ ? &poller.has_several : &poller.has_job);
		err = 0;
	}
	pthread_mutex_unlock(&poller.lock);
	return err ? fail_errno(err, "cannot start a thread") : 0;
}

void stream_poller_forget(struct stream_job *job)
{
	pthread_mutex_lock(&poller.lock);
	while (job->in_step)
		pthread_cond_wait(&poller.served, &poller.lock);
	unlist(job);
	pthread_mutex_unlock(&poller.lock);
	if (!job->small || !job->launched || job->state == STREAM_JOB_LOST)
		return;
	/* The mailbox's next user would erase an answer that the kernel had yet to see. */
	for (uint64_t since_ns = now_ns();
	     gnv_load_acquire(&mailbox_of(job)->asked) != TRANSFER_LEFT; backoff(since_ns))
		if (now_ns() - since_ns > PATIENCE_NS && gpu_has_failed(job->route.channel->gpu))
			return;
}
