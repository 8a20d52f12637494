/* How a host thread rings, reaps and waits: it polls briefly, and then sleeps. */
#include <sched.h>
#include <sys/eventfd.h>

#include "common/backoff.h"
#include "gpu/error.h"
#include "gpu/host/call.h"

#define LOST_AFTER                                                                                 \
	(GNV_LOST_LAPS * GNV_MAX_DEPTH) /* later completions, however busy the queues are */

/* How far a queue's own count has risen since any thread last asked. */
static uint32_t claim_rise(const uint32_t *count, _Atomic uint32_t *claimed)
{
	uint32_t before = *claimed, now = gnv_load_relaxed(count);

	return now != before && atomic_compare_exchange_strong(claimed, &before, now) ? now - before
										      : 0;
}

void host_publish(struct host_call *call)
{
	struct channel *channel = call->channel;

	for (uint32_t i = 0; i < channel->nqueues; i++) {
		struct gnv_queue *q = &channel->queues[i];

		gnv_sq_publish(q);
		host_count(call, q, GNV_DOORBELLS,
			   claim_rise(&q->nsq_doorbells, &channel->handles[i].ndoorbells));
	}
	/* If another thread holds a lock and rings for us, it comes here afterwards too. One
	 * watcher has all of the session's queues, so any queue's flag will do. */
	if (channel->handles->signals && signals_watcher_asleep(channel->handles->signals))
		eventfd_write(channel->session->wake_fd, 1);
}

void host_reap(struct host_call *call)
{
	struct channel *channel = call->channel;

	for (uint32_t i = 0; i < channel->nqueues; i++) {
		struct gnv_queue *q = &channel->queues[i];

		host_count(call, q, GNV_POLLS, 1);
		if (gnv_cq_has_entries(q) && gnv_cq_lock(q))
			gnv_cq_reap(GNV_SOLO, q);
		else
			host_count(call, q, GNV_IDLE_POLLS, 1);
		host_count(call, q, GNV_COMPLETIONS,
			   claim_rise(&q->head, &channel->handles[i].ncompletions));
	}
}

/* A software controller has one queue for host threads, and tells of its postings. */
static void sleep_for_commands(struct host_call *call, uint64_t until_ns)
{
	struct signals *signals = call->channel->handles->signals;
	struct gnv_queue *q = call->channel->queues;
	uint32_t seen = gnv_load_acquire(&signals->npostings), cid_bits = 0;

	/* What was posted before `seen` is still in the CQ, or else already in the table. */
	if (gnv_cq_has_entries(q)) {
		sched_yield();
		return;
	}
	for (unsigned i = 0; i < call->ncommands; i++) {
		if (gnv_slot_status(q, call->commands[i].slot))
			return;
		cid_bits |= signals_cid_bit(call->commands[i].slot);
	}
	signals_sleep(signals, seen, cid_bits, until_ns);
}

static int check_hope(struct host_call *call, struct host_wait *wait)
{
	struct channel *channel = call->channel;
	uint32_t heads = 0;
	int err;

	for (uint32_t i = 0; i < channel->nqueues; i++) {
		heads += gnv_load_relaxed(&channel->queues[i].head);
		if (gnv_load_relaxed(&channel->queues[i].failed))
			return fail(-EIO, "the controller completed a command that was never sent");
	}
	if (wait->watchdog.checked_ns && call->ncommands)
		wait->novertaken = (uint32_t)MIN((uint64_t)wait->novertaken + (heads - wait->heads),
						 LOST_AFTER);
	err = watchdog_check(&wait->watchdog, channel,
			     heads != wait->heads && wait->novertaken < LOST_AFTER,
			     call->job.timeout_ms);
	wait->heads = heads;
	/* A CQ doorbell wakes nobody, so a watcher may have gone to sleep on a full CQ. */
	if (!err)
		host_publish(call);
	return err;
}

int host_wait(struct host_call *call, struct host_wait *wait)
{
	bool is_woken = call->ncommands && !call->channel->session->hello.is_ssd;
	uint64_t time_ns = now_ns(), waited_ns;

	if (!wait->since_ns)
		wait->since_ns = wait->checked_ns = time_ns;
	if (time_ns - wait->checked_ns >= WATCHDOG_CHECK_NS) {
		wait->checked_ns = time_ns;
		return check_hope(call, wait);
	}
	waited_ns = time_ns - wait->since_ns;
	if (waited_ns < POLL_BEFORE_SLEEP_NS && call->channel->nusers == 1)
		sched_yield();
	else if (is_woken)
		sleep_for_commands(call, time_ns + WATCHDOG_CHECK_NS);
	else /* for a slot, or for an SSD, which has no way to wake us */
		backoff_nap(waited_ns);
	return 0;
}
