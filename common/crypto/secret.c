/* Allocates memory for keys. Locked memory is scarce, so small secrets share pages. */
#include "common/crypto/secret.h"

#include <alloca.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"

#define SLOT_BYTES 128

struct slot {
	size_t total_bytes; /* 0 in the child of a fork */
	struct slot *next;
	_Alignas(16) char secret[];
};

static pthread_once_t fork_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct slot *free_slots;

/* A child inherits no memory locks, so it starts afresh. */
static void in_child(void)
{
	pthread_mutex_init(&lock, NULL);
	free_slots = NULL;
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

int secret_protect(const void *ptr, size_t len_bytes)
{
	char *pages = (char *)round_down((uintptr_t)ptr, getpagesize());

	len_bytes += (const char *)ptr - pages;
	return mlock(pages, len_bytes) || madvise(pages, len_bytes, MADV_DONTDUMP) ? -ENOMEM : 0;
}

static void *map_pages(size_t len_bytes)
{
	void *pages =
		mmap(NULL, len_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		return NULL;
	if (!secret_protect(pages, len_bytes) && !madvise(pages, len_bytes, MADV_WIPEONFORK))
		return pages;
	munmap(pages, len_bytes);
	return NULL;
}

static void push(struct slot *slot)
{
	slot->next = free_slots;
	free_slots = slot;
}

static struct slot *take_slot(void)
{
	struct slot *slot;
	char *page;

	pthread_once(&fork_once, watch_forks);
	pthread_mutex_lock(&lock);
	page = free_slots ? NULL : map_pages(getpagesize());
	for (int at = 0; page && at < getpagesize(); at += SLOT_BYTES)
		push((struct slot *)(page + at));
	slot = free_slots;
	if (slot)
		free_slots = slot->next;
	pthread_mutex_unlock(&lock);
	return slot;
}

void *secret_alloc(size_t len_bytes)
{
	size_t total_bytes = MAX(sizeof(struct slot) + len_bytes, SLOT_BYTES);
	struct slot *slot = total_bytes == SLOT_BYTES ? take_slot() : map_pages(total_bytes);

	if (!slot)
		return NULL;
	slot->total_bytes = total_bytes;
	return slot->secret;
}

void secret_free(void *secret)
{
	struct slot *slot = secret ? container_of(secret, struct slot, secret) : NULL;
	size_t total_bytes = slot ? slot->total_bytes : 0;

	if (!total_bytes)
		return;
	explicit_bzero(slot, total_bytes);
	if (total_bytes != SLOT_BYTES) {
		munmap(slot, total_bytes);
		return;
	}
	pthread_mutex_lock(&lock);
	push(slot);
	pthread_mutex_unlock(&lock);
}

static void erase_registers(void)
{
#if defined(__x86_64__)
	/* None is kept across a call, and the compiler uses only the first 16. */
	if (__builtin_cpu_supports("avx512vl"))
		__asm__ volatile(".irp n,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
				 "vpxord %xmm\\n, %xmm\\n, %xmm\\n\n.endr");
	if (__builtin_cpu_supports("avx"))
		__asm__ volatile("vzeroupper");
	__asm__ volatile(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
			 "pxor %xmm\\n, %xmm\\n\n.endr");
#elif defined(__aarch64__)
	/* Registers 8 to 15 are the caller's, and have been put back. */
	__asm__ volatile(".irp n,0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
			 "movi v\\n\\().16b, #0\n.endr");
#endif
}

__attribute__((noinline, no_sanitize_address)) void secret_erase_traces(size_t stack_bytes)
{
	erase_registers();
	explicit_bzero(alloca(stack_bytes), stack_bytes);
}
