/* The cipher in a host call whose leases have keys: OpenSSL for host memory, and for device memory
 * the library's kernel, to which this gives the keys. */
#ifndef GPU_HOST_CIPHER_H
#define GPU_HOST_CIPHER_H

#include "gpu/cuda/gpu.h"
#include "gpu/host/segment.h"

/* A GPU's copies of a list's keys. Zeroed, there are none. */
struct host_keys {
	struct gpu *gpu;
	struct gpu_scratch *memory;
	size_t count;
};

/* Gives the pending segments' keys, if it can, to the GPU that has the first device buffer, until
 * host_keys_drop(). Neither may be called inside a channel: setting a GPU up reads through it,
 * under a lock that both need. */
void host_keys_load(const struct host_terms *terms, struct host_segment *segments, size_t count,
		    struct host_keys *keys);
void host_keys_drop(const struct host_keys *keys);

static inline bool host_keys_are_in(const struct host_keys *keys, cuda_context context)
{
	return keys->memory && keys->memory->memory.device.context == context;
}

/* Checks a piece's blocks where they are, by the CPU, and decrypts them if there is a key. */
bool host_cipher_open(const struct lease *lease, const struct gnv_piece *piece, uint64_t off_bytes,
		      uint8_t *blocks);

/* Encrypts whole blocks by the CPU, and gives their checksums. */
int host_cipher_seal(const struct lease *lease, uint64_t off_bytes, uint8_t *dst,
		     const uint8_t *src, uint32_t nblocks, uint32_t *crcs);

#endif
