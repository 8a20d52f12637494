/* A copy after which neither side will be read again soon. */
#ifndef GPU_HOST_UNCACHED_COPY_H
#define GPU_HOST_UNCACHED_COPY_H

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>

/* All loads come first. One that follows a streaming store to the same offset in another page waits
 * for that store, which makes a copy into malloc()'s memory ten times slower. */
static inline void stream_line(__m128i *dst, const __m128i *src)
{
	__m128i a = _mm_loadu_si128(src), b = _mm_loadu_si128(src + 1);
	__m128i c = _mm_loadu_si128(src + 2), d = _mm_loadu_si128(src + 3);

	_mm_stream_si128(dst, a);
	_mm_stream_si128(dst + 1, b);
	_mm_stream_si128(dst + 2, c);
	_mm_stream_si128(dst + 3, d);
}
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
			stream_line((__m128i *)(dst + done), (const __m128i *)(src + done));
		}
		_mm_sfence(); /* these stores are not ordered with later ones */
	}
#endif
	memcpy(dst + done, src + done, len_bytes - done);
}

#endif
