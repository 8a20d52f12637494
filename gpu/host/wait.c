/* How host threads ring, reap and wait.
 *
 * Of the threads that wait for a channel's commands, one is the lookout: it polls briefly, and then
 * naps, or sleeps until a software controller posts. The others each sleep on their own. Whoever
 * reaps a completion wakes its owner, and a lookout that leaves names the next. So a command wakes
 * one thread, however many there are. */
#include <sched.h>
#include <sys/eventfd.h>

#include "common/backoff.h"
#include "gpu/error.h"
#include "gpu/host/call.h"

/* Later completions, however busy the queues are. */
#define LOST_AFTER (GNV_LOST_LAPS * GNV_MAX_DEPTH)

#define DEEP_BLOCKS 1024U /* with so many in flight, the device outlasts a wake-up */

#define for_each_member(member, members)                                                           \
	for (uint64_t left_ = (members), member;                                                   \
	     left_ && ((member) = (uint64_t)__builtin_ctzll(left_), true); left_ &= left_ - 1)

static uint64_t all_members(const struct host_call *call)
{
	return UINT64_MAX >> (64 - call->channel->nqueues);
}

void host_publish(struct host_call *call, uint64_t members)
{
	struct channel *channel = call->channel;

	for_each_member(i, members)
		tally_add(&call->tally, i, GNV_DOORBELLS, gnv_sq_publish(&channel->queues[i]));
	/* If another thread holds a lock and rings for us, it comes here afterwards too. One
	 * watcher has all of the channel's queues, so any queue's flag will do. */
	if (channel->handles->signals && signals_watcher_asleep(channel->handles->signals))
		eventfd_write(channel->session->wake_fd, 1);
}

/* Needs the lock. */
static void set_owner(struct host_call *call, struct sleeper *owner)
{
	for (const struct host_command *command = call->commands;
	     command < call->commands + call->ncommands; command++)
		call->host->queues[command->piece.member].owners[command->slot] = owner;
}

/* Needs the lock. */
static void dismiss(struct host_channel *host, struct sleeper *sleeper, struct sleepers *due)
{
	set_owner(container_of(sleeper, struct host_call, sleeper), NULL);
	sleeper_unlist(&host->sleepers, sleeper, due);
	host->nsleepers--;
}

static void wake_all(struct host_channel *host)
{
	struct sleepers due = TAILQ_HEAD_INITIALIZER(due);

	pthread_mutex_lock(&host->lock);
	while (!TAILQ_EMPTY(&host->sleepers))
		dismiss(host, TAILQ_FIRST(&host->sleepers), &due);
	pthread_mutex_unlock(&host->lock);
	sleepers_wake(&due);
}

/* The entries that were just reaped say whose they were, unless the controller has come round to
 * them again. One lap shows in an entry's phase, and a second needs the head to have done one. */
static void wake_owners(struct host_channel *host, uint32_t member, uint32_t head, uint32_t count)
{
	const struct gnv_queue *q = &host->channel->queues[member];
	struct sleepers due = TAILQ_HEAD_INITIALIZER(due);
	uint32_t slots[GNV_REAP_BATCH];
	bool known = count <= GNV_REAP_BATCH;

	for (uint32_t i = 0; i < count && known; i++)
		known = gnv_cq_peek(q, head + i, &slots[i]);
	if (!known || gnv_load_acquire(&q->head) - head >= q->depth) {
		wake_all(host);
		return;
	}
	pthread_mutex_lock(&host->lock);
	for (uint32_t i = 0; i < count; i++) {
		struct sleeper *owner =
			host->queues[member]
				.owners[(slots[i] & GNV_CQE_CID_MASK) % HOST_QUEUE_DEPTH];

		if (owner)
			dismiss(host, owner, &due);
	}
	pthread_mutex_unlock(&host->lock);
	sleepers_wake(&due);
}

static bool reap(struct host_call *call, uint32_t member)
{
	struct gnv_queue *q = &call->channel->queues[member];
	uint32_t head, count;

	tally_add(&call->tally, member, GNV_POLLS, 1);
	if (!gnv_cq_has_entries(q) || !gnv_cq_lock(q)) {
		tally_add(&call->tally, member, GNV_IDLE_POLLS, 1);
		return false;
	}
	head = gnv_load_relaxed(&q->head);
	count = gnv_cq_reap(GNV_SOLO, q);
	tally_add(&call->tally, member, GNV_COMPLETIONS, count);
	gnv_fence(); /* the statuses before the look at the count; pairs with lie_down() */
	if (call->host->nsleepers)
		wake_owners(call->host, member, head, count);
	return true;
}

bool host_reap(struct host_call *call, uint64_t members)
{
	bool any = false;

	for_each_member(i, members)
		any |= reap(call, i);
	return any;
}

void host_fail_channel(struct host_call *call)
{
	call->channel->failed = true;
	wake_all(call->host);
	for (uint32_t i = 0; i < call->channel->nqueues; i++) {
		line_close(&call->host->queues[i].slots);
		line_close(&call->host->queues[i].buffers);
	}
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
			     call->terms->timeout_ms);
	wait->heads = heads;
	/* A CQ doorbell wakes nobody, so a watcher may have gone to sleep on a full CQ. */
	if (!err)
		host_publish(call, 0);
	return err;
}

/* The lookout notices a failure soon, and wakes the others. */
static uint64_t nap_ns(const struct host_call *call)
{
	return watchdog_nap_ns(call->terms->timeout_ms);
}

