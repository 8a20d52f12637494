/* The gnv_mem_*() calls, and the table behind them. */
#include "gpu/memory/buffers.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "gpu/cuda/gpu.h"
#include "gpu/error.h"
#include "gpu/file.h"
#include "gpu/stream/reaper.h"

struct buffer {
	struct memory memory;
	struct session *session;
	struct gpu *gpu; /* if the SSDs can reach it, and it is device memory */
	atomic_uint nrefs;
};

static pthread_rwlock_t table_lock = PTHREAD_RWLOCK_INITIALIZER;
static struct buffer **table; /* sorted by address */
static atomic_size_t ntable;  /* may be read without the lock */

/* The child has none of the buffers, and its new mappings may land where they were. */
static void in_child(void)
{
	table_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
	table = NULL;
	ntable = 0;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

/* The index of the first buffer that ends after `ptr`. */
static size_t search(const void *ptr)
{
	size_t low = 0, high = ntable;

	while (low < high) {
		size_t middle = (low + high) / 2;
		const struct memory *memory = &table[middle]->memory;

		if ((uintptr_t)memory->ptr + memory->len_bytes <= (uintptr_t)ptr)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* The first buffer that overlaps a range, or NULL. */
static struct buffer *find(const void *ptr, size_t len_bytes)
{
	size_t at = search(ptr);

	if (at == ntable || (uintptr_t)table[at]->memory.ptr >= (uintptr_t)ptr + len_bytes)
		return NULL;
	return table[at];
}

static void unlist(struct buffer *buffer)
{
	size_t at = search(buffer->memory.ptr);

	memmove(&table[at], &table[at + 1], (--ntable - at) * sizeof(*table));
}

static void destroy(struct buffer *buffer)
{
	memory_destroy(&buffer->memory);
	session_release(buffer->session);
	free(buffer);
}

static void release(struct buffer *buffer)
{
	if (buffer->nrefs-- == 1)
		destroy(buffer);
}

/* Needs the lock. */
static int list(struct buffer *buffer)
{
	struct buffer **grown = reallocarray(table, ntable + 1, sizeof(*table));
	size_t at;

	if (!grown)
		return fail_errno(-ENOMEM, "cannot keep another buffer");
	table = grown;
	at = search(buffer->memory.ptr);
	memmove(&table[at + 1], &table[at], (ntable++ - at) * sizeof(*table));
	table[at] = buffer;
	return 0;
}

/* A buffer in the way whose memory has since been freed gives up its place. */
static int add(struct buffer *buffer)
{
	const struct memory *memory = &buffer->memory;
	struct buffer *other;
	int err = 0;

	do {
		pthread_rwlock_wrlock(&table_lock);
		other = find(memory->ptr, memory->len_bytes);
		if (!other)
			err = list(buffer);
		else if (memory->shared.ptr || memory->allocation ||
			 !memory_is_intact(&other->memory))
			unlist(other);
		else
			err = fail(-EEXIST, "part of that memory is a buffer already");
		pthread_rwlock_unlock(&table_lock);
		if (other && !err)
			release(other);
	} while (other && !err);
	return err;
}

static struct gnv_region region_of(const struct memory *memory)
{
	return (struct gnv_region){ (uintptr_t)memory->dma_ptr, memory->dma_bytes, memory->iova };
}

static struct target identify(const struct session *session, const void *ptr, size_t len_bytes,
			      struct cuda_memory device)
{
	struct target target = target_of(device);
	const struct buffer *buffer;

	if (session->path == PATH_LOCAL) {
		if (!device.context)
			target.region.len_bytes = UINT64_MAX; /* every address is its own name */
		return target;
	}
	if (!ntable)
		return target;
	pthread_rwlock_rdlock(&table_lock);
	buffer = find(ptr, 1);
	/* Another ID means that it was freed, and that the address now leads to other pages. */
	if (buffer && buffer->session == session &&
	    memory_is_intact_at(&buffer->memory, ptr, len_bytes, device.id)) {
		target.gpu = buffer->gpu;
		target.region = region_of(&buffer->memory);
	}
	pthread_rwlock_unlock(&table_lock);
	return target;
}

struct target buffers_identify(const struct session *session, const void *ptr, size_t len_bytes)
{
	return identify(session, ptr, len_bytes, cuda_identify(ptr, len_bytes));
}

struct target buffers_identify_host(const struct session *session, const void *ptr)
{
	return identify(session, ptr, 1, (struct cuda_memory){ 0 });
}

int target_check(const struct target *target, size_t len_bytes)
{
	if (target->unreachable)
		return fail(-EIO,
			    "the buffer is not host memory, and CUDA has failed in this process");
	if (target->unmapped || (target->context && len_bytes > target->room_bytes))
		return fail(-EFAULT, "the transfer runs past the end of the device buffer");
	return 0;
}

ssize_t buffers_check_list(const struct iovec *iov, size_t niov)
{
	size_t total = 0;

	if (!iov && niov)
		return fail(-EFAULT, "the list of buffers is NULL");
	for (size_t i = 0; i < niov; i++) {
		if (iov[i].iov_len > SSIZE_MAX - total)
			return fail(-EINVAL, "the length is above SSIZE_MAX");
		if (!iov[i].iov_base && iov[i].iov_len)
			return fail(-EFAULT, "the buffer is NULL");
		total += iov[i].iov_len;
	}
	return (ssize_t)total;
}

/* Only data that goes to the same memory as the CQ is sure to arrive before its CQE. */
static bool fills_in_place(const struct channel *channel, const struct buffer *buffer)
{
	if (buffer->session != channel->session || !buffer->memory.iova)
		return false;
	if (!channel->shape.data_in_gpu)
		return !buffer->memory.device.context;
	return buffer->gpu == channel->gpu && memory_is_intact(&buffer->memory);
}

static int by_address(const void *left, const void *right)
{
	const struct gnv_region *a = left, *b = right;

	return (a->address > b->address) - (a->address < b->address);
}

/* Needs the lock. */
static void collect(const struct channel *channel, size_t first, size_t end, struct buffer_set *set)
{
	for (size_t i = first; i < end; i++) {
		struct memory *memory = &table[i]->memory;
		struct gnv_region region = region_of(memory);
		uint8_t *address;

		if (!fills_in_place(channel, table[i]) || memory_kernel_address(memory, &address))
			continue;
		region.address += (uintptr_t)address - (uintptr_t)memory->ptr;
		table[i]->nrefs++;
		set->buffers[set->count] = table[i];
		set->regions[set->count++] = region;
	}
	qsort(set->regions, set->count, sizeof(*set->regions), by_address);
}

int buffers_collect(const struct channel *channel, const void *start, size_t len_bytes,
		    struct buffer_set *set)
{
	size_t first, end;

	pthread_rwlock_rdlock(&table_lock);
	first = end = search(start);
	while (end < ntable &&
	       MAX((uintptr_t)table[end]->memory.ptr, (uintptr_t)start) - (uintptr_t)start <
		       len_bytes)
		end++;
	set->regions = calloc(end - first + 1, sizeof(*set->regions));
	set->buffers = calloc(end - first + 1, sizeof(*set->buffers));
	if (set->regions && set->buffers)
		collect(channel, first, end, set);
	pthread_rwlock_unlock(&table_lock);
	return set->regions && set->buffers ? 0 : fail_errno(-ENOMEM, "cannot make a view");
}

void buffers_release(struct buffer_set *set)
{
	while (set->count)
		release(set->buffers[--set->count]);
	free(set->regions);
	free(set->buffers);
}

/* Device memory that the SSDs cannot reach is still good memory: reads into it are staged. */
static int map_device_memory(struct buffer *buffer, bool required)
{
	struct session *session = buffer->session;
	struct memory *memory = &buffer->memory;
	struct gpu *gpu;
	int err;

	if (!session->hello.is_ssd)
		return 0;
	err = cuda_enter(memory->device.context);
	if (err)
		return err;
	pthread_mutex_lock(&session->gpu_lock);
	err = gpu_get(session, memory->device.context, &gpu);
	pthread_mutex_unlock(&session->gpu_lock);
	if (!err && !gpu->peer_dma)
		err = fail(-ENOTSUP, "%s", gpu->why_no_peer_dma.text);
	if (!err && memory->device.managed)
		err = fail(-ENOTSUP, "an SSD cannot write to managed memory, which moves");
	if (!err)
		err = memory_device_map(memory, session);
	if (!err)
		buffer->gpu = gpu;
	cuda_leave();
	return required ? err : 0;
}

static int begin_buffer(gnv_file *file, size_t n, struct buffer **out)
{
	int err = file_attach(file);

	if (err)
		return err;
	if (!n)
		return fail(-EINVAL, "a buffer cannot be empty");
	*out = calloc(1, sizeof(**out));
	if (!*out)
		return fail_errno(-ENOMEM, "cannot keep another buffer");
	(*out)->nrefs = 1;
	(*out)->session = file->session;
	session_hold(file->session);
	return 0;
}

static int end_buffer(gnv_file *file, struct buffer *buffer, int err)
{
	if (!err && buffer->memory.device.context)
		err = map_device_memory(buffer, file->flags & GNV_REQUIRE_DIRECT);
	if (!err)
		err = add(buffer);
	if (err)
		destroy(buffer);
	return err;
}

int gnv_mem_alloc(gnv_file *file, size_t n, enum gnv_memory memory, void **out)
{
	struct buffer *buffer;
	cuda_context context;
	void *ptr;
	int err;

	if (!out || (memory != GNV_MEMORY_HOST && memory != GNV_MEMORY_DEVICE))
		return fail(-EINVAL,
			    "gnv_mem_alloc: no place for the result, or an unknown memory");
	*out = NULL;
	err = begin_buffer(file, n, &buffer);
	if (err)
		return err;
	if (memory == GNV_MEMORY_HOST)
		err = memory_host_create(&buffer->memory, buffer->session, n, 0);
	else
		err = cuda_current(&context) ?: memory_device_create(&buffer->memory, n, true);
	ptr = buffer->memory.ptr;
	err = end_buffer(file, buffer, err);
	*out = err ? NULL : ptr;
	return err;
}

int gnv_mem_register(gnv_file *file, void *buf, size_t n)
{
	struct buffer *buffer;
	int err;

	if (!buf || n > UINTPTR_MAX - (uintptr_t)buf)
		return fail(-EFAULT, "gnv_mem_register: that is not a range of memory");
	err = begin_buffer(file, n, &buffer);
	if (err)
		return err;
	return end_buffer(file, buffer, memory_borrow(&buffer->memory, buf, n));
}

int gnv_mem_device_pointer(void *ptr, void **out)
{
	struct buffer *buffer;
	cuda_context context;
	uint8_t *address;
	int err = out ? cuda_current(&context) : fail(-EINVAL, "no place for the result");

	if (err)
		return err;
	pthread_rwlock_rdlock(&table_lock);
	buffer = find(ptr, 1);
	err = buffer ? memory_kernel_address(&buffer->memory, &address)
		     : fail(-EINVAL, "%p is not in a buffer", ptr);
	if (!err)
		*out = address + ((uint8_t *)ptr - buffer->memory.ptr);
	pthread_rwlock_unlock(&table_lock);
	return err;
}

int gnv_mem_free(void *buf)
{
	struct buffer *buffer;

	if (!buf)
		return 0;
	stream_reaper_catch_up(); /* or a transfer that has ended could keep the memory */
	pthread_rwlock_wrlock(&table_lock);
	buffer = find(buf, 1);
	if (buffer && buffer->memory.ptr == buf)
		unlist(buffer);
	else
		buffer = NULL;
	pthread_rwlock_unlock(&table_lock);
	if (!buffer)
		return fail(-EINVAL, "%p is not the start of a buffer", buf);
	release(buffer);
	return 0;
}
