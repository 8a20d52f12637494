/* Runs the cipher for host calls. A GPU has the key only for the length of a call. */
#include "gpu/host/cipher.h"

#include "gpu/cuda/keys.h"
#include "gpu/error.h"

#define WARP_THREADS 32U

bool host_cipher_load(struct lease *lease, const void *ptr, struct host_key *key)
{
	cuda_context context = cuda_identify(ptr, 0).context;
	struct session *session = lease->session;

	if (!context || cuda_enter(context))
		return context;
	pthread_mutex_lock(&session->gpu_lock);
	if (!gpu_get(session, context, &key->gpu) && key->gpu->key_staging)
		gpu_keys_load(key->gpu, &lease, 1, &key->memory);
	pthread_mutex_unlock(&session->gpu_lock);
	cuda_leave();
	return true;
}

void host_cipher_drop(const struct host_key *key)
{
	if (!key->memory)
		return;
	pthread_mutex_lock(&key->gpu->session->gpu_lock);
	gpu_keys_drop(key->gpu, key->memory, 1);
	pthread_mutex_unlock(&key->gpu->session->gpu_lock);
}

bool host_cipher_reaches(struct host_call *call)
{
	uint8_t *address;

	return host_cipher_runs_in(call, call->visit->context) &&
	       !memory_kernel_address(&call->channel->host_memory, &address);
}

uint32_t *host_cipher_checksums(const struct host_command *command)
{
	return (uint32_t *)((uint64_t *)command->queue->prp_lists.ptr +
			    (size_t)command->slot * GNV_PRP_ENTRIES);
}

int host_cipher_launch(struct host_call *call, const struct host_command *command,
		       enum cipher_direction direction, bool summed)
{
	struct memory *shared = &call->channel->host_memory;
	const struct gnv_piece *piece = &command->piece;
	struct gnv_cipher_job job = {
		.buf = command->ptr,
		.blocks = command->ptr,
		.off_bytes = command->off_bytes,
		.len_bytes = (uint32_t)piece->len_bytes,
	};
	const struct gnv_xts_key *key = gpu_keys_at(call->key.memory);
	uint32_t encrypt = direction == CIPHER_ENCRYPT;
	void *args[] = { &job, &key, &encrypt };
	uint8_t *base;
	int err = memory_kernel_address(shared, &base);

	if (err)
		return err;
	if (summed)
		job.crcs = (uint32_t *)(base +
					((uint8_t *)host_cipher_checksums(command) - shared->ptr));
	if (piece->kind == GNV_PIECE_STAGED)
		job.blocks = base + (host_staging(command) - shared->ptr);
	return CUDA(cuLaunchKernel, call->key.gpu->cipher_kernel, piece->nblocks, 1, 1,
		    WARP_THREADS, 1, 1, 0, call->visit->stream, args, NULL);
}

bool host_cipher_open(const struct host_call *call, const struct host_command *command,
		      uint8_t *blocks)
{
	const struct gnv_piece *piece = &command->piece;
	struct cipher *cipher = cipher_start(call->job.lease->key, CIPHER_DECRYPT);
	uint64_t ngood = cipher_open(cipher, command->off_bytes / GNV_BLOCK_BYTES, blocks, blocks,
				     piece->nblocks,
				     call->map.crcs ? call->map.crcs + piece->first_crc : NULL);

	cipher_put(cipher);
	return ngood == piece->nblocks;
}

int host_cipher_seal(const struct host_call *call, const struct host_command *command,
		     const uint8_t *src, uint32_t *crcs)
{
	struct cipher *cipher = cipher_start(call->job.lease->key, CIPHER_ENCRYPT);
	int err = cipher_seal(cipher, command->off_bytes / GNV_BLOCK_BYTES, host_staging(command),
			      src, command->piece.nblocks, crcs);

	cipher_put(cipher);
	return err ? fail(err, "OpenSSL cannot encrypt with the file's key") : 0;
}
