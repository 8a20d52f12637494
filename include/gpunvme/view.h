/* What the library leaves in device memory for a view's kernels. abi.h guards this layout. */
#ifndef GPUNVME_VIEW_H
#define GPUNVME_VIEW_H

#include "abi.h"
#include "counters.h"
#include "map.h"
#include "span.h"
#include "xts.h"

#define GNV_CACHE_WAYS 8U

/* Memory that the controller can reach. */
struct gnv_region {
	uint64_t address; /* as kernels know it */
	uint64_t len_bytes;
	uint64_t iova;
};

/* A view's use of one queue, which other views may share. */
struct gnv_port { /* NOLINT(clang-analyzer-optin.performance.Padding): a line that never changes */
	struct gnv_queue *queue;
	uint64_t timeout_ns;
	const uint32_t *pulse; /* if not NULL, only time in which it moves counts as waiting */
	uint64_t flush_iova;   /* if not 0, a block to read into before trusting peer DMA */
	uint16_t crdt[3];      /* see gnv_retry_delay_ms() */

	__attribute__((aligned(128)))
	uint32_t unawaited[GNV_MAX_DEPTH / 32]; /* a bit for each slot */
	struct gnv_counters counters;
};

/* The lines in which a block may be cached. See cache.h. */
struct __attribute__((aligned(32))) gnv_cache_set {
	uint64_t tags[GNV_CACHE_WAYS]; /* the block's number in the view, plus 1; or 0 */
	uint32_t states[GNV_CACHE_WAYS];
	uint32_t uses[GNV_CACHE_WAYS];
	uint32_t lock; /* held to give a line a new tag */
	uint32_t hand; /* lock */
};

struct gnv_cache {
	struct gnv_cache_set *sets;
	uint8_t *lines; /* a block for each way of each set */
	uint32_t nsets; /* 0 if there is no cache */
};

/* What has been written to a file. Bits and checksums count from the range's first whole block. */
struct gnv_writes {
	struct gnv_span span;
	uint32_t *written;
	uint32_t *locked; /* while a thread writes the block */
	uint32_t *crcs;   /* NULL where the controller computes them; may be in host memory */
	uint8_t *edges;   /* a block's room for the head, and one for the tail */
	uint32_t edges_written[2];
};

enum gnv_edge {
	GNV_EDGE_HEAD,
	GNV_EDGE_TAIL,
};

/* Why a call failed. gnv_fault_errno() is what the call returns. */
enum gnv_fault {
	GNV_FAULT_NONE,
	GNV_FAULT_READ,
	GNV_FAULT_WRITE,
	GNV_FAULT_NO_SPACE,
	GNV_FAULT_TIMEOUT,
	GNV_FAULT_NEGATIVE,
	GNV_FAULT_RAGGED,
	GNV_FAULT_OUTSIDE,
	GNV_FAULT_WRITE_ONLY,
	GNV_FAULT_READ_ONLY,
	GNV_FAULT_NO_FILE,
	GNV_FAULT_NO_ROW,
	GNV_FAULT_BEFORE,
	GNV_FAULT_NO_CIPHER,
};

struct gnv_view_state { /* NOLINT(clang-analyzer-optin.performance.Padding): as in a port */
	struct gnv_abi abi;
	const struct gnv_file_state *files; /* and after the last, one that refuses everything */
	uint64_t nfiles;
	struct gnv_port *ports; /* member by member */
	uint32_t nports;
	uint32_t nregions;
	const struct gnv_region *regions; /* sorted by address */
	const uint32_t *crc_table;
	struct gnv_cache cache;
	uint32_t *alarm; /* in host memory, or NULL; a timeout sets it */

	/* Written by kernels. */
	__attribute__((aligned(128))) uint32_t fault; /* the first */
	uint32_t error;                               /* and its errno */
	uint32_t timed_out;
	uint32_t used; /* some kernel has made a call */
};

/* One file of a view. A gnv_view points to one. */
struct gnv_file_state {
	struct gnv_view_state *view;
	struct gnv_map map;
	uint64_t start_bytes;      /* of the range that may be read; the map's size is its end */
	struct gnv_writes *writes; /* NULL unless it may be written */
	uint64_t first_block; /* numbers its blocks in the view, after those of earlier files */
	const struct gnv_xts_key *key; /* what its blocks are encrypted with, or NULL */
	uint32_t read_fault;           /* if not 0, why it cannot be read */
	uint32_t write_fault;
};

#ifndef __CUDACC_RTC__
static_assert(offsetof(struct gnv_file_state, view) == 0 &&
		      offsetof(struct gnv_view_state, abi) == 0,
	      "kernels of every version look here");
#endif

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

#endif
