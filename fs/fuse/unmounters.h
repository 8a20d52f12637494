/* The programs that are unmounting the volume, and wait to hear of its last commit. */
#ifndef FS_FUSE_UNMOUNTERS_H
#define FS_FUSE_UNMOUNTERS_H

#include <pthread.h>
#include <stdint.h>

#define MAX_UNMOUNTERS 32

struct unmounters {
	int epoll_fd;         /* readable while one of them has done its unmount, or has died */
	pthread_mutex_t lock; /* guards the rest */
	unsigned count;
	int fds[MAX_UNMOUNTERS];
};

int unmounters_init(struct unmounters *unmounters);

/* See commit_ioctl.h. One that can't be reached notices that no connection came. */
void unmounters_add(struct unmounters *unmounters, uint64_t socket_id);

/* Takes one that has done its unmount, for unmounters_answer(). Returns -1 if there is none. */
int unmounters_take(struct unmounters *unmounters);
void unmounters_answer(int fd, int result);

/* Answers all that are left. No other call may be in progress, or follow. */
void unmounters_finish(struct unmounters *unmounters, int result);

#endif
