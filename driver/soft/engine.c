/* The software controller's threads: as few as keep up with its load.
 *
 * Each engine has a block queue of its own, and does all of a command's work, from submitting it to
 * checking and decrypting its data. Whichever engine is between two rounds fetches from every queue
 * and deals the commands out, so even one queue's commands spread over the cores. */
#include <errno.h>
#include <sched.h>

#include "common/backoff.h"
#include "common/thread.h"
#include "common/waker.h"
#include "driver/proto/signals.h"
#include "driver/soft/state.h"

#define MAX_ENGINE_BLOCKS 4096 /* it bounds the bounce buffers and the requests */
/* Sealed or checked in one go. The devices get no new work meanwhile, and would run dry. */
#define ROUND_BLOCKS 32
#define WINDOW_NS (2 * NS_PER_MS)
#define BUSY_PERCENT 60 /* engines that are busier than this get another */
#define PARK_NS (100 * NS_PER_MS)
#define DEEP_BLOCKS 256 /* with this much in flight, the devices outlast a wake-up */
#define MANY_REQUESTS 4

/* Beyond each controller's first, in this process. Many busy clients gain nothing from more threads
 * than there are cores. */
static atomic_uint nextra_engines;

static unsigned count_cpus(void)
{
	cpu_set_t cpus;

	return sched_getaffinity(0, sizeof(cpus), &cpus) ? CPU_SETSIZE : (unsigned)CPU_COUNT(&cpus);
}

struct soft_engine *soft_engine_choose(struct soft_controller *ctl)
{
	struct soft_engine *best = ctl->engines;

	for (unsigned i = 1; i < ctl->nengines; i++)
		if (ctl->engines[i].nblocks < best->nblocks)
			best = &ctl->engines[i];
	return best->nblocks < MAX_ENGINE_BLOCKS ? best : NULL;
}

static void wake(struct soft_engine *engine)
{
	if (engine->state == ENGINE_ASLEEP)
		block_queue_wake(engine->io.queue);
	else if (engine->state == ENGINE_PARKED)
		pthread_cond_signal(&engine->dealt);
	else
		return;
	engine->state = ENGINE_AWAKE;
}

void soft_engine_deal(struct soft_engine *engine, struct soft_command *command)
{
	engine->nblocks += command->nblocks;
	STAILQ_INSERT_TAIL(&engine->inbox, command, link);
	wake(engine);
}

/* With no lock. Moves the commands that end to `ended`. */
static void work(struct soft_io *io, struct soft_commands *dealt, struct soft_commands *ended)
{
	struct soft_command *command;
	unsigned nblocks = 0;

	while ((command = STAILQ_FIRST(dealt))) {
		STAILQ_REMOVE_HEAD(dealt, link);
		nblocks += command->ns->for_writes ? command->nblocks : 0;
		if (soft_command_start(io, command))
			STAILQ_INSERT_TAIL(ended, command, link);
		if (nblocks >= ROUND_BLOCKS) {
			soft_io_poll(io, false);
			nblocks = 0;
		}
	}
	soft_io_poll(io, false);
	for (nblocks = 0; nblocks < ROUND_BLOCKS && (command = soft_command_next_ended(io));) {
		nblocks += command->nblocks;
		STAILQ_INSERT_TAIL(ended, command, link);
	}
}

enum {
	STARTED = 1 << 0,
	POSTED = 1 << 1,
};

/* One round. Called with the lock, which it drops meanwhile. Returns what it did. */
static unsigned step(struct soft_engine *engine)
{
	struct soft_commands dealt = STAILQ_HEAD_INITIALIZER(dealt);
	struct soft_commands ended = STAILQ_HEAD_INITIALIZER(ended);
	struct soft_controller *ctl = engine->ctl;
	struct soft_command *command;
	unsigned did = soft_queues_fetch(ctl) || !STAILQ_EMPTY(&engine->inbox) ? STARTED : 0;
	uint64_t busy_ns;

	STAILQ_CONCAT(&dealt, &engine->inbox);
	pthread_mutex_unlock(&ctl->lock);
	engine->io.time_ns = now_ns();
	work(&engine->io, &dealt, &ended);
	did |= STAILQ_EMPTY(&ended) ? 0 : POSTED;
	busy_ns = did ? now_ns() - engine->io.time_ns : 0;
	pthread_mutex_lock(&ctl->lock);
	ctl->busy_ns += busy_ns;
	while ((command = STAILQ_FIRST(&ended))) {
		STAILQ_REMOVE_HEAD(&ended, link);
		engine->nblocks -= command->nblocks;
		soft_queues_retire(ctl, command);
	}
	return soft_queues_post(ctl) ? did | POSTED : did;
}

