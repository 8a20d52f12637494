/* The cipher in a host call whose lease has a key: OpenSSL for host memory, and the library's
 * kernel for device memory. The kernel's work is done once the visit's stream is. */
#ifndef GPU_HOST_CIPHER_H
#define GPU_HOST_CIPHER_H

#include "gpu/cuda/gpu.h"
#include "gpu/host/call.h"

/* Gives a lease's key to the GPU that has `ptr`, if it can, until host_cipher_drop(). Returns false
 * if `ptr` is not device memory. Neither may be called inside a channel: setting a GPU up reads
 * through it, under a lock that both need. */
bool host_cipher_load(struct lease *lease, const void *ptr, struct host_key *key);
void host_cipher_drop(const struct host_key *key);

static inline bool host_cipher_runs_in(const struct host_call *call, cuda_context context)
{
	return call->key.memory && call->key.memory->memory.device.context == context;
}

/* Whether the kernel can work on the memory of the context that is visited. If not, the CPU must do
 * the cipher, and CUDA the copy. */
bool host_cipher_reaches(struct host_call *call);

/* Moves a command's bytes between the caller's memory and the blocks that the SSD reads or fills.
 * If `summed`, the blocks' checksums are then at host_cipher_checksums(). */
int host_cipher_launch(struct host_call *call, const struct host_command *command,
		       enum cipher_direction direction, bool summed);

/* They borrow the slot's PRP list, so the command must have completed, or be unsent. */
uint32_t *host_cipher_checksums(const struct host_command *command);

/* Checks a command's blocks where they are, by the CPU, and decrypts them if there is a key. */
bool host_cipher_open(const struct host_call *call, const struct host_command *command,
		      uint8_t *blocks);

/* Encrypts a command's blocks from `src` to its staging, by the CPU, and gives their checksums. */
int host_cipher_seal(const struct host_call *call, const struct host_command *command,
		     const uint8_t *src, uint32_t *crcs);

#endif
