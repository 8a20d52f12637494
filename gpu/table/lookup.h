/* What the host and the kernel of gnv_table_enqueue() tell each other.
 *
 * A graph replays a kernel with the arguments that it captured. So whatever an update of the table
 * changes is not among them, but in pinned host memory: the board. */
#ifndef GPU_TABLE_LOOKUP_H
#define GPU_TABLE_LOOKUP_H

#include "gpu/table/cache.h"
#include "gpunvme.h"

#define TABLE_POISON 0xff /* a NaN in every float type of CUDA's, and -1 in an integer */

struct table_part {
	uint64_t first_row;
	uint64_t off_bytes;
	uint32_t file; /* among the table's, each of which is there once */
};

struct table_snapshot {
	gnv_view view;          /* zeroed if there is none */
	volatile uint64_t base; /* of the cache's tags */
};

struct table_board {
	/* The host's. It fills the idle snapshot, turns to it, and puts the other's view once no
	 * warp is using that. */
	uint32_t current;
	uint32_t nchanges; /* the daemon's count, as of which the current snapshot is the latest */
	struct table_snapshot snapshots[2];

	/* Kernels set these, and the host clears them. */
	uint32_t error; /* an errno */
	uint32_t timed_out;
	uint32_t met_bad_index;
	volatile int64_t bad_index;
};

/* In device memory. */
struct table_tally {
	unsigned long long hits;
	unsigned long long misses;
	uint32_t nusers[2]; /* warps, of each snapshot */
};

/* The kernel's argument. */
struct table_lookup {
	struct table_board *board;
	struct table_tally *tally;
	const struct table_part *parts;
	uint64_t nparts;
	uint64_t nrows;
	struct row_cache cache;
	uint64_t timeout_ns;

	const uint32_t *nchanges; /* the daemon's count; NULL unless the launch is captured */
	const void *indices;
	uint64_t nindices;
	uint8_t *dst;
	uint32_t index_bytes;
	uint32_t warp_rows; /* how many a warp takes at a time */
};

GNV_INLINE int64_t table_index_at(const void *indices, uint32_t index_bytes, uint64_t position)
{
	return index_bytes == sizeof(int32_t) ? ((const int32_t *)indices)[position]
					      : ((const int64_t *)indices)[position];
}

/* The part that has a row of the table. */
GNV_INLINE const struct table_part *table_part_of(const struct table_part *parts, uint64_t nparts,
						  uint64_t row)
{
	while (nparts > 1) {
		uint64_t half = nparts / 2;

		parts += parts[half].first_row <= row ? half : 0;
		nparts -= half;
	}
	return parts;
}

#endif
