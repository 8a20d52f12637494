/* A session's state in one CUDA context. */
#include "gpu/gpu.h"

#include <errno.h>
#include <stdlib.h>

#include "gpu/error.h"
#include "gpu/gpu_keys.h"
#include "gpu/probe.h"
#include "gpu/view_tickets.h"
#include "gpunvme/crc.h"

#define DEFAULT_QUEUES 4U
#define DEFAULT_DEPTH 256U
#define BUFFER_BLOCKS 32U
#define ALL_BUFFERS 64U /* over a channel's queues */
#define MIN_SCRATCH_BYTES (16 * KIB)
#define MAX_SPARE_BYTES (64 * MIB)

/* From kernels_image.S. Empty if the library was built without nvcc. */
extern const char gpu_kernels[], gpu_kernels_end[];

static int finish(struct gpu *gpu, int err)
{
	return err ? err : CUDA(cuStreamSynchronize, gpu->stream);
}

int gpu_upload(struct gpu *gpu, void *dst, const void *src, size_t len_bytes)
{
	return finish(gpu, CUDA(cuMemcpyHtoDAsync_v2, (uintptr_t)dst, src, len_bytes, gpu->stream));
}

int gpu_download(struct gpu *gpu, void *dst, const void *src, size_t len_bytes)
{
	return finish(gpu, CUDA(cuMemcpyDtoHAsync_v2, dst, (uintptr_t)src, len_bytes, gpu->stream));
}

int gpu_zero(struct gpu *gpu, void *dst, size_t len_bytes)
{
	return finish(gpu, CUDA(cuMemsetD8Async, (uintptr_t)dst, 0, len_bytes, gpu->stream));
}

int gpu_scratch_take(struct gpu *gpu, size_t len_bytes, struct gpu_scratch **out)
{
	size_t size_bytes = MIN_SCRATCH_BYTES;
	int err;

	while (size_bytes < len_bytes)
		size_bytes = size_bytes < MAX_SPARE_BYTES ? 2 * size_bytes : len_bytes;
	SLIST_FOREACH(*out, &gpu->spare, link) {
		if ((*out)->memory.len_bytes == size_bytes) {
			SLIST_REMOVE(&gpu->spare, *out, gpu_scratch, link);
			return 0;
		}
	}
	*out = calloc(1, sizeof(**out));
	if (!*out)
		return fail_errno(-ENOMEM, "cannot make a view");
	err = memory_device_create(&(*out)->memory, size_bytes, false);
	if (err) {
		free(*out);
		*out = NULL;
	}
	return err;
}

static void scratch_destroy(struct gpu_scratch *scratch)
{
	memory_destroy(&scratch->mirror);
	memory_destroy(&scratch->memory);
	free(scratch);
}

void gpu_scratch_put(struct gpu *gpu, struct gpu_scratch *scratch)
{
	if (scratch && scratch->memory.len_bytes <= MAX_SPARE_BYTES)
		SLIST_INSERT_HEAD(&gpu->spare, scratch, link);
	else if (scratch)
		scratch_destroy(scratch);
}

static void drop_idle_channels(struct gpu *gpu)
{
	struct channel *channel, *next;

	for (channel = LIST_FIRST(&gpu->channels); channel; channel = next) {
		next = LIST_NEXT(channel, link);
		if (!channel->nusers) {
			LIST_REMOVE(channel, link);
			channel_destroy(channel);
		}
	}
}

static void gpu_destroy(struct gpu *gpu)
{
	struct gpu_scratch *scratch;

	drop_idle_channels(gpu);
	while ((scratch = SLIST_FIRST(&gpu->spare))) {
		SLIST_REMOVE_HEAD(&gpu->spare, link);
		scratch_destroy(scratch);
	}
	if (gpu->crc_table.ptr && memory_is_intact(&gpu->crc_table) &&
	    !cuda_driver.cuCtxPushCurrent_v2(gpu->crc_table.device.context)) {
		if (gpu->module)
			cuda_driver.cuModuleUnload(gpu->module);
		if (gpu->stream)
			cuda_driver.cuStreamDestroy_v2(gpu->stream);
		cuda_leave();
	}
	gpu_keys_destroy(gpu);
	memory_destroy(&gpu->crc_table);
	free(gpu);
}

