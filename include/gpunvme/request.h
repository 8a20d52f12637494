/* What one GPU thread has left to read or write: how it is planned and failed.
 *
 * `together` says that the lanes of `warp` stay until the last is done, and share one another's
 * copies. It is always a constant. */
#ifndef GPUNVME_REQUEST_H
#define GPUNVME_REQUEST_H

#include "view.h"

struct gnv_request {
	const struct gnv_file_state *file;
	uint8_t *buf;
	uint64_t off_bytes;
	uint64_t len_bytes;
	uint32_t retries; /* of its front; see gnv_retry_delay_ms() */
};

/* Within a round, a fault may carry the status of the command that failed. Or it may be no fault
 * yet, but GNV_AGAIN and the milliseconds to wait. */
#define GNV_FAULT_STATUS_SHIFT 8
#define GNV_AGAIN (1U << 31)
#define GNV_NS_PER_MS UINT64_C(1000000)
#define GNV_NAP_RETRY_NS 100000U

/* A program may leave these two out of its kernels. See gpunvme_device.cuh. */
#ifdef GNV_WITHOUT_CACHE
#define GNV_WITH_CACHE false
#else
#define GNV_WITH_CACHE true
#endif
#ifdef GNV_WITHOUT_CIPHER
#define GNV_WITH_CIPHER false
#else
#define GNV_WITH_CIPHER true
#endif

GNV_INLINE bool gnv_view_has_cache(const struct gnv_view_state *view)
{
	return GNV_WITH_CACHE && view->cache.nsets;
}

/* Why this kernel cannot do a file's cipher, or 0. */
GNV_INLINE uint32_t gnv_cipher_fault(const struct gnv_file_state *file)
{
	return !GNV_WITH_CIPHER && file->key ? (uint32_t)GNV_FAULT_NO_CIPHER : 0;
}

/* Every call starts here. If it is false, nothing else in the view's state can be understood. */
GNV_INLINE bool gnv_view_enter(struct gnv_view_state *view)
{
	if (view->abi.library != GNV_ABI) {
		gnv_store_relaxed(&view->abi.refused, GNV_ABI);
		return false;
	}
	if (!gnv_load_relaxed(&view->used))
		gnv_store_relaxed(&view->used, 1);
	return true;
}

GNV_INLINE int gnv_fault_errno(uint32_t fault)
{
	switch (fault) {
	case GNV_FAULT_READ:
	case GNV_FAULT_WRITE:
		return EIO;
	case GNV_FAULT_NO_SPACE:
		return ENOSPC;
	case GNV_FAULT_TIMEOUT:
		return ETIMEDOUT;
	case GNV_FAULT_WRITE_ONLY:
	case GNV_FAULT_READ_ONLY:
		return EBADF;
	case GNV_FAULT_NO_FILE:
	case GNV_FAULT_NO_ROW:
		return ERANGE;
	case GNV_FAULT_NO_CIPHER:
		return ENOTSUP;
	default:
		return EINVAL;
	}
}

/* Notes a fault for gnv_view_put(), and returns its -errno. */
GNV_INLINE int gnv_view_fail(struct gnv_view_state *view, uint32_t fault)
{
	if (!atomicCAS(&view->fault, 0U, fault))
		gnv_store_relaxed(&view->error, (uint32_t)gnv_fault_errno(fault));
	if (fault == GNV_FAULT_TIMEOUT)
		gnv_store_relaxed(&view->timed_out, 1);
	if (fault == GNV_FAULT_TIMEOUT && view->alarm)
		gnv_store_relaxed(view->alarm, 1);
	return -gnv_fault_errno(fault);
}

/* The wide loads and stores may alias anything of the caller's, and an SSD may read or write it. */
GNV_INLINE void gnv_compiler_barrier(void)
{
	asm volatile("" ::: "memory");
}

/* Moves a variable to the thread's local memory, from where each step of a round loads what it
 * needs. A block of 1,024 threads has 64 registers for each, and the caller needs some of those. */
GNV_INLINE void gnv_keep_in_memory(const void *variable)
{
#ifdef __CUDA_ARCH__
	asm volatile("" ::"l"(variable) : "memory");
#else
	(void)variable;
#endif
}

GNV_INLINE void gnv_request_advance(struct gnv_request *request, uint64_t len_bytes)
{
	if (len_bytes)
		request->retries = 0;
	request->buf += len_bytes;
	request->off_bytes += len_bytes;
	request->len_bytes -= len_bytes;
}

