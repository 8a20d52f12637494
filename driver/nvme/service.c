/* The thread that takes a controller's interrupts, and resets it when its commands stall.
 *
 * It keeps a timer only while commands are out, and for one tick after, so that a busy caller
 * seldom has to wake it and an idle one costs nothing. */
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/thread.h"
#include "common/util.h"
#include "driver/nvme/ctrl.h"

#define TICK_NS (20 * NS_PER_MS)
#define POLL_NS (50 * NS_PER_US) /* with no interrupts */

/* Returns false if the timer ran out. */
static bool await_event(struct ssd *ssd, bool timed)
{
	struct pollfd fds[] = { { ssd->io.wake_fd, POLLIN, 0 }, { ssd->bus->irq_fd, POLLIN, 0 } };
	struct timespec tick = timespec_from_ns(ssd->bus->irq_fd >= 0 ? TICK_NS : POLL_NS);
	int nready = ppoll(fds, ARRAY_SIZE(fds), timed ? &tick : NULL, NULL);
	eventfd_t count;

	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		if (fds[i].revents)
			eventfd_read(fds[i].fd, &count);
	return nready > 0;
}

/* Called with `lock`, which it may drop for a while. */
static void watch(struct ssd *ssd)
{
	uint64_t generation = ssd->generation;
	bool overdue = nvme_io_is_overdue(ssd);

	if (!overdue && !ssd->io.ring.q.failed && nvme_ctrl_is_up(ssd))
		return;
	ssd->status.timeouts += overdue;
	pthread_mutex_unlock(&ssd->lock);
	pthread_mutex_lock(&ssd->admin_lock);
	if (ssd_generation(ssd) == generation) /* nobody else has reset it meanwhile */
		nvme_ctrl_reset(ssd, true);
	pthread_mutex_unlock(&ssd->admin_lock);
	pthread_mutex_lock(&ssd->lock);
}

static void *serve(void *arg)
{
	struct ssd *ssd = arg;
	struct nvme_io *io = &ssd->io;
	uint64_t watched_ns = 0;
	bool woken = false;

	pthread_mutex_lock(&ssd->lock);
	while (!io->stopping) {
		bool timed = io->npieces || woken;

		io->asleep = !timed;
		pthread_mutex_unlock(&ssd->lock);
		woken = await_event(ssd, timed);
		pthread_mutex_lock(&ssd->lock);
		io->asleep = false;
		nvme_io_advance(ssd);
		if (io->running && io->npieces && now_ns() - watched_ns >= TICK_NS) {
			watch(ssd);
			watched_ns = now_ns();
		}
	}
	pthread_mutex_unlock(&ssd->lock);
	return NULL;
}

int nvme_service_start(struct ssd *ssd, struct diag *diag)
{
	int err;

	ssd->io.running = true;
	err = thread_start(&ssd->io.thread, "gnv-nvme", serve, ssd);
	ssd->io.has_thread = !err;
	if (!err)
		nodes_place_thread(ssd->io.thread, ssd->dev.nodes);
	return err ? diag_set(diag, err, "%s: cannot start a thread: %s", ssd->name, strerror(-err))
		   : 0;
}

void nvme_service_stop(struct ssd *ssd)
{
	if (!ssd->io.has_thread)
		return;
	pthread_mutex_lock(&ssd->lock);
	ssd->io.stopping = true;
	pthread_mutex_unlock(&ssd->lock);
	eventfd_write(ssd->io.wake_fd, 1);
	pthread_join(ssd->io.thread, NULL);
}
