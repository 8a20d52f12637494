/* Chooses a channel for each host call, with no lock unless one must be made. */
#include "gpu/session/host_channel.h"

#include <errno.h>
#include <stdlib.h>

#include "gpu/error.h"

/* Each takes a queue of every SSD, which views and other processes need too. */
#define MAX_CHANNELS 4U
#define CROWD 8U /* calls on one channel, from which another is better */

struct host_channels {
	struct host_channel all[MAX_CHANNELS];
	atomic_bool full; /* one has been refused */
};

static int make_channels(struct session *session)
{
	struct host_channels *channels;

	pthread_mutex_lock(&session->lock);
	channels = session->host_channels;
	if (!channels &&
	    (channels = aligned_alloc(alignof(struct host_channels), sizeof(*channels)))) {
		memset(channels, 0, sizeof(*channels));
		for (struct host_channel *host = channels->all; host < channels->all + MAX_CHANNELS;
		     host++) {
			host->session = session;
			pthread_mutex_init(&host->lock, NULL);
			TAILQ_INIT(&host->sleepers);
		}
		session->host_channels = channels;
	}
	pthread_mutex_unlock(&session->lock);
	return channels ? 0 : fail_errno(-ENOMEM, "cannot make queues");
}

static void drop_queues(struct host_channel *host)
{
	channel_destroy(host->channel);
	free(host->queues);
	host->channel = NULL;
	host->queues = NULL;
}

/* Needs the session's lock. */
static int open_channel(struct host_channel *host)
{
	struct session *session = host->session;
	uint32_t nmembers = session->hello.nmembers;
	struct channel_shape shape = {
		.nqueues = 1,
		.depth = nmembers > 2 ? HOST_QUEUE_DEPTH / 4 : HOST_QUEUE_DEPTH,
		.nbuffers = (uint32_t)div_round_up(session->settings.nbuffers, nmembers),
		.buffer_blocks = GNV_PRP_ENTRIES,
		.rings_ssd = session->path == PATH_DIRECT,
	};
	int err;

	host->queues = aligned_alloc(alignof(struct host_queue), nmembers * sizeof(*host->queues));
	err = host->queues ? channel_create(session, NULL, &shape, &host->channel)
			   : fail_errno(-ENOMEM, "cannot make queues");
	if (err) {
		drop_queues(host);
		return err;
	}
	for (uint32_t i = 0; i < nmembers; i++) {
		line_init(&host->queues[i].slots, host->channel->queues[i].depth - 1);
		line_init(&host->queues[i].buffers, shape.nbuffers);
		memset(host->queues[i].owners, 0, sizeof(host->queues[i].owners));
	}
	channel_members(host->channel, 0, host->members);
	host->open = true;
	return 0;
}

/* Makes the channel, or replaces one that has failed once its calls have left. */
static int renew(struct host_channel *host)
{
	struct session *session = host->session;
	int err = 0;

	if (session->ops->ping(session) == -ETIMEDOUT) /* deleting a queue has no timeout */
		return -ETIMEDOUT;
	pthread_mutex_lock(&session->lock);
	while (host->channel && !channel_is_usable(host->channel)) {
		host->open = false; /* before the look at the count; pairs with try_enter() */
		if (host->ncalls)
			pthread_cond_wait(&session->host_idle, &session->lock);
		else
			drop_queues(host);
	}
	if (!host->channel)
		err = open_channel(host);
	pthread_mutex_unlock(&session->lock);
	return err;
}

static bool try_enter(struct host_channel *host)
{
	host->ncalls++;
	if (host->open && channel_is_usable(host->channel))
		return true;
	host_channel_leave(host);
	return false;
}

static unsigned load_of(const struct host_channel *host)
{
	return host->open ? atomic_load_explicit(&host->ncalls, memory_order_relaxed) : UINT_MAX;
}

/* A thread keeps to one channel, whose memory is in its cache, until that is crowded. */
static struct host_channel *choose(struct host_channels *channels)
{
	static _Thread_local unsigned home;
	struct host_channel *all = channels->all;
	unsigned unopened = 0;

	if (load_of(&all[home]) < CROWD)
		return &all[home];
	home = 0;
	for (unsigned i = MAX_CHANNELS - 1; i; i--) {
		if (!all[i].open)
			unopened = i;
		else if (load_of(&all[i]) < load_of(&all[home]))
			home = i;
	}
	if (all[home].open && load_of(&all[home]) >= CROWD && unopened && !channels->full)
		home = unopened;
	return &all[home];
}

int host_channel_enter(struct session *session, struct host_channel **out)
{
	int err = session->host_channels ? 0 : make_channels(session);
	struct host_channels *channels = session->host_channels;

	while (!err && !try_enter(*out = choose(channels))) {
		err = renew(*out);
		if (err && err != -ETIMEDOUT && *out != channels->all) {
			channels->full = true;
			err = 0;
		}
	}
	return err;
}

void host_channel_leave(struct host_channel *host)
{
	struct session *session = host->session;

	if (--host->ncalls || host->open)
		return;
	pthread_mutex_lock(&session->lock);
	pthread_cond_broadcast(&session->host_idle);
	pthread_mutex_unlock(&session->lock);
}

void host_channels_destroy(struct session *session)
{
	struct host_channels *channels = session->host_channels;

	for (unsigned i = 0; channels && i < MAX_CHANNELS; i++)
		drop_queues(&channels->all[i]);
	free(channels);
	session->host_channels = NULL;
}