/* How much of the request is in its next `nblocks`. */
GNV_INLINE uint32_t gnv_request_front(const struct gnv_request *request, uint32_t nblocks)
{
	return (uint32_t)gnv_min(request->len_bytes,
				 nblocks * GNV_BLOCK_BYTES -
					 (uint32_t)(request->off_bytes % GNV_BLOCK_BYTES));
}

/* The number, in the view, of the request's next block. */
GNV_INLINE uint64_t gnv_request_block(const struct gnv_request *request)
{
	return request->file->first_block + request->off_bytes / GNV_BLOCK_BYTES;
}

/* Cuts a request down to one of `nparts`, which meet at the starts of blocks. */
GNV_INLINE void gnv_request_share(struct gnv_request *request, uint32_t part, uint32_t nparts)
{
	uint64_t skip = request->off_bytes % GNV_BLOCK_BYTES, end = skip + request->len_bytes;
	uint64_t unit = GNV_SLOT_BLOCKS * GNV_BLOCK_BYTES;
	uint64_t part_bytes = ((end + unit - 1) / unit + nparts - 1) / nparts * unit;
	uint64_t from = part ? gnv_min(part * part_bytes, end) : skip;

	gnv_request_advance(request, from - skip);
	request->len_bytes = gnv_min(end - from, part ? part_bytes : part_bytes - skip);
}

/* As gnv_region_iova(), for the caller's buffer. Less than a block never goes in place. */
GNV_INLINE uint64_t gnv_request_iova(const struct gnv_request *request, uint64_t *len_bytes)
{
	const struct gnv_view_state *view = request->file->view;

	if (*len_bytes < GNV_BLOCK_BYTES)
		return 0;
	return gnv_region_iova(view->regions, view->nregions, (uintptr_t)request->buf, len_bytes);
}

/* Plans the front of a request that is not empty. Returns its port, or NULL for a hole. */
GNV_INLINE struct gnv_port *gnv_request_plan(const struct gnv_request *request,
					     struct gnv_piece *piece)
{
	const struct gnv_map *map = &request->file->map;
	uint64_t len_bytes = request->len_bytes;
	uint64_t iova = gnv_request_iova(request, &len_bytes);
	uint32_t nqueues = map->members->nqueues;

	*piece = gnv_piece_plan(map, request->off_bytes, len_bytes, iova);
	if (piece->kind == GNV_PIECE_HOLE)
		return NULL;
	return &request->file->view->ports[piece->member * nqueues + gnv_warp_pick(nqueues)];
}

/* Ends a request at its first fault, and at any timeout in its view. */
GNV_INLINE uint32_t gnv_request_check(struct gnv_request *request, uint32_t fault)
{
	if (!fault && request->len_bytes && gnv_load_relaxed(&request->file->view->timed_out))
		fault = GNV_FAULT_TIMEOUT;
	if (fault)
		request->len_bytes = 0;
	return fault;
}

GNV_INLINE uint32_t gnv_fault_with_status(uint32_t fault, uint32_t status)
{
	return fault | (status & ~GNV_DONE) << GNV_FAULT_STATUS_SHIFT;
}

/* Turns a fault that carries a status into a plain one, or into GNV_AGAIN and a delay. */
GNV_INLINE uint32_t gnv_request_judge(struct gnv_request *request, const struct gnv_port *port,
				      uint32_t fault)
{
	uint32_t status = fault >> GNV_FAULT_STATUS_SHIFT, delay_ms;

	if (!status)
		return fault;
	delay_ms =
		gnv_retry_delay_ms(status, port->crdt, (uint32_t)(port->timeout_ns / GNV_NS_PER_MS),
				   &request->retries);
	return delay_ms == GNV_NO_RETRY ? fault % (1U << GNV_FAULT_STATUS_SHIFT)
					: GNV_AGAIN | delay_ms;
}

/* Ends a round, and returns its plain fault. A retry is only another round for the same bytes, so
 * the lane waits out its delay here, where it holds no slot and no lock. */
GNV_INLINE uint32_t gnv_request_pause(const struct gnv_request *request, uint32_t fault)
{
	uint64_t until_ns;

	if (!(fault & GNV_AGAIN))
		return fault;
	until_ns = gnv_now_ns() + (fault & ~GNV_AGAIN) * GNV_NS_PER_MS;
	while (gnv_now_ns() < until_ns && !gnv_load_relaxed(&request->file->view->timed_out))
		__nanosleep(GNV_NAP_RETRY_NS);
	return 0;
}

#endif
