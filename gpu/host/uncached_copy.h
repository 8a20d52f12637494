/* A copy after which neither side will be read again soon. */
#ifndef GPU_HOST_UNCACHED_COPY_H
#define GPU_HOST_UNCACHED_COPY_H

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* memcpy() bypasses the cache only for many megabytes at once, and we copy a buffer at a time.
 * Through the cache, each line of `dst` would first be read from memory. */
static inline void uncached_copy(uint8_t *dst, const uint8_t *src, size_t len_bytes)
{
	size_t done = 0;

#ifdef __SSE2__
	const size_t line = 64, ahead = 2048, head = -(uintptr_t)dst % line;

	if (len_bytes >= head + ahead) {
		memcpy(dst, src, head);
		for (done = head; done + line <= len_bytes; done += line) {
			/* Into L2. A non-temporal prefetch halves the speed on Xeons. */
			__builtin_prefetch(src + done + ahead, 0, 2);
			for (size_t at = done; at < done + line; at += sizeof(__m128i))
				_mm_stream_si128((__m128i *)(dst + at),
						 _mm_loadu_si128((const __m128i *)(src + at)));
		}
		_mm_sfence(); /* these stores are not ordered with later ones */
	}
#endif
	memcpy(dst + done, src + done, len_bytes - done);
}

#endif
