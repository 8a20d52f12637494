/* A session's state in one CUDA context. */
#include "gpu/cuda/gpu.h"

#include <errno.h>
#include <stdlib.h>

#include "gpu/cuda/keys.h"
#include "gpu/error.h"
#include "gpu/session/probe.h"
#include "gpunvme/crc.h"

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

static void scratch_destroy(struct gpu_scratch *scratch)
{
	memory_destroy(&scratch->memory);
	free(scratch);
}

static int scratch_take(struct gpu *gpu, size_t len_bytes, bool pinned, struct gpu_scratch **out)
{
	size_t size_bytes = MAX(MIN_SCRATCH_BYTES, (size_t)getpagesize());
	int err;

	while (size_bytes < len_bytes)
		size_bytes = size_bytes < MAX_SPARE_BYTES ? 2 * size_bytes : len_bytes;
	SLIST_FOREACH(*out, &gpu->spare, link) {
		if ((*out)->memory.len_bytes == size_bytes &&
		    pinned == !(*out)->memory.allocation) {
			SLIST_REMOVE(&gpu->spare, *out, gpu_scratch, link);
			return 0;
		}
	}
	*out = calloc(1, sizeof(**out));
	if (!*out)
		return fail_errno(-ENOMEM, "cannot keep track of more GPU memory");
	err = pinned ? memory_pinned_create(&(*out)->memory, size_bytes)
		     : memory_device_create(&(*out)->memory, size_bytes, false);
	err = err ?: memory_kernel_address(&(*out)->memory, &(*out)->address);
	if (err) {
		scratch_destroy(*out);
		*out = NULL;
	}
	return err;
}

int gpu_scratch_take(struct gpu *gpu, size_t len_bytes, struct gpu_scratch **out)
{
	return scratch_take(gpu, len_bytes, false, out);
}

int gpu_pinned_take(struct gpu *gpu, size_t len_bytes, struct gpu_scratch **out)
{
	return scratch_take(gpu, len_bytes, true, out);
}

void gpu_scratch_put(struct gpu *gpu, struct gpu_scratch *scratch)
{
	if (scratch && !scratch->spoiled && scratch->memory.len_bytes <= MAX_SPARE_BYTES)
		SLIST_INSERT_HEAD(&gpu->spare, scratch, link);
	else if (scratch)
		scratch_destroy(scratch);
}

static void gpu_destroy(struct gpu *gpu)
{
	struct gpu_scratch *scratch;

	gpu_drop_idle_channels(gpu);
	while ((scratch = SLIST_FIRST(&gpu->spare))) {
		SLIST_REMOVE_HEAD(&gpu->spare, link);
		scratch_destroy(scratch);
	}
	if (gpu->crc_table.ptr && memory_is_intact(&gpu->crc_table) &&
	    !cuda_driver.cuCtxPushCurrent_v2(gpu->context)) {
		if (gpu->module)
			CUDA_RESULT(cuModuleUnload, gpu->module);
		if (gpu->stream)
			CUDA_RESULT(cuStreamDestroy_v2, gpu->stream);
		cuda_leave();
	}
	gpu_keys_destroy(gpu);
	memory_destroy(&gpu->crc_table);
	free(gpu);
}

bool gpu_has_failed(const struct gpu *gpu)
{
	int result;

	if (!memory_is_intact(&gpu->crc_table) || cuda_driver.cuCtxPushCurrent_v2(gpu->context))
		return true;
	result = CUDA_RESULT(cuStreamQuery, gpu->stream);
	cuda_leave();
	return result && result != CUDA_NOT_READY && !cuda_is_capture_error(result);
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
		{ &gpu->blocks_kernel, "gnv_kernel_blocks" },
		{ &gpu->transfer_kernel, "gnv_kernel_transfer" },
		{ &gpu->gather_kernel, "gnv_kernel_gather" },
		{ &gpu->table_kernel, "gnv_kernel_table" },
	};
	int err = 0;

	for (size_t i = 0; i < ARRAY_SIZE(kernels) && !err; i++)
		err = CUDA(cuModuleGetFunction, kernels[i].function, module, kernels[i].name);
	for (size_t i = 0; i < ARRAY_SIZE(kernels) && err; i++)
		*kernels[i].function = NULL;
	return err;
}

/* Called early, and not at a first launch, since loading waits for kernels that are running. */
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
		CUDA_RESULT(cuModuleUnload, module);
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

static int gpu_create(struct session *session, cuda_context context, struct gpu **out)
{
	struct gpu *gpu = calloc(1, sizeof(*gpu));
	uint32_t table[GNV_CRC_TABLE_WORDS];
	int err;

	if (!gpu)
		return fail_errno(-ENOMEM, "cannot set the GPU up");
	gpu->session = session;
	gpu->context = context;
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
		if (gpu->context != context)
			continue;
		if (memory_is_intact(&gpu->crc_table)) {
			*out = gpu;
			return 0;
		}
		/* The context was reset, but a buffer may still point here. */
		gpu_drop_idle_channels(gpu);
	}
	/* A stopped daemon would fail the probe, and cost the GPU its direct access for good. */
	return session->ops->ping(session) ?: gpu_create(session, context, out);
}
