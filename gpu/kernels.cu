/* The library's own kernels. */
#include "gpunvme/read.h"

/* Thread i reads block i of a view of known bytes. The view records any failure. */
extern "C" __global__ void gnv_kernel_probe(struct gnv_view_state *view)
{
	uint8_t byte;

	gnv_view_read(view, &byte, 1, (int64_t)threadIdx.x * GNV_BLOCK_BYTES);
}

/* Thread i gives the checksum of block i, which the CPU cannot see. */
extern "C" __global__ void gnv_kernel_checksum(const uint8_t *data, const uint32_t *table,
					       uint32_t *crcs)
{
	crcs[threadIdx.x] = gnv_crc_block(table, data + (size_t)threadIdx.x * GNV_BLOCK_BYTES);
}
