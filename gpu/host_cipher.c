/* Runs the cipher for host calls. A GPU has the key only for the length of a call. */
#include "gpu/host_cipher.h"

#include "gpu/error.h"
#include "gpu/gpu_keys.h"

#define WARP_THREADS 32U

void host_cipher_end(struct host_call *call)
{
	struct session *session = call->channel->session;

	if (call->key_memory) {
		pthread_mutex_lock(&session->gpu_lock);
		gpu_keys_drop(call->key_gpu, call->key_memory, 1);
		pthread_mutex_unlock(&session->gpu_lock);
	}
	call->key_memory = NULL;
}

static int load_key(struct host_call *call, cuda_context context)
{
	struct session *session = call->channel->session;
	int err;

	if (call->key_memory && call->key_memory->memory.device.context == context)
		return 0;
	host_cipher_end(call);
	pthread_mutex_lock(&session->gpu_lock);
	err = gpu_get(session, context, &call->key_gpu);
	if (!err && !call->key_gpu->key_staging)
		err = fail(-ENOTSUP, "%s", call->key_gpu->reason.text);
	err = err ?: gpu_keys_load(call->key_gpu, &call->job.lease, 1, &call->key_memory);
	pthread_mutex_unlock(&session->gpu_lock);
	return err;
}

/* CUDA refuses a copy that runs past the end of an allocation, but a kernel would just go on. */
bool host_cipher_reaches(struct host_call *call, const uint8_t *ptr, uint64_t len_bytes)
{
	struct cuda_memory first = cuda_identify(ptr);
	uint8_t *address;

	return first.context && cuda_identify(ptr + len_bytes - 1).id == first.id &&
	       !memory_kernel_address(&call->channel->host_memory, &address) &&
	       !load_key(call, first.context);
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
	const struct gnv_xts_key *key = gpu_keys_at(call->key_memory);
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
	return CUDA(cuLaunchKernel, call->key_gpu->cipher_kernel, piece->nblocks, 1, 1,
		    WARP_THREADS, 1, 1, 0, CUDA_THREAD_STREAM, args, NULL);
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
