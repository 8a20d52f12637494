/* What the library leaves in device memory for a view's kernels.
 *
 * Kernels are compiled against this layout and the queue's, so both belong to the symbol version
 * of gnv_view_get(): a change to either needs a new version, with the old one kept. */
#ifndef GPUNVME_VIEW_H
#define GPUNVME_VIEW_H

#include "map.h"

#define GNV_CRC_TABLE_WORDS 1024U

/* Memory that the controller can fill. */
struct gnv_region {
	uint64_t address; /* as kernels know it */
	uint64_t len_bytes;
	uint64_t iova;
};

struct gnv_view_state {
	struct gnv_map map;
	const struct gnv_region *regions; /* sorted by address */
	uint32_t nregions;
	const uint32_t *crc_table;
	uint64_t timeout_ns;
	uint64_t flush_iova; /* if not 0, a block to read into before trusting peer DMA */

	/* Written by kernels. */
	__attribute__((aligned(128))) uint32_t error; /* the first errno */
	uint32_t timed_out;
	unsigned long long ncommands;
	unsigned long long bytes_in_place;
	unsigned long long bytes_staged;
};

/* The controller's name for `address`, or 0 if it has none. Then *len_bytes is left alone, and
 * otherwise cut at the region's end. */
GNV_INLINE uint64_t gnv_region_iova(const struct gnv_region *regions, uint32_t nregions,
				    uint64_t address, uint64_t *len_bytes)
{
	uint32_t low = 0, high = nregions;

	while (low < high) {
		uint32_t middle = (low + high) / 2;
		uint64_t into = address - regions[middle].address;

		if (address < regions[middle].address) {
			high = middle;
		} else if (into >= regions[middle].len_bytes) {
			low = middle + 1;
		} else {
			*len_bytes = gnv_min(*len_bytes, regions[middle].len_bytes - into);
			return regions[middle].iova + into;
		}
	}
	return 0;
}

/* Four tables of 256 words, for CRC32C by a word at a time. */
static inline void gnv_crc_table_init(uint32_t *table)
{
	for (uint32_t i = 0; i < 256; i++) {
		table[i] = i;
		for (int bit = 0; bit < 8; bit++)
			table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0x82f63b78 : 0);
	}
	for (uint32_t i = 256; i < GNV_CRC_TABLE_WORDS; i++)
		table[i] = table[i - 256] >> 8 ^ table[table[i - 256] & 0xff];
}

#endif
