/* The buffers that the program has allocated or registered, by address. */
#ifndef GPU_MEMORY_BUFFERS_H
#define GPU_MEMORY_BUFFERS_H

#include "gpu/cuda/pointer.h"
#include "gpu/session/channel.h"
#include "gpunvme/view.h"

/* The caller's memory in a host call. Zeroed, it is host memory that must be staged. */
struct target {
	cuda_context context;     /* NULL for host memory */
	struct gpu *gpu;          /* if it is device memory with a region */
	struct gnv_region region; /* that the controller can fill; may be empty */
	size_t room_bytes;        /* if it is device memory: that the transfer may use */
	bool unreachable;
	bool unmapped;
};

/* With no region, so it must be staged. */
static inline struct target target_of(struct cuda_memory memory)
{
	return (struct target){ .context = memory.context,
				.room_bytes = memory.room_bytes,
				.unreachable = memory.unreachable,
				.unmapped = memory.unmapped };
}

/* The result is good for a transfer of up to `len_bytes`. */
struct target buffers_identify(const struct session *session, const void *ptr, size_t len_bytes);

/* The same, and quicker, for memory that cannot be CUDA's. */
struct target buffers_identify_host(const struct session *session, const void *ptr);

/* Before any byte moves. CUDA checks each copy alone, and DMA not at all, so a later piece of a
 * transfer could reach the next allocation. */
int target_check(const struct target *target, size_t len_bytes);

/* Gives the length of a caller's scatter list, or what is wrong with it. */
ssize_t buffers_check_list(const struct iovec *iov, size_t niov);

/* The buffers that one view fills in place. They last until it is put, even if they are freed. */
struct buffer_set {
	struct gnv_region *regions;
	struct buffer **buffers;
	uint32_t count;
};

/* Takes those that overlap a range of addresses. Needs the channel's context current. */
int buffers_collect(const struct channel *channel, const void *start, size_t len_bytes,
		    struct buffer_set *set);
void buffers_release(struct buffer_set *set);

#endif
