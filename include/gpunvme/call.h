/* A call from its arguments to its result, by one thread or by many. */
#ifndef GPUNVME_CALL_H
#define GPUNVME_CALL_H

#include "read.h"
#include "share.h"
#include "write.h"

/* Orders each caller's accesses to the buffer against the others'. */
GNV_INLINE void gnv_callers_sync(enum gnv_callers callers)
{
	gnv_compiler_barrier();
	if (callers == GNV_BY_BLOCK)
		__syncthreads();
	else if (callers != GNV_BY_THREAD)
		gnv_group_sync(gnv_whole_warp());
}

GNV_INLINE bool gnv_callers_any(enum gnv_callers callers, bool vote)
{
	if (callers == GNV_BY_BLOCK)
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

/* Moves a request; and if the callers share a range, this thread's later parts of that. */
GNV_INLINE uint32_t gnv_callers_move(enum gnv_callers callers, bool is_write, uint32_t warp,
				     struct gnv_share *share, struct gnv_request *request)
{
	bool together = callers != GNV_BY_THREAD;

	for (;;) {
		uint32_t fault = is_write ? gnv_write_request(warp, together, request)
					  : gnv_read_request(warp, together, request);

		if (callers < GNV_BY_WARP)
			return fault;
		warp = gnv_whole_warp();
		gnv_share_next(share, request);
		if (gnv_group_ballot(warp, fault != 0) ||
		    !gnv_group_ballot(warp, request->len_bytes != 0))
			return fault;
	}
}

/* `callers` and `is_write` are constants. Returns the count or -errno. */
GNV_INLINE int64_t gnv_call(enum gnv_callers callers, bool is_write,
			    const struct gnv_file_state *file, void *buf, uint64_t len_bytes,
			    int64_t off_bytes)
{
	uint32_t warp = callers == GNV_BY_THREAD ? __activemask() : gnv_whole_warp();
	struct gnv_request request;
	struct gnv_share share = { 0, 0, 0 };
	uint32_t fault;
	int64_t result;

	if (!gnv_view_enter(file->view))
		return -EPROTO;
	fault = is_write ? gnv_write_begin(file, buf, len_bytes, off_bytes, &request)
			 : gnv_read_begin(file, buf, len_bytes, off_bytes, &request);
	result = fault ? gnv_view_fail(file->view, fault) : (int64_t)request.len_bytes;
	gnv_keep_in_memory(&result);
	if (callers >= GNV_BY_WARP) {
		gnv_keep_in_memory(&share);
		gnv_share_first(callers, &share, &request);
	}
	gnv_callers_sync(callers);
	fault = gnv_callers_move(callers, is_write, warp, &share, &request);
	if (fault)
		result = gnv_view_fail(file->view, fault);
	gnv_callers_sync(callers);
	fault = gnv_callers_agree(callers, fault);
	return fault ? -gnv_fault_errno(fault) : result;
}

#endif
