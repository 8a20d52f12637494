/* The emulated SSDs on a virtual clock. A command waits its turn on its SSD, then the latency, and
 * then its turn on the link that all SSDs share. Its data moves as it completes. */
#include "tests/ssd/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/thread.h"
#include "tests/ssd/emulator.h"

#define PS_PER_NS 1000U
#define PS_PER_S 1e12

/* The machine's lock guards both. */
static struct ssd_clock *shared;
static uint64_t link_busy_until_ps;

bool emulator_clock_is_running(void)
{
	return shared && __atomic_load_n(&shared->running, __ATOMIC_RELAXED);
}

/* One from each queue in turn, as a controller arbitrates. */
static void fetch_all(struct emulator *ssd, uint64_t now_ps)
{
	if (TAILQ_EMPTY(&ssd->timed)) /* the clock may have been set back */
		ssd->busy_until_ps = 0;
	for (bool more = true; more;) {
		more = false;
		for (uint32_t id = FIRST_CLIENT_QUEUE; id <= ssd->nqueues; id++) {
			struct emulator_command *command =
				ssd->sqs[id].ring.depth
					? emulator_fetch(ssd, (uint16_t)id, &ssd->timed)
					: NULL;
			double busy_s;

			if (!command)
				continue;
			busy_s = model_ssd_s(emulator_data_bytes(ssd, &command->sqe));
			ssd->busy_until_ps =
				MAX(ssd->busy_until_ps, now_ps) + (uint64_t)(busy_s * PS_PER_S);
			command->ready_ps = ssd->busy_until_ps + MODEL_LATENCY_NS * PS_PER_NS;
			shared->nfetched++;
			more = true;
		}
	}
}

static struct emulator *first_to_be_ready(void)
{
	struct emulator *ssd, *first = NULL;

	LIST_FOREACH(ssd, &emulator_machine.ssds, link)
		if (!TAILQ_EMPTY(&ssd->timed) &&
		    (!first ||
		     TAILQ_FIRST(&ssd->timed)->ready_ps < TAILQ_FIRST(&first->timed)->ready_ps))
			first = ssd;
	return first;
}

static void complete_all(uint64_t now_ps)
{
	struct emulator *ssd;

	link_busy_until_ps = MIN(link_busy_until_ps, now_ps); /* the clock may have been set back */
	while ((ssd = first_to_be_ready())) {
		struct emulator_command *command = TAILQ_FIRST(&ssd->timed);
		double busy_s = model_link_s(emulator_data_bytes(ssd, &command->sqe));
		uint64_t done_ps =
			MAX(link_busy_until_ps, command->ready_ps) + (uint64_t)(busy_s * PS_PER_S);
		bool is_flush = !command->sqe.cdw10 && !command->sqe.cdw11;

		if (done_ps > now_ps || !emulator_complete(ssd, &ssd->timed, command))
			return;
		link_busy_until_ps = done_ps;
		shared->ncompleted++;
		shared->nflushes += is_flush;
	}
}

static void *serve(void *arg)
{
	struct ssd_clock *clock = arg;
	int cpu = -1;

	for (uint32_t turn = clock->nanswered;;) {
		struct emulator *ssd;

		turn = ssd_clock_await(&clock->nasked, turn);
		if (cpu != clock->cpu) {
			cpu = clock->cpu;
			ssd_clock_stay_on(cpu);
		}
		pthread_mutex_lock(&emulator_machine.lock);
		LIST_FOREACH(ssd, &emulator_machine.ssds, link)
			if (emulator_is_running(ssd))
				fetch_all(ssd, clock->now_ns * PS_PER_NS);
		clock->most_out = MAX(clock->most_out, clock->nfetched - clock->ncompleted);
		complete_all(clock->now_ns * PS_PER_NS);
		pthread_mutex_unlock(&emulator_machine.lock);
		ssd_clock_signal(&clock->nanswered, turn);
	}
	return NULL;
}

int emulator_clock_start(void)
{
	char path[PATH_MAX];
	void *map;
	int fd;

	if (shared)
		return 0;
	snprintf(path, sizeof(path), "%s/" SSD_CLOCK_FILE, getenv(SSD_FOLDER_VARIABLE));
	fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0)
		return errno == ENOENT ? 0 : -errno;
	map = ftruncate(fd, sizeof(*shared))
		      ? MAP_FAILED
		      : mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	if (map == MAP_FAILED)
		return -errno;
	shared = map;
	return thread_start_detached("emulated-clock", serve, shared);
}
