/* Wake-ups on eventfds. */
#include "common/waker.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/util.h"

int waker_init(struct waker *waker)
{
	waker->shared_fd = -1;
	waker->poll_fd = waker->own_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	return waker->own_fd < 0 ? -errno : 0;
}

void waker_destroy(struct waker *waker)
{
	close_if_open(waker->shared_fd);
	if (waker->poll_fd != waker->own_fd)
		close(waker->poll_fd);
	close_if_open(waker->own_fd);
}

int waker_share(struct waker *waker)
{
	struct epoll_event edges = { .events = EPOLLIN | EPOLLET };
	int epoll_fd = epoll_create1(EPOLL_CLOEXEC);

	if (epoll_fd < 0)
		return -errno;
	waker->poll_fd = epoll_fd;
	waker->shared_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (waker->shared_fd < 0 || epoll_ctl(epoll_fd, EPOLL_CTL_ADD, waker->shared_fd, &edges) ||
	    epoll_ctl(epoll_fd, EPOLL_CTL_ADD, waker->own_fd, &edges))
		return -errno;
	return 0;
}

void waker_wake(struct waker *waker)
{
	eventfd_write(waker->own_fd, 1);
}

void waker_take(struct waker *waker)
{
	struct epoll_event events[2];
	eventfd_t count;

	if (waker->poll_fd == waker->own_fd)
		eventfd_read(waker->own_fd, &count);
	else
		epoll_wait(waker->poll_fd, events, 2, 0);
}
