/* A call from its arguments to its result, by one thread or by many. */
#ifndef GPUNVME_CALL_H
#define GPUNVME_CALL_H

#include "read.h"
#include "write.h"

/* Who makes a call. From GNV_BY_WARP on they pass the same arguments, and share the range. */
enum gnv_callers {
	GNV_BY_THREAD,
	GNV_BY_LANES, /* all of a warp, each with a range of its own */
	GNV_BY_WARP,
	GNV_BY_BLOCK,
	GNV_BY_GRID, /* of one dimension; each block has its own result */
};

/* Cuts a request down to this thread's part. */
GNV_INLINE void gnv_callers_share(enum gnv_callers callers, struct gnv_request *request)
{
	if (callers >= GNV_BY_GRID)
		gnv_request_share(request, blockIdx.x, gridDim.x);
	if (callers >= GNV_BY_BLOCK)
		gnv_request_share(request, gnv_thread_in_block() / 32,
				  (gnv_threads_in_block() + 31) / 32);
	if (callers >= GNV_BY_WARP)
		gnv_request_share(request, gnv_lane(), gnv_popcount(gnv_whole_warp()));
}

/* Orders each caller's accesses to the buffer against the others'. */
GNV_INLINE void gnv_callers_sync(enum gnv_callers callers)
{
	gnv_compiler_barrier();
	if (callers >= GNV_BY_BLOCK)
		__syncthreads();
	else if (callers != GNV_BY_THREAD)
		gnv_group_sync(gnv_whole_warp());
}

GNV_INLINE bool gnv_callers_any(enum gnv_callers callers, bool vote)
{
	if (callers >= GNV_BY_BLOCK)
		return __syncthreads_or(vote);
	return gnv_group_ballot(gnv_whole_warp(), vote);
}

/* Gives callers that share a range the same fault: the highest that any of them has. */
GNV_INLINE uint32_t gnv_callers_agree(enum gnv_callers callers, uint32_t fault)
{
	uint32_t agreed = 0;

	if (callers < GNV_BY_WARP)
		return fault;
	while (gnv_callers_any(callers, fault > agreed))
		agreed++;
	return agreed;
}

/* `callers` and `is_write` are constants. Returns the count or -errno. */
GNV_INLINE int64_t gnv_call(enum gnv_callers callers, bool is_write,
			    const struct gnv_file_state *file, void *buf, uint64_t len_bytes,
			    int64_t off_bytes)
{
	bool together = callers != GNV_BY_THREAD;
	uint32_t warp = together ? gnv_whole_warp() : __activemask();
	struct gnv_request request;
	uint32_t fault;
	int64_t result;

	if (!gnv_view_enter(file->view))
		return -EPROTO;
	fault = is_write ? gnv_write_begin(file, buf, len_bytes, off_bytes, &request)
			 : gnv_read_begin(file, buf, len_bytes, off_bytes, &request);
	result = fault ? gnv_view_fail(file->view, fault) : (int64_t)request.len_bytes;
	gnv_keep_in_memory(&result);
	gnv_callers_share(callers, &request);
	gnv_callers_sync(callers);
	fault = is_write ? gnv_write_request(warp, together, request)
			 : gnv_read_request(warp, together, request);
	if (fault)
		result = gnv_view_fail(file->view, fault);
	gnv_callers_sync(callers);
	fault = gnv_callers_agree(callers, fault);
	return fault ? -gnv_fault_errno(fault) : result;
}

#endif
