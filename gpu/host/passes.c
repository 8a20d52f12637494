/* Lists blocks for gnv_kernel_blocks(), and launches it with a warp for each. */
#include "gpu/host/passes.h"

#include <errno.h>
#include <stdlib.h>

#include "gpu/error.h"

#define WARP_THREADS 32U
#define GROUP_WARPS 4U

static struct gnv_block_job *jobs_of(const struct passes *passes)
{
	return (struct gnv_block_job *)passes->blocks.ptr;
}

int passes_create(struct passes **out)
{
	struct passes *passes = calloc(1, sizeof(*passes));
	int err;

	if (!passes)
		return fail_errno(-ENOMEM, "cannot list blocks for the GPU");
	/* The command that fills the list may be of any size. */
	err = memory_pinned_create(&passes->blocks,
				   (PASSES_BLOCKS + GNV_PRP_ENTRIES) * sizeof(*jobs_of(passes)));
	if (err)
		free(passes);
	else
		*out = passes;
	return err;
}

void passes_destroy(struct passes *passes)
{
	if (passes)
		memory_destroy(&passes->blocks);
	free(passes);
}

void passes_add(struct passes *passes, const struct pass *pass, const struct gnv_xts_key *key,
		uint8_t *buf, uint8_t *blocks)
{
	uint64_t off_bytes = pass->off_bytes, end_bytes = off_bytes + pass->len_bytes;

	passes->list[passes->count++] = *pass;
	for (uint32_t i = 0; i < pass->nblocks; i++, blocks += GNV_BLOCK_BYTES) {
		uint32_t len_bytes = (uint32_t)MIN(end_bytes - off_bytes,
						   GNV_BLOCK_BYTES - off_bytes % GNV_BLOCK_BYTES);

		jobs_of(passes)[passes->nblocks++] =
			(struct gnv_block_job){ key, buf, blocks, off_bytes, len_bytes, 0 };
		buf += len_bytes;
		off_bytes += len_bytes;
	}
}

static void take_sums(struct passes *passes)
{
	const struct gnv_block_job *job = jobs_of(passes);

	for (struct pass *pass = passes->list; pass < passes->list + passes->count; pass++) {
		for (uint32_t i = 0; i < pass->nblocks; i++, job++) {
			if (pass->sums)
				pass->sums[i] = job->crc;
			pass->differs |= pass->expected && pass->expected[i] != job->crc;
		}
	}
}

int passes_run(struct passes *passes, cuda_stream stream, bool writing)
{
	uint32_t encrypt = writing;
	uint8_t *jobs;
	void *args[] = { &jobs, &passes->nblocks, &passes->gpu->crc_table.ptr, &encrypt };
	int err = memory_kernel_address(&passes->blocks, &jobs);

	err = err
		      ?: CUDA(cuLaunchKernel, passes->gpu->blocks_kernel,
			      (unsigned)div_round_up(passes->nblocks, GROUP_WARPS), 1, 1,
			      GROUP_WARPS * WARP_THREADS, 1, 1, 0, stream, args, NULL);
	err = err ?: CUDA(cuStreamSynchronize, stream);
	if (!err)
		take_sums(passes);
	return err;
}
