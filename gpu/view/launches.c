/* A launch that CUDA refuses leaves no trace on the GPU or in the driver, only the last error of
 * the runtime that made it. Each object that includes gpunvme_device.cuh lends us its runtime. */
#include "gpu/view/launches.h"

#include <errno.h>
#include <stdio.h>

#include "common/util.h"
#include "gpu/error.h"
#include "gpunvme/abi.h"

/* Values of cudaError_t that a launch gives, as for too much shared memory or another device's
 * stream, but that most other calls give too. */
#define INVALID_VALUE 1
#define INVALID_HANDLE 400

/* The values by which a launch is refused. A lack of memory is left out: programs often try an
 * allocation, and go on without it. */
static const int refusals[] = {
	INVALID_VALUE,
	INVALID_HANDLE,
	9,   /* InvalidConfiguration */
	98,  /* InvalidDeviceFunction */
	200, /* InvalidKernelImage */
	209, /* NoKernelImageForDevice */
	218, /* InvalidPtx */
	221, /* JitCompilerNotFound */
	222, /* UnsupportedPtxVersion */
	223, /* JitCompilationDisabled */
	701, /* LaunchOutOfResources */
	720, /* CooperativeLaunchTooLarge */
	912, /* InvalidClusterSize */
};

struct pending {
	int error;
	char text[128];
};

/* Only removal excludes others. Adding runs under the loader's lock, which a runtime that is being
 * asked may want, so it must not wait for those who ask. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static struct gnv_runtime *runtimes;

static void in_child(void)
{
	lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

void gnv_runtime_add(struct gnv_runtime *runtime)
{
	pthread_rwlock_rdlock(&lock);
	runtime->next = NULL;
	while (!__atomic_compare_exchange_n(&runtimes, &runtime->next, runtime, false,
					    __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
		continue;
	pthread_rwlock_unlock(&lock);
}

void gnv_runtime_remove(struct gnv_runtime *runtime)
{
	struct gnv_runtime **link = &runtimes;

	pthread_rwlock_wrlock(&lock);
	while (*link && *link != runtime)
		link = &(*link)->next;
	if (*link)
		*link = runtime->next;
	pthread_rwlock_unlock(&lock);
}

static bool is_refusal(int error)
{
	for (size_t i = 0; i < ARRAY_SIZE(refusals); i++)
		if (error == refusals[i])
			return true;
	return false;
}

/* This thread's pending error. Among those of several runtimes, a refusal goes first. */
static struct pending peek(void)
{
	struct pending found = { 0 };

	pthread_rwlock_rdlock(&lock);
	for (struct gnv_runtime *runtime = __atomic_load_n(&runtimes, __ATOMIC_ACQUIRE);
	     runtime && !is_refusal(found.error); runtime = runtime->next) {
		const char *text;
		int error = runtime->peek(&text);

		if (error) {
			found.error = error;
			snprintf(found.text, sizeof(found.text), "%s", text);
		}
	}
	pthread_rwlock_unlock(&lock);
	return found;
}

void launch_watch_start(struct launch_watch *watch)
{
	*watch = (struct launch_watch){ pthread_self(), peek().error };
}

int launch_watch_check(const struct launch_watch *watch, enum view_use use)
{
	struct pending now = peek();

	if (!now.error)
		return 0;
	if (use == VIEW_UNUSED)
		return fail(
			-EIO,
			"no kernel used the view, and CUDA seems to have refused its launch: %s "
			"(error %d); check the launch's dimensions, registers and shared memory",
			now.text, now.error);
	if (!is_refusal(now.error) || now.error == watch->error ||
	    !pthread_equal(watch->thread, pthread_self()))
		return 0;
	if (use == VIEW_FILLED && (now.error == INVALID_VALUE || now.error == INVALID_HANDLE))
		return 0;
	return fail(
		-EIO,
		"CUDA seems to have refused a launch while the view was held: %s (error %d); if "
		"that is harmless, clear it with cudaGetLastError() before the put",
		now.text, now.error);
}
