/* What a session keeps for each CUDA context: the library's kernels, what the probes found, and
 * the queues of its views. Every call but gpu_destroy_all() needs that context current, and those
 * that take or change something need the session's gpu_lock. */
#ifndef GPU_CUDA_GPU_H
#define GPU_CUDA_GPU_H

#include "gpu/session/channel.h"

struct gpu {
	struct session *session;
	cuda_context context; /* a green context's memory may name another */
	LIST_ENTRY(gpu) link;
	struct memory crc_table; /* also tells whether the context has been reset */
	cuda_stream stream;      /* ours, so that setting a view up waits for no kernel */

	/* NULL unless gpu_load_kernels() has succeeded. */
	cuda_module module;
	cuda_function probe_kernel;
	cuda_function blocks_kernel;
	cuda_function transfer_kernel;
	cuda_function gather_kernel;
	cuda_function table_kernel;

	/* On the SSDs' own queues only. */
	bool peer_dma;      /* the SSDs can write to its memory */
	bool ordered;       /* and kernels see those writes in order */
	enum path path;     /* the best that has not failed */
	struct diag reason; /* for that path */
	struct diag why_no_peer_dma;

	/* If leases have keys, and its kernels can use them. See keys.h. */
	struct gnv_xts_key *key_staging;
	struct cuda_pin key_pin;
	struct memory aes_table;

	LIST_HEAD(, channel) channels;
	SLIST_HEAD(, gpu_scratch) spare;
};

/* Device memory for a view, or pinned host memory. Freeing either waits for every kernel, so all
 * but huge ones are kept. */
struct gpu_scratch {
	struct memory memory;
	uint8_t *address; /* as kernels know it */
	bool spoiled;     /* a daemon that did not answer may yet write to it, so it is not kept */
	SLIST_ENTRY(gpu_scratch) link;
};

int gpu_get(struct session *session, cuda_context context, struct gpu **out);
void gpu_destroy_all(struct session *session);

/* Whether its context has met a fatal error, or been reset. It needs no lock or context. */
bool gpu_has_failed(const struct gpu *gpu);

/* gpu_get() has tried already, but it ignores a failure. Call this before a launch. */
int gpu_load_kernels(struct gpu *gpu);

int gpu_scratch_take(struct gpu *gpu, size_t len_bytes, struct gpu_scratch **out);
int gpu_pinned_take(struct gpu *gpu, size_t len_bytes, struct gpu_scratch **out);
void gpu_scratch_put(struct gpu *gpu, struct gpu_scratch *scratch);

/* All three return when it is done. */
int gpu_upload(struct gpu *gpu, void *dst, const void *src, size_t len_bytes);
int gpu_download(struct gpu *gpu, void *dst, const void *src, size_t len_bytes);
int gpu_zero(struct gpu *gpu, void *dst, size_t len_bytes);

/* From channels.c. Entering gives proven queues, by the best path that works. */
int gpu_enter_channel(struct gpu *gpu, struct gnv_view_options options, struct channel **out);
void gpu_leave_channel(struct channel *channel);
void gpu_drop_idle_channels(struct gpu *gpu);

/* One of a channel's queues, in device memory. */
static inline struct gnv_queue *gpu_queue(const struct channel *channel, uint32_t index)
{
	return (struct gnv_queue *)channel->gpu_queues.ptr + index;
}

#endif
