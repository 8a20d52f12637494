/* The kernel of the stream calls. A part of kernels.cu. */
#ifndef GPU_CUDA_TRANSFER_CUH
#define GPU_CUDA_TRANSFER_CUH

#include "gpunvme/call.h"
#include "transfer.h"

#define TRANSFER_NAP_NS 500U

/* Thread `rank` of `nthreads` does its share. The source may be across the bus, so it has four
 * loads in flight. */
template <class Word>
GNV_INLINE void transfer_copy_words(Word *dst, const Word *src, uint64_t nwords, uint32_t rank,
				    uint32_t nthreads)
{
	for (uint64_t at = rank; at < nwords; at += 4 * nthreads) {
		Word words[4] = {};

		for (uint32_t i = 0; i < 4; i++)
			if (at + i * nthreads < nwords)
				words[i] = src[at + i * nthreads];
		for (uint32_t i = 0; i < 4; i++)
			if (at + i * nthreads < nwords)
				dst[at + i * nthreads] = words[i];
	}
}

GNV_INLINE void transfer_copy(void *dst, const void *src, uint64_t len_bytes, uint32_t rank,
			      uint32_t nthreads)
{
	if (((uintptr_t)dst | (uintptr_t)src | len_bytes) % TRANSFER_COPY_BYTES)
		transfer_copy_words((uint8_t *)dst, (const uint8_t *)src, len_bytes, rank,
				    nthreads);
	else
		transfer_copy_words((uint4 *)dst, (const uint4 *)src,
				    len_bytes / TRANSFER_COPY_BYTES, rank, nthreads);
}

GNV_INLINE const struct transfer_piece *transfer_find(const struct transfer *transfer,
						      uint64_t part)
{
	uint64_t low = 0, high = transfer->npieces;

	while (high - low > 1) {
		uint64_t middle = (low + high) / 2;

		if (transfer->pieces[middle].first_part <= part)
			low = middle;
		else
			high = middle;
	}
	return &transfer->pieces[low];
}

/* The warp fills each lane's block from the segments of its seam, or empties it into them.
 * A lane may have no seam. */
GNV_INLINE void transfer_seams(bool fill, const struct transfer_piece *own, uint8_t *own_block)
{
	const uint32_t warp = GNV_FULL_WARP;

	gnv_group_sync(warp);
	for (uint32_t left = gnv_group_ballot(warp, own != NULL); left; left &= left - 1) {
		const struct transfer_piece *seam =
			(struct transfer_piece *)gnv_group_read_64(warp, left, (uintptr_t)own);
		uint8_t *block = (uint8_t *)gnv_group_read_64(warp, left, (uintptr_t)own_block);
		const struct transfer_segment *segment = seam->segment;

		for (uint64_t at = seam->off_bytes; at < seam->end_bytes;
		     at = segment++->end_bytes) {
			uint8_t *in_buf = segment->buf + (at - segment->off_bytes);
			uint8_t *in_block = block + at % GNV_BLOCK_BYTES;

			transfer_copy(fill ? in_block : in_buf, fill ? in_buf : in_block,
				      gnv_min(segment->end_bytes, seam->end_bytes) - at, gnv_lane(),
				      32);
		}
	}
	gnv_group_sync(warp);
}

/* All of a warp moves a part each. A lane with none passes one that is past the last. */
GNV_INLINE void transfer_round(const struct transfer *transfer, uint64_t part, uint8_t *block)
{
	const struct transfer_piece *piece = transfer_find(transfer, part), *seam = NULL;
	uint64_t off = piece->off_bytes, end = off;
	uint8_t *buf = NULL;
	int64_t result;

	if (part < transfer->nparts) {
		end += (part - piece->first_part + 1) * transfer->part_bytes - piece->phase_bytes;
		off = part == piece->first_part ? off : end - transfer->part_bytes;
		end = gnv_min(end, piece->end_bytes);
		seam = end > piece->segment->end_bytes ? piece : NULL;
		buf = seam ? block + off % GNV_BLOCK_BYTES
			   : piece->segment->buf + (off - piece->segment->off_bytes);
	}
	gnv_keep_in_memory(&piece);
	gnv_keep_in_memory(&seam);
	gnv_keep_in_memory(&block);
	if (transfer->writes) {
		transfer_seams(true, seam, block);
		result = gnv_call(GNV_BY_LANES, true, piece->run, buf, end - off, (int64_t)off);
	} else {
		result = gnv_call(GNV_BY_LANES, false, piece->run, buf, end - off, (int64_t)off);
		transfer_seams(false, result < 0 ? NULL : seam, block);
	}
	if (result < 0)
		atomicCAS(&transfer->errors[piece->file], 0U, (uint32_t)-result);
}

/* Parts go to every warp before any has a second, since a warp copies its parts in turn. */
GNV_INLINE void transfer_parts(const struct transfer *transfer)
{
	uint64_t first = 0;

	gnv_keep_in_memory(&first);
	for (;; first += (uint64_t)transfer->nlanes * (gridDim.x * blockDim.x / 32)) {
		uint32_t warp = threadIdx.x / 32 * gridDim.x + blockIdx.x;
		uint64_t place;

		asm volatile("" : "+r"(warp)); /* or what follows holds registers across the call */
		place = (uint64_t)gnv_lane() * (gridDim.x * blockDim.x / 32) + warp;
		if (first + warp >= transfer->nparts)
			return;
		transfer_round(transfer,
			       gnv_lane() < transfer->nlanes ? first + place : transfer->nparts,
			       (uint8_t *)((uintptr_t)transfer->seams + place * GNV_BLOCK_BYTES));
	}
}

/* The block has the host do a step. */
GNV_INLINE void transfer_ask(struct transfer_mailbox *mailbox, enum transfer_step step)
{
	gnv_fence_system(); /* each thread's stores before the question; pairs with the poller */
	__syncthreads();
	if (!threadIdx.x) {
		gnv_fence_system(); /* and the barrier too */
		gnv_store_doorbell(&mailbox->asked, step);
		while (gnv_load_relaxed_system(&mailbox->answered) != step)
			__nanosleep(TRANSFER_NAP_NS);
		gnv_fence_system(); /* the answer before what the host's step has written */
	}
	__syncthreads();
}

GNV_INLINE void transfer_copy_range(struct transfer *dst, const struct transfer *src,
				    struct transfer_range range)
{
	transfer_copy((uint8_t *)dst + range.off_bytes, (const uint8_t *)src + range.off_bytes,
		      range.end_bytes - range.off_bytes, threadIdx.x, blockDim.x);
	__syncthreads();
}

/* Blocks have whole warps. With a mailbox there is one block, which also does what the stream
 * otherwise would: it has the host's steps done, and copies from and to `mirror`. */
extern "C" __global__ void __launch_bounds__(1024)
	gnv_kernel_transfer(struct transfer *transfer, struct transfer *mirror,
			    struct transfer_mailbox *mailbox)
{
	if (mailbox) {
		transfer_ask(mailbox, TRANSFER_BEGIN);
		transfer_copy_range(transfer, mirror, mirror->in);
	}
	transfer_parts(transfer);
	if (!mailbox)
		return;
	__syncthreads();
	for (uint64_t at = transfer->keys.off_bytes + threadIdx.x; at < transfer->keys.end_bytes;
	     at += blockDim.x)
		((uint8_t *)transfer)[at] = 0;
	transfer_copy_range(mirror, transfer, transfer->out);
	transfer_ask(mailbox, TRANSFER_END);
	if (!threadIdx.x)
		gnv_store_doorbell(&mailbox->asked, TRANSFER_LEFT);
}

#endif
