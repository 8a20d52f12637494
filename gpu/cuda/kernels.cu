/* The library's own kernels. Their views record any failure. */
#include "block_job.h"
#include "gpu/table/kernel.cuh"
#include "gpunvme.h"
#include "gpunvme/call.h"
#include "transfer.cuh"

/* Thread i reads block i of a view of known bytes. */
extern "C" __global__ void gnv_kernel_probe(const struct gnv_file_state *file)
{
	uint8_t byte;

	gnv_call(GNV_BY_THREAD, false, file, &byte, 1, (int64_t)threadIdx.x * GNV_BLOCK_BYTES);
}

/* A warp for each job, on a block that the CPU cannot see. */
extern "C" __global__ void gnv_kernel_blocks(struct gnv_block_job *jobs, uint32_t njobs,
					     const uint32_t *table, uint32_t encrypt)
{
	uint32_t index = (blockIdx.x * blockDim.x + threadIdx.x) / warpSize;

	if (index >= njobs)
		return;
	const struct gnv_block_job job = jobs[index];

	if (job.key) {
		const struct gnv_cipher_job cipher = { &job.key,      job.buf,
						       job.block,     &jobs[index].crc,
						       job.off_bytes, job.len_bytes };

		gnv_cipher_pass(true, encrypt ? GNV_CIPHER_ENCRYPT : GNV_CIPHER_DECRYPT, &cipher);
	} else {
		uint32_t crc = gnv_block_pass(true, table, 0, job.block, 0, 0);

		if (!gnv_lane())
			jobs[index].crc = crc;
	}
}

/* One of `nparts` of the row at a position in the list. It is empty if the index is wrong. */
GNV_INLINE struct gnv_request gather_request(const struct gnv_file_state *file,
					     const struct gnv_rows *rows, uint64_t position,
					     uint32_t part, uint32_t nparts)
{
	int64_t index = table_index_at(rows->indices, rows->index_bytes, position);
	struct gnv_request request = { file, (uint8_t *)rows->dst + position * rows->row_bytes,
				       rows->first_off + (uint64_t)index * rows->stride_bytes,
				       rows->row_bytes, 0 };

	if ((uint64_t)index < rows->nrows) {
		gnv_request_share(&request, part, nparts);
	} else {
		gnv_view_fail(file->view, GNV_FAULT_NO_ROW);
		request.off_bytes = request.len_bytes = 0;
	}
	return request;
}

/* A lane for each part of each row. `rows` has been checked, and has its defaults. */
extern "C" __global__ void gnv_kernel_gather(const struct gnv_file_state *file,
					     struct gnv_rows rows, uint32_t nparts)
{
	uint64_t nitems = rows.nindices * nparts, nthreads = (uint64_t)gridDim.x * blockDim.x;

	for (uint64_t item = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x;
	     item - gnv_lane() < nitems; item += nthreads) {
		struct gnv_request request = { file, NULL, 0, 0, 0 };

		if (item < nitems)
			request = gather_request(file, &rows, item / nparts,
						 (uint32_t)(item % nparts), nparts);
		gnv_call(GNV_BY_LANES, false, file, request.buf, request.len_bytes,
			 (int64_t)request.off_bytes);
	}
}

extern "C" __global__ void __launch_bounds__(1024) gnv_kernel_table(const table_lookup lookup)
{
	table_run(lookup);
}
