/* What GPU threads do to the bytes themselves: copy, checksum and zero.
 *
 * With `wide`, all 32 lanes of a warp make the call with the same arguments, and share the work so
 * that their accesses coalesce. */
#ifndef GPUNVME_BYTES_H
#define GPUNVME_BYTES_H

#include "crc.h"

#define GNV_UNITS_IN_FLIGHT 4U

GNV_INLINE uint4 gnv_unit_load(const uint8_t *src)
{
	uint32_t words[4] = { 0, 0, 0, 0 };

	if ((uintptr_t)src % 16 == 0)
		return *(const uint4 *)src;
	if ((uintptr_t)src % 4 == 0) {
		for (int i = 0; i < 4; i++)
			words[i] = ((const uint32_t *)src)[i];
	} else {
		for (int i = 0; i < 16; i++)
			words[i / 4] |= (uint32_t)src[i] << 8 * (i % 4);
	}
	return make_uint4(words[0], words[1], words[2], words[3]);
}

/* Stores those of the 16 bytes whose index is at least `from` and less than `to`. */
GNV_INLINE void gnv_unit_store(uint8_t *dst, uint4 value, int32_t from, int32_t to)
{
	uint32_t words[4] = { value.x, value.y, value.z, value.w };
	bool whole = from <= 0 && to >= 16;

	if (whole && (uintptr_t)dst % 16 == 0) {
		*(uint4 *)dst = value;
	} else if ((uintptr_t)dst % 4 == 0 && (whole || (from | to) % 4 == 0)) {
		for (int i = 0; i < 4; i++)
			if (from <= 4 * i && 4 * i < to)
				((uint32_t *)dst)[i] = words[i];
	} else {
		for (int i = 0; i < 16; i++)
			if (from <= i && i < to)
				dst[i] = (uint8_t)(words[i / 4] >> 8 * (i % 4));
	}
}

GNV_INLINE uint32_t gnv_unit_crc(bool wide, const uint32_t *table, uint32_t crc, uint4 value)
{
	if (wide)
		crc = gnv_crc_advance(table + GNV_CRC_SKIP, crc);
	crc = gnv_crc_advance(table, gnv_crc_advance(table, crc ^ value.x) ^ value.y);
	return gnv_crc_advance(table, gnv_crc_advance(table, crc ^ value.z) ^ value.w);
}

GNV_INLINE uint32_t gnv_crc_finish(bool wide, const uint32_t *table, uint32_t crc)
{
	if (table && wide)
		crc = gnv_warp_xor(gnv_crc_multiply(crc, table[GNV_CRC_LANES + gnv_lane()]));
	return table ? crc ^ table[GNV_CRC_ZEROS] : 0;
}

/* One pass over a block, of which `src` has all. It copies bytes `from` up to `to` to the same
 * place in the block that would start at `dst`; and with a table, returns the CRC32C of all that it
 * loaded, or else 0. The source may be across the bus, so several loads are in flight at once. */
GNV_INLINE uint32_t gnv_block_pass(bool wide, const uint32_t *table, uintptr_t dst,
				   const uint8_t *src, uint32_t from, uint32_t to)
{
	uint32_t step = wide ? GNV_ROW_BYTES : GNV_UNIT_BYTES, crc = 0;
	uint32_t at = (table ? 0 : from - from % step) + (wide ? gnv_lane() * GNV_UNIT_BYTES : 0);
	uint32_t end = table ? GNV_BLOCK_BYTES : to;

	while (at < end) {
		uint4 units[GNV_UNITS_IN_FLIGHT] = {};
		uint32_t nunits = GNV_UNITS_IN_FLIGHT;

		if ((uintptr_t)src % GNV_UNIT_BYTES == 0) {
			for (uint32_t i = 0; i < GNV_UNITS_IN_FLIGHT; i++)
				if (at + i * step < end)
					units[i] = *(const uint4 *)(src + at + (size_t)i * step);
		} else { /* a misaligned unit takes 4 or 16 loads by itself */
			units[0] = gnv_unit_load(src + at);
			nunits = 1;
		}
		GNV_ROLLED
		for (; nunits && at < end; nunits--, at += step) {
			uint4 value = units[0];

			for (uint32_t i = 1; i < GNV_UNITS_IN_FLIGHT; i++)
				units[i - 1] = units[i]; /* registers cannot be indexed */
			if (table)
				crc = gnv_unit_crc(wide, table, crc, value);
			if (at < to && at + GNV_UNIT_BYTES > from)
				gnv_unit_store((uint8_t *)(dst + at), value, (int32_t)(from - at),
					       (int32_t)(to - at));
		}
	}
	return gnv_crc_finish(wide, table, crc);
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

#endif
