/* Polls the mailboxes of small stream calls. A host function would stall its stream for an
 * interrupt and a thread's wake-up, which is long beside one read. Like a host function, this
 * thread never calls CUDA, or takes a lock that is held while CUDA is called. */
#include "gpu/stream/poller.h"

#include <sys/prctl.h>

#include "common/backoff.h"
#include "common/thread.h"
#include "gpu/error.h"
#include "gpu/stream/job.h"

#define NAP_NS (50 * NS_PER_US)       /* while the streams are busy with other work */
#define PATIENCE_NS (100 * NS_PER_MS) /* before a kernel that has not left may be dead */

static struct poller {
	pthread_mutex_t lock; /* guards the rest */
	pthread_cond_t watched;
	pthread_cond_t served;
	TAILQ_HEAD(, stream_job) jobs; /* the oldest, and so the likeliest to ask, first */
	struct stream_job *serving;
	bool started;
} poller;

/* In the child of a fork too, where the thread and the jobs are the parent's. */
static void reset(void)
{
	poller = (struct poller){ PTHREAD_MUTEX_INITIALIZER,
				  PTHREAD_COND_INITIALIZER,
				  PTHREAD_COND_INITIALIZER,
				  TAILQ_HEAD_INITIALIZER(poller.jobs),
				  NULL,
				  false };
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
	job->polled = false;
}

/* Needs the lock. Does one step, if any has been asked for. */
static bool serve(void)
{
	struct transfer_mailbox *mailbox = NULL;
	struct stream_job *job;
	uint32_t step = 0;

	TAILQ_FOREACH(job, &poller.jobs, poller_link) {
		mailbox = mailbox_of(job);
		step = gnv_load_acquire(&mailbox->asked); /* pairs with transfer_ask() */
		if (step != mailbox->answered)
			break;
	}
	if (!job)
		return false;
	if (step == TRANSFER_END)
		unlist(job);
	poller.serving = job;
	pthread_mutex_unlock(&poller.lock);
	(step == TRANSFER_END ? stream_job_end : stream_job_begin)(job);
	gnv_store_release(&mailbox->answered, step);
	pthread_mutex_lock(&poller.lock);
	poller.serving = NULL;
	pthread_cond_broadcast(&poller.served);
	return true;
}

static void *run(void *unused)
{
	prctl(PR_SET_TIMERSLACK, NS_PER_US);
	for (uint64_t since_ns = 0;;) {
		bool busy;

		pthread_mutex_lock(&poller.lock);
		busy = serve();
		for (; TAILQ_EMPTY(&poller.jobs); busy = true)
			pthread_cond_wait(&poller.watched, &poller.lock);
		pthread_mutex_unlock(&poller.lock);
		if (busy)
			since_ns = now_ns();
		else if (backoff_may_poll(since_ns))
			backoff_yield();
		else
			sleep_ns(NAP_NS);
	}
	return unused;
}

int stream_poller_watch(struct stream_job *job)
{
	int err = 0;

	pthread_mutex_lock(&poller.lock);
	if (!poller.started)
		err = thread_start_detached("gnv-stream-poll", run, NULL);
	job->polled = poller.started = !err;
	if (!err)
		TAILQ_INSERT_TAIL(&poller.jobs, job, poller_link);
	pthread_cond_signal(&poller.watched);
	pthread_mutex_unlock(&poller.lock);
	return err ? fail_errno(err, "cannot start a thread") : 0;
}

void stream_poller_forget(struct stream_job *job)
{
	pthread_mutex_lock(&poller.lock);
	while (poller.serving == job)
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
