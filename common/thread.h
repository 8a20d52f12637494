/* Background threads that stay out of the program's way. */
#ifndef COMMON_THREAD_H
#define COMMON_THREAD_H

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

/* Starts a named thread that takes none of the process's signals. Returns 0 or -errno. */
static inline int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg)
{
	sigset_t all, old;
	int err;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	err = pthread_create(thread, NULL, run, arg);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	if (!err)
		pthread_setname_np(*thread, name);
	return -err;
}

/* The same, for a thread that nobody joins. */
static inline int thread_start_detached(const char *name, void *(*run)(void *), void *arg)
{
	pthread_t thread;

	return thread_start(&thread, name, run, arg) ?: -pthread_detach(thread);
}

/* Gives the calling thread a descriptor table of its own, with `fd` alone in it. */
static inline int thread_keep_only(int fd)
{
	if (close_range((unsigned)fd + 1, ~0U, CLOSE_RANGE_UNSHARE) ||
	    (fd && close_range(0, (unsigned)fd - 1, 0)))
		return -errno;
	return 0;
}

#endif
