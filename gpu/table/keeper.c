/* The keeper sleeps on the word that the daemon adds to when a watched file changes. */
#include "gpu/table/keeper.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>

#include "common/thread.h"
#include "common/util.h"
#include "gpu/error.h"
#include "gpu/exit_hook.h"

/* Nothing wakes it for a dead daemon, a timeout, or stores through a mapping. */
#define LOOK_EVERY_NS (100 * NS_PER_MS)

static pthread_rwlock_t exit_lock = PTHREAD_RWLOCK_INITIALIZER; /* keepers share it to call CUDA */
static atomic_bool exiting;

static void at_exit(void *unused)
{
	(void)unused;
	exiting = true;
	pthread_rwlock_wrlock(&exit_lock);
	pthread_rwlock_unlock(&exit_lock);
}

static void in_child(void)
{
	exit_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

static void *run(void *arg)
{
	const struct timespec interval = timespec_from_ns(LOOK_EVERY_NS);
	struct keeper *keeper = arg;

	while (!keeper->stopping && !exiting) {
		uint32_t seen = __atomic_load_n(keeper->word, __ATOMIC_SEQ_CST);

		pthread_rwlock_rdlock(&exit_lock);
		if (!exiting)
			keeper->look(keeper->arg);
		pthread_rwlock_unlock(&exit_lock);
		if (!keeper->stopping)
			syscall(SYS_futex, keeper->word, FUTEX_WAIT, seen, &interval, NULL, 0);
	}
	return NULL;
}

static int show_to_gpu(struct keeper *keeper, const uint32_t *word, const uint32_t **address)
{
	size_t page_bytes = (size_t)getpagesize(), into = (uintptr_t)word % page_bytes;
	uint8_t *page;
	int err;

	if (!keeper->page) {
		page = mremap((char *)word - into, 0, page_bytes, MREMAP_MAYMOVE);
		if (page == MAP_FAILED)
			return fail_errno(-errno, "cannot map the daemon's count of changes");
		keeper->page = page;
	}
	err = cuda_pin(&keeper->pin, keeper->page, page_bytes, 0, &page);
	if (!err)
		*address = (const uint32_t *)(page + into);
	return err;
}

int keeper_start(struct keeper *keeper, const uint32_t *nchanges, void (*look)(void *), void *arg,
		 const uint32_t **address)
{
	int err = nchanges ? show_to_gpu(keeper, nchanges, address) : 0;

	if (err)
		return err;
	keeper->look = look;
	keeper->arg = arg;
	keeper->word = nchanges ?: &keeper->own_word;
	exit_hook_arm(at_exit);
	err = thread_start(&keeper->thread, "gnv-table", run, keeper);
	keeper->started = !err;
	return err ? fail_errno(err, "cannot start a thread") : 0;
}

void keeper_stop(struct keeper *keeper)
{
	if (!keeper->started)
		return;
	keeper->stopping = true;
	syscall(SYS_futex, keeper->word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
	pthread_join(keeper->thread, NULL);
}

void keeper_destroy(struct keeper *keeper)
{
	if (keeper->page && cuda_unpin(&keeper->pin, keeper->page))
		munmap(keeper->page, (size_t)getpagesize());
}