int host_wait_in_line(struct host_call *call, struct line *line, bool patient)
{
	struct host_wait wait = { .watchdog.nap_ns = nap_ns(call) };
	struct sleeper *sleeper = &call->sleeper;
	bool waits = line_join(line, sleeper);

	while (waits && !sleeper_sleep(sleeper, now_ns() + nap_ns(call))) {
		int err = patient ? check_hope(call, &wait) : -EAGAIN;

		if (err) {
			line_leave(line, sleeper);
			return err;
		}
	}
	return sleeper->served ? 0 : check_hope(call, &wait); /* the channel has failed */
}

static bool has_completion(const struct host_call *call)
{
	for (unsigned i = 0; i < call->ncommands; i++)
		if (gnv_slot_status(call->commands[i].queue, call->commands[i].slot))
			return true;
	return false;
}

/* Returns whether the thread is now to sleep. */
static bool lie_down(struct host_call *call)
{
	struct host_channel *host = call->host;
	bool sleeps;

	pthread_mutex_lock(&host->lock);
	host->nsleepers++;
	gnv_fence(); /* the count before the looks; pairs with reap() and with resign() */
	sleeps = host->has_lookout && !call->channel->failed && !has_completion(call);
	if (sleeps) {
		sleeper_list(&host->sleepers, &call->sleeper);
		set_owner(call, &call->sleeper);
	} else {
		host->nsleepers--;
	}
	pthread_mutex_unlock(&host->lock);
	return sleeps;
}

/* Returns whether the thread has been made the lookout. */
static bool sleep_alone(struct host_call *call, uint64_t until_ns)
{
	struct sleepers due = TAILQ_HEAD_INITIALIZER(due);
	struct sleeper *sleeper = &call->sleeper;

	if (!lie_down(call))
		return false;
	if (sleeper_sleep(sleeper, until_ns))
		return sleeper->served;
	pthread_mutex_lock(&call->host->lock);
	if (sleeper->listed)
		dismiss(call->host, sleeper, &due);
	pthread_mutex_unlock(&call->host->lock);
	if (TAILQ_EMPTY(&due))
		sleeper_sleep(sleeper, UINT64_MAX);
	return sleeper->served;
}

static bool take_post(struct host_channel *host)
{
	return !host->has_lookout && !atomic_exchange(&host->has_lookout, true);
}

/* The newest sleeper has the longest to wait, so the post changes hands least often. */
static void resign(struct host_channel *host)
{
	struct sleepers due = TAILQ_HEAD_INITIALIZER(due);
	struct sleeper *heir;

	host->has_lookout = false;
	if (!host->nsleepers)
		return;
	pthread_mutex_lock(&host->lock);
	heir = TAILQ_LAST(&host->sleepers, sleepers);
	if (heir && take_post(host)) {
		heir->served = true;
		dismiss(host, heir, &due);
	}
	pthread_mutex_unlock(&host->lock);
	sleepers_wake(&due);
}

/* A software controller is one member, and tells of its postings. */
static void sleep_until_posted(struct host_call *call, uint64_t until_ns)
{
	struct signals *signals = call->channel->handles->signals;
	uint32_t seen = gnv_load_acquire(&signals->npostings);

	/* What was posted before `seen` is still in the CQ, or else already in the table. */
	if (gnv_cq_has_entries(call->channel->queues))
		sched_yield();
	else if (!has_completion(call))
		signals_sleep(signals, seen, until_ns);
}

/* Passes a little time, and reaps for all. */
static void look_out(struct host_call *call, struct host_wait *wait, uint64_t time_ns,
		     uint64_t until_ns)
{
	bool polls = backoff_may_poll(wait->since_ns);
	bool is_ssd = call->terms->session->hello.is_ssd; /* which has no way to wake us */
	uint64_t members;

	if (polls && (is_ssd || (call->host->ncalls == 1 && call->nblocks < DEEP_BLOCKS)))
		backoff_yield();
	else if (is_ssd)
		backoff_nap(time_ns - wait->since_ns);
	else
		sleep_until_posted(call, until_ns);
	members = call->host->nsleepers ? all_members(call) : call->members;
	if (host_reap(call, members))
		wait->since_ns = time_ns;
}

static uint64_t first_resend_ns(const struct host_call *call)
{
	uint64_t first_ns = UINT64_MAX;

	for (unsigned i = 0; call->nresends && i < call->ncommands; i++)
		first_ns = MIN(first_ns, call->commands[i].resend_ns ?: UINT64_MAX);
	return first_ns;
}

int host_wait(struct host_call *call, struct host_wait *wait)
{
	uint64_t time_ns = now_ns(), resend_ns = first_resend_ns(call);
	bool looks_out = false;
	int err = 0;

	if (!wait->since_ns)
		wait->since_ns = wait->checked_ns = time_ns;
	do {
		if (time_ns - wait->checked_ns >= WATCHDOG_CHECK_NS || call->channel->failed) {
			wait->checked_ns = time_ns;
			err = check_hope(call, wait);
			wait->watchdog.nap_ns = 0;
		} else if (looks_out || (looks_out = take_post(call->host))) {
			look_out(call, wait, time_ns, MIN(resend_ns, time_ns + WATCHDOG_CHECK_NS));
		} else {
			wait->watchdog.nap_ns = nap_ns(call);
			looks_out = sleep_alone(call, MIN(resend_ns, time_ns + nap_ns(call)));
		}
	} while (!err && !has_completion(call) && !(call->alarm && *call->alarm) &&
		 (time_ns = now_ns()) < resend_ns);
	if (looks_out)
		resign(call->host);
	return err;
}