bool gpu_has_failed(const struct gpu *gpu)
{
	int result;

	if (!memory_is_intact(&gpu->crc_table) ||
	    cuda_driver.cuCtxPushCurrent_v2(gpu->crc_table.device.context))
		return true;
	result = cuda_driver.cuStreamQuery(gpu->stream);
	cuda_leave();
	return result && result != CUDA_NOT_READY;
}

void gpu_destroy_all(struct session *session)
{
	struct gpu *gpu, *next;

	for (gpu = LIST_FIRST(&session->gpus); gpu; gpu = next) {
		next = LIST_NEXT(gpu, link);
		gpu_destroy(gpu);
	}
	LIST_INIT(&session->gpus);
}

static int find_kernels(struct gpu *gpu, cuda_module module)
{
	const struct {
		cuda_function *function;
		const char *name;
	} kernels[] = {
		{ &gpu->probe_kernel, "gnv_kernel_probe" },
		{ &gpu->checksum_kernel, "gnv_kernel_checksum" },
		{ &gpu->transfer_kernel, "gnv_kernel_transfer" },
		{ &gpu->gather_kernel, "gnv_kernel_gather" },
		{ &gpu->cipher_kernel, "gnv_kernel_cipher" },
	};
	int err = 0;

	for (size_t i = 0; i < ARRAY_SIZE(kernels) && !err; i++)
		err = CUDA(cuModuleGetFunction, kernels[i].function, module, kernels[i].name);
	for (size_t i = 0; i < ARRAY_SIZE(kernels) && err; i++)
		*kernels[i].function = NULL;
	return err;
}

/* Early, and not at their first launch: loading lazily waits for kernels that are running. */
int gpu_load_kernels(struct gpu *gpu)
{
	cuda_module module;
	int err;

	if (gpu->module)
		return 0;
	err = CUDA(cuModuleLoadData, &module, gpu_kernels);
	if (err && gpu_kernels_end - gpu_kernels <= 1)
		return fail(-ENOTSUP,
			    "libgpunvme was built without nvcc, so it has no kernels; rebuild it");
	if (err)
		return err;
	err = find_kernels(gpu, module);
	if (err)
		cuda_driver.cuModuleUnload(module);
	else
		gpu->module = module;
	return err;
}

static void explore_ssd_routes(struct gpu *gpu)
{
	int device, ordering = 0;

	if (gpu_load_kernels(gpu) || (gpu->session->hello.sends_keys && gpu_keys_prepare(gpu))) {
		gpu->path = PATH_PROXY;
		gpu->reason = gpu->why_no_peer_dma = *error_diag();
		return;
	}
	gpu->peer_dma = !probe_peer_dma(gpu);
	if (!gpu->peer_dma)
		gpu->why_no_peer_dma = *error_diag();
	if (!cuda_driver.cuCtxGetDevice(&device))
		cuda_driver.cuDeviceGetAttribute(&ordering, CUDA_WRITES_ORDERING, device);
	gpu->ordered = ordering >= CUDA_ORDERED_FOR_OWNER;
}

static int gpu_create(struct session *session, struct gpu **out)
{
	struct gpu *gpu = calloc(1, sizeof(*gpu));
	uint32_t table[GNV_CRC_TABLE_WORDS];
	int err;

	if (!gpu)
		return fail_errno(-ENOMEM, "cannot set the GPU up");
	gpu->session = session;
	gpu->path = session->path;
	gnv_crc_table_init(table);
	err = memory_device_create(&gpu->crc_table, sizeof(table), false);
	if (!err)
		err = CUDA(cuStreamCreate, &gpu->stream, CUDA_NON_BLOCKING);
	if (!err)
		err = gpu_upload(gpu, gpu->crc_table.ptr, table, sizeof(table));
	if (err) {
		gpu_destroy(gpu);
		return err;
	}
	if (session->hello.is_ssd)
		explore_ssd_routes(gpu);
	else
		gpu_load_kernels(gpu);
	LIST_INSERT_HEAD(&session->gpus, gpu, link);
	*out = gpu;
	return 0;
}

