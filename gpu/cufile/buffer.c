/* Registered buffers. cuFile registers memory with no file, and gpunvme with a volume, so a buffer
 * waits for its first transfer on a path where that helps. */
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "gpu/cufile/dropin.h"

struct buffer {
	uintptr_t base;
	size_t len_bytes;
	unsigned epoch;
	enum {
		WAITING,
		ATTACHED,
		STAGED
	} state;
	LIST_ENTRY(buffer) link; /* while it waits */
};

static void *by_base; /* for tsearch() */
static LIST_HEAD(, buffer) waiting;
static atomic_size_t nwaiting;

/* Guards the three above, and is held across gnv_mem_*(), so a fork must not wait for it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* libgpunvme forgets its buffers too. */
static void in_child(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	by_base = NULL;
	LIST_INIT(&waiting);
	nwaiting = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

static int compare_bases(const void *left, const void *right)
{
	const struct buffer *a = left, *b = right;

	return (a->base > b->base) - (a->base < b->base);
}

static void stop_waiting(struct buffer *buffer)
{
	LIST_REMOVE(buffer, link);
	nwaiting--;
	buffer->state = STAGED;
}

void buffer_attach(gnv_file *file, const void *ptr)
{
	struct buffer *buffer;

	if (!nwaiting)
		return;
	pthread_mutex_lock(&lock);
	LIST_FOREACH(buffer, &waiting, link) {
		if ((uintptr_t)ptr - buffer->base >= buffer->len_bytes)
			continue;
		stop_waiting(buffer);
		if (gnv_mem_register(file, (void *)buffer->base, buffer->len_bytes))
			dropin_log("transfers of the buffer at %p are staged: %s",
				   (void *)buffer->base, gnv_last_error());
		else
			buffer->state = ATTACHED;
		break;
	}
	pthread_mutex_unlock(&lock);
}

/* Both need the lock. */
static struct buffer *find(const void *base)
{
	struct buffer key = { .base = (uintptr_t)base };
	struct buffer **found = tfind(&key, &by_base, compare_bases);

	return found ? *found : NULL;
}

static void forget(struct buffer *buffer)
{
	if (buffer->state == WAITING)
		stop_waiting(buffer);
	if (buffer->state == ATTACHED)
		gnv_mem_free((void *)buffer->base);
	tdelete(buffer, &by_base, compare_bases);
	free(buffer);
}

static bool add(const void *base, size_t len_bytes)
{
	struct buffer *buffer = malloc(sizeof(*buffer));

	if (!buffer)
		return false;
	*buffer = (struct buffer){ (uintptr_t)base, len_bytes, dropin_epoch(), .state = WAITING };
	if (!tsearch(buffer, &by_base, compare_bases)) {
		free(buffer);
		return false;
	}
	LIST_INSERT_HEAD(&waiting, buffer, link);
	nwaiting++;
	return true;
}

/* The flags are about RDMA, which gpunvme does not use. */
struct dropin_status cuFileBufRegister(const void *base, size_t len_bytes, int flags)
{
	struct dropin_status status = DROPIN_OK;
	struct buffer *old;

	(void)flags;
	if (!base || !len_bytes || len_bytes > UINTPTR_MAX - (uintptr_t)base)
		return STATS_COUNT(buffers_made, dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL,
							       "not a range of memory"));
	pthread_mutex_lock(&lock);
	old = find(base);
	if (old && old->epoch == dropin_epoch()) {
		status = dropin_refuse(__func__, DROPIN_BUFFER_EXISTS, EEXIST,
				       "the buffer is registered already");
	} else {
		if (old)
			forget(old);
		if (!add(base, len_bytes))
			status = dropin_refuse(__func__, DROPIN_INTERNAL, ENOMEM, "out of memory");
	}
	pthread_mutex_unlock(&lock);
	stats_count_buffer(base, len_bytes, !status.code);
	return STATS_COUNT(buffers_made, status);
}

struct dropin_status cuFileBufDeregister(const void *base)
{
	struct dropin_status status = DROPIN_OK;
	struct buffer *buffer;

	if (!base)
		return STATS_COUNT(buffers_ended, dropin_refuse(__func__, DROPIN_BAD_VALUE, EINVAL,
								"the buffer is NULL"));
	pthread_mutex_lock(&lock);
	buffer = find(base);
	if (buffer)
		forget(buffer);
	else
		status = dropin_refuse(__func__, DROPIN_NO_BUFFER, EINVAL, "no such buffer");
	pthread_mutex_unlock(&lock);
	stats_count_buffer(base, 0, !status.code);
	return STATS_COUNT(buffers_ended, status);
}
