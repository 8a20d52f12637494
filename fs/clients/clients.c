/* The daemon's socket: accepts clients, tells them of resets and that it lives, and collects their
 * threads. */
#include <errno.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"
#include "driver/nvme/ssd.h"
#include "fs/clients/internal.h"

enum {
	WATCH_STOP,
	WATCH_LISTEN,
	WATCH_REAP,
	WATCH_SSDS
};

/* Only this thread takes connections off the list. */
static struct connection *next_to_reap(struct clients *clients, bool all)
{
	struct connection *conn;

	pthread_mutex_lock(&clients->lock);
	LIST_FOREACH(conn, &clients->connections, link)
		if (all || conn->ended)
			break;
	pthread_mutex_unlock(&clients->lock);
	return conn;
}

static void reap(struct clients *clients, bool all)
{
	struct connection *conn;

	while ((conn = next_to_reap(clients, all))) {
		shutdown(conn->sock, SHUT_RDWR); /* in case it is sending to one who never reads */
		pthread_join(conn->thread, NULL);
		pthread_mutex_lock(&clients->lock);
		LIST_REMOVE(conn, link);
		pthread_mutex_unlock(&clients->lock);
		connection_free(conn);
	}
}

/* With no descriptor free, a client would wait for one without being told why. */
static void accept_client(struct clients *clients)
{
	int sock = accept4(clients->listen_fd, NULL, NULL, SOCK_CLOEXEC);
	int err = -errno;

	if (sock >= 0) {
		admit_socket(clients, sock);
	} else if (err != -EAGAIN) {
		close_if_open(clients->spare_fd);
		clients->spare_fd = -1;
		sock = accept4(clients->listen_fd, NULL, NULL, SOCK_CLOEXEC);
		if (sock >= 0) {
			refusal_send(sock, err, &(struct diag){ "" });
			close(sock);
		} else {
			sleep_ns(10 * NS_PER_MS); /* do not spin on it */
		}
	}
	if (clients->spare_fd < 0)
		clients->spare_fd = eventfd(0, EFD_CLOEXEC);
}

static void announce_reset(struct clients *clients)
{
	struct connection *conn;

	pthread_mutex_lock(&clients->lock);
	LIST_FOREACH(conn, &clients->connections, link)
		if (conn->shared)
			gnv_atomic_add(&conn->shared->nresets, 1);
	pthread_mutex_unlock(&clients->lock);
}

static bool take_event(const struct pollfd *watch)
{
	eventfd_t count;

	return watch->revents && !eventfd_read(watch->fd, &count);
}

void clients_begin_work(struct clients *clients)
{
	clients->nbusy++; /* before the look at the flag; pairs with beat() */
	if (!clients->pulsing && !atomic_exchange(&clients->pulsing, true))
		eventfd_write(clients->reap_fd, 1);
}

void clients_end_work(struct clients *clients)
{
	clients->nbusy--;
}

/* A request may rightly take minutes, so clients time out only while the pulse stands still.
 * Returns how long the listener may sleep. `idle` is whether it has just slept for all that it
 * might. */
static int beat(struct clients *clients, bool idle)
{
	gnv_atomic_add(&clients->public->pulse, 1);
	if (idle)
		clients->pulsing = false;
	if (clients->nbusy)
		clients->pulsing = true;
	return clients->pulsing ? PROTO_PULSE_MS : -1;
}

static void *listen_for_clients(void *arg)
{
	struct clients *clients = arg;
	const struct lease_layout *layout = lease_layout(clients->config.fs);
	struct pollfd watch[WATCH_SSDS + PROTO_MAX_MEMBERS] = {
		[WATCH_STOP] = { clients->stop_fd, POLLIN, 0 },
		[WATCH_LISTEN] = { clients->listen_fd, POLLIN, 0 },
		[WATCH_REAP] = { clients->reap_fd, POLLIN, 0 },
	};
	unsigned nwatches = WATCH_SSDS;
	int nready = 0;

	for (uint32_t i = 0; i < layout->nmembers; i++) {
		struct ssd *ssd = ssd_from_block(layout->members[i]);

		if (ssd)
			watch[nwatches++] = (struct pollfd){ ssd_event_fd(ssd), POLLIN, 0 };
	}
	while (!watch[WATCH_STOP].revents) {
		nready = poll(watch, nwatches, beat(clients, !nready));
		if (nready < 0)
			continue;
		if (take_event(&watch[WATCH_REAP]))
			reap(clients, false);
		for (unsigned i = WATCH_SSDS; i < nwatches; i++)
			if (take_event(&watch[i]))
				announce_reset(clients);
		if (watch[WATCH_LISTEN].revents)
			accept_client(clients);
	}
	reap(clients, true);
	return NULL;
}

/* An abstract name needs no folder that every user can reach, and no cleaning up. */
static int open_socket(struct clients *clients)
{
	struct sockaddr_un address;
	uint8_t random[16];
	char hex[2 * sizeof(random) + 1];
	socklen_t len;

	randombytes_buf(random, sizeof(random));
	snprintf(clients->socket_name, sizeof(clients->socket_name), "gpunvme/%s",
		 sodium_bin2hex(hex, sizeof(hex), random, sizeof(random)));
	len = proto_address(clients->socket_name, &address);
	clients->listen_fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (clients->listen_fd < 0 || bind(clients->listen_fd, (struct sockaddr *)&address, len) ||
	    listen(clients->listen_fd, SOMAXCONN))
		return -errno;
	return 0;
}

static void clients_free(struct clients *clients)
{
	close_if_open(clients->listen_fd);
	close_if_open(clients->spare_fd);
	close_if_open(clients->pidfd);
	close_if_open(clients->stop_fd);
	close_if_open(clients->reap_fd);
	dma_release(&clients->public_region);
	table_destroy(&clients->past.by_ino, NULL);
	free(clients->tokens.issued);
	free(clients);
}

int clients_start(const struct clients_config *config, struct clients **out, struct diag *diag)
{
	struct clients *clients = calloc(1, sizeof(*clients));
	int err;

	if (!clients)
		return diag_set(diag, -ENOMEM, "out of memory");
	clients->config = *config;
	clients->listen_fd = -1;
	TAILQ_INIT(&clients->queue_tallies);
	TAILQ_INIT(&clients->lease_tallies);
	pthread_mutex_init(&clients->lock, NULL);
	for (unsigned i = 0; i < OFFER_LISTS; i++)
		TAILQ_INIT(&clients->offers[i]);
	pthread_cond_init(&clients->offer_ended, NULL);
	guards_init(&clients->guards, config->fs);
	names_init(clients);
	clients->spare_fd = eventfd(0, EFD_CLOEXEC);
	clients->pidfd = (int)syscall(SYS_pidfd_open, getpid(), 0);
	clients->stop_fd = eventfd(0, EFD_CLOEXEC);
	clients->reap_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	err = clients->stop_fd < 0 || clients->reap_fd < 0 ? -errno : 0;
	if (!err)
		err = tokens_init(&clients->tokens) ?: table_init(&clients->past.by_ino) ?: public_init(clients);
	if (!err)
		err = open_socket(clients);
	if (!err)
		err = thread_start(&clients->thread, "gnv-listen", listen_for_clients, clients);
	if (err) {
		clients_free(clients);
		return diag_set(diag, err, "cannot open the socket for clients: %s",
				strerror(-err));
	}
	*out = clients;
	return 0;
}

void clients_stop(struct clients *clients)
{
	if (!clients)
		return;
	eventfd_write(clients->stop_fd, 1);
	pthread_join(clients->thread, NULL);
	clients_free(clients);
}
