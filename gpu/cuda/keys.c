/* Uploads and erases keys. */
#include "gpu/cuda/keys.h"

#include "common/crypto/secret.h"
#include "gpu/cuda/xts_key.h"
#include "gpu/error.h"

#define STAGED_KEYS 16
#define STAGING_BYTES (STAGED_KEYS * sizeof(struct gnv_xts_key))

int gpu_keys_prepare(struct gpu *gpu)
{
	uint32_t table[XTS_TABLE_WORDS];
	uint8_t *address;
	int err;

	gpu->key_staging = secret_alloc(STAGING_BYTES);
	if (!gpu->key_staging)
		return secret_explain(error_diag());
	xts_fill_table(table);
	err = cuda_pin(&gpu->key_pin, gpu->key_staging, STAGING_BYTES, 0, &address);
	err = err ?: memory_device_create(&gpu->aes_table, sizeof(table), false);
	err = err ?: gpu_upload(gpu, gpu->aes_table.ptr, table, sizeof(table));
	if (err)
		gpu_keys_destroy(gpu);
	return err;
}

void gpu_keys_destroy(struct gpu *gpu)
{
	memory_destroy(&gpu->aes_table);
	if (cuda_unpin(&gpu->key_pin, gpu->key_staging))
		secret_free(gpu->key_staging);
	gpu->key_staging = NULL;
}

void gpu_keys_expand(const struct gpu *gpu, const struct lease *lease, struct gnv_xts_key *out)
{
	if (lease->key)
		xts_expand(lease->key, (const uint32_t *)gpu->aes_table.ptr, out);
}

int gpu_keys_load(struct gpu *gpu, struct lease *const *leases, size_t nleases,
		  struct gpu_scratch **out)
{
	const size_t key_bytes = sizeof(struct gnv_xts_key);
	int err = gpu_scratch_take(gpu, nleases * key_bytes, out);

	for (size_t first = 0; first < nleases && !err; first += STAGED_KEYS) {
		size_t count = MIN(nleases - first, STAGED_KEYS);

		for (size_t i = 0; i < count; i++)
			gpu_keys_expand(gpu, leases[first + i], &gpu->key_staging[i]);
		err = gpu_upload(gpu, gpu_keys_at(*out) + first, gpu->key_staging,
				 count * key_bytes);
		explicit_bzero(gpu->key_staging, count * key_bytes);
	}
	if (err) {
		gpu_keys_drop(gpu, *out, nleases);
		*out = NULL;
	}
	return err;
}

/* It reports nothing, since it runs while another error may be on its way to the caller. */
void gpu_keys_erase(struct gpu *gpu, struct gnv_xts_key *keys, size_t nkeys)
{
	if (!memory_is_intact(&gpu->aes_table) ||
	    cuda_driver.cuCtxPushCurrent_v2(gpu->aes_table.device.context))
		return;
	if (!CUDA_RESULT(cuMemsetD8Async, (uintptr_t)keys, 0, nkeys * sizeof(*keys), gpu->stream))
		CUDA_RESULT(cuStreamSynchronize, gpu->stream);
	cuda_leave();
}

void gpu_keys_drop(struct gpu *gpu, struct gpu_scratch *keys, size_t nkeys)
{
	if (keys)
		gpu_keys_erase(gpu, gpu_keys_at(keys), nkeys);
	gpu_scratch_put(gpu, keys);
}
