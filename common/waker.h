/* How a sleeping thread is woken: by other threads, and by a process that is not trusted. */
#ifndef COMMON_WAKER_H
#define COMMON_WAKER_H

struct waker {
	int poll_fd; /* readable when there is a wake-up to take */
	int own_fd;
	int shared_fd; /* an eventfd to give away, or -1 */
};

int waker_init(struct waker *waker);
void waker_destroy(struct waker *waker);

/* Makes shared_fd, before anyone sleeps. Its holders can make a read or a write of it block, so we
 * do neither, and watch for its edges instead. */
int waker_share(struct waker *waker);

void waker_wake(struct waker *waker);
void waker_take(struct waker *waker);

#endif
