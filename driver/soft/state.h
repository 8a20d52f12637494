/* What the software controller's queues (controller.c) and its threads (engine.c) share. */
#ifndef DRIVER_SOFT_STATE_H
#define DRIVER_SOFT_STATE_H

#include <pthread.h>
#include <stdatomic.h>

#include "driver/soft/command.h"

#define SOFT_MAX_ENGINES 16U

enum engine_state {
	ENGINE_NONE,
	ENGINE_AWAKE,
	ENGINE_ASLEEP, /* on its block queue */
	ENGINE_PARKED, /* on `dealt`, with nothing in flight */
	ENGINE_ENDED,  /* its thread is still to be joined */
};

/* A thread, and the commands that it has been dealt. */
struct soft_engine {
	struct soft_controller *ctl;
	pthread_t thread;
	struct soft_io io; /* the thread's own, but for waking its queue */

	/* The controller's lock guards these. */
	enum engine_state state;
	pthread_cond_t dealt;
	struct soft_commands inbox;
	uint64_t nblocks; /* in its commands, from the deal until they are retired */
};

struct soft_controller {
	atomic_bool polling;

	/* Guards the rest. It is never held across I/O, a checksum or a cipher. */
	pthread_mutex_t lock;
	pthread_cond_t command_ended;
	struct soft_targets targets;
	struct soft_queue *queues[SOFT_MAX_QUEUES + 1];
	TAILQ_HEAD(, soft_queue) live;
	uint32_t highest_nsid; /* that has been given out */
	uint32_t nfree_nsids;
	uint32_t free_nsids[SOFT_MAX_NSID]; /* up to that */
	bool asleep;                        /* as the queues have been told */
	bool stopping;

	/* The first engine is always there, and watches the doorbells. */
	struct soft_engine engines[SOFT_MAX_ENGINES];
	unsigned nengines; /* that are dealt commands */
	unsigned max_engines;
	uint64_t window_ns; /* when the load was last judged */
	uint64_t busy_ns;   /* all engines' work, with the weight of each earlier window halved */
};

/* controller.c. All need the lock. The first two return whether they did anything. */
bool soft_queues_fetch(struct soft_controller *ctl);
bool soft_queues_post(struct soft_controller *ctl);
void soft_queues_retire(struct soft_controller *ctl, struct soft_command *command);
/* Returns whether there is work that a submitter may not wake us for. */
bool soft_queues_set_asleep(struct soft_controller *ctl, bool asleep);

/* engine.c. Stopping follows even a start that failed, once no command runs. */
int soft_engines_start(struct soft_controller *ctl, bool with_threads);
void soft_engines_stop(struct soft_controller *ctl);
/* These need the lock. The first gives the engine with the least to do, or NULL if all are full. */
struct soft_engine *soft_engine_choose(struct soft_controller *ctl);
void soft_engine_deal(struct soft_engine *engine, struct soft_command *command);

#endif
