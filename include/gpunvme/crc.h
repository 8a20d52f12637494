/* CRC32C of a block, by one thread or by a warp.
 *
 * A warp loads a block in rows of 512 bytes, 16 to a lane. A CRC is linear, so each lane takes that
 * of the block with the other lanes' bytes zeroed, and the XOR of the 32 is the block's. */
#ifndef GPUNVME_CRC_H
#define GPUNVME_CRC_H

#include "arch.h"
#include "nvme.h"

#define GNV_CRC_POLYNOMIAL 0x82f63b78U
#define GNV_UNIT_BYTES 16U
#define GNV_ROW_BYTES (32 * GNV_UNIT_BYTES)

/* The table starts with 4 by 256 words that move a CRC on by 4 bytes. Then come: */
#define GNV_CRC_SKIP 1024U  /* the same, over the other lanes' part of a row */
#define GNV_CRC_LANES 2048U /* for each lane, the factor that moves it to the block's end */
#define GNV_CRC_ZEROS 2080U /* the CRC of a block of zeros */
#define GNV_CRC_TABLE_WORDS 2081U

GNV_HOST_INLINE uint32_t gnv_crc_over_zeros(const uint32_t *table, uint32_t crc, uint32_t len_bytes)
{
	while (len_bytes--)
		crc = crc >> 8 ^ table[crc & 0xff];
	return crc;
}

GNV_HOST_INLINE void gnv_crc_table_init(uint32_t *table)
{
	for (uint32_t i = 0; i < 256; i++) {
		table[i] = i;
		for (int bit = 0; bit < 8; bit++)
			table[i] = table[i] >> 1 ^ (table[i] & 1 ? GNV_CRC_POLYNOMIAL : 0);
	}
	for (uint32_t i = 256; i < GNV_CRC_SKIP; i++)
		table[i] = gnv_crc_over_zeros(table, table[i - 256], 1);
	for (uint32_t i = 0; i < 1024; i++) {
		uint32_t *skip = &table[GNV_CRC_SKIP + i];

		*skip = i < 256 ? gnv_crc_over_zeros(table, i, GNV_ROW_BYTES - GNV_UNIT_BYTES - 3)
				: gnv_crc_over_zeros(table, skip[-256], 1);
	}
	for (uint32_t lane = 0; lane < 32; lane++)
		table[GNV_CRC_LANES + lane] =
			gnv_crc_over_zeros(table, 1U << 31, (31 - lane) * GNV_UNIT_BYTES);
	table[GNV_CRC_ZEROS] = ~gnv_crc_over_zeros(table, ~0U, GNV_BLOCK_BYTES);
}

GNV_INLINE uint32_t gnv_crc_advance(const uint32_t *part, uint32_t crc)
{
	return part[768 + (crc & 0xff)] ^ part[512 + (crc >> 8 & 0xff)] ^
	       part[256 + (crc >> 16 & 0xff)] ^ part[crc >> 24];
}

GNV_INLINE uint32_t gnv_crc_multiply(uint32_t crc, uint32_t factor)
{
	uint32_t product = 0;

	for (; factor; factor <<= 1) {
		product ^= factor >> 31 ? crc : 0;
		crc = crc >> 1 ^ (crc & 1 ? GNV_CRC_POLYNOMIAL : 0);
	}
	return product;
}

#endif
