/* Host or device memory, and its name on a session's controller. */
#ifndef GPU_MEMORY_MEMORY_H
#define GPU_MEMORY_MEMORY_H

#include "gpu/cuda/pointer.h"
#include "gpu/session/session.h"

#define GPU_PAGE_BYTES (64U << 10)
#define MEMORY_TABLE_BYTES (2U << 20)

/* Part of the program's memory that it can unmap, and map anew, by itself. */
struct chunk {
	uint8_t *ptr;
	unsigned long long id;
};

/* Zeroed, it is empty. */
struct memory {
	uint8_t *ptr; /* for device memory, an address that the CPU must not follow */
	size_t len_bytes;

	/* The part that a controller can reach, if iova is not 0. */
	struct session *session;
	uint8_t *dma_ptr;
	size_t dma_bytes;
	uint64_t iova;

	struct dma_region shared; /* host memory that we made */
	struct cuda_pin pin;
	struct cuda_memory device; /* its context is NULL for host memory */
	cuda_address allocation;   /* device memory that we made */
	struct chunk *chunks;      /* after the first, which `device` describes; by address */
	size_t nchunks;
	/* While device memory has an iova: keeps it in the BAR if the daemon dies. */
	int dma_buf_fd;
};

/* Zeroed shared memory, mapped for the session's controller. It is near `nodes`, or if that is 0
 * near the session's devices. */
int memory_host_create(struct memory *memory, struct session *session, size_t len_bytes,
		       node_set nodes);

/* Host memory near the current context's GPU, which it can copy to and from asynchronously. Above
 * MEMORY_TABLE_BYTES it keeps its descriptor, so that the daemon can be asked to fill it. */
int memory_pinned_create(struct memory *memory, size_t len_bytes);

/* Memory of the current context. With `whole_pages` it is fit for memory_device_map(). */
int memory_device_create(struct memory *memory, size_t len_bytes, bool whole_pages);

/* The program's own memory, of any kind. */
int memory_borrow(struct memory *memory, void *ptr, size_t len_bytes);

/* Lets the session's SSDs reach the whole GPU pages in device memory. Needs its context current. */
int memory_device_map(struct memory *memory, struct session *session);

/* False once device memory has been freed behind our back, alone or with its context. */
bool memory_is_intact(const struct memory *memory);

/* The same for the part of it that a range overlaps. `id` is cuda_identify()'s for `ptr`. */
bool memory_is_intact_at(const struct memory *memory, const void *ptr, size_t len_bytes,
			 unsigned long long id);

/* Where kernels of the current context find memory->ptr. */
int memory_kernel_address(struct memory *memory, uint8_t **address);

/* No queue or command may name it. Frees only what we made. */
void memory_destroy(struct memory *memory);

#endif