bool soft_step(struct soft_controller *ctl)
{
	bool busy;

	pthread_mutex_lock(&ctl->lock);
	busy = step(ctl->engines);
	pthread_mutex_unlock(&ctl->lock);
	return busy;
}

static void *help(void *arg);

static bool has_thread(const struct soft_engine *engine)
{
	return engine->state != ENGINE_NONE && engine->state != ENGINE_ENDED;
}

/* A controller does without an engine that it cannot have. */
static bool start_extra(struct soft_engine *engine)
{
	if (engine->state == ENGINE_ENDED)
		pthread_join(engine->thread, NULL);
	engine->state = ENGINE_NONE;
	if (++nextra_engines < count_cpus() && !soft_io_init(&engine->io)) {
		if (!thread_start(&engine->thread, "gnv-ctl", help, engine)) {
			engine->state = ENGINE_AWAKE;
			return true;
		}
		soft_io_destroy(&engine->io);
	}
	nextra_engines--;
	return false;
}

/* Sets the number of engines by how long they have worked. Polling is not work. */
static void judge_load(struct soft_controller *ctl, uint64_t time_ns)
{
	uint64_t wanted;

	if (time_ns < ctl->window_ns + WINDOW_NS || ctl->stopping)
		return;
	/* With the halving, a steady load sums to twice what it adds in a window. */
	wanted = 1 + ctl->busy_ns * 100 / (2 * (time_ns - ctl->window_ns) * BUSY_PERCENT);
	wanted = MIN(wanted, ctl->max_engines);
	ctl->window_ns = time_ns;
	ctl->busy_ns /= 2;
	for (ctl->nengines = 1; ctl->nengines < wanted; ctl->nengines++) {
		struct soft_engine *engine = &ctl->engines[ctl->nengines];

		if (!has_thread(engine) && !start_extra(engine))
			break;
	}
}

static void sleep_on_queue(struct soft_engine *engine)
{
	engine->state = ENGINE_ASLEEP;
	pthread_mutex_unlock(&engine->ctl->lock);
	soft_io_poll(&engine->io, true);
	pthread_mutex_lock(&engine->ctl->lock);
	engine->state = ENGINE_AWAKE;
}

/* Returns false if no work came. */
static bool park(struct soft_engine *engine)
{
	struct timespec until = timespec_from_ns(now_ns() + PARK_NS);

	engine->state = ENGINE_PARKED;
	while (engine->state == ENGINE_PARKED &&
	       !pthread_cond_clockwait(&engine->dealt, &engine->ctl->lock, CLOCK_MONOTONIC, &until))
		continue;
	return engine->state != ENGINE_PARKED;
}

/* Whether it may rest, after a round that did nothing. The lock was dropped in that round. */
static bool is_idle(const struct soft_engine *engine)
{
	return STAILQ_EMPTY(&engine->inbox) && !engine->ctl->stopping;
}

/* An extra engine never polls, and ends soon after its work does. */
static void *help(void *arg)
{
	struct soft_engine *engine = arg;
	struct soft_controller *ctl = engine->ctl;

	pthread_mutex_lock(&ctl->lock);
	while (!ctl->stopping) {
		if (step(engine))
			judge_load(ctl, engine->io.time_ns);
		else if (is_idle(engine) && block_queue_in_flight(engine->io.queue))
			sleep_on_queue(engine);
		else if (is_idle(engine) && !park(engine))
			break;
	}
	ctl->nengines = MIN(ctl->nengines, (unsigned)(engine - ctl->engines));
	engine->state = ENGINE_ENDED;
	pthread_mutex_unlock(&ctl->lock);
	soft_io_destroy(&engine->io);
	nextra_engines--;
	return NULL;
}

/* Lets a submitter on this core have the core. */
static void give_way(struct soft_controller *ctl, bool nap)
{
	pthread_mutex_unlock(&ctl->lock);
	if (nap)
		sleep_ns(SIGNALS_NAP_NS);
	else
		backoff_yield();
	pthread_mutex_lock(&ctl->lock);
}

/* The first engine's last round that did something. */
struct history {
	uint64_t busy_ns;
	unsigned did;
	bool brisk; /* commands have been following completions soon */
};

