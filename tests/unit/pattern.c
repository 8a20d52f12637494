/* Repeatable test data. Needs nothing from Check, so benchmarks and guest programs use it too. */
#include <string.h>

#include "tests/unit/unit.h"

uint64_t unit_random(uint64_t *state)
{
	uint64_t x = *state += 0x9e3779b97f4a7c15;

	x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
	x = (x ^ x >> 27) * 0x94d049bb133111eb;
	return x ^ x >> 31;
}

void unit_pattern(void *buf, size_t len_bytes, uint64_t off_bytes, uint64_t salt)
{
	char *out = buf;

	while (len_bytes) {
		uint64_t state = off_bytes / 8 + (salt << 44);
		uint64_t word = unit_random(&state);
		size_t skip = off_bytes % 8;
		size_t len = 8 - skip < len_bytes ? 8 - skip : len_bytes;

		if (len == 8)
			memcpy(out, &word, 8);
		else
			memcpy(out, (char *)&word + skip, len);
		out += len;
		off_bytes += len;
		len_bytes -= len;
	}
}
