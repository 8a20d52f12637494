/* What a GPU thread does to the bytes themselves: copy, zero and checksum. */
#ifndef GPUNVME_BYTES_H
#define GPUNVME_BYTES_H

#include "arch.h"
#include "nvme.h"

GNV_INLINE void gnv_store_16(uint8_t *dst, uint4 value)
{
	uint32_t words[4] = { value.x, value.y, value.z, value.w };

	if ((uintptr_t)dst % 16 == 0) {
		*(uint4 *)dst = value;
	} else if ((uintptr_t)dst % 4 == 0) {
		for (int i = 0; i < 4; i++)
			((uint32_t *)dst)[i] = words[i];
	} else {
		for (int i = 0; i < 16; i++)
			dst[i] = (uint8_t)(words[i / 4] >> 8 * (i % 4));
	}
}

/* Staging may be across the bus, where a load costs a round trip and a store nothing. So the
 * source sets the alignment, and two loads are in flight at a time. */
GNV_INLINE void gnv_copy(uint8_t *dst, const uint8_t *src, uint32_t len_bytes)
{
	for (; len_bytes && (uintptr_t)src % 16; len_bytes--)
		*dst++ = *src++;
	for (; len_bytes >= 32; len_bytes -= 32, src += 32, dst += 32) {
		uint4 first = ((const uint4 *)src)[0], second = ((const uint4 *)src)[1];

		gnv_store_16(dst, first);
		gnv_store_16(dst + 16, second);
	}
	if (len_bytes >= 16) {
		gnv_store_16(dst, *(const uint4 *)src);
		len_bytes -= 16, src += 16, dst += 16;
	}
	while (len_bytes--)
		*dst++ = *src++;
}

GNV_INLINE void gnv_zero(uint8_t *dst, uint64_t len_bytes)
{
	const uint4 zeros = { 0, 0, 0, 0 };

	for (; len_bytes && (uintptr_t)dst % 16; len_bytes--)
		*dst++ = 0;
	for (; len_bytes >= 16; len_bytes -= 16, dst += 16)
		*(uint4 *)dst = zeros;
	while (len_bytes--)
		*dst++ = 0;
}

GNV_INLINE uint32_t gnv_crc_word(const uint32_t *table, uint32_t crc, uint32_t word)
{
	crc ^= word;
	return table[768 + (crc & 0xff)] ^ table[512 + (crc >> 8 & 0xff)] ^
	       table[256 + (crc >> 16 & 0xff)] ^ table[crc >> 24];
}

/* CRC32C of a dword-aligned block, with the table that gnv_crc_table_init() makes. */
GNV_INLINE uint32_t gnv_crc_block(const uint32_t *table, const uint8_t *block)
{
	const uint8_t *end = block + GNV_BLOCK_BYTES;
	uint32_t crc = ~0U;

	if ((uintptr_t)block % 16) {
		for (; block < end; block += 4)
			crc = gnv_crc_word(table, crc, *(const uint32_t *)block);
	}
	for (; block < end; block += 16) {
		uint4 value = *(const uint4 *)block;

		crc = gnv_crc_word(table, gnv_crc_word(table, crc, value.x), value.y);
		crc = gnv_crc_word(table, gnv_crc_word(table, crc, value.z), value.w);
	}
	return ~crc;
}

#endif
