/* Lets threads of ours stop calling CUDA before exit() tears it down. */
#ifndef GPU_EXIT_HOOK_H
#define GPU_EXIT_HOOK_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* glibc's entry points for C++ destructors, which unlike atexit() pass an argument. */
int __cxa_atexit(void (*run)(void *), void *arg, void *library);
int __cxa_thread_atexit_impl(void (*run)(void *), void *arg, void *library);
extern void *__dso_handle;

/* Has `run` called as the process exits, perhaps more than once. Call it from one place only.
 *
 * An atexit() handler is too late if CUDA registers its own afterwards. The destructors of the
 * main thread's thread-local objects run before any of those, so use both. */
static inline void exit_hook_arm(void (*run)(void *))
{
	static atomic_flag armed = ATOMIC_FLAG_INIT;
	static _Thread_local bool seen;

	if (seen)
		return;
	seen = true;
	if (!atomic_flag_test_and_set(&armed))
		__cxa_atexit(run, NULL, __dso_handle);
	if (syscall(SYS_gettid) == getpid())
		__cxa_thread_atexit_impl(run, NULL, &__dso_handle);
}

#endif