int gpu_get(struct session *session, cuda_context context, struct gpu **out)
{
	struct gpu *gpu;

	LIST_FOREACH(gpu, &session->gpus, link) {
		if (gpu->crc_table.device.context != context)
			continue;
		if (memory_is_intact(&gpu->crc_table)) {
			*out = gpu;
			return 0;
		}
		drop_idle_channels(gpu); /* the context was reset; a buffer may still point here */
	}
	return gpu_create(session, out);
}

static int make_channel(struct gpu *gpu, uint32_t nqueues, uint32_t depth, struct channel **out)
{
	uint32_t nall = nqueues * gpu->session->hello.nmembers;
	struct channel_shape shape = {
		.nqueues = nqueues,
		.depth = depth,
		.nbuffers = MIN(MIN(depth - 1, GNV_MAX_BUFFERS), div_round_up(ALL_BUFFERS, nall)),
		.buffer_blocks = BUFFER_BLOCKS,
		.rings_ssd = gpu->path == PATH_DIRECT,
		.data_in_gpu = gpu->peer_dma,
		.sq_in_gpu = gpu->peer_dma && !gpu->ordered,
	};
	int err = channel_create(gpu->session, gpu, &shape, out);

	if (err && err != -EBUSY && err != -EPERM && shape.data_in_gpu) { /* BAR1 may be full */
		shape.data_in_gpu = shape.sq_in_gpu = false;
		err = channel_create(gpu->session, gpu, &shape, out);
	}
	if (err || !gpu->session->hello.is_ssd)
		return err;
	err = probe_kernel(*out);
	if (err)
		channel_destroy(*out);
	return err;
}

/* A route that CUDA forbids, or that fails its probe, is not tried again. A lack may pass. */
static int make_best_channel(struct gpu *gpu, uint32_t nqueues, uint32_t depth,
			     struct channel **out)
{
	if (!gpu->session->hello.is_ssd)
		return make_channel(gpu, nqueues, depth, out);
	while (gpu->path < PATH_PROXY) {
		int err = make_channel(gpu, nqueues, depth, out);

		if (err == -EBUSY && nqueues > 1) {
			nqueues /= 2;
			continue;
		}
		if (err != -EPERM && err != -ENOTSUP)
			return err;
		gpu->reason = *error_diag();
		gpu->path++;
	}
	return fail(-ENOTSUP, "%s", gpu->reason.text);
}

/* Kernels note a timeout in the queue itself, and the host hears of it only when a view is put. */
static bool can_share(struct channel *channel, const struct gnv_view_options *options)
{
	const struct gnv_queue *queues = (const struct gnv_queue *)channel->gpu_queues.ptr;
	uint32_t failed = 0;

	if (memcmp(&channel->options, options, sizeof(*options)) != 0)
		return false;
	for (uint32_t i = 0; channel->nusers && i < channel->nqueues && !failed; i++)
		if (gpu_download(channel->gpu, &failed, &queues[i].failed, sizeof(failed)))
			return false;
	if (failed || !channel_is_usable(channel))
		return false;
	return channel->nusers || !view_tickets_reclaim(channel);
}

int gpu_enter_channel(struct gpu *gpu, struct gnv_view_options options, struct channel **out)
{
	struct channel *channel;
	int err;

	options.size = sizeof(options);
	options.cache_bytes = 0;
	options.nqueues = options.nqueues ?: MAX(DEFAULT_QUEUES / gpu->session->hello.nmembers, 1);
	options.queue_depth = options.queue_depth ?: DEFAULT_DEPTH;
	LIST_FOREACH(channel, &gpu->channels, link)
		if (can_share(channel, &options))
			break;
	if (!channel) {
		drop_idle_channels(gpu);
		err = make_best_channel(gpu, options.nqueues, options.queue_depth, &channel);
		if (err)
			return err;
		channel->options = options;
		LIST_INSERT_HEAD(&gpu->channels, channel, link);
	}
	channel->nusers++;
	if (!channel->shape.rings_ssd)
		session_count_polling(gpu->session, 1);
	*out = channel;
	return 0;
}

void gpu_leave_channel(struct channel *channel)
{
	if (!channel->shape.rings_ssd)
		session_count_polling(channel->session, -1);
	if (--channel->nusers || channel_is_usable(channel))
		return;
	LIST_REMOVE(channel, link);
	channel_destroy(channel);
}
