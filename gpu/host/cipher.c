/* Runs the cipher for host calls. A GPU has the keys only for the length of a call. */
#include "gpu/host/cipher.h"

#include <stdlib.h>

#include "gpu/cuda/keys.h"
#include "gpu/error.h"
#include "gpu/host/feed.h"

static bool needs_key(const struct host_segment *segment)
{
	return segment->result == HOST_PENDING && segment->lease && segment->lease->key;
}

static cuda_context first_context(const struct host_terms *terms,
				  const struct host_segment *segments, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		struct feed feed;

		feed_open(&feed, terms, &segments[i],
			  needs_key(&segments[i]) ? segments[i].len_bytes : 0);
		for (; feed.left_bytes; feed_skip(&feed, feed.len_bytes)) {
			cuda_context context = cuda_identify(feed.ptr, 0).context;

			if (context)
				return context;
		}
	}
	return NULL;
}

/* Neighbours of one file share a copy. */
static bool starts_key(const struct lease *last, const struct lease *lease)
{
	return !last || memcmp(last->key, lease->key, sizeof(*lease->key)) != 0;
}

static void load(struct host_segment *segments, size_t count, struct host_keys *keys)
{
	struct lease **leases = calloc(count, sizeof(*leases)), *last = NULL;
	size_t nloaded = 0;

	if (!leases)
		return;
	for (size_t i = 0; i < count; i++)
		if (needs_key(&segments[i]) && starts_key(last, segments[i].lease))
			last = leases[keys->count++] = segments[i].lease;
	gpu_keys_load(keys->gpu, leases, keys->count, &keys->memory);
	for (size_t i = 0; keys->memory && i < count; i++) {
		if (!needs_key(&segments[i]))
			continue;
		nloaded += starts_key(nloaded ? leases[nloaded - 1] : NULL, segments[i].lease);
		segments[i].key = gpu_keys_at(keys->memory) + nloaded - 1;
	}
	free(leases);
}

void host_keys_load(const struct host_terms *terms, struct host_segment *segments, size_t count,
		    struct host_keys *keys)
{
	struct session *session = terms->session;
	cuda_context context = session->hello.sends_keys && !terms->host_only
				       ? first_context(terms, segments, count)
				       : NULL;

	*keys = (struct host_keys){ 0 };
	if (!context || cuda_enter(context))
		return;
	pthread_mutex_lock(&session->gpu_lock);
	if (!gpu_get(session, context, &keys->gpu) && keys->gpu->key_staging)
		load(segments, count, keys);
	pthread_mutex_unlock(&session->gpu_lock);
	cuda_leave();
}

void host_keys_drop(const struct host_keys *keys)
{
	if (!keys->memory)
		return;
	pthread_mutex_lock(&keys->gpu->session->gpu_lock);
	gpu_keys_drop(keys->gpu, keys->memory, keys->count);
	pthread_mutex_unlock(&keys->gpu->session->gpu_lock);
}

bool host_cipher_open(const struct lease *lease, const struct gnv_piece *piece, uint64_t off_bytes,
		      uint8_t *blocks)
{
	struct cipher *cipher = cipher_start(lease->key, CIPHER_DECRYPT);
	uint64_t ngood =
		cipher_open(cipher, off_bytes / GNV_BLOCK_BYTES, blocks, blocks, piece->nblocks,
			    lease->map.crcs ? lease->map.crcs + piece->first_crc : NULL);

	cipher_put(cipher);
	return ngood == piece->nblocks;
}

int host_cipher_seal(const struct lease *lease, uint64_t off_bytes, uint8_t *dst,
		     const uint8_t *src, uint32_t nblocks, uint32_t *crcs)
{
	struct cipher *cipher = cipher_start(lease->key, CIPHER_ENCRYPT);
	int err = cipher_seal(cipher, off_bytes / GNV_BLOCK_BYTES, dst, src, nblocks, crcs);

	cipher_put(cipher);
	return err ? fail(err, "OpenSSL cannot encrypt with the file's key") : 0;
}