/* How long to poll before a sleep. Many small requests share the cost of polling, and a sleep would
 * hold them all up. For a lone one, the device wakes us as it would have woken the submitter. */
static uint64_t patience_ns(const struct soft_engine *engine, const struct history *last)
{
	uint64_t nblocks = 0;

	if (engine->ctl->polling)
		return POLL_BEFORE_SLEEP_NS;
	for (unsigned i = 0; i < SOFT_MAX_ENGINES; i++)
		nblocks += engine->ctl->engines[i].nblocks;
	if (nblocks >= DEEP_BLOCKS)
		return 0;
	if (block_queue_in_flight(engine->io.queue) >= MANY_REQUESTS)
		return POLL_BEFORE_SLEEP_NS;
	return last->did & POSTED && last->brisk ? POLL_BEFORE_SLEEP_NS : 0;
}

static void rest(struct soft_engine *engine, const struct history *last)
{
	struct soft_controller *ctl = engine->ctl;
	bool patient = engine->io.time_ns - last->busy_ns < patience_ns(engine, last) &&
		       backoff_may_poll(last->busy_ns);

	if (patient || ctl->polling) { /* a GPU wakes nobody */
		give_way(ctl, !patient);
		return;
	}
	if (!soft_queues_set_asleep(ctl, true))
		sleep_on_queue(engine);
	soft_queues_set_asleep(ctl, false);
}

static void *watch(void *arg)
{
	struct soft_engine *engine = arg;
	struct soft_controller *ctl = engine->ctl;
	struct history last = { 0 };

	pthread_mutex_lock(&ctl->lock);
	while (!ctl->stopping) {
		unsigned did = step(engine);

		if (did) {
			if (did & STARTED && last.did & POSTED)
				last.brisk =
					engine->io.time_ns - last.busy_ns < POLL_BEFORE_SLEEP_NS;
			last.did = did;
			last.busy_ns = now_ns();
			judge_load(ctl, last.busy_ns);
		} else if (is_idle(engine)) {
			rest(engine, &last);
		}
	}
	pthread_mutex_unlock(&ctl->lock);
	block_queue_drain(engine->io.queue); /* a prefetch may outlast its command */
	return NULL;
}

int soft_engines_start(struct soft_controller *ctl, bool with_threads)
{
	struct soft_engine *first = ctl->engines;
	int err;

	for (struct soft_engine *engine = first; engine < first + SOFT_MAX_ENGINES; engine++) {
		engine->ctl = ctl;
		pthread_cond_init(&engine->dealt, NULL);
		STAILQ_INIT(&engine->inbox);
	}
	ctl->nengines = 1;
	ctl->max_engines = SOFT_MAX_ENGINES;
	err = soft_io_init(&first->io) ?: waker_share(block_queue_waker(first->io.queue));
	if (err || !with_threads)
		return err;
	first->state = ENGINE_AWAKE;
	err = thread_start(&first->thread, "gnv-ctl", watch, first);
	if (err)
		first->state = ENGINE_NONE;
	return err;
}

void soft_engines_stop(struct soft_controller *ctl)
{
	bool started[SOFT_MAX_ENGINES];

	pthread_mutex_lock(&ctl->lock);
	ctl->stopping = true;
	for (unsigned i = 0; i < SOFT_MAX_ENGINES; i++) {
		started[i] = ctl->engines[i].state != ENGINE_NONE;
		wake(&ctl->engines[i]);
	}
	pthread_mutex_unlock(&ctl->lock);
	for (unsigned i = 0; i < SOFT_MAX_ENGINES; i++) {
		if (started[i])
			pthread_join(ctl->engines[i].thread, NULL);
		pthread_cond_destroy(&ctl->engines[i].dealt);
	}
	soft_io_destroy(&ctl->engines->io);
}

void soft_limit_threads(struct soft_controller *ctl, unsigned nthreads)
{
	pthread_mutex_lock(&ctl->lock);
	ctl->max_engines = MIN(nthreads, SOFT_MAX_ENGINES);
	pthread_mutex_unlock(&ctl->lock);
}

void soft_set_polling(struct soft_controller *ctl, bool polling)
{
	ctl->polling = polling;
	if (polling)
		block_queue_wake(ctl->engines->io.queue);
}

int soft_wake_fd(const struct soft_controller *ctl)
{
	return block_queue_waker(ctl->engines->io.queue)->shared_fd;
}

bool soft_has_uring(const struct soft_controller *ctl)
{
	return block_queue_has_uring(ctl->engines->io.queue);
}
