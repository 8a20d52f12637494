/* Keeps a socket to each program that waits for the last commit. */
#include "fs/fuse/unmounters.h"

#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/util.h"
#include "driver/proto/commit_ioctl.h"

int unmounters_init(struct unmounters *unmounters)
{
	*unmounters = (struct unmounters){
		.epoll_fd = epoll_create1(EPOLL_CLOEXEC),
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
	return unmounters->epoll_fd < 0 ? -errno : 0;
}

void unmounters_add(struct unmounters *unmounters, uint64_t socket_id)
{
	struct sockaddr_un address = commit_address(socket_id);
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	struct epoll_event event = { .events = EPOLLRDHUP, .data.fd = fd };

	pthread_mutex_lock(&unmounters->lock);
	if (fd >= 0 && unmounters->count < MAX_UNMOUNTERS &&
	    !connect(fd, (struct sockaddr *)&address, sizeof(address)) &&
	    !epoll_ctl(unmounters->epoll_fd, EPOLL_CTL_ADD, fd, &event))
		unmounters->fds[unmounters->count++] = fd;
	else
		close_if_open(fd);
	pthread_mutex_unlock(&unmounters->lock);
}

int unmounters_take(struct unmounters *unmounters)
{
	struct epoll_event event;
	unsigned i = 0;

	if (epoll_wait(unmounters->epoll_fd, &event, 1, 0) < 1)
		return -1;
	pthread_mutex_lock(&unmounters->lock);
	epoll_ctl(unmounters->epoll_fd, EPOLL_CTL_DEL, event.data.fd, NULL);
	while (unmounters->fds[i] != event.data.fd)
		i++;
	unmounters->fds[i] = unmounters->fds[--unmounters->count];
	pthread_mutex_unlock(&unmounters->lock);
	return event.data.fd;
}

void unmounters_answer(int fd, int result)
{
	const int32_t message = result;

	send(fd, &message, sizeof(message), MSG_NOSIGNAL);
	close(fd);
}

void unmounters_finish(struct unmounters *unmounters, int result)
{
	while (unmounters->count)
		unmounters_answer(unmounters->fds[--unmounters->count], result);
	close(unmounters->epoll_fd);
}
